"""Keeps passwords out of the ledger, in statements that never ran.

Replay judges the text that is kept, so it must be refused for the same reason: SQL stays SQL, and the rest stays wrong.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Final

from sqlgate.errors import Refusal
from sqlgate.sql import grammar
from sqlgate.sql.grammar import Token
from sqlgate.sql.shape import COMMENT_TOKENS
from sqlgate.sql.source import CLOSE, COMMA, OPEN, Source

_NAME: Final = rb"pas+w(?:or|ro|o|r)?d|passphrase|(?<![a-z])pwd\b|secret(?!s\b|ar)|api_?key"
_NAMES_ONE: Final = re.compile(_NAME, re.IGNORECASE)
_GAP: Final = rb"(?:\s|/\*.{0,200}?\*/|--[^\n]{0,200}\n){1,200}+"
# It stops at the next URL, or a run of them would take quadratic time.
_IN_A_URL: Final = rb"://[^\s/:@']*+:(?=(?:(?!://)[^\s@'])*+@)"
_HAS_A_LOGIN: Final = rb"role|user|group|login|subscription|server|foreign"
# The verb at the start may be misspelt.
_MAY_CARRY_ONE: Final = re.compile(
    rb"(?is)%b|identified\s+by|%b|(?:\b(?:alter|create|import)|\A\s*+(?:alt|cr)\w*+)%b(?:%b)\b"
    % (_NAME, _IN_A_URL, _GAP, _HAS_A_LOGIN)
)
_STARTS_FREE_TEXT: Final = re.compile(rb"""['"$]|--|/\*""")
# Their first argument is what the agent was after, and the verdict depends on it.
_TAKES_A_NAME: Final = re.compile(
    rb"(?i)set_config|current_setting|nextval|setval|pg_(read_\w*file|ls_dir|stat_file)|lo_import"
)
_ENDS_A_VALUE: Final = (COMMA, "WHERE", "FROM", "RETURNING", "AND", "OR")
_WITHHELD: Final = b"'[withheld by sqlgate]'"
# Not scanning's marker, which a replay under a policy that allows the write would refuse.
_WITHHELD_VALUE: Final = b"'[password withheld]'"
_LONGEST_PARSED: Final = 64 << 10


def without_passwords(sql: bytes) -> bytes:
    """Withholds every string and comment of a statement that speaks of a password, a role or a remote server.

    Text that is not SQL is cut where it first does so, or at an earlier quote or comment.
    """
    if not (mention := _MAY_CARRY_ONE.search(sql)):
        return sql
    if not _is_short_sql(sql):
        free_text = _STARTS_FREE_TEXT.search(sql, 0, mention.end())
        return sql[: free_text.start() if free_text else mention.end()] + b" ... " + _WITHHELD
    source = Source(sql)
    strings = (index for index in range(len(source.tokens)) if not _is_a_name(sql, source, index))
    comments = [(comment, b" ") for comment in grammar.tokens(sql, only=COMMENT_TOKENS)]
    return _replaced(sql, [*_withheld(source, strings, _WITHHELD), *comments])


def without_password_values(sql: bytes) -> bytes:
    """For a statement that another policy could allow: withholds only what it gives to a column of passwords."""
    if not (_NAMES_ONE.search(sql) and _is_short_sql(sql)):
        return sql
    source = Source(sql)
    values: set[int] = set()
    for index, (start, end, name) in enumerate(source.tokens):
        if index in values or name.endswith("SCONST") or not _NAMES_ONE.search(sql[start:end]):
            continue
        if source.name(index + 1) == "ASCII_61":  # =
            values.update(range(index, source.find(index, _ENDS_A_VALUE)))
        elif source.name(index - 1) in (OPEN, COMMA) and source.name(index + 1) in (COMMA, CLOSE):
            after_list = source.find(index, ()) + 1
            if source.name(after_list) in ("VALUES", "SELECT", "WITH", "OVERRIDING", "ASCII_61", OPEN):
                values.update(range(after_list, len(source.tokens)))
                break
    return _replaced(sql, _withheld(source, values, _WITHHELD_VALUE))


def _is_a_name(sql: bytes, source: Source, index: int) -> bool:
    return source.name(index - 1) == OPEN and bool(_TAKES_A_NAME.fullmatch(sql, *source.tokens[index - 2][:2]))


def _withheld(source: Source, indexes: Iterable[int], marker: bytes) -> Iterator[tuple[Token, bytes]]:
    """The strings among these tokens, each with its UESCAPE clause."""
    for index in indexes:
        token = source.tokens[index]
        if token.name.endswith("SCONST") and source.name(index - 1) != "UESCAPE":
            yield token._replace(end=source.end_of(source.after_word(index))), marker


def _replaced(sql: bytes, replacements: Iterable[tuple[Token, bytes]]) -> bytes:
    pieces, at = [], 0
    for token, text in sorted(replacements):
        if token.start >= at:
            pieces += [sql[at : token.start], text]
            at = token.end
    return b"".join(pieces) + sql[at:]


def _is_short_sql(sql: bytes) -> bool:
    try:
        return len(sql) <= _LONGEST_PARSED and grammar.parse(sql) is not None
    except Refusal:
        return False
