"""Where an expression's text begins and ends. The parse tree has one position for each node, and no ends."""

import re
from typing import Final

import msgspec

from sqlgate.sql import grammar
from sqlgate.sql.grammar import Node, Unparsable
from sqlgate.sql.rewrite import Span
from sqlgate.sql.source import CLOSE, COMMA, OPEN, SEMICOLON, Source

# Inside a JSON string every quote is escaped, so this matches only keys.
_POSITION: Final = re.compile(rb',?"(?:\w*location|\w*list_start|\w*list_end|stmt_len)":(-?\d+)')
_AFTER_A_CONDITION: Final = frozenset(
    {CLOSE, COMMA, SEMICOLON, "AND", "WHERE", "GROUP_P", "HAVING", "WINDOW", "ORDER", "LIMIT", "OFFSET", "FETCH", "FOR"}
    | {"UNION", "INTERSECT", "EXCEPT", "RETURNING", "ON", "USING", "WITH", "WHEN"}
    | {"JOIN", "INNER_P", "LEFT", "RIGHT", "FULL", "CROSS", "NATURAL"}
)
_MAX_TRIES: Final = 16


def without_positions(tree: Node | list[Node]) -> bytes:
    return _POSITION.sub(b"", msgspec.json.encode(tree))


def _positions(expression: Node) -> list[int]:
    return [at for at in map(int, _POSITION.findall(msgspec.json.encode(expression))) if at > 0]


def _parses_to(text: bytes, wanted: bytes) -> bool:
    try:
        (parsed,) = grammar.parse(b"SELECT WHERE " + text)
    except Unparsable:
        return False
    return without_positions(parsed["stmt"]["SelectStmt"]["whereClause"]) == wanted


def extent(sql: bytes, source: Source, expression: Node) -> Span:
    """The shortest run of tokens that parses to it. Each try is a parse, so this is for the owner's short texts."""
    positions = _positions(expression)
    leftmost, wanted = source.at(min(positions)), without_positions(expression)
    firsts = [leftmost]
    while source.name(firsts[-1] - 1) == OPEN:
        firsts.append(firsts[-1] - 1)
    for after in range(source.at(max(positions)) + 1, len(source.tokens)):
        for first in firsts:
            start, end = span = source.span(first, after)
            if _parses_to(sql[start:end], wanted):
                return span
    raise ValueError("no text parses to the expression")


def conjunct_extent(sql: bytes, source: Source, conjunct: Node, also_before: str = "AND") -> Span | None:
    """For one of the conditions that AND joins in a WHERE or an ON. It gives up after a few parses."""
    positions, wanted = _positions(conjunct), without_positions(conjunct)
    first = index = source.at(min(positions))
    last, tries = source.at(max(positions)), 0
    while tries < _MAX_TRIES:
        index = source.find(index, _AFTER_A_CONDITION | {also_before})
        if index > last:
            start, end = span = source.span(first, index)
            if _parses_to(sql[start:end], wanted):
                return span
            tries += 1
        if source.name(index) == CLOSE:  # of a bracket before its first operand, which has no position in the tree
            first -= 1
        if source.name(index) == SEMICOLON or (source.name(index) == CLOSE and source.name(first) != OPEN):
            break
        index += 1
    return None
