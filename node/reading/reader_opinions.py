"""Each reader's independent opinion on many exams at once, for statistics."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from node.config.reading import ReadingSettings
from node.reading_policy import Opinion, Read, resolve_reader_opinions
from node.store.tables.reading import reads, workflows

# A read after the unblinding may follow the other opinions, and would then hide a cancer that this reader missed.
_IS_BLINDED = reads.c.id <= func.coalesce(workflows.c.unblinded_read_id, reads.c.id)
_READS_QUERY = (
    select(reads.c.exam_id, _IS_BLINDED, *reads.c["reader", "opinion", "is_correction", "site", "procedure"])
    .join_from(reads, workflows, workflows.c.exam_id == reads.c.exam_id)
    .where(reads.c.role == "reader", reads.c.withdrawn_at.is_(None))
    .order_by(reads.c.exam_id, reads.c.id)
)


def list_reader_opinions(
    db: Connection, settings: ReadingSettings, *conditions: ColumnElement[bool]
) -> Iterator[tuple[int, Mapping[str, Opinion]]]:
    """Yield each exam's ID with its opinions by reader, first reader first. `conditions` filter `reads`."""
    resolve_reader_name = cache(settings.resolve_reader_name)

    @cache  # most exams share a few histories
    def resolve_opinions(rows: tuple[Any, ...]) -> Mapping[str, Opinion]:
        history: list[Read] = []
        for is_blinded, name, opinion, is_correction, site, procedure in rows:
            read = Read(resolve_reader_name(name), opinion, is_correction=is_correction, site=site, procedure=procedure)
            own_reads = [earlier for earlier in history if earlier.reader == read.reader]
            has_overlap = any(earlier.covers_read(read) or read.covers_read(earlier) for earlier in own_reads)
            # A RIS may send a read as one message for each breast, and the first of them can end the blinding.
            if is_blinded or (own_reads and not has_overlap):
                history.append(read)
        return resolve_reader_opinions(history)

    for exam_id, rows in groupby(db.execute(_READS_QUERY.where(*conditions)), itemgetter(0)):
        yield exam_id, resolve_opinions(tuple(row[1:] for row in rows))
