"""Images with ground-truth labels, for training and evaluation."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from algorithms.findings import Density
from algorithms.geometry import Point, Points, compute_bounding_box
from algorithms.mammogram import ImageGeometry, Laterality, Mammogram
from algorithms.models import ModelRepository

FOLD_COUNT = 5


@dataclass(frozen=True, eq=False)
class Label:
    """A labelled region, in stored pixels."""

    kind: str
    x: float
    y: float
    width: float
    height: float
    outline: Points | None = None
    pathology: str | None = None
    birads: int | None = None
    shape: str | None = None
    margin: str | None = None
    morphology: str | None = None

    def contains_point(self, x: float, y: float) -> bool:
        return self.x <= x <= self.x + self.width and self.y <= y <= self.y + self.height

    def get_box_mm(self, frame: ImageGeometry) -> tuple[Point, Point]:
        """Return the centre, and the width and height, in the upright view."""
        return compute_bounding_box(
            frame.from_stored(np.array([[self.x, self.y], [self.x + self.width, self.y + self.height]]))
        )


@dataclass(frozen=True, eq=False)
class Case:
    """A labelled image. None means unknown."""

    load: Callable[[], Mammogram]
    file: str
    uid: str
    source: str
    patient: str
    exam: str
    laterality: Laterality
    projection: str
    density: Density | None = None
    birads: int | None = None
    cancer: bool | None = None  # of the breast
    has_calcifications: bool | None = None
    implant: bool | None = None
    complete: frozenset[str] = frozenset()  # the kinds of which every instance is labelled
    labels: tuple[Label, ...] = ()

    @property
    def is_crop(self) -> bool:
        """The source `NAME-crops` holds single lesions of the patients of the source `NAME`."""
        return self.source.endswith("-crops")

    @property
    def patient_key(self) -> str:
        return f"{self.source.removesuffix('-crops')}/{self.patient}"

    @property
    def fold(self) -> int:
        """The cross-validation fold: the same for all of a patient's images, whatever else the data set holds."""
        return zlib.crc32(self.patient_key.encode()) % FOLD_COUNT

    def get_labels(self, *kinds: str) -> list[Label]:
        return [label for label in self.labels if label.kind in kinds]

    def is_malignant(self, label: Label) -> bool | None:
        """Use the label's pathology, or else the cancer boxes or the outcome of the breast."""
        if label.pathology:
            return label.pathology == "malignant"
        if label.kind == "lesion":  # a lesion of unspecified kind is labelled because it is the breast's disease
            return self.cancer
        center = label.x + label.width / 2, label.y + label.height / 2
        if any(box.contains_point(*center) for box in self.get_labels("cancer")):
            return True
        return False if "cancer" in self.complete or self.cancer is False else None


def find_training_patients(cases: Iterable[Case], models: ModelRepository) -> set[str]:
    """Return the keys of patients with any training image. None of their images is valid for evaluation.

    The bundled models learned from copies of public data sets with other UIDs, so their record also has the
    publishers' patient keys.
    """
    return {case.patient_key for case in cases if any(map(models.is_training_image, (case.uid, case.patient_key)))}


def group_by_breast(cases: Iterable[Case]) -> list[list[Case]]:
    """Group the whole views by patient, exam and laterality."""
    breasts = defaultdict(list)
    for case in cases:
        if not case.is_crop:
            breasts[case.patient_key, case.exam, case.laterality].append(case)
    return list(breasts.values())
