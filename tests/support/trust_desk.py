"""An agent of its own for each test, and the operator's side of it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import pytest
from click.testing import CliRunner

from sqlgate.cli.main import main
from support.waiting import eventually

DENIED, OVER_LIMIT, HELD, CANCELLED = "42501", "54000", "55000", "57014"
WRITER = """
tables.tickets = ["select", "insert", "update", "delete"]
tables.scratch = ["select", "insert", "update", "delete", "truncate"]
tables.customers = ["select", "delete"]
tables.events = ["select", "update"]
tables.open_tickets = ["select", "update"]
functions = ["purge_tickets", "pg_sleep"]
side_effects = { orders = ["delete"], order_items = ["delete"] }
thresholds = { insert = 10, update = 10, delete = 10, select = 50 }
"""
FILL = "INSERT INTO scratch SELECT generate_series(1, 20)"
# psycopg sends a statement with no parameters as a simple Query, unless it wants binary results.
both_protocols = pytest.mark.parametrize("binary", [False, True], ids=["simple", "extended"])


def refusal(connection, sql, parameters=None, **options):
    with pytest.raises(psycopg.Error) as caught:
        connection.execute(sql, parameters, **options)
    return caught.value


def sqlstate(connection, sql, parameters=None, **options):
    """None if it succeeds."""
    try:
        connection.execute(sql, parameters, **options)
    except psycopg.Error as error:
        return error.sqlstate or "lost"
    return None


def all_at_once(connections, sql):
    barrier = threading.Barrier(len(connections))

    def send(connection):
        barrier.wait()
        return sqlstate(connection, sql)

    with ThreadPoolExecutor(len(connections)) as pool:
        return list(pool.map(send, connections))


class Desk:
    def __init__(self, gate, name):
        self.gate, self.name = gate, name
        self.connections = []

    def connect(self, *narrowing, **options):
        url = self.run("agent", "url", self.name, *narrowing) if narrowing else self.gate.url(self.name)
        self.connections.append(psycopg.connect(url, **{"autocommit": True} | options))
        return self.connections[-1]

    def run(self, *args):
        return self.gate.output(*args).strip()

    def fails(self, *args, exit_code=2):
        arguments = ["--config", str(self.gate.config), *map(str, args)]
        result = CliRunner().invoke(main, arguments, env=self.gate.env, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    def listed(self, *args):
        rows = map(json.loads, self.run(*args, "--json").splitlines())
        return [row for row in rows if row["agent"] == self.name]

    def requests(self, *args):
        return self.listed("review", "list", *args)

    def request(self):
        [only] = eventually(self.requests)
        return only

    def approve(self, *args):
        self.run("review", "approve", request := self.request()["id"], *args)
        return request

    def mint(self, operation, table, rows, *args):
        return self.run("token", "mint", self.name, "--operation", operation, "--table", table, "--rows", rows, *args)

    def statements(self, *args):
        return self.listed("ledger", "show", *args)

    def events(self, event):
        return [row["facts"] for row in self.statements("--events") if row.get("event") == event]

    def action(self, action):
        return [facts for facts in self.events("operator") if facts["action"] == action]


class Endpoint(ThreadingHTTPServer):
    """A webhook's receiving end. It answers with `statuses` in turn, then with 200."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook-path"
        self.received, self.statuses, self.answering = [], [], threading.Event()
        self.answering.set()

    def about(self, agent, event):
        posts = [(headers, body, json.loads(body)) for headers, body in self.received]
        return [post for post in posts if (post[2]["agent"], post[2]["event"]) == (agent, event)]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        self.server.received.append((self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.answering.wait()
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass
