"""The conditions that are safe to test on rows that the agent may not see.

A failing condition can quote the row, so some are kept behind the row filter by a fence or a CASE.
That would cost every index, so the comparisons that cannot fail are repeated in front.
"""

from collections.abc import Callable, Iterator
from typing import Final

from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.rewrite import Span
from sqlgate.sql.source import Source

Pieces = list[str | Span]
ColumnFinder = Callable[[list[str]], str | None]
"""From a column reference to the SQL for it, if it is one whose comparisons cannot fail."""

COMPARISONS: Final = frozenset({"=", "<>", "<", ">", "<=", ">="})
_CONSTANTS: Final = frozenset({"SCONST", "ICONST", "FCONST", "PARAM", "TRUE_P", "FALSE_P"})
_CASTS: Final = frozenset(
    {"int2", "int4", "int8", "text", "varchar", "uuid", "date", "timestamp", "timestamptz", "bool"}
)


def conjuncts(condition: Node | None) -> Iterator[Node]:
    if condition and condition.get("BoolExpr", {}).get("boolop") == "AND_EXPR":
        for argument in condition["BoolExpr"]["args"]:
            yield from conjuncts(argument)
    elif condition:
        yield condition


def safe_copies(condition: Node | None, source: Source, own: ColumnFinder, other: ColumnFinder) -> Pieces:
    """` AND ...` for each conjunct that compares an `own` column with constants or an `other` column."""

    def operand(node: Node) -> Pieces | None:
        if "ColumnRef" in node:
            column = other(strings(node["ColumnRef"]["fields"]))
            return [column] if column else None
        return _constant(node, source)

    pieces: Pieces = []
    for test in (conjunct["A_Expr"] for conjunct in conjuncts(condition) if "A_Expr" in conjunct):
        kind, name = test["kind"], ".".join(strings(test["name"]))
        left, right = test.get("lexpr", {}), test.get("rexpr", {})
        column = own(strings(left["ColumnRef"]["fields"])) if "ColumnRef" in left else None
        if kind == "AEXPR_OP" and name in COMPARISONS and not column and "ColumnRef" in right:
            if (column := own(strings(right["ColumnRef"]["fields"]))) and (value := operand(left)):
                pieces += [" AND ", *value, f" {name} {column}"]
            continue
        operands = [operand(item) for item in right.get("List", {}).get("items", [right])]
        values = [value for value in operands if value]
        if not column or len(values) < len(operands):
            continue
        if kind == "AEXPR_OP" and name in COMPARISONS:
            pieces += [f" AND {column} {name} ", *values[0]]
        elif kind == "AEXPR_OP_ANY" and name == "=":
            pieces += [f" AND {column} = ANY (", *values[0], ")"]
        elif kind == "AEXPR_IN" and name == "=":
            pieces += [f" AND {column} IN (", *[piece for value in values for piece in (", ", *value)][1:], ")"]
        elif kind == "AEXPR_BETWEEN":
            pieces += [f" AND {column} BETWEEN ", *values[0], " AND ", *values[1]]
    return pieces


def is_constant(node: Node) -> bool:
    """A constant or a parameter, perhaps under one of the casts that drivers add."""
    if cast := node.get("TypeCast"):
        *schema, name = strings(cast["typeName"]["names"])
        if name not in _CASTS or schema not in ([], ["pg_catalog"]) or "typmods" in cast["typeName"]:
            return False
        node = cast["arg"]
    if "A_ArrayExpr" in node:
        return all(each.keys() & {"A_Const", "ParamRef"} for each in node["A_ArrayExpr"].get("elements", ()))
    return "A_Const" in node or "ParamRef" in node


def _constant(node: Node, source: Source) -> Pieces | None:
    cast = node.get("TypeCast")
    leaf = next(iter((cast["arg"] if cast else node).values())) if is_constant(node) else {}
    if leaf.get("location", -1) < 0 or source.name(index := source.at(leaf["location"])) not in _CONSTANTS:
        return None
    pieces: Pieces = [source.span(index, index + 1)]
    if cast:
        target = cast["typeName"]
        pieces.append(f"::pg_catalog.{strings(target['names'])[-1]}" + "[]" * ("arrayBounds" in target))
    return pieces
