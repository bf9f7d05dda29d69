"""The bytes for the agent. Every row, notice, error and notification passes one meter and one scrubber here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from sqlgate.admission.narrowing import overtaken
from sqlgate.admission.permit import Statement
from sqlgate.admission.settings import POLICY, WISHED_READ_ONLY
from sqlgate.admission.verdict import Effects, Quoting
from sqlgate.errors import OVER_LIMIT, Refusal
from sqlgate.integrity.delta import Ran, at_least
from sqlgate.integrity.guesses import may_be_too_many
from sqlgate.integrity.verdicts import rolled_back
from sqlgate.policy.model import Agent
from sqlgate.scanning.scanner import WITHHELD
from sqlgate.session import reports
from sqlgate.session.batch import Batch
from sqlgate.session.content_filter import ContentFilter
from sqlgate.session.context import Context
from sqlgate.session.exceptions import BrokenInvariant
from sqlgate.session.execution import Execution
from sqlgate.session.host import Host
from sqlgate.session.journal import Journal
from sqlgate.session.meter import Meter
from sqlgate.session.reports import TEXT_FIELDS, Fields
from sqlgate.session.transaction import Transaction
from sqlgate.sql.facts import Kind
from sqlgate.trust.policy_summary import policy_summary
from sqlgate.wire import messages
from sqlgate.wire.messages import COMMAND_COMPLETE, ERROR, NOTICE, ROW_DESCRIPTION

MAX_BUFFERED: Final = 32 << 20
_WISH_COLUMN: Final = WISHED_READ_ONLY.encode() + b"\0"
"""SHOW gives its column this name, where the agent asked for another."""
_CARRY_NO_DATA: Final = frozenset(b"123ntsCIHc")
_READY: Final = {status: messages.ready(status) for status in (b"I", b"T", b"E")}
_COUNT_AS_REFUSALS: Final = ("42501", OVER_LIMIT)
_REDACTED: Final = "sqlgate has redacted or withheld values in this result: do not rely on them, or write them back"
_NEVER_OVERTAKEN: Final = (Kind.PREPARE, Kind.DECLARE, Kind.MAINTENANCE)
"""An error would not take these back. What the first two store is judged again when it is used."""
_ROUTINES: Final = {"stale.columns": "RevalidateCachedQuery"}  # drivers prepare again when they see this


def _too_much_to_hold() -> Refusal:
    message = f"a write, or a batch of writes, may return at most {MAX_BUFFERED >> 20}MB, as that is held until judged"
    return rolled_back("limit.held", message, "Return fewer rows or columns, or send smaller batches.")


def _may_show_too_many_masks(writes: list[Execution], agent: Agent) -> bool:
    if not (agent.masks and any(each.rows for each in writes)):
        return False
    ended = (each for each in writes if each.claim or each.rows)
    return may_be_too_many([Ran.of(e.effects, e.claim or at_least(e.effects, e.rows)) for e in ended], agent)


class Downstream:
    def __init__(
        self,
        host: Host,
        context: Context,
        transaction: Transaction,
        batch: Batch,
        journal: Journal,
        content_filter: ContentFilter,
        clock: Callable[[], float],
    ) -> None:
        self._host, self._context, self._transaction, self._journal = host, context, transaction, journal
        self._batch = batch
        self._filter, self._meter = content_filter, Meter(host, context, transaction, journal, clock)
        self._out: list[bytes] = []
        self._buffered: list[bytes] | None = None
        """Kept from the agent until gate 2 has judged."""
        self._buffered_bytes = 0
        self._first_buffered: Execution | None = None
        self._completes_on_commit: Execution | None = None
        self._owed = 0
        """Bytes yet to come of a row whose start has been passed on."""
        self._has_withheld_notice = False
        self.failed = False
        """The agent has been sent an error since its last ReadyForQuery."""
        self.sqlstate = ""
        """Of the server's latest error."""
        self.refused = False
        """That error was the gate's: the server knows nothing of it, and its replies are dropped."""
        self.stopped: Execution | None = None
        """The execution that was refused after it had been sent."""
        self.dropped_bytes = 0
        self._hides_errors = False

    @property
    def has_output(self) -> bool:
        return bool(self._out)

    @property
    def is_buffering(self) -> bool:
        return self._buffered is not None

    def take(self) -> bytes:
        data = b"".join(self._out)
        self._out.clear()
        return data

    # What the server sent.

    def forward(self, data: bytes) -> None:
        """Replies that carry none of the database's data, such as BindComplete."""
        if data[0] not in _CARRY_NO_DATA:
            raise BrokenInvariant(f"a message of kind {data[:1]!r} cannot pass unmetered")
        self._emit_if_room(data)

    def complete(self, execution: Execution, whole: bytes) -> None:
        if not self.refused:
            if execution.answer:
                whole = messages.message(COMMAND_COMPLETE, execution.answer + b"\0")
            execution.complete(whole[5:-1])
            if execution is self._completes_on_commit and self._buffered is None:
                self._buffered, self._buffered_bytes = [], 0
            self._emit(whole)

    def describe(self, whole: bytes, statement: Statement | None, *, to_agent: bool) -> None:
        if self._context.scanner:
            self._filter.describe(whole)
        if to_agent and not self.refused:
            if statement and statement.admission.kind is Kind.SHOW and whole.startswith(_WISH_COLUMN, 7):
                whole = messages.message(ROW_DESCRIPTION, whole[5:7] + whole[7:].removeprefix(b"sqlgate."))
            elif statement and statement.admission.shows_policy:
                whole = messages.message(ROW_DESCRIPTION, whole[5:7] + POLICY.encode() + whole[whole.index(0, 7) :])
            self._emit_if_room(whole)

    def rows(self, execution: Execution, data: bytes, rows: int, size: int) -> None:
        """A run of rows, of which `data` may lack the end."""
        if execution.statement.admission.shows_policy:
            size = len(data := self._policy_row(execution.statement))
        if not self.refused and (refusal := self._room_to_buffer(size) or self._meter.rows(execution, rows, size)):
            self._stop(execution, refusal)
        if self.refused:
            self.dropped_bytes += size
            return
        scanner, self._owed = self._context.scanner, size - len(data)
        if scanner:
            scanned = self._filter.rows(scanner, execution, data)
            if scanned is not data and not execution.is_redacted:
                execution.note_redaction()
                self._emit(messages.error("01000", _REDACTED, severity="NOTICE"))
            data = scanned
        self._emit(data)

    def _policy_row(self, statement: Statement) -> bytes:
        name, claims = self._journal.agent, self._context.identity or {}
        requests = self._host.grants(name).open_requests(claims)
        summary = policy_summary(name, statement.stamp.judge.permissions, self._meter.left, requests)
        return messages.data_row([summary.encode()])

    def stop_if_overtaken(self, execution: Execution, reply: int) -> None:
        """Before each kind of reply. The policy or the schema may have changed while it waited at the server."""
        kind = execution.statement.admission.kind
        if self.failed or execution.refusal or execution.tag or kind in _NEVER_OVERTAKEN:
            return
        if kind is Kind.COPY_IN and reply not in (COMMAND_COMPLETE, ERROR):  # only the agent can end its data
            return
        if self._context.overtakes(execution.effects, execution.statement.stamp):
            self._stop(execution, overtaken())

    def holds_overtaken(self) -> bool:
        """The same for the writes whose replies are buffered."""
        context, block = self._context, self._transaction.block
        if not (block and block.unjudged) or block.unjudged[0].statement.stamp.judge is context.newest_judge:
            return False
        return any(context.overtakes(*each) for each in {(e.effects, e.statement.stamp) for e in block.unjudged})

    def row_too_long(self, execution: Execution) -> None:
        if not self.refused:
            self._stop(execution, _too_much_to_hold())

    def rest_of_row(self, data: bytes) -> None:
        if self._owed:
            self._owed -= len(data)
            self._emit(data)

    def whole_reply(self, execution: Execution, data: bytes, rows: int, start: int, end: int) -> bool:
        """All of a read's reply, and where its rows are. False, with nothing sent, if it needs a closer look."""
        if (scanner := self._context.scanner) and scanner.may_find(data[start:end]):
            return False
        if rows and self._meter.rows(execution, rows, end - start):
            return False
        self._out.append(data)
        return True

    def notice(self, fields: Fields, execution: Execution | None, statement: Statement | None) -> None:
        if self.refused or (execution and fields.get(b"C") == execution.quiet):
            return
        fields, over = self._scrubbed(fields, execution, statement, is_error=False)
        if not over:
            self._emit(messages.report(NOTICE, fields))
        elif not self._has_withheld_notice:
            self._has_withheld_notice = True
            self.warn("01000", f"notices are withheld, as they count as rows and {over.message}")

    def error(self, fields: Fields, execution: Execution | None, statement: Statement | None) -> None:
        """`execution` is None for an error at Parse or Bind, and for one of the gate's own statements."""
        self._drop_unjudged()
        self._drop_completion()
        fields, over = self._scrubbed(fields, execution, statement, is_error=True)
        if over:
            why = f"the text of this error is withheld, as it counts as data read and {over.message}"
            fields = reports.with_only(fields, why.encode(self._context.codec, "replace"))
        if not self._hides_errors:
            self._emit(messages.report(ERROR, fields))
        self.failed, self.sqlstate = True, fields.get(b"C", b"").decode()
        self.release()

    def notification(self, whole: bytes) -> None:
        if not self._context.may_be_notified:
            return
        channel, payload, _ = whole[9:].split(b"\0")
        if payload and self._meter.notification(len(payload)):
            payload = WITHHELD
        elif size := len(payload):
            payload, found = self._filter.notification(payload)
            self._journal.event("notified", size=size, found=found)
        self._out.append(messages.message(whole[0], b"%b%b\0%b\0" % (whole[5:9], channel, payload)))

    def start_copy_in(self, whole: bytes) -> None:
        """The agent must answer CopyInResponse before there is anything to judge."""
        self._out += [*(self._buffered or ()), whole]
        self._buffered = []

    # What the gate says.

    def parameter_status(self, name: bytes, value: bytes) -> None:
        self._out.append(messages.parameter_status(name, value))

    def warn(self, sqlstate: str, text: str, severity: str = "WARNING") -> None:
        self._emit(messages.error(sqlstate, text, severity=severity, codec=self._context.codec))

    def inform(self, text: str) -> None:
        """Ahead of whatever is buffered."""
        self._out.append(messages.error("00000", text, severity="NOTICE", codec=self._context.codec))

    def refuse(self, refusal: Refusal, record: int, position: int | None = None, *, by_server: bool = False) -> None:
        """With `by_server`, it words an error that the server raised, and that has failed the transaction."""
        if refusal.sqlstate in _COUNT_AS_REFUSALS and refusal.rule != "rate":
            self._host.refused(self._journal.agent)
        refusal = self._batch.with_commits(refusal)
        error = messages.error(
            refusal.sqlstate,
            refusal.in_full,
            detail=f"sqlgate rule {refusal.rule}; ledger record {self._journal.reference(record)}.",
            hint=refusal.hint,
            position=position,
            routine=_ROUTINES.get(refusal.rule, ""),
            codec=self._context.codec,
        )
        self._drop_unjudged()
        self._emit(error)
        self.release()
        self.failed, self.refused = True, not by_server

    def discard_buffered(self, stopped: Execution | None) -> None:
        """The statements from this one on are refused: the agent never sees their replies."""
        self._buffered, self.stopped = None, stopped
        self.failed = self.refused = True

    def fatal(self, sqlstate: str, text: str) -> None:
        if not self._owed:
            self._out.append(messages.error(sqlstate, text, severity="FATAL", codec=self._context.codec))

    def ready(self, status: bytes) -> None:
        self.release()
        self._out.append(_READY[status])
        self._completes_on_commit, self._has_withheld_notice = None, False
        self._meter.end_request()

    @contextmanager
    def hiding_errors(self) -> Iterator[None]:
        """For the gate's own queries, while nothing of the agent's is under way."""
        self._hides_errors = True
        try:
            yield
        finally:
            self._hides_errors = False

    # Buffering.

    def buffer_from(self, execution: Execution) -> None:
        if self._buffered is None and not self.failed:
            self._buffered, self._buffered_bytes, self._first_buffered = [], 0, execution

    def complete_on_commit(self, execution: Execution) -> None:
        """Postgres reports a Query's last statement complete only if the commit succeeds."""
        self._completes_on_commit = execution

    def release(self) -> None:
        if self._buffered is not None:
            self._out += self._buffered
            self._buffered = None

    def recover(self) -> None:
        self.failed = self.refused = False
        self.stopped, self.dropped_bytes = None, 0

    def _drop_completion(self) -> None:
        """Notices from the commit that failed may lie behind it."""
        if self._buffered and self._completes_on_commit and (tag := self._completes_on_commit.tag):
            completion = messages.message(COMMAND_COMPLETE, tag + b"\0")
            for at in reversed(range(len(self._buffered))):
                if self._buffered[at].endswith(completion):
                    self._buffered[at] = self._buffered[at].removesuffix(completion)
                    return

    def _drop_unjudged(self) -> None:
        """An error lets out the replies of the writes before it, which can no longer be measured. If their rows could
        show what is now hidden, or the masks of any number of values, it takes their place, as a refusal would."""
        block = self._transaction.block
        if not (self._buffered and block and block.verdict is None):
            return
        if self.holds_overtaken() or _may_show_too_many_masks(block.unjudged, self._context.agent):
            self._buffered, self.stopped = [], self._first_buffered

    def _emit(self, data: bytes) -> None:
        if self._buffered is None:
            self._out.append(data)
        else:
            self._buffered.append(data)
            self._buffered_bytes += len(data)

    def _emit_if_room(self, data: bytes) -> None:
        """A few bytes of Describe can ask for any amount of reply."""
        if not self.refused and (refusal := self._room_to_buffer(len(data))):
            self._journal.event("refused", rule=refusal.rule, reason=refusal.message)
            self.discard_buffered(self._first_buffered)
            self.refuse(refusal, self._journal.latest)
        elif not self.refused:
            self._emit(data)

    def _room_to_buffer(self, size: int) -> Refusal | None:
        if self._buffered is None or self._buffered_bytes + size <= MAX_BUFFERED:
            return None
        return _too_much_to_hold()

    def _stop(self, execution: Execution, refusal: Refusal) -> None:
        execution.refuse(refusal)
        execution.result.undo()  # the server has moved past the rows that are dropped
        self._journal.finished(execution)
        self.discard_buffered(execution if self._buffered is None else self._first_buffered)
        self.refuse(refusal, execution.record)

    def _scrubbed(
        self, fields: Fields, execution: Execution | None, statement: Statement | None, *, is_error: bool
    ) -> tuple[Fields, Refusal | None]:
        """With the limit that it would exceed, if there is one."""
        statement = execution.statement if execution else statement
        limits = execution.effects if execution else statement.admission.effects if statement else None
        context, quoting = self._context, limits.quoting if limits else Quoting.NONE
        if statement is None or statement.admission.kind is Kind.COMMIT:
            quoting = self._quoting_at_commit()
        if self._may_be_overtaken(limits, statement):
            fields = reports.with_only(fields, b"sqlgate withholds this text, as the policy or the schema has changed")
        elif reports.may_quote_secrets(fields, quoting, context.judge.permissions, context.codec):
            fields = reports.without_values(fields)
        fields = reports.located(fields, statement)
        fields = fields | {code: self._filter.text(execution, fields[code]) for code in TEXT_FIELDS if code in fields}
        size = sum(len(fields.get(code, b"")) for code in TEXT_FIELDS)
        over = None if is_error else self._room_to_buffer(size)
        return fields, over or self._meter.report(execution, limits, size, is_error=is_error)

    def _may_be_overtaken(self, effects: Effects | None, statement: Statement | None) -> bool:
        """Whether a report may come from a statement, a deferred trigger or a held cursor that has lost its rights."""
        if not (effects and statement) or statement.admission.kind in (Kind.COMMIT, Kind.SET_CONSTRAINTS):
            return self._context.has_lost_rights or self.holds_overtaken()
        return self._context.overtakes(effects, statement.stamp)

    def _quoting_at_commit(self) -> Quoting:
        agent, deferred = self._context.agent, self._transaction.deferred_limits()
        return Quoting.ANY if agent.hides_values else deferred.quoting if deferred else Quoting.NONE
