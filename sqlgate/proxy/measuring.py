"""Gate 2 in the session: reads a transaction's counters, and judges what it has done so far."""

from functools import lru_cache
from typing import Final

from sqlgate.catalog.diff import differences
from sqlgate.catalog.model import Catalog
from sqlgate.errors import Refusal
from sqlgate.integrity import snapshot
from sqlgate.integrity.delta import Ran, Table
from sqlgate.integrity.schema import judge_schema
from sqlgate.integrity.snapshot import Row
from sqlgate.integrity.tally import Tally
from sqlgate.integrity.verdicts import rolled_back, unmeasurable
from sqlgate.policy.admission import Effects
from sqlgate.policy.permissions import table_limits
from sqlgate.proxy.backend import Backend, Own
from sqlgate.proxy.context import Context
from sqlgate.proxy.deciding import Decider
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.statement import Execution
from sqlgate.proxy.waiting import result_of
from sqlgate.sql.facts import Kind

_BASELINE: Final = Own(snapshot.BASELINE)
_post_for: Final = lru_cache(maxsize=1)(lambda catalog: Own(snapshot.post_query(catalog)))


class Measurer:
    def __init__(self, gate: Gate, backend: Backend, context: Context, decider: Decider) -> None:
        self._gate, self._backend, self._context, self._decider = gate, backend, context, decider
        self.counters_are_zero = True
        self._flush_is_due = False

    def at_idle(self) -> None:
        self.counters_are_zero |= self._flush_is_due
        self._flush_is_due = False

    def touch(self, tally: Tally) -> None:
        """Must come before any message that could run the database's code."""
        if tally.needs_baseline:
            tally.baseline, tally.needs_baseline = self._backend.run(_BASELINE), False
        tally.started = tally.unmeasured = self._context.has_unmeasured = True
        self.counters_are_zero = False

    def request(self) -> list[Row]:
        return self._backend.run(_post_for(self._gate.catalog))

    async def count_doomed(self, tally: Tally, effects: Effects) -> None:
        """DROP, TRUNCATE and rewrites move no counter, so their rows are counted first."""
        context = self._context
        for doomed in effects.destroys:
            relation = context.catalog.relations[doomed.oid]
            lineage = Table.of(relation, context.catalog).lineage
            thresholds, budgets = (
                table_limits(limits, doomed.operation, lineage)
                for limits in (context.agent.thresholds, context.agent.budgets)
            )
            bounds = [self._decider.headroom(doomed.operation, thresholds), *(limit.amount for limit in budgets)]
            most = min((bound + 1 for bound in bounds if bound is not None), default=None)
            for sql in snapshot.count_queries(relation, doomed, most):
                rows = self._backend.run_once(context.encode(sql.encode()))
            await self._backend.succeed()
            ((count, believable),) = rows
            if believable != b"\1" and doomed.oid in tally.before.relations:
                raise unmeasurable(f"row security or the isolation level may hide rows of {relation.full_name}")
            tally.doomed[doomed] = int.from_bytes(count or b"")
            tally.delta.is_lower_bound |= tally.doomed[doomed] == most

    async def judge(self, tally: Tally, rows: list[Row], executions: list[Execution]) -> Refusal | None:
        """Adds a reading, taken after these executions, to the tally."""
        context, reading = self._context, snapshot.reading_of(rows)
        measured = context.last_measured or context.catalog
        self._flush_is_due, context.has_unmeasured, context.last_measured = True, False, None
        context.saw_search_path(reading.search_path)
        before, refusal = context.catalog, None
        step = tally.advance(reading, before)
        if step.catalogs or not step.tables.keys() <= before.relations.keys():
            await context.adopt_own_catalog()
        if step.catalogs:
            asked = next((e.effects for e in executions if e.statement.admission.kind is Kind.DDL), None)
            raced = await self._judge_race(before, step.tables.keys() - tally.changed_objects)
            refusal = await self._judge_schema(tally, measured, context.catalog, step.catalogs, asked) or raced
        unmeasured = tally.add(step, [Ran.of(e.effects, e.tag) for e in executions], before, context.judge.permissions)
        return refusal or unmeasured

    async def _judge_race(self, judged: Catalog, locked: set[int]) -> Refusal | None:
        """A table or a column that another session made after gate 1 looked was neither judged nor counted.

        If this transaction dropped it, it is in neither of the catalogs that `_judge_schema` compares.
        """
        if not locked or (committed := await result_of(self._gate.refresh_catalog())) is judged:
            return None
        if any(d.subject in locked and d.action in ("created", "altered") for d in differences(judged, committed)):
            message = "it reached a relation that another session has only just created or altered"
            return rolled_back("unmeasurable", message, "Send it again.")
        return None

    async def _judge_schema(
        self, tally: Tally, before: Catalog, after: Catalog, moved: list[str], asked: Effects | None
    ) -> Refusal | None:
        found = differences(before, after)
        if found:
            # What others committed in the meantime is not this transaction's doing.
            committed = await result_of(self._gate.refresh_catalog())
            own = {difference.subject for difference in differences(committed, after)}
            tally.changed_objects |= own.intersection(difference.subject for difference in found)
            found = [difference for difference in found if difference.subject in tally.changed_objects]
        tally.delta.schema_changes += [difference.text for difference in found]
        return judge_schema(self._context.agent, before, after, found, moved, asked)
