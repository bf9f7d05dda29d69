"""Deferred triggers must fire before the measurement, and the only way is to make all constraints immediate.

A deferred trigger that another one sets off then fires at once, where Postgres would have queued it until the first
had finished. If it writes, it could store what it made of half the work.
"""

from sqlgate.catalog.model import Catalog
from sqlgate.errors import Refusal
from sqlgate.integrity.delta import NONE, Delta, Table
from sqlgate.integrity.verdicts import rolled_back


def may_nest(catalog: Catalog) -> bool:
    return len(catalog.marked("defers")) > 1


def judge_nesting(before: Delta, after: Delta, catalog: Catalog) -> Refusal | None:
    """The deltas are those before and after the deferred triggers fired."""
    marked = (catalog.relations[oid] for oid in catalog.marked("defers") if oid in catalog.relations)
    writers = {Table.of(relation, catalog) for relation in marked if catalog.triggers_may_write(relation)}
    for table in sorted(writers & after.rows.keys()):
        gained = sum(after.rows[table]) - sum(before.rows.get(table, NONE))
        if gained > 1 and (writers - {table}) & after.rows.keys():
            message = (
                f"a deferred trigger changes several rows of {table.shown_as}, whose own would then fire too early"
            )
            return rolled_back("unmeasurable", message, "Ask the owner to make this change.")
    return None
