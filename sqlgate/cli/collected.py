"""`sqlgate ledger collected` and `sqlgate ledger fetch`: the gates' ledgers in the shared store."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import click

from sqlgate.cli.common import config_option, json_option, note, print_rows
from sqlgate.errors import SqlgateError
from sqlgate.store.ledgers import Ledgers


@click.command()
@json_option
@config_option
def collected(as_json: bool, config: Path) -> None:
    """List the gates whose ledgers the shared store holds."""
    with _ledgers(config) as ledgers:
        print_rows(ledgers.gates(), as_json)


@click.command()
@click.argument("gate")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@config_option
def fetch(gate: str, folder: Path, config: Path) -> None:
    """Write a gate's collected ledger to a new folder, to read or verify with --state-dir."""
    from sqlgate.server.collecting import write_out

    with _ledgers(config) as ledgers:
        write_out(ledgers, gate, folder)
    note(f"Check it with: sqlgate ledger verify --without-details --state-dir {folder}")


@contextmanager
def _ledgers(config: Path) -> Iterator[Ledgers]:
    # The other ledger commands need neither of these slow imports.
    from sqlgate.policy.file import without_agents
    from sqlgate.store.shared import SharedDatabase

    policy = without_agents(config)
    if policy.store is None:
        raise SqlgateError("ledgers are collected only in a shared store: set `store` or SQLGATE_STORE")
    with closing(SharedDatabase(policy)) as database:
        yield Ledgers(database)
