"""Jinja environment and filters, and HTML, redirect and CSV responses."""

import io
import re
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse, StreamingResponse
from markupsafe import Markup
from sqlalchemy import Connection, select

from node.console.access import RequestContext, compute_csrf_token
from node.console.policy_coverage import describe_policy_coverage
from node.reading.device_qualification import format_device_name
from node.reading.reads import ReadConflictError, ReadError
from node.runtime import clock
from node.store import audit
from node.store.tables.exams import exams

MAX_ROWS = 50  # of a table on an administrator's page
# By the query parameter `done`, so that a URL cannot put arbitrary text on a page.
CONFIRMATION_MESSAGES = {
    "read": "Your read is recorded",
    "consensus": "The consensus is recorded",
    "correct_read": "Your correction is recorded",
    "correct_consensus": "The corrected consensus is recorded",
    "late_recall": "Your additional read is recorded",
    "attached": "The read is attached to this exam.",
    "dismissed": "The read is dismissed for this exam, and stays among the reads without an exam.",
    "withdrawn": "The read is withdrawn.",
    "resent": "Queued to be sent again.",
    "suspended": "The modality is suspended: its exams need two human reads.",
    "resumed": "The node reads for this modality again, from its next exam.",
    "nothing": "You were signed out, so nothing was recorded. Sign in, and submit it again.",
    "password": "Your password is changed. Sign in with the new one.",
}
TERM_LABELS = {"read": "To read", "csv": "CSV", "hl7": "HL7", "api": "API", "hl7_in": "HL7 in", "hl7_out": "HL7 out"}
EVENT_LABELS = {
    "read": "Read",
    "early_read": "Read before images",
    "step": "Next step",
    "unit_suspended": "Modality suspended",
    "unit_resumed": "Modality resumed",
}


def format_term(term: str) -> str:
    return TERM_LABELS.get(term) or term.replace("_", " ").capitalize()


def format_event(event: str) -> str:
    return EVENT_LABELS.get(event) or format_term(event)


def format_person_name(name: str) -> str:
    family, *given = name.partition("=")[0].split("^")[:3]
    return ", ".join(filter(None, (family, " ".join(given).strip()))) or "No name"


def format_date(dicom_date: str) -> str:
    return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", dicom_date)


def format_timestamp(timestamp: float, *, with_seconds: bool = False) -> str:
    """Return the time in the node's time zone, with the zone's name."""
    time_format = "%Y-%m-%d %H:%M:%S %Z" if with_seconds else "%Y-%m-%d %H:%M %Z"
    return datetime.fromtimestamp(timestamp, UTC).astimezone().strftime(time_format)


def format_age(timestamp: float) -> str:
    minutes = int(clock.get_time() - timestamp) // 60
    if minutes < 60:
        return f"{minutes} min" if minutes > 0 else "under a minute"
    return f"{minutes // 60} h" if minutes < 48 * 60 else f"{minutes // 1440} days"


def format_percentage(count: float, total: float = 1) -> str:
    return f"{count / total:.1%}" if total else "\N{EN DASH}"


def format_inline_code(description: str) -> Markup:
    """Escape `description`, and convert each span in backticks to a <code> element."""
    parts = enumerate(description.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in parts)


TEMPLATE_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATE_ENVIRONMENT.filters |= {
    function.__name__: function
    for function in (
        format_term,
        format_event,
        format_person_name,
        format_date,
        format_timestamp,
        format_age,
        format_percentage,
        format_inline_code,
        format_device_name,
    )
}
TEMPLATE_ENVIRONMENT.filters["format_number"] = "{:,}".format


def render_page(context: RequestContext | Request, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    request, user = (context.request, context.user) if isinstance(context, RequestContext) else (context, None)
    base_values: dict[str, Any] = {
        "user": user,
        "path": request.url.path,
        "site_policy": request.app.state.config.reading.policy,
        "csrf": compute_csrf_token(request),
        "confirmation": CONFIRMATION_MESSAGES.get(request.query_params.get("done", "")),
        "confirmed_exam": None,
    }
    if isinstance(context, RequestContext):
        with context.database.begin_read() as db:
            base_values["policy_coverage"] = describe_policy_coverage(db, context.config.reading.policy)
            if exam_id := request.query_params.get("exam"):
                query = select(*exams.c["id", "patient_name", "accession"]).filter_by(id=exam_id)
                base_values["confirmed_exam"] = db.execute(query).first()
    return HTMLResponse(TEMPLATE_ENVIRONMENT.get_template(f"{template}.html").render(base_values | values), status)


def get_status_code(error: ReadError) -> int:
    return 409 if isinstance(error, ReadConflictError) else 422


def create_redirect(path: str) -> RedirectResponse:
    return RedirectResponse(path, 303)


def create_csv_response(
    context: RequestContext, name: str, export: Callable[[Connection, TextIO], None]
) -> StreamingResponse:
    """Stream an export from a temporary file, so that a slow client keeps no transaction open."""
    with context.database.begin_write() as db:
        audit.record_event(db, context.user.name, "export", file=name)
    temporary_file = tempfile.TemporaryFile(dir=context.config.data_dir)  # noqa: SIM115 - closed once it is sent
    text = io.TextIOWrapper(temporary_file, "utf-8-sig", newline="")  # without the BOM, Excel misreads accents
    with context.database.begin_read() as db:
        export(db, text)
    text.detach().seek(0)

    def iterate_chunks() -> Iterator[bytes]:
        with temporary_file:
            yield from iter(lambda: temporary_file.read(2**16), b"")

    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(iterate_chunks(), media_type="text/csv", headers=headers)
