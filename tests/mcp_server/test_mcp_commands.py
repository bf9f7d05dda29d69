"""`sqlgate mcp` as a process, on both transports, and `sqlgate agent mcp-config`."""

import json
import os
import ssl
import subprocess
from urllib.parse import urlsplit

import httpx2
import pytest
from click.testing import CliRunner
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from support.gate import COMMAND

from sqlgate.cli.main import main
from sqlgate.demo.postgres import free_port

COUNT = {"sql": "SELECT count(*) FROM tickets"}
COUNTED = '["count"]\n[300]\n(1 row)'


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate('[agents.clerk]\ntables = { tickets = ["select", "delete"] }')


@pytest.fixture(scope="module")
def endpoint(gate, authority):
    port, environment = free_port(), os.environ | {"SQLGATE_URL": gate.url("clerk")}
    command = [*COMMAND, "mcp", "--http", str(port), "--allow-host", "mcp.example"]
    command += ["--cert", authority.server.cert, "--key", authority.server.key]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr.readline() == f"MCP on https://127.0.0.1:{port}/mcp\n"
            yield f"https://127.0.0.1:{port}/mcp"
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def trusting(authority):
    return {"verify": ssl.create_default_context(cafile=authority.root), "trust_env": False, "timeout": 60}


@pytest.fixture(scope="module")
def bearer(gate):
    return {"Authorization": f"Bearer {urlsplit(gate.url('clerk')).password}"}


@pytest.mark.anyio
async def test_the_printed_configuration_starts_a_server_with_its_credential(gate, tmp_path):
    config = json.loads(gate.output("agent", "mcp-config", "clerk", "--read-only"))["mcpServers"]["sqlgate"]
    (tmp_path / "mcp.py").write_text("raise SystemExit('a module of the working directory was imported')")
    async with Client(StdioServerParameters(**config, cwd=tmp_path), mode="legacy") as client:
        assert (await client.call_tool("query", COUNT)).content[0].text == COUNTED
        refused = await client.call_tool("execute", {"sql": "DELETE FROM tickets WHERE id = 1"})
        assert refused.is_error and "42501" in refused.content[0].text


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_http_serves_a_caller_with_the_password(endpoint, trusting, bearer, mode):
    async with (
        httpx2.AsyncClient(headers=bearer, **trusting) as http,
        Client(streamable_http_client(endpoint, http_client=http), mode=mode) as client,
    ):
        assert (await client.call_tool("query", COUNT)).content[0].text == COUNTED


def test_http_refuses_other_callers_and_other_sites(endpoint, trusting, bearer):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "query", "arguments": COUNT}}
    with httpx2.Client(headers={"Accept": "application/json, text/event-stream"}, **trusting) as http:
        for headers, status in (
            ({}, 401),
            ({"Authorization": "Bearer wrong"}, 401),
            ({"Authorization": "Bearer é".encode()}, 401),
            (bearer | {"Host": "rebound.example"}, 421),
            (bearer | {"Origin": "http://rebound.example"}, 403),
            (bearer | {"Host": "mcp.example"}, 200),
        ):
            response = http.post(endpoint, json=call, headers=headers)
            assert (response.status_code, "[300]" in response.text) == (status, status == 200)


@pytest.mark.parametrize(
    ("url", "arguments", "told"),
    [
        ("", [], "set SQLGATE_URL"),
        ("postgresql://clerk:hunter2@[", [], "set SQLGATE_URL"),
        ("postgresql://clerk:hunter2@127.0.0.1/shop", ["--http", "0.0.0.0:{port}"], "would not be encrypted"),
        ("postgresql://clerk@127.0.0.1/shop", ["--http", "{port}"], "needs a password"),
        ("postgresql://clerk:hunter2@127.0.0.1/shop", ["--allow-plaintext"], "need --http"),
    ],
)
def test_an_unsafe_or_incomplete_start_is_refused(url, arguments, told):
    arguments = [each.format(port=free_port()) for each in arguments]
    result = CliRunner().invoke(main, ["mcp", *arguments], env={"SQLGATE_URL": url})
    assert result.exit_code == 2 and told in result.output and "hunter2" not in result.output
