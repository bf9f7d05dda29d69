"""Finds the statements of a transaction that need a person, and either their approvals or a request for them."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from sqlgate.admission.authorize import too_risky
from sqlgate.admission.judge import LARGE, Judge
from sqlgate.admission.migrations.foresight import Foresight
from sqlgate.admission.migrations.model import LOCK_MODES, Concern, Made, Migration
from sqlgate.admission.migrations.weighing import Scales
from sqlgate.admission.permit import Statement
from sqlgate.admission.risk import NO_RISK
from sqlgate.admission.settings import DRY_RUN, boolean
from sqlgate.admission.verdict import Admission, Effects
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.delta import Delta, Table
from sqlgate.integrity.migrations.steps import Step, Steps, added
from sqlgate.integrity.verdicts import rolled_back, usage
from sqlgate.policy.migrations import Migrations
from sqlgate.rows.reading import Rows
from sqlgate.session.block import Block
from sqlgate.session.capturing import Capturer
from sqlgate.session.commands import AskWitness, GiveWay
from sqlgate.session.parts import Parts, Stage
from sqlgate.sql.facts import Kind
from sqlgate.sql.grammar import tokens_if_any
from sqlgate.sql.shape import without_comments
from sqlgate.trust import migration_words
from sqlgate.trust.migration_grants import Approvals, MigrationRequest, Part, Use, decided_just_now, key_of, key_of_step
from sqlgate.trust.proposal import shown_parameters

_NEW_FOR_SECONDS: Final = 3600
_MAX_FORESEEN: Final = 5000  # statements of a script
_MAX_CONTEXT: Final = 50  # statements that are shown though they need no approval
_MAX_LOCKS_SHOWN: Final = 50
_PRISMA: Final = " (before Prisma tries again, it needs `prisma migrate resolve --rolled-back NAME`)"
_LOCKS: Final = """SELECT relation::text, upper(regexp_replace(left(mode, -4), '(?<=.)([A-Z])', ' \\1', 'g'))
    FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'"""


class Later(NamedTuple):
    """A statement of the script that has not been reached."""

    sql: bytes
    judge: Judge
    admission: Admission | None
    """None if it is too long to judge twice, or cannot be judged yet."""
    made: Made
    follows_commit: bool

    @property
    def effects(self) -> Effects:
        return self.admission.effects if self.admission else Effects()

    @property
    def migration(self) -> Migration:
        return self.effects.migration or Migration()

    @property
    def key(self) -> str:
        return key_of(self.sql, self.judge, self.judge.search_path)

    @property
    def part(self) -> Part:
        return Part.unrun(self.key, self.sql, self.judge, self.effects)

    @property
    def may_need_person(self) -> bool:
        """Not a read, or an INSERT of values such as a tool's bookkeeping."""
        admission, migration = self.admission, self.migration
        if admission is None or admission.refusal:
            return admission is None or bool(admission.refusal and admission.refusal.is_mistake)
        return bool(migration.concerns or migration.changes_schema)

    @property
    def may_start_dry_run(self) -> bool:
        if self.admission is None or DRY_RUN not in self.admission.setting_names:
            return False
        return not any(each.name == DRY_RUN and not boolean(each.value) for each in self.admission.settings)


class _Ahead(NamedTuple):
    unapproved: list[Later]
    concerns: list[Concern]
    effects: list[Effects | None]
    """Of each statement that has not been reached. None if it cannot be judged yet."""


class MigrationHolds(Stage):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._capturer, self._grants = Capturer(parts), self._host.grants(self._journal.agent).migrations
        self._new_tables: dict[int, float] = {}
        """Those that this connection has made, and when."""
        self._lasting_path: dict[int, str] = {}
        """By its number, the search path that the transaction will leave, if SET LOCAL has hidden that."""

    @property
    def policy(self) -> Migrations:
        if policy := self._context.agent.migrations:
            return policy
        raise rolled_back("schema_change", "the policy no longer has `migrations`", "Ask the owner.")

    def scales(self, made: Made, judge: Judge | None = None) -> Scales:
        since = self._clock() - _NEW_FOR_SECONDS
        self._new_tables = {oid: at for oid, at in self._new_tables.items() if at > since}
        return Scales((judge or self._context.judge).permissions, self.policy, self._ask, made, self._new_tables)

    async def _ask(self, sql: str) -> Rows | None:
        return await (self._capturer.query(sql, ()) if self._transaction.block else AskWitness(sql, ()))

    def note_setting(self, admission: Admission) -> None:
        """Before it runs."""
        if "search_path" in admission.setting_names and admission.effects.changes_settings:
            is_local = admission.effects.sets_locally
            self._lasting_path = {self._transaction.number: self._path_after_commit()} if is_local else {}

    def _path_after_commit(self) -> str:
        path = self._context.judge.search_path
        return self._lasting_path.get(self._transaction.number, path) if self._transaction.block else path

    def approvals(self) -> Approvals:
        return self._grants.approvals(self._context.agent.review, self._context.identity or {})

    def is_approved(self, step: Step, steps: Steps) -> bool:
        """By its text. Each approval is good for one run."""
        if not (approvals := self.approvals()) or not (left := approvals.count(key := key_of_step(step), step)):
            return False
        return left > sum(each.is_approved and each.is_measured and key_of_step(each) == key for each in steps.all)

    def measured(self, block: Block, statement: Statement, before: Delta) -> None:
        """Until the commit, a migration may go past its thresholds, so that a person can be shown all of it."""
        steps = block.steps()
        if step := steps.current(statement):
            step.take_rows(before, block.tally.delta)
            steps.measured(step)
            self._new_tables |= {oid: self._clock() for oid in step.made if isinstance(oid, int)}
            rows = step.rows if self.may_go_past_limits(block, step) else {}
            block.tally.excuse(added(block.tally.delta.excused, step.free_rows, rows), step.free_rows)

    def may_go_past_limits(self, block: Block, step: Step) -> bool:
        """Not where each row could test a guess at a hidden value, even though it is rolled back."""
        if step.is_approved or block.is_dry_run or self._context.settings.dry_run or step.effects.quoting:
            return step.is_approved
        return block.steps().changes_schema or self._batch.script_changes_schema

    def would_hold(self, block: Block) -> Refusal | None:
        steps = [step for step in block.migration.all if not step.is_approved] if block.migration else []
        return migration_words.why_held(concerns) if (concerns := migration_words.concerns_of(steps)) else None

    async def at_commit(self, block: Block, judge: Callable[[], Refusal | None]) -> list[Use]:
        """The approvals to spend. Raises if some are missing. `judge` gives gate 2's refusal of the block as it is."""
        steps, tally, agent = block.steps(), block.tally, self._context.agent
        if agent.migrations != block.agent.migrations:
            raise rolled_back("schema_change", "`migrations` changed in the policy meanwhile", "Run it again.")
        await self._weigh_rewrites(steps)
        approvals = self.approvals()
        uses = {step: use for step in steps.all if not step.is_put_off and (use := approvals.take(step))}
        rest = [step for step in steps.all if step not in uses]
        if uses:
            block.lower_risk(max((step.risk for step in rest), key=lambda risk: risk.score, default=NO_RISK))
        asked = {step: None for step in rest if step.needs_person}
        tally.excuse(steps.excused((*uses, *asked)))
        refusal = judge()
        is_migration = steps.changes_schema or self._batch.script_changes_schema or uses or asked
        if is_migration or (refusal and refusal.sqlstate == HELD and _ends_in_bookkeeping(steps)):
            asked |= self._over_limits(block, [step for step in rest if step not in asked])
            refusal = judge()
        if refusal and refusal.sqlstate != HELD:
            raise refusal
        if (asked or self._batch.rest_of_script) and (hold := await self.request(steps, list(asked), approvals)):
            raise hold
        if asked:
            raise decided_just_now()
        return list(uses.values())

    async def _weigh_rewrites(self, steps: Steps) -> None:
        """Those that gate 1 did not foresee."""
        relations, scales = self._context.catalog.relations, self.scales(steps.made)
        for step in (step for step in steps.all if not step.concerns):
            for table in filter(None, map(relations.get, step.rewritten)):
                step.add_concerns(await scales.standing([Concern("blocking", "rewrite a large table", table.oid)]))

    def _over_limits(self, block: Block, steps: list[Step]) -> dict[Step, None]:
        """The largest, until the others pass by themselves. Their rows are excused."""
        agent, tally, found = self._context.agent, block.tally, dict[Step, None]()

        def ask_for(step: Step, words: str) -> None:
            found[step] = None
            step.add_concerns([Concern("destructive", words, may_run=True)])
            tally.excuse(added(tally.delta.excused, step.rows))

        for step in steps:
            if why := too_risky(step.risk, agent):
                ask_for(step, f"run a statement when {why.message}")
        for operation in ("delete", "update", "insert"):
            sizes = {step: sum(getattr(counts, operation) for counts in step.rows.values()) for step in steps}
            for step in sorted((step for step in steps if sizes[step]), key=lambda step: -sizes[step]):
                used = usage(tally.delta, agent, agent.thresholds).items()
                if not any(limit.quantity == operation and rows > limit.amount for limit, rows in used):
                    break
                if step not in found:
                    ask_for(step, f"{operation} more rows than its thresholds allow")
        return found

    async def foresee(self, *, until_commit: bool = False, with_current: bool = False) -> AsyncIterator[Later]:
        """The rest of the script, as far as it can be judged now."""
        block, current = self._transaction.block, self._batch.statement
        steps = block.migration if block and block.migration else Steps()
        foresight = Foresight(self._context.judge, self._path_after_commit(), steps.made)
        unrun, rest = [step.statement.sql for step in steps.all if step.is_put_off], self._batch.rest_of_script
        last = steps.all[-1] if steps.all else None
        is_step = last and (last.statement is current if last.is_measured else current and unrun[-1:] == [current.sql])
        if current and not is_step:
            # An approval binds the values of parameters, and a statement that is stopped has been given none.
            if with_current and not _has_parameters(current.sql):
                rest.insert(0, current.sql)
            else:
                unrun.append(current.sql)
        for index, sql in enumerate((*unrun, *rest[:_MAX_FORESEEN])):
            judge = foresight.judge
            admission = foresight.admit(sql) if len(sql) <= LARGE else None
            if index >= len(unrun):
                if until_commit and admission and admission.kind is Kind.COMMIT:
                    return
                yield Later(sql, judge, admission, foresight.made, foresight.has_ended_transaction)
            if admission:
                foresight.follow(sql, admission)
            await GiveWay()

    async def hold(self, steps: Steps, approvals: Approvals) -> Refusal:
        """Before the commit, for what may not run or go on unapproved. The current statement has not run."""
        asked = [step for step in steps.all if step.needs_person and (step.is_put_off or not approvals.take(step))]
        return await self.request(steps, asked, approvals, with_current=True) or decided_just_now()

    async def _look_ahead(self, approvals: Approvals, *, with_current: bool) -> _Ahead:
        seen, batch = Counter[str](), self._batch
        later, concerns, effects = ahead = _Ahead([], [], [])
        async for each in self.foresee(with_current=with_current):
            if each.may_start_dry_run:
                return _Ahead([], [], [])
            effects.append(each.admission.effects if each.admission and not each.admission.refusal else None)
            if each.may_need_person:
                seen[each.key] += 1
                if seen[each.key] > approvals.count(each.key):
                    later.append(each)
                    scales = self.scales(each.made, each.judge)
                    concerns += await scales.standing(each.migration.concerns)
                    # Once its rows could be counted, a hold would leave the migration half applied.
                    if each.follows_commit and not batch.has_committed and batch.script_changes_schema:
                        concerns += await scales.unbounded(each.migration.concerns)
        return ahead

    async def request(
        self, steps: Steps, asked: list[Step], approvals: Approvals, *, with_current: bool = False
    ) -> Refusal | None:
        """One request for these steps and the rest of their script. None if none of that needs a person."""
        later, concerns, ahead = await self._look_ahead(approvals, with_current=with_current)
        if not (told := migration_words.concerns_of(asked) + concerns):
            return None
        context, why = self._context, migration_words.why_held(told)
        if context.settings.dry_run:
            return Refusal(why.rule, f"a dry run cannot go on without a person, as {why.message}", why.hint, HELD)
        ahead += [step.effects for step in asked if step.is_put_off]
        pairs = [*((Part.of(step), step.effects) for step in asked), *((each.part, each.effects) for each in later)]
        parts = [await self._with_loss(part, effects, ahead) for part, effects in pairs]
        most = self.policy.large_table
        lines = [line for step in steps.all for line in migration_words.step_lines(step, most)]
        lines += migration_words.concern_lines(concerns)
        for part in (part for part in parts if part.losses is None):
            lines += migration_words.data_lines(part.lost or {}, most, "up to ")
        lines += await self._lock_lines(steps, later)
        unrun = len(later) + sum(step.is_put_off for step in asked)
        lines += [("not run", f"the last {unrun} of its statements, so what they reach is not measured")] * bool(unrun)
        if any(each.kind == "code" for each in told):  # the agent chooses it, and with it what the code's names mean
            lines.append(("search path", context.judge.search_path))
        needed = {*steps.all[:_MAX_CONTEXT], *asked}
        shown = [step for step in steps.all if step in needed]
        free = (step for step in shown if step not in asked and not step.is_approved)
        lines += migration_words.unbound_lines(_text(step.statement.sql) for step in free)
        request = MigrationRequest(
            parts,
            [*map(_shown, shown), *({"sql": _text(each.sql), "parameters": []} for each in later)],
            len(steps.all) + len(later),
            list(dict.fromkeys(lines)),
            context.identity or {},
            max((step.risk for step in asked), key=lambda risk: risk.score, default=NO_RISK),
        )
        rows = Delta(added(*(step.rows for step in asked))).by_name
        about = {"connection": self._journal.connection, **context.settings.notes}
        why = why.noting(_PRISMA) if context.catalog.named("_prisma_migrations") else why
        return self._grants.ask(request, rows, why, context.agent.review, about)

    async def _with_loss(self, part: Part, effects: Effects, unrun: Sequence[Effects | None]) -> Part:
        """If it has not run, it may destroy the rows that its tables have now, unless the script may add more."""
        if part.losses is not None or not effects.destroys or any(map(_may_write_anywhere, unrun)):
            return part
        catalog, lost = self._context.catalog, dict[str, Counter[str]]()
        written = (catalog.relations.get(oid) for each in unrun if each for oid, op in each.writes if op == "insert")
        unknown = {Table.of(table, catalog).shown_as for table in written if table}
        for each in effects.destroys:
            if each.operation != "insert" and (table := catalog.relations.get(each.oid)):
                name, size = Table.of(table, catalog).shown_as, await self.scales(set()).size(table)
                if size and not size.precision:
                    lost.setdefault(name, Counter())[each.operation] += size.rows
                else:
                    unknown.add(name)
        return replace(part, lost={name: dict(counts) for name, counts in lost.items() if name not in unknown})

    async def _lock_lines(self, steps: Steps, later: Sequence[Later]) -> list[tuple[str, str]]:
        """The locks that the transaction holds, and those that its other statements would take."""
        held = await self._ask(_LOCKS) if self._transaction.block else None
        locks = [(int(oid or 0), (mode or b"").decode()) for oid, mode in held or ()]
        locks += [lock for step in steps.all for lock in step.migration.locks]
        locks += [lock for each in later for lock in each.migration.locks]
        ordered = sorted((lock for lock in locks if lock[1] in LOCK_MODES), key=lambda lock: LOCK_MODES.index(lock[1]))
        scales, lines = self.scales(steps.made), []
        emptied = {name for step in steps.all for name, lost in step.lost_rows.items() if "delete" in lost}
        for oid, mode in sorted(dict(ordered).items())[:_MAX_LOCKS_SHOWN]:
            table = self._host.catalog.relations.get(oid)
            if table and table.kind in "rpm":
                now = self._context.catalog.relations.get(oid)
                size = await scales.size(now) if now and table.full_name not in emptied else None  # `data` tells it
                stops = "reads and writes" if mode == LOCK_MODES[-1] else "writes"
                lines.append(("lock", f"{mode} on {table.full_name}{f' ({size})' * bool(size)}, which stops {stops}"))
        return lines


def _may_write_anywhere(effects: Effects | None) -> bool:
    return effects is None or effects.calls_listed or bool(effects.migration and effects.migration.runs_code)


def _has_parameters(sql: bytes) -> bool:
    return any(token.name == "PARAM" for token in tokens_if_any(sql))


def _ends_in_bookkeeping(steps: Steps) -> bool:
    """A migration that changes only data still ends by writing one row, which differs each time."""
    return len(steps.all) > 1 and Delta(steps.all[-1].rows).total == 1


def _text(sql: bytes) -> str:
    return without_comments(sql).decode(errors="replace").strip()


def _shown(step: Step) -> dict[str, Any]:
    statement = step.statement
    sql = b"%b; %b" % (step.named.sql, statement.sql) if step.named else statement.sql
    parameters = shown_parameters(statement.bound, statement.described_types or statement.types)
    return {"sql": _text(sql), "parameters": parameters}
