"""Volumes with synthetic 2D images and a prior, routed through Orthanc to a node with the shipped models, and back."""

import json
import subprocess
import sys
from datetime import date

import highdicom
import numpy as np
import pytest
from pydicom import uid

from node.demo.phantom import MASS_CENTERS_MM
from node.demo.tomosynthesis import DEMO_FOCAL_INDICES, create_tomosynthesis_exam
from sr_templates.catalogue import OBJECT_NAMES, SOP_CLASSES
from tests.support import dicom, requirements, volumes
from tests.support.node_process import NodeProcess
from tests.support.peers import Orthanc
from tests.support.priors import create_prior_exam
from tests.support.rendered_objects import find_items

PIXEL_MM = 0.2


@pytest.mark.slow
def test_marks_come_back_from_orthanc_on_the_right_frame_and_pixel(tmp_path):
    images = list(create_tomosynthesis_exam(pixel_mm=PIXEL_MM, slice_count=24))
    left_cc = images[2]
    paths = dicom.save_datasets([image for image in images if image is not left_cc], tmp_path / "exam")
    paths.append(volumes.write_volume(left_cc, tmp_path / "exam" / "compressed.dcm", uid.JPEGLSLossless))
    planar = [image for image in images if "NumberOfFrames" not in image]
    prior = create_prior_exam(planar, StudyDate=f"{date.today().year - 2}0101")
    unused = [
        *create_prior_exam(planar[:1], StudyDate=f"{date.today().year - 3}0101"),
        *create_prior_exam(planar[:1], StudyDate=f"{date.today().year - 1}0101", PatientBirthDate="19300101"),
    ]
    paths += dicom.save_datasets([*prior, *unused], tmp_path / "exam")
    with Orthanc(tmp_path / "orthanc") as orthanc:
        settings = {"destinations": [orthanc.get_destination(objects=OBJECT_NAMES)], "exams": {"settle_seconds": 15}}
        with NodeProcess(tmp_path / "node", priors={"source": "orthanc"}, **settings) as node:
            orthanc.register_modality("MAMMOCAD", node.port)
            orthanc.upload_files(*paths)
            studies = orthanc.find_resources("Study", StudyInstanceUID=left_cc.StudyInstanceUID)
            orthanc.http.post("/modalities/MAMMOCAD/store", json=studies).raise_for_status()
            exam = node.wait_for_exam(left_cc.StudyInstanceUID, "delivered", timeout_seconds=900)
            assert [(row["study_uid"], row["state"]) for row in node.list_exams()[:-1]] == [
                (prior[0].StudyInstanceUID, "ignored")
            ]
            (result,) = (json.loads(path.read_bytes()) for path in node.data_dir.rglob("result.json"))
        results = [
            dataset for modality in ("SR", "SEG", "PR", "OT") for dataset in orthanc.read_datasets(Modality=modality)
        ]
    assert (exam["images"], exam["status"], exam["decision"]) == (8, "partial", "suspicious")
    assert {dataset.SOPClassUID for dataset in results} == set(SOP_CLASSES.values())

    assert result["prior"]["study_uid"] == prior[0].StudyInstanceUID
    changes = {finding["change"] for image in result["images"] for finding in image["findings"] if finding["shown"]}
    assert changes - {None} == {"stable"}

    marks = [
        (image["image_type"], finding["number"])
        for image in result["images"]
        for finding in image["findings"]
        if finding["shown"] and finding["kind"] == "mass" and (image["laterality"], image["view"]) == ("L", "CC")
    ]
    assert any(("tomosynthesis", number) in marks for image_type, number in marks if image_type == "synthetic_2d")

    frame_number, (x, y) = DEMO_FOCAL_INDICES["CC"] + 1, np.divide(MASS_CENTERS_MM["L", "CC"], PIXEL_MM)

    def get_objects(name):
        return [dataset for dataset in results if dataset.SOPClassUID == SOP_CLASSES[name]]

    def is_mass_outline(reference, points):
        is_on_frame = reference.get("ReferencedFrameNumber") == frame_number
        is_on_pixel = np.linalg.norm(np.reshape(points, (-1, 2)).mean(axis=0) - (x, y)) < 5 / PIXEL_MM
        return reference.ReferencedSOPInstanceUID == left_cc.SOPInstanceUID and is_on_frame and is_on_pixel

    (cad_sr,) = get_objects("cad_sr")
    library = [entry.ReferencedSOPSequence[0] for entry in cad_sr.ContentSequence[1].ContentSequence]
    assert any(
        is_mass_outline(library[item.ContentSequence[0].ReferencedContentItemIdentifier[2] - 1], item.GraphicData)
        for item in find_items(cad_sr, "111041")
    )
    assert "111153" in [item.ConceptCodeSequence[0].CodeValue for item in find_items(cad_sr, "111016")]
    report = highdicom.sr.ComprehensiveSR.from_dataset(*get_objects("measurement_sr"))
    assert any(
        is_mass_outline(group.roi.ContentSequence[0].ReferencedSOPSequence[0], group.roi.value)
        for group in report.content.get_planar_roi_measurement_groups()
    )
    assert any(
        is_mass_outline(annotation.ReferencedImageSequence[0], annotation.GraphicObjectSequence[0].GraphicData)
        for state in get_objects("gsps")
        for annotation in state.GraphicAnnotationSequence[1:]
    )
    (segmentation,) = (
        highdicom.seg.Segmentation.from_dataset(dataset)
        for dataset in get_objects("seg")
        if dataset.SourceImageSequence[0].ReferencedSOPInstanceUID == left_cc.SOPInstanceUID
    )
    masks = segmentation.get_pixels_by_source_frame(
        left_cc.SOPInstanceUID, [frame_number, 24], assert_missing_frames_are_empty=True
    )
    segmentation._db_con.close()
    assert masks[:, int(y), int(x)].any(axis=1).tolist() == [True, False]

    command = [sys.executable, requirements.require_test_data("tools/validate.py"), "--images", tmp_path / "exam"]
    command += dicom.save_datasets(results, tmp_path / "results")
    validation = subprocess.run(command, capture_output=True, text=True, check=False)
    # The validator expects every referenced image in the report's own study, which a prior's evidence cannot be.
    *problems, summary = validation.stdout.splitlines()
    assert summary == f"{len(results)} objects, {len(prior)} problems", validation.stdout + validation.stderr
    assert all(f"but {prior[0].StudyInstanceUID!r} in referenced instance" in problem for problem in problems)
