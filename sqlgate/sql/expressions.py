"""Follows values through expressions, to each place where they decide an answer.

An expression that it does not know is taken to be computed from all of its parts.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any, Final, Literal, NamedTuple

from sqlgate.sql.constants import Constants
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.leakproof import conjuncts
from sqlgate.sql.origins import (
    NOTHING,
    Compared,
    Given,
    Names,
    Row,
    Value,
    branches,
    computed,
    null_tested,
    packed,
    stored_in,
    union,
    unpacked_part,
)
from sqlgate.sql.resolution import SYSTEM_COLUMNS
from sqlgate.sql.transforms import DROP_NULLS, OF_SYNTAX, STARTS_AT, Transform, transform_of

_LONGEST_MASK: Final = 32
_STATEMENTS: Final = frozenset({"SelectStmt", "InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt"})
_EQUALITIES: Final = frozenset({"OP", "OP_ANY", "OP_ALL", "DISTINCT", "NOT_DISTINCT", "IN"})
_TESTS: Final = re.compile(r"[<>=]=?|<>|!?~~?\*?|\^@|@[>@?]|<@|&&|\?[|&]?")
_KEEP_THE_VALUE: Final = frozenset({"text", "varchar", "citext", "int4", "int8", "uuid", "bytea"})
_PASS_ON: Final = frozenset({"unnest", "array_agg", "any_value", "lag", "lead", "first_value", "last_value"})
_SUMMARIES: Final = frozenset(
    {"sum", "avg", "every", "corr", "variance", "mode", "range_agg", "range_intersect_agg"}
    | {"bool_and", "bool_or", "bit_and", "bit_or", "bit_xor"}
)
_STATISTICS: Final = ("stddev", "var_pop", "var_samp", "covar_", "regr_")

Purpose = Literal["filter", "join", "sort", "group", "combine", "aggregate", "test", "compute", "cut", "default"]


class Decision(NamedTuple):
    purpose: Purpose
    value: Value
    beside: Sequence[Value] = ()
    """The values that already tell the rows apart."""


class Expressions(ABC):
    def __init__(self, constants: Constants, ignored: Container[int] = ()) -> None:
        """`ignored` has the ids of expressions that are not followed."""
        self._constants, self._ignored = constants, ignored
        self.decisions: list[Decision] = []
        self.tests: list[Decision] = []
        """Comparisons and computations. They are believed even where only selected, as they do not look masked."""
        self.equal: list[Compared] = []
        """What conditions require to be equal."""

    @abstractmethod
    def _query(self, kind: str, node: Node, outer: Names) -> Row:
        """The result of a statement."""

    def _subquery(self, wrapped: Node, outer: Names) -> Row:
        ((kind, node),) = wrapped.items()
        return self._query(kind, node, outer)

    def _decide_together(self, purpose: Purpose, values: list[Value]) -> None:
        self.decisions += [Decision(purpose, value, values) for value in values]

    def _sort(self, keys: list[Value], beside: list[Value]) -> None:
        self.decisions += [Decision("sort", key, beside + keys[:position]) for position, key in enumerate(keys)]

    def _condition(self, purpose: Purpose, node: Node | None, names: Names) -> None:
        for conjunct in conjuncts(node):
            value = self._value(conjunct, names)
            self.decisions.append(Decision(purpose, value))
            test = conjunct.get("A_Expr", {})
            if test.get("kind") == "AEXPR_OP" and strings(test["name"]) == ["="]:
                self.equal += [origin for origin in value if isinstance(origin, Compared)]

    def _value(self, node: Any, names: Names) -> Value:
        if type(node) is list:
            return union([self._value(item, names) for item in node])
        if type(node) is not dict or id(node) in self._ignored:
            return NOTHING
        if len(node) == 1:
            ((kind, inner),) = node.items()
            if kind in ("A_Const", "ParamRef"):
                return frozenset({Given(node, id(node))})
            if kind in _STATEMENTS:
                return union(self._query(kind, inner, names).values)
            if kind[0].isupper():
                return self._expression(kind, inner, names)
        return self._value(list(node.values()), names)

    def _expression(self, kind: str, node: Node, names: Names) -> Value:
        value = self._evaluate(kind, node, names)
        if _is_test(kind, node):
            self.tests.append(Decision("test", value))
        return value

    def _evaluate(self, kind: str, node: Node, names: Names) -> Value:
        if kind == "ColumnRef":
            return _column(strings(node["fields"]), names)
        if kind == "A_Indirection" and (row := whole_row(node["arg"], names)):
            found = row.named(node["indirection"][0].get("String", {}).get("sval", ""))
            if found and len(node["indirection"]) == 1:
                return union(found)
            return self._transformed("unpack", union(found) if found else packed(union(row.values)))
        if kind == "TypeCast":
            value, target = self._value(node["arg"], names), node["typeName"]
            keeps = strings(target["names"])[-1] in _KEEP_THE_VALUE and "typmods" not in target
            if strings(target["names"])[-1] in ("varchar", "bpchar") and "typmods" in target:
                is_whole = bool(stored_in(value)) and self._number(target["typmods"][0]) >= _LONGEST_MASK
                return value if is_whole else self._cut(value, target["typmods"])
            return value if keeps else computed(value)
        if kind in ("List", "CollateClause"):
            return self._value(list(node.values()), names)
        if kind == "A_ArrayExpr":
            return packed(self._value(list(node.values()), names))
        if kind == "CoalesceExpr":
            values = [self._value(argument, names) for argument in node["args"]]
            self.tests.append(Decision("default", unpacked_part(union(values[:-1]))))
            return branches(union(values))
        if kind == "NullTest":
            if node["nulltesttype"] == "IS_NOT_NULL" and (row := whole_row(node["arg"], names)):
                return null_tested(union(row.values))  # true only if no column is NULL
            return self._null_test(node["arg"], names)
        if kind == "A_Expr" and node["kind"].removeprefix("AEXPR_") in _EQUALITIES and _is_equality(node["name"]):
            right = node["rexpr"].get("List", {}).get("items", [node["rexpr"]])
            left = self._members(node.get("lexpr", {}), names)
            return union([_compared(left, self._members(each, names)) for each in right])
        if kind == "CaseExpr":
            whens = [when["CaseWhen"] for when in node["args"]]
            tests = self._value([when["expr"] for when in whens], names)
            if "arg" in node:
                tests = _compared([self._value(node["arg"], names)], [tests])
            self.tests.append(Decision("test", tests))
            chosen = self._value([node.get("defresult"), *(when["result"] for when in whens)], names)
            return branches(chosen) | computed(frozenset(each for each in tests if not isinstance(each, Given)))
        if kind == "SubLink":
            return self._sublink(node, names)
        if kind == "FuncCall":
            return self._call(node, names)
        if kind == "JsonArrayAgg" or kind == "JsonObjectAgg":
            self._aggregate_clauses(node["constructor"], names)
            return self._transformed("pack", self._value(node["arg"], names))
        value = self._value(list(node.values()), names)
        if kind == "A_Expr" and node["kind"] != "AEXPR_NULLIF" and not _is_test(kind, node):
            return self._transformed(transform_of(strings(node["name"])[-1]), value)
        return self._transformed(OF_SYNTAX.get(kind, "keep"), value)

    def _transformed(self, transform: Transform, value: Value) -> Value:
        if transform in ("compute", "unpack", "repack"):
            self.tests.append(Decision("compute", value if transform == "compute" else unpacked_part(value)))
        return computed(packed(value, {"pack": 1, "unpack": -1}.get(transform, 0)))

    def _unnested(self, value: Value) -> Value:
        self.tests.append(Decision("compute", unpacked_part(value)))
        return packed(value, -1)

    def _cut(self, value: Value, lengths: list[Node]) -> Value:
        if stored_in(value) and not any(self._number(length) >= _LONGEST_MASK for length in lengths):
            self.tests.append(Decision("cut", value))
        return computed(value)

    def _number(self, node: Node) -> int:
        """0 unless it is a whole number."""
        number = self._constants.text(node) or "" if "A_Const" in node else ""
        return int(number) if number.isdecimal() and len(number) < 10 else 0

    def _null_test(self, argument: Node, names: Names) -> Value:
        """A whole row is tested to see whether an outer join found one."""
        return NOTHING if whole_row(argument, names) else null_tested(self._value(argument, names))

    def _members(self, node: Node, names: Names) -> list[Value]:
        return [self._value(member, names) for member in node.get("RowExpr", {}).get("args", [node])]

    def _sublink(self, node: Node, names: Names) -> Value:
        result = self._subquery(node["subselect"], names)
        if node["subLinkType"] == "EXISTS_SUBLINK":
            return NOTHING
        if "testexpr" not in node:
            return packed(union(result.values)) if node["subLinkType"] == "ARRAY_SUBLINK" else union(result.values)
        tested = self._members(node["testexpr"], names)
        if "operName" not in node or _is_equality(node["operName"]):
            return _compared(tested, result.values)
        return computed(union(tested + result.values))

    def _call(self, node: Node, names: Names) -> Value:
        name, arguments = strings(node["funcname"])[-1], node.get("args", [])
        self._aggregate_clauses(node, names)
        if name == "count" and not node.get("agg_distinct"):
            self.decisions += [Decision("aggregate", self._null_test(argument, names)) for argument in arguments]
            return NOTHING
        values = [value for argument in arguments for value in self._members(argument, names)]
        if node.get("agg_distinct"):
            self._decide_together("group", values)
        if name in ("count", "pg_typeof"):
            return NOTHING
        if "_object_agg" in name:
            self.decisions.append(Decision("group", union(values[:1])))
        if name in ("min", "max"):  # of one row's value, it is that value
            self.decisions.append(Decision("aggregate", union(values), () if "over" in node else names.grouped))
        elif name in _SUMMARIES or name.startswith(_STATISTICS):
            self.decisions.append(Decision("aggregate", union(values)))
        value, transform = union(values), transform_of(name)
        if any("RowExpr" in argument for argument in arguments):
            value = packed(value)
        if name in DROP_NULLS:
            self.tests.append(Decision("default", unpacked_part(value)))
        if name in _PASS_ON:
            return self._unnested(value) if name == "unnest" else packed(value) if transform == "pack" else value
        if transform == "cut" and stored_in(value):
            start = arguments[STARTS_AT[name] :][:1] if name in STARTS_AT else []
            if all(self._number(each) == 1 for each in start):
                return self._cut(value, arguments[1:])
            transform = "compute"
        return self._transformed(transform, value)

    def _aggregate_clauses(self, node: Node, names: Names) -> None:
        self._condition("filter", node.get("agg_filter"), names)
        self._sort([self._value(item["SortBy"]["node"], names) for item in node.get("agg_order", ())], [])
        window, seen = node.get("over"), set()
        while window:
            self._decide_together("group", [self._value(item, names) for item in window.get("partitionClause", ())])
            self._sort([self._value(item["SortBy"]["node"], names) for item in window.get("orderClause", ())], [])
            base = window.get("name") if window is node["over"] and "name" in window else window.get("refname")
            window = None if base in seen else names.windows.get(base)
            seen.add(base)


def _is_test(kind: str, node: Node) -> bool:
    if kind == "A_Expr":
        compares = node["kind"] != "AEXPR_NULLIF" and _TESTS.fullmatch(strings(node["name"])[-1])
        return bool(compares) or "BETWEEN" in node["kind"]
    return kind in ("NullTest", "BooleanTest") or (kind == "SubLink" and "testexpr" in node)


def _is_equality(operator: list[Node]) -> bool:
    return strings(operator)[-1] in ("=", "<>")


def _compared(left: list[Value], right: list[Value]) -> Value:
    if len(left) != len(right):
        return computed(union(left + right))
    # Comparisons do not nest, so that a recursive query has a limited number of them.
    nested = frozenset(each for value in left + right for each in value if isinstance(each, Compared))
    return nested | {Compared(one - nested, other - nested) for one, other in zip(left, right, strict=True)}


def whole_row(node: Node, names: Names) -> Row | None:
    parts = strings(node.get("ColumnRef", {}).get("fields", []))
    if len(parts) == 1 and not names.column(parts[0]):
        return names.item(parts[0])
    return names.item(parts[-2]) if len(parts) > 1 and parts[-1] == "*" else None


def _column(parts: list[str], names: Names) -> Value:
    row = names.item(parts[-2:][0])
    if len(parts) == 1:
        is_column = any(each.named(parts[0]) for each in names.star)
        return union(names.column(parts[0]) + ([computed(packed(union(row.values)))] if row and not is_column else []))
    if row is None or parts[-1] in SYSTEM_COLUMNS:
        return NOTHING
    return union(row.named(parts[-1]) or [computed(packed(union(row.values)))])
