"""Qualifies operators, where that leaves a statement's structure as it was."""

from collections.abc import Collection
from typing import Any

from sqlgate.errors import Refusal
from sqlgate.sql import versions
from sqlgate.sql.facts import Name
from sqlgate.sql.grammar import Node, strings
from sqlgate.sql.rewrite import Edit, Rewrite
from sqlgate.sql.source import Source, nodes
from sqlgate.sql.statements import facts_of

_WRITTEN_OUT = ("AEXPR_OP", "AEXPR_OP_ANY", "AEXPR_OP_ALL")


def as_built_in(sql: bytes, names: Collection[str], version: int) -> list[Edit] | None:
    """Edits that write each of these operators as OPERATOR(pg_catalog.name).

    None if that cannot be done: IN, CASE and the like imply an operator, and the long form has another precedence.
    """
    source, before = Source(sql), versions.parse(sql, version)
    edits = {}
    for test in nodes(before, "A_Expr"):
        if test["kind"] in _WRITTEN_OUT and len(test["name"]) == 1 and (name := strings(test["name"])[0]) in names:
            start, end, _ = source.tokens[source.at(test["location"])]
            edits[start] = Edit(start, end, [f" OPERATOR(pg_catalog.{name}) "])
            test["name"].insert(0, {"String": {"sval": "pg_catalog"}})
    try:
        after = versions.parse(Rewrite(sql, [*edits.values()], for_shape=False).apply(sql), version)
    except Refusal:
        return None
    if _structure(before) != _structure(after):
        return None
    left = facts_of(after[0]["stmt"]).operators
    return None if any(Name(None, name) in left for name in names) else [*edits.values()]


def _structure(node: Any) -> Node | list[Any] | object:
    if type(node) is dict:
        positions = ("location", "_start", "_end", "_len")
        return {key: _structure(child) for key, child in node.items() if not key.endswith(positions)}
    return [_structure(child) for child in node] if type(node) is list else node
