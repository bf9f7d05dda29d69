"""Results as compact text for a model: a JSON array to a line, and remarks in parentheses.

Text from the database is always quoted or labelled, on one line, so it cannot pass for another row or a remark.
"""

import json
import re
from collections.abc import Sequence
from typing import Final, NamedTuple

MAX_ANSWER: Final = 20_000  # characters
_MIN_VALUE: Final = 200  # characters that a value keeps, however many values there are
_MAX_NOTICES: Final = 6_000  # characters
_BOOLEAN, _JSON_TYPES = 16, (114, 3802)
_NUMBER_TYPES: Final = (20, 21, 23, 26, 700, 701, 1700)
_JSON_NUMBER: Final = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?")
_JOINERS: Final = "\u200c\u200d"  # invisible, but part of Persian and of emoji


class Result(NamedTuple):
    status: str | None
    """The command tag, such as UPDATE 3."""
    names: Sequence[str]
    types: Sequence[int]
    rows: Sequence[Sequence[str | None]]


def one_line(text: str, most: int | None = None) -> str:
    """With line breaks and invisible characters as JSON escapes."""
    kept = text[:most]
    if not kept.isprintable():
        kept = "".join(c if c.isprintable() or c in _JOINERS else _escape(c) for c in kept)
    return kept + _cut_mark(text, most)


def quoted(text: str, most: int | None = None) -> str:
    return one_line(json.dumps(text[:most], ensure_ascii=False)) + _cut_mark(text, most)


def _escape(character: str) -> str:
    return json.dumps(character)[1:-1]


def _cut_mark(text: str, most: int | None) -> str:
    return f"…(cut: {len(text) - most} more characters)" if most is not None and len(text) > most else ""


def _value(text: str | None, type_oid: int, most: int) -> str:
    if text is None:
        return "null"
    if type_oid == _BOOLEAN:
        return "true" if text == "t" else "false"
    is_number = type_oid in _NUMBER_TYPES and _JSON_NUMBER.fullmatch(text)
    # A JSON scalar stays quoted, to tell its null from SQL's.
    is_document = type_oid in _JSON_TYPES and text.startswith(("{", "[")) and text.isprintable()
    return text if (is_number or is_document) and len(text) <= most else quoted(text, most)


def _row(values: Sequence[str | None], types: Sequence[int], most: int, room: int) -> str:
    while True:  # escapes, or very many columns, can make a row outgrow the whole answer
        line = f"[{','.join(_value(text, oid, most) for text, oid in zip(values, types, strict=True))}]"
        if len(line) <= room or most <= _MIN_VALUE // 4:
            return line
        most //= 2


def result_lines(result: Result, max_rows: int, room: int) -> list[str]:
    """Within about `room` characters, though always with the first row."""
    if not result.names:
        return [result.status or "(no columns)"]
    rows = result.rows[:max_rows]
    lines = [f"[{','.join(map(quoted, result.names))}]"]
    most = _longest_value(rows, room * 3 // 4)
    left = room - len(lines[0])
    for values in rows:
        line = _row(values, result.types, most, room)
        if (left := left - len(line) - 1) < 0 and len(lines) > 1:
            break
        lines.append(line)
    shown = len(lines) - 1
    remark = f"{shown} row{'s' * (shown != 1)}"
    if shown < len(result.rows) and result.status:
        remark = f"cut: the first {shown} of {len(result.rows)} rows"
    elif shown < len(result.rows):
        advice = "raise max_rows" if shown == max_rows else "select fewer columns"
        remark = f"cut: the first {remark}, and there are more. Aggregate, filter, page with OFFSET, or {advice}"
    if any(len(text or "") > most for values in rows[:shown] for text in values):
        remark += "; to read a cut value, select it alone or use substr"
    return [*lines, f"({remark})", *([result.status] if result.status else [])]


def _longest_value(rows: Sequence[Sequence[str | None]], room: int) -> int:
    """Short values are kept whole, and the long ones share the room that is left."""
    lengths = sorted((len(text or "") + 3 for values in rows for text in values), reverse=True)
    while lengths and lengths[-1] * len(lengths) <= room:
        room -= lengths.pop()
    return max(_MIN_VALUE, room // len(lengths)) if lengths else MAX_ANSWER


def notice_lines(notices: Sequence[str]) -> list[str]:
    lines = [f"notice: {one_line(line, 1000)}" for notice in notices for line in notice.split("\n")]
    return within(lines, _MAX_NOTICES, "lines of notices")


def within(items: Sequence[str], room: int, what: str) -> list[str]:
    """The first ones that fit, and then how many were left out."""
    for count, item in enumerate(items):
        if (room := room - len(item) - 2) < 0:
            return [*items[:count], f"(cut: {len(items) - count} more {what})"]
    return list(items)
