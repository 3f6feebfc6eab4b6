import pytest

from node.reading import actions
from node.reading.blinding import EXAMS_QUERY, ExamWorkflow, ResultVisibility
from node.reading.reads import ReadConflictError, StaleExamError
from node.store.records import fetch_one
from node.store.tables.reading import reads
from tests.support.console_client import add_user
from tests.support.screening import ScreeningProgramme


class ExamPage:
    """The only exam, as one reader loaded it."""

    def __init__(self, programme, reader):
        self.programme, self.visibility = programme, ResultVisibility(reader)
        with programme.database.begin_read() as db:
            exam = fetch_one(db, ExamWorkflow, EXAMS_QUERY)
            self.version = actions.compute_exam_version(db, self.visibility, exam)
            self.actions = actions.list_permitted_actions(db, self.visibility, exam)
            self.needs_second_person = actions.needs_second_person(db, programme.config, self.visibility, exam)

    def submit_action(self, action, opinion, **fields):
        fields |= {"reader_name": self.visibility.reader, "version": self.version}
        with self.programme.database.begin_write() as db:
            exam = fetch_one(db, ExamWorkflow, EXAMS_QUERY)
            return actions.submit_action(db, self.programme.config, self.visibility, exam, action, opinion, **fields)


@pytest.fixture
def programme(tmp_path):
    programme = ScreeningProgramme(tmp_path, "safety_net")
    programme.create_exam_with_result("A1")
    return programme


def submit_independent_reads(programme, *opinions):
    """Both pages are open at once: a blinded read does not make the other page stale."""
    for page, opinion in [(ExamPage(programme, reader), opinions[index]) for index, reader in enumerate("ab")]:
        assert page.actions == ["read"]
        assert [page.submit_action("read", opinion) for _ in range(2)] == ["recorded", "already_recorded"]


@pytest.mark.parametrize("opinion", ["normal", "technical_repeat", "recall"])
def test_stale_consensus_page_is_refused_for_every_opinion(programme, opinion):
    submit_independent_reads(programme, "normal", "recall")
    first_page, second_page = ExamPage(programme, "c"), ExamPage(programme, "d")
    first_page.submit_action("consensus", "recall")
    with pytest.raises(StaleExamError):
        second_page.submit_action("consensus", opinion)
    assert (programme.get_next_step("A1"), len(programme.select_rows(reads))) == ("recall", 3)
    ExamPage(programme, "d").submit_action("correct_consensus", "normal")
    assert programme.get_next_step("A1") == "routine"


def test_reader_defaults_to_her_own_read_and_cannot_overrule_alone(programme):
    submit_independent_reads(programme, "normal", "recall")
    page, third_page = ExamPage(programme, "a"), ExamPage(programme, "c")
    assert (page.actions, page.needs_second_person) == (["correct_read", "consensus"], True)
    assert (third_page.actions, third_page.needs_second_person) == (["consensus", "late_recall"], False)
    with pytest.raises(ReadConflictError, match="second person"):
        page.submit_action("consensus", "normal")
    page.submit_action("consensus", "normal", agreed_with="b")
    assert programme.get_next_step("A1") == "routine"


@pytest.mark.parametrize("second_person", ["login", "alias", "other exam"])
def test_second_person_must_be_a_known_reader(tmp_path, second_person):
    programme = ScreeningProgramme(tmp_path, "second_reader", readers={"lind": ["alias"]})
    programme.create_exam_with_result("A1")
    add_user(programme, "login", "reader")
    add_user(programme, "admin", "administrator")
    programme.record_read("A2", "other exam", "normal")
    ExamPage(programme, "berg").submit_action("read", "recall")
    page = ExamPage(programme, "berg")
    for name in ("none", "n/a", "A. Berg", "admin"):
        with pytest.raises(ReadConflictError, match="second person"):
            page.submit_action("consensus", "normal", agreed_with=name)
    assert programme.get_next_step("A1") == "consensus"
    page.submit_action("consensus", "normal", agreed_with=second_person)
    assert programme.get_next_step("A1") == "routine"


def test_reader_can_correct_back_and_forth_from_current_pages(programme):
    submit_independent_reads(programme, "normal", "recall")
    for opinion, step in [("normal", "routine"), ("recall", "consensus")] * 2:
        ExamPage(programme, "b").submit_action("correct_read", opinion)
        assert programme.get_next_step("A1") == step


def test_reader_who_has_not_read_can_add_a_recall_but_no_normal(programme):
    submit_independent_reads(programme, "normal", "normal")
    page = ExamPage(programme, "c")
    assert page.actions == ["late_recall"]
    with pytest.raises(ReadConflictError, match="no further independent read"):
        page.submit_action("late_recall", "normal")
    page.submit_action("late_recall", "recall")
    assert programme.get_next_step("A1") == "consensus"
