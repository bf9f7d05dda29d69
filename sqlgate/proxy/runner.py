"""Runs one admitted statement, whichever protocol brought it."""

import time
from itertools import islice
from typing import Final

from sqlgate.admission import settings
from sqlgate.admission.verdict import Admission, Effects
from sqlgate.proxy.backend import Backend
from sqlgate.proxy.batch import Batch
from sqlgate.proxy.context import Context
from sqlgate.proxy.control import ENDINGS, SAVEPOINTS, Control
from sqlgate.proxy.copying import copy_in
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.names import Names, check_room
from sqlgate.proxy.preflight import Preflight
from sqlgate.proxy.screen import tainted
from sqlgate.proxy.statement import DESCRIBED, QUERIED, Execution, Expected, Statement
from sqlgate.proxy.transactions import Transactions
from sqlgate.sql.facts import Kind
from sqlgate.trust.history import AgentHistory
from sqlgate.trust.requests import too_risky
from sqlgate.wire import messages
from sqlgate.wire.framing import Inbox
from sqlgate.wire.messages import EXECUTE

# These run none of the database's code and take no snapshot, so SET TRANSACTION may still follow.
INERT: Final = frozenset(
    {*ENDINGS, *SAVEPOINTS, Kind.BEGIN, Kind.EMPTY, Kind.SET, Kind.SHOW, Kind.LOCK, Kind.UNLISTEN}
    | {Kind.DISCARD_ALL, Kind.SET_CONSTRAINTS}
)
_ALWAYS_POSSIBLE: Final = frozenset({*ENDINGS, Kind.ROLLBACK_TO, Kind.EMPTY})


class Runner:
    def __init__(
        self,
        inbox: Inbox,
        batch: Batch,
        backend: Backend,
        context: Context,
        journal: Journal,
        names: Names,
        transactions: Transactions,
        preflight: Preflight,
        conduct: AgentHistory,
    ) -> None:
        self._inbox, self._backend, self._context = inbox, backend, context
        self._journal, self._names, self._transactions = journal, names, transactions
        self._preflight, self._conduct = preflight, conduct
        self._batch, self._control = batch, Control(backend, context, journal, names, transactions)

    async def catch_up(self) -> None:
        self._batch.in_flight = False
        await self._transactions.catch_up()

    def admitted(self, statement: Statement) -> Admission:
        """Raises the statement's refusal, if it has one."""
        self._batch.statement = statement
        if statement.admission.refusal:
            raise statement.admission.refusal
        if name := statement.admission.target or statement.admission.executes:
            self._names.check_sql_name(name)
        if self._backend.replies.screen.scanner:
            self._backend.replies.screen.check_input(statement.sql)
        return statement.admission

    async def run(self, statement: Statement, request: bytes, ends: bytes, last: bool = False) -> None:
        """`request` is the Query or the Execute that runs it; `last`, that it ends a Query."""
        admission, transactions = statement.admission, self._transactions
        effects, result = admission.effects, statement
        if not admission.plain:
            await self.catch_up()
            effects, result = await self._names.resolve(statement)
            if admission.kind is Kind.SET_CONSTRAINTS and not (transactions.block and transactions.block.tally.started):
                effects = Effects()  # no trigger can be waiting, and measuring would take a snapshot
        screen = self._backend.replies.screen
        if screen.tainted and (effects.writes or admission.kind is Kind.DDL):
            raise tainted()
        statement.risk = risk = self._conduct.assess(admission, effects, screen.saw_injection)
        if self._context.has_conditions and admission.kind not in _ALWAYS_POSSIBLE:
            self._preflight.check_moment(effects)
        if too_risky(risk, self._context.agent) is None:
            if not admission.familiar:
                self._conduct.learn(admission, effects)
        elif not effects.needs_measurement:
            await self.catch_up()
            await self._preflight.hold_read(statement, risk)
        block = transactions.block
        if block is None:
            if effects.needs_measurement or (
                effects.needs_write and (self._context.may_write or admission.read_only is False)
            ):
                block = transactions.open()
        elif block.held and not block.can_also_hold(effects):
            await self.catch_up()
        execution = Execution(statement, effects, result, time.monotonic(), risk)
        expected = Expected(ends, True, execution=execution, hides_rows=effects.hides_rows)
        if effects.hides_rows and ends is not QUERIED:
            request = request[:-4] + bytes(4)  # a row limit would suspend the portal on rows that nobody sees
        if block and (admission.kind not in INERT or effects.needs_measurement):
            transactions.touch(held=effects.needs_measurement)
        if effects.sweeps or effects.destroys or self._context.agent.max_cost:
            await self._look_before(statement, effects)
        if admission.plain:
            self.send(execution, request, expected, last)
        else:
            self._enrol(execution, request, expected, last)
            await self._run_alone(execution, request, expected)

    def send(self, execution: Execution, request: bytes, expected: Expected, last: bool = False) -> None:
        """For a plain statement that has passed all that comes before running it."""
        self._enrol(execution, request, expected, last)
        execution.unnamed, score = self._names.statements.get(b""), execution.risk.score
        if score and expected.ends is not QUERIED and self._context.agent.timeout_at(score):
            request = messages.FLUSH_MESSAGE + request + messages.FLUSH_MESSAGE  # so that it can be timed
        self._backend.forward(request, expected)
        self._batch.in_flight = True

    def _enrol(self, execution: Execution, request: bytes, expected: Expected, last: bool) -> None:
        replies = self._backend.replies
        if block := self._transactions.block:
            self._transactions.enrol(execution)
            if last and not block.by_agent:
                replies.completes_on_commit = execution
        if replies.screen.reads_results and expected.ends is not QUERIED:
            # The agent need not ask for a portal's column types, but scanning needs them.
            self._backend.forward(messages.message(messages.DESCRIBE, b"P" + request[5:-4]), Expected(DESCRIBED))

    async def look_ahead(self, statement: Statement) -> None:
        """Parse and Bind already lock the table, so a sweep that is about to run is probed before them."""
        sweep, runs = statement.admission.effects.sweeps, any(m[0] == EXECUTE for m in islice(self._inbox, 4))
        if sweep and runs and sweep != self._batch.probed and not self._transactions.has_failed:
            await self.catch_up()
            await self._preflight.check_sweep(*sweep)
            self._batch.probed = sweep

    async def _look_before(self, statement: Statement, effects: Effects) -> None:
        transactions, most = self._transactions, self._context.agent.max_cost
        plans = most and not (statement.admission.only_plans or statement.rows or statement.admission.kind in INERT)
        if transactions.has_failed or not (plans or effects.sweeps or effects.destroys):
            return
        await self.catch_up()
        if most and plans:
            await self._preflight.check_cost(statement, most)
        if effects.sweeps and effects.sweeps != self._batch.probed:
            await self._preflight.check_sweep(*effects.sweeps)
        self._batch.probed = None
        if effects.destroys and transactions.block:
            await transactions.measurer.count_doomed(transactions.block.tally, effects)
        transactions.touch(held=effects.needs_measurement)

    async def _run_alone(self, execution: Execution, request: bytes, expected: Expected) -> None:
        """For a statement that changes the session: nothing goes behind it until its reply is in."""
        backend, block = self._backend, self._transactions.block
        admission = execution.statement.admission
        kind = admission.kind
        for name, value, _ in admission.settings:
            if name == settings.TOKEN and value:
                self._transactions.committer.decider.token(value)
            elif name == settings.DRY_RUN:
                self._context.dry_run_is_local = "local" in admission.options and (
                    self._context.dry_run_is_local or not self._context.dry_run
                )
        if execution.effects.changes_settings:
            self._context.settings_changed()
        if await self._control.run(execution, request, expected):
            return
        if block and not (block.by_agent or self._batch.is_implicit_block):
            self._control.as_outside_block(admission)
        if kind in (Kind.PREPARE, Kind.DECLARE):
            check_room(self._names.statements if kind is Kind.PREPARE else self._names.portals, execution.statement)
        execution.statement.has_run = True
        backend.forward(request, expected)
        if kind is Kind.COPY_IN:
            await copy_in(execution, self._inbox, backend, self._journal, block.proposal if block else None)
        elif admission.read_only is not None:
            self._control.follow_mode(execution.statement)
        if execution.held and expected.ends is QUERIED and kind is not Kind.DECLARE:
            self._batch.in_flight = True  # its measurement can share a trip with the commit
            return
        await self.catch_up()
        self._names.note(execution.statement)
        if kind is Kind.DISCARD_ALL or (kind is Kind.DEALLOCATE and admission.target is None):
            backend.prepared.clear()
        if kind in (Kind.DISCARD, Kind.DISCARD_ALL) and self._context.catalog.has_temporary:
            self._context.catalog_changed()
            self._transactions.measurer.counters_are_zero = False
