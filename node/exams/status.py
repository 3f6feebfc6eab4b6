"""The data of `mammocad status`. It uses plain SQL, since importing SQLAlchemy takes longer than the whole command."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from node.runtime import clock
from node.runtime.retry import PERMANENT_FAILURE_COUNT
from node.store import integrity
from node.store.files import DATABASE_FILENAME, StoreError
from node.store.states import IGNORE_REASON_TEXTS, UNDELIVERED_STATES, DeliveryState, ExamState

type Json = dict[str, Any]

_UNDELIVERED = ", ".join(f"'{state}'" for state in UNDELIVERED_STATES)
_REFUSED = f"'{DeliveryState.REFUSED}'"
# The unary plus makes SQLite use the index on exam_id.
_HAS_DELIVERY = "EXISTS (SELECT 1 FROM deliveries WHERE exam_id = exams.id AND +state IN ({}))"

# An exam with no destination has nothing to deliver, so it counts as delivered.
_EXAM_STATE = f"""CASE
    WHEN exams.ignored IS NOT NULL THEN '{ExamState.IGNORED}'
    WHEN exams.failed_tries >= {PERMANENT_FAILURE_COUNT} THEN '{ExamState.FAILED}'
    WHEN exams.due_at <= :now THEN '{ExamState.QUEUED}'
    WHEN exams.due_at IS NOT NULL THEN '{ExamState.RECEIVING}'
    WHEN {_HAS_DELIVERY.format(_REFUSED)} THEN '{ExamState.FAILED}'
    WHEN {_HAS_DELIVERY.format(_UNDELIVERED)} THEN '{ExamState.DELIVERING}'
    WHEN {_HAS_DELIVERY.format(f"'{DeliveryState.HELD}'")} THEN '{ExamState.HELD}'
    WHEN EXISTS (SELECT 1 FROM workflows WHERE exam_id = exams.id AND NOT released) THEN '{ExamState.HELD}'
    ELSE '{ExamState.DELIVERED}' END"""

_NEAR_MATCH_NOTE = "an unattached read may belong to this exam: attach or dismiss it in the console"
_EXAMS_QUERY = f"""
    SELECT exams.id AS exam, study_uid, accession, sender, first_image_at AS received_at, {_EXAM_STATE} AS state,
        (SELECT count(*) FROM images WHERE exam_id = exams.id AND withdrawn_at IS NULL) AS images,
        (SELECT count(*) FROM revisions WHERE exam_id = exams.id) AS revisions,
        status, coalesce(reasons, '[]') AS reasons, CASE WHEN NOT blind THEN revisions.decision END AS decision,
        next_step, ignored, coalesce(problem, CASE WHEN has_near_match THEN '{_NEAR_MATCH_NOTE}' END, (
            SELECT destination || ': ' || error FROM deliveries
            WHERE exam_id = exams.id AND error IS NOT NULL AND +state IN ({_UNDELIVERED})
            ORDER BY state != {_REFUSED}
        )) AS note
    FROM exams
    LEFT JOIN revisions ON revisions.id = exams.revision_id
    LEFT JOIN workflows ON workflows.exam_id = exams.id
"""
_QUEUE_QUERY = """
    SELECT count(*) FILTER (WHERE due_at > :now) AS receiving, count(*) FILTER (WHERE due_at <= :now) AS queued
    FROM exams WHERE due_at IS NOT NULL
"""
_OUTBOX_QUERY = f"""
    SELECT destination, count(*) FILTER (WHERE state != {_REFUSED}) AS waiting,
        count(*) FILTER (WHERE state = {_REFUSED}) AS refused
    FROM deliveries WHERE state IN ({_UNDELIVERED}) GROUP BY destination
"""


def get_node_status(data_dir: Path, *, limit: int = 100, study: str | None = None) -> Json:
    """Return the queue lengths, and the newest exams or those whose Study Instance UID or accession is `study`."""
    path = data_dir / DATABASE_FILENAME
    empty_status = {"queues": {"receiving": 0, "queued": 0, "destinations": []}, "exams": []}
    try:
        integrity.verify_exam_directories(data_dir)
        if integrity.is_database_empty(data_dir):
            return empty_status
        with closing(integrity.open_connection(data_dir)) as db:
            db.row_factory = sqlite3.Row
            db.execute("BEGIN")
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():  # the first start is still creating the schema
                return empty_status
            parameters = {"study": study, "limit": limit, "now": clock.get_time()}
            condition = "" if study is None else "WHERE study_uid = :study OR accession = :study"
            rows = db.execute(f"{_EXAMS_QUERY} {condition} ORDER BY exams.id DESC LIMIT :limit", parameters)
            queues = dict(db.execute(_QUEUE_QUERY, parameters).fetchone())
            return {
                "queues": queues | {"destinations": [*map(dict, db.execute(_OUTBOX_QUERY))]},
                "exams": [_format_exam(row) for row in rows],
            }
    except (OSError, sqlite3.Error) as error:
        is_other_release = str(error).startswith("no such")
        reason = "its schema is that of another release; `mammocad serve` upgrades it" if is_other_release else error
        raise StoreError(f"cannot read {path}: {getattr(error, 'strerror', reason)}") from None


def _format_exam(row: sqlite3.Row) -> Json:
    received_at = datetime.fromtimestamp(row["received_at"], UTC).astimezone().isoformat(timespec="seconds")
    exam = dict(row, received_at=received_at, reasons=json.loads(row["reasons"]))
    if ignore_reason := exam.pop("ignored"):
        exam["note"] = IGNORE_REASON_TEXTS[ignore_reason]
    return exam
