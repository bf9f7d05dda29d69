"""The commonest requests, each in one step: a known read or write, and a bare BEGIN or COMMIT.

They use the same verdicts, meters and records as any other. They skip only the session's bookkeeping
for what cannot happen to them, and leave anything else to the session.
"""

import time
from typing import Final

from sqlgate.admission.verdict import Routine
from sqlgate.proxy.backend import Backend
from sqlgate.proxy.context import Context
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.names import Names, assign
from sqlgate.proxy.runner import Runner
from sqlgate.proxy.statement import BOUND, DESCRIBED, EXECUTED, PARSED, QUERIED, Execution, Expected, Statement
from sqlgate.proxy.transactions import Transactions
from sqlgate.trust.history import AgentHistory
from sqlgate.trust.requests import too_risky
from sqlgate.wire import messages
from sqlgate.wire.messages import BIND, DESCRIBE_UNNAMED, HEADER, PARSE, QUERY, SYNC_MESSAGE

_header: Final = HEADER.unpack_from
# What follows the Bind of the unnamed portal: an Execute of all rows or, from asyncpg, of one.
_EXECUTES: Final = {
    describe + (execute := messages.message(messages.EXECUTE, b"\0\0\0\0" + rows)) + SYNC_MESSAGE: execute
    for describe in (b"", DESCRIBE_UNNAMED)
    for rows in (b"\0", b"\1")
}
_LONGEST_ENDING: Final = max(map(len, _EXECUTES))
_BEGIN_WRITING: Final = messages.query(b"BEGIN READ WRITE")
_READ, _WRITE, _BEGIN, _COMMIT = Routine

# A portal; the unnamed statement, if it came with one; and the request's Parse, its Bind, and the rest.
Bound = tuple[Statement, Statement | None, bytes, bytes, bytes]


class Shortcut:
    def __init__(
        self,
        gate: Gate,
        context: Context,
        backend: Backend,
        names: Names,
        transactions: Transactions,
        runner: Runner,
        conduct: AgentHistory,
    ) -> None:
        self._gate, self._context, self._backend, self._replies = gate, context, backend, backend.replies
        self._names, self._transactions, self._runner, self._conduct = names, transactions, runner, conduct

    def take(self, data: bytes) -> Routine | None:
        """Starts a whole request that finds the session at rest, if it is routine.

        A read or a BEGIN then needs only its replies. For the others, the session must go on from their Sync.
        """
        context, gate, now = self._context, self._gate, time.monotonic()
        if now > gate.next_poll:
            context.poll()
        if context.epoch != gate.epoch or context.has_conditions or not 7 <= len(data) <= context.largest_routine:
            return None
        block, replies = self._transactions.block, self._replies
        if block and (block.tally.needs_baseline or replies.status != b"T"):
            return None
        kind, length = _header(data)
        bound = None
        if kind == QUERY:
            sql = data[5:-1]
            if length + 1 != len(data) or data[-1] or 0 in sql or not (context.is_utf8 or sql.isascii()):
                return None
            if not (admission := context.judge.known(sql)):
                return None
            statement = Statement(sql, admission, context.judge)
        elif bound := self._extended(data, kind, length + 1):
            statement = bound[0]
            admission = statement.admission
        else:
            return None
        if (routine := admission.routine) is None:
            return None
        effects = admission.effects
        risk = self._conduct.assess(admission, effects, replies.screen.saw_injection)
        statement.admitted = time.monotonic() - now
        execution = Execution(statement, effects, statement, now, risk)
        if routine is _READ:
            if risk.score and too_risky(risk, context.agent):
                return None
            self._read(execution, bound, data)
        elif routine is _WRITE:
            # A write that waits for a person is sent again, from messages that only the session keeps.
            if replies.screen.tainted or context.agent.review.wait:
                return None
            self._write(execution, bound, data)
        elif bound or risk.score:
            return None
        elif routine is _BEGIN and not block:
            self._begin(execution, data)
        elif routine is _COMMIT and block:
            self._names.forget_unnamed()
            self._transactions.enrol(execution)
            block.commit = execution
        else:
            return None
        return routine

    def _query(self, statement: Statement, data: bytes) -> bytes:
        self._names.forget_unnamed()
        return messages.query(self._context.encode(statement.sent())) if statement.admission.rewrite else data

    def _read(self, execution: Execution, bound: Bound | None, data: bytes) -> None:
        names, expected = self._names, Expected(QUERIED, True, execution=execution)
        if bound:
            _, prepared, parse, bind, rest = bound
            if prepared:
                names.statements[b""], data = prepared, parse + bind + rest
            execution.unnamed = names.statements.get(b"")
            expected.undo = names.forget_unnamed if prepared else names.forget_portal
            expected.undo_once_parsed = names.forget_portal
        else:
            data = self._query(execution.statement, data)
        if self._transactions.block:
            self._transactions.touch()
            self._transactions.enrol(execution)
            if bound:
                names.portals[b""] = execution.statement
        self._replies.expected.append(expected)
        self._backend.out.append(data)

    def _write(self, execution: Execution, bound: Bound | None, data: bytes) -> None:
        transactions, backend, names = self._transactions, self._backend, self._names
        if not transactions.block:
            transactions.open()
        transactions.touch(held=True)
        if not bound:
            expected = Expected(QUERIED, True, execution=execution)
            self._runner.send(execution, self._query(execution.statement, data), expected, last=True)
            return
        portal, prepared, parse, bind, rest = bound
        if prepared:
            backend.forward(parse, Expected(PARSED, True, prepared, assign(names.statements, b"", prepared)))
        backend.forward(bind, Expected(BOUND, True, portal, assign(names.portals, b"", portal)))
        if rest.startswith(DESCRIBE_UNNAMED):
            backend.forward(DESCRIBE_UNNAMED, Expected(DESCRIBED, True, portal))
        self._runner.send(execution, _EXECUTES[rest], Expected(EXECUTED, True, execution=execution))

    def _begin(self, execution: Execution, data: bytes) -> None:
        block = self._transactions.track_in_default_mode(by_agent=True)
        execution.transaction = block.number
        self._names.forget_unnamed()
        self._backend.forward(_BEGIN_WRITING if block.writable else data, Expected(QUERIED, True, execution=execution))

    def _extended(self, data: bytes, kind: int, end: int) -> Bound | None:
        """Perhaps a Parse of the unnamed statement; then Bind, perhaps Describe, Execute and Sync."""
        context, statements = self._context, self._names.statements
        judge, start, prepared = context.judge, 0, None
        if kind == PARSE and 6 < end <= len(data) - 5 and not data[5]:
            sql, terminated, types = data[6:end].partition(b"\0")
            admission = judge.known(sql) if terminated and (context.is_utf8 or sql.isascii()) else None
            if admission is None or not judge.has_only_built_in(types):
                return None
            prepared = Statement(sql, admission, judge, b"" if types == b"\0\0" else types)
            start, (kind, length) = end, _header(data, end)
            end += length + 1
        if kind != BIND or not start + 6 < end < len(data) <= end + _LONGEST_ENDING:
            return None
        (name, terminated, bound), rest = data[start + 6 : end].partition(b"\0"), data[end:]
        if rest not in _EXECUTES or data[start + 5] or not terminated or (prepared and name) or not name.isascii():
            return None
        statement = prepared or statements.get(name)
        if not (statement and statement.judge is judge and statement.admission.routine):
            return None
        if self._replies.screen.reads_results and not rest.startswith(DESCRIBE_UNNAMED):
            return None  # scanning needs the columns
        parse = data[:start]
        if prepared and prepared.admission.rewrite:
            parse = messages.parse(b"", context.encode(prepared.sent()), types)
        portal = Statement(statement.sql, statement.admission, judge, statement.types, bound, stored=statement.stored)
        return portal, prepared, parse, data[start:end], rest
