"""The fast paths. Each recognises a common request in one step, and leaves anything else to the session.

They skip only the parsing of messages one by one: each statement gets its permit from `authorize`, and goes
through `Upstream`. Asking for a permit can wait for a shared store, so the policy may have changed afterwards.
"""

from itertools import islice
from typing import Final

from sqlgate.admission.permit import Permit, Stamp, Statement
from sqlgate.admission.verdict import Effects, Routine
from sqlgate.session.block import MAX_UNJUDGED
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.permits import Permits
from sqlgate.session.portal import Portal, Prepared
from sqlgate.session.quick_checks import QuickChecks
from sqlgate.session.runner import Runner
from sqlgate.session.states import EXPLICIT, IDLE
from sqlgate.session.upstream import WHOLE_ENDINGS
from sqlgate.wire.framing import fields
from sqlgate.wire.messages import ALL_ROWS, BIND, DESCRIBE_UNNAMED, HEADER, PARSE, PORTAL, QUERY

_header: Final = HEADER.unpack_from
_MAX_ROWS_AT_ONCE: Final = 200  # then the server starts on them, and other sessions get a turn
_READ, _WRITE, _BEGIN, _COMMIT = Routine


class Decoders(Stage):
    def __init__(self, parts: Parts, permits: Permits, runner: Runner, checks: QuickChecks) -> None:
        super().__init__(parts)
        self._permits, self._runner, self.checks = permits, runner, checks

    def whole_request(self, data: bytes) -> Routine | None:
        """Starts a request that finds the session at rest, if it is a known read or write, a BEGIN or a COMMIT.

        A read or a BEGIN then needs only its replies. For the others, the session must go on from their Sync.
        """
        context, transaction = self._context, self._transaction
        stamp = context.stamp
        if stamp is None or context.epoch != self._host.epoch or not 7 <= len(data) <= context.largest_routine:
            return None
        if (block := transaction.block) and (
            block.tally.needs_baseline or block.migration or transaction.state is not EXPLICIT
        ):
            return None
        kind, length = _header(data)
        if kind != QUERY:
            return self._extended(stamp, data, kind, length + 1)
        sql = data[5:-1]
        if length + 1 != len(data) or data[-1] or 0 in sql or not (stamp.codec == "utf-8" or sql.isascii()):
            return None
        admission = stamp.judge.known(sql)
        if admission is None or (routine := admission.routine) is None:
            return None
        if routine is not _READ and not self._can_take(routine, admission.effects):
            return None
        permit = self._permits.ask(Statement(sql, admission, stamp))
        if type(permit) is not Permit or context.epoch != self._host.epoch:
            return None
        if routine is _READ:
            self._upstream.run_whole_query(permit)
        else:
            self._query(routine, permit)
        return routine

    def _can_take(self, routine: Routine, effects: Effects) -> bool:
        if routine is _WRITE:
            if (block := self._transaction.block) and block.must_measure_before(effects):
                return False
            # A write that waits for a person is sent again, from messages that only the session keeps.
            return not self._context.agent.review.wait
        return self._transaction.state is (IDLE if routine is _BEGIN else EXPLICIT)

    def _query(self, routine: Routine, permit: Permit) -> None:
        upstream, block, portal = self._upstream, self._transaction.block, Portal(permit.statement)
        upstream.forget_unnamed()
        if routine is _BEGIN:
            upstream.run_whole_begin(permit)
        elif routine is _COMMIT and block:
            block.ask_to_commit(upstream.stand_in(permit, portal))
        else:
            if not block:
                upstream.wrap()
            self._runner.send(permit, portal, ALL_ROWS, ends_query=True)

    def _extended(self, stamp: Stamp, data: bytes, kind: int, end: int) -> Routine | None:
        """Perhaps a Parse of the unnamed statement; then Bind, perhaps Describe, Execute and Sync."""
        upstream, parsed = self._upstream, None
        if kind == PARSE and 6 < end <= len(data) - 5 and not data[5]:
            sql, terminated, types = data[6:end].partition(b"\0")
            admission = stamp.judge.known(sql) if terminated and (stamp.codec == "utf-8" or sql.isascii()) else None
            if admission is None or not types:
                return None
            parsed = Prepared(Statement(sql, admission, stamp, 0.0, b"" if types == b"\0\0" else types))
            data = data[end:]
            kind, length = _header(data)
            end = length + 1
        if kind != BIND or end <= 6 or (ending := WHOLE_ENDINGS.get(data[end:])) is None:
            return None
        name, terminated, bound = data[6:end].partition(b"\0")
        if data[5] or not terminated or (name and (parsed or not name.isascii())):
            return None
        prepared = parsed or upstream.find_prepared(name)
        if prepared is None or prepared.statement.stamp is not stamp:
            return None
        admission = prepared.statement.admission
        routine = admission.routine
        if not (routine is _READ or (routine is _WRITE and self._can_take(routine, admission.effects))):
            return None
        permit = self._permits.ask(prepared.bind(bound))
        if type(permit) is not Permit or self._context.epoch != self._host.epoch:
            return None
        if routine is _READ:
            upstream.run_whole_bind(permit, name, parsed, ending)
            return routine
        if not self._transaction.block:
            upstream.wrap()
        if parsed:
            upstream.parse(b"", parsed.statement, describe=False)
        portal = upstream.bind(b"", name, permit.statement)
        if ending.describes:
            upstream.describe(PORTAL, b"")
        self._runner.send(permit, portal, ending.row_limit, ends_query=False)
        return routine

    def more_rows(self, portal: Portal, execute: bytes) -> None:
        """After a write's Execute: takes the Binds and Executes that differ from its own only in their values."""
        context, inbox, block, own = self._context, self._inbox, self._transaction.block, portal.statement
        if own.admission.routine is not _WRITE or not (block and block.unjudged) or block.proposal:
            return
        if inbox[0][0] != BIND or context.scanner or context.agent.max_cost or not context.is_current:
            return
        portal_name, name, _ = fields(inbox[0], 2)
        prepared = None if portal_name else self._upstream.find_prepared(name)
        if prepared is None or prepared.statement.sql is not own.sql or prepared.statement.stamp is not context.stamp:
            return
        if prepared.statement.admission is not own.admission or not name.isascii():
            return
        # Each row is a Bind, perhaps a Describe, and an Execute, in the manner of the first.
        describes, both_names = inbox[1] == DESCRIBE_UNNAMED, b"\0%b\0" % name
        ending = [DESCRIBE_UNNAMED, execute] if describes else [execute]
        size, values_at = len(ending) + 1, 5 + len(both_names)
        coming = list(islice(inbox, min(_MAX_ROWS_AT_ONCE, MAX_UNJUDGED - len(block.unjudged)) * size))
        permits, ask = [], self._permits.ask
        for at in range(0, len(coming), size):
            bind = coming[at]
            if bind[0] != BIND or bind[5:values_at] != both_names or coming[at + 1 : at + size] != ending:
                break
            if type(permit := ask(prepared.bind(bind[values_at:]))) is not Permit:
                break
            permits.append(permit)
        if permits and context.is_current:
            self._upstream.run_rows(name, permits, describes=describes, row_limit=execute[6:])
            for _ in range(len(permits) * size):
                inbox.popleft()
