"""Maintains each exam's row in `workflows`. Every event ends with `update_reading_state`, in the same transaction."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydicom import Dataset
from sqlalchemy import ColumnElement, Connection, and_, bindparam, select

from node.config.loader import Config
from node.config.reading import normalise_accession_loosely, normalise_name
from node.reading import announcements, device_qualification, history, matching, scored_exams
from node.reading.history import list_reads as list_reads
from node.reading.overdue import build_overdue_condition
from node.reading.records import CalibrationRecord, ReadRecord, WorkflowRecord
from node.reading_policy import (
    FINAL_STEPS,
    READING_STEPS,
    STEP_BY_OPINION,
    VOTING_POLICIES,
    NoVoteReason,
    Vote,
    describe_no_vote,
)
from node.runtime import clock
from node.store import audit, outbox
from node.store.name_search import build_name_key, store_name_terms
from node.store.records import ExamRecord, fetch_first, fetch_one
from node.store.tables.exams import exams
from node.store.tables.reading import units, workflows

if TYPE_CHECKING:
    from algorithms.report import OperatingPoint, Report
    from node.images.header import Device

log = logging.getLogger(__name__)

DEADLINE_BATCH_SIZE = 200

# Built once, since intake runs them for every image.
_EXAM = select(exams).where(exams.c.id == bindparam("exam"))
_WORKFLOW = select(workflows).where(workflows.c.exam_id == bindparam("exam"))
_UPDATE = workflows.update().where(workflows.c.exam_id == bindparam("exam"))
_AWAITS_READS = workflows.c.next_step.in_(READING_STEPS)


def handle_images_changed(db: Connection, config: Config, exam_id: int) -> None:
    """Invalidate the node's decision and vote on an exam, and attach the reads that arrived before its images."""
    now, exam = clock.get_time(), fetch_one(db, ExamRecord, _EXAM, {"exam": exam_id})
    workflow = fetch_first(db, WorkflowRecord, _WORKFLOW, {"exam": exam_id})
    if exam.ignored and not workflow:
        return
    policy = workflow.policy if workflow else config.reading.policy
    is_voting = policy in VOTING_POLICIES
    values: dict[str, Any] = {
        "accession_key": normalise_name(exam.accession),
        "loose_accession": normalise_accession_loosely(exam.accession),
        "patient_key": normalise_name(exam.patient_id),
        "name_key": build_name_key(exam.patient_name),
        "band_order": 0,
        "decision": None,
        **_build_vote_columns(config, "pending" if is_voting else "absent", None),
        "result_due_at": now + config.reading.deadline_seconds if is_voting and not exam.ignored else None,
    }
    if workflow is None or workflow.name_key != values["name_key"]:
        store_name_terms(db, exam_id, values["name_key"])
    if workflow is None:
        timestamps = {"opened_at": now, "changed_at": now, "waiting_since": now}
        db.execute(workflows.insert(), {"exam_id": exam_id, "policy": policy, **timestamps, **values})
    else:
        if workflow.decision:
            values["changed_at"] = now
            _record_late_image(db, workflow)
        if workflow.next_step is None and not exam.ignored:
            _withdraw_non_recall_reads(db, config, workflow)
            values["unblinded_read_id"] = None  # what was shown concerned the rejected images
        if (workflow.accession_key, workflow.patient_key) != (values["accession_key"], values["patient_key"]):
            values["announced_step"] = None  # it was announced under other identifiers
        db.execute(_UPDATE, {"exam": exam_id, **values})
    early_reads = matching.list_early_reads(db, exam)
    for read in early_reads:
        history.attach_read(db, exam_id, read, read.reader_name)
    update_reading_state(db, config, exam_id)
    update_near_matching_exams(db, config, early_reads)


def get_operating_point(
    db: Connection, config: Config, device: Device | None, fingerprint: str, default: OperatingPoint
) -> OperatingPoint:
    """Return the calibrated thresholds for `device` and `fingerprint`, or `default` without a calibration."""
    calibration = device_qualification.find_calibration(db, device, fingerprint)
    if calibration is None:
        return default
    return replace(
        default, threshold=calibration.threshold, band_edges=tuple(calibration.band_edges), is_calibrated=True
    )


def handle_revision_stored(
    db: Connection, config: Config, exam_id: int, report: Report, device: Device | None, headers: Sequence[Dataset]
) -> None:
    """Record the decision of `report`, update the unit's drift state, and vote if the device is qualified."""
    if (previous := fetch_first(db, WorkflowRecord, _WORKFLOW, {"exam": exam_id})) is None:
        handle_images_changed(db, config, exam_id)
    elif previous.decision:  # an image was resent with other pixels, which only the analysis detects
        _record_late_image(db, previous)
    workflow = fetch_one(db, WorkflowRecord, _WORKFLOW, {"exam": exam_id})
    calibration = device_qualification.find_calibration(db, device, report.provenance.fingerprint)
    unit = device_qualification.upsert_unit(db, device, headers, calibration) if device else None
    if calibration and calibration.threshold != report.operating_point.threshold:
        calibration = None  # it was applied during the analysis
    is_screening = device_qualification.is_screening(config.reading.screening, headers)
    suspension_reason = unit.suspended_why if unit else None
    is_drift_sample = is_screening and report.status == "analysed" and workflow.late_step is None
    if unit and calibration and is_drift_sample and not suspension_reason and report.score is not None:
        suspension_reason = device_qualification.update_drift_state(db, unit, calibration, report.score)
        if suspension_reason:
            suspend_unit(db, config, unit.id, audit.NODE_ACTOR, suspension_reason)

    scored_exams.store_scored_exam(db, config.reading, exam_id, report, headers)
    vote, reason = _decide_vote(config, workflow, report, calibration, is_screening, bool(suspension_reason))
    values = {
        "decision": report.decision,
        "band_order": -(report.band or 0) if workflow.policy == "assist" else 0,  # any other policy hides the band
        **_build_vote_columns(config, vote, reason),
        "changed_at": clock.get_time(),
        "unit_id": unit.id if unit else None,
        "calibration_id": calibration.id if calibration else None,
    }
    db.execute(_UPDATE, {"exam": exam_id, **values})
    audit.record_event(
        db,
        audit.NODE_ACTOR,
        "result",
        exam_id,
        status=report.status,
        decision=report.decision,
        score=report.score,
        threshold=report.operating_point.threshold,
        models=f"{report.provenance.name} {report.provenance.version}",
        fingerprint=report.provenance.fingerprint,
        calibration=values["calibration_id"],
        why_no_vote=describe_no_vote(reason, workflow.policy, config.reading.policy),
    )
    update_reading_state(db, config, exam_id)


def _decide_vote(
    config: Config,
    workflow: WorkflowRecord,
    report: Report,
    calibration: CalibrationRecord | None,
    is_screening: bool,
    is_suspended: bool,
) -> tuple[Vote, NoVoteReason | None]:
    if workflow.policy not in VOTING_POLICIES:
        return "absent", None
    is_late = clock.get_time() > (workflow.result_due_at or float("inf"))
    disqualifications = {  # in order of precedence
        NoVoteReason.POLICY_CHANGED: workflow.policy != config.reading.policy,
        NoVoteReason.DEADLINE_MISSED: is_late or workflow.why_no_vote == NoVoteReason.DEADLINE_MISSED,
        NoVoteReason.NOT_ANALYSED: report.status == "not_analysed",
        NoVoteReason.NOT_SCREENING: not is_screening,
        NoVoteReason.NOT_CALIBRATED: calibration is None,
        NoVoteReason.BACK_TEST_FAILED: calibration is not None and workflow.policy not in calibration.policies,
        NoVoteReason.UNIT_SUSPENDED: is_suspended,
    }
    if reason := next((reason for reason, applies in disqualifications.items() if applies), None):
        return "absent", reason
    if report.status == "partial":
        return "partly_suspicious" if report.decision == "suspicious" else "absent", NoVoteReason.PARTIALLY_ANALYSED
    return "routine" if report.decision == "routine" else "suspicious", None


def _build_vote_columns(config: Config, vote: Vote, reason: NoVoteReason | None) -> dict[str, Any]:
    new_policy = config.reading.policy if reason == NoVoteReason.POLICY_CHANGED else None
    return {"vote": vote, "why_no_vote": reason, "new_policy": new_policy, "result_due_at": None}


def update_reading_state(db: Connection, config: Config, exam_id: int, actor: str = audit.NODE_ACTOR) -> None:
    """Apply the exam's policy to its vote and reads, announce a new step, and hold or release its deliveries."""
    now, exam = clock.get_time(), fetch_one(db, ExamRecord, _EXAM, {"exam": exam_id})
    workflow, records = fetch_one(db, WorkflowRecord, _WORKFLOW, {"exam": exam_id}), list_reads(db, exam_id)
    has_near_match = bool(matching.list_near_matches(db, exam_id))
    state = history.compute_state(config, workflow, records, has_near_match=has_near_match)
    step = None if exam.ignored and state.next_step != "recall" else state.next_step
    has_consensus = any(records[index].role == "consensus" for index in state.effective_indexes)
    # After a corrected or withdrawn read, the step can depend on a vote cast before the node was disqualified.
    was_past_reading = workflow.next_step not in (None, step, *READING_STEPS)
    needs_vote = step in READING_STEPS or (step == "routine" and not has_consensus)
    if was_past_reading and needs_vote and (reason := _get_disqualification_reason(db, config, workflow)):
        _revoke_votes(db, config, reason, workflows.c.exam_id == exam_id)
        return
    values: dict[str, Any] = {
        "next_step": step,
        "waits_for_node": state.waits_for_node,
        "blind": state.blind,
        "released": state.released,
        "finished": step is None or step in FINAL_STEPS,
        "readers": len(state.opinions),
        "read_by": "".join(f"\n{reader}\n" for reader in sorted(state.opinions)),
        "first_opinion": next(iter(state.opinions.values()), None),
        "has_near_match": state.is_held_by_near_match,
        "had_consensus": workflow.had_consensus or step == "consensus" or has_consensus,
    }
    if workflow.policy != "assist" and step and not state.blind and workflow.unblinded_read_id is None:
        values["unblinded_read_id"] = records[-1].id
    # One waiting time spans both reads: under triage, a reset would tell a reader that the node had flagged.
    if step != workflow.next_step and not {step, workflow.next_step} <= set(READING_STEPS):
        values |= {"waiting_since": now, "overdue": False}
    if not (step and state.waits_for_node):
        values["announced_step"] = step
        announcements.announce_changes(db, config, exam, replace(workflow, next_step=step, blind=state.blind), actor)
    if changes := {column: value for column, value in values.items() if getattr(workflow, column) != value}:
        db.execute(_UPDATE, {"exam": exam_id, "changed_at": now, **changes})
    if exam.revision_id is not None:
        outbox.set_released(db, exam_id, state.released)


def update_near_matching_exams(
    db: Connection, config: Config, unattached_reads: Sequence[ReadRecord], actor: str = audit.NODE_ACTOR
) -> None:
    """Update the exams that `unattached_reads` nearly match, after these were stored, attached or withdrawn."""
    for exam_id in {exam_id for read in unattached_reads for exam_id in matching.list_near_matching_exams(db, read)}:
        update_reading_state(db, config, exam_id, actor)


def suspend_unit(db: Connection, config: Config, unit_id: int, actor: str, reason: str) -> None:
    """Require two human reads on a unit, also for its exams that already await a read."""
    device_qualification.set_suspended(db, unit_id, actor, reason)
    _revoke_votes(db, config, NoVoteReason.UNIT_SUSPENDED, _AWAITS_READS, workflows.c.unit_id == unit_id)


def apply_policy_change(db: Connection, config: Config) -> None:
    """Revoke the votes on exams that await a read under another policy, and apply near matches after an upgrade."""
    update_near_matching_exams(db, config, matching.list_unattached_abnormal_reads(db))
    _revoke_votes(db, config, NoVoteReason.POLICY_CHANGED, _AWAITS_READS, workflows.c.policy != config.reading.policy)


def process_deadlines(db: Connection, config: Config) -> None:
    """Revoke pending votes past reading.deadline_seconds, and mark exams past reading.overdue_hours as overdue."""
    is_result_late, is_newly_overdue = _build_deadline_conditions(db, config)
    _revoke_votes(db, config, NoVoteReason.DEADLINE_MISSED, is_result_late, limit=DEADLINE_BATCH_SIZE)
    for exam_id in db.scalars(select(workflows.c.exam_id).where(is_newly_overdue).limit(DEADLINE_BATCH_SIZE)).all():
        db.execute(_UPDATE, {"exam": exam_id, "overdue": True, "changed_at": clock.get_time()})
        audit.record_event(db, audit.NODE_ACTOR, "overdue", exam_id)
        log.warning("an exam is overdue", extra={"exam": exam_id})


def has_expired_deadlines(db: Connection, config: Config) -> bool:
    """Return whether `process_deadlines` has work to do. This needs no write lock."""
    queries = (select(workflows.c.exam_id).where(condition) for condition in _build_deadline_conditions(db, config))
    return any(db.execute(query.limit(1)).first() for query in queries)


def _build_deadline_conditions(db: Connection, config: Config) -> tuple[ColumnElement[bool], ColumnElement[bool]]:
    """Return the conditions for a late result, and for an exam that is newly overdue."""
    return workflows.c.result_due_at < clock.get_time(), and_(~workflows.c.overdue, build_overdue_condition(db, config))


def list_effective_read_ids(db: Connection, config: Config, exam_id: int) -> set[int]:
    """Return the IDs of the exam's reads that count. The others were corrected, repeated or not independent."""
    workflow, records = fetch_one(db, WorkflowRecord, _WORKFLOW, {"exam": exam_id}), list_reads(db, exam_id)
    return {records[index].id for index in history.compute_state(config, workflow, records).effective_indexes}


def _record_late_image(db: Connection, workflow: WorkflowRecord) -> None:
    if workflow.next_step:
        read_id = max((read.id for read in list_reads(db, workflow.exam_id)), default=0)
        db.execute(_UPDATE, {"exam": workflow.exam_id, "late_step": workflow.next_step, "late_read_id": read_id})
        audit.record_event(db, audit.NODE_ACTOR, "late_image", workflow.exam_id)


def _withdraw_non_recall_reads(db: Connection, config: Config, workflow: WorkflowRecord) -> None:
    """For an exam whose images were all rejected: nobody has read their replacements, so only recalls carry over."""
    effective_ids = list_effective_read_ids(db, config, workflow.exam_id)
    for read in list_reads(db, workflow.exam_id):
        if read.id not in effective_ids or STEP_BY_OPINION[read.opinion] != "recall":
            history.mark_read_withdrawn(db, read, audit.NODE_ACTOR)


def _get_disqualification_reason(db: Connection, config: Config, workflow: WorkflowRecord) -> NoVoteReason | None:
    if workflow.vote in ("pending", "absent"):
        return None
    if workflow.policy != config.reading.policy:
        return NoVoteReason.POLICY_CHANGED
    suspended_at = db.scalar(select(units.c.suspended_at).filter_by(id=workflow.unit_id))
    return NoVoteReason.UNIT_SUSPENDED if suspended_at else None


def _revoke_votes(
    db: Connection, config: Config, reason: NoVoteReason, *conditions: ColumnElement[bool], limit: int | None = None
) -> None:
    query = select(workflows.c.exam_id, workflows.c.policy).where(workflows.c.vote != "absent", *conditions)
    for exam_id, policy in db.execute(query.limit(limit)).all():
        values = _build_vote_columns(config, "absent", reason)
        db.execute(_UPDATE, {"exam": exam_id, "changed_at": clock.get_time(), **values})
        description = describe_no_vote(reason, policy, config.reading.policy)
        audit.record_event(db, audit.NODE_ACTOR, "no_vote", exam_id, why=description)
        update_reading_state(db, config, exam_id)
