"""A statement is judged under one search path, and sent under another. It must reach the same objects."""

import random

import psycopg
import pytest
from support.gate_judging import judge_of, rule_against, sent
from support.gate_talk import lines

from sqlgate.sql.identifiers import split_identifiers

OBJECTS = """
CREATE SCHEMA {0}; SET search_path = {0};
CREATE TYPE mood AS ENUM ('{0}', 'calm');
CREATE TABLE t (id serial PRIMARY KEY, v text); INSERT INTO t (v) VALUES ('{0}');
CREATE TABLE "if" (id int, v text); CREATE INDEX i ON t (v); CREATE SEQUENCE "user" START {1};
CREATE TABLE p (id int) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
CREATE TABLE p2 (id int); CREATE TYPE pair AS (a int, {0} int);
CREATE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE sql RETURN {1};
CREATE PROCEDURE run(OUT int) LANGUAGE sql AS 'SELECT {1}';
"""
DECOYS = """
CREATE TABLE other.missing (id int); CREATE TABLE other.pg_am (amname text); CREATE TABLE other.fresh (id int UNIQUE);
CREATE DOMAIN other.date AS text;
CREATE FUNCTION other.upper(text) RETURNS text LANGUAGE sql RETURN 'other';
CREATE FUNCTION other.reveal(int) RETURNS text LANGUAGE sql RETURN 'other';
CREATE FUNCTION other.yes(int, int) RETURNS bool LANGUAGE sql RETURN true;
CREATE OPERATOR other.> (LEFTARG = int, RIGHTARG = int, FUNCTION = other.yes);
CREATE SCHEMA "схема"; CREATE TABLE "схема".far (id serial);
"""
ALL = '["select", "insert", "update", "delete", "truncate", "create", "alter", "drop"]'
RULES = f"""
tables = {{ "mine.*" = {ALL}, "pg_temp.*" = {ALL}, '"схема".*' = {ALL} }}
functions = ["mine.f", "mine.run"]
undo.keep = "off"
"""
STATEMENTS = lines(r"""
    SELECT * FROM t
    SELECT v FROM"t"
    TABLE ONLY (t)
    SELECT 1, 'a' /* c */, v FROM U&"\0074" AS x JOIN"if"USING (v) FOR UPDATE OF x
    WITH t AS (SELECT v FROM t) SELECT * FROM t
    SELECT count(*) FROM pg_am
    SELECT f(1), upper('a'), u&f(1) FROM (SELECT 255 AS u) AS s
    SELECT 1 > 2, 3 > ANY (ARRAY[4])
    SELECT enum_range(NULL::mood)::text, mood 'calm' < 'calm', CAST('2020-1-1' AS date), mood('calm')
    SELECT 'mood'::regtype::oid, 't'::regclass::oid, regclass $$ T $$::oid, pg_relation_filenode(E'\x74')
    SELECT nextval('user'), currval(U&'!0075ser' UESCAPE '!')
    SELECT setval(pg_get_serial_sequence('t', 'id'), 7), currval('mine.t_id_seq')
    SELECT * FROM to_regtype('int4')
    CALL run(NULL)
    INSERT INTO t (id, v) SELECT 9, v FROM t RETURNING t.v
    UPDATE t SET v = v || '!' RETURNING v
    DELETE FROM t USING p2 AS p RETURNING v
    MERGE INTO "if" USING t ON false WHEN NOT MATCHED THEN INSERT VALUES (1, t.v)
    LOCK t, "if" IN SHARE MODE
    ANALYZE t
    DECLARE k CURSOR FOR TABLE t | FETCH k
    PREPARE q (mood) AS SELECT v, $1 FROM t | EXECUTE q('mine') | DEALLOCATE q
    EXPLAIN (VERBOSE, COSTS OFF) SELECT v FROM t
    CREATE TABLE fresh (id int PRIMARY KEY REFERENCES fresh, t int REFERENCES t, m mood, n int DEFAULT f(1))
    CREATE TABLE fresh (LIKE "if", n int DEFAULT nextval('user')) INHERITS (p2)
    CREATE TEMP TABLE p2 (LIKE p2)
    CREATE TABLE fresh OF pair
    CREATE TABLE fresh PARTITION OF p FOR VALUES IN (3)
    CREATE TABLE fresh AS TABLE t
    SELECT v INTO fresh FROM t
    CREATE SEQUENCE fresh OWNED BY t.id
    ALTER SEQUENCE "user" OWNED /* c */ BY "if".id
    CREATE INDEX ON t (f(id))
    ALTER TABLE p ATTACH PARTITION p2 FOR VALUES IN (2)
    ALTER TABLE p DETACH PARTITION p1
    ALTER TABLE t ADD COLUMN m mood
    ALTER TABLE t RENAME v TO w
    ALTER INDEX i RENAME TO j
    ALTER TABLE IF EXISTS missing ADD COLUMN v text
    TRUNCATE t, ONLY "if"
    DROP TABLE if
    ; DROP TABLE IF EXISTS missing, mine.p2, U&"!0074" UESCAPE '!', if
    DROP INDEX IF EXISTS missing, i
    COMMENT ON TABLE t IS 'x'
    COMMENT ON COLUMN t.v IS 'x'
    COMMENT ON CONSTRAINT t_pkey ON t IS 'x'
""")
# What a statement locked, and the schema that it left.
REACHED = """
SET LOCAL search_path = pg_catalog, pg_temp;
SELECT ARRAY(SELECT DISTINCT relation::regclass || mode FROM pg_locks JOIN pg_class c ON c.oid = relation
             WHERE pid = pg_backend_pid() AND relnamespace::regnamespace::text IN ('mine', 'other') ORDER BY 1),
       ARRAY(SELECT concat_ws(' ', c.oid::regclass, attname, atttypid::regtype, pg_get_expr(adbin, adrelid),
                              col_description(c.oid, attnum), obj_description(c.oid), pg_get_indexdef(c.oid))
             FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
             LEFT JOIN pg_attrdef ON adrelid = c.oid AND adnum = attnum
             WHERE relnamespace::regnamespace::text IN ('mine', 'other') ORDER BY 1)
"""


@pytest.fixture(scope="module")
def twins(module_shop):
    module_shop.run(OBJECTS.format("mine", 100) + OBJECTS.format("other", 200) + DECOYS)
    return module_shop


@pytest.fixture(scope="module")
def judge(twins):
    return judge_of(twins, RULES, "mine")


def outcome(connection, path, statements, temporary=()):
    connection.execute("SELECT setval('mine.user', 100)")
    with connection.transaction(force_rollback=True):
        for name in temporary:
            connection.execute(f'CREATE TEMP TABLE "{name}" (temporary int)')
        connection.execute(f"SET LOCAL search_path = {path}")
        cursors = [connection.execute(sql) for sql in statements]
        results = [
            (c.statusmessage, c.description and ([d.name for d in c.description], c.fetchall())) for c in cursors
        ]
        reached = connection.execute(REACHED)
        reached.nextset()
        return results, reached.fetchall()


@pytest.mark.parametrize("case", STATEMENTS)
def test_the_text_means_the_same_under_any_path(twins, judge, case):
    chance, statements = random.Random(case), case.split(" | ")
    pinned = [sent(judge, sql) for sql in statements]
    with twins.connect(prepare_threshold=None) as connection:
        expected = outcome(connection, "mine", statements)
        for path in ("other, pg_catalog", "''", ", ".join(chance.sample(["other", "mine", "pg_temp", "public"], 3))):
            temporary = chance.sample(["t", "if", "user", "mood", "fresh", "missing", "pg_am", "i"], 3)
            assert outcome(connection, path, pinned, temporary) == expected


def test_copy_is_pinned(twins, judge):
    with twins.connect(options="-c search_path=other") as connection, connection.transaction(force_rollback=True):
        with connection.cursor().copy(sent(judge, "COPY t (id, v) FROM STDIN")) as copy:
            copy.write("5\tnew\n")
        with connection.cursor().copy(sent(judge, "COPY t (v) TO STDOUT")) as copy:
            assert list(copy.rows()) == [("mine",), ("new",)]


def test_a_temporary_table_that_is_gone_uncovers_nothing(twins):
    with twins.connect() as connection:
        connection.execute("CREATE TEMP TABLE secrets (id int)")
        text = sent(judge_of(twins, RULES, connection=connection), "TABLE secrets")
        assert connection.execute(text).fetchall() == []
        connection.execute("DISCARD TEMP")
        with pytest.raises(psycopg.errors.UndefinedTable):
            connection.execute(text)


@pytest.mark.parametrize(
    ("sql", "rule"),
    [
        ("SELECT (1).reveal", "function"),
        ("SELECT g.reveal FROM generate_series(1, 2) AS g", "function"),
        ("SELECT reveal(1)", "function.unknown"),
        ("SELECT 1 > 2 # 3", "function"),  # OPERATOR(pg_catalog.>) would bind more tightly
        ("SELECT 1 OPERATOR(pg_catalog.>) (2 # 3)", None),
        ("CREATE TABLE missing (LIKE missing)", "table.unknown"),
        ("COMMENT ON COLUMN t IS 'x'", "syntax"),
    ],
)
def test_what_cannot_be_pinned_is_judged_for_every_path(judge, sql, rule):
    assert rule_against(judge, sql) == rule


def test_names_that_no_path_could_change_stay_bare(judge):
    sql = "SELECT lower('A')::text, 1 + 1 FROM mine.t"
    assert sent(judge, sql) == sql


def test_a_schema_is_spelt_in_any_client_encoding(twins):
    judge = judge_of(twins, RULES, '"схема"')
    with twins.connect(client_encoding="LATIN1") as connection:
        assert connection.execute(sent(judge, "SELECT nextval('far_id_seq'), count(*) FROM far")).fetchall() == [(1, 0)]


def test_an_error_points_into_the_text_as_written(twins, judge):
    sent(judge, "SELECT 1, 'a' FROM t, \"if\" WHERE f(1) = nothing")
    sql = "SELECT 100, 'longer' FROM t, \"if\" WHERE f(22) = nothing"
    with twins.connect() as connection, pytest.raises(psycopg.errors.UndefinedColumn) as error:
        connection.execute(sent(judge, sql))
    position = int(error.value.diag.statement_position) - 1
    assert judge.known(sql.encode()).rewrite.original_position(sql.encode(), position) == sql.index("nothing")


def test_a_search_path_is_split_as_the_server_splits_it(twins, judge):
    chance, checked = random.Random(0), 0
    pieces = ["mine", "OTHER", '"public"', '"mi""ne"', '""', *",,,, \t\n\r\f\v"]
    with twins.connect() as connection:
        for _ in range(600):
            setting = "".join(chance.choices(pieces, k=chance.randint(1, 5)))
            split = split_identifiers(setting, ",", judge.catalog.version)
            try:
                connection.execute("SELECT set_config('search_path', %s, false)", [setting])
            except psycopg.errors.InvalidParameterValue:
                assert split == []
                continue
            ((schemas,),) = connection.execute("SELECT current_schemas(false)")
            assert schemas == [name for name in dict.fromkeys(split) if name in judge.catalog.any_path]
            checked += 1
    assert checked > 50
