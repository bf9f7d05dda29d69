"""Runs the console. It has a process of its own, so that it never holds up the gate's event loop."""

import ipaddress
import logging
import os
import socket
from contextlib import suppress
from pathlib import Path

import uvicorn

from sqlgate.console.app import Console
from sqlgate.console.site import Site
from sqlgate.errors import SqlgateError
from sqlgate.policy.console import Console as Settings
from sqlgate.policy.units import parse_address

log = logging.getLogger(__name__)
_NICENESS = 10


def run(config: Path) -> None:
    """Until SIGTERM or SIGINT. Raises SqlgateError if it cannot start."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    site = Site(config)
    settings, console = site.settings, Console(site)
    options = uvicorn.Config(
        console.app(),
        ssl_certfile=settings.cert,
        ssl_keyfile=settings.key,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,  # a search's address holds what was searched for
        proxy_headers=False,  # or a client could name another address, and escape the throttle
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    try:
        options.load()
    except OSError as error:
        raise SqlgateError(f"cannot load the console's {settings.cert} and {settings.key}: {error}") from None
    with _listen(settings) as listener, suppress(KeyboardInterrupt):
        os.nice(_NICENESS)  # on a busy machine, traffic goes first
        console.feed.start()
        log.info("console on %s://%s", "https" if settings.cert else "http", settings.listen)
        uvicorn.Server(options).run([listener])


def _listen(settings: Settings) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(*parse_address(settings.listen), type=socket.SOCK_STREAM)[0]
        if not (settings.cert or settings.allow_plaintext or ipaddress.ip_address(address[0]).is_loopback):
            raise SqlgateError(
                f"console.listen = {settings.listen!r} reaches beyond this machine, and logins would not be "
                "encrypted: add cert and key to [console], or set allow_plaintext = true there"
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise SqlgateError(f"the console cannot listen on {settings.listen}: {error}") from None
