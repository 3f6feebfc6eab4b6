"""Thresholds and bands, from the scores of normal exams that no model was fitted on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.stats.mstats import hdquantiles

from algorithms.labelled import Case, find_training_patients, group_by_breast
from algorithms.methods import STAGES
from algorithms.models import ModelRepository
from algorithms.pipeline import Pipeline
from algorithms.thresholds import CHAIN_DIGEST_KEY, get_record_name
from algorithms.training.run import Arrays, NotEnoughLabelsError, TrainingRun

type Breast = list[Case]

# Fractions of the exams without cancer that stay under a threshold.
TARGET_SPECIFICITY = 0.9
MARK_SPECIFICITIES = (0.8, 0.5, 0.25, 0.1)  # shown, then each level of optional marks; large masses are shown too
BIRADS_4_SPECIFICITY = 0.94
BIRADS_5_SPECIFICITY = 0.995
MIN_BREAST_COUNT = 20


def fit_operating_point(training_run: TrainingRun, preset: str = "default") -> None:
    pipeline = _create_pipeline(training_run.select_methods(preset).names, training_run.output_directory)
    normal_breasts = list(filter(is_like_screening, group_by_breast(training_run.list_unseen_cases())))
    if len(normal_breasts) < MIN_BREAST_COUNT:
        seen_patients = find_training_patients(training_run.held_out, pipeline.models)
        cause = f"; models in use were fitted on {len(seen_patients)} of the held-out patients" if seen_patients else ""
        raise NotEnoughLabelsError(
            f"thresholds need {MIN_BREAST_COUNT} held-out breasts with two views and no cancer, "
            f"not {len(normal_breasts)}{cause}"
        )
    exams: dict[tuple[str, str], list[NDArray[np.float64]]] = defaultdict(list)
    for breast in training_run.progress(normal_breasts, f"Scoring breasts without cancer ({preset})"):
        compute = partial(_score_breast, pipeline, breast)
        arrays = training_run.load_or_compute(f"scores-{pipeline.provenance.fingerprint}", breast[0], compute)
        exams[breast[0].patient_key, breast[0].exam].extend(arrays["scores"])
    settings = compute_thresholds(_combine_breasts(list(exams.values()))) | {CHAIN_DIGEST_KEY: pipeline.chain_digest}
    training_run.save_model(get_record_name(pipeline.methods), upstream=pipeline.methods.names, settings=settings)


fit_thesis_operating_point = partial(fit_operating_point, preset="thesis")
fit_ga_operating_point = partial(fit_operating_point, preset="ga")


def compute_thresholds(exam_scores: NDArray[np.float64]) -> dict[str, object]:
    """`exam_scores` has a row for each normal exam: its score, and the malignancy of its strongest finding."""
    scores, malignancies = exam_scores.T
    threshold, birads_4, birads_5 = _estimate_quantiles(
        scores, [TARGET_SPECIFICITY, BIRADS_4_SPECIFICITY, BIRADS_5_SPECIFICITY]
    )
    return {
        "exams": len(scores),
        "threshold": threshold,
        "mark_thresholds": _estimate_quantiles(malignancies, MARK_SPECIFICITIES),
        "band_edges": _estimate_quantiles(scores, [decile / 10 for decile in range(1, 10)]),
        "birads_edges": [threshold, birads_4, birads_5],
    }


def transfer_operating_points(previous_run: TrainingRun, training_run: TrainingRun) -> None:
    """Mark the valid thresholds of `previous_run` as fitted for the networks that `training_run` continued."""
    for name, record in ModelRepository(previous_run.output_directory).site_records.items():
        if CHAIN_DIGEST_KEY not in record["settings"]:
            continue
        previous, current = (
            _create_pipeline(record["upstream"], run.output_directory) for run in (previous_run, training_run)
        )
        if previous.operating_point.is_fitted:
            settings = record["settings"] | {CHAIN_DIGEST_KEY: current.chain_digest}
            replace(training_run, cases=previous_run.cases).save_model(
                name, upstream=record["upstream"], settings=settings
            )


def _create_pipeline(methods: Mapping[str, str], models_directory: Path) -> Pipeline:
    return Pipeline([f"{stage}={name}" for stage, name in methods.items() if stage in STAGES], models_directory)


def is_like_screening(breast: Breast) -> bool:
    """Return whether the breast has both views and no cancer, and was not collected for a lesion."""
    return {"CC", "MLO"} <= {case.projection for case in breast} and all(
        (case.cancer is False and not case.get_labels("mass", "lesion", "calcification_cluster"))
        or ("cancer" in case.complete and not case.get_labels("cancer") and (case.birads or 0) <= 3)
        for case in breast
    )


def _score_breast(pipeline: Pipeline, breast: Breast) -> Arrays:
    assessment = pipeline.assess(case.load() for case in breast)
    malignancy = max((finding.malignancy for view in assessment.views for finding in view.findings), default=0.0)
    return {"scores": np.empty((0, 2)) if assessment.score is None else np.array([[assessment.score, malignancy]])}


def _combine_breasts(exams: Sequence[Sequence[NDArray[np.float64]]]) -> NDArray[np.float64]:
    """Return each whole exam's maximum. Where most breasts are single, pairs of those stand in for exams too."""
    pairs = [breasts for breasts in exams if len(breasts) == 2]
    single_breasts = [breasts[0] for breasts in exams if len(breasts) == 1]
    if len(single_breasts) > 2 * len(pairs):
        pairs += zip(single_breasts[::2], single_breasts[1::2], strict=False)
    return np.asarray(np.max(pairs, axis=1))


def _estimate_quantiles(values: NDArray[np.float64], fractions: Sequence[float]) -> list[float]:
    """The Harrell-Davis estimator averages neighbouring ranks, which steadies the tail of a small sample."""
    return [float(f"{value:.5g}") for value in hdquantiles(values, fractions)]
