"""Leaves tables that are not in an agent's policy, and the gate's own traces, out of the catalogs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Final

from sqlgate.admission.builtins import SECRET_COLUMNS, SETTING_MASKS, SPATIAL_LISTS
from sqlgate.admission.pins import in_ascii
from sqlgate.admission.privacy.guard import Condition, Guard
from sqlgate.admission.verdict import RESERVED_PREFIX
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.sql.grammar import quote_name, quote_text

# Columns that hold a relation's OID: these in any catalog, and those in one.
_OID_COLUMNS: Final = frozenset(
    {"relid", "attrelid", "adrelid", "indrelid", "conrelid", "confrelid", "tgrelid", "tgconstrrelid"}
    | {"ev_class", "inhrelid", "inhparent", "seqrelid", "polrelid", "stxrelid", "partrelid", "ftrelid"}
    | {"prrelid", "srrelid", "relation", "indexrelid", "conindid"}
)
_OWN_OID_COLUMNS: Final = {
    "pg_class": ("oid",),
    "pg_type": ("oid",),
    "pg_description": ("objoid",),
    "pg_seclabel": ("objoid",),
    "pg_depend": ("objid", "refobjid"),
}
_NAME_COLUMNS: Final = (
    *(("schemaname", name) for name in ("tablename", "viewname", "matviewname", "sequencename", "indexname")),
    *((f"{kind}_schema", f"{kind}_name") for kind in ("table", "view", "sequence", "object", "foreign_table")),
    ("event_object_schema", "event_object_table"),
)
# The parts of a relation that have an OID, and so a comment, of their own.
_PARTS: Final = (
    *(("pg_constraint", "conrelid"), ("pg_constraint", "confrelid"), ("pg_trigger", "tgrelid")),
    *(("pg_rewrite", "ev_class"), ("pg_policy", "polrelid"), ("pg_statistic_ext", "stxrelid")),
)
_STATISTICS: Final = ("pg_stats", "pg_stats_ext", "pg_stats_ext_exprs")
_SPATIAL_TYPES: Final = ("geometry", "geography", "raster")
# Qualified, since the agent's search path can put other operators before the built-in ones.
_EQUALS, _DIFFERS = "OPERATOR(pg_catalog.=)", "OPERATOR(pg_catalog.<>)"


def _listed(oids: Collection[int]) -> str:
    return f"'{{{','.join(map(str, sorted(oids)))}}}'::pg_catalog.oid[]"


def _not_among(schema: str, name: str, query: str) -> Condition:
    return Condition(("((", f".{schema}, ", f".{name}) {_EQUALS} ANY ({query})) IS NOT TRUE"))


def _names_of(oids: Collection[int]) -> str:
    return (
        "SELECT n.nspname, c.relname FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n"
        f" ON n.oid {_EQUALS} c.relnamespace WHERE c.oid {_EQUALS} ANY ({_listed(oids)})"
    )


def catalog_guard(
    catalog: Catalog, relation: Relation, hidden: Collection[int], guarded: Callable[[], Collection[int]]
) -> Guard:
    """`hidden` holds the OIDs of relations and their row types; `guarded`, of masked or filtered ones."""
    guard, columns = Guard(relation), relation.column_names
    # The column itself is never named, so no condition can reach it, and the role needs no right to it.
    for secret in (each for each in relation.columns if each.name in SECRET_COLUMNS.get(relation.name, ())):
        kind = catalog.types[secret.type]
        guard.masks[secret.name] = f"NULL::{quote_name(kind.schema, kind.name)}"
    if relation.name == "pg_settings":
        guard.masks = dict(SETTING_MASKS)
    elif relation.name in ("pg_prepared_statements", "pg_cursors"):
        guard.conditions.append(Condition(("NOT pg_catalog.starts_with(", f".name, '{RESERVED_PREFIX}')")))
    # Even a count of distinct values, or of the rows that an index returned, says something about
    # rows and values that the agent may not see.
    unseen = [*hidden, *guarded()] if relation.name in _STATISTICS or "relid" in columns else hidden
    if not unseen:
        return guard
    oids = _listed(unseen)
    for column in columns:
        if column in _OID_COLUMNS or column in _OWN_OID_COLUMNS.get(relation.name, ()):
            guard.conditions.append(Condition(("(", f".{column} {_DIFFERS} ALL ({oids})) IS NOT FALSE")))
    if relation.name == "pg_description":
        parts = (f"SELECT p.oid FROM pg_catalog.{c} p WHERE p.{key} {_EQUALS} ANY (h.oids)" for c, key in _PARTS)
        of_hidden = f"SELECT p.oid FROM (SELECT {oids}) AS h (oids), LATERAL ({' UNION ALL '.join(parts)}) p"
        guard.conditions.append(Condition(("(", f".objoid {_EQUALS} ANY ({of_hidden})) IS NOT TRUE")))
    names = _names_of(unseen)
    guard.conditions += [_not_among(*pair, names) for pair in _NAME_COLUMNS if {*pair} <= {*columns}]
    if relation.name.endswith(("udt_privileges", "udt_grants")):
        guard.conditions.append(_not_among("udt_schema", "udt_name", names))
    if "constraint_name" in columns:
        # A name stays if a constraint that the agent may see has it too.
        constraints = (
            "SELECT n.nspname, k.conname FROM pg_catalog.pg_constraint k"
            f" JOIN pg_catalog.pg_namespace n ON n.oid {_EQUALS} k.connamespace GROUP BY 1, 2"
            f" HAVING pg_catalog.bool_and(k.conrelid {_EQUALS} ANY ({oids}) OR k.confrelid {_EQUALS} ANY ({oids}))"
        )
        guard.conditions.append(_not_among("constraint_schema", "constraint_name", constraints))
    return guard


def lists_tables(relation: Relation) -> bool:
    """Whether it is one of PostGIS's views of the catalog."""
    return relation.kind == "v" and {*SPATIAL_LISTS.get(relation.name, [""])} <= {*relation.column_names}


def without_hidden(own: Guard, catalog: Catalog, hidden: Collection[int], guards: Mapping[int, Guard]) -> Guard:
    """Adds to the guard of such a view. A raster's row has its extent, so a masked column's goes too."""
    schema, table, column = SPATIAL_LISTS[own.relation.name]
    conditions = [_not_among(schema, table, _names_of(hidden))] if hidden else []
    is_raster = own.relation.name.startswith("raster")
    for guard in guards.values():
        spatial = (c.name for c in guard.relation.columns if catalog.base_type(c.type).name in _SPATIAL_TYPES)
        for name in spatial:
            if name in guard.unlisted or (is_raster and (name in guard.masks or guard.conditions)):
                parts = (guard.relation.schema, guard.relation.name, name)
                row = ", ".join(in_ascii(quote_text(part), catalog) for part in parts)
                conditions.append(
                    Condition(("NOT ((", f".{schema}, ", f".{table}, ", f".{column}) {_EQUALS} ({row}))"))
                )
    return replace(own, conditions=[*own.conditions, *conditions])
