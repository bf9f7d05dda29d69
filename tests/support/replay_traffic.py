"""Varied, seeded traffic, and helpers for replaying it."""

import contextlib
import json
import random

import psycopg
from click.testing import CliRunner

from sqlgate.cli.main import main

POLICY = """
[agents.clerk]
functions = ["purge_tickets", "order_total"]
side_effects = { audit_log = ["insert"] }
masks = { "customers.ssn" = "hash" }
scan = { deny_patterns = ["forbidden"] }
review = { delete = 15, risk = 0.95 }
thresholds = { select = 120, insert = 30, update = 20, delete = 8 }
budgets = { select = 1500, update = 90 }
[agents.clerk.tables]
customers = ["select", "update"]
orders = ["select", "insert", "update", "delete"]
tickets = ["select", "insert", "update", "delete"]
events = ["select", "update"]
scratch = ["select", "insert", "update", "delete", "truncate"]
refunds = ["insert"]
partners = ["insert"]
"made_*" = ["create", "insert", "select", "drop"]

[agents.tenant]
tables = { tickets = ["select", "update", "delete"] }
row_filters = { tickets = "customer_id <= 10" }
hours = { delete = [] }
rate = { statements = 12, window = "1h" }
"""


def run(gate, *args):
    """In this process, whatever the exit code."""
    arguments = ["--config", str(gate.config), *map(str, args)]
    return CliRunner().invoke(main, arguments, env=gate.env, catch_exceptions=False)


def lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def attempt(connection, sql, parameters=None):
    with contextlib.suppress(psycopg.Error):
        connection.execute(sql, parameters)


def _statement(dice):
    n, start = dice.choice([1, 3, 7, 12, 25, 40]), dice.randrange(1, 250)
    span = f"id BETWEEN {start} AND {start + n - 1}"
    return dice.choice(
        [
            (f"SELECT * FROM tickets LIMIT {n * 5}", None),
            ("SELECT name, ssn FROM customers WHERE id <= %s", [n]),
            ("SELECT * FROM secrets", None),
            ("SELECT * FROM made_nothing", None),
            ("SELECT pg_read_file('x')", None),
            ("SELEC 1", None),
            ("SELECT 1 / 0", None),
            ("SELECT %s::text", [dice.choice(["fine", "forbidden"])]),
            ("SET role = postgres", None),
            ("SET TIME ZONE 'Asia/Tokyo'", None),
            (f"UPDATE tickets SET body = 'seen' WHERE {span}", None),
            (f"UPDATE tickets SET open = NOT open WHERE {span} RETURNING id", None),
            (f"DELETE FROM tickets WHERE {span}", None),
            (f"DELETE FROM orders WHERE id = {start}", None),
            (f"UPDATE events SET year = 4051 - year WHERE id <= {n}", None),
            ("INSERT INTO scratch SELECT g, %b FROM generate_series(1, %b::int) g", ["é", n]),
            (f"INSERT INTO refunds VALUES ({n}, 1.5)", None),
            ("INSERT INTO partners VALUES ('acme')", None),
            (f"SELECT purge_tickets({n})", None),
            ("TRUNCATE scratch", None),
            (f"CREATE TABLE made_{start} AS SELECT id FROM tickets LIMIT {n}", None),
            (f"INSERT INTO scratch VALUES ({n}); SELECT count(*) FROM scratch", None),
            (f"EXECUTE touch({start}, {n})", None),
        ]
    )


def send_traffic(gate, seed, rounds):
    dice = random.Random(seed)
    clerks, tenant = [gate.connect("clerk"), gate.connect("clerk")], gate.connect("tenant")
    for clerk in clerks:
        clerk.execute("PREPARE touch (int, int) AS UPDATE tickets SET body = 'x' WHERE id BETWEEN $1 AND $1 + $2")
    for _ in range(rounds):
        clerk, form = dice.choice(clerks), dice.random()
        if form < 0.55:
            attempt(clerk, *_statement(dice))
        elif form < 0.8:
            attempt(clerk, "BEGIN")
            for _ in range(dice.randrange(1, 4)):
                if saved := dice.random() < 0.5:
                    attempt(clerk, "SAVEPOINT s")
                attempt(clerk, *_statement(dice))
                if saved:
                    failed = clerk.info.transaction_status.name == "INERROR"
                    attempt(clerk, "ROLLBACK TO s" if failed or dice.random() < 0.4 else "RELEASE s")
            attempt(clerk, dice.choice(["COMMIT", "COMMIT", "COMMIT", "ROLLBACK"]))
        elif form < 0.85:
            with contextlib.suppress(psycopg.Error), clerk.cursor().copy("COPY scratch FROM STDIN") as copy:
                for n in range(dice.choice([2, 20, 40])):
                    copy.write_row((n, "copied"))
        elif form < 0.89:
            for sql in (
                "BEGIN",
                "DECLARE c CURSOR FOR SELECT id FROM tickets",
                *["FETCH 50 c"] * 3,
                "COMMIT",
            ):
                attempt(clerk, sql)
        else:
            verb = dice.choice(["SELECT id FROM tickets", "UPDATE tickets SET body = 't'", "DELETE FROM tickets"])
            attempt(tenant, f"{verb} WHERE id % 7 = {dice.randrange(7)}")
    for connection in (*clerks, tenant):
        connection.close()
