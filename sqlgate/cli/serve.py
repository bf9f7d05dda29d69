"""`sqlgate serve`."""

import logging
from pathlib import Path

import click
import uvloop

from sqlgate.cli.common import config_option
from sqlgate.policy.file import load
from sqlgate.proxy import server
from sqlgate.proxy.gate import Gate


@click.command()
@config_option
def serve(config: Path) -> None:
    """Run the gate until it is sent SIGTERM or SIGINT. Changes to the policy file apply at once."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    uvloop.run(server.serve(load(config), _advise))


async def _advise(gate: Gate) -> None:
    pass
