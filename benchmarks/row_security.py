"""A row filter against the same rule as Postgres's own row security: the plans, and the time of each read."""

import contextlib
import random
import re
import statistics
import time
from pathlib import Path
from typing import Final

import click
import psycopg

from sqlgate.demo.gate import isolate_process, local_gate
from sqlgate.demo.postgres import throwaway_postgres

_RULE: Final = "tenant = 1"  # half of the rows
_DIMENSIONS, _BATCHES = 8, 100
_SCHEMA: Final = """
CREATE EXTENSION vector;
CREATE TABLE docs AS SELECT n AS id, n % 2 AS tenant, CASE n % 2 WHEN 1 THEN (n % 7)::text ELSE 'hidden' END AS note,
    ARRAY[{vector}]::vector({dimensions}) AS embedding FROM generate_series(1, {rows}) AS n;
ALTER TABLE docs ADD PRIMARY KEY (id);
CREATE INDEX ON docs USING hnsw (embedding vector_l2_ops) WITH (m = 8, ef_construction = 16);
CREATE TABLE picks AS SELECT n % {batches} AS batch, (random() * {rows})::int AS doc FROM generate_series(1, 10000) n;
CREATE INDEX ON picks (batch);
CREATE VIEW notes WITH (security_invoker) AS SELECT id, note, embedding FROM docs;
ALTER TABLE docs ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON docs USING ({rule});
CREATE ROLE tenant LOGIN PASSWORD '{password}' IN ROLE pg_read_all_data;
ANALYZE"""
_POLICY: Final = """[agents.bench]
tables = { "*" = ["select"] }
budgets = { select = "unlimited", bytes = "unlimited" }
"""
_NEAREST: Final = "ORDER BY embedding <-> %(near)s::vector LIMIT 10"
_PICKED: Final = "d ON d.id = p.doc WHERE p.batch = %(batch)s"
_READS: Final = {
    "HNSW search": f"SELECT id FROM docs {_NEAREST}",
    "The same, with a cast that fails on hidden rows": f"SELECT id FROM docs WHERE note::int > 0 {_NEAREST}",
    "The same, through a view, with no cast": f"SELECT id FROM notes {_NEAREST}",
    "Primary-key join of 100 rows": f"SELECT d.note FROM picks p JOIN docs {_PICKED}",
    "The join, with that cast": f"SELECT d.note FROM picks p JOIN docs {_PICKED} AND d.note::int > 0",
    "The join, through a view, with no cast": f"SELECT d.note FROM picks p JOIN notes {_PICKED}",
}


def _values(chance: random.Random) -> dict[str, object]:
    return {"near": str([chance.random() for _ in range(_DIMENSIONS)]), "batch": chance.randrange(_BATCHES)}


def _scans(connection: psycopg.Connection, sql: str) -> list[str]:
    plan = connection.execute(f"EXPLAIN {sql}", _values(random.Random(0)))
    return re.findall(r"\w[\w ]* Scan (?:using \w+ )?on docs\w*", "\n".join(line for (line,) in plan))


def _medians(connections: list[psycopg.Connection], sql: str, runs: int) -> list[float]:
    """In milliseconds. Each takes its turn at going first, which warms the cache for the others."""
    chance, timings = random.Random(0), [list[float]() for _ in connections]
    for _ in range(runs):
        values, answers = _values(chance), []
        for index in chance.sample(range(len(connections)), len(connections)):
            started = time.perf_counter()
            answers.append(sorted(connections[index].execute(sql, values)))
            timings[index].append((time.perf_counter() - started) * 1000)
        if any(answer != answers[0] for answer in answers):
            raise click.ClickException(f"the answers differ: {sql}")
    return list(map(statistics.median, timings))


@click.command()
@click.option("--rows", type=click.IntRange(1000), default=1_000_000, show_default=True)
@click.option("--runs", type=click.IntRange(1), default=200, show_default=True)
@click.option("--pg-bin", type=click.Path(path_type=Path), help="Postgres's programs, with pgvector.")
def main(rows: int, runs: int, pg_bin: Path | None) -> None:
    """Print a Markdown table."""
    isolate_process()
    settings = {"fsync": "off", "shared_buffers": "512MB", "maintenance_work_mem": "1GB"}
    with throwaway_postgres(pg_bin, settings=settings) as server, contextlib.ExitStack() as stack:
        with psycopg.connect(server.url(), autocommit=True) as owner:
            sizes = {"rows": rows, "dimensions": _DIMENSIONS, "batches": _BATCHES}
            vector = ", ".join(["random()"] * _DIMENSIONS)
            owner.execute("SET max_parallel_maintenance_workers = 0")
            owner.execute(_SCHEMA.format(vector=vector, rule=_RULE, password=server.password, **sizes))
        urls = [secured := server.url("tenant", "postgres")]
        for upstream, rule in ((secured, ""), (server.url(), f'row_filters.docs = "{_RULE}"')):
            gate = stack.enter_context(local_gate(upstream, _POLICY + rule))
            stack.enter_context(gate.serving())
            urls.append(gate.url("bench"))
        connections = [stack.enter_context(psycopg.connect(url, autocommit=True)) for url in urls]
        click.echo("| Read, ms | Row security, direct | Behind the gate | Row filter | vs direct | Scan of `docs` |")
        click.echo("|---|--:|--:|--:|--:|---|")
        for name, sql in _READS.items():
            direct, behind, filtered = _medians(connections, sql, runs)
            native, own = (", ".join(_scans(connections[index], sql)) for index in (0, -1))
            scan = "the same" if own == native and own else f"{own}, against {native}"
            click.echo(f"| {name} | {direct:.2f} | {behind:.2f} | {filtered:.2f} | {filtered / direct:.2f}x | {scan} |")


if __name__ == "__main__":
    main()
