"""Trains the network that outlines a mass.

Beside true outlines, it learns from simulated masses in real tissue, and from real masses that only have a box: their
outline must touch each side of it.
"""

from collections import defaultdict

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from algorithms.geometry import Image, Points, compute_bounding_box, rasterise_outline
from algorithms.labelled import Case
from algorithms.masses.learned_contour import CONTEXT_RATIO, MODEL, SIDE, prepare_network_input
from algorithms.training.networks import augment, export, loop
from algorithms.training.networks.layers import Pyramid, create_conv_block
from algorithms.training.run import Arrays, NotEnoughLabelsError, TrainingRun
from algorithms.view import ViewContext

STEPS = 1600
BATCH = {"outlined": 18, "simulated": 7, "boxed": 7}
STORED_SIDE = 128
STORED_CONTEXT_RATIO = 3.2  # in the lesion's longer side


class ContourNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        channels = (16, 32, 48, 64)
        self.stages = nn.ModuleList(
            nn.Sequential(
                create_conv_block(in_channels, out_channels, stride=2), create_conv_block(out_channels, out_channels)
            )
            for in_channels, out_channels in zip((2, *channels), channels, strict=False)
        )
        self.pyramid = Pyramid(channels, 16)
        self.mask = nn.Conv2d(16, 1, 3, padding=1)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return (functional.interpolate(self.mask(self.pyramid(maps[1:])).float(), scale_factor=2.0, mode="bilinear"),)


def fit_contour_network(training_run: TrainingRun) -> None:
    network = train_network(training_run)
    training_run.save_model(MODEL, upstream={}, graph=export.export_float_graph(network, (1, 2, SIDE, SIDE)))


def train_network(training_run: TrainingRun) -> ContourNetwork:
    preprocess = training_run.create_cached_preprocessor(MODEL, _preprocess_case)
    cases = [case for case in training_run.cases if not case.is_crop and case.get_labels("mass")]
    outlined = defaultdict(list)
    for case in training_run.progress(cases, "Reading masses"):
        if len(preprocess(case)["outline"]):
            outlined[case.source].append(case)
    if not outlined:
        raise NotEnoughLabelsError("the contour network needs boxes of masses, some of them with an outline")
    network = loop.build_seeded_network(training_run, ContourNetwork)

    def compute_loss(random: np.random.Generator, _progress: float) -> Tensor:
        real = map(preprocess, loop.sample_across_groups(random, outlined, BATCH["outlined"]))
        batch = [_sample_crop(random, example["pixels"], example["outline"], 180) for example in real]
        batch += [
            _sample_crop(random, *_simulate_mass(random, preprocess(loop.sample_item(random, cases))), 0)
            for _ in range(BATCH["simulated"])
        ]
        boxed = [preprocess(loop.sample_item(random, cases)) for _ in range(BATCH["boxed"])]
        batch += [_sample_crop(random, example["pixels"], example["corners"], 0) for example in boxed]
        images, masks = map(loop.to_tensor, zip(*batch, strict=True))
        logits, outlined_count = loop.run_network(network.train(), images)[0][:, 0], len(batch) - len(boxed)
        cross_entropy = functional.binary_cross_entropy_with_logits
        projection_losses = [
            cross_entropy(logits[outlined_count:].amax(axis), masks[outlined_count:].amax(axis)) for axis in (1, 2)
        ]
        return (
            cross_entropy(logits[:outlined_count], masks[:outlined_count]) + 0.15 * torch.stack(projection_losses).sum()
        )

    return loop.train_network(training_run, MODEL, network, compute_loss, steps=STEPS, learning_rate=4e-3)


def _preprocess_case(view: ViewContext, case: Case) -> Arrays:
    label = max(case.get_labels("mass"), key=lambda label: label.outline is not None)
    center_mm, extent_mm = label.get_box_mm(view.mammogram.frame)
    side_mm = max(extent_mm) * STORED_CONTEXT_RATIO
    patch = view.sample_patch(center_mm, side_mm, side_mm / STORED_SIDE)
    corners_mm = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * extent_mm / 2 + center_mm
    outline_mm = np.empty((0, 2)) if label.outline is None else view.mammogram.frame.from_stored(label.outline)
    corners, outline = ((points - patch.origin_mm) / patch.pixel_mm - 0.5 for points in (corners_mm, outline_mm))
    # Adjacent tissue, towards the image centre, is the background of simulated masses.
    tissue_y_mm = center_mm[1] + np.copysign(25, view.mammogram.frame.extent_mm[1] / 2 - center_mm[1])
    tissue = view.sample_window((max(0, center_mm[0] - 20), tissue_y_mm - 16), (STORED_SIDE, STORED_SIDE), 0.25)
    return {"pixels": patch.pixels, "corners": corners, "outline": outline, "tissue": tissue}


def _simulate_mass(random: np.random.Generator, example: Arrays) -> tuple[Image, Points]:
    """Add to real tissue a lobulated mass with a sharp or blurred margin, and sometimes spicules."""
    angles = np.linspace(0, 2 * np.pi, 96, endpoint=False)
    lobes = np.arange(2, 14)[:, None]
    sizes = random.normal(0, random.uniform(0.05, 0.3), lobes.shape) / lobes ** random.uniform(0.8, 1.4)
    radii = 19 * np.exp((sizes * np.cos(lobes * angles + random.uniform(0, 7, lobes.shape))).sum(axis=0))
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    outline = STORED_SIDE / 2 + radii[:, None] * directions
    body = rasterise_outline(outline + 0.5, (STORED_SIDE, STORED_SIDE), 1.0).view(np.uint8)
    depth = cv2.distanceTransform(body, cv2.DIST_L2, 3)
    mass = ((depth / depth.max()) ** np.float32(random.uniform(0.1, 0.7))).astype(np.float32)
    for spicule in random.integers(len(angles), size=random.choice([0, 0, 14])):
        tip = outline[spicule] + directions[spicule] * random.uniform(4, 22) + random.normal(0, 3, 2)
        cv2.line(mass, outline[spicule].astype(int).tolist(), tip.astype(int).tolist(), random.uniform(0.1, 0.4))
    tissue = example["tissue"]
    contrast = max(float(tissue[32:-32, 32:-32].std()), 0.01) * np.exp(random.uniform(np.log(1.5), np.log(8)))
    return tissue + np.float32(contrast) * augment.blur_image(mass, random.uniform(0.4, 2.0)), outline


def _sample_crop(random: np.random.Generator, pixels: Image, outline: Points, degrees: float) -> tuple[Image, Image]:
    rotation = augment.sample_affine(random, (0, 0), (0, 0), stretch=1, degrees=degrees)[:: random.choice((-1, 1))]
    center, extent = map(np.array, compute_bounding_box(augment.transform_points(outline, rotation)))
    is_boxed = random.random() < 0.6
    if is_boxed:
        center, extent = center + extent * random.normal(0, 0.01, 2), extent * np.exp(random.normal(0.01, 0.02, 2))
    else:
        center = center + extent * random.normal(0, 0.08, 2)
        extent = np.full(2, np.sqrt(extent.prod()) * np.exp(random.normal(0.05, 0.22)))
    affine = np.column_stack([rotation[:, :2], -center]) * (SIDE / CONTEXT_RATIO / extent)[:, None]
    affine[:, 2] += SIDE / 2 - 0.5
    image = augment.warp_image(pixels, affine, (SIDE, SIDE), outside=None)
    image = augment.jitter_tone_curve(
        random, augment.jitter_sharpness_and_noise(random, (image - image.mean()) / (image.std() + 1e-4), 0.2)
    )
    fine = rasterise_outline(augment.transform_points(outline, affine) + 0.5, (4 * SIDE, 4 * SIDE), 0.25).astype(
        np.float32
    )
    return prepare_network_input(image, is_boxed), np.asarray(
        cv2.resize(fine, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    )
