"""Accepts TCP connections, and holds each until its A-ASSOCIATE-RQ is complete.

pynetdicom allocates two threads and an association slot per connection immediately, and performs the TLS handshake
in its accept loop. Here a port probe or an idle peer costs one file descriptor, and blocks no other peer.
"""

import logging
import selectors
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from node.config.loader import ListenSettings
from node.network.association_pdu import A_ASSOCIATE_RQ
from node.runtime.periodic import run_periodically

log = logging.getLogger(__name__)

MAX_PENDING_CONNECTIONS = 256
MAX_REQUEST_BYTES = 256 * 1024  # 128 presentation contexts with 50 transfer syntaxes each take 190 kB
PDU_HEADER_BYTES = 6
LISTEN_BACKLOG = 1024


@dataclass
class PendingConnection:
    socket: socket.socket
    address: str
    port: int
    deadline: float
    request: bytearray = field(default_factory=bytearray)

    @property
    def missing_byte_count(self) -> int:
        return PDU_HEADER_BYTES + int.from_bytes(self.request[2:PDU_HEADER_BYTES]) - len(self.request)


class ConnectionAcceptor:
    def __init__(
        self,
        server_socket: socket.socket,
        tls_context: ssl.SSLContext | None,
        request_timeout_seconds: float,
        start_association: Callable[[PendingConnection], None],
    ) -> None:
        self._server_socket, self._tls_context = server_socket, tls_context
        self._request_timeout_seconds, self._start_association = request_timeout_seconds, start_association
        self._pending: dict[socket.socket, PendingConnection] = {}  # oldest first
        self._selector = selectors.DefaultSelector()
        self._selector.register(server_socket, selectors.EVENT_READ)
        server_socket.setblocking(False)

    def poll_connections(self) -> None:
        """Handle the readable sockets, blocking up to 0.2 s, and close the expired and excess connections."""
        for key, _ in self._selector.select(0.2):
            if key.data is None:
                self._accept_connection()
            else:
                self._read_request(key.data)
        while self._pending:
            oldest = next(iter(self._pending.values()))
            if len(self._pending) <= MAX_PENDING_CONNECTIONS and time.monotonic() < oldest.deadline:
                break
            self._close_connection(oldest)

    def _accept_connection(self) -> None:
        try:
            connection, (address, port, *_) = self._server_socket.accept()
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls_context:  # reading drives the handshake
                connection = self._tls_context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        except BlockingIOError, ConnectionError, ssl.SSLError:  # the peer has disconnected already
            return
        pending = PendingConnection(connection, address, port, time.monotonic() + self._request_timeout_seconds)
        self._pending[connection] = pending
        self._selector.register(connection, selectors.EVENT_READ, pending)

    def _read_request(self, pending: PendingConnection) -> None:
        try:
            while pending.missing_byte_count:
                chunk = pending.socket.recv(pending.missing_byte_count)
                if not chunk:
                    raise ConnectionResetError
                pending.request += chunk
                if pending.request[0] != A_ASSOCIATE_RQ or pending.missing_byte_count > MAX_REQUEST_BYTES:
                    raise ValueError("the first PDU is not a valid A-ASSOCIATE-RQ; do both sides agree on TLS?")
        except BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError:
            return
        except ssl.SSLEOFError, ssl.SSLZeroReturnError, ConnectionError, TimeoutError:
            self._close_connection(pending)
        except (OSError, ValueError) as error:
            self._close_connection(pending, str(error))
        else:
            self._unregister_connection(pending)
            self._start_association(pending)

    def _close_connection(self, pending: PendingConnection, reason: str = "") -> None:
        if reason or pending.request:  # a port probe sends nothing, and is not logged
            cause = reason or f"the A-ASSOCIATE-RQ ended after {len(pending.request)} bytes"
            log.warning("connection refused", extra={"address": pending.address, "cause": cause})
        self._unregister_connection(pending).close()

    def _unregister_connection(self, pending: PendingConnection) -> socket.socket:
        self._selector.unregister(pending.socket)
        del self._pending[pending.socket]
        return pending.socket


@contextmanager
def run_acceptor(listen: ListenSettings, start_association: Callable[[PendingConnection], None]) -> Iterator[None]:
    """Open the port of `listen`, and accept connections in a thread. Raises OSError."""
    with socket.socket(socket.AF_INET6 if ":" in listen.host else socket.AF_INET) as server_socket:
        try:
            server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            server_socket.bind((listen.host, listen.port))
            server_socket.listen(LISTEN_BACKLOG)
        except OSError as error:
            raise OSError(f"listen: cannot open port {listen.port} on {listen.host}: {error.strerror}") from None
        tls_context = listen.tls.create_ssl_context() if listen.tls else None
        acceptor = ConnectionAcceptor(server_socket, tls_context, listen.timeout_seconds, start_association)
        with run_periodically("acceptor", acceptor.poll_connections, 0):
            yield
