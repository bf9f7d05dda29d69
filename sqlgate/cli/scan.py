"""`sqlgate scan`."""

import sys
from pathlib import Path

import click

from sqlgate.catalog.model import Catalog
from sqlgate.cli.common import config_option, json_option, note, print_rows, printable
from sqlgate.errors import SqlgateError
from sqlgate.policy import edit
from sqlgate.policy.fields import Mask, stronger
from sqlgate.policy.file import load
from sqlgate.policy.model import Agent
from sqlgate.scanning import presidio, sampling
from sqlgate.scanning.discovery import Suspect
from sqlgate.setup.inspection import inspect, own_tables
from sqlgate.setup.spelling import column_name, toml_comment, toml_key, toml_string
from sqlgate.setup.survey import read_survey
from sqlgate.wire.conninfo import Upstream

seconds_option = click.option(
    "--seconds", type=click.IntRange(0), default=sampling.SECONDS, show_default=True, help="Time for all sampling."
)


@click.command()
@click.option(
    "--rows",
    type=click.IntRange(1, 10_000),
    default=sampling.ROWS,
    show_default=True,
    help="Rows to sample from each table.",
)
@seconds_option
@click.option("--write", is_flag=True, help="Add the masks to the policy file.")
@click.option("--agent", metavar="NAME", help="The agent to mask them for.  [default: every agent]")
@json_option
@config_option
def scan(rows: int, seconds: int, write: bool, agent: str | None, as_json: bool, config: Path) -> None:
    """Find columns that hold personal data or secrets, and print or write masks for them.

    Prints no values. Without --write, exits 1 if it finds any.
    """
    policy = load(config).policy
    agents = {agent: policy.agent(agent)} if agent else policy.agents
    if write and not agents:
        raise SqlgateError(f"{config} has no agent to write masks for")
    upstream = Upstream.parse(policy.upstream, policy.password_command)
    catalog, survey = read_survey(upstream)
    # Views take their masks from their tables.
    tables = [table for table in own_tables(catalog, survey) if table.kind in "rpf"]
    found = inspect(upstream, catalog, tables, rows, seconds)
    suspects = [suspect for table in tables for suspect in found.suspects[table.oid]]
    for oid, problem in found.unsampled.items():
        note(f"Judged {catalog.relations[oid].full_name} by column names alone: {problem}.")
    if not presidio.is_installed():
        note("With the scan extra installed, national IDs and more phone numbers are found by value.")
    missing = {
        name: {_key(suspect): suspect.mask for suspect in suspects if _is_exposed(suspect, rules, catalog)}
        for name, rules in agents.items()
    }
    if as_json:
        print_rows(map(_fields, suspects), as_json)
    else:
        for suspect in suspects:
            click.echo(toml_comment(f"# {_key(suspect)}: {suspect.reason}"))
    if write:
        edit.add_masks(config, missing)
        for name, masks in missing.items():
            note(f"Masked for {name}: {', '.join(masks) or 'nothing more'}.")
    elif suspects:
        if not as_json:
            _print_masks(config, missing or {"NAME": {_key(suspect): suspect.mask for suspect in suspects}})
        sys.exit(1)
    if found.unsampled:
        raise SqlgateError("not every table could be sampled")
    if not suspects:
        note("Found no personal data or secrets.")


def _is_exposed(suspect: Suspect, agent: Agent, catalog: Catalog) -> bool:
    if suspect.is_incidental and agent.scan.redact.issuperset(suspect.kinds):
        return False  # as `init` leaves it: a mask would hide all of the text for a rare mention
    table = suspect.table
    own = table.schema, table.name
    given = [mask for (pattern, name), mask in agent.masks.items() if name == suspect.column and pattern.matches(*own)]
    if given and stronger(*given, suspect.mask) in given:
        return False
    lists = [each.select for name, each in agent.columns.items() if name.matches(*own) and each.select is not None]
    if lists and not any(suspect.column in listed for listed in lists):
        return False
    family = {other.oid for other in catalog.reachable(table, "parent", "child")}
    granted = (r for r in catalog.defined.relations if any(name.matches(r.schema, r.name) for name in agent.tables))
    return any(other.oid in family for relation in granted for other in catalog.reachable(relation, "source"))


def _key(suspect: Suspect) -> str:
    return column_name(suspect.table, suspect.column)


def _fields(suspect: Suspect) -> dict[str, object]:
    return {"column": _key(suspect), "mask": suspect.mask, "by_name": suspect.by_name, "by_value": suspect.by_value}


def _print_masks(config: Path, missing: dict[str, dict[str, Mask]]) -> None:
    """In the form that fits the file, since TOML lets a table be defined only once."""
    for agent, masks in missing.items():
        if not masks:
            continue
        section = f"agents.{toml_key(agent)}"
        written, has_header = edit.written_masks(config, agent)
        if has_header:
            click.echo(printable(f"# Paste under [{section}.masks], in place of any line for the same column:"))
            click.echo("\n".join(f'{toml_string(key)} = "{mask}"' for key, mask in masks.items()))
        else:
            click.echo(printable(f"# Paste under [{section}]{', in place of its masks' * bool(written)}:"))
            entries = (f"{toml_string(key)} = {toml_string(mask)}" for key, mask in (written | masks).items())
            click.echo(f"masks = {{ {', '.join(entries)} }}")
