"""Matches reads to exams by their identifiers.

A near match is an unattached recall or technical repeat with an exam's study UID or `loose_accession`.
"""

import re
from collections.abc import Sequence

from sqlalchemy import Connection, and_, bindparam, exists, or_, select

from node.config.reading import normalise_accession_loosely, normalise_name
from node.reading.records import ReadRecord
from node.runtime import clock
from node.store.records import ExamRecord, fetch_all
from node.store.tables.exams import exams
from node.store.tables.reading import reads, workflows

EARLY_READ_DAYS = 30  # an accession number can be reused, so an older read is at most a near match

_IS_UNATTACHED = reads.c.exam_id.is_(None)  # in each operand of OR, so that SQLite uses the partial indexes
_UNATTACHED_READS = (
    select(reads)
    .where(
        or_(
            and_(_IS_UNATTACHED, reads.c.study_uid == bindparam("study_uid")),
            and_(_IS_UNATTACHED, reads.c.loose_accession == bindparam("loose_accession")),
        )
    )
    .order_by(reads.c.id)
)
_IDENTIFIERS = select(exams.c.study_uid, workflows.c.accession_key).join(workflows).where(exams.c.id == bindparam("id"))


def list_unattached_reads(db: Connection, study_uid: str, accession: str) -> list[ReadRecord]:
    """Return the unattached reads with `study_uid` or nearly `accession`, oldest first, withdrawn ones included."""
    parameters = {"study_uid": study_uid or None, "loose_accession": normalise_accession_loosely(accession) or None}
    return fetch_all(db, ReadRecord, _UNATTACHED_READS, parameters)


def list_early_reads(db: Connection, exam: ExamRecord) -> list[ReadRecord]:
    """Return the reads that arrived before `exam`, and whose identifiers match it exactly."""
    return [
        read
        for read in list_unattached_reads(db, exam.study_uid, exam.accession)
        if (read.study_uid == exam.study_uid or read.accession_key == normalise_name(exam.accession))
        and is_awaiting_images(read)
        and not find_identifier_mismatch(exam, read.study_uid, read.accession_key, read.patient_ids)
    ]


def is_awaiting_images(read: ReadRecord) -> bool:
    return read.withdrawn_at is None and read.created_at > clock.get_time() - EARLY_READ_DAYS * 86400


def list_near_matches(db: Connection, exam_id: int) -> list[ReadRecord]:
    """Return the exam's unresolved near matches. Sending a read again with the right identifiers resolves it."""
    study_uid, accession_key = db.execute(_IDENTIFIERS, {"id": exam_id}).one()
    return [
        read
        for read in list_unattached_reads(db, study_uid, accession_key)
        if read.opinion != "normal"
        and read.withdrawn_at is None
        and exam_id not in read.dismissed_exam_ids
        and not _was_sent_again(db, exam_id, read)
    ]


def list_near_matching_exams(db: Connection, read: ReadRecord) -> list[int]:
    """Return the IDs of the exams for which `read`, if it is unattached, could be a near match."""
    if read.opinion == "normal":
        return []
    by_accession = select(workflows.c.exam_id).where(workflows.c.loose_accession == read.loose_accession)
    by_study = select(workflows.c.exam_id).join(exams).where(exams.c.study_uid == read.study_uid)
    return list(db.scalars(by_study.union(by_accession) if read.loose_accession else by_study))


def list_unattached_abnormal_reads(db: Connection) -> list[ReadRecord]:
    query = select(reads).where(_IS_UNATTACHED, reads.c.withdrawn_at.is_(None), reads.c.opinion != "normal")
    return fetch_all(db, ReadRecord, query)


def find_identifier_mismatch(
    exam: ExamRecord, study_uid: str, accession_key: str, patient_ids: Sequence[str]
) -> str | None:
    """Describe the identifier of a read that contradicts `exam`, or return None."""
    has_other_accession = exam.accession and accession_key not in ("", normalise_name(exam.accession))
    if study_uid not in ("", exam.study_uid) or has_other_accession:
        return "the accession number and the study UID name different exams"
    patient_key = normalise_name(exam.patient_id)
    if patient_ids and patient_key not in map(normalise_name, patient_ids):
        lacks_zeros = patient_key.lstrip("0") in patient_ids
        return f"the patient ID is not that of the exam's images{': it lacks its leading zeros' if lacks_zeros else ''}"
    return None


def find_zero_padded_accession(db: Connection, accession: str) -> str | None:
    """Return a stored accession number that equals `accession` but for leading zeros, which spreadsheets drop."""
    query = select(workflows.c.accession_key).filter_by(loose_accession=normalise_accession_loosely(accession))
    matches = (key for key in db.scalars(query) if key != accession and key == accession.zfill(len(key)))
    return next(matches, None) if accession.isdigit() else None


def describe_rounded_accession(accession: str) -> str | None:
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+", accession, re.IGNORECASE):
        return f"a spreadsheet has rounded the accession number to {accession}: format it as text"
    return None


def _was_sent_again(db: Connection, exam_id: int, read: ReadRecord) -> bool:
    copies = select(reads.c.id).filter_by(exam_id=exam_id, reader=read.reader, role=read.role, opinion=read.opinion)
    return bool(db.scalar(select(exists(copies.where(reads.c.id > read.id, reads.c.withdrawn_at.is_(None))))))
