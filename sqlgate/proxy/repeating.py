"""The rows of an `executemany` after its first: the same write, with other values."""

import time
from itertools import islice

from sqlgate.admission.verdict import Routine
from sqlgate.proxy.backend import Backend
from sqlgate.proxy.batch import Batch
from sqlgate.proxy.block import MAX_HELD_EXECUTIONS, Block
from sqlgate.proxy.context import Context
from sqlgate.proxy.names import Names
from sqlgate.proxy.statement import EXECUTED, Execution, Expected, Statement
from sqlgate.wire.framing import Inbox, fields
from sqlgate.wire.messages import BIND, DESCRIBE_UNNAMED, FLUSH_MESSAGE

_MAX_AT_ONCE = 200  # rows; then the server starts on them, and other sessions get a turn


def repeat(block: Block, inbox: Inbox, batch: Batch, backend: Backend, context: Context, names: Names) -> None:
    """After a write's Execute: sends on the Binds and Executes that differ from its own only in values."""
    replies, execute = backend.replies, batch.message
    if not (block.held and batch.bind) or block.proposal or context.has_conditions or replies.screen.scanner:
        return
    last = block.held[-1]
    portal, effects, admission = last.statement, last.effects, last.statement.admission
    if admission.routine is not Routine.WRITE:
        return
    portal_name, name, _ = fields(batch.bind, 2)
    if portal_name or execute[5] or names.portals.get(b"") is not portal or replies.skipping:
        return
    # Whatever is bound under this name runs under the first row's verdict, though each Bind resolves names anew.
    prepared, both_names = names.statements.get(name), b"\0%b\0" % name
    if prepared is None or prepared.admission is not admission or prepared.sql is not portal.sql:
        return
    if prepared.judge is not context.judge or portal.judge is not context.judge:
        return
    values_at = 5 + len(both_names)
    sql, judge, types, risk, now = portal.sql, portal.judge, portal.types, last.risk, time.monotonic()
    flush = FLUSH_MESSAGE if context.agent.timeout_at(risk.score) else b""
    # Each row is a Bind, perhaps a Describe, and an Execute, in the manner of the first.
    ending = [DESCRIBE_UNNAMED, execute] if inbox[1] == DESCRIBE_UNNAMED else [execute]
    size, room = len(ending) + 1, min(_MAX_AT_ONCE, MAX_HELD_EXECUTIONS - len(block.held))
    coming = list(islice(inbox, room * size))
    binds, hold, expect = [], block.held.append, replies.expected.append
    for at in range(0, len(coming), size):
        bind = coming[at]
        if bind[0] != BIND or bind[5:values_at] != both_names or coming[at + 1 : at + size] != ending:
            break
        binds.append(bind)
        portal = Statement(sql, admission, judge, types, bind[values_at:])
        execution = Execution(portal, effects, portal, now, risk, last.unnamed, block.number, True, True)
        hold(execution)
        expect(Expected(EXECUTED, True, None, None, None, execution, True))
    for _ in range(len(binds) * size):
        inbox.popleft()
    tail = b"".join(ending) + flush
    backend.out += [bind + tail for bind in binds]
    block.held_weight += sum(map(len, binds))
    block.executions += len(binds)
    if binds:
        names.portals[b""] = batch.statement = portal
        portal.stored, batch.bind = prepared.stored, binds[-1]
