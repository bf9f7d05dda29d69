"""A verdict can be older than the schema. A name that its catalog lacked must not come to mean something private."""

import psycopg
import pytest
from support.gate_judging import judge_of, rule_against, sent
from support.gate_talk import lines

OBJECTS = """
CREATE TABLE people (id int PRIMARY KEY, name text, pin text, settings json);
INSERT INTO people VALUES (1, 'ann', 'CANARY');
CREATE TABLE inbox (id int, pin text); INSERT INTO inbox VALUES (1, 'CANARY');
CREATE TABLE plain (n int, label text); INSERT INTO plain VALUES (1, 'one');
CREATE ROLE inserter; GRANT INSERT ON inbox TO inserter; GRANT SELECT ON plain TO inserter;
"""
RULES = """
tables = { people = ["select", "insert", "update", "delete"], inbox = ["insert", "update"], plain = ["select"] }
masks = { "people.pin" = "redact" }
"""


@pytest.fixture(scope="module")
def judge(module_shop):
    module_shop.run(OBJECTS, admin=True)
    yield judge_of(module_shop, RULES)
    module_shop.run("DROP OWNED BY inserter; DROP ROLE inserter", admin=True)


@pytest.fixture
def owner(module_shop, judge):
    with module_shop.connect(admin=True) as connection, connection.transaction(force_rollback=True):
        yield connection


@pytest.mark.parametrize(
    "sql",
    lines("""
        SELECT code FROM people
        SELECT id FROM people ORDER BY code
        SELECT id AS code FROM people WHERE code LIKE 'C%' ORDER BY code
        SELECT n FROM plain JOIN people ON code LIKE 'C%'
        SELECT (SELECT code) FROM people
        SELECT (p).code FROM people AS p, (SELECT 1 AS code) AS other
        COPY (SELECT code FROM people) TO STDOUT
        UPDATE people SET name = code FROM plain RETURNING name
        UPDATE ONLY (people) SET name = code WHERE EXISTS (SELECT FROM (SELECT 1 AS code) AS other)
        WITH w AS (SELECT) DELETE FROM people USING plain WHERE code LIKE 'C%'
        WITH w AS (DELETE FROM people USING plain RETURNING code) TABLE w
        INSERT INTO people SELECT n FROM plain ON CONFLICT (id) DO UPDATE SET name = 'x' RETURNING code
        MERGE INTO people USING plain ON code LIKE 'C%' WHEN MATCHED THEN DELETE
        UPDATE inbox SET id = 2 FROM plain RETURNING code
    """),
)
def test_a_private_column_does_not_answer_to_its_new_name(judge, owner, sql):
    text = sent(judge, sql)
    owner.execute("ALTER TABLE people RENAME pin TO code; ALTER TABLE inbox RENAME pin TO code")
    with pytest.raises(psycopg.errors.UndefinedColumn):
        owner.execute(text)


@pytest.mark.parametrize(
    "sql",
    lines("""
        UPDATE people SET name = code
        DELETE FROM people RETURNING code
        INSERT INTO people VALUES (1) ON CONFLICT (code) DO NOTHING
        INSERT INTO inbox VALUES (1) RETURNING code
        COPY people (code) TO STDOUT
        SELECT p.label FROM people AS p
        SELECT plain.unheard_of FROM plain
        SELECT s.unheard_of FROM (TABLE plain) AS s
        SELECT (1).unheard_of
    """),
)
def test_a_name_that_nothing_has_is_refused(judge, sql):
    assert rule_against(judge, sql) == "column.unknown"


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("UPDATE people SET name = label FROM plain WHERE id = n RETURNING name", "one"),
        ("""UPDATE people SET name = (SELECT key FROM json_each('{"k": 1}')) RETURNING name""", "k"),
        ("SELECT label FROM people JOIN plain ON id = n", "one"),
        ("SELECT count(*) AS total, p.settings FROM people AS p GROUP BY p.id ORDER BY total", 1),
        ("SELECT s.mine FROM (SELECT label AS mine FROM plain) AS s", "one"),
        ("SELECT s.coalesce FROM (SELECT coalesce(1)) AS s", 1),
        ("SELECT v.column1 FROM (VALUES (1)) AS v", 1),
        ("SELECT (aclexplode(acldefault('r', 10))).is_grantable", False),
        ("SELECT p.renamed FROM plain AS p (renamed)", 1),
    ],
)
def test_names_from_elsewhere_still_work(judge, owner, sql, expected):
    assert owner.execute(sent(judge, sql)).fetchone()[0] == expected


def test_the_check_needs_no_right_to_read(judge, owner):
    owner.execute("SET LOCAL ROLE inserter")
    text = sent(judge, "INSERT INTO inbox VALUES (2) RETURNING (SELECT label FROM plain)")
    assert owner.execute(text).fetchall() == [("one",)]
