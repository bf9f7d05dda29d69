"""Every transaction is read-only as enforced by Postgres, or is measured and judged before COMMIT.

The session's default is read-only, so only a block that was opened here can write. The agent's own
COMMIT never reaches the server: `committing` sends one.
"""

from typing import Final

from sqlgate.errors import Refusal
from sqlgate.integrity.budgets import Budget
from sqlgate.integrity.tally import Tally
from sqlgate.ledger.records import Outcome
from sqlgate.proxy.backend import Backend, Own
from sqlgate.proxy.block import Block
from sqlgate.proxy.committing import ROLLBACK, Committer
from sqlgate.proxy.context import Context
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.names import Names
from sqlgate.proxy.statement import Execution
from sqlgate.proxy.waiting import Failed, Fatal, result_of

_BEGIN: Final = {True: Own("BEGIN READ WRITE"), False: Own("BEGIN READ ONLY")}
_MODE: Final = {True: Own("SET TRANSACTION READ WRITE"), False: Own("SET TRANSACTION READ ONLY")}


class Transactions:
    def __init__(
        self, gate: Gate, backend: Backend, context: Context, journal: Journal, names: Names, budget: Budget
    ) -> None:
        self._gate, self._backend, self._context = gate, backend, context
        self._journal, self._names = journal, names
        self._replies = backend.replies
        self.committer = Committer(gate, backend, context, journal, budget)
        self.measurer = self.committer.measurer
        self.block: Block | None = None
        self._count = 0

    @property
    def has_failed(self) -> bool:
        return self._replies.status == b"E"

    def open(self) -> Block:
        """The gate's own block, round what would have been an implicit transaction."""
        block = self.track_in_default_mode(by_agent=False)
        self._backend.run(_BEGIN[block.writable])
        return block

    def track_in_default_mode(self, *, by_agent: bool) -> Block:
        read_only = self._context.wishes_read_only
        block = self.track(by_agent=by_agent, writable=self._context.may_write and not read_only)
        block.read_only = read_only
        return block

    def track(self, *, by_agent: bool, writable: bool = False) -> Block:
        self._count += 1
        tally = Tally(self._context.catalog, not self.measurer.counters_are_zero)
        self.block = Block(self._count, self._context.agent, dict(self._names.portals), tally, by_agent, writable)
        self._backend.in_block = True
        return self.block

    def set_mode(self, block: Block, read_only: bool | None, *, as_asked: bool = True) -> None:
        """Follows the agent's BEGIN or SET TRANSACTION with the mode that the policy allows."""
        block.read_only = self._context.wishes_read_only if read_only is None else read_only
        writable = self._context.may_write and not block.read_only
        block.writable |= writable
        if not as_asked or writable != (read_only is False):
            self._backend.run(_MODE[writable])

    def touch(self, *, held: bool = False) -> None:
        block = self.block
        if block and (block.writable or held) and not self.has_failed:
            self.measurer.touch(block.tally)

    def enrol(self, execution: Execution) -> None:
        if block := self.block:
            execution.transaction = block.number
            block.executions += 1
            if execution.effects.needs_write and not self.has_failed:
                block.has_pending = execution.pending = True
                block.asked_to_write |= bool(execution.effects.writes) or execution.effects.leaves_traces
                block.has_traces |= execution.effects.leaves_traces
                if execution.effects.needs_measurement:
                    block.hold(execution, self._context.agent)
                    block.dry |= self._context.dry_run

    async def catch_up(self, *, exactly: bool = False) -> None:
        """Until all that was sent has been answered, judged and released. `exactly` measures reads too."""
        block = self.block
        if block and not self._replies.failed and (block.held or (exactly and block.tally.unmeasured)):
            if self.has_failed:
                return
            await self.committer.check(block)
        await self._backend.succeed()

    async def commit(self, block: Block, execution: Execution | None = None, *, chain: bool = False) -> None:
        """Ends the block one way or the other. The execution is the agent's COMMIT, if it sent one."""
        try:
            dry_run = await self.committer.commit(block, execution, chain)
        except Failed:
            await self.roll_back(block, "failed")
            raise
        self.ended(
            block, "rolled_back" if dry_run else "committed" if block.verdict else "read", dry_run, kept=not dry_run
        )
        if block.verdict and block.verdict.changes:
            await result_of(self._gate.refresh_catalog())
        self._replies.release()

    async def roll_back(self, block: Block, outcome: Outcome = "rolled_back") -> None:
        await self._backend.wait()
        for _ in range(3):  # a late CancelRequest can fail even a ROLLBACK
            if self._replies.status != b"I":
                self._backend.run(ROLLBACK[False])
                await self._backend.wait()
        self.ended(block, outcome if block.verdict or not self._replies.refused else "rolled_back")

    def ended(self, block: Block, outcome: Outcome, refusal: Refusal | None = None, *, kept: bool = False) -> None:
        if not kept:
            self._names.go_back(block.portals)
        if block.has_pending or block.verdict:
            self._journal.ended(block.number, outcome, refusal=refusal)
        self.block, self._backend.in_block = None, False
        self.outside_block()

    def outside_block(self) -> None:
        self._names.end_transaction()
        self._context.undone(transaction_over=True)
        if self._replies.status == b"I" and not self._backend.unsynced:
            self.measurer.at_idle()

    async def conclude(self) -> None:
        """At Sync, and after a Query: leaves the server as a direct connection's would be."""
        backend, replies = self._backend, self._replies
        if (block := self.block) and not replies.failed:
            try:
                if block.commit or not block.by_agent:
                    await self.commit(block, block.commit)
                else:
                    await self.catch_up()
            except Failed:
                pass
        if replies.refused and backend.implicit and not self.block:
            backend.abort()
        backend.sync()
        await backend.wait()
        if block := self.block:
            if replies.failed:
                await self._fail(block)
        else:
            self.outside_block()
        if (self.block is None) != (replies.status == b"I"):
            raise Fatal("XX000", "sqlgate lost track of the transaction, which is rolled back")

    async def _fail(self, block: Block) -> None:
        block.held, block.tally.precounted = [], {}
        if not block.by_agent or self._replies.status == b"I":
            await self.roll_back(block)
        elif not self.has_failed:
            self._backend.abort()
            await self._backend.wait()

    def abandon(self) -> None:
        """The connection is gone. If a COMMIT may have been sent, only the server knows what became of it."""
        if (block := self.block) and block.verdict:
            self._gate.unsettled.append(block.verdict)
        elif block and block.has_pending:
            self._journal.ended(block.number, "rolled_back")
