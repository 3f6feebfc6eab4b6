"""`node.evaluate`, and the steps that it shares with `mammocad evaluate`."""

import html
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from algorithms.analyser_options import CPU_PROVIDER, AnalyserOptions
from algorithms.filesystem import is_file_missing
from algorithms.labelled import Case, find_training_patients
from algorithms.models import ModelRepository
from node.batch.api import PathLike, create_analyser_options
from node.batch.runner import AnalyserSpec, open_executor
from node.csv_io import CsvError
from node.datasets import DatasetError, check_image_files, read_cases, select_patients
from node.evaluation import runner
from node.evaluation.page import render_page
from node.evaluation.results import (
    DescriptionRecord,
    ResultFileError,
    match_descriptions,
    read_descriptions,
    read_results,
)
from node.evaluation.runs import Comparison, Run
from node.evaluation.scores import aggregate_by_breast, read_scores


class EvaluationError(ValueError):
    """The selection or the predictions leave nothing to measure."""


class Evaluation(Comparison):
    """The metrics of one or more runs. A notebook displays it as the HTML report."""

    @cached_property
    def page(self) -> str:
        return render_page(self)

    def write_html(self, path: PathLike) -> None:
        Path(path).write_text(self.page, "utf-8")

    def _repr_html_(self) -> str:
        """Use a frame, so that the report's style sheet does not apply to the notebook."""
        attributes = 'title="Evaluation" sandbox style="width:100%;height:48em;border:0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.page)}"></iframe>'


@dataclass(frozen=True, eq=False)
class CaseSelection:
    dataset_directory: Path
    listed_files: list[str]  # of every row in images.csv, selected or not
    cases: list[Case]
    devices: dict[str, str]  # by file
    training_patients: set[str]


def evaluate(
    dataset: PathLike,
    results: PathLike | Iterable[PathLike] | Mapping[str, PathLike] = (),
    *,
    described: PathLike | None = None,
    sources: str | Iterable[str] = (),
    patients: Iterable[str] | None = None,
    unseen: bool = False,
    methods: str | Iterable[str] = (),
    models: PathLike | None = None,
    plugin: PathLike | None = None,
    execution_provider: str = CPU_PROVIDER,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Evaluation:
    """Measure runs against the labelled directory `dataset`. The options are those of `mammocad evaluate`.

    Each of `results` is an output directory of `mammocad analyse` or a table of scores; a mapping also names the runs.
    Without `results` or `described`, the images are analysed. No file is written.
    """
    if isinstance(results, Mapping):
        result_paths = {name: Path(path) for name, path in results.items()}
    else:
        result_paths = name_runs(map(Path, [results] if isinstance(results, str | os.PathLike) else results))
    descriptions_file = Path(described) if described else None
    options = create_analyser_options(methods, models, plugin, execution_provider)
    is_recorded = bool(result_paths or described)
    if is_recorded and (options.methods or plugin):
        raise ValueError("methods and plugin choose what to run, so they cannot be combined with results or described")
    selection = select_cases(
        Path(dataset),
        [sources] if isinstance(sources, str) else list(sources),
        None if patients is None else set(patients),
        ModelRepository(options.models),
        only_unseen=unseen,
    )
    with open_executor(0 if is_recorded else workers, scheduler) as executor:
        return evaluate_cases(selection, result_paths, descriptions_file, options, executor)


def name_runs(paths: Iterable[Path]) -> dict[str, Path]:
    """Name each run by its file or directory name, or by its whole path if those names are not unique."""
    paths = list(paths)
    for names in ([path.absolute().name for path in paths], list(map(str, paths))):
        if len(set(names)) == len(paths):
            return dict(zip(names, paths, strict=True))
    return {f"{path} ({number})": path for number, path in enumerate(paths, start=1)}


def select_cases(
    dataset_directory: Path,
    sources: Collection[str],
    patients: Collection[str] | None,
    models: ModelRepository,
    *,
    only_unseen: bool,
    patient_list_name: object = "patients",
) -> CaseSelection:
    cases = read_cases(dataset_directory)
    listed_files = [case.file for case in cases]
    if unknown_sources := set(sources) - (known_sources := {case.source for case in cases}):
        raise DatasetError(f"--source must be one of {', '.join(sorted(known_sources))}, not {min(unknown_sources)!r}")
    if patients is not None:
        cases = select_patients(cases, patients, patient_list_name)
    cases = [case for case in cases if not sources or case.source in sources]
    cases, devices = runner.read_uids_and_devices(dataset_directory, cases)
    training_patients = find_training_patients(cases, models)
    cases = [case for case in cases if not (only_unseen and case.patient_key in training_patients)]
    if not cases and training_patients:
        raise EvaluationError("the models were fitted on every chosen patient")
    if not cases:
        raise EvaluationError(f"{dataset_directory} lists no image")
    return CaseSelection(dataset_directory, listed_files, cases, devices, training_patients)


def evaluate_cases(
    selection: CaseSelection,
    result_paths: Mapping[str, Path],
    descriptions_file: Path | None,
    options: AnalyserOptions,
    executor: Executor,
    track_progress: runner.ProgressTracker = lambda items, *_: items,
) -> Evaluation:
    """Measure the recorded runs, or a new analysis if there are none. Descriptions belong to the first run."""
    directory, cases = selection.dataset_directory, selection.cases
    descriptions = list(read_descriptions(descriptions_file)) if descriptions_file else []
    if result_paths:
        runs = [
            _read_run(name, path, selection, () if index else descriptions)
            for index, (name, path) in enumerate(result_paths.items())
        ]
    elif descriptions_file:
        runs = [Run.from_results(descriptions_file.name, cases, (), descriptions)]
    else:
        check_image_files(directory, cases)
        arguments = directory, cases, executor, AnalyserSpec.from_options(options), track_progress
        results, new_descriptions = runner.analyse_cases(*arguments), runner.describe_labelled_lesions(*arguments)
        runs = [Run.from_results("analysis", cases, results, new_descriptions)]
    for run in runs:
        if not run.evaluated_cases:
            raise EvaluationError(f"nothing could be measured: no prediction of {run.name} matches a labelled image")
    warnings = [
        f"{run.name}: {warning}" if len(runs) > 1 else warning
        for run in runs
        for warning in _list_warnings(run, selection)
    ]
    evaluation = Evaluation(directory.resolve().name, runs, selection.devices, warnings)
    if not evaluation.metrics:
        raise EvaluationError("nothing could be measured: the labels of the predicted images define no metric")
    return evaluation


def _read_run(name: str, path: Path, selection: CaseSelection, descriptions: Sequence[DescriptionRecord]) -> Run:
    cases = selection.cases
    if path.is_dir() or (is_file_missing(path) and not path.suffix):
        return Run.from_results(name, cases, read_results(path), descriptions)
    try:
        scores, unmatched_lines = read_scores(path, selection.listed_files)
    except CsvError as error:
        raise ResultFileError(str(error)) from None
    predictions = aggregate_by_breast(cases, scores)
    return Run(name, cases, predictions, match_descriptions(cases, descriptions), unmatched_lines=unmatched_lines)


def _list_warnings(run: Run, selection: CaseSelection) -> Iterator[str]:
    if run.unmatched_lines is None:  # a table of scores comes from a model whose training images are unknown
        yield from _list_bias_warnings(run, selection)
    elif lines := run.unmatched_lines:
        yield f"Rows that name no file of images.csv were ignored: {len(lines)}, from line {lines[0]}."
    view_cases = [image.case for group in run.image_groups.values() for image in group.images]
    if missing_count := sum(case.uid not in run.image_predictions for case in view_cases):
        yield f"{missing_count} of {len(view_cases)} images have no result, and count as wrong."
    if len(run.provenances) > 1:
        yield f"The results come from {len(run.provenances)} different sets of models and methods."


def _list_bias_warnings(run: Run, selection: CaseSelection) -> Iterator[str]:
    is_plugin = any(provenance.methods.get("screening") == "plug-in" for provenance in run.provenances)
    models = "anatomy and density models" if is_plugin else "models"
    patients = {case.patient_key for case in run.evaluated_cases}
    if overlap_count := len(patients & selection.training_patients):
        yield f"Biased: the {models} were fitted on {overlap_count} of these {len(patients)} patients. Add --unseen."
