"""Sending the outbox rows of one destination, with retries and backoff."""

import logging
import threading
import time
from collections.abc import Sequence
from functools import partial

from sqlalchemy import bindparam, exists

from node.config.delivery import Destination
from node.config.loader import Config
from node.delivery import commitment, withdrawal
from node.delivery.queued import QUEUED_OBJECTS, QueuedObject
from node.network.client import DicomClient
from node.network.store_result import StoreResult, StoreStatus, UnreachableError
from node.network.transports import Transport, open_transport
from node.runtime import clock
from node.store.database import Database
from node.store.health import record_failure
from node.store.outbox import REJECTION_NOTE, update_deliveries
from node.store.records import fetch_all
from node.store.states import QUEUED_STATES, DeliveryState
from node.store.tables.exams import deliveries, exams

log = logging.getLogger(__name__)

BATCH_SIZE = 100
LIMITED_RETRY_ATTEMPTS = 3

# Nothing is sent while an exam awaits analysis. So no outdated report is sent, and the predecessor that a worker
# has read stays the last report sent until the worker stores the new revision.
_IS_SENDABLE = (deliveries.c.state == DeliveryState.PENDING) & exists().where(
    exams.c.id == deliveries.c.exam_id, exams.c.due_at.is_(None)
)


class OutboxDispatcher:
    def __init__(self, config: Config, database: Database, destination: Destination) -> None:
        self.database, self.destination, self.settings = database, destination, config.delivery
        self.client = DicomClient(config.listen.ae_title, destination)
        self.stop_event = threading.Event()
        self._dispatch_lock = threading.Lock()
        self._is_first_dispatch = True
        self._outage_count = 0
        self._outage_reason = ""
        self._paused_until = 0.0  # monotonic time; by Retry-After, which also applies to objects queued later
        is_own = deliveries.c.destination == destination.name
        is_waiting = deliveries.c.state.in_(QUEUED_STATES)
        self._update_waiting = deliveries.update().where(is_own, is_waiting)
        self._due_query = (
            QUEUED_OBJECTS.where(is_own, deliveries.c.next_attempt_at <= bindparam("now"), _IS_SENDABLE)
            .order_by(deliveries.c.attempts, deliveries.c.id)  # an object that keeps failing blocks no other
            .limit(BATCH_SIZE)
        )

    def dispatch_due(self) -> None:
        """Send one batch of due objects, and request the commitments that are due."""
        with self._dispatch_lock:
            if self.stop_event.is_set() or time.monotonic() < self._paused_until:
                return
            if self._is_first_dispatch:  # a restart often follows a repair, and commitment reports may have been missed
                self._reset_backoff()
            if self.destination.rejection_notes:
                withdrawal.enqueue_rejection_notes(self.database, self.destination)
            try:
                has_connected = self._send_due()
                if self.destination.commitment and not self.stop_event.is_set():
                    has_connected |= commitment.request_commitments(self.database, self.client, self.settings)
            except UnreachableError as error:
                self._paused_until = time.monotonic() + error.retry_after_seconds
                self._record_outage(str(error))
                return
            if has_connected and self._outage_count:
                log.info("destination is reachable again", extra={"destination": self.destination.name})
                self._reset_backoff()

    def stop_dispatching(self, grace_seconds: float) -> None:
        """Wait up to `grace_seconds` for a transfer in progress. An interrupted one is repeated after the restart."""
        self.stop_event.set()
        if self._dispatch_lock.acquire(timeout=grace_seconds):
            self._dispatch_lock.release()
        self.client.shutdown_connections()

    def _reset_backoff(self) -> None:
        with self.database.begin_write() as db:
            db.execute(self._update_waiting.values(next_attempt_at=clock.get_time()))
        self._is_first_dispatch, self._outage_count, self._outage_reason = False, 0, ""

    def _record_outage(self, reason: str) -> None:
        self._outage_count += 1
        if reason != self._outage_reason:
            log.warning("destination is unreachable", extra={"destination": self.destination.name, "cause": reason})
        self._outage_reason = reason
        retry_at = clock.get_time() + self.settings.compute_backoff_seconds(self._outage_count)
        with self.database.begin_write() as db:
            statement = self._update_waiting.values(failed_connections=deliveries.c.failed_connections + 1)
            db.execute(statement.values(next_attempt_at=retry_at, error=reason))
        record_failure(self.database, "delivery", f"{self.destination.name}: {reason}")

    def _send_due(self) -> bool:
        """Return whether any object was due."""
        with self.database.begin_read() as db:
            batch = fetch_all(db, QueuedObject, self._due_query, {"now": clock.get_time()})
        if batch and not self._send_batch(batch):
            self.stop_event.wait(self.settings.retry_seconds)  # limits the request rate to a failing archive
        return bool(batch)

    def _send_batch(self, batch: Sequence[QueuedObject]) -> bool:
        """Return whether every object that was sent got a final status."""
        are_all_final = True
        with open_transport(self.client, {delivery.sop_class_uid for delivery in batch}) as transport:
            for delivery in batch:
                if self.stop_event.is_set():
                    break
                if not self._claim_delivery(delivery):
                    continue
                try:
                    result = self._send_object(transport, delivery)
                except UnreachableError:
                    self._update_delivery(delivery, sent_at=delivery.sent_at)
                    raise
                self._record_result(delivery, result)
                self._paused_until = time.monotonic() + result.retry_after_seconds
                if result.status is StoreStatus.NO_RESPONSE or result.retry_after_seconds:
                    return False
                are_all_final &= result.status in (StoreStatus.STORED, StoreStatus.REFUSED)
        return are_all_final

    def _claim_delivery(self, delivery: QueuedObject) -> bool:
        """Set `sent_at`, since the archive may have the object from now on. False if it is no longer sendable."""
        update = deliveries.update().where(deliveries.c.id == delivery.id, _IS_SENDABLE)
        with self.database.begin_write() as db:
            return bool(db.execute(update.values(sent_at=delivery.sent_at or clock.get_time())).rowcount)

    def _send_object(self, transport: Transport, delivery: QueuedObject) -> StoreResult:
        try:
            assert delivery.file, "retention deletes no file of a pending delivery"
            return transport.store_instance((self.database.data_dir / delivery.file).read_bytes())
        except UnreachableError:
            raise
        except FileNotFoundError:
            return StoreResult(StoreStatus.REFUSED, f"{delivery.file} is no longer in data_dir")
        except OSError as error:
            return StoreResult(StoreStatus.RETRY, f"cannot read {delivery.file}: {error.strerror}")
        except Exception as error:  # a corrupt file must not block the queue
            log.exception("an object could not be sent", extra={"exam": delivery.exam_id})
            return StoreResult(StoreStatus.LIMITED_RETRY, f"cannot send {delivery.file} ({type(error).__name__})")

    def _record_result(self, delivery: QueuedObject, result: StoreResult) -> None:
        now, attempts = clock.get_time(), delivery.attempts + 1
        update_row = partial(self._update_delivery, delivery, attempts=attempts)
        log_fields = {"exam": delivery.exam_id, "destination": self.destination.name, "object": delivery.name}
        if result.status is StoreStatus.STORED:
            if self.destination.commitment and delivery.name != REJECTION_NOTE:
                update_row(error=None, state=DeliveryState.STORED, next_attempt_at=now)
                log.info("object stored", extra=log_fields)
            else:
                update_row(error=None, state=DeliveryState.DELIVERED, delivered_at=now)
                log.info("object delivered", extra=log_fields)
            return
        is_exhausted = result.status is StoreStatus.LIMITED_RETRY and attempts >= LIMITED_RETRY_ATTEMPTS
        is_final = result.status is StoreStatus.REFUSED or is_exhausted
        retry_at = now + self.settings.compute_backoff_seconds(attempts)
        values: dict[str, object] = {"state": DeliveryState.REFUSED} if is_final else {"next_attempt_at": retry_at}
        if result.status is not StoreStatus.NO_RESPONSE:
            values["sent_at"] = delivery.sent_at  # this attempt is known to have stored nothing
        update_row(error=str(result), **values)
        if is_final or str(result) != delivery.error:
            event = "object refused" if is_final else "object not stored"
            log.warning(event, extra=log_fields | {"cause": result.reason})
        record_failure(self.database, "delivery", f"{self.destination.name}: {result.reason}")

    def _update_delivery(self, delivery: QueuedObject, **values: object) -> None:
        """A row that was superseded during the transfer stays outdated."""
        is_current = deliveries.c.state.in_((DeliveryState.PENDING, DeliveryState.HELD))
        with self.database.begin_write() as db:
            update_deliveries(db, deliveries.update().where(deliveries.c.id == delivery.id, is_current).values(values))
            if delivery.name == REJECTION_NOTE and values.get("state") is DeliveryState.DELIVERED:
                withdrawal.handle_note_delivered(db, delivery.exam_id, delivery.id)
