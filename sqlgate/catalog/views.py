"""The text of each view's query, through which masks and row filters are applied.

Printing one locks the view and all that it reads. So it is not part of the catalog's query, which must never wait:
the gate's own connection asks for the texts that are missing, and passes over those that are locked.
"""

from typing import Final

from sqlgate.catalog.document import REST, Entry
from sqlgate.catalog.model import Catalog
from sqlgate.catalog.queries import as_bytes

AT_ONCE: Final = 50
"""The locks last until the statement ends, and the server has room for only so many."""
# The settings spell constants so that they mean the same in any session. The timeout is for a lock taken just now.
_SETTINGS: Final = {"lock_timeout": "20ms", "DateStyle": "ISO", "IntervalStyle": "postgres", "extra_float_digits": "1"}
_SET: Final = ", ".join(f"set_config('{name}', '{value}', true)" for name, value in _SETTINGS.items())
_TEXT: Final = f"CASE WHEN (SELECT concat({_SET})) IS NOT NULL THEN pg_get_viewdef(view) END"

QUERIES: Final = f"""WITH locked AS MATERIALIZED (SELECT relation FROM pg_locks WHERE mode = 'AccessExclusiveLock'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND relation IS NOT NULL)
    SELECT view::text, {as_bytes(_TEXT)} FROM unnest($1::text::oid[]) AS wanted (view)
    WHERE view NOT IN (TABLE locked) AND view NOT IN (SELECT ev_class FROM pg_rewrite r JOIN pg_depend ON objid = r.oid
        WHERE classid = 'pg_rewrite'::regclass AND refobjid IN (TABLE locked))"""


def missing(catalog: Catalog) -> list[int]:
    """The views over the owner's relations whose text the catalog lacks."""
    found = (catalog.relations.get(oid) for oid in catalog.marked("source") - catalog.defined.views.keys())
    views = (view for view in found if view and view.kind in "vm" and not view.temporary)
    return sorted(view.oid for view in views if any(not table.is_system for table in catalog.linked("source", view)))


def without_outdated(before: Catalog, after: Catalog) -> Catalog:
    """A text spells the names of all that the view uses."""
    if after is before or not after.defined.views:
        return after
    changed = {oid: (before.entry(oid), after.entry(oid)) for oid in before.differs_at(after)}
    renamed = {oid for oid, (old, new) in changed.items() if _names(old) != _names(new)}
    # No link says which views use a type, an enum's label or an operator.
    alters_type = any(old.type and new.type for old, new in changed.values())
    loses_object = not set(before.entry(REST).objects) <= set(after.entry(REST).objects)
    if alters_type or loses_object or before.defined.operators != after.defined.operators:
        return after.changed({}, {"views": {}})
    kept = {
        oid: text
        for oid, text in after.defined.views.items()
        if oid not in changed and renamed.isdisjoint(link[2] for link in after.entry(oid).links)
    }
    return after.changed({}, {"views": kept})


def _names(entry: Entry) -> object:
    relation, function = entry.relation, entry.function
    return relation and (relation.full_name, relation.column_names), function and (function.schema, function.name)
