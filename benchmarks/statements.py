"""Measurements of statements that are more than a row or two: long INSERTs, schema changes and migrations."""

import statistics
from collections.abc import Callable
from itertools import count
from typing import Final

import psycopg

from benchmarks.rig import Sample, Target
from sqlgate.errors import SqlgateError

LONG_INSERTS: Final[dict[str, tuple[Callable[[int], str], str]]] = {
    "rows": (lambda n: f"({n}, '{n:032x}')", ""),
    "literals": (lambda n: f"({n}, '{'un café ' * 50_000}')", ""),
    "calls": (lambda n: f"({n}::int, lower('A{n}') || to_char(now() - interval '{n} s', 'YYYY')::text)", ""),
    "upsert": (lambda n: f"({n}, E'it\\'s {n:032x}')", " ON CONFLICT (id) DO UPDATE SET label = excluded.label"),
}
"""Each shape's row, and what follows the rows."""
_ADD_TABLE: Final = (
    "CREATE TABLE {table} (id bigserial PRIMARY KEY, name text NOT NULL)",
    "ALTER TABLE {table} ADD made timestamptz",
    "CREATE INDEX ON {table} (name)",
)


def long_insert(target: Target, shape: str, megabytes: int) -> Sample:
    """The peak of the gate and its child processes together, in megabytes."""
    (row, ending), rows, size = LONG_INSERTS[shape], list[str](), 0
    while size < megabytes * 10**6:
        rows.append(row(len(rows)))
        size += len(rows[-1].encode()) + 1
    with psycopg.connect(target.direct_url, autocommit=True) as owner:
        owner.execute("TRUNCATE keyed")
    with psycopg.connect(target.url, autocommit=True) as agent, target.watching_memory(closely=True) as resident:
        if agent.execute(f"INSERT INTO keyed VALUES {','.join(rows)}{ending}").rowcount != len(rows):
            raise SqlgateError("not all of the rows were inserted")
    return Sample(max(resident) / 2**20)


def ddl(target: Target) -> Sample:
    """Making a table in three statements and dropping it, each in a transaction of its own."""
    with psycopg.connect(target.url, autocommit=True) as connection:

        def run() -> None:
            for sql in (*_ADD_TABLE, "DROP TABLE {table}"):
                connection.execute(sql.format(table="made"), prepare=False)

        timings = target.timings(run)
    return Sample(statistics.median(timings), 4 * len(timings))


def migration(target: Target, tables: int) -> Sample:
    """One transaction that adds tables, and notes its version as migration tools do."""
    with psycopg.connect(target.direct_url, autocommit=True) as owner:
        owner.execute("CREATE SCHEMA app; CREATE TABLE app.versions (version int PRIMARY KEY)")
        with psycopg.connect(target.url) as connection:
            versions = count()

            def run() -> None:
                version = next(versions)
                for number in range(tables):
                    for sql in _ADD_TABLE:
                        connection.execute(sql.format(table=f"app.t{version}_{number}"), prepare=False)
                connection.execute("INSERT INTO app.versions VALUES (%s)", [version])
                connection.commit()

            timings = target.timings(run)
        for (table,) in owner.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'app'").fetchall():
            owner.execute(f"DROP TABLE app.{table}")  # all at once would need too many locks
        owner.execute("DROP SCHEMA app")
    return Sample(statistics.median(timings), (3 * tables + 3) * len(timings))
