"""The questions to the server that a permitted statement may need before it runs."""

import msgspec

from sqlgate.admission.permissions import table_limits
from sqlgate.admission.permit import Permit
from sqlgate.admission.row_limits import stop_at
from sqlgate.admission.verdict import Destruction, Effects
from sqlgate.errors import OVER_LIMIT, Refusal
from sqlgate.integrity import counting
from sqlgate.integrity.delta import Table
from sqlgate.integrity.snapshot import Row
from sqlgate.integrity.tally import Tally
from sqlgate.integrity.verdicts import sure_to_exceed, unmeasurable
from sqlgate.session.capturing import Capturer
from sqlgate.session.deciding import Decider
from sqlgate.session.endings import Endings
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.portal import Portal
from sqlgate.session.upstream import INERT
from sqlgate.sql.plannable import plannable


class Preflight(Stage):
    def __init__(self, parts: Parts, endings: Endings, decider: Decider) -> None:
        super().__init__(parts)
        self._endings, self._decider, self._capturer = endings, decider, Capturer(parts)
        self._probed: tuple[int, str] | None = None
        """The sweep that was found small enough to run."""

    def end_request(self) -> None:
        self._probed = None

    async def before_binding(self, sweep: tuple[int, str]) -> None:
        """Parse and Bind already lock the table, so a sweep that is about to run is probed before them."""
        if sweep != self._probed and not self._transaction.has_failed:
            await self._endings.catch_up()
            await self._check_sweep(*sweep)
            self._probed = sweep

    async def before_running(self, permit: Permit, portal: Portal) -> None:
        admission, effects, max_cost = permit.statement.admission, permit.effects, self._context.agent.max_cost
        plans = max_cost and not (admission.only_plans or portal.rows or admission.kind in INERT or portal.is_cursor)
        if self._transaction.has_failed or not (plans or effects.sweeps or effects.destroys):
            return
        await self._endings.catch_up()
        self._upstream.touch(admission.effects, is_measured=effects.needs_measurement)
        if max_cost and plans:
            await self._check_cost(permit, max_cost)
        if effects.sweeps and effects.sweeps != self._probed:
            await self._check_sweep(*effects.sweeps)
        self._probed = None
        if block := self._transaction.block:
            block.tally.forget_precounted()
            earlier = await self._capturer.earlier_changes(block, effects.destroys)
            for destruction in effects.destroys:
                count = await self._precount(block.tally, destruction, effects)
                if destruction.condition:  # if any row changes, all are kept
                    if count == 0:
                        continue
                    count = await self._size(destruction.oid) if count else None
                await self._capturer.before_destruction(block, destruction, count, earlier.get(destruction.oid))

    async def _check_sweep(self, oid: int, operation: str) -> None:
        """A write to every row of a table is sure to change as many rows as the table has."""
        context = self._context
        if (relation := context.catalog.relations.get(oid)) is None:
            return  # the catalog has moved, so the statement will be judged again
        lineage = Table.of(relation, context.catalog).lineage
        if (headroom := self._decider.most_rows(operation, lineage, by_budgets=False)) is None:
            return
        limits, most = table_limits(context.agent.thresholds, operation, lineage), stop_at(headroom)
        ((count,),) = await self._ask(counting.size_query(relation, most))
        if int.from_bytes(count or b"") == most:
            raise sure_to_exceed(relation.full_name, most, min(limits, key=lambda limit: limit.amount))

    async def _check_cost(self, permit: Permit, max_cost: float) -> None:
        statement, effects = permit.statement, permit.statement.admission.effects
        if effects.reads_catalog and not (effects.tables or effects.needs_write):
            return  # a driver's own queries can be costly on paper, and must always work
        if statement.admission.executes and (effects.needs_write or effects.calls_volatile):  # EXPLAIN would run them
            message = "under a cost limit, EXECUTE cannot fill a table, or take a volatile or listed function's result"
            raise Refusal("max_cost", message, "Send the statement itself.", OVER_LIMIT)
        if (query := plannable(statement.query())) is None:
            return
        rows = self._upstream.explain(permit, query)
        await self._upstream.succeed()
        plans = msgspec.json.decode((rows[0][0] or b"").decode(self._context.codec, "replace"))
        if sum(plan["Plan"]["Total Cost"] for plan in plans if isinstance(plan, dict)) > max_cost:
            message = f"the planner's estimate of this statement's cost is over the limit of {max_cost:g}"
            raise Refusal("max_cost", message, "Filter on indexed columns, or ask for less.", OVER_LIMIT)

    async def _precount(self, tally: Tally, destruction: Destruction, effects: Effects) -> int | None:
        """DROP, TRUNCATE and rewrites move no counter, so their rows are counted first. None if over the limits."""
        catalog, operation = self._context.catalog, destruction.operation
        relation = catalog.relations[destruction.oid]
        lineage = Table.of(relation, catalog).lineage
        # What a migration destroys goes by its kind, so that count is only for the reviewer and for undo.
        policy = self._context.agent.migrations if effects.migration and effects.migration.changes_schema else None
        policy = None if operation == "insert" else policy
        bound = policy.large_table if policy else self._decider.most_rows(operation, lineage)
        most = None if bound is None else bound + 1
        ((count, believable),) = await self._ask(*counting.count_queries(relation, destruction, most))
        is_doubtful = believable != b"\1" and not (relation.temporary or relation.oid in tally.created)
        if is_doubtful and not policy:
            raise unmeasurable(f"row security or the isolation level may hide rows of {relation.full_name}")
        rows = int.from_bytes(count or b"")
        tally.precount(destruction, rows, is_lower_bound=rows == most and not policy)
        if policy and (rows == most or is_doubtful):
            tally.note_uncounted(relation.full_name)
        return None if rows == most or is_doubtful else rows

    async def _size(self, oid: int) -> int | None:
        """None for a table that is too large for a migration to keep."""
        policy = self._context.agent.migrations
        most = policy.large_table + 1 if policy else 0
        ((count,),) = await self._ask(counting.size_query(self._context.catalog.relations[oid], most))
        return rows if (rows := int.from_bytes(count or b"")) < most else None

    async def _ask(self, *queries: str) -> list[Row]:
        """The rows of the last."""
        *_, rows = [self._upstream.run_once(self._context.latest_stamp.encode(sql.encode())) for sql in queries]
        await self._upstream.succeed()
        return rows
