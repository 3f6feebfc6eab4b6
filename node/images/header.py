"""The attributes of a DICOM file, without its pixel data."""

import re
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path

from pydicom import Dataset

from algorithms.mammogram import Laterality
from algorithms.report import STANDARD_VIEWS
from node.images import image_types, limits, parsing, views
from node.images.errors import UnreadableFileError
from node.images.sidecar import apply_sidecar
from node.images.spacing import Spacing, read_spacing_mm
from sr_templates.attributes import get_code_string, get_integer, get_items, get_sop_uid, get_text
from sr_templates.catalogue import is_mammocad_object

MIN_SIDE_PIXELS = 64
MIN_SIDE_MM = 30.0


@dataclass(frozen=True)
class Device:
    """The scope of a calibration. Modalities with the same model and software version are the same device."""

    manufacturer: str
    model: str
    software_version: str
    image_type: str

    @property
    def name(self) -> str:
        parts = (self.manufacturer, self.model, self.software_version, self.image_type)
        return " / ".join(part or "unknown" for part in parts)


@dataclass(frozen=True)
class ExclusionReason:
    """Why an image is not analysed."""

    message: str
    is_gap: bool = True  # False if a screening exam is complete without the image


SINGLE_SLICE_REASON = ExclusionReason("a tomosynthesis slice without the rest of its volume is not a whole view")
TOMOSYNTHESIS_EXCLUSIONS: dict[image_types.TomosynthesisForm | None, ExclusionReason] = {
    "projections": ExclusionReason("tomosynthesis projections are not reconstructed slices", is_gap=False),
    "proprietary": ExclusionReason(
        "its tomosynthesis slices are in a proprietary payload: send Breast Tomosynthesis Image Storage"
    ),
    "rendering": ExclusionReason("its frames are not tomosynthesis slices"),
}


@dataclass(frozen=True, eq=False)
class Header:
    """Typed access to a file's attributes. A missing or malformed value reads as "" or None."""

    path: Path
    parsed_file: parsing.ParsedFile

    @property
    def dataset(self) -> Dataset:
        return self.parsed_file.dataset

    @cached_property
    def uid(self) -> str:
        return get_sop_uid(self.dataset, "Instance")

    @property
    def sop_class_uid(self) -> str:
        return image_types.get_sop_class_uid(self.dataset)

    @property
    def study_uid(self) -> str:
        return get_text(self.dataset, "StudyInstanceUID")

    @property
    def patient_id(self) -> str:
        return get_text(self.dataset, "PatientID")

    @property
    def patient_name(self) -> str:
        return get_text(self.dataset, "PatientName")

    @property
    def accession(self) -> str:
        return get_text(self.dataset, "AccessionNumber")

    @property
    def study_date(self) -> date | None:
        try:
            return date.fromisoformat(re.sub(r"[./-]", "", get_text(self.dataset, "StudyDate")))
        except ValueError:
            return None

    @property
    def device(self) -> Device:
        keywords = ("Manufacturer", "ManufacturerModelName", "SoftwareVersions")
        manufacturer, model, software_version = (get_text(self.dataset, keyword) for keyword in keywords)
        return Device(manufacturer, model, software_version, self.image_type)

    @property
    def is_own_output(self) -> bool:
        identity = Dataset()  # the catalogue expects well-formed values
        identity.Manufacturer, identity.SOPClassUID = self.device.manufacturer, self.sop_class_uid
        return is_mammocad_object(identity)

    @cached_property
    def is_mammogram(self) -> bool:
        return image_types.is_mammogram(self.dataset, self.position) and not self.is_own_output

    @property
    def is_unidentified(self) -> bool:
        """Whether the header is incomplete, and its missing attributes could identify it as a mammogram."""
        is_incomplete = self.parsed_file.parse_error is not None and not self.parsed_file.pixel_spans
        return is_incomplete and self.sop_class_uid in ("", *image_types.AMBIGUOUS_CLASSES) and not self.is_mammogram

    @property
    def is_truncated(self) -> bool:
        return self.parsed_file.parse_error == parsing.TRUNCATED_FILE_REASON

    @cached_property
    def position(self) -> views.ViewPosition:
        return views.read_position(self.dataset)

    @property
    def laterality(self) -> Laterality | None:
        return self.position.laterality

    @property
    def projection(self) -> str | None:
        return None if self.position.projection == views.SPECIMEN else self.position.projection

    @cached_property
    def image_type(self) -> image_types.ImageType:
        return image_types.get_image_type(self.dataset)

    @cached_property
    def tomosynthesis_form(self) -> image_types.TomosynthesisForm | None:
        return image_types.get_tomosynthesis_form(self.dataset) if self.image_type == "tomosynthesis" else None

    @property
    def frame_count(self) -> int:
        return max(1, get_integer(self.dataset, "NumberOfFrames", 1))

    @property
    def shape(self) -> tuple[int, int]:
        return get_integer(self.dataset, "Rows"), get_integer(self.dataset, "Columns")

    @cached_property
    def spacing_mm(self) -> Spacing | None:
        return read_spacing_mm(self.dataset)

    @property
    def has_implant(self) -> bool:
        return (
            get_code_string(self.dataset, "BreastImplantPresent") == "YES"
            or views.IMPLANT_DISPLACED in self.position.modifiers
        )

    @property
    def is_tile(self) -> bool:
        has_section_code = bool(get_items(self.dataset, "PartialViewCodeSequence"))
        return has_section_code or get_code_string(self.dataset, "PartialView") == "YES"

    @property
    def is_standard_view(self) -> bool:
        is_usable = self.is_mammogram and self.exclusion_reason is None
        return is_usable and (self.laterality, self.projection) in STANDARD_VIEWS

    @cached_property
    def exclusion_reason(self) -> ExclusionReason | None:
        """Why the header excludes this image from analysis, or None."""
        if purpose := self._get_non_screening_purpose():
            return ExclusionReason(f"{purpose} are not screening views", is_gap=False)
        if exclusion := TOMOSYNTHESIS_EXCLUSIONS.get(self.tomosynthesis_form):
            return exclusion
        reason = (
            self._get_unsupported_type_reason()
            or self.parsed_file.parse_error
            or self._get_invalid_size_reason()
            or self.missing_geometry_reason
        )
        if not reason and not self.uid:
            reason = "it has no SOP Instance UID for a mark to cite"
        if not reason and self.tomosynthesis_form and self.frame_count == 1:
            return SINGLE_SLICE_REASON  # `assemble_volumes` can still make it part of a volume
        return ExclusionReason(reason) if reason else None

    @property
    def missing_geometry_reason(self) -> str | None:
        if self.position.conflict:
            return self.position.conflict
        geometry = {"side (left or right)": self.laterality, "view": self.projection, "pixel spacing": self.spacing_mm}
        missing = [name for name, value in geometry.items() if value is None]
        return f"the header gives no usable {' or '.join(missing)}" if missing else None

    def _get_non_screening_purpose(self) -> str | None:
        if image_types.is_document(self.dataset):
            return "scanned documents and colour captures"
        if modifiers := sorted(self.position.modifiers & {views.SPOT, views.MAGNIFICATION}):
            return f"{' and '.join(modifiers)} views"
        if self.position.projection == views.SPECIMEN:
            return "specimen images"
        if get_code_string(self.dataset, "QualityControlImage") == "YES":
            return "quality control images"
        return "biopsy images" if self.image_type == "biopsy" else None

    def _get_unsupported_type_reason(self) -> str | None:
        if self.image_type == "contrast":
            return "contrast images are not supported"
        return "a cleavage view shows both breasts" if views.CLEAVAGE in self.position.modifiers else None

    def _get_invalid_size_reason(self) -> str | None:
        rows, columns = self.shape
        if rows * columns > limits.MAX_PIXELS:
            return f"its size of {rows} x {columns} pixels is over the limit of {limits.MAX_PIXELS} pixels"
        is_narrow = self.spacing_mm and min(rows * self.spacing_mm[0], columns * self.spacing_mm[1]) < MIN_SIDE_MM
        if is_narrow or min(rows, columns) < MIN_SIDE_PIXELS:
            return f"its size of {rows} x {columns} pixels is too small for a mammogram"
        return None


def read_header(path: Path) -> Header:
    """Read a file's header.

    Raises `NotDicomError`, or `UnreadableFileError` if the file is unreadable or exceeds a limit.
    """
    header = read_partial_header(path)
    if header.parsed_file.is_over_limit:
        raise UnreadableFileError(header.parsed_file.parse_error)
    return header


def read_partial_header(path: Path) -> Header:
    """Like `read_header`, but return the attributes read before a limit was exceeded, so the exam can report it."""
    parsed_file = parsing.parse_file(path)
    apply_sidecar(path, parsed_file.dataset)
    return Header(path, parsed_file)
