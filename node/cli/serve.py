"""`mammocad serve`: run the node."""

from node.cli.exits import exit_with_error, exit_with_usage_error
from node.cli.options import DEFAULT_CONFIG_FILE, ConfigFileOption, load_config_or_exit


def serve_node(config_file: ConfigFileOption = DEFAULT_CONFIG_FILE) -> None:
    """Run the node until SIGTERM or Ctrl-C."""
    config = load_config_or_exit(config_file)

    from algorithms.models import ModelError, ModelRepository
    from node import service
    from node.runtime.logging_setup import configure_logging
    from node.runtime.processes import StartError
    from node.store.files import StoreError

    try:
        _ = ModelRepository(config.models).digest  # computing the digest reads every model file
    except (ModelError, OSError) as error:
        exit_with_usage_error(f"{config_file}: models: {error}")
    configure_logging()
    try:
        service.run_node(config)
    except (StartError, StoreError) as error:
        exit_with_error(error)
