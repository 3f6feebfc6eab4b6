"""The tables of docs/conformance.md and docs/connecting.md match the code."""

import re
from pathlib import Path

import pytest
from pydicom.sr.codedict import codes
from pydicom.uid import UID
from pynetdicom import AE

from node.config.delivery import ClientTls, Destination, HttpAuth
from node.config.loader import Config
from node.delivery import dispatcher
from node.diagnostics import connectivity
from node.exams import rejection_notes
from node.images.decoding import TRANSFER_SYNTAXES
from node.images.image_types import MAMMOGRAM_CLASSES
from node.network import association_pdu, commitment_scu, find_scu, retrieve_scu, store_scu, stow_client
from node.network.store_result import StoreStatus, UnreachableError, parse_store_status
from node.store import incoming_file
from sr_templates.catalogue import SOP_CLASSES
from tests.support import factories
from tests.support.rendered_objects import render_objects
from tests.support.scripted_servers import ScriptedWebServer, create_stow_body

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
DOCUMENTED_HANDLING = {
    StoreStatus.STORED: "stored",
    StoreStatus.RETRY: "retried",
    StoreStatus.NO_RESPONSE: "retried",
    StoreStatus.LIMITED_RETRY: "tried three times",
    StoreStatus.REFUSED: "refused",
}


def read_table(heading, page="conformance.md"):
    """Return the body rows of the first table under `heading`."""
    lines = re.search(rf"# {heading}\n.*?\n(\|.*?)\n\n", (DOCS_DIRECTORY / page).read_text(), re.DOTALL)[1].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


@pytest.mark.parametrize(
    ("heading", "uids"),
    [
        (
            "Services",
            [
                store_scu.VERIFICATION,
                commitment_scu.SOP_CLASS,
                find_scu.STUDY_ROOT_FIND,
                find_scu.STUDY_ROOT_MOVE,
                find_scu.STUDY_ROOT_GET,
            ],
        ),
        ("Classes that are read", retrieve_scu.IMAGE_CLASSES),
        ("Transfer syntaxes received", TRANSFER_SYNTAXES),
        ("Classes that are written", connectivity.OBJECT_SOP_CLASSES.values()),
        ("Transfer syntaxes sent", store_scu.TRANSFER_SYNTAXES),
    ],
)
def test_documented_uids_and_names_match(heading, uids):
    assert sorted(row[:2] for row in read_table(heading)) == sorted([UID(uid).name, uid] for uid in uids)


def test_mammogram_classes_and_object_names_match():
    assert {uid for _, uid, condition in read_table("Classes that are read") if condition.startswith("Always")} == {
        *MAMMOGRAM_CLASSES
    }
    assert {
        name.strip("`"): uid for _, uid, name in read_table("Classes that are written")
    } == connectivity.OBJECT_SOP_CLASSES


def test_association_parameters():
    listen = Config().listen
    *values, root = (value for _, value, _ in read_table("Associations"))
    limits = listen.port, listen.max_associations, listen.timeout_seconds, Destination().timeout_seconds
    assert values == [
        listen.ae_title,
        *(f"{number:.0f}" for number in (*limits, association_pdu.ADVERTISED_PDU_BYTES)),
    ]
    assert AE().implementation_class_uid.startswith(f"{root}.")


def test_returned_statuses_match():
    assert [int(row[0], 16) for row in read_table("Statuses given")] == [
        0,
        incoming_file.OUT_OF_RESOURCES,
        incoming_file.CANNOT_UNDERSTAND,
    ]


def test_handling_of_received_statuses_matches():
    assert dispatcher.LIMITED_RETRY_ATTEMPTS == 3
    for statuses, handling, _ in read_table("Statuses understood"):
        examples = [int(status.replace("x", digit), 16) for status in statuses.split(", ") for digit in "0F"]
        assert {
            DOCUMENTED_HANDLING[parse_store_status(status, SOP_CLASSES["cad_sr"]).status] for status in examples
        } == {handling}


def test_rejection_titles():
    titles = {code.value: code.meaning for code in codes.CID7010.concepts.values()}
    assert read_table("Rejection notes received") == [
        [value, titles[value]] for value in rejection_notes.REJECTION_TITLE_CODES
    ]


def test_handling_of_http_statuses_matches():
    (instance,) = render_objects(factories.create_normal_report(), ["cad_sr"]).objects
    with ScriptedWebServer() as server, stow_client.open_transport(Destination(url=server.url)) as transport:
        for statuses, handling in read_table("STOW-RS user agent")[1:]:
            for status in statuses.split(", "):
                server.response = int(status), {}, create_stow_body
                try:
                    store_status = transport.store_instance(instance.data).status
                except UnreachableError:
                    store_status = StoreStatus.RETRY
                assert handling.startswith(DOCUMENTED_HANDLING[store_status]), status


def test_every_destination_key_is_documented():
    documented_keys = {
        key for row in read_table("Destinations", "connecting.md") for key in re.findall("`(.*?)`", row[0])
    }
    nested_keys = [
        f"{section}.{key}" for section, model in (("tls", ClientTls), ("auth", HttpAuth)) for key in model.model_fields
    ]
    assert documented_keys == {*Destination.model_fields, *nested_keys} - {"auth"}
