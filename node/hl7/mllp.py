"""MLLP transport: a listener for reads, and a sender of next-step notices."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from hl7.mllp import HL7StreamReader, HL7StreamWriter, InvalidBlockError, open_hl7_connection, start_hl7_server
from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from node.config.loader import Config
from node.config.reading import Hl7Listener, Hl7Receiver
from node.hl7 import messages
from node.hl7.messages import MessageError, PendingNotice
from node.reading import reads
from node.reading.reads import ReadError
from node.reading.records import NoticeState
from node.reading.results import load_result
from node.runtime import clock
from node.runtime.logging_setup import describe_exception
from node.store.database import Database
from node.store.health import record_failure
from node.store.records import fetch_all
from node.store.tables.exams import exams, revisions
from node.store.tables.reading import notices
from node.store.tables.reading import reads as stored_reads

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 2**20
NOTICE_BATCH_SIZE = 100
RETRY_SECONDS = 60
STREAM_ERRORS = (OSError, asyncio.IncompleteReadError, InvalidBlockError)


def handle_message(database: Database, config: Config, block: bytes, peer: str) -> bytes:
    """Store the reads of `block` in one transaction, and return the acknowledgement."""
    try:
        new_reads = messages.extract_reads(block, config.reading.hl7)
        with database.begin_write() as db:
            if not db.scalar(select(stored_reads.c.id).filter_by(message=new_reads[0].message_digest).limit(1)):
                reads.record_reads(db, config, reads.pair_consensus_reads(config, new_reads), "hl7", f"HL7 from {peer}")
    except (ReadError, MessageError, OperationalError) as error:
        reason = f"not stored: {describe_exception(error)}" if isinstance(error, OperationalError) else str(error)
        log.warning("an HL7 message was refused", extra={"peer": peer, "cause": reason})
        record_failure(database, "hl7_in", reason)
        return messages.build_acknowledgement(block, "AE" if isinstance(error, ReadError) else "AR", reason)
    return messages.build_acknowledgement(block, "AA")


@asynccontextmanager
async def run_listener(
    database: Database, config: Config, settings: Hl7Listener, bound_socket: socket.socket
) -> AsyncIterator[None]:
    async def handle_connection(reader: HL7StreamReader, writer: HL7StreamWriter) -> None:
        peer = writer.get_extra_info("peername")[0]
        # A sender keeps an idle connection for weeks, so only TCP keepalive detects that it has gone.
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        with suppress(*STREAM_ERRORS, asyncio.CancelledError):
            if settings.senders and not await _is_allowed_sender(peer, settings.senders):
                log.warning(
                    "an HL7 connection from a host outside reading.hl7.listen.senders was refused", extra={"peer": peer}
                )
            else:
                try:
                    while True:
                        block = await reader.readblock()
                        writer.writeblock(await asyncio.to_thread(handle_message, database, config, block, peer))
                        await writer.drain()
                except ValueError:
                    reason = f"a message may have {MAX_MESSAGE_BYTES} bytes: leave out embedded documents"
                    await asyncio.to_thread(record_failure, database, "hl7_in", reason)
                    writer.writeblock(messages.build_acknowledgement(b"", "AR", reason))
        writer.close()

    tls = settings.tls.create_ssl_context() if settings.tls else None
    server = await start_hl7_server(handle_connection, sock=bound_socket, limit=MAX_MESSAGE_BYTES, ssl=tls)
    try:
        yield
    finally:
        server.close()


async def _is_allowed_sender(peer: str, senders: Sequence[str]) -> bool:
    for host in senders:
        with suppress(OSError):
            address_infos = await asyncio.get_running_loop().getaddrinfo(host, None)
            if any(address_info[4][0] == peer for address_info in address_infos):
                return True
    return False


def send_notices(database: Database, receiver: Hl7Receiver) -> bool:
    """Send the pending notices in order. Return False if the connection to `receiver` failed."""
    exam_columns = exams.c["study_uid", "accession", "patient_id", "patient_name"]
    query = (
        select(*notices.c["id", "exam_id", "step", "created_at"], *exam_columns)
        .add_columns(revisions.c.folder.label("result_directory"))
        .join_from(notices, exams)
        .outerjoin(revisions, revisions.c.id == notices.c.revision_id)
        .where(notices.c.state == NoticeState.PENDING)
        .order_by(notices.c.id)
    )
    with database.begin_read() as db:
        pending = fetch_all(
            db, PendingNotice, query.where(notices.c.retry_at < clock.get_time()).limit(NOTICE_BATCH_SIZE)
        )
    try:
        if pending:
            asyncio.run(_send_batch(database, receiver, pending))
    except (*STREAM_ERRORS, MessageError, ValueError) as error:
        description = (
            f"no response in {receiver.timeout_seconds:g} s"
            if isinstance(error, TimeoutError)
            else describe_exception(error)
        )
        reason = f"{receiver.host}:{receiver.port}: {error if isinstance(error, MessageError) else description}"
        log.warning("next steps were not sent", extra={"cause": reason})
        record_failure(database, "hl7_out", reason)
        return False
    return True


async def _send_batch(database: Database, receiver: Hl7Receiver, pending: Sequence[PendingNotice]) -> None:
    tls = receiver.tls.create_ssl_context() if receiver.tls else None
    async with asyncio.timeout(receiver.timeout_seconds):
        reader, writer = await open_hl7_connection(receiver.host, receiver.port, ssl=tls)
    try:
        for index, notice in enumerate(pending):
            control_id, message = messages.build_next_step_message(
                notice, load_result(database.data_dir, notice.result_directory), receiver
            )
            try:
                async with asyncio.timeout(receiver.timeout_seconds):
                    writer.writeblock(message)
                    acknowledgement = messages.parse_message(await reader.readblock())
            except asyncio.IncompleteReadError, ConnectionError:
                if index:  # some receivers close the connection after each message
                    return
                raise
            if messages.get_field(acknowledgement, "MSA-2") != control_id:
                raise MessageError("MSA-2 of the acknowledgement is not the message's control ID")
            _record_acknowledgement(
                database,
                notice,
                messages.get_field(acknowledgement, "MSA-1")[:2],
                messages.get_field(acknowledgement, "MSA-3")[:200],
            )
    finally:
        writer.close()


def _record_acknowledgement(database: Database, notice: PendingNotice, code: str, text: str) -> None:
    """Store a notice's acknowledgement. AR and CE can be transient, so they are retried."""
    values: dict[str, Any] = {"state": NoticeState.SENT, "error": None}
    with database.begin_write() as db:
        if code not in ("AA", "CA"):
            newer_query = select(notices.c.id).where(notices.c.exam_id == notice.exam_id, notices.c.id > notice.id)
            if db.execute(newer_query).first():  # a retry would overwrite the newer step
                values["state"] = NoticeState.OVERTAKEN
            else:
                state = NoticeState.REFUSED if code in ("AE", "CR") else NoticeState.PENDING
                values = {"state": state, "error": f"{code} {text}", "retry_at": clock.get_time() + RETRY_SECONDS}
        db.execute(notices.update().filter_by(id=notice.id).values(values))
    if values["error"]:  # MSA-3 is not logged, since it may name the patient
        log.warning("a next step was refused", extra={"exam": notice.exam_id, "code": code})
        record_failure(database, "hl7_out", f"the receiver returned MSA-1={code}")
