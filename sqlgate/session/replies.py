"""The queue of replies that the server owes, and the matching of what it sends against that.

Rows are passed on in whole chunks, and counted by their headers. Between an error and the next Sync the
server skips extended-protocol messages, and so does the queue.
"""

import re
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final

from msgspec import Struct

from sqlgate.admission.permit import Statement
from sqlgate.admission.settings import READ_ONLY_DEFAULT
from sqlgate.admission.verdict import Effects
from sqlgate.errors import OVER_LIMIT
from sqlgate.integrity.snapshot import Row
from sqlgate.ledger.records import Outcome
from sqlgate.session import reports
from sqlgate.session.context import Context
from sqlgate.session.downstream import MAX_BUFFERED, Downstream
from sqlgate.session.exceptions import Fatal
from sqlgate.session.execution import Execution
from sqlgate.session.host import Host
from sqlgate.session.journal import Journal
from sqlgate.session.portal import Prepared
from sqlgate.session.transaction import Transaction
from sqlgate.sql.facts import Kind
from sqlgate.wire import messages
from sqlgate.wire.framing import count_run
from sqlgate.wire.messages import (
    BIND_COMPLETE,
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
from sqlgate.wire.trimming import trim_description, trim_row

# The kinds of message that end the reply to a request.
PARSED: Final = b"1"
BOUND: Final = b"2"
CLOSED: Final = b"3"
DESCRIBED: Final = b"Tn"
EXECUTED: Final = b"CIs"
QUERIED: Final = b"Z"
SYNCED: Final = b"ZZ"

LONGEST_REPORT: Final = 1 << 20
_ROWS: Final = frozenset({DATA_ROW, COPY_DATA})
_AT_ANY_TIME: Final = frozenset({ERROR, NOTICE, NOTIFICATION, PARAMETER_STATUS, COPY_IN})
_BINARY_COPY_TRAILER: Final = b"d\0\0\0\6\xff\xff"
_EMPTY_BINARY_COPY: Final = messages.message(COPY_DATA, b"PGCOPY\n\xff\r\n\0" + bytes(8) + b"\xff\xff")
_REFUSED_AS: Final[dict[str, Outcome]] = {"57014": "failed", OVER_LIMIT: "rolled_back"}
_ENDS_THE_TRANSACTION: Final = ("40", "57")  # the classes of a serialization failure, and of a cancel
_LONGEST_TRIMMED: Final = MAX_BUFFERED + (1 << 20)
_BOUND_AND_ROW: Final = b"2\0\0\0\x04D"
_NO_DATA: Final = messages.message(messages.NO_DATA)
# The commonest replies, to be taken whole. Their messages go by their first bytes, such as 2 for BindComplete.
_TAG: Final = rb"C\0\0\0.([^\0]*)\x00"
_COMPLETION: Final = re.compile(_TAG, re.DOTALL).match
_BARE_COMPLETION: Final = re.compile(rb"2\0\0\0\x04(?:n\0\0\0\x04)?" + _TAG, re.DOTALL).match
_INTERNAL: Final = re.compile(rb"2\0\0\0\x04(?:D\0\0..\0\x01\0\0..([^\0]*))?%b3\0\0\0\x04" % _TAG, re.DOTALL).match
_COMPLETE_AND_READY: Final = re.compile(_TAG + rb"Z\0\0\0\x05(.)", re.DOTALL).fullmatch
_BEFORE_DESCRIPTION: Final = {PARSE_COMPLETE: 10, BIND_COMPLETE: 5}  # bytes, by the first message
_header: Final = HEADER.unpack_from


class Expected(Struct, eq=False, gc=False):
    """The reply to one request. The agent sees it if the request was its own, and errors in any case."""

    ends: bytes
    for_agent: bool = False
    execution: Execution | None = None
    statement: Statement | None = None
    """What an error is about, if nothing runs."""
    undo: Callable[[], object] | None = None
    """Takes back what the names were told, if the server fails or skips the request."""
    undo_once_parsed: Callable[[], object] | None = None
    """For a request that begins with a Parse: what `undo` becomes at ParseComplete."""
    hides_description: bool = False
    """The Describe in the agent's request is the gate's."""
    collected: list[Row] | None = None
    described: Prepared | None = None
    added: Effects | None = None
    """Set if the result has columns of the gate's, which are taken off."""
    owes_no_data: bool = False
    """The agent has asked for its columns, and the server has not been."""
    takes_error: Callable[[str], object] | None = None
    """Set if the gate can do without it. It is given the SQLSTATE of an error, in place of the agent."""
    repeats: bool = False
    """Its execution differs from the one before only in its values."""
    on_error: Callable[[], object] | None = None
    """Follows `undo` if the request itself fails."""
    shift: int | None = None
    """Set if the statement is only planned: the characters to add to an error's position."""

    def collect(self, row: Row) -> None:
        if self.collected is not None:
            self.collected.append(row)

    def parsed(self) -> None:
        self.undo = self.undo_once_parsed


_UNASKED: Final = Expected(b"")
_SYNC: Final = Expected(SYNCED)


class Replies:
    def __init__(
        self,
        host: Host,
        context: Context,
        transaction: Transaction,
        downstream: Downstream,
        journal: Journal,
        clock: Callable[[], float],
    ) -> None:
        self._host, self._transaction = host, transaction
        self._epoch = host.epoch
        """Nothing that is owed was judged under an earlier one."""
        self._context, self._downstream, self._journal, self._clock = context, downstream, journal, clock
        self._queue: deque[Expected] = deque()
        self.owed: Sequence[Expected] = self._queue
        self.expect_whole = self._queue.append
        self.status = b"I"
        self.is_skipping = False
        self.is_copying = False
        self._unfinished = 0
        """Bytes yet to come of a message whose start has been dealt with."""
        self._partial = bytearray()
        self._needed = 0

    def expect(self, expected: Expected) -> None:
        if not self._queue and (execution := expected.execution) and execution.is_measured:
            self._downstream.buffer_from(execution)
        self._queue.append(expected)

    def expect_sync(self) -> None:
        self.is_skipping = False
        self._queue.append(_SYNC)

    def end_copy(self) -> None:
        self.is_copying = False

    def receive(self, data: bytes) -> None:
        if self._partial:
            self._partial += data
            if len(self._partial) < self._needed:
                return
            data, self._partial = bytes(self._partial), bytearray()
        queue, downstream, end = self._queue, self._downstream, len(data)
        at = after = self._finish(data) if self._unfinished else 0
        has_moved = self._epoch != self._host.epoch
        while at + 5 <= end:
            head = queue[0] if queue else _UNASKED
            if has_moved and head.execution:
                downstream.stop_if_overtaken(head.execution, data[at])
            if head is _SYNC and at + 6 <= end and data[at] == READY:
                self.status, at = data[at + 5 : at + 6], at + 6
                self._next()
                continue
            if head.repeats and not head.added and (reply := _BARE_COMPLETION(data, at)) and downstream.is_buffering:
                at = self._complete_alike(data, at, reply[0], reply[1])
                continue
            if head.repeats and head.added and (after := self._complete_hidden(head.added, data, at)) > at:
                at = after
                continue
            if head.collected is not None and (reply := _INTERNAL(data, at)):
                if reply[1] is not None:
                    head.collect([reply[1]])
                at = reply.end()
                self._next()
                continue
            kind, length = _header(data, at)
            after = at + length + 1
            execution = head.execution
            if kind == DATA_ROW and execution and head.added:
                if after > end and length <= _LONGEST_TRIMMED:
                    break
                at = self._trim_rows(execution, head.added, data, at)
                continue
            if kind in _ROWS and execution:
                scans = self._context.scanner is not None and not downstream.refused
                may_be_framing = kind == COPY_DATA and length < len(_EMPTY_BINARY_COPY)
                if after > end and (may_be_framing or (scans and length <= execution.effects.size.amount)):
                    break
                at = self._rows(execution, data, at, whole=scans or kind == COPY_DATA)
                continue
            if kind in _AT_ANY_TIME:
                if (wanted := min(after, at + LONGEST_REPORT)) > end:
                    after = wanted
                    break
                self._unasked(kind, head, data[at:wanted])
                self._unfinished, at = max(after - end, 0), after
                continue
            if after > end:
                break
            self._reply(kind, head, data[at:after])
            if kind in head.ends:
                if execution:
                    self._end(execution)
                self._next()
            elif head is _UNASKED or kind == READY:
                raise Fatal("08P01", "the server sent a reply that nothing asked for")
            at = after
        if has_moved and not queue and self._context.is_current:
            self._epoch = self._host.epoch
        if at < end:
            self._partial += data[at:]
            self._needed = after - at if at + 5 <= end else 5
        if queue and (execution := queue[0].execution) and (execution.size or execution.reports):
            self._journal.started(execution)

    def receive_whole(self, data: bytes) -> bool:
        """Takes the usual reply to a lone read in one step: all here, only rows, and within its limits."""
        head = self._queue[0]
        execution = head.execution
        if not execution or self._partial or self._unfinished or self._epoch != self._host.epoch:
            return False
        try:
            at = _BEFORE_DESCRIPTION.get(data[0], 0)
            if at == 10 and data[5] != BIND_COMPLETE:
                return False
            kind, length = _header(data, at)
            if kind == ROW_DESCRIPTION:
                if head.hides_description:
                    data = data[:at] + data[at + length + 1 :]
                else:
                    at += length + 1
                kind, length = _header(data, at)
            rows, after = 0, at
            if kind == DATA_ROW:
                rows, after = 1, at + length + 1
                if data[after] == DATA_ROW:
                    rows, after = count_run(data, at)
        except (IndexError, struct.error):
            return False
        ending = _COMPLETE_AND_READY(data, after)
        if not (ending and self._downstream.whole_reply(execution, data, rows, at, after)):
            return False
        tag, self.status = ending.groups()
        execution.complete(tag)
        self._queue.clear()
        self._journal.finished(execution)
        return True

    def _next(self) -> None:
        queue = self._queue
        queue.popleft()
        if queue and (execution := queue[0].execution) and execution.is_measured:
            self._downstream.buffer_from(execution)

    def _complete_alike(self, data: bytes, start: int, reply: bytes, tag: bytes) -> int:
        """Takes a run of repeated executions that all got this reply. Returns where it ends."""
        queue, at, done = self._queue, start, []
        while queue and (head := queue[0]).repeats and head.execution and data.startswith(reply, at):
            head.execution.complete(tag)
            done.append(head.execution)
            queue.popleft()
            at += len(reply)
        self._downstream.forward(data[start:at])
        self._journal.finished_alike(done)
        return at

    def _complete_hidden(self, added: Effects, data: bytes, start: int) -> int:
        """The same, for executions that each return one row, all of it the gate's."""
        queue, at, done = self._queue, start, list[Execution]()
        tag, owes_no_data = b"", False
        while added.hides_rows and self._downstream.is_buffering and queue and (head := queue[0]).added is added:
            if not (head.repeats and head.execution and data.startswith(_BOUND_AND_ROW, at) and at + 10 <= len(data)):
                break
            reply = _COMPLETION(data, at + 6 + _header(data, at + 5)[1])
            if not reply or (done and (reply[1] != tag or head.owes_no_data != owes_no_data)):
                break
            tag, owes_no_data = reply[1], head.owes_no_data
            self._keep_returned(head.execution, added, messages.values(data, at + 10)[0])
            head.execution.complete(tag)
            done.append(head.execution)
            queue.popleft()
            at = reply.end()
        if done:
            completion = messages.message(COMMAND_COMPLETE, tag + b"\0")
            self._downstream.forward((_BOUND_AND_ROW[:5] + _NO_DATA * owes_no_data + completion) * len(done))
            self._journal.finished_alike(done)
        return at

    def _trim_rows(self, execution: Execution, added: Effects, data: bytes, at: int) -> int:
        """Takes the whole rows that start here, or refuses one that is too long to be held."""
        rows, after = count_run(data, at, whole=True)
        if after > len(data):
            self._downstream.row_too_long(execution)
            self._unfinished = after - len(data)
            return after
        shown, block = [], self._transaction.block
        is_wanted = not added.hides_rows or (block and block.trail.size < self._context.agent.undo.max_size)
        for _ in range(rows if added.returning and is_wanted else 0):
            if added.hides_rows:
                values, at = messages.values(data, at + 5)
            else:
                row, values, at = trim_row(data, at, len(added.returning.sides) if added.returning else 0)
                shown.append(row)
            self._keep_returned(execution, added, values)
        if shown:
            self._downstream.rows(execution, joined := b"".join(shown), rows, len(joined))
        return after

    def _keep_returned(self, execution: Execution, added: Effects, values: list[bytes | None]) -> None:
        # Rows that are fetched later could be those of a write that has been rolled back since.
        is_fresh = execution.is_measured and execution.statement.admission.kind is not Kind.FETCH
        if is_fresh and added.returning and (block := self._transaction.block):
            last = values[-len(added.returning.sides) :]
            block.trail.add_returned(added.returning, last, self._context.agent.undo.max_size)

    def _finish(self, data: bytes) -> int:
        rest = data[: self._unfinished]
        self._unfinished -= len(rest)
        self._downstream.rest_of_row(rest)
        return len(rest)

    def _rows(self, execution: Execution, data: bytes, at: int, *, whole: bool) -> int:
        """Takes a run of rows as one piece. Unless they must be whole, the last may be incomplete."""
        rows, after = count_run(data, at, whole=whole)
        if data[at] == COPY_DATA:
            rows -= _framing_rows(execution, data, at, after)
        self._downstream.rows(execution, data[at:after], rows, after - at)
        self._unfinished = max(after - len(data), 0)
        return after

    def _reply(self, kind: int, head: Expected, whole: bytes) -> None:
        downstream = self._downstream
        if kind == READY:
            self.status = whole[5:]
        elif kind == DATA_ROW:
            head.collect(messages.values(whole)[0])
        elif kind == ROW_DESCRIPTION and head.added and head.added.hides_rows:
            if head.for_agent and not head.execution:
                downstream.forward(_NO_DATA)
        elif kind == ROW_DESCRIPTION:
            if head.added and head.added.returning:
                whole = trim_description(whole, len(head.added.returning.sides))
            if head.described:
                head.described.note_columns(whole)
            about = head.execution.statement if head.execution else head.statement
            downstream.describe(whole, about, to_agent=head.for_agent and not head.hides_description)
        elif kind == COMMAND_COMPLETE and head.execution:
            downstream.complete(head.execution, whole)
        else:
            if kind == PARSE_COMPLETE:
                head.parsed()
            elif kind == messages.PORTAL_SUSPENDED and head.execution:
                head.execution.suspend()
            elif kind == PARAMETER_DESCRIPTION and head.described:
                head.described.note_parameter_types(whole[5:], agent_knows=head.for_agent)
            if head.for_agent and not (head.hides_description and kind == messages.NO_DATA):
                downstream.forward(whole)
            if head.owes_no_data and kind in (BIND_COMPLETE, messages.CLOSE_COMPLETE):
                downstream.forward(_NO_DATA)

    def _end(self, execution: Execution) -> None:
        self.is_copying = False
        if self._downstream.refused and not execution.refusal:
            execution.fail("25P02")  # it ran behind a refusal, and the agent never hears of it
        self._journal.finished(execution)

    def _unasked(self, kind: int, head: Expected, whole: bytes) -> None:
        if kind == ERROR:
            self._error(head, _fields_of(whole))
        elif kind == NOTICE:
            if head.shift is None:  # or it comes again when the statement runs
                self._downstream.notice(_fields_of(whole), head.execution, head.statement)
        elif kind == NOTIFICATION:
            self._downstream.notification(whole)
        elif kind == COPY_IN:
            self.is_copying = True
            self._downstream.start_copy_in(whole)
        else:
            name, value, _ = whole[5:].split(b"\0")
            self._context.saw_setting(name.decode(), value.decode(self._context.codec, "replace"))
            if name.decode() != READ_ONLY_DEFAULT:  # the agent is told of its own wish instead
                self._downstream.parameter_status(name, value)

    def _error(self, head: Expected, fields: reports.Fields) -> None:
        downstream, sqlstate = self._downstream, fields.get(b"C", b"").decode()
        if fields.get(b"V") != b"ERROR":
            raise Fatal(sqlstate, fields.get(b"M", b"").decode(self._context.codec, "replace"))
        self.is_copying = False
        if head.takes_error and sqlstate[:2] not in _ENDS_THE_TRANSACTION:
            head.takes_error(sqlstate)
            self._skip_to_sync()
            return
        if head.shift is not None and (position := int(fields.pop(b"P", 0))) > max(-head.shift, 0):
            fields[b"P"] = b"%d" % (position + head.shift)
        execution = head.execution
        if execution is None and head.statement:
            execution = Execution.never_ran(head.statement, self._clock(), self._transaction.number)
        if execution:
            execution.fail(sqlstate)
        if not downstream.failed:
            if execution and (refusal := reports.as_refusal(execution, fields)):
                execution.refuse(refusal)
                self._journal.finished(execution, _REFUSED_AS.get(refusal.sqlstate, "denied"))
                downstream.refuse(refusal, execution.record, by_server=True)
            else:
                downstream.error(fields, head.execution, head.statement)
        if execution:
            self._journal.finished(execution)
        if head.ends is not QUERIED and head is not _UNASKED:
            self._skip_to_sync()
        elif head.undo:
            head.undo()
        if head.on_error:
            head.on_error()

    def _skip_to_sync(self) -> None:
        skipped = []
        while self._queue and self._queue[0].ends is not SYNCED:
            skipped.append(self._queue.popleft())
        for expected in reversed(skipped):
            if expected.undo:
                expected.undo()
        self.is_skipping = not self._queue


def _fields_of(report: bytes) -> reports.Fields:
    fields = messages.report_fields(report)
    return reports.cut_short(fields) if len(report) <= _header(report)[1] else fields


def _framing_rows(execution: Execution, data: bytes, at: int, after: int) -> int:
    """COPY sends one message per row, and one each for a CSV header and a binary trailer."""
    options = execution.statement.admission.options
    if "binary" in options:
        # A row can end in the same bytes, so the trailer must start where a message does.
        start = after - len(_BINARY_COPY_TRAILER)
        if after <= len(data) and start >= at and data.startswith(_BINARY_COPY_TRAILER, start):
            return start == at or count_run(data[:start], at)[1] == start
        return data.startswith(_EMPTY_BINARY_COPY, at)
    return "header" in options and not execution.size
