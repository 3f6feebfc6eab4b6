"""Metrics for a group of labelled images. A missing prediction counts as the worst possible one."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.evaluation.curves import (
    FrocCurve,
    RowIndices,
    compute_auc,
    compute_confusion_matrix,
    compute_linear_kappa,
    compute_sensitivity_at,
    compute_specificity_at,
)
from algorithms.evaluation.intervals import Estimate, estimate_by_bootstrap
from algorithms.evaluation.matching import MatchResult, Target, match_calcifications, match_lesions
from algorithms.evaluation.overlap import compute_overlap, get_labelled_outline
from algorithms.evaluation.predictions import ImagePrediction, LesionPrediction
from algorithms.findings import DENSITIES, MARGINS, MORPHOLOGIES, SHAPES
from algorithms.labelled import Case, Label, group_by_breast
from algorithms.statistics import Floats

TARGETS: dict[str, Target] = {"mass": "mass", "cancer": "cancer", "cluster": "calcification_cluster"}
FALSE_POSITIVE_RATES = {"mass": (0.25, 0.5, 1, 5), "cancer": (0.1, 0.3), "cluster": (0.5,), "calcification": (1, 5, 37)}
LEXICON = {"shape": SHAPES, "margin": MARGINS, "morphology": MORPHOLOGIES}
SPECIFICITY_PERCENTAGES = (90, 95, 98)
WORST_BIRADS_ERROR = 4
MIN_PATIENT_COUNT = 5


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    count: int  # number of lesions, images or breasts
    patients: Sequence[str]  # the patient of each row
    statistic: Callable[[RowIndices], float]
    output: str = ""  # the kind of output that it measures: see `ImagePrediction.list_outputs`

    @cached_property
    def value(self) -> float:
        return float(self.statistic(np.arange(len(self.patients))))

    @cached_property
    def estimate(self) -> Estimate:
        return estimate_by_bootstrap(self.statistic, self.patients)

    @property
    def has_interval(self) -> bool:
        return len(set(self.patients)) >= MIN_PATIENT_COUNT

    def subtract_baseline(self, baseline: Metric) -> Metric:
        """Return the paired difference: each bootstrap resample applies to both metrics, which must share rows."""
        if self.patients != baseline.patients:
            raise ValueError(f"{self.name} and its baseline were measured on different patients")
        return replace(self, statistic=lambda rows: self.statistic(rows) - baseline.statistic(rows))

    def __repr__(self) -> str:
        return f"<Metric {self.name}: {self.value:.3f}, n={self.count}>"

    def __format__(self, spec: str) -> str:
        """Format the value, with its confidence interval if there are at least MIN_PATIENT_COUNT patients."""
        return format(self.estimate if self.has_interval else self.value, spec)


@dataclass(frozen=True, eq=False)
class RocData:
    """Binary labels, and scores that should be higher for the positive class."""

    patients: list[str]
    ground_truth: NDArray[np.bool_]
    scores: Floats

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[str, bool, float | None]]) -> RocData:
        is_unit_range = all(score is None or 0 <= score <= 1 for _, _, score in rows)
        worst_scores = {True: 0.0, False: 1.0} if is_unit_range else {True: -np.inf, False: np.inf}
        scores = [worst_scores[ground_truth] if score is None else score for _, ground_truth, score in rows]
        return cls([row[0] for row in rows], np.array([row[1] for row in rows], bool), np.array(scores))

    @property
    def has_both_classes(self) -> bool:
        return len(set(self.ground_truth)) == 2

    def compute_metrics(self, name: str) -> Iterator[Metric]:
        if self.has_both_classes:
            statistics: dict[str, Callable[..., float]] = {
                "auc": compute_auc,
                "specificity@95": partial(compute_specificity_at, 0.95),
            }
            for percentage in SPECIFICITY_PERCENTAGES:
                statistics[f"sensitivity@specificity{percentage}"] = partial(compute_sensitivity_at, percentage / 100)
            for suffix, statistic in statistics.items():
                yield _create_metric(f"{name}_{suffix}", self.patients, statistic, self.ground_truth, self.scores)


@dataclass(frozen=True, eq=False)
class EvaluatedImage:
    """One image's labels and prediction."""

    case: Case
    prediction: ImagePrediction

    @cached_property
    def matches(self) -> dict[str, MatchResult]:
        lesions = {
            name: match_lesions(self.case, self.prediction.detections, target)
            for name, target in TARGETS.items()
            if target in self.case.complete
        }
        return lesions | {"calcification": match_calcifications(self.case, self.prediction.calcifications)}

    @cached_property
    def overlaps(self) -> dict[str, float]:
        outlines = {"breast": self.prediction.breast_outline, "pectoral": self.prediction.pectoral_outline}
        return {
            kind: compute_overlap(ground_truth, predicted)
            for kind, predicted in outlines.items()
            if (ground_truth := get_labelled_outline(self.case, kind)) is not None
        }


class ImageGroup:
    """Full views that are evaluated together, such as those of one source or device."""

    def __init__(self, images: Sequence[EvaluatedImage], outputs: Collection[str]) -> None:
        """`outputs` are the kinds of output that the run provides."""
        self.images, self.outputs = images, outputs
        predictions = {image.case: image.prediction for image in images}
        self._breasts = [(views, predictions[views[0]]) for views in group_by_breast(predictions)]

    @cached_property
    def metrics(self) -> dict[str, Metric | None]:
        """The metrics that are defined for these labels, by name. None if the run does not provide their output."""
        return {
            metric.name: metric if metric.output in self.outputs else None
            for metric in self._compute_metrics()
            if not np.isnan(metric.value)
        }

    def _compute_metrics(self) -> Iterator[Metric]:
        for name, (patients, froc) in self.froc_curves.items():
            for rate in FALSE_POSITIVE_RATES[name]:
                sensitivity = partial(_compute_sensitivity, froc, rate)
                yield Metric(f"{name}_sensitivity@{rate}", froc.lesion_count, patients, sensitivity, name)
        for kind in ("breast", "pectoral"):
            overlaps = [
                (image.case.patient_key, image.overlaps[kind]) for image in self.images if kind in image.overlaps
            ]
            yield from _set_output("anatomy", _create_mean_metric(f"{kind}_overlap", overlaps))
        patients, ground_truth, predicted = self.densities
        if patients:
            kappa = _create_metric("density_kappa", patients, _compute_density_kappa, ground_truth, predicted)
            error = _create_metric("dense_or_not_error", patients, np.mean, (ground_truth >= 2) != (predicted >= 2))
            yield from _set_output("density", (kappa, error))
        for name, roc_data in self.roc_data.items():
            yield from _set_output("score", roc_data.compute_metrics(name))
        errors = [
            (patient, abs(predicted.birads - min(birads, 5)) if predicted.birads else WORST_BIRADS_ERROR)
            for patient, birads, predicted in self._iterate_breast_labels("birads")
            if birads
        ]
        yield from _set_output("birads", _create_mean_metric("birads_mae", errors))

    @cached_property
    def froc_curves(self) -> dict[str, tuple[list[str], FrocCurve]]:
        """The patient of each image and the FROC curve, for each target that the labels define one for."""
        curves = {}
        for name in FALSE_POSITIVE_RATES:
            images = [image for image in self.images if name in image.matches]
            froc = FrocCurve([image.matches[name] for image in images])
            if images and not np.isnan(froc.compute_sensitivity(0)):
                curves[name] = [image.case.patient_key for image in images], froc
        return curves

    @cached_property
    def roc_data(self) -> dict[str, RocData]:
        """Breast scores against cancer labels, and against BI-RADS 4 to 6 versus 1 and 2."""
        cancer = [
            (patient, cancer, predicted.score) for patient, cancer, predicted in self._iterate_breast_labels("cancer")
        ]
        suspicious = [
            (patient, birads >= 4, predicted.score)
            for patient, birads, predicted in self._iterate_breast_labels("birads")
            if birads not in (0, 3)
        ]
        roc_data_by_name = {"cancer": RocData.from_rows(cancer), "suspicious": RocData.from_rows(suspicious)}
        return {name: roc_data for name, roc_data in roc_data_by_name.items() if roc_data.has_both_classes}

    @cached_property
    def densities(self) -> tuple[list[str], NDArray[np.intp], NDArray[np.intp]]:
        """The patient, true class (0 to 3) and predicted class of each breast that has a density label."""
        patients, true_classes, predicted = [], [], []
        for views, prediction in self._breasts:
            if density := next((view.density for view in views if view.density), None):
                patients.append(views[0].patient_key)
                true_classes.append(true_class := DENSITIES.index(density))
                predicted.append(DENSITIES.index(prediction.density) if prediction.density else 3 * (true_class < 2))
        return patients, np.array(true_classes, np.intp), np.array(predicted, np.intp)

    def _iterate_breast_labels(self, label: str) -> Iterator[tuple[str, Any, ImagePrediction]]:
        """Yield the patient, maximum `label` value over the views, and prediction of each breast that has `label`."""
        for views, prediction in self._breasts:
            if values := [value for view in views if (value := getattr(view, label)) is not None]:
                yield views[0].patient_key, max(values), prediction


class LesionGroup:
    """Labelled lesions of one kind, with the predictions made from their bounding boxes."""

    def __init__(self, cases: Sequence[Case], kind: str, predictions: Mapping[Label, LesionPrediction]) -> None:
        self.lesions = [
            (case.patient_key, label, predictions.get(label, LesionPrediction()))
            for case in cases
            for label in case.get_labels(kind)
        ]
        biopsied = [row for row in self.lesions if row[1].pathology]
        self.roc_data = RocData.from_rows(
            [(patient, label.pathology == "malignant", predicted.malignancy) for patient, label, predicted in biopsied]
        )

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        return {metric.name: metric for metric in self._compute_metrics()}

    def _compute_metrics(self) -> Iterator[Metric]:
        yield from self.roc_data.compute_metrics("malignancy")
        for field, terms in LEXICON.items():
            term_rows = [
                (patient, getattr(label, field), getattr(predicted, field))
                for patient, label, predicted in self.lesions
            ]
            yield from _create_mean_metric(
                f"{field}_accuracy",
                [(patient, expected == predicted) for patient, expected, predicted in term_rows if expected in terms],
            )
        overlaps = [
            (patient, compute_overlap(label.outline, predicted.outline))
            for patient, label, predicted in self.lesions
            if label.outline is not None
        ]
        yield from _create_mean_metric("overlap", overlaps)


def _create_metric(name: str, patients: Sequence[str], statistic: Callable[..., Any], *columns: NDArray[Any]) -> Metric:
    return Metric(name, len(patients), patients, lambda rows: float(statistic(*(column[rows] for column in columns))))


def _set_output(output: str, metrics: Iterable[Metric]) -> Iterator[Metric]:
    return (replace(metric, output=output) for metric in metrics)


def _create_mean_metric(name: str, rows: Sequence[tuple[str, float]]) -> Iterator[Metric]:
    if rows:
        patients, values = zip(*rows, strict=True)
        yield _create_metric(name, patients, np.mean, np.array(values))


def _compute_sensitivity(froc: FrocCurve, rate: float, images: RowIndices) -> float:
    return float(froc.compute_sensitivity(rate, images))


def _compute_density_kappa(ground_truth: NDArray[np.intp], predicted: NDArray[np.intp]) -> float:
    return compute_linear_kappa(compute_confusion_matrix(ground_truth, predicted, len(DENSITIES)))
