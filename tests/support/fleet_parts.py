"""Workers that a test can tell apart, and a network that it can cut."""

import contextlib
import json
import os
import select
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import psycopg

from support.waiting import eventually

POLICY = """
[agents.bot]
tables = { tickets = ["select", "delete"], scratch = ["select", "insert"] }
thresholds = { insert = 5 }
budgets = { delete = 100, select = 2000 }
review = { insert = 50 }

[agents.wary]
tables = { scratch = ["select", "insert"] }
scan = { injection = "read_only" }
budgets = { select = 1000 }

[agents.few]
max_connections = 3

[agents.reader]
tables = { tickets = ["select"] }
"""


def workers_of(gate, count=2):
    """The processes that hold a chain, by their numbers."""

    def found():
        holders = {}
        for child in psutil.Process(gate.process.pid).children():
            with contextlib.suppress(psutil.Error):
                for file in child.open_files():
                    if file.path.endswith(".head") and "/gate-" in file.path:
                        holders[file.path] = child
        return len(holders) == count and [holders[path] for path in sorted(holders)]

    return eventually(found, timeout=60)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Worker:
    """One of two, reached by pausing the other while a connection is accepted."""

    def __init__(self, gate, number):
        self.gate, self._number = gate, number

    @contextlib.contextmanager
    def alone(self):
        other = workers_of(self.gate)[1 - self._number]
        os.kill(other.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(other.pid, signal.SIGCONT)

    def connect(self, agent):
        self.gate.url(agent)
        with self.alone():
            return self.gate.connect(agent)


class Host:
    """A gate of its own, which takes the credentials that `gate` mints."""

    alone = contextlib.nullcontext

    def __init__(self, own, minter):
        self.gate, self._minter = own, minter

    def connect(self, agent):
        self.gate._urls[(agent,)] = self._minter.url(agent).replace(f":{self._minter.port}/", f":{self.gate.port}/")
        return self.gate.connect(agent)


def outcome(connection, sql):
    """The SQLSTATE, "ok", or "closed"."""
    try:
        connection.execute(sql)
    except psycopg.Error as error:
        return error.sqlstate or "closed"
    return "ok"


def admits(member, agent):
    try:
        return member.connect(agent)
    except psycopg.OperationalError:
        return None


def together(work, connections):
    barrier = threading.Barrier(len(connections))

    def run(number):
        barrier.wait()
        return work(number, connections[number])

    with ThreadPoolExecutor(len(connections)) as threads:
        return list(threads.map(run, range(len(connections))))


def listed(gate, *command):
    return [json.loads(line) for line in gate.output(*command, "--json").splitlines()]


class Cable:
    """A TCP relay on loopback. A partition drops bytes without a word; a cut also closes connections."""

    def __init__(self, port):
        self.state = "up"
        self.trips = 0
        self.stall_at, self.stalled = b"", set()
        """A connection that sends these bytes is never answered again, nor closed."""
        self._target, self._peers = port, {}
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self):
        self.state = "closed"
        self._thread.join()
        for end in (self._listener, *self._peers):
            end.close()

    def _run(self):
        while self.state != "closed":
            for end in select.select([self._listener, *self._peers.keys() - self.stalled], [], [], 0.02)[0]:
                if end is self._listener:
                    near, far = end.accept()[0], socket.create_connection(("127.0.0.1", self._target))
                    self._peers |= {near: far, far: near}
                elif end in self._peers:
                    self._relay(end)
            while self.state == "cut" and self._peers:
                self._peers.popitem()[0].close()

    def _relay(self, end):
        with contextlib.suppress(ConnectionError):
            if data := end.recv(1 << 16):
                if self.stall_at and self.stall_at in data:
                    self.stalled |= {end, self._peers[end]}
                elif self.state == "up":
                    self.trips += end.getsockname()[1] == self.port
                    self._peers[end].sendall(data)
                return
        other = self._peers.pop(end)
        self._peers.pop(other).close()
        other.close()
