"""Measurements of what works from a gate's ledger: replay, export, search and undo."""

import statistics
import subprocess
import time
from dataclasses import replace
from typing import Final

import psutil
import psycopg

from benchmarks import pgbench
from benchmarks.rig import Sample, Target
from sqlgate.console.search import search
from sqlgate.demo.gate import COMMAND
from sqlgate.errors import SqlgateError
from sqlgate.ledger.proof import Proof

_DIGEST: Final = """SELECT md5(string_agg(ROW(c.*, o.*)::text, '' ORDER BY o.id))
    FROM customers c JOIN orders o ON customer = c.id"""


def _run(target: Target, *arguments: str) -> tuple[float, int]:
    """Seconds from the command's start to its end, and its peak memory."""
    started, folder = time.perf_counter(), target.own_gate.folder
    with (
        psutil.Popen([*COMMAND, *arguments], cwd=folder, stdout=subprocess.DEVNULL) as process,
        replace(target, proxy=process).watching_memory() as resident,
    ):
        process.communicate()
        seconds, status = time.perf_counter() - started, process.returncode
    if status:
        raise SqlgateError(f"`sqlgate {' '.join(arguments)}` failed")
    return seconds, max(resident)


def through_ledger(target: Target, command: str, statements: int) -> Sample:
    """Statements a second."""
    pgbench.mixed_traffic(target, statements := statements * target.scale)
    seconds, peak = _run(target, *command.split())
    return Sample(statements / seconds, peak_bytes=peak)


def console_search(target: Target, statements: int) -> Sample:
    """For text that only the oldest statement has, so that every record is read and proven."""
    with psycopg.connect(target.url, autocommit=True) as connection:
        connection.execute("SELECT 'needle'")
    pgbench.mixed_traffic(target, statements * target.scale)

    def find() -> None:
        if len(search(target.own_gate.state_dir, {"text": "needle"}, Proof()).entries) != 1:
            raise SqlgateError("the search did not find its one statement")

    return Sample(statistics.median(target.timings(find)))


def undo(target: Target, accident: str) -> Sample:
    with psycopg.connect(target.direct_url, autocommit=True) as owner:
        before = owner.execute(_DIGEST).fetchone()
        with psycopg.connect(target.url, autocommit=True) as agent:
            agent.execute(accident)
        seconds, peak = _run(target, "undo", "--agent=bench", "--since=1h", "--commit")
        if owner.execute(_DIGEST).fetchone() != before:
            raise SqlgateError(f"the tables are not as they were before {accident}")
    return Sample(seconds, peak_bytes=peak)
