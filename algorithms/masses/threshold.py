"""Masses as the brightest class of the histogram (genetic-selection paper, 3.2, which gives no rule)."""

from collections.abc import Iterator

import cv2
import numpy as np
from skimage.filters import threshold_multiotsu

from algorithms.filters import find_peaks
from algorithms.geometry import Image, Mask
from algorithms.view import LesionCandidate, ViewContext

PIXEL_MM = 0.8
MIN_RADIUS_MM = 2.0
MAX_PEAK_COUNT = 30
BIN_COUNT = 64
CLASS_COUNT = 3


def find_masses(view: ViewContext) -> list[LesionCandidate]:
    """Return the largest discs inside the top class. The muscle is brighter, so it is thresholded separately."""
    image = cv2.GaussianBlur(view.get_image(PIXEL_MM), (0, 0), 1).astype(np.float32)
    breast, tissue = view.get_breast_mask(PIXEL_MM), view.get_tissue_mask(PIXEL_MM)
    lesions = []
    for region_mask in (tissue, breast & ~tissue):
        for row, column, radius in _find_bright_discs(image, region_mask):
            center_mm = ((column + 0.5) * PIXEL_MM, (row + 0.5) * PIXEL_MM)
            extent_mm = 2.6 * radius * PIXEL_MM  # a mass is wider than the disc inside it
            score = _compute_prominence(image, breast, row, column, radius)
            lesions.append(LesionCandidate(view, "mass", center_mm, (extent_mm, extent_mm), score))
    return lesions


def _find_bright_discs(image: Image, region_mask: Mask) -> Iterator[tuple[int, int, float]]:
    """Yield row, column and radius, in descending radius."""
    grey_values = np.sort(image[region_mask])
    # Only the brighter half counts: the thin rim would occupy most of the classes.
    counts, edges = np.histogram(grey_values[len(grey_values) // 2 :], BIN_COUNT)
    if np.count_nonzero(counts) < CLASS_COUNT:
        return
    bright = region_mask & (image > threshold_multiotsu(classes=CLASS_COUNT, hist=(counts, edges[1:]))[-1])
    radii = cv2.distanceTransform(np.pad(bright, 1).view(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1].astype(np.float32)
    rows, columns = find_peaks(radii, radii >= MIN_RADIUS_MM / PIXEL_MM, 5 / PIXEL_MM, MAX_PEAK_COUNT)
    yield from zip(rows.tolist(), columns.tolist(), radii[rows, columns].tolist(), strict=True)


def _compute_prominence(image: Image, breast: Mask, row: int, column: int, radius: float) -> float:
    """Score from 0 to 1 a disc's contrast with its surrounding ring, in standard deviations of the breast."""
    rows, columns = np.ogrid[: image.shape[0], : image.shape[1]]
    distance = np.hypot(rows - row, columns - column) / radius
    ring = image[breast & (distance > 1.5) & (distance < 2.5)]
    if not len(ring):
        return 0.0
    contrast = (image[distance < 1].mean() - np.percentile(ring, 75)) / image[breast].std()
    return float(np.tanh(np.maximum(contrast, 0)))
