"""PDU limits, and repairs of the A-ASSOCIATE fields that pynetdicom refuses from real peers (PS3.8 9.3.2, 9.3.3)."""

import re
import struct
from collections.abc import Iterator

from pynetdicom.association import Association

A_ASSOCIATE_RQ, A_ASSOCIATE_AC = 1, 2
USER_INFORMATION_ITEM, IMPLEMENTATION_VERSION_NAME_ITEM = 0x50, 0x55
AE_TITLE_BYTES = 16
ADVERTISED_PDU_BYTES = 2**20  # the Maximum Length that peers are given
MAX_PDU_BYTES = 4 * ADVERTISED_PDU_BYTES  # some peers exceed the advertised length
_FIXED_FIELDS = struct.Struct(">6xH2x16s16s32x")  # protocol version, called and calling AE title
_ITEM_HEADER = struct.Struct(">BxH")


def install_pdu_normaliser(association: Association) -> None:
    decode_pdu = association.dul._decode_pdu
    association.dul._decode_pdu = lambda bytestream: decode_pdu(normalise_pdu(bytestream))  # type: ignore[method-assign]


def normalise_pdu(pdu: bytearray) -> bytearray:
    """Return `pdu` with valid AE titles and no Implementation Version Name, which the node does not use.

    Other PDU types are returned unchanged. Raises struct.error if an item header is truncated.
    """
    if pdu[0] not in (A_ASSOCIATE_RQ, A_ASSOCIATE_AC):
        return pdu
    version, *ae_titles = _FIXED_FIELDS.unpack_from(pdu)
    # A receiver must test only bit 0 of the protocol version.
    normalised = bytearray(_FIXED_FIELDS.pack(version & 1, *map(_normalise_ae_title, ae_titles)))
    for item_type, value in _iterate_items(bytes(pdu[_FIXED_FIELDS.size :])):
        normalised += _encode_item(
            item_type, _drop_version_name(value) if item_type == USER_INFORMATION_ITEM else value
        )
    struct.pack_into(">BxL", normalised, 0, pdu[0], len(normalised) - 6)
    return normalised


def _normalise_ae_title(field: bytes) -> bytes:
    """End the title at a NUL, as in a C string. An invalid character or an empty title becomes `?`."""
    title = re.sub(rb"[^ -~]|\\", b"?", field.partition(b"\0")[0].strip())
    return (title or b"?").ljust(AE_TITLE_BYTES)


def _drop_version_name(user_information: bytes) -> bytes:
    items = _iterate_items(user_information)
    return b"".join(_encode_item(*item) for item in items if item[0] != IMPLEMENTATION_VERSION_NAME_ITEM)


def _iterate_items(data: bytes) -> Iterator[tuple[int, bytes]]:
    end = 0
    while end < len(data):
        item_type, length = _ITEM_HEADER.unpack_from(data, end)
        start = end + _ITEM_HEADER.size
        end = start + length
        yield item_type, data[start:end]


def _encode_item(item_type: int, value: bytes) -> bytes:
    return _ITEM_HEADER.pack(item_type, len(value)) + value
