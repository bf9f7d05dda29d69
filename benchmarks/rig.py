"""The three ways to one database, and what a measurement of one of them gives."""

import contextlib
import os
import secrets
import shutil
import statistics
import subprocess
import threading
import time
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

import psutil
import psycopg
import tomlkit

import sqlgate
from sqlgate.demo.gate import LocalGate, listening, local_gate
from sqlgate.demo.postgres import Postgres, as_server, free_port
from sqlgate.errors import SqlgateError

Route = Literal["direct", "pgbouncer", "sqlgate"]
ROUTES: Final[tuple[Route, ...]] = ("direct", "pgbouncer", "sqlgate")
MAX_CONNECTIONS: Final = 1100
SERVER_SETTINGS: Final = {"fsync": "on", "shared_buffers": "256MB", "max_wal_size": "4GB"}

# Limits that are out of reach rather than "unlimited", so that every one is still counted and checked.
_LIMITS: Final = ", ".join(f"{key} = {10**14}" for key in ("insert", "update", "delete", "select", "bytes"))
_POLICY: Final = f"""[roles.unhindered]
tables = {{ "public.*" = ["select", "insert", "update", "delete"] }}
thresholds = {{ {_LIMITS} }}
budgets = {{ {_LIMITS} }}
"""


@dataclass(frozen=True)
class Sample:
    value: float
    statements: int = 0
    """How many went through the proxy, or 0 where its CPU per statement would mean nothing."""
    p99_ms: float | None = None
    peak_bytes: int = 0
    """Of the command that was measured, if that was not the gate."""


class Setup(NamedTuple):
    """How the gate runs."""

    rules: str = ""
    """More of the policy file, in dotted keys. The agent is `bench`."""
    workers: int = 1
    tls: bool = False
    shared_store: bool = False
    starter: bool = False
    """The rules are laid over the policy that `sqlgate init` writes."""
    claims: Mapping[str, object] = {}


@dataclass(frozen=True)
class Target:
    route: Route
    url: str
    server: Postgres
    direct_url: str
    seconds: int
    proxy: psutil.Process | None
    gate: LocalGate | None = None
    scale: int = 1
    """What the sizes of jobs are multiplied by."""

    @property
    def own_gate(self) -> LocalGate:
        if self.gate is None:
            raise SqlgateError("this workload runs only through sqlgate")
        return self.gate

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:4]) for process in self._processes())

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._processes())

    @contextlib.contextmanager
    def watching_memory(self, *, closely: bool = False) -> Iterator[list[int]]:
        """The resident bytes of the proxy's main process or, at a cost in time, of all its processes."""
        seen, done = [0], threading.Event()

        def watch(process: psutil.Process) -> None:
            while not done.wait(0.02 if closely else 0.1):
                with contextlib.suppress(psutil.NoSuchProcess):
                    seen.append(self.resident_bytes() if closely else process.memory_info().rss)

        with ThreadPoolExecutor(1) as pool:
            if self.proxy:
                pool.submit(watch, self.proxy)
            try:
                yield seen
            finally:
                done.set()

    def _processes(self) -> list[psutil.Process]:
        return [self.proxy, *self.proxy.children(recursive=True)] if self.proxy else []

    def timings(self, work: Callable[[], object], before: Callable[[], object] = lambda: None) -> list[float]:
        """Milliseconds for each of as many calls as fit in the time allowed, and at least one."""
        found: list[float] = []
        deadline = time.perf_counter() + self.seconds
        while not found or time.perf_counter() < deadline:
            before()
            started = time.perf_counter()
            work()
            found.append((time.perf_counter() - started) * 1000)
        return found


def p99(milliseconds: Sequence[float]) -> float | None:
    return statistics.quantiles(milliseconds, n=100)[-1] if len(milliseconds) >= 100 else None


def program(name: str, server: Postgres | None = None) -> str:
    folders = [*([str(server.bin_dir)] if server else []), os.environ.get("PATH", ""), "/usr/sbin"]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise SqlgateError(f"{name} is not installed: on Debian, apt install openssl pgbouncer postgresql")


@contextlib.contextmanager
def open_target(route: Route, server: Postgres, database: str, seconds: int, setup: Setup) -> Iterator[Target]:
    """Each proxy runs only while it is measured, so that it starts alike and takes no time from another."""
    direct = server.url(dbname=database)
    if route == "direct":
        yield Target(route, direct, server, direct, seconds, None)
    elif route == "pgbouncer":
        with _pgbouncer(server, database) as (url, pid):
            yield Target(route, url, server, direct, seconds, psutil.Process(pid))
    else:
        with local_gate(direct, "") as gate:
            _write_policy(gate, server, direct, setup)
            url = sqlgate.mint_url("bench", setup.claims, config=gate.config)
            url = f"{url.partition('?')[0]}?sslmode=require" if setup.tls else url
            with gate.serving(f"--workers={setup.workers}") as process:
                yield Target(route, url, server, direct, seconds, psutil.Process(process.pid), gate)


def _write_policy(gate: LocalGate, server: Postgres, upstream: str, setup: Setup) -> None:
    site = tomllib.loads(gate.config.read_text())
    policy = tomllib.loads(f'{setup.rules}\nagents.bench.roles = ["unhindered"]\n{_POLICY}')
    if setup.starter:
        gate.run("init", "--force", "--agent=bench", f"--upstream={upstream}")
        starter, agent = tomllib.loads(gate.config.read_text())["agents"]["bench"], policy["agents"]["bench"]
        del agent["roles"]
        policy["agents"]["bench"] = starter | agent | {"budgets": policy["roles"]["unhindered"]["budgets"]}
    if setup.tls:
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout gate.key -out gate.crt"
        subprocess.run([program("openssl"), *request.split()], cwd=gate.folder, check=True, capture_output=True)
        site["tls"] = {"cert": "gate.crt", "key": "gate.key"}
    if setup.shared_store:
        with psycopg.connect(server.url(), autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {(name := f'store_{secrets.token_hex(4)}')}")
        site["store"] = server.url(dbname=name)
    gate.config.write_text(tomlkit.dumps(site | policy))


@contextlib.contextmanager
def _pgbouncer(server: Postgres, database: str) -> Iterator[tuple[str, int]]:
    """In session mode: one server connection for each client, as in sqlgate."""
    port, log = free_port(), server.folder / "pgbouncer.log"
    users = server.write("pgbouncer.users", f'"postgres" "{server.password}"\n'.encode())
    settings = f"""[databases]
{database} = host=127.0.0.1 port={server.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {users}
pool_mode = session
max_client_conn = {MAX_CONNECTIONS}
default_pool_size = {MAX_CONNECTIONS}
"""
    command = [program("pgbouncer", server), str(server.write("pgbouncer.ini", settings.encode()))]
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, **as_server())
    with listening(process, port, log):
        yield f"postgresql://postgres:{server.password}@127.0.0.1:{port}/{database}", process.pid
