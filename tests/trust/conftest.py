"""One gate for each module, on a clock that the tests move."""

import itertools
import threading
import time

import psycopg
import pytest
from support import gate as gates
from support.clocked import Clock
from support.trust_desk import WRITER, Desk, Endpoint
from support.waiting import eventually

_serial = itertools.count(1)


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    """The gate's, and that of the commands that run in this process."""
    clock = Clock(tmp_path_factory.mktemp("clock") / "offset")
    clock.set(time.time())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gates, "COMMAND", clock.command)
        patch.setattr(time, "time", clock.now)
        patch.setenv("no_proxy", "127.0.0.1")
        yield clock


@pytest.fixture(scope="module")
def endpoint():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def gate(start_module_gate, clock, endpoint):
    return start_module_gate(f'webhook.url = "{endpoint.url}"\n[roles.writer]{WRITER}')


@pytest.fixture
def owner(module_shop):
    """A direct connection. Tickets and scratch start afresh."""
    with module_shop.connect() as connection:
        connection.execute(
            "DELETE FROM scratch; DELETE FROM tickets;"
            " INSERT INTO tickets SELECT n, 1, n % 3 = 0, 'text' FROM generate_series(1, 300) AS n"
        )
        yield connection


@pytest.fixture
def count(owner):
    return lambda source: owner.execute(f"SELECT count(*) FROM {source}").fetchone()[0]


@pytest.fixture
def new_agent(gate, owner):
    """Adds an agent that inherits the writer's role, with these further rules."""
    desks = []

    def is_known(desk):
        try:
            return desk.connect()
        except psycopg.OperationalError:
            return None

    def add(rules=""):
        desk = Desk(gate, f"agent{next(_serial)}")
        gate.rewrite_policy(f'{gate.config.read_text()}\n[agents.{desk.name}]\nroles = ["writer"]\n{rules}\n')
        desks.append(desk)
        return desk, eventually(lambda: is_known(desk))

    yield add
    for desk in desks:
        for connection in desk.connections:
            connection.close()
