"""The two ways in which sqlgate says no: to its owner, and to an agent."""

import re
from collections.abc import Iterable
from typing import Any, Final

OVER_LIMIT: Final = "54000"
HELD: Final = "55000"
"""The SQLSTATE of a refusal that a person may overrule."""
_MAX_NAMED: Final = 5


class SqlgateError(Exception):
    """Something that the owner must put right. The message is complete, and holds no secret."""


class Refusal(Exception):
    """A verdict against an agent's request. It reaches the agent as a Postgres error."""

    def __init__(
        self,
        rule: str,
        message: str,
        hint: str = "",
        sqlstate: str = "42501",
        position: int | None = None,
        facts: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(rule, message, hint, sqlstate, position, facts)
        self.rule = rule
        self.message = message
        self.hint = hint
        self.sqlstate = sqlstate
        self.position = position  # a byte offset into the statement
        self.facts = facts
        """What decided it, as data for the ledger, where the rest of the record would not tell."""

    @property
    def is_mistake(self) -> bool:
        """Postgres would have refused it too."""
        return self.rule == "syntax" or self.rule.endswith(".unknown")

    @property
    def in_full(self) -> str:
        """The message with the way forward, since many tools drop HINT. A mistake keeps Postgres's own words."""
        if self.is_mistake or not self.hint:
            return self.message
        return f"{self.message.removesuffix('.')}. {self.hint}"

    def naming(self, tables: Iterable[str]) -> "Refusal":
        """With the full names of the tables at fault in its message, unless it has one of them already."""
        names = sorted(set(tables))
        words = (re.escape(name.partition(".")[2]) for name in names)
        if (
            not names
            or self.is_mistake
            or re.search(rf"(?:\.|\b(?:on|of|to|view) )(?:{'|'.join(words)})\b", self.message)
        ):
            return self
        return self.noting(f" (on {', '.join(names[:_MAX_NAMED])}{', ...' * (len(names) > _MAX_NAMED)})")

    def noting(self, remark: str = "", **facts: Any) -> "Refusal":
        """A copy with more in its message, or more facts."""
        known = (self.facts or {}) | facts
        return Refusal(self.rule, self.message + remark, self.hint, self.sqlstate, self.position, known or None)

    def __str__(self) -> str:
        return self.message
