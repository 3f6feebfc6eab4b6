"""CBIS-DDSM: four `*_case_description_*_set.csv` tables, and a directory for each film and each lesion."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from algorithms.findings import DENSITIES
from algorithms.geometry import Points
from algorithms.mammogram import Laterality
from node.csv_io import CsvRow, read_rows
from node.datasets import DatasetError
from node.images import Header, UnreadableFileError, UnusableImageError, read_header
from node.images.decoding import decode_pixels
from node.importers.download import Cells, Download, ImageRecord, parse_identifier, parse_laterality, parse_view

LESION_PATH_COLUMNS = ("roi_mask_file_path", "cropped_image_file_path")
COLUMNS = (
    *("patient_id", "breast_density", "left_or_right_breast", "image_view", "abnormality_type", "assessment"),
    *("pathology", "image_file_path", *LESION_PATH_COLUMNS),
)
KINDS = {"mass": "mass", "calcification": "calcification_cluster"}
PATHOLOGIES = {"MALIGNANT": "malignant", "BENIGN": "benign", "BENIGN_WITHOUT_CALLBACK": "benign"}
LEXICON_COLUMNS = {"shape": "mass_shape", "margin": "mass_margins", "morphology": "calc_type"}
MAX_ASPECT_RATIO_ERROR = 0.02  # some masks are resized copies of their film's grid
OUTLINE_TOLERANCE_PIXELS = 1.0


def read_records(download: Download) -> Iterator[ImageRecord]:
    """Yield each film once, although it may be in both the mass and the calcification tables, and its crops."""
    tables = {
        table: split
        for kind, split in product(("mass", "calc"), ("train", "test"))
        if (table := download.find_table(f"{kind}_case_description_{split}_set"))
    }
    if not tables:
        raise DatasetError(f"{download.directory} contains no table such as mass_case_description_train_set.csv")
    breasts: dict[tuple[str, Laterality], list[CsvRow]] = defaultdict(list)
    test_patients = set()
    for table, split in tables.items():
        for row in read_rows(table, COLUMNS):
            breasts[parse_identifier(row, "patient_id"), parse_laterality(row, "left_or_right_breast")].append(row)
            if split == "test":
                test_patients.add(row["patient_id"])
    index = download.index_images(lambda path: set(path.parent.parts[-3:]))
    for (patient, laterality), rows in breasts.items():
        labels: Cells = {
            "cancer": int(any(_parse_pathology(row) == "malignant" for row in rows)),
            "birads": max(map(_parse_assessment, rows)),
            "density": dict(zip("1234", DENSITIES, strict=True)).get(max(row["breast_density"] for row in rows)),
            "split": "test" if patient in test_patients else "training",
        }
        for view in dict.fromkeys(parse_view(row, "image_view") for row in rows):
            record = ImageRecord(None, patient, f"{laterality}_{view}", laterality, view, labels, is_film=True)
            view_rows = [row for row in rows if parse_view(row, "image_view") == view]
            yield from _read_film(download, index, record, view_rows)


def _read_film(
    download: Download, index: Mapping[str, list[Path]], record: ImageRecord, rows: list[CsvRow]
) -> Iterator[ImageRecord]:
    paths = [path for row in rows for path in _find_files(index, row, "image_file_path")]
    if not (films := _read_headers(paths)):
        yield replace(record, path=next(iter(paths), None))
        return
    film, regions, incomplete_kinds = films[0], [], set()
    for number, row in enumerate(rows, start=1):
        region = _parse_lesion(row)
        # The tables often swap the two file names, so the mask is identified by its content.
        headers = _read_headers([path for column in LESION_PATH_COLUMNS for path in _find_files(index, row, column)])
        outline = _read_outline(headers[0], film) if headers else None
        if outline is None:
            incomplete_kinds.add(region["kind"])
            download.notes["Lesions without a region, because no mask fits the film"].append(
                f"{row.source}, line {row.line_number}"
            )
            continue
        start, size = outline.min(axis=0) - 0.5, np.ptp(outline, axis=0) + 1
        regions.append(region | _format_box(start, size) | {"outline": " ".join(f"{x:g}" for x in outline.ravel())})
        if len(headers) > 1 and headers[-1].shape != headers[0].shape:
            crop_size = np.array(headers[-1].shape[::-1])
            box_size = np.minimum(size, crop_size)
            yield replace(
                record,
                path=headers[-1].path,
                name=f"{record.name}_{number}",
                regions=[region | _format_box((crop_size - box_size) / 2, box_size)],
                is_crop=True,
            )
    kinds = {str(region["kind"]) for region in regions}
    labels = record.labels | {
        "complete": " ".join(sorted(kinds - incomplete_kinds)),
        "has_calcifications": 1 if "calcification_cluster" in kinds | incomplete_kinds else None,
    }
    yield replace(record, path=film.path, labels=labels, regions=regions)


def _find_files(index: Mapping[str, list[Path]], row: CsvRow, column: str) -> list[Path]:
    """The cell is NAME/STUDY_UID/SERIES_UID/FILE. Download tools rename FILE, and keep only NAME or the UIDs."""
    directories = row.parse_path(column).split("/")[:-1]
    return next((index[name] for name in (*directories[:1], *directories[-1:]) if name in index), [])


def _read_headers(paths: list[Path]) -> list[Header]:
    """Return the headers of the readable files, largest image first."""
    headers = []
    for path in dict.fromkeys(paths):
        with suppress(UnreadableFileError):  # the caller reports the absence
            headers.append(read_header(path))
    return sorted(headers, key=lambda header: -math.prod(header.shape))


def _read_outline(mask_header: Header, film: Header) -> Points | None:
    """Return the outline of the mask's largest component in the film's pixels, or None if it is no mask of `film`."""
    if 0 in (*mask_header.shape, *film.shape):
        return None
    row_scale, column_scale = np.divide(film.shape, mask_header.shape)
    if not math.isclose(row_scale, column_scale, rel_tol=MAX_ASPECT_RATIO_ERROR):
        return None
    try:
        pixels = decode_pixels(mask_header)
    except UnreadableFileError, UnusableImageError:
        return None
    mask = pixels == pixels.max()
    if mask.all() or np.count_nonzero(pixels) != np.count_nonzero(mask):
        return None
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    contour = cv2.approxPolyDP(max(contours, key=cv2.contourArea), OUTLINE_TOLERANCE_PIXELS, closed=True)
    return np.asarray(np.round((contour[:, 0] + 0.5) * (column_scale, row_scale), 1))


def _format_box(start: Points, size: Points) -> Cells:
    return dict(zip("xywh", np.round([*np.maximum(start, 0), *size], 1).tolist(), strict=True))


def _parse_lesion(row: CsvRow) -> Cells:
    """Several terms of one lesion are separated by spaces."""
    terms = {
        name: " ".join(row[column].lower().replace("n/a", "").replace("centered", "center").replace("-", " ").split())
        for name, column in LEXICON_COLUMNS.items()
    }
    kind = KINDS[row.parse_choice("abnormality_type", KINDS)]
    return {"kind": kind, "pathology": _parse_pathology(row), "birads": _parse_assessment(row), **terms}


def _parse_pathology(row: CsvRow) -> str:
    return PATHOLOGIES[row.parse_choice("pathology", PATHOLOGIES)]


def _parse_assessment(row: CsvRow) -> int:
    return int(row.parse_choice("assessment", tuple("0123456")))
