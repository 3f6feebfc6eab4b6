"""Crops with the maps that a detector should give for them, and the loss against those maps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from algorithms.geometry import Image, Points
from algorithms.peaks import CANCER, CHANNEL_COUNT, LESION, LOG_RADIUS, OFFSET_X, UNIT_RADIUS_CELLS
from algorithms.training.detection.examples import IGNORED_RADIUS, POSITIVE_RADIUS, Region
from algorithms.training.networks import augment

BORDER_PIXELS = 4  # a region whose centre is nearer to the border is ignored
MISLOCATION_PROBABILITY = 0.15  # that a cancer without a label is not where the detector suspects it


class Crop(NamedTuple):
    pixels: Image  # one channel
    targets: Image
    region_weights: Image  # of the two logits; they sum to 1 for each region
    background_weights: Image  # of the two logits, where they should be negative
    suspected_cells: Image  # 1 where a cancer without a label probably is


def create_output_layer(channel_count: int) -> nn.Module:
    """Return the layer that gives the maps. Its logits start low, since nearly all cells are negative."""
    layer = nn.Conv2d(channel_count, CHANNEL_COUNT, 1)
    layer.bias = nn.Parameter(torch.where(torch.arange(CHANNEL_COUNT) <= CANCER, -4.0, 0.0))
    return layer


def cut_crop(
    random: Generator,
    pixels: NDArray[Any],
    regions: Sequence[Region],
    center: Points,
    side: int,
    scale: float,
    background_value: float = 0.0,
) -> tuple[Image, list[Region]]:
    """Return a randomly rotated square that has `center` in its middle half, and `regions` in its pixels."""
    center = center.clip(0, np.subtract(pixels.shape[::-1], 1))
    affine = augment.sample_affine(random, center, side * random.uniform(0.25, 0.75, 2), scale=scale, stretch=1.12)
    # Converting the whole view to float32 would take longer than the warp.
    (left, top), (right, bottom) = np.maximum(center + np.outer((-1.25, 1.25), (side, side)) / scale, 0).astype(int)
    window_affine = np.column_stack([affine[:, :2], augment.transform_points(np.array([left, top]), affine)])
    crop = augment.warp_image(pixels[top:bottom, left:right], window_affine, (side, side), background_value)
    return crop, [
        replace(
            region,
            center=augment.transform_points(region.center, affine),
            radii=np.linalg.norm(affine[:, :2] * region.radii, axis=1),
        )
        for region in regions
    ]


def compute_cell_offsets(region: Region, side: int, stride: int) -> NDArray[np.float64]:
    """Return x and y from each cell to the region's centre, in units of its radii."""
    cell_centers = (np.indices((side // stride,) * 2)[::-1] + 0.5) * stride - 0.5
    return np.asarray((region.center[:, None, None] - cell_centers) / region.radii[:, None, None])


def create_crop(
    pixels: Image, regions: Sequence[Region], background_certainty: tuple[float, float], stride: int
) -> Crop:
    """`background_certainty` is the weight of "no lesion" and of "no cancer" outside the regions."""
    side = len(pixels)
    targets = np.zeros((CHANNEL_COUNT, side // stride, side // stride), np.float32)
    region_weights = np.zeros_like(targets[: CANCER + 1])
    background_weights = region_weights + np.array(background_certainty, np.float32)[:, None, None]
    for region in sorted(regions, key=lambda region: bool(region.lesion_target)):
        offsets = compute_cell_offsets(region, side, stride)
        distances = np.hypot(*offsets)
        background_weights[:, distances < IGNORED_RADIUS + stride / 2 / region.radii.min()] = 0
        if not np.all((region.center > BORDER_PIXELS) & (region.center < side - BORDER_PIXELS)):
            continue
        is_core = distances <= max(POSITIVE_RADIUS, distances.min())
        weights = np.exp(-2 * (distances[is_core] ** 2 - distances.min() ** 2))
        for channel, target in enumerate((region.lesion_target, region.cancer_target)):
            if target is not None:
                targets[channel, is_core], region_weights[channel, is_core] = target, weights / weights.sum()
        radius = np.sqrt(region.radii.prod())
        targets[LOG_RADIUS, is_core] = np.log(radius / stride / UNIT_RADIUS_CELLS)
        targets[OFFSET_X:, is_core] = offsets[:, is_core] * region.radii[:, None] / radius
    return Crop(pixels[None], targets, region_weights, background_weights, np.zeros_like(targets[0]))


def compute_detection_loss(
    maps: Tensor, targets: Tensor, region_weights: Tensor, background_weights: Tensor, suspected_cells: Tensor
) -> Tensor:
    """The arguments after `maps` are the fields of a batch of `Crop`."""
    logits = maps[:, : CANCER + 1]
    region_loss = functional.binary_cross_entropy_with_logits(
        logits, targets[:, : CANCER + 1], region_weights, reduction="sum"
    )
    # Nearly all cells are easy negatives, so the focal term and each crop's worst cell carry the loss.
    errors = functional.softplus(logits) * background_weights
    background_loss = 0.25 * (errors * logits.sigmoid() ** 2).sum() + 0.4 * errors.amax((2, 3)).sum()
    box_errors = functional.smooth_l1_loss(maps[:, LOG_RADIUS:], targets[:, LOG_RADIUS:], reduction="none", beta=0.1)
    box_loss = (box_errors * region_weights[:, LESION, None]).sum()
    max_probabilities = (maps[:, CANCER].sigmoid() * suspected_cells).amax((1, 2))
    likelihoods = MISLOCATION_PROBABILITY + (1 - MISLOCATION_PROBABILITY) * max_probabilities
    suspicion_loss = -(likelihoods.log() * suspected_cells.amax((1, 2))).sum()
    return (region_loss + background_loss + 0.7 * box_loss + suspicion_loss) / len(maps)
