"""The steps of the demonstration. Progress goes to standard error, and results to standard output."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from tempfile import mkdtemp

import typer
from pydicom import Dataset, dcmread

from node.demo.archive import LOOPBACK, DemoArchive, run_demo_archive
from node.demo.node_process import DemoError, DemoNode, StoredReport, run_demo_node
from node.demo.phantom import create_synthetic_exam
from node.demo.tomosynthesis import create_tomosynthesis_exam
from sr_templates.attributes import get_frame_attributes
from sr_templates.concepts import DCM
from sr_templates.sanitise import to_single_line


def run_demo(
    studies: Sequence[Sequence[Path]], output_directory: Path | None, *, keep_console_open: bool, tomosynthesis: bool
) -> None:
    """Send `studies`, each a list of files, or the synthetic exam if `studies` is empty."""
    with run_demo_archive() as archive, run_demo_node(archive.port) as node:
        _print_progress(
            f"Starting a node on {LOOPBACK}:{node.config.listen.port} and an archive on {LOOPBACK}:{archive.port}"
        )
        output_directory = output_directory or Path(mkdtemp(prefix="mammocad-demo-"))
        for paths in studies or [_write_synthetic_exam(output_directory / "synthetic-exam", tomosynthesis)]:
            _print_progress(f"Sending {len(paths)} image{'s' * (len(paths) > 1)} by C-STORE")
            node.send_study(paths)
        _print_progress("Waiting for the results")
        reports = node.wait_for_reports()
        for number, stored_report in enumerate(reports, 1):
            _save_and_print_report(
                stored_report, archive, output_directory / ("results" if len(reports) == 1 else f"results-{number}")
            )
        if keep_console_open:
            _serve_console(node)


def _print_progress(message: str) -> None:
    typer.secho(message, err=True, dim=True)


def _write_synthetic_exam(directory: Path, tomosynthesis: bool) -> list[Path]:
    _print_progress("Generating a synthetic exam, with a mass in the left breast and calcifications in the right")
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for image in create_tomosynthesis_exam() if tomosynthesis else create_synthetic_exam():
        laterality = image.get("ImageLaterality") or get_frame_attributes(image, "FrameAnatomySequence").FrameLaterality
        suffix = "-volume" if "NumberOfFrames" in image else ""
        paths.append(directory / f"{laterality}-{image.ViewPosition}{suffix}.dcm".lower())
        image.save_as(paths[-1], enforce_file_format=True)
    return paths


def _save_and_print_report(stored_report: StoredReport, archive: DemoArchive, directory: Path) -> None:
    """Save the objects that the archive received, and print a summary that is read from them."""
    if missing := [name for name, uid in stored_report.object_uids.items() if uid not in archive.files]:
        raise DemoError(f"the archive did not receive {missing[0]}")
    directory.mkdir(parents=True, exist_ok=True)
    received = {}
    for name, uid in stored_report.object_uids.items():
        (directory / name).write_bytes(archive.files[uid])
        received[name] = dcmread(BytesIO(archive.files[uid]), stop_before_pixels=True)
    report = received["cad_sr.dcm"]
    study_uid = to_single_line(report.StudyInstanceUID)
    typer.secho(f"\nThe archive received {len(received)} objects for study {study_uid}:", bold=True)
    for dataset in received.values():
        typer.echo(f"  {dataset.SOPClassUID.name.removesuffix(' Storage'):40}{dataset.SeriesDescription}")
    typer.secho("\nIts CAD report:", bold=True)
    for line in _read_impression(report):
        typer.echo(f"  {line}")
    shutil.copy(stored_report.directory / "result.json", directory)
    typer.echo(f"\nObjects and result.json: {directory}")
    typer.echo(f"Overview image: {shutil.copy(stored_report.directory / 'overview.png', directory)}")


def _read_impression(report: Dataset) -> list[str]:
    (summary,) = _find_content_items(report, DCM.CADProcessingAndFindingsSummary.value)
    (impression,) = _find_content_items(summary, DCM.ImpressionDescription.value)
    return str(impression.TextValue).splitlines()


def _find_content_items(parent: Dataset, concept_code: str) -> list[Dataset]:
    return [item for item in parent.ContentSequence if item.ConceptNameCodeSequence[0].CodeValue == concept_code]


def _serve_console(node: DemoNode) -> None:
    typer.secho(f"\nConsole: {node.config.console.url}", bold=True)
    for name in ("reader", "second-reader"):
        typer.echo(f"  {name:16}password {node.create_account(name, 'reader')}")
    typer.echo(f"  {'administrator':16}password {node.create_account('administrator', 'administrator')}")
    _print_progress("Press Ctrl-C to stop")
    with suppress(KeyboardInterrupt):
        node.wait_for_exit()
