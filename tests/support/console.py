"""A console in a process of its own, watching a gate from the harness."""

import contextlib
import os
import re
import socket
import subprocess
import sys

import httpx
import psycopg
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sqlgate.demo.postgres import free_port
from support.waiting import eventually

HOSTILE = '</pre></title>"><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}'
HOSTILE_AGENT = '"><img src=x onerror=alert(3)>'
POLICY = f"""
[agents.bot]
tables = {{ "public.*" = ["select", "insert", "update", "delete"] }}
thresholds = {{ delete = 5 }}
budgets = {{ delete = 100 }}
review = {{ delete = 50 }}

[agents.'{HOSTILE_AGENT}']
tables = {{ tickets = ["select"] }}
"""


def refusal(connection, sql, parameters=None):
    with pytest.raises(psycopg.Error) as caught:
        connection.execute(sql, parameters)
    return caught.value


def hold(connection, sql, parameters=None):
    """The id of the request."""
    error = refusal(connection, sql, parameters)
    assert error.sqlstate == "55000", error
    return re.search(r"request (\w+)", str(error))[1]


class Console:
    """It has a policy file of its own, so that `serve` starts no second console."""

    def __init__(self, gate, settings="", **client_options):
        self.gate, self.port = gate, free_port()
        self.url = f"{'https' if 'cert' in settings else 'http'}://127.0.0.1:{self.port}"
        self.config = gate.folder / f"console-{self.port}.toml"
        self.config.write_text(f'{gate.config.read_text()}\n[console]\nlisten = "127.0.0.1:{self.port}"\n{settings}')
        self._log_file = self.config.with_suffix(".log")
        self._client_options = client_options
        self._resources = contextlib.ExitStack()

    def __enter__(self):
        with self._log_file.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "sqlgate", "console", "serve", "--config", self.config],
                env=os.environ | self.gate.env,
                stdout=log,
                stderr=log,
            )
        self._resources.callback(self._process.wait, 30)
        self._resources.callback(self._process.terminate)
        with self._resources:
            eventually(self._is_listening, timeout=60)
            self._resources = self._resources.pop_all()
        return self

    def __exit__(self, *_):
        self._resources.close()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return self._log_file.read_text()

    def key(self, name):
        return self.gate.output("console", "login", name).strip()

    def client(self):
        options = {"follow_redirects": True, "trust_env": False, "timeout": 60} | self._client_options
        return self._resources.enter_context(httpx.Client(base_url=self.url, **options))

    def log_in(self, name, key):
        """The client, and the page that it lands on."""
        client = self.client()
        form = {"name": name, "key": key, "csrf": csrf(client.get("/login"))}
        return client, client.post("/login", data=form)

    def metric(self, name, **labels):
        samples = [
            sample.value
            for family in text_string_to_metric_families(self.client().get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(samples) if samples else None

    def _is_listening(self):
        assert self._process.poll() is None, self.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def csrf(page):
    return re.search(r'name="csrf" value="([^"]+)"', page.text)[1]


def operator_actions(gate, action):
    events = [row for row in gate.ledger("--events") if row.get("event") == "operator"]
    return [row["facts"] | {"agent": row["agent"]} for row in events if row["facts"]["action"] == action]
