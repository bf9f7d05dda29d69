"""Whether ALTER COLUMN ... TYPE is sure to keep every value. A value that does not fit fails it, and loses nothing."""

import re
from typing import Final

from sqlgate.catalog.model import Catalog, Column
from sqlgate.sql.constants import Constants
from sqlgate.sql.grammar import Node, strings

_INTEGERS: Final = {"int2", "int4", "int8"}
_WIDER: Final = {
    **{name: {*_INTEGERS, "numeric"} for name in _INTEGERS},
    "float4": {"float8"},
    "json": {"jsonb"},
    "date": {"timestamp", "timestamptz"},
    "timestamp": {"timestamptz"},
    "timestamptz": {"timestamp"},
}
_ROUND_THEIR_INPUT: Final = {"name", "char", "date", "time", "float4", "float8", "money"}


def keeps_values(catalog: Catalog, column: Column, definition: Node, constants: Constants) -> bool:
    """`definition` is the ColumnDef, with the new type and any USING expression."""
    wanted, using = definition["typeName"], definition.get("raw_default")
    target, modifiers = strings(wanted["names"])[-1], wanted.get("typmods", [])
    while using and "TypeCast" in using:
        cast, using = using["TypeCast"]["typeName"], using["TypeCast"]["arg"]
        name = strings(cast["names"])[-1]
        # An explicit cast cuts a string that is too long, where the column's own limit would refuse it.
        if name not in (target, "text") or ("typmods" in cast and name != "numeric") or name == "bpchar":
            return False
        modifiers = cast.get("typmods", modifiers)
    if using and strings(using.get("ColumnRef", {}).get("fields", []))[-1:] != [column.name]:
        return False
    source = catalog.base_type(column.type)
    name = source.name.removeprefix("_")
    if target in ("text", "varchar", "bpchar"):
        return True
    if modifiers:
        scale = constants.text(modifiers[1]) or "" if len(modifiers) > 1 else "0"
        old = re.match(r"numeric\(\d+,(\d+)\)", column.definition)
        is_exact = target == "numeric" and scale.isdecimal()
        return is_exact and (name in _INTEGERS or (old is not None and int(scale) >= int(old[1])))
    is_parsed = source.category in "SE" and target not in _ROUND_THEIR_INPUT
    return is_parsed or target == name or target in _WIDER.get(name, ())
