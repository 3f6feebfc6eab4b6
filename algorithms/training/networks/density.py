"""Trains the network that rates density from the tissue alone."""

from collections import defaultdict

import numpy as np
from scipy.special import logit
from torch import Tensor, nn
from torch.nn import functional

from algorithms.diagnosis.learned_density import (
    BACKGROUND_VALUE,
    MODEL,
    PIXEL_MM,
    STRIDE,
    crop_tissue,
    infer_rating,
    prepare_network_input,
)
from algorithms.findings import DENSITIES
from algorithms.geometry import Image, rasterise_outline
from algorithms.labelled import Case
from algorithms.training.networks import augment, export, loop
from algorithms.training.networks.layers import STAGE_CHANNELS, create_convnext, normalise_channels
from algorithms.training.run import Arrays, NotEnoughLabelsError, TrainingRun
from algorithms.view import CannotAnalyseError, ViewContext

STEPS = 1300
BATCH_SIZE = 16
CROP_SHAPE = (192, 112)
MIN_OUTLINED_COUNT = 20


class DensityNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = create_convnext([2])
        self.density = nn.Conv2d(STAGE_CHANNELS[2], 1, 1)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        tissue_fractions = functional.avg_pool2d((images > BACKGROUND_VALUE).float(), STRIDE)
        ratings = self.density(normalise_channels(self.trunk(images)[0], STAGE_CHANNELS[2]))
        return (1.5 + (ratings * tissue_fractions).sum((1, 2, 3)) / (tissue_fractions.sum((1, 2, 3)) + 0.1),)


def fit_density_network(training_run: TrainingRun) -> None:
    load_arrays = training_run.create_cached_preprocessor(MODEL, _preprocess_case)
    rated_cases = [case for case in training_run.cases if case.density and not (case.is_crop or case.implant)]
    examples = defaultdict(list)
    for case in training_run.progress(rated_cases, "Reading views"):
        if load_arrays(case):
            examples[case.source].append(case)
    if not examples:
        raise NotEnoughLabelsError("the density network needs whole views with a density rating")
    network = loop.build_seeded_network(training_run, DensityNetwork)

    def compute_loss(random: np.random.Generator, _progress: float) -> Tensor:
        batch = loop.sample_across_groups(random, examples, BATCH_SIZE)
        (ratings,) = loop.run_network(
            network.train(), loop.to_tensor(_augment_tissue(random, load_arrays(case)) for case in batch)[:, None]
        )
        return functional.smooth_l1_loss(ratings, loop.to_tensor(DENSITIES.index(case.density) for case in batch))

    network = loop.train_network(
        training_run, MODEL, network, compute_loss, steps=STEPS, learning_rate=2e-4, weight_decay=0.1
    )
    save_density_network(training_run, network)


def save_density_network(training_run: TrainingRun, network: DensityNetwork) -> None:
    """Save the graph, and the line from its rating to the logit of the dense fraction where images have outlines."""
    upstream = training_run.select_methods().get_names("breast", "pectoral")
    graph = export.export_convnext_graph(network, (1, 1, *CROP_SHAPE))
    training_run.save_model(MODEL, upstream=upstream, graph=graph)
    outlined_cases = [case for case in training_run.cases if case.get_labels("dense_tissue")]
    if len(outlined_cases) >= MIN_OUTLINED_COUNT:
        load_view = training_run.create_view_loader()
        ratings, fractions = np.transpose([measure_dense_fraction(load_view(case), case) for case in outlined_cases])
        coefficients = np.polyfit(ratings, logit(fractions.clip(0.02, 0.98)), 1).round(4).tolist()
        training_run.save_model(MODEL, upstream=upstream, graph=graph, settings={"percent_coefficients": coefficients})


def measure_dense_fraction(view: ViewContext, case: Case) -> tuple[float, float]:
    """Return the network's rating, and the fraction of the tissue that lies in the `dense_tissue` outlines."""
    tissue = view.get_tissue_mask(PIXEL_MM)
    is_dense = np.zeros_like(tissue)
    for label in case.get_labels("dense_tissue"):
        if label.outline is not None:
            is_dense |= rasterise_outline(view.mammogram.frame.from_stored(label.outline), tissue.shape, PIXEL_MM)
    return infer_rating(view), float(is_dense[tissue].mean())


def _preprocess_case(view: ViewContext, _case: Case) -> Arrays:
    try:
        image, mask = crop_tissue(view)
    except CannotAnalyseError:
        return {}
    return {"image": image.astype(np.float16), "mask": mask}


def _augment_tissue(random: np.random.Generator, arrays: Arrays) -> Image:
    adjusted = arrays["image"].astype(np.float32) ** np.float32(augment.sample_log_uniform(random, 1.3))
    image = prepare_network_input(augment.jitter_sharpness_and_noise(random, adjusted, 0.004), arrays["mask"])
    size, crop_size = np.array(image.shape[::-1]), np.array(CROP_SHAPE[::-1])
    target = crop_size / 2 + random.uniform(-0.5, 0.5, 2) * np.maximum(size - crop_size, 12)
    affine = augment.sample_affine(random, size / 2, target, scale=augment.sample_log_uniform(random, 1.15), degrees=12)
    return augment.warp_image(image, affine, CROP_SHAPE, BACKGROUND_VALUE)
