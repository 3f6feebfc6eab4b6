"""Trains the anatomy network: the breast and the pectoral muscle."""

from collections import defaultdict
from dataclasses import dataclass

import cv2
import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from algorithms.anatomy import pectoral
from algorithms.anatomy.learned import MODEL, PIXEL_MM, prepare_network_input
from algorithms.evaluation.overlap import compute_overlap, get_labelled_outline
from algorithms.geometry import Image, Points, rasterise_outline, trace_outline
from algorithms.labelled import Case
from algorithms.training.networks import augment, export, loop
from algorithms.training.networks.layers import STAGE_CHANNELS, Pyramid, create_resnet
from algorithms.training.run import Arrays, NotEnoughLabelsError, TrainingRun
from algorithms.view import CannotAnalyseError, ViewContext

STEPS = 1800
CROP = (160, 112)
UNKNOWN = -1.0
BATCH = {"muscle": 4, "breast": 4, "any": 8}
MIN_PSEUDO_LABEL_OVERLAP = 0.93  # the overlap of sppc and sple at which their muscle is taken as a label
UNCERTAIN_MARGIN_PIXELS = 16


class AnatomyNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = create_resnet([0, 1, 2])
        self.pyramid = Pyramid(STAGE_CHANNELS[:3], 32)
        self.masks = nn.Conv2d(32, 2, 1)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        logits = 4 * self.masks(self.pyramid(self.trunk(images))).float()
        return (functional.interpolate(logits, scale_factor=4.0, mode="bilinear"),)


@dataclass(frozen=True)
class Example:
    image: Image
    breast: Image | None
    muscle: Image | None
    has_manual_outline: bool  # the breast's outline, rather than model-labelled


def fit_anatomy_network(training_run: TrainingRun) -> None:
    load_arrays = training_run.create_cached_preprocessor(MODEL, _preprocess_case, "breast=otsu")
    cases = [case for case in training_run.cases if not case.is_crop]
    muscles, breasts = ([case for case in cases if case.get_labels(kind)] for kind in ("pectoral", "breast"))
    if not (muscles and breasts):
        raise NotEnoughLabelsError("the anatomy network needs breast outlines and pectoral outlines")
    by_source = defaultdict(list)
    for case in training_run.progress(cases, "Reading views"):
        if load_arrays(case).keys() & {"breast", "muscle"}:
            by_source[case.source].append(case)
    network = loop.build_seeded_network(training_run, AnatomyNetwork)

    def load_example(case: Case) -> Example:
        arrays = load_arrays(case)
        return Example(arrays["image"], arrays.get("breast"), arrays.get("muscle"), bool(case.get_labels("breast")))

    def compute_loss(random: np.random.Generator, _progress: float) -> Tensor:
        batch = [loop.sample_item(random, pool) for pool in [muscles] * BATCH["muscle"] + [breasts] * BATCH["breast"]]
        batch += loop.sample_across_groups(random, by_source, BATCH["any"])
        images, masks = map(
            loop.to_tensor, zip(*(_sample_crop(random, load_example(case)) for case in batch), strict=True)
        )
        (logits,) = loop.run_network(network.train(), images[:, None])
        is_labelled = (masks >= 0).float()
        errors = functional.binary_cross_entropy_with_logits(logits, masks.clamp(0), reduction="none") * is_labelled
        mask_loss = (errors.sum((0, 2, 3)) / is_labelled.sum((0, 2, 3))) @ logits.new_tensor([4.0, 8.0])
        return mask_loss + 0.5 * _compute_jaccard_loss(
            logits[: BATCH["muscle"], 1].sigmoid(), masks[: BATCH["muscle"], 1]
        )

    network = loop.train_network(training_run, MODEL, network, compute_loss, steps=STEPS, learning_rate=8e-4)
    graph = export.export_float_graph(network, (1, 1, *CROP))
    training_run.save_model(MODEL, upstream={"pectoral": "sppc and sple"}, graph=graph)


def _compute_jaccard_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return 1 - soft IoU per sample, so that a narrow muscle weighs as much as a broad one."""
    intersection = (predicted * target).sum((1, 2))
    return (1 - intersection / ((predicted + target).sum((1, 2)) - intersection + 1)).mean()


def _preprocess_case(view: ViewContext, case: Case) -> Arrays:
    """Use the manual outlines if there are any, and otherwise model-labelled ones that are reliable."""
    image = view.get_image(PIXEL_MM)
    masks = {"breast": _threshold_blanked_air(image)}
    if not case.get_labels("pectoral"):
        masks["muscle"] = _pseudo_label_muscle(view)
    for name, kind in (("breast", "breast"), ("muscle", "pectoral")):
        if (outline := get_labelled_outline(case, kind)) is not None:
            masks[name] = _rasterise_soft_mask(view.mammogram.frame.from_stored(outline), image)
    return {"image": image} | {name: mask for name, mask in masks.items() if mask is not None}


def _rasterise_soft_mask(outline_mm: Points, image: Image) -> Image:
    fine = rasterise_outline(outline_mm, (8 * image.shape[0], 8 * image.shape[1]), PIXEL_MM / 8).astype(np.float32)
    return np.asarray(cv2.resize(fine, image.shape[::-1], interpolation=cv2.INTER_AREA))


def _threshold_blanked_air(image: Image) -> Image | None:
    """Threshold a digital image, whose background is blanked. Return None for film."""
    foreground = image > 0.015
    body = cv2.morphologyEx(foreground.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)) > 0
    is_blanked = np.mean((image > 0.004) & (image < 0.04)) < 0.025 < np.mean(~foreground)
    if is_blanked and body.any() and body[:, [0, -1]].mean(axis=0).min() < 0.2:
        return rasterise_outline(trace_outline(body, PIXEL_MM), image.shape, PIXEL_MM).astype(np.float32)
    return None


def _pseudo_label_muscle(view: ViewContext) -> Image | None:
    """Nearly all manual outlines are on film; without these, the network takes digital tissue for muscle."""
    image = view.get_image(PIXEL_MM)
    if view.mammogram.projection == "CC":  # here it can only be near the chest wall
        chest_wall = np.argmax((image > 0.1).mean(axis=0) > 0.2)
        return np.where(np.arange(image.shape[1]) < chest_wall + UNCERTAIN_MARGIN_PIXELS, UNKNOWN, np.zeros_like(image))
    try:
        first, second = pectoral.segment_by_sppc(view), pectoral.segment_by_sple(view)
    except CannotAnalyseError:
        return None
    if first is None or second is None or compute_overlap(first, second) < MIN_PSEUDO_LABEL_OVERLAP:
        return None
    muscle = np.minimum(_rasterise_soft_mask(first, image), _rasterise_soft_mask(second, image))
    tip_row = int(min(first[:, 1].max(), second[:, 1].max()) / PIXEL_MM)
    tip = np.s_[
        max(0, tip_row - UNCERTAIN_MARGIN_PIXELS // 2) : tip_row + 2 * UNCERTAIN_MARGIN_PIXELS,
        : int(first[:, 0].min() / PIXEL_MM) + UNCERTAIN_MARGIN_PIXELS // 2,
    ]
    muscle[tip] = np.where(muscle[tip] < 1, UNKNOWN, 1)  # both methods cut the tip short
    return muscle


def _sample_crop(random: np.random.Generator, example: Example) -> tuple[Image, Image]:
    image = example.image
    foreground_columns = np.flatnonzero((image > 0.1).mean(axis=0) > 0.2)
    left = int(foreground_columns[0]) if len(foreground_columns) else 0
    shift = random.choice([0.0, random.uniform(-12, 0), random.uniform(0, 14)])
    affine = augment.sample_affine(
        random,
        (left, max(CROP[0], int(random.choice([0, 0, image.shape[0]]))) / 2),
        (shift, CROP[0] / 2 + random.choice([0.0, random.uniform(-20, 6)])),
        scale=augment.sample_log_uniform(random, 1.15),
        stretch=1.2,
        degrees=int(random.choice([0, 8])),
        mirror=False,
    )
    crop = augment.warp_image(image, affine, CROP)
    masks = np.stack(
        [
            np.full(CROP, UNKNOWN, np.float32) if mask is None else augment.warp_image(mask, affine, CROP)
            for mask in (example.breast, example.muscle)
        ]
    )
    crop = crop ** np.float32(augment.sample_log_uniform(random, 1.3))
    if example.has_manual_outline and random.random() < 0.4:
        crop = _simulate_digital(random, crop, masks[0])
    crop = augment.jitter_sharpness_and_noise(random, crop, 0.004).clip(0)
    if example.breast is not None and random.random() < 0.4:
        _add_label_and_border(random, crop, masks)
    if random.random() < 0.08:  # a mirrored view
        crop, masks = crop[:, ::-1], masks[..., ::-1]
    return prepare_network_input(crop), masks


def _simulate_digital(random: np.random.Generator, film: Image, breast: Image) -> Image:
    """Equalise the thickness and blank the background, since most manual outlines are on film."""
    thickness = augment.blur_image(film * breast, 10) / (augment.blur_image(breast, 10) + np.float32(1e-3))
    equalised = (film - np.float32(random.uniform(0.3, 0.9)) * (thickness - 0.4)) * np.float32(random.uniform(0.4, 1))
    return np.asarray((equalised + random.uniform(0, 0.3)).clip(0.03) * breast, np.float32)


def _add_label_and_border(random: np.random.Generator, crop: Image, masks: Image) -> None:
    marks = np.zeros(CROP, np.uint8)
    corner = random.integers((30, 0), (CROP[1], CROP[0] // 2))
    cv2.rectangle(
        marks, corner.tolist(), (corner + random.integers(4, 28, 2)).tolist(), 1, int(random.choice([-1, 1, 2]))
    )
    marks[masks[0] > 0] = 0
    for edge in (
        marks[: random.integers(4)],
        marks[::-1][: random.integers(4)],
        marks[:, ::-1][:, : random.integers(4)],
    ):
        edge[:] = 1
    crop[marks > 0] = crop.max() * random.uniform(0.6, 1.2)
    masks[0, marks > 0] = 0
