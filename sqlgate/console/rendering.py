"""Templates in which every value stays visible text."""

import re
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from msgspec import json

from sqlgate.policy.units import format_duration
from sqlgate.rows.showing import ShownRow, line
from sqlgate.sql.abridging import abridged
from sqlgate.text import RIGHT_TO_LEFT, visible

LONGEST = 2000
_RIGHT_TO_LEFT_RUN = re.compile(f"([{RIGHT_TO_LEFT}](?:[{RIGHT_TO_LEFT} 0-9\u200c-\u200f]*[{RIGHT_TO_LEFT}])?)")
_ESCAPED_LINE_BREAK = re.compile(r"(\\\\)|(?:\\r)?\\n")


def _visible(value: object) -> object:
    """A carriage return alone stays spelt out, since it ends a comment for Postgres and not for the eye."""
    return value if isinstance(value, Markup) else visible(str(value).replace("\r\n", "\n"), keep="\n\t")


def _in_order(text: str) -> Markup:
    """Isolates right-to-left words, or the browser would swap two such values round the comma between them."""
    pieces = _RIGHT_TO_LEFT_RUN.split(str(_visible(text)))
    return Markup().join(Markup("<bdi>{}</bdi>").format(piece) if n % 2 else piece for n, piece in enumerate(pieces))


def clip(text: str, most: int = LONGEST) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def _amount(value: float, quantity: str = "") -> str:
    if quantity != "bytes":
        return f"{value:,}"
    for unit in ("B", "kB", "MB", "GB"):
        if value < 1024:
            return f"{value:.4g} {unit}"
        value = round(value / 1024, 1)
    return f"{value:,} TB"


def _clock(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"


def _row_line(row: ShownRow, is_whole: bool) -> str:
    return line(row, None) if is_whole else line(row)


def _with_line_breaks(row_line: str) -> str:
    """Each row has a box of its own, so a line break in a value cannot pass for another row."""
    return _ESCAPED_LINE_BREAK.sub(lambda found: found[1] or "\n", row_line)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.encode(value).decode()


templates = Environment(
    loader=PackageLoader("sqlgate.console"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters.update(
    clip=clip,
    amount=_amount,
    clock=_clock,
    duration=format_duration,
    text=_text,
    row_line=_row_line,
    with_line_breaks=_with_line_breaks,
    in_order=_in_order,
    abridged=abridged,
)
