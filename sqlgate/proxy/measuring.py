"""Gate 2 in the session: reads a transaction's counters, and judges what it has done so far."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Final

from sqlgate.catalog.diff import differences
from sqlgate.catalog.model import FIRST_USER_OID, Catalog
from sqlgate.errors import Refusal
from sqlgate.integrity import snapshot
from sqlgate.integrity.delta import NONE, Delta, Ran, Table, corrected
from sqlgate.integrity.schema import judge_schema
from sqlgate.integrity.snapshot import Counts, Reading, Row
from sqlgate.integrity.verdicts import judge_rows, unmeasurable
from sqlgate.policy.admission import Destruction, Effects
from sqlgate.policy.permissions import table_limits
from sqlgate.proxy.backend import Backend, Own
from sqlgate.proxy.context import Context
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.statement import Execution
from sqlgate.proxy.waiting import result_of
from sqlgate.sql.facts import Kind

_BASELINE: Final = Own(snapshot.BASELINE)
_post_for: Final = lru_cache(maxsize=1)(lambda catalog: Own(snapshot.post_query(catalog)))


@dataclass(slots=True)
class Tally:
    """One transaction's measurements."""

    before: Catalog
    needs_baseline: bool
    """The counters may hold rows that are not this transaction's, or that it has rolled back."""
    delta: Delta = field(default_factory=Delta)
    counters: dict[int, Counts] = field(default_factory=dict)
    baseline: list[Row] | None = None
    xid: int = 0
    started: bool = False
    unmeasured: bool = False
    held: list[Execution] = field(default_factory=list)
    """Executions whose replies the agent has not seen."""
    counted: int = 0
    """How many of those the delta includes."""
    doomed: dict[Destruction, int] = field(default_factory=dict)
    changed_objects: set[int | str] = field(default_factory=set)

    def forget_held(self) -> None:
        self.held, self.counted, self.doomed = [], 0, {}


class Measurer:
    def __init__(self, gate: Gate, backend: Backend, context: Context) -> None:
        self._gate, self._backend, self._context = gate, backend, context
        self.counters_are_zero = True
        self._flush_is_due = False

    def at_idle(self) -> None:
        self.counters_are_zero |= self._flush_is_due
        self._flush_is_due = False

    def touch(self, tally: Tally) -> None:
        """Must come before any message that could run the database's code."""
        if tally.needs_baseline:
            tally.baseline, tally.needs_baseline = self._backend.run(_BASELINE), False
        tally.started = tally.unmeasured = True
        self.counters_are_zero = False

    def request(self) -> list[Row]:
        return self._backend.run(_post_for(self._gate.catalog))

    async def count_doomed(self, tally: Tally, effects: Effects) -> None:
        """DROP, TRUNCATE and rewrites move no counter, so their rows are counted first."""
        context = self._context
        for doomed in effects.destroys:
            relation = context.catalog.relations[doomed.oid]
            lineage = Table.of(relation, context.catalog).lineage
            sections = (context.agent.thresholds, context.agent.budgets)
            limits = [
                limit for section in sections for limit in table_limits(section, doomed.operation, lineage)
            ]
            most = min((limit.amount + 1 for limit in limits), default=None)
            for sql in snapshot.count_queries(relation, doomed, most):
                rows = self._backend.run_once(context.encode(sql.encode()))
            await self._backend.succeed()
            ((count, believable),) = rows
            if believable != b"\1" and doomed.oid in tally.before.relations:
                raise unmeasurable(
                    f"row security or the isolation level may hide rows of {relation.full_name}"
                )
            tally.doomed[doomed] = int.from_bytes(count or b"")
            tally.delta.is_lower_bound |= tally.doomed[doomed] == most

    async def judge(self, tally: Tally, rows: list[Row]) -> Refusal | None:
        """Adds a reading to the tally."""
        reading = snapshot.reading_of(rows)
        self._flush_is_due = True
        self._context.saw_search_path(reading.search_path)
        step = _advance(tally, reading)
        before = after = self._context.catalog
        moved = [
            r.name
            for oid, counts in step.items()
            if (r := before.relations.get(oid)) and r.is_system
            if any(counts)
        ]
        step = {
            oid: counts for oid, counts in step.items() if oid >= FIRST_USER_OID and oid not in before.toast
        }
        if moved or step.keys() - before.relations.keys():
            after = await self._context.adopt_own_catalog()
        ran, tally.counted = tally.held[tally.counted :], len(tally.held)
        asked = next((e.effects for e in ran if e.statement.admission.kind is Kind.DDL), None)
        refusal = await self._judge_schema(tally, before, after, moved, asked) if moved else None
        refusal = _add_rows(tally, step, ran, before, after, bool(moved)) or refusal
        if moved:
            # TRUNCATE resets a table's counters.
            tally.needs_baseline = True
        return refusal or judge_rows(tally.delta, self._context.agent)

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


def _advance(tally: Tally, reading: Reading) -> dict[int, Counts]:
    """What the counters have gained since the last reading."""
    if tally.baseline is not None:
        tally.counters, tally.baseline = snapshot.reading_of(tally.baseline).counters, None
    step = {oid: counts.plus(tally.counters.get(oid, NONE), -1) for oid, counts in reading.counters.items()}
    tally.counters.update(reading.counters)
    tally.xid, tally.unmeasured = reading.xid, False
    return step


def _add_rows(
    tally: Tally, step: dict[int, Counts], ran: list[Execution], before: Catalog, after: Catalog, moved: bool
) -> Refusal | None:
    delta, refusal = tally.delta, None
    doomed, tally.doomed = tally.doomed, {}
    # Several changes to one table in one statement touch each row once.
    lost: dict[tuple[int, str], int] = {}
    operation: str
    for (oid, operation, _, if_rewritten), rows in doomed.items():
        if not if_rewritten or before.relations[oid].filenode != after.relations[oid].filenode:
            lost[oid, operation] = max(rows, lost.get((oid, operation), 0))
    for (oid, operation), rows in lost.items():
        table = Table.of(before.relations[oid], before)
        delta.add(table, Counts(**{operation: rows}))
        delta.asked.add((table.lineage[0], operation))
    for oid, operation in {write for execution in ran for write in execution.effects.writes}:
        if relation := before.relations.get(oid):
            delta.asked.add(((relation.schema, relation.name), operation))
    for oid, counts in corrected(step, [_ran(execution) for execution in ran], after).items():
        relation = after.relations.get(oid)
        if relation is None:
            # Dropped, which the schema's verdict covers; or a rewrite's scratch copy, or TOAST.
            if any(counts) and not moved and oid not in after.toast:
                refusal = unmeasurable("it wrote to a table that was created after the transaction began")
        elif relation.kind == "f":
            refusal = unmeasurable(f"it reached the foreign table {relation.full_name}")
        elif min(counts) < 0 and not moved:
            refusal = unmeasurable(f"{relation.full_name} was truncated")
        elif max(counts) > 0:
            table = Table.of(relation, after)
            delta.add(table, Counts(*(max(rows, 0) for rows in counts)))
            if moved and oid not in before.relations:
                delta.asked.add((table.lineage[0], "insert"))  # CREATE TABLE AS fills what it makes
    return refusal


def _ran(execution: Execution) -> Ran:
    command = execution.tag.partition(b" ")[0].decode().lower()
    writes = command in ("insert", "update", "delete", "merge", "copy")
    return Ran(execution.effects, command, int(execution.tag.rpartition(b" ")[2]) if writes else 0)
