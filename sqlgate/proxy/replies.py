"""Follows the server's replies against the queue of what was asked, and passes on what the agent may see.

Replies are forwarded in whole chunks, and rows are counted by their headers. Between an error and
the next Sync the server skips extended-protocol messages, and so does the queue.
"""

from collections import deque
from collections.abc import Callable
from typing import Final

from sqlgate.errors import Refusal
from sqlgate.integrity.budgets import Budget
from sqlgate.integrity.verdicts import over_read_threshold, rolled_back
from sqlgate.proxy import diagnostics
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.statement import QUERIED, SYNCED, Execution, Expected
from sqlgate.proxy.waiting import Fatal
from sqlgate.wire import messages
from sqlgate.wire.messages import (
    COMMAND_COMPLETE,
    COPY_DATA,
    COPY_IN,
    DATA_ROW,
    ERROR,
    HEADER,
    NOTICE,
    NOTIFICATION,
    PARAMETER_STATUS,
    READY,
)

MOST_HELD: Final = 32 << 20
LONGEST_REPORT: Final = 1 << 20
_UNASKED: Final = Expected(b"")
_ROWS: Final = frozenset({DATA_ROW, COPY_DATA})
_SPECIAL: Final = frozenset({ERROR, NOTICE, NOTIFICATION, PARAMETER_STATUS, COPY_IN})
_BINARY_COPY_TRAILER: Final = b"d\0\0\0\6\xff\xff"
_header: Final = HEADER.unpack_from


class Replies:
    def __init__(self, journal: Journal, budget: Budget, on_parameter: Callable[[bytes], bytes]) -> None:
        self._journal, self._budget, self._on_parameter = journal, budget, on_parameter
        self.expected: deque[Expected] = deque()
        self.out: list[bytes] = []
        """Ready for the agent."""
        self.held: list[bytes] | None = None
        """Kept from the agent until gate 2 has judged."""
        self.status = b"I"
        self.failed = False
        """The agent has been sent an error since its last ReadyForQuery."""
        self.refused = False
        """That error was the gate's: the server knows nothing of it, and its replies are dropped."""
        self.stopped: Execution | None = None
        """The execution that was refused after it had been sent."""
        self.completes_on_commit: Execution | None = None
        """Postgres reports a Query's last statement complete only if the commit succeeds."""
        self.skipping = False
        self.copying = False
        self.dropped_bytes = 0
        self.unfinished = 0
        """Bytes yet to come of a message whose start has been dealt with."""
        self._forwarding_unfinished = False
        self._held_bytes = 0
        self._partial = bytearray()
        self._needed = 0

    def expect(self, expected: Expected) -> None:
        if not self.expected and expected.execution:
            self._begin(expected.execution)
        self.expected.append(expected)

    def emit(self, data: bytes) -> None:
        if self.held is None:
            self.out.append(data)
        else:
            self.held.append(data)
            self._held_bytes += len(data)

    def release(self) -> None:
        if self.held is not None:
            self.out += self.held
            self.held = None

    def refuse(self, error: bytes, *, instead_of_held: bool = False) -> None:
        if instead_of_held:
            self.held = None
        self.emit(error)
        self.release()
        self.failed = self.refused = True

    def receive(self, data: bytes) -> None:
        if self._partial:
            self._partial += data
            if len(self._partial) < self._needed:
                return
            data, self._partial = bytes(self._partial), bytearray()
        queue, end = self.expected, len(data)
        at = min(self.unfinished, end)
        self.unfinished -= at
        start = 0 if self._forwarding_unfinished else at  # data[start:at] is yet to be emitted
        after = 0
        while at + 5 <= end:
            kind, length = _header(data, at)
            after = at + length + 1
            head = queue[0] if queue else _UNASKED
            execution = head.execution
            if execution and kind in _ROWS:
                rows = 1
                while after + 5 <= end:
                    following, length = _header(data, after)
                    if following != kind:
                        break
                    after += length + 1
                    rows += 1
                if kind == COPY_DATA:
                    rows -= _framing_rows(execution, data, after)
                refusal = None if self.refused else self._meter(execution, rows, after - at)
                forward = self._forwarding_unfinished = not (self.refused or refusal)
                if not forward:
                    self._emit_range(data, start, at)
                    self.dropped_bytes += after - at
                    if refusal:
                        self._stop(execution, refusal)
            elif after > end and (kind not in (ERROR, NOTICE) or end - at < LONGEST_REPORT):
                after = min(after, at + LONGEST_REPORT) if kind in (ERROR, NOTICE) else after
                break
            elif kind in _SPECIAL:
                self._emit_range(data, start, at)
                self._special(kind, head, data[at : min(after, at + LONGEST_REPORT)])
                forward = self._forwarding_unfinished = False
            else:
                forward = head.forward and kind != READY and not self.refused
                if not forward:
                    self._emit_range(data, start, at)
                if kind == COMMAND_COMPLETE and execution:
                    execution.tag = data[at + 5 : after - 1]
                elif kind == READY:
                    self.status = data[at + 5 : after]
                elif kind == DATA_ROW and head.collected is not None:
                    head.collected.append(messages.values(data, at + 5)[0])
                if kind in head.ends:
                    queue.popleft()
                    if execution:
                        self._end(execution)
                    if queue and (execution := queue[0].execution) and execution.held and self.held is None:
                        self._emit_range(data, start, after if forward else start)
                        self._begin(execution)
                        forward = False
                elif head is _UNASKED or kind == READY:
                    raise Fatal("08P01", "the server sent a reply that nothing asked for")
            if after > end:
                self.unfinished, after = after - end, end
            if not forward:
                start = after
            at = after
        self._emit_range(data, start, at)
        if at < end:
            self._partial += data[at:]
            self._needed = max(after - at, 5)
        if queue and (execution := queue[0].execution) and execution.size:
            self._journal.started(execution)

    def _emit_range(self, data: bytes, start: int, end: int) -> None:
        if start < end:
            self.emit(data[start:end])

    def _begin(self, execution: Execution) -> None:
        if execution.held and self.held is None and not self.failed:
            self.held, self._held_bytes = [], 0

    def _end(self, execution: Execution) -> None:
        self.copying = False
        if self.refused and not execution.refusal:
            execution.sqlstate = "25P02"  # it ran behind a refusal, and the agent never hears of it
        self._journal.finished(execution)

    def _meter(self, execution: Execution, rows: int, size: int) -> Refusal | None:
        effects, result = execution.effects, execution.result
        if result.rows + rows > effects.rows.amount:
            return over_read_threshold(effects.rows)
        if result.size + size > effects.size.amount:
            return over_read_threshold(effects.size)
        if self.held is not None and self._held_bytes + size > MOST_HELD:
            message = (
                f"a writing statement may return at most {MOST_HELD >> 20}MB, as it is held until judged"
            )
            return rolled_back("limit.held", message, "Return fewer rows or columns.")
        if effects.budgets and (refusal := self._budget.spend_on_read(effects.budgets, rows, size)):
            return refusal
        result.rows += rows
        result.size += size
        execution.rows += rows
        execution.size += size
        return None

    def _stop(self, execution: Execution, refusal: Refusal) -> None:
        execution.refusal, self.stopped = refusal, execution
        self._journal.finished(execution)
        self.refuse(self._journal.error(refusal, execution.record))

    def _special(self, kind: int, head: Expected, whole: bytes) -> None:
        if kind == ERROR:
            self._error(head, whole)
        elif kind == NOTICE:
            if not self.refused and (notice := diagnostics.notice(head, whole)):
                self._emit_report(head, notice)
        elif kind == COPY_IN:
            self.copying = True
            self.out += [
                *(self.held or ()),
                whole,
            ]  # the agent must answer it before there is anything to judge
            self.held = []
        else:
            self.out.append(self._on_parameter(whole) if kind == PARAMETER_STATUS else whole)

    def _emit_report(self, head: Expected, report: bytes) -> None:
        """An error or a notice can carry data too, so a long one counts as bytes read."""
        execution = head.execution
        if (
            execution
            and len(report) > diagnostics.FREE_BYTES
            and (refusal := self._meter(execution, 0, len(report)))
        ):
            self._stop(execution, refusal)
        else:
            self.emit(report)

    def _error(self, head: Expected, whole: bytes) -> None:
        fields = messages.report_fields(whole)
        sqlstate = fields.get(b"C", b"").decode()
        if fields.get(b"V") != b"ERROR":
            raise Fatal(sqlstate, fields.get(b"M", b"").decode(self._journal.codec, "replace"))
        self.copying = False
        execution = head.execution or (head.statement and diagnostics.never_ran(head.statement))
        if execution:
            execution.sqlstate = sqlstate
        if not self.failed:
            if execution and (refusal := diagnostics.as_refusal(execution.statement, fields)):
                execution.refusal = refusal
                self._journal.finished(execution, "denied")
                self.emit(self._journal.error(refusal, execution.record))
            else:
                if self.held and self.completes_on_commit:
                    completion = messages.message(COMMAND_COMPLETE, self.completes_on_commit.tag + b"\0")
                    self.held = [b"".join(self.held).removesuffix(completion)]
                self._emit_report(head, diagnostics.error(head, fields))
            self.failed = True
            self.release()
        if execution:
            self._journal.finished(execution)
        if head.ends is not QUERIED and head is not _UNASKED:
            self._skip_to_sync()

    def _skip_to_sync(self) -> None:
        skipped = []
        while self.expected and self.expected[0].ends is not SYNCED:
            skipped.append(self.expected.popleft())
        for expected in reversed(skipped):
            if expected.undo:
                expected.undo()
        self.skipping = not self.expected


def _framing_rows(execution: Execution, data: bytes, after: int) -> int:
    """COPY sends one message per row, and one each for a CSV header and a binary trailer."""
    options = execution.statement.admission.options
    if "binary" in options:
        return data.endswith(_BINARY_COPY_TRAILER, 0, after) and after <= len(data)
    return "header" in options and not execution.size
