"""A view gives what it would on a database that holds only what the agent may see, or is refused with the reason."""

import re

import psycopg
import pytest
from support import raw
from support.gate_judging import catalog_of, judge_of, rule_against, sent
from support.gate_talk import lines

from sqlgate.errors import Refusal

# The filter costs so much that Postgres tests every other condition first.
OBJECTS = """
CREATE FUNCTION mine(int) RETURNS bool IMMUTABLE COST 100000 LANGUAGE plpgsql AS 'BEGIN RETURN $1 = 7; END';
CREATE TABLE docs (id int PRIMARY KEY, tenant int, note text, author int, meta json, day timestamptz);
INSERT INTO docs SELECT n, 7 + n % 2, CASE n % 2 WHEN 0 THEN (n % 5)::text ELSE '(CANARY' END, n % 3 + 1, '{}',
    '2024-03-01 00:00+00'::timestamptz - n * interval '1 day' FROM generate_series(1, 40) n;
CREATE TABLE people (id int PRIMARY KEY, name text, email text, pin text, pay int, diary text);
INSERT INTO people SELECT n, 'name ' || n, 'CANARY' || n, 'CANARY' || n, 777, 'CANARY' FROM generate_series(1, 4) n;
CREATE TABLE secured (id int); ALTER TABLE secured ENABLE ROW LEVEL SECURITY;
CREATE FUNCTION note_of(int) RETURNS text STABLE LANGUAGE sql AS 'SELECT note FROM public.docs WHERE id = $1';
ANALYZE docs, people;

CREATE VIEW notes AS SELECT id, note, upper(note) AS loud, note::int AS number FROM docs;
CREATE VIEW big_notes (key, n) AS SELECT id, number FROM notes WHERE number > 2;
CREATE VIEW late_notes (key, n) AS SELECT id, number FROM notes WHERE id > 10;
CREATE VIEW fenced_notes WITH (security_barrier) AS SELECT id, note FROM docs WHERE length(note) + id > 30;
CREATE VIEW recent AS SELECT id FROM docs WHERE day > '2024-02-10 00:00+00' AND day < now() - interval '-1 day -1 hour';
CREATE VIEW totals AS SELECT p.id, p.name, p.pin, count(d.id) AS docs FROM people p
    LEFT JOIN docs d ON d.author = p.id GROUP BY p.id, p.pin;
CREATE VIEW by_key AS SELECT d.id, d.meta, count(*) FROM docs d JOIN people p ON p.id = d.note::int GROUP BY d.id;
CREATE VIEW whole_docs AS SELECT d AS doc, to_json(d)::text AS text FROM docs d;
CREATE VIEW both_kinds AS SELECT id, note FROM docs UNION SELECT id, name FROM people;
CREATE VIEW counted AS SELECT (SELECT count(*) FROM docs) AS n, (SELECT relname FROM pg_class WHERE oid = 1259);
CREATE RECURSIVE VIEW chain (n) AS SELECT 1 UNION SELECT id + 1 FROM chain JOIN docs ON id IN (n, n + 1);
CREATE VIEW contacts AS SELECT id, name, email, pin, name || pin AS label, pay, diary FROM people;
CREATE VIEW short_contacts AS SELECT id, pin AS code, email FROM contacts;
CREATE VIEW authors AS SELECT d.id, p.pin FROM docs d JOIN people p ON p.id = d.author GROUP BY d.id, p.pin;
CREATE VIEW whole_people AS SELECT id, to_json(p) AS person FROM people p;
CREATE MATERIALIZED VIEW stored_contacts AS SELECT id, pin FROM people;
CREATE VIEW invoked WITH (security_invoker) AS SELECT id FROM docs LEFT JOIN secured USING (id);
CREATE VIEW own_filter AS SELECT id, tenant, note FROM docs LEFT JOIN secured USING (id);
CREATE VIEW over_own_filter AS SELECT note FROM own_filter;

CREATE TABLE plans (id int PRIMARY KEY); CREATE TABLE members (plan int REFERENCES plans ON DELETE CASCADE);
CREATE FUNCTION plan_count() RETURNS bigint STABLE LANGUAGE sql AS 'SELECT count(*) FROM public.plans';
CREATE VIEW counted_plans AS SELECT plan_count();

CREATE VIEW pin_search AS SELECT id FROM people WHERE pin LIKE '%1';
CREATE VIEW over_pin_search AS SELECT count(*) FROM pin_search;
CREATE VIEW pin_exists AS SELECT name FROM people p WHERE EXISTS (SELECT FROM people q WHERE q.pin > p.name);
CREATE VIEW pin_order AS SELECT id FROM people ORDER BY pin;
CREATE VIEW pin_groups AS SELECT count(*) FROM people GROUP BY pin;
CREATE VIEW pin_ranks AS SELECT id, rank() OVER w FROM people WINDOW w AS (ORDER BY pin);
CREATE VIEW pin_union AS SELECT pin FROM people UNION SELECT 'CAN' || 'ARY1';
CREATE VIEW pin_letters AS SELECT id FROM people, regexp_split_to_table(pin, '');
CREATE VIEW pin_join AS SELECT 1 AS one FROM people JOIN (SELECT name AS pin FROM people) s USING (pin);
CREATE VIEW diarists AS SELECT id FROM people WHERE diary IS NOT NULL;
CREATE MATERIALIZED VIEW stored_notes AS SELECT note FROM docs;
CREATE VIEW defined AS SELECT id FROM docs LEFT JOIN secured USING (id);
CREATE VIEW called AS SELECT note_of(id + 1) FROM docs;
CREATE VIEW only_called AS SELECT note_of(1);
CREATE VIEW over_called AS TABLE only_called;
CREATE FUNCTION everyone() RETURNS SETOF people LANGUAGE sql BEGIN ATOMIC TABLE public.people; END;
CREATE MATERIALIZED VIEW stored_call AS SELECT pin FROM everyone();
"""
RULES = """
tables = { "*" = ["select", "insert", "update", "delete"] }
row_filters = { docs = "mine(tenant)", own_filter = "tenant = 7", members = "plan = 7" }
masks = { "people.pin" = "redact", "people.email" = "hash", "people.pay" = "deny" }
columns.people.select = ["id", "name", "email", "pin", "pay"]
"""
AS_SEEN = """DELETE FROM docs WHERE tenant <> 7; UPDATE people SET pin = '[REDACTED]';
    REFRESH MATERIALIZED VIEW stored_contacts"""


@pytest.fixture(scope="module")
def judge(module_shop):
    module_shop.run(OBJECTS)
    return judge_of(module_shop, RULES)


@pytest.fixture(scope="module")
def gate(start_module_gate, judge):
    return start_module_gate(f"[agents.a]\n{RULES}")


@pytest.fixture
def owner(module_shop, judge):
    with module_shop.connect() as connection, connection.transaction(force_rollback=True):
        yield connection


def answer(connection, sql):
    cursor = connection.execute(sql)
    return [(column.name, column.type_code) for column in cursor.description], sorted(map(repr, cursor))


@pytest.mark.parametrize(
    "sql",
    lines("""
        TABLE notes
        SELECT id FROM ONLY public.notes WHERE number = 2 AND public.notes.id > 2
        SELECT id FROM notes WHERE note::int = 2 OR '1' ~ note
        SELECT * FROM big_notes WHERE n = 3
        SELECT * FROM big_notes b (x, y) JOIN notes n ON n.id = b.x
        SELECT * FROM fenced_notes WHERE 1 / (id - 2) >= 0
        TABLE recent
        TABLE totals
        SELECT id, meta::text, count FROM by_key
        SELECT (doc).note, text FROM whole_docs
        SELECT * FROM both_kinds WHERE id < 5
        WITH pg_class AS (SELECT 1259 AS oid, 'mine' AS relname), docs AS (SELECT) TABLE counted
        TABLE chain
        SELECT id, name, pin FROM contacts WHERE name > 'name 1'
        SELECT code FROM short_contacts
        TABLE authors
        SELECT id FROM whole_people
        TABLE stored_contacts
        TABLE invoked
        TABLE counted_plans
        TABLE over_own_filter
        SELECT id FROM notes ORDER BY id LIMIT 1 FOR UPDATE
    """),
)
def test_the_answer_is_that_of_a_database_without_the_secrets(judge, owner, sql):
    owner.execute("SET LOCAL DateStyle = 'ISO, DMY'; SET LOCAL IntervalStyle = sql_standard")
    through = answer(owner, sent(judge, sql))
    owner.execute(AS_SEEN)
    assert through == answer(owner, sql)
    assert through[1]


def test_each_column_takes_the_rule_of_its_source(gate):
    agent = gate.connect("a")
    joined = "SELECT count(*) FROM short_contacts c JOIN people p ON p.email = c.email"
    assert agent.execute(joined).fetchone() == (4,)
    assert agent.execute("SELECT label FROM contacts WHERE id = 1").fetchone() == ("[REDACTED]",)
    assert agent.execute("SELECT * FROM whole_people WHERE id = 1").fetchone() == (1,)
    for sql in ("SELECT pay FROM contacts", "SELECT diary FROM contacts", "SELECT FROM short_contacts WHERE code = ''"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            agent.execute(sql)


def test_a_views_own_error_quotes_no_masked_value(gate, module_shop):
    module_shop.run("CREATE VIEW always_failing AS SELECT id, pin::int + random() AS n FROM people")
    module_shop.run("CREATE VIEW over_failing AS SELECT id FROM always_failing")
    for view in ("always_failing", "over_failing"):
        replies = gate.raw("a").query(f"TABLE {view}")
        assert raw.sqlstates(replies) == ["22P02"]
        assert "CANARY" not in repr(replies)


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("TABLE pin_search", "filters by people.pin"),
        ("TABLE over_pin_search", "filters by people.pin"),
        ("TABLE pin_exists", "filters by people.pin"),
        ("TABLE pin_order", "sorts by people.pin"),
        ("TABLE pin_groups", "groups by people.pin"),
        ("SELECT id FROM pin_ranks", "sorts by people.pin"),
        ("SELECT count(*) FROM pin_union", "compares rows by people.pin"),
        ("TABLE pin_letters", "makes rows from people.pin"),
        ("TABLE pin_join", "joins on people.pin"),
        ("TABLE diarists", "filters by a column of people that you may not read"),
        ("TABLE stored_notes", "reads docs.*filled from all"),
        ("TABLE defined", "row security of secured"),
        ("TABLE called", "note_of.*docs"),
        ("TABLE only_called", "note_of.*docs"),
        ("TABLE over_called", "note_of.*docs"),
        ("TABLE stored_call", "everyone.*people"),
        ("DELETE FROM notes", "rules on docs"),
        ("UPDATE short_contacts SET id = 1", "people|write to its table"),
    ],
)
def test_a_refusal_names_what_is_at_fault(judge, sql, reason):
    with pytest.raises(Refusal, match=reason):
        sent(judge, sql)


@pytest.mark.parametrize(
    "rules", [f'{RULES}functions = ["note_of"]', RULES.replace("own_filter = ", 'only_called = "true", own_filter = ')]
)
def test_the_owner_can_trust_a_views_function(judge, module_shop, rules):
    assert rule_against(judge_of(module_shop, rules), "TABLE over_called") is None


def test_a_key_lookup_through_nested_views_uses_the_index(judge, owner):
    owner.execute("SET LOCAL enable_seqscan = off")
    plan = owner.execute(sent(judge, "EXPLAIN SELECT * FROM late_notes WHERE key = 14")).fetchall()
    assert re.search(r"Index Cond: .*\(id = 14\)", repr(plan))


def test_the_agents_search_path_cannot_change_a_view(judge, owner):
    owner.execute("""CREATE SCHEMA odd; SET LOCAL search_path = odd, pg_catalog, public;
        CREATE FUNCTION odd.upper(text) RETURNS text LANGUAGE sql AS 'SELECT 1::text'""")
    assert owner.execute(sent(judge, "SELECT loud FROM notes WHERE id = 2")).fetchall() == [("2",)]


def test_postgres_still_checks_the_right_to_read_the_view(judge, owner):
    owner.execute("REVOKE ALL ON notes FROM CURRENT_USER")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="view notes"):
        owner.execute(sent(judge, "TABLE notes"))


def test_a_new_definition_and_a_renamed_column_are_followed(gate, module_shop):
    agent = gate.connect("a")

    def read():
        agent.execute("SELECT FROM pg_am")  # which checks the catalog
        return agent.execute("SELECT * FROM changing", prepare=True).fetchall()

    module_shop.run("CREATE VIEW changing AS SELECT name AS shown FROM people JOIN docs USING (id) WHERE id < 3")
    assert read() == [("name 2",)]
    module_shop.run("CREATE OR REPLACE VIEW changing AS SELECT pin AS shown FROM people WHERE id < 2")
    assert read() == [("[REDACTED]",)]
    module_shop.run("CREATE OR REPLACE VIEW changing AS SELECT meta::text AS shown FROM docs WHERE id < 3")
    assert read() == [("{}",)]
    module_shop.run("ALTER TABLE docs RENAME meta TO other")
    try:
        assert read() == [("{}",)]
    finally:
        module_shop.run("ALTER TABLE docs RENAME other TO meta")


def test_a_renamed_label_is_followed(gate, module_shop):
    module_shop.run("CREATE TYPE mood AS ENUM ('sad'); CREATE VIEW moods AS SELECT 'sad'::mood::text FROM docs LIMIT 1")
    agent = gate.connect("a")
    assert agent.execute("TABLE moods").fetchone() == ("sad",)
    module_shop.run("ALTER TYPE mood RENAME VALUE 'sad' TO 'calm'")
    agent.execute("SELECT FROM pg_am")
    assert agent.execute("TABLE moods").fetchone() == ("calm",)


def test_a_lock_delays_only_the_views_behind_it(start_module_gate, module_shop, judge):
    with module_shop.connect() as locker, locker.transaction():
        locker.execute("LOCK docs")
        known = catalog_of(module_shop)
        agent = start_module_gate(f"[agents.a]\n{RULES}").connect("a")
        assert {known.relations[oid].name for oid in known.defined.views} & {"notes", "contacts"} == {"contacts"}
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="Try again"):
            agent.execute("TABLE notes")
    assert agent.execute("SELECT count(*) FROM notes").fetchone() == (20,)
