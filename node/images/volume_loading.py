"""Convert a tomosynthesis series to a `Volume`, with one full-size slice in memory at a time."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from algorithms.mammogram import ImageGeometry
from algorithms.tomosynthesis.focus import FocusStack
from algorithms.volume import Volume
from node.images import limits
from node.images.decoding import StoredPixels, combine_checksums, compute_checksum, decode_pixels
from node.images.errors import UnusableImageError
from node.images.frames import split_frames
from node.images.greyscale import GreyscaleTransform
from node.images.header import Header
from node.images.loading import (
    POLARITY_CONFLICT_REASON,
    build_upright_view,
    record_polarity,
    reorient_pixels,
    resolve_polarity,
)
from node.images.spacing import Spacing
from node.images.volume_series import VolumeSeries
from sr_templates.attributes import get_frame_attributes, get_text, read_plane, select_frame

type Pixels = NDArray[np.uint16]

SEARCH_PIXEL_MM = 0.21  # slices are binned by the integer factor that comes closest
MIN_NEIGHBOUR_CORRELATION = 0.5
OUTER_SLICE_FRACTION = 0.15  # at each end; these lie outside the breast, and may be blank
GREYSCALE_KEYWORDS = {
    "FrameVOILUTSequence": ("WindowCenter", "WindowWidth"),
    "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept"),
}


class _SliceDisplay:
    """Maps slices to display levels. Those with equal attributes share a table, so a dim slice is not stretched."""

    def __init__(self, *, is_inverted: bool | None) -> None:
        self._is_inverted = is_inverted
        self._tables: dict[tuple[str, ...], Pixels] = {}

    def apply_levels(self, header: Header, stored_pixels: StoredPixels) -> Pixels:
        key = tuple(
            get_text(get_frame_attributes(header.dataset, macro), keyword)
            for macro, keywords in GREYSCALE_KEYWORDS.items()
            for keyword in keywords
        )
        if key not in self._tables:
            greyscale = GreyscaleTransform(header, stored_pixels, is_inverted=self._is_inverted)
            all_values = np.arange(2**16, dtype=np.uint16)[None]
            self._tables[key] = greyscale.apply_levels(greyscale.compute_display_levels(), all_values).ravel()
        cv2.LUT(stored_pixels, self._tables[key], dst=stored_pixels)
        return stored_pixels


def load_volume(series: VolumeSeries, on_decode: Callable[[Path], None], checksums: dict[str, str]) -> Volume:
    """Return a volume that is valid for screening, or raise `UnusableImageError`.

    `on_decode` is called before each slice is decoded. The pixel checksum of each file is added to `checksums`.
    """
    slices, headers = tuple(series.slices), list(series.slices.values())
    central_index = len(headers) // 2
    central = _add_patient_orientation(headers[central_index])
    assert central.spacing_mm
    factors = [max(1, round(SEARCH_PIXEL_MM / mm)) for mm in central.spacing_mm]
    if (voxel_count := len(headers) * np.prod(central.shape) // np.prod(factors)) > limits.MAX_SEARCH_VOXELS:
        raise UnusableImageError(f"its {voxel_count} binned voxels are over the limit of {limits.MAX_SEARCH_VOXELS}")

    frame_checksums: dict[str, dict[int, str]] = defaultdict(dict)

    def decode_slice(index: int) -> tuple[int, StoredPixels]:
        on_decode(headers[index].path)
        try:
            return index, decode_pixels(headers[index])
        except UnusableImageError as error:
            raise UnusableImageError(f"slice {slices[index].number}: {error}") from error

    is_inverted = resolve_polarity(central, lambda: decode_slice(central_index)[1])
    if is_inverted is None:
        raise UnusableImageError(POLARITY_CONFLICT_REASON)
    for header in series.headers:
        record_polarity(header, is_inverted=is_inverted)
    display = _SliceDisplay(is_inverted=is_inverted)

    def reduce_slice(decoded: tuple[int, StoredPixels]) -> tuple[int, Pixels]:
        index, stored_pixels = decoded
        frame_checksums[slices[index].uid][slices[index].number] = compute_checksum(stored_pixels)
        return index, _bin_pixels(display.apply_levels(headers[index], stored_pixels), *factors)

    order = sorted(range(len(headers)), key=lambda index: index != central_index)  # it sets the display levels
    with ThreadPoolExecutor(1) as executor:  # this thread decodes the next slice meanwhile
        binned_slices = dict(executor.map(reduce_slice, map(decode_slice, order), buffersize=2))
    for uid, by_number in frame_checksums.items():
        checksums[uid] = combine_checksums([checksum for _, checksum in sorted(by_number.items())])
    stack = [binned_slices.pop(index) for index in range(len(headers))]

    if any(pixels.any() for pixels in stack) and (index := _find_discontinuity(stack)) >= 0:
        numbers = f"{slices[index].number} and {slices[index + 1].number}"
        raise UnusableImageError(f"the adjacent slices {numbers} do not match, so its pixel data is corrupt")
    projected_pixels = _compute_projection(stack, central.shape, central.spacing_mm)
    projection, rejection_reason = build_upright_view(central, projected_pixels)
    if rejection_reason:
        raise UnusableImageError(rejection_reason)
    geometry = projection.frame
    for index, pixels in enumerate(stack):
        stack[index] = reorient_pixels(pixels, geometry)

    def read_slice(index: int) -> Pixels:
        return reorient_pixels(display.apply_levels(headers[index], decode_pixels(headers[index])), geometry)

    view = replace(projection, uid=series.headers[0].uid)
    return Volume(**vars(view), slices=slices, stack=stack, read_slice=read_slice)


def read_upright_slice(header: Header, frame_number: int | None, geometry: ImageGeometry) -> Pixels:
    """Return one slice of a volume whose `geometry` is known, for display."""
    frames = split_frames(header)
    frame, central = frames[(frame_number or 1) - 1], frames[len(frames) // 2]
    display = _SliceDisplay(is_inverted=resolve_polarity(central, lambda: decode_pixels(central)))
    return reorient_pixels(display.apply_levels(frame, decode_pixels(frame)), geometry)


def _bin_pixels(pixels: Pixels, row_factor: int, column_factor: int) -> Pixels:
    rows, columns = len(pixels) // row_factor, pixels.shape[1] // column_factor
    whole_blocks = pixels[: rows * row_factor, : columns * column_factor]
    return np.asarray(cv2.resize(whole_blocks, (columns, rows), interpolation=cv2.INTER_AREA), np.uint16)


def _compute_projection(stack: list[Pixels], shape: tuple[int, int], spacing_mm: Spacing) -> Pixels:
    """Return the sharpest parts of all slices at `shape`. Their mean would have too little texture to be a breast."""
    extent_mm = shape[1] * spacing_mm[1], shape[0] * spacing_mm[0]
    projection = FocusStack([_bin_pixels(pixels, 2, 2) for pixels in stack], extent_mm).compose_slab(range(len(stack)))
    return np.asarray(cv2.resize(projection, shape[::-1]), np.uint16)


def _find_discontinuity(stack: list[Pixels]) -> int:
    """Return the index of an inner slice that is unlike the next one, or -1."""
    margin = round(OUTER_SLICE_FRACTION * len(stack))
    samples = np.array([pixels[::16, ::16].ravel() for pixels in stack[margin : len(stack) - margin]], np.float32)
    samples -= samples.mean(axis=1, keepdims=True)
    samples /= np.linalg.norm(samples, axis=1, keepdims=True).clip(min=1)
    correlations = (samples[:-1] * samples[1:]).sum(axis=1)
    return next((margin + int(index) for index in np.flatnonzero(correlations < MIN_NEIGHBOUR_CORRELATION)), -1)


def _add_patient_orientation(header: Header) -> Header:
    """Derive Patient Orientation, which a volume need not have, from Image Orientation (Patient)."""
    if not get_text(header.dataset, "PatientOrientation") and (plane := read_plane(header.dataset)):
        directions = [
            "".join(
                ("RL", "AP", "FH")[axis][int(cosines[axis] > 0)]
                for axis in np.argsort(-abs(cosines))
                if abs(cosines[axis]) > 0.25
            )
            for cosines in np.reshape(plane[1], (2, 3))
        ]
        dataset = select_frame(header.dataset, 1)
        dataset.add_new("PatientOrientation", "CS", directions)
        return Header(header.path, replace(header.parsed_file, dataset=dataset))
    return header
