import numpy as np
import pytest

from algorithms.anatomy.landmarks import locate_landmarks
from algorithms.diagnosis.pairing import locate_pair, pair_lesions
from algorithms.diagnosis.scores import compute_two_view_score
from algorithms.models import ModelRepository
from algorithms.view import BreastContext, LesionCandidate
from tests.support.outlined_view import create_outlined_view

CC, MLO = create_outlined_view("CC"), create_outlined_view("MLO")


def create_lesion(view, behind_mm, above_mm=0.0, kind="mass", size_mm=12.0):
    x, y = locate_landmarks(view).nipple_mm
    return LesionCandidate(view, kind, (x - behind_mm, y - above_mm), (size_mm, size_mm))


def test_findings_pair_by_their_distance_from_the_nipple():
    near, far = (create_lesion(CC, 20), create_lesion(MLO, 15, 15)), (create_lesion(CC, 70, 20), create_lesion(MLO, 75))
    assert pair_lesions({near[0]: 0.5, far[0]: 0.9, near[1]: 0.5, far[1]: 0.6}) == [far, near]


@pytest.mark.parametrize(
    "other",
    [
        create_lesion(MLO, 80),
        create_lesion(MLO, 30, kind="calcification_cluster"),
        create_lesion(MLO, 30, size_mm=45),
        create_lesion(CC, 30),
    ],
)
def test_findings_of_another_distance_kind_or_size_or_in_one_view_do_not_pair(other):
    assert pair_lesions({create_lesion(CC, 30): 0.9, other: 0.9}) == []


def test_the_strongest_findings_pair_with_each_other_and_not_with_nearer_weak_ones():
    cc, mlo = create_lesion(CC, 65, size_mm=22), create_lesion(MLO, 40, size_mm=20)
    weak_cc, weak_mlo = create_lesion(CC, 40), create_lesion(MLO, 65)
    assert pair_lesions({cc: 0.9, mlo: 0.8, weak_cc: 0.1, weak_mlo: 0.1})[0] == (cc, mlo)
    assert pair_lesions({cc: 0.9, weak_mlo: 0.1}) == []


def test_a_finding_is_in_one_pair_only():
    cc, strong, weak = create_lesion(CC, 40), create_lesion(MLO, 42), create_lesion(MLO, 40)
    assert pair_lesions({cc: 0.9, weak: 0.3, strong: 0.8}) == [(cc, strong)]


@pytest.mark.parametrize(
    ("outer_mm", "upper_mm", "behind_mm", "expected"),
    [
        (30, 10, 20, ("upper_outer", "anterior")),
        (-30, 50, 50, ("upper_inner", "middle")),
        (30, -45, 80, ("lower_outer", "posterior")),
        (-30, 10, 50, (None, "middle")),  # below the nipple line in the MLO view, though it lies above the nipple
        (60, -15, 80, (None, "posterior")),  # far above that line
        (2, 40, 50, (None, "middle")),  # at twelve o'clock
        (-10, -30, 50, ("lower_inner", "middle")),
        (3, 3, 20, ("central", "anterior")),
    ],
)
def test_quadrant_and_depth_are_recovered_from_two_projections(outer_mm, upper_mm, behind_mm, expected):
    oblique_mm = (outer_mm + upper_mm) / np.sqrt(2)
    assert locate_pair(create_lesion(CC, behind_mm, outer_mm), create_lesion(MLO, behind_mm, oblique_mm)) == expected


def test_a_finding_in_both_views_outscores_the_same_in_one(monkeypatch):
    monkeypatch.setattr(CC, "models", ModelRepository())
    cc, mlo = create_lesion(CC, 30), create_lesion(MLO, 30)
    both, one, none = (
        compute_two_view_score(BreastContext([CC, MLO], malignancy))
        for malignancy in ({cc: 0.7, mlo: 0.7}, {cc: 0.7}, {})
    )
    assert both == pytest.approx(0.7)
    assert both > one > none
