"""`mammocad pull`: retrieve studies from an archive."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli.destination_options import (
    DATE_FORMATS,
    AccessionsOption,
    StudyUidsOption,
    replace_control_characters,
    select_destinations,
)
from node.cli.exits import exit_with_error, exit_with_usage_error
from node.cli.options import DEFAULT_CONFIG_FILE, ConfigFileOption, load_config_or_exit, open_database_or_exit

if TYPE_CHECKING:
    from node.config.delivery import Destination
    from node.config.loader import Config, ListenSettings
    from node.network.client import DicomClient
    from node.network.find_scu import StudyMatch


def pull_studies(
    config_file: ConfigFileOption = DEFAULT_CONFIG_FILE,
    since: Annotated[
        datetime | None, typer.Option(formats=DATE_FORMATS, metavar="DATE", help="Mammography from this study date.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(formats=DATE_FORMATS, metavar="DATE", help="Up to this date; by default, today.")
    ] = None,
    accessions: AccessionsOption = None,
    study_uids: StudyUidsOption = None,
    csv_file: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="A table with the column study_uid or accession.")
    ] = None,
    archive_name: Annotated[
        str | None, typer.Option("--from", metavar="NAME", help="The destination to query, if there are several.")
    ] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="Save the images here, and report nothing. For back-tests."),
    ] = None,
    move_to: Annotated[
        str | None,
        typer.Option(metavar="AE_TITLE:PORT", help="With --out, listen here for an archive that has no C-GET."),
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Show what matches, and fetch nothing.")] = False,
) -> None:
    """Fetch studies from an archive: into the running node, which reports them, or into a directory."""
    from node.exams.retrieval import is_study_analysed
    from node.intake import retrieve
    from node.network.client import DicomClient
    from node.network.store_result import UnreachableError

    config = load_config_or_exit(config_file)
    client = DicomClient(config.listen.ae_title, _select_archive(config, archive_name))
    identifiers = _collect_identifiers(study_uids or [], accessions or [], csv_file)
    date_range = (since.date(), until.date() if until else date.today()) if since else None
    if (until and not since) or not (date_range or identifiers):
        exit_with_usage_error(
            "specify the studies to fetch: --since DATE [--until DATE], --accession, --study or --csv"
        )
    if date_range and date_range[0] > date_range[1]:
        exit_with_usage_error(f"--since {date_range[0]} is after {date_range[1]}")
    if move_to and not output_directory:
        exit_with_usage_error("--move-to needs --out; without it, studies go to the running node")
    listen = _parse_move_destination(config, move_to) if move_to else None

    try:
        with ExitStack() as stack:
            studies, missing_count = _find_studies(client, date_range, identifiers)
            if list_only:
                outcome_counts = _fetch_studies(list(studies), lambda study: "found", lambda study: 0)
            elif output_directory:
                directory = retrieve.StudyDirectory(output_directory)
                if listen:
                    stack.enter_context(directory.run_move_destination(listen, client.peer.host))
                fetch_study = partial(directory.retrieve_study, client)
                outcome_counts = _fetch_studies(
                    list(studies), lambda study: "already there" if directory.has_study(study) else "", fetch_study
                )
            else:
                database = open_database_or_exit(config)

                def get_skip_reason(study: StudyMatch) -> str:
                    # A study requested by identifier is fetched again: it may have been corrected.
                    return "already analysed" if not studies[study] and is_study_analysed(database, study.uid) else ""

                outcome_counts = _fetch_studies(
                    list(studies), get_skip_reason, partial(retrieve.retrieve_to_node, client, database)
                )
    except UnreachableError as error:
        exit_with_error(f"{client.peer.name}: {error}")
    except OSError as error:
        exit_with_error(f"{error.filename or move_to or output_directory}: {error.strerror or error}")
    outcome_counts["not found"] += missing_count
    typer.echo(
        ", ".join(f"{count} {outcome}" for outcome, count in (+outcome_counts).items()) or "no study matches", err=True
    )
    if outcome_counts["failed"] or missing_count:
        raise typer.Exit(1)


def _select_archive(config: Config, name: str | None) -> Destination:
    archives = [destination for destination in select_destinations(config, name) if not destination.url]
    if not archives:
        exit_with_usage_error("pull needs a destination with host, port and ae_title")
    if len(archives) > 1:
        exit_with_usage_error(
            f"specify the archive to query: --from {' or '.join(archive.name for archive in archives)}"
        )
    return archives[0]


def _collect_identifiers(study_uids: list[str], accessions: list[str], csv_file: Path | None) -> list[tuple[str, str]]:
    """Return unique (column, value) pairs, where column is `study_uid` or `accession`."""
    from node.csv_io import CsvError, read_rows
    from node.network.find_scu import is_literal_value, is_uid

    def validate_identifier(column: str, value: str, location: str = "") -> tuple[str, str]:
        if column == "study_uid" and not is_uid(value):
            exit_with_usage_error(f"{location}{value!r} is not a Study Instance UID")
        if column == "accession" and not is_literal_value(value):
            exit_with_usage_error(
                f"{location}an accession number must not be empty or contain *, ? or \\, as {value!r} does"
            )
        return column, value

    identifiers = [validate_identifier("study_uid", uid.strip()) for uid in study_uids]
    identifiers += [validate_identifier("accession", accession.strip()) for accession in accessions]
    try:
        for row in read_rows(csv_file, [("study_uid", "accession")]) if csv_file else ():
            column = "study_uid" if row["study_uid"] else "accession"
            identifiers.append(validate_identifier(column, row[column], f"{row.source}, line {row.line_number}: "))
    except CsvError as error:
        exit_with_usage_error(error)
    return list(dict.fromkeys(identifiers))


def _parse_move_destination(config: Config, move_to: str) -> ListenSettings:
    from pydantic import ValidationError

    ae_title, _, port = move_to.rpartition(":")
    try:
        return config.listen.model_validate(dict(config.listen) | {"ae_title": ae_title, "port": port})
    except ValidationError:
        exit_with_usage_error(f"--move-to must be AE_TITLE:PORT, such as MAMMOCAD_PULL:11113, not {move_to!r}")


def _find_studies(
    client: DicomClient, date_range: tuple[date, date] | None, identifiers: Sequence[tuple[str, str]]
) -> tuple[dict[StudyMatch, bool], int]:
    """Return whether each matching study was requested by identifier, and the count of unmatched identifiers."""
    from node.network import find_scu as query

    missing_count = 0
    with client.open_association([query.create_context(query.STUDY_ROOT_FIND)]) as association:
        studies = dict.fromkeys(query.find_studies_by_date(association, *date_range) if date_range else (), False)
        for column, value in identifiers:
            find_matches = query.find_studies_by_uid if column == "study_uid" else query.find_studies_by_accession
            matches = find_matches(association, value)
            studies |= dict.fromkeys(matches, True)
            if not matches:
                missing_count += 1
                typer.echo(f"mammocad: {client.peer.name} has no study with the {column} {value!r}", err=True)
    return studies, missing_count


def _fetch_studies(
    studies: Sequence[StudyMatch],
    get_skip_reason: Callable[[StudyMatch], str],
    fetch_study: Callable[[StudyMatch], int],
) -> Counter[str]:
    from node.network.retrieve_scu import RetrieveError

    outcome_counts: Counter[str] = Counter()
    for study in studies:
        outcome, detail = get_skip_reason(study), ""
        if not outcome:
            try:
                outcome, detail = "fetched", f": {fetch_study(study)} objects"
            except RetrieveError as error:
                outcome, detail = "failed", f": {error}"
        outcome_counts[outcome] += 1
        typer.echo(replace_control_characters(f"{study.date:8}  {study.accession:16}  {study.uid}  {outcome}{detail}"))
    return outcome_counts
