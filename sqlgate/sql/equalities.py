"""Finds the conditions that test a column for equality with values that the statement itself gives."""

from collections.abc import Iterator
from typing import NamedTuple

from sqlgate.sql.constants import Constants, is_bit_string
from sqlgate.sql.facts import RelationUse
from sqlgate.sql.grammar import Node, quote_text, strings
from sqlgate.sql.leakproof import conjuncts
from sqlgate.sql.walk import from_items


class Equality(NamedTuple):
    """`=`, `IN` or `= ANY`, in a WHERE or an ON. Only AND and OR stand above it, so NULL counts as false."""

    node: Node
    reference: Node
    """The ColumnRef."""
    values: list[Node]
    """Constants and parameters, perhaps cast."""
    array: Node | None
    """In place of the values: one constant or parameter that holds them all."""
    is_required: bool
    """No row that fails it has any part in the answer."""

    @property
    def column(self) -> str:
        return strings(self.reference["fields"])[-1]


def equalities(use: RelationUse, columns: set[str]) -> Iterator[Equality]:
    """On these columns, in the statement whose FROM list or target the relation is."""
    statement = use.statement or {}
    if "colnames" in use.node.get("alias", {}) or "is_from" in statement:
        return
    items = [*statement.get("fromClause", ()), *statement.get("usingClause", ())]
    joins = list(_joins_above(use.node, items))
    if any("alias" in join for join, _ in joins):
        return
    where, is_nullable = statement.get("whereClause"), any(is_nullable for _, is_nullable in joins)
    required = set() if is_nullable else set(map(id, conjuncts(where)))
    of_upsert = statement.get("onConflictClause", {}).get("whereClause")
    for condition in (where, of_upsert, statement.get("joinCondition"), *(join.get("quals") for join, _ in joins)):
        for test in _under_and_or(condition):
            found = _as_equality(test, is_required=id(test) in required)
            qualifier = strings(found.reference["fields"])[-2:-1] if found else None
            if found and found.column in columns and qualifier in ([], [use.alias]):
                yield found


def _joins_above(relation: Node, items: list[Node]) -> Iterator[tuple[Node, bool]]:
    """Each with whether it can put a row of NULLs in the relation's place."""
    for join in (item["JoinExpr"] for item in items if "JoinExpr" in item):
        for side, keeps_other in (("larg", "JOIN_RIGHT"), ("rarg", "JOIN_LEFT")):
            if any(node is relation for _, node in from_items([join[side]])):
                yield join, join["jointype"] in (keeps_other, "JOIN_FULL")
                yield from _joins_above(relation, [join[side]])


def _under_and_or(condition: Node | None) -> Iterator[Node]:
    if condition and condition.get("BoolExpr", {}).get("boolop") in ("AND_EXPR", "OR_EXPR"):
        for argument in condition["BoolExpr"]["args"]:
            yield from _under_and_or(argument)
    elif condition:
        yield condition


def _as_equality(node: Node, *, is_required: bool) -> Equality | None:
    test = node.get("A_Expr", {})
    if "lexpr" not in test or strings(test["name"]) not in (["="], ["pg_catalog", "="]):
        return None
    left, right, array = test["lexpr"], test["rexpr"], None
    if test["kind"] == "AEXPR_OP":
        left, right = (left, right) if "ColumnRef" in left else (right, left)
        values = [right]
    elif test["kind"] == "AEXPR_IN":
        values = right["List"]["items"]
    elif test["kind"] == "AEXPR_OP_ANY":
        values = _uncast(right).get("A_ArrayExpr", {}).get("elements", [])
        array = None if values else right
    else:
        return None
    if "ColumnRef" in left and all(map(_is_given, values or [right])):
        return Equality(node, left["ColumnRef"], values, array, is_required)
    return None


def _uncast(node: Node) -> Node:
    cast = node.get("TypeCast")
    inner: Node = cast["arg"] if cast and "typmods" not in cast["typeName"] else node
    return inner


def _is_given(node: Node) -> bool:
    inner = _uncast(node)
    return "ParamRef" in inner or ("A_Const" in inner and not is_bit_string(inner))


def given(node: Node, constants: Constants) -> int | str | None:
    """Of one of an equality's values: a parameter's number, or a constant's text."""
    inner = _uncast(node)
    return int(inner["ParamRef"].get("number", 0)) if "ParamRef" in inner else constants.text(inner)


def spelt(node: Node, constants: Constants) -> tuple[str, Node | None]:
    """The SQL for such a value, and the TypeName of its cast."""
    value, cast = given(node, constants), node.get("TypeCast", {}).get("typeName")
    if isinstance(value, int):
        return f"${value}", cast
    is_string = value is not None and "sval" in _uncast(node)["A_Const"]
    return quote_text(value or "") if is_string else f"({value or 'NULL'})", cast
