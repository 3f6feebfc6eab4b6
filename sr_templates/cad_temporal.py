"""The temporal composite features of a CAD SR (TID 4004 and 4005): a shown finding with its match in the prior.

Such a feature is not for presentation, since the finding already has its own mark. It cannot contain that mark's
spatial composite, which is at Orthanc's nesting limit. A new finding has no match, so only its description says so.
Each of the two findings has its own measurement. The optional difference rows of TID 4005 are omitted: they repeat
those values, and PixelMed's validator rejects them.
"""

from collections.abc import Iterator

from pydicom import Dataset

from algorithms.findings import FindingType
from algorithms.geometry import Points
from sr_templates import concepts, content
from sr_templates.cad_findings import HIDDEN, build_intent, build_tracking_items, create_algorithm_items
from sr_templates.concepts import DCM
from sr_templates.content import CONTAINS, INFERRED, PROPERTY
from sr_templates.lesions import FindingInView, ReportedLesion
from sr_templates.revision import ReportRevision, SourceImage


def build_temporal_impressions(revision: ReportRevision) -> Iterator[Dataset]:
    for lesion in revision.lesions:
        for occurrence in lesion.occurrences:
            comparison = occurrence.finding.comparison
            if occurrence.shown and comparison and comparison.change != "new":
                rows = _build_feature_rows(revision, lesion, occurrence)
                kind = concepts.get_lesion_type(occurrence.finding.kind)
                feature = content.create_code_item(CONTAINS, DCM.CompositeFeature, kind, rows)
                yield content.create_container_item(
                    INFERRED, concepts.INDIVIDUAL_IMPRESSION, [build_intent(HIDDEN), feature]
                )


def _build_feature_rows(
    revision: ReportRevision, lesion: ReportedLesion, occurrence: FindingInView
) -> Iterator[Dataset]:
    finding, comparison = occurrence.finding, occurrence.finding.comparison
    assert comparison
    yield build_intent(HIDDEN)
    yield content.create_code_item(PROPERTY, DCM.CompositeType, DCM.TargetContentItemsAreRelatedTemporally)
    yield content.create_code_item(PROPERTY, DCM.ScopeOfFeature, DCM.FeatureDetectedOnMultipleImages)
    yield from create_algorithm_items(revision.report)
    prior_size_mm = None if comparison.size_ratio is None else round(lesion.size_mm * comparison.size_ratio, 1)
    count, prior_count = comparison.calcification_counts or (None, None)
    source = revision.get_source(occurrence.view, occurrence.slice)
    yield _build_finding(revision, lesion.name, finding.kind, occurrence.center, source, lesion.size_mm, count)
    prior_view, prior_source = revision.prior_sources[occurrence.view.uid]
    prior_center = prior_view.frame.to_stored(comparison.prior_center_mm)
    yield _build_finding(revision, lesion.name, finding.kind, prior_center, prior_source, prior_size_mm, prior_count)


def _build_finding(
    revision: ReportRevision,
    name: str,
    kind: FindingType,
    center: Points,
    source: SourceImage,
    size_mm: float | None,
    calcification_count: int | None,
) -> Dataset:
    rows = [
        build_intent(HIDDEN),
        *build_tracking_items(revision, name),
        *create_algorithm_items(revision.report),
        content.create_point_item(DCM.Center, center, source),
    ]
    if calcification_count:
        rows.append(
            content.create_numeric_item(PROPERTY, DCM.NumberOfCalcifications, calcification_count, concepts.NO_UNITS)
        )
    if size_mm is not None:
        rows.append(content.create_numeric_item(PROPERTY, concepts.LONG_AXIS, size_mm, concepts.MILLIMETRE))
    return content.create_code_item(INFERRED, DCM.SingleImageFinding, concepts.KINDS[kind], rows)
