"""The two commonest requests, each in one step: a known read, and the next row of an `executemany`.

They use the same verdicts, meters and records as any other. They skip only the session's bookkeeping
for what cannot happen to them, and leave anything else to the session.
"""

import time
from typing import Final

from sqlgate.proxy.backend import MOST_UNSENT, Backend
from sqlgate.proxy.block import MOST_HELD_EXECUTIONS
from sqlgate.proxy.context import Context
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.names import Names
from sqlgate.proxy.replies import Replies
from sqlgate.proxy.statement import EXECUTED, QUERIED, Execution, Expected, Statement
from sqlgate.proxy.transactions import Transactions
from sqlgate.trust.conduct import Conduct
from sqlgate.trust.requests import too_risky
from sqlgate.wire import messages
from sqlgate.wire.framing import Inbox
from sqlgate.wire.messages import BIND, HEADER, PARSE, QUERY, SYNC_MESSAGE

_header: Final = HEADER.unpack_from
_DESCRIBE: Final = messages.message(messages.DESCRIBE, b"P\0")
# What follows the Bind of the unnamed portal: an Execute of all rows or, from asyncpg, of one.
_ENDINGS: Final = frozenset(
    describe + messages.message(messages.EXECUTE, b"\0\0\0\0" + rows) + SYNC_MESSAGE
    for describe in (b"", _DESCRIBE)
    for rows in (b"\0", b"\1")
)
_LONGEST_ENDING: Final = max(map(len, _ENDINGS))


class Shortcut:
    def __init__(
        self, gate: Gate, context: Context, replies: Replies, names: Names, transactions: Transactions, conduct: Conduct
    ) -> None:
        self._gate, self._context, self._replies = gate, context, replies
        self._names, self._transactions, self._conduct = names, transactions, conduct

    def take(self, data: bytes) -> bytes | None:
        """For a whole request that finds the session at rest: what to send, or None if it is no known read."""
        context, gate, now = self._context, self._gate, time.monotonic()
        if now > gate.next_poll:
            gate.poll()
        block = self._transactions.block
        if context.epoch != gate.epoch or context.has_conditions or not 7 <= len(data) <= context.largest_routine:
            return None
        screen = self._replies.screen
        if block and (block.tally.needs_baseline or self._replies.status != b"T"):
            return None
        kind, length = _header(data)
        prepared = None
        if kind == QUERY:
            sql = data[5:-1]
            if length + 1 != len(data) or data[-1] or 0 in sql or not (context.is_utf8 or sql.isascii()):
                return None
            if not ((admission := context.judge.known(sql)) and admission.is_routine):
                return None
            statement = Statement(sql, admission, context.judge)
            if admission.rewrite:
                data = messages.query(context.encode(admission.rewrite.apply(sql)))
        elif found := self._extended(data, kind, length + 1):
            statement, prepared, data = found
            admission = statement.admission
        else:
            return None
        effects, names = admission.effects, self._names
        risk = self._conduct.assess(admission, effects, screen.saw_injection)
        if risk.score and too_risky(risk, context.agent):
            return None
        if kind == QUERY:
            names.forget_unnamed()
        elif prepared:
            names.statements[b""] = prepared
        statement.admitted = time.monotonic() - now
        execution = Execution(statement, effects, statement, now, risk, unnamed=names.statements.get(b""))
        if block:
            self._transactions.touch()
            self._transactions.enrol(execution)
            if kind != QUERY:
                names.portals[b""] = statement
        expected = Expected(QUERIED, True, execution=execution)
        if kind != QUERY:
            expected.undo = self._forget_both if prepared else self._forget_portal
            expected.undo_once_parsed = self._forget_portal
        self._replies.expected.append(expected)
        return data

    def _forget_both(self) -> None:
        """A Parse or a Bind that fails early leaves the server with the unnamed one that it had before."""
        self._names.forget_unnamed()

    def _forget_portal(self) -> None:
        self._names.portals.pop(b"", None)

    def repeat(self, inbox: Inbox, backend: Backend, bind: bytes, execute: bytes) -> None:
        """After a write's Execute: sends on the Binds and Executes that differ from its own only in values."""
        block, context, screen = self._transactions.block, self._context, self._replies.screen
        if not (block and block.held and bind) or block.proposal or context.has_conditions or screen.scanner:
            return
        last = block.held[-1]
        portal, effects, admission = last.statement, last.effects, last.statement.admission
        unjudged = admission.bound_settings or admission.bound_relations or effects.reads_catalog
        if unjudged or not admission.plain or effects.hides_rows or effects.sweeps or bind[5] or execute[5]:
            return
        if self._names.portals.get(b"") is not portal or context.epoch != self._gate.epoch:
            return
        names, now = bind[5 : len(bind) - len(portal.bound)], time.monotonic()
        values_at = 5 + len(names)
        if (
            (prepared := self._names.statements.get(names[1:-1])) is None
            or prepared.admission is not admission
            or prepared.sql is not portal.sql
        ):
            return
        flush = messages.FLUSH_MESSAGE if context.agent.timeout_at(last.risk.score) else b""
        for _ in range(min(MOST_UNSENT, MOST_HELD_EXECUTIONS - len(block.held))):
            count = 3 if len(inbox) > 2 and inbox[1] == _DESCRIBE else 2
            if (
                len(inbox) < count
                or inbox[count - 1] != execute
                or inbox[0][0] != BIND
                or not inbox[0].startswith(names, 5)
            ):
                break
            bind = inbox.popleft()
            portal = Statement(portal.sql, admission, portal.judge, portal.types, bind[values_at:])
            execution = Execution(
                portal,
                effects,
                portal,
                now,
                last.risk,
                transaction=block.number,
                pending=True,
                held=True,
                unnamed=last.unnamed,
            )
            block.held_weight += len(bind)
            block.held.append(execution)
            block.executions += 1
            request = bind + inbox.popleft() + (inbox.popleft() if count == 3 else b"")
            backend.send(request + flush, Expected(EXECUTED, True, execution=execution))
        self._names.portals[b""] = portal

    def _extended(self, data: bytes, kind: int, end: int) -> tuple[Statement, Statement | None, bytes] | None:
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
        if kind != BIND or not start + 6 < end < len(data) <= end + _LONGEST_ENDING or data[end:] not in _ENDINGS:
            return None
        name, terminated, bound = data[start + 6 : end].partition(b"\0")
        if data[start + 5] or not terminated or (prepared and name) or not name.isascii():
            return None
        statement = prepared or statements.get(name)
        if not (statement and statement.judge is judge and statement.admission.is_routine):
            return None
        if self._replies.screen.reads_results and not data.startswith(_DESCRIBE, end):
            return None  # scanning needs the columns
        if prepared and prepared.admission.rewrite:
            data = messages.parse(b"", context.encode(prepared.sent()), types) + data[start:]
        return Statement(statement.sql, statement.admission, judge, statement.types, bound), prepared, data
