"""Runs the console. It has a process of its own, so that it never holds up the gate's event loop."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from sqlgate import web
from sqlgate.console.app import Console
from sqlgate.console.site import Site
from sqlgate.policy.units import parse_address

log = logging.getLogger(__name__)
_NICENESS = 10


def run(config: Path) -> None:
    """Until SIGTERM or SIGINT. Raises SqlgateError if it cannot start."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    site = Site(config)
    settings, console = site.settings, Console(site)
    server = web.server(
        console.app(),
        settings.cert,
        settings.key,
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,  # a search's address holds what was searched for
        proxy_headers=False,  # or a client could name another address, and escape the throttle
    )
    listener = web.listen(
        parse_address(settings.listen),
        may_be_remote=bool(settings.cert or settings.allow_plaintext),
        remedy="add cert and key to [console], or set allow_plaintext = true there",
    )
    with listener, suppress(KeyboardInterrupt):
        os.nice(_NICENESS)  # on a busy machine, traffic goes first
        console.feed.start()
        site.verifier.start()
        log.info("console on %s://%s", "https" if settings.cert else "http", settings.listen)
        server.run([listener])
