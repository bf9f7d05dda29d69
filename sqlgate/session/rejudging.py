"""Judges again what the server already holds, after a change of policy, catalog, search path or encoding."""

from typing import Final

from msgspec.structs import replace

from sqlgate.admission.authorize import check_input
from sqlgate.admission.narrowing import takes_away
from sqlgate.admission.permit import Statement, unknown_cursor
from sqlgate.catalog.model import TEMP
from sqlgate.errors import Refusal
from sqlgate.session.endings import Endings
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.portal import Portal, Prepared
from sqlgate.session.refreshing import Refresher
from sqlgate.session.states import IDLE, IMPLICIT
from sqlgate.session.upstream import INERT
from sqlgate.sql.facts import Kind

_NAMELESS: Final = INERT - {Kind.LOCK, Kind.SET_CONSTRAINTS}
_ROWLESS: Final = INERT - {Kind.SHOW}


def _reads_only_temp(statement: Statement) -> bool:
    effects = statement.admission.effects
    return bool(effects.tables) and all(name.startswith(f"{TEMP}.") for name in effects.tables)


class Rejudger(Stage):
    def __init__(self, parts: Parts, refresher: Refresher, endings: Endings) -> None:
        super().__init__(parts)
        self._refresher, self._endings = refresher, endings

    async def prepared(self, key: bytes) -> Prepared:
        """Postgres reads a prepared statement's text again after a change, so the gate does too."""
        prepared = self._upstream.prepared(key)
        old = prepared.statement
        if old.stamp is self._context.stamp and not old.admission.effects.reads_catalog:
            return prepared
        current = await self._judged_again(old, None)
        if current.sent() == old.sent():
            prepared.renew(current)
            return prepared
        await self._endings.catch_up()
        if self._transaction.state in (IDLE, IMPLICIT) and self._context.may_write:
            self._upstream.wrap()  # the trial takes a snapshot, and a write may follow
        trial = self._upstream.try_prepare(key, current)
        await self._upstream.succeed()
        if current.admission.kind is Kind.QUERY and not prepared.has_columns_of(trial):
            # Postgres's own words, by which drivers know to prepare it again.
            raise Refusal("stale.columns", "cached plan must not change result type", sqlstate="0A000")
        self._upstream.prepare_again(key, trial)
        await self._upstream.succeed()
        return trial

    async def portal(self, portal: Portal) -> None:
        """Its text cannot be changed now, so it is judged under the path that its names were pinned by."""
        old, context = portal.statement, self._context
        is_unknown = not old.sql and old.admission.kind is Kind.QUERY
        if is_unknown and context.has_lost_rights:
            raise Refusal("stale", "the policy has changed since this cursor was opened", "Open it again.", "0A000")
        if context.lost.may_hold_cursors and portal.name and old.admission.kind not in _ROWLESS:
            # There has been no moment between transactions since the loss.
            await self._endings.catch_up()
            await self._upstream.close_functions_cursors()
        if old.stamp is context.stamp:
            return
        # A query's names are resolved at Bind. Postgres resolves those of other statements when they run.
        is_resolved = old.admission.plain or old.is_stored or portal.has_run or old.admission.kind in _NAMELESS
        if not is_resolved and portal.search_path != context.settings.search_path:
            raise Refusal("stale", "the search path has changed since this portal was bound", "Bind it again.", "0A000")
        if portal.is_cursor and _reads_only_temp(old) and not takes_away(old.stamp.judge.agent, context.agent):
            # A held cursor outlives its tables, and no change by the owner can take away the agent's own.
            current = replace(old, stamp=context.latest_stamp)
        elif is_unknown:
            current = unknown_cursor(context.latest_stamp)
        else:
            current = await self._judged_again(old, portal.search_path)
        if not portal.can_take(current):
            message = "the policy or the schema has changed since this portal or cursor was opened"
            raise Refusal("stale", message, "Open it again.", "0A000")
        portal.renew(current)

    async def executed_by(self, statement: Statement) -> None:
        """Before an EXECUTE is parsed or bound, which is when the server takes its columns from what it names."""
        key = statement.admission.named_key
        if statement.admission.executes is not None and (named := self._upstream.find_prepared(key)):
            self._batch.is_about(statement, named.statement)
            await self.prepared(key)

    async def named_by(self, portal: Portal) -> Statement | None:
        """The prepared statement that an EXECUTE runs, or the cursor that a FETCH reads."""
        if (executes := portal.statement.admission.executes) is not None and not portal.has_run:
            return (await self.prepared(executes.encode())).statement
        if named := self._upstream.named_by(portal):
            await self.portal(named)
        return self._upstream.named_statement(portal)

    async def _judged_again(self, old: Statement, search_path: str | None) -> Statement:
        current = old.with_verdict_of(await self._refresher.judged(old.sql, search_path))
        check_input(current)
        return current
