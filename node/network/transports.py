"""Selecting the transport of a destination: C-STORE or STOW-RS."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from node.network import store_scu, stow_client
from node.network.client import DicomClient

type Transport = store_scu.CStoreTransport | stow_client.StowTransport


def open_transport(client: DicomClient, sop_class_uids: Iterable[str]) -> AbstractContextManager[Transport]:
    """Entering the context, and each `store_instance`, may raise UnreachableError."""
    if client.peer.url:
        return stow_client.open_transport(client.peer)
    return store_scu.open_transport(client, sop_class_uids)
