"""Outgoing associations: with TLS, a timeout on every wait, and the reason for each failure."""

import socket
import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from weakref import WeakSet

from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.dimse_primitives import DimseServiceType
from pynetdicom.events import EventHandlerType
from pynetdicom.pdu_primitives import SCP_SCU_RoleSelectionNegotiation
from pynetdicom.presentation import PresentationContext
from pynetdicom.transport import T_CONNECT, AddressInformation, AssociationSocket

from node.config.delivery import Destination
from node.network.association_pdu import ADVERTISED_PDU_BYTES, MAX_PDU_BYTES, install_pdu_normaliser
from node.network.store_result import UnreachableError


class DicomClient:
    """Opens associations to `peer`, with `ae_title` as the calling AE title."""

    def __init__(self, ae_title: str, peer: Destination) -> None:
        self.ae_title, self.peer = ae_title, peer
        self._connections: WeakSet[socket.socket] = WeakSet()

    @contextmanager
    def open_association(
        self,
        contexts: Sequence[PresentationContext],
        *,
        handlers: Sequence[EventHandlerType] = (),
        roles: Sequence[SCP_SCU_RoleSelectionNegotiation] = (),
    ) -> Iterator[Association]:
        """The peer may have rejected any of the contexts, or all. Raises UnreachableError."""
        with self._open_connection() as connection:
            association = _RequestorAssociation(self.ae_title, self.peer, connection, contexts)
            for handler in handlers:
                association.bind(*handler)
            for role in roles:
                association.requestor.add_negotiation_item(role)
            association.request()
            if not association.is_established and not association.rejected_contexts:
                raise UnreachableError(self._describe_failure(association))
            try:
                yield association
                association.release()
            finally:
                if association.is_established:
                    association.abort()

    def shutdown_connections(self) -> None:
        """Interrupt any blocking call on the open connections. Callable from another thread."""
        for connection in list(self._connections):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # SSLSocket.shutdown would first disable TLS

    def _open_connection(self) -> socket.socket:
        peer = self.peer
        try:
            context = create_tls_context(peer) if peer.tls else None
            connection = socket.create_connection((peer.host, peer.port), peer.timeout_seconds)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if context:
                connection = context.wrap_socket(connection, server_hostname=peer.host)
        except ssl.SSLCertVerificationError as error:
            raise UnreachableError(
                f"the certificate of {self._address} is not trusted: {error.verify_message}"
            ) from None
        except ssl.SSLError as error:
            raise UnreachableError(f"TLS with {self._address} failed: {error.reason or error}") from None
        except (OSError, UnicodeError) as error:  # UnicodeError: a host name with an empty label
            reason = getattr(error, "strerror", None) or error
            raise UnreachableError(f"cannot connect to {self._address}: {reason}") from None
        self._connections.add(connection)
        return connection

    def _describe_failure(self, association: Association) -> str:
        if association.is_rejected and (response := association.acceptor.primitive):
            return f"{self.peer.ae_title} at {self._address} rejects {self.ae_title}: {response.reason_str}"
        hint = "Does it trust the node's certificate?" if self.peer.tls else "Is it a DICOM port, and without TLS?"
        return f"{self._address} accepted the connection but did not answer the association request. {hint}"

    @property
    def _address(self) -> str:
        return f"{self.peer.host}:{self.peer.port}"


def is_accepted(association: Association, sop_class_uid: str) -> bool:
    return any(context.abstract_syntax == sop_class_uid for context in association.accepted_contexts)


def create_tls_context(peer: Destination) -> ssl.SSLContext:
    """The files are read for each connection, so that a renewed certificate needs no restart."""
    try:
        return peer.tls.create_ssl_context() if peer.tls else ssl.create_default_context()
    except OSError as error:
        raise UnreachableError(f"cannot load the files under `tls`: {error.strerror}") from None


class _RequestorAssociation(Association):
    """An association without pynetdicom's reactor thread, which serves incoming requests.

    Under load that thread can dequeue and drop a response that the caller awaits, which silently loses a C-FIND
    match. The C-STORE sub-operations of C-GET and an N-EVENT-REPORT are served without it.
    """

    _is_paused = property(lambda _: True, lambda *_: None)

    def __init__(
        self, ae_title: str, peer: Destination, connection: socket.socket, contexts: Sequence[PresentationContext]
    ) -> None:
        ae = AE(ae_title)
        ae.acse_timeout = ae.dimse_timeout = peer.timeout_seconds
        super().__init__(ae, "requestor")
        install_pdu_normaliser(self)
        self._request_lock = threading.Lock()
        self.acceptor.ae_title = peer.ae_title
        self.requestor.ae_title, self.requestor.maximum_length = ae_title, ADVERTISED_PDU_BYTES
        # Neither address is used to connect, and getpeername fails if the peer has disconnected already.
        local_address = AddressInformation.from_tuple(connection.getsockname())
        self.requestor.address_info = self.acceptor.address_info = local_address
        self.requestor.implementation_class_uid = ae.implementation_class_uid
        self.requestor.implementation_version_name = ae.implementation_version_name
        numbered_contexts = deepcopy(list(contexts))
        for index, context in enumerate(numbered_contexts):
            context.context_id = 2 * index + 1
        self.requestor.requested_contexts = numbered_contexts
        self.set_socket(_ConnectedSocket(self, self.requestor.address_info, connection))

    def release(self) -> None:
        with self._request_lock:  # a response after the release request would break the protocol
            super().release()

    def _handle_no_response(self) -> None:
        self.abort()  # otherwise the next request would block until its timeout

    def _serve_request(self, msg: DimseServiceType, context_id: int) -> None:
        with self._request_lock:
            if self.is_established:
                super()._serve_request(msg, context_id)


class _ConnectedSocket(AssociationSocket):
    """Wraps a connected socket.

    pynetdicom's own connect tries one address, hides the reason for a failure, and sets no socket timeout, so that
    a peer that stops reading blocks it indefinitely.
    """

    def __init__(self, association: Association, address: AddressInformation, connection: socket.socket) -> None:
        self._connection = connection
        super().__init__(association, address=address)

    def _create_socket(self, address: AddressInformation) -> socket.socket:
        return self._connection

    def recv(self, nr_bytes: int) -> bytearray:
        if nr_bytes > MAX_PDU_BYTES:  # pynetdicom would buffer any announced length
            raise ConnectionAbortedError
        return super().recv(nr_bytes)

    def connect(self, primitive: T_CONNECT) -> None:
        self._is_connected = True
        primitive.result = "Evt2"  # "transport connected", in the standard's state machine
        self.provider_queue.put(primitive)
        self._ready.set()
