"""`sqlgate console`: the web console, and the operators who may log in to it."""

import time
from datetime import UTC, datetime
from pathlib import Path

import click

from sqlgate.cli.common import (
    config_option,
    json_option,
    note,
    parsed_by,
    print_rows,
    printable,
    remember_config,
)
from sqlgate.errors import SqlgateError
from sqlgate.ledger.operator import record_action
from sqlgate.policy import units
from sqlgate.policy.fields import unknown
from sqlgate.policy.file import without_agents
from sqlgate.store.store import Store

_LONGEST_NAME = 100


@click.group()
@remember_config
def console() -> None:
    """Run the web console; mint and revoke operators' keys."""


@console.command()
@config_option
def serve(config: Path) -> None:
    """Run the console, /metrics and /healthz without the gate."""
    from sqlgate.console.server import run

    run(config)


@console.command()
@click.argument("name")
@click.option(
    "--ttl",
    metavar="DURATION",
    default="30d",
    show_default=True,
    callback=parsed_by(units.parse_duration),
    help="Expire after this long.",
)
@config_option
def login(name: str, ttl: float, config: Path) -> None:
    """Mint an operator's key and print it.

    It is shown only this once, and replaces the operator's earlier key and sessions.
    """
    if not (name.isprintable() and name == name.strip() and 0 < len(name) <= _LONGEST_NAME):
        raise SqlgateError(f"an operator's name is 1 to {_LONGEST_NAME} printable characters, with no space at an end")
    policy, now = without_agents(config), time.time()
    with Store(policy) as store:
        record_action(policy.state_dir, "console login", operator=name, expires=_timestamp(now + ttl))
        click.echo(store.operators.mint(name, now, ttl))
    note(f"Log in to the console as {name} with this key, until {_timestamp(now + ttl)}.")


@console.command()
@click.argument("name")
@config_option
def revoke(name: str, config: Path) -> None:
    """Delete an operator's key, ending their sessions."""
    policy = without_agents(config)
    with Store(policy) as store:
        operators = store.operators
        if name not in (known := operators.by_name()):
            raise SqlgateError(unknown("operator", name, known))
        operators.remove(name)
    click.echo(printable(f"{name} can no longer log in."))
    record_action(policy.state_dir, "console revoke", operator=name)


@console.command("list")
@json_option
@config_option
def list_operators(as_json: bool, config: Path) -> None:
    """List the operators."""
    with Store(without_agents(config)) as store:
        rows = [
            {"operator": name, "created": _timestamp(key.created), "expires": _timestamp(key.expires)}
            for name, key in store.operators.by_name().items()
        ]
    print_rows(rows, as_json)


def _timestamp(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
