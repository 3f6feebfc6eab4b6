import csv
import json
import os

import pytest
from pydicom import dcmread, uid
from typer.testing import CliRunner

import node
from node.batch import executors, runner
from node.cli import app
from node.runtime.retry import DECODER_CRASH_REASON
from sr_templates.catalogue import SOP_CLASSES
from tests.support import dicom
from tests.support.cluster import run_dask_cluster
from tests.support.fault_injection import get_fault_environment
from tests.support.peers import allocate_port
from tests.support.stubs import StubPipeline

MASS_POSITION = (0.45, 0.55)


@pytest.fixture
def stub_pipeline(monkeypatch):
    monkeypatch.setattr(runner, "create_analyser", StubPipeline)
    runner.get_cached_analyser.cache_clear()


@pytest.fixture
def in_process_executor(stub_pipeline, monkeypatch):
    monkeypatch.setattr(executors, "IsolatedProcessExecutor", lambda _: executors.ThreadPoolExecutor(1))


@pytest.fixture
def fault_injecting_workers(stub_pipeline, monkeypatch, tmp_path):
    for name, value in get_fault_environment(tmp_path, command="analyse").items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def run_analyse(tmp_path):
    def run_command(*options, output_name="out", paths=("in",), exit_code=0):
        arguments = [
            "analyse",
            *(str(tmp_path / path) for path in paths),
            "--out",
            str(tmp_path / output_name),
            *options,
        ]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run_command


def read_summary(directory):
    with (directory / "summary.csv").open(newline="") as file:
        return {row["accession"]: row for row in csv.DictReader(file)}


def read_results(directory):
    return {path.parent.name: json.loads(path.read_text()) for path in directory.glob("*/result.json")}


def test_each_study_gets_result_json_objects_and_overview(in_process_executor, run_analyse, tmp_path):
    suspicious, normal = dicom.create_exam(1, mass_at=MASS_POSITION), dicom.create_exam(2)
    dose_report = dicom.create_mammogram(SOPClassUID=uid.XRayRadiationDoseSRStorage, Modality="SR")
    for path in dicom.save_datasets([*suspicious[:3], *normal, dose_report], tmp_path / "in"):
        path.rename(path.with_suffix(""))
    dicom.save_datasets(suspicious[3:], tmp_path / "in/deeper")
    (tmp_path / "in/notes.txt").write_text("not an image")

    command_result = run_analyse()

    directory = tmp_path / "out" / suspicious[0].StudyInstanceUID
    assert json.loads((directory / "result.json").read_text())["decision"] == "suspicious"
    classes = sorted(dcmread(path).SOPClassUID for path in directory.glob("*.dcm"))
    assert classes == [SOP_CLASSES["seg"]] * 2 + [SOP_CLASSES["cad_sr"]]
    assert (directory / "overview.png").read_bytes().startswith(b"\x89PNG")
    rows = read_summary(tmp_path / "out")
    assert (rows["A1"]["left_score"], rows["A1"]["folder"], rows["A2"]["decision"]) == (
        "0.9",
        directory.name,
        "routine",
    )
    assert "2 exams: 2 analysed; 1 routine, 1 suspicious" in command_result.stdout
    assert "14 mm mass" in command_result.stdout
    lines = command_result.stdout.splitlines()
    assert {line.partition(":")[0] for line in lines if line[:1].isalpha()} == {"A1", "A2", "Summary"}
    assert f"  Results: {directory}" in lines
    assert "1 file: not DICOM" in command_result.stderr
    assert "1 DICOM object: not mammograms" in command_result.stderr


def test_second_run_analyses_only_new_changed_or_corrupt_studies(in_process_executor, run_analyse, tmp_path):
    exams = [dicom.create_exam(seed) for seed in range(4)]
    for seed, exam in enumerate(exams[:3]):
        dicom.save_datasets(exam[: 4 - (seed == 1)], tmp_path / f"in/{seed}")
    run_analyse("--objects", "none")
    untouched, _, lost, _ = (tmp_path / "out" / exam[0].StudyInstanceUID / "result.json" for exam in exams)
    written_at = untouched.stat().st_mtime_ns
    dicom.save_datasets(exams[1][3:], tmp_path / "in/1")
    dicom.save_datasets(exams[3], tmp_path / "in/3")
    lost.write_text("")

    command_result = run_analyse("--objects", "none")

    assert "1 already done" in command_result.stdout
    assert untouched.stat().st_mtime_ns == written_at
    assert [result["status"] for result in read_results(tmp_path / "out").values()] == ["analysed"] * 4
    assert len(read_summary(tmp_path / "out")) == 4


def test_changed_options_replace_only_result_files(in_process_executor, run_analyse, tmp_path):
    exam = dicom.create_exam(mass_at=MASS_POSITION)
    directory = tmp_path / "in" / exam[0].StudyInstanceUID
    images = dicom.save_datasets(exam, directory)
    run_analyse("--objects", "GSPS, cad_sr", output_name="in")
    assert len(list(directory.glob("gsps*.dcm"))) == 4
    run_analyse("--objects", "none", output_name="in")
    assert set(directory.glob("[!.]*")) == {*images, directory / "result.json"}


def test_header_values_cannot_inject_paths_or_formulas(in_process_executor, run_analyse, tmp_path):
    dicom.save_datasets(dicom.create_exam(StudyInstanceUID="../escaped", AccessionNumber="=1+1"), tmp_path / "in")
    dicom.save_datasets(
        [dicom.update_attributes(image, StudyInstanceUID=None) for image in dicom.create_exam(1)], tmp_path / "in"
    )
    run_analyse()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
    assert {accession: row["status"] for accession, row in read_summary(tmp_path / "out").items()} == {
        "'=1+1": "analysed",
        "A1": "analysed",
    }


def test_each_patient_of_a_mixed_study_gets_a_report(in_process_executor, run_analyse, tmp_path):
    exam = dicom.create_exam()
    exam[0].PatientID = "Q"
    dicom.save_datasets(exam, tmp_path / "in")
    run_analyse()
    assert sorted(dcmread(path).PatientID for path in (tmp_path / "out").rglob("cad_sr.dcm")) == ["P0", "Q"]


def test_linked_and_repeated_paths_are_deduplicated(in_process_executor, run_analyse, tmp_path):
    paths = dicom.save_datasets(dicom.create_exam(), tmp_path / "in")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    (tmp_path / "in/link").symlink_to(paths[0])
    (tmp_path / "in/broken").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "in/pipe")
    command_result = run_analyse("--objects", "none", paths=["in", paths[0]])
    assert read_summary(tmp_path / "out")["A0"]["images_analysed"] == "4"
    assert "broken' was not read" in command_result.stderr


@pytest.mark.parametrize(
    ("options", "paths", "exit_code", "message"),
    [
        ([], ["missing"], 2, "missing does not exist"),
        ([], ["in"], 1, "no DICOM file"),
        (["--objects", "pdf"], ["in"], 2, "not 'pdf'"),
        (["--method", "masses=magic"], ["in"], 2, "not 'magic'"),
        (["--models", "nowhere"], ["in"], 2, "has no manifest.json"),
        (["--workers", "2", "--scheduler", "127.0.0.1:1"], ["in"], 2, "cannot be combined with"),
    ],
)
def test_invalid_arguments_give_one_line_error(run_analyse, tmp_path, monkeypatch, options, paths, exit_code, message):
    monkeypatch.setattr(executors, "IsolatedProcessExecutor", lambda _: executors.ThreadPoolExecutor(1))
    (tmp_path / "in").mkdir()
    (line,) = run_analyse(*options, paths=paths, exit_code=exit_code).stderr.splitlines()
    assert message in line


def test_unreachable_scheduler_error_names_its_address(run_analyse, monkeypatch):
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_SECONDS", 1)
    address = f"tcp://127.0.0.1:{allocate_port()}"
    assert f"no Dask scheduler is reachable at {address}" in run_analyse("--scheduler", address, exit_code=1).stderr


@pytest.mark.slow
def test_worker_crash_affects_only_its_image_or_exam(fault_injecting_workers, run_analyse, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_DECODING_SECONDS", "4")
    undecodable = dicom.create_exam(1)
    undecodable[0].ImageComments, undecodable[3].ImageComments = "crash", "hang"
    failing = [*dicom.create_exam(2, AccessionNumber="CRASH"), *dicom.create_exam(3, AccessionNumber="RAISE")]
    dicom.save_datasets([*dicom.create_exam(), *undecodable, *failing], tmp_path / "in")

    run_analyse("--objects", "none", "--workers", "1")

    rows = read_summary(tmp_path / "out")
    assert rows["A0"]["status"] == "analysed"
    assert (rows["A1"]["images_analysed"], rows["A1"]["reasons"].count(DECODER_CRASH_REASON)) == ("2", 2)
    for accession, reason in ("CRASH", "the analysis crashed"), ("RAISE", "the analysis failed (ValueError)"):
        assert rows[accession]["status"] == "not_analysed"
        assert reason in rows[accession]["reasons"]
        assert not (tmp_path / "out" / rows[accession]["folder"] / ".receipt.json").exists()


@pytest.mark.slow
def test_cluster_results_equal_local_results_after_a_worker_crash(fault_injecting_workers, run_analyse, tmp_path):
    exams = [dicom.create_exam(seed, mass_at=MASS_POSITION if seed % 2 else None) for seed in range(6)]
    exams[2][1].ImageComments = "kill once"
    dicom.save_datasets([image for exam in exams for image in exam], tmp_path / "in")
    with run_dask_cluster(tmp_path) as (address, processes):
        run_analyse("--objects", "none", "--scheduler", address, output_name="cluster")
        assert sorted(process.poll() or 0 for process in processes) == [-9, 0, 0]
    run_analyse("--objects", "none", "--workers", "2", output_name="local")
    assert read_summary(tmp_path / "cluster") == read_summary(tmp_path / "local")
    assert read_results(tmp_path / "cluster") == read_results(tmp_path / "local")
    assert [result["status"] for result in read_results(tmp_path / "cluster").values()] == ["analysed"] * 6


@pytest.mark.slow
def test_python_api_returns_the_command_results_as_typed_values(run_analyse, tmp_path):
    runner.get_cached_analyser.cache_clear()
    paths = dicom.save_datasets(dicom.create_exam(mass_at=MASS_POSITION), tmp_path / "in")
    run_analyse("--objects", "none", "--workers", "1")

    (exam,) = node.analyse(str(tmp_path / "in"), workers=0)

    assert isinstance(exam, node.ExamResult)
    assert (exam.status, exam.accession, list(exam.paths.values())) == ("analysed", "A0", paths)
    assert exam.as_json() == read_results(tmp_path / "out")[exam.study_uid]
    with pytest.raises(FileNotFoundError):
        node.analyse([tmp_path / "missing"], workers=0)
