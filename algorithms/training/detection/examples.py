"""Labelled views in the pixels of a detector's input. The pixels stay on disk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from algorithms.geometry import Image, Points
from algorithms.labelled import Case, Label
from algorithms.peaks import decode_peaks
from algorithms.training.networks.augment import Affine, transform_points
from algorithms.training.run import Arrays, TrainingRun
from algorithms.view import CannotAnalyseError, Patch, ViewContext

SOFT_TISSUE_KINDS = ("mass", "distortion", "asymmetry", "lesion")
CLUSTER_KIND = "calcification_cluster"
REGION_KINDS = (*SOFT_TISSUE_KINDS, "cancer", CLUSTER_KIND)
POSITIVE_RADIUS, IGNORED_RADIUS = 0.65, 1.2  # in units of a region's radii


@dataclass(frozen=True, slots=True)
class Region:
    """A labelled ellipse in pixel indices, with the targets of the two logits. None leaves a logit out of the loss."""

    center: Points
    radii: Points
    lesion_target: float | None = None
    cancer_target: float | None = None


@dataclass(eq=False, slots=True)
class Example:
    case: Case
    load_arrays: Callable[[Case], Arrays]
    regions: list[Region]
    native_pixel_mm: float
    hard_points: list[Points] = field(default_factory=list)  # the network's latest peaks outside the regions

    @property
    def pixels(self) -> NDArray[Any]:
        """Read from the cache on each use, so that memory does not grow with the data set."""
        return self.load_arrays(self.case)["pixels"]

    def record_hard_points(self, maps: Image, stride: int, affine: Affine) -> None:
        """Keep the two peaks with the highest cancer logits. `affine` maps `pixels` to the input that gave `maps`."""
        peaks = sorted(decode_peaks(maps, stride), key=lambda peak: -peak.cancer_logit)
        inverse = np.asarray(cv2.invertAffineTransform(affine), np.float64)
        points = transform_points(np.array([peak.center_mm for peak in peaks]) - 0.5, inverse)
        for region in self.regions:
            points = points[np.linalg.norm((points - region.center) / region.radii, axis=1) > IGNORED_RADIUS]
        self.hard_points = list(points[:2])

    def sample_hard_point(self, random: Generator) -> Points:
        """Return the strongest peak, or in a quarter of the draws the second."""
        return self.hard_points[min(len(self.hard_points) - 1, random.random() < 0.25)]


def read_examples(
    training_run: TrainingRun,
    cache_name: str,
    cases: Sequence[Case],
    prepare_input: Callable[[ViewContext, Case], Patch],
    create_region: Callable[[Case, Label, Points, Points], Region],
) -> Iterator[Example]:
    """Yield the cases that `prepare_input` accepts. `create_region` also gets a label's centre and radii."""
    load_arrays = training_run.create_cached_preprocessor(cache_name, partial(_prepare_arrays, prepare_input))
    for case in training_run.progress(cases, "Reading views"):
        if arrays := load_arrays(case):
            boxes = zip(case.get_labels(*REGION_KINDS), arrays["boxes"], strict=True)
            regions = [create_region(case, label, center - 0.5, size / 2) for label, (center, size) in boxes]
            yield Example(case, load_arrays, regions, float(arrays["native_pixel_mm"]))


def _prepare_arrays(prepare_input: Callable[[ViewContext, Case], Patch], view: ViewContext, case: Case) -> Arrays:
    try:
        patch = prepare_input(view, case)
    except CannotAnalyseError:
        return {}
    frame = view.mammogram.frame
    boxes_mm = np.array([label.get_box_mm(frame) for label in case.get_labels(*REGION_KINDS)]).reshape(-1, 2, 2)
    return {
        "pixels": patch.pixels.astype(np.float16),
        "boxes": (boxes_mm - (patch.origin_mm, (0, 0))) / patch.pixel_mm,
        "native_pixel_mm": np.array(max(frame.pixel_mm)),
    }
