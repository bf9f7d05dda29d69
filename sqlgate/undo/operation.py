"""An undo from end to end, for the command line and the console."""

import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Final

from sqlgate.errors import SqlgateError
from sqlgate.ledger.operator import record_action
from sqlgate.locks import locked_folder
from sqlgate.policy.fields import unknown
from sqlgate.policy.model import Policy
from sqlgate.policy.undo import Undo as Keeping
from sqlgate.rows import store
from sqlgate.rows.packing import KeptRows
from sqlgate.rows.store import Transaction
from sqlgate.undo.database import Database, Refused
from sqlgate.undo.engine import Choices, Undo
from sqlgate.undo.history import ACTION, History, Target
from sqlgate.undo.report import Report
from sqlgate.undo.restoring import Restored, advance_sequences

_STALE: Final = "the rows have changed since the preview, so nothing is undone: look at it again"


@dataclass(frozen=True)
class Request:
    target: Target
    operator: str
    choices: Choices = Choices()  # noqa: RUF009
    allow_incomplete: bool = False
    unmasked: bool = False
    url: str = ""
    """In place of the policy's upstream."""


def preview(policy: Policy, request: Request) -> Report:
    """Only reads: a rehearsal that was rolled back would still move sequences, and run triggers."""
    history = _history(policy, request.target)
    with closing(_connect(policy, request)) as database:
        undo = _planned(history, database, request, writes=False)
        report = Report(history, undo.plan, request.choices, request.unmasked)
        try:
            undo.require_rights_to_write()
        except SqlgateError as error:
            report.obstacle = str(error)
        return report


def commit(policy: Policy, request: Request, previewed: str | None = None) -> Report:
    """With `previewed`, only if the plan still has that fingerprint. The report has a record if anything changed."""
    history = _history(policy, request.target)
    # One at a time, or two could each find a transaction not yet undone.
    (lock := policy.state_dir / "undoing").mkdir(mode=0o700, exist_ok=True)
    with locked_folder(lock), closing(_connect(policy, request)) as database:
        undo = _planned(history, database, request, writes=True)
        report = Report(history, undo.plan, request.choices, request.unmasked)
        if previewed is not None and previewed != report.fingerprint():
            raise SqlgateError(_STALE)
        if report.is_blocked or not undo.plan.to_apply():
            return report
        with closing(_connect(policy, request)) as witness:
            restored = undo.carry_out(witness)
        if previewed is not None and previewed != report.fingerprint():
            reason = next((one.conflict for one in reversed(undo.plan.conflicts()) if "database" in one.conflict), "")
            raise SqlgateError(f"nothing is undone, as a row could not be put back: {reason or 'a trigger keeps it'}")
        if restored and restored.changed.tables:
            advance_sequences(database, undo.plan)
            report.inexact = [*restored.inexact, *restored.recomputed]
            report.record = _record_and_commit(policy, database, report, restored, request.operator).id
        return report


def _history(policy: Policy, target: Target) -> History:
    history = History(policy.state_dir, target)
    if target.agent and not history.asked and target.agent not in policy.agents:
        raise SqlgateError(unknown("agent", target.agent, policy.agents))
    if target.agent and policy.store:
        history.notes.append("This covers what this host committed. Run it on any others that share the store too.")
    return history


def _connect(policy: Policy, request: Request) -> Database:
    url, command = (request.url, None) if request.url else (policy.upstream, policy.password_command)
    return Database(url, command)


def _planned(history: History, database: Database, request: Request, *, writes: bool) -> Undo:
    history.require_its_database(database)
    sources = history.sources(database, request.allow_incomplete)
    if request.unmasked:
        records = [one.id for one in history.asked]
        record_action(history.state_dir, "undo --unmasked", operator=request.operator, records=records)
    masks = history.masks
    is_hiding = masks.hides_columns or masks.redact or any(one.has_hidden_rows for one in masks.tables.values())
    database.shows_values = request.unmasked or not is_hiding
    undo = Undo(database, sources, request.choices, writes=writes)
    history.require_rows(undo.plan, request.allow_incomplete)
    return undo


def _record_and_commit(
    policy: Policy, database: Database, report: Report, restored: Restored, operator: str
) -> Transaction:
    history, plan = report.history, report.plan
    agents = sorted({one.agent for one in history.asked})
    own = store.keep_own(
        policy.state_dir,
        KeptRows(restored.changed, report.masks()),
        keep=_keep(policy, history),
        measured_at=float(database.value("SELECT extract(epoch FROM clock_timestamp())")),
        action=ACTION,
        agent=agents[0] if len(agents) == 1 else "",
        operator=operator,
        undoes=[one.id for one in history.asked],
        delta=report.counts(),
        skipped=len(plan.conflicts()),
        inexact=len(report.inexact),
        without_triggers=report.choices.without_triggers,
        named=sorted(plan.named),
        role=database.role,
        database=database.identity(),
        xid=int(database.value("SELECT pg_current_xact_id()")),
    )
    try:
        database.ask("COMMIT")
    except Refused:
        store.end_own(policy.state_dir, own, "rolled_back")
        raise
    except SqlgateError as error:
        raise SqlgateError(f"{error}. The undo, {own.id}, may have committed: run this again to find out") from None
    with suppress(SqlgateError, OSError):  # it has committed, and the server can still be asked about that
        store.end_own(policy.state_dir, own, "committed")
    return own


def _keep(policy: Policy, history: History) -> float:
    """Seconds: as long as for the agents' own rows, and at least until those that were undone expire."""
    agents = (policy.agents.get(one.agent) for one in history.asked)
    periods = [(agent.undo if agent else Keeping()).keep or 0.0 for agent in agents]
    return max(*periods, *(kept.expires / 1e6 - time.time() for one in history.asked if (kept := one.record.kept)))
