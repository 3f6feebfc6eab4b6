"""Write a labelled directory: a symbolic link and a sidecar for each image, `images.csv` and `regions.csv`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from algorithms.filesystem import is_file_missing, walk_files
from node.csv_io import read_rows, write_rows
from node.datasets import DatasetError
from node.images import Header, UnreadableFileError, UnusableImageError, read_header
from node.images.sidecar import Sidecar, get_sidecar_path, has_sidecar
from node.images.spacing import PIXEL_RANGE_MM
from node.importers import cbis, cmmd, rsna, vindr
from node.importers.download import Cells, Download, ImageRecord
from sr_templates.encoding import derive_uid

READERS = {"rsna": rsna.read_records, "vindr": vindr.read_records, "cbis": cbis.read_records, "cmmd": cmmd.read_records}
TABLE_COLUMNS = {
    "images.csv": (
        *("file", "source", "patient", "sop_instance_uid", "laterality", "view", "cancer", "density", "birads"),
        *("has_calcifications", "implant", "complete", "split"),
    ),
    "regions.csv": (
        *("file", "kind", "x", "y", "w", "h"),
        *("pathology", "birads", "shape", "margin", "morphology", "outline"),
    ),
}
# The nominal pixel pitch of each detector in the RSNA data set, by the longer side of its image matrix.
DETECTOR_PIXEL_MM = {
    **dict.fromkeys((4740, 5355, 5928), 0.05),
    **dict.fromkeys((3328, 4096), 0.07),
    2776: 0.085,
    **dict.fromkeys((2294, 2850, 3062), 0.1),
}
FILM_PIXEL_MM = 0.046  # DDSM's scanners have 0.042 to 0.05 mm, and CBIS-DDSM does not name a film's scanner
MIN_FILM_SIDE_PIXELS = 3000  # a smaller film is a resized copy
TYPICAL_FIELD_MM = 260.0


@dataclass
class ImportSummary:
    notes: dict[str, list[str]]  # the images concerned, by message
    images: list[Cells] = field(default_factory=list)
    regions: list[Cells] = field(default_factory=list)


def import_dataset(
    source: str,
    download_directory: Path,
    output_directory: Path,
    *,
    include_crops: bool = False,
    track_progress: Callable[[Iterable[ImageRecord]], Iterable[ImageRecord]] = iter,
) -> ImportSummary:
    """Add the data set `source` to `output_directory`, replacing only an earlier import of the same source."""
    if output_directory.resolve() == download_directory.resolve():
        raise DatasetError("--out must not be the download's own directory")
    other_rows = {filename: list(_read_other_rows(output_directory / filename, source)) for filename in TABLE_COLUMNS}
    download = Download(download_directory, output_directory)
    summary = ImportSummary(download.notes)
    # All rows are parsed before the first link is made, so that an invalid table changes nothing.
    records = [record for record in track_progress(READERS[source](download)) if include_crops or not record.is_crop]
    files_by_uid: dict[str, str] = {}
    files = set()
    for record in track_progress(records):
        file = f"{source}{'-crops' if record.is_crop else ''}/{record.patient}/{record.name}.dcm"
        try:
            if file in files:
                raise UnusableImageError("the table lists the image twice")
            files.add(file)
            header = _link_image(record, file, output_directory, summary)
        except (UnreadableFileError, UnusableImageError) as error:
            summary.notes[f"Skipped, because {error}"].append(str(record.path or file))
            continue
        if files_by_uid.setdefault(header.uid, file) != file:
            summary.notes["Imported with the SOP Instance UID of another image"].append(str(record.path))
        identity: Cells = {"file": file, "source": file.partition("/")[0], "patient": record.patient}
        view: Cells = {"sop_instance_uid": header.uid, "laterality": header.laterality, "view": header.projection}
        summary.images.append(identity | view | record.labels)
        summary.regions += [{"file": file} | region for region in record.regions]
    if not summary.images:
        causes = "".join(f". {message}: {len(names)}, such as {names[0]}" for message, names in summary.notes.items())
        raise DatasetError(f"{download_directory} contains no usable DICOM image of {source}{causes}")
    for filename, rows in ("regions.csv", summary.regions), ("images.csv", summary.images):
        _write_table(output_directory / filename, TABLE_COLUMNS[filename], chain(other_rows[filename], rows))
    if patients := {f"{row['source']}/{row['patient']}\n" for row in summary.images if row.get("split") == "test"}:
        (output_directory / f"{source}-test-patients.txt").write_text("".join(sorted(patients)), "utf-8")
    _remove_stale_links(output_directory, source, {output_directory / str(row["file"]) for row in summary.images})
    return summary


def _link_image(record: ImageRecord, file: str, output_directory: Path, summary: ImportSummary) -> Header:
    """Create the link and its sidecar, and return the header that they give."""
    if record.path is None:
        raise UnusableImageError("the download lacks the file")
    stored = read_header(record.path)
    if reason := stored.parsed_file.parse_error or stored.position.conflict:
        raise UnusableImageError(reason)
    if not stored.parsed_file.pixel_spans or 0 in stored.shape:
        raise UnusableImageError("the file has no pixel data")
    if stored.laterality and record.laterality not in (None, stored.laterality):
        raise UnusableImageError("the table and the file disagree on the side")
    if stored.projection and record.view not in (None, stored.projection):
        raise UnusableImageError("the table and the file disagree on the view")
    pixel_mm, spacing_note = (None, None) if stored.spacing_mm else _estimate_pixel_mm(record, max(stored.shape))
    study_uid = derive_uid(file if record.is_crop else file.rpartition("/")[0])
    sidecar = Sidecar(
        ImageLaterality=record.laterality,
        ViewPosition=record.view,
        PixelSpacing=[pixel_mm, pixel_mm] if pixel_mm else None,
        PatientID=record.patient if record.is_film or not stored.patient_id else None,
        PatientName=record.patient if record.is_film else None,
        StudyInstanceUID=study_uid if record.is_film or not stored.study_uid else None,
        ManufacturerModelName=record.device,
    )
    sidecar.update_dataset(stored.dataset)
    header = Header(stored.path, stored.parsed_file)  # `stored` has cached the position and the spacing
    if header.missing_geometry_reason:
        raise UnusableImageError(header.missing_geometry_reason)
    link = output_directory / file
    link.parent.mkdir(parents=True, exist_ok=True)
    if link.is_symlink():
        link.unlink()
    link.symlink_to(record.path.resolve())  # raises FileExistsError rather than replace a regular file
    get_sidecar_path(link).write_text(sidecar.model_dump_json(exclude_none=True), "utf-8")
    if spacing_note:
        summary.notes[spacing_note].append(file)
    return header


def _remove_stale_links(output_directory: Path, source: str, links: set[Path]) -> None:
    """Remove the links of an earlier import of `source` that are not in `links`, since `analyse` would find them."""
    for path in [*walk_files(output_directory / source), *walk_files(output_directory / f"{source}-crops")]:
        if path not in links and path.is_symlink() and has_sidecar(path):
            path.unlink()
            get_sidecar_path(path).unlink()


def _estimate_pixel_mm(record: ImageRecord, longer_side: int) -> tuple[float, str]:
    """Return the spacing of an image whose header has none, and a note on its origin."""
    if record.is_film and (record.is_crop or longer_side >= MIN_FILM_SIDE_PIXELS):
        return FILM_PIXEL_MM, f"Pixel spacing set to {FILM_PIXEL_MM} mm, within 10% for every DDSM scanner"
    if not record.is_film and longer_side in DETECTOR_PIXEL_MM:
        return DETECTOR_PIXEL_MM[longer_side], "Pixel spacing set to the detector's nominal pitch"
    pixel_mm = min(round(TYPICAL_FIELD_MM / longer_side, 4), PIXEL_RANGE_MM[1])
    return pixel_mm, f"Unknown detector: pixel spacing estimated from a field of {TYPICAL_FIELD_MM:g} mm"


def _read_other_rows(table: Path, source: str) -> Iterator[Cells]:
    """Yield the rows that were imported from other sources. Refuse a table that an import did not write."""
    if is_file_missing(table):
        return
    columns = TABLE_COLUMNS[table.name]
    for row in read_rows(table, ("file",)):
        if tuple(row.cells) != columns:
            raise DatasetError(f"{table} was not written by `mammocad import`: choose another --out")
        if row["file"].partition("/")[0].removesuffix("-crops") != source:
            yield dict(row.cells)


def _write_table(path: Path, columns: Sequence[str], rows: Iterable[Cells]) -> None:
    partial_path = path.with_suffix(".part")
    with partial_path.open("w", encoding="utf-8", newline="") as file:
        write_rows(file, columns, rows)
    partial_path.replace(path)
