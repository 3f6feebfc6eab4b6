"""Assess one study from its files. The server's workers, batch runs and back-tests share this step."""

import hashlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType

from pydicom import Dataset

from algorithms.analyser import Analyser
from algorithms.findings import Assessment, ViewImageType
from algorithms.mammogram import Mammogram
from algorithms.report import UNCALIBRATED_REASON, OperatingPoint, Report, SkippedImage, build_report, format_view_name
from node.images import (
    Device,
    ExclusionReason,
    Header,
    UnreadableFileError,
    UnusableImageError,
    compute_pixel_checksum,
    limits,
)
from node.images.decoding import compute_checksum, decode_pixels
from node.images.duplicates import TextureSignature, compute_texture_signature, list_duplicate_caveats
from node.images.header import read_partial_header
from node.images.loading import load_screening_view
from node.images.selection import (
    ImageSelection,
    get_exam_device,
    group_by_patient,
    list_caveats,
    needs_calibration,
    sort_by_priority,
)
from node.images.volume_loading import load_volume
from node.images.volume_series import VolumeSeries, assemble_volumes

log = logging.getLogger(__name__)
type DecodeCallback = Callable[[Path | None], None]

MIXED_PATIENTS_REASON = "the images of this study name different patients"
DUPLICATE_UID_REASON = "its SOP Instance UID is also that of another view, so a mark could refer to either"
VIEW_IMAGE_TYPES: dict[str, ViewImageType] = {"synthetic": "synthetic_2d", "tomosynthesis": "tomosynthesis"}
IMAGE_COUNT_REASON = f"the study is over the limit of {limits.MAX_IMAGES_PER_EXAM} images"


@dataclass(frozen=True, eq=False)
class AssessedExam:
    """One patient's images in one study, and their assessment."""

    headers: tuple[Header, ...]  # of every mammogram, analysed or not
    assessment: Assessment
    skipped: tuple[SkippedImage, ...]
    caveats: tuple[str, ...]
    checksums: Mapping[str, str]  # of the pixels of each image that was decoded, by UID
    prior_sources: tuple[Dataset, ...] = ()  # include the headers of the views of `assessment.prior`

    @property
    def study_uid(self) -> str:
        return self.headers[0].study_uid

    @property
    def patient_id(self) -> str:
        return max(header.patient_id for header in self.headers)

    @property
    def accession(self) -> str:
        return next((header.accession for header in self.headers if header.accession), "")

    @property
    def sources(self) -> list[Dataset]:
        return [header.dataset for header in self.headers]

    @property
    def device(self) -> Device | None:
        """The device of the analysed images, or of all images if none was analysed. None if there are several."""
        return get_exam_device(self.analysed_headers or self.headers)

    @property
    def analysed_headers(self) -> list[Header]:
        """One header for each analysed view: for a volume in several files, that of the first."""
        analysed_uids = {view.uid for view in self.assessment.views}
        return [header for header in self.headers if header.uid in analysed_uids]

    @property
    def image_digests(self) -> list[tuple[str, str]]:
        """Each image's UID and a digest of its inputs to the report, which lossless transcoding preserves."""
        return [
            (header.uid, compute_digest(*_get_reported_attributes(header), self.checksums.get(header.uid)))
            for header in self.headers
        ]

    @property
    def content_digest(self) -> str:
        return compute_digest(self.image_digests)

    def build_report(self, operating_point: OperatingPoint) -> Report:
        is_uncalibrated = needs_calibration(self.analysed_headers) and not operating_point.is_calibrated
        caveats = (*self.caveats, UNCALIBRATED_REASON) if is_uncalibrated else self.caveats
        return build_report(self.assessment, operating_point, self.skipped, caveats)


def compute_digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _get_view_image_type(header: Header) -> ViewImageType:
    return VIEW_IMAGE_TYPES.get(header.image_type, "2d")


def _get_reported_attributes(header: Header) -> tuple[object, ...]:
    view = header.laterality, header.projection, sorted(header.position.modifiers), header.is_tile
    return header.patient_id, *view, header.image_type, header.spacing_mm, header.has_implant


def assess_study(
    paths: Iterable[Path],
    analyser: Analyser,
    *,
    on_decode: DecodeCallback = lambda _: None,
    on_load: Callable[[Mammogram], None] = lambda _: None,
    exclusion_reasons: Mapping[Path, str] = MappingProxyType({}),
) -> list[AssessedExam]:
    """Return one exam for each patient in the study's mammograms. An invalid file excludes only that file.

    `on_decode` is called with each path before its pixels are decoded, and with None afterwards, so that a supervisor
    can attribute a worker crash to a file. It can then retry with that path and a reason in `exclusion_reasons`.
    `on_load` is called with each view before the analyser gets it.
    """
    copies, read_errors = _read_headers(paths)
    patients = group_by_patient(copies)
    uid_counts = Counter(header.uid for header in copies)
    reasons = {header.path: DUPLICATE_UID_REASON for header in copies if header.uid and uid_counts[header.uid] > 1}
    reasons |= exclusion_reasons
    if len(patients) > 1:
        reasons = {header.path: MIXED_PATIENTS_REASON for header in copies}
    elif len(copies) > limits.MAX_IMAGES_PER_EXAM:
        reasons = {header.path: IMAGE_COUNT_REASON for header in copies}
    return [
        _ExamLoader(on_decode, reasons, copies).assess_exam(headers, read_errors, analyser, on_load)
        for headers in patients
    ]


def load_mammograms(headers: Iterable[Header], on_decode: DecodeCallback) -> Iterator[Mammogram]:
    """Yield the views that `assess_study` would analyse among one patient's `headers`. A volume is its projection."""
    for view in _ExamLoader(on_decode, {}, {}).load_mammograms(sort_by_priority(headers), supports_volumes=True):
        yield Mammogram(view.uid, view.laterality, view.projection, view.frame, view.pixels)


def _read_headers(paths: Iterable[Path]) -> tuple[dict[Header, list[Header]], list[str]]:
    """Return each mammogram's header with those of its duplicates, and an error for each unreadable file."""
    images: dict[tuple[object, ...], list[Header]] = defaultdict(list)
    read_errors = []
    for path in sorted(set(paths)):
        try:
            header = read_partial_header(path)
        except UnreadableFileError as error:
            read_errors.append(f"a file of this study was not analysed: {error}")
            continue
        if header.is_mammogram:
            images[header.uid or path, header.patient_id, header.laterality, header.projection].append(header)
    usable_first = (sorted(files, key=lambda header: header.exclusion_reason is not None) for files in images.values())
    copies = {first: [copy for copy in others if not copy.exclusion_reason] for first, *others in usable_first}
    return copies, read_errors


class _ExamLoader:
    """Passes images to the analyser one at a time, and records those that are skipped."""

    def __init__(
        self, on_decode: DecodeCallback, exclusion_reasons: Mapping[Path, str], copies: Mapping[Header, list[Header]]
    ) -> None:
        self._on_decode, self._exclusion_reasons, self._copies = on_decode, exclusion_reasons, copies
        self._selection = ImageSelection()
        self._skipped: list[SkippedImage] = []
        self._checksums: dict[str, str] = {}
        self._signatures: dict[Header, TextureSignature] = {}
        self._volume_caveats: list[str] = []

    def assess_exam(
        self,
        headers: Sequence[Header],
        read_errors: Sequence[str],
        analyser: Analyser,
        on_load: Callable[[Mammogram], None],
    ) -> AssessedExam:
        def iterate_views() -> Iterator[Mammogram]:
            for mammogram in self.load_mammograms(headers, getattr(analyser, "supports_volumes", False)):
                on_load(mammogram)
                yield mammogram

        assessment = analyser.assess(iterate_views())
        image_types = {header.uid: _get_view_image_type(header) for header in self._selection.selected}
        views = tuple(replace(view, image_type=image_types[view.uid]) for view in assessment.views)
        caveats = (
            *read_errors,
            *list_caveats(headers, self._selection.selected),
            *self._volume_caveats,
            *self._list_conflicting_copies(),
            *list_duplicate_caveats(self._signatures),
        )
        return AssessedExam(
            tuple(headers), replace(assessment, views=views), tuple(self._skipped), caveats, self._checksums
        )

    def load_mammograms(self, headers: Sequence[Header], supports_volumes: bool) -> Iterator[Mammogram]:
        volumes = assemble_volumes(header for header in headers if header.path not in self._exclusion_reasons)
        volumes_by_file = {header: volume for volume in volumes for header in volume.headers}
        for header in headers:
            if volume := volumes_by_file.get(header):
                if header is volume.headers[0]:
                    yield from self._load_volume(volume, supports_volumes)
                continue
            exclusion = None if header.path in self._exclusion_reasons else self._selection.get_exclusion_reason(header)
            outcome = self._read_guarded(self._load_view, header) if exclusion is None else exclusion
            if isinstance(outcome, ExclusionReason):
                self._skip_image(header, outcome)
            else:
                self._selection.add_image(header)
                self._signatures[header] = compute_texture_signature(outcome.pixels)
                yield outcome

    def _load_volume(self, volume: VolumeSeries, supports_volumes: bool) -> Iterator[Mammogram]:
        first_header = volume.headers[0]
        exclusion = self._selection.get_volume_exclusion_reason(first_header, is_supported=supports_volumes)

        def read_volume(_: Header) -> Mammogram:
            return load_volume(volume, self._on_decode, self._checksums)

        outcome = self._read_guarded(read_volume, first_header) if exclusion is None else exclusion
        if isinstance(outcome, ExclusionReason):
            for header in volume.headers:
                self._skip_image(header, outcome)
        else:
            self._selection.add_image(first_header)
            self._signatures[first_header] = compute_texture_signature(outcome.pixels)
            self._volume_caveats += volume.list_caveats()
            yield outcome

    def _skip_image(self, header: Header, exclusion: ExclusionReason) -> None:
        view = header.laterality, header.projection
        self._skipped.append(
            SkippedImage(header.uid, *view, exclusion.message, exclusion.is_gap, _get_view_image_type(header))
        )

    def _load_view(self, header: Header) -> Mammogram:
        stored_pixels = decode_pixels(header)
        self._checksums[header.uid] = compute_checksum(stored_pixels)
        return load_screening_view(header, stored_pixels)

    def _list_conflicting_copies(self) -> Iterator[str]:
        for header in self._selection.selected:
            if any(
                self._read_guarded(compute_pixel_checksum, copy) != self._checksums[header.uid]
                for copy in self._copies[header]
            ):
                name = format_view_name(header.laterality, header.projection)
                yield f"{name}: a second file with the same SOP Instance UID has other pixels, and was not analysed"

    def _read_guarded[Result](self, read: Callable[[Header], Result], header: Header) -> Result | ExclusionReason:
        if header.path in self._exclusion_reasons:
            return ExclusionReason(self._exclusion_reasons[header.path])
        self._on_decode(header.path)
        try:
            return read(header)
        except UnusableImageError as error:
            return ExclusionReason(str(error))
        except Exception as error:  # an error in one image must not prevent the exam's report
            log.exception("an image could not be loaded")
            return ExclusionReason(f"internal error ({type(error).__name__})")
        finally:
            self._on_decode(None)
