"""Takes the agent's messages one at a time, in order.

Plain statements are sent on without waiting, up to the next Sync. Anything else waits for the replies
ahead of it, so the session never has to guess what state the server will be in.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final

from msgspec.structs import replace

from sqlgate.admission.authorize import Denial
from sqlgate.admission.migrations.putting_off import AWAITS_PERSON
from sqlgate.admission.permit import Statement
from sqlgate.admission.verdict import Admission
from sqlgate.errors import OVER_LIMIT, Refusal
from sqlgate.session import reports
from sqlgate.session.cancellation import CANCELLED
from sqlgate.session.commands import MORE_INPUT, GiveWay, Sleep
from sqlgate.session.committing import Committer
from sqlgate.session.deciding import Decider
from sqlgate.session.decoders import Decoders
from sqlgate.session.endings import Endings
from sqlgate.session.exceptions import Failed, Outdated, in_failed_block
from sqlgate.session.execution import Execution
from sqlgate.session.extended import Extended
from sqlgate.session.migrating import Migrator
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.permits import Permits
from sqlgate.session.portal import Portal
from sqlgate.session.preflight import Preflight
from sqlgate.session.refreshing import Refresher
from sqlgate.session.rejudging import Rejudger
from sqlgate.session.reviewing import Reviews
from sqlgate.session.runner import Runner
from sqlgate.sql.facts import Kind
from sqlgate.sql.grammar import Unparsable
from sqlgate.trust.requests import Held
from sqlgate.wire.framing import MALFORMED, OVERSIZED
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

_SECOND_STATEMENT: Final = b"SELECT;"
_MAX_TRIES: Final = 100


class Conversation(Stage):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        refresher, decider, self._reviews = Refresher(parts), Decider(parts), Reviews(parts)
        endings = Endings(parts, committer := Committer(parts, refresher, decider))
        rejudger, preflight = Rejudger(parts, refresher, endings), Preflight(parts, endings, decider)
        permits = Permits(parts, endings, decider, self._reviews)
        self._migrator = Migrator(parts, refresher, endings, decider, self._reviews)
        runner = Runner(parts, endings, rejudger, permits, preflight, self._migrator)
        self.decoders = Decoders(parts, permits, runner, committer.quick_checks)
        extended = Extended(parts, refresher, endings, rejudger, preflight, runner, self.decoders, self._migrator)
        self._refresher, self._endings, self._preflight, self._runner = refresher, endings, preflight, runner
        self.abandon = endings.abandon
        self.is_at_rest = False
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
        inbox, downstream = self._inbox, self._downstream
        await self._refresher.refresh()
        await self._ready()
        while True:
            if self.is_at_rest or not inbox:
                while not inbox:
                    self._batch.end_commit()
                    if self._cancellation.eviction:
                        raise self._cancellation.eviction
                    await MORE_INPUT
                self._cancellation.forget()
            whole, self.is_at_rest = inbox.popleft(), False
            if self._upstream.is_full:
                await GiveWay()
            kind = whole[0]
            if kind == SYNC:
                await self._ready()
            elif kind == TERMINATE:
                return
            elif kind == MALFORMED:
                raise ProtocolViolation(whole[5:].decode())
            # COPY data outside a COPY is dropped, as Postgres drops it.
            elif kind in self._handlers and not downstream.failed:
                is_simple = (whole[5] if kind == OVERSIZED else kind) in (QUERY, FUNCTION_CALL)
                if is_simple and not await self._finish_pipeline():
                    continue
                await self._handle(whole)
                if is_simple:
                    await self._ready()

    async def _finish_pipeline(self) -> bool:
        """For a Query with no Sync before it. False if an error ahead of it makes the server skip it."""
        if self._batch.has_portal or self._transaction.is_implicit or self._upstream.owed:
            await self._flush(b"")
            if self._batch.is_implicit_block and not (self._transaction.block or self._downstream.failed):
                self._upstream.wrap()  # 18 would leave the pipeline's transaction open
        return not self._downstream.failed

    async def _handle(self, whole: bytes) -> None:
        self._batch.begin_message(whole)
        try:
            # These have no meaning to go stale, and an error in looking would pass for the last statement's.
            if not self._cancellation.eviction and (whole[0] == FLUSH or (whole[0] == CLOSE and whole[5:].isascii())):
                await self._handlers[whole[0]](whole)
            else:
                await self._under_current_stamp(partial(self._handlers[whole[0]], whole))
        except Refusal as refusal:
            await self._refuse(refusal)
        except Failed:
            pass

    async def _under_current_stamp(self, step: Callable[[], Awaitable[None]]) -> None:
        """Waiting for the server or for a person can outdate a verdict before it is used."""
        for _ in range(_MAX_TRIES):
            if self._cancellation.eviction:
                raise self._cancellation.eviction
            if not self._context.is_current:
                await self._endings.catch_up()
                await self._refresher.refresh()
            try:
                return await step()
            except Outdated:
                pass
        raise Refusal("stale", "the schema or the policy keeps changing under this statement", "Try again.", "40001")

    async def _ready(self) -> None:
        upstream, downstream, batch = self._upstream, self._downstream, self._batch
        requests = batch.requests_to_repeat() if self._context.agent.review.wait else []
        if held := await self._endings.conclude(can_wait=bool(requests)):
            await self._repeat_when_approved(held, requests)
        if downstream.refused and (seconds := self._host.refusal_delay(self._journal.agent)):
            await Sleep(seconds)
        if downstream.failed:
            # The agent takes a later Parse for skipped, though the server ran it.
            if downstream.stopped and downstream.stopped.unnamed is not upstream.find_prepared(b""):
                upstream.forget_prepared(b"")
            downstream.recover()
        downstream.release()
        self._preflight.end_request()
        if self._context.settings_are_stale and not (self._transaction.has_failed or self._cancellation.eviction):
            # Now, so that the agent hears of a change, and a loosened timeout is clamped before it idles.
            try:
                await self._endings.follow_up(self._refresher.refresh)
            except Failed:
                await self._endings.conclude()
                downstream.recover()
        downstream.ready(upstream.status)
        batch.clear()
        if self._cancellation.eviction:
            raise self._cancellation.eviction
        self.is_at_rest = True

    async def _repeat_when_approved(self, held: Held, requests: list[bytes]) -> None:
        """The statement was rolled back, and the agent has heard nothing since it was bound."""
        self._downstream.recover()
        try:
            await self._reviews.wait_for(held)
        except Refusal as refusal:
            self._downstream.refuse(refusal, self._journal.latest)
            return
        self._batch.repeat()
        for request in requests:
            if not self._downstream.failed:
                await self._handle(request)
        await self._endings.conclude()

    async def _refuse(self, refusal: Refusal) -> None:
        statement = self._batch.statement or Statement(b"", Admission(Kind.QUERY), self._context.latest_stamp)
        try:
            await self._endings.catch_up()
            if refusal.rule == AWAITS_PERSON:
                refusal = await self._migrator.hold()
            if isinstance(refusal, Unparsable):
                # The server words its own syntax errors. As a second statement the text is parsed and no more.
                shifted = replace(statement, offset=statement.offset - len(_SECOND_STATEMENT))
                self._upstream.parse_once(_SECOND_STATEMENT + statement.stamp.encode(statement.sql), shifted)
                await self._upstream.succeed()
        except Failed:
            return
        if self._transaction.has_failed and refusal.rule.endswith((".unknown", "stale")) and statement.sql:
            refusal = in_failed_block(refusal.rule)
        execution = self._refused_execution(statement, refusal)
        self._journal.finished(execution, "failed" if refusal.is_mistake or refusal.rule == CANCELLED else "denied")
        position = None
        if refusal.position is not None and refusal is statement.admission.refusal:
            position = statement.offset + reports.characters(statement.sql, refusal.position) + 1
        self._downstream.refuse(refusal, execution.record, position)

    def _refused_execution(self, statement: Statement, refusal: Refusal) -> Execution:
        execution = Execution.never_ran(statement, self._clock(), self._transaction.number)
        if isinstance(refusal, Denial):
            execution = replace(execution, started=refusal.at, risk=refusal.risk)
        # Another policy would take it on to `authorize` only if that, or gate 1, is what refused it.
        ran = isinstance(refusal, Denial) or refusal is statement.admission.refusal
        return replace(execution, refusal=refusal, named=self._batch.named, ran=ran)

    async def _query(self, whole: bytes) -> None:
        text = whole[5:-1]
        if whole[-1] or 0 in text:
            raise ProtocolViolation("invalid string in message")
        self._upstream.forget_unnamed()
        statement = await self._judged(self._context.latest_stamp.to_utf8(text), 0)
        if self._context.agent.review.wait and self._context.agent.migrations:
            await self._migrator.wait_ahead(statement)
        if statement.admission.kind is Kind.SCRIPT:
            await self._script(statement)
        else:
            await self._run(statement, is_last=True)

    async def _judged(self, sql: bytes, offset: int) -> Statement:
        self._batch.is_about(None)
        statement = await self._refresher.judged(sql)
        statement = replace(statement, offset=offset) if offset else statement
        self._batch.is_about(statement)
        await self._cancellation.check()
        self._upstream.check_statement(statement)
        if statement.admission.bound_settings:
            raise Refusal("syntax", "there is no parameter $1", sqlstate="42P02")
        return statement

    async def _run(self, statement: Statement, *, is_last: bool) -> None:
        await self._runner.run(Portal(statement, search_path=self._context.settings.search_path), ends_query=is_last)

    async def _script(self, script: Statement) -> None:
        """A statement at a time, in the one transaction that Postgres would give them."""
        offset, at, spans = 0, 0, script.admission.statements
        self._batch.set_implicit_block(True)
        for done, (start, end) in enumerate(spans, 1):
            offset, at = offset + len(script.sql[at:start].decode()), start
            await self._endings.catch_up()
            self._batch.in_script(script.sql, spans, done)
            step = partial(self._script_statement, script.sql[start:end], offset, is_last=end == spans[-1].end)
            await self._under_current_stamp(step)

    async def _script_statement(self, sql: bytes, offset: int, *, is_last: bool) -> None:
        statement = await self._judged(sql, offset)
        if statement.admission.kind not in (Kind.BEGIN, Kind.COMMIT) and not self._transaction.block:
            self._upstream.wrap()
        await self._run(statement, is_last=is_last)

    async def _flush(self, whole: bytes) -> None:
        try:
            if self._batch.has_portal:
                await self._endings.catch_up()
            else:
                # Nothing has run, so nothing is lost by ending the transaction; asyncpg may now idle for hours.
                await self._endings.conclude()
        except Failed:
            pass

    async def _function_call(self, whole: bytes) -> None:
        raise Refusal("statement", "the FunctionCall message is not allowed", "Call the function from SQL.")

    async def _oversized(self, whole: bytes) -> None:
        if whole[5] in (PARSE, QUERY):
            await self._endings.catch_up()
            self._upstream.forget_prepared(b"")
        message = f"the message is over the limit of {self._context.policy.policy.max_statement_size} bytes"
        raise Refusal("limit.size", message, "Split it, or send the data with COPY.", OVER_LIMIT)
