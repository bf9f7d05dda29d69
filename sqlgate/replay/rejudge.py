"""Judges recorded traffic under another policy. The agents are taken to send what they sent."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from operator import attrgetter
from pathlib import Path
from typing import Final

from sqlgate.admission.verdict import Admission, Effects
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.ledger.records import End, Event
from sqlgate.policy.model import Agent, Policy
from sqlgate.replay.causes import NOT_REPLAYED, PRUNED, is_recomputed, unless_changed
from sqlgate.replay.recorded_context import RecordedContext, RecordedContexts
from sqlgate.replay.rulings import Accounts, Ruling, Trust, admit, risk_of
from sqlgate.replay.spool import Spool
from sqlgate.replay.standing import Rejudged, Transaction
from sqlgate.replay.stream import EventEntry, OnSegment, Selection, StatementEntry, VerdictEntry, entries, moment
from sqlgate.sql.facts import Kind
from sqlgate.store.grants import Allowance
from sqlgate.store.model import Scratch
from sqlgate.store.store import Store
from sqlgate.trust.requests import too_risky

_ALWAYS_POSSIBLE: Final = frozenset({Kind.COMMIT, Kind.ROLLBACK, Kind.ROLLBACK_TO, Kind.EMPTY})
_MAX_TOKENS: Final = 50_000
_NEVER_RAN: Final = Ruling("unknown", "allowed", "it would be admitted, but it was never run or measured")
_TEXT_CUT: Final = Ruling("unknown", reason="only the start of its text was kept")
_CUT_SHORT: Final = Ruling("unknown", "allowed", "it was stopped at a limit, so its full size was never measured")


class Rejudge:
    def __init__(self, state_dir: Path, policy: Policy, wanted: Selection) -> None:
        self._state_dir, self._policy, self._wanted = state_dir, policy, wanted
        self._contexts = RecordedContexts()
        self._open: dict[str, Transaction] = {}
        self._granted: dict[str, str] = {}
        """By connection, the grant that its current read spent."""
        self._tokens: dict[str, Allowance] = {}
        self.not_replayed: set[str] = set()
        """Changed keys of the policy whose effect the ledger cannot show."""

    def statements(self, on_segment: OnSegment = lambda: None) -> Iterator[Rejudged]:
        """Each selected statement, once its outcome is settled."""
        wanted, agents = self._wanted, self._policy.agents.values()
        windows = [max(a.budgets.window, a.rate.window if a.rate else 0) for a in agents]
        # Earlier traffic matters as far as it spends budgets, and as what it spends depends on its own past.
        warm_up = wanted.since - int(2e6 * max(windows, default=0))
        with ExitStack() as stack:
            store = stack.enter_context(Store(Scratch(Path(stack.enter_context(tempfile.TemporaryDirectory())))))
            self._accounts = Accounts(store)
            self._waiting: Spool[Rejudged] = stack.enter_context(closing(Spool()))
            for entry in entries(self._state_dir, on_segment):
                at = moment(entry)
                if at >= wanted.until and not any(open_.waiting for open_ in self._open.values()):
                    break
                self._accounts.advance(at)
                if isinstance(entry, EventEntry):
                    yield from self._event(entry)
                elif at < warm_up or wanted.agent not in (None, entry.record.agent):
                    continue
                elif isinstance(entry, StatementEntry):
                    yield from self._statement(entry)
                else:
                    yield from self._measured(entry)
            for connection in list(self._open):
                yield from self._close(connection)

    def _event(self, entry: EventEntry) -> Iterator[Rejudged]:
        record = entry.record
        for connection in self._contexts.note(entry):
            self._granted.pop(connection, None)
            yield from self._close(connection)
        if isinstance(record, Event) and (facts := record.facts):
            if record.event == "grant_spent":
                self._granted[record.connection] = facts["grant"]
            elif facts.get("action") == "token mint":
                self._tokens[facts["grant"]] = facts["allowance"]
                if len(self._tokens) > _MAX_TOKENS:
                    del self._tokens[next(iter(self._tokens))]
        elif isinstance(record, End) and (open_ := self._open.get(record.connection)):
            yield from self._settle(record.connection, open_, record.after)

    def _enter(self, connection: str, number: int) -> Iterator[Rejudged]:
        if connection in self._open and (self._open[connection].number != number or not number):
            yield from self._close(connection)
        self._open.setdefault(connection, Transaction(number))

    def _close(self, connection: str) -> Iterator[Rejudged]:
        if (transaction := self._open.pop(connection, None)) and transaction.waiting:
            yield from self._settle(connection, transaction, 0)

    def _settle(self, connection: str, transaction: Transaction, after: int) -> Iterator[Rejudged]:
        ruling = None if after else transaction.ruling
        if transaction.refused:
            ruling, transaction.refused = self._rule_on(*transaction.refused, transaction), None
            if ruling and ruling.outcome == "unknown":
                transaction.doubt = transaction.doubt or ruling
        for rejudged in self._waiting.items(connection, after):
            transaction.waiting -= 1
            yield rejudged.under(ruling if after else transaction.broken or ruling or transaction.doubt)
        self._waiting.drop(connection, after)

    def _statement(self, entry: StatementEntry) -> Iterator[Rejudged]:
        record = entry.record
        yield from self._enter(record.connection, record.transaction)
        transaction = self._open[record.connection]
        ruling, admission = self._rule_on_statement(entry, transaction)
        if entry.runs is None and entry.ending.tag:  # or it covers the cursor's later fetches
            self._granted.pop(record.connection, None)
        kind = admission and admission.kind
        if admission and entry.succeeded:
            transaction.follow(admission, record.seq)
        transaction.asked_to_commit = kind is Kind.COMMIT
        waits = entry.ending.outcome == "pending" or (kind is Kind.COMMIT and transaction.refused is not None)
        if ruling and ruling.outcome == "unknown":
            transaction.doubt = Ruling("unknown", reason=f"it depends on {entry.row.id}, whose outcome is unknown")
        elif ruling and entry.succeeded and not transaction.broken:
            transaction.broken_at = record.seq
            reason = f"its transaction would fail at {entry.row.id}"
            transaction.broken = Ruling("unknown" if transaction.savepoints else "rolled_back", ruling.rule, reason)
        elif not ruling and transaction.broken and entry.succeeded and kind not in _ALWAYS_POSSIBLE:
            ruling = transaction.broken if transaction.savepoints else transaction.broken._replace(outcome="failed")
        if self._wanted.covers(entry):
            row = entry.row
            names = row.id, row.time, row.agent, row.connection, row.transaction, row.sql
            rejudged = Rejudged(*names, row.outcome, row.rule, row.outcome, row.rule)
            if waits and not ruling:
                transaction.waiting += 1
                self._waiting.put(record.connection, record.seq, rejudged)
            else:
                yield rejudged.under(ruling)

    def _rule_on_statement(
        self, entry: StatementEntry, transaction: Transaction
    ) -> tuple[Ruling | None, Admission | None]:
        """No ruling means that it ends as it did, or as its transaction does."""
        context, details, ending = self._contexts.of(entry.chain, entry.record), entry.details, entry.ending
        if context is None or details is None:
            return PRUNED, None
        if entry.is_cut:
            return _TEXT_CUT, None
        if (agent := self._contexts.agent(self._policy, context.login.principal)) is None:
            return Ruling("denied", "login", f'agent "{entry.record.agent}" is not in the policy'), None
        self.not_replayed.update(
            f"agents.{entry.record.agent}.{key}" for key, get in NOT_REPLAYED if get(agent) != get(context.agent)
        )
        try:
            admission, effects = self._admit(entry, context, agent)
        except Refusal as refusal:
            return Ruling.of(refusal, "denied"), None
        except SqlgateError as error:
            return Ruling("unknown", reason=f"the policy does not fit the schema of that time: {error}"), None
        if ruling := self._when_running(entry, agent, admission, effects, transaction):
            return ruling, admission
        if entry.succeeded or ending.rule in ("", "allowed") or (transaction.refused and admission.kind is Kind.COMMIT):
            if effects.needs_measurement and agent.row_filters != context.agent.row_filters and entry.succeeded:
                _, before = self._admit(entry, context, context.agent)
                if self._filters(context, agent, effects) != self._filters(context, context.agent, before):
                    return Ruling("unknown", reason="other row filters may make it change other rows"), admission
            return None, admission
        lifted = _CUT_SHORT if ending.outcome == "rolled_back" else _NEVER_RAN
        if is_recomputed(ending.rule, ran=ending.outcome == "rolled_back"):
            return lifted, admission
        try:
            self._admit(entry, context, context.agent)
        except Refusal:
            return lifted, admission
        return unless_changed(ending.rule, context.agent, agent, lifted), admission

    def _admit(self, entry: StatementEntry, context: RecordedContext, agent: Agent) -> tuple[Admission, Effects]:
        judge = self._contexts.judge(agent, context.catalog, context.search_path)
        return admit(judge, entry, context.login.settings["client_encoding"])

    def _filters(self, context: RecordedContext, agent: Agent, effects: Effects) -> list[object]:
        guards = self._contexts.judge(agent, context.catalog, context.search_path).permissions.guards.values()
        return [g.conditions for g in guards if g.conditions and g.relation.full_name in effects.tables]

    def _when_running(
        self, entry: StatementEntry, agent: Agent, admission: Admission, effects: Effects, transaction: Transaction
    ) -> Ruling | None:
        if admission.kind in _ALWAYS_POSSIBLE or transaction.broken or not entry.was_executed:
            return None
        grant, risk = self._granted.get(entry.record.connection, ""), risk_of(entry, effects)
        token = self._tokens.get(grant, {})
        granted = max((token.get(table, {}).get("select", 0) for table in effects.tables), default=0)
        if refusal := self._accounts.before_running(entry.record.agent, agent, effects):
            return Ruling.of(refusal, "denied")
        if effects.needs_measurement:
            transaction.risk = max(transaction.risk, risk, key=attrgetter("score"))
        elif (token or not grant) and (refusal := too_risky(risk, agent)):
            return Ruling.of(refusal, "held")
        refusal = self._accounts.on_result(entry, agent, effects, granted)
        return Ruling.of(refusal, "rolled_back") if refusal else None

    def _measured(self, measured: VerdictEntry) -> Iterator[Rejudged]:
        verdict = measured.record
        yield from self._enter(verdict.connection, verdict.transaction)
        transaction, context = self._open[verdict.connection], self._contexts.of(measured.chain, verdict)
        if verdict.allowed:
            transaction.ruling = self._rule_on(measured, context, transaction)
        else:
            transaction.refused = measured, context

    def _rule_on(
        self, measured: VerdictEntry, context: RecordedContext | None, transaction: Transaction
    ) -> Ruling | None:
        verdict, delta = measured.record, measured.delta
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
        elif not is_recomputed(verdict.rule, ran=True, reason=verdict.reason):
            otherwise = unless_changed(verdict.rule, context.agent, agent, lifted)
        commits = measured.outcome == "committed" or (otherwise is lifted and lifted.outcome == "committed")
        trust = Trust(transaction.risk, bool(verdict.grant), self._tokens.get(verdict.grant), commits)
        refusal = self._accounts.on_change(verdict.agent, agent, delta, trust, final)
        if refusal and (verdict.allowed or otherwise or verdict.rule == "risk"):
            return Ruling.of(refusal, "rolled_back")
        return transaction.doubt if otherwise is lifted and transaction.doubt else otherwise
