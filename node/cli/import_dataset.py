"""`mammocad import`: make a labelled directory from a public data set."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from node.cli.batch_options import convert_batch_errors, format_count, track_items
from node.cli.exits import exit_with_error

FormatArgument = Annotated[
    Literal["rsna", "vindr", "cbis", "cmmd"], typer.Argument(metavar="FORMAT", help="rsna, vindr, cbis or cmmd.")
]
DownloadArgument = Annotated[
    Path, typer.Argument(metavar="SOURCE", help="The extracted download, with its tables and DICOM files.")
]
OutputDirectoryOption = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="The labelled directory. Several data sets may share one.")
]
CropsOption = Annotated[bool, typer.Option("--crops", help="With cbis, also link the lesion crops, as cbis-crops.")]


def import_public_dataset(
    source: FormatArgument,
    download_directory: DownloadArgument,
    output_directory: OutputDirectoryOption,
    include_crops: CropsOption = False,
) -> None:
    """Make a labelled directory from a public data set, with links to its images."""
    from node.csv_io import CsvError
    from node.datasets import DatasetError
    from node.importers.directory import import_dataset

    try:
        with convert_batch_errors():
            summary = import_dataset(
                source,
                download_directory,
                output_directory,
                include_crops=include_crops,
                track_progress=partial(track_items, description="Importing"),
            )
    except (CsvError, DatasetError) as error:
        exit_with_error(error)
    for message, names in summary.notes.items():
        typer.echo(f"{message}: {len(names)}, such as {names[0]}", err=True)
    patient_count = len({row["patient"] for row in summary.images})
    typer.echo(
        f"Imported {format_count(len(summary.images), 'image')} of {format_count(patient_count, 'patient')}, "
        f"with {format_count(len(summary.regions), 'region')}, into {output_directory}"
    )
