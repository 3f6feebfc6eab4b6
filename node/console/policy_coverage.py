"""On how many of the site's units the configured reading policy is active, for the header of every page."""

from sqlalchemy import Connection, select

from node.reading.device_qualification import list_units
from node.reading_policy import VOTING_POLICIES, Policy
from node.store.tables.exams import revisions
from node.store.tables.reading import DEVICE_COLUMNS, calibrations

RECENT_UNIT_DAYS = 30  # before the site's last exam; a software update leaves the old unit in the table


def describe_policy_coverage(db: Connection, policy: Policy) -> str | None:
    """Return None if `policy` needs no calibration, or is active on every unit that is in use."""
    if policy not in VOTING_POLICIES:
        return None
    query = select(*calibrations.c[*DEVICE_COLUMNS], calibrations.c.policies).order_by(calibrations.c.id)
    if fingerprint := db.scalar(select(revisions.c.fingerprint).order_by(revisions.c.id.desc()).limit(1)):
        query = query.where(calibrations.c.fingerprint == fingerprint)
    # The newest calibration of a device overwrites its earlier ones.
    is_qualified = {tuple(device): policy in policies for *device, policies in db.execute(query)}
    if not (units := list_units(db)):
        return None if any(is_qualified.values()) else "not active"
    since = max(unit.last_exam_at for unit in units) - RECENT_UNIT_DAYS * 86400
    recent_units = [unit for unit in units if unit.last_exam_at >= since]
    active_count = sum(
        unit.suspended_at is None and is_qualified.get(tuple(getattr(unit, name) for name in DEVICE_COLUMNS), False)
        for unit in recent_units
    )
    if active_count == len(recent_units):
        return None
    return f"active on {active_count} of {len(recent_units)} modalities" if active_count else "not active"
