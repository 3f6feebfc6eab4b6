"""The crops that the cluster detector learns from."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from algorithms.calcifications.learned_clusters import PIXEL_MM, STRIDE, prepare_network_input
from algorithms.calcifications.spots import estimate_noise_level
from algorithms.geometry import Image, Points
from algorithms.labelled import Case, Label
from algorithms.training.detection.examples import CLUSTER_KIND, Example, Region, read_examples
from algorithms.training.detection.targets import Crop, create_crop, cut_crop
from algorithms.training.networks import augment
from algorithms.training.networks.loop import sample_across_groups, sample_item
from algorithms.training.run import TrainingRun
from algorithms.view import Patch, ViewContext

type Pixels = NDArray[np.uint8]

CROP_SIDE = 128
MAX_SCALE = 1.25
CLUSTER_VIEW_COUNT, OTHER_VIEW_COUNT = 7, 10  # for each step
MALIGNANT_TARGET = 0.97
BIOPSIED_BENIGN_TARGET = 0.1  # a radiologist thought it suspicious
PASTE_PROBABILITY = 0.4
MAX_PASTED_RADIUS_PIXELS = 100
MIN_SPOT_COUNT = 3
MIN_SPOT_HEIGHT = 2.2  # in units of the donor's noise
DOWNSAMPLING_PROBABILITY = 0.15
DOWNSAMPLED_PIXEL_MM = (0.27, 0.42)
BRIGHT_CELL_COUNT = 250
HARD_POINT_PROBABILITY = 0.6


def read_cluster_examples(training_run: TrainingRun) -> list[Example]:
    """Return the crops of clusters, and the whole views that have no unlisted malignant cluster."""
    cases = list(filter(is_informative, training_run.cases))
    return list(read_examples(training_run, "clusters", cases, _prepare_input, create_region))


def is_informative(case: Case) -> bool:
    if case.is_crop:
        return bool(case.get_labels(CLUSTER_KIND))
    return bool(case.complete & {CLUSTER_KIND, "cancer"}) or (case.cancer is False and not case.labels)


def _prepare_input(view: ViewContext, case: Case) -> Patch:
    return Patch(view.get_image(PIXEL_MM), PIXEL_MM, (0.0, 0.0)) if case.is_crop else prepare_network_input(view)


def create_region(case: Case, label: Label, center: Points, radii: Points) -> Region:
    """A lesion of another kind has no targets, since it may have calcified."""
    if label.kind != CLUSTER_KIND:
        return Region(center, radii)
    is_malignant = case.is_malignant(label)
    benign_target = BIOPSIED_BENIGN_TARGET if label.pathology == "benign" else 0.0
    cancer_target = None if is_malignant is None else MALIGNANT_TARGET if is_malignant else benign_target
    return Region(center, np.maximum(radii, STRIDE), 1.0, cancer_target)


class ClusterCropSampler:
    def __init__(self, examples: Sequence[Example]) -> None:
        self.views: dict[str, list[Example]] = defaultdict(list)  # by source
        self.cluster_views: dict[str, list[Example]] = defaultdict(list)
        self.donors: dict[str, list[tuple[Example, Region]]] = defaultdict(list)
        for example in examples:
            source, clusters = example.case.source, [region for region in example.regions if region.lesion_target]
            if not example.case.is_crop:
                self.views[source].append(example)
                if clusters:
                    self.cluster_views[source].append(example)
            for region in clusters:
                if region.radii.max() < MAX_PASTED_RADIUS_PIXELS:
                    self.donors[source].append((example, region))

    def draw_crops(self, random: Generator) -> Iterator[Crop]:
        """Yield crops on real and pasted clusters, and crops on hard negatives and bright points elsewhere."""
        examples = sample_across_groups(random, self.cluster_views, CLUSTER_VIEW_COUNT)
        for index, example in enumerate(examples + sample_across_groups(random, self.views, OTHER_VIEW_COUNT)):
            pixels, regions = _load_pixels(example), list(example.regions)
            if self.donors and not regions and random.random() < PASTE_PROBABILITY:
                ((donor, region),) = sample_across_groups(random, self.donors, 1)
                regions += paste_cluster(random, pixels, _load_pixels(donor), region, example.native_pixel_mm)
            if example.native_pixel_mm < DOWNSAMPLED_PIXEL_MM[0] and random.random() < DOWNSAMPLING_PROBABILITY:
                pixels = _simulate_coarse_pixels(random, pixels)
            centers = []
            if clusters := [region for region in regions if region.lesion_target]:
                cluster = sample_item(random, clusters)
                centers.append(cluster.center + cluster.radii * random.uniform(-0.2, 0.2, 2))
            if index >= CLUSTER_VIEW_COUNT:
                is_hard = example.hard_points and random.random() < HARD_POINT_PROBABILITY
                centers.append(example.sample_hard_point(random) if is_hard else _sample_bright_point(random, pixels))
            for center in centers:
                scale = augment.sample_log_uniform(random, MAX_SCALE)
                crop, moved_regions = cut_crop(random, pixels, regions, center, CROP_SIDE, scale)
                yield create_crop(
                    crop / np.float32(255), moved_regions, _get_background_certainty(example.case), STRIDE
                )


def _load_pixels(example: Example) -> Pixels:
    return np.asarray(cv2.convertScaleAbs(example.pixels.astype(np.float32), alpha=255), np.uint8)


def _get_background_certainty(case: Case) -> tuple[float, float]:
    return (1.0, 1.0) if CLUSTER_KIND in case.complete or case.has_calcifications is False else (0.2, 1.0)


def paste_cluster(
    random: Generator, pixels: Pixels, donor: Pixels, region: Region, native_pixel_mm: float
) -> list[Region]:
    """Add only the bright spots of `region` to `pixels`, in place. Return the new region, unless too few stand out."""
    scale = random.uniform(0.8, 1.15)
    center, radii = _sample_tissue_point(random, pixels), region.radii * scale
    left, top = np.maximum(center - 1.7 * radii, 0).astype(int)
    right, bottom = np.minimum(center + 1.7 * radii + 1, pixels.shape[::-1]).astype(int)
    window = pixels[top:bottom, left:right]
    linear = np.diag(random.choice((-scale, scale), 2))
    affine = np.column_stack([linear, center - (left, top) - linear @ region.center])
    detail = _extract_detail(donor)
    spots = augment.warp_image(np.maximum(detail / max(estimate_noise_level(detail), 1) - 1.5, 0), affine, window.shape)
    rows, columns = np.ogrid[top:bottom, left:right]
    distances = np.hypot((columns - center[0]) / radii[0], (rows - center[1]) / radii[1])
    spots *= np.interp(distances, (0.9, 1.1), (1, 0)) * (window > 0)
    blur_sigma = 0.5 * np.sqrt(max(0.0, (native_pixel_mm / PIXEL_MM) ** 2 - 1))
    spots = augment.blur_image(spots, max(blur_sigma, 0.3))
    if cv2.connectedComponents((spots > MIN_SPOT_HEIGHT).view(np.uint8))[0] <= MIN_SPOT_COUNT:
        return []
    gain = max(estimate_noise_level(_extract_detail(window)), 2.0) * random.uniform(1.3, 2.6)
    window[:] = (window + gain * spots).clip(1, 255) * (window > 0)
    return [replace(region, center=center, radii=radii)]


def _extract_detail(pixels: Pixels) -> Image:
    return np.asarray(cv2.subtract(pixels, cv2.medianBlur(pixels, 9), dtype=cv2.CV_32F), np.float32)


def _sample_tissue_point(random: Generator, pixels: Pixels) -> Points:
    """Return a point at least 10 mm inside the breast, more often in bright tissue."""
    weights = cv2.erode(pixels[::STRIDE, ::STRIDE], np.ones((7, 7), np.uint8), borderValue=0) + 1e-6
    cell = np.unravel_index(random.choice(weights.size, p=weights.ravel() / weights.sum()), weights.shape)
    return np.asarray((np.array(cell[::-1]) + random.random(2)) * STRIDE)


def _sample_bright_point(random: Generator, pixels: Pixels) -> Points:
    """Return one of the cells with the brightest specks. One draw in five includes the skin."""
    top_hat = np.asarray(cv2.morphologyEx(pixels, cv2.MORPH_TOPHAT, np.ones((5, 5), np.uint8)))
    heights = top_hat.reshape(len(pixels) // STRIDE, STRIDE, -1, STRIDE).max((1, 3))
    if random.random() < 0.8:
        heights = heights * cv2.erode((pixels[::STRIDE, ::STRIDE] > 0).view(np.uint8), np.ones((3, 3), np.uint8))
    order = np.argsort(-cv2.blur(heights.astype(np.float32), (2, 2)), axis=None)[:BRIGHT_CELL_COUNT]
    cell = np.unravel_index(order[int(random.random() ** 3 * len(order))], heights.shape)
    return np.asarray(np.array(cell[::-1], np.float64) * STRIDE)


def _simulate_coarse_pixels(random: Generator, pixels: Pixels) -> Pixels:
    """Downsample and compress, as some sources are, so that sharpness implies no label."""
    scale_x, scale_y = PIXEL_MM / random.uniform(*DOWNSAMPLED_PIXEL_MM, 2)
    coarse = cv2.resize(pixels, None, fx=scale_x, fy=scale_y, interpolation=cv2.INTER_LINEAR)
    encoded = cv2.imencode(".jpg", coarse, [cv2.IMWRITE_JPEG_QUALITY, int(random.integers(70, 96))])[1]
    restored = cv2.resize(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE)), pixels.shape[::-1])
    return np.asarray(np.maximum(restored, 1) * (pixels > 0), np.uint8)
