"""The delivery service: one thread per destination, so that a slow destination blocks no other."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from node.config.loader import Config
from node.delivery.dispatcher import OutboxDispatcher
from node.runtime import clock
from node.runtime.periodic import run_periodically
from node.store.database import Database
from node.store.outbox import update_deliveries
from node.store.states import QUEUED_STATES, DeliveryErrorCode, DeliveryState
from node.store.tables.exams import deliveries

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.1
RECONCILE_INTERVAL_SECONDS = 60.0
SHUTDOWN_GRACE_SECONDS = 2.0
NOT_CONFIGURED = "the destination is no longer in the configuration"


@contextmanager
def run_delivery(config: Config, database: Database) -> Iterator[None]:
    dispatchers = [OutboxDispatcher(config, database, destination) for destination in config.destinations]
    with ExitStack() as stack:
        reconcile = partial(reconcile_outbox, config, database)
        stack.enter_context(run_periodically("outbox", reconcile, RECONCILE_INTERVAL_SECONDS))
        for dispatcher in dispatchers:
            thread_name = f"delivery to {dispatcher.destination.name}"
            stack.enter_context(run_periodically(thread_name, dispatcher.dispatch_due, POLL_INTERVAL_SECONDS))
        try:
            yield
        finally:
            for dispatcher in dispatchers:
                dispatcher.stop_event.set()
            deadline = time.monotonic() + SHUTDOWN_GRACE_SECONDS
            for dispatcher in dispatchers:
                dispatcher.stop_dispatching(max(deadline - time.monotonic(), 0))


def reconcile_outbox(config: Config, database: Database) -> None:
    """Update the rows whose destination was removed from `config`, was restored, or had `commitment` disabled."""
    state, name = deliveries.c.state, deliveries.c.destination
    is_configured = name.in_([peer.name for peer in config.destinations])
    has_no_commitment = name.in_([peer.name for peer in config.destinations if not peer.commitment])
    update, now = deliveries.update().values(transaction_uid=None), clock.get_time()
    code = DeliveryErrorCode.NOT_CONFIGURED
    with database.begin_write() as db:
        removed = update.where(state.in_(QUEUED_STATES), ~is_configured)
        removed = removed.values(state=DeliveryState.REFUSED, error=NOT_CONFIGURED, error_code=code)
        if row_count := len(update_deliveries(db, removed)):
            log.warning("results wait for a destination that is not configured", extra={"objects": row_count})
        restored = update.where(state == DeliveryState.REFUSED, is_configured, deliveries.c.error_code == code)
        db.execute(restored.values(state=DeliveryState.PENDING, error=None, error_code=None, next_attempt_at=now))
        completed = update.where(state == DeliveryState.STORED, has_no_commitment)
        update_deliveries(db, completed.values(state=DeliveryState.DELIVERED, error=None, delivered_at=now))
