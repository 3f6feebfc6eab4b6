"""Worklist queries. Each uses keyset pagination on an index, so its cost is independent of the number of exams."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from fastapi import HTTPException
from sqlalchemy import Column, Connection, Select, func, select, true, tuple_

from node.config.reading import normalise_name
from node.reading.blinding import EXAMS_QUERY, ExamWorkflow, ResultVisibility
from node.reading.records import ReadRecord
from node.store import name_search
from node.store.records import fetch_all
from node.store.tables.exams import exams
from node.store.tables.reading import AWAITS_READER, reads, workflows

Queue = Literal["read", "first_read", "second_read", "consensus", "overdue", "recall", "repeat", "routine", "all"]
Order = Literal["oldest", "newest", "band"]  # `band`: highest first, then oldest first; exams without one come last

PAGE_SIZE = 50
COUNT_LIMIT = 10_000
SEARCH_LIMIT = 500
_SHARED_QUEUES: tuple[Queue, ...] = ("consensus", "overdue", "recall", "repeat", "routine")


def list_queues(visibility: ResultVisibility) -> tuple[Queue, ...]:
    return ("read", *_SHARED_QUEUES) if visibility.reader else ("first_read", "second_read", *_SHARED_QUEUES, "all")


def count_exams(db: Connection, visibility: ResultVisibility, queue: Queue) -> int:
    """Return the length of `queue`, or COUNT_LIMIT + 1 if it is longer than COUNT_LIMIT."""
    members = filter_by_queue(select(workflows.c.exam_id), visibility, queue).limit(COUNT_LIMIT + 1)
    return db.execute(select(func.count()).select_from(members.subquery())).scalar_one()


def list_exams(
    db: Connection, visibility: ResultVisibility, queue: Queue, after: str = "", *, order: Order = "oldest", limit: int
) -> tuple[list[ExamWorkflow], str]:
    """Return one page of `queue`, and the cursor of the next page."""
    columns = _get_sort_columns(queue, order)
    query = filter_by_queue(EXAMS_QUERY, visibility, queue)
    rows = fetch_all(db, ExamWorkflow, _select_page(query, columns, after, limit, is_descending=order == "newest"))
    return rows, get_cursor(rows[-1], queue, order) if rows else after


def get_cursor(exam: ExamWorkflow, queue: Queue, order: Order) -> str:
    """Return the cursor of the page that follows `exam`."""
    return "_".join(repr(getattr(exam, column.name)) for column in _get_sort_columns(queue, order))


def list_own_reads(
    db: Connection, visibility: ResultVisibility, after: str = "", *, limit: int
) -> list[tuple[ExamWorkflow, ReadRecord]]:
    """Return the reader's reads and consensus entries with their exams, newest first. The cursor is a read's ID."""
    query = select(reads).filter_by(reader=visibility.reader, withdrawn_at=None).where(reads.c.exam_id.is_not(None))
    own_reads = fetch_all(db, ReadRecord, _select_page(query, (reads.c.id,), after, limit, is_descending=True))
    exams_by_id = {exam.id: exam for exam in _load_exams(db, [read.exam_id for read in own_reads])}
    return [(exams_by_id[read.exam_id], read) for read in own_reads if read.exam_id]


def search_exams(db: Connection, search_text: str) -> tuple[list[ExamWorkflow], bool]:
    """Return the exams that match by study UID, accession, patient ID or name, and whether more match."""
    queries = [select(exams.c.id).filter_by(study_uid=search_text.strip())]
    if prefix := normalise_name(search_text):
        queries += [
            select(workflows.c.exam_id).where(name_search.build_prefix_condition(column, prefix)).order_by(column)
            for column in (workflows.c.accession_key, workflows.c.patient_key)
        ]
    queries += name_search.build_name_queries(search_text)
    exam_ids = dict.fromkeys(exam_id for query in queries for exam_id in db.scalars(query.limit(SEARCH_LIMIT + 1)))
    return _load_exams(db, list(exam_ids)[:SEARCH_LIMIT]), len(exam_ids) > SEARCH_LIMIT


def _load_exams(db: Connection, exam_ids: Sequence[int | None]) -> list[ExamWorkflow]:
    query = EXAMS_QUERY.where(workflows.c.exam_id.in_(exam_ids)).order_by(workflows.c.exam_id)
    return fetch_all(db, ExamWorkflow, query)


def _get_sort_columns(queue: Queue, order: Order) -> tuple[Column[Any], ...]:
    if queue != "all":
        by_age = workflows.c.waiting_since, workflows.c.exam_id
        return (workflows.c.band_order, *by_age) if order == "band" else by_age
    if order == "band":
        raise HTTPException(422, "The worklist `all` is in the order of the last change, and cannot be sorted by band.")
    return workflows.c.changed_at, workflows.c.exam_id


def _select_page(
    query: Select[Any], columns: Sequence[Column[Any]], after: str, limit: int, *, is_descending: bool
) -> Select[Any]:
    if after:
        position = _parse_cursor(after, len(columns))
        query = query.where(tuple_(*columns) < position if is_descending else tuple_(*columns) > position)
    return query.order_by(*(column.desc() if is_descending else column for column in columns)).limit(limit)


def filter_by_queue(query: Select[Any], visibility: ResultVisibility, queue: Queue) -> Select[Any]:
    if queue not in list_queues(visibility):
        raise HTTPException(403, f"Your role has these worklists: {', '.join(list_queues(visibility))}.")
    match queue:
        case "read":
            return query.where(AWAITS_READER, visibility.build_unread_condition())
        case "overdue":
            return query.where(~workflows.c.finished, workflows.c.overdue == true())
        case "all":
            return query
    return query.where(workflows.c.next_step == queue)


def _parse_cursor(cursor: str, column_count: int) -> tuple[float, ...]:
    with suppress(ValueError):
        position = tuple(map(float, cursor.split("_")))
        if len(position) == column_count and all(map(math.isfinite, position)):
            return position
    raise HTTPException(422, "`after` must be the cursor of an earlier page.")
