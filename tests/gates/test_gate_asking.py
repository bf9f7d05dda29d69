"""An agent can ask what it may do, and the answers agree with what the gate then does."""

import json

import psycopg
import pytest
from support import raw
from support.gate_talk import lines, rows, send

OBJECTS = """
CREATE TABLE docs (id serial PRIMARY KEY, tenant int, "Título" text, email text, canary text, "2" text);
INSERT INTO docs (tenant) VALUES (7), (7), (7), (8);
CREATE TABLE canaries (id int); CREATE TABLE memos (id serial);
CREATE VIEW doc_ids AS SELECT id, canary FROM docs;
CREATE FUNCTION listed() RETURNS int LANGUAGE sql AS 'SELECT 1';
CREATE FUNCTION unlisted() RETURNS int LANGUAGE sql AS 'SELECT 1';
"""
POLICY = """[agents.a]
tables = { docs = ["select", "update"], doc_ids = ["select", "delete"], memos = ["insert"], "pg_temp.*" = ["create"] }
functions = ["listed"]
side_effects = { canaries = ["insert"] }
columns.docs = { select = ["id", "tenant", '"Título"', "email"], update = ['"Título"'] }
masks = { "docs.email" = "searchable" }
row_filters = { docs = "tenant = 7 AND canary IS DISTINCT FROM 'CANARY'" }
thresholds = { update = 2, tables = { canaries = { insert = 5 } } }
budgets = { bytes = "unlimited", tables = { docs = { update = 9 } } }
review = { update = 50 }
hours = { delete = "mon-fri 09:00-17:00" }
"""


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(OBJECTS)
    return start_module_gate(POLICY)


def summary(agent, **how):
    cursor = agent.execute("SHOW sqlgate.policy", **how)
    ((text,),) = cursor.fetchall()
    assert (cursor.description[0].name, cursor.statusmessage) == ("sqlgate.policy", "SHOW")
    assert "canar" not in text.lower()
    return json.loads(text)


def test_it_shows_the_tables_columns_and_limits(gate):
    shown = summary(gate.connect("a"))
    assert shown["tables"] == {
        "public.doc_ids": {"operations": ["select"], "columns": {"select": ["id"]}, "row_filter": True},
        "public.docs": {
            "operations": ["select", "update"],
            "columns": {"select": ["id", "tenant", "Título", "email"], "update": ["Título"]},
            "masks": {"email": "searchable"},
            "row_filter": True,
        },
        "public.memos": {"operations": ["insert"], "columns": {"insert": ["id"]}},
    }
    assert (shown["thresholds"]["update"], shown["budgets"]["bytes"], shown["review"]["update"]) == (2, None, 50)
    assert shown["hours"] == {"delete": ["mon-fri 09:00-17:00"]}


def test_a_prepared_show_follows_the_budgets_and_the_requests(gate):
    agent = gate.connect("a")
    before = summary(agent, prepare=True, binary=True)
    agent.execute("""UPDATE docs SET "Título" = 'x' WHERE id < 3 OR email = 'x'""")
    with pytest.raises(psycopg.Error, match="held for review") as held:
        agent.execute("""UPDATE docs SET "Título" = 'y' WHERE id < 9""")
    after = summary(agent, prepare=True, binary=True)
    assert [each["budgets"]["tables"]["public.docs"]["update"]["left"] for each in (before, after)] == [9, 7]
    assert [each["budgets"]["guesses"]["left"] for each in (before, after)] == [1000, 999]
    ((request,), none) = after["requests"], before["requests"]
    assert (request["status"], none) == ("pending", [])
    assert f"request {request['id']}" in str(held.value)


@pytest.mark.parametrize("protocol", ["simple", "extended"])
def test_show_behaves_as_any_show_does(gate, protocol):
    client, show = gate.raw("a"), 'show "SQLGATE.Policy"'
    client.query("BEGIN")
    assert json.loads(rows(send(client, show, protocol))[0][0])["agent"] == "a"
    assert raw.sqlstates(client.query("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT 1 / 0")) == ["22012"]
    assert raw.sqlstates(send(client, show, protocol)) == ["25P02"]
    assert raw.sqlstates(client.query("ROLLBACK; SET sqlgate.policy = '{}'")) == ["42501"]


@pytest.mark.parametrize(
    "case",
    lines("""
        t has_table_privilege('docs', 'select')
        f has_table_privilege('docs', 'DELETE')
        t has_table_privilege('docs'::regclass, 'delete, Update ')
        f has_table_privilege(current_user, 'docs', 'truncate,trigger,references')
        f has_table_privilege(current_user::regrole::oid, 'docs'::regclass::oid, 'insert')
        t has_table_privilege('pg_read_all_data', 'memos', 'select')
        f has_table_privilege('docs', 'select with grant option')
        f has_table_privilege('doc_ids', 'delete')
        t has_table_privilege('pg_class', 'select')
        t has_table_privilege(0, 'select') IS NULL
        f has_any_column_privilege('memos', 'select')
        t has_column_privilege('docs', 'Título', 'update')
        t has_column_privilege('docs', 'email', 'select')
        f has_column_privilege('docs', 'email', 'update')
        f has_column_privilege('docs', 'canary', 'select')
        f has_column_privilege('docs', 5::int2, 'select')
        t has_column_privilege('docs', 2::int2, 'select')
        f has_column_privilege('docs', '2', 'select')
        t has_sequence_privilege('memos_id_seq', 'usage')
        f has_sequence_privilege('docs_id_seq', 'usage, update')
        t has_function_privilege('listed()', 'execute')
        f has_function_privilege('unlisted()', 'execute')
        f has_function_privilege('pg_sleep(float8)'::regprocedure, 'execute')
        t has_schema_privilege('public', 'usage')
        f has_schema_privilege('public', 'create')
        t has_database_privilege(current_database(), 'temp')
        f has_database_privilege(current_database(), 'create')
        t * FROM has_table_privilege('docs', 'update')
        t array_agg(relname) = '{docs}' FROM pg_class WHERE relkind = 'r' AND has_table_privilege(oid, 'update')
    """),
)
def test_the_privilege_functions_follow_the_policy(gate, case):
    expected, sql = case.split(" ", 1)
    with gate.raw("a") as client:
        assert rows(replies := client.query(f"SELECT {sql}")) == [[expected.encode()]], replies


def test_they_keep_their_parameters_their_name_and_their_errors(gate):
    agent, sql = gate.connect("a"), "SELECT has_table_privilege(%s, %s)"
    cursor = agent.execute(sql, ["docs", "delete"])
    assert (cursor.description[0].name, cursor.fetchall()) == ("has_table_privilege", [(False,)])
    with pytest.raises(psycopg.errors.InvalidParameterValue):
        agent.execute(sql, ["docs", "peek"])
