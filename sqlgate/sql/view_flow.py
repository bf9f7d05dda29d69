"""What a view's query does with its tables' columns: which become its own, and which decide its rows or their order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final

from sqlgate.sql.constants import Constants
from sqlgate.sql.expressions import Decision, Purpose
from sqlgate.sql.flow import Flow, plain_columns
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.leakproof import conjuncts
from sqlgate.sql.origins import Names, Row, Stored, Value, stored_in, union
from sqlgate.sql.source import nodes

_EQUALS: Final = "AEXPR_OP", ["="]


class ViewFlow(Flow):
    def __init__(
        self,
        tree: Node,
        columns: Mapping[int, Sequence[str]],
        keys: Mapping[int, Sequence[str]],
        returns_set: Callable[[str], object],
    ) -> None:
        """`columns` and `keys` are by the id of the RangeVar. `returns_set` takes a function's name."""
        self._keys, self._returns_set = keys, returns_set
        self._equalities: list[set[Stored]] = []
        """Those of the present query."""
        self.outputs = Row()
        self.deciding: dict[Stored, Purpose] = {}
        super().__init__(tree, columns, Constants())

    def _query(self, kind: str, node: Node, outer: Names) -> Row:
        enclosing, self._equalities, first = self._equalities, [], len(self.decisions)
        self.outputs = super()._query(kind, node, outer)  # the outermost query is the last to end
        if any(join["jointype"] != "JOIN_INNER" for join in nodes(node.get("fromClause"), "JoinExpr")):
            self._equalities = []
        for decision in self.decisions[first:]:
            self.deciding |= dict.fromkeys(self._not_settled(decision), decision.purpose)
        del self.decisions[first:]
        self._equalities = enclosing
        return self.outputs

    def _not_settled(self, decision: Decision) -> Iterator[Stored]:
        """A sort or grouping key decides nothing if the keys before it allow only one row of its table."""
        earlier = list(decision.beside) if decision.purpose in ("group", "sort") else []
        if decision.value in earlier:
            del earlier[earlier.index(decision.value) :]
        known = {columns[0] for columns in map(plain_columns, earlier) if len(columns) == 1}

        def is_settled(column: Stored) -> bool:
            key = {Stored(column.use, name, column.via) for name in self._keys[column.use]}
            return column in known or (bool(key) and key <= known)

        while fresh := {c for pair in self._equalities if any(map(is_settled, pair)) for c in pair} - known:
            known |= fresh
        return (column for column in stored_in(decision.value) if not is_settled(column))

    def _condition(self, purpose: Purpose, node: Node | None, names: Names) -> None:
        super()._condition(purpose, node, names)
        for test in (conjunct.get("A_Expr", {}) for conjunct in conjuncts(node)):
            sides = test.get("lexpr", {}), test.get("rexpr", {})
            if all("ColumnRef" in side for side in sides) and (test["kind"], strings(test["name"])) == _EQUALS:
                left, right = (plain_columns(self._value(side, names)) for side in sides)
                self._equalities += [{*left, *right}] * (len(left) == len(right) == 1)

    def _expression(self, kind: str, node: Node, names: Names) -> Value:
        value = super()._expression(kind, node, names)
        if window := node.get("constructor", node).get("over"):
            self.decisions.append(Decision("sort", self._value([window, *names.windows.values()], names)))
        if kind == "FuncCall" and self._returns_set(strings(node["funcname"])[-1]):
            self.decisions.append(Decision("compute", value))
        return value

    def _function(self, kind: str, node: Node, names: Names) -> Row:
        row = super()._function(kind, node, names)
        self.decisions.append(Decision("compute", union(row.values)))
        return row
