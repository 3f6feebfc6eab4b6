"""The results of an analyser. Positions are millimetres in the upright view; no threshold has been applied."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from algorithms.geometry import Point, Points, compute_long_axis_mm
from algorithms.mammogram import ImageGeometry, Laterality
from algorithms.prior_records import FindingComparison, PriorExam
from algorithms.volume import Slice, SliceRange

FindingType = Literal["mass", "calcification_cluster"]
Density = Literal["a", "b", "c", "d"]
Quadrant = Literal["upper_outer", "upper_inner", "lower_outer", "lower_inner", "central"]
BreastStageName = Literal["density", "screening", "birads"]
ViewImageType = Literal["2d", "synthetic_2d", "tomosynthesis"]
Depth = Literal["anterior", "middle", "posterior"]
type CalcificationArray = NDArray[np.float64]  # (n, 3): x and y in millimetres and a score from 0 to 1, descending

FINDING_TYPES: tuple[FindingType, ...] = ("mass", "calcification_cluster")
DENSITIES: tuple[Density, ...] = ("a", "b", "c", "d")
SHAPES = ("round", "oval", "lobulated", "irregular")
MARGINS = ("circumscribed", "obscured", "microlobulated", "ill_defined", "spiculated")
MORPHOLOGIES = ("pleomorphic", "amorphous", "punctate", "lucent_center", "fine_linear_branching", "vascular", "coarse")
THUMBNAIL_MM = 0.4


@dataclass(frozen=True, eq=False)
class Finding:
    kind: FindingType
    center_mm: Point
    outline_mm: Points
    score: float  # lesion score, 0 to 1
    malignancy: float  # cancer score, 0 to 1; a ranking, not a probability
    shape: str | None = None
    margin: str | None = None
    morphology: str | None = None
    calcification_count: int | None = None
    slices: SliceRange | None = None  # in a tomosynthesis volume
    comparison: FindingComparison | None = None  # with the prior exam

    @property
    def size_mm(self) -> float:
        return compute_long_axis_mm(self.outline_mm) * (self.slices.sharpest.scale if self.slices else 1)


@dataclass(frozen=True, eq=False)
class ViewAssessment:
    uid: str
    laterality: Laterality
    projection: str
    frame: ImageGeometry
    thumbnail: NDArray[np.uint8]  # the whole upright view at THUMBNAIL_MM
    breast_outline_mm: Points | None = None
    pectoral_outline_mm: Points | None = None
    nipple_mm: Point | None = None
    positioning: tuple[str, ...] = ()  # descriptions of positioning faults
    findings: tuple[Finding, ...] = ()  # most malignant first
    calcifications: CalcificationArray = field(default_factory=lambda: np.empty((0, 3)))
    failures: Mapping[FindingType, str] = field(default_factory=dict)  # finding type -> why its detection failed
    not_attempted: tuple[FindingType, ...] = ()  # the finding types that the analyser never searches for
    image_type: ViewImageType = "2d"
    slices: tuple[Slice, ...] = ()  # of a tomosynthesis volume, in depth order
    slice_thumbnails: tuple[bytes, ...] = ()  # a JPEG file of the thumbnail's size for each of `slices`
    companion_uid: str | None = None  # of a volume: the 2D view that shows the breast in the same position


@dataclass(frozen=True, eq=False)
class FindingPair:
    """The findings of one lesion in the CC and the MLO view."""

    cc: Finding
    mlo: Finding
    quadrant: Quadrant | None  # None where the views leave it uncertain
    depth: Depth


@dataclass(frozen=True, eq=False)
class BreastAssessment:
    laterality: Laterality
    density: Density | None
    score: float | None
    birads: int | None  # 1 to 5
    pairs: tuple[FindingPair, ...] = ()
    failures: Mapping[BreastStageName, str] = field(default_factory=dict)
    dense_percent: float | None = None  # of the breast's area


@dataclass(frozen=True)
class Provenance:
    """The models and methods that produced a result."""

    name: str
    version: str
    fingerprint: str  # changes with the weights, the methods and the preprocessing
    methods: Mapping[str, str]  # stage -> method


@dataclass(frozen=True, eq=False)
class Assessment:
    provenance: Provenance
    views: tuple[ViewAssessment, ...] = ()
    breasts: tuple[BreastAssessment, ...] = ()
    prior: PriorExam | None = None

    @property
    def score(self) -> float | None:
        """The maximum of the breast scores, or None if no breast has one."""
        return max((breast.score for breast in self.breasts if breast.score is not None), default=None)

    def map_findings(self, transform: Callable[[Finding, BreastAssessment], Finding]) -> Assessment:
        """Return a copy in which `transform` has replaced each finding of an assessed breast, in views and pairs."""
        replacements = {
            finding: transform(finding, breast)
            for breast in self.breasts
            for view in self.views
            if view.laterality == breast.laterality
            for finding in view.findings
        }

        def get_replacement(finding: Finding) -> Finding:
            return replacements.get(finding, finding)

        def map_pair(pair: FindingPair) -> FindingPair:
            return replace(pair, cc=get_replacement(pair.cc), mlo=get_replacement(pair.mlo))

        views = tuple(replace(view, findings=tuple(map(get_replacement, view.findings))) for view in self.views)
        breasts = tuple(replace(breast, pairs=tuple(map(map_pair, breast.pairs))) for breast in self.breasts)
        return replace(self, views=views, breasts=breasts)
