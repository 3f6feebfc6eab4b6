"""Cluster changes on aligned patches."""

import cv2
import numpy as np
import pytest

from algorithms.priors.clusters import SPOT_PIXEL_MM, classify_cluster
from tests.support import priors

SIDE, MARGIN = 200, 80
MASK = np.hypot(*(np.indices((SIDE, SIDE)) - SIDE / 2)) < 80


def create_patch(count, *, margin=0, offset_mm=0, contrast=0.12, noise=0.01, seed=0):
    side = SIDE + 2 * margin
    pixels = np.float32(0.4 + noise * np.random.default_rng([seed, margin]).standard_normal((side, side)))
    center_mm = side * SPOT_PIXEL_MM / 2
    priors.add_cluster(pixels, (SPOT_PIXEL_MM,) * 2, (center_mm + offset_mm, center_mm), count, contrast)
    return pixels


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("prior_options", [{}, {"offset_mm": 7}, {"contrast": 0.08}, {"noise": 0.025}], ids=str)
@pytest.mark.parametrize(
    ("prior_count", "expected"),
    [(0, ("new", None)), (6, ("larger", (14, 6))), (14, ("stable", (14, 14))), (32, ("smaller", (14, 32)))],
)
def test_counts_are_independent_of_position_contrast_and_noise(prior_count, expected, prior_options, seed):
    prior = create_patch(prior_count, margin=MARGIN, seed=seed, **prior_options)
    assert classify_cluster(create_patch(14, seed=seed), prior, MASK) == expected


@pytest.mark.parametrize("offset_mm", [0, 7])
def test_rearranged_calcifications_are_no_change(offset_mm):
    prior = create_patch(12, margin=MARGIN, offset_mm=offset_mm)[::-1].copy()
    assert classify_cluster(create_patch(12), prior, MASK)[0] in ("stable", None)


def test_cluster_is_not_new_if_the_prior_is_too_noisy_to_show_it():
    assert classify_cluster(create_patch(12), create_patch(0, margin=MARGIN, noise=0.15), MASK) == (None, None)


def test_unchanged_fibres_are_not_a_stable_cluster():
    current, prior = create_patch(0), create_patch(0, margin=MARGIN)
    for pixels, margin in ((current, 0), (prior, MARGIN)):
        pixels[margin + 60 : margin + 140 : 20] += 0.3
        cv2.GaussianBlur(pixels, (0, 0), 0.7, dst=pixels)
    assert classify_cluster(current, prior, MASK) == (None, None)


def test_saturated_prior_has_no_change():
    assert classify_cluster(create_patch(12), np.ones((SIDE + 2 * MARGIN,) * 2, np.float32), MASK) == (None, None)
