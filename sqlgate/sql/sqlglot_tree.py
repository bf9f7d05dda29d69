"""The sqlglot tree of the query or write in a statement, within bounds that keep sqlglot safe to run.

Compiled sqlglot recurses on the C stack, where an overflow ends the process, and it backtracks. So the size and
the depth are bounded before it starts, and the nodes that it builds, discarded ones included, while it runs.
All three are counts, so a statement is within them on every machine or on none.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Final

from sqlglot import exp
from sqlglot.dialects.postgres import Postgres
from sqlglot.tokenizer_core import Token

from sqlgate.sql.shape import without_values
from sqlgate.sql.sqlglot_operands import folded
from sqlgate.sql.sqlglot_tokens import Reference, tokens_of

logging.getLogger("sqlglot").disabled = True  # its warnings quote the agent's text

MAX_BYTES: Final = 64 << 10
"""Not counting constants and comments, which statements of one shape do not share."""
MAX_TOKENS: Final = 12_000
MAX_DEPTH: Final = 400
_BRACKET_DEPTH: Final = 8
_NODES_PER_TOKEN: Final = 2
_SPARE_NODES: Final = 200

_OPENS, _CLOSES, _SEPARATES, _CHAINS = range(1, 5)
_ROLES: Final = {
    **dict.fromkeys(("(", "[", "case"), _OPENS),
    **dict.fromkeys((")", "]", "end"), _CLOSES),
    **dict.fromkeys((",", "and", "or", "when"), _SEPARATES),
    **dict.fromkeys(("join", "union", "intersect", "except"), _CHAINS),
}
_QUERY_WORDS: Final = frozenset({"select", "with", "values", "table", "insert", "update", "delete", "merge"})
_LAST_WORD_BEFORE_QUERY: Final = {"_declare": "for", "_prepare": "as", "_create": "as"}


class Unresolved(Exception):
    """sqlglot's reading of the statement cannot be had, or cannot be trusted. The argument says why."""


class _PostgresAsWritten(Postgres):
    INDEX_OFFSET = 0  # or the parser runs the optimizer on each subscript


_DIALECT: Final = _PostgresAsWritten()


@contextmanager
def parsed(sql: bytes, names: Collection[str | None], foldable: Collection[Reference] | None) -> Iterator[exp.Expr]:
    """sqlglot's own errors pass through.

    `names` are the words that Postgres's grammar took for names, and `foldable` its column references.
    Without those, no expression is folded.
    """
    bare = without_values(sql)
    if len(bare) > MAX_BYTES:
        raise Unresolved("too long")
    if b'&"' in bare or b'"*"' in bare:
        raise Unresolved("a name with Unicode escapes, or one that looks like a star")
    tokens = _query(tokens_of(bare, names))
    if len(tokens) > MAX_TOKENS:
        raise Unresolved("too long")
    _check_depth(tokens)
    parser = _DIALECT.parser(max_nodes=_NODES_PER_TOKEN * len(tokens) + _SPARE_NODES)
    (tree,) = parser.parse(tokens if foldable is None else folded(tokens, names, foldable), " ")
    if tree is None:
        raise Unresolved("not a query")
    try:
        yield tree
    finally:
        # Without its cycles the tree is freed at once. Left to the collector, it costs later statements milliseconds.
        for node in tree.bfs():
            node.parent = None


def _check_depth(tokens: list[Token]) -> None:
    """Any token may cost a level of recursion, until its list item, condition or bracket ends.

    That covers every kind of chain (signs, NOT, casts, subscripts) without listing them. A join or a set
    operation costs a level until its bracket ends.
    """
    depth = floor = 0
    opened: list[tuple[str, int, int]] = []
    for token in tokens:
        depth += 1
        if depth > MAX_DEPTH:
            raise Unresolved("too deep")
        role = _ROLES.get(token.text)
        if role is None:
            continue
        if role == _SEPARATES:
            depth = floor
        elif role == _OPENS:
            opened.append((token.text, depth, floor))
            depth = floor = depth + _BRACKET_DEPTH
        elif role == _CHAINS:
            depth = floor = floor + 2
        elif opened and (opened[-1][0] == "case") == (token.text == "end"):  # either word can also be a label
            _, depth, floor = opened.pop()


def _query(tokens: list[Token]) -> list[Token]:
    """Without the EXPLAIN, DECLARE, PREPARE, COPY or CREATE TABLE AS around it, most of which sqlglot cannot parse."""
    if tokens and tokens[0].text == "_explain":
        has_options = tokens[1].text == "(" and tokens[2].text not in ("(", *_QUERY_WORDS)
        tokens = tokens[_find(tokens, 2, ")") + 1 if has_options else 1 :]
        while tokens[0].text in ("_analyze", "_analyse", "_verbose"):
            tokens = tokens[1:]
    first = tokens[0].text if tokens else ""
    if first == "_copy" and tokens[1].text == "(":
        tokens = tokens[2 : _find(tokens, 2, ")")]
    elif first in _LAST_WORD_BEFORE_QUERY:
        tokens = tokens[_find(tokens, 1, _LAST_WORD_BEFORE_QUERY[first]) + 1 :]
        for ending in (["with", "_data"], ["with", "no", "_data"]):
            if [token.text for token in tokens[-len(ending) :]] == ending:
                tokens = tokens[: -len(ending)]
    if not tokens or tokens[0].text not in ("(", *_QUERY_WORDS):
        raise Unresolved("not a query")
    return tokens


def _find(tokens: list[Token], start: int, text: str) -> int:
    """The first such token outside brackets, or else the end."""
    depth = 0
    for index in range(start, len(tokens)):
        found = tokens[index].text
        if found == text and not depth:
            return index
        depth += (found == "(") - (found == ")")
    return len(tokens)
