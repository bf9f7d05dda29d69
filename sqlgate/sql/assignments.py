"""Where the values come from that a statement puts in each column."""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from sqlgate.sql.grammar import strings
from sqlgate.sql.source import nodes

ID_GENERATORS: Final = frozenset(
    {"nextval", "gen_random_uuid", "uuidv4", "uuidv7", "uuid_generate_v1", "uuid_generate_v1mc", "uuid_generate_v4"}
)
_GIVEN: Final = ("A_Const", "ParamRef", "SetToDefault")


class Assignment(NamedTuple):
    """Of anything but a constant, a parameter or DEFAULT."""

    table: str
    """As written, without its schema."""
    column: str | int | None
    """Its name, or its place from 0. None stands for any."""
    generates_id: bool


def assignments(tree: Any) -> set[Assignment]:
    found = set()
    for kind in ("InsertStmt", "UpdateStmt", "MergeStmt"):
        for statement in nodes(tree, kind):
            for column, value in _values(kind, statement):
                while "TypeCast" in value:
                    value = value["TypeCast"]["arg"]
                if not any(given in value for given in _GIVEN):
                    calls = (strings(call["funcname"])[-1] for call in nodes(value, "FuncCall"))
                    found.add(Assignment(statement["relation"]["relname"], column, not ID_GENERATORS.isdisjoint(calls)))
    return found


def _values(kind: str, statement: dict[str, Any]) -> Iterator[tuple[str | int | None, Any]]:
    for clause in (statement, statement.get("onConflictClause", {})):
        yield from ((each["name"], each["val"]) for each in _targets(clause, "targetList"))
    for clause in nodes(statement.get("mergeWhenClauses", []), "MergeWhenClause"):
        if clause.get("commandType") == "CMD_INSERT":
            yield from _inserted([each["name"] for each in _targets(clause, "targetList")], clause.get("values", []))
        else:
            yield from ((each["name"], each["val"]) for each in _targets(clause, "targetList"))
    if kind == "InsertStmt" and "selectStmt" in statement:
        names = [each["name"] for each in _targets(statement, "cols")]
        for row in _rows(statement["selectStmt"]["SelectStmt"]):
            yield from _inserted(names, row)


def _targets(node: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return [each["ResTarget"] for each in node.get(key, ())]


def _rows(query: dict[str, Any]) -> Iterator[list[Any]]:
    todo = [query]
    while todo:
        query = todo.pop()
        todo += (query[side] for side in ("larg", "rarg") if side in query)
        yield from (row["List"]["items"] for row in query.get("valuesLists", ()))
        yield [each["val"] for each in _targets(query, "targetList")]


def _inserted(names: list[str], row: list[Any]) -> Iterator[tuple[str | int | None, Any]]:
    for place, value in enumerate(row):
        reference = value.get("ColumnRef", {}).get("fields") or value.get("A_Indirection", {}).get("indirection")
        if reference and "A_Star" in reference[-1]:  # it fills any number of columns
            yield from ((name, {}) for name in names[place:]) if names else [(None, {})]
            return
        yield names[place] if place < len(names) else place, value
