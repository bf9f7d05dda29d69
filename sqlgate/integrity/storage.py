"""Gate 2's verdicts on what the counters cannot show, and on what an extension does to its own storage."""

from collections.abc import Collection, Iterable, Mapping
from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.verdict import Effects
from sqlgate.catalog.diff import Difference
from sqlgate.catalog.model import Catalog
from sqlgate.catalog.storage import has_rows_elsewhere, uncounted
from sqlgate.errors import Refusal
from sqlgate.integrity.snapshot import Counts
from sqlgate.integrity.verdicts import rolled_back, unmeasurable

_CHUNKS_MOVE: Final = ("pg_inherits", "pg_trigger", "pg_publication_rel")


def not_counted() -> Refusal:
    message = (
        "track_counts is off, or the server's configuration was reloaded during the transaction,"
        " so the change cannot be measured"
    )
    return rolled_back("unmeasurable", message, "Run the transaction again. If that fails too, tell the owner.")


def judge_code(uncounted_oids: Collection[int], permissions: Permissions) -> Refusal | None:
    """Refuses if the owner's code may have written where, or while, this backend was not counting."""
    catalog = permissions.catalog
    suspects = {oid for oid in uncounted_oids if catalog.is_marked("delegated", oid)} | catalog.marked("stops_counting")
    for routine in permissions.routines if suspects else ():
        if routine.oid in suspects:
            does = "run on a Citus worker" if routine.oid in uncounted_oids else "turned track_counts off"
            return unmeasurable(f"the function {routine.name} may have {does}")
    return None


def judge_writes(
    tables: Mapping[int, Counts], locked: Collection[int], before: Catalog, after: Catalog
) -> Refusal | None:
    """`locked` has the uncounted tables that were opened for changing rows."""
    for oid in sorted({*tables, *locked}):
        if relation := after.relations.get(oid):
            kind, moved = uncounted(after, relation), any(tables.get(oid, ()))
            # A compressed chunk is opened for any write near it, and is a heap: at least its counters move.
            was_filled = oid not in before.relations and relation.access_method
            if oid in locked or (kind and (moved or was_filled or relation.kind == "f")):
                return unmeasurable(f"it reached the {kind or 'table'} {relation.full_name}")
        elif oid in locked and oid not in after.functions:
            return unmeasurable("it wrote to a table that is not a heap, and is gone")
    return None


def judge_destroyed(oids: Iterable[int], before: Catalog) -> Refusal | None:
    for relation in (before.relations[oid] for oid in oids):
        if has_rows_elsewhere(before, relation):
            return unmeasurable(f"{before.ancestry(relation)[1]} has rows in compressed, remote or columnar storage")
    return None


def without_upkeep(
    found: Collection[Difference],
    moved_catalogs: Collection[str],
    before: Catalog,
    after: Catalog,
    asked: Effects | None,
) -> tuple[list[Difference], list[str]]:
    """Leaves out what an extension did to its own storage, to carry out a statement that is judged by its rows.

    An insert makes the chunks that it needs, and TRUNCATE drops them.
    ALTER is passed on to shards and compressed chunks.
    """
    counted = {each.oid for each in (asked.destroys if asked else ()) if not (each.columns or each.if_rewritten)}
    named = (before.relations[oid] for oid in (asked.alters if asked else ()) if oid in before.relations)
    altered = (other for relation in named for other in before.reachable(relation, "table", "child"))
    passed_on = {storage.oid for relation in altered for storage in before.linked("stored_in", relation)}

    def is_upkeep(difference: Difference) -> bool:
        if isinstance(difference.subject, str) or difference.action == "permissions changed":
            return False
        catalog = after if difference.action == "created" else before
        relation = catalog.relations[difference.subject]
        table = next(iter(catalog.linked("table", relation)), relation)
        if table.oid in passed_on:
            return table.oid in after.relations
        is_new, is_gone = table.oid not in before.relations, table.oid not in after.relations
        return catalog.is_marked("chunk", table.oid) and (is_new or (is_gone and table.oid in counted))

    rest = [difference for difference in found if not is_upkeep(difference)]
    return rest, [name for name in moved_catalogs if len(rest) == len(found) or name not in _CHUNKS_MOVE]
