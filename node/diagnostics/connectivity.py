"""Checking that a destination is reachable and which SOP classes it accepts, without storing anything."""

from collections.abc import Iterator
from dataclasses import dataclass

from node.network import commitment_scu, store_scu, stow_client
from node.network.client import DicomClient
from node.network.store_result import UnreachableError
from node.store.outbox import REJECTION_NOTE
from sr_templates.catalogue import REJECTION_NOTE_CLASS, SOP_CLASSES

OBJECT_SOP_CLASSES: dict[str, str] = dict([*SOP_CLASSES.items(), (REJECTION_NOTE, REJECTION_NOTE_CLASS)])


@dataclass(frozen=True)
class CheckResult:
    subject: str
    message: str
    is_error: bool = False


def check_destination(client: DicomClient) -> list[CheckResult]:
    try:
        return list(_check_dicomweb(client) if client.peer.url else _check_dimse(client))
    except UnreachableError as error:
        return [CheckResult("connection", str(error), is_error=True)]


def _check_dicomweb(client: DicomClient) -> Iterator[CheckResult]:
    with stow_client.open_transport(client.peer) as transport:
        transport.check_connection()
    yield CheckResult("connection", "succeeded")
    yield CheckResult("objects", "DICOMweb does not report which classes it accepts; --send-test shows it")


def _check_dimse(client: DicomClient) -> Iterator[CheckResult]:
    peer = client.peer
    configured_names: set[str] = {*peer.objects}
    configured_names |= {REJECTION_NOTE} if peer.rejection_notes else set()
    configured_names |= {"commitment"} if peer.commitment else set()
    contexts = [*store_scu.create_storage_contexts(OBJECT_SOP_CLASSES.values()), commitment_scu.CONTEXTS[0]]
    sop_classes = OBJECT_SOP_CLASSES | {"commitment": commitment_scu.SOP_CLASS}
    with client.open_association(contexts) as association:
        transport = store_scu.CStoreTransport(association)
        accepted = {name: transport.is_accepted(uid) for name, uid in sop_classes.items()}
        if not transport.is_accepted(store_scu.VERIFICATION):
            yield CheckResult("echo", "not offered")
        elif transport.send_echo():
            yield CheckResult("echo", "succeeded" + (" over TLS" if peer.tls else ""))
        else:
            yield CheckResult("echo", "failed", is_error=True)
    for name, is_accepted in accepted.items():
        message = "accepted" if is_accepted else "not accepted"
        if name in configured_names:
            yield CheckResult(name, message, is_error=not is_accepted)
        else:
            yield CheckResult(name, f"{message} (not configured)")
