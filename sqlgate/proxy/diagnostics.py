"""The server's errors and notices, as the agent should see them."""

import re
import time
from typing import Final

from sqlgate.admission import calls
from sqlgate.admission.privacy.writes import OUTSIDE_FILTER
from sqlgate.errors import Refusal
from sqlgate.proxy.statement import Execution, Expected, Statement

FREE_BYTES: Final = 1024
_UNDEFINED_FUNCTION: Final = b"42883"


def characters(sql: bytes, position: int) -> int:
    return len(sql[:position].decode("utf-8", "replace"))


def never_ran(statement: Statement) -> Execution:
    return Execution(statement, statement.admission.effects, statement, time.monotonic())


def as_refusal(execution: Execution, fields: dict[bytes, bytes]) -> Refusal | None:
    """An error that the gate's own rewriting caused, in order to refuse."""
    message = fields.get(b"M", b"")
    if execution.timed_out and fields.get(b"C") == b"57014":
        text = f"canceling statement due to statement timeout, which its risk of {execution.risk} has shortened"
        return Refusal("timeout", text, "Narrow the statement.", "57014")
    if execution.effects.checked and OUTSIDE_FILTER.encode() in message:
        hint = "Write only rows that you could also read."
        return Refusal("row_filter", "permission denied: the new row does not satisfy the row filter", hint)
    if fields.get(b"C") == _UNDEFINED_FUNCTION:
        # A call that was kept from a denied overload, and fits no other, was a call of that one.
        for qualified, function in execution.statement.admission.shadowed.items():
            if f"{qualified}(".encode() in message:
                return calls.denied(function, ", and no other of that name fits these arguments")
    return None


def withhold_values(fields: dict[bytes, bytes]) -> None:
    """A constraint quotes the row in DETAIL. A trigger, which leaves a CONTEXT, can quote it anywhere."""
    if fields.get(b"C", b"")[:2] in (b"23", b"44"):
        fields.pop(b"D", None)
    elif fields.get(b"C", b"")[:2] == b"22" and b"P" not in fields:  # from a CHECK or a generated column
        fields[b"M"] = re.sub(rb'(?s)".*"', b'"..."', fields.get(b"M", b""))
        for code in (b"D", b"H"):
            fields.pop(code, None)
    if not fields.get(b"W", b"COPY").startswith(b"COPY"):
        for code in (b"D", b"H", b"W", b"q", b"p"):
            fields.pop(code, None)
        fields[b"M"] = (
            b"a trigger or a function reported something that sqlgate withholds, as it may quote private values"
        )


def locate(head: Expected, fields: dict[bytes, bytes]) -> None:
    """Makes an error's position point into the agent's own text."""
    statement = head.execution.statement if head.execution else head.statement
    position = int(fields.pop(b"P", 0)) if statement is None else int(fields.get(b"P", 0))
    if statement and position:
        if rewrite := statement.admission.rewrite:
            offset = len(statement.sent().decode("utf-8", "replace")[: position - 1].encode())
            position = characters(statement.sql, rewrite.original_position(statement.sql, offset)) + 1
        fields[b"P"] = b"%d" % max(position + statement.offset, 1)
