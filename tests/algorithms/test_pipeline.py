import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from algorithms.calcifications import learned_clusters
from algorithms.diagnosis import learned_density
from algorithms.masses import learned
from algorithms.pipeline import Pipeline
from algorithms.report import build_report
from algorithms.view import LesionCandidate
from node.demo.phantom import CLUSTER_CENTERS_MM, MASS_CENTERS_MM, create_synthetic_exam
from node.images import read_mammogram
from tests.support.dicom import save_datasets

PIPELINE = Pipeline()


@pytest.fixture(scope="module")
def mammograms(tmp_path_factory):
    return [read_mammogram(path) for path in save_datasets(create_synthetic_exam(), tmp_path_factory.mktemp("exam"))]


def analyse_mammograms(mammograms):
    return build_report(PIPELINE.assess(mammograms), PIPELINE.operating_point)


def test_the_defaults_find_outline_and_pair_the_phantoms_mass(mammograms):
    report = analyse_mammograms(mammograms)

    assert (report.status, report.decision) == ("analysed", "suspicious")
    pairs = [pair for breast in report.breasts for pair in breast.pairs if pair.cc.kind == "mass"]
    best_pair = max(pairs, key=lambda pair: pair.cc.malignancy)
    assert best_pair.cc.center_mm == pytest.approx(MASS_CENTERS_MM["L", "CC"], abs=4)
    assert best_pair.mlo.center_mm == pytest.approx(MASS_CENTERS_MM["L", "MLO"], abs=4)
    assert [marked.view.pectoral_outline_mm is not None for marked in report.views] == [
        marked.view.projection == "MLO" for marked in report.views
    ]


def test_the_phantoms_cluster_is_found_with_its_calcifications(mammograms):
    for view in PIPELINE.assess(mammograms).views:
        if center_mm := CLUSTER_CENTERS_MM.get((view.laterality, view.projection)):
            cluster = max((item for item in view.findings if item.kind != "mass"), key=lambda item: item.score)
            assert cluster.center_mm == pytest.approx(center_mm, abs=4)
            assert cluster.score > 0.5 and cluster.calcification_count >= 5


def test_no_finding_is_more_suspicious_than_its_breast(mammograms):
    healthy_cc = next(view for view in mammograms if (view.laterality, view.projection) == ("R", "CC"))
    cancer_mlo = next(view for view in mammograms if (view.laterality, view.projection) == ("L", "MLO"))
    alone = PIPELINE.assess([cancer_mlo])
    both = PIPELINE.assess([replace(healthy_cc, laterality="L"), cancer_mlo])
    assert both.views[1].findings[0].malignancy == both.score < alone.views[0].findings[0].malignancy


def test_a_mass_with_calcifications_is_one_lesion(mammograms, monkeypatch):
    def create_detector(kind, *candidates):
        return lambda view: [
            LesionCandidate(view, kind, center_mm, (20, 20), 0.9, cancer_score)
            for center_mm, cancer_score in candidates
        ]

    monkeypatch.setattr(learned, "find_masses", create_detector("mass", ((40, 100), 0.9)))
    clusters = create_detector("calcification_cluster", ((44, 102), 0.8), ((40, 130), 0.7))
    monkeypatch.setattr(learned_clusters, "find_clusters", clusters)
    pipeline = Pipeline(["mass-malignancy=detector", "cluster-malignancy=detector"])
    findings = pipeline.assess(mammograms[:1]).views[0].findings
    assert [finding.center_mm for finding in findings] == [(40, 100), (40, 130), (44, 102)]
    assert [finding.malignancy for finding in findings] == pytest.approx([0.9, 0.7, 0])


def test_the_dense_percentage_rises_with_the_category(mammograms, monkeypatch):
    breasts = []
    for rating in (0.2, 1.0, 2.0, 2.8):
        monkeypatch.setattr(learned_density, "infer_rating", lambda view, rating=rating: rating)
        breasts += PIPELINE.assess(mammograms[:1]).breasts
    assert [breast.density for breast in breasts] == list("abcd")
    assert np.all(np.diff([0, *(breast.dense_percent for breast in breasts), 100]) > 0)


def test_density_includes_the_opposite_breast(mammograms, monkeypatch):
    monkeypatch.setattr(learned_density, "infer_rating", lambda view: {"R": 1.2, "L": 2.0}[view.mammogram.laterality])
    assert [breast.density for breast in PIPELINE.assess(mammograms[1:3]).breasts] == ["c", "c"]


def test_a_failed_stage_is_reported_and_the_others_still_run(mammograms, monkeypatch):
    monkeypatch.setattr(learned, "find_masses", lambda view: 1 / 0)

    report = analyse_mammograms(mammograms)

    assert report.status == "partial"
    assert report.decision != "routine"
    assert "L-CC not searched for masses: internal error (ZeroDivisionError)" in report.reasons
    assert all(len(marked.view.calcifications) for marked in report.views)


def test_coarse_pixels_are_not_reported_as_free_of_calcifications(mammograms):
    def downsample_mammogram(mammogram):
        pixels = mammogram.pixels[::3, ::3].copy()
        frame = replace(mammogram.frame, stored_shape=pixels.shape, stored_spacing_mm=(0.3, 0.3))
        return replace(mammogram, pixels=pixels, frame=frame)

    report = analyse_mammograms(map(downsample_mammogram, mammograms))

    assert report.status == "partial"
    assert "R-CC not searched for calcifications: pixels of 0.30 mm are over the 0.25 mm limit" in report.reasons


def test_a_black_image_gets_no_score(mammograms):
    assessment = PIPELINE.assess([replace(mammograms[0], pixels=np.zeros_like(mammograms[0].pixels))])
    assert assessment.score is None
    assert set(assessment.views[0].failures) == {"mass", "calcification_cluster"}


def test_pixels_are_freed_without_waiting_for_the_garbage_collector(mammograms):
    mammogram = replace(mammograms[0])
    reference = weakref.ref(mammogram)
    gc.disable()
    try:
        PIPELINE.assess([mammogram])
        del mammogram
        assert reference() is None
    finally:
        gc.enable()


def test_the_fingerprint_depends_on_the_methods():
    fingerprints = [Pipeline(methods).provenance.fingerprint for methods in ([], ["default"], ["contour=captor"])]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
