"""Judges a transaction, and commits it if it passes: settle, measure, seal, decide, record, fsync, COMMIT.

No other module sends a COMMIT.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Final, NoReturn

from sqlgate.admission import settings
from sqlgate.admission.verdict import Limit
from sqlgate.errors import Refusal
from sqlgate.integrity.budgets import Budget
from sqlgate.integrity.delta import NO_CHANGE, snapshot_hash
from sqlgate.integrity.verdicts import HELD, dry_run_notice, unmeasurable
from sqlgate.ledger.records import Outcome, Verdict
from sqlgate.proxy.backend import Backend, Own
from sqlgate.proxy.block import Block
from sqlgate.proxy.context import Context
from sqlgate.proxy.deciding import Decider, is_about_size
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.measuring import Measurer
from sqlgate.proxy.screen import tainted
from sqlgate.proxy.statement import Execution
from sqlgate.proxy.waiting import Failed, result_of
from sqlgate.sql.grammar import quote_name
from sqlgate.trust.requests import Held
from sqlgate.wire import messages

_COMMIT: Final = {False: Own("COMMIT"), True: Own("COMMIT AND CHAIN")}
ROLLBACK: Final = {False: Own("ROLLBACK"), True: Own("ROLLBACK AND CHAIN")}
_SETTLE: Final = Own("SET CONSTRAINTS ALL IMMEDIATE")
_SEAL: Final = Own("SET TRANSACTION READ ONLY")
_MAX_SETTLING_ROUNDS: Final = 16


class Committer:
    def __init__(self, gate: Gate, backend: Backend, context: Context, journal: Journal, budget: Budget) -> None:
        self._gate, self._backend, self._context = gate, backend, context
        self._journal, self._budget, self._replies = journal, budget, backend.replies
        self.decider = Decider(gate, context, journal, budget)
        self.measurer = Measurer(gate, backend, context, self.decider)
        self.can_wait = False
        """Whether the session could send the block's one statement again."""
        self.awaits: Held | None = None
        """A hold that the agent has not been told of, since its statement will wait."""

    async def check(self, block: Block) -> None:
        """Judges the transaction so far, and releases the held replies if it may go on."""
        rows = self.measurer.request(block.tally)
        await self._backend.succeed()
        refusal = await self.measurer.judge(block.tally, rows, block.held)
        refusal = refusal or self.decider.so_far(block.tally.delta)
        if refusal and not (block.dry and is_about_size(refusal)):
            self._refuse(block, refusal, whole=not block.by_agent)
        if block.dry and block.by_agent:
            self._report_dry_run(block, "will be rolled back")
        block.held = []
        self._replies.release()

    def commit_outside_block(self, execution: Execution, chain: bool) -> None:
        """Only a read-only implicit transaction can be open."""
        self._backend.run(_COMMIT[chain], execution)

    async def commit(self, block: Block, execution: Execution | None, chain: bool) -> Refusal | None:
        """Returns the reason if it was a dry run. Raises Failed, and leaves the block open, if it is refused."""
        spent: Mapping[Limit, int] = {}
        if block.tally.started and self._context.settings_are_stale:
            await self._backend.succeed()
            await self._context.refresh()  # the last statement may have turned a dry run on
        if not block.tally.started:
            await self._backend.succeed()
        elif refusal := await self._settle_and_seal(block):
            self._refuse(block, refusal, whole=True, execution=execution)
        elif (delta := block.tally.delta).rows or delta.schema_changes or block.asked_to_write:
            if block.dry or self._context.dry_run:
                return await self._end_dry_run(block, execution, chain)
            try:
                spent, grant = self._decide(block)
            except Refusal as refusal:
                self._refuse(block, refusal, whole=True, execution=execution)
            block.verdict = self._record(block, None, grant)
            if execution:
                block.has_pending = execution.pending = True
            if delta.schema_changes:
                self._gate.expect_catalog(self._context.catalog)
            if block.tally.xid or block.has_traces:
                ledger = self._gate.ledger
                if not (self._gate.outbox.is_alone and ledger.commit_now()):
                    await result_of(ledger.commit())
        failed: list[bool] = []
        self._backend.run(_COMMIT[chain], execution, if_not_run=lambda: failed.append(True))
        await self._backend.wait()
        if failed:
            self._budget.give_back(spent)
            raise Failed
        self._gate.conduct(self._journal.agent).rows += block.tally.delta.total
        return None

    def _decide(self, block: Block) -> tuple[Mapping[Limit, int], str]:
        self._context.poll()
        agent, tally = self._gate.agent(self._journal.principal), block.tally
        if agent is not block.agent and agent.tables != block.agent.tables:
            tally.delta = replace(tally.delta, asked=frozenset())  # what gate 1 admitted may have been withdrawn since
        if self._replies.screen.tainted:
            raise tainted()
        return self.decider.at_commit(tally.delta, block.proposal, agent)

    def _report_dry_run(self, block: Block, fate: str) -> None:
        refusal = self.decider.would_commit(block.tally.delta)
        if refusal and not is_about_size(refusal):
            self._refuse(block, refusal, whole=True)
        notice = dry_run_notice(block.tally.delta, refusal, fate)
        self._replies.out.append(messages.error("00000", notice, severity="NOTICE", codec=self._context.codec))

    async def _end_dry_run(self, block: Block, execution: Execution | None, chain: bool) -> Refusal:
        self._report_dry_run(block, "rolled back")
        refusal = Refusal("dry_run", "rolled back: sqlgate.dry_run is on")
        self._record(block, refusal)
        if execution:
            block.has_pending = execution.pending = True
        self._backend.run(ROLLBACK[chain], execution)
        if self._context.dry_run and not self._context.dry_run_is_local:
            # The rollback would undo a SET made in this transaction, and the next write would be real.
            self._backend.run_once(f"SET {settings.DRY_RUN} = on".encode())
        await self._backend.succeed()
        return refusal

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
        for done in range(_MAX_SETTLING_ROUNDS):
            self.measurer.touch(tally)
            backend.run(_SETTLE)
            rows = self.measurer.request(tally)
            if not repeats:
                backend.run(_SEAL)
            await backend.succeed()
            earlier = tally.delta.rows
            refusal = await self.measurer.judge(tally, rows, [] if done else block.held)
            if refusal or not repeats:
                return refusal
            repeats = tally.delta.rows != earlier
        return unmeasurable("its deferred triggers keep deferring more")

    def _refuse(self, block: Block, refusal: Refusal, *, whole: bool, execution: Execution | None = None) -> NoReturn:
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
        self._replies.refuse(b"" if self.awaits else self._journal.error(refusal, record), instead_of_held=True)
        raise Failed

    def _record(self, block: Block, refusal: Refusal | None, grant: str = "") -> Verdict:
        tally, catalog = block.tally, self._context.catalog
        delta, before = tally.delta, tally.before
        verdict = Verdict(
            agent=self._journal.agent,
            connection=self._journal.connection,
            transaction=block.number,
            policy=self._gate.policy.digest,
            allowed=refusal is None,
            rule=refusal.rule if refusal else "allowed",
            reason=refusal.message if refusal else "",
            delta=delta.by_name,
            pre=snapshot_hash(NO_CHANGE, before.schema_digest, before.permission_digest),
            post=snapshot_hash(delta, catalog.schema_digest, catalog.permission_digest),
            schema=catalog.schema_digest,
            permissions=catalog.permission_digest,
            changes=delta.schema_changes,
            grant=grant,
            xid=tally.xid,
            server_started=self._gate.server_started,
        )
        if (shadow := self._gate.shadow) and (rule := shadow.on_change(verdict.agent, delta)) != verdict.rule:
            verdict.shadow = rule
        self._journal.verdict(verdict, delta)
        return verdict
