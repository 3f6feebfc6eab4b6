from dataclasses import replace

import numpy as np
import pytest
import torch

from algorithms.labelled import Case
from algorithms.masses.learned import BACKGROUND_VALUE
from algorithms.peaks import CANCER, LESION, decode_peaks
from algorithms.training.detection import outcomes
from algorithms.training.detection.cluster_crops import paste_cluster
from algorithms.training.detection.examples import Example, Region
from algorithms.training.detection.mass_crops import MassCropSampler
from algorithms.training.detection.targets import create_crop, cut_crop

CASE = Case(None, "a.dcm", "1.2", "north", "1", "1", "L", "CC", cancer=False)
REGION = Region(np.array([149.5, 199.5]), np.array([30.0, 30.0]), lesion_target=1, cancer_target=0.97)
PIXEL_MM = 0.22


def create_tissue(random):
    return random.normal(100, 2, (400, 320)).astype(np.uint8)


def create_example(pixels, regions=(), native_pixel_mm=PIXEL_MM, **fields):
    return Example(replace(CASE, **fields), lambda _: {"pixels": pixels}, list(regions), native_pixel_mm)


def create_spot_image():
    pixels = np.zeros((400, 320), np.float32)
    pixels[194:206, 144:156] = 4
    return pixels


@pytest.mark.parametrize("stride", [8, 16])
@pytest.mark.parametrize("seed", range(10))
def test_the_targets_decode_to_where_the_lesion_lies_in_the_crop(seed, stride):
    pixels, regions = cut_crop(np.random.default_rng(seed), create_spot_image(), [REGION], REGION.center, 128, 0.8)
    _, targets, weights, background, _ = create_crop(pixels, regions, (1, 1), stride)

    targets[: CANCER + 1] = weights[LESION]
    peak = decode_peaks(targets, stride)[0]
    assert peak.center_mm == pytest.approx(np.argwhere(pixels > 2).mean(axis=0)[::-1] + 0.5, abs=1)
    assert peak.radius_mm == pytest.approx(24, rel=0.02)
    assert background.any() and not background[:, weights[LESION] > 0].any()


@pytest.mark.parametrize("seed", range(8))
def test_a_hard_point_is_recorded_in_the_pixels_of_the_view(seed):
    def detect_bright_cells(images):
        logits = torch.nn.functional.avg_pool2d(images, 8)
        return (torch.cat([logits, logits, *[torch.zeros_like(logits)] * 3], dim=1),)

    example, labelled_example = create_example(create_spot_image()), create_example(create_spot_image(), [REGION])
    for view in (example, labelled_example):
        outcomes.infer_cancer_map(np.random.default_rng(seed), detect_bright_cells, view)

    assert example.hard_points[0] == pytest.approx(REGION.center, abs=8)
    assert all(np.linalg.norm(point - REGION.center) > 30 for point in labelled_example.hard_points)


def test_a_lesion_is_never_pasted_into_the_background():
    recipient = np.zeros((400, 320), np.float32)
    recipient[:, 60:] = BACKGROUND_VALUE
    donor = create_example(create_spot_image(), [REGION], cancer=True, complete=frozenset({"mass"}))
    crops = MassCropSampler([donor, create_example(recipient)]).draw_crops(np.random.default_rng(0), 128, 200)

    lesion_crops = [crop for crop in crops if crop.region_weights.any()]
    assert any(crop.background_weights[LESION].max() < 1 for crop in lesion_crops)  # the recipient's weight
    for crop in lesion_crops:
        assert crop.pixels[0, 4::8, 4::8][crop.region_weights[LESION] > 0].min() > BACKGROUND_VALUE


def test_a_cancer_is_matched_with_the_normal_breasts_of_its_device_or_else_its_source():
    def create_breasts(count, source, pixel_mm, has_cancer):
        names = (f"{source} {pixel_mm} {has_cancer} {index}" for index in range(count))
        return [
            create_example(None, (), pixel_mm, file=name, patient=name, source=source, cancer=has_cancer)
            for name in names
        ]

    common, rare = create_breasts(10, "north", 0.07, False), create_breasts(2, "north", 0.1, False)
    cancers = [create_breasts(1, *device, True)[0] for device in (("north", 0.07), ("north", 0.1), ("south", 0.07))]

    matches = outcomes.match_controls([*cancers, *common, *rare])

    assert matches == [([cancers[0]], [[view] for view in common]), ([cancers[1]], [[view] for view in common + rare])]


def test_pasting_adds_only_the_spots_and_needs_several():
    random = np.random.default_rng(0)
    donor, tissue = create_tissue(random), create_tissue(random)
    pixels = tissue.copy()
    assert paste_cluster(random, pixels, donor, REGION, PIXEL_MM) == []
    assert np.array_equal(pixels, tissue)

    for x, y in ((140, 190), (160, 195), (150, 212), (138, 205), (152, 184)):
        donor[y : y + 2, x : x + 2] += 60
    (region,) = paste_cluster(random, pixels, donor, REGION, PIXEL_MM)

    added_points = np.argwhere(pixels > tissue + 10)[:, ::-1]
    assert len(added_points) >= 5 and np.linalg.norm(added_points - region.center, axis=1).max() < region.radii.max()
