"""One transaction's measurements: from readings of the counters to its delta."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

from msgspec import Struct, field

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.verdict import Destruction, Effects, Limit
from sqlgate.catalog.diff import Difference
from sqlgate.catalog.model import FIRST_USER_OID, Catalog
from sqlgate.errors import Refusal
from sqlgate.integrity import storage
from sqlgate.integrity.delta import NO_CHANGE, NONE, Delta, Ran, Table, corrected
from sqlgate.integrity.forecast import forecast
from sqlgate.integrity.snapshot import Counts, Reading, Row, counters_of, reading_of, uncounted_of
from sqlgate.integrity.verdicts import judge_filtered, unmeasurable

Counters = frozenset[tuple[int, Counts]]
Tags = tuple[tuple[tuple[Effects, bytes], int], ...]
"""Statements that ran, their command tags, and how often."""
Outcome = tuple[Delta, Counters]
_Key = tuple[Delta, Counters, bytes | None, Tags]
_MAX_CACHED: Final = 64


@dataclass(slots=True)
class Step:
    """What the counters gained between two readings."""

    tables: dict[int, Counts]
    catalogs: list[str]
    uncounted: frozenset[int]
    """The tables and functions through which rows may have changed with no counter moving."""
    was_counting: bool

    def outdates(self, catalog: Catalog) -> bool:
        return bool(self.catalogs) or not self.tables.keys() <= catalog.relations.keys()


class Mark(NamedTuple):
    """Where a tally stood at a savepoint."""

    delta: Delta
    changed_objects: frozenset[int | str]
    copied: Mapping[Limit, int]


class Tally(Struct, eq=False):
    before: Catalog
    needs_baseline: bool
    """The counters may hold rows that are not this transaction's, or that it has rolled back."""
    delta: Delta = NO_CHANGE
    counters: Counters = frozenset()
    baseline: list[Row] | None = None
    xid: int = 0
    measured_at: float = 0.0
    is_serializable: bool = False
    started: bool = False
    unmeasured: bool = False
    only_cause: Effects | None = None
    is_mixed: bool = False
    """What is unmeasured has several causes, so none of it can be put down to an upsert's race."""
    is_ordinary: bool = True
    """Its counters began at zero, and have only grown, in known tables."""
    precounted: dict[Destruction, int] = field(default_factory=dict)
    changed_objects: frozenset[int | str] = frozenset()
    created: frozenset[int] = frozenset()
    """The relations that no other session can have written to, since this transaction made them."""
    last_measured: Catalog | None = None
    """What the next reading must be compared with, if the catalog was read again while something was unmeasured."""
    copied: Mapping[Limit, int] = field(default_factory=dict)
    """The rows that were filled from tables with each of these read thresholds."""

    def add_copied(self, rows: Mapping[Limit, int]) -> None:
        self.copied = {**self.copied, **{limit: self.copied.get(limit, 0) + n for limit, n in rows.items()}}

    def inserted_since(self, reading: Reading, catalog: Catalog) -> int:
        """The rows that a reading has beyond the last, in lasting tables. It may be taken after they were undone."""
        earlier = self._earlier()
        return sum(
            max(counts.insert - earlier.get(oid, NONE).insert, 0)
            for oid, counts in counters_of(reading.counters).items()
            if (table := catalog.relations.get(oid)) and not (table.is_system or table.temporary)
        )

    def _earlier(self) -> dict[int, Counts]:
        return dict(self.counters) if self.baseline is None else counters_of(reading_of(self.baseline).counters)

    def start_from(self, baseline: list[Row]) -> None:
        """The rows of the baseline query, which may be yet to come."""
        self.baseline, self.needs_baseline, self.is_ordinary = baseline, False, False

    def touch(self, catalog: Catalog, by: Effects | None) -> None:
        """The database's code is about to run, for that statement or for the gate."""
        if not self.unmeasured:
            self.only_cause, self.is_mixed = by, False
        elif by and by is not self.only_cause:
            self.only_cause, self.is_mixed = by, self.is_mixed or self.only_cause is not None
        if not self.started:
            self.before = catalog
        self.started = self.unmeasured = True

    def precount(self, destruction: Destruction, rows: int, *, is_lower_bound: bool = False) -> None:
        self.precounted[destruction], self.is_ordinary = rows, False
        if is_lower_bound:
            self.delta = replace(self.delta, is_lower_bound=True)

    def note_uncounted(self, table: str) -> None:
        """For the ledger, where a migration destroys more rows than are worth counting under its lock."""
        note = f"the rows of {table} were not counted to the end"
        self.delta = replace(self.delta, schema_changes=(*self.delta.schema_changes, note))

    def forget_precounted(self) -> None:
        self.precounted = {}

    def keep_for_comparison(self, catalog: Catalog) -> None:
        if self.unmeasured:
            self.last_measured = self.last_measured or catalog

    def withdraw_asked(self) -> None:
        """The policy has changed, so what gate 1 admitted no longer excuses a change."""
        self.delta = replace(self.delta, asked=frozenset())

    def excuse(self, rows: Mapping[Table, Counts], unasked: Mapping[Table, Counts] | None = None) -> None:
        """`unasked` are rows that a schema change may cause though the agent could not write them itself."""
        asked = {(table.lineage[0], op) for table, c in (unasked or {}).items() for op, n in c._asdict().items() if n}
        if rows != self.delta.excused or not asked <= self.delta.asked:
            self.delta = replace(self.delta, excused=rows, asked=self.delta.asked | asked)

    def add_schema_changes(self, found: Sequence[Difference], own: Collection[int | str]) -> list[Difference]:
        """Keeps the differences in objects that this transaction has changed, now or earlier."""
        self.changed_objects |= {difference.subject for difference in found if difference.subject in own}
        kept = [difference for difference in found if difference.subject in self.changed_objects]
        self.delta = replace(self.delta, schema_changes=(*self.delta.schema_changes, *(each.text for each in kept)))
        return kept

    def add_created(self, oids: Iterable[int]) -> None:
        self.created = self.created.union(oids)

    def mark(self) -> Mark:
        return Mark(self.delta, self.changed_objects, self.copied)

    def go_back(self, mark: Mark) -> None:
        self.delta, self.changed_objects, self.copied = mark
        self.needs_baseline |= self.started
        self.is_ordinary &= not self.started
        self.baseline, self.unmeasured, self.last_measured = None, False, None

    def cached_outcome(self, cache: "DeltaCache", reading: Reading | None, tags: Tags) -> Outcome | None:
        """Where a reading would take it or, with none, an exact tag. None unless the transaction is ordinary."""
        for (effects, _), _ in tags:
            if self.is_mixed and effects.overcounts:
                return None
        text = reading.counters if reading else None
        return cache[self.delta, self.counters, text, tags] if self.is_ordinary else None

    def take(self, outcome: Outcome, reading: Reading | None) -> None:
        """Without a reading it stays unmeasured, and the next one adds whatever the tag left out."""
        self.delta, self.counters = outcome
        if reading:
            self.xid, self.measured_at, self.unmeasured, self.last_measured = reading.xid, reading.at, False, None
            self.is_serializable = reading.is_serializable

    def advance(self, reading: Reading, catalog: Catalog) -> Step:
        earlier = self._earlier()
        step = Step({}, [], uncounted_of(reading.counters), was_counting=bool(reading.counters))
        counters = counters_of(reading.counters)
        for oid, counts in counters.items():
            gained = counts.plus(earlier[oid], -1) if oid in earlier else counts
            if oid >= FIRST_USER_OID and oid not in catalog.toast:
                step.tables[oid] = gained
            elif oid < FIRST_USER_OID and any(gained):
                step.catalogs.append(catalog.relations[oid].name)
        self.counters, self.baseline = frozenset((earlier | counters).items()), None
        self.measured_at, self.is_serializable = reading.at, reading.is_serializable
        self.xid, self.unmeasured, self.is_ordinary, self.last_measured = reading.xid, False, False, None
        return step

    def add(self, step: Step, ran: Sequence[Ran], before: Catalog, now: Permissions) -> Refusal | None:
        if not step.was_counting:
            return storage.not_counted()
        after, refusal = now.catalog, None
        rows, asked = dict(self.delta.rows), set(self.delta.asked)
        # TRUNCATE resets a table's counters, and moves no catalog's if the table is as new as the transaction.
        reshaped = bool(step.catalogs or self.precounted)
        self.needs_baseline |= reshaped
        destroyed = self._take_destroyed(before, after)
        written = {write for each in ran for write in each.effects.writes}
        for (oid, operation), lost in destroyed.items():
            table = Table.of(before.relations[oid], before)
            if lost:
                rows[table] = rows.get(table, NONE).plus(Counts(**{operation: lost}))
            asked.add((table.lineage[0], operation))
        for oid, operation in written:
            if relation := before.relations.get(oid):
                asked.add(((relation.schema, relation.name), operation))
        upkeep = after.marked("bookkeeping") - {oid for oid, _ in written}
        changes = corrected(
            {oid: counts for oid, counts in step.tables.items() if oid not in upkeep},
            ran,
            after,
            is_mixed=self.is_mixed,
        )
        for oid, counts in changes.items():
            relation = after.relations.get(oid)
            if relation is None:
                # Dropped, which the schema's verdict covers; or a rewrite's scratch copy, or TOAST.
                if max(counts) > 0 and not step.catalogs and oid not in after.toast:
                    refusal = unmeasurable("it wrote to a table that was created after the transaction began")
            elif min(counts) < 0 and not reshaped:
                refusal = unmeasurable(f"{relation.full_name} was truncated")
            elif max(counts) > 0:
                table = Table.of(relation, after)
                rows[table] = rows.get(table, NONE).plus(Counts(*(max(count, 0) for count in counts)))
                if step.catalogs and oid not in before.relations and not after.is_marked("chunk", oid):
                    asked.add((table.lineage[0], "insert"))  # CREATE TABLE AS fills what it makes
        tuples = dict(self.delta.tuples)
        for oid, counts in step.tables.items():
            table_now = after.relations.get(oid)
            if table_now and table_now.kind == "r" and max(counts) > 0 and not (table_now.temporary or oid in upkeep):
                tuples[oid] = tuples.get(oid, NONE).plus(Counts(*(max(count, 0) for count in counts)))
        self.delta = replace(self.delta, rows=rows, asked=frozenset(asked), tuples=tuples)
        return (
            storage.judge_writes(step.tables, step.uncounted, before, after)
            or storage.judge_destroyed((oid for oid, _ in destroyed), before)
            or storage.judge_code(step.uncounted, now)
            or refusal
            or (judge_filtered(changes, ran, now) if now.agent.row_filters or now.misfit else None)
        )

    def _take_destroyed(self, before: Catalog, after: Catalog) -> Mapping[tuple[int, str], int]:
        # Several changes to one table in one statement touch each row once.
        lost: dict[tuple[int, str], int] = {}
        for destruction, rows in self.precounted.items():
            oid = destruction.oid
            if not destruction.if_rewritten or before.relations[oid].filenode != after.relations[oid].filenode:
                lost[oid, destruction.operation] = max(rows, lost.get((oid, destruction.operation), 0))
        self.precounted = {}
        return lost


class DeltaCache(dict[_Key, Outcome | None]):
    """Where a reading takes an ordinary tally, or None if it is then no longer one. Most readings recur."""

    def __init__(self, permissions: Permissions) -> None:
        self.permissions = permissions

    def __missing__(self, key: _Key) -> Outcome | None:
        (delta, counters, text, tags), catalog = key, self.permissions.catalog
        if text is None:
            text = forecast(dict(counters), *ran_of(tags))
        trial = Tally(catalog, False, delta, counters)
        step = trial.advance(Reading(text, 0, True, b""), catalog)
        if step.outdates(catalog) or trial.add(step, ran_of(tags), catalog, self.permissions):
            return None
        if len(self) >= _MAX_CACHED:
            self.clear()
        outcome = self[key] = trial.delta, trial.counters
        return outcome


def ran_of(tags: Tags) -> list[Ran]:
    return [Ran.of(effects, tag, times) for (effects, tag), times in tags]
