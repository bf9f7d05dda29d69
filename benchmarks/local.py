"""Measurements that need no proxy: judging new statements, and starting the command."""

import gc
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from benchmarks.rig import Sample, Target, p99
from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.reader import read_catalog
from sqlgate.demo.gate import COMMAND
from sqlgate.policy.model import Agent
from sqlgate.wire.conninfo import Upstream

_SMALLEST, _LARGEST = 100, 5000  # bytes
_GC_THRESHOLD: Final = 20_000  # that of `serve`
_TERMS: Final = (
    "a.abalance + {n}",
    "coalesce(sum(a.abalance) OVER (PARTITION BY a.bid), {n})",
    "CASE WHEN b.bbalance > {n} THEN 'rich' ELSE lower(a.filler) END",
    "(SELECT max(t.tbalance) FROM pgbench_tellers t WHERE t.bid = a.bid AND t.tid <> {n})",
)


def new_statement(chance: random.Random, scale: int = 1) -> bytes:
    """Fresh aliases, as well as fresh constants, so that no cache can have seen its shape."""
    tail = f" FROM pgbench_accounts a JOIN pgbench_branches b USING (bid) WHERE aid = {chance.randrange(99)}"
    size, sql = scale * chance.randint(_SMALLEST, _LARGEST), f"SELECT aid AS c{chance.getrandbits(48)}"
    while len(sql) + len(tail) < size:
        sql += f", {chance.choice(_TERMS).format(n=chance.randrange(1000))} AS c{chance.getrandbits(16)}"
    return (sql + tail).encode()


@contextmanager
def _collector_as_in_a_gate() -> Iterator[None]:
    """Python's default would time full collections of the catalog and the modules, which `serve` never makes."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)


def admission(target: Target) -> Sample:
    agent = Agent.model_validate({"tables": {"public.*": ["select"]}})
    judge = Judge(Permissions(agent, read_catalog(Upstream.parse(target.direct_url))), "public")
    chance = random.Random(0)
    waiting: list[bytes] = []

    def admit() -> None:
        if refusal := judge.admit(waiting.pop()).refusal:
            raise refusal

    with _collector_as_in_a_gate():
        timings = target.timings(admit, before=lambda: waiting.append(new_statement(chance, target.scale)))
    return Sample(statistics.median(timings), p99_ms=p99(timings))


def start_up(target: Target) -> Sample:
    command = (*COMMAND, "--help") if target.route == "sqlgate" else (sys.executable, "-c", "import click")
    timings = target.timings(lambda: subprocess.run(command, check=True, capture_output=True))
    return Sample(statistics.median(timings))
