"""Deferred triggers must fire before the measurement, and the only way is to make all constraints immediate.

A deferred trigger that another one sets off then fires at once, where Postgres would have queued it until the first
had finished. If it writes, it could store what it made of half the work. That takes a table which both can reach and
which changed meanwhile, so such a transaction is rolled back.
"""

from functools import lru_cache
from typing import Final, NamedTuple

from sqlgate.catalog.model import Catalog
from sqlgate.catalog.reach import Reach
from sqlgate.errors import Refusal
from sqlgate.integrity.delta import NONE, Delta
from sqlgate.integrity.snapshot import Counts
from sqlgate.integrity.verdicts import rolled_back

TableName = tuple[str, str]
_OPERATION_BITS: Final = Counts(insert=4, update=16, delete=8)  # of pg_trigger.tgtype
_IS_CONDITIONAL: Final = 128  # added to it for a WHEN or a list of columns


class _Writer(NamedTuple):
    """A deferrable trigger whose code may write."""

    table: TableName
    function: int
    flags: int
    reaches: frozenset[TableName]

    def fires_for(self, changes: dict[TableName, Counts]) -> bool:
        counts = changes.get(self.table, NONE)
        return any(count > 0 and self.flags & bit for count, bit in zip(counts, _OPERATION_BITS, strict=True))


@lru_cache(maxsize=2)
def _writers(catalog: Catalog) -> list[_Writer]:
    """None, unless one of them can set off one."""
    reach, found = Reach(catalog), []
    triggers = [(catalog.relations[oid], *link) for oid in catalog.marked("defers") for link in catalog.deferring(oid)]
    functions = {function for _, function, _ in triggers}
    for function in filter(reach.may_write, functions):
        code = catalog.routines_known_as(function)
        tables = reach.of((), code, skipping=functions - {function})[0] if code else catalog.defined.relations
        names = frozenset((table.schema, table.name) for table in tables)
        found += [_Writer((r.schema, r.name), f, flags, names) for r, f, flags in triggers if f == function]
    reached = set().union(*{writer.reaches for writer in found})
    return found if any(writer.table in reached for writer in found) else []


def may_nest(catalog: Catalog) -> bool:
    return bool(catalog.marked("defers") and _writers(catalog))


def judge_nesting(before: Delta, after: Delta, catalog: Catalog) -> Refusal | None:
    """The deltas are those before and after the deferred triggers fired."""
    earlier, in_all = ({table.lineage[0]: counts for table, counts in each.rows.items()} for each in (before, after))
    gained = {
        table: Counts(*(new - old for new, old in zip(counts, earlier.get(table, NONE), strict=True)))
        for table, counts in in_all.items()
        if counts != earlier.get(table, NONE)
    }
    fired = [writer for writer in _writers(catalog) if writer.fires_for(in_all)]
    for early in (writer for writer in fired if writer.fires_for(gained)):
        # A lone change to its own table is the one that set it off, so it has seen all of that.
        seen = early.reaches & (gained.keys() - ({early.table} if sum(gained[early.table]) == 1 else set()))
        for other in fired:
            # A condition is how a trigger that updates its own table avoids setting itself off.
            is_recursive = other.fires_for(earlier) and early.table in other.reaches
            is_recursive &= not (other is early and early.flags & _IS_CONDITIONAL)
            if (other.function != early.function or is_recursive) and seen & other.reaches:
                message = f"a deferred trigger on {'.'.join(early.table)} would fire before another has finished"
                return rolled_back("unmeasurable", message, "Ask the owner to make this change.")
    return None
