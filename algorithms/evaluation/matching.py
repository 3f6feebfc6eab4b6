"""Match the marks on an image to labelled lesions, giving true and false positives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import linear_sum_assignment

from algorithms.evaluation.predictions import Detection
from algorithms.geometry import Points
from algorithms.labelled import Case, Label

type Target = Literal["mass", "cancer", "calcification_cluster"]

LESION_KINDS = ("mass", "cancer", "distortion", "asymmetry", "calcification_cluster")
MISSED = -np.inf
CALCIFICATION_MARGIN_PIXELS = 2
MAX_UNLABELLED_POINTS = 200


@dataclass(frozen=True, eq=False)
class MatchResult:
    """One image's contribution to a FROC curve."""

    labels: list[Label]
    label_scores: list[float]  # the score of the mark that matched each label, or MISSED
    false_positive_scores: list[float] | None  # None if the labels are too incomplete to count false positives
    false_positives: Sequence[Detection] = ()  # in the order of `false_positive_scores`


def is_in_boxes(points: ArrayLike, labels: Sequence[Label], margin: float = 0) -> NDArray[np.bool_]:
    """Return whether each point lies in each label's box, with shape (points, labels)."""
    boxes = np.array([(label.x, label.y, label.width, label.height) for label in labels]).reshape(-1, 4)
    xy = np.reshape(points, (-1, 1, 2))
    return np.asarray(((boxes[:, :2] - margin <= xy) & (xy <= boxes[:, :2] + boxes[:, 2:] + margin)).all(axis=2))


def match_lesions(case: Case, detections: Sequence[Detection], target: Target) -> MatchResult:
    """Match marks by descending score to the label whose box contains their centre; duplicates are false positives.

    Marks on a lesion of another kind are ignored. For the `cancer` target, all marks count, ranked by malignancy.
    """
    if target == "cancer":
        scored, ignored_labels = [(mark.malignancy, mark) for mark in detections], []
    else:
        kinds = ("mass", "distortion") if target == "mass" else (target,)
        scored = [(mark.score, mark) for mark in detections if mark.kind in kinds]
        ignored_labels = case.get_labels(*(kind for kind in LESION_KINDS if kind != target))
    labels = case.get_labels(target)
    label_scores = np.full(len(labels), MISSED)
    false_positives = []
    for score, mark in sorted(scored, key=lambda pair: (pair[0], pair[1].center), reverse=True):
        is_inside = is_in_boxes(mark.center, labels)[0]
        if (is_unmatched := is_inside & (label_scores == MISSED)).any():
            label_scores[is_unmatched.argmax()] = score
        elif is_inside.any() or not is_in_boxes(mark.center, ignored_labels).any():
            false_positives.append((score, mark))
    return MatchResult(
        labels, label_scores.tolist(), [score for score, _ in false_positives], [mark for _, mark in false_positives]
    )


def match_calcifications(case: Case, points: Points) -> MatchResult:
    """Match `points` by descending score. Labels are incomplete, so false positives count only on negative images.

    Matching stops after MAX_UNLABELLED_POINTS unmatched points, so that marking every pixel gains no sensitivity.
    """
    points = points[np.argsort(-points[:, 2], kind="stable")]
    labels = sorted(case.get_labels("calcification"), key=lambda label: label.width * label.height)
    label_scores = np.full(len(labels), MISSED)
    unmatched_count = 0
    box_memberships = is_in_boxes(points[:, :2], labels, CALCIFICATION_MARGIN_PIXELS)
    for is_inside, score in zip(box_memberships, points[:, 2], strict=True):
        if (is_unmatched := is_inside & (label_scores == MISSED)).any():
            label_scores[is_unmatched.argmax()] = score
        elif (unmatched_count := unmatched_count + 1) == MAX_UNLABELLED_POINTS:
            break
    return MatchResult(
        labels, label_scores.tolist(), points[:, 2].tolist() if case.has_calcifications is False else None
    )


def solve_assignment(costs: NDArray[np.floating], cost_limit: float) -> list[tuple[int, int]]:
    """Return the minimum-cost one-to-one (row, column) pairs that cost less than `cost_limit` (thesis, 5.4)."""
    rows, columns = linear_sum_assignment(np.minimum(costs, cost_limit))
    return [
        (int(row), int(column)) for row, column in zip(rows, columns, strict=True) if costs[row, column] < cost_limit
    ]
