"""The exam page and its forms. Each form has the exam's version, so that a write from a stale page is refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Form, HTTPException, Response
from sqlalchemy import Connection, select

from node.config.loader import Config
from node.console import exam_layout, worklists
from node.console.access import CSRF, AdminSessionContext, FormText, RequestContext, RowId, SessionContext
from node.console.rendering import create_redirect, get_status_code, render_page
from node.console.worklists import Order, Queue
from node.reading import actions, history, matching, reads
from node.reading.actions import ReadAction
from node.reading.blinding import EXAMS_QUERY, ExamWorkflow
from node.reading.device_qualification import find_unit
from node.reading.reads import ReadError, SecondPersonRequiredError, StaleExamError
from node.reading.results import load_result
from node.reading.workflow import list_effective_read_ids
from node.reading_policy import NoVoteReason, Opinion
from node.store import previews
from node.store.records import fetch_first
from node.store.tables.accounts import users
from node.store.tables.exams import revisions
from node.store.tables.reading import reads as reads_table
from node.store.tables.reading import workflows
from sr_templates.result import ResultDocument

router = APIRouter(include_in_schema=False)

# The actions that a worklist asks for. Their form opens by default, and submitting it opens the next exam.
QUEUE_BY_ACTION: Mapping[ReadAction, Queue] = MappingProxyType({"read": "read", "consensus": "consensus"})


@dataclass(frozen=True)
class Draft:
    """The values of a form that was refused, and the reason."""

    opinion: Opinion | None = None
    note: str = ""
    agreed_with: str = ""
    error: ReadError | None = None


@router.get("/exams/{exam_id}")
def show_exam(
    context: SessionContext, exam_id: RowId, action: ReadAction | None = None, order: Order = "oldest"
) -> Response:
    return _render_exam(context, exam_id, action, order, Draft())


@router.post("/exams/{exam_id}/reads", dependencies=[CSRF])
def submit_read(
    context: SessionContext,
    exam_id: RowId,
    action: ReadAction,
    opinion: Annotated[Opinion, Form()],
    seen: FormText = "",
    note: FormText = "",
    agreed_with: FormText = "",
    order: Order = "oldest",
) -> Response:
    visibility = context.visibility
    if visibility.reader is None:
        raise HTTPException(403, "Administrators do not read. Sign in as a reader.")
    try:
        with context.database.begin_write() as db:
            exam = _load_exam(db, exam_id)
            fields = {"reader_name": context.user.name, "version": seen, "note": note, "agreed_with": agreed_with}
            actions.submit_action(db, context.config, visibility, exam, action, opinion, **fields)
            return create_redirect(_get_url_after_read(db, context, exam, action, order))
    except ReadError as error:
        # After a change to the exam, the reader must choose again: a second Enter must not override the refusal.
        draft = Draft(None if isinstance(error, StaleExamError) else opinion, note, agreed_with, error)
        return _render_exam(context, exam_id, action, order, draft)


@router.post("/reads/{read_id}/withdraw", dependencies=[CSRF])
def withdraw_read(context: AdminSessionContext, read_id: RowId, seen: FormText = "") -> Response:
    with context.database.begin_write() as db:
        if not (read := db.execute(select(reads_table.c.exam_id).filter_by(id=read_id)).first()):
            raise HTTPException(404, "There is no such read.")
        if read.exam_id is not None:
            load_unchanged_exam(db, context, read.exam_id, seen)
        reads.withdraw_read(db, context.config, read_id, context.user.name)
    return create_redirect(f"{f'/exams/{read.exam_id}' if read.exam_id else '/operations'}?done=withdrawn")


@router.post("/exams/{exam_id}/near-matches/{read_id}", dependencies=[CSRF])
def resolve_near_match(
    context: AdminSessionContext, exam_id: RowId, read_id: RowId, is_same_exam: bool, seen: FormText = ""
) -> Response:
    with context.database.begin_write() as db:
        load_unchanged_exam(db, context, exam_id, seen)
        reads.resolve_near_match(db, context.config, exam_id, read_id, context.user.name, is_same_exam=is_same_exam)
    return create_redirect(f"/exams/{exam_id}?done={'attached' if is_same_exam else 'dismissed'}")


def load_unchanged_exam(db: Connection, context: RequestContext, exam_id: int, version: str) -> ExamWorkflow:
    """Raise StaleExamError unless `version` is the exam's current one."""
    exam = _load_exam(db, exam_id)
    actions.require_current_version(db, context.visibility, exam, version)
    return exam


def _load_exam(db: Connection, exam_id: int) -> ExamWorkflow:
    if exam := fetch_first(db, ExamWorkflow, EXAMS_QUERY.where(workflows.c.exam_id == exam_id)):
        return exam
    raise HTTPException(404, "There is no such exam.")


def _get_url_after_read(
    db: Connection, context: RequestContext, exam: ExamWorkflow, action: ReadAction, order: Order
) -> str:
    confirmation = urlencode({"order": order, "done": action, "exam": exam.id})
    if not (queue := QUEUE_BY_ACTION.get(action)):
        return f"/exams/{exam.id}?{confirmation}"
    # A result that arrived while this exam was open can have a higher band, so that order restarts.
    cursor = "" if order == "band" else worklists.get_cursor(exam, queue, order)
    if next_exams := worklists.list_exams(db, context.visibility, queue, cursor, order=order, limit=1)[0]:
        return f"/exams/{next_exams[0].id}?action={action}&{confirmation}"
    return f"/?queue={queue}&{confirmation}"


def _render_exam(
    context: RequestContext, exam_id: int, action: ReadAction | None, order: Order, draft: Draft
) -> Response:
    visibility = context.visibility
    with context.database.begin_read() as db:
        exam = _load_exam(db, exam_id)
        unit = find_unit(db, exam.unit_id)
        results = _load_results(db, context.config, exam)
        values = _load_read_values(db, context, exam) | _load_form_values(db, context, exam, action)
    result = results.get(exam.folder) if visibility.can_see_result(exam) else None
    # Once the images have changed, the previews may show a rejected one, or one under the wrong side or patient.
    views = previews.load_preview_index(context.config, exam_id) if exam.decision else []
    prior = previews.load_prior_index(context.config, exam_id) if views else None
    return render_page(
        context,
        "exam",
        get_status_code(draft.error) if draft.error else 200,
        exam=visibility.summarise_exam(exam),
        unit=unit,
        reasons=exam.reasons if exam.decision else [],
        skipped_images=exam_layout.describe_skipped_images(results.values(), exam.reasons or []),
        is_policy_inactive=exam.why_no_vote not in (None, NoVoteReason.PARTIALLY_ANALYSED),
        images_are_deleted=exam.images_deleted_at is not None,
        result=result,
        cards=exam_layout.build_finding_cards(result) if result else [],
        pairs=exam_layout.build_pane_pairs(views, result, prior) if views else [],
        prior=prior,
        field_of_view_mm=exam_layout.compute_field_of_view_mm(views),
        order=order,
        draft=draft,
        lacks_second_person=isinstance(draft.error, SecondPersonRequiredError),
        **values,
    )


def _load_read_values(db: Connection, context: RequestContext, exam: ExamWorkflow) -> dict[str, Any]:
    """An administrator sees who has read a blinded exam, but not the opinion, and so can withdraw a misfiled read."""
    visibility, exam_reads = context.visibility, history.list_reads(db, exam.id)
    can_see_reads = visibility.can_see_reads(exam)
    return {
        "reads": [read for read in exam_reads if visibility.can_see_read(exam, read)],
        "blinded_reads": exam_reads if visibility.reader is None and not can_see_reads else [],
        "reads_are_hidden": not can_see_reads,
        "effective_read_ids": list_effective_read_ids(db, context.config, exam.id),
        "unblinded_read_id": exam.unblinded_read_id,
        "near_matches": matching.list_near_matches(db, exam.id) if exam.has_near_match and can_see_reads else [],
        "has_read": visibility.has_read(exam),
    }


def _load_form_values(
    db: Connection, context: RequestContext, exam: ExamWorkflow, action: ReadAction | None
) -> dict[str, Any]:
    """A requested `action` that is no longer permitted opens no other form."""
    permitted_actions = actions.list_permitted_actions(db, context.visibility, exam)
    action = action or next((default for default in permitted_actions[:1] if default in QUEUE_BY_ACTION), None)
    action = action if action in permitted_actions else None
    is_consensus = action in actions.CONSENSUS_ACTIONS
    needs_second_person = is_consensus and actions.needs_second_person(db, context.config, context.visibility, exam)
    other_readers = select(users.c.name).where(users.c.role == "reader", users.c.id != context.user.id)
    return {
        "permitted_actions": permitted_actions,
        "action": action,
        "opinions": actions.list_permitted_opinions(action) if action else [],
        "is_consensus": is_consensus,
        "needs_second_person": needs_second_person,
        "other_readers": db.scalars(other_readers.order_by(users.c.name_key)).all() if is_consensus else [],
        "exam_version": actions.compute_exam_version(db, context.visibility, exam),
    }


def _load_results(db: Connection, config: Config, exam: ExamWorkflow) -> dict[str | None, ResultDocument]:
    """Return the exam's current results, addenda included, by their directory. They are not blinded."""
    query = select(revisions.c.folder).filter_by(exam_id=exam.id, superseded_at=None)
    directories = db.scalars(query) if exam.decision else ()
    return {directory: result for directory in directories if (result := load_result(config.data_dir, directory))}
