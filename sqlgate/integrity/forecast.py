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
    """Whether it does one thing to one table, with no trigger, rule or cascade in the catalog to add to that."""
    if len(effects.writes) != 1 or effects.overcounts or effects.leaves_traces:
        return False
    ((oid, operation),) = effects.writes
    if effects.command.lower() != operation or (effects.attempts and effects.attempts.sequences):
        return False
    table = catalog.relations[oid]
    is_plain = table.kind == "r" and is_ordinary_table(table, catalog)
    return is_plain and Reach(catalog).of([(table, operation)]) == ([table], [])


def forecast(counters: Mapping[int, Counts], ran: Ran) -> bytes:
    """The counters that a reading would give after a write with an exact tag."""
    ((oid, operation),) = ran.effects.writes
    return b"%d %d %d %d" % (oid, *counters.get(oid, NONE).plus(Counts(**{operation: ran.rows})))
