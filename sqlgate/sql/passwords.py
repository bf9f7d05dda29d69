"""Keeps passwords out of the ledger, in statements that never ran."""

import re
from typing import Final

from sqlgate.errors import Refusal
from sqlgate.sql import grammar
from sqlgate.sql.shape import COMMENT_TOKENS

_NAME: Final = rb"passw(?:or)?d|passphrase|\bpwd\b|secret|api_?key"
_NAMES_ONE: Final = re.compile(rb"(?i)(?:%b)\w*['\"]?\Z" % _NAME)
# As in a connection string, a URL, or the body of a DO block.
_LEADS_TO_ONE: Final = re.compile(rb"(?i)(?:%b)\w*(?=\s*=|\s+(?:[EU]&?)?['$])|://[^\s/:@']*:(?=[^\s@']*@)" % _NAME)
_MENTION: Final = re.compile(rb"(?i)%b|identified\s+by|://[^\s/:@']*:(?=[^\s@']*@)" % _NAME)
_BETWEEN: Final = (b"=", b",", b"to")
_WITHHELD: Final = b"'[withheld by sqlgate]'"
_LONGEST_PARSED: Final = 64 << 10


def without_passwords(sql: bytes) -> bytes:
    """Replaces each string that is one, or holds one. Text that is not SQL is cut where it first speaks of one."""
    if not (mention := _MENTION.search(sql)):
        return sql
    if len(sql) > _LONGEST_PARSED or not _is_sql(sql):
        return sql[: mention.end()] + b" ... " + _WITHHELD
    pieces, at, previous = [], 0, b""
    for start, end, name in grammar.tokens(sql):
        word = sql[start:end]
        if name.endswith("SCONST") and (_NAMES_ONE.search(previous) or _LEADS_TO_ONE.search(word)):
            pieces += [sql[at:start], _WITHHELD]
            at = end
        if name not in COMMENT_TOKENS and word.lower() not in _BETWEEN:
            previous = word
    return b"".join(pieces) + sql[at:]


def _is_sql(sql: bytes) -> bool:
    try:
        grammar.parse(sql)
    except Refusal:
        return False
    return True
