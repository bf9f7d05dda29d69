"""ColumnReads may overestimate, but must find every column for which Postgres demands a privilege."""

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sqlgate.sql import grammar
from sqlgate.sql.columns import ColumnReads
from sqlgate.sql.statements import facts_of

COLUMNS = ["id", "token"]
sources = st.sampled_from(
    [
        "secrets s",
        "secrets",
        "secrets s (a, b)",
        "scratch s",
        "secrets s JOIN scratch USING (id)",
        "(secrets CROSS JOIN refunds) s",
        "secrets s NATURAL JOIN (SELECT 'x' AS token) n",
        "secrets s JOIN (SELECT 'x' AS token) n USING (token)",
        "(SELECT 1 AS id, 'x' AS token) s",
    ]
)
references = st.sampled_from(
    [
        "1",
        "id",
        "s.id",
        "token",
        "s.token",
        "S.TOKEN",
        '"token"',
        "s",
        "(s).token",
        "s.to_json",
        "ROW(s.*)",
        "b",
        "secrets",
    ]
)
FORMS = [
    "SELECT {value} FROM {source}",
    "SELECT * FROM {source}",
    "SELECT s.* FROM {source}",
    "SELECT 1 FROM {source} WHERE {value} IS NULL",
    "SELECT 1 FROM {source} GROUP BY {value}::text",
    "SELECT count(*) OVER w FROM {source} WINDOW w AS (ORDER BY {value}::text)",
    "(SELECT 1 FROM {source}) ORDER BY {value}::text",
    "SELECT 1 FROM {source}, LATERAL (VALUES ({value})) v",
    "SELECT 1 FROM {source}, concat({value}) f",
    "SELECT 1 FROM {source} WHERE EXISTS ({query})",
    "SELECT 1 FROM {source}, LATERAL ({query}) l",
    "SELECT {value} FROM ({query}) s",
    "WITH s AS ({query}) SELECT {value} FROM s",
    "SELECT {value}::text FROM {source} UNION SELECT 'x' FROM ({query}) u",
]
queries = st.recursive(
    references.map("SELECT {}".format),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), value=references, source=sources, query=inner),
    max_leaves=3,
)


def reads_token(sql):
    (statement,) = grammar.parse(sql.encode())
    facts = facts_of(statement["stmt"])
    reads = ColumnReads(sql.encode(), facts)
    return any(reads.in_scope(use, COLUMNS, {"token"}) for use in facts.relations if use.name.name == "secrets")


def test_whatever_postgres_calls_a_read_is_found(shop):
    shop.run("REVOKE ALL ON secrets FROM shop; GRANT SELECT (id) ON secrets TO shop")
    forbidden = set()

    @settings(max_examples=600, derandomize=True, deadline=None, database=None)
    @given(st.builds(str.format, st.sampled_from(FORMS), value=references, source=sources, query=queries))
    def check(sql):
        try:
            connection.execute(sql)
        except psycopg.errors.InsufficientPrivilege:
            forbidden.add(sql)
            assert reads_token(sql)
        except psycopg.ProgrammingError:
            pass

    with shop.connect() as connection:
        check()
    assert len(forbidden) > 50


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id, count(*) FROM secrets GROUP BY id",
        "SELECT * FROM (SELECT id FROM secrets) s",
        "WITH s AS (SELECT id AS token FROM secrets) SELECT token FROM s",
        "SELECT t.* FROM secrets s JOIN tickets t ON t.id = s.id",
        "SELECT id FROM secrets UNION SELECT token FROM other",
        "UPDATE secrets SET token = 'x' WHERE id = 1 RETURNING id",
    ],
)
def test_a_column_that_is_out_of_reach_is_not_counted(sql):
    assert not reads_token(sql)
