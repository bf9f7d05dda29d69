"""The server's errors and notices, as the agent should see them."""

import time
from typing import Final

from sqlgate.errors import Refusal
from sqlgate.policy import calls
from sqlgate.proxy.statement import Execution, Expected, Statement
from sqlgate.wire import messages

FREE_BYTES: Final = 1024
_UNDEFINED_FUNCTION: Final = b"42883"


def characters(sql: bytes, position: int) -> int:
    return len(sql[:position].decode("utf-8", "replace"))


def never_ran(statement: Statement) -> Execution:
    return Execution(statement, statement.admission.effects, statement, time.monotonic())


def as_refusal(statement: Statement, fields: dict[bytes, bytes]) -> Refusal | None:
    """A call that was kept from a denied overload, and fits no other, was a call of that one."""
    if fields.get(b"C") == _UNDEFINED_FUNCTION:
        for qualified, function in statement.admission.shadowed.items():
            if f"{qualified}(".encode() in fields.get(b"M", b""):
                return calls.denied(function, ", and no other of that name fits these arguments")
    return None


def error(head: Expected, fields: dict[bytes, bytes]) -> bytes:
    return messages.report(messages.ERROR, _in_agents_terms(head, fields))


def notice(head: Expected, whole: bytes) -> bytes | None:
    fields = messages.report_fields(whole)
    if head.execution and fields.get(b"C") == head.execution.quiet:
        return None
    return messages.report(messages.NOTICE, _in_agents_terms(head, fields))


def _in_agents_terms(head: Expected, fields: dict[bytes, bytes]) -> dict[bytes, bytes]:
    statement = head.execution.statement if head.execution else head.statement
    position = int(fields.pop(b"P", 0)) if statement is None else int(fields.get(b"P", 0))
    if statement and position:
        if rewrite := statement.admission.rewrite:
            offset = len(statement.sent().decode("utf-8", "replace")[: position - 1].encode())
            position = characters(statement.sql, rewrite.original_position(statement.sql, offset)) + 1
        fields[b"P"] = b"%d" % max(position + statement.offset, 1)
    return fields
