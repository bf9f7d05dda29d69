"""Whether ALTER COLUMN ... TYPE is sure to keep every value. A value that does not fit fails it, and loses nothing."""

import re
from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.model import FIRST_USER_OID, Catalog, Column, Relation, SearchPath, Type
from sqlgate.sql.constants import Constants
from sqlgate.sql.facts import Name
from sqlgate.sql.grammar import Node, quote_name, strings
from sqlgate.sql.source import nodes

_INTEGERS: Final = {"int2", "int4", "int8"}
_WIDER: Final = {
    **{name: {*_INTEGERS, "numeric"} for name in _INTEGERS},
    "float4": {"float8"},
    "json": {"jsonb"},
    "date": {"timestamp", "timestamptz"},
    "timestamp": {"timestamptz"},
}
# Not the numbers: a postcode or an account number would lose its leading zeros.
_PARSED_EXACTLY: Final = {"bool", "uuid", "json", "jsonb", "timestamptz", "inet"}
_PRINTED_INEXACTLY: Final = {"float4", "float8", "money"}  # by the session's settings
_TEXTS: Final = ("text", "varchar", "citext", "json")
# A colon for each key, once the strings and all else are taken out.
_KEYS: Final = r"""pg_catalog.regexp_replace({}::pg_catalog.text, E'"([^"\\\\]|\\\\.)*"|[^:"]+', '', 'g')"""
_TEXT: Final = "v::pg_catalog.text"
_REPEATS_A_KEY: Final = f"pg_catalog.textne({_KEYS.format('v')}, {_KEYS.format(f'{_TEXT}::pg_catalog.jsonb')})"


def keeps_values(catalog: Catalog, path: SearchPath, column: Column, definition: Node, constants: Constants) -> bool:
    """But for those in `changed_rows`. `definition` is the ColumnDef, with the new type and any USING expression."""
    steps, using = [definition["typeName"]], definition.get("raw_default")
    while using and "TypeCast" in using:
        steps.insert(0, using["TypeCast"]["typeName"])
        using = using["TypeCast"]["arg"]
    if using and strings(using.get("ColumnRef", {}).get("fields", []))[-1:] != [column.name]:
        return False
    source, declared = catalog.base_type(column.type), re.match(r"numeric\(\d+,(\d+)\)", column.definition)
    scale = 0 if source.name in _INTEGERS else int(declared[1]) if declared else None
    for step in steps:
        target, modifiers = catalog.type(Name.of(strings(step["names"])), path), step.get("typmods", [])
        if target is None:
            return True  # the server will say so
        if target.base:  # a domain, whose own modifiers may round or cut
            return target.oid == column.type and len(steps) == 1
        if modifiers and target.name == "numeric":
            wanted = constants.text(modifiers[1]) or "" if len(modifiers) > 1 else "0"
            if scale is None or not wanted.isdecimal() or int(wanted) < scale:
                return False
        # A cast cuts a string that is too long, where the column's own limit refuses it.
        elif modifiers and (target.category != "S" or step is not steps[-1]):
            return False
        if not _converts(source, target):
            return False
        source = target
    return True


def changed_rows(
    permissions: Permissions, path: SearchPath, table: Relation, column: Column, definition: Node, constants: Constants
) -> str:
    """A SQL condition for the rows that a change which `keeps_values` alters all the same. Empty if there can be none.

    jsonb keeps only the last of a repeated key, and a length limit cuts trailing spaces where it refuses other text.
    """
    catalog, written = permissions.catalog, definition["typeName"]
    source, target = catalog.base_type(column.type), catalog.type(Name.of(strings(written["names"])), path)
    if target is None or source.name.removeprefix("_") not in _TEXTS:
        return ""
    limit = next((constants.text(each) or "" for each in written.get("typmods", ())), "")
    declared = re.match(r"(?:character varying|varchar)\((\d+)\)", column.definition)
    if any(strings(each["names"])[-1] == "jsonb" for each in nodes(definition, "typeName")):
        test = _REPEATS_A_KEY
    elif target.name == "bpchar":  # its padding cannot be told from the value's own spaces
        test = f"pg_catalog.textlike({_TEXT}, '% ')"
    elif target.name == "varchar" and limit.isdecimal() and not (declared and int(declared[1]) <= int(limit)):
        test = f"pg_catalog.int4gt(pg_catalog.length({_TEXT}), {int(limit)})"
    else:
        return ""
    # The test can fail on a value, and quote it.
    guards = filter(None, (permissions.guards.get(each.oid) for each in catalog.reachable(table, "parent", "child")))
    is_hidden = any(column.name in guard.masks or guard.conditions or guard.fenced for guard in guards)
    if is_hidden or ("arrayBounds" in written) != (source.category == "A"):
        return "true"
    return f"EXISTS (SELECT 1 FROM pg_catalog.unnest(ARRAY[{quote_name(column.name)}]) AS elements (v) WHERE {test})"


def _converts(source: Type, target: Type) -> bool:
    name = source.name.removeprefix("_")  # an array goes by its elements
    if name == target.name:
        return True
    if target.name in ("text", "varchar", "bpchar", "citext"):
        return name not in _PRINTED_INEXACTLY
    if source.category in "SE" and target.category == "E":
        return True
    wider = _PARSED_EXACTLY if source.category in "SE" else _WIDER.get(name, ())
    return target.oid < FIRST_USER_OID and target.name in wider
