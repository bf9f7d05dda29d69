"""`sqlgate serve`."""

import logging
from pathlib import Path

import click
import uvloop

from sqlgate.cli.common import config_option, printable
from sqlgate.policy.file import load
from sqlgate.proxy import server
from sqlgate.proxy.gate import Gate
from sqlgate.setup.advice import unmatched_names, upstream_advice
from sqlgate.setup.survey import survey_with

log = logging.getLogger(__name__)


@click.command()
@config_option
def serve(config: Path) -> None:
    """Run the gate until it is sent SIGTERM or SIGINT. Changes to the policy file apply at once."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    uvloop.run(server.serve(load(config), _advise))


async def _advise(gate: Gate) -> None:
    policy, catalog = gate.policy.policy, gate.catalog
    advice = upstream_advice(policy, catalog, await survey_with(gate.reader))
    for warning in filter(None, [*unmatched_names(policy, catalog), advice]):
        log.warning("%s", printable(warning))
