"""`mammocad check`: test the configuration, `data_dir` and the destinations."""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated

import typer

from algorithms.analyser_options import AnalyserOptions
from node.cli.destination_options import DestinationOption, replace_control_characters, select_destinations
from node.cli.exits import exit_with_error, exit_with_usage_error
from node.cli.options import DEFAULT_CONFIG_FILE, ConfigFileOption, load_config_or_exit

if TYPE_CHECKING:
    from node.config.loader import Config
    from node.diagnostics.connectivity import CheckResult

PROBE_TIMEOUT_SECONDS = 10


def check_configuration(
    config_file: ConfigFileOption = DEFAULT_CONFIG_FILE,
    destination_name: DestinationOption = None,
    send_test: Annotated[
        bool, typer.Option("--send-test", help="Also send a labelled test patient, with images and results.")
    ] = False,
) -> None:
    """Validate the configuration and the database, echo each destination, and show which results it accepts."""
    from node.diagnostics.connectivity import check_destination
    from node.diagnostics.storage import check_storage
    from node.network.client import DicomClient

    config = load_config_or_exit(config_file)
    if config.analyser_options != AnalyserOptions():
        _check_analyser(config)
    listen, destinations = config.listen, select_destinations(config, destination_name)
    typer.echo(
        f"{config_file} is valid: {listen.ae_title} at {listen.host}:{listen.port}, policy {config.reading.policy}"
    )
    if not destinations:
        if send_test:
            exit_with_error("there is no destination to send a test to")
        typer.echo("There are no destinations, so results stay on the node.")
    probed_destinations = [
        destination.model_copy(update={"timeout_seconds": min(destination.timeout_seconds, PROBE_TIMEOUT_SECONDS)})
        for destination in destinations
    ]
    with ThreadPoolExecutor() as pool:
        clients = [DicomClient(listen.ae_title, destination) for destination in probed_destinations]
        results_by_destination = list(pool.map(check_destination, clients))

    reachable_indices = [
        index
        for index, results in enumerate(results_by_destination)
        if not results[0].is_error and destinations[index].objects
    ]
    if send_test and reachable_indices:
        from node.diagnostics import test_exam

        exam = test_exam.create_test_exam(
            config, {name for index in reachable_indices for name in destinations[index].objects}
        )
        for index in reachable_indices:
            results_by_destination[index] += test_exam.send_test_exam(
                DicomClient(listen.ae_title, destinations[index]), exam
            )

    typer.echo(f"\ndata_dir: {config.data_dir}")
    for result in (storage_results := check_storage(config)):
        _print_result(result)
    for destination, results in zip(destinations, results_by_destination, strict=True):
        typer.echo(f"\n{destination.name}: {destination.address}")
        for result in results:
            _print_result(result)
    if send_test and reachable_indices:
        typer.echo(
            f"\nOpen {test_exam.PATIENT_NAME} (ID {test_exam.PATIENT_ID}, accession {exam.accession}) on a workstation."
        )
        typer.echo(f"It should show {exam.marks_description}. Delete the patient afterwards.")
    if any(result.is_error for result in storage_results):
        exit_with_error(f"the node cannot store images in {config.data_dir}")
    if failed_names := [
        destination.name
        for destination, results in zip(destinations, results_by_destination, strict=True)
        if any(result.is_error for result in results)
    ]:
        exit_with_error(f"results would not all reach {', '.join(failed_names)}")


def _check_analyser(config: Config) -> None:
    from algorithms.errors import ModelError, PluginError
    from node.diagnostics.analyser_check import check_analyser

    try:
        for line in check_analyser(config.analyser_options):
            typer.echo(line)
    except (ModelError, PluginError) as error:
        exit_with_usage_error(f"{'plugin' if config.plugin else 'models'}: {error}")


def _print_result(result: CheckResult) -> None:
    flag = typer.style("PROBLEM: ", fg="red", bold=True) if result.is_error else ""
    typer.echo(f"  {result.subject:20}{flag}{replace_control_characters(result.message)}")
