"""The layout of a detector's output maps, and their decoding into circles."""

from dataclasses import dataclass
from math import dist
from statistics import fmean

import cv2
import numpy as np
from scipy.special import expit

from algorithms.findings import FindingType
from algorithms.geometry import Image, Point
from algorithms.view import CannotAnalyseError, LesionCandidate, ViewContext

# The channels: two logits, log(radius / UNIT_RADIUS_CELLS), and the offset to the lesion's centre in radii.
LESION, CANCER, LOG_RADIUS, OFFSET_X, OFFSET_Y = range(5)
CHANNEL_COUNT = 5
UNIT_RADIUS_CELLS = 3.125
MAX_PEAK_COUNT = 6
BACKGROUND_RANKS = slice(2, 5)  # these peaks are seldom lesions; some vendors' processing raises them all


@dataclass(frozen=True)
class Peak:
    center_mm: Point
    radius_mm: float
    lesion_logit: float
    cancer_logit: float


def decode_peaks(maps: Image, cell_mm: float, origin_mm: Point = (0.0, 0.0)) -> list[Peak]:
    """Return the strongest peaks, none of them inside a stronger one. `origin_mm` is the corner of the first cell."""
    if not np.isfinite(maps).all():
        raise CannotAnalyseError("the detector returned values that are not finite")
    strength = np.maximum(maps[LESION], maps[CANCER])
    rows, columns = np.nonzero(strength == cv2.dilate(strength, np.ones((3, 3), np.uint8)))
    peaks: list[Peak] = []
    for index in np.argsort(-strength[rows, columns], kind="stable")[: 4 * MAX_PEAK_COUNT]:
        row, column = rows[index], columns[index]
        radius_mm = UNIT_RADIUS_CELLS * cell_mm * float(np.exp(np.clip(maps[LOG_RADIUS, row, column], -1.5, 1.5)))
        offset_mm = np.clip(maps[OFFSET_X:, row, column], -1, 1) * radius_mm
        x_mm, y_mm = (origin_mm + (np.array([column, row]) + 0.5) * cell_mm + offset_mm).tolist()
        if all(dist((x_mm, y_mm), other.center_mm) > 1.2 * max(radius_mm, other.radius_mm) + 2 for other in peaks):
            neighbours = maps[: CANCER + 1, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
            peaks.append(Peak((x_mm, y_mm), radius_mm, *neighbours.max((1, 2)).tolist()))
    return peaks[:MAX_PEAK_COUNT]


def create_candidates(view: ViewContext, kind: FindingType, peaks: list[Peak]) -> list[LesionCandidate]:
    cancer_logits = sorted((peak.cancer_logit for peak in peaks), reverse=True)
    background_logit = fmean(cancer_logits[BACKGROUND_RANKS] or cancer_logits[-1:])
    return [
        LesionCandidate(
            view,
            kind,
            peak.center_mm,
            (2 * peak.radius_mm, 2 * peak.radius_mm),
            score=float(expit(peak.lesion_logit)),
            cancer_score=float(expit(peak.cancer_logit)),
            background_logit=background_logit,
        )
        for peak in peaks
    ]
