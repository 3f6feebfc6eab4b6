"""Volumes from their files to the report, with the real search and a detector of bright blobs."""

from dataclasses import replace

import numpy as np
import pytest
from pydicom import Dataset, dcmread, uid

from algorithms.mammogram import MAX_PIXEL_VALUE
from algorithms.report import UNCALIBRATED_REASON
from node.assessment import assess_study
from node.backtest.scoring import _build_past_exam
from node.batch.study_index import Study
from node.images import compute_pixel_checksum, limits, parsing, read_header
from node.images.loading import POLARITY_CONFLICT_REASON
from node.images.volume_loading import read_upright_slice
from sr_templates.rendering import render_report
from sr_templates.result import build_result
from tests.support import dicom, factories, pixel_encodings, requirements, volumes
from tests.support.screening import ScreeningProgramme
from tests.support.stubs import StubPipeline
from tests.support.volumes import MASS_AT, SHAPE, create_volume

pytestmark = pytest.mark.slow

CALIBRATED = replace(factories.OPERATING_POINT, is_calibrated=True)


@pytest.fixture
def assess_datasets(tmp_path):
    def assess(datasets, analyser=None):
        (exam,) = assess_study(dicom.save_datasets(datasets, tmp_path / "exam"), analyser or volumes.create_pipeline())
        return exam

    return assess


def list_findings(exam):
    images = build_result(exam.build_report(factories.OPERATING_POINT), "").images
    return [finding for image in images for finding in image.findings]


@pytest.mark.parametrize("frame", [1, 8, 21, 30])
def test_lesion_is_one_finding_on_its_sharpest_frame(assess_datasets, frame):
    (finding,) = list_findings(assess_datasets([create_volume("R", masses={frame: MASS_AT})]))
    assert finding.frame == frame
    assert finding.frame_range[0] <= frame <= finding.frame_range[1] <= finding.frame_range[0] + 10
    assert finding.center == pytest.approx([(1 - MASS_AT[0]) * SHAPE[1], MASS_AT[1] * SHAPE[0]], abs=2)


def test_lesions_at_one_position_and_distant_depths_are_two_findings(assess_datasets):
    volume = create_volume(masses={6: MASS_AT, 45: MASS_AT}, slice_count=50)
    volumes.set_frames(volume, (volume.pixel_array * 0.9).astype(np.uint16))
    assert sorted(finding.frame for finding in list_findings(assess_datasets([volume]))) == [6, 45]


@pytest.mark.parametrize("order", [list(range(29, -1, -1)), np.random.default_rng(0).permutation(30).tolist()])
def test_frame_is_the_stored_frame_number_in_any_stored_order(assess_datasets, order):
    volume = volumes.reorder_frames(create_volume(masses={8: MASS_AT}), order)
    (finding,) = list_findings(assess_datasets([volume]))
    assert finding.frame == order.index(7) + 1


def test_frames_without_distinct_positions_keep_their_stored_order(assess_datasets):
    volume = create_volume(masses={8: MASS_AT}, PatientOrientation=None)
    for group in volume.PerFrameFunctionalGroupsSequence:
        group.PlanePositionSequence[0].ImagePositionPatient = [0, 0, 0]
    assert [finding.frame for finding in list_findings(assess_datasets([volume]))] == [8]


def test_size_uses_the_pixel_spacing_of_the_sharpest_frame(assess_datasets):
    volume = create_volume(masses={6: MASS_AT})
    uniform_size_mm = list_findings(assess_datasets([volume]))[0].size_mm
    volume.SOPInstanceUID = uid.generate_uid()
    del volume.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
    for index, group in enumerate(volume.PerFrameFunctionalGroupsSequence):
        spacing_mm = round(0.2 + 0.002 * (index - 15), 3)
        group.PixelMeasuresSequence = [dicom.update_attributes(Dataset(), PixelSpacing=[spacing_mm] * 2)]
    (finding,) = list_findings(assess_datasets([volume]))
    assert finding.size_mm == pytest.approx(0.9 * uniform_size_mm, abs=0.1)


@pytest.mark.parametrize("syntax", pixel_encodings.LOSSLESS_SYNTAXES)
def test_every_transfer_syntax_gives_the_same_finding_and_checksum(tmp_path, syntax):
    volume = create_volume(masses={3: MASS_AT}, slice_count=8)
    (plain_path,) = dicom.save_datasets([volume], tmp_path)
    path = volumes.write_volume(volume, tmp_path / "encoded.dcm", syntax, fragments=3)
    (exam,) = assess_study([path], volumes.create_pipeline())
    assert [finding.frame for finding in list_findings(exam)] == [3]
    assert list(exam.checksums.values()) == [compute_pixel_checksum(read_header(plain_path))]


@pytest.mark.parametrize("syntax", pixel_encodings.LOSSY_ENCODERS, ids=lambda syntax: syntax.keyword)
def test_lossy_transfer_syntaxes_give_the_finding_on_its_frame(tmp_path, syntax):
    bits, encode = pixel_encodings.LOSSY_ENCODERS[syntax]
    volume = create_volume(masses={3: MASS_AT}, slice_count=8)
    frames = (volume.pixel_array >> (12 - bits)).astype(np.uint8 if bits == 8 else np.uint16)
    pixel_encodings.set_pixels(volume, frames, bits)
    window = volume.SharedFunctionalGroupsSequence[0].FrameVOILUTSequence[0]
    dicom.update_attributes(window, WindowCenter=2 ** (bits - 1), WindowWidth=2**bits)
    path = volumes.write_streams(volume, tmp_path / "encoded.dcm", syntax, map(encode, frames), fragments=3)
    (exam,) = assess_study([path], volumes.create_pipeline())
    (finding,) = list_findings(exam)
    assert finding.frame == 3
    assert finding.center == pytest.approx(np.multiply(MASS_AT, SHAPE[::-1]), abs=2)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize(("photometric", "shape"), [("MONOCHROME2", "INVERSE"), ("MONOCHROME1", "IDENTITY")])
def test_pixels_decide_between_conflicting_polarities(assess_datasets, photometric, shape, is_inverted, is_split):
    volume = create_volume(masses={3: MASS_AT}, slice_count=8, BodyPartThickness=8)
    expected = volume.pixel_array[2] / 4095
    volumes.set_frames(volume, 4095 - volume.pixel_array if is_inverted else volume.pixel_array)
    datasets = volumes.split_into_files(volume) if is_split else [volume]
    for dataset in datasets:
        dicom.update_attributes(dataset, PhotometricInterpretation=photometric, PresentationLUTShape=shape)
    exam = assess_datasets(datasets)
    (view,) = exam.assessment.views
    assert [finding.frame for finding in list_findings(exam)] == [3]
    (state,) = render_report(exam.build_report(CALIBRATED), exam.sources, ["gsps"], include_overview=False).objects
    assert (b"INVERSE" in state.data) == is_inverted
    member = view.slices[2]
    (path,) = (header.path for header in exam.headers if header.uid == member.uid)
    pixels = read_upright_slice(read_header(path), member.frame_number, view.frame)
    assert np.abs(pixels / MAX_PIXEL_VALUE - expected).max() < 0.001


def test_conflicting_polarity_of_a_volume_without_air_is_the_reason(assess_datasets):
    volume = create_volume(slice_count=4, PresentationLUTShape="INVERSE")
    exam = assess_datasets([volumes.set_frames(volume, volume.pixel_array[:, 130:270, :120].repeat(3, 1).repeat(3, 2))])
    assert [image.reason for image in exam.skipped] == [POLARITY_CONFLICT_REASON]


def test_deflated_volume_may_exceed_the_limit_of_a_single_frame(tmp_path):
    volume = create_volume(slice_count=40)
    (plain_path,) = dicom.save_datasets([volume], tmp_path)
    path = volumes.write_volume(volume, tmp_path / "deflated.dcm", uid.DeflatedExplicitVRLittleEndian)
    assert parsing.parse_file(path, max_inflated_bytes=limits.MIB).parse_error is None
    assert compute_pixel_checksum(read_header(path)) == compute_pixel_checksum(read_header(plain_path))


@pytest.mark.parametrize("sop_class_uid", [uid.DigitalMammographyXRayImageStorageForPresentation, uid.CTImageStorage])
def test_one_slice_per_file_makes_a_volume(assess_datasets, sop_class_uid):
    files = volumes.split_into_files(create_volume(masses={8: MASS_AT}), sop_class_uid)
    exam = assess_datasets([*dicom.create_exam(), *files[::-1]])
    result = build_result(exam.build_report(factories.OPERATING_POINT), "")
    slices = [image for image in result.images if image.image_type == "tomosynthesis"]
    assert (result.status, len(slices)) == ("analysed", len(files))
    marked = [(image.sop_instance_uid, finding.frame) for image in slices for finding in image.findings]
    assert marked == [(files[7].SOPInstanceUID, 8)]


@pytest.mark.parametrize("missing", [slice(11, 12), slice(10, None)])
def test_missing_slice_files_make_the_exam_partial(assess_datasets, missing):
    files = volumes.split_into_files(create_volume(BodyPartThickness=30))
    del files[missing]
    report = assess_datasets([*dicom.create_exam(), *files]).build_report(CALIBRATED)
    assert (report.status, report.reasons) == ("partial", ("slices of the L-CC volume are missing",))


def replace_frame(volume, pixels):
    frames = volume.pixel_array.copy()
    frames[12] = pixels
    return volumes.set_frames(volume, frames)


@pytest.mark.parametrize(
    ("corrupt_volume", "expected_reason"),
    [
        (lambda volume: dicom.update_attributes(volume, NumberOfFrames=31), "30 frames, but Number of Frames is 31"),
        (lambda volume: dicom.update_attributes(volume, NumberOfFrames=10**6), "over the limit of 500"),
        (lambda volume: dicom.update_attributes(volume, Rows=399), "does not match its rows"),
        (lambda volume: replace_frame(volume, 0), "slices 12 and 13 do not match"),
        (lambda volume: replace_frame(volume, np.random.default_rng(0).integers(4096, size=SHAPE)), "do not match"),
        (lambda volume: volumes.set_frames(volume, 0 * volume.pixel_array), "blank"),
    ],
)
def test_unusable_volume_makes_the_exam_partial(assess_datasets, corrupt_volume, expected_reason):
    report = assess_datasets([*dicom.create_exam(), corrupt_volume(create_volume())]).build_report(CALIBRATED)
    assert (report.status, len(report.views)) == ("partial", 4)
    assert report.reasons[0].startswith("L-CC tomosynthesis not analysed: ")
    assert expected_reason in report.reasons[0]


@pytest.mark.parametrize(
    ("attributes", "expected_reason"),
    [
        ({"ImageType": ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "MAXIMUM"]}, "slabs"),
        ({"SOPClassUID": uid.BreastProjectionXRayImageStorageForPresentation}, "projections"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "Manufacturer": "HOLOGIC, Inc."}, "proprietary"),
        ({"ImageType": ["DERIVED", "PRIMARY", "TOMO", "INSIGHT_3D"]}, "not tomosynthesis slices"),
    ],
)
def test_other_forms_beside_thin_slices_are_listed_with_their_reason(assess_datasets, attributes, expected_reason):
    exam = assess_datasets([create_volume(slice_count=4, **attributes), *volumes.create_volume_exam(slice_count=4)])
    report = exam.build_report(CALIBRATED)
    assert (report.status, len(report.views)) == ("analysed", 4)
    assert [expected_reason in image.reason for image in report.skipped] == [True]


def test_conventional_views_beside_volumes_are_analysed_without_a_calibration(assess_datasets):
    exam = assess_datasets([*dicom.create_exam(), *volumes.create_volume_exam(slice_count=4)])
    report = exam.build_report(factories.OPERATING_POINT)
    assert (report.status, report.decision) == ("analysed", "routine")
    assert [marked.view.image_type for marked in report.views] == ["2d"] * 4 + ["tomosynthesis"] * 4
    assert [breast.density for breast in report.breasts] == ["c", "c"]
    assert np.array_equal(report.views[0].view.breast_outline_mm, report.views[4].view.breast_outline_mm)
    assert [marked.view.companion_uid for marked in report.views[4:]] == [m.view.uid for m in report.views[:4]]
    assert exam.device.image_type == "presentation+tomosynthesis"


def test_lesion_that_only_the_volumes_show_makes_the_exam_suspicious(assess_datasets):
    exam = assess_datasets([*dicom.create_exam(), *volumes.create_volume_exam({3: MASS_AT}, slice_count=8)])
    assert exam.build_report(factories.OPERATING_POINT).decision == "suspicious"


@pytest.mark.parametrize(
    ("create_datasets", "image_type"),
    [
        (lambda: volumes.create_volume_exam(slice_count=4), "tomosynthesis"),
        (volumes.create_synthetic_views, "synthetic"),
        (
            lambda: volumes.create_volume_exam(slice_count=4) + volumes.create_synthetic_views(),
            "synthetic+tomosynthesis",
        ),
        (lambda: [create_volume("R", slice_count=4), *dicom.create_exam()[1:]], "presentation+tomosynthesis"),
    ],
)
def test_exam_without_conventional_views_is_routine_only_when_calibrated(assess_datasets, create_datasets, image_type):
    exam = assess_datasets(create_datasets())
    report = exam.build_report(factories.OPERATING_POINT)
    assert (report.status, report.decision, report.reasons) == ("partial", "not_assessed", (UNCALIBRATED_REASON,))
    assert exam.build_report(CALIBRATED).decision == "routine"
    assert exam.device.image_type == image_type


def test_analyser_without_volume_support_gets_no_volume(assess_datasets):
    exam = assess_datasets([*dicom.create_exam()[1:], *volumes.create_volume_exam(slice_count=4)], StubPipeline())
    report = exam.build_report(CALIBRATED)
    assert (len(report.views), len(report.skipped)) == (3, 4)
    assert report.reasons == ("R-CC tomosynthesis not analysed: the analyser does not search tomosynthesis volumes",)


def test_one_volume_labelled_as_two_views_makes_the_exam_partial(assess_datasets):
    *others, left_mlo = volumes.create_volume_exam(slice_count=4)
    copy = volumes.set_frames(left_mlo, others[1].pixel_array)
    assert "L-CC and L-MLO have the same pixels" in assess_datasets([*others, copy]).build_report(CALIBRATED).reasons[0]


def test_hologic_header_is_read_with_its_own_side_window_and_frame_order(assess_datasets):
    """The sample has no pixel spacing, a 128 x 128 crop, and more per-frame items than frames."""
    sample = dcmread(requirements.require_test_data("vendor/hologic-tomosynthesis.dcm"))
    sample.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing = [0.2, 0.2]
    sample.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    volumes.set_frames(sample, create_volume("R", masses={9: MASS_AT}).pixel_array // 4)
    sample["PixelData"].is_undefined_length = False
    exam = assess_datasets([sample])
    assert [(view.laterality, view.projection) for view in exam.assessment.views] == [("L", "CC")]
    assert [finding.frame for finding in list_findings(exam)] == [9]


def test_back_test_accepts_volumes_and_then_the_node_replaces_a_read(assess_datasets, tmp_path):
    def create_exam(seed):
        options = {"seed": seed, "StudyDescription": "Screening"}
        return volumes.create_volume_exam(slice_count=4, **options) + volumes.create_synthetic_views(**options)

    (tmp_path / "site").mkdir()
    site = ScreeningProgramme(tmp_path / "site", calibrated=False)
    site.pipeline = volumes.create_pipeline()
    site.pipeline.provenance = factories.PROVENANCE
    past_exam = _build_past_exam({}, Study("1", ()), [assess_datasets(create_exam(0))], site.pipeline)
    assert past_exam.status == "analysed"
    site.calibrate_device(replace(past_exam.device, image_type="presentation"))
    site.process_datasets(*create_exam(1))
    site.calibrate_device(past_exam.device)
    site.process_datasets(*create_exam(2))
    for accession in ("A1", "A2"):
        site.record_read(accession, "berg", "normal")
    assert [revision.status for revision in site.current_revisions] == ["partial", "analysed"]
    assert [site.get_next_step("A1"), site.get_next_step("A2")] == ["second_read", "routine"]


def test_cluster_above_a_mass_is_its_own_finding_and_is_searched_only_nearby(assess_datasets, monkeypatch):
    searched_heights_mm = []

    def find_calcifications(view):
        searched_heights_mm.append(np.ptp(view.breast_outline_mm[:, 1]))
        return np.empty((0, 3))

    def create_detector(kind, is_target):
        def detect(slab):
            return [
                replace(candidate, kind=kind, cancer_score=candidate.score)
                for candidate in volumes.find_bright_masses(slab)
                if candidate.score > 0.7 and is_target(slab.volume_view._slabs.index(slab))
            ]

        return detect

    methods = {
        "masses": create_detector("mass", lambda slab_index: slab_index < 4),
        "clusters": create_detector("calcification_cluster", lambda slab_index: slab_index >= 4),
        "calcifications": find_calcifications,
        "cluster-contour": lambda lesion: factories.create_ellipse(lesion.center_mm, lesion.extent_mm),
        "cluster-malignancy": lambda lesion: lesion.score,
        "morphology": lambda _: None,
    }
    pipeline = volumes.create_pipeline()
    selection_class, get_method = type(pipeline.methods), type(pipeline.methods).__getitem__
    monkeypatch.setattr(
        selection_class, "__getitem__", lambda self, stage: methods.get(stage.name) or get_method(self, stage)
    )
    volume = create_volume(masses={6: MASS_AT, 45: MASS_AT}, slice_count=50)
    findings = list_findings(assess_datasets([volume], pipeline))
    assert {(finding.kind, finding.frame) for finding in findings if finding.malignancy > 0} == {
        ("mass", 6),
        ("calcification_cluster", 45),
    }
    assert 0 < max(searched_heights_mm) < 45
