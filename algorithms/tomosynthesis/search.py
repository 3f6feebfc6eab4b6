"""The context of a volume: the detector runs on slabs, and each merged lesion is described on its sharpest slice."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial

import cv2
import numpy as np
from numpy.typing import NDArray

from algorithms.anatomy.landmarks import resample_per_millimetre
from algorithms.findings import CalcificationArray, Finding, FindingType, ViewAssessment
from algorithms.geometry import Image, Point, Points, rasterise_outline
from algorithms.mammogram import MAX_PIXEL_VALUE, ImageGeometry, Mammogram
from algorithms.methods import MethodSelection
from algorithms.models import ModelRepository
from algorithms.tomosynthesis.focus import FocusStack
from algorithms.tomosynthesis.merging import MergedLesion, list_slabs, merge_detections, split_into_blocks
from algorithms.view import LesionCandidate, ViewContext
from algorithms.volume import SliceRange, Volume

THREAD_COUNT = 2  # one exam's slabs; ONNX Runtime and OpenCV release the GIL
MIN_SHARED_OUTLINE_DICE = 0.95
OUTLINE_PIXEL_MM = 1.5
LESION_MARGIN_MM = 10.0
THUMBNAIL_JPEG_QUALITY = 88


@dataclass(eq=False)
class PlaneContext(ViewContext):
    """A slab or a slice of a volume. It has the volume's geometry and anatomy, and holds no pixels itself."""

    volume_view: VolumeContext
    get_pixel_source: Callable[[], ViewContext]

    def sample_window(self, origin_mm: Point, shape: tuple[int, int], pixel_mm: float) -> Image:
        return self.get_pixel_source().sample_window(origin_mm, shape, pixel_mm)

    @cached_property
    def breast_outline_mm(self) -> Points:
        return self.volume_view.breast_outline_mm

    @cached_property
    def pectoral_outline_mm(self) -> Points | None:
        return self.volume_view.pectoral_outline_mm


class VolumeContext(ViewContext):
    """Methods that take the whole view, such as anatomy and density, see the volume's projection."""

    def __init__(
        self, volume: Volume, methods: MethodSelection, models: ModelRepository, planar_views: Iterable[ViewAssessment]
    ) -> None:
        super().__init__(volume, methods, models)
        self._volume = volume
        self._companions = [
            view
            for view in planar_views
            if not view.slices and (view.laterality, view.projection) == (volume.laterality, volume.projection)
        ]
        self._depths_mm = np.array([member.depth_mm for member in volume.slices])
        self._blocks = split_into_blocks(self._depths_mm)
        self._slice_ranges: dict[LesionCandidate, SliceRange] = {}
        self._load_slice = lru_cache(maxsize=1)(lambda index: self._wrap_pixels(volume.read_slice(index)))

    @cached_property
    def breast_outline_mm(self) -> Points:
        companion = self._aligned_companion
        return self._projection.breast_outline_mm if companion is None else np.asarray(companion.breast_outline_mm)

    @cached_property
    def pectoral_outline_mm(self) -> Points | None:
        companion = self._aligned_companion
        return self._projection.pectoral_outline_mm if companion is None else companion.pectoral_outline_mm

    def close(self) -> None:
        self._projection.close()
        super().close()

    @cached_property
    def masses(self) -> list[LesionCandidate]:
        return self._search_slabs("mass", lambda slab: slab.masses)

    @cached_property
    def calcifications(self) -> CalcificationArray:
        """A volume reports clusters only: a single calcification has no slice in the result."""
        return np.empty((0, 3))

    @cached_property
    def clusters(self) -> list[LesionCandidate]:
        return self._search_slabs("calcification_cluster", lambda slab: slab.clusters)

    def finish_search(
        self, assessment: ViewAssessment, findings: Mapping[LesionCandidate, Finding]
    ) -> tuple[ViewAssessment, dict[LesionCandidate, Finding]]:
        """Add the slices to the assessment and its findings, and free the slices' pixels."""
        located = {finding: replace(finding, slices=self._slice_ranges[lesion]) for lesion, finding in findings.items()}
        for lesion in findings:
            lesion.view.close()
            lesion.view = self  # the stages of a breast group lesions by view
        companion = None if assessment.breast_outline_mm is None else self._aligned_companion
        assessment = replace(
            assessment,
            findings=tuple(located[finding] for finding in assessment.findings),
            slices=self._volume.slices,
            slice_thumbnails=tuple(_encode_thumbnail(pixels, assessment) for pixels in self._volume.stack),
            companion_uid=companion.uid if companion else None,
        )
        self._volume.stack.clear()
        self._load_slice.cache_clear()
        for slab in vars(self).pop("_slabs", ()):
            slab.close()
        vars(self).pop("_focus_stack", None)
        return assessment, {lesion: located[finding] for lesion, finding in findings.items()}

    @cached_property
    def _projection(self) -> ViewContext:
        return ViewContext(self.mammogram, self.methods, self.models)

    @cached_property
    def _aligned_companion(self) -> ViewAssessment | None:
        """The 2D image of this view, if it shows the breast in the same position. Another compression would not."""
        mask = self._projection.get_breast_mask(OUTLINE_PIXEL_MM)
        for view in self._companions:
            if view.breast_outline_mm is not None:
                other_mask = rasterise_outline(view.breast_outline_mm, mask.shape, OUTLINE_PIXEL_MM)
                if 2 * (mask & other_mask).sum() >= MIN_SHARED_OUTLINE_DICE * (mask.sum() + other_mask.sum()):
                    return view
        return None

    @cached_property
    def _focus_stack(self) -> FocusStack:
        return FocusStack(self._volume.stack, self._volume.frame.extent_mm)

    @cached_property
    def _slabs(self) -> list[ViewContext]:
        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            slabs = executor.map(self._focus_stack.compose_slab, list_slabs(self._blocks))
            return [self._create_plane(cache(partial(self._wrap_pixels, pixels))) for pixels in slabs]

    def _search_slabs(
        self, kind: FindingType, detect: Callable[[ViewContext], Sequence[LesionCandidate]]
    ) -> list[LesionCandidate]:
        def detect_both_kinds(slab: ViewContext) -> list[LesionCandidate]:
            candidates = list(detect(slab))
            with suppress(Exception):  # the search for the other kind reports its own failure
                candidates += slab.clusters if kind == "mass" else slab.masses
            return candidates

        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            detections = list(executor.map(detect_both_kinds, self._slabs))
        slices, lesions = self._volume.slices, []
        for merged in merge_detections(detections, kind, self._blocks, self._focus_stack.measure_sharpness):
            depth_mm = slices[merged.slice_index].depth_mm
            lesion = replace(merged.candidate, view=self._create_slice_plane(merged), slice_depth_mm=depth_mm)
            members = tuple(slices[index] for index in merged.get_index_range(self._depths_mm))
            self._slice_ranges[lesion] = SliceRange(slices[merged.slice_index], members)
            lesions.append(lesion)
        return lesions

    def _create_slice_plane(self, merged: MergedLesion) -> PlaneContext:
        """Return the lesion's sharpest slice. Its breast outline is clipped, so methods search only near the lesion."""
        plane, candidate = self._create_plane(partial(self._load_slice, merged.slice_index)), merged.candidate
        reach_mm = max(candidate.extent_mm) + LESION_MARGIN_MM
        limits_mm = np.subtract(candidate.center_mm, reach_mm), np.add(candidate.center_mm, reach_mm)
        plane.breast_outline_mm = resample_per_millimetre(self.breast_outline_mm).clip(*limits_mm)
        return plane

    def _create_plane(self, get_pixel_source: Callable[[], ViewContext]) -> PlaneContext:
        return PlaneContext(self.mammogram, self.methods, self.models, self, get_pixel_source)

    def _wrap_pixels(self, pixels: NDArray[np.uint16]) -> ViewContext:
        """Return a context for upright `pixels` that cover the volume's field at any resolution."""
        volume, (rows, columns) = self._volume, pixels.shape
        width_mm, height_mm = volume.frame.extent_mm
        geometry = ImageGeometry((rows, columns), (height_mm / rows, width_mm / columns))
        mammogram = Mammogram(volume.uid, volume.laterality, volume.projection, geometry, pixels)
        return ViewContext(mammogram, self.methods, self.models)


def select_primary_views(views: Sequence[ViewContext]) -> list[ViewContext]:
    """Return the views that give density and positioning: all but the volumes that have a 2D image beside them."""

    def get_name(view: ViewContext) -> tuple[str, str]:
        return view.mammogram.laterality, view.mammogram.projection

    planar_names = {get_name(view) for view in views if not isinstance(view, VolumeContext)}
    return [view for view in views if not isinstance(view, VolumeContext) or get_name(view) not in planar_names]


def _encode_thumbnail(pixels: NDArray[np.uint16], assessment: ViewAssessment) -> bytes:
    thumbnail = cv2.resize(pixels, assessment.thumbnail.shape[::-1], interpolation=cv2.INTER_LINEAR)
    levels = cv2.convertScaleAbs(thumbnail, alpha=255 / MAX_PIXEL_VALUE)
    return cv2.imencode(".jpg", levels, [cv2.IMWRITE_JPEG_QUALITY, THUMBNAIL_JPEG_QUALITY])[1].tobytes()
