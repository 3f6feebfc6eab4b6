"""Only a deliberate correction or a consensus lowers a recall, whichever way the reads arrive."""

import random
from collections import Counter
from typing import get_args

import pytest

from node.exams.status import get_node_status
from node.reading import matching, reads, workflow
from node.reading.reads import ReadConflictError
from node.reading_policy import Opinion, Policy
from node.store.tables.reading import reads as stored_reads
from node.store.tables.reading import workflows
from tests.support.clock import FakeClock
from tests.support.read_channels import CHANNELS, HL7_SETTINGS, ReadSender
from tests.support.screening import SUSPICIOUS_SCORE, ScreeningProgramme

CORRECTION, LEFT, RIGHT, PANEL = {"correction": True}, {"laterality": "L"}, {"laterality": "R"}, {"role": "consensus"}


@pytest.fixture
def programme(tmp_path):
    return ScreeningProgramme(tmp_path, "assist", calibrated=False, hl7=HL7_SETTINGS)


@pytest.fixture
def sender(programme):
    return ReadSender(programme)


def record_two_normal_reads(programme, accession):
    for reader in ("costa", "osei"):
        programme.record_read(accession, reader, "normal")


def resolve_near_match(programme, exam_id, *, is_same_exam):
    with programme.database.begin_write() as db:
        (read,) = matching.list_near_matches(db, exam_id)
        reads.resolve_near_match(db, programme.config, exam_id, read.id, "admin", is_same_exam=is_same_exam)


def test_sequence_from_both_readers_gives_the_expected_step_on_each_channel(programme, sender):
    cases = [
        ([("recall", LEFT), ("normal", RIGHT)], "recall"),
        ([("recall", LEFT), ("normal", RIGHT), ("normal", RIGHT | CORRECTION)], "recall"),
        ([("recall", LEFT), ("normal", RIGHT), ("normal", LEFT | CORRECTION)], "routine"),
        ([("recall", {}), ("normal", RIGHT | CORRECTION)], "consensus"),
        ([("recall", {}), ("normal", {})], "consensus"),
        ([("technical_repeat", {}), ("normal", {})], "consensus"),
        ([("clinical_recall", {}), ("normal", {})], "recall"),
        ([("normal", {}), ("recall", {})], "recall"),
        ([("recall", {}), ("normal", CORRECTION)], "routine"),
        ([("normal", {}), ("recall", CORRECTION), ("normal", {})], "recall"),
        ([("normal", CORRECTION), ("recall", {})], "consensus"),
        ([("recall", {}), ("normal", CORRECTION), ("recall", {}), ("normal", CORRECTION)], "consensus"),
    ]
    for number, (sequence, expected_step) in enumerate(cases):
        for channel in CHANNELS:
            programme.receive_image(accession := f"{channel}{number}")
            for opinion, fields in sequence:
                for reader in ("berg", "costa"):
                    assert sender.send_read(channel, accession, reader, opinion, **fields) is None
            assert programme.get_next_step(accession) == expected_step, (channel, sequence)


def generate_read(generator):
    role = generator.choice(["reader"] * 4 + ["consensus"])
    return {
        "reader": generator.choice(["berg", "costa", "osei"] if role == "reader" else ["panel", "berg"]),
        "opinion": generator.choice(["normal"] * 5 + ["recall", *get_args(Opinion)]),
        "role": role,
        "correction": generator.random() < 0.25,
        "laterality": generator.choice([None, None, "L", "R"]),
    }


@pytest.mark.slow
@pytest.mark.parametrize("policy", get_args(Policy))
def test_uncorrected_recall_never_ends_routine_in_any_order_with_repeats(tmp_path, policy):
    programme, generator = ScreeningProgramme(tmp_path, policy, hl7=HL7_SETTINGS), random.Random(policy)
    sender, counts = ReadSender(programme), Counter()
    for number in range(1, 31):
        accession, exam_id = f"00{number}", None
        distinct_reads = [generate_read(generator) for _ in range(generator.randint(2, 6))]
        events = [*distinct_reads, *generator.choices(distinct_reads, k=4), "image", "result", "result"]
        generator.shuffle(events)
        accepted_reads, open_recalls = [], []
        for event in events:
            if event == "image" or (event == "result" and not exam_id):
                exam_id = programme.receive_image(accession)
            elif event == "result":
                programme.store_result(exam_id, generator.choice([0.1, 0.1, SUSPICIOUS_SCORE]))
            else:
                is_recall = event["opinion"].endswith("recall")
                identifier = str(number) if is_recall and generator.random() < 0.2 else accession
                spelling = generator.choice(["{}", "Dr. {}", "Dr {}"]).format(event["reader"])
                channel = generator.choice(CHANNELS)
                if sender.send_read(channel, identifier, **event | {"reader": spelling}):
                    continue
                # A consensus has one author, whoever sends it. Only the first copy of a read is a deliberate act.
                event = event | {"reader": "panel"} if event["role"] == "consensus" else event
                is_new_opinion = all(event | {"correction": flag} not in accepted_reads for flag in (False, True))
                if is_recall and is_new_opinion:
                    open_recalls.append(event)
                elif not is_recall and event not in accepted_reads:
                    open_recalls = [recall for recall in open_recalls if not is_lowered_by(recall, event)]
                accepted_reads.append(event)
            if exam_id:
                step = programme.get_next_step(accession)
                assert not (open_recalls and step == "routine"), events
                counts.update(routine=step == "routine", open_recall=bool(open_recalls))
    assert min(counts["routine"], counts["open_recall"]) >= 10


def is_lowered_by(recall, read):
    if {recall["laterality"], read["laterality"]} == {"L", "R"}:
        return False
    is_own_correction = read["correction"] and (read["reader"], read["role"]) == (recall["reader"], recall["role"])
    return is_own_correction or (read["role"], recall["role"]) == ("consensus", "reader")


@pytest.mark.parametrize("channel", CHANNELS)
def test_repeated_read_is_stored_once_and_a_wrong_patient_id_is_refused(programme, sender, channel):
    programme.receive_image("A1")
    for accession in ("A1", "A1", "early", "early"):
        assert sender.send_read(channel, accession, "berg", "recall") is None
    assert "patient ID" in sender.send_read(channel, "A1", "costa", "normal", patient_id="other")
    assert [read.accession_key for read in programme.select_rows(stored_reads)] == ["a1", "early"]


def test_withdrawal_removes_the_copies_of_a_read_and_restores_what_it_corrected(programme):
    programme.receive_image("A1")
    for reader in ("berg", "costa"):
        programme.record_read("A1", reader, "recall")
    for note in ("first", "second"):
        assert programme.record_read("A1", "berg", "normal", note=note, is_correction=note == "first") == "recorded"
    with programme.database.begin_write() as db:
        reads.withdraw_read(db, programme.config, 3, "admin")
    assert programme.get_next_step("A1") == "recall"


@pytest.mark.parametrize(
    ("first_name", "second_name", "reader_count"),
    [
        ("Dr. Example", "Dr Example", 1),
        ("Example, Anna", "Prof. Dr. med. Anna Example", 1),
        ("A.B. O'Brien-Müller", "OBrien Muller AB, MD", 1),
        ("001234", "1234", 1),
        ("reader_1", "Reader1", 1),
        ("A.B.", "B.A.", 2),
        ("1-23", "12-3", 2),
        ("DR", "MD", 2),
        ("Anna Berg", "Eva Berg", 2),
    ],
)
def test_spellings_of_a_name_are_one_reader(programme, first_name, second_name, reader_count):
    programme.receive_image("A1")
    for name in (first_name, second_name):
        programme.record_read("A1", name, "normal")
        key = programme.config.reading.resolve_reader_name(name)
        assert programme.config.reading.resolve_reader_name(key) == key
    assert programme.get_workflow("A1").readers == reader_count


@pytest.mark.parametrize(
    ("accession", "fields", "age_days"),
    [
        ("777", {}, 0),
        ("777.0", {}, 0),
        ("'000-777", {}, 0),
        ("000777", {"study_uid": "1.2.3"}, 0),
        ("000777", {"patient_ids": ("other",)}, 0),
        ("other", {"study_uid": f"2.25.{int.from_bytes(b'000777')}"}, 0),
        ("000777", {}, 31),
    ],
)
def test_early_recall_that_nearly_matches_holds_the_exam(programme, monkeypatch, accession, fields, age_days):
    clock = FakeClock(monkeypatch)
    assert programme.record_read(accession, "berg", "clinical_recall", **fields) == "awaits_images"
    clock.advance_time(days=age_days)
    exam_id = programme.receive_image("000777")
    record_two_normal_reads(programme, "000777")
    programme.record_read("000777", "panel", "normal", "consensus")
    (status,) = get_node_status(programme.config.data_dir)["exams"]
    assert (status["next_step"], "unattached" in status["note"]) == ("consensus", True)
    resolve_near_match(programme, exam_id, is_same_exam=True)
    assert (programme.get_next_step("000777"), programme.get_workflow("000777").has_near_match) == ("recall", False)


@pytest.mark.parametrize("action", ["dismiss", "withdraw", "receive_its_exam", "send_again_and_correct"])
def test_near_match_reopens_a_routine_exam_until_it_is_settled(programme, action):
    exam_id = programme.receive_image("000777")
    record_two_normal_reads(programme, "000777")
    programme.record_read("777", "berg", "recall")
    assert programme.get_next_step("000777") == "consensus"
    if action == "dismiss":
        resolve_near_match(programme, exam_id, is_same_exam=False)
    elif action == "withdraw":
        with programme.database.begin_write() as db:
            reads.withdraw_read(db, programme.config, 3, "admin")
    elif action == "receive_its_exam":
        programme.receive_image("777")
    else:
        programme.record_read("000777", "berg", "recall")
        programme.record_read("000777", "berg", "normal", is_correction=True)
    assert programme.get_next_step("000777") == "routine"


def test_near_match_stored_before_an_upgrade_is_applied_at_startup(programme):
    programme.receive_image("000777")
    record_two_normal_reads(programme, "000777")
    programme.record_read("777", "berg", "recall")
    programme.execute_statement(workflows.update().values(next_step="routine", has_near_match=False))
    with programme.database.begin_write() as db:
        workflow.apply_policy_change(db, programme.config)
    assert programme.get_next_step("000777") == "consensus"


def test_contradictory_or_rounded_identifiers_are_refused(programme, sender):
    programme.receive_image("A1")
    assert "different exams" in sender.send_read("rest", "A1", "berg", "recall", study_uid="1.2.3")
    assert "rounded" in sender.send_read("hl7", "1.23457E+11", "berg", "recall")


@pytest.mark.parametrize("channel", CHANNELS)
def test_consensus_against_a_recall_needs_a_second_person(programme, sender, channel):
    for accession in ("A1", "A2", "A3"):
        programme.receive_image(accession)
        programme.record_read(accession, "berg", "normal")
        programme.record_read(accession, "costa", "recall")
    for opinion, partner in (("normal", ""), ("technical_repeat", ""), ("normal", "Dr. Berg")):
        assert "second person" in sender.send_read(channel, "A1", "berg", opinion, agreed_with=partner, **PANEL)
    sender.send_read(channel, "A1", "berg", "normal", agreed_with="costa", **PANEL)
    sender.send_read(channel, "A2", "osei", "normal", **PANEL)
    sender.send_read(channel, "A3", "berg", "recall", **PANEL)
    assert [programme.get_next_step(accession) for accession in ("A1", "A2", "A3")] == ["routine", "routine", "recall"]


def test_later_consensus_lowers_a_consensus_recall_only_as_a_correction(programme):
    programme.receive_image("A1")
    record_two_normal_reads(programme, "A1")
    programme.record_read("A1", "berg", "recall", "consensus")
    programme.record_read("A1", "panel", "normal", "consensus")
    assert programme.get_next_step("A1") == "consensus"
    programme.record_read("A1", "panel", "normal", "consensus", is_correction=True)
    assert programme.get_next_step("A1") == "routine"


def test_consensus_on_one_breast_does_not_overrule_the_other(programme):
    programme.receive_image("A1")
    programme.record_read("A1", "berg", "recall", site="L")
    programme.record_read("A1", "costa", "normal")
    programme.record_read("A1", "panel", "normal", "consensus", site="R")
    assert programme.get_next_step("A1") == "consensus"
    programme.record_read("A1", "panel", "normal", "consensus", site="L")
    assert programme.get_next_step("A1") == "routine"


@pytest.mark.parametrize("policy", ["shadow", "second_reader", "triage", "safety_net"])
@pytest.mark.parametrize(("opinion", "step"), [("clinical_recall", "recall"), ("technical_repeat", "repeat")])
def test_one_clinical_recall_or_technical_repeat_does_not_unblind(tmp_path, policy, opinion, step):
    programme = ScreeningProgramme(tmp_path, policy, calibrated=False)
    programme.create_exam_with_result("A1")
    programme.record_read("A1", "berg", opinion)
    state = programme.get_workflow("A1")
    assert (state.next_step, state.blind, state.released) == (step, True, False)
    programme.record_read("A1", "berg", "normal", is_correction=True)
    programme.record_read("A1", "costa", "normal")
    assert (programme.get_next_step("A1"), programme.get_workflow("A1").blind) == ("routine", False)


def test_unblinded_exam_takes_no_independent_read_and_needs_two_people(tmp_path):
    programme = ScreeningProgramme(tmp_path)
    programme.create_exam_with_result("A1")
    programme.record_read("A1", "berg", "normal")
    with programme.database.begin_write() as db:
        reads.withdraw_read(db, programme.config, 1, "admin")
    record_two_normal_reads(programme, "A1")
    assert (programme.get_next_step("A1"), programme.get_workflow("A1").readers) == ("consensus", 0)
    with pytest.raises(ReadConflictError, match="second person"):
        programme.record_read("A1", "costa", "normal", "consensus")
    programme.record_read("A1", "costa", "normal", "consensus", agreed_with="osei")
    assert programme.get_next_step("A1") == "routine"
    programme.record_read("A1", "novak", "recall")
    assert programme.get_next_step("A1") == "consensus"
