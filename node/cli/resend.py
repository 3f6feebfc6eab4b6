"""`mammocad resend` and `mammocad outdated`: administration of the outbox."""

import sys
from datetime import datetime
from typing import Annotated

import typer

from node.cli.destination_options import (
    DATE_FORMATS,
    AccessionsOption,
    DestinationOption,
    StudyUidsOption,
    replace_control_characters,
    select_destinations,
)
from node.cli.exits import exit_with_error
from node.cli.options import DEFAULT_CONFIG_FILE, ConfigFileOption, load_config_or_exit, open_database_or_exit
from node.runtime import clock

OUTDATED_COLUMNS = ("destination", "patient_id", "accession", "study_uid", "object", "sop_instance_uid", "since")


def resend_results(
    config_file: ConfigFileOption = DEFAULT_CONFIG_FILE,
    study_uids: StudyUidsOption = None,
    accessions: AccessionsOption = None,
    since: Annotated[
        datetime | None, typer.Option(formats=DATE_FORMATS, metavar="DATE", help="Every exam reported since then.")
    ] = None,
    destination_name: DestinationOption = None,
) -> None:
    """Deliver results again, as the same bytes. With no exam named: whatever was refused or waits for a retry."""
    from sqlalchemy import select

    from node.exams import resend as outbox
    from node.store import audit
    from node.store.tables.exams import exams, revisions

    config = load_config_or_exit(config_file)
    if not select_destinations(config, destination_name):
        exit_with_error("the configuration has no destinations")
    database = open_database_or_exit(config)
    only_failed = not (study_uids or accessions or since)
    with database.begin_read() as connection:
        exam_ids = outbox.find_exams_with_failed_deliveries(connection, destination_name) if only_failed else []
        for column, values in ((exams.c.study_uid, study_uids), (exams.c.accession, accessions)):
            for value in values or ():
                matching_ids = connection.scalars(select(exams.c.id).where(column == value.strip(), column != "")).all()
                if not matching_ids:
                    exit_with_error(f"no exam has the {column.name} {value!r}; nothing was queued")
                exam_ids += matching_ids
        if since:
            exam_ids += connection.scalars(
                select(revisions.c.exam_id).where(revisions.c.created_at >= clock.to_timestamp(since))
            )

    queued_count = 0
    for exam_id in dict.fromkeys(exam_ids):
        with database.begin_write() as connection:  # one transaction per exam, so that intake is not blocked for long
            result = outbox.resend_exam(
                connection,
                config,
                exam_id,
                audit.get_operator_name(),
                destination_name=destination_name,
                only_failed=only_failed,
            )
            study_uid = connection.scalar(select(exams.c.study_uid).where(exams.c.id == exam_id))
        counts = {
            "queued": result.queued_count,
            "held by the reading policy": result.held_count,
            "no longer configured": result.cancelled_count,
        }
        outcome = ", ".join(f"{count} {label}" for label, count in counts.items() if count) or "no results to send"
        typer.echo(replace_control_characters(f"{study_uid}  {outcome}"))
        queued_count += result.queued_count
    if not queued_count and not only_failed:
        exit_with_error("nothing was queued")
    typer.echo(
        f"{queued_count} objects queued; the running node sends them" if queued_count else "nothing to send again",
        err=True,
    )


def print_outdated_objects(
    config_file: ConfigFileOption = DEFAULT_CONFIG_FILE,
    removed: Annotated[
        list[str] | None,
        typer.Option(metavar="SOP_INSTANCE_UID", help="Unlist an object that you have removed; may be repeated."),
    ] = None,
    destination_name: Annotated[str | None, typer.Option("--at", metavar="NAME", help="This destination only.")] = None,
) -> None:
    """List, as CSV, the results that an archive still holds although a later report has replaced them."""
    from node.csv_io import write_rows
    from node.delivery import withdrawal

    database = open_database_or_exit(load_config_or_exit(config_file))
    if removed:
        with database.begin_write() as connection:
            for uid in removed:
                if not withdrawal.mark_object_removed(connection, uid.strip(), destination_name):
                    exit_with_error(f"{uid!r} is not among the outdated objects; nothing was marked as removed")
    with database.begin_read() as connection:
        rows = [
            row for row in withdrawal.list_outdated_objects(connection) if destination_name in (None, row.destination)
        ]
    records = (
        row._asdict() | {"object": row.name, "since": datetime.fromtimestamp(row.superseded_at).date()} for row in rows
    )
    write_rows(
        sys.stdout,
        OUTDATED_COLUMNS,
        ({key: replace_control_characters(str(record[key])) for key in record} for record in records),
    )
