"""Splits a tool's SQL into statements that can share one transaction."""

from sqlgate.errors import Refusal
from sqlgate.mcp.connection import ToolError
from sqlgate.sql import grammar

_BEGINS = ({"kind": "TRANS_STMT_BEGIN"}, {"kind": "TRANS_STMT_START"})
_COMMIT = {"kind": "TRANS_STMT_COMMIT"}
_SAVEPOINTS = ("TRANS_STMT_SAVEPOINT", "TRANS_STMT_RELEASE", "TRANS_STMT_ROLLBACK_TO")


def statements(sql: str, *, read_only: bool) -> list[str]:
    """Refuses what would end the call's transaction or make it writable. The gate judges all else."""
    if "\0" in sql:  # the parser would stop there, and drop the rest
        raise ToolError("Nothing ran: SQL cannot contain a NUL character.")
    text = sql.removeprefix("\ufeff").encode()
    try:
        parsed = grammar.parse(text)
    except Refusal:
        return [sql]  # the gate refuses and records it, in Postgres's own words
    if parsed and _control(parsed[-1]) == _COMMIT:
        parsed = parsed[1:-1] if _control(parsed[0]) in _BEGINS else parsed[:-1]
    if not parsed:
        raise ToolError("Nothing ran: `sql` holds no statement.")
    for each in parsed:
        _check(each, read_only)
    return [text[slice(*grammar.span(each, text))].decode().strip() for each in parsed]


def _control(statement: grammar.Node) -> grammar.Node:
    return {key: value for key, value in statement["stmt"].get("TransactionStmt", {}).items() if key != "location"}


def _check(statement: grammar.Node, read_only: bool) -> None:
    node, control = statement["stmt"], _control(statement)
    if control and control["kind"] not in _SAVEPOINTS:
        raise ToolError(
            "Nothing ran: each call is one transaction, so leave out BEGIN, COMMIT and ROLLBACK. "
            "To try a change without keeping it, use execute with dry_run."
        )
    if "CopyStmt" in node:
        raise ToolError("Nothing ran: COPY has no stream to use here. Use SELECT or INSERT.")
    if read_only and node.get("VariableSetStmt", {}).get("name", "").lower() in (
        "transaction",
        "transaction_read_only",
    ):
        raise ToolError("Nothing ran: query is read-only, and its transaction's mode is fixed. To write, use execute.")
