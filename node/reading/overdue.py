"""Which unread exams are awaited. None is at a site that uses only the CAD marks, and sends no reads."""

from sqlalchemy import ColumnElement, Connection, and_, exists, false, func, select

from node.config.loader import Config
from node.reading_policy import VOTING_POLICIES
from node.runtime import clock
from node.store.tables.reading import reads, workflows

# The exams of this period before a site's first read are awaited too. Older ones were read without the node.
FIRST_READ_LOOKBACK_DAYS = 30
SITE_SENDS_READS = exists().where(reads.c.withdrawn_at.is_(None))

_FIRST_READ_QUERY = select(reads.c.created_at).filter_by(withdrawn_at=None).order_by(reads.c.id).limit(1)
_FIRST_VOTING_EXAM_QUERY = select(func.min(workflows.c.opened_at)).where(workflows.c.policy.in_(VOTING_POLICIES))


def _build_awaited_condition(db: Connection) -> ColumnElement[bool]:
    """Match the workflows since the site began to send reads, or first used a policy that requires them."""
    first_read_at, first_voting_exam_at = db.scalar(_FIRST_READ_QUERY), db.scalar(_FIRST_VOTING_EXAM_QUERY)
    start_times = [] if first_voting_exam_at is None else [first_voting_exam_at]
    if first_read_at is not None:
        start_times.append(first_read_at - FIRST_READ_LOOKBACK_DAYS * 86400)
    return workflows.c.waiting_since >= min(start_times) if start_times else false()


def build_overdue_condition(db: Connection, config: Config) -> ColumnElement[bool]:
    """Match the unfinished, awaited workflows that are past reading.overdue_hours."""
    has_waited_too_long = workflows.c.waiting_since < clock.get_time() - config.reading.overdue_hours * 3600
    return and_(~workflows.c.finished, has_waited_too_long, _build_awaited_condition(db))


def clear_invalid_overdue_flags(db: Connection, config: Config) -> None:
    """Clear the flags that were set under a wrong clock or another configuration, or by release 0.1.0."""
    is_invalid = and_(~workflows.c.finished, workflows.c.overdue, ~build_overdue_condition(db, config))
    db.execute(workflows.update().where(is_invalid).values(overdue=False, changed_at=clock.get_time()))
