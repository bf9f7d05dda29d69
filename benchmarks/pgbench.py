"""Measurements that pgbench drives."""

import contextlib
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Final

import psycopg

from benchmarks.rig import Sample, Target, p99, program
from sqlgate.errors import SqlgateError

# The same 1,000 rows in a table of any size, so that what differs is not the buffer cache.
_UPDATE: Final = "\\set id random(1, 1000)\nUPDATE counters SET n = n + 1 WHERE id = :id;\n"
_HOLDERS: Final = 90
_LOCKS_EACH: Final = 100


def _run(target: Target, options: list[str], script: str = "", length: str = "") -> tuple[float, list[float]]:
    """Transactions a second, and each one's milliseconds."""
    # The embedded server's own pgbench is built without TLS.
    own = None if target.url.endswith("sslmode=require") else target.server
    with tempfile.TemporaryDirectory() as folder:
        command = [program("pgbench", own), "--no-vacuum", "--log", length or f"--time={target.seconds}"]
        done = subprocess.run(
            [*command, *options, target.url], input=script, cwd=folder, capture_output=True, text=True
        )
        rate = re.search(r"^tps = ([\d.]+)", done.stdout, re.MULTILINE)
        if done.returncode or not rate:
            raise SqlgateError(f"pgbench failed through {target.route}: {done.stderr.strip()}")
        lines = (line for log in Path(folder).iterdir() for line in log.read_text().splitlines())
        return float(rate[1]), [int(line.split()[2]) / 1000 for line in lines]


def select_only(target: Target, mode: str, clients: int) -> Sample:
    rate, latencies = _run(target, ["-S", f"--protocol={mode}", f"--client={clients}"])
    return Sample(rate, len(latencies), p99(latencies))


def connect_each_time(target: Target, clients: int) -> Sample:
    rate, latencies = _run(target, ["-S", "--connect", f"--client={clients}", f"--jobs={clients}"])
    return Sample(rate, len(latencies), p99(latencies))


def mixed_traffic(target: Target, statements: int) -> None:
    """Fills the ledger: two fifths simple reads, as many prepared, and a fifth in transactions that write."""
    for options, share in (("-S", 10), ("-S --protocol=prepared", 10), ("-N", 100)):
        _run(target, [*options.split(), "--client=4"], length=f"--transactions={statements // share}")


def simple_update(target: Target, clients: int) -> Sample:
    rate, latencies = _run(target, ["-N", f"--client={clients}"])
    return Sample(rate, 5 * len(latencies), p99(latencies))  # BEGIN, UPDATE, SELECT, INSERT, END


def one_row_update(target: Target) -> Sample:
    _, latencies = _run(target, ["--file=-"], _UPDATE)
    return Sample(statistics.median(latencies), len(latencies), p99(latencies))


def update_beside_locks(target: Target, among: int) -> Sample:
    with contextlib.ExitStack() as holders:
        for holder in range(_HOLDERS):
            tables = (f"t{(holder * _LOCKS_EACH + n) % among}" for n in range(_LOCKS_EACH))
            connection = holders.enter_context(psycopg.connect(target.direct_url))
            connection.execute(f"LOCK {', '.join(tables)} IN ACCESS SHARE MODE")
        return one_row_update(target)
