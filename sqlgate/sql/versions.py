"""Reads a statement as the server will. The grammar is Postgres 18's, and the server may be older.

To Postgres 15, `json_value(a, b)` is no syntax but a call of whatever function has that name. So before parsing,
each keyword that the server lacks gives way to an identifier of the same length, which keeps every position.
"""

import re
from typing import Any, Final

from sqlgate.sql import grammar
from sqlgate.sql.grammar import Node
from sqlgate.sql.source import OPEN, Source

GRAMMAR_VERSION: Final = 180_000
# The other new keywords are unreserved, and stand only where an older server finds a syntax error.
# So do the new forms of numbers.
_KEYWORDS_SINCE: Final = {
    **dict.fromkeys(("JSON_ARRAY", "JSON_ARRAYAGG", "JSON_OBJECT", "JSON_OBJECTAGG", "SYSTEM_USER"), 160_000),
    **dict.fromkeys(("JSON", "JSON_EXISTS", "JSON_QUERY", "JSON_SCALAR", "JSON_SERIALIZE"), 170_000),
    **dict.fromkeys(("JSON_TABLE", "JSON_VALUE", "MERGE_ACTION"), 170_000),
}
_VERTICAL_TAB_ESCAPE_SINCE: Final = 170_000
_LAST_CHANGE: Final = max(_VERTICAL_TAB_ESCAPE_SINCE, *_KEYWORDS_SINCE.values())
_MAY_DIFFER: Final = re.compile(
    rb"json(?:\s*(?:\(|/\*|--)|_(?:array|object|exists|query|scalar|serialize|table|value)(?:agg)?\b)"
    rb"|system_user|merge_action|\\v"
)
_ESCAPE: Final = re.compile(rb"\\(v)|(\\.)", re.DOTALL)


def parse(sql: bytes, version: int) -> list[Node]:
    """One RawStmt per statement in the text."""
    if version >= _LAST_CHANGE or not _MAY_DIFFER.search(lowered := sql.lower()):
        return grammar.parse(sql)
    try:
        tokens = (source := Source(sql)).tokens
    except Exception:  # the scanner's own error, which the parser words as a refusal
        grammar.parse(sql)
        raise
    text, words = bytearray(sql), {}
    for index, (start, end, token) in enumerate(tokens):
        if version < _KEYWORDS_SINCE.get(token, 0) and (token != "JSON" or source.name(index + 1) == OPEN):
            stand_in = lowered[start : start + 1] + b"$" + lowered[start + 2 : end]
            text[start:end], words[stand_in.decode()] = stand_in, token.lower()
        elif token == "SCONST" and lowered.startswith(b"e", start) and version < _VERTICAL_TAB_ESCAPE_SINCE:
            text[start:end] = _ESCAPE.sub(rb"\1\2", sql[start:end]).ljust(end - start)
    statements = grammar.parse(bytes(text))
    _restore(statements, words)
    return statements


def _restore(tree: Any, words: dict[str, str]) -> None:
    todo = [tree] if words else []
    while todo:
        node = todo.pop()
        for key, child in node.items() if type(node) is dict else enumerate(node):
            if type(child) is str:
                node[key] = words.get(child, child)
            elif type(child) in (dict, list):
                todo.append(child)
