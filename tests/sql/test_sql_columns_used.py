"""The columns that the ledger records: never fewer than Postgres demands privileges on, and seldom more."""

import os
import random
from collections import Counter

import psycopg
import pytest
from support.column_statements import SCHEMA, TABLES, random_statement

from sqlgate.admission.columns import columns_used
from sqlgate.catalog.reader import read_catalog
from sqlgate.sql import grammar
from sqlgate.sql.columns import ColumnReads
from sqlgate.sql.statements import facts_of
from sqlgate.wire.conninfo import Upstream

EXTRAS = """
    CREATE VIEW contacts AS SELECT id, email AS address FROM customers;
    CREATE VIEW addresses AS SELECT address FROM contacts;
    CREATE TABLE "Odd.Name" ("Mixed ""Case"" 1" int, "é" int, "select" int, tags int[]);
    CREATE TABLE logs (n int, line text) PARTITION BY LIST (n);
"""


@pytest.fixture(scope="module")
def catalog(module_shop):
    partitions = "".join(f"CREATE TABLE logs_{n} PARTITION OF logs FOR VALUES IN ({n});" for n in range(20))
    module_shop.run(f"{SCHEMA}; {EXTRAS} {partitions}")
    return read_catalog(Upstream.parse(module_shop.url))


def used(catalog, sql, floor=False):
    """Reads and writes as `table.column`, and whether sqlglot served."""
    (statement,) = grammar.parse(sql.encode())
    facts = facts_of(statement["stmt"])
    reads = ColumnReads(sql.encode(), facts)
    if floor:
        reads.scopes = None
    relations = [(use, catalog.relation(use.name, catalog.search_path("public"))) for use in facts.relations]
    read, written = (
        {f"{table.removeprefix('public.')}.{name}" for table, names in (found or {}).items() for name in names}
        for found in columns_used(catalog, facts, relations, reads)
    )
    return read, written, reads.scopes is not None


def suffices(connection, sql, read, written):
    """Any use of a table takes a privilege on some column, so one that no statement names is always granted."""
    tables = ", ".join(TABLES)
    grants = [f"REVOKE ALL ON {tables} FROM shop", f"GRANT DELETE, SELECT (spare), INSERT (spare) ON {tables} TO shop"]
    for privilege, columns in (("SELECT", read), ("INSERT", written), ("UPDATE", written)):
        grants += ["GRANT {0} ({2}) ON {1} TO shop".format(privilege, *column.split(".")) for column in columns]
    try:
        with connection.transaction(force_rollback=True):
            connection.execute("; ".join([*grants, f"EXPLAIN {sql}"]))
    except psycopg.errors.InsufficientPrivilege:
        return False
    return True


def test_the_recorded_columns_are_privilege_enough(catalog, module_shop):
    chance, seen = random.Random(os.environ.get("SQLGATE_TEST_SEED", "0")), Counter()
    with module_shop.connect() as connection:
        while seen["valid"] < int(os.environ.get("SQLGATE_TEST_STATEMENTS", "400")):
            sql = random_statement(chance)
            try:
                connection.execute(f"EXPLAIN {sql}")
            except psycopg.Error:
                continue
            read, written, served = used(catalog, sql)
            assert suffices(connection, sql, read, written), sql
            assert suffices(connection, sql, used(catalog, sql, floor=True)[0], written), sql
            one = chance.choice(sorted(name for name in read if not name.endswith(".spare")) or [None])
            needless = one is not None and suffices(connection, sql, read - {one}, written)
            seen.update(valid=1, served=served, needless=needless)
    assert seen["served"] > 0.85 * seen["valid"], seen
    assert seen["needless"] < 0.15 * seen["valid"], seen


@pytest.mark.parametrize(
    ("sql", "read", "written"),
    [
        ("SELECT count(*) FROM ta", "", ""),
        ("SELECT y FROM ta WHERE EXISTS (SELECT FROM tb WHERE x = 1 AND day = ta.id)", "ta.y ta.id tb.x tb.day", ""),
        ("SELECT (SELECT y FROM tb) FROM ta", "ta.y", ""),
        ("WITH ta AS (SELECT day AS x FROM tb) SELECT x FROM ta", "tb.day", ""),
        ("SELECT a.y FROM ta a JOIN tb USING (x)", "ta.y ta.x tb.x", ""),
        ("SELECT FROM ta NATURAL JOIN tc", "ta.id tc.id ta.spare tc.spare", ""),
        ("SELECT id FROM ta a (x, id)", "ta.x", ""),
        ("SELECT j.day FROM (ta CROSS JOIN tb) j", "tb.day", ""),
        ("SELECT to_json(s), t.ctid FROM scratch s, ta t", "scratch.id scratch.label ta.ctid", ""),
        ("SELECT s.* FROM scratch s, ta", "scratch.id scratch.label", ""),
        ("SELECT id AS x FROM ta ORDER BY x", "ta.id", ""),
        ("SELECT (SELECT 1 FROM tb a, tc JOIN scratch ON a.x = 1) FROM ta a", "ta.x", ""),
        ("SELECT /* x */ $$y$$, E'\\'x', id FROM ta -- y", "ta.id", ""),
        ("INSERT INTO scratch VALUES (1, 'a'), (2, NULL)", "", "scratch.id scratch.label"),
        ("INSERT INTO ta (x) SELECT x FROM tb RETURNING y", "tb.x ta.y", "ta.x"),
        ("INSERT INTO ta (x) VALUES (1) ON CONFLICT (id) DO UPDATE SET y = excluded.x", "ta.id ta.x", "ta.x ta.y"),
        ("UPDATE ta SET x = (SELECT x FROM tb WHERE day = y)", "tb.x tb.day ta.y", "ta.x"),
        ("WITH gone AS (DELETE FROM ta WHERE x = 1 RETURNING y AS id) SELECT id FROM gone", "ta.x ta.y", ""),
        ("MERGE INTO ta USING tb ON ta.id = day WHEN MATCHED THEN UPDATE SET y = tb.x", "ta.id tb.day tb.x", "ta.y"),
        ("EXPLAIN (ANALYZE, FORMAT JSON) SELECT x FROM ta", "ta.x", ""),
        ("EXPLAIN ANALYZE VERBOSE (SELECT x FROM ta)", "ta.x", ""),
        ("DECLARE c NO SCROLL CURSOR WITH HOLD FOR SELECT x FROM ta FOR UPDATE", "ta.x", ""),
        ("PREPARE p (int) AS UPDATE ta SET y = $1 WHERE id = $1", "ta.id", "ta.y"),
        ("COPY (SELECT x FROM ta) TO STDOUT (FORMAT csv)", "ta.x", ""),
        ("CREATE TABLE made (a) AS SELECT x FROM ta WITH DATA", "ta.x", ""),
        ("SELECT x INTO TEMP made FROM ta", "ta.x", ""),
        ("SELECT address FROM addresses", "addresses.address contacts.address customers.email customers.id", ""),
        ("INSERT INTO contacts (address) VALUES ('a')", "", "contacts.address customers.email customers.id"),
        ("SELECT kind FROM events", "events.kind events_2025.kind events_2026.kind", ""),
        ("SELECT kind FROM ONLY events", "events.kind", ""),
        ("UPDATE events_2025 SET kind = 'a'", "", "events.kind events_2025.kind"),
        ("SELECT line FROM logs", "logs.line logs_*.line", ""),
        ("SELECT relname, x FROM pg_class, ta", "ta.x", ""),
        ('UPDATE "Odd.Name" o SET tags[é] = o.select', "Odd.Name.é Odd.Name.select", "Odd.Name.tags"),
    ],
)
def test_sqlglot_resolves(catalog, sql, read, written):
    assert used(catalog, sql) == (set(read.split()), set(written.split()), True)


@pytest.mark.parametrize(
    ("sql", "read", "written"),
    [
        ("COPY ta (x) TO STDOUT", "ta.x", ""),
        ("COPY scratch TO STDOUT", "scratch.id scratch.label", ""),
        ("COPY ta (x, y) FROM STDIN WHERE x > 0", "", "ta.x ta.y"),
        ("COPY scratch FROM STDIN", "", "scratch.id scratch.label"),
        ("LOCK ta", "", ""),
        ("SELECT (SELECT x FROM ONLY (tb)) FROM ta", "ta.x tb.x", ""),
        ('SELECT U&"\\0078" FROM ta', "ta.x", ""),
    ],
)
def test_the_grammar_answers_where_sqlglot_does_not(catalog, sql, read, written):
    assert used(catalog, sql) == (set(read.split()), set(written.split()), False)


def test_a_quoted_name_is_kept_as_written(catalog):
    assert used(catalog, 'SELECT "Mixed ""Case"" 1" FROM "Odd.Name"') == ({'Odd.Name.Mixed "Case" 1'}, set(), True)


@pytest.mark.parametrize("constant", ["1", "2.5", "'x'", "'" + "x" * 70_000 + "'"], ids=len)
def test_constants_make_no_difference(catalog, constant):
    sql = f"SELECT (SELECT x FROM tb WHERE day = {constant} LIMIT {constant}), {constant} FROM ta"
    assert used(catalog, sql) == ({"tb.x", "tb.day"}, set(), True)
