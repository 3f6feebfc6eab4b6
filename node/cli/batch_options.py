"""Options, progress bar and error handling shared by the batch commands."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from algorithms.errors import ModelError
from algorithms.filesystem import is_file_missing
from node.cli.exits import exit_with_error, exit_with_usage_error

if TYPE_CHECKING:
    from rich.progress import Progress

    from node.batch.study_index import StudyIndex

PathsArgument = Annotated[list[Path], typer.Argument(metavar="PATH...", help="DICOM files, and directories to search.")]
MethodOption = Annotated[
    list[str] | None,
    typer.Option("--method", metavar="NAME", help="A preset, or STAGE=NAME. See `mammocad methods`. Repeatable."),
]
ModelsOption = Annotated[
    Path | None, typer.Option("--models", metavar="DIR", help="Models that `mammocad train` wrote.")
]
PluginOption = Annotated[
    Path | None, typer.Option("--plugin", metavar="DIR", help="Analyse with a site's own model: see its plugin.yaml.")
]
ExecutionProviderOption = Annotated[
    str, typer.Option("--execution-provider", metavar="NAME", help="ONNX Runtime's, such as CUDAExecutionProvider.")
]
WorkersOption = Annotated[
    int | None, typer.Option("--workers", metavar="N", min=1, help="Local processes. By default, one per core.")
]
SchedulerOption = Annotated[
    str | None,
    typer.Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, which must see the same paths."),
]

MAX_LISTED_FILES = 20


@contextmanager
def open_executor_or_exit(worker_count: int | None, scheduler: str | None = None) -> Iterator[Executor]:
    """Yield a local or Dask executor, and convert errors of the run to a message and an exit status."""
    from node.batch.executors import open_executor

    if worker_count and scheduler:
        exit_with_usage_error("--workers counts local processes, so it cannot be combined with --scheduler")
    with convert_batch_errors(), open_executor(worker_count, scheduler) as executor:
        yield executor


@contextmanager
def convert_batch_errors() -> Iterator[None]:
    """Convert errors of the models, the workers and the file system to a message and an exit status."""
    from algorithms.methods import UnknownMethodError
    from node.batch.executors import BatchError

    try:
        yield
    except (UnknownMethodError, ModelError) as error:
        exit_with_usage_error(error)
    except BatchError as error:
        exit_with_error(error)
    except BrokenPipeError:
        raise  # Typer exits silently when a reader such as `head` closes the pipe
    except OSError as error:
        exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error)


@contextmanager
def open_study_index(paths: list[Path], executor: Executor, *, allow_empty: bool = False) -> Iterator[StudyIndex]:
    """Yield the index of the studies in `paths`, after reporting skipped files on standard error."""
    from node.batch.study_index import find_studies

    for path in paths:
        if is_file_missing(path) and not path.is_dir():
            exit_with_usage_error(f"{path} does not exist")
    with create_progress_bar() as progress:
        task = progress.add_task("Reading headers", total=None)
        with find_studies(paths, executor, lambda count: progress.advance(task, count)) as study_index:
            progress.stop()
            _report_skipped_files(study_index, allow_empty)
            yield study_index


def create_progress_bar() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    from node.cli.progress_log import ProgressLog

    console = Console(stderr=True)
    if not console.is_terminal:
        return ProgressLog()
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, transient=True, redirect_stdout=False)


def track_items[Item](items: Iterable[Item], total: int | None = None, description: str = "") -> Iterator[Item]:
    with create_progress_bar() as progress:
        yield from progress.track(items, total, description=description)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _report_skipped_files(study_index: StudyIndex, allow_empty: bool) -> None:
    counts = study_index.count_files()
    for _, (path, reason) in zip(range(MAX_LISTED_FILES), study_index.list_unreadable_files(), strict=False):
        typer.echo(f"{str(path)!r} was not read: {reason}", err=True)
    skipped = (
        (counts["unreadable"], "unreadable file", ""),
        (counts["not_dicom"], "file", ": not DICOM"),
        (counts["other_dicom"], "DICOM object", ": not mammograms"),
    )
    for count, noun, reason_suffix in skipped:
        if count:
            typer.echo(f"Skipped {format_count(count, noun)}{reason_suffix}", err=True)
    if not (counts["mammogram"] or counts["other_dicom"] or allow_empty):
        exit_with_error("no DICOM file could be read in the given paths")
