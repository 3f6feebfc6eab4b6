"""`mammocad describe`: outline and characterise lesions at given positions."""

import json
from pathlib import Path
from typing import Annotated

import typer

from algorithms.analyser_options import AnalyserOptions
from algorithms.filesystem import is_file_missing
from node.cli.batch_options import (
    MethodOption,
    ModelsOption,
    WorkersOption,
    create_progress_bar,
    format_count,
    open_executor_or_exit,
)
from node.cli.exits import exit_with_error, exit_with_usage_error

RegionsArgument = Annotated[
    Path, typer.Argument(metavar="REGIONS.csv", help="Columns file, x, y, and optionally w, h and kind.")
]


def describe_regions(
    regions_file: RegionsArgument,
    methods: MethodOption = None,
    models_directory: ModelsOption = None,
    worker_count: WorkersOption = None,
) -> None:
    """Outline and characterise the lesions in a table. Prints one line of JSON for each row.

    With w and h, x and y are the box's top-left corner; without, the lesion's centre.
    """
    from node.csv_io import CsvError, read_rows

    if is_file_missing(regions_file):
        exit_with_usage_error(f"{regions_file} is not a file")
    with open_executor_or_exit(worker_count) as executor, create_progress_bar() as progress:
        from node.batch.roi_description import REQUIRED_COLUMNS, describe_rois
        from node.batch.runner import AnalyserSpec

        analyser_spec = AnalyserSpec.from_options(AnalyserOptions(tuple(methods or ()), models_directory))
        try:
            # Counting also validates the file before any output.
            row_count = sum(1 for _ in read_rows(regions_file, REQUIRED_COLUMNS))
        except CsvError as error:
            exit_with_error(error)
        error_count = 0
        descriptions = describe_rois(
            read_rows(regions_file, REQUIRED_COLUMNS), regions_file.resolve().parent, executor, analyser_spec
        )
        for description in progress.track(descriptions, row_count, description="Describing"):
            error_count += "error" in description
            typer.echo(json.dumps(description))
    if error_count:
        typer.echo(f"{format_count(error_count, 'row')} of {row_count} not described: see the error field", err=True)
