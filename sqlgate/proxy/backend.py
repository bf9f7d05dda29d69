"""Requests to the server: the agent's, and the gate's own.

The gate's own are named extended-protocol messages, because a simple Query would destroy the
agent's unnamed statement. Their results are binary.
"""

from asyncio import Future
from collections.abc import Callable
from functools import partial
from typing import Final
from zlib import crc32

from sqlgate.admission.verdict import RESERVED_PREFIX
from sqlgate.integrity.snapshot import Row
from sqlgate.proxy.replies import Replies
from sqlgate.proxy.statement import BOUND, CLOSED, EXECUTED, PARSED, QUERIED, SYNCED, Execution, Expected, Statement
from sqlgate.proxy.waiting import Failed, pause, result_of
from sqlgate.wire import messages
from sqlgate.wire.messages import FLUSH_MESSAGE, SYNC_MESSAGE

MAX_UNSENT: Final = 64  # requests; then the server starts on them, and other sessions get a turn
_PREFIX: Final = RESERVED_PREFIX.encode()
_ONCE: Final = _PREFIX + b"once"
_CANCEL_AFTER: Final = 1 << 20  # bytes of a refused result; a shorter one ends sooner than a cancel arrives
_LARGE_REQUEST: Final = 1 << 16
_BOUND, _CLOSED, _SYNCED = map(Expected, (BOUND, CLOSED, SYNCED))


def _run(name: bytes, parameters: bytes = b"") -> bytes:
    """A portal for each statement: one that failed stays until its transaction ends."""
    return (
        messages.message(messages.BIND, b"%b\0%b\0%b\0\1\0\1" % (name, name, parameters or bytes(4)))
        + messages.message(messages.EXECUTE, name + b"\0\0\0\0\0")
        + messages.message(messages.CLOSE, b"P%b\0" % name)
    )


class Own:
    """One of the gate's statements, prepared on first use."""

    def __init__(self, sql: str) -> None:
        self.name = b"%b%08x" % (_PREFIX, crc32(sql.encode()))
        self.parse = messages.parse(self.name, sql.encode())
        self.run = _run(self.name)


class Backend:
    def __init__(self, replies: Replies, cancel: Callable[[], "Future[None]"]) -> None:
        self.replies, self.cancel = replies, cancel
        self.out: list[bytes] = []
        self.unsynced = False
        self.implicit = False
        """The agent's messages have opened a transaction outside a block, which a Sync would end."""
        self.in_block = False
        self.is_waiting = False
        """The session can do nothing until the last reply is in."""
        self.prepared: set[bytes] = set()

    def send(self, data: bytes, expected: Expected) -> None:
        if self.replies.skipping:
            if expected.undo:
                expected.undo()
            return
        self.out.append(data)
        self.replies.expect(expected)
        # A Query ends as a Sync does, unless an error ahead of it makes the server skip it.
        self.unsynced = self.unsynced or expected.ends is not QUERIED

    def forward(self, data: bytes, expected: Expected) -> None:
        self.implicit = not self.in_block
        self.send(data, expected)
        if len(data) > _LARGE_REQUEST and expected.ends in (PARSED, BOUND):
            # A request is kept until it is answered, and the server sits on hundreds of short answers.
            self.out.append(FLUSH_MESSAGE)

    def run(
        self, own: Own, execution: Execution | None = None, if_not_run: Callable[[], object] | None = None
    ) -> list[Row]:
        """The rows are there after `wait`. With an execution, it stands in for a statement of the agent's."""
        if own.name not in self.prepared:
            self.prepared.add(own.name)
            self.send(own.parse, Expected(PARSED, undo=partial(self.prepared.discard, own.name)))
        return self._execute(own.run, execution, if_not_run)

    def run_once(self, sql: bytes) -> list[Row]:
        self.parse_once(sql)
        return self._execute(_run(_ONCE), None)

    def run_like(self, sql: bytes, statement: Statement) -> list[Row]:
        """With the parameters that a statement of the agent's has."""
        self.parse_once(sql, types=statement.types)
        return self._execute(_run(_ONCE, messages.without_result_formats(statement.bound)), None)

    def parse_once(self, sql: bytes, statement: Statement | None = None, types: bytes = b"") -> None:
        self.send(messages.close_statement(_ONCE), _CLOSED)
        self.send(messages.parse(_ONCE, sql, types or b"\0\0"), Expected(PARSED, statement=statement))

    def _execute(self, run: bytes, execution: Execution | None, undo: Callable[[], object] | None = None) -> list[Row]:
        rows: list[Row] = []
        if execution or undo:
            self.send(run, _BOUND)
            self.send(b"", Expected(EXECUTED, bool(execution), undo=undo, execution=execution))
            self.send(b"", _CLOSED)
        else:
            self.send(run, Expected(CLOSED, collected=rows))
        return rows

    def abort(self) -> None:
        """Fails the server's transaction as any error would. A syntax error works in every state."""
        self.parse_once(b"sqlgate refused a statement")

    def sync(self) -> None:
        if self.unsynced:
            self.replies.skipping = False
            self.send(SYNC_MESSAGE, _SYNCED)
        self.unsynced = self.implicit = False

    async def wait(self) -> None:
        """Until every reply is in. Unless the agent's implicit transaction is open, `status` is then current."""
        if self.implicit and not self.in_block:
            if self.replies.expected:
                self.out.append(FLUSH_MESSAGE)
        elif self.unsynced:
            self.sync()
        replies = self.replies
        while replies.expected:
            self.is_waiting = True
            await pause()
            self.is_waiting = False
            if replies.dropped_bytes > _CANCEL_AFTER and replies.expected:
                replies.dropped_bytes = -(1 << 62)
                # Waiting for it keeps the cancel from landing on a later request.
                await result_of(self.cancel())

    async def succeed(self) -> None:
        await self.wait()
        if self.replies.failed:
            raise Failed
