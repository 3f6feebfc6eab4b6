from dataclasses import replace
from importlib import import_module
from itertools import permutations

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy.exc import IntegrityError

from node.reading import reads, workflow
from node.reading.blinding import ADMINISTRATOR_VISIBILITY, EXAMS_QUERY, ExamWorkflow
from node.reading.reads import ReadError
from node.reading_policy import NoVoteReason
from node.store.records import fetch_one
from node.store.tables.exams import deliveries, exams
from node.store.tables.reading import audit, notices, units, workflows
from tests.support import dicom, factories
from tests.support.clock import FakeClock
from tests.support.screening import DEVICE, SCREENING, SUSPICIOUS_SCORE, ScreeningProgramme
from tests.support.stubs import InProcessNode


@pytest.fixture
def programme(tmp_path):
    return ScreeningProgramme(tmp_path)


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch)


def get_no_vote_text(programme, accession):
    with programme.database.begin_read() as db:
        exam = fetch_one(db, ExamWorkflow, EXAMS_QUERY.where(exams.c.accession == accession))
    return ADMINISTRATOR_VISIBILITY.summarise_exam(exam)["why_two_readers"]


def list_audit_events(programme, event):
    return programme.select_rows(audit, audit.c.event == event)


@pytest.mark.parametrize(
    ("policy", "score", "opinions", "step"),
    [
        ("second_reader", 0.1, ["normal"], "routine"),
        ("second_reader", SUSPICIOUS_SCORE, ["normal"], "consensus"),
        ("triage", SUSPICIOUS_SCORE, ["recall", "recall"], "recall"),
        ("safety_net", SUSPICIOUS_SCORE, ["normal", "normal"], "consensus"),
    ],
)
def test_final_step_is_independent_of_event_order(tmp_path, policy, score, opinions, step):
    programme = ScreeningProgramme(tmp_path, policy, hl7={"send": {}})
    orders = permutations(["image", "result", *range(len(opinions))])
    for number, order in enumerate(order for order in orders if order.index("image") < order.index("result")):
        accession = f"A{number}"
        for event in order:
            if event == "image":
                exam_id = programme.receive_image(accession)
            elif event == "result":
                programme.store_result(exam_id, score)
            else:
                programme.record_read(accession, f"reader {event}", opinions[event])
        assert programme.get_next_step(accession) == step, order
        exam_notices = programme.select_rows(notices, notices.c.exam_id == exam_id)
        assert {notice.step for notice in exam_notices if not notice.step.endswith("_read")} == {step}, order
        assert [notice.step for notice in exam_notices if notice.revision_id] == [step], order


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"caveats": ["implants"]}, "not fully analysed"),
        ({"StudyDescription": "Lump in the left breast"}, "not a screening exam"),
        ({"StudyDescription": None}, "not a screening exam"),
        ({"device": replace(DEVICE, software_version="1.1")}, "no calibration"),
        ({"device": None}, "no calibration"),
        (
            {
                "assessment": factories.create_exam_assessment(
                    provenance=replace(factories.PROVENANCE, fingerprint="new")
                )
            },
            "no calibration",
        ),
    ],
)
def test_exam_without_a_vote_requires_two_distinct_readers(programme, options, expected_text):
    programme.create_exam_with_result("A1", **options)
    for spelling in ("Dr Müller", " dr\xa0 MÜLLER", "Dr Mu\u0308ller\u200b\0"):
        programme.record_read("A1", spelling, "normal")
    state = programme.get_workflow("A1")
    assert (state.next_step, state.waits_for_node, state.released) == ("second_read", False, False)
    assert expected_text in get_no_vote_text(programme, "A1")
    programme.record_read("A1", "Dr Costa", "normal")
    assert (programme.get_next_step("A1"), programme.get_workflow("A1").released) == ("routine", True)


def test_migration_to_reason_codes_preserves_each_stored_sentence(programme):
    sentences = [
        None,
        "the site has changed its policy to safety_net",
        "there was no result by the deadline",
        "the exam was not analysed",
        "it is not a screening exam",
        "the device has no calibration for the running models",
        "the device's back-test did not pass for second_reader",
        "the node is suspended on this unit",
        "it is not fully analysed",
    ]
    for index, sentence in enumerate(sentences):
        exam_id = programme.receive_image(f"A{index}")
        programme.execute_statement(workflows.update().filter_by(exam_id=exam_id).values(why_no_vote=sentence))
    with programme.database.begin_write() as db, Operations.context(MigrationContext.configure(db)):
        db.exec_driver_sql("ALTER TABLE workflows DROP COLUMN new_policy")
        import_module("node.store.migrations.versions.0003_no_vote_reasons").upgrade()
    assert [row.why_no_vote for row in programme.select_rows(workflows)] == [None, *NoVoteReason]
    assert [get_no_vote_text(programme, f"A{index}") for index in range(len(sentences))] == sentences


def test_reader_aliases_count_as_one_reader(tmp_path):
    programme = ScreeningProgramme(tmp_path, "assist", readers={"berg": ["1234"]})
    programme.create_exam_with_result("A1")
    programme.record_read("A1", "1234", "normal")
    programme.record_read("A1", "Berg", "normal")
    assert programme.get_next_step("A1") == "second_read"


def test_alias_added_between_two_reads_merges_their_readers(tmp_path):
    programme = ScreeningProgramme(tmp_path, "assist")
    programme.create_exam_with_result("A1")
    programme.record_read("A1", "1234", "normal")
    ScreeningProgramme(tmp_path, "assist", readers={"berg": ["1234"]}).record_read("A1", "Berg", "normal")
    assert programme.get_next_step("A1") == "second_read"


def test_screening_pattern_matches_a_code_in_a_sequence(tmp_path):
    programme = ScreeningProgramme(tmp_path, screening={"ProcedureCodeSequence.CodeValue": "^24606-6$"})
    programme.create_exam_with_result(
        "A1",
        ProcedureCodeSequence=[dicom.create_code_item("1", "other"), dicom.create_code_item("24606-6", "screening")],
    )
    programme.create_exam_with_result("A2", ProcedureCodeSequence=[dicom.create_code_item("24604-1", "diagnostic")])
    assert [programme.get_workflow(accession).vote for accession in ("A1", "A2")] == ["routine", "absent"]


@pytest.mark.parametrize("is_deadline_processed", [True, False])
def test_result_after_the_deadline_replaces_no_read(programme, clock, is_deadline_processed):
    exam_id = programme.receive_image("A1")
    programme.record_read("A1", "berg", "normal")
    programme.process_deadlines()
    assert programme.get_workflow("A1").waits_for_node
    clock.advance_time(seconds=programme.config.reading.deadline_seconds + 1)
    if is_deadline_processed:
        programme.process_deadlines()
        assert not programme.get_workflow("A1").waits_for_node
    programme.store_result(exam_id)
    assert (programme.get_next_step("A1"), programme.get_workflow("A1").why_no_vote) == (
        "second_read",
        NoVoteReason.DEADLINE_MISSED,
    )


def test_overdue_exam_is_audited_once_and_cleared_by_its_next_step(programme, clock):
    for accession in ("old", "done"):
        programme.create_exam_with_result(accession, SUSPICIOUS_SCORE)
    programme.record_read("done", "berg", "recall")
    clock.advance_time(hours=73)
    programme.create_exam_with_result("new")
    programme.process_deadlines()
    programme.process_deadlines()
    assert [programme.get_workflow(accession).overdue for accession in ("old", "done", "new")] == [True, False, False]
    assert len(list_audit_events(programme, "overdue")) == 1
    programme.record_read("old", "berg", "normal")
    assert (programme.get_next_step("old"), programme.get_workflow("old").overdue) == ("consensus", False)


def test_flagged_late_image_reopens_a_finished_exam(programme):
    exam_id = programme.create_exam_with_result("A1")
    programme.record_read("A1", "berg", "normal")
    programme.receive_image("A1")
    assert (programme.get_workflow("A1").finished, programme.get_workflow("A1").released) == (False, False)
    programme.store_result(exam_id, SUSPICIOUS_SCORE)
    assert programme.get_next_step("A1") == "consensus"
    programme.record_read("A1", "berg", "normal", "consensus")
    assert programme.get_next_step("A1") == "routine"


def test_technical_repeat_requires_new_reads(programme):
    exam_id = programme.create_exam_with_result("A1")
    programme.record_read("A1", "berg", "technical_repeat")
    for _ in range(2):
        programme.receive_image("A1")
    programme.store_result(exam_id)
    assert (programme.get_next_step("A1"), programme.get_workflow("A1").read_by) == ("first_read", "")


def test_exam_corrected_to_another_patient_is_announced_again(tmp_path):
    programme = ScreeningProgramme(tmp_path, hl7={"send": {}})
    exam_id = programme.create_exam_with_result("A1", SUSPICIOUS_SCORE)
    programme.record_read("A1", "berg", "recall")
    programme.receive_image("A1", patient_id="the right one")
    programme.store_result(exam_id, SUSPICIOUS_SCORE)
    assert [(notice.step, notice.revision_id) for notice in programme.select_rows(notices)] == [
        ("first_read", None),
        ("recall", 1),
        ("recall", None),
        ("recall", 2),
    ]


def test_exam_whose_images_are_withdrawn_leaves_the_worklists_unless_it_is_a_recall(programme):
    for accession, opinion in (("A1", "normal"), ("A2", "clinical_recall")):
        programme.create_exam_with_result(accession)
        programme.record_read(accession, "berg", opinion)
        programme.receive_image(accession, ignored="withdrawn")
    assert [programme.get_next_step("A1"), programme.get_next_step("A2")] == [None, "recall"]


@pytest.mark.parametrize(("opinion", "step"), [("normal", "first_read"), ("recall", "consensus")])
def test_replacement_images_inherit_only_recalls(programme, opinion, step):
    exam_id = programme.create_exam_with_result("A1")
    programme.record_read("A1", "berg", opinion)
    programme.receive_image("A1", ignored="withdrawn")
    programme.receive_image("A1", ignored=None)
    programme.store_result(exam_id)
    assert programme.get_next_step("A1") == step


@pytest.mark.parametrize(("opinion", "step"), [("normal", "consensus"), ("recall", "recall")])
def test_result_on_corrected_pixels_does_not_deescalate_an_exam(programme, opinion, step):
    exam_id = programme.create_exam_with_result("A1", SUSPICIOUS_SCORE)
    programme.record_read("A1", "berg", opinion)
    programme.store_result(exam_id, 0.1)
    assert programme.get_next_step("A1") == step


def test_read_is_never_attached_to_another_patient(programme):
    assert programme.record_read("A1", "berg", "normal", patient_ids=("someone else",)) == "awaits_images"
    programme.create_exam_with_result("A1")
    assert programme.get_next_step("A1") == "first_read"
    with pytest.raises(ReadError, match="patient ID"):
        programme.record_read("A1", "berg", "normal", patient_ids=("someone else",))


def test_reused_accession_number_matches_no_old_read(programme, clock):
    programme.record_read("A1", "berg", "normal")
    clock.advance_time(days=31)
    programme.create_exam_with_result("A1")
    assert programme.get_next_step("A1") == "first_read"


def test_withdrawn_read_no_longer_counts(programme):
    programme.create_exam_with_result("A1", caveats=["implants"])
    programme.record_read("A1", "berg", "normal")
    with programme.database.begin_write() as db:
        reads.withdraw_read(db, programme.config, 1, "admin")
    assert (programme.get_next_step("A1"), programme.get_workflow("A1").readers) == ("first_read", 0)
    assert len(list_audit_events(programme, "read")) == len(list_audit_events(programme, "read_withdrawn")) == 1


@pytest.mark.parametrize(("readers", "step"), [([], "first_read"), (["costa"], "consensus")])
def test_late_image_does_not_preserve_a_withdrawn_recall(tmp_path, readers, step):
    programme = ScreeningProgramme(tmp_path, "triage")
    exam_id = programme.create_exam_with_result("A1")
    programme.record_read("A1", "berg", "clinical_recall")
    for reader in readers:
        programme.record_read("A1", reader, "normal")
    programme.store_result(programme.receive_image("A1"))
    with programme.database.begin_write() as db:
        assert reads.withdraw_read(db, programme.config, 1, "admin") == exam_id
    assert programme.get_next_step("A1") == step


@pytest.mark.parametrize("policy", ["second_reader", "assist"])
def test_reopened_exam_loses_the_vote_of_a_disqualified_node(programme, tmp_path, policy):
    programme.create_exam_with_result("A1")
    programme.record_read("A1", "berg", "normal")
    programme = ScreeningProgramme(tmp_path, policy, calibrated=False)
    with programme.database.begin_write() as db:
        if policy == "second_reader":
            workflow.suspend_unit(db, programme.config, 1, "admin", "it has a new detector")
        reads.withdraw_read(db, programme.config, 1, "admin")
    programme.record_read("A1", "costa", "normal")
    assert programme.get_next_step("A1") == "consensus"


def test_recall_corrected_to_normal_on_a_suspended_unit_needs_a_second_person(programme):
    programme.create_exam_with_result("A1")
    programme.record_read("A1", "berg", "recall")
    with programme.database.begin_write() as db:
        workflow.suspend_unit(db, programme.config, 1, "admin", "it has a new detector")
    programme.record_read("A1", "berg", "normal", is_correction=True)
    assert [event.detail["next_step"] for event in list_audit_events(programme, "step")] == ["first_read", "consensus"]
    with pytest.raises(ReadError, match="second person"):
        programme.record_read("A1", "berg", "normal", "consensus")


def test_policy_change_revokes_votes_and_releases_nothing(tmp_path):
    ScreeningProgramme(tmp_path, "shadow").create_exam_with_result("shadowed")
    ScreeningProgramme(tmp_path, "second_reader").create_exam_with_result("open")
    programme = ScreeningProgramme(tmp_path, "assist")
    with programme.database.begin_write() as db:
        workflow.apply_policy_change(db, programme.config)
    programme.record_read("open", "berg", "normal")
    for reader in ("berg", "costa"):
        programme.record_read("shadowed", reader, "normal")
    assert (programme.get_next_step("open"), programme.get_next_step("shadowed")) == ("second_read", "routine")
    assert get_no_vote_text(programme, "open") == "the site has changed its policy to assist"
    assert not any(row.released for row in programme.select_rows(workflows))


def test_drift_suspends_that_unit_alone_until_it_is_calibrated_again(programme):
    programme.create_exam_with_result("before")
    for number in range(25):
        programme.create_exam_with_result(f"A{number}", SUSPICIOUS_SCORE)
    programme.create_exam_with_result("after")
    programme.create_exam_with_result("elsewhere", DeviceSerialNumber="8")
    for accession in ("before", "after", "elsewhere"):
        programme.record_read(accession, "berg", "normal")
    assert [programme.get_next_step(name) for name in ("before", "after", "elsewhere")] == [
        "second_read",
        "second_read",
        "routine",
    ]
    (suspension,) = list_audit_events(programme, "unit_suspended")
    assert "more flags" in suspension.detail["why"]
    assert "serial number 7" in suspension.detail["unit"]

    programme.calibrate_device()
    programme.create_exam_with_result("recalibrated")
    assert programme.get_workflow("recalibrated").vote == "routine"
    assert not any(unit.suspended_at for unit in programme.select_rows(units))


def test_audit_trail_records_actor_and_models_and_is_immutable(programme):
    programme.create_exam_with_result("A1")
    programme.record_read("A1", "berg", "normal")
    assert [row.event for row in programme.select_rows(audit)] == ["calibration", "step", "result", "read", "step"]
    decision = list_audit_events(programme, "step")[-1]
    assert (decision.actor, decision.detail["next_step"], decision.detail["vote"]) == ("berg", "routine", "routine")
    assert decision.detail["fingerprint"] == factories.PROVENANCE.fingerprint
    assert decision.detail["threshold"] == pytest.approx(0.47475)
    for statement in (audit.update().values(actor="nobody"), audit.delete()):
        with pytest.raises(IntegrityError, match="append-only"):
            programme.execute_statement(statement)


@pytest.mark.parametrize(
    ("policy", "states"),
    [
        ("assist", ["pending"] * 3),
        ("shadow", ["held"] * 3),
        ("second_reader", ["held", "held", "pending"]),
        ("triage", ["held", "held", "pending"]),
        ("safety_net", ["held", "held", "pending"]),
    ],
)
def test_deliveries_are_released_according_to_the_policy(tmp_path, policy, states):
    programme = InProcessNode(tmp_path, reading={"policy": policy, "screening": SCREENING})
    programme.receive_datasets(*dicom.create_exam(shape=(200, 160)))
    programme.analyse_due_exams()
    observed_states = []
    for reader in (None, "berg", "costa"):
        if reader:
            ScreeningProgramme.record_read(programme, programme.select_rows(exams)[0].accession, reader, "normal")
        observed_states += {row.state for row in programme.select_rows(deliveries)}
    assert observed_states == states
