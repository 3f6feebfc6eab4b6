"""The input of every feature: pixels, a mask and, for calcifications, their centres."""

from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from algorithms.calcifications.spots import segment_spots
from algorithms.geometry import ORIGIN, Image, Mask, Point, Points, compute_bounding_box
from algorithms.view import CONTOUR_STAGE, CannotAnalyseError, LesionCandidate, Patch, ViewContext, cache_per_instance

GREY_LEVELS = 64
MASS_PIXEL_MM = 0.1
MASS_SIDE = 128  # pixels; a larger mass is sampled more coarsely, which bounds the time
RING_MM = 2.0  # width of the background ring around a mask
POOLED_PIXEL_MM = 0.2


@dataclass(frozen=True, eq=False)
class Region:
    pixels: Image
    mask: Mask
    pixel_mm: float
    spots_mm: Points = field(default_factory=lambda: np.empty((0, 2)))  # from the pixels' top-left corner
    view_extent_mm: Point = (240.0, 300.0)

    def __post_init__(self) -> None:
        # Invalid input would give plausible numbers rather than an error.
        if self.pixels.dtype.kind != "f" or self.pixels.max(initial=0) > 1 + 1e-6:
            raise ValueError(f"pixels must be floats from 0 to 1, not {self.pixels.dtype} up to {self.pixels.max()}")
        if self.mask.dtype != bool or self.mask.shape != self.pixels.shape:
            raise ValueError(f"mask must be bool of shape {self.pixels.shape}, not {self.mask.dtype} {self.mask.shape}")

    @cached_property
    def grey_values(self) -> NDArray[np.float64]:
        return self.pixels[self.mask].astype(np.float64)

    @cached_property
    def ring(self) -> Mask:
        distance = cv2.distanceTransform((~self.mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        return np.asarray(~self.mask & (distance <= max(RING_MM / self.pixel_mm, 1)))

    @cached_property
    def levels(self) -> NDArray[np.uint8]:
        """The masked pixels quantised uniformly to 1..GREY_LEVELS, with 0 outside the mask."""
        steps = (self.grey_values - self.grey_values.min()) / (np.ptp(self.grey_values) or 1) * GREY_LEVELS
        levels = np.zeros(self.mask.shape, np.uint8)
        levels[self.mask] = np.minimum(steps.astype(np.uint8) + 1, GREY_LEVELS)
        return levels


def extract_lesion_region(lesion: LesionCandidate, contour: str | None) -> Region:
    """`contour` names the method that outlines a mass, and is None for a cluster."""
    return extract_cluster_region(lesion) if contour is None else extract_mass_region(lesion, contour)


def extract_mass_region(lesion: LesionCandidate, contour: str) -> Region:
    """Extract the region inside the outline of `contour`, the method that a model was fitted on.

    Each method's outlines have their own roughness, which a model fitted on another would attribute to the mass.
    """
    view = lesion.view
    is_displayed_method = contour == view.methods.names["contour"]
    outline_mm = lesion.outline_mm if is_displayed_method else CONTOUR_STAGE.load_method(contour)(lesion)
    if len(outline_mm) < 3:
        raise CannotAnalyseError("the mass has no outline")
    center_mm, extent_mm = compute_bounding_box(outline_mm)
    side_mm = max(extent_mm) + 2.5 * RING_MM
    patch = view.sample_patch(center_mm, side_mm, max(MASS_PIXEL_MM, side_mm / MASS_SIDE))
    return _create_region(view, patch, patch.create_mask(outline_mm), np.empty((0, 2)))


@cache_per_instance
def extract_cluster_region(lesion: LesionCandidate) -> Region:
    """Extract a region whose mask is the cluster's segmented calcifications."""
    spots = segment_spots(lesion)
    return _create_region(lesion.view, spots.patch, spots.labels > 0, spots.centers_mm)


def extract_pooled_region(view: ViewContext, spots_mm: Points) -> Region:
    """Extract one region for all of a view's calcifications, as the thesis does."""
    patch = Patch(view.get_image(POOLED_PIXEL_MM), POOLED_PIXEL_MM, ORIGIN)
    return _create_region(view, patch, np.zeros(patch.pixels.shape, bool), spots_mm)


def _create_region(view: ViewContext, patch: Patch, mask: Mask, spots_mm: Points) -> Region:
    return Region(patch.pixels, mask, patch.pixel_mm, spots_mm - patch.origin_mm, view.mammogram.frame.extent_mm)
