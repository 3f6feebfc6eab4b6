"""Select, from headers alone, the images of an exam to analyse, and list why the exam is incomplete."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from algorithms.report import STANDARD_VIEWS, format_view_name
from node.images import limits, views
from node.images.header import Device, ExclusionReason, Header
from node.images.patients import list_patient_caveats, split_by_demographics
from sr_templates.attributes import get_items, get_text
from sr_templates.sanitise import list_identity_faults

IMAGE_TYPE_PRIORITY = {"presentation": 0, "raw": 1, "synthetic": 2}
TOMOSYNTHESIS_PRIORITY = {None: 0, "slices": 0, "slabs": 1}


def group_by_patient(headers: Iterable[Header]) -> list[list[Header]]:
    """Group images by patient. An image without a Patient ID is matched by Patient's Name, if present."""
    patients: dict[tuple[str, str], list[Header]] = defaultdict(list)
    matching_patients: dict[tuple[str, str], set[tuple[str, str]]] = defaultdict(set)  # partial identity -> keys
    for header in sorted(
        headers, key=lambda header: (not header.patient_id, not _get_issuer(header), not _get_normalised_name(header))
    ):
        identity = (header.patient_id, _get_issuer(header) if header.patient_id else _get_normalised_name(header))
        key = next(iter(matching_patients[identity])) if len(matching_patients[identity]) == 1 else identity
        patients[key].append(header)
        for partial_identity in (header.patient_id, ""), ("", _get_normalised_name(header)), ("", ""):
            matching_patients[partial_identity].add(key)
    return [sort_by_priority(group) for key in sorted(patients) for group in split_by_demographics(patients[key])]


def sort_by_priority(headers: Iterable[Header]) -> list[Header]:
    """Sort by image type (For Presentation before its substitutes), then with the standard views first."""

    def get_priority(header: Header) -> tuple[int, int, int, str]:
        view = (header.laterality, header.projection)
        view_index = STANDARD_VIEWS.index(view) if view in STANDARD_VIEWS else len(STANDARD_VIEWS)
        type_index = IMAGE_TYPE_PRIORITY.get(header.image_type, len(IMAGE_TYPE_PRIORITY))
        return type_index, TOMOSYNTHESIS_PRIORITY.get(header.tomosynthesis_form, 2), view_index, header.uid

    return sorted(headers, key=get_priority)


class ImageSelection:
    """The images selected so far, which determine whether the next is needed. Use `sort_by_priority` order."""

    def __init__(self) -> None:
        self.selected: list[Header] = []
        self._paired: set[Header] = set()

    def get_exclusion_reason(self, header: Header) -> ExclusionReason | None:
        if header.exclusion_reason and not header.exclusion_reason.is_gap:
            return header.exclusion_reason
        return self._get_redundancy_reason(header) or header.exclusion_reason or self._get_limit_reason(header)

    def get_volume_exclusion_reason(self, first_header: Header, *, is_supported: bool) -> ExclusionReason | None:
        """Like `get_exclusion_reason`, for a volume. `is_supported` is False if the analyser takes only 2D images."""
        if not is_supported:
            has_2d_image = any(_get_view(selected) == _get_view(first_header) for selected in self.selected)
            return ExclusionReason("the analyser does not search tomosynthesis volumes", is_gap=not has_2d_image)
        return self._get_redundancy_reason(first_header) or self._get_limit_reason(first_header)

    def add_image(self, header: Header) -> None:
        self.selected.append(header)

    def _get_redundancy_reason(self, header: Header) -> ExclusionReason | None:
        same_view = [selected for selected in self.selected if _get_view(selected) == _get_view(header)]
        if header.image_type == "synthetic" and any(selected.image_type != "synthetic" for selected in same_view):
            return ExclusionReason(
                "the conventional image of this view is analysed in place of the synthetic 2D", is_gap=False
            )
        if header.tomosynthesis_form == "slabs" and any(other.tomosynthesis_form == "slices" for other in same_view):
            return ExclusionReason("the thin slices of this view are analysed in place of its slabs", is_gap=False)
        if header.tomosynthesis_form in ("proprietary", "rendering") and header.exclusion_reason:
            is_gap = all(selected.image_type == "synthetic" for selected in same_view)
            return replace(header.exclusion_reason, is_gap=is_gap)
        if header.image_type == "raw":
            presentation_images = [selected for selected in self.selected if selected.image_type == "presentation"]
            linked = [selected for selected in presentation_images if header.uid in _get_source_uids(selected)]
            counterparts = linked or [
                selected
                for selected in presentation_images
                if selected in same_view
                and selected not in self._paired
                and _is_possibly_same_exposure(header, selected)
            ]
            if counterparts:
                self._paired.add(counterparts[0])
                reason = "the For Presentation image of this exposure is analysed in its place"
                return ExclusionReason(reason, is_gap=False)
        return None

    def _get_limit_reason(self, header: Header) -> ExclusionReason | None:
        pixel_count = sum(rows * columns for rows, columns in (image.shape for image in [*self.selected, header]))
        if len(self.selected) >= limits.MAX_ANALYSED_IMAGES or pixel_count > limits.MAX_ANALYSED_PIXELS:
            limit = f"{limits.MAX_ANALYSED_IMAGES} images or {limits.MAX_ANALYSED_PIXELS} pixels"
            return ExclusionReason(f"the exam is over the limit of {limit}")
        return None


def list_caveats(headers: Sequence[Header], analysed: Sequence[Header]) -> Iterator[str]:
    """Yield the reasons why the exam's status is at most `partial` although the `analysed` images were searched."""
    yield from list_patient_caveats(headers)
    yield from list_identity_faults([header.dataset for header in headers])
    if any(header.has_implant for header in headers):
        yield "implants can hide tissue, and the models are not validated on them"
    for header in analysed:
        if header.image_type == "raw":
            view_name = format_view_name(*_get_view(header))
            yield f"{view_name} is a raw (For Processing) image, on which the models are not validated"
    view_counts = Counter((_get_view(header), header.image_type == "tomosynthesis") for header in analysed)
    for header in analysed:
        if _get_view(header) in STANDARD_VIEWS:
            view_name = format_view_name(*_get_view(header))
            if header.is_tile and view_counts[_get_view(header), header.image_type == "tomosynthesis"] == 1:
                yield f"{view_name} is one tile of a large breast, and the others are missing"
            if all(_get_view_modifiers(other) for other in analysed if _get_view(other) == _get_view(header)):
                yield f"{view_name} is there only as a modified view ({', '.join(_get_view_modifiers(header))})"


def needs_calibration(analysed: Sequence[Header]) -> bool:
    """Return whether a standard view has only tomosynthesis or synthetic 2D, on which no threshold was measured."""
    unmodified = [header for header in analysed if not _get_view_modifiers(header)]
    conventional = {_get_view(header) for header in unmodified if header.image_type in ("presentation", "raw")}
    return any(_get_view(header) in STANDARD_VIEWS and _get_view(header) not in conventional for header in unmodified)


def get_exam_device(headers: Sequence[Header]) -> Device | None:
    """Return the one device of `headers`, or None. A volume and the 2D images from its modality are one device."""
    devices = sorted({header.device for header in headers}, key=lambda device: device.image_type)
    if len(devices) == 1:
        return devices[0]
    image_types = [device.image_type for device in devices]
    models = {(device.manufacturer, device.model) for device in devices}
    if "tomosynthesis" not in image_types or len(set(image_types)) < len(devices) or len(models) > 1:
        return None
    software_versions = dict.fromkeys(device.software_version for device in devices)
    return replace(devices[0], software_version="+".join(software_versions), image_type="+".join(image_types))


def _get_view(header: Header) -> tuple[str | None, str | None]:
    return header.laterality, header.projection


def _get_view_modifiers(header: Header) -> list[str]:
    return sorted(header.position.modifiers - {views.IMPLANT_DISPLACED})


def _get_issuer(header: Header) -> str:
    return get_text(header.dataset, "IssuerOfPatientID")


def _get_normalised_name(header: Header) -> str:
    return header.patient_name.upper().rstrip("^= ")


def _get_source_uids(header: Header) -> list[str]:
    return [get_text(item, "ReferencedSOPInstanceUID") for item in get_items(header.dataset, "SourceImageSequence")]


def _is_possibly_same_exposure(raw: Header, presentation: Header) -> bool:
    """Match images without a source reference, as after de-identification: attributes in both must be equal."""
    keywords = ("IrradiationEventUID", "AcquisitionDateTime", "AcquisitionTime")
    value_pairs = [(get_text(raw.dataset, keyword), get_text(presentation.dataset, keyword)) for keyword in keywords]
    return all(first == second for first, second in value_pairs if first and second)
