"""Gathers the facts for gate 2's decision on a transaction, and spends what a commit takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from sqlgate.admission.claim_slots import filled_query
from sqlgate.admission.privacy.row_masks import with_masks
from sqlgate.admission.row_limits import Names, most_rows
from sqlgate.admission.verdict import Limit
from sqlgate.errors import HELD, OVER_LIMIT, Refusal
from sqlgate.integrity.commit import Circumstances, Clearance, judge_transaction
from sqlgate.integrity.delta import Delta, Ran
from sqlgate.integrity.examination import examine
from sqlgate.integrity.tally import Tally
from sqlgate.integrity.verdicts import is_about_size, is_over_budget, rolled_back
from sqlgate.rows.reading import Rows
from sqlgate.session.block import Block
from sqlgate.session.capturing import Capturer
from sqlgate.session.commands import RunInThread
from sqlgate.session.execution import Execution
from sqlgate.session.listed_settings import ListedSettings
from sqlgate.session.migration_holds import MigrationHolds
from sqlgate.session.parts import Parts, Stage
from sqlgate.store.grants import Allowance, Grant
from sqlgate.trust.origins import origins_of, session_ids
from sqlgate.trust.proposal import Proposal
from sqlgate.trust.request_rows import AskedRows
from sqlgate.trust.row_marks import Attempt

_MAX_ROWS_AT_ONCE: Final = 200  # marking more would hold up the worker's other sessions


class Decision(Struct, frozen=True, gc=False):
    verdict: Clearance | Refusal
    now: float
    circumstances: Circumstances
    token: Grant | None = None
    grant: str = ""
    """The id of the token or the approval that was spent."""

    @property
    def refusal(self) -> Refusal | None:
        return self.verdict if isinstance(self.verdict, Refusal) else None


class Decider(Stage):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._accounts, self._grants = self._context.accounts, self._host.grants(self._journal.agent)
        self.listed_settings, self._capturer = ListedSettings(parts), Capturer(parts)
        self.migrations = MigrationHolds(parts)

    async def examine(self, block: Block) -> None:
        """Works out what the policy asks about the rows that were found, and what the shadow policy asks."""
        context, shadow = self._context, self._host.shadow
        if block.rows is not None:
            agents = [context.agent, shadow.agent(context.principal)] if shadow else [context.agent]
            block.note_facts(
                await examine(block.rows, block.tally.delta, context.judge.permissions, agents, self._query)
            )

    async def _query(self, sql: str, parameters: Sequence[str], settings: Mapping[str, str]) -> Rows | None:
        try:
            sql = filled_query(sql, self._context.claims, self._context.catalog)
        except Refusal:  # the shadow policy's check names a claim that the credential lacks
            return None
        return await self._capturer.query(sql, parameters, settings)

    def judge(self, block: Block, *, is_final: bool, delta: Delta | None = None) -> Decision:
        """Spends nothing. `delta` is one that the tally has not taken yet."""
        agent, delta, now = self._context.agent, delta or block.tally.delta, self._clock()
        # A reviewer cannot be shown writes that were made before the policy had review.
        risk = None if agent.review.is_on and not block.proposal else block.risk
        facts = block.row_facts if is_final else None
        circumstances = Circumstances(is_final, risk, None, False, self._filter.exposure(), facts)
        verdict, offered = (
            judge_transaction(delta, agent, now, self._accounts, circumstances),
            self._context.settings.token,
        )
        if not (offered and isinstance(verdict, Refusal) and is_about_size(verdict)):
            return Decision(verdict, now, circumstances)
        try:
            token = self._grants.token(offered)
        except Refusal as unusable:
            remark = "" if verdict.sqlstate == HELD else f"; {unusable.message}"
            return Decision(verdict.noting(remark), now, circumstances)
        circumstances = replace(circumstances, token=token.allowance)
        return Decision(judge_transaction(delta, agent, now, self._accounts, circumstances), now, circumstances, token)

    def refused(self, refusal: Refusal, *, is_final: bool) -> Decision:
        """For a refusal that measuring made."""
        return Decision(refusal, self._clock(), Circumstances(is_final))

    async def at_commit(self, block: Block) -> Decision:
        """If it allows the commit, the budgets and any grant that it needs have been spent."""
        self._filter.confirm_exposure()
        decision = self.judge(block, is_final=True)
        try:
            uses = None
            if block.migration:
                uses = await self.migrations.at_commit(block, lambda: self.judge(block, is_final=True).refusal)
                decision = self.judge(block, is_final=True)
            decision = await self._with_approval(block, decision)
            if isinstance(clearance := decision.verdict, Clearance):
                if clearance.needs_token and decision.token:
                    decision = replace(decision, grant=self._grants.spend_token(decision.token))
                if uses:
                    decision = replace(decision, grant=self._grants.migrations.spend(uses))
                self._accounts.spend(clearance.charges, decision.now)
        except Refusal as refusal:
            return replace(decision, verdict=refusal)
        return decision

    async def _with_approval(self, block: Block, decision: Decision) -> Decision:
        agent, proposal, why = self._context.agent, block.proposal, decision.refusal
        delta, is_short = block.tally.delta, why is not None and is_over_budget(why)
        if proposal and not delta.is_lower_bound and (is_short or (why is None and agent.review.risk is not None)):
            why = self._grants.earlier_hold(proposal, delta.by_name, is_over_budget=is_short)
        elif why and why.sqlstate != HELD:
            return decision
        if not (proposal and why):
            return decision
        approved = replace(decision.circumstances, approved=True)
        rows = await self._asked_rows(block, proposal)
        if rows and rows.count > _MAX_ROWS_AT_ONCE:
            await RunInThread(self._grants.preparation(proposal, rows))
        grant = self.spend_approval(proposal, delta.by_name, why, rows)
        verdict = judge_transaction(delta, agent, decision.now, self._accounts, approved)
        return replace(decision, verdict=verdict, circumstances=approved, grant=grant)

    async def _asked_rows(self, block: Block, proposal: Proposal) -> AskedRows | None:
        rows, tally, permissions = block.rows, block.tally, self._context.judge.permissions
        if rows is None:
            return None
        origins = await origins_of(rows, tally.delta, proposal.assigned, permissions, self._query)
        attempt = Attempt(rows, origins, tally.measured_at, tally.xid, await session_ids(self._query))
        masks = with_masks(rows, permissions, tally.before).masks
        return AskedRows(attempt, masks, self._context.agent.undo, tally.delta.schema_changes)

    def spend_approval(self, proposal: Proposal, delta: Allowance, why: Refusal, rows: AskedRows | None = None) -> str:
        """Raises `Held` unless a person has approved this."""
        about = {"connection": self._journal.connection, **self._context.settings.notes}
        return self._grants.spend_approval(proposal, delta, why, self._context.agent.review, about, rows)

    def pay_for_copies(self, tally: Tally, ran: Sequence[Execution], changed: int) -> Refusal | None:
        """Rows that were filled from a table count as read from it, at once, since the transaction can see them.

        They are runs of one statement. `changed` is all that they changed, which stands in where no command tag tells.
        """
        effects, catalog = ran[0].effects, self._context.catalog
        tags = [Ran.of(effects, execution.claim) for execution in ran]
        targets = [catalog.relations.get(oid) for oid, _ in effects.writes]
        # A trigger or a rule can store a row elsewhere, and leave it out of the tag.
        may_divert = any(table is None or table.kind == "v" or catalog.triggers_may_skip(table) for table in targets)
        is_told = all(tag.is_exact and tag.command == effects.command.lower() != "select" for tag in tags)
        copied = sum(tag.rows for tag in tags) if is_told and not may_divert else changed
        thresholds, budgets = (Counter(dict.fromkeys(limits, copied)) for limits in effects.copying or ((), ()))
        for limit, rows in thresholds.items():
            if (total := tally.copied.get(limit, 0) + rows) > limit.amount:
                message = f"the transaction would copy {total} rows out of a table, over the read threshold of {limit}"
                return rolled_back("threshold.select", message, "Copy fewer rows, or query the table itself.")
        try:
            self._accounts.spend(budgets, self._clock())
        except Refusal as spent:  # without its facts, since replay cannot work it out from the delta
            return Refusal(spent.rule, f"rolled back: a copy counts as a read, and {spent}", spent.hint, OVER_LIMIT)
        tally.add_copied(thresholds)
        return None

    def give_back(self, charges: Mapping[Limit, int]) -> None:
        self._accounts.give_back(charges)

    def most_rows(self, operation: str, lineage: Names, *, by_budgets: bool = True) -> int | None:
        """The most rows of a table that anything could excuse. None if nothing bounds them."""
        agent = self._context.agent
        # What a person approves takes no budget.
        most = most_rows(agent, operation, lineage, by_budgets=by_budgets and not agent.review.is_on)
        return None if most is None else most + self.granted(operation)

    def granted(self, operation: str) -> int:
        """The rows that the session's token allows."""
        try:
            offered = self._context.settings.token
            allowance = self._grants.token(offered).allowance if offered else {}
        except Refusal:
            allowance = {}
        return sum(operations.get(operation, 0) for operations in allowance.values())
