"""Follows values through a statement, to each place where they decide its answer or are stored.

It reads Postgres's own tree, so it serves every statement. An expression that it does not know is taken to be
computed from all of its parts.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Final, Literal, NamedTuple

from sqlgate.sql.constants import Constants
from sqlgate.sql.grammar import Node, strings, too_complex
from sqlgate.sql.leakproof import conjuncts
from sqlgate.sql.origins import (
    NOTHING,
    Compared,
    Given,
    Names,
    Row,
    Stored,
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
from sqlgate.sql.walk import returned

_MAX_QUERIES: Final = 5_000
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


class Assignment(NamedTuple):
    use: int
    column: str
    value: Value
    overwrites: bool


class Lineage:
    def __init__(self, tree: Node, columns: Mapping[int, Sequence[str]], constants: Constants) -> None:
        """`columns` has those of each relation, by the id of its RangeVar."""
        self._columns, self._constants = columns, constants
        self._queries = 0
        self.decisions: list[Decision] = []
        self.tests: list[Decision] = []
        """Comparisons and computations. They are believed even where only selected, as they do not look masked."""
        self.assignments: list[Assignment] = []
        self.equal: list[Compared] = []
        """What conditions require to be equal."""
        self.fills: dict[Compared, set[Stored]] = {}
        """For those of an outer join: the columns of the side that is NULL where they do not hold."""
        self.result = self._value(tree, Names())
        """What the statement returns, or fills a new table with."""

    def _query(self, kind: str, node: Node, outer: Names) -> Row:
        self._queries += 1
        if self._queries > _MAX_QUERIES:
            raise too_complex()
        outer = self._with(node.get("withClause", {}), outer)
        return self._select(node, outer) if kind == "SelectStmt" else self._write(kind, node, outer)

    def _subquery(self, wrapped: Node, outer: Names) -> Row:
        ((kind, node),) = wrapped.items()
        return self._query(kind, node, outer)

    def _with(self, clause: Node, outer: Names) -> Names:
        names = Names(outer) if clause else outer
        ctes = [entry["CommonTableExpr"] for entry in clause.get("ctes", ())]
        while True:  # a recursive query is followed until its values have no new origin
            before, marks = dict(names.ctes), (len(self.decisions), len(self.assignments))
            for cte in ctes:
                result = self._subquery(cte["ctequery"], names)
                names.ctes[cte["ctename"]] = result.renamed(cte["ctename"], strings(cte.get("aliascolnames", [])))
            if not clause.get("recursive") or names.ctes == before:
                return names
            del self.decisions[marks[0] :], self.assignments[marks[1] :]

    def _select(self, node: Node, outer: Names) -> Row:
        names = Names(outer, windows={w["WindowDef"]["name"]: w["WindowDef"] for w in node.get("windowClause", ())})
        if "larg" in node:
            result = self._set_operation(node, outer)
        elif "valuesLists" in node:
            rows = [
                self._outputs([{"val": each} for each in row["List"]["items"]], names) for row in node["valuesLists"]
            ]
            width = max(len(row.values) for row in rows)
            result = Row("", [(f"column{n + 1}", union([row.at(n) for row in rows])) for n in range(width)])
        else:
            self._from(node.get("fromClause", []), names)
            self._condition("filter", node.get("whereClause"), names)
            plain = [item for item in node.get("groupClause", ()) if "GroupingSet" not in item]
            # The outputs' aggregates keep `names.grouped`, which is filled later, as it can name an output.
            targets = [target["ResTarget"] for target in node.get("targetList", ())]
            result = self._outputs(targets, names)
            names.grouped += [value for item in plain for value in self._grouping(item, result, names)]
            for item in node.get("groupClause", ()):
                self._group(item, result, names)
            self._condition("filter", node.get("havingClause"), names)
        distinct_on = [self._key(item, result, names) for item in node.get("distinctClause", ()) if item]
        if "distinctClause" in node:
            self._decide_together("group", distinct_on or result.values)
        keys = [self._key(item["SortBy"]["node"], result, names) for item in node.get("sortClause", ())]
        self._sort([key for key in keys if key not in distinct_on], distinct_on)
        self._condition("filter", node.get("limitCount"), names)
        self._condition("filter", node.get("limitOffset"), names)
        return result

    def _set_operation(self, node: Node, outer: Names) -> Row:
        left, right = (self._query("SelectStmt", node[side], outer) for side in ("larg", "rarg"))
        result = Row("", [(name, value | right.at(n)) for n, (name, value) in enumerate(left.columns)])
        if left.others is not None:
            result.others = union([left.others, *right.values])
        if not (node["op"] == "SETOP_UNION" and node.get("all")):
            self._decide_together("combine", result.values)
        return result

    def _decide_together(self, purpose: Purpose, values: list[Value]) -> None:
        self.decisions += [Decision(purpose, value, values) for value in values]

    def _sort(self, keys: list[Value], beside: list[Value]) -> None:
        self.decisions += [Decision("sort", key, beside + keys[:position]) for position, key in enumerate(keys)]

    def _group(self, item: Node, result: Row, names: Names) -> None:
        if "GroupingSet" in item:
            for inner in item["GroupingSet"].get("content", ()):
                self._group(inner, result, names)
        else:
            values = self._grouping(item, result, names)
            self.decisions += [Decision("group", value, names.grouped + values) for value in values]

    def _grouping(self, item: Node, result: Row, names: Names) -> list[Value]:
        members = item.get("RowExpr", {}).get("args", [item])
        return [self._key(member, result, names, inputs_first=True) for member in members]

    def _key(self, item: Node, result: Row, names: Names, *, inputs_first: bool = False) -> Value:
        """Of GROUP BY, DISTINCT ON or ORDER BY, which can name an output by its number or its label."""
        if "A_Const" in item:
            return result.at(number - 1) if (number := self._number(item)) else NOTHING
        parts = strings(item.get("ColumnRef", {}).get("fields", []))
        if len(parts) == 1 and not (inputs_first and any(row.named(parts[0]) for row in names.star)):
            if outputs := result.named(parts[0]):
                return union(outputs)
            if not names.star:  # the result of a set operation, under a name that Postgres made up
                return union(result.values)
        return self._value(item, names)

    def _condition(self, purpose: Purpose, node: Node | None, names: Names) -> None:
        for conjunct in conjuncts(node):
            value = self._value(conjunct, names)
            self.decisions.append(Decision(purpose, value))
            test = conjunct.get("A_Expr", {})
            if test.get("kind") == "AEXPR_OP" and strings(test["name"]) == ["="]:
                self.equal += [origin for origin in value if isinstance(origin, Compared)]

    def _outputs(self, targets: list[Node], names: Names) -> Row:
        result = Row()
        for target in targets:
            if (rows := self._star(target["val"], names)) is None:
                result.columns.append((target.get("name") or _label(target["val"]), self._value(target["val"], names)))
            else:
                result = _side_by_side([result, *rows])
        return result

    def _star(self, node: Node, names: Names) -> list[Row] | None:
        parts = strings(node.get("ColumnRef", {}).get("fields", []))
        if parts == ["*"]:
            return names.star
        if parts[-1:] == ["*"]:
            return [names.item(parts[-2]) or Row()]
        if (selection := node.get("A_Indirection")) and "A_Star" in selection["indirection"][-1]:
            row = _whole_row(selection["arg"], names) if len(selection["indirection"]) == 1 else None
            return [row or Row(others=computed(self._value(selection["arg"], names)))]
        return None

    def _from(self, items: list[Node], names: Names) -> None:
        for item in items:
            row, members = self._item(item, names)
            names.star.append(row)
            names.items += members

    def _item(self, item: Node, earlier: Names) -> tuple[Row, list[Row]]:
        """What a star takes from it, and what it can be called."""
        ((kind, node),) = item.items()
        if kind == "RangeTableSample":
            return self._item(node["relation"], earlier)
        if kind == "JoinExpr":
            row, members = self._join(node, earlier)
            if "alias" not in node:
                return row, members
        elif kind == "RangeVar":
            row = self._relation(node, earlier)
        elif kind == "RangeSubselect":
            row = self._subquery(node["subquery"], earlier if node.get("lateral") else Names(earlier.outer))
        else:
            row = self._function(kind, node, earlier)
        alias = node.get("alias", {})
        row = row.renamed(alias.get("aliasname", ""), strings(alias.get("colnames", [])))
        return row, [row]

    def _relation(self, node: Node, names: Names) -> Row:
        if id(node) in self._columns:
            return Row(node["relname"], [(c, frozenset({Stored(id(node), c)})) for c in self._columns[id(node)]])
        cte = names.cte(node["relname"]) or Row(node["relname"])
        columns = [
            (name, frozenset(each._replace(via=id(node)) if isinstance(each, Stored) else each for each in value))
            for name, value in cte.columns
        ]
        return replace(cte, columns=columns)

    def _function(self, kind: str, node: Node, names: Names) -> Row:
        calls = [entry["List"]["items"][0].get("FuncCall", {}) for entry in node.get("functions", ())]
        name = "".join(strings(calls[0].get("funcname", []))[-1:]) if calls else ""
        if name == "unnest" and len(calls) == 1 and len(arguments := calls[0].get("args", [])) > 1:
            return Row(name, [(name, self._unnested(self._value(argument, names))) for argument in arguments])
        value = self._value(node, names)
        return Row(name, others=self._transformed(OF_SYNTAX[kind], value) if kind in OF_SYNTAX else value)

    def _join(self, node: Node, earlier: Names) -> tuple[Row, list[Row]]:
        left, members = self._item(node["larg"], earlier)
        lateral = replace(earlier, items=earlier.items + members, star=[*earlier.star, left])
        right, others = self._item(node["rarg"], lateral)
        first_equal = len(self.equal)
        self._condition("join", node.get("quals"), Names(earlier.outer, items=members + others, star=[left, right]))
        shared = strings(node.get("usingClause", []))
        if node.get("isNatural"):
            shared = [name for name, _ in left.columns if right.named(name) or right.others is not None]
            shared += [name for name, _ in right.columns if left.others is not None and name not in shared]
        merged = []
        for name in shared:
            pair = Compared(*(union(side.named(name) or [side.others or NOTHING]) for side in (left, right)))
            self.decisions.append(Decision("join", frozenset({pair})))
            self.equal.append(pair)
            merged.append((name, pair.left | pair.right))
        if node["jointype"] != "JOIN_INNER":
            nullable = {"JOIN_LEFT": right, "JOIN_RIGHT": left}.get(node["jointype"], Row())
            self.fills |= dict.fromkeys(self.equal[first_equal:], stored_in(union([NOTHING, *nullable.values])))
        row = _side_by_side([left, right])
        row.columns = merged + [column for column in row.columns if column[0] not in shared]
        using = [Row(node["join_using_alias"]["aliasname"], merged)] if "join_using_alias" in node else []
        return row, members + others + using

    def _write(self, kind: str, node: Node, outer: Names) -> Row:
        names, use = Names(outer), id(node["relation"])
        self._from([{"RangeVar": node["relation"]}, *node.get("fromClause", ()), *node.get("usingClause", ())], names)
        target = names.items[0]
        if kind == "InsertStmt":
            source = self._subquery(node["selectStmt"], outer) if "selectStmt" in node else Row()
            upsert = node.get("onConflictClause", {})
            excluded = self._insert(use, node.get("cols"), source)
            conflict = replace(names, items=[target, excluded])
            self._update(use, upsert.get("targetList", []), conflict)
            self._condition("filter", upsert.get("whereClause"), conflict)
        if kind == "MergeStmt":
            self._from([node["sourceRelation"]], names)
            self._condition("join", node["joinCondition"], names)
        for clause in (item["MergeWhenClause"] for item in node.get("mergeWhenClauses", ())):
            inserts = clause["commandType"] == "CMD_INSERT"
            seen = replace(names, star=names.star[1:]) if inserts else names
            self._condition("filter", clause.get("condition"), seen)
            if inserts:
                values = self._outputs([{"val": value} for value in clause.get("values", ())], seen)
                self._insert(use, clause.get("targetList"), values)
            else:
                self._update(use, clause.get("targetList", []), seen)
        self._update(use, node.get("targetList", []), names)
        self._condition("filter", node.get("whereClause"), names)
        names.items += [replace(target, name=name) for name in ("old", "new")]
        return self._outputs(returned(node), names)

    def _insert(self, use: int, targets: list[Node] | None, source: Row) -> Row:
        columns = [target["ResTarget"]["name"] for target in targets] if targets else self._columns[use]
        row = Row("excluded", [(column, source.at(position)) for position, column in enumerate(columns)])
        self.assignments += [Assignment(use, column, value, overwrites=False) for column, value in row.columns]
        return row

    def _update(self, use: int, targets: list[Node], names: Names) -> None:
        several = Row()
        for target in (item["ResTarget"] for item in targets):
            if not (part := target["val"].get("MultiAssignRef")):
                value = self._value(target["val"], names)
            else:
                if part["colno"] == 1 and "SubLink" in part["source"]:
                    several = self._subquery(part["source"]["SubLink"]["subselect"], names)
                elif part["colno"] == 1:
                    members = part["source"].get("RowExpr", {}).get("args", ())
                    several = self._outputs([{"val": member} for member in members], names)
                value = several.at(part["colno"] - 1)
            self.assignments.append(Assignment(use, target["name"], value, overwrites=True))

    def _value(self, node: Any, names: Names) -> Value:
        if type(node) is list:
            return union([self._value(item, names) for item in node])
        if type(node) is not dict:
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
        if kind == "A_Indirection" and (row := _whole_row(node["arg"], names)):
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
            if node["nulltesttype"] == "IS_NOT_NULL" and (row := _whole_row(node["arg"], names)):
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
        return NOTHING if _whole_row(argument, names) else null_tested(self._value(argument, names))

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


def _side_by_side(rows: list[Row]) -> Row:
    others = [row.others for row in rows if row.others is not None]
    return Row("", [column for row in rows for column in row.columns], union(others) if others else None)


def _whole_row(node: Node, names: Names) -> Row | None:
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


def _label(node: Node) -> str:
    """The name that Postgres gives an output, where a later clause is likely to use it."""
    ((kind, inner),) = node.items()
    if kind in ("TypeCast", "CollateClause"):
        return _label(inner["arg"])
    if kind == "SubLink" and (targets := inner["subselect"]["SelectStmt"].get("targetList")):
        name: str = targets[0]["ResTarget"].get("name") or _label(targets[0]["ResTarget"]["val"])
        return name if inner["subLinkType"] == "EXPR_SUBLINK" else inner["subLinkType"].split("_")[0].lower()
    if kind == "CaseExpr":
        return (_label(inner["defresult"]) if "ColumnRef" in inner.get("defresult", {}) else "") or "case"
    parts = strings(inner.get("fields") or inner.get("funcname") or inner.get("indirection") or [])
    return parts[-1] if parts else kind.removesuffix("Expr").lower()
