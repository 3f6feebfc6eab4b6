"""Import of human reads from a CSV or .xlsx file."""

import time
from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path
from typing import get_args

from sqlalchemy import Connection

from node.config.loader import Config
from node.config.reading import normalise_name
from node.csv_io import CsvRow, read_rows
from node.reading import matching, reads
from node.reading.reads import NewRead, ReadError, RecordingOutcome
from node.reading_policy import Opinion, Role
from node.store.database import Database

EXAM_IDENTIFIER_COLUMNS = ("accession", "study_uid")
EXAMS_PER_TRANSACTION = 200
LOCK_RELEASE_SECONDS = 0.12  # SQLite's busy handler retries every 0.1 s


def import_reads(database: Database, config: Config, source: Path, actor: str) -> Counter[RecordingOutcome]:
    """Validate every row, then record the reads in short transactions that do not block intake."""
    rows_by_exam: defaultdict[object, list[tuple[CsvRow, NewRead]]] = defaultdict(list)
    with database.begin_read() as db:
        for row in read_rows(source, (EXAM_IDENTIFIER_COLUMNS, "reader", "opinion")):
            read = _parse_read(row)
            try:
                exam_id = reads.validate_read(db, read)
            except ReadError as error:
                raise row.create_error(str(error)) from None
            if not (exam_id or read.study_uid) and (padded := matching.find_zero_padded_accession(db, read.accession)):
                raise row.create_error(f"there is an exam {padded} but no {read.accession}: format the column as text")
            rows_by_exam[exam_id or read.study_uid or normalise_name(read.accession)].append((row, read))
        groups = [_select_exam_reads(db, config, rows) for rows in rows_by_exam.values()]

    outcomes: Counter[RecordingOutcome] = Counter()
    for start in range(0, len(groups), EXAMS_PER_TRANSACTION):
        if start:
            time.sleep(LOCK_RELEASE_SECONDS)
        batch = [read for group in groups[start : start + EXAMS_PER_TRANSACTION] for read in group]
        with database.begin_write() as db:
            outcomes.update(reads.record_reads(db, config, batch, "csv", actor))
    return outcomes


def parse_exam_identifiers(row: CsvRow) -> tuple[str, str]:
    """Return the study UID and accession number of `row`. One of them may be empty."""
    if not any(row[column] for column in EXAM_IDENTIFIER_COLUMNS):
        raise row.create_error("accession and study_uid are both empty")
    if reason := matching.describe_rounded_accession(row["accession"]):
        raise row.create_error(reason)
    return row["study_uid"], row["accession"]


def _parse_read(row: CsvRow) -> NewRead:
    role: Role = row.parse_choice("role", get_args(Role)) if row["role"] else "reader"
    return NewRead(
        row["reader"],
        row.parse_choice("opinion", get_args(Opinion)),
        role,
        *parse_exam_identifiers(row),
        patient_ids=(row["patient_id"],) if row["patient_id"] else (),
        note=row["note"],
        is_correction=bool(row["correction"]) and row.parse_boolean("correction"),
        agreed_with=row["agreed_with"],
        site=reads.parse_laterality(row["laterality"]),
    )


def _select_exam_reads(db: Connection, config: Config, rows: list[tuple[CsvRow, NewRead]]) -> list[NewRead]:
    """Return one exam's reads, without those that a later row corrects. Raises CsvError for an ambiguous row."""
    if len(rows) > reads.MAX_READS_PER_EXAM:
        raise rows[-1][0].create_error(f"this exam has {len(rows)} rows, and may have {reads.MAX_READS_PER_EXAM}")
    policy_reads = [read.to_policy_read(config) for _, read in rows]
    indexes = [
        index
        for index, read in enumerate(policy_reads)
        if not any(later.is_correction and later.covers_read(read) for later in policy_reads[index + 1 :])
    ]
    for earlier_index, index in combinations(indexes, 2):
        earlier, later = policy_reads[earlier_index], policy_reads[index]
        is_same_observation = later.covers_read(earlier) and earlier.covers_read(later)
        if is_same_observation and later.opinion != earlier.opinion and not earlier.is_correction:
            author = "the same reader" if later.role == "reader" else "consensus"
            raise rows[index][0].create_error(
                f"{author} says {earlier.opinion} of this exam on line {rows[earlier_index][0].line_number}: "
                "keep the row that is right, or put 1 in a column named correction"
            )
    exam_reads = reads.pair_consensus_reads(config, [rows[index][1] for index in indexes])
    if consensus_rows := [rows[index][0] for index in indexes if policy_reads[index].role == "consensus"]:
        try:
            reads.plan_reads(db, config, exam_reads, "csv")
        except ReadError as error:
            raise consensus_rows[-1].create_error(str(error)) from None
    return exam_reads
