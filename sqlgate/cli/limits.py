"""`sqlgate threshold` and `sqlgate budget`: list an agent's limits, and edit them in the policy file."""

import time
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from sqlgate.catalog.model import Catalog
from sqlgate.catalog.reader import read_catalog
from sqlgate.cli.common import (
    claim_option,
    config_option,
    json_option,
    note,
    parsed_by,
    print_rows,
    printable,
    remember_config,
)
from sqlgate.cli.evidence import progress, since_option, verified
from sqlgate.errors import SqlgateError
from sqlgate.integrity.budgets import spent_by
from sqlgate.integrity.checks import sum_problem
from sqlgate.integrity.values import from_millionths, sum_key
from sqlgate.ledger.operator import record_action
from sqlgate.policy import fields, units
from sqlgate.policy.claims import Claims
from sqlgate.policy.edit import changing_limit
from sqlgate.policy.file import load
from sqlgate.policy.model import GUESSES, QUANTITIES, SUM, Limit, Policy, TableLimits, Thresholds
from sqlgate.policy.names import NamePattern
from sqlgate.setup.advice import names_a_table
from sqlgate.setup.ineffective import ineffective_settings, limit_key
from sqlgate.store.store import Store
from sqlgate.wire.conninfo import Upstream

WINDOW = "window"
_OPERATIONS = (*QUANTITIES, SUM, GUESSES)

_table_option = click.option("--table", metavar="TABLE", callback=parsed_by(NamePattern.parse), help="A table or glob.")
_column_option = click.option(
    "--column", metavar="COLUMN", callback=parsed_by(fields.column_name), help="For a sum, with --table."
)


@click.group()
@remember_config
def threshold() -> None:
    """List and change limits per transaction or result."""


@click.group()
@remember_config
def budget() -> None:
    """List and change limits per rolling window."""


@threshold.command("list")
@click.argument("agent", required=False)
@json_option
@config_option
def list_thresholds(agent: str | None, as_json: bool, config: Path) -> None:
    """List the thresholds in force."""
    _print(list(_rows(load(config).policy, "threshold", agent)), as_json)


@budget.command("list")
@click.argument("agent", required=False)
@claim_option("Under `budgets.per`, the use by this value of the claim.")
@json_option
@config_option
def list_budgets(agent: str | None, claims: dict[str, str], as_json: bool, config: Path) -> None:
    """List the budgets in force, and their use: under `budgets.per`, the most that any one value has used."""
    policy = load(config).policy
    rows = list(_rows(policy, "budget", agent))
    if unused := claims.keys() - {policy.agents[row["agent"]].budgets.per for row in rows}:
        raise SqlgateError(f"none of these budgets is kept per {min(unused)}")
    now = time.time()
    with Store(policy) as store:
        for row in rows:
            rules = policy.agents[row["agent"]]
            window = rules.budgets.window
            table = sum_key(row["table"], row["column"]) if row["operation"] == SUM else row["table"]
            spent: int | Decimal = spent_by(store, row["agent"], rules, (row["operation"], table), now, Claims(claims))
            if row["operation"] == SUM:
                spent = from_millionths(int(spent))
            left = None if row["limit"] is None else max(0, row["limit"] - spent)
            row.update(window=window, spent=spent, left=left)
            if any(each.budgets.per for each in policy.agents.values()):
                row["per"] = rules.budgets.per
    _print(rows, as_json)


@budget.command(
    "reset",
    help=f"""Forget what an agent has spent, of one operation's budgets or of all.

Running gates follow at once. OPERATION is one of: {", ".join(_OPERATIONS)}.""",
)
@click.argument("agent")
@click.argument("key", metavar="[OPERATION]", required=False, type=click.Choice(_OPERATIONS, case_sensitive=False))
@config_option
def reset_budgets(agent: str, key: str | None, config: Path) -> None:
    policy = load(config).policy
    budgets = policy.agent(agent).budgets
    quantities = (
        [key]
        if key
        else [*policy.agent(agent).quantities, *[SUM] * any(table.sum for table in budgets.tables.values())]
    )
    with Store(policy) as store:
        spent = {
            each: spent_by(store, agent, policy.agent(agent), (each, None), time.time())
            for each in quantities
            if each != SUM
        }
        record_action(policy.state_dir, "budget reset", agent, operations=quantities, spent=spent)
        store.reset_budgets(agent, quantities)
    was = ", ".join(f"{quantity} {_shown(quantity, amount)}" for quantity, amount in spent.items())
    click.echo(printable(f"{agent}: budgets are reset{f' (spent were {was})' if was else ''}."))


def _add_suggest_command(group: click.Group, kind: str) -> None:
    @group.command("suggest", help=f"Propose {kind}s from the traffic in the ledger. Nothing is changed.")
    @click.argument("agent", required=False)
    @since_option
    @click.option(
        "--percentile",
        type=click.FloatRange(50, 100),
        default=99.0,
        show_default=True,
        help="The share of past use to cover, before half as much again is added.",
    )
    @json_option
    @config_option
    def suggest(agent: str | None, since: int | None, percentile: float, as_json: bool, config: Path) -> None:
        from sqlgate.replay.volumes import suggested_limits

        policy = load(config).policy
        names = list(policy.agents) if agent is None else [agent]
        limits = {name: _limits(policy, kind, name) for name in names}
        verified(policy.state_dir)
        with progress(policy.state_dir, "Reading") as advance:
            rows = suggested_limits(policy.state_dir, limits, since or 0, percentile, advance)
        _print(rows, as_json)
        if rows and not as_json:
            note(f"Apply one with `sqlgate {kind} set AGENT OPERATION N`.")


_add_suggest_command(threshold, "threshold")
_add_suggest_command(budget, "budget")


def _add_editing_commands(group: click.Group, kind: str, keys: tuple[str, ...]) -> None:
    operation = click.argument("key", metavar="OPERATION", type=click.Choice(keys, case_sensitive=False))
    choices = f"OPERATION is one of: {', '.join(keys)}."

    @group.command(
        "set",
        help=f'Set a {kind} in the policy file.\n\n{choices} A limit is inclusive, and may be "unlimited".',
        context_settings={"ignore_unknown_options": True},  # so that -5 is refused as a value
    )
    @click.argument("agent")
    @operation
    @click.argument("value")
    @_table_option
    @_column_option
    @config_option
    def set_limit(
        agent: str, key: str, value: str, table: NamePattern | None, column: str | None, config: Path
    ) -> None:
        _change(config, kind, agent, key, table, column or "", _as_written(key, value))

    @group.command("unset", help=f"Remove a {kind} from the policy file, leaving the default.\n\n{choices}")
    @click.argument("agent")
    @operation
    @_table_option
    @_column_option
    @config_option
    def unset_limit(agent: str, key: str, table: NamePattern | None, column: str | None, config: Path) -> None:
        _change(config, kind, agent, key, table, column or "", None)


_add_editing_commands(threshold, "threshold", _OPERATIONS)
_add_editing_commands(budget, "budget", (*_OPERATIONS, WINDOW))


def _change(
    config: Path, kind: str, agent: str, key: str, table: NamePattern | None, column: str, value: int | str | None
) -> None:
    if bool(column) != (key == SUM) or (column and table is None):
        raise SqlgateError("a sum takes both --table and --column, and no other limit takes --column")
    if key == GUESSES and table is not None:
        raise SqlgateError("guesses are counted over all tables: leave out --table")
    if key == WINDOW and table is not None:
        raise SqlgateError("an agent has one window for all of its budgets: leave out --table")
    catalog = _catalog(load(config).policy) if table and value is not None else None
    with changing_limit(config, agent, f"{kind}s", key, table, value, column) as (before, after):
        old, new = (_in_force(_limits(loaded.policy, kind, agent), key, table, column) for loaded in (before, after))
        if table and catalog and not names_a_table(after.policy.agent(agent), table, catalog):
            raise SqlgateError(f"{table} matches no table, so a {kind} on it would have no effect")
        if table and catalog and column and (problem := sum_problem(catalog, table, column)):
            raise SqlgateError(problem)
        known, findings = (ineffective_settings(loaded.policy, catalog)[agent] for loaded in (before, after))
        changed = limit_key(f"{kind}s", table, key)
        for finding in findings:
            if finding.key == changed and finding.is_mistake and value is not None:
                raise SqlgateError(f"that {kind} would have no effect: {finding.problem}")
        if after.digest != before.digest:
            record_action(
                after.policy.state_dir,
                f"{kind} {'unset' if value is None else 'set'}",
                agent,
                operation=key,
                table=str(table) if table else None,
                old=units.for_json(old),
                new=units.for_json(new),
                policy=after.digest,
                **({"column": column} if column else {}),
            )
    subject = f"{agent}: {key} {kind}" if key != WINDOW else f"{agent}: budget window"
    was = "unchanged" if old == new else f"was {_shown(key, old)}"
    place = sum_key(table, column) if column else table
    click.echo(printable(f"{subject}{f' on {place}' if place else ''} is {_shown(key, new)} ({was})."))
    # Tightening one limit is never refused for what it does to another.
    for finding in findings:
        if finding not in known:
            note(f"As the policy stands, {finding.key} has no effect: {finding.problem}.")


def _catalog(policy: Policy) -> Catalog | None:
    """None while the database is down, which is no time to keep an owner from tightening a limit."""
    try:
        return read_catalog(Upstream.parse(policy.upstream, policy.password_command))
    except SqlgateError as error:
        note(f"The table's name is not checked; run `sqlgate policy check` later. {error}")
        return None


def _as_written(key: str, text: str) -> int | str:
    try:
        if key == WINDOW:
            return units.format_duration(units.parse_duration(text))
        if units.is_unlimited(text):
            return units.UNLIMITED
        if key == SUM:
            return int(amount) if (amount := units.parse_sum(text)) == int(amount) < 2**63 else f"{amount:f}"
        return units.format_size(units.parse_size(text)) if key == "bytes" else units.parse_count(text)
    except ValueError as error:
        raise SqlgateError(f"{key}: {error}") from None


def _limits(policy: Policy, kind: str, agent: str) -> Thresholds:
    return policy.agent(agent).thresholds if kind == "threshold" else policy.agent(agent).budgets


def _in_force(limits: Thresholds, key: str, table: NamePattern | None, column: str) -> Any:
    found = getattr(limits if table is None else limits.tables.get(table, TableLimits()), key)
    return found.get(column) if column else found


def _rows(policy: Policy, kind: str, only: str | None) -> Iterator[dict[str, Any]]:
    def row(agent: str, operation: str, table: str | None, limit: Limit | Decimal, default: bool) -> dict[str, Any]:
        return {"agent": agent, "operation": operation, "table": table, "limit": limit, "default": default}

    for agent in policy.agents if only is None else [only]:
        limits = _limits(policy, kind, agent)
        for quantity in policy.agent(agent).quantities:
            yield row(agent, quantity, None, limits.limit(quantity), quantity not in limits.model_fields_set)
        for table, own in limits.tables.items():
            for quantity in QUANTITIES:
                if own.limit(quantity) is not None:
                    yield row(agent, quantity, str(table), own.limit(quantity), False)
            for column, amount in own.sum.items():
                if amount is not None:
                    yield row(agent, SUM, str(table), amount, False) | {"column": column}


def _print(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        rows = [{name: units.for_json(value) for name, value in row.items()} for row in rows]
    else:
        for row in rows:
            if row["operation"] == SUM:
                row["table"] = sum_key(row["table"], row.pop("column"))
            for column in row.keys() & {
                "limit",
                "spent",
                "left",
                "median",
                "percentile",
                "most",
                "suggested",
                WINDOW,
            }:
                row[column] = _shown(WINDOW if column == WINDOW else row["operation"], row[column])
    print_rows(rows, as_json)


def _shown(key: str, value: Any) -> str:
    if key == WINDOW:
        return units.format_duration(value)
    if key == SUM:
        return units.format_sum(value)
    return units.format_size(value) if key == "bytes" else units.format_count(value)
