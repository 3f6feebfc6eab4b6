import json
import shutil
from itertools import product

import numpy as np
import pytest
from typer.testing import CliRunner

import node
from algorithms.models import ModelRepository
from node.cli import app
from node.datasets import read_cases
from node.evaluation.api import select_cases
from node.images import UnreadableFileError, read_header
from node.images.sidecar import get_sidecar_path
from tests.support import dicom, plugins
from tests.support.public_datasets import save_dataset, write_cbis_image, write_rsna_image

RSNA_HEADER = "site_id,patient_id,image_id,laterality,view,age,cancer,BIRADS,implant,density,machine_id\n"
CBIS_HEADER = (
    "patient_id,{},left or right breast,image view,abnormality id,abnormality type,{},assessment,pathology,"
    "image file path,cropped image file path,ROI mask file path\n"
)


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def import_cases(source, directory, *options):
    result = run_command("import", source, directory / source, "--out", directory / "labelled", *options)
    assert result.exit_code == 0, result.output
    return read_cases(directory / "labelled"), result.stderr


def write_rsna(directory):
    rows = []
    for patient in (1, 2):
        for image, view in enumerate(("CC", "MLO")):
            write_rsna_image(directory, patient, image, "L", view, mass_at=(0.45, 0.55) if patient == 1 else None)
            rows.append(f"2,{patient},{image},L,{view},61,{int(patient == 1)},0,0,{'C' * (patient == 1)},29\n")
    (directory / "train.csv").write_text(RSNA_HEADER + "".join(rows))


def write_cmmd(directory):
    for index, dataset in enumerate(dicom.create_exam(5, PatientID="D1-0001")):
        save_dataset(dataset, directory / f"manifest-1/CMMD/D1-0001/study/series/1-{index}.dcm")
    (directory / "CMMD_clinicaldata_revision.csv").write_text(
        "ID1,LeftRight,abnormality,classification\nD1-0001,R,both,Malignant\nD1-0002,L,mass,Benign\n"
    )


def append_text(path, text):
    path.write_text(path.read_text() + text)


def test_rsna_images_are_linked_unchanged_and_load_with_view_and_spacing(tmp_path):
    write_rsna(tmp_path / "rsna")
    path = write_rsna_image(tmp_path / "rsna", 3, 7, "R", "MLO", shape=(2776, 200))
    append_text(tmp_path / "rsna/train.csv", "2,3,7,R,MLO,50,0,,1,,21\n")
    content = path.read_bytes()

    cases, notes = import_cases("rsna", tmp_path)

    assert [(case.patient, case.projection, case.cancer, case.density, case.birads) for case in cases[1:3]] == [
        ("1", "MLO", True, "c", None),
        ("2", "CC", False, None, None),
    ]
    link, mammogram = tmp_path / "labelled" / cases[-1].file, cases[-1].load()
    assert (link.readlink(), path.read_bytes()) == (path, content)
    assert (mammogram.laterality, mammogram.projection, mammogram.uid) == ("R", "MLO", cases[-1].uid)
    assert mammogram.frame.stored_spacing_mm == (0.085, 0.085)
    assert read_header(link).device.model == "RSNA machine 21"
    assert "Unknown detector: pixel spacing estimated from a field of 260 mm: 4" in notes


@pytest.mark.slow
def test_imported_rsna_can_be_analysed_and_evaluated(tmp_path):
    write_rsna(tmp_path / "rsna")
    import_cases("rsna", tmp_path)
    plugins.write_python_plugin(tmp_path / "plugin", "return {view: Prediction(0.5) for view in views}")
    arguments = "analyse", tmp_path / "labelled", "--plugin", tmp_path / "plugin", "--out", tmp_path / "results"

    result = run_command(*arguments, "--workers", 1)

    assert (result.exit_code, "Skipped 2 files" in result.stderr) == (0, True)  # the tables, but no sidecar
    documents = [json.loads(path.read_text()) for path in tmp_path.glob("results/*/result.json")]
    assert [[(image["view"], image["skipped"]) for image in document["images"]] for document in documents] == [
        [("CC", None), ("MLO", None)]
    ] * 2
    assert len(list(tmp_path.glob("results/*/cad_sr.dcm"))) == 2
    evaluation = node.evaluate(tmp_path / "labelled", plugin=tmp_path / "plugin", workers=0)
    assert evaluation.as_json()["rsna.cancer_auc"] == 0.5
    assert not evaluation.warnings


def test_unseen_excludes_the_imported_patients_that_the_bundled_models_know_under_other_uids(tmp_path):
    training_patient, other_patient = 10130, 1
    for patient in (training_patient, other_patient):
        write_rsna_image(tmp_path / "rsna", patient, 1, "L", "CC")
    rows = "".join(f"2,{patient},1,L,CC,61,0,0,0,B,29\n" for patient in (training_patient, other_patient))
    (tmp_path / "rsna/train.csv").write_text(RSNA_HEADER + rows)
    import_cases("rsna", tmp_path)

    selection = select_cases(tmp_path / "labelled", [], None, ModelRepository(), only_unseen=True)

    assert selection.training_patients == {f"rsna/{training_patient}"}
    assert [case.patient for case in selection.cases] == [str(other_patient)]


def test_train_fits_a_model_on_an_import_and_records_its_training_patients(tmp_path):
    rows = []
    for patient, (image, view) in product(range(1, 12), enumerate(("CC", "MLO"))):
        write_rsna_image(tmp_path / "rsna", patient, image, "L", view, shape=(200, 160))
        rows.append(f"2,{patient},{image},L,{view},61,0,0,0,{'BC'[patient % 2]},29\n")
    (tmp_path / "rsna/train.csv").write_text(RSNA_HEADER + "".join(rows))
    cases, _ = import_cases("rsna", tmp_path)
    (tmp_path / "held.txt").write_text("rsna/11\n")
    options = "--only", "density-knn", "--hold-out", tmp_path / "held.txt"

    result = run_command("train", tmp_path / "labelled", "--out", tmp_path / "models", *options)

    assert result.exit_code == 0, result.output
    models = ModelRepository(tmp_path / "models")
    assert models.find_file("density-knn.npz").parent == tmp_path / "models"
    assert len(models.load_arrays("density-knn")["samples"]) == 10  # one sample for each training breast
    assert {case.patient for case in cases if not models.is_training_image(case.uid)} == {"11"}


@pytest.mark.parametrize(
    ("laterality", "view", "has_file", "reason"),
    [
        ("L", "CC", False, "the download lacks the file: 1, such as rsna/3/7.dcm"),
        ("R", "CC", True, "the table and the file disagree on the side: 1"),
        ("L", "AT", True, "the header gives no usable view: 1"),
    ],
)
def test_unusable_image_is_skipped_with_its_reason(tmp_path, laterality, view, has_file, reason):
    write_rsna(tmp_path / "rsna")
    if has_file:
        write_rsna_image(tmp_path / "rsna", 3, 7, "L", "CC")
    append_text(tmp_path / "rsna/train.csv", f"2,3,7,{laterality},{view},50,0,,0,,21\n")
    cases, notes = import_cases("rsna", tmp_path)
    assert (len(cases), reason in notes) == (4, True)
    assert not (tmp_path / "labelled/rsna/3").exists()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("rsna/train.csv", RSNA_HEADER + "2,../1,0,L,CC,61,0,0,0,,29\n", "line 2: patient_id must be"),
        ("rsna/train.csv", RSNA_HEADER + "2,9,0,L,CC,61,0,0,0,,29\n", "contains no usable DICOM image of rsna"),
        ("rsna/train.csv", None, "contains no train.csv"),
        ("labelled/images.csv", "file,patient,laterality,view\na,1,L,CC\n", "was not written by `mammocad import`"),
    ],
)
def test_refused_import_changes_nothing(tmp_path, file, content, message):
    write_rsna(tmp_path / "rsna")
    (tmp_path / "labelled").mkdir()
    (tmp_path / file).write_text(content) if content else (tmp_path / file).unlink()
    expected = {path: path.read_bytes() for path in (tmp_path / "labelled").iterdir()}
    result = run_command("import", "rsna", tmp_path / "rsna", "--out", tmp_path / "labelled")
    assert (result.exit_code, message in result.stderr) == (1, True)
    assert {path: path.read_bytes() for path in (tmp_path / "labelled").iterdir()} == expected


def test_cmmd_labels_only_the_biopsied_breast(tmp_path):
    write_cmmd(tmp_path / "cmmd")
    cases, notes = import_cases("cmmd", tmp_path)
    assert {(case.laterality, case.projection, case.cancer, case.has_calcifications) for case in cases} == {
        *(("R", view, True, True) for view in ("CC", "MLO")),
        *(("L", view, None, None) for view in ("CC", "MLO")),
    }
    assert "the download lacks the file: 1, such as cmmd/D1-0002" in notes


def test_import_replaces_only_its_own_source(tmp_path):
    write_rsna(tmp_path / "rsna")
    write_cmmd(tmp_path / "cmmd")
    import_cases("rsna", tmp_path)
    import_cases("cmmd", tmp_path)
    shutil.rmtree(tmp_path / "rsna/train_images/2")
    cases, _ = import_cases("rsna", tmp_path)
    assert [case.source for case in cases] == ["cmmd"] * 4 + ["rsna"] * 2
    assert not list((tmp_path / "labelled/rsna/2").iterdir())


def test_vindr_boxes_are_clipped_and_benign_images_are_not_complete(tmp_path):
    images = ["study_id,image_id,laterality,view_position,breast_birads,breast_density,split"]
    for name, laterality, view, birads in ("a", "L", "CC", 4), ("b", "R", "CC", 1), ("c", "R", "MLO", 2):
        save_dataset(dicom.create_mammogram(laterality, view), tmp_path / f"vindr/1.0.0/images/s/{name}.dicom")
        images.append(f"s,{name},{laterality},{view},BI-RADS {birads},DENSITY C,test")
    (tmp_path / "vindr/1.0.0/breast-level_annotations.csv").write_text("\n".join(images))
    (tmp_path / "vindr/1.0.0/finding_annotations.csv").write_text(
        "image_id,height,width,finding_categories,finding_birads,xmin,ymin,xmax,ymax\n"
        "a,400,320,\"['Skin Thickening', 'Suspicious Calcification', 'Mass']\",BI-RADS 4,-3.5,10,50.25,70\n"
        "a,800,640,['Focal Asymmetry'],,20,40,60,100\n"
        "b,400,320,['No Finding'],,,,,\n"
    )
    cases, _ = import_cases("vindr", tmp_path)
    assert [(case.birads, case.density, case.cancer, "mass" in case.complete) for case in cases] == [
        (4, "c", None, True),
        (1, "c", None, True),
        (2, "c", None, False),
    ]
    assert [(label.kind, label.x, label.y, label.width, label.height, label.birads) for label in cases[0].labels] == [
        ("calcification_cluster", 0, 10, 50.25, 60, 4),
        ("mass", 0, 10, 50.25, 60, 4),
        ("asymmetry", 10, 20, 20, 30, None),
    ]
    assert (tmp_path / "labelled/vindr-test-patients.txt").read_text() == "vindr/s\n"


def write_cbis_lesion(directory, film_name, fields, mask_shape):
    """Write a film, a crop and a mask of the box (80, 100, 40, 60), and return the table's row."""
    view = film_name.rpartition("_")[2]
    write_cbis_image(directory, film_name, view=view)
    write_cbis_image(directory, f"{film_name}_1", "1-1.dcm", pixels=np.arange(80 * 60).reshape(80, 60) % 200)
    if mask_shape:
        mask, scale = np.zeros(mask_shape), 400 // mask_shape[0]
        mask[100 // scale : 160 // scale, 80 // scale : 120 // scale] = 255
        write_cbis_image(directory, f"{film_name}_1", "1-2.dcm", pixels=mask)
    lesion = f"{film_name}_1/1.2/1.3"
    return f'P_1,3,LEFT,{view},1,{fields},{film_name}/1.4/1.5/000000.dcm,"{lesion}/000001.dcm\n",{lesion}/000000.dcm\n'


def test_cbis_merges_a_films_lesions_and_groups_a_patients_films(tmp_path):
    directory = tmp_path / "cbis"
    masses = [
        write_cbis_lesion(directory, "Mass-Training_P_1_LEFT_CC", "mass,ROUND-OVAL,N/A,4,MALIGNANT", (400, 320)),
        write_cbis_lesion(directory, "Mass-Training_P_1_LEFT_MLO", "mass,OVAL,OBSCURED,4,MALIGNANT", None),
    ]
    fields = "calcification,LUCENT_CENTERED,2,BENIGN_WITHOUT_CALLBACK"
    cluster = write_cbis_lesion(directory, "Calc-Test_P_1_LEFT_CC", fields, (200, 160))
    mass_header = CBIS_HEADER.format("breast_density", "mass shape,mass margins")
    (directory / "mass_case_description_train_set.csv").write_text(mass_header + "".join(masses))
    (directory / "calc_case_description_test_set.csv").write_text(
        CBIS_HEADER.format("breast density", "calc type") + cluster
    )

    (cc, mlo), notes = import_cases("cbis", tmp_path)

    mass, cluster = cc.labels
    assert (mass.x, mass.y, mass.width, mass.height) == (80, 100, 40, 60)
    assert (mass.shape, mass.margin, mass.pathology, len(mass.outline)) == ("round oval", None, "malignant", 4)
    assert (cluster.x, cluster.y, cluster.width, cluster.height) == pytest.approx((80, 100, 40, 60), abs=1)
    assert (cluster.morphology, cluster.pathology) == ("lucent_center", "benign")
    assert (cc.complete, cc.cancer, cc.birads, cc.density) == ({"mass", "calcification_cluster"}, True, 4, "c")
    assert (mlo.complete, mlo.labels, "no mask fits the film: 1" in notes) == (set(), (), True)
    headers = [read_header(tmp_path / "labelled" / case.file) for case in (cc, mlo)]
    assert len({(header.study_uid, header.patient_id, header.patient_name) for header in headers}) == 1
    assert all(header.is_standard_view for header in headers)

    cases, _ = import_cases("cbis", tmp_path, "--crops")
    crop = next(case for case in cases if case.is_crop)
    assert (crop.labels[0].x, crop.labels[0].y, crop.load().frame.stored_shape) == (10, 10, (80, 60))
    assert crop.patient_key == cc.patient_key


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "Invalid JSON"), ('{"PixelSpacing": [0.1]}', "PixelSpacing"), ('{"View": 1}', "View")],
)
def test_invalid_sidecar_makes_the_file_unreadable(tmp_path, content, message):
    (path,) = dicom.save_datasets([dicom.create_mammogram()], tmp_path)
    get_sidecar_path(path).write_text(content)
    with pytest.raises(UnreadableFileError, match=f"mammocad.json file is invalid: {message}"):
        read_header(path)
