"""The REST API: records reads, and returns each exam's next step."""

from dataclasses import asdict
from datetime import date, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import Connection

from algorithms.report import Decision, Status
from node.console import worklists
from node.console.access import AdminTokenContext, RequestContext, TokenContext
from node.console.rendering import create_csv_response
from node.console.worklists import Queue
from node.reading import actions, exports, programme, reads
from node.reading.blinding import EXAMS_QUERY, ExamWorkflow
from node.reading.device_qualification import format_device_name
from node.reading.reads import NewRead, RecordingOutcome
from node.reading.records import ReadRecord
from node.reading.results import load_result
from node.reading.workflow import list_reads
from node.reading_policy import Opinion, Policy, Role, Step
from node.runtime import clock
from node.store.records import fetch_first, fetch_one
from node.store.tables.exams import exams
from sr_templates.result import BreastResult, FindingResult


class Error(BaseModel):
    detail: str = Field(description="The cause.")


ERROR_DESCRIPTIONS = {
    401: "The token is missing or revoked.",
    403: "The token's role does not permit this.",
    404: "No exam has this study UID.",
    409: "The exam's state does not permit the read: a stale `version`, a `normal` after unblinding, or a consensus "
    "that needs `agreed_with`. Nothing was stored.",
    422: "A value is invalid, or contradicts the images. Nothing was stored.",
    503: "The database is busy or full. Nothing was stored, so send the request again.",
}


def _describe_errors(*status_codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": Error, "description": ERROR_DESCRIPTIONS[code]} for code in status_codes}


router = APIRouter(prefix="/api/v1", responses=_describe_errors(401, 403, 422, 503))

BLINDED_FIELD_DESCRIPTION = "Null until the independent reads are in, except under `assist`."


class Exam(BaseModel):
    study_uid: str
    accession: str
    patient_id: str
    study_date: str = Field(description="YYYYMMDD, or empty.")
    policy: Policy = Field(description="The policy that the exam arrived under.")
    next_step: Step | Literal["read", "withdrawn"] = Field(
        description="A reader sees `read` for either read. `withdrawn`: the archive has rejected all its images."
    )
    waits_for_node: bool = Field(description="The open read is the node's, so ask no reader for it yet.")
    waiting_since: datetime
    overdue: bool
    status: Status | None = Field(description="Null while no result covers the present images.")
    why_two_readers: str | None = Field(description="Why the node replaces no human read on this exam.")
    decision: Decision | None = Field(description=BLINDED_FIELD_DESCRIPTION)
    score: float | None = Field(description=BLINDED_FIELD_DESCRIPTION)
    band: int | None = Field(description=BLINDED_FIELD_DESCRIPTION)
    has_near_match: bool = Field(description="An administrator must attach or dismiss a recall that nearly matches.")


class Read(BaseModel):
    reader: str
    role: Role
    opinion: Opinion
    note: str
    created_at: datetime
    correction: bool
    laterality: Literal["L", "R"] | None = Field(description="Null for the whole exam.")
    agreed_with: str | None


class Finding(FindingResult, frozen=True):
    """A marked finding in one view, as in `result.json`. The views of one lesion share a `number`."""

    sop_instance_uid: str
    laterality: str | None
    view: str | None


class ExamWithReads(Exam):
    version: str = Field(description="Changes with the images and with the reads that you may see.")
    breasts: list[BreastResult] = Field(description="Empty while `decision` is null, and once the result is deleted.")
    findings: list[Finding] = Field(description="Likewise.")
    reads: list[Read] = Field(description="Oldest first. Only your own until the independent reads are in.")


class Worklist(BaseModel):
    exams: list[Exam]
    cursor: str = Field(description="Pass it as `after` for what follows. An empty page is the end, for now.")


class ReadIn(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        str_strip_whitespace=True,
        json_schema_extra={
            "examples": [{"accession": "A1", "patient_id": "P123", "reader": "berg", "opinion": "recall"}]
        },
    )

    study_uid: str = Field("", description="Give this, the accession number or both.")
    accession: str = ""
    patient_id: str = Field("", description="If given, it must be that of the images.")
    reader: str = Field("", description="An administrator's token names the reader; a reader's leaves this out.")
    opinion: Opinion
    role: Role = "reader"
    note: str = ""
    correction: bool = Field(False, description="Replaces this reader's earlier reads, or the earlier consensus.")
    laterality: Literal["L", "R"] | None = Field(None, description="If the read concerns one breast only.")
    agreed_with: str = Field("", description="Another known reader, for a consensus by one of the exam's readers.")
    version: str | None = Field(None, description="The exam's `version`. If it has changed, the read is refused.")


class Receipt(BaseModel):
    outcome: RecordingOutcome
    exam: ExamWithReads | None = Field(description="Null while the read awaits its images.")


class Week(BaseModel):
    device: str | None
    serial_number: str | None
    suspended: str | None = Field(description="Why the modality is suspended, and needs two human reads.")
    monday: date
    counts: programme.Counts


@router.get("/exams", summary="List or search exams")
def list_exams(
    context: TokenContext,
    queue: Annotated[Queue | None, Query(description="By default `read` for readers and `all` for others.")] = None,
    search: Annotated[str, Query(max_length=200, description="Overrides the rest, as in the console.")] = "",
    after: Annotated[str, Query(description="The `cursor` of the last page.")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    sort: Annotated[worklists.Order, Query(description="`band`: the highest first, under `assist`.")] = "oldest",
) -> Worklist:
    """Oldest first. `all` is in the order of the last change, so polling it with the cursor gives every new step."""
    visibility = context.visibility
    with context.database.begin_read() as db:
        if search.strip():
            rows, cursor = worklists.search_exams(db, search)[0], ""
        else:
            rows, cursor = worklists.list_exams(
                db, visibility, queue or ("read" if visibility.reader else "all"), after, order=sort, limit=limit
            )
    return Worklist(exams=[Exam(**visibility.summarise_exam(row)) for row in rows], cursor=cursor)


@router.get("/exams/{study_uid}", summary="Get an exam's next step, result and reads", responses=_describe_errors(404))
def get_exam(context: TokenContext, study_uid: str) -> ExamWithReads:
    with context.database.begin_read() as db:
        if exam := fetch_first(db, ExamWorkflow, EXAMS_QUERY.where(exams.c.study_uid == study_uid)):
            return _build_exam_with_reads(db, context, exam)
    raise HTTPException(404, "There is no such exam.")


@router.post("/reads", status_code=201, summary="Record a read", responses=_describe_errors(409))
def post_read(context: TokenContext, read: ReadIn) -> Receipt:
    """Only a `correction` lowers an earlier read. A repeated request is stored once. A read may precede its images."""
    visibility = context.visibility
    if visibility.reader and context.config.reading.resolve_reader_name(read.reader) not in ("", visibility.reader):
        raise HTTPException(403, "A reader's token records only that reader's reads.")
    reader = context.user.name if visibility.reader else read.reader
    patient_ids = (read.patient_id,) if read.patient_id else ()
    new_read = NewRead(
        reader,
        read.opinion,
        read.role,
        read.study_uid,
        read.accession,
        patient_ids,
        read.note,
        is_correction=read.correction,
        agreed_with=read.agreed_with,
        site=read.laterality or "",
    )
    config, actor = context.config, context.user.name
    with context.database.begin_write() as db:
        exam_query = EXAMS_QUERY.where(exams.c.id == reads.validate_read(db, new_read))
        if (exam := fetch_first(db, ExamWorkflow, exam_query)) is None:
            return Receipt(outcome=reads.record_reads(db, config, [new_read], "api", actor)[0], exam=None)
        outcome = actions.submit_read(db, config, visibility, exam, new_read, "api", actor, read.version)
        return Receipt(
            outcome=outcome, exam=_build_exam_with_reads(db, context, fetch_one(db, ExamWorkflow, exam_query))
        )


@router.get(
    "/next-steps.csv",
    name="steps_csv",  # part of the published operationId
    summary="Export next steps",
    response_class=Response,
    responses={200: {"content": {"text/csv": {}}}},
)
def download_next_steps(
    context: AdminTokenContext, step: Step | None = None, since: datetime | None = None
) -> Response:
    """For administrators. `since` keeps the exams that have changed since then."""
    since_timestamp = clock.to_timestamp(since) if since else 0
    return create_csv_response(
        context, "next-steps.csv", lambda db, file: exports.export_steps(db, file, step, since_timestamp)
    )


@router.get("/programme", summary="Get the programme's figures")
def get_programme(context: AdminTokenContext, weeks: Annotated[int, Query(ge=1, le=104)] = 12) -> list[Week]:
    """For administrators: counts for each modality and week."""
    with context.database.begin_read() as db:
        unit_metrics = programme.compute_unit_metrics(db, weeks)
    return [
        Week(
            device=format_device_name(metrics.unit) if metrics.unit else None,
            serial_number=metrics.unit.serial_number if metrics.unit else None,
            suspended=metrics.unit.suspended_why if metrics.unit else None,
            monday=monday,
            counts=counts,
        )
        for metrics in unit_metrics
        for monday, counts in metrics.weeks.items()
    ]


def _build_exam_with_reads(db: Connection, context: RequestContext, exam: ExamWorkflow) -> ExamWithReads:
    visibility = context.visibility
    summary = visibility.summarise_exam(exam)
    result = load_result(context.config.data_dir, exam.folder) if summary["decision"] else None
    findings = [
        Finding(**dict(finding), sop_instance_uid=image.sop_instance_uid, laterality=image.laterality, view=image.view)
        for image in (result.images if result else ())
        for finding in image.findings
        if finding.shown
    ]
    return ExamWithReads(
        **summary,
        version=actions.compute_exam_version(db, visibility, exam),
        breasts=result.breasts if result else [],
        findings=findings,
        reads=[_build_read(read) for read in list_reads(db, exam.id) if visibility.can_see_read(exam, read)],
    )


def _build_read(read: ReadRecord) -> Read:
    fields = {
        "reader": read.reader_name,
        "correction": read.is_correction,
        "laterality": reads.parse_laterality(read.site) or None,
        "agreed_with": read.agreed_with or None,
    }
    return Read.model_validate(asdict(read) | fields)
