"""What a logged-in user may record on an exam, and the version token that detects a stale page."""

import hashlib
from dataclasses import replace
from typing import Literal, get_args

from sqlalchemy import Connection, exists, select

from node.config.loader import Config
from node.reading import history, reads
from node.reading.blinding import ExamWorkflow, ResultVisibility
from node.reading.reads import (
    NewRead,
    ReadConflictError,
    ReadSource,
    RecordingOutcome,
    SecondPersonRequiredError,
    StaleExamError,
)
from node.reading_policy import Opinion, Read, Role
from node.store.tables.accounts import users
from node.store.tables.exams import exams
from node.store.tables.reading import reads as reads_table

ReadAction = Literal["read", "correct_read", "late_recall", "consensus", "correct_consensus"]
CONSENSUS_ACTIONS: tuple[ReadAction, ...] = ("consensus", "correct_consensus")


def list_permitted_actions(db: Connection, visibility: ResultVisibility, exam: ExamWorkflow) -> list[ReadAction]:
    """Return the reader's actions, the default first. For one of the exam's readers that is never the consensus."""
    if visibility.reader is None or exam.next_step is None:
        return []
    panel_actions: list[ReadAction] = []
    if exam.next_step == "consensus":
        panel_actions = ["consensus"]
    elif visibility.can_see_reads(exam) and _has_consensus(db, exam):
        panel_actions = ["correct_consensus"]
    if visibility.has_read(exam):
        return ["correct_read", *panel_actions]
    is_independent = not visibility.can_see_reads(exam) and exam.unblinded_read_id is None
    return [*panel_actions, "read" if is_independent else "late_recall"]


def list_permitted_opinions(action: ReadAction) -> list[Opinion]:
    return [opinion for opinion in get_args(Opinion) if (action, opinion) != ("late_recall", "normal")]


def needs_second_person(db: Connection, config: Config, visibility: ResultVisibility, exam: ExamWorkflow) -> bool:
    """Return whether this reader's consensus, unless it is a recall, must name someone else in `agreed_with`."""
    if not (visibility.reader and visibility.can_see_reads(exam)):
        return False
    records, consensus = history.list_reads(db, exam.id), Read(visibility.reader, "normal", "consensus", True)
    return len(records) in history.compute_state(config, exam, records, [consensus]).unilateral_indexes


def compute_exam_version(db: Connection, visibility: ResultVisibility, exam: ExamWorkflow) -> str:
    """Return a token that changes with the images and with all that the user may see of the reads, and nothing else."""
    image_change_count = db.scalar(select(exams.c.changes).filter_by(id=exam.id))
    records = history.list_reads(db, exam.id)
    read_ids = [read.id for read in records if visibility.reader is None or visibility.can_see_read(exam, read)]
    state = exam.id, image_change_count, read_ids, visibility.get_visible_step(exam), exam.has_near_match
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]


def require_current_version(db: Connection, visibility: ResultVisibility, exam: ExamWorkflow, version: str) -> None:
    if version != compute_exam_version(db, visibility, exam):
        raise StaleExamError("this exam changed while you had it open, so review it again")


def submit_action(
    db: Connection,
    config: Config,
    visibility: ResultVisibility,
    exam: ExamWorkflow,
    action: ReadAction,
    opinion: Opinion,
    *,
    reader_name: str,
    version: str,
    note: str = "",
    agreed_with: str = "",
) -> RecordingOutcome:
    """Record a console form. A consensus from a current page replaces any earlier one."""
    role: Role = "consensus" if action in CONSENSUS_ACTIONS else "reader"
    is_correction = action == "correct_read" or (role == "consensus" and _has_consensus(db, exam))
    read = NewRead(
        reader_name, opinion, role, exam.study_uid, note=note, is_correction=is_correction, agreed_with=agreed_with
    )
    return submit_read(db, config, visibility, exam, read, "console", reader_name, version)


def submit_read(
    db: Connection,
    config: Config,
    visibility: ResultVisibility,
    exam: ExamWorkflow,
    read: NewRead,
    source: ReadSource,
    actor: str,
    version: str | None,
) -> RecordingOutcome:
    """Check `version`, if given, and a reader's permission, and record `read`. Raises ReadError."""
    if version is not None:
        try:
            require_current_version(db, visibility, exam, version)
        except StaleExamError:
            if _is_double_submit(db, config, exam, read):
                return "already_recorded"
            raise
    if visibility.reader:
        _require_permission(list_permitted_actions(db, visibility, exam), exam, read)
        _require_known_second_person(db, config, visibility, exam, read)
    return reads.record_reads(db, config, [replace(read, has_current_version=version is not None)], source, actor)[0]


def _require_permission(actions: list[ReadAction], exam: ExamWorkflow, read: NewRead) -> None:
    if read.role == "consensus":
        if not set(actions) & set(CONSENSUS_ACTIONS):
            raise ReadConflictError("this exam is not waiting for a consensus")
        if exam.has_near_match and read.opinion == "normal":
            raise ReadConflictError("an administrator must first attach or dismiss a read that may be this exam's")
    elif read.opinion == "normal" and not {"read", "correct_read"} & set(actions):
        raise ReadConflictError("this exam takes no further independent read, so only a recall or repeat can be added")


def _require_known_second_person(
    db: Connection, config: Config, visibility: ResultVisibility, exam: ExamWorkflow, read: NewRead
) -> None:
    """Refuse a placeholder, or another spelling of the reader's own name, where `agreed_with` is required."""
    consensus = read.to_policy_read(config)
    if read.role != "consensus" or consensus.is_recall or not consensus.agreed_with:
        return
    names = [
        *config.reading.readers,
        *db.scalars(select(users.c.name).filter_by(role="reader")),
        *(record.reader for record in history.list_reads(db, exam.id)),
    ]
    has_reads = exists().where(reads_table.c.reader == consensus.agreed_with, reads_table.c.withdrawn_at.is_(None))
    is_known = consensus.agreed_with in map(config.reading.resolve_reader_name, names) or db.scalar(select(has_reads))
    if not is_known and needs_second_person(db, config, visibility, exam):
        raise SecondPersonRequiredError(
            "agreed_with must name a second person with a reader's login, a read or an entry in reading.readers"
        )


def _has_consensus(db: Connection, exam: ExamWorkflow) -> bool:
    return any(read.role == "consensus" for read in history.list_reads(db, exam.id))


def _is_double_submit(db: Connection, config: Config, exam: ExamWorkflow, read: NewRead) -> bool:
    """Return whether `read` equals the exam's newest read, and no image has arrived since."""
    submitted = config.reading.resolve_reader_name(read.reader), read.role, read.opinion, read.site, read.note.strip()
    return any(
        (record.reader, record.role, record.opinion, record.site, record.note) == submitted
        and record.is_correction >= (read.is_correction and read.role == "reader")
        and record.id > (exam.late_read_id or 0)
        for record in history.list_reads(db, exam.id)[-1:]
    )
