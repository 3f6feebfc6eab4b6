from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from algorithms.diagnosis.learned import SCORE_FEATURES
from algorithms.labelled import Case, Label
from algorithms.training.operating_point import compute_thresholds
from algorithms.training.run import NotEnoughLabelsError
from algorithms.training.score_weights import compute_score_weights, label_candidate
from algorithms.view import LesionCandidate
from tests.support.breast_phantom import Phantom

CASE = Case(None, "a.dcm", "1.2", "north", "1", "1", "L", "CC")


def simulate_candidates(pool_views, breast_count=6000):
    """Each view has a candidate of each type, of which only the feature `cancer` predicts the outcome.

    The source `south` has more cancers and a higher `background`, which says nothing within a source.
    """
    random, candidates = np.random.default_rng(0), {}
    for patient in range(breast_count):
        is_south = patient % 2
        views = [
            {
                kind: np.array(
                    [[*(random.normal(2 * is_south * (name == "background"), 1.5) for name in names), np.nan]]
                )
                for kind, names in SCORE_FEATURES.items()
            }
            for _ in range(2)
        ]
        logits = [max(1.5 * tables["mass"][0, 0], tables["calcification_cluster"][0, 0] - 1) for tables in views]
        has_cancer = bool(random.random() < expit(pool_views(logits) - 2 + 2 * is_south))
        case = replace(CASE, source=("north", "south")[is_south], patient=str(patient), cancer=has_cancer)
        candidates |= {
            replace(case, projection=name): tables for name, tables in zip(("CC", "MLO"), views, strict=True)
        }
    return candidates


@pytest.mark.parametrize(("pool_views", "expected_max_weight"), [(np.mean, 0), (np.max, 1)])
def test_the_fit_recovers_the_weights_and_ignores_differences_between_sources(pool_views, expected_max_weight):
    settings = compute_score_weights(simulate_candidates(pool_views))

    mass, cluster = settings["mass"], settings["calcification_cluster"]
    assert cluster.pop("intercept") - mass.pop("intercept") == pytest.approx(-1, abs=0.4)
    assert mass == pytest.approx({"cancer": 1.5, "lesion": 0, "background": 0, "crop": 0}, abs=0.2)
    assert cluster == pytest.approx({"cancer": 1, "lesion": 0, "crop": 0}, abs=0.2)
    assert settings["max_weight"] == pytest.approx(expected_max_weight, abs=0.2)


def test_too_few_labelled_breasts_are_refused():
    with pytest.raises(NotEnoughLabelsError, match="need 20 held-out breasts with cancer"):
        compute_score_weights(simulate_candidates(np.mean, breast_count=30))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"cancer": False}, 0),
        ({"cancer": True}, np.nan),
        ({"cancer": True, "labels": (Label("cancer", 80, 130, 40, 40),)}, 1),
        ({"cancer": True, "labels": (Label("cancer", 0, 0, 40, 40),)}, np.nan),
        ({"cancer": True, "labels": (Label("cancer", 0, 0, 40, 40),), "complete": frozenset({"cancer"})}, 0),
        ({"cancer": False, "labels": (Label("mass", 80, 130, 40, 40, pathology="benign"),)}, 0),
    ],
)
def test_a_candidate_is_labelled_only_where_the_labels_decide(changes, expected):
    lesion = LesionCandidate(Phantom((0.2, 0.2)).to_view(), "mass", (20, 30), (10, 10))
    assert label_candidate(replace(CASE, **changes), lesion) == pytest.approx(expected, nan_ok=True)


def test_the_thresholds_flag_a_tenth_of_new_normal_exams_and_leave_most_unmarked():
    fitted, unseen = np.random.default_rng(0).beta(2, 5, (2, 2000))
    settings = compute_thresholds(np.column_stack([fitted, fitted]))
    assert np.mean(unseen >= settings["threshold"]) == pytest.approx(0.1, abs=0.02)
    assert np.mean(unseen < settings["mark_thresholds"][0]) > 0.75
