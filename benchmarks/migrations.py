"""How long the application waits behind a schema change, and the WAL that a held one writes."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Final

import click
import psycopg

from sqlgate.demo.gate import isolate_process, local_gate
from sqlgate.demo.postgres import throwaway_postgres

_SCHEMA: Final = "CREATE TABLE events AS SELECT n AS id, n AS v FROM generate_series(1, 1000000) n"
_POLICY: Final = """[agents.bench]
tables = { "public.*" = ["select", "update"] }
migrations.schemas = ["public"]
"""
_HELD: Final = ("ALTER TABLE events ALTER v TYPE bigint", "CREATE INDEX ON events (v)", "UPDATE events SET v = v + 1")
_REPORT_SECONDS: Final = 5


@click.command()
@click.option("--pg-bin", type=click.Path(path_type=Path), help="Postgres's programs.  [default: embedded]")
def main(pg_bin: Path | None) -> None:
    """Print a Markdown table."""
    isolate_process()
    with throwaway_postgres(pg_bin) as server, psycopg.connect(server.url(), autocommit=True) as owner:
        owner.execute(_SCHEMA)
        owner.execute("VACUUM ANALYZE events")
        with local_gate(server.url(), _POLICY) as gate, gate.serving():
            urls = gate.url("bench"), server.url()
            click.echo("| | Through the gate | Direct |\n|---|--:|--:|")
            waits = (f"{_longest_read(server.url(), url, f'c{n}'):.2f} s" for n, url in enumerate(urls))
            click.echo(f"| The longest read behind a waiting ALTER | {' | '.join(waits)} |")
            for sql in _HELD:
                sizes = (f"{_wal(server.url(), url, sql):.1f} MB" for url in urls)
                click.echo(f"| WAL of `{sql}` | {' | '.join(sizes)} |")


def _longest_read(direct: str, migrating: str, column: str) -> float:
    """While a report keeps the table open."""
    with contextlib.ExitStack() as opened, ThreadPoolExecutor(2) as pool:
        report, reader, agent = (
            opened.enter_context(psycopg.connect(url, autocommit=True)) for url in (direct, direct, migrating)
        )
        report.execute("BEGIN; SELECT FROM events LIMIT 1")
        pool.submit(report.execute, f"SELECT pg_sleep({_REPORT_SECONDS}); COMMIT")
        change, longest = pool.submit(agent.execute, f"ALTER TABLE events ADD {column} int"), 0.0
        while not change.done():
            started = time.perf_counter()
            reader.execute("SELECT FROM events LIMIT 1")
            longest = max(longest, time.perf_counter() - started)
            time.sleep(0.005)
        change.result()
        return longest


def _wal(direct: str, migrating: str, sql: str) -> float:
    with psycopg.connect(direct, autocommit=True) as owner, psycopg.connect(migrating) as agent:
        [(start,)] = owner.execute("SELECT pg_current_wal_insert_lsn()").fetchall()
        with contextlib.suppress(psycopg.errors.ObjectNotInPrerequisiteState):
            agent.execute(sql)
        agent.rollback()
        [(size,)] = owner.execute("SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", [start]).fetchall()
        return float(size) / (1 << 20)


if __name__ == "__main__":
    main()
