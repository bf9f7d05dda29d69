"""A `searchable` column finds rows by an exact value, shows nothing, and answers only so many guesses."""

import psycopg
import pytest
from support import raw
from support.gate_judging import agent_of, judge_of, rule_against, sent
from support.gate_talk import lines

OBJECTS = """
CREATE EXTENSION citext;
CREATE TABLE people (id int PRIMARY KEY, tenant int, name text, email varchar(40) UNIQUE, code int, nick citext,
    ssn text UNIQUE);
INSERT INTO people SELECT n, n % 2, 'p' || n, 'CANARY' || n, -n, 'Nick' || n, 'CANARY' || n FROM generate_series(1, 2000) n;
UPDATE people SET email = NULL WHERE id = 5;
CREATE TABLE visits (person int, email text); INSERT INTO visits VALUES (1, 'CANARY1'), (3, 'CANARY3'), (7, NULL);
CREATE TABLE pairs (a int, b int, email text, PRIMARY KEY (a, b)); INSERT INTO pairs VALUES (1, 1, 'x'), (1, 2, 'y');
CREATE VIEW contacts AS SELECT id, email AS address, upper(email) AS shouted FROM people;
ANALYZE;
"""
RULES = """
tables = { "*" = ["select", "insert", "update", "delete"] }
masks = { "*.email" = "searchable", people = { code = "searchable", nick = "searchable", ssn = "redact" } }
"""
FILTER = 'row_filters = { people = "tenant = 1" }'
UPSERT = "INSERT INTO people (id, tenant, {0}) {1} ON CONFLICT ({0}) DO "
SEARCHES = lines("""
    SELECT id FROM people WHERE email = 'CANARY3'
    SELECT id FROM people WHERE(('CANARY3'::text)=email)AND id>0
    SELECT id FROM people p WHERE p.email IN ('CANARY1', 'CANARY2', 'it''s', NULL) ORDER BY id
    SELECT id FROM people WHERE email = ANY (ARRAY['CANARY1', 'CANARY3']::text[]) AND code = ANY ('{-3, -4}')
    SELECT id FROM people WHERE code = -3 OR nick = 'NICK7'::text OR name = 'p9' OR email = CAST('CANARY2' AS varchar)
    SELECT id FROM people WHERE id < 9 AND (email = 'CANARY1' OR name::int > 0 AND false) FOR UPDATE
    SELECT person, id FROM visits v LEFT JOIN people p ON id = person AND p.email = 'CANARY3'
    SELECT person, id FROM visits v LEFT JOIN people p ON id = person WHERE p.email = 'CANARY3'
    SELECT person FROM visits v JOIN people p ON id = person WHERE v.email = 'CANARY1' AND nick = 'nick1'
    SELECT count(*) FROM (SELECT * FROM people WHERE email = 'CANARY3') s
    SELECT id FROM contacts WHERE address = 'CANARY3'
    SELECT b FROM pairs WHERE email = 'y' OR b > 5
    UPDATE people SET name = 'x' WHERE email = 'CANARY3' OR code IN (-1, -2) RETURNING id
    UPDATE visits SET person = id + 1 FROM people p WHERE p.email = 'CANARY3' AND id = person RETURNING person
    DELETE FROM people WHERE id IN (SELECT id FROM people WHERE email = 'CANARY3') RETURNING id
    INSERT INTO people (id, tenant, email) VALUES (0, 1, 'CANARY3') ON CONFLICT (email) DO UPDATE SET name = 'x' RETURNING id
    INSERT INTO people AS p (id, tenant) VALUES (3, 1) ON CONFLICT (id) DO UPDATE SET name = 'x' WHERE p.code = -3 RETURNING id
    INSERT INTO people (id, tenant, ssn) VALUES (0, 1, 'CANARY3'), (-1, 1, 'new') ON CONFLICT (ssn) DO NOTHING RETURNING id
""")


@pytest.fixture(scope="module")
def judges(module_shop):
    module_shop.run(OBJECTS, admin=True)
    module_shop.run("GRANT ALL ON people, visits, pairs, contacts TO PUBLIC", admin=True)
    return judge_of(module_shop, RULES), judge_of(module_shop, RULES + FILTER)


@pytest.fixture(scope="module")
def gate(judges, start_module_gate):
    limits = "thresholds = { guesses = 3 }\nbudgets = { guesses = 10 }"
    return start_module_gate("".join(f"[agents.{name}]\n{RULES}{limits}\n" for name in ("a", "b", "c")))


def answer(connection, sql, before=""):
    with connection.transaction(force_rollback=True):
        connection.execute(before)
        return sorted(connection.execute(sql), key=repr)


@pytest.mark.parametrize("sql", SEARCHES)
def test_a_search_finds_what_a_direct_connection_finds(judges, module_shop, sql):
    with module_shop.connect() as owner:
        for judge, as_seen in zip(judges, ("", "DELETE FROM people WHERE tenant <> 1"), strict=True):
            assert answer(owner, sent(judge, sql)) == answer(owner, sql, as_seen) != []


@pytest.mark.parametrize("condition", ["email = 'CANARY3'", "email = 'CANARY3' OR id = 7"])
def test_it_uses_the_index_and_shows_the_mask(judges, module_shop, condition):
    with module_shop.connect() as owner:
        for judge in judges:
            text = sent(judge, f"SELECT * FROM people WHERE {condition}")
            assert answer(owner, text)[0] == (3, 1, "p3", "[REDACTED]", None, "[REDACTED]", "[REDACTED]")
            plan = str(answer(owner, f"EXPLAIN {text}"))
            assert "people_email_key" in plan and "Seq Scan" not in plan


@pytest.mark.parametrize(
    "sql",
    lines("""
        SELECT id FROM people WHERE email LIKE 'C%'
        SELECT id FROM people WHERE email > 'C'
        SELECT id FROM people WHERE email <> 'C'
        SELECT id FROM people WHERE NOT (email = 'C')
        SELECT id FROM people WHERE (email = 'C') IS NULL
        SELECT id FROM people WHERE lower(email) = 'c'
        SELECT id FROM people WHERE email = 'CANARY' || id
        SELECT id FROM people WHERE email = 'c' COLLATE "C"
        SELECT id FROM people WHERE email = name
        SELECT id FROM people WHERE email IN ('C', name)
        SELECT id FROM people WHERE code IN (SELECT generate_series(-9, 9))
        SELECT id FROM people WHERE email = ANY (string_to_array('a b', ' '))
        SELECT id FROM people WHERE email = 'C' ORDER BY email
        SELECT id FROM people WHERE ssn = 'C'
        SELECT id FROM contacts WHERE shouted = 'C'
        SELECT email = 'C' FROM people
        SELECT id FROM people JOIN visits USING (email) WHERE email = 'C'
        SELECT id FROM (TABLE people) s WHERE email = 'C'
        SELECT person FROM visits WHERE email = 'C' OR person = 1
        UPDATE people SET name = email WHERE email = 'C'
        DELETE FROM people WHERE email = 'C' OR email > 'C'
        DELETE FROM people WHERE email = 'C' RETURNING email = 'C'
        INSERT INTO people (id, ssn) VALUES (0, 'C') ON CONFLICT (ssn) DO UPDATE SET name = 'x'
        INSERT INTO people (id, ssn) VALUES (0, 'C') ON CONFLICT ON CONSTRAINT people_ssn_key DO UPDATE SET name = 'x'
        INSERT INTO people (id, email) SELECT 0, name FROM people ON CONFLICT (email) DO UPDATE SET name = 'x'
        INSERT INTO people (id, email) VALUES (0, unnest('{a}'::text[])) ON CONFLICT (email) DO UPDATE SET name = 'x'
    """),
)
def test_any_other_use_is_refused_by_its_name(judges, sql):
    refusal = judges[0].admit(sql.encode()).refusal
    assert refusal.rule in ("mask", "privacy")
    assert any(name in refusal.message for name in ("email", "code", "ssn", "shouted"))


def test_a_type_with_no_plain_equality_does_not_fit(judges, module_shop):
    judge = judge_of(module_shop, 'tables = { "*" = "select" }\nmasks = { "customers.prefs" = "searchable" }')
    assert rule_against(judge, "SELECT id FROM customers") == "privacy"


def test_beside_another_mask_it_answers_no_guesses():
    agent = agent_of('masks = { "t.c" = "hash", "T.C" = "searchable" }')
    assert list(agent.masks.values()) == ["redact"]


@pytest.mark.parametrize(
    ("sql", "parameters"),
    [
        ("SELECT id FROM people WHERE email IN ('a', 'b') OR code IN (1, 2)", None),
        ("SELECT id FROM people WHERE email = ANY ('{{a,b},{c,d}}')", None),
        ("SELECT id FROM people WHERE email = ANY (%t)", [list("abcd")]),
        ("SELECT id FROM people WHERE code = ANY (%b)", [[[1, 2], [3, 4]]]),
        ("EXPLAIN SELECT id FROM people WHERE code = ANY (%s::int2vector)", ["1 2 3 4"]),
        ("DECLARE c CURSOR WITH HOLD FOR SELECT FROM people WHERE code IN (1, 2, 3, 4)", None),
        (UPSERT.format("email", "VALUES " + ", ".join(["(0, 0, 'a')"] * 4)) + "UPDATE SET name = ''", None),
    ],
)
def test_one_statement_has_a_threshold(gate, sql, parameters):
    with gate.connect("a") as agent, pytest.raises(psycopg.errors.ProgramLimitExceeded, match=r"4 values .* people\."):
        agent.execute(sql, parameters)


def test_every_run_spends_the_budget_whether_or_not_it_finds_a_row(gate):
    agent, search = gate.connect("b"), "SELECT id FROM people WHERE email = %s"
    assert [agent.execute(search, [email], prepare=True).fetchall() for email in ("CANARY3", "x")] == [[(3,)], []]
    agent.execute("PREPARE p AS SELECT id FROM people WHERE email IN ($1, 'x')")
    assert agent.execute("EXECUTE p('CANARY1')").fetchall() == [(1,)]
    with agent.transaction(force_rollback=True):
        agent.execute("DECLARE c CURSOR FOR SELECT id FROM people WHERE code IN (-1, -2)")
        assert [len(agent.execute("FETCH c").fetchall()) for _ in range(3)] == [1, 1, 0]
        agent.cursor().executemany("UPDATE people SET name = name WHERE email = %s", [["x"], ["y"], ["z"]])
    assert agent.execute("SELECT id FROM people WHERE nick = ANY (%s)", [["nick2"]]).fetchall() == [(2,)]
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match=r"1 more guesses .* 10 is used.*people\.email"):
        gate.connect("b").execute(search, ["x"])
    assert agent.execute("SELECT email FROM people WHERE id = 1").fetchall() == [("[REDACTED]",)]
    assert "guesses 10" in gate.output("budget", "reset", "b")
    assert gate.output("replay", "--policy", str(gate.config), "--json") == ""


def test_guesses_cannot_go_uncounted_through_execute_or_fetch(gate):
    client, search = gate.raw("c"), "SELECT id FROM people WHERE email = ANY ($1)"
    assert raw.sqlstates(client.query(f"PREPARE p AS {search}; EXECUTE p('{{a,b,c,d}}')")) == ["42501"]
    client.query("BEGIN")
    client.exchange(raw.parse(search), raw.bind(parameters=[b"{a,b,c,d}"], portal="q"), raw.SYNC)
    assert raw.sqlstates(client.query("FETCH q")) == ["54000"]
