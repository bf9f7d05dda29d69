"""Judges a transaction, and commits it if it passes: settle, measure, seal, decide, record, fsync, COMMIT."""

from typing import Final, NoReturn

from sqlgate.admission.narrowing import overtaken
from sqlgate.admission.pins import in_ascii
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.commit import Clearance
from sqlgate.integrity.deferred import judge_nesting, may_nest
from sqlgate.integrity.guesses import too_many_guesses
from sqlgate.integrity.snapshot import Row
from sqlgate.integrity.verdicts import dry_run_notice, is_about_size, unmeasurable
from sqlgate.ledger.records import Durable, Outcome
from sqlgate.session.block import Block
from sqlgate.session.capturing import Capturer
from sqlgate.session.commands import CheckAccess, RefreshCatalog, SyncLedger
from sqlgate.session.deciding import Decider, Decision
from sqlgate.session.dry_runs import DryRuns
from sqlgate.session.exceptions import Failed
from sqlgate.session.execution import Execution
from sqlgate.session.internal import InternalStatement
from sqlgate.session.measuring import Measurer
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.quick_checks import QuickChecks
from sqlgate.session.refreshing import Refresher
from sqlgate.session.states import Event
from sqlgate.session.waste import Waste
from sqlgate.sql.grammar import quote_name
from sqlgate.trust.requests import Held

_MAX_SETTLING_ROUNDS: Final = 16
_MANY_ROWS: Final = 5000  # it takes long to find more, so their number is judged first
# While the gate packs many rows, the server sees an idle transaction, and no watchdog gets a turn.
_WAIT_FOR_THE_GATE: Final = InternalStatement("SET LOCAL idle_in_transaction_session_timeout = '10min'")


class AwaitsReview(Failed):
    """A hold that the agent has not been told of, since its statement will wait and be sent again."""

    def __init__(self, held: Held) -> None:
        self.held = held


class Committer(Stage):
    def __init__(self, parts: Parts, refresher: Refresher, decider: Decider) -> None:
        super().__init__(parts)
        self._refresher, self._decider = refresher, decider
        self._measurer, self._history = Measurer(parts, refresher), self._host.history(self._journal.agent)
        self.waste, self._capturer, self._dry_runs = Waste(parts, decider), Capturer(parts), DryRuns(parts)
        self.quick_checks = QuickChecks(parts, self._measurer, decider, self.waste, self._request)

    async def check(self, block: Block) -> None:
        """Judges the transaction so far, and releases the buffered replies if it may go on."""
        if refusal := await self._measure(block, self._request(block), block.unjudged):
            self._refuse(block, self._decider.refused(refusal, is_final=False), refusal, whole=not block.by_agent)
        self._refuse_if_overtaken(block, whole=not block.by_agent)
        decision = self._decider.judge(block, is_final=False)
        if (refusal := decision.refusal) and not (block.is_dry_run and is_about_size(refusal)):
            self._refuse(block, decision, refusal, whole=not block.by_agent)
        if block.is_dry_run and block.by_agent:
            await self._report_dry_run(block, "will be rolled back")
        elif refusal and (over := too_many_guesses(block.tally.delta, self._context.agent)):
            self._refuse(block, decision, over)
        block.forget_unjudged()
        self._downstream.release()

    def _request(self, block: Block) -> list[Row]:
        self.quick_checks.note_sequel(block)
        self.waste.request(block)
        self._decider.listed_settings.request(block)
        return self._measurer.request(block.tally)

    async def _measure(self, block: Block, rows: list[Row], ran: list[Execution]) -> Refusal | None:
        await self._upstream.succeed()
        self._decider.listed_settings.add_to(block)
        tally, before = block.tally, block.tally.delta
        refusal = await self._measurer.add(tally, rows, ran)
        self.waste.measured(block, before)
        if block.migration and ran:
            self._decider.migrations.measured(block, ran[-1].statement, before)
        if refusal or not (ran and ran[0].effects.copying):
            return refusal
        return self._decider.pay_for_copies(tally, ran, tally.delta.total - before.total)

    async def commit(self, block: Block, execution: Execution | None, *, chain: bool, can_wait: bool) -> None:
        """The execution is the agent's COMMIT, if it sent one. Raises Failed, with the block open, if refused."""
        upstream, context = self._upstream, self._context
        upstream.advance(Event.SETTLE)
        if not block.tally.started or context.settings_are_stale:
            await upstream.succeed()
        if block.tally.started:
            if context.settings_are_stale:
                await self._refresher.refresh()  # the last statement may have turned a dry run on
            if refusal := await self._settle_and_seal(block):
                self._refuse(block, self._decider.refused(refusal, is_final=True), refusal, execution=execution)
        if block.tally.delta.total > _MANY_ROWS:
            upstream.run_internal(_WAIT_FOR_THE_GATE)
        if not block.needs_verdict:
            await upstream.commit(None, execution, chain=chain)
        elif block.is_dry_run or context.settings.dry_run:
            await self._end_dry_run(block, execution, chain)
            return
        else:
            await self._decide_and_commit(block, execution, chain, can_wait)
        self.waste.ended(block, committed=True)
        if block.has_pending or block.verdict:
            self._journal.ended(block.number, "committed" if block.verdict else "read")
        if block.verdict and block.verdict.changes:
            await RefreshCatalog()

    async def _decide_and_commit(self, block: Block, execution: Execution | None, chain: bool, can_wait: bool) -> None:
        context, tally = self._context, block.tally
        had_need = context.agent.needs_rows
        if had_need and tally.delta.total > _MANY_ROWS and not self._host.shadow:
            early = self._decider.judge(block, is_final=False)
            if early.refusal:
                self._refuse(block, early, early.refusal, execution=execution)
        await self._capturer.collect(block)
        await CheckAccess()
        self._refuse_if_overtaken(block, execution=execution)
        context.follow_policy()
        if not had_need:
            await self._capturer.collect(block)  # the policy may have changed
        if context.agent is not block.agent and context.agent.tables != block.agent.tables:
            tally.withdraw_asked()
        await self._decider.examine(block)
        decision = await self._decider.at_commit(block)
        if not isinstance(decision.verdict, Clearance):
            self._refuse(block, decision, decision.verdict, execution=execution, can_wait=can_wait)
        self._batch.begin_commit()
        block.allow(self._journal.verdict(block, decision.now, decision.circumstances, None, decision.grant))
        if execution:
            block.enrol_ending(execution)
        if tally.delta.schema_changes:
            self._host.expected_changes.expect(context.catalog)
        durable: Durable | None = await SyncLedger() if block.needs_durable_verdict else None
        try:
            await self._upstream.commit(durable, execution, chain=chain)
        except Failed:
            self._decider.give_back(decision.verdict.charges)
            raise
        self._batch.note_commit(chain=chain)
        self._history.count_rows(tally.delta.total)

    async def _report_dry_run(self, block: Block, fate: str) -> Decision:
        await self._capturer.collect(block)
        await self._decider.examine(block)
        decision = self._decider.judge(block, is_final=True)
        if (refusal := decision.refusal) and refusal.rule == "side_effect":
            self._refuse(block, decision, refusal)
        refusal = refusal or self._decider.migrations.would_hold(block)
        over = refusal and too_many_guesses(block.tally.delta, self._context.agent)
        rows = () if over else await self._dry_runs.lines(block)
        self._downstream.inform("\n".join((dry_run_notice(block.tally.delta, refusal, fate), *rows)))
        if over:
            self._refuse(block, decision, over)
        return decision

    async def _end_dry_run(self, block: Block, execution: Execution | None, chain: bool) -> None:
        upstream = self._upstream
        self._refuse_if_overtaken(block, execution=execution)
        decision = await self._report_dry_run(block, "rolled back")
        refusal = Refusal("dry_run", "rolled back: sqlgate.dry_run is on")
        self._journal.verdict(block, decision.now, decision.circumstances, refusal)
        if execution:
            block.enrol_ending(execution)
        upstream.roll_back(execution, chain=chain)
        await upstream.succeed()
        upstream.advance(Event.ROLLBACK)
        self.waste.ended(block, committed=False)
        if block.has_pending:
            self._journal.ended(block.number, "rolled_back", refusal=refusal)

    async def _settle_and_seal(self, block: Block) -> Refusal | None:
        upstream, tally, defined = self._upstream, block.tally, self._context.catalog.defined
        # Leaving a savepoint restores the access mode, which would undo the seal.
        while block.savepoints:
            name = in_ascii(quote_name(block.release(block.savepoints[0].name).name), self._context.catalog)
            upstream.run_once(f"RELEASE {name}".encode())
        if not (tally.unmeasured or tally.needs_baseline or defined.defers_anything):
            upstream.seal(block)  # it travels with the COMMIT, which it stops if it fails
            return None
        # A deferred trigger can defer itself again; what is left after the seal could only fail.
        repeats, ran = defined.defers_triggers, block.unjudged
        nests = repeats and may_nest(self._context.catalog)
        # Or the triggers' changes could pass for the statement's own.
        is_sensitive = bool(ran and (ran[-1].effects.checked or ran[-1].effects.overcounts or block.migration))
        if (nests and tally.unmeasured) or (repeats and is_sensitive):
            if refusal := await self._measure(block, self._request(block), ran):
                return refusal
            ran = []
        for done in range(_MAX_SETTLING_ROUNDS):
            upstream.settle(block)
            rows = self._request(block)
            if not repeats:
                upstream.seal(block)
            earlier = tally.delta
            refusal = await self._measure(block, rows, [] if done else ran)
            if nests and not refusal:
                refusal = judge_nesting(earlier, tally.delta, self._context.catalog)
            if refusal or not repeats:
                return refusal
            repeats = tally.delta.rows != earlier.rows
        return unmeasurable("its deferred triggers keep deferring more")

    def _refuse_if_overtaken(self, block: Block, *, whole: bool = True, execution: Execution | None = None) -> None:
        """Writes that the agent has not heard of may have waited long since their tags, as for a deferred trigger."""
        if self._downstream.holds_overtaken():
            decision = self._decider.refused(refusal := overtaken(), is_final=False)
            self._refuse(block, decision, refusal, whole=whole, execution=execution)

    def _refuse(
        self,
        block: Block,
        decision: Decision,
        refusal: Refusal,
        *,
        whole: bool = True,
        execution: Execution | None = None,
        can_wait: bool = False,
    ) -> NoReturn:
        """Unless `whole`, only the unjudged statements are refused, and the agent may go back to a savepoint."""
        journal, unjudged = self._journal, block.unjudged
        record = journal.verdict(block, decision.now, decision.circumstances, refusal).seq
        if execution:
            execution.refuse(refusal)
            journal.finished(execution)
        if whole or unjudged:
            outcome: Outcome = "held" if refusal.sqlstate == HELD else "rolled_back"
            journal.ended(block.number, outcome, 0 if whole else unjudged[0].record - 1, refusal)
        self._downstream.discard_buffered(unjudged[0] if unjudged else None)
        if isinstance(refusal, Held) and can_wait and not block.by_agent and block.executions == len(unjudged) == 1:
            raise AwaitsReview(refusal)
        self._downstream.refuse(refusal, record)
        raise Failed
