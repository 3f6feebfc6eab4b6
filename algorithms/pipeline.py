"""The stages in order: anatomy, then masses and calcifications in each view, then each breast as a whole."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from algorithms import thresholds
from algorithms.analyser_options import CPU_PROVIDER
from algorithms.anatomy import positioning
from algorithms.anatomy.landmarks import locate_landmarks
from algorithms.diagnosis.pairing import locate_pair, pair_lesions
from algorithms.findings import (
    FINDING_TYPES,
    THUMBNAIL_MM,
    Assessment,
    BreastAssessment,
    BreastStageName,
    CalcificationArray,
    Density,
    Finding,
    FindingPair,
    FindingType,
    Provenance,
    ViewAssessment,
)
from algorithms.geometry import Point, simplify_outline
from algorithms.mammogram import Mammogram
from algorithms.methods import MethodSelection, Stage
from algorithms.models import ModelRepository
from algorithms.report import OperatingPoint
from algorithms.tomosynthesis.search import VolumeContext, select_primary_views
from algorithms.view import (
    BIRADS_STAGE,
    DENSE_PERCENT_STAGE,
    MARGIN_STAGE,
    MORPHOLOGY_STAGE,
    SHAPE_STAGE,
    BreastContext,
    CannotAnalyseError,
    LesionCandidate,
    ViewContext,
)
from algorithms.volume import Volume

log = logging.getLogger(__name__)

# Increment with any change to loading or to a method that changes scores, so that sites calibrate again.
REVISION = 3
MAX_FINDINGS_PER_TYPE = 10
DEFAULT_ROI_EXTENT_MM = (20.0, 20.0)


class Pipeline:
    """The built-in `algorithms.analyser.Analyser`."""

    supports_volumes = True
    timeout_seconds = 600.0

    def __init__(
        self, methods: Iterable[str] = (), models: Path | None = None, execution_provider: str = CPU_PROVIDER
    ) -> None:
        """`methods` are presets or STAGE=NAME; `models` is an output directory of `mammocad train`."""
        self.methods = MethodSelection.from_choices(methods)
        self.models = ModelRepository(models, execution_provider)

    @cached_property
    def provenance(self) -> Provenance:
        configuration = json.dumps([REVISION, self.models.digest, self.methods.names], sort_keys=True)
        fingerprint = hashlib.sha256(configuration.encode()).hexdigest()[:16]
        return Provenance(self.models.name, self.models.version, fingerprint, dict(self.methods.names))

    @cached_property
    def operating_point(self) -> OperatingPoint:
        """The thresholds stored with the models, for a device that the site has not calibrated."""
        return thresholds.load_operating_point(self.methods, self.models, REVISION)

    @property
    def chain_digest(self) -> str:
        """Identifies what determines the score. `mammocad train` stores it with the thresholds."""
        return thresholds.compute_chain_digest(self.methods, self.models, REVISION)

    def load_models(self) -> None:
        for stage in self.methods.names:
            self.methods[Stage[object](stage)]  # the lookup imports the method
        _ = self.provenance, self.operating_point  # these raise if a model is missing
        self.models.verify_execution_provider()

    def is_training_image(self, uid: str) -> bool:
        return self.models.is_training_image(uid)

    def assess(self, mammograms: Iterable[Mammogram]) -> Assessment:
        """Score an exam. A stage that fails is recorded in `failures`, and the other stages still run."""
        assessments: dict[ViewContext, ViewAssessment] = {}
        findings: dict[LesionCandidate, Finding] = {}
        for mammogram in mammograms:
            view: ViewContext
            if isinstance(mammogram, Volume):
                view = volume_view = VolumeContext(mammogram, self.methods, self.models, assessments.values())
                assessments[view], view_findings = volume_view.finish_search(*self._assess_view(view))
            else:
                view = ViewContext(mammogram, self.methods, self.models)
                assessments[view], view_findings = self._assess_view(view)
            findings |= view_findings
        analysed = [view for view, result in assessments.items() if len(result.failures) < 2]
        breasts = []
        for views, opposite in group_by_laterality(select_primary_views(analysed)):
            for view in views:
                assessments[view] = assess_positioning(assessments[view], view, views)
            side = views[0].mammogram.laterality
            breast_findings = {
                lesion: finding for lesion, finding in findings.items() if lesion.view.mammogram.laterality == side
            }
            breasts.append(self._assess_breast(views, opposite, breast_findings))
        for view in assessments:
            view.close()
        assessment = Assessment(self.provenance, tuple(assessments.values()), tuple(breasts))
        is_two_view = self.methods.names["screening"] == "both-views"
        return assessment.map_findings(_limit_malignancy) if is_two_view else assessment

    def describe_roi(
        self, mammogram: Mammogram, kind: FindingType, center_mm: Point, extent_mm: Point | None = None
    ) -> Finding:
        """Outline and characterise the lesion in a region of interest that a reader supplies."""
        view = ViewContext(mammogram, self.methods, self.models)
        return self._characterise_lesion(
            LesionCandidate(view, kind, center_mm, extent_mm or DEFAULT_ROI_EXTENT_MM, is_boxed=bool(extent_mm))
        )

    def _assess_view(self, view: ViewContext) -> tuple[ViewAssessment, dict[LesionCandidate, Finding]]:
        if (assessment := assess_anatomy(view)).failures:
            return assessment, {}
        failures: dict[FindingType, str] = {}
        masses = try_stage(lambda: self._build_findings(view.masses), failures, "mass") or {}
        calcifications, clusters = try_stage(
            lambda: self._assess_calcifications(view), failures, "calcification_cluster"
        ) or (
            assessment.calcifications,
            {},
        )
        findings = _merge_coinciding_findings(masses, clusters)
        assessment = replace(
            assessment,
            findings=tuple(sorted(findings.values(), key=lambda finding: -finding.malignancy)),
            calcifications=calcifications,
            failures=failures,
        )
        return assessment, findings

    def _assess_calcifications(self, view: ViewContext) -> tuple[CalcificationArray, dict[LesionCandidate, Finding]]:
        clusters = self._build_findings(view.clusters)
        return view.calcifications if view.can_resolve_calcifications else np.empty((0, 3)), clusters

    def _build_findings(self, lesions: Sequence[LesionCandidate]) -> dict[LesionCandidate, Finding]:
        top_candidates = sorted(lesions, key=lambda lesion: -lesion.score)[:MAX_FINDINGS_PER_TYPE]
        return {lesion: self._characterise_lesion(lesion) for lesion in top_candidates}

    def _characterise_lesion(self, lesion: LesionCandidate) -> Finding:
        is_mass = lesion.kind == "mass"
        return Finding(
            kind=lesion.kind,
            center_mm=lesion.center_mm,
            outline_mm=simplify_outline(lesion.outline_mm, 0.1),
            score=float(lesion.score),
            malignancy=lesion.malignancy,
            shape=self.methods[SHAPE_STAGE](lesion) if is_mass else None,
            margin=self.methods[MARGIN_STAGE](lesion) if is_mass else None,
            morphology=None if is_mass else self.methods[MORPHOLOGY_STAGE](lesion),
            calcification_count=None if lesion.members is None else len(lesion.members),
        )

    def _assess_breast(
        self, views: list[ViewContext], opposite: list[ViewContext], findings: dict[LesionCandidate, Finding]
    ) -> BreastAssessment:
        breast = BreastContext(views, {lesion: finding.malignancy for lesion, finding in findings.items()}, opposite)
        failures: dict[BreastStageName, str] = {}
        density, dense_percent = assess_density(breast, failures)
        score = try_stage(lambda: breast.score, failures, "screening")
        has_birads = self.operating_point.is_fitted or self.methods.names["birads"] != "score-bands"
        birads = try_stage(lambda: int(self.methods[BIRADS_STAGE](breast)), failures, "birads") if has_birads else None
        pairs = pair_findings(breast, findings)
        return BreastAssessment(views[0].mammogram.laterality, density, score, birads, pairs, failures, dense_percent)


def assess_anatomy(view: ViewContext) -> ViewAssessment:
    """Return the view's thumbnail, outlines and nipple. If they cannot be found, every finding type has failed."""
    mammogram = view.mammogram
    thumbnail = (view.get_image(THUMBNAIL_MM) * 255).round().astype(np.uint8)
    assessment = ViewAssessment(mammogram.uid, mammogram.laterality, mammogram.projection, mammogram.frame, thumbnail)
    failures: dict[str, str] = {}
    anatomy = try_stage(
        lambda: (view.breast_outline_mm, view.pectoral_outline_mm, locate_landmarks(view)), failures, "anatomy"
    )
    if anatomy is None:
        return replace(assessment, failures=dict.fromkeys(FINDING_TYPES, failures["anatomy"]))
    breast_mm, muscle_mm, landmarks = anatomy
    return replace(
        assessment,
        breast_outline_mm=simplify_outline(breast_mm, 0.4),
        pectoral_outline_mm=None if muscle_mm is None else simplify_outline(muscle_mm, 0.4),
        nipple_mm=landmarks.nipple_mm,
    )


def assess_positioning(assessment: ViewAssessment, view: ViewContext, same_breast: list[ViewContext]) -> ViewAssessment:
    return replace(assessment, positioning=tuple(positioning.find_positioning_faults(view, same_breast)))


def assess_density(breast: BreastContext, failures: dict[BreastStageName, str]) -> tuple[Density | None, float | None]:
    estimate_percent = breast.views[0].methods[DENSE_PERCENT_STAGE]
    return try_stage(lambda: (breast.density, estimate_percent(breast)), failures, "density") or (None, None)


def group_by_laterality(views: Sequence[ViewContext]) -> list[tuple[list[ViewContext], list[ViewContext]]]:
    """Return the views of each breast that has any, right first, with the contralateral views."""
    right, left = ([view for view in views if view.mammogram.laterality == side] for side in "RL")
    return [pair for pair in ((right, left), (left, right)) if pair[0]]


def pair_findings(breast: BreastContext, findings: dict[LesionCandidate, Finding]) -> tuple[FindingPair, ...]:
    return tuple(
        FindingPair(findings[cc], findings[mlo], *locate_pair(cc, mlo)) for cc, mlo in pair_lesions(breast.malignancy)
    )


def _merge_coinciding_findings(
    masses: dict[LesionCandidate, Finding], clusters: dict[LesionCandidate, Finding]
) -> dict[LesionCandidate, Finding]:
    """A mass and a cluster in one position are one lesion, so only the more malignant of them keeps its malignancy."""
    findings = masses | clusters
    for pair in product(masses, clusters):
        weaker, stronger = sorted(pair, key=lambda lesion: lesion.malignancy)
        if pair[0].cancer_score is not None and weaker.overlaps(stronger):
            findings[weaker] = replace(findings[weaker], malignancy=0.0)
    return findings


def _limit_malignancy(finding: Finding, breast: BreastAssessment) -> Finding:
    """A finding that the other projection does not confirm is no more suspicious than its breast."""
    return finding if breast.score is None else replace(finding, malignancy=min(finding.malignancy, breast.score))


def try_stage[Key, Result](stage: Callable[[], Result], failures: dict[Key, str], failure_key: Key) -> Result | None:
    try:
        return stage()
    except CannotAnalyseError as error:
        failures[failure_key] = str(error)
    except Exception as error:  # an exception in one stage must not prevent the report
        log.exception("the stage for %s failed", failure_key)
        failures[failure_key] = f"internal error ({type(error).__name__})"
    return None
