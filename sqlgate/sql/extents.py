"""Where an expression's text begins and ends. The parse tree has one position for each node, and no ends."""

import re
from typing import Final

import msgspec

from sqlgate.sql import grammar
from sqlgate.sql.grammar import Node, Unparsable
from sqlgate.sql.rewrite import Span
from sqlgate.sql.source import OPEN, Source

# Inside a JSON string every quote is escaped, so this matches only keys.
_POSITION: Final = re.compile(rb',?"(?:\w*location|\w*list_start|\w*list_end|stmt_len)":(-?\d+)')


def without_positions(tree: Node | list[Node]) -> bytes:
    return _POSITION.sub(b"", msgspec.json.encode(tree))


def extent(sql: bytes, source: Source, expression: Node) -> Span:
    """The shortest run of tokens that parses to it. Each try is a parse, so this is for the owner's short texts."""
    positions = [at for at in map(int, _POSITION.findall(msgspec.json.encode(expression))) if at > 0]
    leftmost, wanted = source.at(min(positions)), without_positions(expression)
    firsts = [leftmost]
    while source.name(firsts[-1] - 1) == OPEN:
        firsts.append(firsts[-1] - 1)
    for after in range(source.at(max(positions)) + 1, len(source.tokens)):
        for first in firsts:
            start, end = span = source.span(first, after)
            try:
                (parsed,) = grammar.parse(b"SELECT WHERE " + sql[start:end])
            except Unparsable:
                continue
            if without_positions(parsed["stmt"]["SelectStmt"]["whereClause"]) == wanted:
                return span
    raise ValueError("no text parses to the expression")
