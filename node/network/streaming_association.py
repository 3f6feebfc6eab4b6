"""A pynetdicom association that streams each data set to a file, in bounded memory.

pynetdicom still negotiates and runs the state machine. By default it reads 4 kB at a time, copies each fragment six
times, trusts any PDU length, polls every millisecond, and sends no response when the disk is full. These classes
override its internals, which is why its minor version is pinned.
"""

import queue
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.transport import AddressInformation, AssociationSocket

from node.network.acceptor import PDU_HEADER_BYTES, PendingConnection
from node.network.association_pdu import ADVERTISED_PDU_BYTES, MAX_PDU_BYTES, install_pdu_normaliser
from node.network.file_dimse import FileDimseProvider
from node.store.incoming_file import IncomingFile

P_DATA_TF = 4


def _compute_poll_interval(last_activity_at: float) -> float:
    """Return a poll interval in seconds that grows with the idle time, up to 0.1."""
    return min((time.monotonic() - last_activity_at) / 20, 0.1)


class BufferedAssociationSocket(AssociationSocket):
    """A socket that reads whole PDUs. `pushback` holds bytes that were read ahead, and is returned first."""

    def __init__(self, association: Association, connection: PendingConnection) -> None:
        super().__init__(association, client_socket=connection.socket)
        self._connection = connection.socket
        self._poll = select.poll()
        self._poll.register(connection.socket, select.POLLIN)
        self.pushback = connection.request
        self.last_activity_at = time.monotonic()
        self._is_shut_down = False
        self._buffer = memoryview(b"")

    @property
    def ready(self) -> bool:
        if self.socket is None:
            return False
        if self.pushback or (isinstance(self.socket, ssl.SSLSocket) and self.socket.pending()):
            return True
        return bool(self._poll.poll(int(1000 * _compute_poll_interval(self.last_activity_at))))

    def recv(self, nr_bytes: int) -> bytearray:
        if self.pushback:  # a whole header, or a whole PDU
            received, self.pushback = self.pushback[:nr_bytes], self.pushback[nr_bytes:]
            return received
        return bytearray(self.receive_into_buffer(nr_bytes))

    def receive_into_buffer(self, size: int) -> memoryview:
        """Return the next `size` bytes, in a buffer that the next call overwrites."""
        if size > MAX_PDU_BYTES or self._is_shut_down:
            raise ConnectionAbortedError
        if size > len(self._buffer):
            self._buffer = memoryview(bytearray(size))
        remaining = received = self._buffer[:size]
        while remaining:
            if hasattr(socket, "TCP_QUICKACK"):  # avoids a 40 ms delay per message with Nagle's algorithm
                self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            if not (byte_count := self._connection.recv_into(remaining)):
                raise ConnectionResetError
            remaining = remaining[byte_count:]
        self.last_activity_at = time.monotonic()
        return received

    def shutdown_socket(self) -> None:
        """Callable from any thread: the association's threads detect the shutdown and exit."""
        self._is_shut_down = True
        with suppress(OSError):
            socket.socket.shutdown(self._connection, socket.SHUT_RDWR)


class StreamingDimseProvider(FileDimseProvider):
    """Reads the PDUs of a data set directly from the socket, bypassing pynetdicom's state machine."""

    def __init__(
        self,
        association: Association,
        buffered_socket: BufferedAssociationSocket,
        create_file: Callable[[], IncomingFile],
    ) -> None:
        super().__init__(association, create_file, buffered_socket.shutdown_socket)
        self._socket = buffered_socket
        self._last_message_at = time.monotonic()

    def get_msg(self, block: bool = False) -> Any:
        if block:
            return super().get_msg(block)
        try:
            message = self.msg_queue.get(timeout=_compute_poll_interval(self._last_message_at))
        except queue.Empty:
            return None, None
        self._last_message_at = time.monotonic()
        return message

    def _process_primitive(self, primitive: P_DATA) -> None:
        super()._process_primitive(primitive)
        while self._file and not self._socket.pushback:
            self._stream_pdu()

    def _stream_pdu(self) -> None:
        header = self._socket.recv(PDU_HEADER_BYTES)
        if header[0] != P_DATA_TF:
            self._socket.pushback = header
            return
        for context_id, fragment in _iterate_fragments(self._socket.receive_into_buffer(int.from_bytes(header[2:]))):
            self._process_fragment(context_id, fragment)
        self.dul._idle_timer.restart()


def _iterate_fragments(pdu: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the context ID and fragment of each presentation data value in a P-DATA-TF (PS3.8 9.3.5)."""
    while pdu:
        length, context_id = struct.unpack_from(">LB", pdu)
        if not 2 <= length <= len(pdu) - 4:
            raise ValueError(f"fragment length {length} is invalid for the remaining {len(pdu)} bytes of its PDU")
        yield context_id, pdu[5 : 4 + length]
        pdu = pdu[4 + length :]


class StreamingAssociation(Association):
    dimse: StreamingDimseProvider

    def __init__(
        self,
        ae: AE,
        connection: PendingConnection,
        create_file: Callable[[], IncomingFile],
        handle_rejection: Callable[[str], None],
    ) -> None:
        super().__init__(ae, "acceptor")
        connection.socket.settimeout(ae.network_timeout)
        self._connection, self._handle_rejection = connection, handle_rejection
        install_pdu_normaliser(self)
        self.buffered_socket = BufferedAssociationSocket(self, connection)
        self.set_socket(self.buffered_socket)
        self.dimse = StreamingDimseProvider(self, self.buffered_socket, create_file)
        self.dul.daemon = True
        self.acceptor.ae_title = ae.ae_title
        self.acceptor.maximum_length = ADVERTISED_PDU_BYTES
        self.acceptor.address_info = AddressInformation.from_tuple(connection.socket.getsockname())
        self.acceptor.implementation_class_uid = ae.implementation_class_uid
        self.acceptor.implementation_version_name = ae.implementation_version_name
        self.requestor.address_info = AddressInformation(connection.address, connection.port)
        self.bind(evt.EVT_CONN_CLOSE, self._cancel_request_wait)

    def _cancel_request_wait(self, _: evt.Event) -> None:
        if self.requestor.primitive is None:  # the request was malformed, and pynetdicom would wait for another
            self.dul.to_user_queue.put(None)  # type: ignore[arg-type]

    def run_reactor(self) -> None:
        try:
            super().run_reactor()
        finally:
            self.buffered_socket.shutdown_socket()
            self.dul.kill_dul()
            self.dul.join()
            self._connection.socket.close()
            self.dimse.discard_files()
            if self.requestor.primitive is None:
                address = self._connection.address
                self._handle_rejection(f"the A-ASSOCIATE-RQ from {address} is malformed or of another protocol version")
