"""Options that the ledger's commands share."""

import difflib
import functools
import time
from collections.abc import Callable
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from sqlgate.cli.common import claim_option, config_option, note, state_dir_of
from sqlgate.errors import SqlgateError
from sqlgate.ledger.history import ColumnFilter, Filter
from sqlgate.ledger.operations import OPERATIONS
from sqlgate.ledger.records import Outcome
from sqlgate.ledger.rows import EPOCH, MICROSECOND
from sqlgate.policy.names import TableSearch, parse_column
from sqlgate.policy.units import parse_duration

if TYPE_CHECKING:
    from sqlgate.policy.model import Policy
    from sqlgate.rows.finding import RowFinder

Command = Callable[..., None]

_UNRECORDED = (
    "Warning: some statements were recorded without their columns. Those that name or change the table count as "
    "matches; those that reached it through a view or a parent table are left out."
)


def age(text: str) -> int:
    """The moment that long ago, in microseconds since the epoch."""
    return int((time.time() - parse_duration(text)) * 1e6)


def moment(text: str) -> int:
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        try:
            return age(text)
        except ValueError:
            raise ValueError(f"expected a time such as 2026-03-01T14:00 or an age such as 2h, not {text!r}") from None
    return (parsed.replace(tzinfo=parsed.tzinfo or UTC) - EPOCH) // MICROSECOND


def column(text: str) -> ColumnFilter:
    """Without a schema, the table may be in any, as for --table."""
    table, name = parse_column(text)

    def may_begin_with(start: str) -> bool:
        if table.has_schema:
            return table.is_glob or f"{table.schema}.{table.name}".startswith(start)
        return table.is_glob or start.count(".") != 1 or table.name.startswith(start.partition(".")[2])

    @functools.cache  # to say it once
    def warn() -> None:
        click.echo(_UNRECORDED, err=True)

    return ColumnFilter(text, name, table.matches_anywhere, may_begin_with, warn)


def _row_finder(state_dir: Path, text: str) -> "RowFinder":
    from sqlgate.rows.finding import RowFinder

    try:
        return RowFinder(state_dir, text)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--row") from None


def own_policy(state_dir: Path) -> "Policy | None":
    """The policy file at hand, if it is this ledger's."""
    from sqlgate.policy import file

    try:
        policy = file.load(click.get_current_context().params["config"]).policy
    except SqlgateError:
        return None
    return policy if policy.state_dir.resolve() == state_dir.resolve() else None


def _explain_no_match(column: ColumnFilter | None, row: "RowFinder | None") -> None:
    """A misspelt name must not pass for proof that nobody touched the column or the row."""
    if row and (warning := row.warning()):
        note(f"Warning: {warning}")
    if column and (seen := column.alternatives()) is not None:
        nearest = difflib.get_close_matches(column.text, seen, n=3, cutoff=0)
        hint = f" The nearest that were: {', '.join(nearest)}." if nearest else ""
        note(f"Warning: {column} was not read or written by any of these statements. Check its spelling.{hint}")


def state_option(command: Command) -> Command:
    """Passes `state_dir`, from the policy file or, for an auditor who has none, from --state-dir."""

    @config_option
    @click.option(
        "--state-dir",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="The state folder or a copy of it, in place of the policy file's.",
    )
    @functools.wraps(command)
    def with_state(config: Path, state_dir: Path | None, **others: Any) -> None:
        command(state_dir=state_dir or state_dir_of(config), **others)

    return with_state


def filter_options(command: Command) -> Command:
    """Passes `wanted`."""

    @click.option("--since", type=moment, help="From this time (UTC unless it has an offset) or age, such as 2h.")
    @click.option("--until", type=moment, help="Before this time or age.")
    @click.option("--agent", help="Only this agent's.")
    @claim_option("Only those of credentials with this claim.")
    @click.option("--connection", help="Only this connection's.")
    @click.option("--record", metavar="ID", help="Only the record that an error names, such as gate-0:123.")
    @click.option("--table", metavar="GLOB", help="Naming or changing this table, in any schema if none is given.")
    @click.option("--column", type=column, metavar="TABLE.COLUMN", help="Reading or writing this column.")
    @click.option("--row", metavar="TABLE:KEY", help="Of the transactions that changed this row, such as orders:5.")
    @click.option("--outcome", "outcomes", type=click.Choice(get_args(Outcome)), multiple=True, help="Repeatable.")
    @click.option("--operation", type=click.Choice(OPERATIONS), help="Asking for this, or doing it in any way.")
    @click.option("--rule", metavar="GLOB", help="Decided by this rule.")
    @click.option("--text", help="With this in the SQL, parameters or reason, in any case.")
    @click.option("--events", is_flag=True, help="Add logins, policy and schema changes, and operator actions.")
    @functools.wraps(command)
    def with_filter(**options: Any) -> None:
        options["claims"] = tuple(options["claims"].items())
        given = {field.name: options.pop(field.name) for field in fields(Filter)}
        given["table"] = TableSearch(given["table"]) if given["table"] else None
        given["row"] = finder = None if given["row"] is None else _row_finder(options["state_dir"], given["row"])
        wanted = Filter(**{name: value for name, value in given.items() if value is not None})
        try:
            command(wanted=wanted, **options)
        except SystemExit:
            _explain_no_match(wanted.column, finder)
            raise
        _explain_no_match(wanted.column, finder)

    return with_filter
