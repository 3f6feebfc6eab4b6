"""Lesion descriptors and malignancy, from one network on a crop of the lesion."""

from collections.abc import Sequence
from statistics import fmean

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from algorithms.findings import MARGINS, MORPHOLOGIES, SHAPES, FindingType
from algorithms.geometry import Image, compute_bounding_box
from algorithms.models.manifest import SCORE_WEIGHTS_MODEL
from algorithms.view import LesionCandidate, cache_per_instance

MODEL = "lesions"
SIDE = 128
BORDER_MM = 1.0  # the margin of the training crops
MAX_CLUSTER_EXTENT_MM = 30.0  # in a larger crop, single calcifications are not resolved
LEXICON = {"shape": SHAPES, "margin": MARGINS, "morphology": MORPHOLOGIES}
OUTPUTS = ("mass", "calcification_cluster", "birads", *SHAPES, *MARGINS, *MORPHOLOGIES)
# The terms of a detected lesion's log-odds. `mammocad train` fits their weights.
SCORE_FEATURES: dict[FindingType, tuple[str, ...]] = {
    "mass": ("cancer", "lesion", "background", "crop"),
    "calcification_cluster": ("cancer", "lesion", "crop"),
}


def prepare_network_input(lesion: LesionCandidate, side: int = SIDE) -> tuple[Image, NDArray[np.float32]]:
    """Return the standardised crop, zero-padded to a square, and the type, size and elongation of the lesion."""
    is_mass = lesion.kind == "mass"
    center_mm, extent_mm = (
        (lesion.center_mm, lesion.extent_mm) if lesion.is_boxed else compute_bounding_box(lesion.outline_mm)
    )
    padded_mm = np.add(extent_mm, 2 * BORDER_MM)
    window_mm = padded_mm if is_mass else np.minimum(padded_mm, MAX_CLUSTER_EXTENT_MM)
    pixel_mm = window_mm.max() / side
    width, height = np.maximum(np.round(window_mm / pixel_mm), 1).astype(int)
    pixels = lesion.view.sample_window(tuple(center_mm - window_mm / 2), (height, width), pixel_mm)
    if not is_mass:
        pixels = pixels - np.float32(0.8) * cv2.GaussianBlur(pixels, (0, 0), min(2.0 / pixel_mm, side / 6))
    square = np.zeros((side, side), np.float32)
    top, left = (side - height) // 2, (side - width) // 2
    square[top : top + height, left : left + width] = (pixels - pixels.mean()) / (pixels.std() + 1e-4)
    size, elongation = np.log(padded_mm.max() / 16), 2 * np.log(padded_mm.max() / padded_mm.min())
    return square, np.array([is_mass, size * is_mass, size * (not is_mass), elongation], np.float32)


@cache_per_instance
def infer_logits(lesion: LesionCandidate) -> dict[str, float]:
    """A lesion with a `cancer_score` gets no test-time augmentation, since an exam has dozens of them."""
    square, metadata = prepare_network_input(lesion)
    augmented = [square[::-1, ::-1], square.T, square[::-1, ::-1].T] if lesion.cancer_score is None else []
    inputs = np.stack([square, *augmented])[:, None]
    (outputs,) = lesion.view.models.run_graph(MODEL, inputs, np.tile(metadata, (len(inputs), 1)))
    return dict(zip(OUTPUTS, outputs.mean(axis=0).tolist(), strict=True))


def predict_malignancy(lesion: LesionCandidate) -> float:
    """Combine the network with the detector's scores, since the network was trained on true lesions only."""
    if lesion.cancer_score is None:
        return float(lesion.score * expit(_infer_crop_logit(lesion)))
    weights = lesion.view.models.get_settings(SCORE_WEIGHTS_MODEL)[lesion.kind]
    features = compute_score_features(lesion)
    return float(expit(weights["intercept"] + sum(weights[name] * value for name, value in features.items())))


def compute_score_features(lesion: LesionCandidate) -> dict[str, float]:
    """Return the SCORE_FEATURES of a lesion that has a `cancer_score`."""
    lesion_logit, cancer_logit = logit(np.clip([lesion.score, lesion.cancer_score or 0], 1e-6, 1 - 1e-6)).tolist()
    features = {
        "cancer": cancer_logit,
        "lesion": lesion_logit,
        "background": lesion.background_logit,
        "crop": _infer_crop_logit(lesion),
    }
    return {name: features[name] for name in SCORE_FEATURES[lesion.kind]}


def _infer_crop_logit(lesion: LesionCandidate) -> float:
    return fmean(infer_logits(lesion)[output] for output in (lesion.kind, "birads"))


def predict_shape(lesion: LesionCandidate) -> str:
    return _predict_term(lesion, SHAPES)


def predict_margin(lesion: LesionCandidate) -> str:
    return _predict_term(lesion, MARGINS)


def predict_morphology(lesion: LesionCandidate) -> str:
    return _predict_term(lesion, MORPHOLOGIES)


def _predict_term(lesion: LesionCandidate, terms: Sequence[str]) -> str:
    return max(terms, key=infer_logits(lesion).__getitem__)
