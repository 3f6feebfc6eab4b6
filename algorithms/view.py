"""The stage interfaces, and the contexts that stages take: a view, a lesion candidate or a breast.

A context runs the selected method of a stage on first use, and caches the result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from math import dist
from typing import Protocol

import cv2
import numpy as np

from algorithms.findings import CalcificationArray, Density, FindingType
from algorithms.geometry import Image, Mask, Point, Points, compute_convex_hull, rasterise_outline
from algorithms.mammogram import MAX_PIXEL_VALUE, Mammogram
from algorithms.methods import MethodSelection, Stage
from algorithms.models import ModelRepository

CLUSTER_MARGIN_MM = 1.5
MIN_CLUSTER_SIZE = 3
MEMBER_RADIUS_RATIO = 1.3  # the detector gives a mean radius, and clusters are elongated
MAX_CALCIFICATIONS = 500
MAX_CALCIFICATION_PIXEL_MM = 0.2


class CannotAnalyseError(Exception):
    """A method cannot process this input. The message gives the reason, and appears in the report."""


class BreastSegmenter(Protocol):
    def __call__(self, view: ViewContext, /) -> Points:
        """Return the outline of the breast, pectoral muscle included, in millimetres."""


class PectoralSegmenter(Protocol):
    def __call__(self, view: ViewContext, /) -> Points | None:
        """Return the outline of the pectoral muscle in millimetres, or None if there is none."""


class CalcificationDetector(Protocol):
    def __call__(self, view: ViewContext, /) -> CalcificationArray:
        """Return candidates in descending score. A score of 0.5 or more counts as a calcification."""


class CalcificationClusterer(Protocol):
    def __call__(self, calcifications: CalcificationArray, /) -> list[CalcificationArray]:
        """Return disjoint clusters."""


class LesionDetector(Protocol):
    def __call__(self, view: ViewContext, /) -> list[LesionCandidate]:
        """Return the candidates of one finding type, each with its score."""


class LesionSegmenter(Protocol):
    def __call__(self, lesion: LesionCandidate, /) -> Points:
        """Return the outline of the lesion in millimetres."""


class MalignancyClassifier(Protocol):
    def __call__(self, lesion: LesionCandidate, /) -> float:
        """Return a malignancy score from 0 to 1."""


class DescriptorClassifier(Protocol):
    def __call__(self, lesion: LesionCandidate, /) -> str | None:
        """Return a term of the BI-RADS lexicon, or None."""


class DensityClassifier(Protocol):
    def __call__(self, breast: BreastContext, /) -> Density:
        """Return the BI-RADS density category."""


class DensePercentEstimator(Protocol):
    def __call__(self, breast: BreastContext, /) -> float | None:
        """Return the dense tissue's share of the breast's area, from 0 to 100."""


class BreastScorer(Protocol):
    def __call__(self, breast: BreastContext, /) -> float:
        """Return a screening score from 0 to 1."""


class BiradsClassifier(Protocol):
    def __call__(self, breast: BreastContext, /) -> int:
        """Return a BI-RADS category from 1 to 5."""


BREAST_STAGE: Stage[BreastSegmenter] = Stage("breast")
PECTORAL_STAGE: Stage[PectoralSegmenter] = Stage("pectoral")
CALCIFICATIONS_STAGE: Stage[CalcificationDetector] = Stage("calcifications")
CLUSTERING_STAGE: Stage[CalcificationClusterer] = Stage("clustering")
CLUSTERS_STAGE: Stage[LesionDetector] = Stage("clusters")
MASSES_STAGE: Stage[LesionDetector] = Stage("masses")
CONTOUR_STAGE: Stage[LesionSegmenter] = Stage("contour")
CLUSTER_CONTOUR_STAGE: Stage[LesionSegmenter] = Stage("cluster-contour")
MASS_MALIGNANCY_STAGE: Stage[MalignancyClassifier] = Stage("mass-malignancy")
CLUSTER_MALIGNANCY_STAGE: Stage[MalignancyClassifier] = Stage("cluster-malignancy")
SHAPE_STAGE: Stage[DescriptorClassifier] = Stage("shape")
MARGIN_STAGE: Stage[DescriptorClassifier] = Stage("margin")
MORPHOLOGY_STAGE: Stage[DescriptorClassifier] = Stage("morphology")
DENSITY_STAGE: Stage[DensityClassifier] = Stage("density")
DENSE_PERCENT_STAGE: Stage[DensePercentEstimator] = Stage("dense-percent")
SCREENING_STAGE: Stage[BreastScorer] = Stage("screening")
BIRADS_STAGE: Stage[BiradsClassifier] = Stage("birads")


def cache_per_instance[Instance, *Args, Result](
    function: Callable[[Instance, *Args], Result],
) -> Callable[[Instance, *Args], Result]:
    """Cache `function(instance, *args)` on `instance`, so that the result is freed with it."""

    @wraps(function)
    def get_cached_result(instance: Instance, *args: *Args) -> Result:
        cache: dict[object, Result] = vars(instance).setdefault("_cache", {})
        if (function, args) not in cache:
            cache[function, args] = function(instance, *args)
        return cache[function, args]

    return get_cached_result


@dataclass(eq=False)
class ViewContext:
    mammogram: Mammogram
    methods: MethodSelection
    models: ModelRepository

    def close(self) -> None:
        """Free the pixels now. A view and its lesions form a reference cycle, which only the collector would break."""
        vars(self).clear()

    @cache_per_instance
    def get_image(self, pixel_mm: float, /) -> Image:
        """Return the whole view on square pixels of `pixel_mm`, with values from 0 to 1."""
        width_mm, height_mm = self.mammogram.frame.extent_mm
        return self.sample_window(
            (0, 0), (max(1, round(height_mm / pixel_mm)), max(1, round(width_mm / pixel_mm))), pixel_mm
        )

    def sample_window(self, origin_mm: Point, shape: tuple[int, int], pixel_mm: float) -> Image:
        """Resample the window whose top-left corner is `origin_mm` onto square pixels, replicating the border."""
        native_mm = np.array(self.mammogram.frame.pixel_mm)
        # Block averaging first prevents aliasing in the interpolation, and is much faster than a blur.
        level = max(0, int(np.log2(pixel_mm / native_mm.min() / 0.95)))
        source, source_mm = self._get_pyramid_level(level)
        scale = pixel_mm / source_mm
        offset = (np.array(origin_mm) + pixel_mm / 2) / source_mm - 0.5
        to_source = np.array([[scale[0], 0, offset[0]], [0, scale[1], offset[1]]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        sampled = cv2.warpAffine(source, to_source, shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)
        return np.multiply(sampled, np.float32(1 / MAX_PIXEL_VALUE), dtype=np.float32)

    def sample_patch(self, center_mm: Point, side_mm: float, pixel_mm: float) -> Patch:
        side = max(1, round(side_mm / pixel_mm))
        origin_mm = (center_mm[0] - side * pixel_mm / 2, center_mm[1] - side * pixel_mm / 2)
        return Patch(self.sample_window(origin_mm, (side, side), pixel_mm), pixel_mm, origin_mm)

    @cache_per_instance
    def _get_pyramid_level(self, level: int, /) -> tuple[cv2.typing.MatLike, Points]:
        """Return the pixels with their finer axis halved `level` times, and the pixel width and height."""
        if level == 0:
            return self.mammogram.pixels, np.array(self.mammogram.frame.pixel_mm)
        pixels, pixel_mm = self._get_pyramid_level(level - 1)
        factor = np.where((pixel_mm < 1.5 * pixel_mm.min()) & (np.array(pixels.shape[::-1]) > 1), 2, 1)
        width, height = (int(n) for n in pixels.shape[::-1] // factor)
        whole_blocks = pixels[: height * factor[1], : width * factor[0]]
        return cv2.resize(whole_blocks, (width, height), interpolation=cv2.INTER_AREA), pixel_mm * factor

    @cached_property
    def breast_outline_mm(self) -> Points:
        """The breast, with the pectoral muscle."""
        outline = self.methods[BREAST_STAGE](self)
        if len(outline) < 3:
            raise CannotAnalyseError("no breast was found")
        return outline

    @cached_property
    def pectoral_outline_mm(self) -> Points | None:
        includes_muscle = self.mammogram.projection in ("MLO", "ML", "LM", "LMO")
        return self.methods[PECTORAL_STAGE](self) if includes_muscle else None

    @cached_property
    def masses(self) -> list[LesionCandidate]:
        return self.methods[MASSES_STAGE](self)

    @cached_property
    def clusters(self) -> list[LesionCandidate]:
        return self.methods[CLUSTERS_STAGE](self)

    @property
    def can_resolve_calcifications(self) -> bool:
        return self.has_pixel_size(MAX_CALCIFICATION_PIXEL_MM)

    @cached_property
    def calcifications(self) -> CalcificationArray:
        self.require_pixel_size(MAX_CALCIFICATION_PIXEL_MM)
        return self.methods[CALCIFICATIONS_STAGE](self)[:MAX_CALCIFICATIONS]

    def has_pixel_size(self, limit_mm: float) -> bool:
        return max(self.mammogram.frame.pixel_mm) <= limit_mm + 1e-6

    def require_pixel_size(self, limit_mm: float) -> None:
        if not self.has_pixel_size(limit_mm):
            pixel_mm = max(self.mammogram.frame.pixel_mm)
            raise CannotAnalyseError(f"pixels of {pixel_mm:.2f} mm are over the {limit_mm} mm limit")

    @cache_per_instance
    def get_breast_mask(self, pixel_mm: float, /) -> Mask:
        return rasterise_outline(self.breast_outline_mm, self.get_image(pixel_mm).shape, pixel_mm)

    @cache_per_instance
    def get_tissue_mask(self, pixel_mm: float, /) -> Mask:
        """Return the breast mask without the pectoral muscle."""
        breast = self.get_breast_mask(pixel_mm)
        muscle = self.pectoral_outline_mm
        return breast if muscle is None else breast & ~rasterise_outline(muscle, breast.shape, pixel_mm)


@dataclass(frozen=True)
class Patch:
    pixels: Image
    pixel_mm: float
    origin_mm: Point

    def create_mask(self, outline_mm: Points) -> Mask:
        return rasterise_outline(outline_mm, self.pixels.shape, self.pixel_mm, self.origin_mm)


@dataclass(eq=False)
class LesionCandidate:
    """A region of interest from a detector or a reader.

    Its view may be a crop, so methods on lesions must not use the breast outline.
    """

    view: ViewContext
    kind: FindingType
    center_mm: Point
    extent_mm: Point  # width and height
    score: float = 1.0  # the detector's lesion score
    cancer_score: float | None = None  # the detector's cancer score, if it has a separate one
    calcifications: CalcificationArray | None = None  # the members, if the cluster was grouped from them
    is_boxed: bool = False  # `extent_mm` is an annotated box, not an estimate
    background_logit: float = 0.0  # the mean cancer logit of the view's weak peaks, if there is a `cancer_score`
    slice_depth_mm: float = 0.0  # in a tomosynthesis volume

    def overlaps(self, other: LesionCandidate) -> bool:
        """Return whether the centre of either lesion lies inside the other."""
        distance_mm = dist(*((*lesion.center_mm, lesion.slice_depth_mm) for lesion in (self, other)))
        return distance_mm < max(*self.extent_mm, *other.extent_mm) / 2

    @cached_property
    def malignancy(self) -> float:
        stage = MASS_MALIGNANCY_STAGE if self.kind == "mass" else CLUSTER_MALIGNANCY_STAGE
        return float(self.view.methods[stage](self))

    @cached_property
    def members(self) -> CalcificationArray | None:
        """A cluster's calcifications. If it was detected as a whole, those near it, if there are enough."""
        if self.kind == "mass" or self.cancer_score is None or not self.view.can_resolve_calcifications:
            return self.calcifications
        points = self.view.calcifications
        is_inside = (
            np.linalg.norm(points[:, :2] - self.center_mm, axis=1) <= MEMBER_RADIUS_RATIO * max(self.extent_mm) / 2
        )
        members = points[is_inside & (points[:, 2] >= 0.5)]
        return members if len(members) >= MIN_CLUSTER_SIZE else None

    @cached_property
    def outline_mm(self) -> Points:
        if self.members is not None:
            return compute_convex_hull(self.members[:, :2], CLUSTER_MARGIN_MM)
        return self.view.methods[CONTOUR_STAGE if self.kind == "mass" else CLUSTER_CONTOUR_STAGE](self)


@dataclass(eq=False)
class BreastContext:
    """The analysed views of one breast, and their lesions with the malignancy score of each."""

    views: list[ViewContext]
    malignancy: dict[LesionCandidate, float]
    opposite: Sequence[ViewContext] = ()  # the contralateral views

    @property
    def models(self) -> ModelRepository:
        return self.views[0].models

    @cached_property
    def density(self) -> Density:
        return self.views[0].methods[DENSITY_STAGE](self)

    @cached_property
    def score(self) -> float:
        return float(self.views[0].methods[SCREENING_STAGE](self))
