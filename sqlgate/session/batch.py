"""What the session remembers from one ReadyForQuery to the next."""

import re
from collections.abc import Sequence
from typing import Final

from sqlgate.admission.permit import Statement
from sqlgate.errors import Refusal
from sqlgate.sql.ddl import command_tag
from sqlgate.sql.facts import Kind
from sqlgate.sql.rewrite import Span
from sqlgate.sql.shape import without_comments
from sqlgate.trust.requests import SEND_AGAIN
from sqlgate.wire.framing import fields
from sqlgate.wire.messages import CLOSE, EXECUTE, PARSE, QUERY

_COMMITS: Final = re.compile(rb"(?i)[\s;]*(commit|end)\b").match
_QUOTED_CHARACTERS: Final = 60


class Batch:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._message = self._bind = b""
        self.statement: Statement | None = None
        """The one that the current message is about, to which a refusal is recorded."""
        self.named: Statement | None = None
        """What that statement names, if it is an EXECUTE or a FETCH."""
        self.has_portal = False
        """A portal has been bound or run, so ending the transaction early would lose something."""
        self.is_implicit_block = False
        """As Postgres has for the statements of one Query and, from 18, for a pipeline."""
        self._statements = 0
        self.is_committing = False
        """A change may have committed, and the agent has not heard yet."""
        self._last_commit: tuple[int, bool] | None = None
        """Of a change: its statement's number in the script, or 0 in a pipeline, and whether it had AND CHAIN."""
        self._script: tuple[bytes, Sequence[Span], int] = b"", (), 0
        self._changes_schema: bool | None = None
        self.is_repeated = False
        """Its statement is being sent again, after a review."""

    def begin_message(self, whole: bytes) -> None:
        self._message, self.statement, self.named, self.is_committing = whole, None, None, False
        if whole[0] in (PARSE, CLOSE):  # the latest Bind may now mean another statement
            self._bind = b""

    def count_statement(self) -> None:
        self._statements += 1

    def in_script(self, sql: bytes, spans: Sequence[Span], done: int) -> None:
        self._script, self.is_committing = (sql, spans, done), False

    @property
    def rest_of_script(self) -> list[bytes]:
        """The statements that follow the current one in its Query."""
        sql, spans, done = self._script
        return [sql[start:end] for start, end in spans[done:]]

    @property
    def script_commits(self) -> bool:
        return any(_COMMITS(without_comments(sql)) for sql in self.rest_of_script)

    @property
    def script_changes_schema(self) -> bool:
        if self._changes_schema is None:
            sql, spans, _ = self._script
            self._changes_schema = any(command_tag(sql[start:end]) for start, end in spans)
        return self._changes_schema

    def begin_commit(self) -> None:
        self.is_committing = True

    def end_commit(self) -> None:
        """The agent has been given its answer."""
        self.is_committing = False

    def note_commit(self, *, chain: bool) -> None:
        self._last_commit = self._script[2], chain

    @property
    def has_committed(self) -> bool:
        return self._last_commit is not None

    def with_commits(self, refusal: Refusal) -> Refusal:
        """Says where to resume, since sending the whole batch again would repeat what has committed."""
        if self._last_commit is None or refusal.is_mistake:
            return refusal
        (done, chain), (sql, spans, _) = self._last_commit, self._script
        ran, resume = (
            "This batch has committed up to its last COMMIT, CONCURRENTLY or VACUUM that succeeded",
            "after that",
        )
        if 0 < done < len(spans):
            text = " ".join(without_comments(sql[slice(*spans[done])]).decode(errors="replace").split())
            ran = f"This query has committed up to and including its statement {done}"
            resume = f"at statement {done + 1} ({text[:_QUOTED_CHARACTERS]}{'...' * (len(text) > _QUOTED_CHARACTERS)})"
        rest = refusal.hint.replace(SEND_AGAIN, "Tell the user; once a person approves it, send only the rest.")
        hint = f"{ran}. Do not send that part again: resume {resume}{', behind a new BEGIN' * chain}. {rest}".rstrip()
        return Refusal(refusal.rule, refusal.message, hint, refusal.sqlstate, refusal.position, refusal.facts)

    def is_about(self, statement: Statement | None, named: Statement | None = None) -> None:
        self.statement, self.named = statement, named

    def bound(self) -> None:
        self.has_portal, self._bind = True, self._message

    def executed(self) -> None:
        self.has_portal = True

    def set_implicit_block(self, is_on: bool) -> None:
        self.is_implicit_block = is_on

    def requests_to_repeat(self) -> list[bytes]:
        """The messages that would run the batch again, if it ran just one statement."""
        if self._statements != 1 or not self.statement or self.statement.admission.kind not in (Kind.QUERY, Kind.DDL):
            return []
        if self._message[0] == EXECUTE and self._bind and fields(self._message, 1)[0] == fields(self._bind, 1)[0]:
            return [self._bind, self._message]
        return [self._message] if self._message[0] == QUERY else []

    def repeat(self) -> None:
        self.is_repeated = True
