"""Gathers the facts for gate 2's decision on a transaction, and spends what a commit takes."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from sqlgate.admission.verdict import Limit
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.commit import Circumstances, Clearance, judge_transaction
from sqlgate.integrity.verdicts import needs_no_excuse
from sqlgate.session.block import Block
from sqlgate.session.parts import Parts, Stage
from sqlgate.store.grants import Allowance, Grant
from sqlgate.trust.requests import Proposal


class Decision(NamedTuple):
    verdict: Clearance | Refusal
    now: float
    circumstances: Circumstances
    token: Grant | None = None
    grant: str = ""
    """The id of the token or the approval that was spent."""

    @property
    def refusal(self) -> Refusal | None:
        return self.verdict if isinstance(self.verdict, Refusal) else None


class Decider(Stage):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._accounts, self._grants = self._host.accounts(self._journal.agent), self._host.grants(self._journal.agent)

    def judge(self, block: Block, *, is_final: bool) -> Decision:
        """Spends nothing."""
        agent, delta, token, remark = self._context.agent, block.tally.delta, None, ""
        if (offered := self._context.settings.token) and not needs_no_excuse(delta, agent):
            try:
                token = self._grants.token(offered)
            except Refusal as unusable:
                remark = f"; {unusable.message}"
        # A reviewer cannot be shown writes that were made before the policy had review.
        risk = None if agent.review.is_on and not block.proposal else block.risk
        circumstances = Circumstances(is_final, risk, token.allowance if token else None, False, self._filter.exposure)
        now = self._clock()
        verdict = judge_transaction(delta, agent, now, self._accounts, circumstances)
        if remark and isinstance(verdict, Refusal) and verdict.sqlstate != HELD and "threshold" in verdict.rule:
            verdict = verdict.noting(remark)
        return Decision(verdict, now, circumstances, token)

    def refused(self, refusal: Refusal, *, is_final: bool) -> Decision:
        """For a refusal that measuring made."""
        return Decision(refusal, self._clock(), Circumstances(is_final))

    def at_commit(self, block: Block) -> Decision:
        """If it allows the commit, the budgets and any grant that it needs have been spent."""
        decision = self.judge(block, is_final=True)
        try:
            decision = self._with_approval(block, decision)
            if isinstance(clearance := decision.verdict, Clearance):
                if clearance.needs_token and decision.token:
                    decision = decision._replace(grant=self._grants.spend_token(decision.token))
                self._accounts.spend(clearance.charges, decision.now)
        except Refusal as refusal:
            return decision._replace(verdict=refusal)
        return decision

    def _with_approval(self, block: Block, decision: Decision) -> Decision:
        agent, proposal, why = self._context.agent, block.proposal, decision.refusal
        if proposal and why is None and agent.review.risk is not None:
            why = self._grants.earlier_hold(proposal)
        elif why and why.sqlstate != HELD:
            return decision
        if not (proposal and why):
            return decision
        delta, approved = block.tally.delta, replace(decision.circumstances, approved=True)
        grant = self.spend_approval(proposal, delta.by_name, why)
        verdict = judge_transaction(delta, agent, decision.now, self._accounts, approved)
        return decision._replace(verdict=verdict, circumstances=approved, grant=grant)

    def spend_approval(self, proposal: Proposal, delta: Allowance, why: Refusal) -> str:
        """Raises `Held` unless a person has approved this."""
        about = {"connection": self._journal.connection, **self._context.settings.notes}
        return self._grants.spend_approval(proposal, delta, why, self._context.agent.review, about)

    def give_back(self, charges: Mapping[Limit, int]) -> None:
        self._accounts.give_back(charges)

    def headroom(self, operation: str, limits: list[Limit]) -> int | None:
        """The most rows that anything could excuse, or None if there is no telling."""
        reviewed = self._context.agent.review.limit(operation)
        if not limits or reviewed is None:
            return None
        try:
            offered = self._context.settings.token
            allowance = self._grants.token(offered).allowance if offered else {}
        except Refusal:
            allowance = {}
        granted = sum(operations.get(operation, 0) for operations in allowance.values())
        return max(min(limit.amount for limit in limits), reviewed) + granted
