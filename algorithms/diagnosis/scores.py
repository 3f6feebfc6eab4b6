"""From the findings' scores to a breast's score and its BI-RADS suggestion."""

from bisect import bisect_right

import numpy as np
from scipy.special import expit, logit

from algorithms.models.manifest import SCORE_WEIGHTS_MODEL
from algorithms.view import BreastContext, LesionCandidate

MIN_VIEW_SCORE = 1e-3  # the score of a view with no finding
CONFIDENT_CALCIFICATION_SCORE = 0.8


def get_detector_malignancy(lesion: LesionCandidate) -> float:
    """Return the detector's own score, for presets that have no separate classifier."""
    return lesion.score if lesion.cancer_score is None else lesion.cancer_score


def return_no_descriptor(_lesion: LesionCandidate) -> None:
    return None


def return_no_percent(_breast: BreastContext) -> None:
    return None


def compute_max_malignancy(breast: BreastContext) -> float:
    return max(breast.malignancy.values(), default=0.0)


def compute_two_view_score(breast: BreastContext) -> float:
    """Combine the log-odds of each projection's most malignant finding: superimposed tissue shows in only one."""
    max_scores = dict.fromkeys((view.mammogram.projection for view in breast.views), MIN_VIEW_SCORE)
    for lesion, malignancy in breast.malignancy.items():
        projection = lesion.view.mammogram.projection
        max_scores[projection] = max(max_scores[projection], malignancy)
    log_odds = logit(np.minimum(list(max_scores.values()), 1 - MIN_VIEW_SCORE))
    max_weight = breast.models.get_settings(SCORE_WEIGHTS_MODEL)["max_weight"]
    return float(expit(max_weight * log_odds.max() + (1 - max_weight) * log_odds.mean()))


def predict_birads_from_score(breast: BreastContext) -> int:
    """Return 3 to 5 by the breast's score. Below that, return 2 if there is a benign finding, or else 1."""
    edges = breast.models.get_settings(f"operating-point-{breast.views[0].methods.names['screening']}")["birads_edges"]
    if (band := bisect_right(edges, breast.score)) > 0:
        return 2 + band
    return 2 if _has_benign_finding(breast) else 1


def _has_benign_finding(breast: BreastContext) -> bool:
    has_calcification = any(
        view.calcifications[:, 2].max(initial=0) >= CONFIDENT_CALCIFICATION_SCORE
        for view in breast.views
        if view.can_resolve_calcifications
    )
    return has_calcification or any(lesion.score >= 0.5 for lesion in breast.malignancy)
