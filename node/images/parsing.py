"""Parse a DICOM file's attributes and the offsets of its pixel data, in bounded time and memory."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from pydicom import Dataset, FileMetaDataset
from pydicom.datadict import dictionary_has_tag, dictionary_VR, keyword_for_tag
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.filereader import data_element_generator, read_sequence
from pydicom.tag import BaseTag, Tag
from pydicom.uid import (
    DeflatedExplicitVRLittleEndian,
    ExplicitVRBigEndian,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
)

from node.images import limits
from node.images.errors import NotDicomError, UnreadableFileError
from node.images.inflation import InflatedStream
from sr_templates.attributes import get_integer, get_items, get_text

type Span = tuple[int, int]  # offset and length in the stream of `open_data_set`
type Elements = dict[BaseTag, DataElement | RawDataElement]

COMMAND_TAGS = range(0x00010000)
FILE_META_TAGS = range(0x00020000, 0x00030000)
MODALITY_TAG, ROWS_TAG, ICON_TAG, PIXEL_DATA_TAG = map(Tag, ("Modality", "Rows", "IconImageSequence", "PixelData"))
ITEM_TAG, ITEM_DELIMITER_TAG, SEQUENCE_DELIMITER_TAG = 0xFFFEE000, 0xFFFEE00D, 0xFFFEE0DD
TRAILING_TAGS = (0xFFFAFFFA, 0xFFFCFFFC)  # signatures and padding, which may end any data set
# These contain look-up tables, so they are read even if they exceed MAX_VALUE_BYTES.
GREYSCALE_SEQUENCE_TAGS = tuple(map(Tag, ("ModalityLUTSequence", "VOILUTSequence", "SharedFunctionalGroupsSequence")))
PER_FRAME_GROUPS_TAG = Tag("PerFrameFunctionalGroupsSequence")
HOLOGIC_PAYLOAD_GROUP = 0x7E01
BIG_ENDIAN_START_PATTERN = re.compile(rb"\x00\x08..[A-Z]{2}", re.DOTALL)  # an explicit VR element of group 0008
UNDEFINED_LENGTH = 0xFFFFFFFF
MAX_VALUE_BYTES = 2**18  # twice the longest look-up table
TRUNCATED_FILE_REASON = "the file is truncated"
DAMAGED_FILE_REASON = "the file is damaged"
FILE_SIZE_REASON = f"the file is over the limit of {limits.MAX_FILE_BYTES // limits.MIB} MiB"
NESTING_DEPTH_REASON = f"sequences are nested over the limit of {limits.MAX_NESTING_DEPTH} levels"
HEADER_SIZE_REASON = (
    f"the header is over the limit of {limits.MAX_HEADER_ELEMENTS} elements"
    f" or {limits.MAX_HEADER_BYTES // limits.MIB} MiB"
)


class _OverLimitError(BaseException):
    """Derives from BaseException because pydicom catches Exception and continues parsing."""


@dataclass(frozen=True)
class ParsedFile:
    dataset: Dataset  # without pixels, the icon, private values and bulk data
    pixel_spans: tuple[Span, ...] = ()  # the uncompressed value, or each compressed fragment
    is_encapsulated: bool = False
    parse_error: str | None = None
    is_over_limit: bool = False  # if True, `parse_error` names the limit


def parse_file(path: Path, max_inflated_bytes: int = limits.MAX_INFLATED_BYTES) -> ParsedFile:
    """Parse as much of a file as possible, so that a truncated or oversized file still identifies its exam."""
    elements: Elements = {}
    file_meta = FileMetaDataset()
    try:
        with open_data_set(path, max_inflated_bytes) as (file_meta, stream):
            reader = _BoundedReader(stream)
            parsed_file = _parse_data_set(file_meta, reader, elements)
            if path.stat().st_size > limits.MAX_FILE_BYTES:
                raise _OverLimitError(FILE_SIZE_REASON)
            if isinstance(stream, InflatedStream) and reader.size > max_inflated_bytes:
                is_multi_frame = get_integer(parsed_file.dataset, "NumberOfFrames") > 1
                if is_multi_frame and max_inflated_bytes < limits.MAX_FILE_BYTES:
                    return parse_file(path, limits.MAX_FILE_BYTES)
                raise _OverLimitError(f"the file inflates to over the limit of {max_inflated_bytes // limits.MIB} MiB")
            return parsed_file
    except OSError as error:
        raise UnreadableFileError(f"the file cannot be read: {error.strerror}") from error
    except _OverLimitError as error:
        dataset = Dataset({tag: element for tag, element in elements.items() if not _is_sequence(tag)})
        dataset.file_meta = file_meta
        return ParsedFile(dataset, parse_error=str(error), is_over_limit=True)


@contextmanager
def open_data_set(
    path: Path, max_inflated_bytes: int = limits.MAX_FILE_BYTES
) -> Iterator[tuple[FileMetaDataset, BinaryIO]]:
    """Yield the file meta information, and a stream positioned at the start of the data set."""
    with path.open("rb") as file:
        prefix = file.read(132)
        if prefix[128:] != b"DICM":
            # Old archives store data sets with no preamble.
            if prefix[:2] not in (b"\x02\x00", b"\x08\x00") and not BIG_ENDIAN_START_PATTERN.match(prefix):
                raise NotDicomError("it is not a DICOM file")
            file.seek(0)
        elements: Elements = {}
        _read_elements(_BoundedReader(file), elements, little_endian=True, tags=FILE_META_TAGS)
        file_meta = FileMetaDataset(elements)
        is_deflated = get_text(file_meta, "TransferSyntaxUID") == DeflatedExplicitVRLittleEndian
        yield file_meta, cast(BinaryIO, InflatedStream(file, max_inflated_bytes)) if is_deflated else file


class _BoundedReader:
    """A stream wrapper that limits the reads and bytes that pydicom consumes, and skips bulk values."""

    def __init__(self, stream: BinaryIO) -> None:
        self.seek, self.tell, self._read = stream.seek, stream.tell, stream.read
        start = stream.tell()
        self.size = stream.seek(0, os.SEEK_END)
        stream.seek(start)
        self.is_truncated = False
        self.skips_bulk_values = True
        self._remaining_reads = 3 * limits.MAX_HEADER_ELEMENTS  # tag, length and value
        self._remaining_bytes = limits.MAX_HEADER_BYTES

    def read(self, byte_count: int) -> bytes:
        if byte_count > MAX_VALUE_BYTES and (self.skips_bulk_values or self.tell() + byte_count > self.size):
            self.is_truncated |= self.seek(byte_count, os.SEEK_CUR) > self.size
            return b""
        data = self._read(min(byte_count, self._remaining_bytes + 1))
        self.is_truncated = self.is_truncated or 0 < len(data) < byte_count
        self._remaining_reads -= 1
        self._remaining_bytes -= len(data)
        if self._remaining_reads < 0 or self._remaining_bytes < 0:
            raise _OverLimitError(HEADER_SIZE_REASON)
        return data

    def peek(self, byte_count: int) -> bytes:
        data = self._read(byte_count)
        self.seek(-len(data), os.SEEK_CUR)
        return data

    def peek_tag(self, *, little_endian: bool) -> int | None:
        if len(data := self.peek(4)) < 4:
            return None
        return int(Tag(*struct.unpack("<HH" if little_endian else ">HH", data)))


def _parse_data_set(file_meta: FileMetaDataset, stream: _BoundedReader, elements: Elements) -> ParsedFile:
    _read_elements(stream, {}, little_endian=True, tags=COMMAND_TAGS)  # some archives store these too
    is_implicit = _is_implicit(stream)
    if not get_text(file_meta, "TransferSyntaxUID"):
        explicit_syntax = (
            ExplicitVRBigEndian if BIG_ENDIAN_START_PATTERN.match(stream.peek(6)) else ExplicitVRLittleEndian
        )
        file_meta.add_new("TransferSyntaxUID", "UI", ImplicitVRLittleEndian if is_implicit else explicit_syntax)
    little_endian = get_text(file_meta, "TransferSyntaxUID") != ExplicitVRBigEndian
    read_elements = partial(_read_elements, stream, elements, little_endian=little_endian, is_implicit=is_implicit)
    is_complete = read_elements(tags=range(ICON_TAG))
    if is_complete and stream.peek_tag(little_endian=little_endian) == ICON_TAG:
        _skip_icon(stream, is_implicit=is_implicit, little_endian=little_endian)
    is_complete = is_complete and read_elements(tags=range(PIXEL_DATA_TAG))
    dataset = Dataset(elements)
    dataset.file_meta = file_meta
    dataset.set_original_encoding(is_implicit, little_endian)
    _check_sequences(dataset)
    if not is_complete or stream.is_truncated:
        return ParsedFile(
            dataset, parse_error=TRUNCATED_FILE_REASON if stream.tell() >= stream.size else DAMAGED_FILE_REASON
        )
    if (tag := stream.peek_tag(little_endian=little_endian)) != PIXEL_DATA_TAG:
        is_damaged = stream.peek(1) and tag not in TRAILING_TAGS
        return ParsedFile(dataset, parse_error=DAMAGED_FILE_REASON if is_damaged else None)
    length = _read_length(stream, is_implicit=is_implicit, little_endian=little_endian)
    if length != UNDEFINED_LENGTH:
        parse_error = TRUNCATED_FILE_REASON if stream.is_truncated or stream.tell() + length > stream.size else None
        return ParsedFile(dataset, ((stream.tell(), length),), parse_error=parse_error)
    spans, parse_error = _read_fragment_spans(stream)
    return ParsedFile(dataset, spans, is_encapsulated=True, parse_error=parse_error)


def _read_length(stream: _BoundedReader, *, is_implicit: bool, little_endian: bool) -> int:
    """Consume the tag, VR and 32-bit length of an element, and return the length."""
    return int.from_bytes(stream.read(8 if is_implicit else 12)[-4:], "little" if little_endian else "big")


def _skip_icon(stream: _BoundedReader, *, is_implicit: bool, little_endian: bool) -> None:
    """Skip Icon Image Sequence element by element: transcoders leave its length and its item's length stale."""
    if stream.peek(6)[4:] == b"UN":  # the content is then little endian (PS3.5 6.2.2)
        little_endian = True
    _read_length(stream, is_implicit=is_implicit, little_endian=little_endian)
    while stream.peek_tag(little_endian=little_endian) in (ITEM_TAG, ITEM_DELIMITER_TAG, SEQUENCE_DELIMITER_TAG):
        is_item = stream.peek_tag(little_endian=little_endian) == ITEM_TAG
        if not _read_length(stream, is_implicit=True, little_endian=little_endian) or not is_item:
            continue
        icon: Elements = {}
        is_icon_implicit = _is_implicit(stream)
        _read_elements(stream, icon, little_endian=little_endian, tags=range(PIXEL_DATA_TAG))
        if ROWS_TAG in icon and stream.peek_tag(little_endian=little_endian) == PIXEL_DATA_TAG:
            length = _read_length(stream, is_implicit=is_icon_implicit, little_endian=little_endian)
            if length == UNDEFINED_LENGTH:
                _read_fragment_spans(stream)
            else:
                stream.is_truncated |= stream.seek(length, os.SEEK_CUR) > stream.size


def _is_implicit(stream: _BoundedReader) -> bool:
    """Detect implicit VR from the bytes, because some files do not use their declared transfer syntax."""
    vr = stream.peek(6)[4:]
    return not (vr.isalpha() and vr.isupper())


def _read_elements(
    stream: _BoundedReader, elements: Elements, *, little_endian: bool, tags: range, is_implicit: bool | None = None
) -> bool:
    """Add public elements to `elements` until a tag is outside `tags`. Return False on a parse error."""

    def is_outside_range(tag: BaseTag, _vr: str | None, _length: int) -> bool:
        # The per-frame groups of other modalities can exceed the header limits, and are not needed.
        is_volume = tag == PER_FRAME_GROUPS_TAG and MODALITY_TAG in elements and elements[MODALITY_TAG].value == b"MG"
        stream.skips_bulk_values = not is_volume and tag not in GREYSCALE_SEQUENCE_TAGS
        return int(tag) not in tags

    try:
        is_implicit = _is_implicit(stream) if is_implicit is None else is_implicit
        for element in data_element_generator(cast(BinaryIO, stream), is_implicit, little_endian, is_outside_range):
            is_needed = not element.tag.is_private or _is_hologic_payload_creator(element)
            if is_needed and not stream.is_truncated:  # a truncated UID names the wrong object
                elements[element.tag] = element
    except Exception as error:  # noqa: BLE001 - pydicom raises many exception types on malformed input
        if isinstance(error, RecursionError) or isinstance(error.__context__, RecursionError):
            raise _OverLimitError(NESTING_DEPTH_REASON) from None
        return False
    return True


def _is_hologic_payload_creator(element: DataElement | RawDataElement) -> bool:
    is_creator = element.tag.group == HOLOGIC_PAYLOAD_GROUP and element.tag.is_private_creator
    return is_creator and isinstance(element.value, bytes) and element.value.upper().startswith(b"HOLOGIC")


def _is_sequence(tag: BaseTag) -> bool:
    return dictionary_has_tag(tag) and dictionary_VR(tag) == "SQ"


def _check_sequences(dataset: Dataset) -> None:
    """Apply the limits to defined-length sequences, which pydicom parses lazily and `_BoundedReader` misses."""
    level, element_count = [dataset], 0
    for _ in range(limits.MAX_NESTING_DEPTH + 1):
        next_level: list[Dataset] = []
        for item in level:
            element_count += 1 + len(item)
            for tag in filter(_is_sequence, list(item.keys())):
                _parse_bulk_sequence(item, tag)
                next_level += get_items(item, keyword_for_tag(tag))
                if element_count + len(next_level) > limits.MAX_HEADER_ELEMENTS:
                    raise _OverLimitError(HEADER_SIZE_REASON)
        if not (level := next_level):
            return
    raise _OverLimitError(NESTING_DEPTH_REASON)


def _parse_bulk_sequence(dataset: Dataset, tag: BaseTag) -> None:
    """Parse a long sequence within the limits, or one with the VR UN, which pydicom leaves as bytes from 64 KiB."""
    raw = dataset.get_item(tag, keep_deferred=True)
    if not isinstance(raw, RawDataElement) or not raw.value or (raw.VR != "UN" and len(raw.value) <= MAX_VALUE_BYTES):
        return
    stream = _BoundedReader(io.BytesIO(raw.value))
    stream.skips_bulk_values = False
    little_endian = raw.is_little_endian or raw.VR == "UN"
    try:
        items = read_sequence(cast(BinaryIO, stream), raw.is_implicit_VR, little_endian, stream.size, "iso8859")
    except Exception as error:  # noqa: BLE001 - a malformed sequence reads as absent, like any malformed value
        if isinstance(error.__context__, _OverLimitError):
            raise error.__context__ from None
        del dataset[tag]
    else:
        dataset[tag] = DataElement(tag, "SQ", items)


def _read_fragment_spans(stream: _BoundedReader) -> tuple[tuple[Span, ...], str | None]:
    spans = []
    while (tag := stream.peek_tag(little_endian=True)) == ITEM_TAG:
        length = _read_length(stream, is_implicit=True, little_endian=True)
        spans.append((stream.tell(), length))
        stream.seek(length, os.SEEK_CUR)
    parse_error = None if tag == SEQUENCE_DELIMITER_TAG else DAMAGED_FILE_REASON
    if len(stream.read(8)) < 8:
        parse_error = TRUNCATED_FILE_REASON
    return tuple(spans[1:]), parse_error  # the first item is the offset table
