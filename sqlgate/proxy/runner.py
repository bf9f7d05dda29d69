"""Runs one admitted statement, whichever protocol brought it."""

import time
from itertools import islice
from typing import Final

from msgspec.structs import replace

from sqlgate.errors import Refusal
from sqlgate.policy import settings
from sqlgate.policy.admission import Admission, Effects
from sqlgate.policy.judge import planned_only
from sqlgate.policy.privacy.guard import unsafe
from sqlgate.proxy.backend import Backend
from sqlgate.proxy.context import Context
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.names import Names, check_room
from sqlgate.proxy.preflight import Preflight
from sqlgate.proxy.screen import tainted
from sqlgate.proxy.statement import DESCRIBED, QUERIED, Execution, Expected, Statement
from sqlgate.proxy.transactions import MOST_HELD_EXECUTIONS, Block, Transactions
from sqlgate.proxy.waiting import Failed, pause
from sqlgate.sql.facts import Kind
from sqlgate.trust.conduct import Conduct
from sqlgate.trust.requests import too_risky
from sqlgate.wire import messages
from sqlgate.wire.framing import Inbox
from sqlgate.wire.messages import COPY_DATA, COPY_DONE, COPY_FAIL, EXECUTE, FLUSH, SYNC, ProtocolViolation

_ENDINGS: Final = frozenset({Kind.COMMIT, Kind.ROLLBACK})
_SAVEPOINTS: Final = {
    Kind.SAVEPOINT: "SAVEPOINT",
    Kind.RELEASE: "RELEASE SAVEPOINT",
    Kind.ROLLBACK_TO: "ROLLBACK TO SAVEPOINT",
}
# These run none of the database's code and take no snapshot, so SET TRANSACTION may still follow.
INERT: Final = frozenset(
    {*_ENDINGS, *_SAVEPOINTS, Kind.BEGIN, Kind.EMPTY, Kind.SET, Kind.SHOW, Kind.LOCK, Kind.UNLISTEN}
    | {Kind.DISCARD_ALL, Kind.SET_CONSTRAINTS}
)
_ALWAYS_POSSIBLE: Final = frozenset({*_ENDINGS, Kind.ROLLBACK_TO, Kind.EMPTY})
_ALREADY_IN_TRANSACTION: Final = b"25001"
_NO_TRANSACTION: Final = "25P01"


class Runner:
    def __init__(
        self,
        inbox: Inbox,
        backend: Backend,
        context: Context,
        journal: Journal,
        names: Names,
        transactions: Transactions,
        preflight: Preflight,
        conduct: Conduct,
    ) -> None:
        self._inbox, self._backend, self._context = inbox, backend, context
        self._journal, self._names, self._transactions = journal, names, transactions
        self._preflight, self._conduct = preflight, conduct
        self.probed: tuple[int, str] | None = None
        self.in_implicit_block = False
        """As Postgres has for the statements of one Query and, from 18, for a pipeline."""
        self.in_flight = False
        """Plain statements have been sent and not waited for."""

    async def catch_up(self) -> None:
        self.in_flight = False
        await self._transactions.catch_up()

    async def run(self, statement: Statement, request: bytes, ends: bytes, last: bool = False) -> None:
        """`request` is the Query or the Execute that runs it; `last`, that it ends a Query."""
        admission, transactions = statement.admission, self._transactions
        effects, result = admission.effects, statement
        if not admission.plain:
            await self.catch_up()
            effects, result = await self._resolve(statement)
        screen = self._backend.replies.screen
        if screen.tainted and (effects.writes or admission.kind is Kind.DDL):
            raise tainted()
        statement.risk = risk = self._conduct.assess(admission, effects, screen.saw_injection)
        if self._context.has_conditions and admission.kind not in _ALWAYS_POSSIBLE:
            self._preflight.check_moment(effects)
        if too_risky(risk, self._context.agent) is None:
            if not admission.familiar:
                self._conduct.learn(admission, effects)
        elif not effects.held:
            await self.catch_up()
            await self._preflight.hold_read(statement, risk)
        block = transactions.block
        if block is None:
            if effects.held or (
                effects.needs_write and (self._context.may_write or admission.read_only is False)
            ):
                block = transactions.open()
        elif block.held and not self._joins(block.held, effects):
            await self.catch_up()
        execution = Execution(statement, effects, result, time.monotonic(), risk)
        expected = Expected(ends, True, execution=execution, hides_rows=effects.hides_rows)
        if effects.hides_rows and ends is not QUERIED:
            request = request[:-4] + bytes(4)  # a row limit would suspend the portal on rows that nobody sees
        if block and (admission.kind not in INERT or effects.held):
            transactions.touch(held=effects.held)
        if effects.sweeps or effects.destroys or self._context.agent.max_cost:
            await self._look_before(statement, effects)
        if block:
            transactions.enrol(execution)
            if last and not block.by_agent:
                self._backend.replies.completes_on_commit = execution
        if screen.reads_results and ends is not QUERIED:
            # The agent need not ask for a portal's column types, but scanning needs them.
            self._backend.forward(
                messages.message(messages.DESCRIBE, b"P" + request[5:-4]), Expected(DESCRIBED)
            )
        if admission.plain:
            execution.unnamed = self._names.statements.get(b"")
            self._backend.forward(request, expected)
            self.in_flight = True
        else:
            await self._run_alone(execution, request, expected)

    async def look_ahead(self, statement: Statement) -> None:
        """Parse and Bind already lock the table, so a sweep that is about to run is probed before them."""
        sweep, runs = statement.admission.effects.sweeps, any(m[0] == EXECUTE for m in islice(self._inbox, 4))
        if sweep and runs and sweep != self.probed and not self._transactions.has_failed:
            await self.catch_up()
            await self._preflight.check_sweep(*sweep)
            self.probed = sweep

    async def _look_before(self, statement: Statement, effects: Effects) -> None:
        transactions, most = self._transactions, self._context.agent.max_cost
        plans = most and not (
            statement.admission.only_plans or statement.rows or statement.admission.kind in INERT
        )
        if transactions.has_failed or not (plans or effects.sweeps or effects.destroys):
            return
        await self.catch_up()
        if most and plans:
            await self._preflight.check_cost(statement, most)
        if effects.sweeps and effects.sweeps != self.probed:
            await self._preflight.check_sweep(*effects.sweeps)
        self.probed = None
        if effects.destroys and transactions.block:
            await transactions.measurer.count_doomed(transactions.block.tally, effects)
        transactions.touch(held=effects.held)

    @staticmethod
    def _joins(held: list[Execution], effects: Effects) -> bool:
        """Whether one measurement can serve these statements and the next."""
        last = held[-1].effects
        alike = last is effects or not (last.overcounts or effects.overcounts)
        return effects.held and alike and len(held) < MOST_HELD_EXECUTIONS

    async def _resolve(self, statement: Statement) -> tuple[Effects, Statement]:
        """EXECUTE and FETCH run what they name, judged under today's policy."""
        admission = statement.admission
        effects = admission.effects
        if admission.kind is Kind.SET_CONSTRAINTS:
            block = self._transactions.block
            return effects if block and block.tally.started else Effects(), statement
        if admission.executes is not None:
            target = statement.runs = statement.runs or self._names.statement(admission.executes.encode())
            await self.rejudge(target, self._context.judge.search_path)
            if target.admission.bound_settings or not _is_query(target, Kind.QUERY):
                raise Refusal(
                    "statement", "EXECUTE can run only a prepared query", "Send the statement itself."
                )
            effects = effects.running(target.admission.effects)
            if effects.fenced and admission.explains:
                raise unsafe("EXPLAIN EXECUTE on a filtered table", "Use EXPLAIN on the query itself.")
            return planned_only(effects) if admission.only_plans else effects, statement
        if admission.kind is Kind.FETCH:
            cursor = statement.runs = statement.runs or self.portal((admission.target or "").encode())
            await self.rejudge(cursor, cursor.judge.search_path)
            if not _is_query(cursor, Kind.DECLARE):
                raise Refusal("statement", "FETCH and MOVE can name only a query's portal", "Use Execute.")
            return cursor.admission.effects, cursor
        return effects, statement

    def portal(self, key: bytes) -> Statement:
        """One that the agent did not open is a cursor that a function returned, or does not exist."""
        if key not in self._names.portals:
            if not key:  # executing what a failed Query left there can crash the server
                raise Refusal("name.unknown", 'portal "" does not exist', sqlstate="34000")
            check_room(self._names.portals)
            judge = self._context.judge
            self._names.portals[key] = Statement(b"", judge.unknown_cursor(), judge)
        return self._names.portals[key]

    async def rejudge(self, statement: Statement, search_path: str) -> None:
        """For one that the server already holds, and so cannot be rewritten."""
        judge = self._context.judge_for(search_path)
        if statement.judge is judge:
            return
        if not statement.sql and statement.admission.kind is Kind.QUERY:
            statement.admission, statement.judge = judge.unknown_cursor(), judge
            return
        current = await self._context.judged(statement.sql, search_path)
        if refusal := current.admission.refusal:
            raise refusal
        if current.sent() != statement.sent() and not current.admission.effects.reads_catalog:
            message = "the policy or the schema has changed since this statement was prepared"
            raise Refusal("stale", message, "Prepare or open it again.", "0A000")
        statement.admission = (statement.stored and current.admission.stored) or current.admission
        statement.judge = current.judge

    async def _run_alone(self, execution: Execution, request: bytes, expected: Expected) -> None:
        """For a statement that changes the session: nothing goes behind it until its reply is in."""
        backend, block = self._backend, self._transactions.block
        admission = execution.statement.admission
        kind = admission.kind
        for name, value, _ in admission.settings:
            if name == settings.TOKEN and value:
                self._transactions.decider.token(value)
            elif name == settings.DRY_RUN:
                self._context.dry_run_is_local = "local" in admission.options and (
                    self._context.dry_run_is_local or not self._context.dry_run
                )
        if execution.effects.changes_settings:
            self._context.settings_changed()
        if kind is Kind.BEGIN:
            await self._begin(execution, request, expected)
        elif kind in _ENDINGS and block:
            await self._end(block, execution, request, expected)
        elif kind in _SAVEPOINTS and block:
            await self._savepoint(block, execution, request, expected)
        elif kind is Kind.COMMIT:
            self._transactions.commit_outside_block(execution, "chain" in admission.options)
            await backend.succeed()
        else:
            if block and not (block.by_agent or self.in_implicit_block):
                self._as_outside_block(admission)
            if kind in (Kind.PREPARE, Kind.DECLARE):
                check_room(self._names.statements if kind is Kind.PREPARE else self._names.portals)
            backend.forward(request, expected)
            if kind is Kind.COPY_IN:
                await self._copy_in(execution, expected.ends)
            elif admission.read_only is not None:
                self._follow_mode(execution.statement)
            if execution.held and expected.ends is QUERIED and kind is not Kind.DECLARE:
                self.in_flight = True  # its measurement can share a trip with the commit
                return
            await self.catch_up()
            self._note(execution.statement)

    def _as_outside_block(self, admission: Admission) -> None:
        """The gate's own block must not let through what needs one of the agent's."""
        if admission.kind is Kind.LOCK:
            raise _needs_block("LOCK TABLE")
        if admission.kind is Kind.DECLARE and "hold" not in admission.options:
            raise _needs_block("DECLARE CURSOR")
        for word in admission.options & {"local", "transaction", "constraints"}:
            self._warn(_needs_block(f"SET {word.upper()}").message)

    def _warn(self, message: str) -> None:
        self._backend.replies.emit(messages.error(_NO_TRANSACTION, message, severity="WARNING"))

    def _follow_mode(self, statement: Statement) -> None:
        admission = statement.admission
        if "session" in admission.options:
            wish = "on" if admission.read_only else "off"
            self._backend.run_once(f"SET {settings.WISHED_READ_ONLY} = {wish}".encode())
        elif block := self._transactions.block:
            self._transactions.set_mode(block, admission.read_only)

    def _note(self, statement: Statement) -> None:
        """What a statement that succeeded did to the session's names."""
        kind, names = statement.admission.kind, self._names
        key = None if statement.admission.target is None else statement.admission.target.encode()
        if key and kind in (Kind.PREPARE, Kind.DECLARE):
            stored = replace(statement, rows=0, size=0, offset=0, stored=kind is Kind.PREPARE)
            stored.admission = statement.admission.stored or statement.admission
            (names.statements if kind is Kind.PREPARE else names.portals)[key] = stored
        elif key and kind in (Kind.DEALLOCATE, Kind.CLOSE):
            (names.statements if kind is Kind.DEALLOCATE else names.portals).pop(key, None)
        else:
            if kind in (Kind.DEALLOCATE, Kind.DISCARD_ALL):
                names.statements = {name: kept for name, kept in names.statements.items() if not name}
                self._backend.prepared.clear()
            if kind in (Kind.CLOSE, Kind.DISCARD_ALL):
                names.portals = {name: kept for name, kept in names.portals.items() if kept is statement}
            if kind in (Kind.DISCARD, Kind.DISCARD_ALL) and self._context.catalog.has_temporary:
                self._context.catalog_changed()
                self._transactions.measurer.counters_are_zero = False

    async def _begin(self, execution: Execution, request: bytes, expected: Expected) -> None:
        transactions = self._transactions
        block, read_only = transactions.block, execution.statement.admission.read_only
        is_new = block is None
        block = block or transactions.track(by_agent=False)
        if not (is_new or block.by_agent):
            execution.quiet = _ALREADY_IN_TRANSACTION
        execution.transaction = block.number
        self._backend.forward(request, expected)
        if is_new or read_only is not None:
            transactions.set_mode(block, read_only)
        await self._backend.succeed()
        block.by_agent = True

    async def _end(self, block: Block, execution: Execution, request: bytes, expected: Expected) -> None:
        transactions, admission = self._transactions, execution.statement.admission
        chain = "chain" in admission.options
        if not block.by_agent:
            if chain:
                raise _needs_block(f"{admission.kind.name} AND CHAIN")
            self._warn("there is no transaction in progress")
        if transactions.has_failed and not block.savepoints:
            block.read_only = self._context.wishes_read_only  # the failure has undone the mode
        if admission.kind is Kind.COMMIT and not transactions.has_failed:
            await transactions.commit(block, execution, chain=chain)
        else:
            execution.pending = block.asked_to_write
            self._backend.forward(request, expected)  # the server was given a COMMIT as a ROLLBACK
            await self._backend.succeed()
            transactions.ended(block, "rolled_back" if block.asked_to_write else "read")
        if chain:
            # The new transaction inherits the old one's seal, or the mode that it began in.
            chained = transactions.track(by_agent=True, writable=block.writable)
            transactions.set_mode(chained, block.read_only, as_asked=False)
            await self._backend.succeed()

    async def _savepoint(
        self, block: Block, execution: Execution, request: bytes, expected: Expected
    ) -> None:
        transactions, admission = self._transactions, execution.statement.admission
        if not block.by_agent:
            raise _needs_block(_SAVEPOINTS[admission.kind])
        if admission.kind is Kind.SAVEPOINT:
            await transactions.catch_up(exactly=True)
        self._backend.forward(request, expected)
        await self._backend.succeed()
        note = {Kind.SAVEPOINT: transactions.saved, Kind.RELEASE: transactions.released}
        note.get(admission.kind, transactions.went_back)(block, admission.target or "")

    async def _copy_in(self, execution: Execution, ends: bytes) -> None:
        """While it copies, the server ignores Sync and Flush and takes nothing else, so nothing is injected."""
        backend, replies = self._backend, self._backend.replies
        if ends is not QUERIED:
            backend.out.append(messages.FLUSH_MESSAGE)
        while not (replies.copying or replies.failed):
            await pause()
        while not replies.failed:
            if not self._inbox:
                await pause()
                continue
            whole = self._inbox.popleft()
            if whole[0] == COPY_DATA:
                self._journal.copied(execution, whole[5:])
                if (block := self._transactions.block) and block.proposal:
                    block.proposal.digest.update(whole[5:])
                backend.out.append(whole)
            elif whole[0] in (COPY_DONE, COPY_FAIL):
                backend.out.append(whole)
                replies.copying = False
                return
            elif whole[0] not in (SYNC, FLUSH):
                raise ProtocolViolation("unexpected message during COPY FROM STDIN")
        raise Failed


def _is_query(statement: Statement, stored_by: Kind) -> bool:
    return statement.admission.kind in (Kind.QUERY, stored_by) and statement.admission.executes is None


def _needs_block(command: str) -> Refusal:
    return Refusal("syntax", f"{command} can only be used in transaction blocks", sqlstate=_NO_TRANSACTION)
