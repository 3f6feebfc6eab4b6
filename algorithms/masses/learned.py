"""Masses from two networks' maps of where a lesion is, whether it is a cancer, and how large it is."""

import cv2
import numpy as np

from algorithms.geometry import Image, compute_mask_bounds, pad_to_multiple
from algorithms.peaks import CANCER, LESION, LOG_RADIUS, OFFSET_X, OFFSET_Y, create_candidates, decode_peaks
from algorithms.view import CannotAnalyseError, LesionCandidate, Patch, ViewContext

RESNET, CONVNEXT = "masses-resnet", "masses-convnext"
PIXEL_MM = 0.4
STRIDE = 8  # input pixels per cell of the maps
INPUT_MULTIPLE = 16
BACKGROUND_VALUE = -2.5
# Model, scale, and whether the input is transposed. At the smaller scale the receptive field covers the largest masses.
TEST_TIME_AUGMENTATIONS = ((RESNET, 1.0, True), (RESNET, 0.75, False), (CONVNEXT, 1.0, False), (CONVNEXT, 0.75, True))


def prepare_network_input(view: ViewContext) -> Patch:
    """Return the breast's bounding box, with most low frequencies removed, in units of its own contrast.

    Film darkens towards the skin and each vendor evens that out in its own way; this makes them look alike.
    """
    rows, columns = compute_mask_bounds(view.get_breast_mask(PIXEL_MM))
    image, breast = (
        view.get_image(PIXEL_MM)[rows, columns],
        view.get_breast_mask(PIXEL_MM)[rows, columns].view(np.uint8),
    )
    interior = cv2.erode(breast, np.ones((11, 11), np.uint8)).astype(np.float32)
    if interior.sum() * PIXEL_MM**2 < 300:
        raise CannotAnalyseError("too little breast is in the picture")
    local_mean = _blur_widely(image * interior) / (_blur_widely(interior) + np.float32(1e-4))
    detail = image - np.float32(0.75) * local_mean
    low, median, high = np.percentile(detail[::2, ::2][interior[::2, ::2] > 0], (5, 50, 98)).astype(np.float32)
    scaled = ((detail - median) * (np.float32(3.7) / max(high - low, np.float32(0.01)))).clip(BACKGROUND_VALUE, 6)
    pixels = pad_to_multiple(np.where(breast, scaled, np.float32(BACKGROUND_VALUE)), INPUT_MULTIPLE, BACKGROUND_VALUE)
    return Patch(pixels, PIXEL_MM, (columns.start * PIXEL_MM, rows.start * PIXEL_MM))


def _blur_widely(image: Image, sigma_mm: float = 16.0) -> Image:
    small = cv2.resize(image, [-(-side // 8) for side in image.shape[::-1]], interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.resize(cv2.GaussianBlur(small, (0, 0), sigma_mm / PIXEL_MM / 8), image.shape[::-1]))


def find_masses(view: ViewContext) -> list[LesionCandidate]:
    patch = prepare_network_input(view)
    maps = np.mean([infer_maps(view, patch.pixels, *augmentation) for augmentation in TEST_TIME_AUGMENTATIONS], axis=0)
    return create_candidates(view, "mass", decode_peaks(maps, STRIDE * PIXEL_MM, patch.origin_mm))


def infer_maps(view: ViewContext, pixels: Image, model: str, scale: float, is_transposed: bool) -> Image:
    """Run `model` on a scaled or transposed input, and return its maps in the geometry of `pixels`."""
    scaled = np.asarray(cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), np.float32)
    image = pad_to_multiple(scaled.T if is_transposed else scaled, INPUT_MULTIPLE, BACKGROUND_VALUE)
    maps = view.models.run_graph(model, image[None, None])[0][0]
    if is_transposed:
        maps = maps.transpose(0, 2, 1)[[LESION, CANCER, LOG_RADIUS, OFFSET_Y, OFFSET_X]]
    maps = np.stack([cv2.resize(channel, None, fx=1 / scale, fy=1 / scale) for channel in maps])
    maps[LOG_RADIUS] -= np.log(scale)
    return np.asarray(maps[:, : pixels.shape[0] // STRIDE, : pixels.shape[1] // STRIDE], np.float32)
