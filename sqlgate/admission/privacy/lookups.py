"""Names given as text or as types: a hidden table must answer exactly as one that does not exist."""

from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.pins import Pins
from sqlgate.catalog.model import Relation, SearchPath
from sqlgate.errors import Refusal
from sqlgate.sql.constants import literal
from sqlgate.sql.facts import Facts, Name
from sqlgate.sql.grammar import Node, split_name, strings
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
    *("decimal", "dec", "character", "nchar", "char"),
)
_COLUMN_SHORTHANDS: Final = ("serial", "bigserial", "smallserial", "serial2", "serial4", "serial8")


def relation_named(permissions: Permissions, path: SearchPath, text: str) -> Relation | None:
    """None where the text is an OID, a TOAST table or no name at all."""
    if not (name := permissions.catalog.name_in(text)):
        return None
    relation = permissions.catalog.relation(name, path)
    if relation.oid in permissions.hidden if relation else name.schema != "pg_toast":
        raise Refusal("table.unknown", f'relation "{name}" does not exist', sqlstate="42P01")
    return relation


def around_subquery(function: str, start: int, facts: Facts) -> tuple[str, str]:
    """What must stand before and after a subquery that replaces this call: FROM takes a call, not a value."""
    in_from = [
        item["RangeFunction"]
        for items in facts.aliases.values()
        for item in items
        for entry in item.get("RangeFunction", {}).get("functions", ())
        if entry["List"]["items"][0].get("FuncCall", {}).get("location") == start
    ]
    if not in_from:
        return "", ""
    return "COALESCE(", ")" if in_from[0].keys() & {"alias", "ordinality", "is_rowsfrom"} else f") AS {function}"


class Lookups:
    def __init__(self, permissions: Permissions, path: SearchPath, facts: Facts, pins: Pins) -> None:
        self._permissions, self._catalog, self._path = permissions, permissions.catalog, path
        self._facts, self._pins = facts, pins
        self.edits: list[Edit] = []
        self.parameters: list[int] = []
        """Those that name a relation, to be judged at Bind."""

    def judge(self) -> None:
        facts = self._facts
        schemas: dict[Name, str] = {}
        for name, position in facts.types:
            if not (facts.schema_change and name.name in _COLUMN_SHORTHANDS):
                schemas[name] = schemas.get(name) or self._schema_of_type(name, position)
                self._pins.type(name, position, schemas[name])
        if not self._permissions.hidden:
            return  # whatever a string names may be seen
        for cast in facts.casts:
            if "arrayBounds" not in cast["typeName"]:
                self._argument(cast["arg"], is_type=strings(cast["typeName"]["names"])[-1] == "regtype")
        for call in facts.calls:
            function, arguments = call.name.name, call.arguments
            if call.name.schema not in (None, "pg_catalog"):
                continue
            if (index := _TAKE_A_RELATION.get(function)) is not None and -len(arguments) <= index < len(arguments):
                if not (function.startswith("has_") and facts.relations and self._fails_when_run(arguments[index])):
                    self._argument(arguments[index], is_type=False)
            elif function in ("to_regclass", "to_regtype") and len(arguments) == 1:
                self._nullable(function, self._pins.source, self._pins.source.at(call.position), facts)

    def _schema_of_type(self, name: Name, position: int | None) -> str:
        kind = self._catalog.type(name, self._path)
        if kind is None or kind.oid in self._permissions.hidden:
            raise Refusal("type.unknown", f'type "{name}" does not exist', sqlstate="42704", position=position)
        return self._catalog.canonical(kind.schema)

    def _argument(self, argument: Node, *, is_type: bool) -> None:
        node = argument
        while "TypeCast" in node:
            node = node["TypeCast"]["arg"]
        if "ParamRef" in node and not is_type:
            self.parameters.append(node["ParamRef"].get("number", 0))
        text = self._facts.constants.text(node) or ""
        written = self._catalog.name_in(text)
        # Under any other cast, the longer text might be cut short.
        constant = literal(argument) if written and not written.schema else None
        if not is_type:
            if (relation := relation_named(self._permissions, self._path, text)) and constant:
                self._pins.string(constant, relation.schema, relation.name)
        elif (parts := split_name(text)) and parts[-1] not in _TYPE_KEYWORDS:
            schema = self._schema_of_type(name := Name.of(parts), None)
            if constant and not self._pins.is_only_type(name, schema):
                self._pins.string(constant, schema, name.name)

    def _fails_when_run(self, argument: Node) -> bool:
        """Text is looked up only if a row gets that far, so a missing or hidden name becomes one that fails then."""
        name = self._catalog.name_in(self._facts.constants.text(argument) or "") if "A_Const" in argument else None
        relation = name and self._catalog.relation(name, self._path)
        if not name or (relation and relation.oid not in self._permissions.hidden):
            return False
        self._pins.string(argument["A_Const"], "pg_catalog", str(name))
        return True

    def _nullable(self, function: str, source: Source, first: int, facts: Facts) -> None:
        """These answer NULL for a missing name, whatever expression gives it."""
        start, end = source.span(first, source.after_group(source.after_name(first)))
        hidden = ",".join(map(str, sorted(self._permissions.hidden)))
        if not facts.schema_change:
            before, after = around_subquery(function, start, facts)
            shown = f"{function}::pg_catalog.oid OPERATOR(pg_catalog.<>) ALL ('{{{hidden}}}')"
            self.edits += [
                Edit(start, start, [f"{before}(SELECT {function} FROM (SELECT "]),
                Edit(end - 1, end, [f")) AS found WHERE {shown}){after}"]),
            ]
