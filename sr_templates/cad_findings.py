"""Content items for the findings of a CAD SR (TID 4003 to 4011): one container each, with rows in template order."""

from collections.abc import Iterable, Iterator, Sequence

from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code

from algorithms.findings import BreastAssessment, ViewAssessment
from algorithms.report import Report
from sr_templates import concepts, content, report_text
from sr_templates.catalogue import MANUFACTURER
from sr_templates.concepts import DCM, SCT
from sr_templates.content import CONTAINS, INFERRED, MODIFIER, OBSERVATION, PROPERTY
from sr_templates.encoding import VERSION
from sr_templates.lesions import FindingInView, ReportedLesion
from sr_templates.revision import ReportRevision, SourceImage

REQUIRED: Code = DCM.PresentationRequiredRenderingDeviceIsExpectedToPresent
OPTIONAL: Code = DCM.PresentationOptionalRenderingDeviceMayPresent
HIDDEN: Code = DCM.NotForPresentationRenderingDeviceExpectedNotToPresent


def create_algorithm_items(report: Report, relationship: str = PROPERTY) -> list[Dataset]:
    return [
        content.create_text_item(relationship, DCM.AlgorithmName, MANUFACTURER),
        content.create_text_item(
            relationship, DCM.AlgorithmVersion, f"{VERSION}, models {report_text.describe_models(report)}"
        ),
    ]


def get_max_operating_point(report: Report) -> int:
    # A high-scoring mark with a benign morphology is demoted to level 1, even if there is only one threshold.
    return max(1, len(report.operating_point.mark_thresholds) - 1)


def create_operating_point_units(lowest: int, report: Report) -> Code:
    highest = get_max_operating_point(report)
    return Code(f"{{{lowest}:{highest}}}", "UCUM", f"range: {lowest}:{highest}")


class FindingItemBuilder:
    def __init__(self, revision: ReportRevision) -> None:
        self._revision = revision
        self._algorithm_items = create_algorithm_items(revision.report)
        self._author_items = create_algorithm_items(revision.report, CONTAINS)

    def build_lesions(self) -> list[Dataset]:
        """Return the required lesions, then those that are optional at higher operating points."""
        return [
            row for lesion in self._revision.lesions if lesion.level is not None for row in self._build_lesion(lesion)
        ]

    def build_compositions(self) -> Iterator[Dataset]:
        """Yield an impression for each breast that has a density category.

        TID 4006 has no laterality row, so the side is coded on the impression's Breast tissue density (TID 4002).
        """
        report = self._revision.report
        for breast in report.breasts:
            if breast.density:
                rows = [
                    build_intent(OPTIONAL),
                    *build_tracking_items(self._revision, f"{report_text.SIDES[breast.laterality]} breast"),
                    *self._algorithm_items,
                    content.create_code_item(PROPERTY, SCT.BreastComposition, concepts.DENSITIES[breast.density]),
                ]
                finding = content.create_code_item(CONTAINS, DCM.SingleImageFinding, SCT.BreastComposition, rows)
                description = report_text.describe_breast(report, breast)
                yield self._build_impression(OPTIONAL, finding, description, *_build_dense_percent(breast))

    def build_geometry(self) -> Iterator[Dataset]:
        for source, view in self._revision.views:
            if outlines := list(_build_outlines(source, view)):
                yield self._build_landmark(DCM.BreastGeometry, outlines)
            if view.nipple_mm is not None:
                center = content.create_point_item(DCM.Center, view.frame.to_stored(view.nipple_mm), source)
                yield self._build_landmark(SCT.Nipple, [center])

    def _build_impression(self, intent: Code, finding: Dataset, description: str = "", *values: Dataset) -> Dataset:
        description_items = (
            [content.create_text_item(CONTAINS, DCM.ImpressionDescription, description), *self._author_items]
            if description
            else []
        )
        return content.create_container_item(
            INFERRED, concepts.INDIVIDUAL_IMPRESSION, [build_intent(intent), *description_items, *values, finding]
        )

    def _build_landmark(self, kind: Code, coordinate_items: list[Dataset]) -> Dataset:
        """Build an outline or nipple finding, marked not for presentation because it would hide the skin line."""
        rows = [build_intent(HIDDEN), *self._algorithm_items, *coordinate_items]
        return self._build_impression(HIDDEN, content.create_code_item(CONTAINS, DCM.SingleImageFinding, kind, rows))

    def _build_lesion(self, lesion: ReportedLesion) -> list[Dataset]:
        if len(lesion.occurrences) <= 2:
            return self._build_occurrences(lesion, lesion.occurrences)
        # PixelMed's validator accepts only two findings in a composite. The tracking identifier links all of them.
        planar = [occurrence for occurrence in lesion.occurrences if not occurrence.slice]
        in_volumes = [occurrence for occurrence in lesion.occurrences if occurrence.slice]
        return [*self._build_occurrences(lesion, planar), *self._build_occurrences(lesion, in_volumes)]

    def _build_occurrences(self, lesion: ReportedLesion, occurrences: Sequence[FindingInView]) -> list[Dataset]:
        description = report_text.describe_lesion(lesion)
        # An operating point inside a composite would be nested eight sequences deep, and Orthanc 1.10 crashes with a
        # Lua stack overflow beyond seven. A pair with an optional member is therefore encoded as two findings.
        if len(occurrences) < 2 or not occurrences[0].shown or any(occurrence.level for occurrence in occurrences):
            return [
                self._build_impression(
                    _get_intent(occurrence.level), self._build_finding(CONTAINS, lesion, occurrence), description
                )
                for occurrence in occurrences
                if occurrence.level is not None
            ]
        rows = [
            build_intent(REQUIRED),
            content.create_code_item(PROPERTY, DCM.CompositeType, DCM.TargetContentItemsAreRelatedSpatially),
            content.create_code_item(PROPERTY, DCM.ScopeOfFeature, DCM.FeatureDetectedOnMultipleImages),
            *self._algorithm_items,
            *(self._build_finding(INFERRED, lesion, occurrence) for occurrence in occurrences),
        ]
        feature = concepts.get_lesion_type(occurrences[0].finding.kind)
        return [
            self._build_impression(
                REQUIRED, content.create_code_item(CONTAINS, DCM.CompositeFeature, feature, rows), description
            )
        ]

    def _build_finding(self, relationship: str, lesion: ReportedLesion, occurrence: FindingInView) -> Dataset:
        rows = self._build_finding_rows(lesion, occurrence)
        return content.create_code_item(
            relationship, DCM.SingleImageFinding, concepts.KINDS[occurrence.finding.kind], rows
        )

    def _build_finding_rows(self, lesion: ReportedLesion, occurrence: FindingInView) -> Iterator[Dataset]:
        finding, source = occurrence.finding, self._revision.get_source(occurrence.view, occurrence.slice)
        units = create_operating_point_units(1, self._revision.report)
        level = (
            [content.create_numeric_item(PROPERTY, DCM.CADOperatingPoint, occurrence.level, units)]
            if occurrence.level
            else []
        )
        yield build_intent(_get_intent(occurrence.level), level)
        if lesion.number:
            yield from build_tracking_items(self._revision, lesion.name)
        yield from self._algorithm_items
        # The malignancy score is not calibrated, so the Probability of Cancer row is omitted.
        yield content.create_numeric_item(
            PROPERTY, DCM.CertaintyOfFinding, round(100 * finding.score, 1), concepts.PERCENT
        )
        yield content.create_point_item(DCM.Center, occurrence.center, source)
        yield content.create_outline_item(DCM.Outline, occurrence.outline, source)
        for name, value in concepts.get_descriptors(finding.shape, finding.margin, finding.morphology):
            yield content.create_code_item(PROPERTY, name, value)
        if finding.calcification_count:
            yield content.create_numeric_item(
                PROPERTY, DCM.NumberOfCalcifications, finding.calcification_count, concepts.NO_UNITS
            )
        yield content.create_numeric_item(PROPERTY, concepts.LONG_AXIS, lesion.size_mm, concepts.MILLIMETRE)


def _build_dense_percent(breast: BreastAssessment) -> Iterator[Dataset]:
    if breast.dense_percent is not None:
        percent = round(breast.dense_percent, 1)
        item = content.create_numeric_item(CONTAINS, DCM.BreastTissueDensity, percent, concepts.PERCENT)
        side = content.create_code_item(MODIFIER, SCT.Laterality, concepts.BREASTS[breast.laterality])
        yield content.add_children(item, [side])


def _build_outlines(source: SourceImage, view: ViewAssessment) -> Iterator[Dataset]:
    if view.breast_outline_mm is not None:
        breast = view.frame.to_stored(view.breast_outline_mm)
        yield content.create_outline_item(DCM.BreastOutlineIncludingPectoralMuscleTissue, breast, source)
        if view.pectoral_outline_mm is not None and len(view.pectoral_outline_mm):
            yield content.create_outline_item(
                DCM.PectoralMuscleOutline, view.frame.to_stored(view.pectoral_outline_mm), source
            )


def build_tracking_items(revision: ReportRevision, name: str) -> Iterator[Dataset]:
    yield content.create_text_item(OBSERVATION, DCM.TrackingIdentifier, name)
    yield sr.UIDRefContentItem(DCM.TrackingUniqueIdentifier, revision.derive_uid(name), OBSERVATION)


def build_intent(intent: Code, children: Iterable[Dataset] = ()) -> Dataset:
    return content.create_code_item(MODIFIER, DCM.RenderingIntent, intent, children)


def _get_intent(level: int | None) -> Code:
    """Return the rendering intent of `level`. None occurs only for the below-threshold member of a pair."""
    return HIDDEN if level is None else OPTIONAL if level else REQUIRED
