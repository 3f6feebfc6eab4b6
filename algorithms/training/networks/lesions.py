"""Trains the network that describes a lesion: malignancy, shape, margin and morphology."""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from algorithms.diagnosis.learned import LEXICON, MODEL, OUTPUTS, SIDE, prepare_network_input
from algorithms.findings import FINDING_TYPES, FindingType
from algorithms.geometry import Image
from algorithms.labelled import Case, Label
from algorithms.training.networks import augment, export, loop
from algorithms.training.networks.layers import STAGE_CHANNELS, create_convnext, normalise_channels
from algorithms.training.run import Arrays, NotEnoughLabelsError, TrainingRun
from algorithms.view import LesionCandidate, ViewContext

STEPS = 2300
BATCH_SIZE = 24
STORED_SIDE = 176  # above SIDE, so that rotating a crop does not blur it
METADATA_SIZE = 4


class LesionNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = create_convnext([2, 3])
        width = sum(STAGE_CHANNELS[2:])
        self.pooled = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Dropout(0.3))
        self.metadata = nn.Sequential(nn.Linear(METADATA_SIZE, 32), nn.ReLU())
        self.outputs = nn.Linear(width + 32, len(OUTPUTS))

    def forward(self, images: Tensor, metadata: Tensor) -> tuple[Tensor]:
        stages = map(normalise_channels, self.trunk(images), STAGE_CHANNELS[2:], strict=True)
        pooled = torch.cat([maps.float().mean((2, 3)) for maps in stages], dim=1)
        return (self.outputs(torch.cat([self.pooled(pooled), self.metadata(8 * metadata)], dim=1)),)


def fit_lesion_network(training_run: TrainingRun) -> None:
    load_arrays = training_run.create_cached_preprocessor(MODEL, _preprocess_case)
    examples = defaultdict(list)  # grouped by pathology too, so that a source implies less of it
    for case in training_run.cases:
        for index, label in enumerate(case.get_labels(*FINDING_TYPES) if case.is_crop else ()):
            examples[case.source, label.kind, case.is_malignant(label)].append((case, index))
    if not examples:
        raise NotEnoughLabelsError("the lesion network needs crops of masses and clusters, with their pathology")
    network = loop.build_seeded_network(training_run, LesionNetwork)

    def draw_sample(random: np.random.Generator, case: Case, index: int) -> tuple[Image, Image, Image]:
        arrays = load_arrays(case)
        return (
            _augment_crop(random, arrays["squares"][index])[None],
            arrays["metadata"][index],
            arrays["targets"][index],
        )

    def compute_loss(random: np.random.Generator, _progress: float) -> Tensor:
        samples = (draw_sample(random, *example) for example in loop.sample_across_groups(random, examples, BATCH_SIZE))
        images, metadata, targets = map(loop.to_tensor, zip(*samples, strict=True))
        return _compute_description_loss(loop.run_network(network.train(), images, metadata)[0], targets)

    loop.train_network(training_run, MODEL, network, compute_loss, steps=STEPS, learning_rate=2e-4, weight_decay=0.1)
    graph = export.export_convnext_graph(network, (1, 1, SIDE, SIDE), (1, METADATA_SIZE))
    training_run.save_model(MODEL, upstream={}, graph=graph)


def _preprocess_case(view: ViewContext, case: Case) -> Arrays:
    inputs, labels = [], case.get_labels(*FINDING_TYPES)
    for label in labels:
        kind: FindingType = "mass" if label.kind == "mass" else "calcification_cluster"
        lesion = LesionCandidate(view, kind, *label.get_box_mm(view.mammogram.frame), is_boxed=True)
        inputs.append(prepare_network_input(lesion, STORED_SIDE))
    return {
        "squares": np.array([square for square, _ in inputs], np.float16),
        "metadata": np.array([metadata for _, metadata in inputs]),
        "targets": np.array([_create_targets(case, label) for label in labels]),
    }


def _create_targets(case: Case, label: Label) -> NDArray[np.float32]:
    """Return a value for each of OUTPUTS, NaN where unknown. A label with two lexicon terms gives each a half."""
    targets = {label.kind: case.is_malignant(label), "birads": label.birads - 3.5 if label.birads else None}
    for descriptor, terms in LEXICON.items():
        if named_terms := [term for term in terms if term in (getattr(label, descriptor) or "")]:
            targets |= {term: (term in named_terms) / len(named_terms) for term in terms}
    return np.array([targets.get(output) for output in OUTPUTS], np.float32)


def _augment_crop(random: np.random.Generator, square: Image) -> Image:
    affine = augment.sample_affine(
        random,
        np.full(2, STORED_SIDE / 2 - 0.5),
        SIDE / 2 - 0.5 + random.normal(0, 4, 2),
        scale=SIDE / STORED_SIDE * augment.sample_log_uniform(random, 1.18),
        stretch=1.04,
        degrees=180 if random.random() < 0.6 else 4,
    )
    image = augment.warp_image(np.rot90(square, int(random.integers(4))), affine, (SIDE, SIDE))
    return np.asarray(
        augment.jitter_tone_curve(random, augment.jitter_sharpness_and_noise(random, image, 0.2), 1.25) * (image != 0),
        np.float32,
    )


def _compute_description_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """The radiologist's BI-RADS is a second target for malignancy, with finer steps than the pathology."""
    is_known, targets = ~targets.isnan(), targets.nan_to_num()
    errors = functional.binary_cross_entropy_with_logits(outputs[:, :2], 0.03 + 0.94 * targets[:, :2], reduction="none")
    total = (errors * is_known[:, :2]).sum() + 0.25 * ((outputs[:, 2] - targets[:, 2]) ** 2 * is_known[:, 2]).sum()
    for terms in LEXICON.values():
        columns = [OUTPUTS.index(term) for term in terms]
        errors = functional.cross_entropy(
            outputs[:, columns], targets[:, columns], reduction="none", label_smoothing=0.05
        )
        total = total + 0.7 * (errors * is_known[:, columns[0]]).sum()
    return total / len(outputs)
