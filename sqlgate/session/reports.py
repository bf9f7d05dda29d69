"""The server's errors and notices, as the agent should see them. Each is a dict of its fields by their codes."""

import re
from typing import Final

from sqlgate.admission import calls, row_guards
from sqlgate.admission.narrowing import overtaken
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.permit import Statement
from sqlgate.admission.privacy.stored_masks import STORED_A_MASK
from sqlgate.admission.privacy.value_checks import written_back
from sqlgate.admission.privacy.writes import OUTSIDE_FILTER
from sqlgate.admission.returning import OLD_ROW
from sqlgate.admission.verdict import Quoting
from sqlgate.errors import Refusal
from sqlgate.session.execution import Execution
from sqlgate.sql.facts import Name

Fields = dict[bytes, bytes]
TEXT_FIELDS: Final = (b"M", b"D", b"H", b"W", b"q")
"""Message, detail, hint, context and internal query: those that can quote data."""
REDACTED_IN_COPY: Final = b"sqlgate: redacted text"
_UNDEFINED_COLUMN: Final = b"42703"
_UNDEFINED_FUNCTION: Final = b"42883"
_STORED_A_MASK: Final = re.compile(STORED_A_MASK.encode() + rb"((?:[0-9a-f]{2}){1,200})").search
# Too long, out of range, a bad date, division by zero, a bad argument or input; and names that a cast looked up.
_QUOTE_THE_VALUE: Final = (
    b"22001",
    b"22003",
    b"22007",
    b"22012",
    b"22023",
    b"22P02",
    b"3F000",
    b"42602",
    b"42704",
    b"42P01",
)
_A_VALUE: Final = re.compile(rb'(?s)".*"|(?<![\w(,])\d[\w.+-]*')
_ABOUT_A_PARAMETER: Final = re.compile(rb"(unnamed portal|portal \".*\") parameter \$\d+( = '\.\.\.')?")


def characters(sql: bytes, position: int) -> int:
    return len(sql[:position].decode("utf-8", "replace"))


def as_refusal(execution: Execution, fields: Fields) -> Refusal | None:
    """An error that the gate itself caused, in order to refuse."""
    message = fields.get(b"M", b"")
    # An agent can make stored data look like a marker. So a refusal quotes only what the statement itself holds.
    sent = b"".join(each.sent() for each in (execution.statement, execution.named) if each and b"sqlgate: " in message)
    if execution.timed_out and fields.get(b"C") == b"57014":
        text = f"canceling statement due to statement timeout, which its risk of {execution.risk} has shortened"
        return Refusal("timeout", text, "Narrow the statement.", "57014")
    if execution.effects.checked and OUTSIDE_FILTER.encode() in message:
        return outside_filter(execution)
    if execution.effects.writes and (stored := _STORED_A_MASK(message)) and stored[0] in sent:
        return written_back(bytes.fromhex(stored[1].decode()).decode(errors="replace"))
    if REDACTED_IN_COPY in message and execution.statement.admission.not_in_copy:
        return written_back("a column of this COPY").naming(execution.effects.tables)
    if execution.effects.needs_write and (refusal := row_guards.refusal_for(message, sent)):
        return refusal
    if fields.get(b"C") == _UNDEFINED_COLUMN and execution.effects.returning and OLD_ROW.encode() in message:
        return overtaken()  # the gate named the primary key, which has just changed
    if fields.get(b"C") == _UNDEFINED_FUNCTION:
        # A call that was kept from a denied overload, and fits no other, was a call of that one.
        for qualified, function in execution.statement.admission.shadowed.items():
            if f"{qualified}(".encode() in message:
                return calls.denied(function, ", and no other of that name fits these arguments")
    return None


def outside_filter(execution: Execution) -> Refusal:
    message = "permission denied: the new row does not satisfy the row filter"
    return Refusal("row_filter", message, "Write only rows that you could also read.").naming(_written(execution))


def _written(execution: Execution) -> list[str]:
    """Of the tables that it names: one under a view may be hidden."""
    effects, relations = execution.effects, execution.statement.stamp.judge.catalog.relations
    written = {relations[oid].full_name for oid, _ in effects.writes if oid in relations}
    return [name for name in effects.tables if name in written]


def may_quote_secrets(fields: Fields, quoting: Quoting, permissions: Permissions, codec: str) -> bool:
    """`quoting` is what gate 1 foresaw. A constraint's error also names its table, however it was reached."""
    context = fields.get(b"W", b"")
    if (b"P" in fields and not context) or _ABOUT_A_PARAMETER.fullmatch(context):
        return False  # it quotes what the agent sent
    if b"s" in fields and b"t" in fields:
        relation = permissions.catalog.relation(Name(*(fields[c].decode(codec, "replace") for c in (b"s", b"t"))))
        if relation is None or "select" not in permissions.on(relation):
            return True
        if relation.oid in permissions.guards:
            return True
        if not context:
            return quoting is Quoting.ANY
    return quoting is Quoting.ANY or (quoting is Quoting.BY_POSTGRES and fields.get(b"R") != b"exec_stmt_raise")


def without_values(fields: Fields) -> Fields:
    """A constraint quotes the row in DETAIL. A trigger, which leaves a CONTEXT, can quote it anywhere."""
    if not fields.get(b"W", b"COPY").startswith(b"COPY"):
        why = b"a trigger or a function reported something that sqlgate withholds, as it may quote private values"
        return with_only(fields, why)
    sqlstate = fields.get(b"C", b"")
    if sqlstate[:2] in (b"23", b"44"):
        return {code: value for code, value in fields.items() if code != b"D"}
    if sqlstate in _QUOTE_THE_VALUE:  # from a CHECK, a generated column or a view
        kept = {code: value for code, value in fields.items() if code not in (b"D", b"H")}
        return kept | {
            b"M": _A_VALUE.sub(lambda found: b'"..."' if b'"' in found[0] else b"...", fields.get(b"M", b""))
        }
    if sqlstate[:2] == b"22":
        return with_only(fields, b"a value was not valid; sqlgate withholds the error's text, as it may be private")
    return fields


def cut_short(fields: Fields) -> Fields:
    """Of a report whose later fields were lost. They would have told where it came from, so it could be any code's."""
    return fields | {b"W": b"sqlgate has cut this report short"}


def with_only(fields: Fields, message: bytes) -> Fields:
    """Keeps the SQLSTATE and the names that a driver acts on, and none of the text."""
    return {code: value for code, value in fields.items() if code not in (*TEXT_FIELDS[1:], b"p")} | {b"M": message}


def located(fields: Fields, statement: Statement | None) -> Fields:
    """With the position in the agent's own text, or none."""
    if not (position := int(fields.get(b"P", 0))):
        return fields
    if statement is None or statement.is_stored:
        return {code: value for code, value in fields.items() if code != b"P"}
    if statement.admission.rewrite:
        offset = len(statement.sent().decode("utf-8", "replace")[: position - 1].encode())
        position = characters(statement.sql, statement.original_position(offset)) + 1
    return fields | {b"P": b"%d" % max(position + statement.offset, 1)}
