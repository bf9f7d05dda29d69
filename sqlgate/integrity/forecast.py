"""What a write's command tag says of the counters, before they are read."""

from collections.abc import Mapping
from functools import lru_cache

from sqlgate.admission.returning import is_ordinary_table
from sqlgate.admission.verdict import Effects
from sqlgate.catalog.model import Catalog
from sqlgate.catalog.reach import Reach
from sqlgate.integrity.delta import NONE, Ran
from sqlgate.integrity.snapshot import Counts


@lru_cache(maxsize=256)
def has_exact_tag(effects: Effects, catalog: Catalog) -> bool:
    """Whether it does one thing to one table, with no trigger, rule, cascade or function to add to that."""
    if len(effects.writes) != 1 or effects.overcounts or effects.leaves_traces or effects.calls_listed:
        return False
    ((oid, operation),) = effects.writes
    if effects.command.lower() != operation or (effects.attempts and effects.attempts.sequences):
        return False
    table = catalog.relations[oid]
    # A cascade counts even if it leads back to this table.
    if catalog.bound_to(oid) or catalog.linked(f"cascades_{operation}", table) or catalog.linked("child", table):
        return False
    return table.kind == "r" and is_ordinary_table(table, catalog) and not _unnamed_code_may_write(catalog)


@lru_cache(maxsize=8)
def _unnamed_code_may_write(catalog: Catalog) -> bool:
    """The code behind defaults, checks, views, policies and operators. The catalog does not say which table runs it."""
    routines, reach = catalog.defined.routines if catalog.has_routines else (), Reach(catalog)
    return any(routine.is_attached and reach.may_write(routine.oid) for routine in routines)


def forecast(counters: Mapping[int, Counts], ran: Ran) -> bytes:
    """The counters that a reading would give after a write with an exact tag."""
    ((oid, operation),) = ran.effects.writes
    return b"%d %d %d %d" % (oid, *counters.get(oid, NONE).plus(Counts(**{operation: ran.rows})))
