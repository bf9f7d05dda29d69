"""Follows the server's replies against the queue of what was asked, and passes on what the agent may see.

Replies are forwarded in whole chunks, and rows are counted by their headers. Between an error and
the next Sync the server skips extended-protocol messages, and so does the queue.
"""

import re
import struct
from collections import deque
from collections.abc import Callable
from typing import Final

from sqlgate.admission.settings import WISHED_READ_ONLY
from sqlgate.errors import Refusal
from sqlgate.integrity.budgets import Budget
from sqlgate.integrity.verdicts import over_read_threshold, rolled_back
from sqlgate.proxy import diagnostics
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.screen import Screen
from sqlgate.proxy.statement import QUERIED, SYNCED, Execution, Expected
from sqlgate.proxy.waiting import Fatal
from sqlgate.wire import messages
from sqlgate.wire.framing import count_run
from sqlgate.wire.messages import (
    COMMAND_COMPLETE,
    COPY_DATA,
    COPY_IN,
    DATA_ROW,
    ERROR,
    HEADER,
    NOTICE,
    NOTIFICATION,
    PARAMETER_DESCRIPTION,
    PARAMETER_STATUS,
    PARSE_COMPLETE,
    READY,
    ROW_DESCRIPTION,
)

MAX_HELD: Final = 32 << 20
LONGEST_REPORT: Final = 1 << 20
_UNASKED: Final = Expected(b"")
_ROWS: Final = frozenset({DATA_ROW, COPY_DATA})
_SPECIAL: Final = frozenset({ERROR, NOTICE, NOTIFICATION, PARAMETER_STATUS, COPY_IN})
_BINARY_COPY_TRAILER: Final = b"d\0\0\0\6\xff\xff"
_WISH: Final = WISHED_READ_ONLY.encode() + b"\0"  # SHOW gives its column this name
_NO_DATA: Final = messages.message(messages.NO_DATA)
# The commonest replies, to be taken whole. Their messages go by their first bytes, such as 2 for BindComplete.
_TAG: Final = rb"C\0\0\0.([^\0]*)\x00"
_BARE_COMPLETION: Final = re.compile(rb"2\0\0\0\x04(?:n\0\0\0\x04)?" + _TAG, re.DOTALL).match
_OWN_REPLY: Final = re.compile(rb"2\0\0\0\x04(?:D\0\0..\0\x01\0\0..([^\0]*))?%b3\0\0\0\x04" % _TAG, re.DOTALL).match
_COMPLETE_AND_READY: Final = re.compile(_TAG + rb"Z\0\0\0\x05(.)", re.DOTALL).fullmatch
_BEFORE_ROWS: Final = frozenset(b"12Tn")
_header: Final = HEADER.unpack_from


class Replies:
    def __init__(self, journal: Journal, budget: Budget, on_parameter: Callable[[bytes], bytes]) -> None:
        self._journal, self._budget, self._on_parameter = journal, budget, on_parameter
        self.screen = Screen()
        self.excuses: Callable[[Execution, int], bool] = lambda *_: False
        """Whether a token lets a result have this many rows."""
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
        self.recorded_ahead: Execution | None = None
        """A read whose record is written, so that its result's can wait until the reply has gone."""
        self.keeps_secrets = False
        """Errors at commit can quote values that this agent may not read."""
        self.skipping = False
        self.copying = False
        self.dropped_bytes = 0
        self.unfinished = 0
        """Bytes yet to come of a message whose start has been dealt with."""
        self._forwards_unfinished = False
        self._held_bytes = 0
        self._first_held: Execution | None = None
        self._partial = bytearray()
        self._needed = 0

    def expect(self, expected: Expected) -> None:
        if not self.expected and expected.execution:
            self._begin(expected.execution)
        self.expected.append(expected)

    def record_ahead(self) -> None:
        self.recorded_ahead = execution = self.expected[0].execution
        if execution:
            self._journal.started(execution)

    def record_behind(self) -> None:
        """Ends `record_ahead`. A read that is still running will be recorded when it ends, as any is."""
        execution, self.recorded_ahead = self.recorded_ahead, None
        if execution and not self.expected:
            self._journal.finished(execution)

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

    def recover(self) -> None:
        self.failed = self.refused = False
        self.stopped, self.dropped_bytes = None, 0

    def receive(self, data: bytes) -> None:
        if self._partial:
            self._partial += data
            if len(self._partial) < self._needed:
                return
            data, self._partial = bytes(self._partial), bytearray()
        queue, end = self.expected, len(data)
        at = after = self._finish(data) if self.unfinished else 0
        while at + 5 <= end:
            head = queue[0] if queue else _UNASKED
            if head.repeats and (reply := _BARE_COMPLETION(data, at)) and self.held is not None:
                at = self._complete_alike(data, at, reply[0], reply[1])
                continue
            if head.collected is not None and (reply := _OWN_REPLY(data, at)):
                if reply[1] is not None:
                    head.collected.append([reply[1]])
                at = reply.end()
                queue.popleft()
                if queue and (execution := queue[0].execution):
                    self._begin(execution)
                continue
            kind, length = _header(data, at)
            after = at + length + 1
            execution = head.execution
            if kind in _ROWS and execution and not head.hides_rows:
                if after > end and self._needs_whole_row(execution, length):
                    break
                at = self._rows(execution, data, at)
                continue
            if kind in _SPECIAL:
                wanted = min(after, at + LONGEST_REPORT)
                if wanted > end:
                    after = wanted
                    break
                self._special(kind, head, data[at:wanted])
                self.unfinished, self._forwards_unfinished = max(after - end, 0), False
                at = after
                continue
            if after > end:
                break
            if kind == READY:
                self.status = data[at + 5 : after]
            elif kind == DATA_ROW:
                if head.collected is not None:
                    head.collected.append(messages.values(data, at + 5)[0])
            elif kind == ROW_DESCRIPTION and (
                head.hides_rows or self.screen.reads_results or data.startswith(_WISH, at + 7)
            ):
                self._described(head, data[at:after])
            elif head.forward and not self.refused:
                if kind == PARSE_COMPLETE:
                    head.undo = head.undo_once_parsed
                elif kind == PARAMETER_DESCRIPTION and head.statement:
                    head.statement.types = data[at + 5 : after]
                elif kind == COMMAND_COMPLETE and execution:
                    execution.tag = data[at + 5 : after - 1]
                    if execution is self.completes_on_commit and self.held is None:
                        self.held = []
                self.emit(data[at:after])
            if kind in head.ends:
                queue.popleft()
                if execution:
                    self._end(execution)
                if queue and (execution := queue[0].execution):
                    self._begin(execution)
            elif head is _UNASKED or kind == READY:
                raise Fatal("08P01", "the server sent a reply that nothing asked for")
            at = after
        if at < end:
            self._partial += data[at:]
            self._needed = after - at if at + 5 <= end else 5
        if queue and (execution := queue[0].execution) and execution.size:
            self._journal.started(execution)

    def receive_whole(self, data: bytes) -> bool:
        """Takes the usual reply to a lone read in one step: all here, only rows, and within its limits."""
        execution, at = self.expected[0].execution, 0
        if not execution or self._partial or self.unfinished or self.screen.reads_results:
            return False
        try:
            while data[at] in _BEFORE_ROWS and not data.startswith(_WISH, at + 7):
                at += _header(data, at)[1] + 1
            rows, after = count_run(data, at) if data[at] == DATA_ROW else (0, at)
        except (IndexError, struct.error):
            return False
        if not (ending := _COMPLETE_AND_READY(data, after)) or (rows and self._meter(execution, rows, after - at)):
            return False
        execution.tag, self.status = ending.groups()
        self.expected.clear()
        self.out.append(data)
        if execution is not self.recorded_ahead:
            self._journal.finished(execution)
        return True

    def _complete_alike(self, data: bytes, start: int, reply: bytes, tag: bytes) -> int:
        """Takes a run of repeated executions that all got this reply. Returns where it ends."""
        queue, at, done = self.expected, start, []
        while queue and (head := queue[0]).repeats and head.execution and data.startswith(reply, at):
            head.execution.tag = tag
            done.append(head.execution)
            queue.popleft()
            at += len(reply)
        self.emit(data[start:at])
        self._journal.finished_alike(done)
        return at

    def _finish(self, data: bytes) -> int:
        rest = data[: self.unfinished]
        self.unfinished -= len(rest)
        if self._forwards_unfinished:
            self.emit(rest)
        return len(rest)

    def _needs_whole_row(self, execution: Execution, size: int) -> bool:
        return self.screen.reads_results and not self.refused and size <= execution.effects.size.amount

    def _rows(self, execution: Execution, data: bytes, at: int) -> int:
        """Takes a run of rows as one piece. Unless they are scanned, the last may be incomplete."""
        kind, end, scans = data[at], len(data), self.screen.reads_results
        rows, after = count_run(data, at, whole=scans)
        if kind == COPY_DATA:
            rows -= _framing_rows(execution, data, after)
        if not self.refused and (refusal := self._meter(execution, rows, after - at)):
            self._stop(execution, refusal)
        if self.refused:
            self.dropped_bytes += after - at
        else:
            self.emit(self.screen.rows(execution, data[at:after]) if scans else data[at:after])
        if after > end:
            self.unfinished, self._forwards_unfinished = after - end, not self.refused
        return after

    def _described(self, head: Expected, whole: bytes) -> None:
        if self.screen.reads_results:
            self.screen.describe(whole)
        if head.forward and not self.refused and not (head.hides_rows and head.execution):
            renamed = whole[5:7] + whole[7:].removeprefix(b"sqlgate." * whole.startswith(_WISH, 7))
            self.emit(_NO_DATA if head.hides_rows else messages.message(ROW_DESCRIPTION, renamed))

    def _begin(self, execution: Execution) -> None:
        if execution.held and self.held is None and not self.failed:
            self.held, self._held_bytes, self._first_held = [], 0, execution

    def _end(self, execution: Execution) -> None:
        self.copying = False
        if self.refused and not execution.refusal:
            execution.sqlstate = "25P02"  # it ran behind a refusal, and the agent never hears of it
        if execution is not self.recorded_ahead:
            self._journal.finished(execution)

    def _meter(self, execution: Execution, rows: int, size: int) -> Refusal | None:
        effects, result = execution.effects, execution.result
        if result.rows + rows > effects.rows.amount and not self.excuses(execution, result.rows + rows):
            return over_read_threshold(effects.rows)
        if result.size + size > effects.size.amount:
            return over_read_threshold(effects.size)
        if self.held is not None and self._held_bytes + size > MAX_HELD:
            message = f"a writing statement may return at most {MAX_HELD >> 20}MB, as it is held until judged"
            return rolled_back("limit.held", message, "Return fewer rows or columns.")
        if effects.budgets and (refusal := self._budget.spend_on_read(effects.budgets, rows, size)):
            return refusal
        result.rows += rows
        result.size += size
        execution.rows += rows
        execution.size += size
        return None

    def _stop(self, execution: Execution, refusal: Refusal) -> None:
        execution.refusal = refusal
        self.stopped = execution if self.held is None else self._first_held
        self._journal.finished(execution)
        self.refuse(self._journal.error(refusal, execution.record), instead_of_held=True)

    def _special(self, kind: int, head: Expected, whole: bytes) -> None:
        if kind == ERROR:
            self._error(head, whole)
        elif kind == NOTICE:
            fields = messages.report_fields(whole)
            if not (self.refused or (head.execution and fields.get(b"C") == head.execution.quiet)):
                self._emit_report(NOTICE, head, fields)
        elif kind == COPY_IN:
            self.copying = True
            self.out += [*(self.held or ()), whole]  # the agent must answer it before there is anything to judge
            self.held = []
        else:
            self.out.append(self._on_parameter(whole) if kind == PARAMETER_STATUS else self.screen.notification(whole))

    def _emit_report(self, kind: int, head: Expected, fields: dict[bytes, bytes]) -> None:
        """An error or a notice can carry data too, so a long one counts as bytes read."""
        execution = head.execution
        diagnostics.locate(head, fields)
        if execution.effects.may_quote_secrets if execution else self.keeps_secrets:
            diagnostics.withhold_values(fields)
        self.screen.report(execution, fields)
        report = messages.report(kind, fields)
        if execution and len(report) > diagnostics.FREE_BYTES and (refusal := self._meter(execution, 0, len(report))):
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
            execution.sqlstate, execution.ran = sqlstate, execution is head.execution
        if not self.failed:
            if execution and (refusal := diagnostics.as_refusal(execution, fields)):
                execution.refusal = refusal
                self._journal.finished(execution, "failed" if execution.timed_out else "denied")
                self.emit(self._journal.error(refusal, execution.record))
            else:
                if self.held and self.completes_on_commit:
                    completion = messages.message(COMMAND_COMPLETE, self.completes_on_commit.tag + b"\0")
                    self.held = [b"".join(self.held).removesuffix(completion)]
                self._emit_report(ERROR, head, fields)
            self.failed = True
            self.release()
        if execution:
            self._journal.finished(execution)
        if head.ends is not QUERIED and head is not _UNASKED:
            self._skip_to_sync()
        elif head.undo:
            head.undo()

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
