"""Judges recorded traffic under another policy. The agents are taken to send what they sent."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Final, NamedTuple

from msgspec import json, structs

from sqlgate.admission.authorize import ALWAYS_POSSIBLE, too_risky
from sqlgate.admission.permit import Permit, Stamp, Statement
from sqlgate.admission.verdict import Admission
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.integrity.commit import Circumstances
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.results import rows_granted
from sqlgate.integrity.verdicts import is_over_budget
from sqlgate.ledger.records import End, Event
from sqlgate.policy.model import Agent, Policy
from sqlgate.replay.causes import (
    NOT_REPLAYED,
    PRUNED,
    Ruling,
    is_by_rows,
    is_put_off,
    is_recomputed,
    is_same_hold,
    needs_unrecorded_rows,
    new_concern,
    unless_changed,
)
from sqlgate.replay.other_policy import OtherPolicy
from sqlgate.replay.recorded_context import RecordedContext, RecordedContexts
from sqlgate.replay.recorded_statement import admit, run_of
from sqlgate.replay.selection import OnSegment, Selection
from sqlgate.replay.spool import Spool
from sqlgate.replay.standing import Rejudged, Transaction
from sqlgate.replay.stream import EventEntry, StatementEntry, VerdictEntry, entries, moment
from sqlgate.sql.facts import Kind
from sqlgate.store.grants import Allowance

_MAX_TOKENS: Final = 50_000
_COMMIT: Final = Kind.COMMIT  # an enum's members are slow to look up
_MAX_DELTAS: Final = 256
_NEVER_RAN: Final = Ruling("unknown", "allowed", "it would be admitted, but it was never run or measured")
_TEXT_CUT: Final = Ruling("unknown", reason="only the start of its text was kept")
_CUT_SHORT: Final = Ruling("unknown", "allowed", "it was stopped at a limit, so its full size was never measured")
_NO_ROWS: Final = Ruling("unknown", reason="a check, a sum or `undo.required` asks what the ledger does not tell")


class _Session(NamedTuple):
    context: RecordedContext
    agent: Agent
    """Under the other policy."""
    stamps: dict[str | None, Stamp]
    """By the search path of a portal that has its own."""


class Rejudge:
    def __init__(self, state_dir: Path, policy: Policy, wanted: Selection, *, only_changes: bool = False) -> None:
        """With `only_changes`, a statement that plainly ends as it did is counted, and not given."""
        self._state_dir, self._policy, self._wanted = state_dir, policy, wanted
        self._contexts = RecordedContexts()
        self._only_changes = only_changes
        self._selects_all, self._looks_at_rows = wanted.selects_all, wanted.looks_at_rows
        self._sessions: dict[tuple[str, str, str], _Session | Ruling] = {}
        """By chain, connection and the policy of that time. Any event may change them."""
        self._deltas: dict[bytes, Delta | None] = {}
        self._other = OtherPolicy()
        self._waiting: Spool[tuple[Any, ...]] = Spool()
        """The fields of each `Rejudged`, which pickle several times as fast as it does."""
        self._open: dict[str, Transaction] = {}
        self._granted: dict[str, str] = {}
        """By connection, the grant that its current read spent."""
        self._tokens: dict[str, Allowance] = {}
        self.judged = 0
        """How many of the selected statements have been met."""
        self.not_replayed: set[str] = set()
        """Changed keys of the policy whose effect the ledger cannot show."""

    def statements(self, on_segment: OnSegment = lambda: None) -> Iterator[Rejudged]:
        """Each selected statement, once its outcome is settled."""
        wanted, agents = self._wanted, self._policy.agents.values()
        windows = [max(a.budgets.window, a.rate.window if a.rate else 0) for a in agents]
        # Earlier traffic matters as far as it spends budgets, and as what it spends depends on its own past.
        warm_up = wanted.since - int(2e6 * max(windows, default=0))
        with closing(self._waiting):
            for entry in entries(self._state_dir, on_segment, warm_up):
                at = moment(entry)
                if at >= wanted.until and not any(open_.waiting for open_ in self._open.values()):
                    break
                if isinstance(entry, EventEntry):
                    yield from self._event(entry)
                elif at < warm_up or wanted.agent not in (None, entry.record.agent):
                    continue
                elif isinstance(entry, StatementEntry):
                    yield from self._enter(entry.record.connection, entry.record.transaction)
                    if rejudged := self._statement(entry):
                        yield rejudged
                else:
                    yield from self._measured(entry)
            for connection in list(self._open):
                yield from self._close(connection)

    def _event(self, entry: EventEntry) -> Iterator[Rejudged]:
        record = entry.record
        if isinstance(record, Event):
            self._sessions.clear()
        for connection in self._contexts.note(entry):
            self._granted.pop(connection, None)
            yield from self._close(connection)
        if isinstance(record, Event) and (facts := record.facts):
            if record.event == "grant_spent":
                self._granted[record.connection] = facts["grant"]
            elif record.event == "budget_reset":
                self._other.reset_budget(record.agent, facts["operation"])
            elif facts.get("action") == "budget reset":  # no gate may have been running to follow it
                for quantity in facts["operations"]:
                    self._other.reset_budget(record.agent, quantity)
            elif facts.get("action") == "token mint":
                self._tokens[facts["grant"]] = facts["allowance"]
                if len(self._tokens) > _MAX_TOKENS:
                    del self._tokens[next(iter(self._tokens))]
        elif isinstance(record, End) and (open_ := self._open.get(record.connection)):
            yield from self._settle(record.connection, open_, record.after)

    def _enter(self, connection: str, number: int) -> Iterable[Rejudged]:
        earlier = self._open.get(connection)
        if earlier and number and earlier.number == number:
            return ()
        self._open[connection] = Transaction(number)
        return self._settle(connection, earlier, 0) if earlier and earlier.waiting else ()

    def _close(self, connection: str) -> Iterator[Rejudged]:
        if (transaction := self._open.pop(connection, None)) and transaction.waiting:
            yield from self._settle(connection, transaction, 0)

    def _settle(self, connection: str, transaction: Transaction, after: int) -> Iterator[Rejudged]:
        ruling = None if after else transaction.ruling
        if transaction.refused:
            ruling, transaction.refused = self._rule_on(*transaction.refused, transaction), None
            if ruling and ruling.outcome == "unknown":
                transaction.doubt = transaction.doubt or ruling
        for fields in self._waiting.items(connection, after):
            transaction.waiting -= 1
            yield Rejudged(*fields).under(ruling if after else transaction.broken or ruling or transaction.doubt)
        self._waiting.drop(connection, after)

    def _statement(self, entry: StatementEntry) -> Rejudged | None:
        """None if it is left out, or waits for its transaction."""
        record = entry.record
        transaction = self._open[record.connection]
        ruling, admission = self._rule_on_statement(entry, transaction)
        if self._granted and entry.runs is None and entry.ending.tag:  # or it covers the cursor's later fetches
            self._granted.pop(record.connection, None)
        kind = admission and admission.kind
        if admission and entry.succeeded and not admission.plain:
            transaction.follow(admission, record.seq)
        transaction.asked_to_commit = is_commit = kind is _COMMIT
        waits = entry.ending.outcome == "pending" or (is_commit and transaction.refused is not None)
        if ruling and ruling.outcome == "unknown":
            transaction.doubt = Ruling("unknown", reason=f"it depends on {entry.row.id}, whose outcome is unknown")
        elif ruling and entry.succeeded and not transaction.broken:
            transaction.broken_at = record.seq
            reason = f"its transaction would fail at {entry.row.id}"
            transaction.broken = Ruling("unknown" if transaction.savepoints else "rolled_back", ruling.rule, reason)
        elif not ruling and transaction.broken and entry.succeeded and kind not in ALWAYS_POSSIBLE:
            ruling = transaction.broken if transaction.savepoints else transaction.broken._replace(outcome="failed")
        if not (self._selects_all or self._is_selected(entry)):
            return None
        self.judged += 1
        if waits and not ruling:
            transaction.waiting += 1
            self._waiting.put(record.connection, record.seq, structs.astuple(Rejudged.of(entry)))
            return None
        return Rejudged.of(entry).under(ruling) if ruling or not self._only_changes else None

    def _is_selected(self, entry: StatementEntry) -> bool:
        return entry.is_among(self._wanted) if self._looks_at_rows else self._wanted.admits(entry.record)

    def _rule_on_statement(
        self, entry: StatementEntry, transaction: Transaction
    ) -> tuple[Ruling | None, Admission | None]:
        """No ruling means that it ends as it did, or as its transaction does."""
        ending, key = entry.ending, (entry.chain, entry.record.connection, entry.record.policy)
        if entry.details is None:
            return PRUNED, None
        if (session := self._sessions.get(key)) is None:
            session = self._sessions[key] = self._session(entry)
        if entry.is_cut and session is not PRUNED:
            return _TEXT_CUT, None
        if isinstance(session, Ruling):
            return session, None
        context, agent, stamps = session
        try:
            if (stamp := stamps.get(path := entry.hints.get("search_path"))) is None:
                stamp = stamps[path] = self._contexts.stamp(agent, context, entry)
            statement, named = admit(stamp, entry)
            ruling = self._when_running(entry, context, statement, named, transaction)
        except Refusal as refusal:
            ruling, statement = Ruling.of(refusal, "denied"), None
        except SqlgateError as error:
            return Ruling("unknown", reason=f"the policy does not fit the schema of that time: {error}"), None
        admission = statement.admission if statement else None
        if ruling and is_put_off(ending.rule, ruling, context.agent, agent):
            return None, None
        if not ruling and admission and entry.succeeded and agent.migrations != context.agent.migrations:
            ruling = self._under_other_migrations(entry, context, admission, agent)
        if ruling or admission is None:
            if entry.succeeded:
                self._other.differed(entry.record.agent, agent, ending.at / 1e6)
            return ruling, admission
        if entry.succeeded or ending.rule in ("", "allowed") or (transaction.refused and admission.kind is Kind.COMMIT):
            return None, admission
        lifted = _CUT_SHORT if ending.outcome == "rolled_back" else _NEVER_RAN
        if is_recomputed(ending.rule, ending.facts):
            return lifted, admission
        try:
            admit(self._contexts.stamp(context.agent, context, entry), entry)
        except Refusal:
            return lifted, admission
        return unless_changed(ending.rule, context.agent, agent, lifted), admission

    def _under_other_migrations(
        self, entry: StatementEntry, context: RecordedContext, admission: Admission, agent: Agent
    ) -> Ruling | None:
        if not (admission.effects.migration and admission.effects.migration.concerns):
            return None
        then, _ = admit(self._contexts.stamp(context.agent, context, entry), entry)
        if (concern := new_concern(then.admission, admission, context.agent, agent)) is None:
            return None
        unless = "the table is small" if concern.kind == "blocking" else "the same migration made that"
        return Ruling("unknown", f"migration.{concern.kind}", f"it would {concern.words}, and be held unless {unless}")

    def _session(self, entry: StatementEntry) -> _Session | Ruling:
        if (context := self._contexts.of(entry.chain, entry.record)) is None:
            return PRUNED
        if (agent := self._contexts.agent(self._policy, context.login.principal)) is None:
            return Ruling("denied", "login", f'agent "{entry.record.agent}" is not in the policy')
        if missing := context.login.claims.missing(agent.claims):
            return Ruling("denied", "login", f'the credential lacks the claim "{missing[0]}"')
        self.not_replayed.update(
            f"agents.{entry.record.agent}.{key}" for key, get in NOT_REPLAYED if get(agent) != get(context.agent)
        )
        return _Session(context, agent, {})

    def _when_running(
        self,
        entry: StatementEntry,
        context: RecordedContext,
        statement: Statement,
        named: Statement | None,
        transaction: Transaction,
    ) -> Ruling | None:
        if transaction.broken or not entry.was_executed:
            return None
        name, grant = entry.record.agent, self._granted.get(entry.record.connection)
        token = self._tokens.get(grant) if grant else None
        run = run_of(
            entry, rows_granted(token, (named or statement).admission.effects, context.catalog) if token else 0
        )
        permit = self._other.permit(name, statement, named, run, context.agent)
        if isinstance(permit, Refusal):
            return None if is_same_hold(permit, run.rule) else Ruling.of(permit, "denied")
        if refusal := self._other.result(name, permit, run):
            return Ruling.of(refusal, "rolled_back")
        if permit.effects.needs_measurement:
            transaction.wrote(permit.risk)
            if entry.succeeded and self._has_other_filters(entry, context, permit):
                return Ruling("unknown", reason="other row filters may make it change other rows")
        return None

    def _has_other_filters(self, entry: StatementEntry, context: RecordedContext, permit: Permit) -> bool:
        judges = permit.statement.stamp.judge, self._contexts.stamp(context.agent, context, entry).judge
        if judges[0].agent.row_filters == judges[1].agent.row_filters or any(j.permissions.misfit for j in judges):
            return False
        now, then = (
            [g.conditions for g in guards if g.conditions and g.relation.full_name in permit.effects.tables]
            for guards in (judge.permissions.guards.values() for judge in judges)
        )
        return now != then

    def _measured(self, measured: VerdictEntry) -> Iterator[Rejudged]:
        verdict = measured.record
        yield from self._enter(verdict.connection, verdict.transaction)
        transaction, context = self._open[verdict.connection], self._contexts.of(measured.chain, verdict)
        if verdict.allowed:
            transaction.ruling = self._rule_on(measured, context, transaction)
        else:
            transaction.refused = measured, context

    def _shared_delta(self, measured: VerdictEntry) -> Delta | None:
        """Most recur, and what gate 2 works out from a delta is cached by its identity."""
        if len(self._deltas) > _MAX_DELTAS:
            self._deltas.clear()
        key = json.encode((measured.details, measured.record.changes))
        if key not in self._deltas:
            self._deltas[key] = measured.delta
        return self._deltas[key]

    def _rule_on(
        self, measured: VerdictEntry, context: RecordedContext | None, transaction: Transaction
    ) -> Ruling | None:
        verdict, delta, rows = measured.record, self._shared_delta(measured), measured.row_facts
        if context is None or delta is None:
            return PRUNED
        agent = self._contexts.agent(self._policy, context.login.principal)
        if agent is None or transaction.broken:
            return None
        final = verdict.allowed or transaction.asked_to_commit or not transaction.by_agent
        lifted = Ruling("committed", "allowed")
        if delta.is_lower_bound:
            lifted = _CUT_SHORT
        elif not final:
            lifted = Ruling("unknown", "allowed", "the transaction would go on, but never got to its commit")
        otherwise: Ruling | None = lifted
        if verdict.allowed:
            otherwise = None
        elif not (is_recomputed(verdict.rule, verdict.facts) or is_by_rows(verdict.rule, delta, context.agent, rows)):
            otherwise = unless_changed(verdict.rule, context.agent, agent, lifted)
        commits = measured.outcome == "committed" or (otherwise is lifted and lifted.outcome == "committed")
        # A token that did not suffice was not spent, so the refusal has what it covered.
        token, risk = self._tokens.get(verdict.grant) or (verdict.facts or {}).get("token"), transaction.risk
        # A verdict names one grant. If that is a token, a change that was too risky had an approval besides.
        approved = bool(verdict.grant and (not token or (risk and too_risky(risk, context.agent))))
        known = Circumstances(final, risk, token, approved, rows=rows)
        now = verdict.at / 1e6
        refusal = self._other.transaction(
            verdict.agent, agent, context.login.claims, delta, now, known, verdict.facts, commits=commits
        )
        if refusal and verdict.allowed:
            self._other.differed(verdict.agent, agent, now)
        if refusal and (verdict.allowed or otherwise or (verdict.rule == "risk" and not is_over_budget(refusal))):
            return Ruling.of(refusal, "rolled_back")
        if commits and needs_unrecorded_rows(delta, context.agent, agent, rows):
            return _NO_ROWS
        return transaction.doubt if otherwise is lifted and transaction.doubt else otherwise
