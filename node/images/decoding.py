"""Decode stored pixel values from every transfer syntax that mammography uses."""

import struct
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import uid

from node.images import limits
from node.images.errors import UnreadableFileError, UnusableImageError
from node.images.header import Header
from node.images.parsing import open_data_set
from sr_templates.attributes import get_code_string, get_integer, get_text

type StoredPixels = NDArray[np.uint16]  # the low Bits Stored bits of each pixel, in two's complement if signed
type Shape = tuple[int, int]

CORRUPT_PIXELS_REASON = "the pixel data is corrupt"
TRUNCATED_PIXELS_REASON = "the pixel data is truncated"
EXCESS_PIXELS_REASON = "the pixel data is longer than its rows and columns allow"
MAX_MEAN_OVERSHOOT = 0.1  # of the value range; more is not compression error, and clipping it would hide tissue
END_OF_IMAGE_MARKER = b"\xff\xd9"
START_OF_FRAME_MARKERS = {0xC0, 0xC1, 0xC2, 0xC3, 0xF7}  # 0xF7 is JPEG-LS


def _read_jpeg_shape(stream: bytes) -> Shape:
    offset = 2
    while stream[offset + 1] not in START_OF_FRAME_MARKERS:
        offset += 1 if stream[offset + 1] == 0xFF else 2 + int.from_bytes(stream[offset + 2 : offset + 4])
    rows, columns, components = struct.unpack_from(">HHB", stream, offset + 5)
    return rows, columns * components


def _read_jpeg_2000_shape(stream: bytes) -> Shape:
    right, bottom, left, top, components = struct.unpack_from(">4L16xH", stream, stream.index(b"\xff\x4f\xff\x51") + 8)
    return bottom - top, (right - left) * components


# pydicom's own decoders would copy each image twice more, and have no HTJ2K or lossless JPEG without a GPL plugin.
CODECS: dict[str, tuple[str, Callable[[bytes], Shape]]] = {
    uid.JPEGLosslessSV1: ("jpeg8_decode", _read_jpeg_shape),
    uid.JPEGLossless: ("jpeg8_decode", _read_jpeg_shape),
    uid.JPEGLSLossless: ("jpegls_decode", _read_jpeg_shape),
    uid.HTJ2KLossless: ("htj2k_decode", _read_jpeg_2000_shape),
    uid.HTJ2KLosslessRPCL: ("htj2k_decode", _read_jpeg_2000_shape),
    uid.JPEG2000Lossless: ("jpeg2k_decode", _read_jpeg_2000_shape),
    uid.JPEGLSNearLossless: ("jpegls_decode", _read_jpeg_shape),
    uid.HTJ2K: ("htj2k_decode", _read_jpeg_2000_shape),
    uid.JPEG2000: ("jpeg2k_decode", _read_jpeg_2000_shape),
    uid.JPEGExtended12Bit: ("jpeg8_decode", _read_jpeg_shape),
    uid.JPEGBaseline8Bit: ("jpeg8_decode", _read_jpeg_shape),
}
UNCOMPRESSED_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
)
TRANSFER_SYNTAXES: tuple[str, ...] = (*UNCOMPRESSED_SYNTAXES, uid.RLELossless, *CODECS)  # lossless ones first


def get_bits_stored(header: Header) -> int:
    bits_allocated = get_integer(header.dataset, "BitsAllocated")
    bits_stored = get_integer(header.dataset, "BitsStored")
    return bits_stored if 1 <= bits_stored <= bits_allocated else bits_allocated


def decode_pixels(header: Header) -> StoredPixels:
    """Return the image's single frame as a new array, which the caller may overwrite."""
    _check_format(header)
    try:
        pixels = _read_compressed(header) if header.parsed_file.is_encapsulated else _read_uncompressed(header)
    except (OSError, UnreadableFileError) as error:
        raise UnusableImageError("the file can no longer be read") from error
    bits_stored = get_bits_stored(header)
    is_signed = get_integer(header.dataset, "PixelRepresentation") == 1
    shift = get_integer(header.dataset, "HighBit") + 1 - bits_stored
    shift = shift if 0 < shift <= 16 - bits_stored else 0
    if pixels.dtype == np.int16 and is_signed and not shift:  # only JPEG 2000 decodes to signed values
        pixels = pixels.clip(-(2 ** (bits_stored - 1)), 2 ** (bits_stored - 1) - 1)
    stored_pixels: StoredPixels = (
        pixels.view(np.uint16) if pixels.dtype == np.int16 else pixels.astype(np.uint16, copy=False)
    )
    if (max_value := int(stored_pixels.max())) >> bits_stored:  # the other bits hold a sign, an overlay or overshoot
        if _has_prediction_underflow(header, max_value):
            raise UnusableImageError(CORRUPT_PIXELS_REASON)
        if shift:
            stored_pixels >>= shift
        elif not is_signed:
            _clip_overshoot(stored_pixels, bits_stored)
        stored_pixels &= 2**bits_stored - 1
    return stored_pixels


def compute_checksum(stored_pixels: StoredPixels) -> str:
    """Return a checksum that distinguishes a corrected image from a transcoded one. It is not cryptographic."""
    crc = imagecodecs.deflate_crc32(stored_pixels.data.cast("B"))  # equals zlib.crc32, and is six times as fast
    return f"{stored_pixels.shape[0]}x{stored_pixels.shape[1]}-{crc:08x}"


def combine_checksums(frame_checksums: Sequence[str]) -> str:
    """Return the checksum of a file from those of its frames, in stored order."""
    if len(frame_checksums) == 1:
        return frame_checksums[0]
    return f"{len(frame_checksums)}-{zlib.crc32(' '.join(frame_checksums).encode()):08x}"


def _check_format(header: Header) -> None:
    dataset, (rows, columns) = header.dataset, header.shape
    if header.parsed_file.parse_error:
        raise UnusableImageError(header.parsed_file.parse_error)
    if not header.parsed_file.pixel_spans or min(rows, columns) < 1:
        raise UnusableImageError("it has no pixel data")
    if rows * columns > limits.MAX_PIXELS or get_integer(dataset, "NumberOfFrames", 1) > 1:
        raise UnusableImageError(f"only single frames of up to {limits.MAX_PIXELS} pixels are read")
    is_greyscale = get_code_string(dataset, "PhotometricInterpretation") in ("MONOCHROME1", "MONOCHROME2")
    if not is_greyscale or get_integer(dataset, "SamplesPerPixel", 1) != 1:
        raise UnusableImageError("it is not a greyscale image")
    if (bits_allocated := get_integer(dataset, "BitsAllocated")) not in (8, 16):
        raise UnusableImageError(f"pixels must have 8 or 16 bits allocated, not {bits_allocated}")
    if _get_transfer_syntax(header) not in TRANSFER_SYNTAXES:
        raise UnusableImageError("its transfer syntax is not supported")
    if header.parsed_file.is_encapsulated == (_get_transfer_syntax(header) in UNCOMPRESSED_SYNTAXES):
        raise UnusableImageError("the pixel data is not in the transfer syntax that the file declares")


def _clip_overshoot(stored_pixels: StoredPixels, bits_stored: int) -> None:
    """Clip values that lossy compression raised above the range, also in a file that was decompressed since.

    Unlike pixels with an overlay bit, they are closer to their in-range neighbours when clipped than when masked.
    """
    max_stored = 2**bits_stored - 1
    is_excess = stored_pixels > max_stored
    clipping_error = masking_error = 0
    for first, second in ((np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:])):
        is_boundary = is_excess[first] != is_excess[second]
        pairs = np.array([stored_pixels[first][is_boundary], stored_pixels[second][is_boundary]], np.int32)
        in_range, excess = pairs.min(axis=0), pairs.max(axis=0)
        clipping_error += int((max_stored - in_range).sum())
        masking_error += int(np.abs((excess & max_stored) - in_range).sum())
    if clipping_error < masking_error:
        if stored_pixels.mean(where=is_excess) > (1 + MAX_MEAN_OVERSHOOT) * max_stored:
            raise UnusableImageError(f"its pixel values exceed BitsStored={bits_stored}")
        np.minimum(stored_pixels, max_stored, out=stored_pixels)


def _has_prediction_underflow(header: Header, max_value: int) -> bool:
    """Detect corrupt lossless JPEG, which has no checksum: after a bad byte, predicted values underflow and wrap.

    A decoder that reaches the end of its input early fills in half the range, which sets the same bit.
    """
    is_unsigned = get_integer(header.dataset, "PixelRepresentation") == 0
    is_predicted = _get_transfer_syntax(header) in (uid.JPEGLosslessSV1, uid.JPEGLossless)
    return is_predicted and is_unsigned and max_value >= 2**15


def _get_transfer_syntax(header: Header) -> str:
    return get_text(header.dataset.file_meta, "TransferSyntaxUID")


def _get_dtype(header: Header) -> np.dtype[Any]:
    byte_order = ">" if _get_transfer_syntax(header) == uid.ExplicitVRBigEndian else "<"
    return np.dtype(f"{byte_order}u{get_integer(header.dataset, 'BitsAllocated') // 8}")


def _read_uncompressed(header: Header) -> NDArray[Any]:
    offset, length = header.parsed_file.pixel_spans[0]
    pixels = np.empty(header.shape, _get_dtype(header))
    if length > pixels.nbytes + limits.MAX_PADDING_BYTES:
        raise UnusableImageError(EXCESS_PIXELS_REASON)
    with open_data_set(header.path) as (_, stream):
        stream.seek(offset)
        if length < pixels.nbytes or stream.readinto(pixels) < pixels.nbytes:  # type: ignore[attr-defined]
            raise UnusableImageError(TRUNCATED_PIXELS_REASON)
        if length > pixels.nbytes + pixels[0].nbytes and not _is_padding(stream.read(length - pixels.nbytes), pixels):
            raise UnusableImageError(EXCESS_PIXELS_REASON)
    return pixels


def _is_padding(excess: bytes, pixels: NDArray[Any]) -> bool:
    """Return False if `excess`, which follows `pixels`, is image data because Rows or Columns is too small."""
    (rows, columns), values = pixels.shape, pixels.ravel()
    if len(excess) % pixels[0].nbytes == 0 and np.ptp(np.frombuffer(excess, pixels.dtype)):
        return False

    def compute_row_difference(row_length: int) -> int:
        return int(np.abs(values[row_length::61].astype(np.int32) - values[:-row_length:61]).sum())

    full_row_length = (pixels.nbytes + len(excess)) // (rows * pixels.itemsize)
    return compute_row_difference(columns) <= compute_row_difference(full_row_length)


def _read_compressed(header: Header) -> NDArray[Any]:
    rows, columns = header.shape
    if sum(length for _, length in header.parsed_file.pixel_spans) > 4 * rows * columns + limits.MAX_PADDING_BYTES:
        raise UnusableImageError(EXCESS_PIXELS_REASON)
    fragments = []
    with open_data_set(header.path) as (_, file):
        for offset, length in header.parsed_file.pixel_spans:
            file.seek(offset)
            fragments.append(file.read(length))
    try:
        stream = b"".join(fragments)
        decode_stream = _decode_rle if _get_transfer_syntax(header) == uid.RLELossless else _decode_codestream
        return decode_stream(stream, header).reshape(rows, columns)
    except (RuntimeError, ValueError, IndexError, struct.error) as error:
        raise UnusableImageError(CORRUPT_PIXELS_REASON) from error


def _decode_rle(stream: bytes, header: Header) -> NDArray[Any]:
    dtype = _get_dtype(header)
    decoded = imagecodecs.dicomrle_decode(
        stream, dtype, out=bytearray(header.shape[0] * header.shape[1] * dtype.itemsize)
    )
    return np.frombuffer(decoded, dtype)


def _decode_codestream(stream: bytes, header: Header) -> NDArray[Any]:
    codec, read_shape = CODECS[_get_transfer_syntax(header)]
    if read_shape(stream) != header.shape:  # the decoder allocates the size in the codestream
        raise UnusableImageError("the compressed pixels have another size than the header gives")
    # JPEG decoders silently pad missing data. A marker in the first half could be that of an embedded thumbnail.
    if stream.rfind(END_OF_IMAGE_MARKER) < len(stream.rstrip(b"\0\xff")) // 2:
        raise UnusableImageError(TRUNCATED_PIXELS_REASON)
    # The HTJ2K decoder reports errors in its inner loop only to `sys.unraisablehook`, and returns a partial array.
    unraisable_errors: list[object] = []
    previous_hook, sys.unraisablehook = sys.unraisablehook, unraisable_errors.append
    try:
        pixels: NDArray[Any] = getattr(imagecodecs, codec)(stream)
    finally:
        sys.unraisablehook = previous_hook
    if unraisable_errors:
        raise UnusableImageError(CORRUPT_PIXELS_REASON)
    return pixels
