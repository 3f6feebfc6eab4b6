"""`mammocad evaluate`: measure the pipeline on a labelled dataset."""

import json
from pathlib import Path
from typing import Annotated

import typer

from algorithms.analyser_options import CPU_PROVIDER, AnalyserOptions
from node.cli.batch_options import (
    ExecutionProviderOption,
    MethodOption,
    ModelsOption,
    PluginOption,
    SchedulerOption,
    WorkersOption,
    open_executor_or_exit,
    track_items,
)
from node.cli.dataset_options import DatasetArgument, convert_dataset_errors, read_patient_list
from node.cli.exits import exit_with_error, exit_with_usage_error
from node.cli.protocols import ProtocolOption, run_protocol

DEFAULT_REPORT_FILE = Path("evaluation.html")

ReportOption = Annotated[
    Path, typer.Option("--out", metavar="FILE", help=f"The HTML report. A directory receives {DEFAULT_REPORT_FILE}.")
]
ResultsOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--results",
        metavar="PATH",
        help="Run nothing, and measure the output of `mammocad analyse` or a CSV of file and score. Repeat to compare.",
    ),
]
DescriptionsOption = Annotated[
    Path | None,
    typer.Option("--described", metavar="FILE", help="Measure what `mammocad describe` printed, and run nothing."),
]
SourcesOption = Annotated[
    list[str] | None, typer.Option("--source", metavar="NAME", help="Only this source. Repeatable.")
]
PatientsOption = Annotated[
    Path | None, typer.Option("--patients", metavar="FILE", help="Only these patients, one SOURCE/PATIENT per line.")
]
UnseenOption = Annotated[bool, typer.Option("--unseen", help="Only the patients that the models were not fitted on.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the metrics as one JSON object.")]


def evaluate_pipeline(
    dataset_directory: DatasetArgument,
    output_path: ReportOption = DEFAULT_REPORT_FILE,
    sources: SourcesOption = None,
    patient_list_file: PatientsOption = None,
    only_unseen: UnseenOption = False,
    result_paths: ResultsOption = None,
    descriptions_file: DescriptionsOption = None,
    protocol: ProtocolOption = None,
    methods: MethodOption = None,
    models_directory: ModelsOption = None,
    plugin_directory: PluginOption = None,
    execution_provider: ExecutionProviderOption = CPU_PROVIDER,
    worker_count: WorkersOption = None,
    scheduler: SchedulerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure detection, anatomy, density and scores against labels, and write an HTML report."""
    is_recorded = bool(result_paths or descriptions_file)
    if is_recorded and (methods or protocol):
        exit_with_usage_error(
            "--method and --protocol choose what to run, so they cannot be combined with --results or --described"
        )
    if plugin_directory and (is_recorded or protocol):
        exit_with_usage_error("--plugin cannot be combined with --protocol, --results or --described")
    options = AnalyserOptions(tuple(methods or ()), models_directory, plugin_directory, execution_provider)
    report_file = output_path / DEFAULT_REPORT_FILE if output_path.is_dir() or not output_path.suffix else output_path
    with open_executor_or_exit(0 if is_recorded or protocol else worker_count, scheduler) as executor:
        from algorithms.models import ModelRepository
        from node.datasets import check_image_files
        from node.evaluation.api import EvaluationError, evaluate_cases, name_runs, select_cases
        from node.evaluation.results import ResultFileError

        try:
            with convert_dataset_errors():
                selection = select_cases(
                    dataset_directory,
                    sources or [],
                    read_patient_list(patient_list_file) if patient_list_file else None,
                    ModelRepository(models_directory),
                    only_unseen=only_unseen,
                    patient_list_name=patient_list_file,
                )
                if protocol:
                    check_image_files(dataset_directory, selection.cases)
                    run_protocol(protocol, selection.cases, methods or (), models_directory, as_json)
                    if (seen_count := len(selection.training_patients)) and not only_unseen:
                        message = f"Models that this protocol does not refit have seen {seen_count} of the patients."
                        typer.echo(message, err=True)
                    return
                report_file.parent.mkdir(parents=True, exist_ok=True)
                evaluation = evaluate_cases(
                    selection, name_runs(result_paths or ()), descriptions_file, options, executor, track_items
                )
        except (EvaluationError, ResultFileError) as error:
            exit_with_error(error)
        evaluation.write_html(report_file)
    typer.echo(json.dumps(evaluation.as_json(), indent=1) if as_json else str(evaluation))
    typer.echo("\n".join([*evaluation.warnings, f"Report: {report_file}"]), err=True)
