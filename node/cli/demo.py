"""`mammocad demo`: run a node and an archive on one exam."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from node.cli.batch_options import open_study_index
from node.cli.exits import exit_with_error, exit_with_usage_error


def start_demo(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PATH]...", help="Your own DICOM files or directories. By default, a synthetic exam."),
    ] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="An empty directory for the results. By default, a temporary one."),
    ] = None,
    console: Annotated[bool, typer.Option("--console", help="Keep the node and its web console running.")] = False,
    tomosynthesis: Annotated[
        bool, typer.Option("--tomosynthesis", help="Make the synthetic exam of volumes with synthetic 2D images.")
    ] = False,
) -> None:
    """Start a node and an archive, send an exam over DICOM, and show the results."""
    from node.demo.node_process import DemoError
    from node.demo.runner import run_demo

    if tomosynthesis and paths:
        exit_with_usage_error("--tomosynthesis selects a synthetic exam, so it takes no PATH")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also stops the node
    try:
        if output_directory and not _is_new_or_empty(output_directory):
            exit_with_usage_error(
                f"--out must be a new or empty directory, so that two runs' results cannot mix: {output_directory}"
            )
        run_demo(
            _list_study_paths(paths) if paths else [],
            output_directory,
            keep_console_open=console,
            tomosynthesis=tomosynthesis,
        )
    except DemoError as error:
        exit_with_error(error)
    except OSError as error:
        exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else error)


def _is_new_or_empty(directory: Path) -> bool:
    return not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))


def _list_study_paths(paths: list[Path]) -> list[tuple[Path, ...]]:
    with ThreadPoolExecutor(1) as executor, open_study_index(paths, executor) as study_index:
        return [study.paths for study in study_index] or exit_with_error("there is no mammogram in the given paths")
