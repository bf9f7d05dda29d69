"""Collects every relation, call, operator, type and column that a query or an expression names."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, Final

from sqlgate.errors import Refusal
from sqlgate.sql.constants import is_true, literal
from sqlgate.sql.facts import Call, Facts, Mention, Name, RelationUse
from sqlgate.sql.grammar import Node, strings

Ctes = frozenset[str]

_MERGE_OPERATIONS: Final = {"CMD_INSERT": "insert", "CMD_UPDATE": "update", "CMD_DELETE": "delete"}
_CONTAINERS: Final = frozenset({dict, list})
_EQUALS: Final = Name(None, "=")
# Making a named tuple is slower than finding one.
_mention: Final = lru_cache(maxsize=1024)(Mention)
_name: Final = lru_cache(maxsize=1024)(Name)


def from_items(items: list[Node]) -> Iterator[tuple[str, Node]]:
    """The leaves of a FROM list, through joins and samples, each with its node type."""
    for item in items:
        ((kind, node),) = item.items()
        if kind == "JoinExpr":
            yield from from_items([node["larg"], node["rarg"]])
        elif kind == "RangeTableSample":
            yield from from_items([node["relation"]])
        else:
            yield kind, node


class Walker:
    """Visits every node, so syntax that it has never heard of cannot hide a name."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.statement: Node | None = None

    def visit(self, node: Any, ctes: Ctes = frozenset()) -> None:
        for item in node if type(node) is list else (node,):
            if type(item) is dict:
                for key in item:
                    if key in _HANDLERS:
                        if handler := _HANDLERS[key]:
                            handler(self, item[key], ctes)
                    elif type(item[key]) in _CONTAINERS:
                        self.visit(item[key], ctes)
            elif type(item) is list:
                self.visit(item, ctes)

    def _visit_except(self, node: Node, ctes: Ctes, *skipped: str) -> None:
        self.visit({key: child for key, child in node.items() if key not in skipped}, ctes)

    def _with(self, statement: Node, ctes: Ctes) -> Ctes:
        if not (clause := statement.get("withClause")):
            return ctes
        entries = [entry["CommonTableExpr"] for entry in clause.get("ctes", ())]
        if clause.get("recursive"):
            ctes |= {entry["ctename"] for entry in entries}
        for entry in entries:
            self.visit(entry, ctes)
            ctes |= {entry["ctename"]}
            self.facts.aliases.setdefault(entry["ctename"], []).append({"CommonTableExpr": entry})
        return ctes

    def _select(self, node: Node, ctes: Ctes) -> None:
        ctes = self._with(node, ctes)
        outer, self.statement = self.statement, node
        first = len(self.facts.relations)
        self._visit_except(node, ctes, "withClause", "larg", "rarg", "lockingClause")
        for side in ("larg", "rarg"):
            if side in node:
                self._select(node[side], ctes)
        if "sortClause" in node:
            self.facts.sort_labels += _sort_labels(node)
        for clause in node.get("lockingClause", ()):
            self.facts.locks_rows = True
            names = {name["RangeVar"]["relname"] for name in clause["LockingClause"].get("lockedRels", ())}
            locked = {id(relation) for relation in _locked(node, names)}
            for use in self.facts.relations[first:]:
                if id(use.node) in locked:
                    use.operations.add("update")
        self.statement = outer

    def _write(self, node: Node, ctes: Ctes, operations: set[str]) -> None:
        ctes = self._with(node, ctes)
        outer, self.statement = self.statement, node
        self.visit(node.get("selectStmt"), ctes)
        first = len(self.facts.mentions)
        self._visit_except(node, ctes, "withClause", "relation", "selectStmt")
        mentions = set(self.facts.mentions[first:])
        # A bare star in a subquery is that subquery's; only RETURNING's can be the target's.
        seen = mentions - {Mention(None, "*")} | _returned_stars(node) | arbiters(node)
        if "conname" in node.get("onConflictClause", {}).get("infer", {}):
            seen.add(Mention(None, "*"))  # a named constraint may be on any column
        target = node["relation"]
        use = RelationUse(Name.of_relation(target), operations, target, node, True, mentions=frozenset(seen))
        use.sweeps = operations <= {"update", "delete"} and self._is_true(node)
        self.facts.relations.append(use)
        self.statement = outer

    def _is_true(self, statement: Node) -> bool:
        if "mergeWhenClauses" in statement:
            return False
        if not (where := statement.get("whereClause")):
            return True
        test = where.get("A_Expr", {})
        sides = (test.get("lexpr", {}), test.get("rexpr", {}))
        if test.get("kind") == "AEXPR_OP" and strings(test["name"]) == ["="] and all(map(literal, sides)):
            left, right = map(self.facts.constants.text, sides)
            return left is not None and left == right
        return is_true(where)

    def _insert(self, node: Node, ctes: Ctes) -> None:
        action = node.get("onConflictClause", {}).get("action")
        self.facts.upserts |= action is not None
        self._write(node, ctes, {"insert", "update"} if action == "ONCONFLICT_UPDATE" else {"insert"})

    def _merge(self, node: Node, ctes: Ctes) -> None:
        commands = {clause["MergeWhenClause"]["commandType"] for clause in node["mergeWhenClauses"]}
        operations = {_MERGE_OPERATIONS[name] for name in commands & _MERGE_OPERATIONS.keys()}
        self._write(node, ctes, operations or {"select"})

    def _relation(self, node: Node, ctes: Ctes) -> None:
        use = RelationUse(Name.of_relation(node), {"select"}, node, self.statement)
        if use.name.schema or use.name.name not in ctes:
            self.facts.relations.append(use)
        elif "alias" in node:
            self.facts.aliases.setdefault(use.alias, []).append({"RangeVar": node})

    def _other_from_item(self, kind: str, node: Node, ctes: Ctes) -> None:
        names = [node[key]["aliasname"] for key in ("alias", "join_using_alias") if key in node]
        if kind == "JoinExpr":
            if "usingClause" in node or node.get("isNatural"):
                self.facts.operators.add(_EQUALS)
            self.facts.mentions.extend(Mention(None, name) for name in strings(node.get("usingClause", [])))
        for name in names or [""]:
            self.facts.aliases.setdefault(name, []).append({kind: node})
        self.visit(node, ctes)

    def _call(self, node: Node, ctes: Ctes) -> None:
        arguments = node.get("args", []) + (node["agg_order"] if node.get("agg_within_group") else [])
        self.facts.calls.append(Call(_dotted(node["funcname"]), arguments, node.get("location", 0)))
        for key, child in node.items():
            if key != "funcname" and type(child) in _CONTAINERS:
                self.visit(child, ctes)

    def _column(self, node: Node, ctes: Ctes) -> None:
        if len(fields := node["fields"]) > 2:
            self.facts.long_references.append(node)
        qualifier = fields[-2]["String"]["sval"] if len(fields) > 1 else None
        self.facts.mentions.append(_mention(qualifier, fields[-1]["String"]["sval"] if "String" in fields[-1] else "*"))

    def _indirection(self, node: Node, ctes: Ctes) -> None:
        self.facts.fields.update(part["String"]["sval"] for part in node["indirection"] if "String" in part)
        self.visit(node, ctes)

    def _operation(self, node: Node, ctes: Ctes) -> None:
        if "BETWEEN" in node["kind"]:
            self.facts.operators.update(Name(None, name) for name in ("<", "<=", ">", ">="))
        else:
            self.facts.operators.add(_dotted(node["name"]))
        self.visit([node.get("lexpr"), node.get("rexpr")], ctes)

    def _operator(self, name: list[Node], ctes: Ctes) -> None:
        self.facts.operators.add(_dotted(name))

    def _compares(self, node: Node, ctes: Ctes) -> None:
        """`CASE x WHEN` and `IN (SELECT ...)` use an operator that they do not name."""
        if "arg" in node or ("testexpr" in node and "operName" not in node):
            self.facts.operators.add(_EQUALS)
        self.visit(node, ctes)

    def _type(self, node: Node, ctes: Ctes) -> None:
        self.facts.types.append((_dotted(node["names"]), node.get("location", 0)))
        self.visit(node.get("typmods"), ctes)

    def _cast(self, node: Node, ctes: Ctes) -> None:
        if strings(node["typeName"]["names"])[-1] in ("regclass", "regtype"):
            self.facts.casts.append(node)
        self.visit(node, ctes)

    def _assignment(self, node: Node, ctes: Ctes) -> None:
        if node["colno"] == 1:  # the tree repeats the source of `SET (a, b) = ...` for each column
            self.visit(node, ctes)

    def _stray_relation(self, name: str, ctes: Ctes) -> None:
        raise Refusal(
            "statement", f'relation "{name}" is named where sqlgate cannot judge its use', "Leave that clause out."
        )


def _dotted(parts: list[Node]) -> Name:
    return _name(parts[-2]["String"]["sval"] if len(parts) > 1 else None, parts[-1]["String"]["sval"])


def _locked(select: Node, names: set[str]) -> Iterator[Node]:
    for kind, node in from_items(select.get("fromClause", [])):
        if not names or node.get("alias", {}).get("aliasname", node.get("relname")) in names:
            if kind == "RangeVar":
                yield node
            elif kind == "RangeSubselect":
                yield from _locked(node["subquery"]["SelectStmt"], set())


def _sort_labels(select: Node) -> list[str]:
    labels = {item["ResTarget"].get("name") for item in select.get("targetList", ())}
    keys = (strings(item["SortBy"]["node"].get("ColumnRef", {}).get("fields", [])) for item in select["sortClause"])
    return [parts[0] for parts in keys if len(parts) == 1 and parts[0] in labels]


def returned(statement: Node) -> list[Node]:
    return [item["ResTarget"] for item in statement.get("returningClause", {}).get("exprs", ())]


def _returned_stars(statement: Node) -> set[Mention]:
    columns = (item["val"].get("ColumnRef") for item in returned(statement))
    return {Mention(None, "*") for column in columns if column and "A_Star" in column["fields"][0]}


def arbiters(statement: Node) -> set[Mention]:
    elements = statement.get("onConflictClause", {}).get("infer", {}).get("indexElems", ())
    return {Mention(None, item["IndexElem"]["name"]) for item in elements if "name" in item["IndexElem"]}


def _from_item(kind: str) -> Callable[[Walker, Any, Ctes], None]:
    return lambda walker, node, ctes: walker._other_from_item(kind, node, ctes)


_HANDLERS: Final[dict[str, Callable[[Walker, Any, Ctes], None] | None]] = {
    **dict.fromkeys(("A_Const", "String", "ParamRef")),  # they hold no name
    "SelectStmt": Walker._select,
    "InsertStmt": Walker._insert,
    "UpdateStmt": lambda walker, node, ctes: walker._write(node, ctes, {"update"}),
    "DeleteStmt": lambda walker, node, ctes: walker._write(node, ctes, {"delete"}),
    "MergeStmt": Walker._merge,
    "RangeVar": Walker._relation,
    "relname": Walker._stray_relation,
    "FuncCall": Walker._call,
    "funccall": Walker._call,
    "ColumnRef": Walker._column,
    "A_Indirection": Walker._indirection,
    "A_Expr": Walker._operation,
    "operName": Walker._operator,
    "useOp": Walker._operator,
    "SubLink": Walker._compares,
    "CaseExpr": Walker._compares,
    "MultiAssignRef": Walker._assignment,
    "TypeCast": Walker._cast,
    "TypeName": Walker._type,
    "typeName": Walker._type,
    "ofTypename": Walker._type,
    **{
        kind: _from_item(kind)
        for kind in ("JoinExpr", "RangeSubselect", "RangeFunction", "RangeTableFunc", "JsonTable")
    },
}
