"""`mammocad status`: print the queues and the newest exams."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from node.cli.destination_options import replace_control_characters
from node.cli.exits import exit_with_error
from node.cli.options import DEFAULT_CONFIG_FILE, ConfigFileOption, load_config_or_exit

COLUMNS = ("exam", "received", "accession", "images", "state", "status", "decision", "next_step", "note")
COLOURS = {"failed": "red", "not_analysed": "red", "suspicious": "red", "partial": "yellow", "delivered": "green"}
VIEW_REASON_PATTERN = re.compile(r"(.+?) ((?:not analysed|not searched for \w+): .*|is missing)")


def print_status(
    config_file: ConfigFileOption = DEFAULT_CONFIG_FILE,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    limit: Annotated[int, typer.Option(min=0, max=10**9, metavar="N", help="How many exams to show.")] = 100,
    study: Annotated[
        str | None, typer.Option(metavar="UID", help="Show only the exam with this Study Instance UID or accession.")
    ] = None,
) -> None:
    """Show the node's queues and its newest exams."""
    from node.exams.status import get_node_status
    from node.store.files import StoreError
    from node.store.lock import is_running

    data_dir = load_config_or_exit(config_file, skip_slow_checks=True).data_dir
    try:
        node_status = {
            "running": is_running(data_dir),
            **get_node_status(data_dir, limit=limit, study=study and study.strip()),
        }
    except StoreError as error:
        exit_with_error(error)
    if as_json:
        typer.echo(json.dumps(node_status, indent=2))
        return
    typer.echo("\n".join(_format_queues(node_status)))
    typer.echo()
    if node_status["exams"]:
        typer.echo("\n".join(_format_table(node_status["exams"])))
    else:
        typer.echo("No such exam." if study else "No exams.")


def _format_queues(node_status: dict[str, Any]) -> Iterator[str]:
    queues = node_status["queues"]
    receiving, queued = queues["receiving"], queues["queued"]
    run_state = "running" if node_status["running"] else typer.style("not running", "red")
    yield f"The node is {run_state}. Exams: {receiving} being received, {queued} queued for analysis."
    for outbox in queues["destinations"]:
        yield f"Objects for {outbox['destination']}: {outbox['waiting']} waiting, {outbox['refused']} refused."


def _format_table(exams: list[dict[str, Any]]) -> Iterator[str]:
    """Yield one unwrapped line per exam, so that `grep` works. A Rich table takes 0.2 s for 100 rows."""
    rows = [[column.replace("_", " ").upper() for column in COLUMNS], *map(_format_cells, exams)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, note in rows:
        padded = (typer.style(cell.ljust(width), COLOURS.get(cell)) for cell, width in zip(cells, widths, strict=False))
        yield "  ".join([*padded, note])


def _format_cells(exam: dict[str, Any]) -> list[str]:
    values = exam | {
        "received": exam["received_at"][:16].replace("T", " "),
        "accession": (exam["accession"] or exam["study_uid"])[:64],
        "note": exam["note"] or _format_reasons(exam["reasons"]),
    }
    texts = ("-" if values[column] is None else str(values[column]) for column in COLUMNS)
    return list(map(replace_control_characters, texts))


def _format_reasons(reasons: list[str]) -> str:
    """Join `reasons`, stating a reason that several views share once, after their names."""
    view_names_by_reason: dict[str, list[str]] = defaultdict(list)
    for reason in reasons:
        if match := VIEW_REASON_PATTERN.fullmatch(reason):
            view_names_by_reason[match[2]].append(match[1])
        else:
            view_names_by_reason[reason] = []
    return "; ".join(
        f"{', '.join(names)} {'are missing' if reason == 'is missing' and len(names) > 1 else reason}".lstrip()
        for reason, names in view_names_by_reason.items()
    )
