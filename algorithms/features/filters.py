"""Texture features from filter responses."""

import cmath
from collections.abc import Iterator
from functools import cache
from itertools import combinations_with_replacement
from math import log

import cv2
import numpy as np
import pywt
from scipy import fft, ndimage
from skimage.feature import hog

from algorithms.features.region import Region
from algorithms.statistics import EPSILON, Floats, NamedValues, compute_entropy, compute_named_statistics

LAWS_VECTORS = {
    "L5": (1, 4, 6, 4, 1),
    "E5": (-1, -2, 0, 2, 1),
    "S5": (-1, 0, 2, 0, -1),
    "W5": (-1, 2, 0, -2, 1),
    "R5": (1, -4, 6, -4, 1),
}
LAWS_PAIRS = tuple(combinations_with_replacement(LAWS_VECTORS, 2))
LAWS_STATISTICS = ("mean", "std", "range", "skewness", "kurtosis")
GABOR_SCALES, GABOR_ORIENTATIONS = 4, 6
FINEST_WAVELENGTH = 3  # pixels
BANDWIDTH = 0.55  # Kovesi's sigmaOnf: about two octaves
BORDER_PIXELS = 8
TEXTON_COUNT = 8


def measure_laws(region: Region) -> NamedValues:
    """Measure Laws 1979 energies where the whole kernel lies in the mask, so that masked pixels have no effect."""
    interior = ndimage.minimum_filter(region.mask, 5)

    def compute_energy(x_vector: str, y_vector: str) -> Floats:
        kernel_x, kernel_y = (np.array(LAWS_VECTORS[name], np.float32) for name in (x_vector, y_vector))
        return np.asarray(np.abs(cv2.sepFilter2D(region.pixels, cv2.CV_64F, kernel_x, kernel_y)[interior]), np.float64)

    values: NamedValues = {}
    for first, second in LAWS_PAIRS:
        values |= compute_named_statistics(
            (compute_energy(first, second) + compute_energy(second, first)) / 2, LAWS_STATISTICS, f"{second}{first}_"
        )
    return values


def _apply_log_gabor_bank(
    region: Region, wavelength_ratio: float, orientations: list[int]
) -> Iterator[tuple[str, Floats]]:
    """Yield the amplitudes in the mask under Kovesi's log-Gabor filters. `orientations` has a count per scale."""
    # The FFT is periodic. Symmetric padding keeps the wrap-around discontinuity away from the image.
    border = [
        (BORDER_PIXELS, fft.next_fast_len(side + 2 * BORDER_PIXELS) - side - BORDER_PIXELS)
        for side in region.pixels.shape
    ]
    spectrum, padded_mask = fft.fft2(np.pad(region.pixels, border, "symmetric")), np.pad(region.mask, border)
    row_count, column_count = padded_mask.shape
    frequency = (fft.fftfreq(column_count) + 1j * fft.fftfreq(row_count)[:, None]).astype(np.complex64)
    log_radius = np.log(np.abs(frequency) + EPSILON)

    @cache
    def compute_angular_window(orientation_index: int, orientation_count: int) -> Floats:
        off_axis = np.abs(np.angle(frequency * cmath.rect(1, -orientation_index * np.pi / orientation_count)))
        return np.asarray((1 + np.cos(np.minimum(off_axis * orientation_count / 2, np.pi))) / 2)

    for scale, orientation_count in enumerate(orientations):
        log_wavelength = log(FINEST_WAVELENGTH * wavelength_ratio**scale)
        band = spectrum * np.exp(-((log_radius + log_wavelength) ** 2) / (2 * log(BANDWIDTH) ** 2))
        for orientation_index in range(orientation_count):
            response = fft.ifft2(band * compute_angular_window(orientation_index, orientation_count))
            yield f"{scale}_{orientation_index}", np.abs(response[padded_mask]).astype(np.float64)


def measure_gabor(region: Region) -> NamedValues:
    amplitudes, energies = {}, {}
    for name, response in _apply_log_gabor_bank(region, 2.1, [GABOR_ORIENTATIONS] * GABOR_SCALES):
        amplitudes[f"amplitude_{name}"], energies[f"energy_{name}"] = response.mean(), (response**2).mean()
    return amplitudes | energies | {"mean": float(np.mean(list(amplitudes.values())))}


def measure_patterns(region: Region) -> NamedValues:
    """Measure the descriptors that the thesis averages to one number each."""
    pixels = region.pixels.astype(np.float64)
    # A curvelet tiling: dyadic scales, and twice the orientations at every second one.
    curvelets = [response.mean() for _, response in _apply_log_gabor_bank(region, 2.0, [8, 4, 4])]
    wavelets = [np.abs(band).mean() for level in pywt.wavedec2(pixels, "haar", level=3)[1:] for band in level]
    gradient_y, gradient_x = (ndimage.gaussian_filter(pixels, 1.5, order) for order in ((1, 0), (0, 1)))
    # The angle between each gradient and the direction to the centroid: uniform in a smooth, round mass.
    to_centre = (np.argwhere(region.mask).mean(axis=0) - np.argwhere(region.mask)) @ (1j, 1)
    divergence = np.abs(np.angle((gradient_x + 1j * gradient_y)[region.mask] * to_centre.conj()))
    resized = cv2.resize(pixels, (60, 60), interpolation=cv2.INTER_AREA)
    return {
        "curvelets": float(np.mean(curvelets)),
        "wavelets": float(np.mean(wavelets)),
        "gradient_divergence": divergence.mean(),
        **{f"hog_{cells}": hog(resized, 9, (60 // cells, 60 // cells), (1, 1)).mean() for cells in (3, 5)},
        "textons": _compute_texton_entropy(
            np.stack([gradient_y, gradient_x, ndimage.gaussian_laplace(pixels, 1.5)], -1)[region.mask]
        ),
    }


def _compute_texton_entropy(responses: Floats) -> float:
    """Return the entropy of the pixels' distribution over k-means clusters of their filter `responses`."""
    if len(responses) < TEXTON_COUNT:
        return 0.0
    initial_labels = np.argsort(np.argsort(responses[:, -1])) * TEXTON_COUNT // len(responses)  # deterministic
    criteria = (cv2.TERM_CRITERIA_MAX_ITER, 10, 0)
    _, labels, _ = cv2.kmeans(
        responses.astype(np.float32),
        TEXTON_COUNT,
        initial_labels.astype(np.int32),
        criteria,
        1,
        cv2.KMEANS_USE_INITIAL_LABELS,
    )
    return float(compute_entropy(np.bincount(labels.ravel().astype(np.intp)) / len(labels)))
