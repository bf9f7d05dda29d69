"""The gates' own checks, applied to one recorded statement or delta under another policy."""

import re
from functools import lru_cache
from typing import Final, NamedTuple

from sqlgate.admission.effects import planned_only
from sqlgate.admission.judge import Judge
from sqlgate.admission.risk import Risk
from sqlgate.admission.schedule import judge_hours
from sqlgate.admission.verdict import Admission, Effects, Limit
from sqlgate.errors import Refusal
from sqlgate.integrity.budgets import Budget
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.verdicts import HELD, budget_usage, judge_rows, over_read_threshold
from sqlgate.ledger.records import Details, Outcome
from sqlgate.policy.model import Agent
from sqlgate.replay.stream import StatementEntry
from sqlgate.scanning.scanner import Scanner
from sqlgate.sql.facts import Kind
from sqlgate.store.grants import Allowance
from sqlgate.store.store import Store
from sqlgate.trust.requests import too_risky
from sqlgate.wire import messages
from sqlgate.wire.encodings import codec_of

_OF_THE_STATEMENT: Final = ("mutating", "critical", "missing_where", "sensitive_table")
_scanner: Final = lru_cache(maxsize=64)(Scanner)


class Ruling(NamedTuple):
    outcome: Outcome
    rule: str = ""
    reason: str = ""

    @classmethod
    def of(cls, refusal: Refusal, outcome: Outcome) -> "Ruling":
        if refusal.is_mistake:
            outcome = "failed"
        return cls("held" if refusal.sqlstate == HELD else outcome, refusal.rule, refusal.message)


def admitted(judge: Judge, sql: str) -> Admission:
    """Raises a Refusal unless gate 1 admits the text."""
    text = sql.encode()
    admission = judge.known(text) or judge.admit(text)
    if admission.refusal:
        raise admission.refusal.with_traceback(None)
    return admission


def admit(judge: Judge, entry: StatementEntry, encoding: str) -> tuple[Admission, Effects]:
    """Gate 1, from Parse to Execute. The effects include those of what an EXECUTE or a FETCH named."""
    details = entry.details or Details()
    admission = admitted(judge, details.sql) if details.sql else judge.unknown_cursor()
    judge.check_types(details.types)
    try:
        parameters = messages.parameters(details.bound)[0] if details.bound else []
    except messages.ProtocolViolation as error:  # the server refused it
        raise Refusal("syntax", str(error)) from None
    if details.bound:
        judge.check_parameters(admission, parameters, details.types)
    if judge.agent.scan.is_on:
        codec = codec_of(encoding) or "utf-8"
        texts = [p if codec == "utf-8" else p.decode(codec, "replace").encode() for p in parameters if p]
        for text in (details.sql.encode(), *texts):
            if (index := _scanner(judge.agent.scan).denied(text)) is not None:
                raise Refusal("pattern", f"the statement or a parameter matches deny pattern {index + 1}")
    if admission.stored and entry.ending.tag != "PREPARE" and details.bound:
        admission = admission.stored  # a Bind named what a PREPARE had stored
    if entry.runs is None:
        return admission, admission.effects
    named = admitted(judge, entry.runs) if entry.runs else judge.unknown_cursor()
    if admission.kind is Kind.FETCH:
        return admission, named.effects
    effects = admission.effects.running((named.stored or named).effects)
    return admission, planned_only(effects) if admission.only_plans else effects


def risk_of(entry: StatementEntry, effects: Effects) -> Risk:
    """The statement's own factors under this policy, and those of the agent's history as recorded."""
    history = {name: weight for name, weight in (entry.record.risk or {}).items() if name not in _OF_THE_STATEMENT}
    return Risk(0.0, effects.risk.factors | history).plus()


class Accounts:
    """Budgets and rates on the recorded clock, in a store of their own."""

    def __init__(self, store: Store) -> None:
        self._store, self._now = store, 0.0
        self._budgets: dict[tuple[str, bool], Budget] = {}

    def advance(self, at: int) -> None:
        if at // 1_000_000 != int(self._now):  # as the gate does, so that no lease outlives its window
            for budget in self._budgets.values():
                budget.settle()
        self._now = max(self._now, at / 1e6)

    def _budget(self, name: str, window: float, of_statements: bool = False) -> Budget:
        if (key := (name, of_statements)) not in self._budgets:
            self._budgets[key] = Budget(self._store, name, window, lambda: self._now)
        return self._budgets[key]

    def before_running(self, name: str, agent: Agent, effects: Effects) -> Refusal | None:
        if agent.hours and (closed := judge_hours(agent, effects.operations, self._now)):
            return closed
        if agent.rate is None:
            return None
        pace = self._budget(name, agent.rate.window, of_statements=True)
        return pace.spend({Limit("statements", agent.rate.statements): 1})

    def on_result(self, entry: StatementEntry, agent: Agent, effects: Effects, granted: int) -> Refusal | None:
        """The rows that were sent, then what is known of those that a limit kept back."""
        ending, budget = entry.ending, self._budget(entry.record.agent, agent.budgets.window)
        totals = {"select": entry.earlier[0] + ending.rows, "bytes": entry.earlier[1] + ending.size}
        for limit, excused in ((effects.rows, granted), (effects.size, 0)):
            if totals[limit.quantity] > max(limit.amount, excused):
                return over_read_threshold(limit)
        if refusal := budget.spend_on_read(effects.budgets, ending.rows, ending.size):
            return refusal
        kind, _, quantity = ending.rule.partition(".")
        # The refusal's first number is the threshold that was passed, or the amount that a budget lacked.
        if quantity not in totals or not (number := re.search(r"\d+", ending.reason)):
            return None
        stated = int(number[0])
        limit = effects.rows if quantity == "select" else effects.size
        if (stated + 1 if kind == "threshold" else totals[quantity] + stated) > limit.amount:
            return over_read_threshold(limit)
        wanting = stated if kind == "budget" else 1
        return budget.check({limit: wanting for limit in effects.budgets if limit.quantity == quantity})

    def on_change(self, name: str, agent: Agent, delta: Delta, trust: "Trust", final: bool) -> Refusal | None:
        """In gate 2's order. Budgets are spent only by a commit."""
        refusal = judge_rows(delta, agent, trust.allowance)
        if refusal and refusal.sqlstate != HELD:
            return refusal
        budget, spent = self._budget(name, agent.budgets.window), budget_usage(delta, agent)
        if not final:
            return budget.check(spent)
        closed = judge_hours(agent, delta.operations(), self._now) if agent.hours else None
        held = None if trust.approved else refusal or too_risky(trust.risk, agent)
        return closed or budget.check(spent) or held or (budget.spend(spent) if trust.commits else None)


class Trust(NamedTuple):
    """What is known of a transaction beyond its delta."""

    risk: Risk
    approved: bool
    allowance: Allowance | None
    """That of the token which it spent."""
    commits: bool
    """Nothing that replay cannot judge stood in its way."""
