"""`sqlgate serve`."""

import logging
from functools import partial
from pathlib import Path

import click
import uvloop

from sqlgate.cli.common import config_option, printable
from sqlgate.policy.file import load
from sqlgate.server import serving
from sqlgate.server.gate import Gate
from sqlgate.server.supervisor import log_to_stderr
from sqlgate.setup.advice import unmatched_names, upstream_advice
from sqlgate.setup.survey import survey_with

log = logging.getLogger(__name__)


@click.command()
@click.option("--workers", type=click.IntRange(1, 256), default=1, help="Processes that share the port.  [default: 1]")
@config_option
def serve(workers: int, config: Path) -> None:
    """Run the gate until it is sent SIGTERM or SIGINT. Changes to the policy file apply at once."""
    log_to_stderr()
    loaded = load(config)
    companions: dict[str, serving.Job] = {}
    if loaded.policy.console:
        companions["the console"] = partial(_run_console, loaded.path)
    uvloop.run(serving.serve(loaded, workers, _advise, companions))


def _run_console(config: Path) -> None:
    from sqlgate.console.server import run  # only its own process pays for the web stack

    run(config)


async def _advise(gate: Gate) -> None:
    policy, catalog = gate.policy.policy, gate.catalog
    advice = upstream_advice(policy, catalog, await survey_with(gate.reader))
    for warning in filter(None, [*unmatched_names(policy, catalog), advice]):
        log.warning("%s", printable(warning))
