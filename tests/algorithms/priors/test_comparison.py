"""Change classification on warped copies of a phantom."""

from dataclasses import replace
from datetime import date

import cv2
import numpy as np
import pytest

from algorithms.mammogram import ImageGeometry, Mammogram
from algorithms.priors import comparison
from algorithms.volume import Slice
from tests.support import dicom, factories, priors

PIXEL_MM, SHAPE, CENTER_MM = (0.15, 0.15), (900, 640), (36.0, 66.0)


def create_pixels(seed=0):
    noise = np.random.default_rng(seed).standard_normal(SHAPE, np.float32)
    pixels = np.float32(dicom.create_breast_image(shape=SHAPE, seed=seed))
    return cv2.GaussianBlur(pixels, (0, 0), 0.8) * (1 + 1.2 * cv2.GaussianBlur(noise, (0, 0), 6))


def compare_pixels(pixels, prior_pixels, finding, projection="CC"):
    view = priors.replace_pixels(Mammogram("1.1", "L", "CC", ImageGeometry(SHAPE, PIXEL_MM), None), pixels)
    prior = replace(priors.replace_pixels(view, prior_pixels), uid="1.2", projection=projection)
    assessment = factories.assess_mammograms([view], {("L", "CC"): [finding]})
    compared = comparison.compare_with_prior(assessment, {view.uid: view}, [prior], "1", date(2024, 3, 1))
    assert compared.score == assessment.score
    return compared.prior, compared.views[0].findings[0].comparison


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("add_lesion", "size", "prior_size", "expected"),
    [
        (priors.add_mass, 14, 0, "new"),
        (priors.add_mass, 14, 9, "larger"),
        (priors.add_mass, 14, 14, "stable"),
        (priors.add_mass, 12, 18, "smaller"),
        (priors.add_cluster, 12, 0, "new"),
        (priors.add_cluster, 12, 5, "larger"),
        (priors.add_cluster, 12, 12, "stable"),
        (priors.add_cluster, 8, 18, "smaller"),
    ],
)
def test_change_survives_another_positioning_and_grey_scale(add_lesion, size, prior_size, expected, seed):
    pixels, prior_pixels = create_pixels(seed), create_pixels(seed)
    finding = add_lesion(pixels, PIXEL_MM, CENTER_MM, size)
    if prior_size:
        add_lesion(prior_pixels, PIXEL_MM, CENTER_MM, prior_size)
    warped = priors.warp_pixels(prior_pixels, PIXEL_MM, np.random.default_rng(seed))
    assert compare_pixels(pixels, warped, finding)[1].change == expected


def test_prior_position_and_offset_follow_the_breast():
    finding = priors.add_mass(pixels := create_pixels(), PIXEL_MM, CENTER_MM, 14)
    prior, match = compare_pixels(pixels, np.roll(pixels, 40, axis=0), finding)
    assert match.prior_center_mm == pytest.approx(np.add(CENTER_MM, (0, 6)), abs=1)
    assert prior.views[0].vertical_offset_mm == pytest.approx(6, abs=1)


def test_position_outside_the_prior_has_no_change():
    finding = priors.add_mass(pixels := create_pixels(), PIXEL_MM, (7.0, 66.0), 10)
    prior, match = compare_pixels(pixels, np.pad(create_pixels()[:, 70:], [(0, 0), (0, 70)]), finding)
    assert (prior.views[0].is_registered, match) == (True, None)


def test_other_tissue_has_no_change():
    finding = priors.add_mass(pixels := create_pixels(), PIXEL_MM, CENTER_MM, 14)
    assert compare_pixels(pixels, create_pixels(seed=1), finding)[1] is None


def test_other_projection_is_not_compared():
    finding = priors.add_mass(pixels := create_pixels(), PIXEL_MM, CENTER_MM, 14)
    assert compare_pixels(pixels, pixels, finding, projection="MLO") == (None, None)


def test_registration_error_leaves_the_change_null(monkeypatch):
    monkeypatch.setattr(comparison, "register_view", lambda *_: 1 / 0)
    finding = priors.add_mass(pixels := create_pixels(), PIXEL_MM, CENTER_MM, 14)
    prior, match = compare_pixels(pixels, pixels, finding)
    assert (prior.views[0].is_registered, match) == (False, None)


@pytest.mark.parametrize(
    ("planar_mm", "prior_mm", "expected"), [(14, 0, "new"), (14, 14, "stable"), (0, 0, None)], ids=str
)
def test_mass_in_a_volume_is_not_stable_merely_because_both_2d_images_hide_it(planar_mm, prior_mm, expected):
    mammograms = []
    for index, diameter_mm in enumerate((14, planar_mm, prior_mm)):
        pixels = create_pixels()
        if diameter_mm:
            finding = priors.add_mass(pixels, PIXEL_MM, CENTER_MM, diameter_mm)
        view = Mammogram(f"1.{index}", "L", "CC", ImageGeometry(SHAPE, PIXEL_MM), None)
        mammograms.append(priors.replace_pixels(view, pixels))
    *current, prior = mammograms
    assessment = factories.assess_mammograms(current, {})
    volume = replace(assessment.views[0], findings=(finding,), slices=(Slice(1, "1.0", 1, 0),), companion_uid="1.1")
    assessment = replace(assessment, views=(volume, assessment.views[1]))
    by_uid = {view.uid: view for view in current}
    match = comparison.compare_with_prior(assessment, by_uid, [prior], "1", date.min).views[0].findings[0].comparison
    assert (match and match.change) == expected
