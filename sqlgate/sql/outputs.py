"""The column names that a subquery, a CTE or a function in FROM is certain to have."""

from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.walk import returned


def output_names(item: Node, aliases: dict[str, list[Node]]) -> list[str]:
    ((kind, node),) = item.items()
    if renamed := node.get("alias", {}).get("colnames") or node.get("aliascolnames"):
        return strings(renamed)
    if kind == "RangeVar":
        ctes = [other for other in aliases.get(node["relname"], ()) if "CommonTableExpr" in other]
        return output_names(ctes[0], aliases) if len(ctes) == 1 else []
    if "coldeflist" in node:
        return [column["ColumnDef"]["colname"] for column in node["coldeflist"]]
    query: Node = next(iter((node.get("subquery") or node.get("ctequery") or {"": {}}).values()))
    while "larg" in query:
        query = query["larg"]
    targets = (
        returned(query) if "relation" in query else [t["ResTarget"] for t in query.get("targetList", ())]
    )
    return [name for target in targets if (name := target.get("name") or _implied_name(target["val"]))]


def may_go_by(item: Node, name: str) -> bool:
    """Whether a FROM item that has no alias can be referred to by this name."""
    ((kind, node),) = item.items()
    if kind == "RangeFunction":
        return _implied_name(node["functions"][0]["List"]["items"][0]) in (None, name)
    return (kind, name) in (("RangeTableFunc", "xmltable"), ("JsonTable", "json_table"))


def _implied_name(value: Node) -> str | None:
    while "TypeCast" in value:
        value = value["TypeCast"]["arg"]
    parts = value.get("ColumnRef", {}).get("fields") or value.get("FuncCall", {}).get("funcname")
    return strings(parts)[-1] if parts else None
