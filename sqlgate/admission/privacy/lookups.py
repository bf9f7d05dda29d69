"""Names given as text or as types: a hidden table must answer exactly as one that does not exist."""

from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.model import SearchPath
from sqlgate.errors import Refusal
from sqlgate.sql.facts import Facts, Name
from sqlgate.sql.grammar import Node, constant, split_name, strings
from sqlgate.sql.rewrite import Edit
from sqlgate.sql.source import Source

# Functions that take a relation, and which argument that is.
_TAKE_A_RELATION: Final = {
    **dict.fromkeys(("has_table_privilege", "has_any_column_privilege", "has_sequence_privilege"), -2),
    "has_column_privilege": -3,
    **dict.fromkeys(
        (
            *("regclass", "currval", "row_security_active", "pg_get_serial_sequence", "pg_get_viewdef"),
            *("pg_relation_size", "pg_table_size", "pg_indexes_size", "pg_total_relation_size"),
            *("pg_relation_filenode", "pg_relation_filepath", "pg_relation_is_updatable"),
            *("pg_partition_root", "pg_partition_tree", "pg_partition_ancestors", "pg_sequence_last_value"),
            *("pg_relation_is_publishable", "pg_get_sequence_data", "pg_get_replica_identity_index"),
        ),
        0,
    ),
}
_TYPE_KEYWORDS: Final = (
    *("int", "integer", "bigint", "smallint", "real", "float", "boolean"),
    *("decimal", "dec", "character", "nchar"),
)
_COLUMN_SHORTHANDS: Final = ("serial", "bigserial", "smallserial", "serial2", "serial4", "serial8")


class Lookups:
    def __init__(self, permissions: Permissions, path: SearchPath) -> None:
        self._permissions, self._catalog, self._path = permissions, permissions.catalog, path
        self.edits: list[Edit] = []
        self.parameters: list[int] = []
        """Those that name a relation, to be judged at Bind."""
        self.depends_on_constants = False

    def judge(self, sql: bytes, facts: Facts) -> None:
        for name, position in facts.types.items():
            if name.name not in _COLUMN_SHORTHANDS:
                self._type(name, position)
        for cast in facts.casts:
            if "arrayBounds" not in cast["typeName"]:
                self._argument(cast["arg"], is_type=strings(cast["typeName"]["names"])[-1] == "regtype")
        source = None
        for call in facts.calls:
            function, arguments = call.name.name, call.arguments
            if (index := _TAKE_A_RELATION.get(function)) is not None and -len(arguments) <= index < len(arguments):
                self._argument(arguments[index], is_type=False)
            elif function in ("to_regclass", "to_regtype") and len(arguments) == 1:
                source = source or Source(sql)
                self._nullable(function, source, source.at(call.position), facts)

    def _type(self, name: Name, position: int | None) -> None:
        kind = self._catalog.type(name, self._path)
        if kind is None or kind.oid in self._permissions.hidden:
            raise Refusal("type.unknown", f'type "{name}" does not exist', sqlstate="42704", position=position)

    def _argument(self, node: Node, *, is_type: bool) -> None:
        while "TypeCast" in node:
            node = node["TypeCast"]["arg"]
        if "ParamRef" in node and not is_type:
            self.parameters.append(node["ParamRef"].get("number", 0))
        elif "A_Const" in node:
            self.depends_on_constants = True
            text = constant(node) or ""
            if not is_type:
                self.relation(text)
            elif (parts := split_name(text)) and parts[-1] not in _TYPE_KEYWORDS:
                self._type(Name.of(parts), None)

    def relation(self, text: str) -> None:
        if parts := split_name(text):
            relation = self._catalog.relation(name := Name.of(parts), self._path)
            if relation.oid in self._permissions.hidden if relation else name.schema != "pg_toast":
                raise Refusal("table.unknown", f'relation "{name}" does not exist', sqlstate="42P01")

    def _nullable(self, function: str, source: Source, first: int, facts: Facts) -> None:
        """These answer NULL for a missing name, whatever expression gives it."""
        start, end = source.span(first, source.after_group(source.after_name(first)))
        hidden = ",".join(map(str, sorted(self._permissions.hidden)))
        in_from = any(
            entry["List"]["items"][0].get("FuncCall", {}).get("location") == start
            for items in facts.aliases.values()
            for item in items
            for entry in item.get("RangeFunction", {}).get("functions", ())
        )
        if not facts.schema_change:
            before, after = ("COALESCE(", ")") if in_from else ("", "")  # FROM takes a call, not a value
            self.edits += [
                Edit(start, start, [f"{before}(SELECT {function} FROM (SELECT "]),
                Edit(end - 1, end, [f")) AS found WHERE {function}::pg_catalog.oid <> ALL ('{{{hidden}}}')){after}"]),
            ]
