"""Follows values through a statement, to each place where they decide its answer or are stored.

It reads Postgres's own tree, so it serves every statement.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Final, NamedTuple

from sqlgate.sql.constants import Constants
from sqlgate.sql.expressions import Decision, Expressions, whole_row
from sqlgate.sql.grammar import Node, strings, too_complex
from sqlgate.sql.origins import (
    NOTHING,
    Compared,
    Names,
    Row,
    Stored,
    Value,
    computed,
    stored_in,
    union,
)
from sqlgate.sql.transforms import OF_SYNTAX
from sqlgate.sql.walk import returned

_MAX_QUERIES: Final = 5_000


class Assignment(NamedTuple):
    use: int
    column: str
    value: Value
    overwrites: bool


class Lineage(Expressions):
    def __init__(
        self, tree: Node, columns: Mapping[int, Sequence[str]], constants: Constants, ignored: Container[int] = ()
    ) -> None:
        """`columns` has those of each relation, by the id of its RangeVar."""
        super().__init__(constants, ignored)
        self._columns = columns
        self._queries = 0
        self.assignments: list[Assignment] = []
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
            row = whole_row(selection["arg"], names) if len(selection["indirection"]) == 1 else None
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


def _side_by_side(rows: list[Row]) -> Row:
    others = [row.others for row in rows if row.others is not None]
    return Row("", [column for row in rows for column in row.columns], union(others) if others else None)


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
