"""The Mammography CAD SR (TID 4000): the findings, and which algorithms succeeded or failed on which images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from highdicom import SOPClass, sr
from pydicom import Dataset
from pydicom.sr.coding import Code

from algorithms.report import FINDING_TYPE_PLURALS, Report
from sr_templates import concepts, content, report_text
from sr_templates.cad_findings import (
    FindingItemBuilder,
    create_algorithm_items,
    create_operating_point_units,
    get_max_operating_point,
)
from sr_templates.cad_temporal import build_temporal_impressions
from sr_templates.catalogue import SOP_CLASSES
from sr_templates.concepts import DCM, SCT
from sr_templates.content import CONTAINS, INFERRED, MODIFIER, PROPERTY
from sr_templates.encoding import create_reference_sequence
from sr_templates.image_library import build_image_library
from sr_templates.revision import ReportRevision, SourceImage
from sr_templates.sanitise import normalise_uid


@dataclass(frozen=True)
class AlgorithmRun:
    """A detection or analysis, with the images on which it succeeded and failed."""

    concept: Code
    succeeded: list[SourceImage]
    failed: list[SourceImage]
    incomplete_series_uids: Sequence[str] = ()  # listed as failed, although no single image of them failed

    @property
    def has_failed(self) -> bool:
        return bool(self.failed or self.incomplete_series_uids)


def build_cad_sr(revision: ReportRevision) -> Dataset:
    document = SOPClass(
        study_instance_uid=revision.study_uid,
        sop_class_uid=SOP_CLASSES["cad_sr"],
        modality="SR",
        **revision.get_instance_arguments("cad_sr"),
    )
    document.CompletionFlag = "COMPLETE"  # the document is final; the summaries state exam completeness
    document.VerificationFlag = "UNVERIFIED"
    document.PerformedProcedureCodeSequence = []
    document.ReferencedPerformedProcedureStepSequence = []
    revision.add_references(document, "cad_sr")
    if prior := revision.report.prior:
        references = [source.reference for source in revision.prior_images]
        document.PertinentOtherEvidenceSequence = create_reference_sequence(normalise_uid(prior.study_uid), references)
    document.update(_build_content_tree(revision))
    return document


def _build_content_tree(revision: ReportRevision) -> Dataset:
    report = revision.report
    detections = [*_list_lesion_detections(revision), *_list_anatomy_detections(revision)]
    analyses = list(_list_analyses(revision, detections))
    builder = FindingItemBuilder(revision)
    # In TID 4006, breast composition, geometry and the nipple are findings too.
    findings = [*builder.build_lesions(), *builder.build_compositions(), *builder.build_geometry()]
    impressions = [*_build_overall_impression(report), *findings, *build_temporal_impressions(revision)]
    outcome = _get_outcome([*detections, *analyses], with_findings=bool(findings))
    rows = [
        content.create_code_item(MODIFIER, DCM.LanguageOfContentItemAndDescendants, concepts.ENGLISH),
        build_image_library([*revision.sources, *revision.frame_sources.values(), *revision.prior_images]),
        content.create_code_item(CONTAINS, DCM.CADProcessingAndFindingsSummary, outcome, impressions),
        _build_summary(report, detections, _DETECTIONS),
        _build_summary(report, analyses, _ANALYSES),
    ]
    return content.create_container_item(None, DCM.MammographyCADReport, rows, template="4000")


def _build_overall_impression(report: Report) -> Iterator[Dataset]:
    for breast in report.breasts:
        if birads := report_text.get_suggested_birads(report, breast):
            side = content.create_code_item(MODIFIER, SCT.Laterality, concepts.BREASTS[breast.laterality])
            yield content.create_code_item(PROPERTY, DCM.AssessmentCategory, concepts.BIRADS[birads], [side])
    yield content.create_text_item(PROPERTY, DCM.ImpressionDescription, *report_text.list_summary_sentences(report))
    yield from create_algorithm_items(report)


def _list_lesion_detections(revision: ReportRevision) -> list[AlgorithmRun]:
    runs = []
    for kind in FINDING_TYPE_PLURALS:
        searched = [source for source, view in revision.analysed if kind not in (*view.failures, *view.not_attempted)]
        failed = [source for source, view in revision.analysed if kind in view.failures]
        runs.append(AlgorithmRun(concepts.KINDS[kind], searched, [*failed, *revision.unanalysed]))
    if revision.report.status == "analysed" or any(run.failed for run in runs):
        return runs
    # A view is missing or tissue is hidden. There is no image to list as failed, so its series is listed.
    sources = [source for source, _ in revision.analysed]
    incomplete = [source for source in sources if source.laterality not in revision.report.fully_analysed]
    series_uids = sorted({source.reference.series_uid for source in incomplete or sources})
    return [replace(run, incomplete_series_uids=series_uids) for run in runs]


def _list_anatomy_detections(revision: ReportRevision) -> Iterator[AlgorithmRun]:
    outlined = [source for source, view in revision.analysed if view.breast_outline_mm is not None]
    with_nipple = [source for source, view in revision.analysed if view.nipple_mm is not None]
    for concept, succeeded in (DCM.BreastGeometry, outlined), (SCT.Nipple, with_nipple):
        if succeeded:  # an analyser need not detect anatomy
            failed = [source for source, view in revision.analysed if view.failures and source not in succeeded]
            yield AlgorithmRun(concept, succeeded, [*failed, *revision.unanalysed])


def _list_analyses(revision: ReportRevision, detections: list[AlgorithmRun]) -> Iterator[AlgorithmRun]:
    report = revision.report
    analysed = [source for source, _ in revision.analysed]
    composites = [lesion.occurrences for lesion in revision.lesions if len(lesion.occurrences) > 1]
    paired = {occurrence.view for occurrences in composites for occurrence in occurrences}
    yield AlgorithmRun(SCT.SpatialCollocationAnalysis, [source for source in analysed if source.view in paired], [])
    registered = {uid: source for uid, (view, source) in revision.prior_sources.items() if view.is_registered}
    compared = [source for source, view in revision.analysed if view.uid in registered]
    yield AlgorithmRun(SCT.TemporalCorrelation, [*compared, *dict.fromkeys(registered.values())], [])
    rated_sides = {breast.laterality for breast in report.breasts if breast.density}
    failed_sides = {breast.laterality for breast in report.breasts if "density" in breast.failures}
    yield AlgorithmRun(
        SCT.BreastCompositionAnalysis,
        [source for source in analysed if source.laterality in rated_sides],
        [source for source in analysed if source.laterality in failed_sides],
    )
    searched = [source for source in analysed if any(source in run.succeeded for run in detections)]
    yield AlgorithmRun(concepts.INDIVIDUAL_IMPRESSION_ANALYSIS, searched, [])
    # TID 4000 requires the summaries to reference every image of the evidence. One that needs no search, such as
    # the For Processing copy of an analysed image, is listed only here, so that no viewer shows it as unmarked.
    succeeded, failed = (revision.sources, []) if report.status == "analysed" else ([], revision.sources)
    yield AlgorithmRun(concepts.OVERALL_IMPRESSION_ANALYSIS, succeeded, failed)


def _get_outcome(runs: list[AlgorithmRun], *, with_findings: bool) -> Code:
    outcomes: tuple[Code, Code]  # without findings, and with
    if not any(run.succeeded for run in runs):
        outcomes = DCM.NoAlgorithmsSucceededWithoutFindings, DCM.NoAlgorithmsSucceededWithoutFindings
    elif any(run.has_failed for run in runs):
        outcomes = DCM.NotAllAlgorithmsSucceededWithoutFindings, DCM.NotAllAlgorithmsSucceededWithFindings
    else:
        outcomes = DCM.AllAlgorithmsSucceededWithoutFindings, DCM.AllAlgorithmsSucceededWithFindings
    return outcomes[with_findings]


@dataclass(frozen=True)
class _SummaryConcepts:
    summary: Code
    successful: Code
    failed: Code
    performed: Code


_DETECTIONS = _SummaryConcepts(
    DCM.SummaryOfDetections, DCM.SuccessfulDetections, DCM.FailedDetections, DCM.DetectionPerformed
)
_ANALYSES = _SummaryConcepts(DCM.SummaryOfAnalyses, DCM.SuccessfulAnalyses, DCM.FailedAnalyses, DCM.AnalysisPerformed)


def _build_summary(report: Report, runs: list[AlgorithmRun], headings: _SummaryConcepts) -> Dataset:
    def build_run_item(concept: Code, images: list[SourceImage], extra_rows: list[Dataset]) -> Dataset:
        rows = [
            *create_algorithm_items(report),
            *(content.create_image_reference(PROPERTY, source) for source in images),
            *extra_rows,
        ]
        return content.create_code_item(CONTAINS, headings.performed, concept, rows)

    successes, failures = [], []
    for run in runs:
        if run.succeeded:
            operating_points = _build_operating_points(report) if run.concept in concepts.KINDS.values() else []
            successes.append(build_run_item(run.concept, run.succeeded, operating_points))
        if run.has_failed:
            series: list[Dataset] = [
                sr.UIDRefContentItem(DCM.SeriesInstanceUID, uid, PROPERTY) for uid in run.incomplete_series_uids
            ]
            failures.append(build_run_item(run.concept, run.failed, series))
    status = DCM.PartiallySucceeded if successes and failures else DCM.Succeeded if successes else DCM.Failed
    if not successes and not failures:
        status = DCM.NotAttempted
    groups = ((headings.successful, successes), (headings.failed, failures))
    containers = [content.create_container_item(INFERRED, heading, rows) for heading, rows in groups if rows]
    return content.create_code_item(CONTAINS, headings.summary, status, containers)


def _build_operating_points(report: Report) -> list[Dataset]:
    return [
        content.create_numeric_item(
            PROPERTY, DCM.MaximumCADOperatingPoint, get_max_operating_point(report), concepts.ARBITRARY_UNIT
        ),
        content.create_numeric_item(
            PROPERTY, DCM.RecommendedCADOperatingPoint, 0, create_operating_point_units(0, report)
        ),
    ]
