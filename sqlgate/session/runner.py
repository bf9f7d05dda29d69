"""Runs one portal, whichever protocol brought it: judge again, get a permit, look first, send."""

from sqlgate.admission import settings
from sqlgate.admission.permit import Permit
from sqlgate.errors import Refusal
from sqlgate.session.control import CONTROLS, Control
from sqlgate.session.copying import copy_in
from sqlgate.session.doubt import sure_of
from sqlgate.session.endings import Endings
from sqlgate.session.execution import Execution
from sqlgate.session.migrating import Migrator
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.permits import Permits
from sqlgate.session.portal import Portal
from sqlgate.session.preflight import Preflight
from sqlgate.session.rejudging import Rejudger
from sqlgate.sql.facts import STAND_INS, Kind
from sqlgate.wire.messages import ALL_ROWS, SYNC_MESSAGE


class Runner(Stage):
    def __init__(
        self,
        parts: Parts,
        endings: Endings,
        rejudger: Rejudger,
        permits: Permits,
        preflight: Preflight,
        migrator: Migrator,
    ) -> None:
        super().__init__(parts)
        self._endings, self._rejudger, self._permits = endings, rejudger, permits
        self._preflight, self._migrator = preflight, migrator
        self._parts, self._control = parts, Control(parts, endings)

    async def run(self, portal: Portal, row_limit: bytes = ALL_ROWS, *, ends_query: bool = False) -> None:
        admission, named = portal.statement.admission, None
        self._batch.count_statement()
        if not admission.plain:
            await self._endings.catch_up(exactly=admission.kind is Kind.SAVEPOINT)
            self._batch.is_about(portal.statement, self._upstream.named_statement(portal))
            named = await self._rejudger.named_by(portal)
        permit = await self._permits.obtain(portal.statement, named)
        effects, block = permit.effects, self._transaction.block
        if block is None:
            self._wrap_for(permit, portal)
        elif block.unjudged and not block.can_measure_together(effects, portal):
            await self._endings.catch_up()
        elif block.must_measure_before(effects):
            await self._endings.catch_up(exactly=True)
        self._refuse_undone(portal)
        if effects.hides_rows and portal.has_run and not self._transaction.has_failed:
            # So says Postgres of a write that has run, unless it has a RETURNING clause, as the gate's text does.
            name = self._context.decode(portal.name)
            raise Refusal("name.unknown", f'portal "{name}" cannot be run', sqlstate="55000")
        may_migrate = self._context.agent.migrations or admission.kind in STAND_INS or (block and block.migration)
        if may_migrate and await self._migrator.answers(permit, portal):
            self._permits.used()
            return
        if effects.sweeps or effects.destroys or self._context.agent.max_cost:
            await self._preflight.before_running(permit, portal)
        await self._cancellation.check()  # the server has dropped any that came while the gate waited
        if portal.name is None and self._upstream.has_unsynced_run and not self._transaction.block:
            self._end_own_pipeline()
        if admission.plain:
            self.send(permit, portal, row_limit, ends_query=ends_query)
        elif admission.kind in CONTROLS:
            await self._control.run(permit, portal)
        else:
            await self._run_alone(permit, portal, row_limit, ends_query)

    def _refuse_undone(self, portal: Portal) -> None:
        """A held cursor outlives a rollback, and so does a portal that is older than the savepoint."""
        named = self._upstream.named_by(portal) if portal.statement.admission.runs_another else None
        if (portal.is_undone or (named and named.is_undone)) and not self._transaction.has_failed:
            raise Refusal("stale", "this cursor or portal was refused or rolled back", "Open it again.", "0A000")

    def _end_own_pipeline(self) -> None:
        """From 18, a Query behind an Execute with no Sync leaves that pipeline's transaction open."""
        if not self._batch.has_portal:
            self._upstream.sync()
        elif self._context.server_version >= 18:
            self._upstream.wrap()

    def _wrap_for(self, permit: Permit, portal: Portal) -> None:
        """Outside a block: opens one if the statement may write."""
        may_write = self._context.may_write or permit.statement.admission.read_only is False
        # The planner's settings for a Query last only as long as a block does.
        is_steered = permit.effects.avoids_index_scans and portal.name is None
        if is_steered or self._transaction.must_measure(permit, portal) or (permit.effects.needs_write and may_write):
            self._upstream.wrap()

    def send(self, permit: Permit, portal: Portal, row_limit: bytes, *, ends_query: bool) -> Execution:
        execution = self._upstream.run(permit, portal, row_limit)
        self._permits.used()
        if ends_query and (block := self._transaction.block) and not block.by_agent:
            self._downstream.complete_on_commit(execution)
        return execution

    async def _run_alone(self, permit: Permit, portal: Portal, row_limit: bytes, ends_query: bool) -> None:
        """For a statement that changes the session: nothing goes behind it until its reply is in."""
        admission, block = permit.statement.admission, self._transaction.block
        # From 18, one of the gate's own statements makes the pipeline a block.
        is_gates_block = (
            not block.by_agent if block else self._upstream.has_unsynced_run and self._context.server_version >= 18
        )
        seems_outside_block = is_gates_block and not self._batch.is_implicit_block
        if seems_outside_block:
            self._control.refuse_outside_block(admission)
        for name, value, _ in admission.settings:
            if name == settings.TOKEN and value:
                self._host.grants(self._journal.agent).token(value)
        execution = self.send(permit, portal, row_limit, ends_query=ends_query)
        if seems_outside_block:
            self._control.warn_outside_block(admission)
        if admission.kind is Kind.COPY_IN:
            await copy_in(self._parts, execution)
        is_last = portal.name is None or (admission.kind is Kind.DDL and self._inbox and self._inbox[0] == SYNC_MESSAGE)
        if execution.is_measured and is_last and admission.kind not in (Kind.DECLARE, Kind.FETCH):
            return  # its measurement can share a trip with the commit, and its reply can wait for a review
        with sure_of(execution):
            await self._endings.catch_up()
        self._upstream.follow(portal)
