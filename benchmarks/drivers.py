"""Measurements that psycopg and asyncpg drive. Each checks that all of the rows arrived."""

import asyncio
import contextlib
import statistics
from collections.abc import Callable
from typing import Final

import asyncpg
import psycopg

from benchmarks.databases import MILLION
from benchmarks.rig import Sample, Target, p99
from sqlgate.errors import SqlgateError

_IDLE: Final = 1000
_CHUNK: Final = 1 << 16


def _expect_rows(found: int, wanted: int) -> None:
    if found != wanted:
        raise SqlgateError(f"{found} rows arrived, not {wanted}")


def _sample(timings: list[float], statements_each: int = 1) -> Sample:
    return Sample(statistics.median(timings), len(timings) * statements_each, p99(timings))


def _batch(target: Target) -> list[tuple[int, str]]:
    return [(n, f"label {n}") for n in range(1000 * target.scale)]


def _filling_sink(target: Target, fill: Callable[[], object], rows: int) -> list[float]:
    with psycopg.connect(target.direct_url, autocommit=True) as owner:
        timings = target.timings(fill, before=lambda: owner.execute("TRUNCATE sink"))
        ((found,),) = owner.execute("SELECT count(*) FROM sink")
    _expect_rows(found, rows)
    return timings


def psycopg_executemany(target: Target) -> Sample:
    batch = _batch(target)
    with psycopg.connect(target.url) as connection:

        def fill() -> None:
            connection.cursor().executemany("INSERT INTO sink VALUES (%s, %s)", batch)
            connection.commit()

        return _sample(_filling_sink(target, fill, len(batch)), len(batch))


def asyncpg_executemany(target: Target) -> Sample:
    batch = _batch(target)
    with asyncio.Runner() as runner:
        connection = runner.run(asyncpg.connect(target.url))

        def fill() -> None:
            runner.run(connection.executemany("INSERT INTO sink VALUES ($1, $2)", batch))

        try:
            return _sample(_filling_sink(target, fill, len(batch)), len(batch))
        finally:
            runner.run(connection.close())


def big_select(target: Target) -> Sample:
    """The rows stay in libpq: making Python objects of them would hide the proxy's share."""
    with psycopg.connect(target.url, autocommit=True) as connection:
        rows = MILLION * target.scale
        return _sample(target.timings(lambda: _expect_rows(connection.execute("TABLE source").rowcount, rows)))


def copy_out(target: Target) -> Sample:
    """With asyncpg, which takes the rows in chunks where psycopg would take them one by one."""
    with asyncio.Runner() as runner:
        connection = runner.run(asyncpg.connect(target.url))

        async def discard(_chunk: bytes) -> None:
            pass

        def drain() -> None:
            tag = runner.run(connection.copy_from_table("source", output=discard))
            _expect_rows(int(tag.removeprefix("COPY ")), MILLION * target.scale)

        try:
            return _sample(target.timings(drain))
        finally:
            runner.run(connection.close())


def copy_in(target: Target) -> Sample:
    data = b"".join(b"%d\t%032x\n" % (n, n) for n in range(MILLION * target.scale))
    with psycopg.connect(target.url, autocommit=True) as connection:

        def fill() -> None:
            with connection.cursor().copy("COPY sink FROM STDIN") as copy:
                for start in range(0, len(data), _CHUNK):
                    copy.write(data[start : start + _CHUNK])

        return _sample(_filling_sink(target, fill, MILLION * target.scale))


def idle_memory(target: Target) -> Sample:
    """Kilobytes of the proxy's for each connection that has run a statement."""
    with contextlib.ExitStack() as connections:

        def connect() -> None:
            connection = connections.enter_context(psycopg.connect(target.url, autocommit=True))
            connection.execute("SELECT n FROM counters WHERE id = 1")

        connect()  # what is loaded once is no cost of a connection
        before = target.resident_bytes()
        for _ in range(_IDLE):
            connect()
        return Sample((target.resident_bytes() - before) / _IDLE / 1024)
