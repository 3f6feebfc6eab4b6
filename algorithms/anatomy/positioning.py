"""Positioning faults measured on the outlines. They are advisory, and do not change an exam's status."""

from collections.abc import Iterator, Sequence

import numpy as np

from algorithms.anatomy.landmarks import locate_landmarks, resample_per_millimetre
from algorithms.view import ViewContext

TOLERANCE_MM = 20.0  # radiographers allow 10 mm, and these estimates add as much error
EDGE_MM = 1.5
MIN_CLIPPED_LENGTH_MM = 15.0  # of outline along an image edge
CHEST_WALL_MARGIN_MM = 40.0  # within this distance of the chest wall, tissue always reaches the image edge


def find_positioning_faults(view: ViewContext, same_breast: Sequence[ViewContext]) -> Iterator[str]:
    """Yield a description of each fault. `same_breast` is every view of that laterality."""
    landmarks = locate_landmarks(view)
    if view.mammogram.projection == "MLO":
        muscle = view.pectoral_outline_mm
        if muscle is None:
            yield "no pectoral muscle is seen"
        elif (deficit_mm := min(map(landmarks.measure_axillary_offset_mm, map(tuple, muscle)))) > TOLERANCE_MM:
            yield f"the pectoral muscle ends {deficit_mm:.0f} mm above the nipple line"
    if view.mammogram.projection == "CC":
        mlo_depths_mm = [
            locate_landmarks(other).depth_mm for other in same_breast if other.mammogram.projection == "MLO"
        ]
        if mlo_depths_mm and (deficit_mm := max(mlo_depths_mm) - landmarks.depth_mm) > TOLERANCE_MM:
            yield f"the nipple-to-chest-wall depth is {deficit_mm:.0f} mm less than on the MLO"
    if _is_clipped(view):
        yield "breast tissue is cut off at the edge of the image"


def _is_clipped(view: ViewContext) -> bool:
    width_mm, height_mm = view.mammogram.frame.extent_mm
    x, y = resample_per_millimetre(view.breast_outline_mm).T
    on_edge = (x > width_mm - EDGE_MM) | (y > height_mm - EDGE_MM)
    if view.mammogram.projection == "CC":  # in an oblique view, the axilla reaches the top edge
        on_edge |= y < EDGE_MM
    return bool(np.count_nonzero(on_edge & (x > x.min() + CHEST_WALL_MARGIN_MM)) >= MIN_CLIPPED_LENGTH_MM)
