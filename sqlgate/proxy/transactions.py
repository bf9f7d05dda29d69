"""Every transaction is read-only as enforced by Postgres, or is measured and judged before COMMIT.

The session's default is read-only, so only a block that was opened here can write. The agent's own
COMMIT never reaches the server: `_commit` settles, measures, seals, records and then sends one.
"""

from dataclasses import dataclass, field
from typing import Final, NamedTuple, NoReturn

from sqlgate.errors import Refusal
from sqlgate.integrity.budgets import Budget
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.snapshot import pre_hash, snapshot_hash
from sqlgate.integrity.tally import Tally
from sqlgate.integrity.verdicts import HELD, dry_run_notice, unmeasurable
from sqlgate.ledger.records import Outcome, Verdict
from sqlgate.policy import settings
from sqlgate.policy.admission import Limit
from sqlgate.policy.model import Agent
from sqlgate.proxy.backend import Backend, Own
from sqlgate.proxy.context import Context
from sqlgate.proxy.deciding import Decider, is_about_size
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.measuring import Measurer
from sqlgate.proxy.names import Names
from sqlgate.proxy.screen import tainted
from sqlgate.proxy.statement import Execution
from sqlgate.proxy.waiting import Failed, Fatal, result_of
from sqlgate.sql.grammar import quote_name
from sqlgate.trust.requests import Held, Proposal
from sqlgate.wire import messages

_BEGIN: Final = {True: Own("BEGIN READ WRITE"), False: Own("BEGIN READ ONLY")}
_MODE: Final = {True: Own("SET TRANSACTION READ WRITE"), False: Own("SET TRANSACTION READ ONLY")}
_COMMIT: Final = {False: Own("COMMIT"), True: Own("COMMIT AND CHAIN")}
_ROLLBACK: Final = {False: Own("ROLLBACK"), True: Own("ROLLBACK AND CHAIN")}
_SETTLE: Final = Own("SET CONSTRAINTS ALL IMMEDIATE")
_SEAL: Final = _MODE[False]
MOST_HELD_EXECUTIONS: Final = 10_000
_MOST_SETTLING_ROUNDS: Final = 16


class Savepoint(NamedTuple):
    name: str
    delta: Delta
    record: int
    proposal: Proposal | None


@dataclass(slots=True)
class Block:
    number: int
    agent: Agent
    """The policy when it began."""
    tally: Tally
    by_agent: bool
    writable: bool
    """It may have been read-write at some point."""
    read_only: bool = False
    """The mode that the agent last asked for."""
    savepoints: list[Savepoint] = field(default_factory=list)
    held: list[Execution] = field(default_factory=list)
    """Executions whose replies the agent has not seen."""
    executions: int = 0
    proposal: Proposal | None = None
    """Its writes, if the policy has review."""
    dry: bool = False
    has_pending: bool = False
    asked_to_write: bool = False
    verdict: Verdict | None = None
    """Once it allows the commit."""


class Transactions:
    def __init__(
        self, gate: Gate, backend: Backend, context: Context, journal: Journal, names: Names, budget: Budget
    ) -> None:
        self._gate, self._backend, self._context = gate, backend, context
        self._journal, self._names, self._budget = journal, names, budget
        self._replies = backend.replies
        self.decider = Decider(gate, context, journal, budget)
        self.measurer = Measurer(gate, backend, context, self.decider)
        self.awaits: Held | None = None
        """A hold that the agent has not been told of, since its statement can wait and be sent again."""
        self.can_wait = False
        self.block: Block | None = None
        self._count = 0

    @property
    def has_failed(self) -> bool:
        return self._replies.status == b"E"

    def open(self) -> Block:
        """The gate's own block, round what would have been an implicit transaction."""
        writable = self._context.may_write and not self._context.wishes_read_only
        self._backend.run(_BEGIN[writable])
        block = self.track(by_agent=False, writable=writable)
        block.read_only = self._context.wishes_read_only
        return block

    def track(self, *, by_agent: bool, writable: bool = False) -> Block:
        self._count += 1
        tally = Tally(self._context.catalog, not self.measurer.counters_are_zero)
        self.block = Block(self._count, self._context.agent, tally, by_agent, writable)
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
                block.asked_to_write |= bool(execution.effects.writes)
                if execution.effects.held:
                    execution.held = True
                    block.held.append(execution)
                    block.dry |= self._context.dry_run
                    if self._context.agent.review.is_on:
                        statement = execution.statement
                        block.proposal = block.proposal or Proposal()
                        block.proposal.add(
                            statement.whole_text(),
                            statement.types,
                            statement.bound,
                            execution.risk,
                            execution.effects.tables,
                        )

    async def catch_up(self, *, exactly: bool = False) -> None:
        """Until all that was sent has been answered, judged and released. `exactly` measures reads too."""
        block = self.block
        if block and not self._replies.failed and (block.held or (exactly and block.tally.unmeasured)):
            if self.has_failed:
                return
            rows = self.measurer.request()
            await self._backend.succeed()
            refusal = await self.measurer.judge(block.tally, rows, block.held)
            refusal = refusal or self.decider.so_far(block.tally.delta)
            if refusal and not (block.dry and is_about_size(refusal)):
                self._refuse(block, refusal, whole=not block.by_agent)
            if block.dry and block.by_agent:
                self._report_dry_run(block, "will be rolled back")
            block.held = []
            self._replies.release()
        await self._backend.succeed()

    def saved(self, block: Block, name: str) -> None:
        block.savepoints.append(
            Savepoint(
                name, block.tally.delta.copy(), self._journal.latest, block.proposal and block.proposal.copy()
            )
        )

    def released(self, block: Block, name: str) -> None:
        del block.savepoints[self._find(block, name) :]

    def went_back(self, block: Block, name: str) -> None:
        del block.savepoints[self._find(block, name) + 1 :]
        tally, savepoint = block.tally, block.savepoints[-1]
        tally.delta, block.proposal = savepoint.delta.copy(), savepoint.proposal and savepoint.proposal.copy()
        tally.needs_baseline |= tally.started
        tally.baseline, tally.unmeasured = None, False
        if block.has_pending:
            self._journal.ended(block.number, "rolled_back", after=savepoint.record)
        self._context.undone(transaction_over=False)

    @staticmethod
    def _find(block: Block, name: str) -> int:
        return max(index for index, savepoint in enumerate(block.savepoints) if savepoint.name == name)

    async def commit(self, block: Block, execution: Execution | None = None, *, chain: bool = False) -> None:
        """Ends the block one way or the other. The execution is the agent's COMMIT, if it sent one."""
        try:
            await self._commit(block, execution, chain)
        except Failed:
            await self.roll_back(block, "failed")
            raise

    def commit_outside_block(self, execution: Execution, chain: bool) -> None:
        """Only a read-only implicit transaction can be open."""
        self._backend.run(_COMMIT[chain], execution)

    async def _commit(self, block: Block, execution: Execution | None, chain: bool) -> None:
        delta = block.tally.delta
        spent: dict[Limit, int] = {}
        if block.tally.started and self._context.settings_are_stale:
            await self._backend.succeed()
            await self._context.refresh()  # the last statement may have turned a dry run on
        if not block.tally.started:
            await self._backend.succeed()
        elif refusal := await self._settle_and_seal(block):
            self._refuse(block, refusal, whole=True, execution=execution)
        elif delta.rows or delta.schema_changes or block.asked_to_write:
            if block.dry or self._context.dry_run:
                await self._end_dry_run(block, execution, chain)
                return
            try:
                spent, grant = self._decide(block)
            except Refusal as refusal:
                self._refuse(block, refusal, whole=True, execution=execution)
            block.verdict = self._record(block, None, grant)
            if execution:
                block.has_pending = execution.pending = True
            if delta.schema_changes:
                self._gate.expect_catalog(self._context.catalog)
            if block.tally.xid:
                await result_of(self._gate.ledger.sync(at_once=self._gate.outbox.connections == 1))
        failed: list[bool] = []
        self._backend.run(_COMMIT[chain], execution, if_not_run=lambda: failed.append(True))
        await self._backend.wait()
        if failed:
            self._budget.give_back(spent)
            raise Failed
        self._gate.conduct(self._journal.agent).rows += sum(map(sum, delta.rows.values()))
        self.ended(block, "committed" if block.verdict else "read")
        if delta.schema_changes:
            await result_of(self._gate.refresh_catalog())
        self._replies.release()

    def _decide(self, block: Block) -> tuple[dict[Limit, int], str]:
        self._gate.poll()
        agent, delta = self._gate.agent(self._journal.principal), block.tally.delta
        if agent is not block.agent and agent.tables != block.agent.tables:
            delta.asked.clear()  # what gate 1 admitted may have been withdrawn since
        if self._replies.screen.tainted:
            raise tainted()
        return self.decider.at_commit(delta, block.proposal, agent)

    def _report_dry_run(self, block: Block, fate: str) -> None:
        refusal = self.decider.would_commit(block.tally.delta)
        if refusal and not is_about_size(refusal):
            self._refuse(block, refusal, whole=True)
        notice = dry_run_notice(block.tally.delta, refusal, fate)
        self._replies.out.append(
            messages.error("00000", notice, severity="NOTICE", codec=self._context.codec)
        )

    async def _end_dry_run(self, block: Block, execution: Execution | None, chain: bool) -> None:
        self._report_dry_run(block, "rolled back")
        refusal = Refusal("dry_run", "rolled back: sqlgate.dry_run is on")
        self._record(block, refusal)
        if execution:
            block.has_pending = execution.pending = True
        self._backend.run(_ROLLBACK[chain], execution)
        if self._context.dry_run and not self._context.dry_run_is_local:
            # The rollback would undo a SET made in this transaction, and the next write would be real.
            self._backend.run_once(f"SET {settings.DRY_RUN} = on".encode())
        await self._backend.succeed()
        self.ended(block, "rolled_back", refusal)
        self._replies.release()

    async def _settle_and_seal(self, block: Block) -> Refusal | None:
        backend, tally = self._backend, block.tally
        # Leaving a savepoint restores the access mode, which would undo the seal.
        for savepoint in reversed(block.savepoints):
            if savepoint.name == block.savepoints[0].name:
                backend.run_once(self._context.encode(f"RELEASE {quote_name(savepoint.name)}".encode()))
        block.savepoints.clear()
        if not (tally.unmeasured or tally.needs_baseline or self._context.catalog.defined.defers_anything):
            backend.run(_SEAL)  # it travels with the COMMIT, which it stops if it fails
            return None
        # A deferred trigger can defer itself again; what is left after the seal could only fail.
        repeats = self._context.catalog.defined.defers_triggers
        for done in range(_MOST_SETTLING_ROUNDS):
            self.measurer.touch(tally)
            backend.run(_SETTLE)
            rows = self.measurer.request()
            if not repeats:
                backend.run(_SEAL)
            await backend.succeed()
            earlier = dict(tally.delta.rows)
            refusal = await self.measurer.judge(tally, rows, [] if done else block.held)
            if refusal or not repeats:
                return refusal
            repeats = tally.delta.rows != earlier
        return unmeasurable("its deferred triggers keep deferring more")

    def _refuse(
        self, block: Block, refusal: Refusal, *, whole: bool, execution: Execution | None = None
    ) -> NoReturn:
        held = block.held
        self._record(block, refusal)
        record = self._journal.latest
        if execution:
            execution.refusal = refusal
            self._journal.finished(execution)
        if whole or held:
            outcome: Outcome = "held" if refusal.sqlstate == HELD else "rolled_back"
            self._journal.ended(block.number, outcome, 0 if whole else held[0].record - 1, refusal)
        self._replies.stopped = held[0] if held else None
        alone = not block.by_agent and block.executions == len(held) == 1 and self.can_wait
        if isinstance(refusal, Held) and alone and self._context.agent.review.wait:
            self.awaits = refusal
        self._replies.refuse(
            b"" if self.awaits else self._journal.error(refusal, record), instead_of_held=True
        )
        raise Failed

    def _record(self, block: Block, refusal: Refusal | None, grant: str = "") -> Verdict:
        tally, catalog = block.tally, self._context.catalog
        delta = tally.delta.by_name()
        verdict = Verdict(
            agent=self._journal.agent,
            connection=self._journal.connection,
            transaction=block.number,
            policy=self._gate.policy.digest,
            allowed=refusal is None,
            rule=refusal.rule if refusal else "allowed",
            reason=refusal.message if refusal else "",
            delta=delta,
            pre=pre_hash(tally.before),
            post=snapshot_hash(delta, catalog),
            schema=catalog.schema_digest,
            permissions=catalog.permission_digest,
            changes=tuple(tally.delta.schema_changes),
            grant=grant,
            xid=tally.xid,
            server_started=self._gate.server_started,
        )
        if (shadow := self._gate.shadow) and (
            rule := shadow.on_change(verdict.agent, tally.delta)
        ) != verdict.rule:
            verdict.shadow = rule
        self._journal.verdict(verdict, tally.delta)
        return verdict

    async def roll_back(self, block: Block, outcome: Outcome = "rolled_back") -> None:
        await self._backend.wait()
        for _ in range(3):  # a late CancelRequest can fail even a ROLLBACK
            if self._replies.status != b"I":
                self._backend.run(_ROLLBACK[False])
                await self._backend.wait()
        self.ended(block, outcome if block.verdict or not self._replies.refused else "rolled_back")

    def ended(self, block: Block, outcome: Outcome, refusal: Refusal | None = None) -> None:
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
                if block.by_agent:
                    await self.catch_up()
                else:
                    await self.commit(block)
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
        block.held, block.tally.doomed = [], {}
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
