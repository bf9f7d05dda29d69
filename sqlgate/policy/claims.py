"""Claims: what a credential says about whom the agent acts for, and the places where a policy names one.

The gate judges a condition with a *marker*, a string constant, in place of each `:name`. So one verdict serves every
credential, and the values are put in last, by `admission/claim_slots.py`.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any, Final, NamedTuple, Self

from sqlgate.errors import Refusal
from sqlgate.sql import grammar

ALL: Final = "claims"
"""`:claims` is all of them, as JSON."""
NAME: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
MARK: Final = "sqlgate puts the value of a claim in the place of this constant, namely of "
"""Longer than any identifier, so that no alias can hold it."""
MAX_BYTES: Final = 16 << 10
_SUBJECT: Final = "sub"
_ENDS_A_VALUE: Final = ("IDENT", "ICONST", "ASCII_41", "ASCII_93")


class Claims(NamedTuple):
    """As JSON values: a token's may be numbers, lists or objects."""

    given: Mapping[str, Any] = {}

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        """Raises ValueError for what Postgres could not take as text."""
        try:
            size = len(json.dumps(given, ensure_ascii=False, allow_nan=False).encode())
        except (TypeError, ValueError, RecursionError):
            raise ValueError("a claim must be valid text, or another JSON value") from None
        if size > MAX_BYTES:
            raise ValueError(f"the claims are over {MAX_BYTES >> 10}KB")
        if any(isinstance(value, str) and "\0" in value for value in given.values()):
            raise ValueError("a claim cannot hold a NUL character")
        return cls(given)

    def text(self, name: str) -> str | None:
        """What `:name` stands for. None if that claim is missing, null or empty."""
        value = self.given if name == ALL else self.given.get(name)
        if type(value) is int:  # each statement may ask, and this is ten times as fast as JSON's encoder
            return str(value)
        return None if value in (None, "") else value if isinstance(value, str) else json.dumps(value)

    def required(self, name: str) -> str:
        if (text := self.text(name)) is None:
            raise Refusal("claim", f'the credential lacks the claim "{name}"', "Ask for a new one.", "28000")
        return text

    def missing(self, required: Collection[str]) -> list[str]:
        return [name for name in required if self.text(name) is None]

    def identity(self, required: Collection[str]) -> dict[str, str]:
        """Those that say whose credential it is. The ledger records them, and an approval is bound to them."""
        return {name: text for name in sorted({*required, _SUBJECT}) if (text := self.text(name))}


NO_CLAIMS: Final = Claims()


def named_by_setting(value: str) -> str | None:
    """The claim that a pinned setting's value stands for."""
    return value[1:] if value.startswith(":") and NAME.fullmatch(value, 1) else None


def named_in(condition: str) -> list[str]:
    return [name for name, _, _ in _uses(condition.encode())]


@lru_cache(maxsize=4096)
def marked(condition: str) -> str:
    """The condition as SQL that parses."""
    sql = condition.encode()
    for name, start, end in reversed(list(_uses(sql))):
        sql = b"%b '%b%b' %b" % (sql[:start], MARK.encode(), name.encode(), sql[end:])
    return sql.decode()


def _uses(sql: bytes) -> Iterator[tuple[str, int, int]]:
    """The name and span of each `:name` outside strings and comments. A colon in an array's slice is none."""
    if b":" not in sql.replace(b"::", b""):
        return
    try:
        grammar.parse(b"SELECT WHERE " + sql)
        return
    except Refusal:
        tokens, depth = grammar.tokens_if_any(sql), 0
    for index, colon in enumerate(tokens[:-1]):
        depth += (colon.name == "ASCII_91") - (colon.name == "ASCII_93")
        word = tokens[index + 1]
        name = sql[word.start : word.end].decode()
        is_slice = depth and tokens[index - 1].name in _ENDS_A_VALUE
        if colon.name == "ASCII_58" and colon.end == word.start and NAME.fullmatch(name) and not is_slice:
            yield name, colon.start, word.end
