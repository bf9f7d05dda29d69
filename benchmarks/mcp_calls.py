"""Measurements of `sqlgate mcp`, as its client sees them over stdio."""

import statistics
import time
from typing import Any

import anyio
from mcp import Client, StdioServerParameters

from benchmarks.rig import Sample, Target, p99
from sqlgate.demo.gate import COMMAND
from sqlgate.errors import SqlgateError


def call(target: Target, tool: str, arguments: dict[str, Any]) -> Sample:
    server = StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], "mcp"], env={"SQLGATE_URL": target.url})
    timings: list[float] = []

    async def run() -> None:
        async with Client(server) as client:
            await client.call_tool(tool, arguments)  # the first one also connects
            while sum(timings) < 1000 * target.seconds:
                started = time.perf_counter()
                if (result := await client.call_tool(tool, arguments)).is_error:
                    raise SqlgateError(f"the {tool} tool failed: {result.content}")
                timings.append((time.perf_counter() - started) * 1000)

    anyio.run(run)
    return Sample(statistics.median(timings), p99_ms=p99(timings))
