"""Gate 2's verdict on a transaction: thresholds and budgets, and the grants that can excuse a threshold."""

import time
from collections.abc import Mapping
from typing import Final

from sqlgate.admission.schedule import judge_hours
from sqlgate.admission.verdict import Limit
from sqlgate.errors import Refusal
from sqlgate.integrity.budgets import Budget
from sqlgate.integrity.delta import Delta, Table
from sqlgate.integrity.verdicts import HELD, budget_usage, judge_rows, needs_no_excuse, rolled_back
from sqlgate.policy.model import Agent
from sqlgate.proxy.context import Context
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.statement import Execution
from sqlgate.store.grants import Allowance, Grant
from sqlgate.trust import tokens
from sqlgate.trust.requests import Held, Proposal, approval_for, too_risky

_RACES: Final = 3


def is_about_size(refusal: Refusal) -> bool:
    return refusal.rule.startswith(("threshold.", "budget."))


class Decider:
    def __init__(self, gate: Gate, context: Context, journal: Journal, budget: Budget) -> None:
        self._gate, self._context, self._journal, self._budget = gate, context, journal, budget

    def token(self, offered: str = "") -> Grant | None:
        """The grant behind the session's token. Raises a Refusal if that cannot be spent."""
        token = offered or self._context.token
        return tokens.grant_behind(self._gate.store, self._journal.agent, token) if token else None

    def headroom(self, operation: str, limits: list[Limit]) -> int | None:
        """The most rows that anything could excuse, or None if there is no telling."""
        reviewed = self._context.agent.review.limit(operation)
        if not limits or reviewed is None:
            return None
        try:
            token = self.token()
        except Refusal:
            token = None
        granted = sum(operations.get(operation, 0) for operations in token.allowance.values()) if token else 0
        return max(min(limit.amount for limit in limits), reviewed) + granted

    def _with_token(self, delta: Delta, agent: Agent) -> tuple[Refusal | None, Grant | None]:
        refusal = None if needs_no_excuse(delta, agent) else judge_rows(delta, agent)
        if refusal and is_about_size(refusal) and self._context.token:
            try:
                token = self.token()
            except Refusal as unusable:
                if refusal.sqlstate != HELD:
                    refusal.message += f"; {unusable.message}"
            else:
                if token and judge_rows(delta, agent, token.allowance) is None:
                    return None, token
        return refusal, None

    def so_far(self, delta: Delta) -> Refusal | None:
        """What a person could still approve goes on, so that they are shown the whole transaction."""
        agent = self._context.agent
        refusal, _ = self._with_token(delta, agent)
        if refusal and refusal.sqlstate != HELD:
            return refusal
        return self._budget.check(budget_usage(delta, agent))

    def would_commit(self, delta: Delta) -> Refusal | None:
        return self.so_far(delta) or self._with_token(delta, self._context.agent)[0]

    def at_commit(self, delta: Delta, proposal: Proposal | None, agent: Agent) -> tuple[Mapping[Limit, int], str]:
        """Spends what the commit needs: its share of the budgets, and the id of any grant. Or raises."""
        refusal, grant = self._with_token(delta, agent)
        if refusal and refusal.sqlstate != HELD:
            raise refusal
        if refusal and proposal is None:  # no statement asked to write, so there is nothing to approve
            raise rolled_back(refusal.rule, refusal.message, refusal.hint)
        if agent.hours and (closed := judge_hours(agent, delta.operations(), time.time())):
            raise closed
        spent = budget_usage(delta, agent)
        if over := self._budget.spend(spent):
            raise over
        try:
            if proposal and (why := refusal or too_risky(proposal.risk, agent) or self._once_held(proposal, agent)):
                approval = self.spend_approval(proposal, delta.by_name, why)
                return spent, self._spend_token(grant) or approval
            return spent, self._spend_token(grant)
        except BaseException:
            self._budget.give_back(spent)
            raise

    def _once_held(self, proposal: Proposal, agent: Agent) -> Refusal | None:
        """A score falls with time, but what was held for its risk still needs its answer."""
        if agent.review.risk is None:
            return None
        request = self._gate.store.grants.standing(self._journal.agent, proposal.digest.hexdigest(), time.time())
        return Refusal("risk", request.about["why"]) if request and request.about["rule"] == "risk" else None

    def _spend_token(self, token: Grant | None) -> str:
        if token and not self._gate.store.grants.spend(token.id, time.time()):
            raise tokens.already_spent()
        return token.id if token else ""

    def spend_approval(self, proposal: Proposal, delta: Allowance, why: Refusal) -> str:
        """Raises `Held` unless a person has approved this."""
        store, journal, review = self._gate.store, self._journal, self._context.agent.review
        # A function or a trigger can delete rows for a statement that does not say so.
        critical = proposal.critical or any("delete" in operations for operations in delta.values())
        about = {
            "connection": journal.connection,
            "critical": critical,
            "needs_totp": review.totp and critical,
            **journal.notes,
        }
        for _ in range(_RACES):
            try:
                approval = approval_for(store, journal.agent, proposal, delta, why, about, review.expires)
            except Held as held:
                if held.is_new:
                    self._gate.announce("hold", journal.agent, held.message, request=held.request.id, delta=delta)
                raise
            if store.grants.spend(approval.id, time.time()):
                return approval.id
        raise Refusal("review.spent", "the approval has been spent", "Send the statement again.", HELD)

    def excuses_read(self, execution: Execution, rows: int) -> bool:
        """Spends the session's token if it covers a result of this many rows, and each table read."""
        result, catalog = execution.result, self._context.catalog
        if not result.granted_rows and self._context.token:
            try:
                token = self.token()
                named = (r for r in catalog.defined.relations if r.full_name in execution.effects.tables)
                tables = (Table.of(relation, catalog).shown_as for relation in named)
                granted = min((token.allowance.get(t, {}).get("select", 0) for t in tables if token), default=0)
                if rows <= granted:
                    self._journal.event("grant_spent", grant=self._spend_token(token))
                    result.granted_rows = granted
            except Refusal:
                return False
        return rows <= result.granted_rows
