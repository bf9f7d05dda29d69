"""`sqlgate check`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import click

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.risk import Risk
from sqlgate.admission.verdict import Limit
from sqlgate.catalog.reader import read_catalog
from sqlgate.cli.common import config_option, json_option, print_rows, printable
from sqlgate.errors import SqlgateError
from sqlgate.policy import units
from sqlgate.policy.file import load
from sqlgate.policy.scope import Principal
from sqlgate.setup.preview import Preview, previews
from sqlgate.setup.survey import read_search_path
from sqlgate.store.store import Store
from sqlgate.trust.history import AgentHistory
from sqlgate.trust.minting import narrowed_tables
from sqlgate.wire.conninfo import Upstream

_SHOWN_SQL = 200  # characters
_COLOURS = {"allowed": "green", "held": "yellow", "denied": "red"}


# Unknown options are taken as arguments, because SQL may begin with a -- comment.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("agent")
@click.argument("sql")
@click.option("--read-only", is_flag=True, help="As for a credential that was minted with this option.")
@click.option("--table", "tables", metavar="TABLE", multiple=True, help="Likewise. Repeatable.")
@json_option
@config_option
def check(agent: str, sql: str, read_only: bool, tables: tuple[str, ...], as_json: bool, config: Path) -> None:
    """Judge SQL as the gate would for AGENT, without running it. Give - to read stdin.

    Exits 1 if any statement would be denied or held.
    """
    policy = load(config).policy
    whole = policy.agent(agent)
    rules = Principal(agent, read_only, tuple(narrowed_tables(policy, agent, tables))).narrow(whole)
    if sql.startswith("-") and sql != "-" and "\n" not in sql:
        raise click.NoSuchOption(sql)
    script = sys.stdin.buffer.read(policy.max_statement_size + 1) if sql == "-" else os.fsencode(sql)
    if not script.strip():
        raise SqlgateError("there is no SQL to check")
    if b"\0" in script:
        raise SqlgateError("the SQL holds a NUL byte, which no client can send")
    if len(script) > policy.max_statement_size:
        raise SqlgateError(f"the SQL is over max_statement_size, {units.format_size(policy.max_statement_size)}")
    upstream = Upstream.parse(policy.upstream, policy.password_command)
    judge = Judge(Permissions(rules, read_catalog(upstream)), read_search_path(upstream))
    with contextlib.ExitStack() as opened:
        # Without a store the agent has no history, and checking should not create one.
        store = opened.enter_context(Store(policy)) if policy.store or policy.state_dir.exists() else None
        found = list(previews(judge, script, AgentHistory(store, agent) if store else None))
    window = units.format_duration(rules.budgets.window)
    if as_json:
        print_rows((_fields(preview, window) for preview in found), as_json)
    else:
        for preview in found:
            _print(preview, window)
    if any(preview.verdict != "allowed" for preview in found):
        sys.exit(1)


def _fields(preview: Preview, window: str) -> dict[str, Any]:
    return vars(preview) | {
        "thresholds": [limit._asdict() for limit in preview.thresholds],
        "budgets": [limit._asdict() | {"window": window} for limit in preview.budgets],
    }


def _print(preview: Preview, window: str) -> None:
    sql = " ".join(preview.sql.split())
    verdict = click.style(preview.verdict, fg=_COLOURS[preview.verdict], bold=True)
    click.echo(f"{verdict}: {printable(sql[:_SHOWN_SQL])}{'...' * (len(sql) > _SHOWN_SQL)}")
    details = {
        "rule": preview.rule,
        "reason": preview.reason,
        "hint": preview.hint,
        "tables": ", ".join(preview.tables),
        "thresholds": _limits(preview.thresholds),
        "budgets": preview.budgets and f"{_limits(preview.budgets)}, per {window}",
        "risk": (preview.tables or preview.risk) and Risk(preview.risk, preview.risk_factors),
        "timeout": preview.timeout and units.format_duration(preview.timeout),
        "hours": "; ".join(f"{operation} {when}" for operation, when in preview.hours.items()),
        "gate 2": preview.measured and "still measures what it changes when it runs, and may roll it back",
    }
    for label, text in details.items():
        if text:
            click.echo(printable(f"  {label:<12}{text}"))


def _limits(limits: list[Limit]) -> str:
    return ", ".join(
        f"{quantity} {(units.format_size if quantity == 'bytes' else units.format_count)(amount)}"
        + (f" for {table}" if table else "")
        for quantity, amount, table in limits
    )
