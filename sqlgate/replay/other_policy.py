"""Puts what has happened to the gate's own decisions again, under another policy. Replay and the shadow share it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Final

from msgspec import Struct
from msgspec.structs import replace

from sqlgate.admission.authorize import Exposure, authorize
from sqlgate.admission.permit import Permit, Statement
from sqlgate.admission.risk import Risk
from sqlgate.admission.verdict import Admission, Effects
from sqlgate.errors import Refusal
from sqlgate.integrity.commit import Circumstances, judge_transaction
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.results import pay_for_result
from sqlgate.policy.claims import Claims
from sqlgate.policy.model import Agent
from sqlgate.replay.accounts import RecordedAccounts, Shares

_OF_THE_STATEMENT: Final = ("mutating", "critical", "missing_where", "sensitive_table")
_UNEXPOSED: Final = Exposure.NONE


class Run(Struct, frozen=True, gc=False):
    """What is known of one run of a statement."""

    started: float
    ended: float
    risk: Mapping[str, float]
    rows: int
    size: int
    rows_before: int = 0
    size_before: int = 0
    """What its cursor or portal had already returned."""
    reports: tuple[int, int] | None = None
    granted_rows: int = 0
    rule: str = "allowed"
    facts: Mapping[str, Any] | None = None
    """Of its refusal."""
    ran: bool = True
    """False if it ended before the gate looked at the clock or spent its rate."""

    def was_approved(self, agent: Agent) -> bool:
        """A read that ran though its risk was over that policy's limit had a person's approval."""
        is_over = agent.review.risk is not None and Risk(0.0, dict(self.risk)).plus().score > agent.review.risk
        return is_over and self.rule != "risk" and not self.rule.startswith("review.")


class RecordedHistory(Struct, frozen=True, gc=False):
    factors: Mapping[str, float]

    def assess(self, admission: Admission, effects: Effects, injection: bool) -> Risk:
        """The statement's own factors under this policy, and those of the agent's history as recorded."""
        if not self.factors:
            return effects.risk
        past = {name: weight for name, weight in self.factors.items() if name not in _OF_THE_STATEMENT}
        return Risk(0.0, effects.risk.factors | past).plus() if past else effects.risk


class OtherPolicy:
    def __init__(self) -> None:
        self._spending = defaultdict[str, Shares](Shares)
        self._differs_until = defaultdict[str, float](float)
        """By agent: until when the gate's balance includes something that this policy would have refused."""

    def permit(
        self, name: str, statement: Statement, named: Statement | None, run: Run, then: Agent
    ) -> Permit | Refusal:
        agent = statement.stamp.judge.agent
        accounts = self._accounts(name, agent, statement.stamp.claims, run.started, run.ended, run.facts)
        is_read_only = run.rule == "injection" and agent.scan.injection == "read_only"
        exposure, history = Exposure.READ_ONLY if is_read_only else _UNEXPOSED, RecordedHistory(run.risk)
        verdict = authorize(statement, run.started, history, accounts, exposure, named, run.was_approved(then))
        if isinstance(verdict, Permit) and verdict.charges:
            accounts.book(verdict.charges)
        return verdict

    def result(self, name: str, permit: Permit, run: Run) -> Refusal | None:
        """Its notices, the rows that were sent, and then those that a limit kept back."""
        effects, stamp = permit.effects, permit.statement.stamp
        if not (run.reports or run.rows or run.size or run.facts):
            return None
        accounts = self._accounts(name, stamp.judge.agent, stamp.claims, run.started, run.ended, None)
        if run.reports:  # those past a limit would only be withheld
            accounts.spend_on_read(effects.budgets, *run.reports, run.ended)
        if run.rows or run.size:
            sent = run.rows_before, run.size_before, run.rows, run.size
            if refusal := pay_for_result(effects, *sent, accounts, run.ended, run.granted_rows):
                return refusal
        if not (run.facts and "kept_back" in run.facts):
            return None
        rows_before, size_before, rows, size = run.facts["kept_back"]
        accounts = self._accounts(name, stamp.judge.agent, stamp.claims, run.started, run.ended, run.facts)
        return pay_for_result(effects, rows_before, size_before, rows, size, accounts, run.ended, run.granted_rows)

    def transaction(
        self,
        name: str,
        agent: Agent,
        claims: Claims,
        delta: Delta,
        now: float,
        circumstances: Circumstances,
        facts: Mapping[str, Any] | None,
        *,
        commits: bool,
    ) -> Refusal | None:
        """`commits`: nothing stands in its way but what is judged here."""
        accounts = self._accounts(name, agent, claims, now, now, facts)
        verdict = judge_transaction(delta, agent, now, accounts, replace(circumstances, is_hindsight=True))
        if isinstance(verdict, Refusal):
            return verdict
        if commits:
            accounts.book(verdict.charges)
        return None

    def reset_budget(self, name: str, quantity: str) -> None:
        self._spending[name].reset(quantity)

    def differed(self, name: str, agent: Agent, now: float) -> None:
        """This policy refuses what the gate allowed."""
        self._differs_until[name] = now + 2 * max(agent.budgets.window, agent.rate.window if agent.rate else 0)

    def _accounts(
        self, name: str, agent: Agent, claims: Claims, started: float, ended: float, facts: Mapping[str, Any] | None
    ) -> RecordedAccounts:
        recorded = facts if facts and started >= self._differs_until[name] else None
        return RecordedAccounts(self._spending[name].of(agent, claims, started), agent, started, ended, recorded)
