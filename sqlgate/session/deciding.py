"""Gathers the facts for gate 2's decision on a transaction, and spends what a commit takes."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from sqlgate.admission.permissions import table_limits
from sqlgate.admission.verdict import Limit
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.commit import Circumstances, Clearance, judge_transaction
from sqlgate.integrity.verdicts import is_about_size, is_over_budget
from sqlgate.session.block import Block
from sqlgate.session.parts import Parts, Stage
from sqlgate.store.grants import Allowance, Grant
from sqlgate.trust.proposal import Proposal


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
        agent, delta, now = self._context.agent, block.tally.delta, self._clock()
        # A reviewer cannot be shown writes that were made before the policy had review.
        risk = None if agent.review.is_on and not block.proposal else block.risk
        circumstances = Circumstances(is_final, risk, None, False, self._filter.exposure)
        verdict, offered = (
            judge_transaction(delta, agent, now, self._accounts, circumstances),
            self._context.settings.token,
        )
        if not (offered and isinstance(verdict, Refusal) and is_about_size(verdict)):
            return Decision(verdict, now, circumstances)
        try:
            token = self._grants.token(offered)
        except Refusal as unusable:
            remark = "" if verdict.sqlstate == HELD else f"; {unusable.message}"
            return Decision(verdict.noting(remark), now, circumstances)
        circumstances = replace(circumstances, token=token.allowance)
        return Decision(judge_transaction(delta, agent, now, self._accounts, circumstances), now, circumstances, token)

    def refused(self, refusal: Refusal, *, is_final: bool) -> Decision:
        """For a refusal that measuring made."""
        return Decision(refusal, self._clock(), Circumstances(is_final))

    def at_commit(self, block: Block) -> Decision:
        """If it allows the commit, the budgets and any grant that it needs have been spent."""
        self._filter.confirm_exposure()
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
        delta, is_short = block.tally.delta, why is not None and is_over_budget(why)
        if proposal and not delta.is_lower_bound and (is_short or (why is None and agent.review.risk is not None)):
            why = self._grants.earlier_hold(proposal, delta.by_name, is_over_budget=is_short)
        elif why and why.sqlstate != HELD:
            return decision
        if not (proposal and why):
            return decision
        approved = replace(decision.circumstances, approved=True)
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
        return max(min(limit.amount for limit in limits), reviewed) + self._granted(operation)

    def most_rows(self, operation: str, lineage: Collection[tuple[str, str]]) -> int | None:
        """The most rows of a table that could commit, by thresholds and budgets alike. None if nothing bounds them."""
        agent = self._context.agent
        bounds = [self.headroom(operation, table_limits(agent.thresholds, operation, lineage))]
        if not agent.review.is_on and (budgets := table_limits(agent.budgets, operation, lineage)):
            bounds.append(min(limit.amount for limit in budgets) + self._granted(operation))
        return min((bound for bound in bounds if bound is not None), default=None)

    def _granted(self, operation: str) -> int:
        try:
            offered = self._context.settings.token
            allowance = self._grants.token(offered).allowance if offered else {}
        except Refusal:
            allowance = {}
        return sum(operations.get(operation, 0) for operations in allowance.values())
