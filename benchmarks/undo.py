"""How long `sqlgate undo` takes, from the command's start to its end."""

import os
import subprocess
import time
from pathlib import Path
from typing import Final

import click
import psycopg

from sqlgate.demo.gate import COMMAND, LocalGate, isolate_process, local_gate
from sqlgate.demo.postgres import throwaway_postgres

_SCHEMA: Final = """
    CREATE TABLE customers (id int PRIMARY KEY, email text UNIQUE, joined timestamptz);
    CREATE TABLE orders (id int PRIMARY KEY, customer int REFERENCES customers ON DELETE CASCADE,
        total numeric, note text);
    CREATE INDEX ON orders (customer);
    INSERT INTO customers SELECT n, n || '@shop.example', now() FROM generate_series(1, 50000) n;
    INSERT INTO orders SELECT n, (n + 3) / 4, n, 'Leave it at the door' FROM generate_series(1, 200000) n;
    ANALYZE"""
_ACCIDENTS: Final = {
    "An UPDATE of one row": "UPDATE orders SET total = 0 WHERE id = 1",
    "An UPDATE of 100,000 rows": "UPDATE orders SET total = 0 WHERE id <= 100000",
    "A DELETE that cascades to 100,000 rows in all": "DELETE FROM customers WHERE id <= 20000",
}
_POLICY: Final = """[agents.bench]
tables = { "public.*" = ["select", "update", "delete"] }
thresholds = { update = "unlimited", delete = "unlimited" }
budgets = { update = "unlimited", delete = "unlimited" }
undo = { required = true, max_size = "256MB", search = "1m" }
"""
_DIGEST: Final = """SELECT md5(string_agg(ROW(c.*, o.*)::text, '' ORDER BY o.id))
    FROM customers c JOIN orders o ON customer = c.id"""


@click.command()
@click.option("--pg-bin", type=click.Path(path_type=Path), help="Postgres's programs.  [default: embedded]")
def main(pg_bin: Path | None) -> None:
    """Undo three accidents, check the tables, and print a Markdown table."""
    isolate_process()
    with throwaway_postgres(pg_bin) as server, psycopg.connect(server.url(), autocommit=True) as owner:
        owner.execute(_SCHEMA)
        before = owner.execute(_DIGEST).fetchone()
        click.echo("| Undoing | Preview, s | `--commit`, s | Its CPU, s | Its peak MB |\n|---|--:|--:|--:|--:|")
        with local_gate(server.url(), _POLICY) as gate, gate.serving():
            for name, sql in _ACCIDENTS.items():
                with psycopg.connect(gate.url("bench"), autocommit=True) as agent:
                    agent.execute(sql)
                (preview, *_), (seconds, cpu, peak) = _undo(gate), _undo(gate, "--commit")
                if owner.execute(_DIGEST).fetchone() != before:
                    raise click.ClickException(f"the tables are not as they were before {sql}")
                click.echo(f"| {name} | {preview:.1f} | {seconds:.1f} | {cpu:.1f} | {peak:.0f} |")


def _undo(gate: LocalGate, *options: str) -> tuple[float, float, float]:
    started, command = time.perf_counter(), [*COMMAND, "undo", "--agent=bench", "--since=1h", *options]
    with subprocess.Popen(command, cwd=gate.folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException("the undo failed")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


if __name__ == "__main__":
    main()
