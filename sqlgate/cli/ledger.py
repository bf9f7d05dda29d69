"""`sqlgate ledger`: read, verify and maintain the ledger."""

import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from msgspec import json, to_builtins

from sqlgate.cli.collected import collected, fetch
from sqlgate.cli.common import json_option, note, print_rows, printable, remember_config
from sqlgate.cli.evidence import progress
from sqlgate.cli.ledger_options import age, filter_options, state_option
from sqlgate.cli.rows import rows
from sqlgate.errors import SqlgateError
from sqlgate.ledger import history, manifest, retention
from sqlgate.ledger.checkpoints import Head
from sqlgate.ledger.export import write_csv, write_json_lines
from sqlgate.ledger.files import Damage, open_private
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.operator import record_action
from sqlgate.ledger.rows import EventRow, Row
from sqlgate.ledger.verify import ChainReport, verify

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.group(commands=[collected, fetch, rows])
@remember_config
def ledger() -> None:
    """Read and verify the record of decisions."""


@ledger.command()
@state_option
@filter_options
@json_option
def show(state_dir: Path, wanted: history.Filter, as_json: bool) -> None:
    """One line per statement, with its final outcome."""
    _print(history.history(state_dir, wanted), as_json)


@ledger.command()
@state_option
@click.option("-n", "--lines", type=click.IntRange(0, 100_000), default=20, show_default=True, help="How many.")
@click.option("-f", "--follow", is_flag=True, help="Go on, printing statements as they end.")
@filter_options
@json_option
def tail(state_dir: Path, wanted: history.Filter, lines: int, follow: bool, as_json: bool) -> None:
    """The latest statements."""
    _print(history.tail(state_dir, wanted, lines, follow), as_json)


@ledger.command()
@state_option
@click.option("--format", "form", type=click.Choice(["jsonl", "csv"]), default="jsonl", show_default=True)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A new file.  [default: stdout]")
@filter_options
def export(state_dir: Path, wanted: history.Filter, form: str, output: Path | None) -> None:
    """Write statements as JSON Lines or CSV."""
    on_terminal = output is None and sys.stdout.isatty()
    if on_terminal and form == "csv":
        raise SqlgateError("CSV cannot escape what would steer a terminal: use --output FILE or a pipe")
    with ExitStack() as stack:
        file = sys.stdout
        if output:  # private, since exact statements hold values
            file = stack.enter_context(os.fdopen(open_private(output, os.O_EXCL), "w", encoding="utf-8", newline=""))
        advance = stack.enter_context(progress(state_dir, "Exporting", on_terminal))
        (write_csv if form == "csv" else write_json_lines)(history.history(state_dir, wanted, advance), file)


@ledger.command("verify")
@state_option
@click.option("--public-key", type=_FILE, help="Trust this key, not the copy in the state folder.")
@click.option("--head", "head_files", type=_FILE, multiple=True, help="Output of `ledger head` to match.")
@click.option("--without-details", is_flag=True, help="Check a chain that was shipped without its details.")
@json_option
def verify_command(
    state_dir: Path,
    public_key: Path | None,
    head_files: tuple[Path, ...],
    without_details: bool,
    as_json: bool,
) -> None:
    """Check the chains, signatures, heads, details and kept rows. Exits 1 if anything was changed."""
    heads = [head for path in head_files for head in _read_heads(path)]
    try:
        with progress(state_dir, "Verifying") as advance:
            reports = verify(
                state_dir, public_key, details=not without_details, rows=True, heads=heads, on_segment=advance
            )
    except Damage as damage:
        reports = [ChainReport("", damage=damage)]
    if as_json:
        print_rows(map(_report_fields, reports), as_json)
    else:
        for report in reports:
            click.echo(printable(_report_line(report)))
    if any(report.damage for report in reports):
        sys.exit(1)
    if not as_json:
        click.echo("The ledger verifies" + ("; details were not checked." if without_details else "."))


@ledger.command()
@state_option
def head(state_dir: Path) -> None:
    """Print each chain's signed head, to keep elsewhere for `verify --head`."""
    layout = Layout(state_dir)
    listed = manifest.load(layout)
    print_rows((to_builtins(manifest.signed_head(layout, listed, chain)) for chain in listed.chains), True)


@ledger.command()
@state_option
@click.option("--details", type=age, help="Delete exact text and parameters older than this, such as 7d.")
@click.option("--records", type=age, help="Delete records older than this, such as 90d, keeping daily totals.")
@click.option("--rows", "kept", type=age, help="Delete kept rows older than this, ahead of their expiry.")
@json_option
def prune(state_dir: Path, details: int | None, records: int | None, kept: int | None, as_json: bool) -> None:
    """Delete old segments or kept rows. What remains still verifies."""
    if details is None and records is None and kept is None:
        raise click.UsageError("say what to delete, with --details AGE, --records AGE or --rows AGE")
    if kept is not None:
        note(f"Deleted {retention.prune_rows(state_dir, kept):,} bytes of kept rows.")
    if details is None and records is None:
        return
    try:
        with progress(state_dir, "Verifying before pruning") as advance:
            pruned = retention.prune(state_dir, details or 0, records or 0, advance)
    except Damage as damage:
        raise click.ClickException(printable(f"a damaged ledger is not pruned: {damage}")) from None
    print_rows(map(asdict, pruned), as_json)


@ledger.command("rotate-key")
@state_option
def rotate_key(state_dir: Path) -> None:
    """Sign with a new key from now on. The first public key still verifies everything."""
    layout = Layout(state_dir)
    manifest.load(layout)  # or a mistyped folder would be given a new ledger
    keys = manifest.rotate_key(layout).keys
    record_action(state_dir, "ledger rotate-key", key=len(keys), public=keys[-1].public)
    click.echo(f"Key {len(keys)} now signs the ledger. The private half of key {len(keys) - 1} is deleted.")


def _read_heads(path: Path) -> list[Head]:
    try:
        heads = json.Decoder(Head).decode_lines(path.read_bytes())
    except ValueError as error:
        raise SqlgateError(f"{path} is not the output of `sqlgate ledger head`: {error}") from None
    if not heads:
        raise SqlgateError(f"{path} holds no head")
    return heads


def _print(rows: Iterable[Row], as_json: bool) -> None:
    """Line by line, where a table would have to hold every row to size its columns."""
    if as_json:
        print_rows(map(to_builtins, rows), as_json)
    else:
        for row in rows:
            click.echo(printable(_line(row)))


def _line(row: Row) -> str:
    start = f"{row.time[:23]}Z  {row.id:<13}  {row.agent or '-':<12}"
    if isinstance(row, EventRow):
        return f"{start}  {row.event:<11}  {json.encode(row.facts).decode() if row.facts else ''}".rstrip()
    notes = [f"${number}={value!r}" for number, value in enumerate(row.parameters, 1)]
    notes += [f"{table} {op} {n}" for table, counts in row.delta.items() for op, n in counts.items() if n]
    if row.outcome == "read":
        notes.append(f"rows {row.rows}")
    if row.kept and not row.kept.complete:
        notes.append("rows incomplete")
    if row.reason:
        notes.append(f"{row.rule}: {row.reason}")
    return f"{start}  {row.outcome:<11}  {row.sql}" + (f"  [{'; '.join(notes)}]" if notes else "")


def _report_line(report: ChainReport) -> str:
    if report.damage:
        return f"FAILED {report.damage}"
    notes = [f"{report.last - report.first + 1:,} records intact", f"{report.unsigned:,} not yet signed"]
    if report.first > 1:
        notes.append(f"{report.first - 1:,} earlier ones pruned")
    if report.kept:
        notes.append(f"the kept rows of {report.kept:,} intact")
    if report.unchecked:
        notes.append(f"the kept rows of {report.unchecked:,} not in this copy")
    if report.retired:
        notes.append(f"{report.retired:,} signed only by a retired key")
    if report.torn_bytes:
        notes.append(f"{report.torn_bytes:,} bytes of record {report.last + 1} half written")
    return f"{report.chain}: {', '.join(notes)}"


def _report_fields(report: ChainReport) -> dict[str, Any]:
    fields: dict[str, Any] = {"chain": report.chain, "ok": report.damage is None}
    if damage := report.damage:
        return fields | {"file": damage.path, "record": damage.record, "problem": damage.problem}
    names = ("first", "last", "unsigned", "retired", "torn_bytes", "kept", "unchecked")
    return fields | {name: getattr(report, name) for name in names}
