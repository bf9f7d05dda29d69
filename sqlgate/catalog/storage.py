"""Storage whose tuples are not this backend's rows, so that its counters say nothing true about a change."""

from sqlgate.catalog.model import Catalog, Relation


def uncounted(catalog: Catalog, relation: Relation) -> str | None:
    """What the relation is, if no write to it can be counted."""
    if relation.kind == "f":
        return "foreign table"
    if catalog.is_marked("distributed", relation.oid):
        return "distributed table"
    if catalog.is_marked("raw_storage", relation.oid):
        return "compressed chunk or shard"
    return f"{relation.access_method} table" if relation.access_method else None


def has_rows_elsewhere(catalog: Catalog, relation: Relation) -> bool:
    """A chunk that has been compressed counts its own tuples truly, but they are not all of its rows."""
    return bool(uncounted(catalog, relation) or catalog.linked("stored_in", relation))


def may_have_uncounted(catalog: Catalog) -> bool:
    """Whether a table can be written to without moving any counter, other than a foreign one."""
    return catalog.defined.has_citus or catalog.defined.has_table_access_methods
