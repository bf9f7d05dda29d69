"""One agent's conversation with Postgres: its messages, one at a time, in order.

Plain statements are sent on without waiting, up to the next Sync. Anything else waits for the replies
ahead of it, so the session never has to guess what state the server will be in.
"""

import time
from asyncio import Future, sleep
from collections.abc import Callable
from typing import Final

from msgspec.structs import replace

from sqlgate.admission.verdict import Admission
from sqlgate.errors import Refusal
from sqlgate.proxy import diagnostics
from sqlgate.proxy.backend import MAX_UNSENT, Backend
from sqlgate.proxy.batch import Batch
from sqlgate.proxy.context import Context
from sqlgate.proxy.extended import Extended
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.names import Names
from sqlgate.proxy.preflight import Preflight
from sqlgate.proxy.replies import Replies
from sqlgate.proxy.reviewing import Reviews
from sqlgate.proxy.runner import Runner
from sqlgate.proxy.shortcut import Shortcut
from sqlgate.proxy.statement import QUERIED, Statement
from sqlgate.proxy.transactions import Transactions
from sqlgate.proxy.waiting import Failed, give_way, pause, result_of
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

READY: Final = {status: messages.ready(status) for status in (b"I", b"T", b"E")}
_SECOND_STATEMENT: Final = b"SELECT;"


class Session:
    def __init__(
        self, gate: Gate, journal: Journal, parameters: dict[bytes, bytes], cancel: Callable[[], "Future[None]"]
    ) -> None:
        self._gate, self.journal = gate, journal
        budget = gate.budget(journal.agent)
        self.inbox = Inbox(gate.policy.policy.max_statement_size + 1024)
        self.replies = Replies(journal, budget, lambda whole: self.context.on_parameter(whole))
        self.backend = Backend(self.replies, cancel)
        self.context: Context = Context(gate, journal, self.backend, parameters)
        self._names, self._batch = Names(self.context), Batch()
        self.transactions = Transactions(gate, self.backend, self.context, journal, self._names, budget)
        self.reviews, decider = Reviews(gate, self.context), self.transactions.committer.decider
        self.replies.excuses = decider.excuses_read
        preflight = Preflight(gate, self.backend, self.context, journal, decider, self.reviews)
        backend, context, names, transactions = self.backend, self.context, self._names, self.transactions
        conduct = gate.conduct(journal.agent)
        self._runner = Runner(
            self.inbox, self._batch, backend, context, journal, names, transactions, preflight, conduct
        )
        self.shortcut = Shortcut(gate, context, backend, names, transactions, self._runner, conduct)
        extended = Extended(self.inbox, self._batch, backend, context, names, transactions, self._runner)
        self.at_rest = False
        """ReadyForQuery has been sent, and no message has been taken since."""
        self._handlers = {
            QUERY: self._query,
            PARSE: extended.parse,
            BIND: extended.bind,
            DESCRIBE: extended.describe,
            EXECUTE: extended.execute,
            CLOSE: extended.close,
            FLUSH: self._flush,
            FUNCTION_CALL: self._function_call,
            OVERSIZED: self._oversized,
        }

    async def run(self) -> None:
        """Returns when the agent says goodbye."""
        inbox, replies = self.inbox, self.replies
        await self.context.refresh()
        await self._ready()
        while True:
            while not inbox:
                await pause()
            if len(self.backend.out) > MAX_UNSENT:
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
                if simple and (self._batch.has_portal or self.backend.implicit or replies.expected):
                    await self._flush(whole)
                    if replies.failed:
                        continue
                    if self._batch.is_implicit_block and not self.transactions.block:
                        self.transactions.open()  # 18 would leave the pipeline's transaction open
                await self._handle(whole)
                if simple:
                    await self._ready()

    async def _handle(self, whole: bytes) -> None:
        gate = self._gate
        self._batch.statement, self._batch.message = None, whole
        try:
            if time.monotonic() > gate.next_poll:
                self.context.poll()
            if not self.context.is_current:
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
            transactions.committer.can_wait = bool(self.context.agent.review.wait) and self._can_be_repeated()
        await transactions.conclude()
        if transactions.committer.awaits:
            await self._repeat_when_approved(transactions.committer.awaits)
        transactions.committer.can_wait = False
        if replies.refused and (seconds := self._gate.refusals[self.journal.agent].delay()):
            await result_of(self._gate.spawn(sleep(seconds)))
        if replies.failed:
            # The agent takes a later Parse for skipped, though the server ran it.
            if replies.stopped and replies.stopped.unnamed is not self._names.statements.get(b""):
                self._names.statements.pop(b"", None)
            replies.recover()
        if replies.held is not None:
            replies.release()
        self._batch.clear()
        replies.completes_on_commit = None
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
        if self._batch.statement is None or self._batch.statement.admission.kind not in (Kind.QUERY, Kind.DDL):
            return False
        if self._batch.message[0] == EXECUTE:
            return bool(self._batch.bind) and fields(self._batch.message, 1)[0] == fields(self._batch.bind, 1)[0]
        return self._batch.message[0] == QUERY

    async def _repeat_when_approved(self, held: Held) -> None:
        """The statement was rolled back, and the agent has heard nothing since it was bound."""
        transactions, requests = self.transactions, [self._batch.message]
        transactions.committer.awaits, transactions.committer.can_wait = None, False
        self.replies.recover()
        try:
            await self.reviews.wait_for(held)
        except Refusal as refusal:
            self.replies.refuse(self.journal.error(refusal, self.journal.latest))
            return
        self._batch.is_repeated = True
        for request in requests if requests[0][0] == QUERY else [self._batch.bind, *requests]:
            if not self.replies.failed:
                await self._handle(request)
        await transactions.conclude()

    async def _refuse(self, refusal: Refusal) -> None:
        statement = self._batch.statement or Statement(b"", Admission(Kind.QUERY), self.context.judge)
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

    async def _query(self, whole: bytes) -> None:
        text = whole[5:-1]
        if whole[-1] or 0 in text:
            raise ProtocolViolation("invalid string in message")
        self._names.forget_unnamed()
        statement = await self.context.judged(self.context.to_utf8(text))
        admission = self._runner.admitted(statement)
        if admission.kind is Kind.SCRIPT:
            await self._script(statement)
        else:
            await self._run_query(
                statement, messages.query(self.context.encode(statement.sent())) if admission.rewrite else whole
            )

    async def _run_query(self, statement: Statement, request: bytes, last: bool = True) -> None:
        if statement.admission.bound_settings:
            raise Refusal("syntax", "there is no parameter $1", sqlstate="42P02")
        await self._runner.run(statement, request, QUERIED, last)

    async def _script(self, script: Statement) -> None:
        """A statement at a time, in the one transaction that Postgres would give them."""
        offset = at = 0
        self._batch.is_implicit_block = True
        for start, end in script.admission.statements:
            offset += len(script.sql[at:start].decode())
            at, self._batch.statement = start, None
            await self._runner.catch_up()
            if not self.context.is_current:
                await self.context.refresh()
            statement = await self.context.judged(script.sql[start:end])
            statement.offset = offset
            if self._runner.admitted(statement).kind not in (Kind.BEGIN, Kind.COMMIT) and not self.transactions.block:
                self.transactions.open()
            last = end == script.admission.statements[-1].end
            await self._run_query(statement, messages.query(self.context.encode(statement.sent())), last)

    async def _flush(self, whole: bytes) -> None:
        try:
            if self._batch.has_portal:
                await self._runner.catch_up()
            else:
                # Nothing has run, so nothing is lost by ending the transaction; asyncpg may now idle for hours.
                await self.transactions.conclude()
                self._batch.only_reads = False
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
