"""Gate 2 in the session: reads a transaction's counters, and judges what it has done so far."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import Final

from sqlgate.admission.permissions import table_limits
from sqlgate.admission.verdict import Effects
from sqlgate.catalog.diff import differences
from sqlgate.catalog.model import Catalog
from sqlgate.errors import Refusal
from sqlgate.integrity import snapshot
from sqlgate.integrity.delta import Table
from sqlgate.integrity.schema import judge_race, judge_schema
from sqlgate.integrity.snapshot import Row
from sqlgate.integrity.tally import DeltaCache, Step, Tally, ran_of
from sqlgate.integrity.verdicts import unmeasurable
from sqlgate.proxy.backend import Backend, Own
from sqlgate.proxy.context import Context
from sqlgate.proxy.deciding import Decider
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.statement import Execution
from sqlgate.proxy.waiting import result_of
from sqlgate.sql.facts import Kind

_BASELINE: Final = Own(snapshot.BASELINE)
_post_for: Final = lru_cache(maxsize=2)(lambda catalog, scan: Own(snapshot.post_query(catalog, by_scan=scan)))
_effects_and_tag: Final = attrgetter("effects", "tag")


class Measurer:
    def __init__(self, gate: Gate, backend: Backend, context: Context, decider: Decider) -> None:
        self._gate, self._backend, self._context, self._decider = gate, backend, context, decider
        self.counters_are_zero = True
        self._flush_is_due = False
        self._precedents: DeltaCache | None = None
        self._scanned = False
        self._sees_new_tables = True
        """At the latest reading; a session seldom changes its isolation level."""

    def at_idle(self) -> None:
        self.counters_are_zero |= self._flush_is_due
        self._flush_is_due = False

    def touch(self, tally: Tally) -> None:
        """Must come before any message that could run the database's code."""
        if tally.needs_baseline:
            tally.baseline, tally.needs_baseline, tally.is_ordinary = self._backend.run(_BASELINE), False, False
        tally.started = tally.unmeasured = self._context.has_unmeasured = True
        self.counters_are_zero = False

    def request(self, tally: Tally) -> list[Row]:
        census = self._gate.census
        census.is_wanted = True
        self._scanned = census.favours_scan and tally.is_ordinary and self._sees_new_tables
        return self._backend.run(_post_for(self._gate.catalog, self._scanned))

    async def count_doomed(self, tally: Tally, effects: Effects) -> None:
        """DROP, TRUNCATE and rewrites move no counter, so their rows are counted first."""
        context, tally.is_ordinary = self._context, False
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
            tally.precounted[doomed] = int.from_bytes(count or b"")
            if tally.precounted[doomed] == most:
                tally.delta = replace(tally.delta, is_lower_bound=True)

    async def judge(self, tally: Tally, rows: list[Row], executions: list[Execution]) -> Refusal | None:
        """Adds a reading, taken after these executions, to the tally."""
        context, reading = self._context, snapshot.reading_of(rows)
        measured, permissions = context.last_measured, context.judge.permissions
        self._flush_is_due, context.has_unmeasured, context.last_measured = True, False, None
        self._sees_new_tables = reading.sees_new_tables
        context.saw_search_path(reading.search_path)
        ran = map(_effects_and_tag, executions)
        tags = ((next(ran), 1),) if len(executions) == 1 else tuple(Counter(ran).items())
        if tally.is_ordinary and (reading.sees_new_tables or not self._scanned):
            if self._precedents is None or self._precedents.permissions is not permissions:
                self._precedents = DeltaCache(permissions)
            if outcome := self._precedents[tally.delta, tally.counters, reading.counters, tags]:
                (tally.delta, tally.counters), tally.xid, tally.unmeasured = outcome, reading.xid, False
                return None
        tally.is_ordinary = False
        if self._scanned:  # only the locks show all that may have happened
            rows = self.request(tally)
            await self._backend.succeed()
            reading = snapshot.reading_of(rows)
        judged, refusal = context.catalog, None
        step = tally.advance(reading, judged)
        if step.outdates(judged):
            await context.adopt_own_catalog()
        if step.catalogs:
            asked = next((e.effects for e in executions if e.statement.admission.kind is Kind.DDL), None)
            refusal = await self._judge_schema(tally, step, judged, measured or judged, asked)
        unmeasured = tally.add(step, ran_of(tags), judged, context.judge.permissions)
        return refusal or unmeasured

    async def _judge_schema(
        self, tally: Tally, step: Step, judged: Catalog, before: Catalog, asked: Effects | None
    ) -> Refusal | None:
        after, locked = self._context.catalog, step.tables.keys() - tally.changed_objects
        found = differences(before, after)
        committed = await result_of(self._gate.refresh_catalog()) if found or locked else judged
        if found:
            # What others committed in the meantime is not this transaction's doing.
            own = {difference.subject for difference in differences(committed, after)}
            tally.changed_objects |= own.intersection(difference.subject for difference in found)
            found = [difference for difference in found if difference.subject in tally.changed_objects]
        changes = (*tally.delta.schema_changes, *(difference.text for difference in found))
        tally.delta = replace(tally.delta, schema_changes=changes)
        refusal = judge_schema(self._context.agent, before, after, found, step.catalogs, asked)
        return refusal or judge_race(judged, committed, locked)
