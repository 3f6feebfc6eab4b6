"""What a plug-in's model receives, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Self, SupportsFloat

import cv2
import numpy as np
from numpy.typing import ArrayLike

from algorithms.findings import FindingType
from algorithms.geometry import Image, Point, Points
from algorithms.mammogram import MAX_PIXEL_VALUE, Laterality
from algorithms.view import ViewContext


@dataclass(frozen=True, eq=False)
class View:
    """An upright view, with the chest wall on the left, or a cropped or resized copy of one."""

    context: ViewContext = field(repr=False)
    window: tuple[int, int, int, int]  # left, top, width and height, in the pixels of the whole upright view
    shape: tuple[int, int]  # rows and columns of `pixels`

    @classmethod
    def from_context(cls, context: ViewContext) -> Self:
        rows, columns = context.mammogram.pixels.shape
        return cls(context, (0, 0, columns, rows), (rows, columns))

    @property
    def laterality(self) -> Laterality:
        return self.context.mammogram.laterality

    @property
    def projection(self) -> str:
        """CC, MLO, XCCL, ML and so on."""
        return self.context.mammogram.projection

    @property
    def pixels(self) -> Image:
        """A new array of `shape`, as displayed: 0 is air and 1 the densest tissue."""
        left, top, width, height = self.window
        pixels: cv2.typing.MatLike = self.context.mammogram.pixels[top : top + height, left : left + width]
        if self.shape[0] < height and self.shape[1] < width:
            pixels = _downscale_pixels(pixels, self.shape)
        elif self.shape != (height, width):
            is_smaller = self.shape[0] * self.shape[1] < height * width
            pixels = cv2.resize(
                pixels, self.shape[::-1], interpolation=cv2.INTER_AREA if is_smaller else cv2.INTER_LINEAR
            )
        return np.divide(pixels, np.float32(MAX_PIXEL_VALUE), dtype=np.float32)

    @property
    def pixel_mm(self) -> Point:
        """The width and height of a pixel."""
        native_width_mm, native_height_mm = self.context.mammogram.frame.pixel_mm
        return native_width_mm * self.window[2] / self.shape[1], native_height_mm * self.window[3] / self.shape[0]

    def crop_to_breast(self) -> Self:
        """Return the bounding box of the breast and its muscle, at the original resolution."""
        outline = self.context.breast_outline_mm / self.context.mammogram.frame.pixel_mm
        limits = np.array(self.context.mammogram.pixels.shape[::-1])
        start = np.floor(outline.min(axis=0)).clip(0, limits - 1).astype(int)
        size = np.ceil(outline.max(axis=0)).clip(start + 1, limits) - start
        left, top, width, height = map(int, np.concatenate([start, size]))
        return replace(self, window=(left, top, width, height), shape=(height, width))

    def resize(self, rows: int, columns: int) -> Self:
        """Return the same region, stretched to `rows` and `columns`."""
        return replace(self, shape=(rows, columns))

    def resample(self, pixel_mm: float) -> Self:
        """Return the same region, on square pixels of `pixel_mm`."""
        rows, columns = (max(1, round(size)) for size in np.multiply(self.shape, self.pixel_mm[::-1]) / pixel_mm)
        return self.resize(rows, columns)

    def to_upright_mm(self, points: ArrayLike) -> Points:
        """Convert [x, y] in `pixels`, where the first pixel's centre is 0.5, to millimetres in the whole view."""
        origin_mm = np.multiply(self.window[:2], self.context.mammogram.frame.pixel_mm)
        return np.asarray(np.asarray(points, np.float64) * self.pixel_mm + origin_mm, np.float64)


def _downscale_pixels(pixels: cv2.typing.MatLike, shape: tuple[int, int]) -> cv2.typing.MatLike:
    """Return the same values as `cv2.resize` with INTER_AREA, without averaging the black columns on the right."""
    scale_y, scale_x = np.divide(shape, pixels.shape)
    # The margin keeps the last, partial output column black.
    column_count = len(np.trim_zeros(pixels.max(axis=0), "b")) + ceil(2 / scale_x)
    resized = cv2.resize(pixels[:, :column_count], None, fx=scale_x, fy=scale_y, interpolation=cv2.INTER_AREA)
    return np.pad(resized, [(0, 0), (0, shape[1] - resized.shape[1])])


@dataclass(frozen=True)
class Box:
    """A finding, in the pixels of the `View` under which it is returned."""

    x: float  # the top-left corner
    y: float
    width: float
    height: float
    score: float  # 0 to 1
    kind: FindingType | None = None  # by default, the first of `finding_types` in plugin.yaml


@dataclass(frozen=True, eq=False)
class Prediction:
    """The result for one view. With neither `heatmap` nor `boxes`, the view is reported as not searched."""

    score: SupportsFloat | None = None  # 0 to 1; optional if the breast has a score of its own
    heatmap: ArrayLike | None = None  # 0 to 1, of any size, over the whole `View`
    boxes: Sequence[Box] | None = None


type Predictions = Mapping[View | Laterality, Prediction | SupportsFloat]  # the keys "L" and "R" take a breast's score
type Model = Callable[[list[View]], Predictions]
