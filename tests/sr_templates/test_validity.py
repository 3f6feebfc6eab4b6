"""Output objects are valid DICOM for any source header."""

import gc
import subprocess
import sys
from dataclasses import replace
from datetime import date
from io import BytesIO

import numpy as np
import pytest
from pydicom import Dataset, dcmread
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import BreastTomosynthesisImageStorage, SecondaryCaptureImageStorage

from algorithms.findings import MARGINS, MORPHOLOGIES, SHAPES, FindingPair
from algorithms.prior_records import FindingComparison, PriorExam, PriorView
from algorithms.report import SkippedImage, build_report
from node.images.image_types import MAMMOGRAM_CLASSES, RADIOGRAPH_CLASSES
from sr_templates.attributes import get_text
from sr_templates.rejection import build_rejection_note
from sr_templates.revision import MAMMOGRAM_SOP_CLASS
from sr_templates.sanitise import list_identity_faults
from tests.support import factories, requirements
from tests.support.factories import OPERATING_POINT, create_cluster, create_mass, create_view
from tests.support.rendered_objects import (
    find_items,
    get_numeric_values,
    get_validation_errors,
    render_datasets,
    render_objects,
    save_objects,
)

IMAGE_CLASSES = (*MAMMOGRAM_CLASSES, *RADIOGRAPH_CLASSES, SecondaryCaptureImageStorage)
ONE_VIEW = build_report(factories.create_assessment([create_view(findings=[create_mass()])]), OPERATING_POINT)


def create_raw_headers(report, **raw_values):
    """Create headers with unparsed byte values, as after reading a file. None removes the attribute."""
    headers = factories.create_headers(report)
    for header in headers:
        for keyword, value in raw_values.items():
            header.pop(keyword, None)
            if value is not None:
                header[keyword] = RawDataElement(Tag(keyword), None, len(value), value, 0, True, True)
    return headers


def create_exhaustive_report():
    """Create a report that uses every code and every row type."""
    masses = [
        create_mass(shape=SHAPES[index % 4], margin=margin, malignancy=0.9 - 0.19 * index)
        for index, margin in enumerate(MARGINS)
    ]
    clusters = [create_cluster(morphology=morphology) for morphology in MORPHOLOGIES]
    below_threshold, optional = create_mass(malignancy=0.01), create_cluster(malignancy=0.3)
    pairs = [
        FindingPair(masses[0], below_threshold, "central", "middle"),
        FindingPair(optional, clusters[0], "lower_inner", "posterior"),
    ]
    views = [
        create_view("L", "CC", [*masses, optional]),
        create_view("L", "MLO", [*clusters, below_threshold], positioning=("the muscle ends above the nipple",)),
        create_view("R", "XCCL", failures={"calcification_cluster": "too coarse"}),
    ]
    skipped = [SkippedImage("2.25.7", "R", "CC", "truncated"), SkippedImage("2.25.8", None, None, "specimen", False)]
    assessment = factories.create_assessment(views, pairs={"L": pairs})
    breasts = tuple(replace(breast, dense_percent=31.0) for breast in assessment.breasts)
    return build_report(replace(assessment, breasts=breasts), OPERATING_POINT, skipped)


@pytest.mark.parametrize(
    ("report", "kinds"),
    [
        (create_exhaustive_report(), ["cad_sr", "seg", "measurement_sr", "gsps", "capture"]),
        (factories.create_normal_report(), ["cad_sr"]),
        (ONE_VIEW, ["cad_sr"]),
        (build_report(factories.create_exam_assessment(), OPERATING_POINT, caveats=["implants"]), ["cad_sr"]),
        (factories.create_failed_report(), ["cad_sr", "gsps", "capture"]),
    ],
    ids=["suspicious", "normal", "views missing", "implants", "failed"],
)
@pytest.mark.slow
def test_objects_pass_three_validators(report, kinds, tmp_path):
    validator = requirements.require_test_data("tools/validate.py")
    for executable in ("dciodvfy", "dsrdump", "java"):
        requirements.require_executable(executable)
    headers = factories.create_headers(
        report, PatientOrientation=["A", "FR"], LossyImageCompression="01", LossyImageCompressionRatio=10
    )
    for number, header in enumerate(headers, 1):
        header.SeriesInstanceUID = f"2.25.2{number}"
    predecessors = render_objects(report, ["cad_sr"], headers).objects
    objects = [*render_objects(report, kinds, headers, predecessors=predecessors).objects]
    if "seg" in kinds:
        objects.append(build_rejection_note(headers[0], objects))
    (images := tmp_path / "images").mkdir()
    save_objects(predecessors, images)
    for number, header in enumerate(headers):
        header.save_as(images / str(number), implicit_vr=True, enforce_file_format=True)
    command = [sys.executable, validator, *save_objects(objects, tmp_path), "--images", images]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"{len(objects)} objects, 0 problems\n"


@pytest.mark.slow
def test_changed_findings_have_both_measurements_and_pass_three_validators(tmp_path):
    validator = requirements.require_test_data("tools/validate.py")
    mass = create_mass(comparison=FindingComparison("larger", (31, 52), size_ratio=0.5))
    cluster = create_cluster(comparison=FindingComparison("smaller", (41, 72), calcification_counts=(12, 20)))
    view = create_view(findings=[mass, cluster])
    prior = PriorExam(
        "2.25.3", date.min, (PriorView("2.25.4", view.uid, "L", "CC", view.frame, view.thumbnail, True, 0),)
    )
    report = build_report(replace(factories.create_assessment([view]), prior=prior), OPERATING_POINT)
    prior_headers = factories.create_headers(report, SOPInstanceUID="2.25.4", SeriesInstanceUID="2.25.5")
    (path,) = save_objects(render_objects(report, ["cad_sr"], prior_headers=prior_headers).objects, tmp_path)
    mass_feature, cluster_feature = find_items(dcmread(path), "111015")
    assert get_numeric_values(mass_feature, "103339001") == [14, 7]
    assert get_numeric_values(cluster_feature, "111038") == [12, 20]
    validation = subprocess.run([sys.executable, validator, path], capture_output=True, text=True)
    assert validation.stdout == "1 objects, 0 problems\n"


MALFORMED = {
    "type 2 absent": dict.fromkeys(
        ["PatientName", "PatientID", "PatientSex", "AccessionNumber", "StudyDate", "StudyTime"]
    ),
    "no UIDs": dict.fromkeys(["StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID"]),
    "dates and times": {"StudyDate": b"20261340", "PatientBirthDate": b"0", "StudyTime": b"25:61", "ContentDate": b"?"},
    "odd codes": {"PatientSex": b"U", "PatientAge": b"58", "PatientOrientation": b"AP\\A", "VOILUTFunction": b"x"},
    "too long": dict.fromkeys(["PatientName", "AccessionNumber", "StudyID", "StudyDescription"], b"\xc4b^" * 60),
    "control characters": dict.fromkeys(["PatientName", "ReferringPhysicianName", "StudyDescription"], b"a\r\n\\b\0c"),
    "numbers": {"ImagerPixelSpacing": b"a\\0", "WindowWidth": b"0", "RescaleSlope": b"nan", "BitsStored": b"\1\2\3"},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("raw_values", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_header_gives_valid_objects(raw_values, tmp_path):
    objects = render_objects(ONE_VIEW, headers=create_raw_headers(ONE_VIEW, **raw_values)).objects
    assert {path.name: get_validation_errors(path) for path in save_objects(objects, tmp_path)} == {
        instance.filename: [] for instance in objects
    }
    assert len(objects) == 5


@pytest.mark.parametrize(
    ("keyword", "raw_value", "expected"),
    [
        ("PatientBirthDate", b"1968.02.29", "19680229"),
        ("PatientBirthDate", b"19690229", ""),
        ("PatientBirthDate", b"01/02/1968", ""),
        ("StudyTime", b"09:30:05.25", "093005.25"),
        ("PatientSex", b"female", "F"),
        ("AccessionNumber", b"A" * 17, ""),
        ("PatientID", b"P" * 70, "P" * 70),
        ("PatientName", b"Madonna", "Madonna"),
    ],
)
def test_value_is_normalised_only_if_unambiguous(keyword, raw_value, expected, caplog, recwarn):
    (encoded,) = render_objects(ONE_VIEW, ["seg"], create_raw_headers(ONE_VIEW, **{keyword: raw_value})).objects
    assert not caplog.text
    assert not recwarn.list
    assert (dcmread(BytesIO(encoded.data)).get_item(keyword).value or b"").strip() == expected.encode()


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        (["", "ISO 2022 IR 87"], "Yamada^Hanako=山田^花子=やまだ^はなこ"),
        ("ISO_IR 144", "Иванова^Мария"),
        ("ISO_IR 100", "Öztürk-Weiß^Élodie"),
        ("GB18030", "Wang^Fang=王^芳"),
    ],
)
def test_patient_name_is_preserved_in_any_character_set(character_set, name, tmp_path):
    (header,) = factories.create_headers(ONE_VIEW, SpecificCharacterSet=character_set, PatientName=name)
    header.save_as(tmp_path / "image", implicit_vr=True, enforce_file_format=True)
    paths = save_objects(render_objects(ONE_VIEW, headers=[dcmread(tmp_path / "image")]).objects, tmp_path)
    assert {str(dcmread(path).PatientName) for path in paths} == {name}
    # dcmpschk supports only Latin-1.
    checked = [path for path in paths if "gsps" not in path.name or character_set == "ISO_IR 100"]
    assert not [line for path in checked for line in get_validation_errors(path)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(2 * len(IMAGE_CLASSES)))
def test_rendering_succeeds_with_fuzzed_header_values(seed):
    rng = np.random.default_rng(seed)
    keywords = {keyword for values in MALFORMED.values() for keyword in values}
    keywords |= {"StudyInstanceUID", "SpecificCharacterSet", "ViewCodeSequence", "VOILUTSequence"}
    keywords |= {"Rows", "WindowCenter", "RescaleIntercept", "ModalityLUTSequence", "SharedFunctionalGroupsSequence"}
    edge_values = [None, b"", b"1e308", b"-1", b"\\\\", b"=^=^=^=", b"../x"]
    values = [*edge_values, *(rng.bytes(length) for length in (1, 2, 7, 300, 70_000))]
    raw_values = {key: values[rng.integers(len(values))] for key in sorted(keywords) if rng.random() < 0.5}
    raw_values["SOPClassUID"] = IMAGE_CLASSES[seed // 2 % len(IMAGE_CLASSES)].encode()
    report = ONE_VIEW if seed % 2 else factories.create_failed_report("a\r\nreason \\ " * 200)
    objects = render_objects(report, headers=create_raw_headers(report, **raw_values)).objects
    assert {"cad_sr", "measurement_sr", "capture"} <= {instance.name for instance in objects}
    assert all(dcmread(BytesIO(instance.data)).SOPInstanceUID == instance.sop_instance_uid for instance in objects)


def test_an_image_of_one_row_gets_a_valid_presentation_state(tmp_path):
    report = factories.create_failed_report()
    (path,) = save_objects(
        render_objects(report, ["gsps"], factories.create_headers(report, Rows=1, Columns=2)[:1]).objects, tmp_path
    )
    assert not get_validation_errors(path)


def test_a_synthetic_view_in_the_tomosynthesis_class_gives_valid_objects(tmp_path):
    headers = factories.create_headers(ONE_VIEW, SOPClassUID=BreastTomosynthesisImageStorage, NumberOfFrames=1)
    paths = save_objects(render_objects(ONE_VIEW, headers=headers).objects, tmp_path)
    assert not [line for path in paths for line in get_validation_errors(path)]
    assert not [path for path in paths if MAMMOGRAM_SOP_CLASS.encode() in path.read_bytes()]


def test_an_image_without_a_uid_or_sharing_one_still_gets_its_report(tmp_path):
    views = [
        create_view("L", "CC", [create_mass()], uid="2.25.5"),
        create_view("R", "CC", [create_mass()], uid="2.25.5"),
    ]
    report = replace(
        build_report(factories.create_assessment(views), OPERATING_POINT), skipped=(SkippedImage("", None, None, "?"),)
    )
    (document,) = render_datasets(report, "cad_sr", [*factories.create_headers(report)[:2], Dataset()])
    document.save_as(tmp_path / "report")
    assert not get_validation_errors(tmp_path / "report")


def test_rendering_leaves_no_sqlite_connection_unclosed(recwarn):
    assert "seg" in {instance.name for instance in render_objects(ONE_VIEW).objects}
    gc.collect()
    assert not [warning.message for warning in recwarn if "unclosed database" in str(warning.message)]


@pytest.mark.parametrize("character_set", [b"\\ISO 2022 IR 58", b"ISO 2022 IR 6\\ISO 2022 IR 58", b"ISO 2022 IR 58"])
def test_iso_2022_ir_58_escape_sequences_are_removed(character_set):
    name = b"Wang^Fang=" + b"^".join(b"\x1b$)A" + character.encode("gb2312") for character in "王芳")
    headers = create_raw_headers(ONE_VIEW, SpecificCharacterSet=character_set, PatientName=name)
    objects = render_objects(ONE_VIEW, headers=headers).objects
    assert {str(dcmread(BytesIO(instance.data)).PatientName) for instance in objects} == {"Wang^Fang=王^芳"}


@pytest.mark.parametrize(
    ("codec", "name"),
    [
        ("utf-8", "Öztürk^Élodie à"),
        ("utf-8", "Müller^Anna"),
        ("cp1252", "Šimek^Žofie"),
        ("cp1251", "Константинопольская^Александра^Владимировна"),
        ("shift_jis", "山田^花子"),
        ("gbk", "王^芳"),
    ],
)
def test_text_without_a_declared_character_set_keeps_its_bytes(codec, name):
    raw_values = {"PatientName": name.encode(codec), "PatientID": name[:3].encode(codec)}
    report = replace(ONE_VIEW, provenance=replace(ONE_VIEW.provenance, name="модель"))
    objects = render_objects(report, headers=create_raw_headers(report, **raw_values)).objects
    note = build_rejection_note(dcmread(BytesIO(objects[0].data)), objects)
    for instance in (*objects, note):
        dataset = dcmread(BytesIO(instance.data))
        assert {keyword: dataset.get_item(keyword).value.rstrip(b" ") for keyword in raw_values} == raw_values
        assert dataset.SpecificCharacterSet == ("ISO_IR 192" if codec == "utf-8" else "ISO_IR 100")


@pytest.mark.parametrize("declared", [None, b"ISO_IR 100"])
@pytest.mark.parametrize(
    ("raw_name", "name", "character_sets"),
    [  # PS3.5 H.3.1, H.3.2 and I.2, and a name whose JIS X 0208 bytes include a backslash
        (
            b"Yamada^Tarou=\x1b$B;3ED\x1b(B^\x1b$BB@O:\x1b(B=\x1b$B$d$^$@\x1b(B^\x1b$B$?$m$&\x1b(B",
            "Yamada^Tarou=山田^太郎=やまだ^たろう",
            ["", "ISO 2022 IR 87"],
        ),
        (
            b"\xd4\xcf\xc0\xde^\xc0\xdb\xb3=\x1b$B;3ED\x1b(J^\x1b$BB@O:\x1b(J",
            "ﾔﾏﾀﾞ^ﾀﾛｳ=山田^太郎",
            ["ISO 2022 IR 13", "ISO 2022 IR 87"],
        ),
        (b"Hong^Gildong=\x1b$)C\xfb\xf3^\x1b$)C\xd1\xce\xd4\xd7", "Hong^Gildong=洪^吉洞", ["", "ISO 2022 IR 149"]),
        (b"Honda=\x1b$BK\\ED\x1b(B", "Honda=本田", ["", "ISO 2022 IR 87"]),
    ],
)
def test_undeclared_iso_2022_name_is_decoded_and_keeps_its_bytes(declared, raw_name, name, character_sets):
    headers = create_raw_headers(ONE_VIEW, SpecificCharacterSet=declared, PatientName=raw_name)
    assert get_text(headers[0], "PatientName") == name
    objects = render_objects(ONE_VIEW, headers=headers).objects
    for instance in objects:
        dataset = dcmread(BytesIO(instance.data))
        assert dataset.get_item("PatientName").value.rstrip(b" ") == raw_name
        assert (dataset.SpecificCharacterSet, dataset.PatientName) == (character_sets, name)
    assert dcmread(BytesIO(build_rejection_note(dcmread(BytesIO(objects[0].data)), objects).data)).PatientName == name


@pytest.mark.parametrize(
    ("raw_values", "expected_prefixes"),
    [
        ({"PatientID": b"P" * 64}, []),
        ({"PatientID": b"P" * 65}, ["the Patient ID exceeds DICOM's limit of 64 characters"]),
        ({"PatientID": b"P\\1"}, ["the Patient ID contains a backslash or a control character"]),
        ({"StudyInstanceUID": b"1." + b"2" * 70}, ["the Study Instance UID exceeds DICOM's limit of 64 characters"]),
    ],
)
def test_invalid_identifier_that_is_copied_has_a_reason(raw_values, expected_prefixes):
    reasons = list_identity_faults(create_raw_headers(ONE_VIEW, **raw_values))
    assert [reason.partition(",")[0] for reason in reasons] == expected_prefixes
