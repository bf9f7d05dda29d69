"""One agent's conversation with Postgres: its messages, one at a time, in order.

Plain statements are sent on without waiting, up to the next Sync. Anything else waits for the replies
ahead of it, so the session never has to guess what state the server will be in.
"""

import time
from asyncio import Future
from collections.abc import Callable
from itertools import islice
from typing import Final

from msgspec.structs import replace

from sqlgate.errors import Refusal
from sqlgate.policy.admission import Admission
from sqlgate.proxy import diagnostics
from sqlgate.proxy.backend import Backend
from sqlgate.proxy.context import Context
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.names import Names, assign, check_room
from sqlgate.proxy.preflight import Preflight
from sqlgate.proxy.replies import Replies
from sqlgate.proxy.reviewing import Reviews
from sqlgate.proxy.runner import INERT, Runner
from sqlgate.proxy.shortcut import Shortcut
from sqlgate.proxy.statement import BOUND, CLOSED, DESCRIBED, EXECUTED, PARSED, QUERIED, Expected, Statement
from sqlgate.proxy.transactions import Transactions
from sqlgate.proxy.waiting import Failed, give_way, pause
from sqlgate.sql.facts import Kind
from sqlgate.sql.grammar import Unparsable
from sqlgate.trust.requests import Held
from sqlgate.wire import messages
from sqlgate.wire.framing import MALFORMED, OVERSIZED, Inbox, fields
from sqlgate.wire.messages import (
    BIND,
    CLOSE,
    DESCRIBE,
    EXECUTE,
    FLUSH,
    FUNCTION_CALL,
    PARSE,
    QUERY,
    SYNC,
    TERMINATE,
    ProtocolViolation,
)

_BATCH: Final = 64  # requests; the server starts on them, and other sessions get a turn
READY: Final = {status: messages.ready(status) for status in (b"I", b"T", b"E")}
_NO_TYPES: Final = b"\0\0"
_SECOND_STATEMENT: Final = b"SELECT;"


class Session:
    def __init__(
        self,
        gate: Gate,
        journal: Journal,
        parameters: dict[bytes, bytes],
        cancel: Callable[[], "Future[None]"],
    ) -> None:
        self._gate, self.journal = gate, journal
        budget = gate.budget(journal.agent)
        self.inbox = Inbox(gate.policy.policy.max_statement_size + 1024)
        self.replies = Replies(journal, budget, lambda whole: self.context.on_parameter(whole))
        self.backend = Backend(self.replies, cancel)
        self.context: Context = Context(gate, journal, self.backend, parameters)
        self._names = Names(self.context)
        self.transactions = Transactions(gate, self.backend, self.context, journal, self._names, budget)
        self.reviews, decider = Reviews(gate, self.context), self.transactions.decider
        self.replies.excuses = decider.excuses_read
        preflight = Preflight(gate, self.backend, self.context, journal, decider, self.reviews)
        self._runner = Runner(
            self.inbox,
            self.backend,
            self.context,
            journal,
            self._names,
            self.transactions,
            preflight,
            gate.conduct(journal.agent),
        )
        self.shortcut = Shortcut(
            gate, self.context, self.replies, self._names, self.transactions, gate.conduct(journal.agent)
        )
        self.at_rest = False
        """ReadyForQuery has been sent, and no message has been taken since."""
        self._handlers = {
            QUERY: self._query,
            PARSE: self._parse,
            BIND: self._bind,
            DESCRIBE: self._describe,
            EXECUTE: self._execute,
            CLOSE: self._close,
            FLUSH: self._flush,
            FUNCTION_CALL: self._function_call,
            OVERSIZED: self._oversized,
        }
        self._current: Statement | None = None
        self._latest = self._latest_bind = messages.query(b"")
        self._repeating = False
        self._has_bound = False
        self._only_reads = False

    async def run(self) -> None:
        """Returns when the agent says goodbye."""
        inbox, replies = self.inbox, self.replies
        await self.context.refresh()
        await self._ready()
        while True:
            while not inbox:
                await pause()
            if len(self.backend.out) > _BATCH:
                await give_way()
            whole, self.at_rest = inbox.popleft(), False
            kind = whole[0]
            if kind == SYNC:
                await self._ready()
            elif kind == TERMINATE:
                return
            elif kind == MALFORMED:
                raise ProtocolViolation(whole[5:].decode())
            # COPY data outside a COPY is dropped, as Postgres drops it.
            elif kind in self._handlers and not replies.failed:
                simple = (whole[5] if kind == OVERSIZED else kind) in (QUERY, FUNCTION_CALL)
                if simple and (self._has_bound or self.backend.implicit or replies.expected):
                    await self._flush(whole)
                    if replies.failed:
                        continue
                    if self._runner.in_implicit_block and not self.transactions.block:
                        self.transactions.open()  # 18 would leave the pipeline's transaction open
                await self._handle(whole)
                if simple:
                    await self._ready()

    async def _handle(self, whole: bytes) -> None:
        gate = self._gate
        self._current, self._latest = None, whole
        try:
            if time.monotonic() > gate.next_poll:
                gate.poll()
            if self.context.epoch != gate.epoch:
                await self._refresh()
            await self._handlers[whole[0]](whole)
        except Refusal as refusal:
            await self._refuse(refusal)
        except Failed:
            pass

    async def _refresh(self) -> None:
        await self._runner.catch_up()
        await self.context.refresh()

    async def _ready(self) -> None:
        replies, transactions = self.replies, self.transactions
        if transactions.block:
            transactions.can_wait = bool(self.context.agent.review.wait) and self._can_be_repeated()
        await transactions.conclude()
        if transactions.awaits:
            await self._repeat_when_approved(transactions.awaits)
        transactions.can_wait = False
        if replies.failed:
            # The agent takes a later Parse for skipped, though the server ran it.
            if replies.stopped and replies.stopped.unnamed is not self._names.statements.get(b""):
                self._names.statements.pop(b"", None)
            replies.recover()
        if replies.held is not None:
            replies.release()
        self._has_bound = self._only_reads = self._runner.in_flight = self._runner.in_implicit_block = False
        self._current = replies.completes_on_commit = self._runner.probed = None
        if self.context.settings_are_stale and replies.status != b"E":
            # Now, so that the agent hears of a change, and a loosened timeout is clamped before it idles.
            try:
                await self.context.refresh()
            except Failed:
                await self.transactions.conclude()
                replies.recover()
        replies.out.append(READY[replies.status])
        self.at_rest = True

    def _can_be_repeated(self) -> bool:
        """Whether the latest message ran one statement, which sending it again would repeat."""
        if self._current is None or self._current.admission.kind not in (Kind.QUERY, Kind.DDL):
            return False
        if self._latest[0] == EXECUTE:
            return fields(self._latest, 1)[0] == fields(self._latest_bind, 1)[0]
        return self._latest[0] == QUERY

    async def _repeat_when_approved(self, held: Held) -> None:
        """The statement was rolled back, and the agent has heard nothing since it was bound."""
        transactions, requests = self.transactions, [self._latest]
        transactions.awaits, transactions.can_wait = None, False
        self.replies.recover()
        try:
            await self.reviews.wait_for(held)
        except Refusal as refusal:
            self.replies.refuse(self.journal.error(refusal, self.journal.latest))
            return
        self._repeating = True
        for request in requests if requests[0][0] == QUERY else [self._latest_bind, *requests]:
            if not self.replies.failed:
                await self._handle(request)
        self._repeating = False
        await transactions.conclude()

    async def _refuse(self, refusal: Refusal) -> None:
        statement = self._current or Statement(b"", Admission(Kind.QUERY), self.context.judge)
        try:
            await self._runner.catch_up()
            if isinstance(refusal, Unparsable):
                # The server words its own syntax errors. As a second statement the text is parsed and no more.
                shifted = replace(statement, offset=statement.offset - len(_SECOND_STATEMENT))
                self.backend.parse_once(_SECOND_STATEMENT + self.context.encode(statement.sql), shifted)
                await self.backend.succeed()
        except Failed:
            return
        if self.transactions.has_failed and refusal.rule.endswith(".unknown") and statement.sql:
            message = "current transaction is aborted, commands ignored until end of transaction block"
            refusal = Refusal(refusal.rule, message, sqlstate="25P02")
        execution = diagnostics.never_ran(statement)
        execution.refusal, execution.risk = refusal, statement.risk
        if block := self.transactions.block:
            execution.transaction = block.number
        self.journal.finished(execution, "failed" if refusal.is_mistake else "denied")
        position = None
        if refusal.position is not None and refusal is statement.admission.refusal:
            position = statement.offset + diagnostics.characters(statement.sql, refusal.position) + 1
        self.replies.refuse(self.journal.error(refusal, execution.record, position))

    def _admitted(self, statement: Statement) -> Admission:
        self._current = statement
        if statement.admission.refusal:
            raise statement.admission.refusal
        if self.replies.screen.scanner:
            self.replies.screen.check_input(statement.sql)
        return statement.admission

    def _text(self, statement: Statement, original: bytes) -> bytes:
        """The agent's own bytes, unless the verdict rewrote them."""
        return self.context.encode(statement.sent()) if statement.admission.rewrite else original

    async def _query(self, whole: bytes) -> None:
        text = whole[5:-1]
        if whole[-1] or 0 in text:
            raise ProtocolViolation("invalid string in message")
        self._names.forget_unnamed()
        statement = await self.context.judged(self.context.to_utf8(text))
        admission = self._admitted(statement)
        if admission.kind is Kind.SCRIPT:
            await self._script(statement)
        else:
            await self._run_query(
                statement, messages.query(self._text(statement, text)) if admission.rewrite else whole
            )

    async def _run_query(self, statement: Statement, request: bytes, last: bool = True) -> None:
        if statement.admission.bound_settings:
            raise Refusal("syntax", "there is no parameter $1", sqlstate="42P02")
        await self._runner.run(statement, request, QUERIED, last)

    async def _script(self, script: Statement) -> None:
        """A statement at a time, in the one transaction that Postgres would give them."""
        offset = at = 0
        self._runner.in_implicit_block = True
        for start, end in script.admission.statements:
            offset += len(script.sql[at:start].decode())
            at, self._current = start, None
            await self._runner.catch_up()
            if self.context.epoch != self._gate.epoch:
                await self.context.refresh()
            statement = await self.context.judged(script.sql[start:end])
            statement.offset = offset
            if (
                self._admitted(statement).kind not in (Kind.BEGIN, Kind.COMMIT)
                and not self.transactions.block
            ):
                self.transactions.open()
            last = end == script.admission.statements[-1].end
            await self._run_query(statement, messages.query(self.context.encode(statement.sent())), last)

    async def _parse(self, whole: bytes) -> None:
        name, text, types = fields(whole, 2)
        key, statements = self._names.key(name), self._names.statements
        if key and self._runner.in_flight:
            await self._runner.catch_up()
        try:
            statement = await self.context.judged(self.context.to_utf8(text))
            if self._admitted(statement).kind is Kind.SCRIPT:
                message = "cannot insert multiple commands into a prepared statement"
                raise Refusal("syntax", message, sqlstate="42601")
            if types != _NO_TYPES:
                statement.types = types
                statement.judge.check_types(types)
            check_room(statements)
        except Refusal:
            # A failed Parse destroys the unnamed statement, or the next Bind would run the old one.
            await self._runner.catch_up()
            if not key:
                statements.pop(b"", None)
            raise
        self._prepare_for(statement, key, binds=False)
        if statement.admission.effects.sweeps:
            await self._runner.look_ahead(statement)
        if statement.admission.rewrite:
            whole = messages.parse(name, self._text(statement, text), types)
        self.backend.forward(whole, Expected(PARSED, True, statement, assign(statements, key, statement)))

    async def _current_statement(self, key: bytes, *, binds: bool) -> Statement:
        """Postgres reads a prepared statement's text again after a change, so the gate does too."""
        statement = self._current = self._names.statement(key)
        if statement.judge is self.context.judge and not statement.admission.effects.reads_catalog:
            self._prepare_for(statement, key, binds)
            return statement
        if statement.stored:
            await self._runner.rejudge(statement, self.context.judge.search_path)
            self._prepare_for(statement, key, binds)
            return statement
        current = await self.context.judged(statement.sql)
        current.types = statement.types
        self._admitted(current)
        if current.sent() == statement.sent():
            self._prepare_for(current, key, binds)
            statement.admission, statement.judge = current.admission, current.judge
            return statement
        await self._runner.catch_up()
        self._prepare_for(current, key, binds)
        self._names.statements.pop(key)
        self.backend.forward(messages.close_statement(key), Expected(CLOSED))
        again = messages.parse(key, self.context.encode(current.sent()), current.types or _NO_TYPES)
        self.backend.forward(
            again, Expected(PARSED, False, current, assign(self._names.statements, key, current))
        )
        return current

    async def _bind(self, whole: bytes) -> None:
        portal_name, name, bound = fields(whole, 2)
        key = self._names.key(portal_name) if portal_name else b""
        statement = await self._current_statement(self._names.key(name) if name else b"", binds=True)
        admission = statement.admission
        portal = self._current = Statement(statement.sql, admission, statement.judge, statement.types, bound)
        portal.stored, portal.admitted, statement.admitted = statement.stored, statement.admitted, 0.0
        if admission.bound_settings or admission.bound_relations or self.replies.screen.scanner:
            parameters, _ = messages.parameters(bound)
            statement.judge.check_parameters(admission, parameters)
            self.replies.screen.check_input(
                statement.sql, *(p and self.context.to_utf8(p, strict=False) for p in parameters)
            )
        check_room(self._names.portals)
        if admission.effects.sweeps:
            await self._runner.look_ahead(portal)
        self._has_bound, self._latest_bind = True, whole
        self.backend.forward(
            whole, Expected(BOUND, not self._repeating, portal, assign(self._names.portals, key, portal))
        )

    def _prepare_for(self, statement: Statement, key: bytes, binds: bool) -> None:
        """BEGIN READ WRITE fails once a snapshot exists, and even Parse takes one. So look ahead."""
        transactions = self.transactions
        inert = statement.admission.kind in INERT and statement.types in (b"", _NO_TYPES)
        if inert and not statement.admission.effects.needs_write:
            return
        if transactions.block is None:
            if self._only_reads or not self.context.may_write:
                return
            self._only_reads = self._rest_only_reads(statement, key, binds)
            if self._only_reads:
                return
            transactions.open()
        if not inert:
            transactions.touch()

    def _rest_only_reads(self, statement: Statement, key: bytes, binds: bool) -> bool:
        if binds and not _only_reads(statement):
            return False
        parses = False
        for whole in islice(self.inbox, 256):
            kind = whole[0]
            if kind == SYNC:
                return True
            if kind == FLUSH:
                return not (binds or self._has_bound)
            if kind == BIND:
                name = fields(whole, 2)[1]
                other = statement if name == key else self._names.statements.get(name)
                if parses or other is None or not _only_reads(other):
                    return False
                binds = True
            elif kind == PARSE:
                parses = True
            elif kind not in (DESCRIBE, EXECUTE, CLOSE):
                return False
        return False

    def _subject(self, whole: bytes) -> bytes:
        """Of a Describe or a Close."""
        if whole[5:6] not in (b"S", b"P"):
            raise Refusal("syntax", "invalid subtype of a Describe or Close message", sqlstate="08P01")
        return self._names.key(fields(whole, 1, at=6)[0])

    async def _describe(self, whole: bytes) -> None:
        key = self._subject(whole)
        asked: Statement | None
        if whole[5:6] == b"S":
            asked = await self._current_statement(key, binds=False)
        else:
            asked = self._names.portals.get(key) if key else self._runner.portal(key)
        source = asked
        if asked and (name := asked.admission.executes) and not asked.admission.explains:
            source = self._names.statements.get(name.encode())
        hides_rows = bool(source and source.admission.effects.hides_rows)
        self.backend.forward(whole, Expected(DESCRIBED, True, asked, hides_rows=hides_rows))

    async def _execute(self, whole: bytes) -> None:
        name = fields(whole, 1)[0]
        portal = self._current = self._runner.portal(self._names.key(name) if name else b"")
        if portal.judge is not self.context.judge:
            await self._runner.rejudge(portal, portal.judge.search_path)
        self._has_bound = True
        await self._runner.run(portal, whole, EXECUTED)
        self._runner.in_implicit_block = self.context.pipelines_are_blocks
        if len(self.inbox) > 2:
            self.shortcut.repeat(self.inbox, self.backend, self._latest_bind, whole, _BATCH)

    async def _close(self, whole: bytes) -> None:
        key = self._subject(whole)
        if self._runner.in_flight:
            await self._runner.catch_up()
        namespace = self._names.statements if whole[5:6] == b"S" else self._names.portals
        self.backend.forward(whole, Expected(CLOSED, True, undo=assign(namespace, key, None)))

    async def _flush(self, whole: bytes) -> None:
        try:
            if self._has_bound:
                await self._runner.catch_up()
            else:
                # Nothing has run, so nothing is lost by ending the transaction; asyncpg may now idle for hours.
                await self.transactions.conclude()
                self._only_reads = False
        except Failed:
            pass

    async def _function_call(self, whole: bytes) -> None:
        raise Refusal("statement", "the FunctionCall message is not allowed", "Call the function from SQL.")

    async def _oversized(self, whole: bytes) -> None:
        if whole[5] in (PARSE, QUERY):
            await self._runner.catch_up()
            self._names.statements.pop(b"", None)
        message = f"the message is over the limit of {self._gate.policy.policy.max_statement_size} bytes"
        raise Refusal("limit.size", message, "Split it, or send the data with COPY.", "54000")


def _only_reads(statement: Statement) -> bool:
    admission = statement.admission
    harmless = admission.kind in (Kind.QUERY, Kind.COPY_OUT, Kind.DECLARE, Kind.PREPARE)
    return harmless and not (admission.executes or admission.effects.needs_write)
