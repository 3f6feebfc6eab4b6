import numpy as np
import pytest

from algorithms.peaks import CANCER, LESION, LOG_RADIUS, OFFSET_X, decode_peaks
from algorithms.view import CannotAnalyseError

CELL_MM = 3.2


def create_maps(*peaks):
    maps = np.zeros((5, 40, 30), np.float32)
    maps[: CANCER + 1] = -8
    for row, column, logit in peaks:
        maps[LESION, row, column] = logit
    return maps


def test_a_peak_gives_its_centre_size_and_scores():
    maps = create_maps((10, 20, 2.0))
    maps[[CANCER, LOG_RADIUS, OFFSET_X], 10, 20] = 1.0, np.log(0.5), 0.4

    peak = decode_peaks(maps, CELL_MM, origin_mm=(100, 0))[0]

    assert peak.center_mm == pytest.approx((100 + 20.5 * CELL_MM + 2, 10.5 * CELL_MM))
    assert (peak.radius_mm, peak.lesion_logit, peak.cancer_logit) == pytest.approx((5, 2, 1))


def test_a_second_peak_on_the_same_mass_is_dropped():
    peaks = decode_peaks(create_maps((10, 10, 3.0), (10, 12, 2.0), (30, 10, 1.0)), CELL_MM)
    assert [peak.lesion_logit for peak in peaks[:2]] == [3, 1]


def test_maps_that_are_not_finite_fail_the_stage_instead_of_giving_no_peak():
    with pytest.raises(CannotAnalyseError, match="not finite"):
        decode_peaks(np.full((5, 40, 30), np.nan, np.float32), CELL_MM)
