"""The send buffer, and waiting for the server's replies. It is part of `Upstream`, and checks nothing."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Final

from sqlgate.admission.permit import Statement
from sqlgate.integrity.snapshot import Row
from sqlgate.session import internal
from sqlgate.session.commands import MORE_INPUT, CancelQuery
from sqlgate.session.downstream import Downstream
from sqlgate.session.exceptions import Failed
from sqlgate.session.execution import Execution
from sqlgate.session.internal import ONCE, InternalStatement
from sqlgate.session.portal import Prepared
from sqlgate.session.replies import BOUND, CLOSED, DESCRIBED, EXECUTED, PARSED, QUERIED, Expected, Replies
from sqlgate.session.transaction import Transaction
from sqlgate.wire import messages
from sqlgate.wire.messages import FLUSH_MESSAGE, STATEMENT, SYNC_MESSAGE

_MAX_UNSENT: Final = 64  # requests; then the server starts on them, and other sessions get a turn
_CANCEL_AFTER: Final = 1 << 20  # bytes of a refused result; a shorter one ends sooner than a cancel arrives
_LARGE_REQUEST: Final = 1 << 16
_EXPLAIN: Final = b"EXPLAIN (FORMAT JSON) "
_MAX_PREPARED: Final = 256  # of the gate's own statements, each of which takes the server's memory
_internal_statement: Final = lru_cache(maxsize=1024)(InternalStatement)
_BOUND, _CLOSED = Expected(BOUND), Expected(CLOSED)


class Pipeline:
    def __init__(self, replies: Replies, transaction: Transaction, downstream: Downstream) -> None:
        self._replies, self._transaction, self._downstream = replies, transaction, downstream
        self._out: list[bytes] = []
        self._prepared: set[bytes] = set()
        self.is_unsynced = False
        self.has_unsynced_run = False
        """One of the gate's own statements has been executed since the last Sync."""
        self.is_waiting = False
        """The session can do nothing until the last reply is in."""
        self.in_flight = False
        """A statement has been sent and not waited for."""

    @property
    def has_output(self) -> bool:
        return bool(self._out)

    @property
    def is_full(self) -> bool:
        return len(self._out) > _MAX_UNSENT

    @property
    def is_caught_up(self) -> bool:
        """Nothing has been sent since the last wait, and that ended with a Sync."""
        return not (self.is_unsynced or self.in_flight or self._replies.owed)

    def take(self) -> bytes:
        data = b"".join(self._out)
        self._out.clear()
        return data

    def send(self, data: bytes, expected: Expected) -> None:
        if self._replies.is_skipping:
            if expected.undo:
                expected.undo()
            return
        self._out.append(data)
        self._replies.expect(expected)
        # A Query ends as a Sync does, unless an error ahead of it makes the server skip it.
        if expected.ends is not QUERIED:
            self.is_unsynced = True
            if len(data) > _LARGE_REQUEST:
                # A request is kept until it is answered, and the server sits on hundreds of short answers.
                self._out.append(FLUSH_MESSAGE)

    def send_whole(self, data: bytes, expected: Expected) -> None:
        """A read with its own Sync, while nothing else is owed."""
        self._out.append(data)
        self._replies.expect_whole(expected)

    def send_run(self, data: bytes, expected: Expected) -> None:
        self.in_flight = True
        self.send(data, expected)

    def send_unanswered(self, data: bytes) -> None:
        """A Flush, or the data of a COPY."""
        self._out.append(data)

    def run(self, statement: InternalStatement) -> list[Row]:
        """The rows are there after `wait`."""
        if statement.name not in self._prepared:
            self._prepare(statement)
        return self._collect(statement.run)

    def end_transaction(
        self, statement: InternalStatement, execution: Execution | None, if_not_run: Callable[[], object] | None = None
    ) -> None:
        """With an execution, it stands in for a statement of the agent's."""
        if statement.name not in self._prepared:
            self._prepare(statement)
        self._run_as(statement.run_as_ending, execution, if_not_run)

    def close_portal(self, statement: InternalStatement) -> None:
        self.send(messages.close(messages.PORTAL, statement.name), _CLOSED)

    def run_once_as(self, sql: bytes, execution: Execution) -> None:
        self.parse_once(sql)
        self._run_as(internal.run(ONCE), execution, None)
        self.send(b"", _CLOSED)

    def _run_as(self, request: bytes, execution: Execution | None, if_not_run: Callable[[], object] | None) -> None:
        self.send(request, _BOUND)
        self.send(b"", Expected(EXECUTED, for_agent=bool(execution), execution=execution, undo=if_not_run))

    def _prepare(self, statement: InternalStatement, takes_error: Callable[[str], object] | None = None) -> None:
        self._prepared.add(statement.name)
        undo = partial(self._prepared.discard, statement.name)
        self.send(statement.parse, Expected(PARSED, undo=undo, takes_error=takes_error))

    def attempt(self, sql: str, values: Sequence[bytes]) -> tuple[list[Row], list[str]]:
        """An error that it causes itself is kept from the agent, and its SQLSTATE goes in the second list."""
        statement, rows, errors = _internal_statement(sql), list[Row](), list[str]()
        name = statement.name
        if name not in self._prepared and len(self._prepared) < _MAX_PREPARED:
            self._prepare(statement, errors.append)
        elif name not in self._prepared:
            self.send(messages.close(STATEMENT, name := ONCE), _CLOSED)
            self.send(messages.parse(ONCE, sql.encode()), Expected(PARSED, takes_error=errors.append))
        self.has_unsynced_run = True
        self.send(
            internal.run(name, internal.parameters_of(values)),
            Expected(CLOSED, collected=rows, takes_error=errors.append),
        )
        return rows, errors

    def run_once(self, sql: bytes) -> list[Row]:
        """For text that is all the gate's own."""
        self.parse_once(sql)
        return self._collect(internal.run(ONCE))

    def explain(self, statement: Statement, query: bytes) -> list[Row]:
        """Plans the query in a statement, with its parameters. An error is that statement's."""
        before, found, _ = statement.sent().partition(query)
        shift = (len(before.decode()) if found else -len(query)) - len(_EXPLAIN)
        types, rows = statement.described_types or statement.types or b"\0\0", list[Row]()
        request = messages.parse(ONCE, statement.stamp.encode(_EXPLAIN + query), types)
        self.send(messages.close(STATEMENT, ONCE), _CLOSED)
        self.send(request, Expected(PARSED, statement=statement, shift=shift))
        self.has_unsynced_run = True
        request = internal.run(ONCE, messages.without_result_formats(statement.bound))
        self.send(request, Expected(CLOSED, statement=statement, collected=rows, shift=shift))
        return rows

    def parse_once(self, sql: bytes, about: Statement | None = None, types: bytes = b"") -> None:
        self.send(messages.close(STATEMENT, ONCE), _CLOSED)
        self.send(messages.parse(ONCE, sql, types or b"\0\0"), Expected(PARSED, statement=about))

    def describe(self, name: bytes, prepared: Prepared) -> None:
        added = prepared.added or prepared.statement.admission.effects.if_adding_columns
        self.send(messages.describe(STATEMENT, name), Expected(DESCRIBED, described=prepared, added=added))

    def _collect(self, request: bytes) -> list[Row]:
        rows: list[Row] = []
        self.has_unsynced_run = True
        self.send(request, Expected(CLOSED, collected=rows))
        return rows

    def forget_prepared(self) -> None:
        self._prepared.clear()

    def sync(self) -> None:
        if self.is_unsynced:
            self._out.append(SYNC_MESSAGE)
            self._replies.expect_sync()
            self.is_unsynced = self.has_unsynced_run = False

    async def wait(self) -> None:
        """Until every reply is in. A Sync would end the agent's implicit transaction, so that gets a Flush."""
        replies, has_cancelled = self._replies, False
        if not self._transaction.is_implicit:
            self.sync()
        elif self.is_unsynced and replies.owed:
            self._out.append(FLUSH_MESSAGE)
        while replies.owed:
            self.is_waiting = True
            await MORE_INPUT
            self.is_waiting = False
            if self._downstream.dropped_bytes > _CANCEL_AFTER and replies.owed and not has_cancelled:
                has_cancelled = True
                await CancelQuery()  # waiting for it keeps the cancel from landing on a later request
        self.note_answered()

    def note_answered(self) -> None:
        self.in_flight = False
        if self._replies.status == b"I" and not self.is_unsynced:
            self._transaction.server_is_idle()

    async def succeed(self) -> None:
        await self.wait()
        if self._downstream.failed:
            raise Failed
