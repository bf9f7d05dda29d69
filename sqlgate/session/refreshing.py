"""Brings the context up to date, and judges text under it."""

import re
from time import perf_counter
from typing import Final

from sqlgate.admission.judge import LARGE, Judge
from sqlgate.admission.migrations.putting_off import while_stopped
from sqlgate.admission.permit import Statement
from sqlgate.admission.verdict import RESERVED_PREFIX, Admission
from sqlgate.catalog import queries
from sqlgate.catalog.refresh import Refresh
from sqlgate.errors import Refusal
from sqlgate.replay.recorded_catalog import own_content
from sqlgate.session.commands import AdmitElsewhere, RefreshCatalog
from sqlgate.session.internal import InternalStatement
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.reading_settings import SettingsReader
from sqlgate.session.states import EXPLICIT, IMPLICIT, WRAPPED
from sqlgate.session.upstream import INERT
from sqlgate.sql.facts import Kind
from sqlgate.sql.grammar import quote_name, quote_text

_CATALOG_SETTINGS: Final = {**queries.SETTINGS, "quote_all_identifiers": "off", "bytea_output": "hex"}
_CONFIGURE: Final = InternalStatement(
    "SELECT pg_catalog.current_setting('transaction_isolation')"
    + "".join(
        f", pg_catalog.set_config('{name}', {quote_text(value)}, true)" for name, value in _CATALOG_SETTINGS.items()
    )
)
_AS_ROLE: Final = "SELECT pg_catalog.set_config('role', $1, true)"
# Anything but the start of a query, whose verdict must wait for a look at the catalog.
_MAY_BE_INERT: Final = re.compile(rb"(?i)(?!\s*(select|insert|update|delete|merge|with)\b)").match
_SAVEPOINT: Final = quote_name(RESERVED_PREFIX + "catalog")  # if reading fails it stays, so no agent may name it


def behind_snapshot() -> Refusal:
    message = "could not serialize access: the schema has changed since this transaction's snapshot"
    return Refusal("stale", message, "Roll back, and run the transaction again.", "40001")


def _needs_no_catalog(admission: Admission) -> bool:
    is_inert = admission.kind in INERT or admission.kind in (Kind.SCRIPT, Kind.CLOSE, Kind.DEALLOCATE)
    return is_inert and not (admission.effects.tables or admission.effects.needs_write)


def _is_about_the_schema(admission: Admission) -> bool:
    return admission.effects.reads_catalog or admission.kind is Kind.DDL


class Refresher(Stage):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._settings = SettingsReader(parts)
        self.own_objects: frozenset[int] = frozenset()
        """Those whose rows the transaction had written when it last read the catalog."""

    @property
    def _may_lack_snapshot(self) -> bool:
        """Reading the catalog would take it, before the agent has set its isolation level or waited for its locks."""
        block, state = self._transaction.block, self._transaction.state
        return state is IMPLICIT or (bool(block and not block.tally.started) and state in (EXPLICIT, WRAPPED))

    async def refresh(self, *, for_query: bool = False) -> None:
        """Returns with a current stamp. Unless `for_query`, it may serve only statements that take no snapshot."""
        context, own = self._context, self._context.own
        context.renew(in_failed_block=self._transaction.has_failed)
        while context.stamp is None:
            if context.settings_are_stale:
                earlier_path = context.settings.search_path
                await self._settings.read()
                if earlier_path not in ("", context.settings.search_path):  # it may name a schema that was just made
                    await RefreshCatalog()
            if context.must_close_cursors:
                await self._upstream.close_functions_cursors()
            if self._host.catalog_doubt and own.is_stale:
                await RefreshCatalog()  # if the gate's connection is back, one reading serves all sessions
            if own.is_stale and own.is_needed:
                if self._may_lack_snapshot and not for_query:
                    context.renew()
                    context.renew_for_inert()
                    return
                await self._read_own_catalog()
            elif own.is_stale:
                own.drop()
                self._journal.event("own_schema")
                await RefreshCatalog()
            if own.awaits_comparison:
                context.compare_own_catalog(await RefreshCatalog() and self._host.catalog)
            context.renew()

    async def adopt_own_catalog(self) -> bool:
        """After the transaction changed the catalog, or wrote to a table that the gate has not seen. False if torn."""
        self._context.own_catalog_may_have_changed()
        is_whole = await self._read_own_catalog()
        self._context.renew()
        return is_whole

    async def _read_own_catalog(self) -> bool:
        context, upstream, transaction = self._context, self._upstream, self._transaction
        if transaction.is_implicit:
            upstream.wrap()  # there is no other way to take back the settings below
        block, known = transaction.block, context.own.catalog
        if block and known:
            block.tally.keep_for_comparison(known)
        shared = self._host.catalog
        bookmark = context.own.bookmark(shared) if block else None
        refresh = Refresh(known, bookmark) if known and bookmark else Refresh(shared)
        while True:
            # The settings last until the savepoint is rolled back or, outside a block, until the Sync.
            if block:
                upstream.run_once(f"SAVEPOINT {_SAVEPOINT}".encode())
            configured = upstream.run_internal(_CONFIGURE)
            if context.agent.database_role:  # or it would differ from the shared catalog
                upstream.run_internal(
                    InternalStatement(_AS_ROLE, [shared.defined.role.encode(context.codec, "replace")])
                )
            rows = upstream.run_internal(InternalStatement(refresh.sql, [each.encode() for each in refresh.parameters]))
            for ending in ("ROLLBACK TO", "RELEASE") if block else ():
                upstream.run_once(f"{ending} {_SAVEPOINT}".encode())
            await upstream.succeed()
            if refresh.take(rows[0][0] or b""):
                break
        # A torn catalog contradicts itself, so nothing may be worked out from it.
        catalog = (known or shared) if refresh.is_torn else refresh.catalog
        self.own_objects = refresh.own | self.own_objects if bookmark else refresh.own
        if known is None or catalog.differs_at(known) or catalog.defined.rest != known.defined.rest:
            content, version = own_content(self._host.catalog, catalog)
            self._journal.event("own_schema", content, version=version)
        else:
            catalog = known  # so that what was judged under it keeps its stamp
        under_snapshot = bool(block) and not (configured[0][0] or b"").startswith(b"read ")
        snapshot = refresh.bookmark.snapshot if refresh.bookmark and under_snapshot else None
        context.own.adopt(catalog, shared, refresh.bookmark if block else None, snapshot)
        if refresh.is_torn:
            context.compare_own_catalog(None)
        return not refresh.is_torn

    async def judged(self, sql: bytes, search_path: str | None = None) -> Statement:
        """Judges UTF-8 text. A refusal stands only against a catalog that is known to be current."""
        started, context = perf_counter(), self._context
        if context.stamp is None:
            await self.refresh()
        if self._may_lack_snapshot and _MAY_BE_INERT(sql):
            inert = await self._admit(sql, search_path)
            if (inert.kind in INERT or inert.kind is Kind.SCRIPT) and self._names_hold(inert, sql, search_path):
                return Statement(sql, inert, context.latest_stamp, perf_counter() - started)
        if context.own.is_stale:
            await self.refresh(for_query=True)
        admission = self._judge(search_path).known(sql)
        if admission is None or _is_about_the_schema(admission):
            if was_checked := self._host.catalog_check_is_due():
                await self._check_catalog()
            admission = await self._admit(sql, search_path)
            if not was_checked and (admission.refusal or _is_about_the_schema(admission)):
                stamp = context.stamp
                await self._check_catalog()
                if context.stamp is not stamp:
                    admission = await self._admit(sql, search_path)
        if (block := self._transaction.block) and block.migration and block.migration.is_stopped:
            admission = admission if self._transaction.has_failed else while_stopped(admission, sql)
        statement = Statement(sql, admission, context.latest_stamp, perf_counter() - started)
        if context.own.is_behind and not _needs_no_catalog(admission):
            self._batch.is_about(self._batch.statement or statement, self._batch.named)
            raise behind_snapshot()
        return statement

    def _names_hold(self, lock: Admission, sql: bytes, search_path: str | None) -> bool:
        """Whether the tables that a LOCK names are the same under any reading of the session's own catalog."""
        tables, own = lock.effects.tables, self._context.own
        if not (tables and own.is_stale):
            return True
        if len(sql) > LARGE or any(table.endswith(f".{name}") for table in tables for name in own.temporary_names):
            return False
        shared = self._host.judge(self._context.principal, self._judge(search_path).search_path)
        return (shared.known(sql) or shared.admit(sql)).effects.tables == tables

    def _judge(self, search_path: str | None) -> Judge:
        return self._context.judge if search_path is None else self._context.judge_for(search_path)

    async def _admit(self, sql: bytes, search_path: str | None) -> Admission:
        judge = self._judge(search_path)
        if len(sql) > LARGE:
            return await AdmitElsewhere(judge, sql)
        return judge.known(sql) or judge.admit(sql)

    async def _check_catalog(self) -> None:
        if await RefreshCatalog() is None and not (self._context.own.is_behind or self._transaction.has_failed):
            await self.adopt_own_catalog()  # the gate's own connection is down, so the session looks for itself
        if not self._context.is_current:
            await self.refresh(for_query=True)
