"""Group a report's marks into lesions in stored pixel coordinates, shared by all output formats."""

from dataclasses import dataclass
from math import ceil, dist, inf

import numpy as np

from algorithms.findings import Finding, FindingPair, ViewAssessment
from algorithms.geometry import Points
from algorithms.mammogram import Laterality
from algorithms.report import Report
from algorithms.volume import Slice

MAX_VERTICES = 8000  # above 8191, Graphic Data exceeds the 16-bit length field of explicit VR


@dataclass(frozen=True, eq=False)
class FindingInView:
    """A finding in its view. Positions are [x, y] in stored pixels."""

    view: ViewAssessment
    finding: Finding
    level: int | None

    @property
    def shown(self) -> bool:
        return self.level == 0

    @property
    def slice(self) -> Slice | None:
        """The sharpest slice, if the view is a tomosynthesis volume."""
        return self.finding.slices.sharpest if self.finding.slices else None

    @property
    def center(self) -> Points:
        return self.view.frame.to_stored(self.finding.center_mm)

    @property
    def outline(self) -> Points:
        return self.view.frame.to_stored(self.finding.outline_mm)


@dataclass(frozen=True, eq=False)
class ReportedLesion:
    """One lesion's findings: in the CC and the MLO view of a pair, and in a volume and its 2D view."""

    number: int | None  # shown lesions count from 1, the most suspicious first
    occurrences: tuple[FindingInView, ...]  # by level, then by descending malignancy
    pair: FindingPair | None

    @property
    def level(self) -> int | None:
        return self.occurrences[0].level

    @property
    def laterality(self) -> Laterality:
        return self.occurrences[0].view.laterality

    @property
    def size_mm(self) -> float:
        """The size in every output: the longest axis in any view, ignoring a partner below all mark thresholds."""
        marked = [occurrence for occurrence in self.occurrences if occurrence.level is not None]
        return round(max(occurrence.finding.size_mm for occurrence in marked or self.occurrences), 1)

    @property
    def name(self) -> str:
        return f"Lesion {self.number}"


def group_lesions(report: Report) -> list[ReportedLesion]:
    """Return lesions that contain each finding exactly once, ordered by level, then by descending malignancy."""
    occurrences = [
        FindingInView(marked.view, mark.finding, mark.level) for marked in report.views for mark in marked.marks
    ]
    occurrences.sort(
        key=lambda occurrence: (inf if occurrence.level is None else occurrence.level, -occurrence.finding.malignancy)
    )
    keys = _match_companion_findings(occurrences)
    ranks = {occurrence.finding: rank for rank, occurrence in enumerate(occurrences)}
    pairs = [pair for breast in report.breasts for pair in breast.pairs]
    # Both findings of a 2D view and its volume can be paired. Only the stronger pair counts, since they can disagree.
    pair_by_key: dict[Finding, FindingPair] = {}
    for pair in sorted(pairs, key=lambda pair: max(ranks[pair.cc], ranks[pair.mlo])):
        if keys[pair.cc] not in pair_by_key and keys[pair.mlo] not in pair_by_key:
            pair_by_key[keys[pair.cc]] = pair_by_key[keys[pair.mlo]] = pair
    groups: dict[FindingPair | Finding, list[FindingInView]] = {}
    for occurrence in occurrences:
        finding = keys[occurrence.finding]
        groups.setdefault(pair_by_key.get(finding, finding), []).append(occurrence)
    return [
        ReportedLesion(number if group[0].shown else None, tuple(group), key if isinstance(key, FindingPair) else None)
        for number, (key, group) in enumerate(groups.items(), 1)
    ]


def _match_companion_findings(occurrences: list[FindingInView]) -> dict[Finding, Finding]:
    """Map a volume's finding to the same lesion's in its 2D view, and any other to itself. The first has priority.

    Matches are one to one: a volume can have several lesions at one position.
    """
    keys = {occurrence.finding: occurrence.finding for occurrence in occurrences}
    unmatched = list(occurrences)
    for occurrence in (occurrence for occurrence in occurrences if occurrence.view.companion_uid):
        finding = occurrence.finding
        for other in unmatched:
            is_comparable = (other.view.uid, other.finding.kind) == (occurrence.view.companion_uid, finding.kind)
            if is_comparable and _are_overlapping(finding, other.finding):
                keys[finding] = other.finding
                unmatched.remove(other)
                break
    return keys


def _are_overlapping(first: Finding, second: Finding) -> bool:
    return dist(first.center_mm, second.center_mm) < max(first.size_mm, second.size_mm) / 2


def get_shown_findings(
    view: ViewAssessment, lesions: list[ReportedLesion]
) -> list[tuple[ReportedLesion, FindingInView]]:
    return [
        (lesion, occurrence)
        for lesion in lesions
        for occurrence in lesion.occurrences
        if occurrence.shown and occurrence.view is view
    ]


def to_closed_polyline(outline: Points) -> Points:
    """Subsample `outline` to at most MAX_VERTICES and repeat its first point, as DICOM closes a polyline."""
    return np.concatenate([outline[:: ceil(len(outline) / MAX_VERTICES)], outline[:1]])
