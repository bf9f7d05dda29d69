"""The agent's transaction control, which must look the same whoever opened the server's block."""

from typing import Final

from sqlgate.admission.permit import Permit
from sqlgate.admission.verdict import Admission
from sqlgate.errors import Refusal
from sqlgate.session.block import Block
from sqlgate.session.doubt import sure_of
from sqlgate.session.endings import Endings
from sqlgate.session.exceptions import Failed
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.portal import Portal
from sqlgate.session.states import WRAPPED, Event
from sqlgate.sql.facts import Kind

_SAVEPOINTS: Final = {
    Kind.SAVEPOINT: "SAVEPOINT",
    Kind.RELEASE: "RELEASE SAVEPOINT",
    Kind.ROLLBACK_TO: "ROLLBACK TO SAVEPOINT",
}
CONTROLS: Final = frozenset({Kind.BEGIN, Kind.COMMIT, Kind.ROLLBACK, *_SAVEPOINTS})
_ALREADY_IN_TRANSACTION: Final = b"25001"
_NO_TRANSACTION: Final = "25P01"


class Control(Stage):
    def __init__(self, parts: Parts, endings: Endings) -> None:
        super().__init__(parts)
        self._endings = endings

    async def run(self, permit: Permit, portal: Portal) -> None:
        block, kind = self._transaction.block, permit.statement.admission.kind
        if kind is Kind.BEGIN:
            await self._begin(permit, portal)
        elif block is None:
            await self._outside_block(permit, portal)
        elif kind in _SAVEPOINTS:
            await self._savepoint(block, permit, portal)
        else:
            await self._end(block, permit, portal)

    async def _begin(self, permit: Permit, portal: Portal) -> None:
        was_wrapped = self._transaction.state is WRAPPED
        execution = self._upstream.run(permit, portal)
        if was_wrapped:
            execution.silence(_ALREADY_IN_TRANSACTION)
        await self._upstream.wait()
        if execution.tag:  # even if the gate's SET TRANSACTION behind it has failed
            self._upstream.advance(Event.BEGIN)
        if self._downstream.failed:
            raise Failed

    async def _outside_block(self, permit: Permit, portal: Portal) -> None:
        """Only a read-only implicit transaction can be open. The server refuses a savepoint, and warns of the rest."""
        upstream, admission = self._upstream, permit.statement.admission
        if admission.kind is Kind.COMMIT:
            await upstream.commit(None, upstream.stand_in(permit, portal), chain="chain" in admission.options)
        else:
            with sure_of(upstream.run(permit, portal)):
                await upstream.succeed()
            upstream.advance(Event.ROLLBACK)
        # With no Sync, the server has not reported a read-only default that a function has turned off or reset.
        self._context.settings_may_have_changed()

    async def _end(self, block: Block, permit: Permit, portal: Portal) -> None:
        upstream, admission, has_failed = self._upstream, permit.statement.admission, self._transaction.has_failed
        chain, read_only = "chain" in admission.options, block.read_only
        if chain and not block.by_agent:
            raise _needs_block(f"{admission.kind.name} AND CHAIN")
        if block.savepoints and (has_failed or admission.kind is Kind.ROLLBACK):  # their modes are undone first
            read_only = block.savepoints[0].read_only
        elif has_failed:
            inherited = block.chained_read_only
            read_only = self._context.settings.wishes_read_only if inherited is None else inherited
        commits = admission.kind is Kind.COMMIT and not has_failed
        execution = upstream.stand_in(permit, portal) if commits else upstream.run(permit, portal)
        if not block.by_agent:
            self._downstream.warn(_NO_TRANSACTION, "there is no transaction in progress")
        if commits:
            await self._endings.commit(block, execution, chain=chain)
        else:  # the server was given a COMMIT as a ROLLBACK
            if block.asked_to_write:
                block.enrol_ending(execution)
            with sure_of(execution):
                await upstream.succeed()
            self._endings.rolled_back(block, "rolled_back" if block.asked_to_write else "read")
        if chain:
            upstream.chain(block, read_only)
            await self._endings.follow_up(upstream.succeed)

    async def _savepoint(self, block: Block, permit: Permit, portal: Portal) -> None:
        upstream, admission = self._upstream, permit.statement.admission
        if not block.by_agent:
            raise _needs_block(_SAVEPOINTS[admission.kind])
        execution = upstream.run(permit, portal)
        with sure_of(execution):
            await upstream.succeed()
        name = admission.target or ""
        if admission.kind is Kind.SAVEPOINT:
            block.save(name, self._journal.latest, upstream.latest_portal)
        elif admission.kind is Kind.RELEASE:
            block.release(name)
        else:
            savepoint = block.go_back(name)
            upstream.advance(Event.ROLLBACK_TO, savepoint.portal)
            if block.has_pending:
                self._journal.ended(block.number, "rolled_back", after=savepoint.record)

    def refuse_outside_block(self, admission: Admission) -> None:
        """The gate's own block must not let through what needs one of the agent's."""
        if admission.kind is Kind.LOCK:
            raise _needs_block("LOCK TABLE")
        if admission.kind is Kind.DECLARE and "hold" not in admission.options:
            raise _needs_block("DECLARE CURSOR")

    def warn_outside_block(self, admission: Admission) -> None:
        for word in admission.options & {"local", "transaction", "constraints"}:
            self._downstream.warn(_NO_TRANSACTION, _needs_block(f"SET {word.upper()}").message)


def _needs_block(command: str) -> Refusal:
    return Refusal("syntax", f"{command} can only be used in transaction blocks", sqlstate=_NO_TRANSACTION)
