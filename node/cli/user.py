"""`mammocad user`: logins and API tokens for the console."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli.exits import exit_with_error
from node.cli.options import DEFAULT_CONFIG_FILE, ConfigFileOption, load_config_or_exit, open_database_or_exit

if TYPE_CHECKING:
    from sqlalchemy import Connection

app = typer.Typer(help="Manage logins and API tokens for the console.", no_args_is_help=True)


class Role(StrEnum):
    READER = "reader"
    ADMINISTRATOR = "administrator"


@app.command("add")
def add_user(
    name: str,
    role: Annotated[Role, typer.Option(help="Readers read; administrators coordinate.")] = Role.READER,
    config_file: ConfigFileOption = DEFAULT_CONFIG_FILE,
) -> None:
    """Add a user. The password is asked for, or taken from standard input."""
    from node.console import accounts
    from node.store.audit import get_operator_name

    password_hash = _read_password_hash(config_file)
    with _open_accounts_transaction(config_file) as connection:
        user = accounts.add_user(connection, name, role.value, password_hash, get_operator_name())
    typer.echo(f"Added {user.name} as {user.role}.")


@app.command("password")
def set_password(name: str, config_file: ConfigFileOption = DEFAULT_CONFIG_FILE) -> None:
    """Set a user's password, and sign them out everywhere."""
    from node.console import accounts
    from node.store.audit import get_operator_name

    password_hash = _read_password_hash(config_file)
    with _open_accounts_transaction(config_file) as connection:
        accounts.set_password(connection, accounts.get_user(connection, name), password_hash, get_operator_name())


@app.command("token")
def replace_token(
    name: str,
    revoke: Annotated[bool, typer.Option("--revoke", help="Only revoke the present token.")] = False,
    config_file: ConfigFileOption = DEFAULT_CONFIG_FILE,
) -> None:
    """Print a new API token with the user's role, and revoke their last one."""
    from node.console import accounts
    from node.store.audit import get_operator_name

    with _open_accounts_transaction(config_file) as connection:
        update_token = accounts.revoke_token if revoke else accounts.issue_token
        secret = update_token(connection, accounts.get_user(connection, name), get_operator_name())
    if secret:
        typer.echo(secret)


@app.command("remove")
def remove_user(name: str, config_file: ConfigFileOption = DEFAULT_CONFIG_FILE) -> None:
    """Remove a user, with their sessions and token. Their reads stay."""
    from node.console import accounts
    from node.store.audit import get_operator_name

    with _open_accounts_transaction(config_file) as connection:
        accounts.remove_user(connection, accounts.get_user(connection, name), get_operator_name())


@app.command("list")
def list_users(config_file: ConfigFileOption = DEFAULT_CONFIG_FILE) -> None:
    """List the users and their roles."""
    from node.store.tables.accounts import users

    with _open_accounts_transaction(config_file) as connection:
        user_rows = connection.execute(users.select().order_by(users.c.name)).all()
    for user in user_rows:
        typer.echo(f"{user.name}\t{user.role}")


def _read_password_hash(config_file: Path) -> str:
    from node.console.accounts import AccountError, hash_password

    load_config_or_exit(config_file)  # validate the configuration before prompting
    if sys.stdin.isatty():
        password = typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        password = sys.stdin.readline().rstrip("\r\n")
    try:
        return hash_password(password)
    except AccountError as error:
        exit_with_error(error)


@contextmanager
def _open_accounts_transaction(config_file: Path) -> Iterator[Connection]:
    from node.console.accounts import AccountError

    try:
        with open_database_or_exit(load_config_or_exit(config_file)).begin_write() as connection:
            yield connection
    except AccountError as error:
        exit_with_error(error)
