"""What rounds of seconds cannot show: one connection's effect on another, and memory over minutes."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Final

import click
import psycopg

from benchmarks import databases
from benchmarks.local import new_statement
from benchmarks.rig import Route, Setup, Target, open_target, p99
from sqlgate.demo.gate import isolate_process
from sqlgate.demo.postgres import throwaway_postgres

_SECONDS: Final = 5
_JOBS: Final = ("nothing", "a million-row result", "a 2 MB statement", "a 20 MB statement")


@contextmanager
def _target(route: Route, database: str) -> Iterator[Target]:
    isolate_process()
    with throwaway_postgres(None) as server:
        databases.create(server, database)
        with open_target(route, server, database, _SECONDS, Setup()) as target:
            yield target


def _keep_busy(url: str, job: str) -> None:
    deadline = time.monotonic() + _SECONDS
    with psycopg.connect(url, autocommit=True) as connection:
        while time.monotonic() < deadline:
            if job == "nothing":
                time.sleep(0.1)
            elif job.endswith("result"):
                connection.execute("TABLE source")
            else:
                rows = ",".join(f"({n},'{n:032x}')" for n in range(int(job.split()[1]) * 23_000))
                connection.execute(f"INSERT INTO sink VALUES {rows} -- {time.time()}")


@click.group()
def main() -> None:
    """Long measurements, on a throwaway Postgres."""


@main.command()
def neighbour() -> None:
    """Time a small read while another connection does something huge."""
    routes: tuple[Route, ...] = ("pgbouncer", "sqlgate")
    for route in routes:
        with _target(route, "bulk") as target, ProcessPoolExecutor(1) as other:
            for job in _JOBS:
                busy, timings = other.submit(_keep_busy, target.url, job), []
                with psycopg.connect(target.url, autocommit=True) as connection:
                    while not busy.done():
                        time.sleep(0.002)  # else quiet moments would give nearly all of the timings
                        started = time.perf_counter()
                        connection.execute("TABLE source LIMIT 1")
                        timings.append((time.perf_counter() - started) * 1000)
                busy.result()
                click.echo(f"{route}, beside {job}: p99 {p99(timings):.2f} ms, worst {max(timings):.1f} ms")


@main.command()
@click.option("--minutes", type=click.IntRange(1), default=10, show_default=True)
def soak(minutes: int) -> None:
    """Send ever-new statements, and print the gate's memory each minute."""
    chance, sent = random.Random(0), 0
    with _target("sqlgate", "pgbench") as target, psycopg.connect(target.url, autocommit=True) as connection:
        for minute in range(1, minutes + 1):
            deadline = time.monotonic() + 60
            while time.monotonic() < deadline:
                connection.execute(new_statement(chance))
                sent += 1
            click.echo(f"minute {minute}: {sent:,} statements, {target.resident_bytes() / 2**20:.1f} MB")


if __name__ == "__main__":
    main()
