"""The overview image: views back to back with their marks, above the report text."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from algorithms.findings import THUMBNAIL_MM, ViewAssessment
from algorithms.geometry import ORIGIN, Points, create_ellipse, rasterise_outline
from algorithms.mammogram import Laterality
from algorithms.report import FINDING_TYPE_PLURALS, MarkedView, Report, format_view_name
from algorithms.volume import Slice
from sr_templates import report_text
from sr_templates.hanging import ViewPair, arrange_view_pairs
from sr_templates.lesions import FindingInView, ReportedLesion, get_shown_findings, group_lesions

RgbImage = NDArray[np.uint8]  # rows, columns, RGB
Colour = tuple[int, int, int]
Alignment = Literal["left", "center", "right"]

# Orange and sky blue are distinguishable under every common colour vision deficiency.
FINDING_COLOURS: dict[str, Colour] = {"mass": (255, 159, 28), "calcification_cluster": (86, 200, 245)}
TEXT_COLOUR, MUTED_COLOUR = (232, 235, 239), (146, 154, 166)
WARNING_COLOUR, BACKGROUND_COLOUR = (250, 214, 90), (22, 25, 31)
DECISION_COLOURS: dict[str, Colour] = {
    "suspicious": (255, 112, 102),
    "routine": (104, 211, 145),
    "not_assessed": WARNING_COLOUR,
}

PANEL_WIDTH, MAX_PANEL_HEIGHT, GUTTER = 396, 680, 16
WIDTH = 4 * PANEL_WIDTH + GUTTER
MARGIN, HEADER_HEIGHT, LABEL_HEIGHT, LINE_HEIGHT, MAX_LINE_LENGTH = 20, 64, 40, 28, 160
MAX_LINES = 24
CLEARANCE_MM = 1.5  # between a lesion and its mark, which must not hide the margin that a reader judges
BADGE_RADIUS = 11
SKIN_MARGIN_MM = 2.0  # of the background beyond the breast outline, which stays visible
_BADGE_DIRECTIONS = create_ellipse(ORIGIN, (2, 2), 8)[::-1]  # up and to the right first
_FONT = cv2.FontFace("sans")


@dataclass(frozen=True)
class _Panel:
    laterality: Laterality
    projection: str
    view: ViewAssessment | None
    slice: Slice | None = None  # of a volume


def draw_overview(report: Report) -> RgbImage:
    lesions, pairs = group_lesions(report), _arrange_panels(report)
    extent_mm = np.max([(60.0, 60.0), *(_compute_extent_mm(marked.view) for marked in report.views)], axis=0)
    pixels_per_mm = min((PANEL_WIDTH - 8) / extent_mm[0], (MAX_PANEL_HEIGHT - LABEL_HEIGHT) / extent_mm[1])
    panel_height = LABEL_HEIGHT + (round(extent_mm[1] * pixels_per_mm) if report.views else 120)
    lines = list(_wrap_report_lines(report, lesions))
    text_top = HEADER_HEIGHT + -(-len(pairs) // 2) * (panel_height + GUTTER)
    canvas = np.empty((text_top + (len(lines) + 1) * LINE_HEIGHT + MARGIN, WIDTH, 3), np.uint8)
    canvas[:] = np.tile(np.array(BACKGROUND_COLOUR, np.uint8), (WIDTH, 1))
    _draw_header(canvas, report)
    for index, pair in enumerate(pairs):
        top = HEADER_HEIGHT + index // 2 * (panel_height + GUTTER)
        for side, panel in enumerate(pair):
            left = index % 2 * (2 * PANEL_WIDTH + GUTTER) + side * PANEL_WIDTH
            panel_image = _draw_panel(report, panel, lesions, panel_height, pixels_per_mm)
            canvas[top : top + panel_height, left : left + PANEL_WIDTH] = panel_image
    for index, (text, colour) in enumerate(lines):
        _draw_text(canvas, text, MARGIN, text_top + 18 + index * LINE_HEIGHT, colour)
    _draw_text(canvas, report_text.NOTICE, MARGIN, len(canvas) - MARGIN, MUTED_COLOUR, 15)
    models_text = f"Models: {report_text.describe_models(report)}"
    _draw_text(canvas, models_text, WIDTH - MARGIN, len(canvas) - MARGIN, MUTED_COLOUR, 15, align="right")
    return canvas


def encode_png(image: RgbImage) -> bytes:
    return bytes(imagecodecs.png_encode(image, level=1, filter=imagecodecs.PNG.FILTER.SUB))


def _arrange_panels(report: Report) -> list[tuple[_Panel, _Panel]]:
    panels = [
        _Panel(marked.view.laterality, marked.view.projection, marked.view, member)
        for marked in report.views
        for member in _select_slices(marked)
    ]

    def create_panel(side: Laterality, pair: ViewPair, index: int | None) -> _Panel:
        if index is None:  # an extra view needs no counterpart, so the panel has no label
            is_present = any((panel.laterality, panel.projection) == (side, pair.projection) for panel in panels)
            return _Panel(side, "" if pair.is_extra or is_present else pair.projection, None)
        return panels[index]

    pairs = arrange_view_pairs(
        [(panel.laterality, panel.projection) for panel in panels], [bool(panel.slice) for panel in panels]
    )
    return [(create_panel("R", pair, pair.right_index), create_panel("L", pair, pair.left_index)) for pair in pairs]


def _select_slices(marked: MarkedView) -> list[Slice | None]:
    """Return the slices of a volume that have a shown finding, or else its central one. A 2D view gives [None]."""
    if not (slices := marked.view.slices):
        return [None]
    shown = (finding.slices.sharpest for finding in marked.shown if finding.slices)
    return list(dict.fromkeys(shown)) or [slices[len(slices) // 2]]


def _compute_bounds_mm(view: ViewAssessment) -> tuple[float, float, float]:
    """Return the depth, top and bottom of the region that contains the breast and its findings."""
    width_mm, height_mm = view.frame.extent_mm
    if view.breast_outline_mm is None:
        return width_mm, 0, height_mm
    points_mm = np.concatenate([view.breast_outline_mm, *(finding.outline_mm for finding in view.findings)])
    return points_mm[:, 0].max() + 3, max(0, points_mm[:, 1].min() - 3), min(height_mm, points_mm[:, 1].max() + 3)


def _compute_extent_mm(view: ViewAssessment) -> tuple[float, float]:
    depth_mm, top_mm, bottom_mm = _compute_bounds_mm(view)
    return depth_mm, bottom_mm - top_mm


def _draw_panel(
    report: Report, panel: _Panel, lesions: list[ReportedLesion], height: int, pixels_per_mm: float
) -> RgbImage:
    view, is_right = panel.view, panel.laterality == "R"
    if view is None:
        canvas = np.zeros((height, PANEL_WIDTH, 3), np.uint8)
        is_skipped = any(
            (image.laterality, image.projection) == (panel.laterality, panel.projection) for image in report.skipped
        )
        if panel.projection:
            warning = "not analysed" if is_skipped else "missing"
            _draw_text(canvas, warning, PANEL_WIDTH // 2, height // 2 + 12, WARNING_COLOUR, align="center")
    else:
        canvas = _draw_marked_view(view, panel.slice, lesions, height, pixels_per_mm)
    x = MARGIN if is_right else PANEL_WIDTH - MARGIN
    align: Alignment = "left" if is_right else "right"
    if panel.projection:
        label = format_view_name(panel.laterality, panel.projection)
        label += f", slice {panel.slice.number} of {len(view.slices)}" if view and panel.slice else ""
        _draw_text(canvas, label, x, 28, TEXT_COLOUR, weight=600, align=align)
    for index, kind in enumerate(view.failures if view else ()):
        warning = f"not searched for {FINDING_TYPE_PLURALS[kind]}"
        _draw_text(canvas, warning, x, 52 + 20 * index, WARNING_COLOUR, 15, align=align)
    return canvas


def _draw_marked_view(
    view: ViewAssessment, member: Slice | None, lesions: list[ReportedLesion], height: int, pixels_per_mm: float
) -> RgbImage:
    """Draw `view` with its marks. The chest wall is at the right edge for a right breast, else at the left edge."""
    _, top_mm, bottom_mm = _compute_bounds_mm(view)
    is_right = view.laterality == "R"
    scale = np.array([-pixels_per_mm if is_right else pixels_per_mm, pixels_per_mm])
    origin = np.array([PANEL_WIDTH * is_right, (height + LABEL_HEIGHT - (top_mm + bottom_mm) * pixels_per_mm) / 2])

    def to_panel_pixels(points_mm: Points) -> Points:
        return np.asarray(points_mm * scale + origin - 0.5)

    affine = np.column_stack([np.diag(scale * THUMBNAIL_MM), to_panel_pixels(np.full(2, THUMBNAIL_MM / 2))])
    grey = cv2.warpAffine(_blank_background(view, member), affine, (PANEL_WIDTH, height), flags=cv2.INTER_LINEAR)
    canvas = np.asarray(cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB), np.uint8)
    shown = [entry for entry in get_shown_findings(view, lesions) if entry[1].slice == member]
    _draw_marks(
        canvas, shown, [to_panel_pixels(_expand_outline(occurrence.finding.outline_mm)) for _, occurrence in shown]
    )
    return canvas


def _blank_background(view: ViewAssessment, member: Slice | None) -> NDArray[np.uint8]:
    """Return the thumbnail with zeros outside the breast and its findings, where a name may be burned in."""
    thumbnail = view.thumbnail
    if member:
        jpeg = np.frombuffer(view.slice_thumbnails[view.slices.index(member)], np.uint8)
        thumbnail = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE), np.uint8)
    if view.breast_outline_mm is None:
        return thumbnail
    outlines_mm = view.breast_outline_mm, *(finding.outline_mm for finding in view.findings)
    masks = [rasterise_outline(outline_mm, view.thumbnail.shape, THUMBNAIL_MM) for outline_mm in outlines_mm]
    kernel = np.ones((2 * round(SKIN_MARGIN_MM / THUMBNAIL_MM) + 1,) * 2, np.uint8)
    return np.where(cv2.dilate(np.any(masks, axis=0).astype(np.uint8), kernel), thumbnail, np.uint8(0))


def _expand_outline(outline_mm: Points) -> Points:
    outward = outline_mm - outline_mm.mean(axis=0)
    return np.asarray(outline_mm + CLEARANCE_MM * outward / np.linalg.norm(outward, axis=1, keepdims=True).clip(1e-6))


def _draw_marks(canvas: RgbImage, shown: list[tuple[ReportedLesion, FindingInView]], outlines: list[Points]) -> None:
    colours = [FINDING_COLOURS[occurrence.finding.kind] for _, occurrence in shown]
    for outline, colour in zip(outlines, colours, strict=True):
        cv2.polylines(canvas, [(outline * 16).round().astype(np.int32)], True, colour, 2, cv2.LINE_AA, shift=4)
    obstacles = list(outlines)
    for (lesion, _), outline, colour in zip(shown, outlines, colours, strict=True):
        # Put the badge in the first direction with enough clearance, or else in the one with the most.
        candidates = outline[(outline @ _BADGE_DIRECTIONS.T).argmax(axis=0)] + _BADGE_DIRECTIONS * (BADGE_RADIUS + 4)
        candidates = candidates.clip(BADGE_RADIUS, np.array(canvas.shape[1::-1]) - BADGE_RADIUS)
        others = np.concatenate([np.full((1, 2), np.inf), *(points for points in obstacles if points is not outline)])
        clearances = np.linalg.norm(candidates[:, None] - others, axis=2).min(axis=1).clip(max=2.5 * BADGE_RADIUS)
        x, y = (int(coordinate) for coordinate in candidates[clearances.argmax()])
        obstacles.append(np.array([[x, y]], float))
        cv2.circle(canvas, (x, y), BADGE_RADIUS, colour, cv2.FILLED, cv2.LINE_AA)
        _draw_text(canvas, str(lesion.number), x, y + 5, (0, 0, 0), 15, weight=600, align="center")


def _draw_header(canvas: RgbImage, report: Report) -> None:
    title = "Not analysed" if report.status == "not_analysed" else report_text.format_term(report.decision).capitalize()
    end = _draw_text(canvas, title, MARGIN, 43, DECISION_COLOURS[report.decision], 30, weight=600)
    if report.status == "partial":
        _draw_text(canvas, "Only part of this exam was analysed", end + 24, 43, WARNING_COLOUR, 20)
    if report.score is not None:
        band = "" if report.band is None else f"Band {report.band} of 10     "
        _draw_text(canvas, f"{band}Score {report.score:.2f}", WIDTH - MARGIN, 43, TEXT_COLOUR, 22, align="right")


def _wrap_report_lines(report: Report, lesions: list[ReportedLesion]) -> Iterator[tuple[str, Colour]]:
    paragraphs = [
        *((report_text.describe_breast(report, breast), TEXT_COLOUR) for breast in report.breasts),
        *((reason, WARNING_COLOUR) for reason in report.reasons),
        *(
            (
                f"{lesion.name}: {report_text.describe_lesion(lesion)}",
                FINDING_COLOURS[lesion.occurrences[0].finding.kind],
            )
            for lesion in lesions
            if lesion.number
        ),
        *((line, MUTED_COLOUR) for line in (*report_text.describe_prior(report), *report_text.list_omissions(report))),
        *((positioning_fault, MUTED_COLOUR) for positioning_fault in report_text.list_positioning_faults(report)),
    ]
    for text, colour in paragraphs[:MAX_LINES]:
        yield from ((line, colour) for line in textwrap.wrap(text, MAX_LINE_LENGTH, max_lines=3))
    if len(paragraphs) > MAX_LINES:
        yield f"... and {len(paragraphs) - MAX_LINES} more lines in the report", MUTED_COLOUR


def _draw_text(
    canvas: RgbImage,
    text: str,
    x: int,
    baseline: int,
    colour: Colour,
    size: int = 18,
    *,
    weight: int = 400,
    align: Alignment = "left",
) -> int:
    """Draw one line of text and return the x coordinate of its end."""
    if align != "left":
        width = cv2.getTextSize((0, 0), text, (0, 0), _FONT, size, weight)[2]
        x -= width if align == "right" else width // 2
    return int(cv2.putText(canvas, text, (x, baseline), colour, _FONT, size, weight)[0][0])
