"""The weights that turn the networks' outputs into a lesion's and a breast's score, from held-out patients."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.optimize import minimize

from algorithms.diagnosis.learned import SCORE_FEATURES, compute_score_features
from algorithms.findings import FINDING_TYPES
from algorithms.labelled import Case, group_by_breast
from algorithms.masses.learned import CONVNEXT, RESNET
from algorithms.models import ModelRepository
from algorithms.models.manifest import SCORE_WEIGHTS_MODEL
from algorithms.training.detection.examples import REGION_KINDS
from algorithms.training.run import Arrays, NotEnoughLabelsError, TrainingRun
from algorithms.view import CannotAnalyseError, LesionCandidate, ViewContext

SCORED_MODELS = ("anatomy", "calcifications", "clusters", "contour", "lesions", RESNET, CONVNEXT)
MIN_CLASS_SIZE = 20
PRIOR_STRENGTH = 3.0  # pulls the weights towards the cancer map alone, and `max_weight` towards a half
COLUMNS = [(kind, name) for kind in FINDING_TYPES for name in (*SCORE_FEATURES[kind], "intercept")]


@dataclass(frozen=True)
class Bag:
    """A breast, or the false marks of a view. Its logit pools the strongest candidate of each of its views."""

    source: str
    has_cancer: bool
    views: list[NDArray[np.float64]]  # a row of COLUMNS for each candidate


def fit_score_weights(training_run: TrainingRun) -> None:
    cases = [case for case in training_run.list_unseen_cases() if not case.is_crop]
    cases = [case for case in cases if case.cancer is not None or "cancer" in case.complete]
    load_view = training_run.create_view_loader()
    cache_name = f"candidates-{ModelRepository(training_run.output_directory).compute_digest(SCORED_MODELS)[:16]}"
    candidates = {
        case: training_run.load_or_compute(cache_name, case, partial(_detect_candidates, load_view, case))
        for case in training_run.progress(cases, "Scoring held-out views")
    }
    training_run.save_model(SCORE_WEIGHTS_MODEL, upstream={}, settings=compute_score_weights(candidates))


def compute_score_weights(candidates: dict[Case, Arrays]) -> dict[str, Any]:
    """`candidates` has a table for each finding type: a row is a candidate's features, and its label or NaN.

    Each source has an intercept of its own, since sources differ in prevalence as well as in appearance.
    """
    bags = list(_create_bags(candidates))
    outcomes = np.array([bag.has_cancer for bag in bags])
    if min(cancer_count := np.count_nonzero(outcomes), len(bags) - cancer_count) < MIN_CLASS_SIZE:
        raise NotEnoughLabelsError(
            f"the score weights need {MIN_CLASS_SIZE} held-out breasts with cancer and as many without, "
            f"not {cancer_count} and {len(bags) - cancer_count}"
        )
    views = [rows for bag in bags for rows in bag.views]
    X, view_counts = np.vstack(views), np.array([len(bag.views) for bag in bags])
    view_starts, bag_starts = (np.cumsum(counts) - counts for counts in (list(map(len, views)), view_counts))
    sources, source_indices = np.unique([bag.source for bag in bags], return_inverse=True)
    prior = np.array([*(name == "cancer" for _, name in COLUMNS), 0.5])

    def compute_loss(parameters: NDArray[np.float64]) -> float:
        weights, (max_weight,), source_intercepts = np.split(parameters, [len(COLUMNS), len(prior)])
        view_logits = np.maximum.reduceat(X @ weights, view_starts)
        max_logits = np.maximum.reduceat(view_logits, bag_starts)
        mean_logits = np.add.reduceat(view_logits, bag_starts) / view_counts
        logits = max_weight * max_logits + (1 - max_weight) * mean_logits + source_intercepts[source_indices]
        penalty = PRIOR_STRENGTH * np.sum((parameters[: len(prior)] - prior) ** 2)
        return float(np.logaddexp(0, np.where(outcomes, -logits, logits)).sum() + penalty)

    bounds = [(None, None)] * len(COLUMNS) + [(0, 1)] + [(-10, 10)] * len(sources)
    parameters = minimize(compute_loss, [*prior, *np.zeros(len(sources))], bounds=bounds).x
    shared_intercept = parameters[len(prior) :][source_indices].mean()
    settings: dict[str, Any] = {kind: {} for kind in FINDING_TYPES}
    for (kind, name), weight in zip(COLUMNS, parameters, strict=False):
        settings[kind][name] = round(float(weight + shared_intercept * (name == "intercept")), 3)
    return settings | {"max_weight": round(float(parameters[len(COLUMNS)]), 3)}


def _create_bags(candidates: dict[Case, Arrays]) -> Iterator[Bag]:
    """Where a cancer has a label, only the candidates on it count for the breast, and the others are false marks."""
    for breast in group_by_breast(case for case, tables in candidates.items() if any(map(len, tables.values()))):
        has_cancer, views = any(case.cancer or case.get_labels("cancer") for case in breast), []
        for case in breast:
            tables = [candidates[case][kind] for kind in FINDING_TYPES]
            rows = block_diag(*(np.column_stack([table[:, :-1], np.ones(len(table))]) for table in tables))
            labels = np.concatenate([table[:, -1] for table in tables])
            views.append(rows[labels == 1] if 1 in labels else rows)
            if has_cancer and 0 in labels:
                yield Bag(case.source, False, [rows[labels == 0]])
        yield Bag(breast[0].source, has_cancer, views)


def _detect_candidates(load_view: Callable[[Case], ViewContext], case: Case) -> Arrays:
    view, lesions = load_view(case), []
    with suppress(CannotAnalyseError):
        lesions += view.masses
        lesions += view.clusters
    tables: Arrays = {
        kind: np.reshape(
            [
                [*compute_score_features(lesion).values(), label_candidate(case, lesion)]
                for lesion in lesions
                if lesion.kind == kind and lesion.cancer_score is not None
            ],
            (-1, len(SCORE_FEATURES[kind]) + 1),
        )
        for kind in FINDING_TYPES
    }
    view.close()
    return tables


def label_candidate(case: Case, lesion: LesionCandidate) -> float:
    """Return 1 on a malignant region, 0 where the labels exclude a cancer, and otherwise NaN."""
    ((x, y),) = lesion.view.mammogram.frame.to_stored(np.array([lesion.center_mm]))
    if any(case.is_malignant(label) for label in case.get_labels(*REGION_KINDS) if label.contains_point(x, y)):
        return 1.0
    return 0.0 if case.cancer is False or "cancer" in case.complete else np.nan
