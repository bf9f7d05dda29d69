"""`sqlgate serve`."""

import asyncio
import gc
import logging
from functools import partial
from pathlib import Path

import click
import uvloop

from sqlgate.catalog.model import Catalog
from sqlgate.cli.common import config_option, printable
from sqlgate.policy.file import load
from sqlgate.policy.model import Policy
from sqlgate.server import serving
from sqlgate.server.gate import Gate
from sqlgate.server.supervisor import log_to_stderr
from sqlgate.setup.advice import settings_without_effect, upstream_advice
from sqlgate.setup.survey import survey_with
from sqlgate.setup.versions import newer_server

log = logging.getLogger(__name__)


@click.command()
@click.option("--workers", type=click.IntRange(1, 256), default=1, help="Processes that share the port.  [default: 1]")
@config_option
def serve(workers: int, config: Path) -> None:
    """Run the gate until it is sent SIGTERM or SIGINT. Changes to the policy file apply at once."""
    log_to_stderr()
    gc.disable()  # until the gate is up: nearly all that it makes by then is kept
    loaded = load(config)
    uvloop.run(serving.serve(loaded, workers, _advise, partial(_run_console, loaded.path)))


def _run_console(config: Path) -> None:
    from sqlgate.console.server import run  # only its own process pays for the web stack

    run(config)


async def _advise(gate: Gate) -> None:
    def after_reload() -> None:
        # In a thread, since a large policy and catalog would keep the sessions waiting.
        gate.spawn(asyncio.to_thread(_warn_of_settings, gate.policy.policy, gate.catalog))

    gate.on_reload(after_reload)
    if warning := newer_server(gate.catalog):
        log.warning("%s", warning)
    _warn_of_settings(gate.policy.policy, gate.catalog)
    if advice := upstream_advice(gate.policy.policy, gate.catalog, await survey_with(gate.reader)):
        log.warning("%s", printable(advice))


def _warn_of_settings(policy: Policy, catalog: Catalog) -> None:
    for warning in settings_without_effect(policy, catalog):
        log.warning("%s", printable(warning))
