"""Checks on an admitted statement that depend on the moment, made just before it runs."""

import time
from typing import Final

import msgspec

from sqlgate.admission.permissions import table_limits
from sqlgate.admission.risk import Risk
from sqlgate.admission.schedule import judge_hours
from sqlgate.admission.verdict import UNLIMITED, Effects, Limit
from sqlgate.errors import Refusal
from sqlgate.integrity import snapshot
from sqlgate.integrity.delta import Table
from sqlgate.integrity.verdicts import HELD, OVER_LIMIT, sure_to_exceed
from sqlgate.proxy.backend import Backend
from sqlgate.proxy.context import Context
from sqlgate.proxy.deciding import Decider
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.reviewing import Reviews
from sqlgate.proxy.statement import Statement
from sqlgate.sql.plannable import plannable
from sqlgate.trust.requests import Held, Proposal, too_risky

_FAR_OVER: Final = 10
_WORTH_STOPPING: Final = 10_000  # rows; a smaller write is run, so that its true delta is recorded


class Preflight:
    def __init__(
        self, gate: Gate, backend: Backend, context: Context, journal: Journal, decider: Decider, reviews: Reviews
    ) -> None:
        self._gate, self._backend, self._context = gate, backend, context
        self._journal, self._decider, self._reviews = journal, decider, reviews

    def check_moment(self, effects: Effects) -> None:
        agent = self._context.agent
        if agent.hours and (closed := judge_hours(agent, effects.operations, time.time())):
            raise closed
        if agent.rate:
            pace = self._gate.budget(self._journal.agent, of_statements=True)
            if refusal := pace.spend({Limit("statements", agent.rate.statements): 1}):
                raise refusal

    async def hold_read(self, statement: Statement, risk: Risk) -> None:
        """A write is held at its commit, once it has been measured. A read is held before it runs."""
        why, proposal = too_risky(risk, self._context.agent), Proposal()
        if why is None:
            return
        proposal.add(statement.whole_text(), statement.types, statement.bound, risk, statement.admission.effects.tables)
        try:
            grant = self._decider.spend_approval(proposal, {}, why)
        except Held as held:
            if self._backend.in_block or self._backend.implicit:  # it may hold locks
                raise
            policy = self._gate.policy
            await self._reviews.wait_for(held)
            if self._gate.policy is not policy:
                message = f"request {held.request.id} is approved, but the policy has changed meanwhile"
                raise Refusal("stale", message, "Send the statement again.", HELD) from None
            grant = self._decider.spend_approval(proposal, {}, why)
        self._journal.event("grant_spent", grant=grant)

    async def check_sweep(self, oid: int, operation: str) -> None:
        """A write to every row of a table is sure to change as many rows as the table has."""
        context = self._context
        relation = context.catalog.relations[oid]
        limits = table_limits(context.agent.thresholds, operation, Table.of(relation, context.catalog).lineage)
        if (headroom := self._decider.headroom(operation, limits)) is None:
            return
        most = min(max(headroom * _FAR_OVER, _WORTH_STOPPING), UNLIMITED)
        rows = self._backend.run_once(context.encode(snapshot.size_query(relation, most).encode()))
        await self._backend.succeed()
        if int.from_bytes(rows[0][0] or b"") == most:
            raise sure_to_exceed(relation.full_name, most, min(limits, key=lambda limit: limit.amount))

    async def check_cost(self, statement: Statement, most: float) -> None:
        effects = statement.admission.effects
        if effects.reads_catalog and not (effects.tables or effects.needs_write):
            return  # a driver's own queries can be costly on paper, and must always work
        if (query := plannable(statement.sent())) is None:
            return
        sql = self._context.encode(b"EXPLAIN (FORMAT JSON) " + query)
        rows = self._backend.run_like(sql, statement)
        await self._backend.succeed()
        plans = msgspec.json.decode((rows[0][0] or b"").decode(self._context.codec, "replace"))
        if sum(plan["Plan"]["Total Cost"] for plan in plans if isinstance(plan, dict)) > most:
            message = f"the planner's estimate of this statement's cost is over the limit of {most:g}"
            raise Refusal("max_cost", message, "Filter on indexed columns, or ask for less.", OVER_LIMIT)
