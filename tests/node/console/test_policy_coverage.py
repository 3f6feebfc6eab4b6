from dataclasses import replace

from node.console.policy_coverage import RECENT_UNIT_DAYS, describe_policy_coverage
from node.reading import workflow
from tests.support import factories
from tests.support.clock import FakeClock
from tests.support.screening import DEVICE, ScreeningProgramme


def test_policy_coverage_follows_calibrations_suspensions_updates_and_models(tmp_path, monkeypatch):
    clock, site = FakeClock(monkeypatch), ScreeningProgramme(tmp_path, "safety_net", calibrated=False)

    def get_coverage(policy="safety_net"):
        with site.database.begin_read() as db:
            return describe_policy_coverage(db, policy)

    assert (get_coverage(), get_coverage("assist")) == ("not active", None)
    site.calibrate_device()
    assert get_coverage() is None
    site.create_exam_with_result("A1")
    site.create_exam_with_result("A2", device=replace(DEVICE, software_version="2.0"))
    assert get_coverage() == "active on 1 of 2 modalities"
    clock.advance_time(days=RECENT_UNIT_DAYS + 1)
    site.create_exam_with_result("A3")
    assert get_coverage() is None

    new_models = replace(factories.PROVENANCE, fingerprint="f" * 16)
    site.create_exam_with_result("A4", assessment=factories.create_exam_assessment(provenance=new_models))
    assert get_coverage() == "not active"
    site.create_exam_with_result("A5")
    with site.database.begin_write() as db:
        workflow.suspend_unit(db, site.config, 1, "osei", "maintenance")
    assert get_coverage() == "not active"
