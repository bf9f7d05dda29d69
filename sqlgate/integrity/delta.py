"""From raw counters to the rows that a transaction really changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Final, NamedTuple

from sqlgate.admission.verdict import Effects
from sqlgate.catalog.digests import digest_of
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.integrity.snapshot import Counts

NONE = Counts()


class Table(NamedTuple):
    lineage: tuple[tuple[str, str], ...]  # its schema and name, then its ancestors'
    shown_as: str  # a partition goes by its topmost table

    @classmethod
    def of(cls, relation: Relation, catalog: Catalog) -> "Table":
        return cls(*catalog.ancestry(relation))


class Ran(NamedTuple):
    """A statement that ran, and the rows that its command tag claims."""

    effects: Effects
    command: str
    rows: int
    is_exact: bool

    @classmethod
    def of(cls, effects: Effects, tag: bytes, times: int = 1) -> "Ran":
        command = tag.partition(b" ")[0].decode().lower()
        writes = command in ("insert", "update", "delete", "merge", "copy")
        return cls(effects, command, times * int(tag.rpartition(b" ")[2]) if writes else 0, b">" not in tag)


def at_least(effects: Effects, returned: int) -> bytes:
    """A tag for a statement that has run to its end, and has returned only some of its rows."""
    return b"%b >= %d" % (effects.command.encode(), returned)


def counted(effects: Effects, rows: int) -> bytes:
    """A tag for a write that has counted its own rows."""
    return b"%b %d" % (min(operation for _, operation in effects.writes).encode(), rows)


@dataclass(frozen=True, eq=False)
class Delta:
    """It never changes, so that what is worked out from it can be cached."""

    rows: Mapping[Table, Counts] = field(default_factory=dict)
    asked: frozenset[tuple[tuple[str, str], str]] = frozenset()
    """The changes that gate 1 admitted, by table: through a view, or by a schema change."""
    schema_changes: tuple[str, ...] = ()
    is_lower_bound: bool = False
    tuples: Mapping[int, Counts] = field(default_factory=dict)
    """What the counters of each lasting table gained, uncorrected. Only a live transaction has them."""
    excused: Mapping[Table, Counts] = field(default_factory=dict)
    """Those of its rows that a migration accounts for, which no threshold or budget counts."""

    def operations(self) -> set[str]:
        return {operation for operations in self.by_name.values() for operation in operations}

    def without(self, allowance: Mapping[str, Mapping[str, int]]) -> "Delta":
        """Leaves out each table's operation that stays within its allowance."""
        rest = {}
        for table, counts in self.rows.items():
            allowed, total = allowance.get(table.shown_as, {}), self.by_name[table.shown_as]
            rest[table] = Counts(*(n * (total.get(op, 0) > allowed.get(op, 0)) for op, n in counts._asdict().items()))
        return replace(self, rows={table: counts for table, counts in rest.items() if counts != NONE})

    @cached_property
    def limited(self) -> "Delta":
        """Without the excused rows."""
        if not self.excused:
            return self
        rest = {table: counts.plus(self.excused.get(table, NONE), -1) for table, counts in self.rows.items()}
        rows = {table: Counts(*(max(n, 0) for n in counts)) for table, counts in rest.items() if max(counts) > 0}
        return replace(self, rows=rows, excused={})

    @cached_property
    def by_name(self) -> dict[str, dict[str, int]]:
        totals: dict[str, Counts] = {}
        for table, counts in self.rows.items():
            totals[table.shown_as] = totals.get(table.shown_as, NONE).plus(counts)
        return {name: {op: n for op, n in counts._asdict().items() if n} for name, counts in totals.items()}

    @cached_property
    def total(self) -> int:
        return sum(map(sum, self.rows.values()))


NO_CHANGE: Final = Delta()


@lru_cache(maxsize=1024)
def snapshot_hash(delta: Delta, schema_digest: str, permission_digest: str) -> str:
    """Fingerprints the transaction's row counts, the schema and the permissions; not table contents."""
    return digest_of({"rows": delta.by_name, "schema": schema_digest, "permissions": permission_digest})


def corrected(
    step: dict[int, Counts], ran: Sequence[Ran], catalog: Catalog, *, is_mixed: bool = False
) -> dict[int, Counts]:
    """What the counters of some statements mean, given their tags. With `is_mixed`, others may have moved them too."""
    step = dict(step)
    overcounted = {each.effects.overcounts for each in ran}
    if len(overcounted) == 1 and (relation := catalog.relations.get(overcounted.pop() or 0)):
        family = [r.oid for r in catalog.reachable(relation, "child") if r.oid in step]
        inserted, updated, deleted = (sum(step[oid][column] for oid in family) for column in range(3))
        claimed = sum(each.rows for each in ran)
        commands = {each.command for each in ran}
        if all(operation == "update" for _, operation in ran[0].effects.writes):
            # A write in WITH has no tag to tell its moves from what a trigger deletes and inserts.
            reached = catalog.reachable(relation, "referenced_by", "child")
            is_untagged = commands == {"select"} or not all(each.is_exact for each in ran)
            is_alone = is_untagged and not is_mixed and not any(map(catalog.triggers_may_write, reached))
            most = deleted if is_alone else claimed - updated
            moved = max(min(inserted, deleted, most), 0)
            # A row that moves to another partition is counted as a delete and an insert.
            for oid, left in _take(step, family, moved).items():
                step[oid] = step[oid].plus(Counts(update=left))
        elif commands == {"insert"} and not is_mixed and inserted + updated - deleted == claimed:
            # An upsert that loses a race inserts its row and deletes it again.
            _take(step, family, deleted)
    # A tag can claim more than the counters saw, as through an INSTEAD OF trigger. Believe the larger.
    seen = sum(max(count, 0) for counts in step.values() for count in counts)  # a dropped table's go back to zero
    shortfall = sum(each.rows for each in ran if each.effects.writes) - seen
    for effects, _, rows, _ in ran:
        if shortfall > 0 and effects.writes:
            oid, operation = min(effects.writes)
            step[oid] = step.get(oid, NONE).plus(Counts(**{operation: min(rows, shortfall)}))
            shortfall -= rows
    return step


def _take(step: dict[int, Counts], family: list[int], pairs: int) -> dict[int, int]:
    """Takes away that many inserts and deletes. Returns where the deletes were."""
    inserts = deletes = pairs
    sources = {}
    for oid in family:
        taken = Counts(min(step[oid].insert, inserts), 0, min(step[oid].delete, deletes))
        step[oid] = step[oid].plus(taken, -1)
        inserts, deletes = inserts - taken.insert, deletes - taken.delete
        sources[oid] = taken.delete
    return sources
