"""`sqlgate undo`."""

import gc
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import click

from sqlgate.cli.common import config_option, json_option, note, print_rows, printable
from sqlgate.cli.ledger_options import moment
from sqlgate.errors import SqlgateError
from sqlgate.ledger.operator import os_user
from sqlgate.policy import file
from sqlgate.policy.names import NamePattern
from sqlgate.undo import operation
from sqlgate.undo.engine import Choices
from sqlgate.undo.history import CannotUndo, Target
from sqlgate.undo.plan import Reversal
from sqlgate.undo.report import Report, amount

_LISTED: Final = 20
_LISTED_SQL: Final = 200  # characters


@click.command()
@click.argument("records", metavar="[RECORD]...", nargs=-1)
@click.option("--agent", help="All that this agent committed in the period.")
@click.option("--since", type=moment, help="From this time (UTC unless it has an offset) or age, such as 2h.")
@click.option("--until", type=moment, help="Before this time or age.")
@click.option("--commit", is_flag=True, help="Do it. Otherwise it is only shown.")
@click.option("--skip-conflicts", is_flag=True, help="Leave the rows that are in conflict, and put back the rest.")
@click.option("--allow-incomplete", is_flag=True, help="Put back the rows that were kept, where some were not.")
@click.option("--allow-inexact", is_flag=True, help="Go ahead although triggers may leave the listed rows wrong.")
@click.option("--leave", type=NamePattern.parse, metavar="TABLE", multiple=True, help="Do not restore it. Repeatable.")
@click.option("--without-triggers", is_flag=True, help="Fire no trigger or rule. It needs the tables' owner.")
@click.option("--url", envvar="SQLGATE_UNDO_URL", default="", help="Connect with this URL, not the gate's own.")
@click.option("--operator", metavar="NAME", default=os_user, help="Who undoes it.  [default: the OS user]")
@click.option("--unmasked", is_flag=True, help="Show what the agent's masks hide. This is recorded.")
@click.option("--all", "everything", is_flag=True, help=f"List every row, not the first {_LISTED} of each kind.")
@json_option
@config_option
def undo(
    records: Sequence[str],
    agent: str | None,
    since: int | None,
    until: int | None,
    commit: bool,
    skip_conflicts: bool,
    allow_incomplete: bool,
    allow_inexact: bool,
    leave: Sequence[NamePattern],
    without_triggers: bool,
    url: str,
    operator: str,
    unmasked: bool,
    everything: bool,
    as_json: bool,
    config: Path,
) -> None:
    """Put back the rows that transactions changed, all at once or not at all.

    RECORD is the id of any statement of a transaction, from `sqlgate ledger show`, or that of an earlier undo.
    Nothing changes without --commit. Exits 1 if a row is in conflict, is in doubt, or was not kept.
    """
    gc.disable()  # it would scan a large plan again and again as it grows, for half of the time
    click.get_current_context().call_on_close(gc.enable)
    choices = Choices(skip_conflicts, without_triggers, leave, allow_inexact)
    target = _target(records, agent, since, until)
    request = operation.Request(target, operator, choices, allow_incomplete, unmasked, url)
    policy = file.parse(file.read(config), config).policy
    try:
        report = (operation.commit if commit else operation.preview)(policy, request)
    except CannotUndo as finding:
        note(f"Nothing is undone: {finding}.")
        sys.exit(1)
    if as_json:
        print_rows(report.as_json(), as_json)
        for remark in (*report.notes(), _conclusion(report)):
            note(remark)
    else:
        _print(report, None if everything else _LISTED)
    if report.obstacle:
        raise SqlgateError(report.obstacle)
    sys.exit(int(report.is_blocked))


def _target(records: Sequence[str], agent: str | None, since: int | None, until: int | None) -> Target:
    if records and (agent, since, until) == (None, None, None):
        return Target(records)
    if records or not agent or since is None:
        raise click.UsageError("give either records, such as gate-0:123, or --agent and --since")
    return Target(agent=agent, since=since) if until is None else Target(agent=agent, since=since, until=until)


def _print(report: Report, most: int | None) -> None:
    transactions = report.transactions()
    for one in transactions[:most]:
        sql = " ".join("; ".join(one.statements).split())
        _echo(f"{one.id}  {one.time[:19]}Z  {one.by}  {sql[:_LISTED_SQL]}{'...' * (len(sql) > _LISTED_SQL)}")
    _mention_rest(len(transactions), most)
    _print_rows(report, "In conflict:", report.plan.conflicts(), most)
    _print_rows(report, "In doubt:", list(report.plan.doubts), most)
    _print_rows(report, "Put back:" if report.record else "To put back:", report.plan.to_apply(), most)
    _print_rows(report, "Not put back, because triggers set it:", report.inexact, most)
    for remark in (*report.notes(), _conclusion(report)):
        _echo(remark)


def _print_rows(report: Report, heading: str, reversals: Sequence[Reversal], most: int | None) -> None:
    if reversals:
        _echo(heading)
        for text, conflict in report.lines(reversals, most):
            _echo(f"  {text}  ({conflict})" if conflict else f"  {text}")
        _mention_rest(len(reversals), most)


def _mention_rest(total: int, most: int | None) -> None:
    if most is not None and total > most:
        _echo(f"  and {total - most:,} more, which --all lists")


def _conclusion(report: Report) -> str:
    rows, conflicts = len(report.plan.to_apply()), len(report.plan.conflicts())
    if report.record:
        return f"{report.outcome()} To take that back: sqlgate undo {report.record}"
    if report.is_blocked and (report.choices.skip_conflicts or not conflicts):
        return report.refusal()
    if report.is_blocked:
        options = "--skip-conflicts" + " --allow-inexact" * bool(report.plan.doubts)
        remedy = f" {options} puts back the other {rows:,}." * bool(rows)
        return f"Nothing has changed, with {amount(conflicts)} in conflict.{remedy}"
    if not rows:
        return "There is nothing to put back."
    return "Nothing has changed." + f" --commit puts back {amount(rows)}." * (not report.obstacle)


def _echo(text: str) -> None:
    click.echo(printable(text))
