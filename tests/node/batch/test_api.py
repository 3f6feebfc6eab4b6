import copy
import tempfile

import cv2
import numpy as np
import pytest
from pydicom import Dataset, dcmread, uid

import node
from tests.support import dicom, pixel_encodings
from tests.support.plugins import write_onnx_plugin
from tests.support.priors import create_prior_exam, create_textured_exam


@pytest.fixture
def analyse(tmp_path):
    plugin = write_onnx_plugin(tmp_path / "plugin", level=0.65)
    return lambda sources, **options: node.analyse(sources, plugin=plugin, workers=0, **options)


def test_datasets_give_the_result_of_their_files_and_are_not_modified(analyse, tmp_path, monkeypatch):
    datasets = dicom.create_exam(mass_at=(0.45, 0.55))
    paths = dicom.save_datasets(copy.deepcopy(datasets), tmp_path / "in")
    (expected,) = analyse(paths)
    del datasets[0].file_meta
    datasets[1] = dcmread(pixel_encodings.write_dataset(datasets[1], tmp_path / "jls", uid.JPEGLSLossless))
    datasets[2] = dcmread(paths[2], defer_size=1000)
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))

    (actual,) = analyse(source for source in [*datasets[:3], paths[3]])

    assert actual.decision == "suspicious"
    assert actual.as_json() == expected.as_json()
    assert list(actual.paths.values()) == [paths[3]]
    assert not hasattr(datasets[0], "file_meta")
    assert list(temporary_directory.iterdir()) == []


def test_priors_give_each_finding_its_change_and_get_no_result(analyse, tmp_path):
    dicom.save_datasets(create_prior_exam(create_textured_exam(0)[1:2]), tmp_path / "old")
    (exam,) = analyse(create_textured_exam(13)[1], priors=str(tmp_path / "old"))
    assert exam.as_json()["prior"]["study_date"] == "2024-03-01"
    assert exam.views[0].marks[0].finding.comparison.change == "new"
    with pytest.raises(FileNotFoundError):
        analyse(dicom.create_mammogram(), priors=tmp_path / "missing")


def test_single_dataset_from_json_is_analysed(analyse):
    (exam,) = analyse(Dataset.from_json(dicom.create_mammogram().to_json()))
    assert (exam.status, len(exam.views)) == ("partial", 1)


def test_dataset_without_pixels_is_not_analysed(analyse):
    (exam,) = analyse(dicom.create_mammogram(PixelData=None))
    assert exam.status == "not_analysed"


def test_compressed_dataset_without_a_transfer_syntax_is_refused(analyse, tmp_path):
    dataset = dcmread(pixel_encodings.write_dataset(dicom.create_mammogram(), tmp_path / "jls", uid.JPEGLSLossless))
    del dataset.file_meta
    with pytest.raises(ValueError, match="TransferSyntaxUID"):
        analyse(dataset)


def test_datasets_are_refused_with_a_scheduler(analyse):
    with pytest.raises(ValueError, match="pass paths"):
        analyse(dicom.create_mammogram(), scheduler="tcp://127.0.0.1:1")


def test_results_display_as_images_with_escaped_captions(analyse):
    results = analyse(dicom.create_exam(AccessionNumber="<b>1"))

    image = cv2.imdecode(np.frombuffer(results[0]._repr_png_(), np.uint8), cv2.IMREAD_COLOR)
    assert min(image.shape[:2]) > 300 and image.std() > 10
    page = results._repr_html_()
    assert (page.count('src="data:image/png;base64,'), "&lt;b&gt;1" in page) == (1, True)
