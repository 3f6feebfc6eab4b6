"""The DICOM greyscale pipeline as one look-up table: modality transform, VOI transform, polarity and padding."""

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from algorithms.mammogram import MAX_PIXEL_VALUE
from node.images.decoding import StoredPixels, get_bits_stored
from node.images.header import Header
from sr_templates.attributes import (
    get_code_string,
    get_frame_attributes,
    get_integer,
    get_items,
    get_number,
    get_numbers,
)
from sr_templates.sanitise import read_lookup_table

type Levels = NDArray[np.float64]  # one for each possible stored value

SAMPLES_PER_SIDE = 256
MIN_PADDED_BORDER_FRACTION = 0.05


def list_polarities(header: Header) -> list[bool]:
    """Return each value of `is_inverted` (tissue has lower values than air) that an attribute gives, best first."""
    polarities = [get_code_string(header.dataset, "PhotometricInterpretation") == "MONOCHROME1"]
    if header.image_type == "raw":
        if sign := get_number(header.dataset, "PixelIntensityRelationshipSign"):
            polarities.insert(0, sign > 0)
    elif (shape := get_code_string(header.dataset, "PresentationLUTShape")) in ("INVERSE", "IDENTITY"):
        polarities.append(shape == "INVERSE")
    return list(dict.fromkeys(polarities))


class GreyscaleTransform:
    """Maps the stored values of one image to display levels."""

    def __init__(self, header: Header, stored_pixels: StoredPixels, *, is_inverted: bool | None = None) -> None:
        self._dataset = header.dataset
        self._bits_stored = get_bits_stored(header)
        self._is_signed = get_integer(self._dataset, "PixelRepresentation") == 1
        self.is_inverted = list_polarities(header)[0] if is_inverted is None else is_inverted
        values = self._to_signed(np.arange(2**self._bits_stored))
        rescale = get_frame_attributes(self._dataset, "PixelValueTransformationSequence")
        self._slope = get_number(rescale, "RescaleSlope") or 1
        self.modality_values: Levels = values * float(self._slope) + (get_number(rescale, "RescaleIntercept") or 0)
        for table in get_items(self._dataset, "ModalityLUTSequence")[:1]:
            if (mapped_values := self._apply_lookup_table(table, values)) is not None:
                self.modality_values = mapped_values

        row_step, column_step = (1 + side // SAMPLES_PER_SIDE for side in stored_pixels.shape)
        sample = stored_pixels[::row_step, ::column_step]
        self.is_padding = self._compute_padding_mask(values, sample)
        unpadded = sample[~self.is_padding[sample]]
        self.sample = unpadded if unpadded.size else sample.ravel()

    def compute_display_levels(self) -> Levels:
        """Return levels from 0 (air) to 1, using the first VOI table or window in which the tissue is visible."""
        voi = get_frame_attributes(self._dataset, "FrameVOILUTSequence")
        tissue = self._sample_tissue()
        for curve in (self._apply_voi_table(voi), self._apply_window(voi)):
            if curve is not None:
                levels = 1 - curve if self.is_inverted else curve
                low_level, high_level = np.percentile(levels[tissue], (10, 90))
                level_range = np.ptp(levels[: 2 ** int(self.sample.max()).bit_length()])  # over the bits in use
                if low_level < 0.99 and high_level > 0.03 and level_range > 0.1:
                    return levels
        return self._scale_to_value_range()

    def apply_levels(self, levels: Levels, stored_pixels: StoredPixels) -> NDArray[np.uint16]:
        """Overwrite `stored_pixels` with their `levels`, and padding with 0."""
        table = np.zeros(2**16, np.uint16)
        table[: len(levels)] = np.where(self.is_padding, 0, np.nan_to_num(levels).clip(0, 1) * MAX_PIXEL_VALUE).round()
        cv2.LUT(stored_pixels, table, dst=stored_pixels)
        return stored_pixels

    def _to_signed(self, stored_values: NDArray[np.int64]) -> NDArray[np.int64]:
        half_range = 2 ** (self._bits_stored - 1)
        return (stored_values + half_range) % (2 * half_range) - half_range if self._is_signed else stored_values

    def _compute_padding_mask(self, values: NDArray[np.int64], sample: StoredPixels) -> NDArray[np.bool_]:
        padding_values = get_numbers(self._dataset, "PixelPaddingValue")[:1]
        padding_values += get_numbers(self._dataset, "PixelPaddingRangeLimit")[:1] if padding_values else []
        if padding_values and max(map(abs, padding_values)) < 2**16:
            # Implicit VR does not specify whether these values are signed.
            limits = self._to_signed(np.array(padding_values, np.int64))
            is_padding: NDArray[np.bool_] = (values >= limits.min()) & (values <= limits.max())
            border = np.concatenate([sample[0], sample[-1], sample[:, 0], sample[:, -1]])
            # Ignore a stale padding value that is absent from the border: it would mask tissue pixels.
            if is_padding[border].mean() >= MIN_PADDED_BORDER_FRACTION:
                return is_padding
        return np.zeros(len(values), np.bool_)

    def _sample_tissue(self) -> StoredPixels:
        brightness = self.modality_values[self.sample] * (-1 if self.is_inverted else 1)
        return np.compress(brightness >= min(brightness.mean(), brightness.max()), self.sample)

    def _apply_voi_table(self, voi: Dataset) -> Levels | None:
        for table in get_items(voi, "VOILUTSequence")[:1]:
            if (levels := self._apply_lookup_table(table, self.modality_values)) is not None:
                # The LUT Descriptor's bit depth is unreliable, so derive it from the entries.
                return levels / (2.0 ** max(int(levels.max()).bit_length(), 1) - 1)
        return None

    def _apply_lookup_table(self, table: Dataset, values: NDArray[np.int64] | Levels) -> Levels | None:
        if (parsed_table := read_lookup_table(self._dataset, table)) is None:
            return None
        first_mapped_value, entries = parsed_table
        if first_mapped_value >= 2**15 and values.min() < 0:
            first_mapped_value -= 2**16
        indices = (values - first_mapped_value).round().clip(0, len(entries) - 1).astype(np.intp)
        return entries.astype(np.float64)[indices]

    def _apply_window(self, voi: Dataset) -> Levels | None:
        center, width = get_number(voi, "WindowCenter"), get_number(voi, "WindowWidth")
        function = get_code_string(voi, "VOILUTFunction")
        if center is None or width is None or width <= (0 if function in ("SIGMOID", "LINEAR_EXACT") else 1):
            return None
        if function == "SIGMOID":
            return 0.5 + 0.5 * np.tanh(2 * (self.modality_values - center) / width)
        if function != "LINEAR_EXACT":  # PS3.3 C.11.2.1.2
            center, width = center - 0.5, width - 1
        return ((self.modality_values - center) / width + 0.5).clip(0, 1)

    def _scale_to_value_range(self) -> Levels:
        """Scale from air over the bit depth that the pixels use, which may be far below Bits Stored."""
        brightness = self.modality_values / abs(self._slope) * (-1 if self.is_inverted else 1)
        air_value, max_value = brightness[self.sample].min(), brightness[self.sample].max()
        levels: Levels = (brightness - air_value) / (2 ** np.ceil(np.log2(max(max_value - air_value, 1) + 1)) - 1)
        return levels
