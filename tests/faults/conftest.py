import contextlib

import pytest
from support import faults_books
from support.faults_rig import FaultyGate


@pytest.fixture
def faulty_gate(tmp_path):
    """Starts the test's one gate."""
    with contextlib.ExitStack() as running:

        def start(policy, upstream, env=None):
            gate = FaultyGate(tmp_path, policy, upstream, env)
            running.callback(gate.finish)
            gate.start()
            return gate

        yield start


@pytest.fixture
def open_books(faulty_gate):
    """Starts a gate before a shop, and returns the books of what is written through it."""

    def start(shop, *, upstream=None, env=None):
        shop.run(faults_books.TABLE)
        return faults_books.Books(faulty_gate(faults_books.policy(), upstream or shop.url, env), shop)

    return start
