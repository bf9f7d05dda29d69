"""`sqlgate doctor`."""

import sys
from pathlib import Path
from typing import Final

import click
import uvloop

from sqlgate.cli.common import claim_option, config_option, json_option, print_rows, printable
from sqlgate.policy.file import load
from sqlgate.setup.doctor import Finding, examine

_COLOURS: Final = {"ok": "green", "skipped": None, "warning": "yellow", "failed": "red"}


@click.command()
@click.option("--agent", "agents", metavar="NAME", multiple=True, help="Only this agent. Repeatable.  [default: all]")
@claim_option("For the logins of agents that need claims.")
@json_option
@config_option
def doctor(agents: tuple[str, ...], claims: dict[str, str], as_json: bool, config: Path) -> None:
    """Try a login, a read and a rolled-back write through the gate, and say what to fix.

    No row is changed. Exits 1 if a check fails.
    """
    loaded = load(config)
    for agent in agents:
        loaded.policy.agent(agent)

    async def run() -> bool:
        has_failed = False
        async for finding in examine(loaded, list(agents or loaded.policy.agents), claims):
            has_failed |= finding.status == "failed"
            if as_json:
                print_rows([finding._asdict()], as_json)
            else:
                _print(finding)
        return has_failed

    if uvloop.run(run()):
        sys.exit(1)


def _print(finding: Finding) -> None:
    status = click.style(f"{finding.status:<9}", fg=_COLOURS[finding.status], bold=True)
    subject = f"{finding.check} as {finding.agent}" if finding.agent else finding.check
    click.echo(status + printable(f"{subject}: {finding.detail}"))
    if finding.fix:
        click.echo(f"{'':<9}{finding.fix}")
