"""Lineage that errs towards too much, for rules that keep secrets.

`Lineage` knows what many functions mean, and leaves out what cannot make an answer wrong. Here a value is either a
plain column or is computed from every column that it names, and a name that cannot be placed stands for them all.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from sqlgate.sql.constants import Constants
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.lineage import Lineage
from sqlgate.sql.origins import NOTHING, Given, Names, Row, Stored, Value, computed, union

_NO_COLUMN: Final[Value] = frozenset({Given({}, 0, "part")})


def plain_columns(value: Value) -> list[Stored]:
    """Empty unless the value is a column's own. A set operation or USING can give it several."""
    columns = [origin for origin in value if isinstance(origin, Stored) and origin.is_exact]
    return columns if len(columns) == len(value) else []


def derived(value: Value) -> Value:
    return computed(value) | _NO_COLUMN


def called_in(item: Node) -> list[list[str]]:
    """The names of the functions that are a FROM item."""
    calls = (entry["List"]["items"][0].get("FuncCall") for entry in item.get("functions", ()))
    return [strings(call["funcname"]) for call in calls if call]


def _levels(names: Names | None) -> Iterator[Names]:
    while names:
        yield names
        names = names.outer


class Flow(Lineage):
    def __init__(self, tree: Node, columns: Mapping[int, Sequence[str]], constants: Constants) -> None:
        self._named: list[Value] = []
        """What each column reference so far has meant."""
        super().__init__(tree, columns, constants)

    def _named_since(self, mark: int) -> Value:
        return NOTHING.union(*self._named[mark:])

    def _expression(self, kind: str, node: Node, names: Names) -> Value:
        if kind == "ColumnRef":
            self._named.append(self._reference(strings(node["fields"]), names))
            return self._named[-1]
        if kind == "SubLink":
            return self._sublink(node, names)
        is_windowed = "over" in node.get("constructor", node)
        return derived(self._value([*node.values(), *(names.windows.values() if is_windowed else ())], names))

    def _sublink(self, node: Node, names: Names) -> Value:
        return derived(self._value([node.get("testexpr"), node["subselect"]], names))

    def _reference(self, parts: list[str], names: Names) -> Value:
        if len(parts) == 2 and (row := names.item(parts[0])):
            found = row.named(parts[1])
            return union(found) if found else derived(union(row.values))
        rows: list[Row] = []
        for level in _levels(names):
            if len(parts) == 1 and (found := [value for row in level.star for value in row.named(parts[0])]):
                # A nearer table may have gained a column of this name, which the catalog does not show yet.
                nearer = [value for row in rows for value in row.values]
                return derived(union(found + nearer)) if nearer else union(found)
            rows += level.star + level.items
        return derived(union([value for row in rows for value in row.values]))

    def _star(self, node: Node, names: Names) -> list[Row] | None:
        parts = strings(node.get("ColumnRef", {}).get("fields", []))
        if parts == ["*"] or (parts[1:] == ["*"] and names.item(parts[0])):
            rows = super()._star(node, names) or []
            self._named += [value for row in rows for value in row.values]
            return rows
        if parts[-1:] == ["*"] or "A_Star" in node.get("A_Indirection", {}).get("indirection", [{}])[-1]:
            return [Row(others=self._value(node, names))]
        return None

    def _outputs(self, targets: list[Node], names: Names) -> Row:
        result = Row()
        for target in targets:
            row = super()._outputs([target], names)
            if "name" not in target and "ColumnRef" not in target["val"]:
                # Postgres makes up its name, so it answers to every name that nothing else has.
                row = Row("", [("", value) for _, value in row.columns], derived(union([NOTHING, *row.values])))
            result.columns += row.columns
            if row.others is not None:
                result.others = union([row.others, result.others or NOTHING])
        return result

    def _item(self, item: Node, earlier: Names) -> tuple[Row, list[Row]]:
        if sample := item.get("RangeTableSample"):
            for argument in (*sample["args"], sample.get("repeatable")):
                self._condition("filter", argument, earlier)
        return super()._item(item, earlier)

    def _function(self, kind: str, node: Node, names: Names) -> Row:
        calls = called_in(node)
        return Row(calls[0][-1] if calls else "", others=derived(self._value(node, names)))
