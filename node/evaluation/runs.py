"""The predictions of one or more runs on the same cases, their metrics, and their paired differences."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from algorithms.evaluation.metrics import EvaluatedImage, ImageGroup, LesionGroup, Metric
from algorithms.evaluation.predictions import ImagePrediction, LesionPrediction
from algorithms.findings import Provenance
from algorithms.labelled import Case, Label
from node.evaluation.results import DescriptionRecord, extract_predictions, match_descriptions
from sr_templates.result import ResultDocument

NOT_PROVIDED = "not provided"
NO_PREDICTION = ImagePrediction()


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """Predictions grouped by source. Prevalence differs by source, so a pooled metric would reward identifying it."""

    name: str
    cases: Sequence[Case]
    image_predictions: dict[str, ImagePrediction]  # by UID
    lesion_predictions: dict[Label, LesionPrediction] = field(default_factory=dict)
    provenances: Sequence[Provenance] = ()
    unmatched_lines: Sequence[int] | None = None  # of a table of scores; None for any other run

    @classmethod
    def from_results(
        cls,
        name: str,
        cases: Sequence[Case],
        results: Iterable[ResultDocument],
        descriptions: Iterable[DescriptionRecord],
    ) -> Run:
        predictions: dict[str, ImagePrediction] = {}
        provenances = {}
        for result in results:
            predictions.update(extract_predictions(result))
            if result.models:
                provenances[result.models.fingerprint] = result.models
        return cls(name, cases, predictions, match_descriptions(cases, descriptions), list(provenances.values()))

    @cached_property
    def image_groups(self) -> dict[str, ImageGroup]:
        """The full views of each source that has at least one prediction."""
        images = defaultdict(list)
        for case in self.cases:
            if not case.is_crop:
                images[case.source].append(EvaluatedImage(case, self.image_predictions.get(case.uid, NO_PREDICTION)))
        sources = {case.source for case in self.cases if case.uid in self.image_predictions}
        outputs = {output for prediction in self.image_predictions.values() for output in prediction.list_outputs()}
        return {source: ImageGroup(images[source], outputs) for source in sorted(images) if source in sources}

    @cached_property
    def lesion_groups(self) -> dict[tuple[str, str], LesionGroup]:
        """The labelled lesions of each (source, kind) that has at least one prediction."""
        predicted_keys = {
            (case.source, label.kind)
            for case in self.cases
            for label in case.labels
            if label in self.lesion_predictions
        }
        return {
            (source, kind): LesionGroup(
                [case for case in self.cases if case.source == source], kind, self.lesion_predictions
            )
            for source, kind in sorted(predicted_keys)
        }

    @cached_property
    def evaluated_cases(self) -> list[Case]:
        sources = {*self.image_groups, *(source for source, _ in self.lesion_groups)}
        return [case for case in self.cases if case.source in sources]

    @cached_property
    def metrics(self) -> dict[str, Metric | None]:
        """By qualified name, such as `inbreast.mass_sensitivity@0.5`. None if this run does not provide the output."""
        groups: dict[str, ImageGroup | LesionGroup] = {**self.image_groups}
        groups |= {".".join(key): group for key, group in self.lesion_groups.items()}
        return {
            f"{prefix}.{name}": metric for prefix, group in groups.items() for name, metric in group.metrics.items()
        }


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    title: str
    runs: Sequence[Run]
    devices: Mapping[str, str]  # by file
    warnings: Sequence[str]

    @cached_property
    def metrics(self) -> dict[str, dict[str, Metric | None]]:
        """By qualified name and run name. None where the run does not provide the output or the source."""
        names = dict.fromkeys(name for run in self.runs for name in run.metrics)
        return {name: {run.name: run.metrics.get(name) for run in self.runs} for name in names}

    @cached_property
    def differences(self) -> dict[str, dict[str, Metric]]:
        """By qualified name and "RUN - BASELINE". A metric's baseline is the first run that provides it."""
        differences = {}
        for name, metrics in self.metrics.items():
            provided = [(run_name, metric) for run_name, metric in metrics.items() if metric]
            if len(provided) > 1:
                (baseline_name, baseline), *others = provided
                differences[name] = {
                    f"{other} - {baseline_name}": metric.subtract_baseline(baseline) for other, metric in others
                }
        return differences

    def as_json(self) -> dict[str, Any]:
        """Return what `mammocad evaluate --json` prints."""
        values: dict[str, dict[str, float | None]] = defaultdict(dict)
        for name, metrics in self.metrics.items():
            for run_name, metric in metrics.items():
                values[run_name][name] = round(metric.value, 4) if metric else None
        if len(self.runs) == 1:
            return values[self.runs[0].name]
        differences: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, pairs in self.differences.items():
            for pair_name, difference in pairs.items():
                differences[pair_name][name] = {"value": round(difference.value, 4)} | {
                    bound: round(getattr(difference.estimate, bound), 4) if difference.has_interval else None
                    for bound in ("low", "high")
                }
        return {"runs": dict(values), "differences": dict(differences)}

    def __repr__(self) -> str:
        """Return what `mammocad evaluate` prints: a line for each metric, run and difference."""
        rows = []
        for name, metrics in self.metrics.items():
            cells = [(run_name, metric, ".3f") for run_name, metric in metrics.items()]
            cells += [(pair_name, metric, "+.3f") for pair_name, metric in self.differences.get(name, {}).items()]
            for run_name, metric, spec in cells:
                label = f"{name}  {run_name}" if len(self.runs) > 1 else name
                rows.append((label, f"{format(metric, spec):22}  n={metric.count}" if metric else NOT_PROVIDED))
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:{width}}  {text}" for label, text in rows)
