"""Reads a transaction's counters, and adds them to its tally."""

from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from operator import attrgetter
from typing import Final

from sqlgate.admission.claim_slots import filled_query
from sqlgate.admission.privacy.writes import CHECKED_ROWS
from sqlgate.catalog.diff import differences
from sqlgate.catalog.model import Catalog
from sqlgate.errors import Refusal
from sqlgate.integrity import snapshot
from sqlgate.integrity.delta import counted
from sqlgate.integrity.fit import judge_fit
from sqlgate.integrity.migrations.diff import judge_step
from sqlgate.integrity.schema import judge_race, judge_schema, own_subjects
from sqlgate.integrity.snapshot import Reading, Row
from sqlgate.integrity.storage import without_upkeep
from sqlgate.integrity.tally import DeltaCache, Outcome, Step, Tags, Tally, ran_of
from sqlgate.integrity.verdicts import rolled_back
from sqlgate.session.commands import RefreshCatalog
from sqlgate.session.execution import Execution
from sqlgate.session.internal import InternalStatement
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.refreshing import Refresher, behind_snapshot
from sqlgate.session.reports import outside_filter
from sqlgate.sql.facts import Kind

_effects_and_tag: Final = attrgetter("effects", "claim")
_TAKE_CHECKED_ROWS: Final = InternalStatement(
    f"SELECT pg_catalog.current_setting('{CHECKED_ROWS}', true), pg_catalog.set_config('{CHECKED_ROWS}', '', true)"
)


@lru_cache(maxsize=2)
def _counters_query(catalog: Catalog, by_scan: bool) -> InternalStatement:
    return InternalStatement(snapshot.post_query(catalog, by_scan=by_scan))


def _others_changed(subjects: Collection[int | str], at_start: Catalog, committed: Catalog) -> bool:
    changed = (each.subject for each in differences(at_start, committed) if each.subject in subjects)
    return any(isinstance(subject, str) or subject in committed.relations for subject in changed)


class Measurer(Stage):
    def __init__(self, parts: Parts, refresher: Refresher) -> None:
        super().__init__(parts)
        self._refresher = refresher
        self._cache: DeltaCache | None = None
        self._scanned = False
        self._checked_rows: list[Row] = []
        self._rows_outside: list[Row] = []
        self._sees_new_tables = True
        """At the latest reading; a session seldom changes its isolation level."""

    def request(self, tally: Tally) -> list[Row]:
        """The rows are there once the server has answered."""
        self._scanned = self._host.measures_by_scan() and tally.is_ordinary and self._sees_new_tables
        if (block := self._transaction.block) and block.unjudged and (last := block.unjudged[-1]).effects.checked:
            if last.effects.counts_rows:
                self._checked_rows = self._upstream.run_internal(_TAKE_CHECKED_ROWS)
            if query := last.effects.recheck:
                query = filled_query(query, self._context.claims, self._context.catalog)
                self._rows_outside = self._upstream.run_once(last.statement.stamp.encode(query.encode()))
        return self._upstream.run_internal(_counters_query(self._host.catalog, self._scanned))

    def take(self, rows: list[Row]) -> Reading:
        context, reading = self._context, snapshot.reading_of(rows)
        self._transaction.counters_were_read()
        self._sees_new_tables = reading.sees_new_tables
        context.saw_setting("search_path", reading.search_path.decode(context.codec, "replace"))
        return reading

    def ordinary_outcome(self, tally: Tally, reading: Reading | None, tags: Tags) -> Outcome | None:
        """None if the reading shows more than row changes in known tables, or may have missed some."""
        if reading and self._scanned and not reading.sees_new_tables:
            return None
        if self._cache is None or self._cache.permissions is not self._context.judge.permissions:
            self._cache = DeltaCache(self._context.judge.permissions)
        return tally.cached_outcome(self._cache, reading, tags)

    async def add(self, tally: Tally, rows: list[Row], executions: list[Execution]) -> Refusal | None:
        """Adds a reading, taken after these executions. Refuses what cannot be measured, or changed the schema."""
        context, reading = self._context, self.take(rows)
        if executions and executions[-1].effects.recheck and self._rows_outside:
            return outside_filter(executions[-1])
        ran = map(_effects_and_tag, executions)
        tags = ((next(ran), 1),) if len(executions) == 1 else tuple(Counter(ran).items())
        if executions and (effects := executions[-1].effects).counts_rows:
            tags = (((effects, counted(effects, int(self._checked_rows[0][0] or 0))), 1),)
        if outcome := self.ordinary_outcome(tally, reading, tags):
            tally.take(outcome, reading)
            return None
        if self._scanned:  # only the locks show all that may have happened
            rows = self._upstream.run_internal(_counters_query(self._host.catalog, False))
            await self._upstream.succeed()
            reading = snapshot.reading_of(rows)
        judged, measured, refusal = context.catalog, tally.last_measured, None
        step = tally.advance(reading, judged)
        is_torn = step.outdates(judged) and not await self._refresher.adopt_own_catalog()
        if step.catalogs and not is_torn:
            refusal = await self._judge_schema(tally, step, judged, measured or judged, executions)
        unmeasurable = tally.add(step, ran_of(tags), judged, context.judge.permissions)
        return behind_snapshot() if is_torn else unmeasurable or refusal

    async def _judge_schema(
        self, tally: Tally, step: Step, judged: Catalog, before: Catalog, executions: list[Execution]
    ) -> Refusal | None:
        asked = next((e.effects for e in executions if e.statement.admission.kind is Kind.DDL), None)
        after, locked = self._context.catalog, step.tables.keys() - tally.changed_objects
        found = differences(before, after)
        committed = await RefreshCatalog() if found or locked else judged
        if committed is None:
            return rolled_back("unmeasurable", "sqlgate has lost its own connection to the database", "Try again.")
        if found:
            tally.add_created(oid for oid in step.tables if oid in after.relations and oid not in committed.relations)
            touched = self._refresher.own_objects.union(step.tables)
            own_changes = own_subjects(before, after, committed, touched, step.catalogs)
            if self._context.own.misses_changes(committed) and _others_changed(own_changes, tally.before, committed):
                return behind_snapshot()  # their change is not in its reading, and would pass for its own reversal
            found = tally.add_schema_changes(found, own_changes)
        found, moved_catalogs = without_upkeep(found, step.catalogs, before, after, asked)
        steps = (block := self._transaction.block) and block.migration
        own = steps.current(executions[-1].statement) if steps and executions else None
        if steps and own and (own.migration.changes_schema or own.migration.runs_code):
            refusal = judge_step(own, steps.made, self._context.agent, before, after, found, moved_catalogs)
        else:
            refusal = judge_schema(self._context.agent, before, after, found, moved_catalogs, asked)
        refusal = refusal or judge_race(judged, committed, locked)
        return refusal or (judge_fit(self._context.policy.policy, before, after) if found else None)
