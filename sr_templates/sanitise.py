"""Sanitise the source attributes that output objects copy. An invalid, ambiguous value is omitted, never guessed."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import date

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.charset import python_encoding
from pydicom.datadict import dictionary_description

from sr_templates import attributes
from sr_templates.attributes import get_text
from sr_templates.encoding import choose_character_set

Sanitiser = Callable[[str], str]

MAX_IDENTIFIER_LENGTH = 64  # of the value representations LO and UI
_LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_POSSIBLY_LOSSY_SYNTAXES = (uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)


def to_single_line(value: str, max_bytes: int | None = None) -> str:
    """Replace ASCII control characters and backslashes, and truncate to `max_bytes`, as strict receivers count.

    U+0080 to U+009F are preserved: they are bytes of a name whose real character set is not Latin-1.
    """
    printable = re.sub(r"[\x00-\x1f\x7f\\]", " ", value)
    codec = _choose_codec(printable)
    return printable.encode(codec, "replace")[:max_bytes].decode(codec, "ignore").strip(" ")


def _choose_codec(text: str) -> str:
    return python_encoding[choose_character_set(text)]


def normalise_date(value: str) -> str:
    """Return a DA value (YYYYMMDD), also from the legacy form with separators, or "" if `value` is invalid."""
    match = re.fullmatch(r"([12]\d{3})[-./]?(\d\d)[-./]?(\d\d)", value, re.ASCII)
    try:
        return date(*map(int, match.groups())).strftime("%Y%m%d") if match else ""
    except ValueError:
        return ""


def normalise_time(value: str) -> str:
    return _create_pattern_filter(r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?")(value.replace(":", ""))


def read_orientation(header: Dataset) -> list[str]:
    """Return the row and column directions of Patient Orientation, or [] unless both are valid and consistent."""
    directions = get_text(header, "PatientOrientation").upper().replace(" ", "").split("\\")
    axes = [[{"A": 0, "P": 0, "L": 1, "R": 1, "H": 2, "F": 2}.get(letter) for letter in code] for code in directions]
    is_valid = len(axes) == 2 and all(axis and None not in axis and len(set(axis)) == len(axis) for axis in axes)
    return directions if is_valid and axes[0][0] != axes[1][0] else []


def read_lookup_table(header: Dataset, table: Dataset) -> tuple[int, NDArray[np.uint16]] | None:
    """Return the first mapped value (unsigned) and the entries of `table`, or None if it is malformed."""
    descriptor, data = attributes.get_numbers(table, "LUTDescriptor"), attributes.get_value(table, "LUTData")
    if len(descriptor) != 3 or not isinstance(data, bytes | list):
        return None
    count = int(descriptor[0]) % 2**16 or 2**16
    if isinstance(data, bytes):
        is_big_endian = header.original_encoding[1] is False and not table.original_encoding[1]  # UN is little endian
        dtype = np.dtype("u1" if descriptor[2] <= 8 and len(data) <= count + 1 else ">u2" if is_big_endian else "<u2")
        data = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    if len(data) < max(1, count - 1 - count // 100):  # a viewer repeats the last entry of a slightly short table
        return None
    return int(descriptor[1]) % 2**16, np.array(data[:count]).astype(np.uint16)


def normalise_uid(value: str) -> str:
    """Make `value` single-valued, but otherwise keep even a malformed UID: the archive indexes the image by it."""
    return value.replace("\\", "/")


def read_lossy_compression(headers: Sequence[Dataset]) -> Dataset:
    """Return the lossy compression attributes that an image derived from `headers` inherits; empty if lossless."""
    inherited = Dataset()
    for header in headers:
        syntax = get_text(getattr(header, "file_meta", Dataset()), "TransferSyntaxUID")
        flag = attributes.get_number(header, "LossyImageCompression")
        if flag or syntax in _LOSSY_SYNTAXES or (flag is None and syntax in _POSSIBLY_LOSSY_SYNTAXES):
            inherited.LossyImageCompression = "01"
            if ratios := attributes.get_numbers(header, "LossyImageCompressionRatio"):
                inherited.LossyImageCompressionRatio = [f"{ratio:.6g}" for ratio in ratios]
            methods = attributes.get_texts(header, "LossyImageCompressionMethod")
            if all(map(_create_pattern_filter(r"[A-Z0-9_ ]{1,16}"), methods)):
                inherited.LossyImageCompressionMethod = methods
            break
    return inherited


def read_patient_and_study(headers: Sequence[Dataset]) -> Dataset:
    """Return the patient and study attributes, each from the first header that has a valid value.

    Non-ASCII text of a header that declares no character set must keep its bytes. In that case only, the result has
    a Specific Character Set: the one that encodes them unchanged.
    """
    sanitisers = _ALWAYS_PRESENT | _OPTIONAL
    texts_by_header = [{keyword: get_text(header, keyword) for keyword in sanitisers} for header in headers]
    undeclared = [
        texts
        for header, texts in zip(headers, texts_by_header, strict=True)
        if get_text(header, "SpecificCharacterSet") in ("", "ISO_IR 6") and not "".join(texts.values()).isascii()
    ]
    identity = Dataset()
    try:  # pydicom has decoded such text as Latin-1
        for texts in undeclared:
            texts.update({keyword: text.encode("latin-1").decode() for keyword, text in texts.items()})
            identity.SpecificCharacterSet = "ISO_IR 192"
    except UnicodeError:
        all_text = "".join(text for texts in texts_by_header for text in texts.values())
        identity.SpecificCharacterSet = choose_character_set(all_text)
    iso_2022_bytes = {
        texts[keyword]: raw_text
        for header, texts in zip(headers, texts_by_header, strict=True)
        for keyword in sanitisers
        if (raw_text := attributes.get_undeclared_iso_2022_bytes(header, keyword))
    }
    if iso_2022_bytes:
        identity.SpecificCharacterSet = attributes.infer_character_sets(b"".join(iso_2022_bytes.values()))
    for keyword, sanitiser in sanitisers.items():
        value = next(filter(None, (sanitiser(texts[keyword]) for texts in texts_by_header)), "")
        if value or keyword in _ALWAYS_PRESENT:
            setattr(identity, keyword, iso_2022_bytes.get(value, value))
    return identity


def list_identity_faults(headers: Sequence[Dataset]) -> Iterator[str]:
    """Yield a reason for each invalid identifier that the objects must copy unchanged. None quotes its value."""
    for keyword in ("PatientID", "StudyInstanceUID"):
        values = {get_text(header, keyword) for header in headers}
        if any(len(value) > MAX_IDENTIFIER_LENGTH for value in values):
            fault = f"exceeds DICOM's limit of {MAX_IDENTIFIER_LENGTH} characters"
        elif any(to_single_line(value) != value for value in values):
            fault = "contains a backslash or a control character"
        else:
            continue
        yield f"the {dictionary_description(keyword)} {fault}, so an archive may refuse or misfile the results"


def _create_pattern_filter(pattern: str) -> Sanitiser:
    return lambda value: value if re.fullmatch(pattern, value, re.ASCII) else ""


def _create_identifier_filter(max_bytes: int) -> Sanitiser:
    """Omit an identifier over `max_bytes`: truncated, it could match another patient's order."""
    return lambda value: value if to_single_line(value, max_bytes) == value else ""


def _normalise_person_name(value: str) -> str:
    groups = ["^".join(group.split("^")[:5]) for group in to_single_line(value).split("=")[:3]]
    while len(groups) > 1 and len("=".join(groups).encode(_choose_codec(value), "replace")) > 64:
        groups.pop()
    return to_single_line("=".join(groups), 64)


def _normalise_sex(value: str) -> str:
    return {"F": "F", "FEMALE": "F", "M": "M", "MALE": "M", "O": "O"}.get(value.upper(), "")


# An archive indexes a result by Patient ID and Study Instance UID, so these two are copied unchanged.
_ALWAYS_PRESENT: dict[str, Sanitiser] = {
    "PatientID": str,
    "StudyInstanceUID": normalise_uid,
    "PatientName": _normalise_person_name,
    "PatientBirthDate": normalise_date,
    "PatientSex": _normalise_sex,
    "StudyDate": normalise_date,
    "StudyTime": normalise_time,
    "StudyID": _create_identifier_filter(16),
    "AccessionNumber": _create_identifier_filter(16),
    "ReferringPhysicianName": _normalise_person_name,
}
_OPTIONAL: dict[str, Sanitiser] = {
    "IssuerOfPatientID": _create_identifier_filter(64),
    "PatientAge": _create_pattern_filter(r"\d{3}[DWMY]"),
    "StudyDescription": lambda value: to_single_line(value, 64),
}
