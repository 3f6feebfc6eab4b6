"""`mammocad calibrate`: run a back-test on a site's past exams, or on the scores that the node has stored."""

from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli.batch_options import (
    SchedulerOption,
    WorkersOption,
    convert_batch_errors,
    create_progress_bar,
    open_executor_or_exit,
    open_study_index,
)
from node.cli.exits import exit_with_error, exit_with_usage_error
from node.cli.options import DEFAULT_CONFIG_FILE, ConfigFileOption, load_config_or_exit, open_database_or_exit
from node.cli.outcomes import COLUMNS_HELP

if TYPE_CHECKING:
    from node.backtest.runner import BackTestRun
    from node.store.database import Database

MAX_PREVALENCE = 0.1  # so that 0.6, meant as a percentage, is refused

PathsArgument = Annotated[
    list[Path] | None, typer.Argument(metavar="[PATH]...", help="DICOM files, and directories to search.")
]
StoredOption = Annotated[
    bool, typer.Option("--stored", help="Use the node's stored scores, reads and outcomes in place of PATH.")
]
OutcomesOption = Annotated[Path | None, typer.Option("--outcomes", metavar="FILE", help=COLUMNS_HELP)]
FlagRateOption = Annotated[
    float, typer.Option(metavar="R", help="The share of exams without cancer to flag, as in 0.05.")
]
PrevalenceOption = Annotated[
    float | None,
    typer.Option(
        metavar="P", help="The share of exams with cancer to reweight to. By default 0.006, if the set has over 0.02."
    ),
]
ApplyOption = Annotated[bool, typer.Option("--apply", help="Store the thresholds of the devices that meet the limits.")]
ReportOption = Annotated[
    Path | None,
    typer.Option(
        "--report", metavar="NAME.html", help="The case list is NAME.csv. By default, in data_dir/back-tests."
    ),
]


def calibrate_devices(
    flag_rate: FlagRateOption,
    paths: PathsArgument = None,
    outcomes_file: OutcomesOption = None,
    stored: StoredOption = False,
    config_file: ConfigFileOption = DEFAULT_CONFIG_FILE,
    prevalence: PrevalenceOption = None,
    apply: ApplyOption = False,
    report_file: ReportOption = None,
    worker_count: WorkersOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Test the node on past exams, and set a threshold for each device. Nothing is delivered."""
    if stored and paths:
        exit_with_usage_error("--stored uses the node's stored scores, so it takes no PATH")
    if not stored and not (paths and outcomes_file):
        exit_with_usage_error("give PATH and --outcomes FILE, or --stored")
    if not 0 <= flag_rate <= 1:
        exit_with_usage_error(f"--flag-rate must be between 0 and 1, as in 0.05 for 5%, not {flag_rate:g}")
    if prevalence is not None and not 0 < prevalence <= MAX_PREVALENCE:
        exit_with_usage_error(
            f"--prevalence must be over 0 and at most {MAX_PREVALENCE}, as in 0.006 for 6 per 1,000, not {prevalence:g}"
        )
    config = load_config_or_exit(config_file)
    database = open_database_or_exit(config)
    with convert_batch_errors():
        from node.backtest.outcomes import read_outcomes
        from node.backtest.runner import BackTestRunner
        from node.backtest.summary import format_summary
        from node.csv_io import CsvError
        from node.store.files import BACK_TEST_DIRECTORY, create_directory

        if report_file:
            _validate_report_file(report_file, outcomes_file)
        else:
            create_directory(config.data_dir / BACK_TEST_DIRECTORY)
            report_file = config.data_dir / BACK_TEST_DIRECTORY / f"{datetime.now():%Y-%m-%d-%H%M%S}.html"
        try:
            outcomes = read_outcomes(outcomes_file) if outcomes_file else None
        except CsvError as error:
            exit_with_error(error)
        runner = BackTestRunner(config, flag_rate, prevalence, report_file)
        if paths and outcomes:
            with (
                open_executor_or_exit(worker_count, scheduler) as executor,
                open_study_index(paths, executor) as studies,
                create_progress_bar() as progress,
            ):
                track_progress = partial(progress.track, total=len(studies), description="Analysing")
                run = runner.run_on_files(studies, outcomes, executor, track_progress)
        else:
            run = runner.run_on_stored_scores(database, outcomes)
    typer.echo("\n".join(format_summary(run.cohorts, run.back_tests)))
    typer.echo(f"\nCase list: {report_file.with_suffix('.csv')}\nReport: {report_file}")
    if apply:
        _apply_thresholds(database, run, report_file)


def _validate_report_file(report_file: Path, outcomes_file: Path | None) -> None:
    from node.backtest.case_list import is_case_list

    if report_file.is_dir() or not report_file.parent.is_dir():
        exit_with_usage_error(f"--report must name a file in an existing directory, not {report_file}")
    if report_file.suffix.lower() in (".csv", ".xlsx"):
        exit_with_usage_error(f"--report must name an HTML file, not {report_file}")
    path = report_file.with_suffix(".csv")
    if path.exists() and (not is_case_list(path) or (outcomes_file and path.samefile(outcomes_file))):
        exit_with_usage_error(f"the case list would overwrite {path}: give --report another name")


def _apply_thresholds(database: Database, run: BackTestRun, report_file: Path) -> None:
    from node.backtest.calibration import store_calibration
    from node.reading.device_qualification import find_calibration
    from node.store.audit import get_operator_name

    with database.begin_write() as db:
        for back_test in run.back_tests:
            store_calibration(db, back_test, run.provenance, report_file.absolute(), get_operator_name())
        calibrated_devices = {
            device for device in run.cohorts.by_device if find_calibration(db, device, run.provenance.fingerprint)
        }
    for back_test in run.back_tests:
        if not back_test.failure_reasons:
            typer.echo(f"Applied: {back_test.device.name}")
        elif back_test.device in calibrated_devices:
            typer.echo(
                f"An earlier calibration stays in force, unless you suspend its modalities: {back_test.device.name}"
            )
    if all(back_test.failure_reasons for back_test in run.back_tests):
        reasons = ". ".join(f"{test.device.name}: {'; '.join(test.failure_reasons)}" for test in run.back_tests)
        exclusions = "; ".join(f"{reason}: {count}" for reason, count in run.cohorts.exclusion_counts.items())
        no_exams = f"No exam is left to test on ({exclusions or 'none was found'})"
        exit_with_error(f"no threshold was applied. {reasons or no_exams}")
