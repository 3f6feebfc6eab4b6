"""Validation, deduplication and recording of human reads, from every source."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sqlalchemy import Connection, select

from node.config.loader import Config
from node.config.reading import normalise_accession_loosely, normalise_name
from node.reading import history, matching, workflow
from node.reading.deduplication import ReadLog, was_imported
from node.reading.records import ReadRecord, WorkflowRecord
from node.reading_policy import Opinion, Read, ReadingState, Role
from node.runtime import clock
from node.store import audit
from node.store.records import ExamRecord, fetch_all, fetch_first, fetch_one
from node.store.tables.exams import exams
from node.store.tables.reading import reads, workflows

ReadSource = Literal["console", "api", "csv", "hl7"]
RecordingOutcome = Literal["recorded", "awaits_images", "already_recorded"]
MAX_NAME_LENGTH = 200
MAX_NOTE_LENGTH = 2000
MAX_READS_PER_EXAM = 200  # the policy compares an exam's reads pairwise
LATERALITY_BY_CODE = {  # the numbers are SNOMED CT's: left, and left breast
    **dict.fromkeys(("l", "lt", "left", "7771000", "80248007"), "L"),
    **dict.fromkeys(("r", "rt", "right", "24028007", "73056007"), "R"),
}


class ReadError(Exception):
    """A read is invalid. The message gives the reason, and names no patient."""


class ReadConflictError(ReadError):
    """The exam's state does not permit this read."""


class StaleExamError(ReadConflictError):
    """The exam has changed since the client loaded it."""


class SecondPersonRequiredError(ReadConflictError):
    """One of the exam's readers may not give this consensus alone."""


@dataclass(frozen=True)
class NewRead:
    reader: str
    opinion: Opinion
    role: Role = "reader"
    study_uid: str = ""
    accession: str = ""
    patient_ids: tuple[str, ...] = ()  # if not empty, must include the exam's patient ID
    note: str = ""
    message_digest: str | None = None  # of the HL7 message
    is_correction: bool = False  # this and the next three are described in `Read`
    agreed_with: str = ""
    site: str = ""
    procedure: str = ""
    has_current_version: bool = False  # the client has proved that it saw the exam's present state

    def to_policy_read(self, config: Config) -> Read:
        reader, agreed_with = map(config.reading.resolve_reader_name, (self.reader, self.agreed_with))
        return Read(reader, self.opinion, self.role, self.is_correction, agreed_with, self.site, self.procedure)


@dataclass(frozen=True)
class PlannedRead:
    read: NewRead
    exam_id: int | None
    outcome: RecordingOutcome


def parse_laterality(code: str) -> str:
    """Return L or R, or "" (the whole exam) for any other `code`."""
    return LATERALITY_BY_CODE.get(normalise_name(code), "")


def pair_consensus_reads(config: Config, batch: Sequence[NewRead]) -> list[NewRead]:
    """Set `agreed_with` on each consensus that a second person also gives in `batch`, under the same identifiers."""
    authors: defaultdict[object, dict[str, str]] = defaultdict(dict)
    for read in batch:
        key = _get_identifiers(read), read.role, read.opinion, read.site
        authors[key][config.reading.resolve_reader_name(read.reader)] = read.reader

    def find_second_person(read: NewRead) -> str:
        names = authors[_get_identifiers(read), "consensus", read.opinion, read.site]
        return next((name for key, name in names.items() if key != config.reading.resolve_reader_name(read.reader)), "")

    return [
        replace(read, agreed_with=read.agreed_with or find_second_person(read)) if read.role == "consensus" else read
        for read in batch
    ]


def validate_read(db: Connection, read: NewRead) -> int | None:
    """Return the ID of the exam that `read` names, or None before its images arrive. Raises ReadError."""
    if not any(map(str.isalnum, read.reader)):
        raise ReadError("the read names no reader")
    if read.agreed_with and not any(map(str.isalnum, read.agreed_with)):
        raise ReadError("agreed_with must be a name, or empty")
    accession_key = normalise_name(read.accession)
    if not read.study_uid and not accession_key:
        raise ReadError("the read names no exam: give an accession number or a study UID")
    names = read.reader, read.agreed_with, read.study_uid, read.accession, read.site, read.procedure
    if max(map(len, names)) > MAX_NAME_LENGTH or len(read.note) > MAX_NOTE_LENGTH:
        raise ReadError(f"a name or identifier may have {MAX_NAME_LENGTH} characters, and a note {MAX_NOTE_LENGTH}")
    query = select(exams).join(workflows).where(exams.c.ignored.is_(None)).limit(2)
    matches = fetch_all(db, ExamRecord, query.where(exams.c.study_uid == read.study_uid)) if read.study_uid else []
    if accession_key and not matches:
        matches = fetch_all(db, ExamRecord, query.where(workflows.c.accession_key == accession_key))
    if not matches:
        reason = matching.describe_rounded_accession(read.accession)
    elif len(matches) > 1 and not read.study_uid:
        reason = "several exams have this accession number: give the study UID"
    else:
        reason = matching.find_identifier_mismatch(matches[0], read.study_uid, accession_key, read.patient_ids)
    if reason:
        raise ReadError(reason)
    return matches[0].id if matches else None


def plan_reads(db: Connection, config: Config, new_reads: Iterable[NewRead], source: ReadSource) -> list[PlannedRead]:
    """Decide each read's outcome without writing. A consensus follows its batch's reads. Raises ReadError."""
    reads_by_exam: defaultdict[tuple[int | None, object], list[NewRead]] = defaultdict(list)
    for read in sorted(new_reads, key=lambda read: read.role == "consensus"):
        exam_id = validate_read(db, read)
        reads_by_exam[exam_id, None if exam_id else _get_identifiers(read)].append(read)
    return [
        planned_read
        for (exam_id, _), exam_reads in reads_by_exam.items()
        for planned_read in _plan_exam_reads(db, config, exam_id, exam_reads, source)
    ]


def record_reads(
    db: Connection, config: Config, new_reads: Iterable[NewRead], source: ReadSource, actor: str
) -> list[RecordingOutcome]:
    """Store all of `new_reads` before updating their exams, so that no intermediate step is announced."""
    plan = plan_reads(db, config, new_reads, source)
    records = [_insert_read(db, config, item, source, actor) for item in plan if item.outcome != "already_recorded"]
    for exam_id in dict.fromkeys(record.exam_id for record in records if record.exam_id):
        workflow.update_reading_state(db, config, exam_id, actor)
    workflow.update_near_matching_exams(db, config, [record for record in records if not record.exam_id], actor)
    return [item.outcome for item in plan]


def withdraw_read(db: Connection, config: Config, read_id: int, actor: str) -> int | None:
    """Withdraw a misfiled read with its copies, and return its exam's ID. The audit trail keeps them."""
    if (read := fetch_first(db, ReadRecord, select(reads).filter_by(id=read_id, withdrawn_at=None))) is None:
        return None
    identifiers = {} if read.exam_id else {"study_uid": read.study_uid, "accession_key": read.accession_key}
    query = select(reads).filter_by(exam_id=read.exam_id, reader=read.reader, withdrawn_at=None, **identifiers)
    for record in fetch_all(db, ReadRecord, query):
        if history.to_policy_read(config, read).is_copy_of(history.to_policy_read(config, record)):
            history.mark_read_withdrawn(db, record, actor)
    if read.exam_id:
        workflow.update_reading_state(db, config, read.exam_id, actor)
    else:
        workflow.update_near_matching_exams(db, config, [read], actor)
    return read.exam_id


def resolve_near_match(
    db: Connection, config: Config, exam_id: int, read_id: int, actor: str, *, is_same_exam: bool
) -> None:
    """Attach a near match to the exam, or record that it belongs to another."""
    if (read := next((read for read in matching.list_near_matches(db, exam_id) if read.id == read_id), None)) is None:
        raise ReadConflictError(f"read {read_id} is not an unresolved near match of this exam")
    outcome = "attached" if is_same_exam else "dismissed"
    audit.record_event(db, actor, "near_match_settled", exam_id, read=read.id, reader=read.reader_name, outcome=outcome)
    if is_same_exam:
        history.attach_read(db, exam_id, read, actor)
    else:
        db.execute(reads.update().filter_by(id=read.id).values(dismissed_exam_ids=[*read.dismissed_exam_ids, exam_id]))
    workflow.update_near_matching_exams(db, config, [read], actor)


def _get_identifiers(read: NewRead) -> tuple[str, str, tuple[str, ...]]:
    return read.study_uid, normalise_name(read.accession), read.patient_ids


def _plan_exam_reads(
    db: Connection, config: Config, exam_id: int | None, exam_reads: Sequence[NewRead], source: ReadSource
) -> list[PlannedRead]:
    exam = fetch_first(db, WorkflowRecord, select(workflows).filter_by(exam_id=exam_id)) if exam_id else None
    identifiers = _get_identifiers(exam_reads[0])
    if exam:
        stored = fetch_all(db, ReadRecord, select(reads).filter_by(exam_id=exam_id).order_by(reads.c.id))
        records = [record for record in stored if record.withdrawn_at is None]
    else:
        stored = matching.list_unattached_reads(db, *identifiers[:2])
        records = list(filter(matching.is_awaiting_images, stored))

    def has_same_identifiers(record: ReadRecord) -> bool:
        return bool(exam) or identifiers == (record.study_uid, record.accession_key, tuple(record.patient_ids))

    imported = [
        history.to_policy_read(config, row) for row in stored if row.source == "csv" and has_same_identifiers(row)
    ]
    outdated_count = history.count_reads_until(records, exam.late_read_id) if exam and source != "csv" else 0
    log = ReadLog(
        [history.to_policy_read(config, record) for record in records],
        [record.note for record in records],
        {index for index, record in enumerate(records) if not has_same_identifiers(record)},
        outdated_count,
    )

    def compute_state() -> ReadingState:
        return history.compute_state(config, exam, records, log.reads[len(records) :])

    has_consensus_recall = any(
        read.role == "consensus" and read.to_policy_read(config).is_recall for read in exam_reads
    )
    plan = []
    for new_read in exam_reads:
        read, note = new_read.to_policy_read(config), new_read.note.strip()
        disposition = log.classify_read(read, note, compute_state(), has_current_version=new_read.has_current_version)
        if disposition == "skip" or (source == "csv" and was_imported(read, imported)):
            plan.append(PlannedRead(new_read, exam_id, "already_recorded"))
            continue
        if disposition == "store_as_conflict":
            new_read = replace(new_read, is_correction=False)
        log.reads.append(new_read.to_policy_read(config))
        log.notes.append(note)
        if len(log.reads) > MAX_READS_PER_EXAM:
            raise ReadError(f"an exam may have {MAX_READS_PER_EXAM} reads")
        can_overrule = read.role == "consensus" and not has_consensus_recall
        if can_overrule and len(log.reads) - 1 in compute_state().unilateral_indexes:
            raise SecondPersonRequiredError(
                "this consensus overrules a recall or replaces a read, so it needs a second person: name one in "
                "agreed_with (in HL7, a second OBX-16), or have someone who has not read the exam record it"
            )
        plan.append(PlannedRead(new_read, exam_id, "recorded" if exam else "awaits_images"))
    return plan


def _insert_read(db: Connection, config: Config, planned: PlannedRead, source: ReadSource, actor: str) -> ReadRecord:
    read = planned.read
    values = {
        "exam_id": planned.exam_id,
        "study_uid": read.study_uid,
        "accession_key": normalise_name(read.accession),
        "loose_accession": normalise_accession_loosely(read.accession),
        "reader": config.reading.resolve_reader_name(read.reader),
        "reader_name": " ".join(read.reader.split()),
        "agreed_with": " ".join(read.agreed_with.split()) if read.role == "consensus" else "",
        "note": read.note.strip(),
        "source": source,
        "message": read.message_digest,
        "created_at": clock.get_time(),
        **{
            name: getattr(read, name)
            for name in ("patient_ids", "role", "opinion", "is_correction", "site", "procedure")
        },
    }
    record = fetch_one(db, ReadRecord, reads.insert().returning(reads), values)
    if planned.exam_id is None:
        audit.record_event(db, actor, "early_read", read=record.id, reader=record.reader_name, source=source)
    else:
        history.audit_read(db, actor, planned.exam_id, record)
    return record
