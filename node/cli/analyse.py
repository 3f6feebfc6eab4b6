"""`mammocad analyse`: run the pipeline on files and directories."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from algorithms.analyser_options import CPU_PROVIDER, AnalyserOptions
from node.cli.batch_options import (
    ExecutionProviderOption,
    MethodOption,
    ModelsOption,
    PathsArgument,
    PluginOption,
    SchedulerOption,
    WorkersOption,
    create_progress_bar,
    format_count,
    open_executor_or_exit,
    open_study_index,
)
from node.cli.destination_options import replace_control_characters
from node.cli.exits import exit_with_usage_error
from sr_templates.catalogue import DEFAULT_OBJECTS, OBJECT_NAMES, ObjectName

if TYPE_CHECKING:
    from node.batch.output_directory import ExamSummary

MAX_EXAMS_IN_DETAIL = 20
DEFAULT_OBJECT_LIST = ",".join(DEFAULT_OBJECTS)

OutputDirectoryOption = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="Receives one directory per study, and summary.csv.")
]
ObjectsOption = Annotated[
    str,
    typer.Option(metavar="LIST", help=f"Comma-separated, of {', '.join(OBJECT_NAMES)}; or none, for JSON only."),
]
PriorsOption = Annotated[
    Path | None,
    typer.Option("--priors", metavar="PATH", help="Compare each exam with the patient's latest earlier exam here."),
]


def analyse_exams(
    paths: PathsArgument,
    output_directory: OutputDirectoryOption,
    objects: ObjectsOption = DEFAULT_OBJECT_LIST,
    priors_path: PriorsOption = None,
    methods: MethodOption = None,
    models_directory: ModelsOption = None,
    plugin_directory: PluginOption = None,
    execution_provider: ExecutionProviderOption = CPU_PROVIDER,
    worker_count: WorkersOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Analyse the exams in files and directories. Run it again to resume."""
    object_names = _parse_object_names(objects)
    if output_directory.exists() and not output_directory.is_dir():
        exit_with_usage_error(f"--out must be a directory, and {output_directory} is a file")
    options = AnalyserOptions(tuple(methods or ()), models_directory, plugin_directory, execution_provider)
    if options.is_in_plugin_directory(output_directory):
        exit_with_usage_error("--out must be outside the --plugin directory, whose files are all in the fingerprint")
    with open_executor_or_exit(worker_count, scheduler) as executor:
        from node.batch.output_directory import SUMMARY_FILENAME, OutputDirectory
        from node.batch.prior_index import attach_priors
        from node.batch.runner import AnalyserSpec, Study, assess_studies

        AnalyserSpec.from_options(options)  # validate the options before reading any header
        output = OutputDirectory(output_directory.resolve(), object_names)
        with ExitStack() as stack:
            studies: Iterable[Study] = (study_index := stack.enter_context(open_study_index(paths, executor)))
            if priors_path:
                prior_index = stack.enter_context(open_study_index([priors_path], executor, allow_empty=True))
                studies = attach_priors(study_index, prior_index, paths, priors_path)
            progress = stack.enter_context(create_progress_bar())
            output_directory.mkdir(parents=True, exist_ok=True)
            study_summaries = assess_studies(
                studies,
                executor,
                output.write_study,
                options,
                load_cached_result=output.load_cached_summaries,
            )
            run_summary = _RunSummary()
            tracked_summaries = progress.track(study_summaries, len(study_index), description="Analysing")
            output.write_summary(run_summary.count_exams(chain.from_iterable(tracked_summaries)))
    for line in run_summary.format_lines(output_directory):
        typer.echo(line)
    typer.echo(f"Summary: {output_directory / SUMMARY_FILENAME}")


def _parse_object_names(object_list: str) -> tuple[ObjectName, ...]:
    requested_names = {name.strip().lower().replace("-", "_") for name in object_list.split(",")}
    if requested_names != {"none"} and (unknown_names := requested_names - set(OBJECT_NAMES)):
        exit_with_usage_error(
            f"--objects takes some of {', '.join(OBJECT_NAMES)}, or none alone, not {min(unknown_names)!r}"
        )
    return tuple(name for name in OBJECT_NAMES if name in requested_names)


class _RunSummary:
    def __init__(self) -> None:
        self._first_summaries: list[ExamSummary] = []
        self._status_counts: Counter[str] = Counter()
        self._decision_counts: Counter[str] = Counter()
        self._cached_count = 0

    def count_exams(self, summaries: Iterable[ExamSummary]) -> Iterator[ExamSummary]:
        for summary in summaries:
            if len(self._first_summaries) < MAX_EXAMS_IN_DETAIL:
                self._first_summaries.append(summary)
            self._status_counts[summary.row["status"]] += 1
            self._decision_counts[summary.row["decision"]] += 1
            self._cached_count += summary.is_cached
            yield summary

    def format_lines(self, output_directory: Path) -> Iterator[str]:
        exam_count = self._status_counts.total()
        for summary in self._first_summaries if exam_count <= MAX_EXAMS_IN_DETAIL else ():
            headline, *details = summary.lines
            exam_name = replace_control_characters(summary.row["accession"] or summary.row["study_uid"] or "Exam")
            yield from (
                f"{exam_name}: {headline}",
                *(f"  {detail}" for detail in details),
                f"  Results: {output_directory / summary.row['folder']}",
                "",
            )
        breakdowns = (
            ", ".join(f"{count} {value.replace('_', ' ')}" for value, count in sorted(counts.items()))
            for counts in (self._status_counts, self._decision_counts)
        )
        totals = f"{format_count(exam_count, 'exam')}: {'; '.join(breakdowns)}"
        yield totals if exam_count else "No mammograms were found"
        if self._cached_count:
            yield f"{self._cached_count} already done by an earlier run"
