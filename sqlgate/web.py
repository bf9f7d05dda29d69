"""Serves an ASGI app, for the console and for MCP."""

import ipaddress
import socket
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from sqlgate.errors import SqlgateError


def listen(address: tuple[str, int], *, may_be_remote: bool, remedy: str) -> socket.socket:
    """Refuses an address beyond loopback unless `may_be_remote`. The remedy names the caller's options for that."""
    host, port = address
    try:
        family, _, _, _, resolved = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (may_be_remote or ipaddress.ip_address(resolved[0]).is_loopback):
            raise SqlgateError(f"{host} reaches beyond this machine, and credentials would not be encrypted: {remedy}")
        return socket.create_server(resolved, family=family)
    except (OSError, UnicodeError) as error:
        raise SqlgateError(f"cannot listen on {host}:{port}: {error}") from None


def server(app: ASGIApp, cert: Path | None, key: Path | None, **options: Any) -> uvicorn.Server:
    """Ready to run, with its certificate loaded. The options are uvicorn's."""
    config = uvicorn.Config(
        app, ssl_certfile=cert, ssl_keyfile=key, ws="none", server_header=False, timeout_graceful_shutdown=2, **options
    )
    try:
        config.load()
    except OSError as error:
        raise SqlgateError(f"cannot load {cert} and {key}: {error}") from None
    return uvicorn.Server(config)
