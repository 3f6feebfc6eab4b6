"""Compare every finding of an assessment with the corresponding view of a prior exam."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date

import cv2
import numpy as np

from algorithms.findings import Assessment, Finding, ViewAssessment
from algorithms.mammogram import Mammogram
from algorithms.prior_records import PRIOR_IMAGE_MM, FindingComparison, PriorExam, PriorView
from algorithms.priors.change import ChangeClassifier
from algorithms.priors.registration import PIXEL_MM, ComparableView, register_view

log = logging.getLogger(__name__)

type Comparisons = dict[Finding, FindingComparison | None]

MIN_VIEW_CORRELATION = 0.3  # views of different INbreast patients reach 0.26


def compare_with_prior(
    assessment: Assessment,
    mammograms: Mapping[str, Mammogram],
    priors: Sequence[Mammogram],
    study_uid: str,
    study_date: date,
) -> Assessment:
    """Return `assessment` with `prior`, and each finding's `comparison`. `mammograms` are its views, by UID."""
    prior_views = []
    comparisons: Comparisons = {}
    for view in assessment.views:
        if candidates := [p for p in priors if (p.laterality, p.projection) == (view.laterality, view.projection)]:
            try:
                prior_view, view_comparisons = _compare_view(view, mammograms[view.uid], candidates)
                if view.findings and view.companion_uid:
                    planar_comparisons = _compare_view(view, mammograms[view.companion_uid], candidates)[1]
                    view_comparisons = _merge_comparisons(view_comparisons, planar_comparisons)
            except Exception:  # the report must not depend on a prior
                log.exception("a view could not be compared with its prior")
                prior_view, view_comparisons = _create_prior_view(view, candidates[0]), {}
            prior_views.append(prior_view)
            comparisons |= view_comparisons
    if not prior_views:
        return assessment
    compared = assessment.map_findings(lambda finding, _: replace(finding, comparison=comparisons.get(finding)))
    return replace(compared, prior=PriorExam(study_uid, study_date, tuple(prior_views)))


def _merge_comparisons(projected: Comparisons, planar: Comparisons) -> Comparisons:
    """Prefer the 2D view, whose contrast is like the prior's. It can hide a lesion, so `stable` needs both."""

    def is_stable(comparison: FindingComparison | None) -> bool:
        return comparison is not None and comparison.change == "stable"

    return {
        finding: comparison
        for finding, comparison in planar.items()
        if not is_stable(comparison) or is_stable(projected.get(finding))
    }


def _compare_view(
    view: ViewAssessment, mammogram: Mammogram, candidates: Sequence[Mammogram]
) -> tuple[PriorView, Comparisons]:
    """Use the candidate that registers best: the prior can have repeats, tiles or implant-displaced views."""
    current, priors = ComparableView(mammogram), list(map(ComparableView, candidates))
    registrations = [(prior, registration) for prior in priors if (registration := register_view(current, prior))]
    if not registrations:
        return _create_prior_view(view, candidates[0]), {}
    prior, registration = max(registrations, key=lambda item: item[1].correlation)
    rows, _ = np.nonzero(current.mask)
    offset_mm = float(np.median(registration.positions[current.mask, 1] - rows)) * PIXEL_MM
    prior_view = replace(_create_prior_view(view, prior.mammogram), vertical_offset_mm=round(offset_mm, 1))
    if registration.correlation < MIN_VIEW_CORRELATION:
        return prior_view, {}
    classifier = ChangeClassifier(current, prior, registration)
    comparisons = {finding: classifier.compare_finding(finding) for finding in view.findings}
    return replace(prior_view, is_registered=True), comparisons


def _create_prior_view(view: ViewAssessment, prior: Mammogram) -> PriorView:
    x_scale, y_scale = (min(1.0, mm / PRIOR_IMAGE_MM) for mm in prior.frame.pixel_mm)
    image = cv2.resize(cv2.convertScaleAbs(prior.pixels, alpha=1 / 257), None, fx=x_scale, fy=y_scale)
    return PriorView(
        prior.uid, view.uid, prior.laterality, prior.projection, prior.frame, image.astype(np.uint8), False, 0.0
    )
