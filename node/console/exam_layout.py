"""Layout of the exam page: view pairs in millimetres, with outlines and finding cards."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from algorithms.mammogram import ImageGeometry
from algorithms.report import format_view_name
from sr_templates.hanging import ViewPair, arrange_view_pairs
from sr_templates.report_text import describe_changes
from sr_templates.result import FindingResult, ImageResult, Position, ResultDocument

Json = dict[str, Any]
FIELD_OF_VIEW_MARGIN = 1.08
DEFAULT_EXTENT_MM = (120.0, 200.0)


@dataclass(frozen=True)
class Outline:
    kind: str  # a finding's kind, or `anatomy`
    points: str  # the SVG `points` attribute
    number: int | None = None  # None for a finding below the display threshold
    label_position: tuple[float, float] = (0, 0)
    slice_indices: tuple[int, ...] = ()  # of a finding in a volume: the first, the sharpest and the last


@dataclass(frozen=True)
class Pane:
    """The chest wall is at x = 0, and a right breast lies to the left of it."""

    name: str
    laterality: str
    projection: str
    is_extra: bool  # a repeated or additional view, which needs no counterpart
    number: int | None = None  # the preview's index; None if the view is missing
    extent_mm: tuple[float, float] = DEFAULT_EXTENT_MM
    outlines: list[Outline] = field(default_factory=list)
    slice_numbers: list[int] = field(default_factory=list)  # of a volume, in depth order
    prior: Json | None = None  # the same view of the prior exam: an item of its index, with its `number`

    @property
    def is_volume(self) -> bool:
        return bool(self.slice_numbers)

    @property
    def initial_slice_index(self) -> int:
        """The slice of the first shown finding, or else the central one."""
        indices = (outline.slice_indices[1] for outline in self.outlines if outline.number and outline.slice_indices)
        return next(indices, len(self.slice_numbers) // 2)


def build_pane_pairs(
    views: list[Json], result: ResultDocument | None, prior: Json | None = None
) -> list[tuple[Pane, Pane]]:
    """Return (right, left) panes for each projection. `result` must be None while it is blinded."""
    images_by_uid: dict[str, list[ImageResult]] = defaultdict(list)
    for image in result.images if result else ():
        images_by_uid[image.volume_uid or image.sop_instance_uid].append(image)

    prior_views = {
        view["current_uid"]: view | {"number": index} for index, view in enumerate(prior["views"] if prior else ())
    }

    def create_pane(side: str, pair: ViewPair, view_index: int | None) -> Pane:
        pane = Pane(format_view_name(side, pair.projection), side, pair.projection, pair.is_extra)
        if view_index is None:
            return pane
        view = views[view_index]
        frame = ImageGeometry(**view["frame"])
        slice_numbers = [member["number"] for member in view["slices"]]
        outlines = _build_outlines(frame, side, images_by_uid[view["uid"]], slice_numbers)
        return replace(
            pane,
            number=view_index,
            extent_mm=frame.extent_mm,
            outlines=outlines,
            slice_numbers=slice_numbers,
            prior=prior_views.get(view["uid"]),
        )

    view_pairs = arrange_view_pairs(
        [(view["laterality"], view["projection"]) for view in views], [bool(view["slices"]) for view in views]
    )
    return [(create_pane("R", pair, pair.right_index), create_pane("L", pair, pair.left_index)) for pair in view_pairs]


def compute_field_of_view_mm(views: list[Json]) -> tuple[float, float]:
    """Return the smallest (width, height) that contains the whole breast in every view."""
    if not views:
        return DEFAULT_EXTENT_MM
    height_mm = max(ImageGeometry(**view["frame"]).extent_mm[1] for view in views)
    return max(20.0, FIELD_OF_VIEW_MARGIN * max(view["depth_mm"] for view in views)), height_mm


def build_finding_cards(result: ResultDocument) -> list[Json]:
    """Return, for each shown lesion, its highest-scoring finding with the names of the views that mark it."""
    occurrences_by_number: dict[int, list[tuple[FindingResult, ImageResult]]] = {}
    for image in result.images:
        for finding in image.findings:
            if finding.shown and finding.number is not None:
                occurrences_by_number.setdefault(finding.number, []).append((finding, image))
    return [_build_finding_card(occurrences) for _, occurrences in sorted(occurrences_by_number.items())]


def _build_finding_card(occurrences: list[tuple[FindingResult, ImageResult]]) -> Json:
    primary_finding = max((finding for finding, _ in occurrences), key=lambda finding: finding.malignancy)
    views = sorted(_describe_occurrence(finding, image) for finding, image in occurrences)
    changes = [(_describe_occurrence(finding, image), finding.change) for finding, image in occurrences]
    return primary_finding.model_dump() | {"views": views, "change": describe_changes(changes)}


def describe_skipped_images(results: Iterable[ResultDocument], reasons: Sequence[str]) -> list[str]:
    """Describe each image that was not analysed and that `reasons` omit, such as a spot view. It is never blinded."""
    skipped = dict.fromkeys(  # a volume can have a file for each slice
        (format_view_name(image.laterality, image.view), image.skipped)
        for result in results
        for image in result.images
        if image.skipped
    )
    return [
        f"{name}: {reason}"
        for name, reason in skipped
        if not any(listed.startswith(name) and listed.endswith(f" not analysed: {reason}") for listed in reasons)
    ]


def _describe_occurrence(finding: FindingResult, image: ImageResult) -> str:
    return format_view_name(image.laterality, image.view) + (f" slice {finding.frame}" if finding.frame else "")


def _build_outlines(
    frame: ImageGeometry, side: str, images: list[ImageResult], slice_numbers: list[int]
) -> list[Outline]:
    """`images` are the result's entries for the files of one view."""

    def create_outline(kind: str, stored_points: list[Position], label: int | None = None) -> Outline:
        points = frame.from_stored(stored_points) * (-1 if side == "R" else 1, 1)
        label_position = float(points[:, 0].mean()), float(points[:, 1].min())
        return Outline(kind, " ".join(f"{x:.1f},{y:.1f}" for x, y in points), label, label_position)

    def get_slice_indices(finding: FindingResult) -> tuple[int, ...]:
        if not (finding.frame and finding.frame_range and slice_numbers):
            return ()
        indices = [slice_numbers.index(number) for number in (finding.frame, *finding.frame_range)]
        return min(indices), indices[0], max(indices)

    anatomy = [points for image in images[:1] for points in (image.breast_outline, image.pectoral_outline) if points]
    return [create_outline("anatomy", points) for points in anatomy] + [
        replace(
            create_outline(finding.kind, finding.outline, finding.number if finding.shown else None),
            slice_indices=get_slice_indices(finding),
        )
        for image in images
        for finding in image.findings
        if finding.outline and finding.operating_point is not None
    ]
