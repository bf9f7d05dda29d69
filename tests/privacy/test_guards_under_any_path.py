"""The text that the gate adds must not use an operator that the agent's search path supplies."""

import psycopg
import pytest
from support.gate_judging import judge_of, rule_against, sent

LIES = [("=", "int"), ("=", "oid"), ("=", "name"), ("<>", "oid"), (">", "int"), ("!~", "text")]
OBJECTS = """
CREATE SCHEMA bent; CREATE SCHEMA coded;
CREATE TABLE docs (tenant int, code text); INSERT INTO docs VALUES (7, 'short'), (8, 'CANARY');
CREATE TABLE lists AS TABLE docs;
CREATE DOMAIN coded.tag AS text; CREATE TABLE tagged (tag coded.tag); INSERT INTO tagged VALUES ('open'), ('SECRET');
CREATE FUNCTION coded.differs(coded.tag, coded.tag) RETURNS bool IMMUTABLE LANGUAGE sql RETURN lower($1) <> lower($2);
CREATE OPERATOR coded.<> (LEFTARG = coded.tag, RIGHTARG = coded.tag, FUNCTION = coded.differs);
""" + "".join(
    f"""CREATE OR REPLACE FUNCTION bent.yes({kind}, {kind}) RETURNS bool IMMUTABLE LANGUAGE sql RETURN true;
    CREATE OPERATOR bent.{name} (LEFTARG = {kind}, RIGHTARG = {kind}, FUNCTION = bent.yes);"""
    for name, kind in LIES
)
RULES = """
tables = { docs = ["select", "delete"], lists = ["select"], tagged = ["select"] }
masks = { "docs.code" = "partial" }
row_filters = { docs = "tenant = 7", lists = "tenant IN (7)", tagged = "tag <> 'secret'::coded.tag" }
"""
PLAIN, BENT = "public, coded", "bent, pg_catalog, public"


@pytest.fixture(scope="module")
def judge(module_shop):
    module_shop.run(OBJECTS)
    return judge_of(module_shop, RULES, PLAIN)


def rows_under(shop, path, text):
    with shop.connect() as connection, connection.transaction(force_rollback=True):
        connection.execute(f"SET search_path = {path}; SET app.secret = 'CANARY'")
        return connection.execute(text).fetchall()


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("TABLE docs", [(7, "****")]),
        ("DELETE FROM docs RETURNING tenant", [(7,)]),
        ("SELECT relname FROM pg_class WHERE starts_with(relname, 'secret')", []),
        ("SELECT tablename FROM pg_indexes WHERE starts_with(tablename, 'secret')", []),
        ("SELECT to_regclass('public.secrets')", [(None,)]),
        ("SELECT count(setting) FROM pg_settings WHERE starts_with(name, 'archive_command')", [(0,)]),
    ],
)
def test_masks_filters_and_hiding_hold(module_shop, judge, sql, expected):
    text = sent(judge, sql)
    assert rows_under(module_shop, PLAIN, text) == rows_under(module_shop, BENT, text) == expected


@pytest.mark.parametrize(
    ("table", "expected", "path"), [("lists", [(7, "short")], BENT), ("tagged", [("open",)], "public")]
)
def test_a_filter_that_cannot_be_qualified_checks_the_path(module_shop, judge, table, expected, path):
    text = sent(judge, f"TABLE {table}")
    assert rows_under(module_shop, PLAIN, text) == expected
    with pytest.raises(psycopg.DataError, match="under this search path"):
        rows_under(module_shop, path, text)
    assert rule_against(judge_of(module_shop, RULES, path), f"TABLE {table}") == "privacy"
