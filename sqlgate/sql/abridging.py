"""Shortens a statement for a person, so that no comment, blank space or constant pushes the rest out of sight."""

import re
from typing import Final

from sqlgate.sql import grammar
from sqlgate.sql.shape import COMMENT_TOKENS

_STRING_TOKENS: Final = frozenset({"SCONST", "USCONST", "BCONST", "XCONST"})
_LONGEST_PIECE: Final = 200  # characters
_MAX_LINES: Final = 20
_BLANK: Final = re.compile(r"\s{40,}|(?:[^\S\n]*+\n){3,}")


def abridged(sql: str, most: int) -> str:
    """Comments and blank space go first, then long strings, and the middle last. Each cut says what it took."""
    if len(sql) <= 2 * _LONGEST_PIECE and sql.count("\n") < _MAX_LINES:
        return sql
    text = sql.encode(errors="replace")
    tokens = grammar.tokens_if_any(text)
    if len(short := _without(text, tokens, is_tight=False)) <= most:
        return short
    return _ends(_without(text, tokens, is_tight=True), most)


def _without(text: bytes, tokens: list[grammar.Token], *, is_tight: bool) -> str:
    pieces: list[str] = []
    at = 0
    for start, end, name in _with_comments_joined(tokens):
        piece = text[start:end].decode()
        if name in COMMENT_TOKENS and is_tight:
            piece = "/* … */"
        elif name in COMMENT_TOKENS and (len(piece) > _LONGEST_PIECE or piece.count("\n") > _MAX_LINES):
            piece = f"/* {len(piece):,} characters of comments */"
        elif name in _STRING_TOKENS and is_tight:
            piece = _ends(piece, _LONGEST_PIECE)
        pieces += [_narrowed(text[at:start]), piece]
        at = end
    return "".join([*pieces, _narrowed(text[at:])])


def _with_comments_joined(tokens: list[grammar.Token]) -> list[grammar.Token]:
    """A thousand short comments in a row hide as much as one long one."""
    joined: list[grammar.Token] = []
    for token in tokens:
        follows_one = token.name in COMMENT_TOKENS and joined and joined[-1].name in COMMENT_TOKENS
        joined.append(token._replace(start=joined.pop().start) if follows_one else token)
    return joined


def _narrowed(between: bytes) -> str:
    return _BLANK.sub(lambda blank: "\n" if "\n" in blank[0] else " ", between.decode())


def _ends(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    start, end = most * 3 // 5, most * 3 // 10
    return f"{text[:start]}… ({len(text) - start - end:,} more characters) …{text[-end:]}"
