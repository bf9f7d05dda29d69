"""A statement's shape: its text with plain constants and comments cut out.

Statements of one shape share a verdict, so the shape must never hide structure. The pattern is
not a full scanner and need not be: a verdict is stored under a shape only if `is_sound` finds that
what remains holds no quote, dollar quote, comment or string prefix. Then each cut begins where
Postgres begins a token, and whatever else the pattern cuts there is one whole token too.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Final

from sqlgate.sql import grammar

# Each pattern starts with one class of characters, as the matcher can skip quickly to those, and then looks back.
_REST_OF_CONSTANT: Final = (
    rb"(?<=')[^']*+(?:''[^']*+)*+'|(?<=\d)(?<![\w$.\x80-\xff]\d)\d*+(?:\.\d++)?+(?![\w$.\x80-\xff])"
)
_REST_OF_COMMENT: Final = rb"(?<=/)\*[^*]*+(?<!/)\*/|(?<=-)-[^\n\r]*+"
_SLASH, _DASH, _QUOTE = b"/-'"
_CONSTANTS: Final = re.compile(rb"['0-9](?:%s)" % _REST_OF_CONSTANT)
VARYING: Final = re.compile(rb"['0-9/-](?:%s|%s)" % (_REST_OF_CONSTANT, _REST_OF_COMMENT))
_COMMENT_MARKS: Final = {b"/*": b"\0\1", b"--": b"\0\2"}

_NEGATED: Final = re.compile(rb"-(?:[\s(]|\0[\1\2])*+\0")
ShapeKey = bytes | tuple[bytes, bytes]

_QUOTED_NAME: Final = re.compile(rb'"[^"\0]*"')
_HAZARD: Final = re.compile(
    rb"""['"$/0-9\0]"""
    rb"""(?:(?<=\d)(?<![\w$]\d)|(?<=['"])|(?<=\$)(?!\d)|(?<=/)\*|(?<=[\w&\x80-\xff]\0)(?![\1\2]))"""
)
_VALUE_TOKENS: Final = frozenset({"SCONST", "USCONST", "BCONST", "XCONST", "ICONST", "FCONST"})
COMMENT_TOKENS: Final = frozenset({"SQL_COMMENT", "C_COMMENT"})
_LONGEST_NORMALIZED: Final = 4096
_LONGEST_BARE: Final = 4 * _LONGEST_NORMALIZED


@lru_cache(maxsize=1)  # several steps of judging one statement ask for it
def shape_of(sql: bytes) -> bytes:
    if (_SLASH in sql and b"/*" in sql) or (_DASH in sql and b"--" in sql):  # one byte is found ten times as fast
        return VARYING.sub(lambda cut: _COMMENT_MARKS.get(cut[0][:2], b"\0"), sql)
    return _CONSTANTS.sub(b"\0", sql)


def shape_key(sql: bytes, shape: bytes) -> ShapeKey:
    """A minus sign is part of a number, but an operator before a string. So beside one, the kinds of constant count."""
    if _QUOTE in sql and _DASH in shape and _NEGATED.search(shape):
        return shape, bytes(cut[0] == _QUOTE for cut in VARYING.findall(sql))
    return shape


def without_comments(sql: bytes) -> bytes:
    """Only where they can be told apart for certain."""
    if (b"/*" in sql or b"--" in sql) and is_sound(shape_of(sql)):
        return VARYING.sub(lambda cut: b" " if cut[0][:2] in _COMMENT_MARKS else cut[0], sql).strip()
    return sql.strip()


@lru_cache(maxsize=1)
def is_sound(shape: bytes) -> bool:
    # After U&"name", a constant can be the name's escape character.
    return b'&"' not in shape and not _HAZARD.search(_QUOTED_NAME.sub(b" ", shape))


@lru_cache(maxsize=1)
def without_values(sql: bytes) -> bytes:
    """Valid SQL with a zero byte for each constant, and a space for each comment."""
    if is_sound(shape := shape_of(sql)):
        return shape.replace(b"\0\1", b" ").replace(b"\0\2", b" ")
    pieces, at = [], 0
    for start, end, name in grammar.tokens(sql, only=_VALUE_TOKENS | COMMENT_TOKENS):
        pieces += [sql[at:start], b"\0" if name in _VALUE_TOKENS else b" "]
        at = end
    return b"".join(pieces) + sql[at:]


def normalized(sql: bytes) -> str:
    """Valid SQL without its values and comments: what the ledger's chain may keep."""
    return _shortened(without_values(sql))


def normalized_parts(parts: Iterable[bytes]) -> str:
    """The same, for text that is cut between tokens. It takes only the parts that will show."""
    bare = b""
    for part in parts:
        if len(bare := bare + without_values(part)) >= _LONGEST_BARE:
            break
    return _shortened(bare)


def _shortened(bare: bytes) -> str:
    text = b" ".join(bare[:_LONGEST_BARE].replace(b"\0", b"?").split()).decode(errors="ignore")
    return text if len(text) <= _LONGEST_NORMALIZED else text[:_LONGEST_NORMALIZED] + "..."
