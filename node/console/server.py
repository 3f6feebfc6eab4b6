"""The console process: the HTTP server, HL7 in and out, and the periodic deadline check."""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager

import uvicorn

from node.config.loader import Config
from node.config.reading import Hl7Receiver
from node.console.app import create_app
from node.hl7 import mllp
from node.reading import workflow
from node.runtime.periodic import STOP_TIMEOUT_SECONDS, run_periodically, run_until_success
from node.store.database import Database

POLL_INTERVAL_SECONDS = 0.5


@contextmanager
def run_console(config: Config, database: Database) -> Iterator[None]:
    """Run the console's threads. Raises OSError, naming the configuration key, if a port cannot be bound."""
    console, hl7 = config.console, config.reading.hl7
    with ExitStack() as stack:
        http_socket = stack.enter_context(_bind_socket("console", console.host, console.port))
        hl7_socket = None
        if hl7.listen:
            hl7_socket = stack.enter_context(_bind_socket("reading.hl7.listen", hl7.listen.host, hl7.listen.port))
        stack.enter_context(run_until_success("policy", lambda: _apply_policy_change(config, database)))
        tls = console.tls
        server = uvicorn.Server(
            uvicorn.Config(
                create_app(config, database),
                log_config=None,
                access_log=False,  # a search puts a patient's name in the URL
                proxy_headers=False,
                server_header=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=1,
                ssl_context_factory=(lambda *_: tls.create_ssl_context()) if tls else None,
            )
        )

        async def run_servers() -> None:
            async with AsyncExitStack() as listeners:
                if hl7.listen and hl7_socket:
                    await listeners.enter_async_context(mllp.run_listener(database, config, hl7.listen, hl7_socket))
                await server.serve([http_socket])

        thread = threading.Thread(target=lambda: asyncio.run(run_servers()), name="console", daemon=True)
        thread.start()
        stack.callback(thread.join, STOP_TIMEOUT_SECONDS)
        stack.callback(setattr, server, "should_exit", True)
        stack.enter_context(
            run_periodically("deadlines", lambda: _process_deadlines(config, database), POLL_INTERVAL_SECONDS)
        )
        if hl7.send:
            stack.enter_context(
                run_periodically("hl7_out", _NoticeSender(config, database, hl7.send), POLL_INTERVAL_SECONDS)
            )
        yield


def _bind_socket(config_key: str, host: str, port: int) -> socket.socket:
    try:
        server_socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise OSError(f"{config_key}.port: cannot listen on {host}:{port}: {reason}") from None
    # Accepted sockets inherit TCP_NODELAY. Without it, each response body waits 40 ms for a delayed ACK.
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server_socket


def _apply_policy_change(config: Config, database: Database) -> None:
    with database.begin_write() as db:
        workflow.apply_policy_change(db, config)


def _process_deadlines(config: Config, database: Database) -> None:
    with database.begin_read() as db:
        has_expired = workflow.has_expired_deadlines(db, config)
    if has_expired:
        with database.begin_write() as db:
            workflow.process_deadlines(db, config)


class _NoticeSender:
    """Sends next steps by HL7, with the deliveries' exponential backoff while the receiver is unreachable."""

    def __init__(self, config: Config, database: Database, receiver: Hl7Receiver) -> None:
        self._config, self._database, self._receiver = config, database, receiver
        self._failure_count, self._next_attempt_at = 0, 0.0

    def __call__(self) -> None:
        if time.monotonic() < self._next_attempt_at:
            return
        self._failure_count = 0 if mllp.send_notices(self._database, self._receiver) else self._failure_count + 1
        if self._failure_count:
            backoff_seconds = self._config.delivery.compute_backoff_seconds(self._failure_count)
            self._next_attempt_at = time.monotonic() + backoff_seconds
