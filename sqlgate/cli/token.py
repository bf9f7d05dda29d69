"""`sqlgate token`."""

from pathlib import Path

import click

from sqlgate.cli.common import config_option, remember_config
from sqlgate.trust import minting


@click.group()
@remember_config
def token() -> None:
    """Let an agent exceed a threshold once."""


@token.command()
@click.argument("agent")
@click.option("--operation", required=True, type=click.Choice(minting.OPERATIONS, case_sensitive=False))
@click.option("--table", required=True, metavar="TABLE", help="One that the policy allows that operation on.")
@click.option("--rows", required=True, metavar="N", help="The most rows that it covers.")
@click.option("--ttl", default="5m", show_default=True, metavar="DURATION", help="Expire after this long.")
@config_option
def mint(agent: str, operation: str, table: str, rows: str, ttl: str, config: Path) -> None:
    """Print a single-use token, which the agent offers with SET sqlgate.token = '...'."""
    click.echo(minting.mint(config, agent, operation, table, rows, ttl))
