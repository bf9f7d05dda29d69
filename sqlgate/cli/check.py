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
from sqlgate.policy import units
from sqlgate.policy.file import load
from sqlgate.policy.scope import Principal
from sqlgate.setup.migration_files import checked_script, live_scales, read_scripts
from sqlgate.setup.preview import Preview, foresee
from sqlgate.setup.survey import read_search_path
from sqlgate.sql.shape import without_comments
from sqlgate.store.store import Store
from sqlgate.trust.history import AgentHistory
from sqlgate.trust.minting import narrowed_tables
from sqlgate.wire.conninfo import Upstream

_SHOWN_SQL = 200  # characters
_COLOURS = {"allowed": "green", "held": "yellow", "denied": "red", "unknown": "yellow"}


# Unknown options are taken as arguments, because SQL may begin with a -- comment.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("agent")
@click.argument("sql", required=False)
@click.option(
    "--file", "files", type=Path, metavar="FILE", multiple=True, help="In place of SQL. Repeatable, in order."
)
@click.option("--read-only", is_flag=True, help="As for a credential that was minted with this option.")
@click.option("--table", "tables", metavar="TABLE", multiple=True, help="Likewise. Repeatable.")
@json_option
@config_option
def check(
    agent: str,
    sql: str | None,
    files: tuple[Path, ...],
    read_only: bool,
    tables: tuple[str, ...],
    as_json: bool,
    config: Path,
) -> None:
    """Judge SQL as the gate would for AGENT, without running it. Give - to read stdin.

    Later statements see what earlier ones would create. Exits 1 if any statement would be denied or held.
    """
    policy = load(config).policy
    whole, most = policy.agent(agent), policy.max_statement_size
    rules = Principal(agent, read_only, tuple(narrowed_tables(policy, agent, tables))).narrow(whole)
    if sql and sql.startswith("-") and sql != "-" and "\n" not in sql:
        raise click.NoSuchOption(sql)
    if (sql is None) == (not files):
        raise click.UsageError("give either SQL or --file")
    scripts = read_scripts(files, most)
    if sql is not None:
        scripts = [checked_script(sys.stdin.buffer.read(most + 4) if sql == "-" else os.fsencode(sql), most)]
    upstream = Upstream.parse(policy.upstream, policy.password_command)
    judge = Judge(Permissions(rules, read_catalog(upstream)), read_search_path(upstream))
    with contextlib.ExitStack() as opened:
        # Without a store the agent has no history, and checking should not create one.
        store = opened.enter_context(Store(policy)) if policy.store or policy.state_dir.exists() else None
        history, scales = AgentHistory(store, agent) if store else None, opened.enter_context(live_scales(upstream))
        found = [each.preview for each in foresee(judge, scripts, history, scales)]
    window = units.format_duration(rules.budgets.window)
    if as_json:
        print_rows((_fields(preview, window) for preview in found), as_json)
    else:
        for preview in found:
            _print(preview, window)
    if any(preview.verdict in ("held", "denied") for preview in found):
        sys.exit(1)


def _fields(preview: Preview, window: str) -> dict[str, Any]:
    return vars(preview) | {
        "thresholds": [limit._asdict() for limit in preview.thresholds],
        "budgets": [limit._asdict() | {"window": window} for limit in preview.budgets],
    }


def _print(preview: Preview, window: str) -> None:
    sql = " ".join(without_comments(preview.sql.encode()).decode().split() or preview.sql.split())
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
