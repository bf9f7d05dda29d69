import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
from support import faults_books
from support.faults_rig import ForkedGate


@pytest.fixture(scope="session")
def launcher():
    command = [sys.executable, "-P", Path(__file__).parents[1] / "support" / "faults_launcher.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        yield process


@pytest.fixture
def fork_gate(launcher, tmp_path):
    """Starts the test's one gate."""
    with contextlib.ExitStack() as running:

        def start(policy, upstream, env=None):
            gate = ForkedGate(launcher, tmp_path, policy, upstream, env)
            running.callback(gate.finish)
            gate.start()
            return gate

        yield start


@pytest.fixture
def open_books(fork_gate):
    """Starts a gate before a shop, and returns the books of what is written through it."""

    def start(shop, *, upstream=None, env=None):
        shop.run(faults_books.TABLE)
        return faults_books.Books(fork_gate(faults_books.policy(), upstream or shop.url, env), shop)

    return start
