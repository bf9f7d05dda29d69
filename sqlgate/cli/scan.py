"""`sqlgate scan`."""

import asyncio
import json
import re
import sys
from pathlib import Path

import click
from rich.console import Console
from rich.progress import track

from sqlgate.catalog.model import Column
from sqlgate.catalog.reader import CatalogReader
from sqlgate.cli.common import config_option, json_option, note, print_rows
from sqlgate.errors import SqlgateError
from sqlgate.policy.file import load
from sqlgate.scanning import presidio, sampling
from sqlgate.scanning.discovery import Classifier, Suspect
from sqlgate.sql.grammar import quote_name
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.upstream import UpstreamError

_NEEDS_NO_QUOTES = re.compile(r"[a-z_][a-z0-9_]*")


@click.command()
@click.option(
    "--rows",
    type=click.IntRange(1, 10_000),
    default=500,
    show_default=True,
    help="Rows to sample from each table.",
)
@json_option
@config_option
def scan(rows: int, as_json: bool, config: Path) -> None:
    """Find columns that hold personal data or secrets, and print masks for them.

    Reads only, and prints no values. Exits 1 if it finds any.
    """
    policy = load(config).policy
    suspects, unread = asyncio.run(_survey(Upstream.parse(policy.upstream, policy.password_command), rows))
    for problem in unread:
        note(problem)
    if not presidio.is_installed():
        note("With the scan extra installed, IBANs, national IDs and more phone numbers are found by value.")
    if as_json:
        print_rows(map(_fields, suspects), as_json)
    elif suspects:
        _print_masks(suspects)
    if suspects:
        sys.exit(1)
    if unread:
        raise SqlgateError("nothing was found, but not every table could be sampled")
    note("Found no personal data or secrets.")


async def _survey(upstream: Upstream, rows: int) -> tuple[list[Suspect], list[str]]:
    reader = CatalogReader(upstream)
    suspects, unread = [], []
    try:
        catalog = await reader.refresh()
        classifier = Classifier(catalog, presidio.Recognizers() if presidio.is_installed() else None)
        for table in track(sampling.tables(catalog), "Sampling tables", console=Console(stderr=True)):
            values: dict[Column, list[bytes]] = {}
            try:
                values = {column: found async for column, found in sampling.sample(reader, table, rows)}
            except UpstreamError as error:
                if not error.sqlstate:
                    raise
                # The server's own message could quote a value.
                unread.append(f"Judged {table.full_name} by column names alone: SQLSTATE {error.sqlstate}.")
            judged = (classifier.suspect(table, column, values.get(column, [])) for column in table.columns)
            suspects += [suspect for suspect in judged if suspect]
    finally:
        reader.close()
    return suspects, unread


def _key(suspect: Suspect) -> str:
    parts = (suspect.table.schema, suspect.table.name, suspect.column)[suspect.table.schema == "public" :]
    return ".".join(part if _NEEDS_NO_QUOTES.fullmatch(part) else quote_name(part) for part in parts)


def _fields(suspect: Suspect) -> dict[str, object]:
    return {
        "column": _key(suspect),
        "mask": suspect.mask,
        "by_name": suspect.by_name,
        "by_value": suspect.by_value,
    }


def _print_masks(suspects: list[Suspect]) -> None:
    for suspect in suspects:
        evidence = " and ".join(["name"] * bool(suspect.by_name) + ["values"] * bool(suspect.by_value))
        click.echo(f"# {_escaped(_key(suspect))}: {', '.join(suspect.kinds)} (by {evidence})")
    entries = (f'{_escaped(json.dumps(_key(s), ensure_ascii=False))} = "{s.mask}"' for s in suspects)
    click.echo(f"masks = {{ {', '.join(entries)} }}")


def _escaped(text: str) -> str:
    """Characters that could steer a terminal, as TOML's escapes."""
    return "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in text)
