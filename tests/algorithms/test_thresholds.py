"""Thresholds apply only to the methods and models that they were fitted for, and a model directory is validated."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from algorithms.analyser_options import AnalyserOptions
from algorithms.errors import ModelError
from algorithms.loading import create_analyser
from algorithms.methods import PRESETS
from algorithms.models import BUNDLED_MODEL_DIRECTORY, ModelRepository
from algorithms.pipeline import Pipeline
from algorithms.report import UNFITTED_THRESHOLDS_REASON, build_report
from algorithms.training import operating_point
from algorithms.training.run import TrainingRun
from node.datasets import read_cases
from node.images import read_mammogram
from tests.support import dicom, factories
from tests.support.plugins import save_graph

BUNDLED_RECORDS = ModelRepository().records
RECORD_NAME = "operating-point-both-views"
EMPTY_RECORD = {"files": [], "folds": [], "settings": {}, "upstream": {}}


def write_manifest(directory, records):
    directory.mkdir(exist_ok=True)
    (directory / "manifest.json").write_text(json.dumps({"name": "site", "version": "1", "models": records}))
    return directory


def write_site_models(directory, *names, **records):
    """Copy the bundled models in `names` as if the site had trained them: their records differ."""
    write_manifest(directory, {name: BUNDLED_RECORDS[name] | {"folds": [9]} for name in names} | records)
    for name in names:
        for file in BUNDLED_RECORDS[name]["files"]:
            shutil.copyfile(BUNDLED_MODEL_DIRECTORY / file, directory / file)
    return directory


def is_fitted(methods=(), directory=None):
    return create_analyser(AnalyserOptions(tuple(methods), directory)).operating_point.is_fitted


@pytest.fixture
def fit_thresholds(tmp_path, monkeypatch):
    """Return a function that runs the task `thresholds` on 20 breasts with made-up scores."""
    rng = np.random.default_rng(0)
    monkeypatch.setattr(
        Pipeline,
        "assess",
        lambda *_: factories.create_exam_assessment(
            {("L", "CC"): [factories.create_mass(malignancy=rng.uniform(0.2, 0.6))]}
        ),
    )
    rows = [f"{n}{view}.dcm,{n},L,{view},0,1.2.{n}.{len(view)}" for n in range(20) for view in ("CC", "MLO")]
    (tmp_path / "images.csv").write_text("\n".join(["file,patient,laterality,view,cancer,sop_instance_uid", *rows]))

    def run_task(directory, *choices):
        training_run = TrainingRun([], read_cases(tmp_path), directory, directory / "work", choices)
        operating_point.fit_operating_point(training_run)
        return training_run

    return run_task


@pytest.mark.parametrize(
    "choice", [*PRESETS, "shape=none", "margin=none", "morphology=none", "birads=mol-cd", "density=density-knn"]
)
def test_presets_and_descriptive_methods_have_fitted_thresholds(choice):
    assert is_fitted([choice])


@pytest.mark.parametrize(
    "choices",
    [
        ["mass-malignancy=svm"],
        ["cluster-malignancy=detector"],
        ["masses=iris-filter"],
        ["breast=otsu"],
        ["screening=strongest-finding"],
        ["thesis", "density=learned"],
    ],
)
def test_method_that_moves_the_score_has_no_fitted_thresholds(choices):
    assert not is_fitted(choices)


def test_unfitted_thresholds_give_no_routine_and_no_band_until_calibrated():
    assessment, unfitted = factories.create_exam_assessment(), replace(factories.OPERATING_POINT, is_fitted=False)

    report = build_report(assessment, unfitted)

    assert (report.status, report.decision, report.band) == ("partial", "not_assessed", None)
    assert report.reasons == (UNFITTED_THRESHOLDS_REASON,)
    calibrated = build_report(assessment, replace(unfitted, is_calibrated=True))
    assert (calibrated.decision, calibrated.band is None) == ("routine", False)


def test_unfitted_thresholds_give_a_score_but_no_score_based_birads(tmp_path):
    (path,) = dicom.save_datasets([dicom.create_mammogram()], tmp_path)
    (breast,) = Pipeline(["mass-malignancy=detector"]).assess([read_mammogram(path)]).breasts
    assert (breast.score is None, breast.birads, breast.failures) == (False, None, {})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("masses-resnet", {"default": False, "thesis": True, "ga": True}),
        ("lesions", {"default": False, "thesis": True}),
        ("mass-mlp", {"default": True, "thesis": True, "ga": False}),
        ("density", {"default": True, "thesis": True, "ga": True}),
        ("density-knn", {"default": True, "thesis": False, "ga": True}),
    ],
)
def test_site_model_invalidates_the_bundled_thresholds_of_the_chains_that_use_it(tmp_path, name, expected):
    directory = write_site_models(tmp_path, name)
    assert {preset: is_fitted([preset], directory) for preset in expected} == expected


def test_directory_of_the_first_release_loads_stale_and_new_thresholds_make_it_valid(tmp_path, fit_thresholds):
    settings = {"threshold": 0.6, "mark_thresholds": [0.5, 0.3, 0.2, 0.1], "birads_edges": [0.6, 0.7, 0.9]}
    settings["band_edges"] = [decile / 20 for decile in range(1, 10)]
    upstream = {stage: name for stage, name in PRESETS["default"].items() if stage != "clusters"}
    records = {RECORD_NAME: EMPTY_RECORD | {"settings": settings, "upstream": upstream}}
    directory = write_site_models(tmp_path / "site", "masses-resnet", "masses-convnext", **records)
    assert not is_fitted([], directory)

    fit_thresholds(directory)

    assert is_fitted([], directory)


def test_thresholds_are_fitted_for_the_chosen_methods(tmp_path, fit_thresholds):
    fit_thresholds(tmp_path / "site", "mass-malignancy=svm", "selection=pearson")
    assert (is_fitted(["mass-malignancy=svm"], tmp_path / "site"), is_fitted([], tmp_path / "site")) == (True, False)


def test_retrained_network_invalidates_thresholds_unless_they_are_transferred(tmp_path, fit_thresholds):
    previous_run = fit_thresholds(write_site_models(tmp_path / "site", "anatomy"))
    training_run = previous_run.create_all_patients_run(tmp_path / "all")
    training_run.copy_models(previous_run.output_directory)
    assert is_fitted([], tmp_path / "all")
    training_run.save_model("anatomy", upstream={}, graph=(BUNDLED_MODEL_DIRECTORY / "anatomy.onnx").read_bytes())
    assert not is_fitted([], tmp_path / "all")

    operating_point.transfer_operating_points(previous_run, training_run)

    assert is_fitted([], tmp_path / "all")


def test_copy_of_the_bundled_directory_is_valid_and_fitted():
    assert all(is_fitted([preset], BUNDLED_MODEL_DIRECTORY) for preset in PRESETS)


@pytest.mark.parametrize(
    ("records", "expected_text"),
    [
        ({}, "lists no model that a method uses (it lists none)"),
        ({"my-network": EMPTY_RECORD, "seen-images": EMPTY_RECORD}, "(it lists my-network, seen-images)"),
        ({"density": EMPTY_RECORD}, "lists the model density without density.onnx"),
        ({"density": EMPTY_RECORD | {"files": ["density.onnx"]}}, "lists density.onnx, which does not exist"),
        ({"density": EMPTY_RECORD | {"files": ["../density.onnx"]}}, "is malformed: models.density.files.0"),
        ({"density": {}}, "is malformed: models.density.files: Field required"),
        ({RECORD_NAME: EMPTY_RECORD}, f"models.{RECORD_NAME}.settings.threshold"),
        ({RECORD_NAME: EMPTY_RECORD | {"settings": {"threshold": float("nan")}}}, "settings.threshold"),
        ({"score-weights": EMPTY_RECORD}, "is malformed: models.score-weights.settings.mass"),
        (
            {"score-weights": EMPTY_RECORD | {"settings": BUNDLED_RECORDS["score-weights"]["settings"] | {"mass": {}}}},
            "has the mass weights [], expected ['background',",
        ),
        ([], "is malformed: models"),
    ],
)
def test_unusable_manifest_is_refused(tmp_path, records, expected_text):
    with pytest.raises(ModelError, match=re.escape(expected_text)):
        is_fitted([], write_manifest(tmp_path, records))


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\x00\x01", b'{"models": {}}'])
def test_malformed_manifest_is_refused(tmp_path, content):
    (tmp_path / "manifest.json").write_bytes(content)
    with pytest.raises(ModelError, match=r"manifest\.json"):
        is_fitted([], tmp_path)


@pytest.mark.parametrize(
    ("name", "source_name", "role"),
    [("anatomy", "contour", "inputs"), ("anatomy", "masses-resnet", "outputs"), ("mass-svm", "mass-mlp", "inputs")],
)
def test_graph_of_another_model_is_refused(tmp_path, name, source_name, role):
    directory = write_site_models(tmp_path, name)
    shutil.copyfile(BUNDLED_MODEL_DIRECTORY / f"{source_name}.onnx", directory / f"{name}.onnx")
    with pytest.raises(ModelError, match=rf"{name}\.onnx has the {role} .*, expected"):
        is_fitted([], directory)


def test_classifier_with_its_own_feature_selection_is_accepted(tmp_path):
    record = BUNDLED_RECORDS["mass-mlp"] | {"files": ["mass-svm.onnx"]}
    shutil.copyfile(BUNDLED_MODEL_DIRECTORY / "mass-mlp.onnx", tmp_path / "mass-svm.onnx")
    assert is_fitted([], write_manifest(tmp_path, {"mass-svm": record}))


def test_fixed_size_or_corrupt_graph_is_refused(tmp_path):
    directory = write_site_models(tmp_path, "anatomy")
    node = helper.make_node("Concat", ["x", "x"], ["y"], axis=1)
    save_graph(directory / "anatomy.onnx", [node], {"x": [1, 1, 64, 64]}, {"y": [1, 2, 64, 64]})
    with pytest.raises(ModelError, match=re.escape("expected tensor(float) [any, 1, any, any]")):
        is_fitted([], directory)
    (directory / "anatomy.onnx").write_bytes(b"truncated")
    with pytest.raises(ModelError, match="cannot be loaded"):
        is_fitted([], directory)


def test_execution_provider_changes_the_fingerprint_only_if_it_is_not_the_cpu():
    providers = ("CPUExecutionProvider", "CUDAExecutionProvider")
    cpu, cuda = (Pipeline(execution_provider=provider).provenance for provider in providers)
    assert Pipeline().provenance == cpu != cuda


def test_unavailable_execution_provider_is_an_error():
    with pytest.raises(ModelError, match=r"'AbsentExecutionProvider' is not available: .*CPUExecutionProvider"):
        Pipeline(execution_provider="AbsentExecutionProvider").load_models()


def test_execution_provider_that_falls_back_to_the_cpu_is_an_error(monkeypatch):
    """ONNX Runtime lists a provider whose libraries are missing, and then creates a CPU session."""
    create_session = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda path, *_, **__: create_session(path, providers=["CPUExecutionProvider"])
    )
    with pytest.raises(ModelError, match="CUDAExecutionProvider did not start"):
        Pipeline(execution_provider="CUDAExecutionProvider").load_models()
