"""Templates in which every value stays visible text."""

from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from msgspec import json

from sqlgate.policy.units import format_duration
from sqlgate.rows.showing import ShownRow, line

_LONGEST = 2000


def _visible(value: object) -> object:
    """Spells out what could hide or reorder text in front of a reviewer: control and bidi characters."""
    if isinstance(value, Markup) or (text := str(value)).isprintable():
        return value
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def clip(text: str, most: int = _LONGEST) -> str:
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
    clip=clip, amount=_amount, clock=_clock, duration=format_duration, text=_text, row_line=_row_line
)
