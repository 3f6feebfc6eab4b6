import re

import pytest

from node.config.delivery import Destination
from node.diagnostics.test_exam import SyntheticTestExam, send_test_exam
from node.network.client import DicomClient
from sr_templates.catalogue import SOP_CLASSES
from tests.support import factories
from tests.support.outbox import OutboxHarness
from tests.support.peers import CertificateAuthority, StoreScp, allocate_port
from tests.support.rendered_objects import render_objects
from tests.support.scripted_servers import ScriptedArchive, ScriptedWebServer


def run_check(tmp_path, *destinations):
    result = OutboxHarness(tmp_path, *destinations).run_command("check")
    return result.exit_code, re.sub(" +", " ", result.stdout)


def test_rejected_sop_class_is_an_error_only_if_configured(tmp_path):
    with ScriptedArchive(unsupported_classes=[SOP_CLASSES["seg"]]) as archive:
        exit_code, output = run_check(tmp_path, archive.get_destination())
        assert (exit_code, "echo succeeded\n cad_sr accepted\n seg PROBLEM: not accepted\n" in output) == (1, True)
        exit_code, output = run_check(tmp_path, archive.get_destination(objects=["cad_sr"]))
        assert (exit_code, "seg not accepted (not configured)" in output) == (0, True)
    assert not archive.received_uids


def test_all_destinations_are_probed_when_one_is_unreachable(tmp_path):
    with ScriptedArchive() as archive, ScriptedWebServer(401) as web:
        unreachable = {"name": "down", "port": allocate_port()}
        exit_code, output = run_check(tmp_path, unreachable, {"name": "web", "url": web.url}, archive.get_destination())
    assert exit_code == 1
    assert re.search("(?s)down: .*Connection refused.*web: .*HTTP 401.*archive: .*echo succeeded", output)


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [("destinations: [{port: 0}]", "destinations[0].port must be between"), ("models: nowhere", "models")],
)
def test_invalid_configuration_is_a_usage_error(tmp_path, text, expected_text):
    outbox = OutboxHarness(tmp_path)
    outbox.config_file.write_text(text)
    result = outbox.run_command("check")
    assert (result.exit_code, expected_text in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [
        (None, "succeeded over TLS"),
        ("another authority", "is not trusted"),
        ("another host's certificate", "IP address mismatch"),
        ("no client certificate", "Does it trust the node's certificate?"),
        ("no TLS at the node", "without TLS?"),
        ("no TLS at the archive", "PROBLEM"),
    ],
)
def test_tls_requires_mutual_trust_and_failures_state_the_reason(tmp_path, fault, expected_text):
    authority = CertificateAuthority(tmp_path / "ca")
    scp_identity = authority.issue_certificate(
        "scp", subject_alt_name="DNS:other.invalid" if "host" in str(fault) else "IP:127.0.0.1"
    )
    tls = authority.issue_certificate("node").settings
    if fault == "another authority":
        tls["ca_file"] = str(CertificateAuthority(tmp_path / "other").cert_file)
    elif fault == "no client certificate":
        tls = {"ca_file": tls["ca_file"]}
    with StoreScp(tmp_path / "scp", *(() if fault == "no TLS at the archive" else scp_identity.dcmtk_options)) as scp:
        exit_code, output = run_check(tmp_path, scp.get_destination(tls=None if fault == "no TLS at the node" else tls))
    assert (exit_code, expected_text in output) == (int(fault is not None), True), output


def test_test_object_without_a_response_is_reported_as_possibly_stored():
    report = factories.create_normal_report()
    (instance,) = render_objects(report, ["cad_sr"]).objects
    exam = SyntheticTestExam("A1", "", [(instance.name, instance.sop_class_uid, instance.data)])
    with ScriptedWebServer() as server:
        server.response = None
        (result,) = send_test_exam(DicomClient("MAMMOCAD", Destination(url=server.url)), exam)
    assert result.is_error
    assert result.message.startswith("1 unconfirmed, and possibly stored: no response")
