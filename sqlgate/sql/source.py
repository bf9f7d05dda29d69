"""Where things end in a statement's text. The parse tree says only where they begin."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, Final

from sqlgate.sql import grammar
from sqlgate.sql.grammar import Node, Token
from sqlgate.sql.rewrite import Span
from sqlgate.sql.shape import COMMENT_TOKENS

OPEN, CLOSE, STAR, COMMA, DOT, SEMICOLON = (f"ASCII_{ord(c)}" for c in "()*,.;")
_DEPTH: Final = {OPEN: 1, "ASCII_91": 1, CLOSE: -1, "ASCII_93": -1}


def nodes(tree: Any, kind: str, *, skip: Collection[str] = ()) -> Iterator[Node]:
    """Every node of a kind, at any depth."""
    todo = [tree]
    while todo:
        node = todo.pop()
        if isinstance(node, dict):
            if kind in node:
                yield node[kind]
            if "A_Const" not in node:
                todo += [child for key, child in node.items() if key not in skip] if skip else node.values()
        elif isinstance(node, list):
            todo += node


class Source:
    """A valid statement's tokens, by index. Comments are left out, and a semicolon stands at the end."""

    def __init__(self, sql: bytes) -> None:
        self._sql = sql

    @cached_property
    def tokens(self) -> list[Token]:
        """Scanning costs more than parsing, and most statements need none."""
        tokens = [token for token in grammar.tokens(self._sql) if token.name not in COMMENT_TOKENS]
        return [*tokens, Token(len(self._sql), len(self._sql), SEMICOLON)]

    def at(self, position: int) -> int:
        return bisect_left(self.tokens, (position,))

    def name(self, index: int) -> str:
        return self.tokens[index].name if 0 <= index < len(self.tokens) else ""

    def span(self, first: int, after: int) -> Span:
        return Span(self.tokens[first].start, self.tokens[after - 1].end)

    def end_of(self, after: int) -> int:
        return self.tokens[after - 1].end

    def after_word(self, index: int) -> int:
        return index + (3 if self.name(index + 1) == "UESCAPE" else 1)

    def after_name(self, index: int) -> int:
        """Past a dotted name."""
        index = self.after_word(index)
        while self.name(index) == DOT:
            index = self.after_word(index + 1)
        return index

    def after_group(self, index: int) -> int:
        """Past the bracket that closes the one at this index."""
        return self.find(index + 1, ()) + 1

    def find(self, index: int, keywords: Collection[str]) -> int:
        """The first of these tokens outside brackets, or else the end of the enclosing group."""
        depth = 0
        while True:
            name = self.tokens[index].name
            is_label = name != COMMA and self.name(index - 1) in (DOT, "AS")
            if name == SEMICOLON or (depth == 0 and name in keywords and not is_label):
                return index
            depth += _DEPTH.get(name, 0)
            if depth < 0:
                return index
            index += 1

    def delimiters(self, position: int) -> list[int]:
        """The tokens round the arguments of the call that starts here: the brackets and the commas."""
        found = [self.after_name(self.at(position))]
        while len(found) == 1 or self.name(found[-1]) == COMMA:
            found.append(self.find(found[-1] + 1, (COMMA,)))
        return found

    def relation(self, node: Node) -> tuple[int, int]:
        """A RangeVar's tokens, with ONLY or a trailing star but without its alias."""
        first = self.at(node.get("location", 0))
        after = self.after_name(first)
        if node.get("inh"):
            return first, after + (self.name(after) == STAR)
        return (first - 1, after) if self.name(first - 1) == "ONLY" else (first - 2, after + 1)
