"""The `query` and `execute` tools: run a script in one transaction, and tell the model how it ended."""

from typing import Any, Final

import asyncpg

from sqlgate.errors import HELD
from sqlgate.mcp import script
from sqlgate.mcp.connection import ConnectionLost, GateClient, TextConnection, ToolError
from sqlgate.mcp.rendering import MAX_ANSWER, Result, notice_lines, one_line, quoted, result_lines, within
from sqlgate.sql.grammar import quote_text

DEFAULT_ROWS: Final = 100
_MAX_ERROR: Final = 2_000  # characters of each field
_READ_ONLY_TRANSACTION: Final = "25006"
_UNKNOWN_NAMES: Final = ("42P01", "42703")


async def query(gate: GateClient, sql: str, max_rows: int) -> str:
    """The transaction is read-only, cannot be left or made writable, and is never committed."""
    statements, results, notices = script.statements(sql, read_only=True), list[Result](), list[str]()
    try:
        async with gate.transaction("BEGIN READ ONLY", notices) as connection:
            for statement in statements:
                results.append(await _run(connection, statement, max_rows + 1))
    except ConnectionLost as lost:
        raise ToolError(f"{one_line(str(lost))}\nTry again.") from None
    except asyncpg.PostgresError as error:
        lines = _failure(error, statements, len(results), "query")
        if error.sqlstate == _READ_ONLY_TRANSACTION:
            lines.append("query cannot write. Use execute.")
        raise ToolError("\n".join(lines)) from None
    return "\n".join([*_answers(results, max_rows), *notice_lines(notices)])


async def execute(gate: GateClient, sql: str, reason: str, dry_run: bool) -> str:
    statements, results, notices = script.statements(sql, read_only=False), list[Result](), list[str]()
    reason = quote_text(reason.replace("\0", ""))
    is_committing = False
    try:
        async with gate.transaction(f"BEGIN; SET LOCAL sqlgate.reason = {reason}", notices) as connection:
            for statement in statements:
                if not (results and _is_plain_write(results[-1])):
                    dry_run = await _settle_dry_run(connection, dry_run)
                results.append(await _run(connection, statement, None))
            dry_run = await _settle_dry_run(connection, dry_run)
            is_committing = True
            await connection.execute("COMMIT")
    except ConnectionLost as lost:
        is_unknown = is_committing and not dry_run
        outcome = "It may have committed: check with query before you send it again."
        raise ToolError(f"{one_line(str(lost))}\n{outcome if is_unknown else 'Nothing changed. Try again.'}") from None
    except asyncpg.PostgresError as error:
        raise ToolError(
            "\n".join([*_failure(error, statements, len(results), "execute"), "Nothing changed."])
        ) from None
    told = notice_lines(_without_interim_verdicts(notices) if dry_run else notices)
    return "\n".join(
        [*_answers(results, DEFAULT_ROWS), *told, "Dry run: nothing changed." if dry_run else "Committed."]
    )


async def _settle_dry_run(connection: TextConnection, dry_run: bool) -> bool:
    """The script or the URL can set it too. Once it is on it is kept on, so that the call's last line is true."""
    if dry_run or await connection.value("SELECT pg_catalog.current_setting('sqlgate.dry_run')::bool") == "t":
        await connection.execute("SET LOCAL sqlgate.dry_run = on")
        return True
    return False


def _is_plain_write(result: Result) -> bool:
    """The gate lets no such statement change a setting."""
    return (result.status or "").startswith(("INSERT", "UPDATE", "DELETE", "MERGE"))


def _without_interim_verdicts(notices: list[str]) -> list[str]:
    """The gate reports after each statement and at the end. Its last verdict goes first, where nothing cuts it."""
    verdict, lines = list[str](), list[str]()
    for notice in notices:
        first, *rows = notice.split("\n")
        if first.startswith("dry run, will be rolled back"):
            lines += [row for row in rows if not row.startswith("more rows of ")]
        elif first.startswith("dry run, rolled back"):
            verdict, lines = [first], lines + rows
        else:
            lines.append(notice)
    return verdict + lines


async def _run(connection: TextConnection, sql: str, most: int | None) -> Result:
    """With `most`, later rows are never fetched, and so spend no budget. A write must run to its end."""
    if connection.get_settings().client_encoding != "UTF8":  # asyncpg would go on sending UTF-8
        raise ToolError("Nothing changed: client_encoding must stay UTF8.")
    statement = await connection.prepare(sql, name="")
    if statement.get_parameters():
        raise ToolError("Nothing changed: parameters such as $1 have no values here. Write constants in their place.")
    columns = statement.get_attributes()
    names, types = [each.name for each in columns], [each.type.oid for each in columns]
    if most and columns:
        return Result(None, names, types, await (await statement.cursor()).fetch(most))
    rows = await statement.fetch()
    return Result(statement.get_statusmsg(), names, types, rows)


def _answers(results: list[Result], max_rows: int) -> list[str]:
    room = MAX_ANSWER // max(1, sum(bool(result.names) for result in results))
    answers = ["\n".join(result_lines(result, max_rows, room)) for result in results]
    if len(answers) == 1:
        return answers
    numbered = [f"-- statement {number}\n{answer}" for number, answer in enumerate(answers, 1)]
    return within(numbered, 2 * MAX_ANSWER, "statements, which ran too")


def error_line(error: Any) -> str:
    return f"ERROR {error.sqlstate}: {one_line(error.message or '', _MAX_ERROR)}"


def _failure(error: Any, statements: list[str], done: int, tool: str) -> list[str]:
    lines = [error_line(error)]
    for label, text in (("DETAIL", error.detail), ("HINT", error.hint)):
        if text and text not in error.message:  # the gate ends its message with its hint
            lines.append(f"{label}: {one_line(text, _MAX_ERROR)}")
    if done < len(statements):
        if len(statements) > 1:
            lines.append(f"In statement {done + 1} of {len(statements)}.")
        if near := error.position and statements[done][int(error.position) - 1 :][:40]:
            lines.append(f"At: {quoted(near)}")
    if error.sqlstate == HELD and error.message.startswith("held for review"):
        lines.append(
            f"After approval, call {tool} with the same sql. Do not split or reword it to avoid review. "
            "The schema tool, with no search, shows the request's status."
        )
    elif error.sqlstate in _UNKNOWN_NAMES or "no such table in your policy" in error.message:
        lines.append("The schema tool finds the names that you can use. A table may need its schema's name before it.")
    return lines
