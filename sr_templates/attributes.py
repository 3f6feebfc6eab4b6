"""Tolerant DICOM attribute readers: an absent, empty or malformed value reads as empty, and nothing raises."""

import math
import warnings
from typing import Any, Literal

from pydicom import Dataset, FileMetaDataset, config
from pydicom.charset import CODES_TO_ENCODINGS, convert_encodings, decode_bytes, python_encoding
from pydicom.multival import MultiValue
from pydicom.sequence import Sequence
from pydicom.valuerep import TEXT_VR_DELIMS

# pydicom's validation warnings quote the value, which would put patient names and IDs in the log.
config.settings.reading_validation_mode = config.IGNORE
warnings.filterwarnings("ignore", module=r"pydicom\.")

_GB2312_ESCAPE = "\x1b$)A"  # of ISO 2022 IR 58, which pydicom leaves in the decoded text
_TERMS_BY_ESCAPE = {
    escape: term
    for term, term_codec in python_encoding.items()
    for escape, codec in CODES_TO_ENCODINGS.items()
    if codec == term_codec and term.startswith("ISO 2022 IR") and term != "ISO 2022 IR 6"
}
_EXTENSIBLE_KEYWORDS = frozenset(("PatientName", "ReferringPhysicianName", "StudyDescription"))


def get_value(dataset: Dataset, keyword: str) -> Any:
    try:
        # pydicom would drop some of the escape sequences, and replace the element with the result.
        if raw_text := get_undeclared_iso_2022_bytes(dataset, keyword):
            return decode_bytes(raw_text, convert_encodings(infer_character_sets(raw_text)), TEXT_VR_DELIMS)
        return dataset.get(keyword)
    except Exception:  # noqa: BLE001 - pydicom parses a value on first use, and bad bytes raise almost anything
        return None


def get_undeclared_iso_2022_bytes(dataset: Dataset, keyword: str) -> bytes:
    """Return the stored name or description if it has ISO 2022 escape sequences that `dataset` does not declare."""
    if keyword not in _EXTENSIBLE_KEYWORDS or keyword not in dataset:
        return b""
    value = dataset.get_item(keyword, keep_deferred=True).value
    if not isinstance(value, bytes) or not any(escape in value for escape in _TERMS_BY_ESCAPE):
        return b""
    return value.rstrip(b" \0") if get_text(dataset, "SpecificCharacterSet") in ("", "ISO_IR 6", "ISO_IR 100") else b""


def infer_character_sets(raw_text: bytes) -> list[str]:
    """Return the Specific Character Set of the escape sequences in `raw_text`. IR 13 comes first (PS3.5 H.3.2)."""
    terms = {term for escape, term in _TERMS_BY_ESCAPE.items() if escape in raw_text}
    initial_term = "ISO 2022 IR 13" if "ISO 2022 IR 13" in terms else ""
    return [initial_term, *sorted(terms - {initial_term})]


def get_texts(dataset: Dataset, keyword: str) -> list[str]:
    raw_value = get_value(dataset, keyword)
    values = raw_value if isinstance(raw_value, MultiValue | list) else [raw_value]
    texts = ("" if value is None or isinstance(value, bytes | Sequence) else str(value) for value in values)
    return [text.replace(_GB2312_ESCAPE, "").strip(" \0") for text in texts]


def get_text(dataset: Dataset, keyword: str) -> str:
    return "\\".join(get_texts(dataset, keyword))


def get_sop_uid(dataset: Dataset, kind: Literal["Class", "Instance"]) -> str:
    """Return the SOP Class or Instance UID of `dataset`, or else that of its file meta information."""
    file_meta = getattr(dataset, "file_meta", Dataset())
    return get_text(dataset, f"SOP{kind}UID") or get_text(file_meta, f"MediaStorageSOP{kind}UID")


def get_code_string(dataset: Dataset, keyword: str) -> str:
    """Return a CS value in upper case; some systems write it in lower case."""
    return get_text(dataset, keyword).upper()


def get_numbers(dataset: Dataset, keyword: str) -> list[float]:
    try:
        parsed = [float(text.replace(",", ".")) for text in get_texts(dataset, keyword)]  # accept a decimal comma
    except ValueError:
        return []
    return parsed if all(map(math.isfinite, parsed)) else []


def get_number(dataset: Dataset, keyword: str) -> float | None:
    return next(iter(get_numbers(dataset, keyword)), None)


def get_integer(dataset: Dataset, keyword: str, default: int = 0) -> int:
    number = get_number(dataset, keyword)
    return default if number is None else int(number)


def get_items(dataset: Dataset, keyword: str) -> list[Dataset]:
    value = get_value(dataset, keyword)
    return list(value) if isinstance(value, Sequence) else []


def get_frame_attributes(dataset: Dataset, macro: str) -> Dataset:
    """Return the first frame's item of the functional group `macro`, or `dataset` itself if there is none."""
    groups = (
        get_items(dataset, "SharedFunctionalGroupsSequence")
        + get_items(dataset, "PerFrameFunctionalGroupsSequence")[:1]
    )
    return next((item for group in groups for item in get_items(group, macro)), dataset)


def select_frame(dataset: Dataset, frame_number: int) -> Dataset:
    """Return a shallow copy of `dataset` that describes only the frame `frame_number`, counted from 1."""
    frame = Dataset(dict(dataset.items()))
    frame.file_meta = getattr(dataset, "file_meta", FileMetaDataset())
    frame.set_original_encoding(*dataset.original_encoding)
    frame.add_new("NumberOfFrames", "IS", 1)
    if groups := get_items(dataset, "PerFrameFunctionalGroupsSequence"):
        frame.add_new("PerFrameFunctionalGroupsSequence", "SQ", [groups[min(frame_number, len(groups)) - 1]])
    return frame


def read_plane(dataset: Dataset) -> tuple[list[float], list[float]] | None:
    """Return Image Position (Patient) and Image Orientation (Patient), or None unless both are well-formed."""
    position = get_numbers(get_frame_attributes(dataset, "PlanePositionSequence"), "ImagePositionPatient")
    cosines = get_numbers(get_frame_attributes(dataset, "PlaneOrientationSequence"), "ImageOrientationPatient")
    has_unit_axes = len(cosines) == 6 and all(abs(math.hypot(*axis) - 1) < 0.01 for axis in (cosines[:3], cosines[3:]))
    return (position, cosines) if len(position) == 3 and has_unit_axes else None
