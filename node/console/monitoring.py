"""`/healthz`, Prometheus metrics, and the snapshot shared with the operations page. None contains patient data."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any, get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.registry import Collector
from sqlalchemy import Connection, func, select, true
from sqlalchemy.exc import DatabaseError

from algorithms.report import Status
from node.config.loader import Config
from node.config.types import is_loopback
from node.console.access import Bearer, get_client_address, require_token
from node.reading.device_qualification import format_unit_name, list_units
from node.reading.records import NoticeState
from node.reading_policy import READING_STEPS
from node.runtime import clock
from node.store import health
from node.store.states import QUEUED_STATES, UNDELIVERED_STATES, DeliveryState
from node.store.tables.exams import deliveries, exams, failures, revisions, senders
from node.store.tables.reading import notices, reads, workflows

router = APIRouter(include_in_schema=False)

RECENT_REPORT_COUNT = 500
DELIVERY_STATES = (*UNDELIVERED_STATES, DeliveryState.OUTDATED)
_newest = revisions.alias()
IS_RECENT = revisions.c.id > select(func.max(_newest.c.id)).scalar_subquery() - RECENT_REPORT_COUNT


@dataclass(frozen=True)
class Backlog:
    count: int
    oldest_queued_at: float | None  # None if the queue is empty


@dataclass(frozen=True)
class MonitoringSnapshot:
    component_health: dict[str, bool]
    queues: dict[str, Backlog]
    delivery_counts: dict[tuple[str, str], int]  # by destination and state
    overdue_count: int
    unmatched_read_count: int
    sender_last_activity: dict[str, float]  # timestamp by AE title
    failure_counts: dict[str, int]
    unit_suspensions: dict[str, bool]
    report_count: int
    recent_statuses: Counter[str]
    stage_seconds: dict[str, list[float]]


def load_monitoring_snapshot(db: Connection, config: Config) -> MonitoringSnapshot:
    def load_backlog(timestamp_column: Any, *conditions: Any) -> Backlog:
        return Backlog(*db.execute(select(func.count(), func.min(timestamp_column)).where(*conditions)).one())

    def load_mapping(query: Any) -> dict[Any, Any]:
        return {row[0]: row[1] for row in db.execute(query)}

    is_queued = deliveries.c.state.in_(QUEUED_STATES)
    queues = {
        "analysis": load_backlog(exams.c.last_image_at, exams.c.due_at.is_not(None)),
        "delivery": load_backlog(exams.c.last_image_at, exams.c.id.in_(select(deliveries.c.exam_id).where(is_queued))),
        # One queue for both reads: under triage, a rise in second reads would reveal that the node flagged.
        "reading": load_backlog(workflows.c.waiting_since, workflows.c.next_step.in_(READING_STEPS)),
        "consensus": load_backlog(workflows.c.waiting_since, workflows.c.next_step == "consensus"),
        "hl7_out": load_backlog(notices.c.created_at, notices.c.state == NoticeState.PENDING),
    }
    group_columns = deliveries.c["state", "destination"]
    delivery_query = (
        select(*group_columns, func.count().label("objects"))
        .where(deliveries.c.state.in_(DELIVERY_STATES))
        .group_by(*group_columns)
    )
    zero_counts = {(destination.name, state): 0 for destination in config.destinations for state in DELIVERY_STATES}
    recent_revisions = db.execute(select(*revisions.c["status", "seconds"]).where(IS_RECENT)).all()
    stage_seconds = defaultdict(list)
    for revision in recent_revisions:
        for stage, seconds in revision.seconds.items():
            stage_seconds[stage].append(seconds)
    overdue = load_backlog(workflows.c.waiting_since, ~workflows.c.finished, workflows.c.overdue == true())
    unmatched_reads = load_backlog(reads.c.created_at, reads.c.exam_id.is_(None), reads.c.withdrawn_at.is_(None))
    return MonitoringSnapshot(
        component_health=health.get_component_health(db, config),
        queues=queues,
        delivery_counts=zero_counts | {(row.destination, row.state): row.objects for row in db.execute(delivery_query)},
        overdue_count=overdue.count,
        unmatched_read_count=unmatched_reads.count,
        sender_last_activity=load_mapping(select(senders).order_by(senders.c.ae_title)),
        failure_counts=load_mapping(select(*failures.c["kind", "count"])),
        unit_suspensions={format_unit_name(unit): unit.suspended_at is not None for unit in list_units(db)},
        report_count=db.scalar(select(func.max(revisions.c.id))) or 0,
        recent_statuses=Counter(
            dict.fromkeys(get_args(Status), 0) | Counter(revision.status for revision in recent_revisions)
        ),
        stage_seconds=dict(stage_seconds),
    )


@router.get("/healthz")
def get_health(request: Request) -> Response:
    try:
        with request.app.state.database.begin_read() as db:
            component_health = health.get_component_health(db, request.app.state.config)
    except DatabaseError:
        component_health = health.get_component_health(None, request.app.state.config)
    is_healthy = all(component_health.values())
    body = {
        "status": "ok" if is_healthy else "failing",
        "failing": [component for component, is_up in component_health.items() if not is_up],
    }
    return JSONResponse(body, 200 if is_healthy else 503)


@router.get("/metrics")
def get_metrics(request: Request, bearer: Bearer) -> Response:
    if not is_loopback(get_client_address(request)):  # the metrics include accepted AE titles
        require_token(request, bearer)
    with request.app.state.database.begin_read() as db:
        snapshot = load_monitoring_snapshot(db, request.app.state.config)
    return Response(generate_latest(_SnapshotCollector(snapshot)), media_type=CONTENT_TYPE_LATEST)


@dataclass(frozen=True)
class _SnapshotCollector(Collector):
    snapshot: MonitoringSnapshot

    def collect(self) -> Iterator[Metric]:
        snapshot, now = self.snapshot, clock.get_time()
        depths = {name: queue.count for name, queue in snapshot.queues.items()}
        ages = {name: max(now - (queue.oldest_queued_at or now), 0) for name, queue in snapshot.queues.items()}
        idle_seconds = {
            sender: max(now - last_activity_at, 0) for sender, last_activity_at in snapshot.sender_last_activity.items()
        }
        stages = {
            (stage, statistic): summarise(seconds)
            for stage, seconds in snapshot.stage_seconds.items()
            for statistic, summarise in (("median", median), ("max", max))
        }
        yield _create_metric("part_up", "Whether a component is healthy", snapshot.component_health, "part")
        yield _create_metric("queue_depth", "Queued exams or HL7 messages", depths, "queue")
        yield _create_metric("oldest_exam_age_seconds", "Age of the oldest queued item", ages, "queue")
        yield _create_metric(
            "deliveries", "Objects by delivery state", snapshot.delivery_counts, "destination", "state"
        )
        yield _create_metric("sender_silence_seconds", "Time since the last activity", idle_seconds, "sender")
        yield _create_metric("failures_total", "Failures since installation", snapshot.failure_counts, "kind")
        yield _create_metric("reports_total", "Reports since installation", {(): snapshot.report_count})
        yield _create_metric(
            "recent_reports", f"The last {RECENT_REPORT_COUNT} reports", snapshot.recent_statuses, "status"
        )
        yield _create_metric(
            "stage_seconds", f"Over the last {RECENT_REPORT_COUNT} reports", stages, "stage", "statistic"
        )
        yield _create_metric("overdue_exams", "Exams past reading.overdue_hours", {(): snapshot.overdue_count})
        yield _create_metric("reads_without_exam", "Reads that await their images", {(): snapshot.unmatched_read_count})
        yield _create_metric("unit_suspended", "Whether a modality is suspended", snapshot.unit_suspensions, "unit")


def _create_metric(name: str, documentation: str, samples: Mapping[Any, float], *labels: str) -> Metric:
    family = Metric(
        f"mammocad_{name.removesuffix('_total')}", documentation, "counter" if name.endswith("_total") else "gauge"
    )
    for key, value in samples.items():
        label_pairs = zip(labels, key if isinstance(key, tuple) else (key,), strict=True)
        family.add_sample(f"mammocad_{name}", dict(label_pairs), float(value))
    return family
