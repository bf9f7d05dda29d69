"""What a schema of thousands of tables costs: to start on, to follow while others change it, and to record."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Final

import click
import psutil
import psycopg

from sqlgate.demo.gate import LocalGate, isolate_process, local_gate
from sqlgate.demo.postgres import throwaway_postgres

_SETTLE_SECONDS: Final = 1.5  # for the gate to notice a change, and to write its record
_SESSIONS: Final = 10
_CHANGES: Final = {
    "new partition": "CREATE TABLE events_1 PARTITION OF events FOR VALUES IN (1)",
    "TRUNCATE": "TRUNCATE t1",
    "keyed temporary table": "CREATE TEMP TABLE kept (id serial PRIMARY KEY, note text)",
    "DROP TABLE": "DROP TABLE events_1",
}
_MAY_CREATE: Final = """
[agents.maker]
tables = { "public.*" = ["select"], "pg_temp.*" = ["create", "select"], "made.*" = ["create"] }
"""


def _create(url: str, tables: int, columns: int) -> None:
    others = "".join(f", c{number} integer" for number in range(3, columns + 1))
    with psycopg.connect(url, autocommit=True) as connection:
        for number in range(tables):
            connection.execute(f"CREATE TABLE t{number} (id bigserial PRIMARY KEY, label text NOT NULL{others})")
        connection.execute("CREATE TABLE events (day integer) PARTITION BY LIST (day); CREATE SCHEMA made")
        connection.execute("VACUUM ANALYZE")


@dataclass(frozen=True)
class _Rig:
    gate: LocalGate
    process: psutil.Process
    neighbour: psycopg.Connection

    def cpu(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def server_cpu(self) -> float:
        """Of the backends that serve the gate."""
        backends = self.neighbour.execute(
            "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for (pid,) in backends)

    def ledger_bytes(self) -> int:
        folders = (self.gate.state_dir / name for name in ("ledger", "details"))
        return sum(path.stat().st_size for folder in folders for path in folder.iterdir())

    def cost(self, work: Callable[[], object]) -> str:
        time.sleep(_SETTLE_SECONDS)
        cpu, size = self.cpu(), self.ledger_bytes()
        work()
        time.sleep(_SETTLE_SECONDS)
        return f"{self.cpu() - cpu:.2f} s of the gate's CPU, {(self.ledger_bytes() - size) / 1000:.1f} kB of ledger"


@contextlib.contextmanager
def _reading(url: str) -> Iterator[list[float]]:
    """The seconds that each of an agent's reads took, 200 a second."""
    timings, done = list[float](), threading.Event()

    def read(connection: psycopg.Connection) -> None:
        while not done.wait(0.005):
            started = time.perf_counter()
            connection.execute("SELECT id FROM t0", prepare=False)
            timings.append(time.perf_counter() - started)

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("SELECT id FROM t0")
        reader = threading.Thread(target=read, args=(connection,))
        reader.start()
        try:
            yield timings
        finally:
            done.set()
            reader.join()


def _figures(rig: _Rig, reader_url: str, maker_url: str, seconds: int) -> Iterator[tuple[str, str]]:
    neighbour = rig.neighbour
    with psycopg.connect(reader_url, autocommit=True) as agent:
        agent.execute("SELECT id FROM t0")
        yield "Start and first read", f"{rig.cpu():.2f} s of the gate's CPU, {rig.server_cpu():.2f} s of the server's"
        yield "The gate's memory", f"{rig.process.memory_info().rss / 1e6:.0f} MB"
        yield "Idle", rig.cost(lambda: None)

        def change_and_read(sql: str) -> None:
            neighbour.execute(sql)
            time.sleep(1)  # the read is then judged under the new catalog
            agent.execute("TABLE t0")

        for name, sql in _CHANGES.items():
            yield f"A neighbour's {name}", rig.cost(partial(change_and_read, sql))
        neighbour.execute("DISCARD TEMP")
        with _reading(reader_url) as timings:
            for sql in _CHANGES.values():
                neighbour.execute(sql)
                time.sleep(_SETTLE_SECONDS)
        yield "An agent's longest wait during those four", f"{max(timings) * 1000:.0f} ms"
        before = rig.server_cpu()
        for _ in range(seconds):
            neighbour.execute("CREATE TEMP TABLE brief (id serial PRIMARY KEY, note text) ON COMMIT DROP")
            time.sleep(1)
        share = (rig.server_cpu() - before) / seconds
        yield "Server CPU, beside one temporary table a second", f"{share:.1%} of a core"
    with contextlib.ExitStack() as stack:
        first, *sessions = (
            stack.enter_context(psycopg.connect(maker_url, autocommit=True)) for _ in range(_SESSIONS + 1)
        )
        yield "An agent's temporary table", rig.cost(lambda: first.execute("CREATE TEMP TABLE own (id integer)"))
        yield "An agent's CREATE TABLE", rig.cost(lambda: first.execute("CREATE TABLE made.own (id integer)"))
        resident = rig.process.memory_info().rss
        for session in sessions:
            session.execute("CREATE TEMP TABLE own (id serial PRIMARY KEY)")
            session.execute("TABLE own")
        grown = rig.process.memory_info().rss - resident
        yield "Ten sessions with a temporary table each", f"{grown / 1e6:+.1f} MB"


@click.command()
@click.option("--tables", type=click.IntRange(2), default=5000, show_default=True)
@click.option("--columns", type=click.IntRange(2), default=10, show_default=True)
@click.option("--seconds", type=click.IntRange(1), default=20, show_default=True, help="For the server's CPU.")
@click.option("--pg-bin", type=click.Path(path_type=Path), help="Postgres's programs.  [default: embedded]")
def main(tables: int, columns: int, seconds: int, pg_bin: Path | None) -> None:
    """Measure a gate with the policy that `sqlgate init` writes, and print a Markdown table."""
    isolate_process()
    with throwaway_postgres(pg_bin, settings={"fsync": "off", "shared_buffers": "512MB"}) as server:
        _create(server.url(), tables, columns)
        measure(server.url(), seconds)


def measure(url: str, seconds: int) -> None:
    with local_gate(url, "") as gate, psycopg.connect(url, autocommit=True) as neighbour:
        gate.config.unlink()
        gate.run("init", "--upstream", url, "--agent", "reader", "--seconds", "5")
        gate.config.write_text(gate.config.read_text() + _MAY_CREATE)
        os.environ |= {"SQLGATE_LISTEN": f"127.0.0.1:{gate.port}", "SQLGATE_UPSTREAM": url}
        urls = gate.url("reader"), gate.url("maker")
        with gate.serving() as process:
            click.echo("| | |\n|---|---|")
            for name, figure in _figures(_Rig(gate, psutil.Process(process.pid), neighbour), *urls, seconds):
                click.echo(f"| {name} | {figure} |")


if __name__ == "__main__":
    main()
