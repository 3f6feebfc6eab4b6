"""Classify a calcification cluster's change from its bright spots, in aligned patches of both views."""

import cv2
import numpy as np

from algorithms.filters import find_peaks
from algorithms.geometry import Image, Mask
from algorithms.prior_records import Change

SPOT_PIXEL_MM = 0.1
SPOT_SIGMA_MM = 0.15
SPOT_SPACING_MM = 0.3
MATCH_RADIUS_MM = 0.4
MIN_SPOT_Z_SCORE = 4.0
MIN_RELATIVE_STRENGTH = 0.4  # of a spot, to the third strongest of either view
MIN_MATCH_RATIO = 0.5  # of a spot's strength, at its position in the other view
HYSTERESIS = 0.75  # from this fraction of the threshold, an unmatched spot may be another one that has moved
MIN_SPOT_COUNT = 3
MIN_COUNT_CHANGE = 0.25
MAX_NEW_FRACTION = 0.2  # of a new cluster's spot count, in the prior
MIN_ALIGNMENT_SCORE = 0.15  # of the score of identical spots
MAX_PEAK_COUNT = 500


def classify_cluster(current: Image, prior: Image, mask: Mask) -> tuple[Change | None, tuple[int, int] | None]:
    """Return the change of the cluster in `mask`, and its spot counts in the current and the prior view.

    The patches have pixels of SPOT_PIXEL_MM and one grey scale. `prior` is larger by an equal margin on each side,
    which is searched for the cluster.
    """
    (current, noise), (searched, prior_noise) = _compute_spot_response(current), _compute_spot_response(prior)
    # The noisier view sets the threshold, so that a spot which it could not show is no evidence of a change.
    min_strength = MIN_SPOT_Z_SCORE * max(noise, prior_noise)
    prior = _align_spots(current * mask, searched, min_strength)
    spots, prior_spots = _measure_spots(current, prior, mask), _measure_spots(prior, current, mask)
    strengths = np.sort(np.r_[np.zeros(MIN_SPOT_COUNT), spots[0], prior_spots[0]])
    threshold = max(min_strength, MIN_RELATIVE_STRENGTH * float(strengths[-MIN_SPOT_COUNT]))

    def count_unmatched(measurements: tuple[Image, Image], min_value: float) -> int:
        values, other_values = measurements
        return int(((values >= min_value) & (other_values < MIN_MATCH_RATIO * values)).sum())

    gained_count, lost_count = count_unmatched(spots, threshold), count_unmatched(prior_spots, threshold)
    shared_count = int((spots[0] >= threshold).sum()) - gained_count
    counts = count, prior_count = shared_count + gained_count, shared_count + lost_count
    # Calcifications at different depths move relative to each other, so only a net difference is a change.
    net_gain = gained_count - count_unmatched(prior_spots, HYSTERESIS * threshold)
    net_loss = lost_count - count_unmatched(spots, HYSTERESIS * threshold)
    if net_gain >= MIN_SPOT_COUNT and prior_count <= MAX_NEW_FRACTION * count:
        typical_strength = float(np.median(spots[0][spots[0] >= threshold]))
        nearby_count = _count_nearby_spots(searched, mask, max(threshold, HYSTERESIS * typical_strength))
        may_have_moved = nearby_count >= MIN_SPOT_COUNT and nearby_count > MAX_NEW_FRACTION * count
        return None if may_have_moved else "new", None
    if net_gain >= max(2, MIN_COUNT_CHANGE * prior_count) and prior_count:
        return "larger", counts
    if net_loss >= max(2, MIN_COUNT_CHANGE * count) and count:
        return "smaller", counts
    is_similar = abs(count - prior_count) <= (1 if min(counts) < 20 else 2) and min(counts) >= MIN_SPOT_COUNT
    return ("stable", counts) if is_similar else (None, None)


def _compute_spot_response(patch: Image) -> tuple[Image, float]:
    """Return the smaller principal curvature, which is near 0 on a fibre, and the curvature's robust deviation."""
    smoothed = cv2.GaussianBlur(patch, (0, 0), SPOT_SIGMA_MM / SPOT_PIXEL_MM)
    xx, yy, xy = (cv2.Sobel(smoothed, cv2.CV_32F, *orders) for orders in ((2, 0), (0, 2), (1, 1)))
    mean_curvature = -(xx + yy) / 2
    response = np.asarray(mean_curvature - np.hypot((xx - yy) / 2, xy), np.float32)
    is_textured = mean_curvature != 0  # air and saturated pixels have no noise
    return response, 1.48 * float(np.median(np.abs(mean_curvature[is_textured]))) if is_textured.any() else np.inf


def _align_spots(current: Image, prior: Image, min_strength: float) -> Image:
    """Return the window of `prior` whose spots coincide best with those of `current`, or else the central one."""
    template, searched = (
        cv2.GaussianBlur((response / min_strength - HYSTERESIS).clip(0, 0.5), (0, 0), 0.25 / SPOT_PIXEL_MM)
        for response in (current, prior)
    )
    scores = cv2.matchTemplate(searched, template, cv2.TM_CCORR)
    _, max_score, _, (x, y) = cv2.minMaxLoc(scores)
    if max_score <= MIN_ALIGNMENT_SCORE * float(np.square(template).sum()) or not template.any():
        x = y = len(scores) // 2
    return prior[y : y + current.shape[0], x : x + current.shape[1]]


def _count_nearby_spots(response: Image, mask: Mask, min_strength: float) -> int:
    """Return the highest count of spots that `mask` covers at any position in the larger `response`."""
    is_peak = np.zeros_like(response)
    is_peak[find_peaks(response, response >= min_strength, SPOT_SPACING_MM / SPOT_PIXEL_MM, MAX_PEAK_COUNT)] = 1
    return round(float(cv2.matchTemplate(is_peak, mask.astype(np.float32), cv2.TM_CCORR).max()))


def _measure_spots(response: Image, other_response: Image, mask: Mask) -> tuple[Image, Image]:
    """Return the strength of each peak in `mask`, and the maximum of `other_response` near it."""
    peaks = find_peaks(response, mask, SPOT_SPACING_MM / SPOT_PIXEL_MM, MAX_PEAK_COUNT)
    side = 2 * round(MATCH_RADIUS_MM / SPOT_PIXEL_MM) + 1
    nearby = cv2.dilate(other_response, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side)))
    return response[peaks], np.asarray(nearby[peaks], np.float32)
