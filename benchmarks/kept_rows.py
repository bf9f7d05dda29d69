"""What keeping changed rows adds to a write, on a small table and a large one.

Two agents of one gate, with `undo.keep` on and off, take turns statement by statement.
"""

import statistics
import time
from pathlib import Path
from typing import Final

import click
import psycopg

from benchmarks.rig import SERVER_SETTINGS, Setup, open_target
from sqlgate.demo.gate import isolate_process
from sqlgate.demo.postgres import throwaway_postgres

_RULES: Final = """
agents.kept.roles = ["unhindered"]
agents.off = { roles = ["unhindered"], undo.keep = "off" }
"""
_SCHEMA: Final = """
CREATE TABLE orders (id int, customer int, total numeric, note text);
CREATE TABLE customers (id int, name text, seen timestamptz DEFAULT now());
INSERT INTO customers SELECT n, 'customer ' || n FROM generate_series(1, {rows} / 2) n;
INSERT INTO orders SELECT n, (n + 1) / 2, n % 1000, 'order ' || n FROM generate_series(1, {rows}) n;
ALTER TABLE customers ADD PRIMARY KEY (id);
ALTER TABLE orders ADD PRIMARY KEY (id), ADD FOREIGN KEY (customer) REFERENCES customers ON DELETE CASCADE;
CREATE INDEX ON orders (customer);
ANALYZE; CHECKPOINT
"""
_WRITES: Final = {
    "One-row UPDATE": "UPDATE orders SET total = total + 1 WHERE id = %s",
    "One-row INSERT": "INSERT INTO orders VALUES (-%s::int, NULL, 1, 'new')",
    "DELETE that cascades to two rows": "DELETE FROM customers WHERE id = %s",
}
_RUNS: Final = 1000


def _medians(connections: list[psycopg.Connection], sql: str, step: int, *, prepare: bool) -> list[float]:
    timings: list[list[float]] = [[] for _ in connections]
    for number in range(_RUNS * len(connections)):
        connection, key = connections[number % len(connections)], (2 * number + prepare) * step + 1
        cursor = connection.cursor() if prepare else psycopg.ClientCursor(connection)
        started = time.perf_counter()
        cursor.execute(sql.encode(), (key,), prepare=prepare)
        timings[number % len(connections)].append(time.perf_counter() - started)
    return [statistics.median(each) * 1000 for each in timings]


@click.command()
@click.option("--rows", type=int, multiple=True, default=(10_000, 10_000_000), show_default=True)
@click.option("--pg-bin", type=click.Path(exists=True, path_type=Path), help="The folder with initdb and postgres.")
def main(rows: tuple[int, ...], pg_bin: Path | None) -> None:
    click.echo("| Write | Rows | Protocol | Kept, ms | Off, ms | Ratio |\n|---|--:|---|--:|--:|--:|")
    isolate_process()
    with (
        throwaway_postgres(pg_bin, settings=SERVER_SETTINGS) as server,
        psycopg.connect(server.url(), autocommit=True) as admin,
    ):
        for size in rows:
            admin.execute(f"CREATE DATABASE rows_{size}".encode())
            with psycopg.connect(server.url(dbname=f"rows_{size}"), autocommit=True) as owner:
                owner.execute(_SCHEMA.format(rows=size).encode())
            with open_target("sqlgate", server, f"rows_{size}", 0, Setup(_RULES)) as target:
                urls = [target.gate.url(agent) for agent in ("kept", "off") if target.gate]
                connections = [psycopg.connect(url, autocommit=True) for url in urls]
                for name, sql in _WRITES.items():
                    for prepare in (True, False):
                        kept, off = _medians(connections, sql, size // (10 * _RUNS), prepare=prepare)
                        protocol = "prepared" if prepare else "simple"
                        click.echo(f"| {name} | {size:,} | {protocol} | {kept:.2f} | {off:.2f} | {kept / off:.2f}x |")
                for connection in connections:
                    connection.close()


if __name__ == "__main__":
    main()
