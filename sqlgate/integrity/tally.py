"""One transaction's measurements: from readings of the counters to its delta."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlgate.catalog.model import FIRST_USER_OID, Catalog
from sqlgate.errors import Refusal
from sqlgate.integrity.delta import NONE, Delta, Ran, Table, corrected
from sqlgate.integrity.snapshot import Counts, Reading, Row, reading_of
from sqlgate.integrity.verdicts import judge_filtered, unmeasurable
from sqlgate.policy.admission import Destruction
from sqlgate.policy.permissions import Permissions


@dataclass(slots=True)
class Step:
    """What the counters gained between two readings."""

    tables: dict[int, Counts]
    catalogs: list[str]


@dataclass(slots=True)
class Tally:
    before: Catalog
    needs_baseline: bool
    """The counters may hold rows that are not this transaction's, or that it has rolled back."""
    delta: Delta = field(default_factory=Delta)
    baseline: list[Row] | None = None
    xid: int = 0
    started: bool = False
    unmeasured: bool = False
    doomed: dict[Destruction, int] = field(default_factory=dict)
    changed_objects: set[int | str] = field(default_factory=set)
    _counters: dict[int, Counts] = field(default_factory=dict)

    def advance(self, reading: Reading, catalog: Catalog) -> Step:
        if self.baseline is not None:
            self._counters, self.baseline = reading_of(self.baseline).counters, None
        step = Step({}, [])
        for oid, counts in reading.counters.items():
            gained = counts.plus(self._counters[oid], -1) if oid in self._counters else counts
            if oid >= FIRST_USER_OID and oid not in catalog.toast:
                step.tables[oid] = gained
            elif oid < FIRST_USER_OID and any(gained):
                step.catalogs.append(catalog.relations[oid].name)
        self._counters.update(reading.counters)
        self.xid, self.unmeasured = reading.xid, False
        return step

    def add(self, step: Step, ran: Sequence[Ran], before: Catalog, now: Permissions) -> Refusal | None:
        after, refusal = now.catalog, None
        # TRUNCATE resets a table's counters, and moves no catalog's if the table is as new as the transaction.
        reshaped = bool(step.catalogs or self.doomed)
        self.needs_baseline |= reshaped
        if self.doomed:
            self._add_destroyed(before, after)
        for oid, operation in {write for effects, _, _ in ran for write in effects.writes}:
            if relation := before.relations.get(oid):
                self.delta.asked.add(((relation.schema, relation.name), operation))
        changes = corrected(step.tables, ran, after)
        for oid, counts in changes.items():
            relation = after.relations.get(oid)
            if counts == NONE and relation and relation.kind != "f":
                continue
            if relation is None:
                # Dropped, which the schema's verdict covers; or a rewrite's scratch copy, or TOAST.
                if any(counts) and not step.catalogs and oid not in after.toast:
                    refusal = unmeasurable("it wrote to a table that was created after the transaction began")
            elif relation.kind == "f":
                refusal = unmeasurable(f"it reached the foreign table {relation.full_name}")
            elif min(counts) < 0 and not reshaped:
                refusal = unmeasurable(f"{relation.full_name} was truncated")
            elif max(counts) > 0:
                table = Table.of(relation, after)
                self.delta.add(table, Counts(*(max(rows, 0) for rows in counts)))
                if step.catalogs and oid not in before.relations:
                    self.delta.asked.add((table.lineage[0], "insert"))  # CREATE TABLE AS fills what it makes
        return refusal or (judge_filtered(changes, ran, now) if now.agent.row_filters else None)

    def _add_destroyed(self, before: Catalog, after: Catalog) -> None:
        # Several changes to one table in one statement touch each row once.
        lost: dict[tuple[int, str], int] = {}
        for doomed, rows in self.doomed.items():
            oid = doomed.oid
            if not doomed.if_rewritten or before.relations[oid].filenode != after.relations[oid].filenode:
                lost[oid, doomed.operation] = max(rows, lost.get((oid, doomed.operation), 0))
        for (oid, operation), rows in lost.items():
            table = Table.of(before.relations[oid], before)
            self.delta.add(table, Counts(**{operation: rows}))
            self.delta.asked.add((table.lineage[0], operation))
        self.doomed = {}
