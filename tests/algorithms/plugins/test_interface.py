import cv2
import numpy as np
import pytest

from algorithms.mammogram import MAX_PIXEL_VALUE, ImageGeometry, Mammogram
from algorithms.plugins.interface import View
from algorithms.view import ViewContext


@pytest.mark.parametrize("seed", range(4))
def test_downscaled_pixels_equal_opencv_area_interpolation(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        shape = rng.integers(1, 60, 2)
        has_integer_ratio = rng.random(2) < 0.4  # OpenCV has a separate code path for these
        rows, columns = map(
            int, np.where(has_integer_ratio, shape * rng.integers(2, 5), shape + rng.integers(1, 200, 2))
        )
        pixels = rng.integers(0, MAX_PIXEL_VALUE, (rows, columns), np.uint16)
        pixels[:, rng.integers(columns + 1) :] = 0
        if rng.random() < 0.3:  # a burned-in label in the air
            pixels[rng.integers(rows), rng.integers(columns)] = MAX_PIXEL_VALUE
        mammogram = Mammogram("1.2", "L", "CC", ImageGeometry((rows, columns), (0.1, 0.1)), pixels)

        actual = View.from_context(ViewContext(mammogram, None, None)).resize(*map(int, shape)).pixels

        expected = cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_AREA)
        np.testing.assert_array_equal(actual, expected / np.float32(MAX_PIXEL_VALUE), strict=True)
