"""The messages of the extended query protocol."""

from itertools import islice
from typing import Final

from msgspec.structs import replace

from sqlgate.admission.authorize import ALWAYS_POSSIBLE, check_input
from sqlgate.admission.permit import Statement
from sqlgate.admission.verdict import Routine
from sqlgate.errors import Refusal
from sqlgate.session.decoders import Decoders
from sqlgate.session.endings import Endings
from sqlgate.session.exceptions import Failed, in_failed_block
from sqlgate.session.migrating import Migrator
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.portal import Portal, Prepared
from sqlgate.session.preflight import Preflight
from sqlgate.session.refreshing import Refresher
from sqlgate.session.rejudging import Rejudger
from sqlgate.session.runner import Runner
from sqlgate.session.states import IDLE, IMPLICIT
from sqlgate.session.upstream import takes_snapshot
from sqlgate.sql.facts import Kind
from sqlgate.wire.framing import fields
from sqlgate.wire.messages import (
    ALL_ROWS,
    BIND,
    CLOSE,
    DESCRIBE,
    EXECUTE,
    FLUSH,
    PARSE,
    PORTAL,
    STATEMENT,
    SYNC,
    ProtocolViolation,
)

_NO_TYPES: Final = b"\0\0"
_MAX_LOOK_AHEAD: Final = 256


class Extended(Stage):
    def __init__(
        self,
        parts: Parts,
        refresher: Refresher,
        endings: Endings,
        rejudger: Rejudger,
        preflight: Preflight,
        runner: Runner,
        decoders: Decoders,
        migrator: Migrator,
    ) -> None:
        super().__init__(parts)
        self._refresher, self._endings, self._rejudger = refresher, endings, rejudger
        self._preflight, self._runner, self._decoders = preflight, runner, decoders
        self._migrator = migrator

    async def parse(self, whole: bytes) -> None:
        name, text, types = fields(whole, 2)
        if not types:
            raise ProtocolViolation("insufficient data left in message")
        upstream = self._upstream
        key = upstream.key(name)
        if key and upstream.may_yet_refuse:  # the agent would take this Parse for skipped
            await self._endings.catch_up()
        is_first = not (upstream.owed or upstream.may_yet_refuse)
        try:
            statement = await self._refresher.judged(self._context.latest_stamp.to_utf8(text))
            statement = statement if types == _NO_TYPES else replace(statement, types=types)
            self._batch.is_about(statement)
            upstream.check_statement(statement)
            if statement.admission.kind is Kind.SCRIPT:
                raise Refusal("syntax", "cannot insert multiple commands into a prepared statement", sqlstate="42601")
            if statement.admission.executes is not None:
                await self._endings.catch_up()
                is_first = True
                await self._rejudger.executed_by(statement)
            await self._look_ahead(statement, key, binds=False)
            upstream.parse(name, statement)
        except Refusal:
            # A failed Parse destroys the unnamed statement, or the next Bind would run the old one.
            await self._endings.catch_up()
            if not key:
                upstream.forget_prepared(b"")
            raise
        except Failed:
            if is_first and not key:  # or else an earlier error may have skipped it
                upstream.forget_prepared(b"")
            raise

    async def bind(self, whole: bytes) -> None:
        portal_name, name, bound = fields(whole, 2)
        key = self._upstream.key(name) if name else b""
        statement = (await self._prepared(key)).bind(bound)
        self._batch.is_about(statement)
        check_input(statement)
        await self._look_ahead(statement, key, binds=True)
        self._upstream.bind(portal_name, name, statement, for_agent=not self._batch.is_repeated)
        self._batch.bound()

    async def describe(self, whole: bytes) -> None:
        subject, name = _subject(whole)
        if subject == STATEMENT:
            key = self._upstream.key(name)
            self._wrap_for((await self._prepared(key)).statement, key, binds=False)
        elif (
            portal := self._upstream.find_portal(self._upstream.key(name))
        ) and portal.statement.admission.routine is Routine.READ:
            self._refuse_in_failed_block(portal)
        self._upstream.describe(subject, name)

    def _refuse_in_failed_block(self, portal: Portal) -> None:
        """The server may have lost the portal, as the gate rolls a failed insert back in order to measure it."""
        if self._transaction.has_failed and portal.serial and portal.statement.admission.kind not in ALWAYS_POSSIBLE:
            raise in_failed_block("name.unknown")

    async def execute(self, whole: bytes) -> None:
        name, row_limit = fields(whole, 1)
        if len(row_limit) != len(ALL_ROWS):  # the server never sees the Execute of a COMMIT
            message = (
                "invalid message format" if len(row_limit) > len(ALL_ROWS) else "insufficient data left in message"
            )
            raise Refusal("syntax", message, sqlstate="08P01")
        portal = self._upstream.portal(self._upstream.key(name) if name else b"")
        self._batch.is_about(portal.statement)
        await self._cancellation.check()
        self._refuse_in_failed_block(portal)
        await self._rejudger.portal(portal)
        block = self._transaction.block
        outlasts_rollback = portal.is_cursor or (
            block and block.savepoints and portal.serial <= block.savepoints[-1].portal
        )
        if outlasts_rollback and self._upstream.may_yet_refuse:  # rows that it gave behind a refusal would be lost
            await self._endings.catch_up()
        self._wrap_for(portal.statement, b"\0", binds=True)
        self._batch.executed()
        await self._runner.run(portal, row_limit)
        if self._context.server_version >= 18:
            self._batch.set_implicit_block(self._transaction.has_begun())
        if len(self._inbox) > 2 and not name:
            self._decoders.more_rows(portal, whole)

    async def close(self, whole: bytes) -> None:
        subject, name = _subject(whole)
        self._upstream.key(name)
        if self._upstream.may_yet_refuse:
            await self._endings.catch_up()
        self._upstream.close(subject, name)

    async def _prepared(self, key: bytes) -> Prepared:
        self._batch.is_about(self._upstream.prepared(key).statement)
        prepared = await self._rejudger.prepared(key)
        await self._rejudger.executed_by(prepared.statement)
        return prepared

    async def _look_ahead(self, statement: Statement, key: bytes, *, binds: bool) -> None:
        self._wrap_for(statement, key, binds=binds)
        if binds and self._context.agent.migrations:
            await self._migrator.before_binding(statement)
        if (sweep := statement.admission.effects.sweeps) and any(m[0] == EXECUTE for m in islice(self._inbox, 4)):
            self._upstream.touch(statement.admission.effects)
            await self._preflight.before_binding(sweep)

    def _wrap_for(self, statement: Statement, key: bytes, *, binds: bool) -> None:
        """BEGIN READ WRITE fails once a snapshot exists, and even Parse takes one. So look at what is to come."""
        if self._transaction.state not in (IDLE, IMPLICIT) or not self._context.may_write:
            return
        is_in_time = not (takes_snapshot(statement) or statement.admission.effects.needs_write)
        if not (is_in_time or self._rest_only_reads(statement, key, binds)):
            self._upstream.wrap()

    def _rest_only_reads(self, statement: Statement, key: bytes, binds: bool) -> bool:
        if binds and not _only_reads(statement):
            return False
        parses = False
        for whole in islice(self._inbox, _MAX_LOOK_AHEAD):
            kind = whole[0]
            if kind == SYNC:
                return True
            if kind == FLUSH:
                return not (binds or self._batch.has_portal)
            if kind == BIND:
                name = fields(whole, 2)[1]
                prepared = self._upstream.find_prepared(name)
                other = statement if name == key else prepared and prepared.statement
                if parses or not (other and other.stamp is statement.stamp and _only_reads(other)):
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


def _subject(whole: bytes) -> tuple[bytes, bytes]:
    """Of a Describe or a Close: whether it is about a statement or a portal, and the name."""
    if whole[5:6] not in (STATEMENT, PORTAL):
        raise Refusal("syntax", "invalid subtype of a Describe or Close message", sqlstate="08P01")
    return whole[5:6], fields(whole, 1, at=6)[0]
