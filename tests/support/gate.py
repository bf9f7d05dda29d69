"""A real `sqlgate serve`, driven from outside."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading

import psycopg
from click.testing import CliRunner

from sqlgate.cli.main import main
from sqlgate.demo.postgres import free_port
from support.launcher import Fork
from support.proxies import through_chosen_filter
from support.raw import RawClient
from support.waiting import eventually

COMMAND = _UNALTERED = (sys.executable, "-m", "sqlgate")
_one_runner = threading.Lock()  # CliRunner swaps the whole process's streams and environment


class Gate:
    """The address, upstream and state folder come from the environment, so a policy needs only agents."""

    def __init__(self, folder, policy, upstream, env=None, serve_args=()):
        self.folder = folder
        self.config = folder / "sqlgate.toml"
        self.state_dir = folder / "state"
        self.port = free_port()
        self.process = None
        self.env = {
            "SQLGATE_LISTEN": f"127.0.0.1:{self.port}",
            "SQLGATE_UPSTREAM": through_chosen_filter(upstream),
            "SQLGATE_STATE_DIR": str(self.state_dir),
        } | (env or {})
        self._serve_args = serve_args
        self._log_file = folder / "serve.log"
        self._urls = {}
        self._clients = []
        self.rewrite_policy(policy)

    @property
    def log(self):
        """All that the gate has printed, over its restarts."""
        return self._log_file.read_text(errors="replace")

    def url(self, agent, claims=None):
        """The agent's URL, minted on first use."""
        if (key := (agent, *(f"--claim={name}={value}" for name, value in (claims or {}).items()))) not in self._urls:
            self._urls[key] = self.output("agent", "url", *key).strip()
        return self._urls[key]

    def connect(self, agent, claims=None, **options):
        """A psycopg connection, in autocommit unless told otherwise, and closed after the test."""
        self._clients.append(psycopg.connect(self.url(agent, claims), **{"autocommit": True} | options))
        return self._clients[-1]

    def raw(self, agent, claims=None, **parameters):
        """A RawClient that has logged in, closed after the test."""
        self._clients.append(RawClient.connect(self.url(agent, claims), **parameters))
        return self._clients[-1]

    def cli(self, *args, input=None):
        """Run a command in a process of its own. Returns the CompletedProcess, whatever its exit code."""
        return subprocess.run(
            [*COMMAND, *map(str, args)],
            cwd=self.folder,
            env=os.environ | self.env,
            input=input,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def result(self, *args):
        """Run a command in this process, which is much quicker. Returns click's Result, whatever its exit code."""
        with _one_runner:
            return CliRunner().invoke(
                main, ["--config", str(self.config), *map(str, args)], env=self.env, catch_exceptions=False
            )

    def output(self, *args):
        """The stdout of a command that must succeed."""
        result = self.result(*args)
        assert result.exit_code == 0, result.output
        return result.stdout

    def ledger(self, *args):
        return [json.loads(line) for line in self.output("ledger", "show", "--json", *args).splitlines()]

    def rewrite_policy(self, text):
        """Replace the file in one step. The gate takes a moment to notice: poll for the effect."""
        draft = self.config.with_suffix(".draft")
        draft.write_text(text)
        draft.replace(self.config)

    def begin_starting(self):
        arguments, environment = ["serve", *map(str, self._serve_args)], os.environ | self.env
        with self._log_file.open("ab") as log:
            if COMMAND is _UNALTERED and not self._serve_args:
                self.process = Fork(arguments, self.folder, environment, self._log_file)
            else:
                self.process = subprocess.Popen(
                    [*COMMAND, *arguments],
                    cwd=self.folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    def start(self):
        self.begin_starting()
        eventually(self._is_listening, timeout=60)

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"the gate ignored SIGTERM:\n{self.log}") from None

    def kill(self):
        """A crash: SIGKILL to the gate and its workers."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def restart(self):
        """Start again on the same port and state, after stopping if it still runs."""
        self.stop()
        self.start()

    def finish(self):
        for client in self._clients:
            client.close()
        self.stop()
        assert "Traceback (most recent call last)" not in self.log, self.log

    def _is_listening(self):
        assert self.process.poll() is None, f"the gate exited with {self.process.returncode}:\n{self.log}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextlib.contextmanager
def gate_starter(tmp_path_factory, shop):
    """A function that starts gates, in front of `shop` unless it is given another upstream URL."""
    with contextlib.ExitStack() as running:

        def start_gate(policy, *, upstream=None, env=None, serve_args=()):
            gate = Gate(tmp_path_factory.mktemp("gate"), policy, upstream or shop.url, env, serve_args)
            running.callback(gate.finish)
            gate.start()
            return gate

        yield start_gate
