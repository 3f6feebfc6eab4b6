"""The input of every object builder: one report of one exam, and the images that it references."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from pydicom import Dataset
from pydicom.uid import DigitalMammographyXRayImageStorageForPresentation

from algorithms.findings import ViewAssessment
from algorithms.mammogram import Laterality
from algorithms.prior_records import PriorView
from algorithms.report import Report, SkippedImage, format_view_name
from algorithms.volume import Slice
from sr_templates import attributes, sanitise
from sr_templates.catalogue import OBJECT_NAMES, SOP_CLASSES, InstanceReference, ObjectName
from sr_templates.encoding import (
    VERSION,
    choose_character_set,
    create_placeholder_header,
    create_reference_item,
    create_reference_sequence,
    derive_uid,
    get_instance_arguments,
)
from sr_templates.lesions import group_lesions
from sr_templates.result import build_result

MAMMOGRAM_SOP_CLASS = DigitalMammographyXRayImageStorageForPresentation
FIRST_SERIES_NUMBER = 9000  # above the series numbers that modalities use


@dataclass(frozen=True, eq=False)
class SourceImage:
    """An image of the exam. `header` is unvalidated: read it only through `attributes` and `sanitise`."""

    number: int  # 1-based position in the image library
    reference: InstanceReference
    header: Dataset
    view: ViewAssessment | None
    skipped: SkippedImage | None
    frame_number: int | None = None  # if set, the source is one frame of a multi-frame image
    prior_view: PriorView | None = None  # if set, the image is of the prior exam

    def create_reference_item(self) -> Dataset:
        item = create_reference_item(self.reference)
        if self.frame_number:
            item.ReferencedFrameNumber = self.frame_number
        return item

    def select_frame(self, frame_number: int | None) -> SourceImage:
        if frame_number is None:
            return self
        return replace(self, header=attributes.select_frame(self.header, frame_number), frame_number=frame_number)

    @property
    def laterality(self) -> Laterality | None:
        return image.laterality if (image := self.view or self.skipped or self.prior_view) else None

    @property
    def projection(self) -> str | None:
        return image.projection if (image := self.view or self.skipped or self.prior_view) else None

    @property
    def name(self) -> str:
        return format_view_name(self.laterality, self.projection)


class ReportRevision:
    def __init__(
        self,
        report: Report,
        headers: Sequence[Dataset],
        content_digests: Iterable[str],
        predecessors: Iterable[InstanceReference],
        identity_headers: Sequence[Dataset] = (),
        prior_headers: Sequence[Dataset] = (),
    ) -> None:
        self.report = report
        self.lesions = group_lesions(report)
        self.sources = _list_source_images(report, headers)
        self._sources_by_uid = {attributes.get_sop_uid(source.header, "Instance"): source for source in self.sources}
        # A coordinate in a CAD SR is selected from a library entry by reference, so each marked frame needs one.
        marked_frames = dict.fromkeys(
            occurrence.slice
            for lesion in self.lesions
            for occurrence in lesion.occurrences
            if lesion.level is not None and occurrence.slice and occurrence.slice.frame_number
        )
        self.frame_sources = {
            member: replace(self._sources_by_uid[member.uid].select_frame(member.frame_number), number=number)
            for number, member in enumerate(marked_frames, len(self.sources) + 1)
        }
        prior_views = report.prior.views if report.prior else ()
        prior_images = _list_prior_images(prior_views, prior_headers, len(self.sources) + len(self.frame_sources) + 1)
        self.prior_images = list(prior_images.values())
        self.prior_sources = {view.current_uid: (view, prior_images[view.uid]) for view in prior_views}
        self.identity = sanitise.read_patient_and_study(identity_headers or [source.header for source in self.sources])
        self.study_uid = str(self.identity.StudyInstanceUID or derive_uid(self.sources[0].reference, "study"))
        self.identity.StudyInstanceUID = self.study_uid
        self.predecessors = sorted(predecessors, key=lambda reference: reference.sop_instance_uid)
        self.result = build_result(report, self.study_uid)
        names = [str(element.value) for element in self.identity]
        serialised = json.dumps([self.result.model_dump(), names], ensure_ascii=False, sort_keys=True)
        self.identity.setdefault("SpecificCharacterSet", choose_character_set(serialised))
        self._seed = derive_uid(
            VERSION,
            serialised,
            astuple(report.operating_point),
            [astuple(source.reference) for source in (*self.sources, *self.prior_images)],
            [hashlib.sha256(marked.view.thumbnail.tobytes()).hexdigest() for marked in report.views],
            sorted([*content_digests, *(hashlib.sha256(view.image.tobytes()).hexdigest() for view in prior_views)]),
            [reference.sop_instance_uid for reference in self.predecessors],
        )

    @property
    def analysed(self) -> list[tuple[SourceImage, ViewAssessment]]:
        """Each analysed file with its view. A volume with one slice per file has many."""
        return [(source, source.view) for source in self.sources if source.view]

    @property
    def views(self) -> list[tuple[SourceImage, ViewAssessment]]:
        """Each analysed view with its first file."""
        return [(self.get_source(marked.view), marked.view) for marked in self.report.views]

    @property
    def unanalysed(self) -> list[SourceImage]:
        """The images that should have been analysed, but were not."""
        if not self.report.views:
            return self.sources
        return [source for source in self.sources if source.skipped and source.skipped.is_gap]

    def get_source(self, view: ViewAssessment, member: Slice | None = None) -> SourceImage:
        """Return the first file of `view`, or the file and frame of its slice `member`."""
        if member is None:
            return self._sources_by_uid[view.uid]
        return self.frame_sources.get(member) or self._sources_by_uid[member.uid].select_frame(member.frame_number)

    def create_placeholder_header(self, source: SourceImage) -> Dataset:
        return create_placeholder_header(self.study_uid, source.reference)

    def derive_uid(self, name: str) -> str:
        """Return the UID of an entity in this revision, such as a lesion. It is the same in every object."""
        return derive_uid(self._seed, name)

    def get_instance_arguments(self, name: ObjectName, source: SourceImage | None = None) -> dict[str, Any]:
        """Return highdicom's constructor arguments for the object `name` of the exam, or of the image `source`."""
        number = source.number if source else 0
        series_number = FIRST_SERIES_NUMBER + 100 * OBJECT_NAMES.index(name) + number
        arguments = get_instance_arguments(f"{self._seed} {name} {number}", series_number)
        return arguments | {"device_serial_number": self.report.provenance.fingerprint}

    def add_references(self, document: Dataset, name: ObjectName) -> None:
        """Set the evidence and predecessor sequences of `document`."""
        images = [source.reference for source in self.sources]
        document.CurrentRequestedProcedureEvidenceSequence = create_reference_sequence(self.study_uid, images)
        if replaced := [reference for reference in self.predecessors if reference.sop_class_uid == SOP_CLASSES[name]]:
            document.PredecessorDocumentsSequence = create_reference_sequence(self.study_uid, replaced)


def _list_source_images(report: Report, headers: Sequence[Dataset]) -> list[SourceImage]:
    """Return the analysed images in report order, then the others by UID, regardless of the order of `headers`."""
    by_uid = {attributes.get_sop_uid(header, "Instance"): header for header in headers}
    views = [marked.view for marked in report.views]
    analysed = {view.uid: view for view in views} | {member.uid: view for view in views for member in view.slices}
    if not by_uid or analysed.keys() - by_uid.keys():
        raise ValueError("a report needs at least one source header, and the header of each analysed image")
    skipped = {image.uid: image for image in report.skipped}
    images = [
        *((uid, view, None) for uid, view in analysed.items()),
        *((uid, None, skipped.get(uid)) for uid in sorted(by_uid.keys() - analysed.keys())),
    ]
    return [
        SourceImage(number, _create_reference(by_uid[uid]), by_uid[uid], view, image)
        for number, (uid, view, image) in enumerate(images, 1)
    ]


def _list_prior_images(
    views: Sequence[PriorView], headers: Sequence[Dataset], first_number: int
) -> dict[str, SourceImage]:
    """Return the images of `views` by UID. Several current views can share one."""
    by_uid = {attributes.get_sop_uid(header, "Instance"): header for header in headers}
    return {
        uid: SourceImage(number, _create_reference(by_uid[uid]), by_uid[uid], None, None, prior_view=view)
        for number, (uid, view) in enumerate({view.uid: view for view in views}.items(), first_number)
    }


def _create_reference(header: Dataset) -> InstanceReference:
    """Reference the image. A missing UID is replaced by a derived one, because a reference cannot be empty."""
    uid = sanitise.normalise_uid(attributes.get_sop_uid(header, "Instance")) or derive_uid("no instance")
    return InstanceReference(
        attributes.get_sop_uid(header, "Class") or MAMMOGRAM_SOP_CLASS,
        sanitise.normalise_uid(attributes.get_text(header, "SeriesInstanceUID")) or derive_uid(uid, "series"),
        uid,
    )
