"""Finds the conditions that the planner could test on a table's rows before the table's row filter.

Postgres works out select lists, sort keys and aggregates only for rows that have passed every condition on their
table. But it tests the conditions themselves in any order, pushes them into subqueries, derives new ones from
equalities, and tries their operators on the table's statistics. That is harmless only for a *leakproof* condition,
which cannot fail. Nothing is pushed into a *sealed* query: a subquery in an expression, or one with a LIMIT.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final, NamedTuple

from sqlgate.sql.constants import Constants
from sqlgate.sql.conversions import conversions
from sqlgate.sql.expressions import Purpose
from sqlgate.sql.flow import Flow, called_in, derived, plain_columns
from sqlgate.sql.grammar import Node, quote_name, strings
from sqlgate.sql.leakproof import COMPARISONS, conjuncts, equated_references, is_constant, operands_of, safe_equality
from sqlgate.sql.origins import NOTHING, Names, Row, Stored, Value, stored_in, union
from sqlgate.sql.source import nodes

_AGGREGATES: Final = frozenset({"count", "sum", "avg", "min", "max"})
_MAKES_A_LIST: Final = re.compile("unnest|generate_series|string_to_table|jsonb?_(to_recordset|array_elements_text)")
_PLAIN_SELECT: Final = frozenset({"targetList", "fromClause", "whereClause", "limitOption", "op"})
_SEALED: Final = 1  # the `depth` of a column that has come out of a sealed query


class Table(NamedTuple):
    columns: list[str]
    comparable: Mapping[str, int]
    """The type of each column whose comparisons cannot fail."""
    stored: Collection[str]
    """The columns that are read, not computed."""
    is_view: bool


@dataclass(slots=True)
class Exposure:
    """A condition that is not leakproof."""

    condition: Node | None
    """None unless it is in the WHERE or ON of a SELECT that has all of `tables` in its own FROM."""
    tables: set[int]
    """Those on whose rows it could be tested, by the id of the RangeVar."""
    columns: set[Stored]
    """Those whose statistics it could be tried on."""
    joins: bool = False
    """The planner could make a hash join of it."""
    copy: str = ""
    """The same condition in a form that cannot fail, if there is one."""


class Exposures(Flow):
    def __init__(
        self,
        tree: Node,
        tables: Mapping[int, Table],
        is_built_in: Callable[[list[str]], bool],
        harmless: Collection[int],
    ) -> None:
        """`is_built_in` says whether a function's name can mean only Postgres's own.

        `harmless` has the ids of the conditions for which the gate writes leakproof ones.
        """
        self._harmless = harmless
        self._tables, self._is_built_in = tables, is_built_in
        self.found: list[Exposure] = []
        self.equated: list[set[Stored]] = []
        """The columns of each leakproof comparison between columns."""
        self.conversions: list[tuple[Node, list[str]]] = []
        """The conditions of a WHERE whose parameters must be converted first; see `sql.conversions`."""
        self._converted: list[str] = []
        """Those of the present condition."""
        self._sealed: list[int] = [0]
        """The sealed queries that enclose the present place."""
        self._declared: dict[int, list[int]] = {}
        """The same for each RangeVar."""
        self._statement: Node = {}
        self._materialized: set[int] = set()
        self._uses: dict[int, tuple[int, Row]] = {}
        """By the id of a table's own row, which is kept so that the id is not used again."""
        self._lists: dict[int, tuple[list[str], Row]] = {}
        """The same for `unnest` and VALUES, with the names that their columns are given."""
        super().__init__(tree, {use: table.columns for use, table in tables.items()}, Constants())

    def _number(self, node: Node) -> int:
        return 0  # which output is sorted by does not matter here

    @contextmanager
    def _seal(self, node: Node) -> Iterator[None]:
        outer, self._sealed = self._sealed, [*self._sealed, id(node)]
        yield
        self._sealed = outer

    def _with(self, clause: Node, outer: Names) -> Names:
        for cte in (entry["CommonTableExpr"] for entry in clause.get("ctes", ())):
            if cte.get("ctematerialized") == "CTEMaterializeAlways":
                self._materialized.update(map(id, cte["ctequery"].values()))
        return super()._with(clause, outer)

    def _query(self, kind: str, node: Node, outer: Names) -> Row:
        enclosing, self._statement = self._statement, node
        if kind != "SelectStmt" or id(node) in self._materialized or node.keys() & {"limitCount", "limitOffset"}:
            with self._seal(node):
                row = super()._query(kind, node, outer)
            others = None if row.others is None else _sealed(row.others)
            row = Row(row.name, [(name, _sealed(value)) for name, value in row.columns], others)
        else:
            row = super()._query(kind, node, outer)
        self._statement = enclosing
        return row

    def _outputs(self, targets: list[Node], names: Names) -> Row:
        if self._sealed[-1] == id(self._statement):
            targets = [self._without_statistics(target, names) for target in targets]
        return super()._outputs(targets, names)

    def _without_statistics(self, target: Node, names: Names) -> Node:
        """None are found through an operator, as they are through a cast or a CASE that the planner folds away."""
        if target["val"].get("A_Expr", {}).get("kind") != "AEXPR_OP":
            return target
        self._value(target["val"], names)
        return target | {"val": {"A_Const": {}}}

    def _item(self, item: Node, earlier: Names) -> tuple[Row, list[Row]]:
        row, members = super()._item(item, earlier)
        if "RangeVar" in item:
            self._uses[id(row)] = id(item["RangeVar"]), row
        elif self._is_list(item):
            (node,) = item.values()
            defined = [entry["ColumnDef"]["colname"] for entry in node.get("coldeflist", ())]
            self._lists[id(row)] = defined or strings(node.get("alias", {}).get("colnames", [])), row
        return row, members

    def _is_list(self, item: Node) -> bool:
        """The planner does not put its expressions in the place of its columns, unless they are constants."""
        if calls := called_in(item.get("RangeFunction", {})):
            return all(_MAKES_A_LIST.fullmatch(name[-1]) and self._is_built_in(name) for name in calls)
        select = item.get("RangeSubselect", {}).get("subquery", {}).get("SelectStmt", {})
        rows = [row["List"]["items"] for row in select.get("valuesLists", ())]
        return len(rows) > 1 or any(all(value.keys() & {"A_Const", "ParamRef"} for value in row) for row in rows)

    def _relation(self, node: Node, names: Names) -> Row:
        self._declared[id(node)] = self._sealed
        return super()._relation(node, names)

    def _expression(self, kind: str, node: Node, names: Names) -> Value:
        value = super()._expression(kind, node, names)
        name = strings(node["funcname"]) if kind == "FuncCall" else [""]
        return derived(NOTHING) if "over" in node or (name[-1] in _AGGREGATES and self._is_built_in(name)) else value

    def _sublink(self, node: Node, names: Names) -> Value:
        mark = len(self._named)
        self._compares_safely_with(node, names)
        return self._outside(node, mark)

    def _outside(self, sublink: Node, mark: int) -> Value:
        """What a subquery in an expression takes from the queries around it."""
        named = stored_in(self._named_since(mark))
        return derived(frozenset(each for each in named if id(sublink) not in self._declared[each.via or each.use]))

    def _compares_safely_with(self, sublink: Node, names: Names) -> bool:
        """`x IN (SELECT y ...)` can become a join, which makes `x = y` a condition on the subquery's tables."""
        tested = self._value(sublink.get("testexpr"), names)
        with self._seal(sublink):
            outputs = union(self._subquery(sublink["subselect"], names).values)
            if "testexpr" not in sublink:
                return bool(sublink["subLinkType"] == "EXISTS_SUBLINK")
            is_comparison = ".".join(strings(sublink.get("operName", []))) in ("", *COMPARISONS)
            if is_comparison and self._are_comparable(tested, outputs):
                return True
            self._expose(None, outputs)
        return False

    def _function(self, kind: str, node: Node, names: Names) -> Row:
        row = super()._function(kind, node, names)
        if not all(map(self._is_built_in, called_in(node))):
            self._expose(None, union(row.values))  # its body could be inlined
        return row

    def _join(self, node: Node, earlier: Names) -> tuple[Row, list[Row]]:
        row, members = super()._join(node, earlier)
        if node.get("isNatural"):  # on columns that the catalog may not show yet
            self._expose(None, union(row.values))
        for _, value in row.columns[: len(node.get("usingClause", ()))]:
            if not self._are_comparable(value, value):
                self._expose(None, value)
        return row, members

    def _condition(self, purpose: Purpose, node: Node | None, names: Names) -> None:
        is_where = node is self._statement.get("whereClause")
        for conjunct in conjuncts(node):
            if is_where and (sublink := self._plain_sublink(conjunct)):
                mark, count, first = len(self._named), len(self.found), len(self.conversions)
                is_safe = self._compares_safely_with(sublink, names) and len(self.found) == count
                # The subquery may become an anti-join, which tests nothing first.
                if inner := [each for _, converted in self.conversions[first:] for each in converted]:
                    self.conversions[first:] = [(conjunct, inner)]
                if is_safe:
                    continue
                value = self._outside(sublink, mark)
            elif self._may_stay_bare(conjunct, names, is_where=is_where):
                continue
            else:
                value = self._value(conjunct, names)
            exposure = self._expose(conjunct, value)
            own = {self._uses.get(id(row), (0,))[0] for row in names.items}
            is_select = "op" in self._statement and (is_where or purpose == "join")
            if not (is_select and exposure.tables <= own):
                exposure.condition = None
            exposure.joins, exposure.copy = _may_join(conjunct), self._join_to_list(conjunct, names)

    def _join_to_list(self, conjunct: Node, names: Names) -> str:
        """The values of `unnest` or VALUES are worked out before any row is compared with them."""
        for own, other in equated_references(conjunct):
            columns = plain_columns(self._reference(own, names))
            kind = self._tables[columns[0].use].comparable.get(columns[0].column) if len(columns) == 1 else None
            if kind and self._is_listed(other, names):
                # Under COALESCE, no other equality on that value is carried over to the table.
                return safe_equality(quote_name(*own), f"COALESCE({quote_name(*other)})", kind)
        return ""

    def _is_listed(self, parts: list[str], names: Names) -> bool:
        lists = [(row, self._lists[id(row)][0]) for row in names.items if id(row) in self._lists]
        if len(parts) > 1:
            return any([row.name, column] == parts for row, columns in lists for column in columns)
        # A bare name could be another item's column, unless all of those are known.
        others = [
            self._tables.get(self._uses.get(id(row), (0,))[0]) for row in names.items if id(row) not in self._lists
        ]
        is_claimed = any(parts[0] in (columns or [row.name]) for row, columns in lists)
        is_claimed &= not (names.outer and names.outer.column(parts[0]))
        return is_claimed and all(table and parts[0] not in table.columns for table in others)

    def _may_stay_bare(self, conjunct: Node, names: Names, *, is_where: bool) -> bool:
        self._converted = []
        if not self._is_leakproof(conjunct, names) or (self._converted and not is_where):
            return False
        if self._converted:
            self.conversions.append((conjunct, self._converted))
        return True

    def _expose(self, condition: Node | None, value: Value) -> Exposure:
        """What comes from outside a sealed query is a parameter in it."""
        depth, declared = len(self._sealed), self._declared
        inside = [each for each in stored_in(value) if declared[each.via or each.use][:depth] == self._sealed]
        tables = {each.use for each in inside if each.depth != _SEALED}
        self.found.append(Exposure(condition, tables, set(map(_bare, inside))))
        return self.found[-1]

    def _plain_sublink(self, conjunct: Node) -> Node | None:
        """EXISTS or IN, over tables alone, with nothing that could fail outside its WHERE."""
        sublink = _negated(conjunct).get("SubLink")
        if not sublink or not (select := sublink["subselect"]["SelectStmt"]).keys() <= _PLAIN_SELECT:
            return None
        tables = [self._tables.get(id(item.get("RangeVar"))) for item in select.get("fromClause", ())]
        outputs = (target["ResTarget"]["val"] for target in select.get("targetList", ()))
        is_plain = all(output.keys() & {"ColumnRef", "A_Const"} for output in outputs)
        return sublink if is_plain and all(table and not table.is_view for table in tables) else None

    def _is_leakproof(self, node: Node, names: Names) -> bool:
        if id(node) in self._harmless:
            return True
        ((kind, test),) = node.items()
        if kind == "BoolExpr":
            return all(self._is_leakproof(argument, names) for argument in test["args"])
        if kind in ("NullTest", "BooleanTest", "ColumnRef"):
            columns = plain_columns(self._column(test.get("arg", node), names))
            return bool(columns) and all(each.column in self._tables[each.use].stored for each in columns)
        if kind != "A_Expr" or "lexpr" not in test:
            return is_constant(node) and not ("TypeCast" in node and any(nodes(node, "ParamRef")))
        is_comparison = test["kind"] in ("AEXPR_OP", "AEXPR_OP_ANY", "AEXPR_OP_ALL", "AEXPR_IN")
        if not (is_comparison and ".".join(strings(test["name"])) in COMPARISONS) and "BETWEEN" not in test["kind"]:
            return False
        operands = operands_of(test)
        values = [self._column(operand, names) for operand in operands if not self._is_fixed(operand)]
        constants = list(filter(is_constant, operands))
        # Parameters can have any types if no column settles them, and a list takes that of `now()`.
        has_clock = test["kind"] == "AEXPR_IN" and len(values) + len(constants) < len(operands)
        if ((has_clock or not values) and any(nodes(constants, "ParamRef"))) or not self._are_comparable(*values):
            return False
        for column in (column for value in values for column in plain_columns(value)):
            self._converted += conversions(test, constants, self._tables[column.use].comparable[column.column])
        return True

    def _is_fixed(self, node: Node) -> bool:
        name = strings(node["FuncCall"]["funcname"]) if "FuncCall" in node else [""]
        is_now = name[-1] == "now" and "args" not in node["FuncCall"] and self._is_built_in(name)
        return is_now or "SQLValueFunction" in node or is_constant(node)

    def _column(self, node: Node, names: Names) -> Value:
        return self._value(node, names) if "ColumnRef" in node else NOTHING

    def _are_comparable(self, *values: Value) -> bool:
        """Columns that are merged into one must be of one type, or the cast could fail."""
        for value in values:
            types = {self._tables[each.use].comparable.get(each.column) for each in plain_columns(value)}
            if len(types) != 1 or None in types:
                return False
        self.equated.append({_bare(each) for value in values for each in stored_in(value)})
        return True


def _sealed(value: Value) -> Value:
    return frozenset(each._replace(depth=_SEALED) if isinstance(each, Stored) else each for each in value)


def _bare(column: Stored) -> Stored:
    return Stored(column.use, column.column)


def _negated(condition: Node) -> Node:
    """What follows a NOT, or else the condition itself."""
    test = condition.get("BoolExpr", {})
    inner: Node = test["args"][0] if test.get("boolop") == "NOT_EXPR" else condition
    return inner


def _may_join(condition: Node) -> bool:
    if _negated(condition).get("SubLink", {}).get("subLinkType") in ("EXISTS_SUBLINK", "ANY_SUBLINK"):
        return True
    test = condition.get("A_Expr", {})
    is_equality = test.get("kind") == "AEXPR_OP" and strings(test["name"])[-1] == "="
    sides = (test.get("lexpr"), test.get("rexpr"))
    return is_equality and all(any(nodes(side, "ColumnRef", skip=("subselect",))) for side in sides)
