"""The conditions that are safe to test on rows that the agent may not see.

A failing condition can quote the row, so some are kept behind the row filter by a fence or a CASE.
That would cost every index, so the comparisons that cannot fail are repeated in front.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Final

from sqlgate.sql.conversions import INT8, conversions, converting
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


def safe_copies(
    condition: Node | None,
    source: Source,
    own: ColumnFinder,
    other: ColumnFinder,
    types: Mapping[str, int],
    *,
    is_where: bool = True,
) -> Pieces:
    """` AND ...` for each conjunct that compares an `own` column, of these `types`, with constants or an `other`."""
    copies, converted = [], list[str]()
    for test in (conjunct["A_Expr"] for conjunct in conjuncts(condition) if "A_Expr" in conjunct):
        if copy := _copy(test, source, own, other):
            copies.append(copy)
            columns = [strings(each["ColumnRef"]["fields"]) for each in operands_of(test) if "ColumnRef" in each]
            column_type = types[next(filter(own, columns))[-1]]
            converted += conversions(test, list(filter(is_constant, operands_of(test))), column_type)
    if converted and not is_where:  # an outer join tests nothing first, but a lone comparison tells of no row
        return copies[0]
    return [*chain.from_iterable(copies), converting(converted)] if copies else []


def equated_references(conjunct: Node) -> Iterator[tuple[list[str], list[str]]]:
    """The two sides of `a.x = b.y`, in both orders."""
    test = conjunct.get("A_Expr", {})
    left, right = (strings(test.get(side, {}).get("ColumnRef", {}).get("fields", [])) for side in ("lexpr", "rexpr"))
    if left and right and "*" not in left + right and (test["kind"], strings(test["name"])) == ("AEXPR_OP", ["="]):
        yield from ((left, right), (right, left))


def safe_equality(column: str, other: str, column_type: int) -> str:
    """It cannot fail on the column's value, whatever the other side's type."""
    if column_type == INT8:
        other = f"({other} OPERATOR(pg_catalog.+) 0)"  # no OID, to which the column might fail to be converted
    return f"{column} OPERATOR(pg_catalog.=) {other}"


def operands_of(test: Node) -> list[Node]:
    return [test["lexpr"], *test["rexpr"].get("List", {}).get("items", [test["rexpr"]])]


def _copy(test: Node, source: Source, own: ColumnFinder, other: ColumnFinder) -> Pieces:
    def operand(node: Node) -> Pieces | None:
        if "ColumnRef" in node:
            column = other(strings(node["ColumnRef"]["fields"]))
            return [column] if column else None
        return _constant(node, source)

    kind, name = test["kind"], ".".join(strings(test["name"]))
    left, right = test.get("lexpr", {}), test.get("rexpr", {})
    column = own(strings(left["ColumnRef"]["fields"])) if "ColumnRef" in left else None
    if kind == "AEXPR_OP" and name in COMPARISONS and not column and "ColumnRef" in right:
        column, value = own(strings(right["ColumnRef"]["fields"])), operand(left)
        return [" AND ", *value, f" {name} {column}"] if column and value else []
    operands = [operand(item) for item in right.get("List", {}).get("items", [right])]
    values = [value for value in operands if value]
    if not column or len(values) < len(operands):
        return []
    if kind == "AEXPR_OP" and name in COMPARISONS:
        return [f" AND {column} {name} ", *values[0]]
    if kind == "AEXPR_OP_ANY" and name == "=":
        return [f" AND {column} = ANY (", *values[0], ")"]
    if kind == "AEXPR_IN" and name == "=":
        return [f" AND {column} IN (", *[piece for value in values for piece in (", ", *value)][1:], ")"]
    return [f" AND {column} BETWEEN ", *values[0], " AND ", *values[1]] if kind == "AEXPR_BETWEEN" else []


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
