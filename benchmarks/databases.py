"""The databases that workloads run on. Each is made only if a chosen workload needs it."""

import subprocess
from typing import Final

import psycopg

from benchmarks.rig import program
from sqlgate.demo.postgres import Postgres

MILLION: Final = 1_000_000


def _counters(rows: int) -> list[str]:
    return [
        f"CREATE TABLE counters AS SELECT id, 0 AS n FROM generate_series(1, {rows}) AS id",
        "ALTER TABLE counters ADD PRIMARY KEY (id)",
    ]


def _tables(count: int) -> list[str]:
    return [*_counters(1000), *(f"CREATE TABLE t{n} (id integer PRIMARY KEY)" for n in range(count))]


def _statements(scale: int) -> dict[str, list[str]]:
    return {
        "pgbench": [],
        "tiny": [
            *_counters(1000),
            "CREATE TABLE sink (id integer, label text)",
            "CREATE TABLE keyed (id integer PRIMARY KEY, label text)",
        ],
        "letters": [
            """CREATE TABLE letters AS
        SELECT id, id % 2 AS tenant, id || '@shop.example' AS email,
            repeat(format('Order %s left our warehouse on 2025-06-01, and your kettle is coming. ', id), 12)
            || CASE WHEN id % 100 = 0 THEN 'Paid with 4111 1111 1111 1111.' ELSE '' END AS body
        FROM generate_series(1, 10000) AS id""",
            "ALTER TABLE letters ADD PRIMARY KEY (id)",
            "CREATE VIEW mailing AS SELECT id, tenant, email FROM letters",
        ],
        "shop": [
            "CREATE TABLE customers (id int PRIMARY KEY, email text UNIQUE, joined timestamptz)",
            """CREATE TABLE orders (id int PRIMARY KEY, customer int REFERENCES customers ON DELETE CASCADE,
        total numeric, note text)""",
            "CREATE INDEX ON orders (customer)",
            "INSERT INTO customers SELECT n, n || '@shop.example', now() FROM generate_series(1, 50000) n",
            "INSERT INTO orders SELECT n, (n + 3) / 4, n, 'Leave it at the door' FROM generate_series(1, 200000) n",
        ],
        "big": _counters(10 * MILLION * scale),
        "modest": _tables(100),
        "wide": _tables(2000 * scale),
        "bulk": [
            f"CREATE TABLE source AS SELECT id, md5(id::text) label FROM generate_series(1, {MILLION * scale}) id",
            "CREATE TABLE sink (LIKE source)",
        ],
    }


def create(server: Postgres, name: str, scale: int = 1) -> None:
    with psycopg.connect(server.url(), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    url = server.url(dbname=name)
    if name == "pgbench":
        command = [program("pgbench", server), "--initialize", "--scale=10", url]
        subprocess.run(command, check=True, capture_output=True)
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in (*_statements(scale)[name], "VACUUM ANALYZE", "CHECKPOINT"):
            connection.execute(statement)
