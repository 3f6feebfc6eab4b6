"""Where the node may replace a human read: screening exams, calibrated devices, and units that have not drifted."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from pydicom import Dataset
from sqlalchemy import Connection, select
from sqlalchemy.dialects.sqlite import insert

from node.reading import drift
from node.reading.records import CalibrationRecord, DeviceRecord, UnitRecord
from node.runtime import clock
from node.store import audit
from node.store.records import fetch_all, fetch_first, fetch_one
from node.store.tables.reading import DEVICE_COLUMNS, calibrations, units
from sr_templates import attributes

if TYPE_CHECKING:
    from node.images.header import Device

log = logging.getLogger(__name__)

type ProcedureAttributes = Mapping[str, Sequence[Sequence[str]]]  # attribute path -> each distinct image's values

_CALIBRATIONS_QUERY = select(calibrations).order_by(calibrations.c.id.desc())


def is_screening(patterns: Mapping[str, str], headers: Sequence[Dataset]) -> bool:
    return matches_screening_patterns(patterns, get_procedure_attributes(patterns, headers))


def matches_screening_patterns(patterns: Mapping[str, str], values_by_path: ProcedureAttributes) -> bool:
    """Every image must match every pattern, so that one diagnostic view makes the exam diagnostic."""
    return all(
        any(re.search(pattern, value, re.IGNORECASE) for value in image_values or [""])
        for path, pattern in patterns.items()
        for image_values in values_by_path[path]
    )


def get_procedure_attributes(paths: Iterable[str], headers: Sequence[Dataset]) -> ProcedureAttributes:
    return {path: sorted({tuple(_get_nested_values(header, path.split("."))) for header in headers}) for path in paths}


def _get_nested_values(dataset: Dataset, keywords: list[str]) -> list[str]:
    keyword, *nested = keywords
    if not nested:
        return attributes.get_texts(dataset, keyword)
    return [value for item in attributes.get_items(dataset, keyword) for value in _get_nested_values(item, nested)]


def find_calibration(db: Connection, device: Device | None, fingerprint: str) -> CalibrationRecord | None:
    if device is None:
        return None
    query = _CALIBRATIONS_QUERY.filter_by(fingerprint=fingerprint, **asdict(device))
    return fetch_first(db, CalibrationRecord, query.limit(1))


def list_calibrations(db: Connection, limit: int) -> list[CalibrationRecord]:
    """Return the newest `limit` calibrations, newest first."""
    return fetch_all(db, CalibrationRecord, _CALIBRATIONS_QUERY.limit(limit))


def find_unit(db: Connection, unit_id: int | None) -> UnitRecord | None:
    return fetch_first(db, UnitRecord, select(units).filter_by(id=unit_id))


def list_units(db: Connection) -> list[UnitRecord]:
    return fetch_all(db, UnitRecord, select(units).order_by(*units.c["manufacturer", "model", "serial_number", "id"]))


def upsert_unit(
    db: Connection, device: Device, headers: Sequence[Dataset], calibration: CalibrationRecord | None
) -> UnitRecord:
    """Return the unit that acquired `headers`. A new calibration resets its drift state and lifts a suspension."""
    serial_number = min((attributes.get_text(header, "DeviceSerialNumber") for header in headers), default="")
    activity = {"last_exam_at": clock.get_time()}
    new_unit = insert(units).values(serial_number=serial_number, **asdict(device), **activity)
    upsert = new_unit.on_conflict_do_update(index_elements=[*DEVICE_COLUMNS, "serial_number"], set_=activity)
    unit = fetch_one(db, UnitRecord, upsert.returning(units))
    calibration_id = calibration.id if calibration else None
    if unit.calibration_id == calibration_id:
        return unit
    if calibration and unit.suspended_at and unit.suspended_at < calibration.created_at:
        set_suspended(db, unit.id, audit.NODE_ACTOR, None)
    return _update_unit(db, unit.id, calibration_id=calibration_id, watched_exams=0, evidence={})


def update_drift_state(db: Connection, unit: UnitRecord, calibration: CalibrationRecord, score: float) -> str | None:
    """Add `score` to the unit's CUSUMs, and return the description of a drift alarm, if there is one."""
    cusums = drift.update_cusums(drift.Baseline(**calibration.baseline), unit.evidence, score)
    _update_unit(db, unit.id, evidence=cusums, watched_exams=unit.watched_exams + 1)
    return drift.describe_alarm(cusums)


def set_suspended(db: Connection, unit_id: int, actor: str, reason: str | None) -> None:
    """Suspend a unit (one modality with one software version), or resume it if `reason` is None."""
    suspended_at = clock.get_time() if reason else None
    name = format_unit_name(_update_unit(db, unit_id, suspended_at=suspended_at, suspended_why=reason, evidence={}))
    audit.record_event(db, actor, "unit_suspended" if reason else "unit_resumed", unit=name, why=reason)
    if reason:
        log.warning("modality suspended", extra={"unit": name, "cause": reason})


def _update_unit(db: Connection, unit_id: int, **values: object) -> UnitRecord:
    return fetch_one(db, UnitRecord, units.update().filter_by(id=unit_id).values(**values).returning(units))


def format_device_name(device: DeviceRecord) -> str:
    return " ".join(filter(None, (device.manufacturer, device.model, device.software_version))) or "Unnamed device"


def format_unit_name(unit: UnitRecord) -> str:
    return f"{format_device_name(unit)}, serial number {unit.serial_number or 'unknown'}"
