"""The results of a comparison with a prior exam. Positions are millimetres in the upright view."""

from dataclasses import dataclass
from datetime import date
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from algorithms.geometry import Point
from algorithms.mammogram import ImageGeometry, Laterality

Change = Literal["new", "larger", "stable", "smaller"]
PRIOR_IMAGE_MM = 0.1


@dataclass(frozen=True)
class FindingComparison:
    change: Change
    prior_center_mm: Point  # the corresponding position in the prior view
    size_ratio: float | None = None  # of a mass in both views: prior diameter / current diameter
    calcification_counts: tuple[int, int] | None = None  # of a cluster in both views: current, prior


@dataclass(frozen=True, eq=False)
class PriorView:
    """The view of the prior exam that corresponds to the current view `current_uid`."""

    uid: str
    current_uid: str
    laterality: Laterality
    projection: str
    frame: ImageGeometry
    image: NDArray[np.uint8]  # the whole upright view, on pixels of at least PRIOR_IMAGE_MM
    is_registered: bool  # False if the registration was too poor to compare any finding
    vertical_offset_mm: float  # of its breast from the current one


@dataclass(frozen=True, eq=False)
class PriorExam:
    study_uid: str
    study_date: date
    views: tuple[PriorView, ...]
