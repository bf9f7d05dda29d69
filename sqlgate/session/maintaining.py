"""Runs CONCURRENTLY and VACUUM, the only writes outside a measured transaction. They change no row.

The statement is on disk in the ledger before it starts, and the catalog's diff follows it there.
"""

from msgspec.structs import replace

from sqlgate.admission.permit import Permit
from sqlgate.errors import Refusal
from sqlgate.integrity.migrations.steps import Step, Steps
from sqlgate.session.commands import CheckAccess, RefreshCatalog, SyncLedger
from sqlgate.session.exceptions import Failed
from sqlgate.session.migration_holds import MigrationHolds
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.portal import Portal
from sqlgate.session.states import READING


class Maintainer(Stage):
    def __init__(self, parts: Parts, holds: MigrationHolds) -> None:
        super().__init__(parts)
        self._holds = holds

    async def run(self, permit: Permit, portal: Portal) -> None:
        context, upstream = self._context, self._upstream
        step = Step(permit.statement, permit.effects, risk=permit.risk)
        tag = step.migration.tag
        command = tag if tag == "VACUUM" else f"{tag} CONCURRENTLY"
        if self._transaction.block or self._transaction.state is READING:
            raise Refusal("syntax", f"{command} cannot run inside a transaction block", sqlstate="25001")
        if context.settings.wishes_read_only or not context.may_write:
            raise Refusal("syntax", f"cannot execute {tag} in a read-only transaction", sqlstate="25006")
        if context.settings.dry_run:
            self._downstream.inform(f"dry run, not run: {command} cannot be rolled back")
            upstream.answer(permit, portal, tag)
            await upstream.succeed()
            return
        await CheckAccess()
        step.add_concerns(await self._holds.scales(set()).standing(step.migration.concerns))
        approvals, steps = self._holds.approvals(), Steps()
        if not (use := approvals.take(step)) and step.concerns:
            step.put_off()
            steps.add(step)
            raise await self._holds.hold(steps, approvals)
        await self._cancellation.check()
        execution = replace(upstream.stand_in(permit, portal), statement=permit.statement.as_maintenance())
        execution.commit_by_itself()
        if use:
            self._journal.event("grant_spent", grant=self._host.grants(self._journal.agent).migrations.spend([use]))
        self._journal.started(execution)
        with self._host.expected_changes.maintaining(self._tables(step)):
            await upstream.maintain(execution, await SyncLedger())
        if context.catalog.has_temporary:
            context.own_catalog_may_have_changed()
        await RefreshCatalog()
        if self._downstream.failed:
            raise Failed
        self._batch.note_commit(chain=False)
        context.transaction_ended(whole=True, undone=False)

    def _tables(self, step: Step) -> set[int]:
        catalog, permissions = self._context.catalog, self._context.judge.permissions
        named = (catalog.relations[oid] for oid in step.effects.alters)
        return {each.oid for it in named for each in catalog.reachable(permissions.owner(it) or it, "child")}
