"""`sqlgate mcp`: an MCP server for one agent. It reads no policy, store or ledger."""

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import click

from sqlgate.cli.common import note, parsed_by
from sqlgate.errors import SqlgateError

URL_VARIABLE = "SQLGATE_URL"
NEEDS_EXTRA = "`sqlgate mcp` needs the `mcp` extra: in the clone, run `uv tool install '.[mcp]'`"
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def has_extra() -> bool:
    return find_spec("mcp") is not None


def _address(given: str) -> tuple[str, int]:
    from sqlgate.policy.units import parse_address

    return parse_address(f"127.0.0.1:{given}" if given.isdigit() else given)


@click.command()
@click.option(
    "--http",
    "address",
    metavar="[HOST:]PORT",
    callback=parsed_by(_address),
    help="Serve streamable HTTP at /mcp, by default on 127.0.0.1. The bearer token is the agent's password.",
)
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="A name that callers use. Repeatable.")
@click.option("--cert", type=_FILE, help="A PEM certificate, for HTTPS.")
@click.option("--key", type=_FILE, help="Its unencrypted key.")
@click.option("--allow-plaintext", is_flag=True, help="Listen beyond loopback without TLS.")
def mcp(
    address: tuple[str, int] | None, hosts: tuple[str, ...], cert: Path | None, key: Path | None, allow_plaintext: bool
) -> None:
    """Serve the tools schema, query and execute over MCP, on stdio unless --http is given.

    It connects to the gate with the agent's URL in SQLGATE_URL. `sqlgate agent mcp-config NAME` sets that up.
    """
    if not address and (hosts or cert or key or allow_plaintext):
        raise click.UsageError("--allow-host, --cert, --key and --allow-plaintext need --http")
    if bool(cert) != bool(key):
        raise click.UsageError("give both --cert and --key")
    url = _agent_url()
    if not has_extra():
        raise SqlgateError(NEEDS_EXTRA)
    from sqlgate.mcp.transports import HttpOptions, serve_http, serve_stdio

    with suppress(KeyboardInterrupt):
        if address:
            serve_http(url, HttpOptions(address, hosts, cert, key, allow_plaintext), lambda at: note(f"MCP on {at}"))
        else:
            serve_stdio(url)


def _agent_url() -> str:
    url = os.environ.get(URL_VARIABLE, "").strip()
    with suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("postgresql", "postgres") and parts.username:
            return url
    raise SqlgateError(f"set {URL_VARIABLE} to the postgresql:// URL that `sqlgate agent url NAME` prints")
