"""`sqlgate init`."""

import os
import secrets
import shlex
from pathlib import Path

import click
from psycopg.conninfo import conninfo_to_dict

from sqlgate.cli.common import config_option, note, printable
from sqlgate.cli.scan import seconds_option
from sqlgate.errors import SqlgateError
from sqlgate.policy import overrides
from sqlgate.policy.file import parse
from sqlgate.scanning import sampling
from sqlgate.setup.advice import upstream_advice
from sqlgate.setup.exposure import Exposure, runs_unknown_code
from sqlgate.setup.inspection import inspect, own_tables
from sqlgate.setup.migrations_preset import masks_of, migrations_policy
from sqlgate.setup.spelling import column_name
from sqlgate.setup.starter import starter_policy
from sqlgate.setup.survey import read_survey
from sqlgate.setup.trigger_copies import read_code
from sqlgate.setup.versions import newer_server
from sqlgate.wire.conninfo import Upstream


@click.command()
@click.option("--upstream", metavar="URL", help="The database to guard.  [default: $SQLGATE_UPSTREAM]")
@click.option("--agent", metavar="NAME", default="assistant", show_default=True, help="The first agent.")
@click.option("--preset", type=click.Choice(["migrations"]), help="A policy for a coding agent, not a read-only one.")
@click.option("--force", is_flag=True, help="Replace an existing policy file.")
@seconds_option
@config_option
def init(upstream: str | None, agent: str, preset: str | None, force: bool, seconds: int, config: Path) -> None:
    """Write a commented starter policy from the live schema. It is read-only, unless you name a preset."""
    overriding = overrides.applied({}, overrides.find(("upstream",))).get("upstream")
    if not (url := upstream or overriding):
        raise click.UsageError("name the database with --upstream URL, or set SQLGATE_UPSTREAM")
    if os.path.lexists(config) and not force:
        raise SqlgateError(f"{config} already exists: pass --force to replace it")
    if not config.parent.is_dir() or config.is_dir():
        raise SqlgateError(f"cannot write {config}: name a file in a folder that exists")
    database = Upstream.parse(url)
    catalog, survey = read_survey(database)
    sampled = [table for table in own_tables(catalog, survey) if not runs_unknown_code(catalog, table)]
    inspection = inspect(database, catalog, sampled, sampling.ROWS, seconds)
    exposure = Exposure(catalog, survey, inspection, read_code(database))
    content = (migrations_policy if preset else starter_policy)(upstream, agent, catalog, exposure).encode()
    policy = parse(content, config).policy
    private = bool({"password", "sslpassword"} & conninfo_to_dict(upstream or "").keys())
    _write(config, content, 0o600 if private else 0o644)

    if preset:
        for table, column, mask, reason in masks_of(exposure):
            click.echo(printable(f"Masked ({mask}) {column_name(table, column)}: {reason}"))
        may = "read and write rows in public, and migrate it. What would destroy or block waits for a person"
    else:
        _report(exposure)
        may = f"read {len(policy.agent(agent).tables)} of the tables and views, and change nothing"
    click.echo(printable(f"Wrote {config}: {agent} may {may}."))
    option = "" if config == Path("sqlgate.toml") else f" --config {shlex.quote(str(config))}"
    click.echo("Review it, above all the entries that are commented out. Then:\n")
    for command in ("serve", f"agent url {shlex.quote(agent)}"):
        click.echo(printable(f"  sqlgate {command}{option}"))
    if not preset:  # only a table's owner can migrate it
        click.echo("\nTo make Postgres a second wall, with a role for the gate and one for each agent:\n")
        click.echo(printable(f"  sqlgate grants --per-agent{option}"))
    click.echo()
    if private:
        note(
            f"{config} holds the database's password, so only you can read it. "
            "Move the password to ~/.pgpass or PGPASSWORD before you commit the file."
        )
    if overriding and overriding != url:
        note("Warning: SQLGATE_UPSTREAM is set, and overrides the file's `upstream`.")
    for advice in filter(None, (newer_server(catalog), upstream_advice(policy, catalog, survey))):
        note(f"Warning: {advice}")


def _report(exposure: Exposure) -> None:
    for table in exposure.tables:
        if doubt := exposure.left_out.get(table.oid):
            click.echo(printable(f"Left out {table.full_name}: {doubt}"))
            continue
        for column, hidden in exposure.hidden(table).items():
            click.echo(printable(f"Masked ({hidden.mask}) {column_name(table, column)}: {hidden.reason}"))
    for suspect in exposure.mentioned:
        click.echo(printable(f"Left to redaction {column_name(suspect.table, suspect.column)}: {suspect.reason}"))


def _write(path: Path, content: bytes, mode: int) -> None:
    """Always a new file: an old one may be open to others, and a running gate must not read half of it."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise SqlgateError(f"cannot write {path}: {error.strerror}") from None
