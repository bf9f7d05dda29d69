"""Options and output that commands share. Slow imports wait until needed, to keep --help quick."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from sqlgate.text import visible

_CONFIG = "sqlgate.config"
_UNWRAPPED = 1_000_000  # columns


def _latest_config(ctx: click.Context, _: click.Parameter, given: Path | None) -> Path:
    if given is not None:
        ctx.meta[_CONFIG] = given
    return Path(ctx.meta.get(_CONFIG, "sqlgate.toml"))


_CONFIG_SETTINGS: dict[str, Any] = {
    "type": click.Path(path_type=Path, readable=False),
    "metavar": "FILE",
    "callback": _latest_config,
    "help": "The policy file.  [default: sqlgate.toml]",
}
config_option = click.option("--config", **_CONFIG_SETTINGS)
# For groups, so that --config may also come before a subcommand's name.
remember_config = click.option("--config", expose_value=False, **_CONFIG_SETTINGS)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")


def parsed_by(
    parse: Callable[[str], object],
) -> Callable[[click.Context, click.Parameter, str | None], object]:
    """An option's callback, from a parser that raises ValueError."""

    def convert(_ctx: click.Context, _option: click.Parameter, given: str | None) -> object:
        try:
            return None if given is None else parse(given)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert


def state_dir_of(config: Path) -> Path:
    from sqlgate.policy.file import state_dir

    return state_dir(config)


def printable(text: str) -> str:
    """Escapes what could steer a terminal or reorder a line: control, bidi and other invisible characters."""
    return visible(text)


def note(text: str) -> None:
    """Tells the operator something on stderr, leaving stdout to the result."""
    click.echo(printable(text), err=True)


def print_rows(rows: Iterable[Mapping[str, Any]], as_json: bool, columns: Sequence[str] | None = None) -> None:
    """Prints whole rows as JSON Lines, or `columns` (by default the first row's keys) as a table."""
    if as_json:
        for row in rows:
            click.echo(json.dumps(row, default=str))
        return

    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    listed = list(rows)
    if not listed:
        note("Nothing to list.")
        return
    names = columns or list(listed[0])
    table = Table(*(Column(Text(name.upper()), overflow="fold") for name in names), box=None, pad_edge=False)
    for row in listed:
        table.add_row(*(Text(_cell(row.get(name))) for name in names))
    # A pipe gets one line per row, for grep.
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
    with console.capture() as rendered:
        console.print(table)
    for line in rendered.get().splitlines():
        click.echo(line.rstrip())


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(_cell, value))
    return "" if value is None else printable(str(value))


def claim_option(meaning: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Passes `claims`, by name."""

    def parse(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
        found: dict[str, str] = {}
        for pair in pairs:
            name, _, value = pair.partition("=")
            if not (name.strip() and value):
                raise click.BadParameter(f"expected KEY=VALUE, such as tenant=7, not {pair!r}")
            if found.setdefault(name.strip(), value) != value:
                raise click.BadParameter(f"{name.strip()!r} is given twice")
        return found

    return click.option(
        "--claim", "claims", metavar="KEY=VALUE", multiple=True, callback=parse, help=f"{meaning} Repeatable."
    )
