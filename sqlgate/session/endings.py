"""Waits for what was sent to be answered and judged, and ends requests and blocks as Postgres would."""

from collections.abc import Awaitable, Callable

from sqlgate.ledger.records import Outcome
from sqlgate.session.block import Block
from sqlgate.session.committing import AwaitsReview, Committer
from sqlgate.session.exceptions import BrokenInvariant, Failed
from sqlgate.session.execution import Execution
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.states import EXPLICIT, FAILED, STATUS_AT_REST, Event
from sqlgate.trust.requests import Held


class Endings(Stage):
    def __init__(self, parts: Parts, committer: Committer) -> None:
        super().__init__(parts)
        self._committer = committer

    async def catch_up(self, *, exactly: bool = False) -> None:
        """Until all that was sent has been answered, judged and released. `exactly` measures reads too."""
        block = self._transaction.block
        if block and not self._downstream.failed and (block.unjudged or (exactly and block.tally.unmeasured)):
            if not self._transaction.has_failed:
                await self._committer.check(block)
        else:
            await self._upstream.succeed()

    async def commit(
        self, block: Block, execution: Execution | None, *, chain: bool = False, can_wait: bool = False
    ) -> None:
        """Ends the block one way or the other."""
        try:
            await self._committer.commit(block, execution, chain=chain, can_wait=can_wait)
        except Failed:
            if execution and not execution.is_finished:  # its deferred work failed
                execution.fail(self._downstream.sqlstate)
                self._journal.finished(execution)
            await self._roll_back(block, "failed")
            raise
        self._downstream.release()

    async def follow_up(self, queries: Callable[[], Awaitable[None]]) -> None:
        """Runs the gate's own queries behind a statement that has succeeded, and may have committed.

        Their error would pass for that statement's. So it is shown only if it costs the agent work in its block.
        Otherwise what they were to read stays stale, and is read before the next statement.
        """
        block = self._transaction.block
        if block and block.executions:
            await queries()
            return
        with self._downstream.hiding_errors():
            try:
                await queries()
            except Failed:
                self._downstream.recover()
                if block:
                    await self._upstream.chain_again(block)

    def rolled_back(self, block: Block, outcome: Outcome) -> None:
        self._upstream.advance(Event.ROLLBACK)
        self._committer.waste.ended(block, committed=False)
        if block.has_pending or block.verdict:
            self._journal.ended(block.number, outcome)

    async def _roll_back(self, block: Block, outcome: Outcome) -> None:
        upstream = self._upstream
        await upstream.wait()
        await self._committer.waste.after_error(block)
        for _ in range(3):  # a late CancelRequest can fail even a ROLLBACK
            if upstream.status != b"I":
                upstream.roll_back()
                await upstream.wait()
        self.rolled_back(block, outcome if block.verdict or not self._downstream.refused else "rolled_back")

    async def conclude(self, *, can_wait: bool = False) -> Held | None:
        """At Sync, and after a Query: leaves the server as a direct connection's would be.

        With `can_wait`, the session could send the block's one statement again, and is given a hold to wait for.
        """
        transaction, upstream, downstream, held = self._transaction, self._upstream, self._downstream, None
        if (block := transaction.block) and not downstream.failed:
            try:
                if block.commit or not block.by_agent:
                    await self.commit(block, block.commit, can_wait=can_wait)
                else:
                    await self.catch_up()
            except AwaitsReview as awaited:
                held = awaited.held
            except Failed:
                pass
        if downstream.refused and transaction.is_implicit:
            upstream.abort()
        if not upstream.is_caught_up:
            upstream.sync()
            await upstream.wait()
        if (block := transaction.block) and downstream.failed:
            await self._fail(block)
        else:
            upstream.advance(Event.ERROR if downstream.failed else Event.SYNC)
        if downstream.failed:
            await upstream.close_strays()
        if STATUS_AT_REST.get(transaction.state) != upstream.status:
            raise BrokenInvariant(f"the server's status is {upstream.status!r} in state {transaction.state.name}")
        return held

    async def _fail(self, block: Block) -> None:
        upstream = self._upstream
        await self._committer.waste.after_error(block)
        block.drop_unjudged()
        if self._transaction.state not in (EXPLICIT, FAILED) or upstream.status == b"I":
            await self._roll_back(block, "rolled_back")
            return
        if upstream.status != b"E":
            upstream.abort()
            await upstream.wait()
        upstream.advance(Event.ERROR)

    def abandon(self) -> None:
        """The connection is gone. If a COMMIT may have been sent, only the server knows what became of it."""
        if block := self._transaction.block:
            self._committer.waste.abandoned(block)
        if block and block.verdict:
            self._host.settle_later(block.verdict)
        elif block and block.has_pending:
            self._journal.ended(block.number, "rolled_back")
