"""Reject images that show no breast. A model finds nothing in a test pattern, which would be reported as normal.

The limits lie outside the range of 3286 public film and digital mammograms.
"""

import cv2
import numpy as np

from algorithms.anatomy.silhouette import DownsampledImage, Silhouette
from algorithms.geometry import Image

MIN_CONTRAST = 0.02
MAX_NOISE_RATIO = 0.3  # relative to the contrast
MAX_LOCAL_NOISE_RATIO = 0.15
MAX_NOISY_FRACTION = 0.005
TEXTURE_SIGMA_PIXELS = 2.5
MIN_TEXTURE = 0.0005  # relative to the contrast; the lowest of 594 public mammograms is 0.0015
MIN_TEXTURE_TO_NOISE = 0.045  # their lowest is 0.11, and white noise gives 0.02

BLANK = "the image is blank"
NOISE = "the image shows only noise"
PARTLY_NOISE = "part of the image is noise, so its pixel data is corrupt"
TRUNCATED = "constant rows cross the breast, so its pixel data is truncated or corrupt"
NO_BREAST = "the image does not show a breast"
NO_TEXTURE = "the image has no tissue texture"


def get_rejection_reason(image: DownsampledImage, *, is_tile: bool = False) -> str | None:
    """Return why `image`, in stored orientation, is not a mammogram, or None. A tile needs no skin line."""
    noise = float(np.median(image.noise))
    if max(image.contrast, noise) < MIN_CONTRAST:
        return BLANK
    if noise > MAX_NOISE_RATIO * image.contrast:
        return NOISE
    min_local_noise = cv2.erode(image.noise, np.ones((5, 5), np.uint8))  # burned-in text has gaps, noise none
    if np.mean(min_local_noise > MAX_LOCAL_NOISE_RATIO * max(image.contrast, 0.5)) > MAX_NOISY_FRACTION:
        return PARTLY_NOISE
    if not is_tile and not has_breast_silhouette(image):
        return NO_BREAST
    if not _has_tissue_texture(image):
        return NO_TEXTURE
    return TRUNCATED if _is_truncated(image) else None


def has_breast_silhouette(image: DownsampledImage) -> bool:
    return any(_is_breast(image, silhouette) for silhouette in image.silhouettes)


def _has_tissue_texture(image: DownsampledImage) -> bool:
    """Test for structure of about 1 cm inside the object, which neither smooth shading nor white noise has."""
    is_interior = cv2.erode((image.normalised > 0.15).astype(np.uint8), np.ones((5, 5), np.uint8)) > 0
    if not is_interior.any():
        return False

    def blur_interior(values: Image, sigma: float) -> Image:
        weights = is_interior.astype(np.float32)
        total, total_weight = (cv2.GaussianBlur(array, (0, 0), sigma) for array in (values * weights, weights))
        return np.asarray(total / np.maximum(total_weight, 1e-6), np.float32)

    detail = image.brightness
    for _ in range(2):  # the second pass removes curved shading
        detail = detail - blur_interior(detail, TEXTURE_SIGMA_PIXELS)
    texture = np.median(np.abs(blur_interior(detail, 0.6 * TEXTURE_SIGMA_PIXELS)[is_interior]))
    return bool(texture > max(MIN_TEXTURE * image.contrast, MIN_TEXTURE_TO_NOISE * np.median(image.noise[is_interior])))


def _is_breast(image: DownsampledImage, silhouette: Silhouette) -> bool:
    """Test for one convex object with one straight side, on a dark and uniform background."""
    air = ~silhouette.foreground
    air_interior = cv2.erode(air.astype(np.uint8), np.ones((5, 5), np.uint8)) > 0
    if air.mean() < 0.08 or not air_interior.any():
        return False
    slope = np.median(np.hypot(*np.gradient(cv2.blur(image.normalised, (3, 3))))[air_interior])
    area = silhouette.mask.sum()
    solidity = area / cv2.contourArea(cv2.convexHull(cv2.findNonZero(silhouette.mask.astype(np.uint8))))
    straight_edge_score = max(silhouette.straight_edge_scores.values())
    # Around a distinct shape, the uneven background of a film is allowed.
    slope_factor = 2 if straight_edge_score > 0.6 and solidity > 0.85 and air.mean() > 0.25 else 1
    return bool(
        np.median(image.normalised[air]) < (0.2 if slope < 0.0015 else 0.05)  # beside black padding, air can be grey
        and slope < 0.0025 * slope_factor
        and area > 0.6 * silhouette.foreground.sum()
        and solidity > (0.65 if air.mean() > 0.25 else 0.95)  # a breast that nearly fills the detector is convex
        and silhouette.mask[silhouette.box].mean() < 0.93
        and straight_edge_score > 0.15
        and np.median(image.brightness[silhouette.mask]) < 0.97  # a white background means wrong polarity
    )


def _is_truncated(image: DownsampledImage) -> bool:
    """Detect the fill that replaces missing data: constant rows that cut through the breast."""
    is_constant = np.ptp(image.brightness, axis=1) < 1e-5
    row_count = len(is_constant)
    tissue = (image.normalised > 0.15).sum(axis=1)
    # The maximum could be a line along the detector's edge.
    depth = np.percentile(tissue[~is_constant], 95) if not is_constant.all() else 0

    def is_cut_at(row: int, min_fraction: float) -> bool:
        return 0 <= row < row_count and bool(tissue[row] > min_fraction * depth)

    bands = np.flatnonzero(np.diff(is_constant, prepend=False, append=False)).reshape(-1, 2).tolist()
    is_letterboxed = any(start == 0 and is_cut_at(end + 2, 0.5) for start, end in bands)  # or collimated
    for start, end in bands:
        if end < row_count:
            is_inner_band = 0.1 * row_count < start < 0.9 * row_count
            is_fill = is_inner_band and is_cut_at(start - 3, 0.3) and is_cut_at(end + 2, 0.3)
        elif image.normalised[-1, 0] > 0.15:
            max_fraction = 0.15 if image.brightness[-1, 0] > 0.97 else 0.05  # a film can have a white margin
            is_fill = end - start > max_fraction * row_count
        else:
            is_fill = end - start > 0.05 * row_count and is_cut_at(start - 3, 0.65) and not is_letterboxed
        if is_fill:
            return True
    return False
