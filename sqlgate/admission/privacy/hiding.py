"""Leaves tables that are not in an agent's policy, and the gate's own traces, out of the catalogs."""

from collections.abc import Callable, Collection
from typing import Final

from sqlgate.admission.builtins import SECRET_COLUMNS, SECRET_SETTINGS
from sqlgate.admission.privacy.guard import Condition, Guard
from sqlgate.admission.verdict import RESERVED_PREFIX
from sqlgate.catalog.model import Relation
from sqlgate.sql.grammar import quote_text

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
_BLANKED: Final = {"pg_stat_activity": "query", "pg_roles": "rolconfig", "pg_user": "useconfig"}
_STATISTICS: Final = ("pg_stats", "pg_stats_ext", "pg_stats_ext_exprs")
_SETTING_VALUES: Final = ("setting", "boot_val", "reset_val")
# Qualified, since the agent's search path can put other operators before the built-in ones.
_EQUALS, _DIFFERS = "OPERATOR(pg_catalog.=)", "OPERATOR(pg_catalog.<>)"


def _listed(oids: Collection[int]) -> str:
    return f"'{{{','.join(map(str, sorted(oids)))}}}'::pg_catalog.oid[]"


def _not_among(schema: str, name: str, query: str) -> Condition:
    return Condition(("((", f".{schema}, ", f".{name}) {_EQUALS} ANY ({query})) IS NOT TRUE"))


def catalog_guard(relation: Relation, hidden: Collection[int], guarded: Callable[[], Collection[int]]) -> Guard:
    """`hidden` holds the OIDs of relations and their row types; `guarded`, of masked or filtered ones."""
    guard, columns = Guard(relation), relation.column_names
    guard.denied = set(SECRET_COLUMNS.get(relation.name, ())).intersection(columns)
    for column in guard.denied:
        guard.masks[column] = "NULL"
    if column := _BLANKED.get(relation.name, ""):
        guard.masks[column] = f"CASE WHEN false THEN {column} END"
    elif relation.name == "pg_settings":
        secret = quote_text(SECRET_SETTINGS)
        guard.masks = {
            name: f"CASE WHEN name OPERATOR(pg_catalog.!~) {secret} THEN {name} END" for name in _SETTING_VALUES
        }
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
    names = (
        "SELECT n.nspname, c.relname FROM pg_catalog.pg_class c"
        f" JOIN pg_catalog.pg_namespace n ON n.oid {_EQUALS} c.relnamespace WHERE c.oid {_EQUALS} ANY ({oids})"
    )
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
