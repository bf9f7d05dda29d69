"""The messages of the extended query protocol."""

from itertools import islice
from typing import Final

from sqlgate.errors import Refusal
from sqlgate.proxy.backend import Backend
from sqlgate.proxy.batch import Batch
from sqlgate.proxy.context import Context
from sqlgate.proxy.names import Names, assign, check_room
from sqlgate.proxy.repeating import repeat
from sqlgate.proxy.runner import INERT, Runner
from sqlgate.proxy.statement import BOUND, CLOSED, DESCRIBED, EXECUTED, PARSED, Expected, Statement
from sqlgate.proxy.transactions import Transactions
from sqlgate.sql.facts import Kind
from sqlgate.wire import messages
from sqlgate.wire.framing import Inbox, fields
from sqlgate.wire.messages import BIND, CLOSE, DESCRIBE, EXECUTE, FLUSH, PARSE, SYNC

_NO_TYPES: Final = b"\0\0"
_NAMELESS: Final = INERT - {Kind.LOCK, Kind.SET_CONSTRAINTS}


class Extended:
    def __init__(
        self,
        inbox: Inbox,
        batch: Batch,
        backend: Backend,
        context: Context,
        names: Names,
        transactions: Transactions,
        runner: Runner,
    ) -> None:
        self._inbox, self._batch, self._backend, self._context = inbox, batch, backend, context
        self._names, self._transactions, self._runner = names, transactions, runner

    async def parse(self, whole: bytes) -> None:
        name, text, types = fields(whole, 2)
        key, statements = self._names.key(name), self._names.statements
        if key and self._batch.in_flight:
            await self._runner.catch_up()
        try:
            statement = await self._context.judged(self._context.to_utf8(text))
            if self._runner.admitted(statement).kind is Kind.SCRIPT:
                message = "cannot insert multiple commands into a prepared statement"
                raise Refusal("syntax", message, sqlstate="42601")
            if types != _NO_TYPES:
                statement.types = types
                statement.judge.check_types(types)
            check_room(statements, statement)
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
            whole = messages.parse(name, self._context.encode(statement.sent()), types)
        self._backend.forward(whole, Expected(PARSED, True, statement, assign(statements, key, statement)))

    async def bind(self, whole: bytes) -> None:
        portal_name, name, bound = fields(whole, 2)
        key = self._names.key(portal_name) if portal_name else b""
        statement = await self._prepared(self._names.key(name) if name else b"", binds=True)
        admission = statement.admission
        portal = self._batch.statement = Statement(statement.sql, admission, statement.judge, statement.types, bound)
        portal.stored, portal.admitted, statement.admitted = statement.stored, statement.admitted, 0.0
        if admission.bound_settings or admission.bound_relations or self._backend.replies.screen.scanner:
            parameters, _ = messages.parameters(bound)
            statement.judge.check_parameters(admission, parameters, statement.types)
            self._backend.replies.screen.check_input(
                statement.sql, *(p and self._context.to_utf8(p, strict=False) for p in parameters)
            )
        check_room(self._names.portals, portal)
        if admission.effects.sweeps:
            await self._runner.look_ahead(portal)
        self._batch.has_portal, self._batch.bind = True, whole
        self._backend.forward(
            whole, Expected(BOUND, not self._batch.is_repeated, portal, assign(self._names.portals, key, portal))
        )

    async def describe(self, whole: bytes) -> None:
        key = self._subject(whole)
        asked: Statement | None
        if whole[5:6] == b"S":
            asked = await self._prepared(key, binds=False)
        else:
            asked = self._names.portals.get(key) if key else self._names.portal(key)
        source = asked
        if asked and (name := asked.admission.executes) and not asked.admission.explains:
            source = self._names.statements.get(name.encode())
        hides_rows = bool(source and source.admission.effects.hides_rows)
        self._backend.forward(whole, Expected(DESCRIBED, True, asked, hides_rows=hides_rows))

    async def execute(self, whole: bytes) -> None:
        name = fields(whole, 1)[0]
        portal = self._batch.statement = self._names.portal(self._names.key(name) if name else b"")
        if portal.judge is not self._context.judge:
            await self._rejudge(portal)
        self._batch.has_portal = True
        await self._runner.run(portal, whole, EXECUTED)
        self._batch.is_implicit_block = self._context.pipelines_are_blocks
        if len(self._inbox) > 2 and (block := self._transactions.block) and self._context.is_current:
            repeat(block, self._inbox, self._batch, self._backend, self._context, self._names)

    async def _rejudge(self, portal: Statement) -> None:
        """A query's names were resolved at Bind. Of other statements, some wait until they run and some do not."""
        admission, path = portal.admission, portal.judge.search_path
        is_resolved = admission.plain or portal.has_run or admission.kind in _NAMELESS
        if not is_resolved and path != self._context.judge.search_path:
            raise Refusal("stale", "the search path has changed since this portal was bound", "Bind it again.", "0A000")
        await self._names.rejudge(portal, path)

    async def close(self, whole: bytes) -> None:
        key = self._subject(whole)
        if self._batch.in_flight:
            await self._runner.catch_up()
        namespace = self._names.statements if whole[5:6] == b"S" else self._names.portals
        self._backend.forward(whole, Expected(CLOSED, True, undo=assign(namespace, key, None)))

    def _subject(self, whole: bytes) -> bytes:
        """Of a Describe or a Close."""
        if whole[5:6] not in (b"S", b"P"):
            raise Refusal("syntax", "invalid subtype of a Describe or Close message", sqlstate="08P01")
        return self._names.key(fields(whole, 1, at=6)[0])

    async def _prepared(self, key: bytes, *, binds: bool) -> Statement:
        """Postgres reads a prepared statement's text again after a change, so the gate does too."""
        statement = self._batch.statement = self._names.statement(key)
        if statement.judge is self._context.judge and not statement.admission.effects.reads_catalog:
            self._prepare_for(statement, key, binds)
            return statement
        if statement.stored:
            await self._names.rejudge(statement, self._context.judge.search_path)
            self._prepare_for(statement, key, binds)
            return statement
        current = await self._context.judged(statement.sql)
        current.types = statement.types
        self._runner.admitted(current)
        if current.sent() == statement.sent():
            self._prepare_for(current, key, binds)
            statement.admission, statement.judge = current.admission, current.judge
            return statement
        await self._runner.catch_up()
        self._prepare_for(current, key, binds)
        self._names.statements.pop(key)
        self._backend.forward(messages.close_statement(key), Expected(CLOSED))
        again = messages.parse(key, self._context.encode(current.sent()), current.types or _NO_TYPES)
        self._backend.forward(again, Expected(PARSED, False, current, assign(self._names.statements, key, current)))
        return current

    def _prepare_for(self, statement: Statement, key: bytes, binds: bool) -> None:
        """BEGIN READ WRITE fails once a snapshot exists, and even Parse takes one. So look ahead."""
        transactions = self._transactions
        inert = statement.admission.kind in INERT and statement.types in (b"", _NO_TYPES)
        if inert and not statement.admission.effects.needs_write:
            return
        if transactions.block is None:
            if self._batch.only_reads or not self._context.may_write:
                return
            self._batch.only_reads = self._rest_only_reads(statement, key, binds)
            if self._batch.only_reads:
                return
            transactions.open()
        if not inert:
            transactions.touch()

    def _rest_only_reads(self, statement: Statement, key: bytes, binds: bool) -> bool:
        if binds and not _only_reads(statement):
            return False
        parses = False
        for whole in islice(self._inbox, 256):
            kind = whole[0]
            if kind == SYNC:
                return True
            if kind == FLUSH:
                return not (binds or self._batch.has_portal)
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


def _only_reads(statement: Statement) -> bool:
    admission = statement.admission
    harmless = admission.kind in (Kind.QUERY, Kind.COPY_OUT, Kind.DECLARE, Kind.PREPARE)
    return harmless and not (admission.executes or admission.effects.needs_write)
