"""Serves the tools over stdio, or over streamable HTTP to callers who have the agent's password."""

import asyncio
import hmac
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Final, NamedTuple
from urllib.parse import unquote, urlsplit

from mcp.server.auth.middleware.bearer_auth import BearerAuthBackend
from mcp.server.auth.provider import AccessToken
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.types import ASGIApp

from sqlgate import web
from sqlgate.errors import SqlgateError
from sqlgate.mcp.connection import GateClient
from sqlgate.mcp.tools import mcp_server

_LOOPBACK_NAMES: Final = ("127.0.0.1", "localhost", "[::1]")


class HttpOptions(NamedTuple):
    address: tuple[str, int]
    allowed_hosts: Sequence[str]
    cert: Path | None
    key: Path | None
    allow_plaintext: bool


def serve_stdio(url: str) -> None:
    """Until the client closes stdin."""

    async def serve() -> None:
        with closing(GateClient(url)) as gate:
            server = mcp_server(gate)
            async with stdio_server() as (incoming, outgoing):
                await server.run(incoming, outgoing, server.create_initialization_options())

    asyncio.run(serve())


def serve_http(url: str, options: HttpOptions, announce: Callable[[str], None]) -> None:
    """Until SIGTERM or SIGINT."""
    with web.listen(
        options.address,
        may_be_remote=bool(options.cert or options.allow_plaintext),
        remedy="add --cert and --key, or --allow-plaintext behind a proxy that has TLS",
    ) as listener:
        host, port = listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        app = _app(url, [*_LOOPBACK_NAMES, host, options.address[0], *options.allowed_hosts])
        server = web.server(app, options.cert, options.key, log_level="warning")
        announce(f"{'https' if options.cert else 'http'}://{host}:{port}/mcp")
        server.run([listener])


class _PasswordVerifier:
    """The bearer token is the agent's own password, so there is no second secret to mint or to revoke."""

    def __init__(self, url: str) -> None:
        self._password = unquote(urlsplit(url).password or "").encode()
        if not self._password:
            raise SqlgateError("--http needs a password in SQLGATE_URL: callers send it as their bearer token")

    async def verify_token(self, token: str) -> AccessToken | None:
        is_right = hmac.compare_digest(token.encode(), self._password)
        return AccessToken(token=token, client_id="agent", scopes=[]) if is_right else None


def _app(url: str, hosts: Sequence[str]) -> ASGIApp:
    verifier = _PasswordVerifier(url)
    allowed = [host + port for host in hosts for port in ("", ":*")]
    origins = [f"{scheme}://{host}" for host in allowed for scheme in ("http", "https")]
    app = mcp_server(GateClient(url)).streamable_http_app(
        stateless_http=True,
        token_verifier=verifier,
        transport_security=TransportSecuritySettings(allowed_hosts=allowed, allowed_origins=origins),
    )
    # Without OAuth settings the SDK demands a verified caller, but leaves the verifying to this.
    return AuthenticationMiddleware(app, BearerAuthBackend(verifier))
