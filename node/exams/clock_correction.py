"""Corrects the timestamps and deadlines that were stored while the system clock was ahead.

The true time of such an event is unknown, but it is not later than the present. The audit trail is never changed.
"""

import logging
import math
import time
from datetime import date

from sqlalchemy import Column, Connection, exists, select

from node.config.loader import Config
from node.exams.completion import get_completion_delay_seconds, mark_images_changed
from node.exams.ingestion import is_prior_study
from node.reading.overdue import clear_invalid_overdue_flags
from node.runtime import clock
from node.store.database import Database
from node.store.health import record_failure
from node.store.records import ExamRecord, fetch_all
from node.store.states import QUEUED_STATES, IgnoreReason
from node.store.tables.accounts import credentials
from node.store.tables.exams import deliveries, exams, failures, heartbeats, images, revisions, senders
from node.store.tables.reading import calibrations, notices, reads, units, workflows

log = logging.getLogger(__name__)

TOLERANCE_SECONDS = 2.0  # a smaller step of the clock is ignored
EVENT_COLUMNS: tuple[Column[float], ...] = (
    *exams.c["first_image_at", "last_image_at", "images_deleted_at", "prior_changed_at"],
    *images.c["received_at", "withdrawn_at"],
    *revisions.c["created_at", "superseded_at"],
    *deliveries.c["sent_at", "delivered_at"],
    *workflows.c["opened_at", "changed_at", "waiting_since"],
    *reads.c["created_at", "withdrawn_at"],
    *units.c["last_exam_at", "suspended_at"],
    calibrations.c.created_at,  # a calibration ends the suspensions that precede it
    notices.c.created_at,
    senders.c.last_heard_at,
    failures.c.last_at,
)


class ClockMonitor:
    """Corrects the stored times at the first poll, and after each backward step of the clock."""

    def __init__(self, config: Config, database: Database) -> None:
        self._config, self._database = config, database
        self._max_offset_seconds = math.inf  # of the system clock from the monotonic one, since the last correction

    def poll_clock(self) -> None:
        offset_seconds = clock.get_time() - time.monotonic()
        if offset_seconds < self._max_offset_seconds - TOLERANCE_SECONDS:
            correct_future_timestamps(self._database, self._config)
            self._max_offset_seconds = offset_seconds
        self._max_offset_seconds = max(self._max_offset_seconds, offset_seconds)


def correct_future_timestamps(database: Database, config: Config) -> None:
    with database.begin_read() as db:  # most of these columns have no index, so they are scanned without the lock
        future_columns = [
            column
            for column in EVENT_COLUMNS
            if db.scalar(select(exists().where(column > clock.get_time() + TOLERANCE_SECONDS)))
        ]
    with database.begin_write() as db:
        _reopen_false_priors(db, config)
        now = clock.get_time()
        _correct_deadlines(db, config, now)
        for column in future_columns:
            db.execute(column.table.update().where(column > now).values({column: now}))
        db.execute(heartbeats.delete().where(heartbeats.c.at > now))
        # The age of such a session is unknown, so it ends. Tokens do not expire.
        db.execute(credentials.delete().filter_by(kind="session").where(credentials.c.used_at > now))
        clear_invalid_overdue_flags(db, config)
    if future_columns:
        log.warning("future timestamps corrected", extra={"columns": [str(column) for column in future_columns]})
        record_failure(database, "clock", "the system clock was ahead, and the stored timestamps were corrected")


def _correct_deadlines(db: Connection, config: Config, now: float) -> None:
    for exam_id, due_at in db.execute(select(*exams.c["id", "due_at"]).where(exams.c.due_at > now)).all():
        latest_due_at = now + get_completion_delay_seconds(db, config, exam_id)
        db.execute(exams.update().filter_by(id=exam_id).values(due_at=min(due_at, latest_due_at)))
    for column, latest in (
        (workflows.c.result_due_at, now + config.reading.deadline_seconds),
        (notices.c.retry_at, now),
        (exams.c.prior_fetch_at, now),
    ):
        db.execute(column.table.update().where(column > latest).values({column: latest}))
    is_waiting = deliveries.c.state.in_(QUEUED_STATES)
    db.execute(deliveries.update().where(is_waiting, deliveries.c.next_attempt_at > now).values(next_attempt_at=now))


def _reopen_false_priors(db: Connection, config: Config) -> None:
    """Schedule the exams that exceeded their sender's max_age_days only by the wrong clock."""
    is_future = exams.c.last_image_at > clock.get_time() + TOLERANCE_SECONDS
    query = select(exams).where(is_future, exams.c.images_deleted_at.is_(None))
    for exam in fetch_all(db, ExamRecord, query.filter_by(ignored=IgnoreReason.PRIOR)):
        study_date = date.fromisoformat(exam.study_date)
        matching_senders = (sender for sender in config.senders if sender.ae_title == exam.sender)
        is_fetched = exists().where(exams.c.prior_study_uid == exam.study_uid)
        if config.priors.source and db.scalar(select(is_fetched)):
            continue
        if any(not is_prior_study(db, config, exam.study_uid, study_date, sender) for sender in matching_senders):
            db.execute(exams.update().filter_by(id=exam.id).values(ignored=None))
            mark_images_changed(db, config, exam.id)
