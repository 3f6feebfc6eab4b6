"""FROC, ROC and agreement statistics, fast enough to compute on 1,000 bootstrap resamples."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from algorithms.evaluation.matching import MatchResult
from algorithms.statistics import EPSILON, Floats

type RowIndices = NDArray[np.intp]


class FrocCurve:
    """Lesion sensitivity as a function of false positives per image."""

    def __init__(self, matches: Sequence[MatchResult]) -> None:
        self._false_scores, self._false_images = _sort_scores_descending(
            [match.false_positive_scores or [] for match in matches]
        )
        self._label_scores, self._label_images = _sort_scores_descending([match.label_scores for match in matches])
        self._counts_false_positives = np.array([match.false_positive_scores is not None for match in matches], bool)
        self.lesion_count = len(self._label_scores)

    def compute_sensitivity(self, false_positive_rates: ArrayLike, image_indices: RowIndices | None = None) -> Floats:
        """Return the sensitivity at the lowest threshold within each rate. `image_indices` may contain repeats."""
        count = len(self._counts_false_positives)
        weights = np.ones(count, int) if image_indices is None else np.bincount(image_indices, minlength=count)
        true_positive_counts = np.r_[0, weights[self._label_images].cumsum()]
        image_count = weights[self._counts_false_positives].sum()
        if not true_positive_counts[-1] or not image_count:
            return np.full(np.shape(false_positive_rates), np.nan)
        excess_index = np.searchsorted(
            weights[self._false_images].cumsum(), np.multiply(false_positive_rates, image_count), "right"
        )
        thresholds = np.r_[self._false_scores, -np.inf][excess_index]
        return np.asarray(
            true_positive_counts[np.searchsorted(-self._label_scores, -thresholds)] / true_positive_counts[-1]
        )


def compute_roc(ground_truth: ArrayLike, scores: ArrayLike) -> tuple[Floats, Floats]:
    """Return the false and true positive rates at each threshold, from (0, 0); NaN if a class is absent."""
    is_positive = np.asarray(ground_truth, bool)
    _, rank = np.unique(-np.asarray(scores), return_inverse=True)
    cumulative_counts = [np.append(0, np.bincount(rank, members).cumsum()) for members in (~is_positive, is_positive)]
    fpr, tpr = (count / (count[-1] or np.nan) for count in cumulative_counts)
    return fpr, tpr


def compute_auc(ground_truth: ArrayLike, scores: ArrayLike) -> float:
    fpr, tpr = compute_roc(ground_truth, scores)
    return float(np.trapezoid(tpr, fpr))


def compute_specificity_at(sensitivity: float, ground_truth: ArrayLike, scores: ArrayLike) -> float:
    fpr, tpr = compute_roc(ground_truth, scores)
    return np.nan if np.isnan(tpr[-1]) else float(1 - fpr[np.argmax(tpr >= sensitivity)])


def compute_sensitivity_at(specificity: float, ground_truth: ArrayLike, scores: ArrayLike) -> float:
    """Return the highest sensitivity of a threshold that has at least `specificity`, without interpolation."""
    fpr, tpr = compute_roc(ground_truth, scores)
    return np.nan if np.isnan(fpr[-1]) else float(tpr[fpr <= 1 - specificity + EPSILON][-1])


def compute_confusion_matrix(
    ground_truth: NDArray[np.integer], predicted: NDArray[np.integer], class_count: int
) -> NDArray[np.intp]:
    """Return counts indexed by (true class, predicted class)."""
    counts = np.bincount(ground_truth * class_count + predicted, minlength=class_count**2)
    return counts.reshape(class_count, class_count)


def compute_linear_kappa(counts: NDArray[np.integer]) -> float:
    """Return Cohen's kappa with linear weights for the confusion matrix `counts`."""
    distance = np.abs(np.subtract.outer(*[np.arange(len(counts))] * 2))
    expected_disagreement = (np.outer(counts.sum(axis=1), counts.sum(axis=0)) * distance).sum() / counts.sum()
    return float(1 - (counts * distance).sum() / expected_disagreement) if expected_disagreement else np.nan


def _sort_scores_descending(scores_by_image: Sequence[Sequence[float]]) -> tuple[Floats, RowIndices]:
    """Return all scores in descending order, and the image index of each."""
    scores = np.concatenate([[], *scores_by_image])
    images = np.repeat(np.arange(len(scores_by_image)), [len(image_scores) for image_scores in scores_by_image])
    order = np.argsort(-scores, kind="stable")
    return scores[order], images[order]
