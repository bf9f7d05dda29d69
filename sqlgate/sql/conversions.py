"""Has a comparison's parameters converted before any row is read.

A generic plan converts a parameter only when a row gets as far as that comparison. So the error of
`note = 'a guess' AND id = $1::int` would tell that a hidden row has that note. A condition that names no column is
tested once, first, and so the same conversions are repeated in one.
"""

from collections.abc import Iterator, Sequence
from typing import Final

from sqlgate.sql.grammar import Node, strings

INT8: Final = 20
_OUT_OF_RANGE: Final = "(-1)::pg_catalog.int8"  # as an OID, to which a parameter of that type would convert the column
_HAVE_WIDER_TYPES: Final = {21: "int2", 23: "int4", 1082: "date", 1114: "timestamp", 1184: "timestamptz"}


def conversions(test: Node, fixed: Sequence[Node], column_type: int) -> Iterator[str]:
    """Expressions that fail if the comparison could. `fixed` are its constants and parameters."""
    takes_array = test["kind"] in ("AEXPR_OP_ANY", "AEXPR_OP_ALL")
    values = [value for operand in fixed for value in _values(operand)]
    parameters = [value for value in values if value.startswith("$")]
    yield from (value for value in parameters if "::" in value and not value.endswith((".text", ".varchar")))
    if not parameters:
        return
    if takes_array and not any("A_ArrayExpr" in _uncast(operand) for operand in fixed):
        if column_type == INT8:
            yield f"pg_catalog.array_prepend({_OUT_OF_RANGE}, {parameters[0]})"
    elif column_type == INT8:
        yield f"ARRAY[{_OUT_OF_RANGE}, {', '.join(values)}]"
    elif column_type in _HAVE_WIDER_TYPES and len(values) > 1 and "BETWEEN" not in test["kind"]:
        yield f"ARRAY[NULL::pg_catalog.{_HAVE_WIDER_TYPES[column_type]}, {', '.join(values)}]"  # a list gets one type


def converting(expressions: Sequence[str]) -> str:
    """What to add to a WHERE. It is always true."""
    tests = (f" AND pg_catalog.num_nulls({expression}) IS NOT NULL " for expression in dict.fromkeys(expressions))
    return "".join(tests)


def _uncast(operand: Node) -> Node:
    inner: Node = operand.get("TypeCast", {}).get("arg", operand)
    return inner


def _values(operand: Node) -> Iterator[str]:
    """Each parameter with its cast, and a NULL for each constant that a cast gives a type."""
    inner, target = _uncast(operand), operand.get("TypeCast", {}).get("typeName")
    is_list = "A_ArrayExpr" in inner
    cast = f"::pg_catalog.{strings(target['names'])[-1]}" if target else ""
    cast += "[]" * bool(target and "arrayBounds" in target and not is_list)
    for value in inner["A_ArrayExpr"].get("elements", ()) if is_list else [inner]:
        if "ParamRef" in value:
            yield f"${value['ParamRef'].get('number', 0)}{cast}"
        elif cast:
            yield f"NULL{cast}"
