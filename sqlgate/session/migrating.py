"""What comes before a statement of an agent with `migrations` is sent: weigh it, hold it or take its locks."""

from dataclasses import replace
from typing import Any, Final

import msgspec

from sqlgate.admission.migrations.putting_off import GO_ON, awaits_person, tag_if_put_off
from sqlgate.admission.migrations.side_doors import may_show_more
from sqlgate.admission.permit import Permit, Statement
from sqlgate.admission.row_guards import GRANTED_ROWS
from sqlgate.admission.verdict import UNLIMITED, Effects
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.migrations.steps import Step, Steps
from sqlgate.session.block import Block
from sqlgate.session.commands import RefreshCatalog
from sqlgate.session.deciding import Decider
from sqlgate.session.endings import Endings
from sqlgate.session.exceptions import Outdated
from sqlgate.session.locking import Locker
from sqlgate.session.maintaining import Maintainer
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.portal import Portal
from sqlgate.session.refreshing import Refresher
from sqlgate.session.reviewing import Reviews
from sqlgate.session.states import IDLE
from sqlgate.sql.facts import Kind
from sqlgate.sql.plannable import plannable
from sqlgate.sql.rewrite import Span
from sqlgate.trust.migration_words import why_held
from sqlgate.trust.requests import Held

_PUT_OFF: Final = "not run: this transaction will be held for review, at its COMMIT at the latest"


class Migrator(Stage):
    def __init__(
        self, parts: Parts, refresher: Refresher, endings: Endings, decider: Decider, reviews: Reviews
    ) -> None:
        super().__init__(parts)
        self._endings, self._decider, self._holds = endings, decider, decider.migrations
        self._reviews, self._refresher = reviews, refresher
        self._locker, self._maintainer = Locker(parts), Maintainer(parts, decider.migrations)

    async def wait_ahead(self, query: Statement) -> None:
        """Under `review.wait`, asks about a Query before any of it runs, so that no lock is held meanwhile."""
        admission, migration = query.admission, query.admission.effects.migration
        # What may run is measured first, and waits at its commit.
        is_lone = migration and not all(each.may_run for each in migration.concerns)
        if (
            self._transaction.state is not IDLE
            or self._context.settings.dry_run
            or not (admission.statements or is_lone)
        ):
            return
        await RefreshCatalog()
        await self._refresher.refresh()
        self._batch.is_about(None)
        self._batch.in_script(query.sql, admission.statements or [Span(0, len(query.sql))], 0)
        hold = await self._holds.request(Steps(), [], self._holds.approvals())
        self._batch.is_about(query)
        self._batch.in_script(b"", (), 0)
        if isinstance(hold, Held):
            await self._reviews.wait_for(hold)
            if not self._context.is_current:
                raise Outdated
        elif hold:
            raise hold

    async def before_binding(self, statement: Statement) -> None:
        """Bind plans a query, and planning can already run its functions."""
        admission, block = statement.admission, self._transaction.block
        if admission.kind is not Kind.QUERY or self._transaction.has_failed:
            return
        if block and block.migration and block.migration.is_stopped:
            raise awaits_person()
        if (migration := admission.effects.migration) and migration.runs_code:
            await self._endings.catch_up()
            step = Step(statement, admission.effects, [each for each in migration.concerns if each.kind == "code"])
            if not self._holds.is_approved(step, steps := (self._transaction.block or self._upstream.wrap()).steps()):
                step.put_off()
                steps.add(step)
                raise awaits_person()

    async def answers(self, permit: Permit, portal: Portal) -> bool:
        """True if the statement has been dealt with. False if it is to be sent."""
        admission, effects, block = permit.statement.admission, permit.effects, self._transaction.block
        steps = block.migration if block else None
        self._holds.note_setting(admission)
        if self._transaction.has_failed or admission.kind in GO_ON:
            return False
        if block and steps and steps.is_stopped:
            return await self._put_off(block, Step(permit.statement, effects), permit, portal)
        if block and steps and steps.has_unapproved and self._may_show_more(admission.kind, effects):
            # The request must list it if it may need a person too.
            if not (tag_if_put_off(admission) or (effects.migration and effects.migration.concerns)):
                raise awaits_person()
            return await self._put_off(block, Step(permit.statement, effects), permit, portal)
        if admission.kind is Kind.MAINTENANCE:
            await self._maintainer.run(permit, portal)
        elif admission.kind is Kind.NO_OP:
            await self._skip(permit, portal)
        elif effects.migration and (effects.migration.locks or self._transaction.must_measure(permit, portal)):
            return await self._prepare(block or self._upstream.wrap(), permit, portal)
        else:
            if block and steps and effects.needs_write:  # an earlier statement may have raised it
                self._set_insert_guard(block, Step(permit.statement, effects))
            return False
        return True

    async def hold(self) -> Refusal:
        """Asks a person about the transaction so far."""
        block = self._transaction.block
        try:
            return await self._holds.hold(block.steps(), self._holds.approvals()) if block else awaits_person()
        except Refusal as refusal:
            return refusal

    def _may_show_more(self, kind: Kind, effects: Effects) -> bool:
        """A change that nobody has approved may have bent what a row filter, a view or a function depends on."""
        tag = effects.migration.tag if effects.migration else ""
        reads = kind is not Kind.DDL or tag in ("", "REFRESH MATERIALIZED VIEW")
        return effects.calls_listed or (reads and may_show_more(self._context.judge.permissions, effects.tables))

    async def _skip(self, permit: Permit, portal: Portal) -> None:
        if (no_op := permit.statement.admission.no_op) is None:
            raise Refusal(
                "stale", "this statement was prepared while its transaction was held", "Send it again.", "0A000"
            )
        self._downstream.warn(no_op.sqlstate, no_op.notice, "NOTICE")
        self._upstream.answer(permit, portal, no_op.tag)
        await self._endings.catch_up()

    async def _prepare(self, block: Block, permit: Permit, portal: Portal) -> bool:
        await self._endings.catch_up(exactly=True)  # so that all that is measured next is this statement's
        step, steps = Step(permit.statement, permit.effects, named=permit.named, risk=permit.risk), block.steps()
        scales = self._holds.scales(steps.made)
        is_copy = permit.statement.admission.kind is Kind.COPY_IN and not permit.effects.quoting
        catalog = self._context.catalog
        written = (catalog.relations[oid] for oid, _ in permit.effects.writes if is_copy)
        family = [each.oid for table in written for each in catalog.reachable(table, "parent", "child")]
        loads = bool(family) and all(oid in scales.new_tables for oid in family)
        step = replace(step, is_approved=self._holds.is_approved(step, steps), loads_new_table=loads)
        if step.migration.concerns:
            self._upstream.touch(permit.statement.admission.effects, is_measured=True)
            step.add_concerns(await scales.standing(step.migration.concerns, lambda: self._plan(permit)))
        if not step.must_wait:
            await self._lock(steps, step)
            # Rows may have come while it waited for its locks.
            excused = [each for each in step.migration.concerns if each.unless and each not in step.concerns]
            if step.migration.locks and not step.is_approved:
                step.add_concerns(await scales.standing(each for each in excused if each.kind == "destructive"))
        if step.must_wait:
            return await self._put_off(block, step, permit, portal)
        # A LOCK is never measured, and has no rows to be told from others'.
        steps.add(step if permit.effects.needs_measurement else replace(step, is_measured=True))
        self._set_insert_guard(block, step)
        return False

    async def _plan(self, permit: Permit) -> Any:
        if permit.named or (query := plannable(permit.statement.query())) is None:
            return None
        rows = self._upstream.explain(permit, query)
        await self._upstream.succeed()
        return msgspec.json.decode((rows[0][0] or b"").decode(self._context.codec, "replace"))

    async def _put_off(self, block: Block, step: Step, permit: Permit, portal: Portal) -> bool:
        tag, steps = tag_if_put_off(permit.statement.admission), block.steps()
        if steps.is_stopped and not tag:
            raise awaits_person()
        await self._endings.catch_up()
        if not step.concerns:
            step.add_concerns(await self._holds.scales(steps.made).standing(step.migration.concerns))
        step.put_off()
        # If a script ends the transaction, all of that is known already.
        goes_on = tag and block.by_agent and not (self._batch.script_commits or self._context.settings.dry_run)
        if goes_on:
            self._upstream.touch(permit.statement.admission.effects, is_measured=True)
            self._upstream.answer(permit, portal, tag).refuse(Refusal("migration.put_off", _PUT_OFF, sqlstate=HELD))
        steps.add(step)
        if not goes_on:
            raise awaits_person()
        why = why_held(step.concerns) if step.concerns else None
        self._downstream.warn(HELD, f"{_PUT_OFF}: {why.in_full}" if why else _PUT_OFF)
        await self._endings.catch_up()
        return True

    async def _lock(self, steps: Steps, step: Step) -> None:
        wait, migration = self._holds.policy.lock_wait, step.migration
        own = migration._replace(locks=tuple(lock for lock in migration.locks if lock[0] not in steps.made))
        if own.locks and "nowait" not in step.statement.admission.options:
            has_run_code = any(each.migration.runs_code for each in steps.all)
            locks_out = steps.locks_out or (has_run_code and await self._locker.locks_out())
            if not locks_out and self._batch.rest_of_script:
                # Once it holds one lock it can no longer wait for another.
                later = [each.migration async for each in self._holds.foresee(until_commit=True)]
                if {oid for each in later for oid, _ in each.locks} - {oid for oid, _ in own.locks}:
                    await self._locker.acquire([own, *later], wait, may_retry=True, keep=False)
            await self._locker.acquire([own], wait, may_retry=not locks_out)
        if migration.locks or migration.may_block:
            self._locker.shorten_waits(wait)

    def _set_insert_guard(self, block: Block, step: Step) -> None:
        """The guard stops an insert, or `nextval`, at the most that could commit, which for a migration is more."""
        inserts = any(operation == "insert" for _, operation in step.effects.writes)
        rows = self._holds.policy.large_table * (inserts and self._holds.may_go_past_limits(block, step))
        if step.is_approved or step.loads_new_table:
            rows = UNLIMITED // 4
        rows = min(rows + self._decider.granted("insert"), UNLIMITED // 2)
        self._upstream.run_once(f"SET LOCAL {GRANTED_ROWS} = {rows}".encode())
