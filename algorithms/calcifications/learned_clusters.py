"""Calcification clusters, from a network that detects each as a whole."""

import numpy as np

from algorithms.geometry import Image, compute_bounding_box, pad_to_multiple, rasterise_outline
from algorithms.peaks import CANCER, create_candidates, decode_peaks
from algorithms.view import LesionCandidate, Patch, ViewContext

MODEL = "clusters"
PIXEL_MM = 0.22
MAX_NATIVE_PIXEL_MM = 0.25
STRIDE = 16  # input pixels per cell of the maps
MIN_TISSUE_VALUE = 1 / 255
MIN_CANDIDATE_SCORE = 0.15


def prepare_network_input(view: ViewContext) -> Patch:
    """Return the breast's bounding box, with background 0 and tissue from MIN_TISSUE_VALUE to 1."""
    center_mm, (width_mm, height_mm) = compute_bounding_box(view.breast_outline_mm)
    origin_mm = (center_mm[0] - width_mm / 2, center_mm[1] - height_mm / 2)
    shape = (max(1, int(height_mm / PIXEL_MM)), max(1, int(width_mm / PIXEL_MM)))
    mask = rasterise_outline(view.breast_outline_mm, shape, PIXEL_MM, origin_mm)
    pixels = view.sample_window(origin_mm, shape, PIXEL_MM) * mask
    pixels = np.maximum(pixels / max(float(pixels.max()), 1e-6), np.float32(MIN_TISSUE_VALUE)) * mask
    return Patch(pad_to_multiple(pixels, STRIDE, 0), PIXEL_MM, origin_mm)


def infer_maps(view: ViewContext) -> tuple[Patch, Image]:
    view.require_pixel_size(MAX_NATIVE_PIXEL_MM)
    patch = prepare_network_input(view)
    return patch, view.models.run_graph(MODEL, patch.pixels[None, None])[0][0]


def find_clusters(view: ViewContext) -> list[LesionCandidate]:
    patch, maps = infer_maps(view)
    maps[: CANCER + 1] -= np.reshape(view.models.get_settings(MODEL)["logit_offsets"], (2, 1, 1))
    peaks = decode_peaks(maps, STRIDE * PIXEL_MM, patch.origin_mm)
    candidates = create_candidates(view, "calcification_cluster", peaks)
    return [candidate for candidate in candidates if candidate.score >= MIN_CANDIDATE_SCORE]
