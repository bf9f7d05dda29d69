"""The column names that a FROM item is certain to have. Leaving one out is safe; a wrong one is not."""

from typing import Final

from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.walk import returned

_DEEPEST: Final = 16


class Outputs:
    def __init__(self, aliases: dict[str, list[Node]], tables: dict[int, list[str]]) -> None:
        """`tables` has the columns of each RangeVar that is no CTE, by the node's id."""
        self._aliases, self._tables = aliases, tables
        self._known: dict[int, list[str]] = {}

    def of(self, item: Node, depth: int = 0) -> list[str]:
        """Each name once. Stars over stars would otherwise multiply both the work and the list."""
        ((kind, node),) = item.items()
        if id(node) not in self._known:
            self._known[id(node)] = []  # a recursive CTE adds nothing to itself
            self._known[id(node)] = list(dict.fromkeys(self._of(kind, node, depth)))
        return self._known[id(node)]

    def _of(self, kind: str, node: Node, depth: int) -> list[str]:
        renamed = strings(node.get("alias", {}).get("colnames") or node.get("aliascolnames", []))
        if id(node) in self._tables:
            return renamed + self._tables[id(node)][len(renamed) :]
        if renamed or depth > _DEEPEST:
            return renamed
        if kind == "RangeVar":
            ctes = [other for other in self._aliases.get(node["relname"], ()) if "CommonTableExpr" in other]
            return self.of(ctes[0], depth + 1) if len(ctes) == 1 else []
        if kind == "JoinExpr":
            if "join_using_alias" in node:
                return strings(node["usingClause"])
            return self.of(node["larg"], depth + 1) + self.of(node["rarg"], depth + 1)
        if "coldeflist" in node:
            return [column["ColumnDef"]["colname"] for column in node["coldeflist"]]
        query = node.get("subquery") or node.get("ctequery")
        return self._of_query(next(iter(query.values())), depth) if query else []

    def _of_query(self, query: Node, depth: int) -> list[str]:
        while "larg" in query:
            query = query["larg"]
        names, has_star = [], False
        for target in returned(query) or [item["ResTarget"] for item in query.get("targetList", ()) if "op" in query]:
            value = target["val"]
            while "TypeCast" in value:
                value = value["TypeCast"]["arg"]
            parts = strings(value.get("ColumnRef", {}).get("fields") or value.get("FuncCall", {}).get("funcname", []))
            if parts == ["*"] and not has_star:
                has_star = True
                names += [name for item in query.get("fromClause", ()) for name in self.of(item, depth + 1)]
            elif parts[-1:] != ["*"] and "A_Indirection" not in value:
                names += [target["name"]] if "name" in target else parts[-1:]
        return names


def may_go_by(item: Node, name: str) -> bool:
    """Whether a FROM item that has no alias can be referred to by this name."""
    ((kind, node),) = item.items()
    if kind == "RangeFunction":
        call = node["functions"][0]["List"]["items"][0].get("FuncCall")
        return call is None or strings(call["funcname"])[-1] == name
    return (kind, name) in (("RangeTableFunc", "xmltable"), ("JsonTable", "json_table"))
