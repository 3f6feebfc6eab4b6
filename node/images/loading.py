"""Convert a header and its stored pixels to a `Mammogram`. Each step overwrites the same full-size array."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from algorithms.anatomy.input_validation import BLANK, NO_BREAST, get_rejection_reason, has_breast_silhouette
from algorithms.anatomy.silhouette import SAMPLE_MM, DownsampledImage
from algorithms.mammogram import ImageGeometry, Mammogram
from node.images import raw
from node.images.decoding import StoredPixels, combine_checksums, compute_checksum, decode_pixels
from node.images.errors import UnusableImageError
from node.images.frames import split_frames
from node.images.greyscale import GreyscaleTransform, list_polarities
from node.images.header import Header, read_header
from node.images.orientation import compute_upright_geometry
from node.images.spacing import Spacing

MIN_FIELD_MM = 70.0  # in a smaller field, a lesion near the skin can resemble a mirrored breast
POLARITY_CONFLICT_REASON = "PhotometricInterpretation and PresentationLUTShape disagree on its polarity"
OPENCV_FLIP_CODES = {(True, False): 1, (False, True): 0, (True, True): -1}  # by (mirrored_x, mirrored_y)


def read_mammogram(path: Path) -> Mammogram:
    """Read a single view or a crop of one, without checking that it is valid for screening.

    Raises `UnreadableFileError` or `UnusableImageError`.
    """
    header = read_header(path)
    return _build_mammogram(header, decode_pixels(header))[0]


def read_lesion_view(path: Path) -> Mammogram:
    """Like `read_mammogram`, but reject a blank, noisy or truncated image. A crop may have low contrast."""
    header = read_header(path)
    mammogram, rejection_reason = _build_mammogram(header, decode_pixels(header))
    if mammogram.pixels.min() == mammogram.pixels.max():
        raise UnusableImageError(BLANK)
    if rejection_reason not in (None, NO_BREAST) and min(mammogram.frame.extent_mm) >= MIN_FIELD_MM:
        raise UnusableImageError(rejection_reason)
    return mammogram


def load_screening_view(header: Header, stored_pixels: StoredPixels) -> Mammogram:
    """Return a view that is valid for screening, or raise `UnusableImageError`. Overwrites `stored_pixels`."""
    mammogram, rejection_reason = _build_mammogram(header, stored_pixels)
    if rejection_reason:
        raise UnusableImageError(rejection_reason)
    return mammogram


def compute_pixel_checksum(header: Header) -> str:
    """Return a checksum that lossless transcoding preserves. It decodes the pixels, so call it in a worker only."""
    return combine_checksums([compute_checksum(decode_pixels(frame)) for frame in split_frames(header)])


def _build_mammogram(header: Header, stored_pixels: StoredPixels) -> tuple[Mammogram, str | None]:
    """Return the upright view, and the reason why it is not a whole breast, or None."""
    detected = resolve_polarity(header, lambda: stored_pixels)
    is_inverted = list_polarities(header)[0] if detected is None else detected
    pixels = _compute_display_pixels(header, stored_pixels, header.spacing_mm, is_inverted=is_inverted)
    mammogram, rejection_reason = build_upright_view(header, pixels)
    if header.image_type == "raw":  # its polarity need not be the one for display
        return mammogram, rejection_reason
    record_polarity(header, is_inverted=is_inverted)
    return mammogram, rejection_reason or (POLARITY_CONFLICT_REASON if detected is None else None)


def _compute_display_pixels(
    header: Header, stored_pixels: StoredPixels, spacing_mm: Spacing | None, *, is_inverted: bool
) -> NDArray[np.uint16]:
    greyscale = GreyscaleTransform(header, stored_pixels, is_inverted=is_inverted)
    if header.image_type == "raw" and spacing_mm:
        return raw.process_raw_image(header, greyscale, stored_pixels, spacing_mm)
    return greyscale.apply_levels(greyscale.compute_display_levels(), stored_pixels)


def record_polarity(header: Header, *, is_inverted: bool) -> None:
    """Correct Photometric Interpretation in `header`: a presentation state takes its polarity from that attribute."""
    if is_inverted != list_polarities(header)[0]:
        header.dataset.PhotometricInterpretation = "MONOCHROME1" if is_inverted else "MONOCHROME2"


def resolve_polarity(header: Header, get_stored_pixels: Callable[[], StoredPixels]) -> bool | None:
    """Return `is_inverted`. If attributes conflict, the one value that shows a breast on dark air, or else None."""
    declared, *alternatives = list_polarities(header)
    if not alternatives:
        return declared
    if header.spacing_mm is None:
        return None
    stored_pixels = get_stored_pixels()
    row_step, column_step = (max(1, int(SAMPLE_MM / mm)) for mm in header.spacing_mm)
    spacing_mm = header.spacing_mm[0] * row_step, header.spacing_mm[1] * column_step
    plausible = []
    for is_inverted in (False, True):
        samples = stored_pixels[::row_step, ::column_step].copy()
        pixels = _compute_display_pixels(header, samples, spacing_mm, is_inverted=is_inverted)
        if has_breast_silhouette(DownsampledImage.from_pixels(pixels, spacing_mm)):
            plausible.append(is_inverted)
    return plausible[0] if len(plausible) == 1 else None


def build_upright_view(header: Header, pixels: NDArray[np.uint16]) -> tuple[Mammogram, str | None]:
    """Like `_build_mammogram`, for `pixels` that are already display levels."""
    laterality, projection, spacing_mm = header.laterality, header.projection, header.spacing_mm
    if laterality is None or projection is None or spacing_mm is None:
        raise UnusableImageError(header.missing_geometry_reason)
    downsampled = DownsampledImage.from_pixels(pixels, spacing_mm)
    rejection_reason = get_rejection_reason(downsampled, is_tile=header.is_tile)
    field_mm = max(np.multiply(header.shape, spacing_mm))
    is_whole_breast = not rejection_reason and not header.is_tile and field_mm >= MIN_FIELD_MM
    geometry = compute_upright_geometry(header, spacing_mm, downsampled if is_whole_breast else None)
    return Mammogram(header.uid, laterality, projection, geometry, reorient_pixels(pixels, geometry)), rejection_reason


def reorient_pixels(pixels: NDArray[np.uint16], geometry: ImageGeometry) -> NDArray[np.uint16]:
    if geometry.transposed:
        pixels = np.asarray(cv2.transpose(pixels))
    if (flip_code := OPENCV_FLIP_CODES.get((geometry.mirrored_x, geometry.mirrored_y))) is not None:
        cv2.flip(pixels, flip_code, dst=pixels)
    return pixels
