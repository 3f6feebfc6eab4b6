"""A Grayscale Softcopy Presentation State for one image: marks, status text and the image's own VOI transform."""

from collections.abc import Iterator

import numpy as np
from highdicom import VOILUT, ModalityLUT, ModalityLUTTransformation, PresentationLUTTransformation, pr
from highdicom.color import CIELabColor
from numpy.typing import NDArray
from pydicom import Dataset

from algorithms.findings import ViewAssessment
from algorithms.report import FINDING_TYPE_PLURALS
from sr_templates import attributes, report_text, sanitise
from sr_templates.lesions import get_shown_findings, to_closed_polyline
from sr_templates.overview import FINDING_COLOURS, TEXT_COLOUR
from sr_templates.revision import ReportRevision, SourceImage

MAX_TEXT_BYTES = 1024
LINE_HEIGHT = 0.03  # fraction of the display height


def supports_presentation_state(source: SourceImage) -> bool:
    is_grey = attributes.get_integer(source.header, "SamplesPerPixel", 1) == 1
    return is_grey and all(0 < length < 2**16 for length in _get_shape(source))


def build_presentation_state(revision: ReportRevision, source: SourceImage) -> Dataset:
    header = source.header
    image = revision.create_placeholder_header(source)
    image.SamplesPerPixel = 1
    image.Rows, image.Columns = (max(2, length) for length in _get_shape(source))  # the area's corners must differ
    annotations = list(_build_annotations(revision, source, image))
    is_inverted = attributes.get_code_string(header, "PhotometricInterpretation") == "MONOCHROME1"
    state = pr.GrayscaleSoftcopyPresentationState(
        referenced_images=[image],
        content_label="CAD",
        content_description=report_text.NOTICE,
        graphic_layers=list({layer.GraphicLayer: layer for layer, _ in annotations}.values()),
        graphic_annotations=[annotation for _, annotation in annotations],
        modality_lut_transformation=_build_modality_lut(header),
        voi_lut_transformations=[_build_voi_lut(header)],
        presentation_lut_transformation=PresentationLUTTransformation("INVERSE" if is_inverted else "IDENTITY"),
        **revision.get_instance_arguments("gsps", source),
    )
    state.Laterality = source.laterality
    if source.view and source.view.slices:
        _reference_slices(state, revision, source.view)
    if source.view:
        area = state.DisplayedAreaSelectionSequence[0]
        del area.PresentationPixelAspectRatio
        area.PresentationPixelSpacing = [f"{mm:.6g}" for mm in source.view.frame.stored_spacing_mm]
    return state


def _reference_slices(state: Dataset, revision: ReportRevision, view: ViewAssessment) -> None:
    """Apply `state` to every file of a volume, with each mark on its slice and each slice's own VOI transform."""
    files = [source for source, source_view in revision.analysed if source_view is view]
    state.ReferencedSeriesSequence[0].ReferencedImageSequence = [source.create_reference_item() for source in files]
    status, *marks = state.GraphicAnnotationSequence
    del status.ReferencedImageSequence  # it then applies to every slice
    for mark, (_, occurrence) in zip(marks, get_shown_findings(view, revision.lesions), strict=True):
        mark.ReferencedImageSequence = [revision.get_source(view, occurrence.slice).create_reference_item()]
    state.DisplayedAreaSelectionSequence[0].pop("ReferencedImageSequence", None)
    slices = [revision.get_source(view, member) for member in view.slices]
    transforms = [_build_voi_lut(source.header) for source in slices]
    if any(transform != transforms[0] for transform in transforms):
        for transform, source in zip(transforms, slices, strict=True):
            transform.add_new("ReferencedImageSequence", "SQ", [source.create_reference_item()])
        state.SoftcopyVOILUTSequence = transforms


def _get_shape(source: SourceImage) -> tuple[int, int]:
    if source.view:
        return source.view.frame.stored_shape
    return attributes.get_integer(source.header, "Rows"), attributes.get_integer(source.header, "Columns")


def _build_annotations(
    revision: ReportRevision, source: SourceImage, image: Dataset
) -> Iterator[tuple[pr.GraphicLayer, pr.GraphicAnnotation]]:
    """Yield the annotations, with one layer per finding type so that a viewer can colour and toggle it."""
    lines = [sanitise.to_single_line(line, MAX_TEXT_BYTES) for line in _list_status_lines(revision, source)]
    tops = [1 - LINE_HEIGHT * (len(lines) - index + 1) for index in range(len(lines))]
    texts = [
        pr.TextObject(line, "DISPLAY", (0.02, top, 0.98, top + LINE_HEIGHT), text_justification="LEFT")
        for line, top in zip(lines, tops, strict=True)
    ]
    layer = pr.GraphicLayer("STATUS", 1, display_color=CIELabColor.from_rgb(*TEXT_COLOUR))
    yield layer, pr.GraphicAnnotation([image], layer, text_objects=texts)
    for lesion, occurrence in get_shown_findings(source.view, revision.lesions) if source.view else ():
        kind, outline = occurrence.finding.kind, occurrence.outline
        order = 2 + list(FINDING_TYPE_PLURALS).index(kind)
        layer = pr.GraphicLayer(
            FINDING_TYPE_PLURALS[kind].upper(), order, display_color=CIELabColor.from_rgb(*FINDING_COLOURS[kind])
        )
        uid = revision.derive_uid(lesion.name)
        mark = pr.GraphicObject(
            "POLYLINE", to_closed_polyline(outline), "PIXEL", tracking_id=lesion.name, tracking_uid=uid
        )
        anchor_point = outline[outline[:, 1].argmax()].tolist()
        label_text = f"{lesion.number}: {report_text.describe_appearance(lesion)}"
        label = pr.TextObject(label_text, "PIXEL", anchor_point=tuple(anchor_point), anchor_point_visible=False)
        yield layer, pr.GraphicAnnotation([image], layer, graphic_objects=[mark], text_objects=[label])


def _list_status_lines(revision: ReportRevision, source: SourceImage) -> Iterator[str]:
    """Yield the status text, which distinguishes an image without findings from one that was not analysed."""
    report = revision.report
    yield f"CAD {report_text.format_headline(report)}"
    yield from report_text.list_omissions(report)
    if source.view:
        yield from (
            f"Not searched for {FINDING_TYPE_PLURALS[kind]}: {reason}" for kind, reason in source.view.failures.items()
        )
        yield from (
            report_text.describe_breast(report, breast)
            for breast in report.breasts
            if breast.laterality == source.laterality
        )
    else:
        yield f"This image was not analysed: {source.skipped.reason if source.skipped else 'see the report'}"
    yield report_text.NOTICE


def _read_rescale(header: Dataset) -> tuple[float, float]:
    rescale = attributes.get_frame_attributes(header, "PixelValueTransformationSequence")
    slope, intercept = (attributes.get_number(rescale, keyword) for keyword in ("RescaleSlope", "RescaleIntercept"))
    return slope or 1.0, intercept or 0.0


def _read_first_table(header: Dataset, parent: Dataset, keyword: str) -> tuple[int, NDArray[np.uint16]] | None:
    return next((sanitise.read_lookup_table(header, table) for table in attributes.get_items(parent, keyword)), None)


def _build_modality_lut(header: Dataset) -> ModalityLUTTransformation:
    if table := _read_first_table(header, header, "ModalityLUTSequence"):
        return ModalityLUTTransformation(modality_lut=ModalityLUT("US", *table))
    slope, intercept = _read_rescale(header)
    return ModalityLUTTransformation(intercept, slope, "US")


def _build_voi_lut(header: Dataset) -> pr.SoftcopyVOILUTTransformation:
    """Use the image's first window, else its first LUT (a GSPS allows only one), else the full value range."""
    voi = attributes.get_frame_attributes(header, "FrameVOILUTSequence")
    center, width = attributes.get_number(voi, "WindowCenter"), attributes.get_number(voi, "WindowWidth")
    if center is not None and width is not None and width >= 1:
        function = attributes.get_code_string(voi, "VOILUTFunction")
        supported_function = function if function in ("SIGMOID", "LINEAR_EXACT") else None
        return pr.SoftcopyVOILUTTransformation(center, width, voi_lut_function=supported_function)
    if table := _read_first_table(header, voi, "VOILUTSequence"):
        first_mapped_value, entries = table
        # highdicom declares 16-bit entries, so a LUT of lower bit depth is scaled to the full range.
        stretched = entries * (65535 / (2 ** max(1, int(entries.max()).bit_length()) - 1))
        return pr.SoftcopyVOILUTTransformation(
            voi_luts=[VOILUT(first_mapped_value, stretched.round().astype(np.uint16))]
        )
    slope, intercept = np.clip(_read_rescale(header), -(2**32), 2**32).tolist()
    levels = 2 ** min(max(attributes.get_integer(header, "BitsStored", 16), 1), 32)
    middle = 0 if attributes.get_integer(header, "PixelRepresentation") == 1 else levels / 2
    return pr.SoftcopyVOILUTTransformation(middle * slope + intercept, max(1.0, levels * abs(slope)))
