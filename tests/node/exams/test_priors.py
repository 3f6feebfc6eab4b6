"""Which prior an exam is compared with, how long it waits, and when a late prior gives a new revision."""

import json
from dataclasses import replace
from datetime import date

import pytest
from pydantic import ValidationError
from pydicom import dcmread

from node.config.loader import Config, Sender
from node.exams import priors
from node.exams.retention import delete_expired_files
from node.intake.prior_fetcher import fetch_due_prior
from node.network.client import DicomClient
from node.store.previews import load_prior_index
from node.store.tables.exams import exams, failures, images
from node.store.tables.reading import workflows
from tests.support import dicom
from tests.support.clock import FakeClock
from tests.support.peers import allocate_port
from tests.support.priors import create_prior_exam, create_textured_exam
from tests.support.rendered_objects import find_items
from tests.support.stubs import PACS, InProcessNode

pytestmark = pytest.mark.slow

TODAY = date.today()
LAST_YEAR, TWO_YEARS_AGO = f"{TODAY.year - 1}0101", f"{TODAY.year - 2}0101"


@pytest.fixture
def node(tmp_path):
    return InProcessNode(tmp_path, exams={"settle_seconds": 0}, storage={"keep_images_days": 0})


def create_current(diameter_mm=13, **attributes):
    """Return one view, since each registration takes a tenth of a second."""
    return create_textured_exam(diameter_mm, StudyDate=f"{TODAY:%Y%m%d}", **attributes)[1:2]


def create_prior(diameter_mm=0, **attributes):
    return create_prior_exam(create_textured_exam(diameter_mm)[1:2], **{"StudyDate": LAST_YEAR} | attributes)


def read_result(node):
    return json.loads((node.config.data_dir / node.current_revisions[-1].folder / "result.json").read_bytes())


def list_changes(node):
    return [finding["change"] for image in read_result(node)["images"] for finding in image["findings"]]


def forward_late_prior(node, datasets):
    node.receive_datasets(*datasets, sender=PACS)
    priors.schedule_comparisons(node.database, node.config)
    node.analyse_due_exams()


def test_latest_prior_is_compared_and_cited(node):
    (latest,) = create_prior(8)
    node.receive_datasets(latest, *create_prior(StudyDate=TWO_YEARS_AGO), sender=PACS)
    node.process_datasets(*create_current())
    assert read_result(node)["prior"] == {"study_uid": latest.StudyInstanceUID, "study_date": f"{TODAY.year - 1}-01-01"}
    assert list_changes(node) == ["larger"]
    (report,) = map(dcmread, node.report_paths)
    (study,) = report.PertinentOtherEvidenceSequence
    assert study.StudyInstanceUID == latest.StudyInstanceUID
    assert study.ReferencedSeriesSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID == latest.SOPInstanceUID
    assert latest.SOPInstanceUID not in str(report.CurrentRequestedProcedureEvidenceSequence[0])
    assert [item.ConceptCodeSequence[0].CodeValue for item in find_items(report, "111016")] == ["111153"]
    assert "133886009" in [item.ConceptCodeSequence[0].CodeValue for item in find_items(report, "111004")]
    (feature,) = find_items(report, "111015")
    size_mm, prior_size_mm = (item.MeasuredValueSequence[0].NumericValue for item in find_items(feature, "103339001"))
    assert 3 < size_mm - prior_size_mm < 7
    assert all("larger since the prior" in item.TextValue for item in list(find_items(report, "111033"))[:2])


@pytest.mark.parametrize(
    ("attributes", "is_used"),
    [
        ({"PatientName": "Married^Name", "PatientBirthDate": ""}, True),
        ({"PatientID": "P1"}, False),
        ({"PatientID": "p0"}, False),
        ({"IssuerOfPatientID": "SOUTH"}, False),
        ({"IssuerOfPatientID": None}, False),
        ({"PatientBirthDate": "19650302"}, False),
        ({"StudyDate": f"{TODAY.year - 6}0101"}, False),
        ({"ImageLaterality": "R"}, False),
    ],
)
def test_prior_needs_the_same_identity_and_view_within_max_age_years(node, attributes, is_used):
    node.receive_datasets(*create_prior(**{"IssuerOfPatientID": "NORTH"} | attributes), sender=PACS)
    node.process_datasets(*create_current(IssuerOfPatientID="NORTH"))
    assert (read_result(node)["prior"] is not None, list_changes(node)) == (is_used, ["new" if is_used else None])


def test_exams_without_patient_id_are_not_compared(node):
    node.receive_datasets(*create_prior(PatientID=""), sender=PACS)
    node.process_datasets(*create_current(PatientID=""))
    assert read_result(node)["prior"] is None


def test_undecodable_prior_gives_way_to_an_older_one(node):
    (blank,), (older,) = create_prior(), create_prior(13, StudyDate=TWO_YEARS_AGO)
    blank.PixelData = bytes(len(blank.PixelData))
    node.receive_datasets(blank, older, sender=PACS)
    node.process_datasets(*create_current())
    assert (read_result(node)["prior"]["study_uid"], list_changes(node)) == (older.StudyInstanceUID, ["stable"])


def test_late_prior_gives_one_revision_and_leaves_score_and_reading_state(node):
    node.process_datasets(*create_current())
    before, workflow = read_result(node), node.select_rows(workflows)
    forward_late_prior(node, create_prior())
    assert list_changes(node) == ["new"]
    assert [read_result(node)[key] for key in ("score", "decision")] == [before["score"], before["decision"]]
    assert (node.select_rows(workflows), node.exams[0]["state"]) == (workflow, "delivering")
    first, second = map(dcmread, node.report_paths)
    assert first.SOPInstanceUID in str(second.PredecessorDocumentsSequence[0])
    forward_late_prior(node, create_prior(StudyDate=f"{TODAY.year - 1}0201"))
    assert len(node.report_paths) == 2


def test_late_prior_without_a_shown_finding_only_reaches_the_console(node):
    node.process_datasets(*create_current(0))
    forward_late_prior(node, create_prior())
    assert (len(node.report_paths), len(load_prior_index(node.config, 1)["views"])) == (1, 1)


def test_late_prior_does_not_rewrite_a_report_after_an_upgrade(node):
    node.process_datasets(*create_current())
    node.pipeline.provenance = replace(node.pipeline.provenance, fingerprint="upgraded")
    forward_late_prior(node, create_prior())
    assert (len(node.report_paths), node.exams[0]["state"]) == (1, "delivered")


def test_prior_corrected_to_another_patient_is_retracted(node):
    node.receive_datasets(prior := create_prior()[0], sender=PACS)
    node.process_datasets(*create_current())
    forward_late_prior(node, [dicom.update_attributes(prior, PatientID="P9")])
    assert (read_result(node)["prior"], list_changes(node), load_prior_index(node.config, 2)) == (None, [None], None)


def test_prior_is_kept_until_its_exam_is_analysed(node):
    node.receive_datasets(*create_prior(), sender=PACS)
    node.receive_datasets(*create_current())
    delete_expired_files(node.database, node.config)
    node.process_datasets()
    assert list_changes(node) == ["new"]
    delete_expired_files(node.database, node.config)
    assert (node.spooled_paths, load_prior_index(node.config, 2)) == (set(), None)


def test_reported_and_deleted_exam_serves_as_a_prior_when_forwarded(node):
    node.process_datasets(*create_prior(13))
    delete_expired_files(node.database, node.config)
    assert not node.spooled_paths
    node.process_datasets(*create_prior(13), sender=PACS)
    node.process_datasets(*create_current())
    assert (list_changes(node), len(node.report_paths)) == (["stable"], 2)


def test_prior_that_crashes_the_decoder_is_charged_and_then_omitted(node):
    node.receive_datasets(*create_prior(), sender=PACS)
    node.receive_datasets(*create_current())
    node.analyse_due_exams(on_decode=(image_ids := []).append)
    assert image_ids == [2, None, 1, None]
    node.execute_statement(images.update().filter_by(id=1).values(crashes=3))
    assert priors.list_candidate_images(node.database, node.config, node.select_rows(exams)[1]) == []


class TestFetching:
    @pytest.fixture
    def node(self, tmp_path):
        settings = {"priors": {"source": "archive", "timeout_seconds": 100}}
        return InProcessNode(tmp_path, destinations=[{"port": allocate_port()}], **settings)

    def test_report_waits_no_longer_than_timeout_seconds(self, node, monkeypatch):
        clock = FakeClock(monkeypatch)
        node.receive_datasets(*create_current())
        clock.advance_time(seconds=99)
        node.receive_datasets(*create_prior(), sender=PACS)
        node.analyse_due_exams()
        assert not node.report_paths
        clock.advance_time(seconds=2)
        node.analyse_due_exams()
        assert list_changes(node) == ["new"]

    def test_unreachable_archive_ends_the_wait_and_is_retried(self, node, monkeypatch):
        clock, client = FakeClock(monkeypatch), DicomClient("MAMMOCAD", node.config.prior_source)
        node.receive_datasets(*create_current())
        for seconds in (0, 0, 2):
            clock.advance_time(seconds=seconds)
            fetch_due_prior(client, node.config, node.database)
        node.analyse_due_exams()
        assert (list_changes(node), [(row.kind, row.count) for row in node.select_rows(failures)]) == (
            [None],
            [("priors", 2)],
        )

    @pytest.mark.parametrize(("ae_title", "expected"), [("ORTHANC", "prior"), ("MODALITY", None)])
    def test_study_being_moved_is_a_prior_only_from_the_archive(self, node, ae_title, expected):
        node.receive_datasets(*create_current())
        (prior,) = create_prior()
        priors.record_prior_move(node.database, node.select_rows(exams)[0], prior.StudyInstanceUID)
        node.receive_datasets(prior, sender=Sender(ae_title=ae_title, host="192.0.2.1"))
        assert node.select_rows(exams)[1].ignored == expected

    @pytest.mark.parametrize("destination", [{"name": "pacs"}, {"url": "https://pacs.example.org/dicom-web"}])
    def test_source_must_be_a_dimse_destination(self, destination):
        with pytest.raises(ValidationError, match=r"priors\.source must name a destination"):
            Config.model_validate({"destinations": [destination], "priors": {"source": "archive"}})
