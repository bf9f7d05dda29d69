"""A mask neither decides an answer nor is stored, and what is derived from a hidden value stays hidden."""

import subprocess

import psycopg
import pytest
from support import raw
from support.gate_judging import judge_of, rule_against, sent
from support.gate_talk import lines
from support.waiting import eventually

OBJECTS = """
CREATE TABLE people (
    id int PRIMARY KEY, name text, email text, pin text, born date, ref int, token uuid, city text, rank int,
    email_key text GENERATED ALWAYS AS (lower(email)) STORED);
INSERT INTO people SELECT n, 'n' || n, 'CANARY' || 9 - n, '12345678', '2000-01-01', n, gen_random_uuid(), 'x', 9 - n
FROM generate_series(1, 3) n;
CREATE INDEX ON people (city, email) INCLUDE (id);
CREATE VIEW locals AS SELECT id, city FROM people WHERE city = 'x';
CREATE VIEW first_locals AS SELECT id FROM people ORDER BY city LIMIT 2;
CREATE VIEW ranks AS SELECT rank FROM people ORDER BY rank;
CREATE TABLE staff (id int PRIMARY KEY, team int, pay int, note text);
INSERT INTO staff SELECT n, 1, 9 - n FROM generate_series(1, 3) n;
CREATE INDEX ON staff (team, pay);
CREATE TABLE temps AS TABLE staff;
CREATE INDEX ON temps (team, pay);
CREATE TABLE visits (id int PRIMARY KEY, person int, name text, note text);
INSERT INTO visits VALUES (1, 1, 'n1', 'x');
CREATE FUNCTION keyed() RETURNS text LANGUAGE sql SET application_name = 'CANARY' AS $$ SELECT 'CANARY' $$;
CREATE FUNCTION parsed() RETURNS text RETURN 'CANARY';
CREATE FUNCTION listed() RETURNS text LANGUAGE sql AS $$ SELECT 'open' $$;
"""
RULES = """
tables = { "*" = ["select", "insert", "update", "delete"], "pg_temp.*" = ["select", "create"] }
functions = ["listed"]
columns.people.update = ["name", "email", "pin", "born", "ref", "token", "city"]
masks.people = { name = "hash", email = "redact", pin = "partial", born = "null", ref = "hash", token = "hash" }
masks.visits.name = "hash"
masks.staff.pay = "null"
masks.temps.pay = "null"
"""


@pytest.fixture(scope="module")
def judge(module_shop):
    module_shop.run(OBJECTS)
    return judge_of(module_shop, RULES)


@pytest.fixture(scope="module")
def gate(start_module_gate, judge):
    scanned = '[agents.b]\ntables = { visits = ["select", "update"] }\nscan.redact = "card"'
    scanned += '\n[agents.c]\ntables = { visits = ["select", "insert", "delete"] }\nscan.redact = "card"'
    scanned += '\n[agents.d]\ntables = { visits = ["insert"] }\nscan.redact = "card"'
    scanned += f'\n[agents.filtered]\n{RULES}row_filters = {{ staff = "team = 1", temps = "team = 1" }}'
    scanned += f"\n[agents.costed]\n{RULES}max_cost = 1e30"
    return start_module_gate(f"[agents.a]\n{RULES}\n{scanned}")


@pytest.mark.parametrize(
    "sql",
    lines("""
        SELECT id FROM people WHERE email = 'a'
        SELECT id FROM people WHERE email_key IS NULL
        SELECT id FROM people WHERE name = 'n1'
        SELECT id FROM people WHERE ref IN (1, 2)
        SELECT id FROM people WHERE pin LIKE '1%'
        SELECT id FROM people WHERE lower(name) = 'n1'
        SELECT id FROM people p WHERE to_json(p) ->> 'email' = 'a'
        SELECT name FROM people ORDER BY 1
        SELECT email = 'a' FROM people
        SELECT name = 'n1' FROM people
        SELECT CASE WHEN starts_with(email, 'a') THEN 1 END FROM people
        SELECT born BETWEEN '2000-01-01' AND now(), id FROM people
        COPY people FROM STDIN
        SELECT email AS e, count(*) FROM people GROUP BY e
        SELECT DISTINCT pin FROM people
        SELECT count(born) FROM people
        SELECT sum(ref) FROM people
        SELECT max(email) FROM people
        SELECT sum(CASE WHEN email LIKE 'a%' THEN 1 END) FROM people
        SELECT rank() OVER w FROM people WINDOW w AS (PARTITION BY email)
        SELECT 1 FROM people JOIN visits ON ref = person
        SELECT 1 FROM people NATURAL JOIN (SELECT 'a' AS email) s
        SELECT 1 FROM visits WHERE note IN (SELECT name FROM people)
        SELECT 1 FROM (SELECT upper(c) AS u FROM people p (a, b, c)) s WHERE u = 'A'
        SELECT email FROM people EXCEPT SELECT note FROM visits
        WITH w AS (TABLE people) SELECT a.id, b.email FROM w a, w b GROUP BY 1, 2
        WITH RECURSIVE r (a, b) AS (SELECT '', email FROM people UNION ALL SELECT b, a FROM r WHERE a = '') TABLE r
        DELETE FROM visits WHERE EXISTS (SELECT FROM people p WHERE p.email = note)
        SELECT length(name) FROM people
        SELECT split_part(email, '@', 2) FROM people
        SELECT substring(email FROM '@(.*)') FROM people
        SELECT left(name, 1) FROM people
        SELECT name::char FROM people
        SELECT md5(p::text) FROM people p
        SELECT ref + 1, id FROM people
        SELECT coalesce(born::text, 'unknown') FROM people
        SELECT greatest(born, current_date) FROM people
        SELECT to_jsonb(email) ->> 0 FROM people
        SELECT e FROM people, regexp_split_to_table(email, '@') e
        SELECT coalesce(to_jsonb(p) ->> 'born', '0') FROM people p
        SELECT to_jsonb(p) #>> '{email,city}' FROM people p
        SELECT to_jsonb(p) -> 'email' ->> 'city' FROM people p
        SELECT count(*) FROM people p WHERE p IS NOT NULL
        SELECT format('%s', born) FROM people
        SELECT unnest(ARRAY['n1']) EXCEPT SELECT name FROM people
        SELECT n FROM (SELECT 'n1' UNION ALL SELECT name FROM people) s (n) GROUP BY n
        SELECT DISTINCT a.id, b.email FROM people a JOIN people b USING (city) LEFT JOIN people c ON c.id = a.id AND c.id = b.id
        SELECT jsonb_object_agg(email, id) FROM people
        INSERT INTO visits (id, note) SELECT id, email FROM people
        INSERT INTO visits (id, note) SELECT id, to_json(p) FROM people p
        MERGE INTO visits v USING people p ON false WHEN NOT MATCHED THEN INSERT (id, note) VALUES (p.id, p.pin)
        CREATE TEMP TABLE copied AS TABLE people
        EXPLAIN ANALYZE CREATE TEMP TABLE copied AS SELECT upper(name) FROM people
        SELECT note INTO TEMP copied FROM visits UNION ALL SELECT email FROM people
        UPDATE people SET email = '[REDACTED]'
        UPDATE people SET (city, born) = ('x', NULL)
        UPDATE people SET pin = v.p FROM (VALUES (1, '****5678')) v (i, p) WHERE id = i
        UPDATE people SET name = (SELECT p.name FROM people p WHERE p.id = 1)
        UPDATE visits SET note = p.email FROM people p WHERE p.id = person
        INSERT INTO people (id, born) VALUES (1, NULL) ON CONFLICT (id) DO UPDATE SET born = excluded.born
        MERGE INTO people USING (SELECT '[REDACTED]' AS e) s ON true WHEN MATCHED THEN UPDATE SET email = e
    """),
)
def test_a_mask_cannot_decide_an_answer_or_be_stored(judge, sql):
    assert rule_against(judge, sql) == "mask"


@pytest.mark.parametrize(
    "sql",
    lines("""
        SELECT upper(email), pin IS NULL, CASE WHEN id > 1 THEN email END, nullif(email, '') FROM people ORDER BY id, email
        SELECT DISTINCT * FROM people
        SELECT coalesce(json_agg(p) -> 0, 'null') FROM (TABLE people) p
        SELECT coalesce(name, 'nobody'), count(*) FROM people GROUP BY 1
        SELECT person, p.email FROM visits v LEFT JOIN people p ON p.id = person GROUP BY 1, 2
        SELECT 1 FROM people p JOIN visits v ON p.name::varchar(255) = v.name
        SELECT 'to ' || trim(email), left(email, 4), right(pin, 4), substring(name, 1, 1234), coalesce(pin, ''), length(city) FROM people
        SELECT coalesce(json_agg(json_build_array(id, born)), '[]'), coalesce(array_agg(born), '{}') FROM people
        SELECT to_jsonb(p) ->> 'email', to_jsonb(p) - 'id', (p).born, pg_typeof(born) FROM people p
        SELECT e.* FROM people p, json_each(to_json(p)) e
        INSERT INTO visits (id, note) SELECT id, (pin IS NULL)::text FROM (TABLE people) p WHERE id = 0 RETURNING id
        SELECT id, email, max(pin), count(*) FROM people GROUP BY id, email
        SELECT person, p.email, count(*) FROM visits JOIN people p ON p.id = person GROUP BY 1, 2
        SELECT name, count(DISTINCT ref), count(pin) FROM people WHERE pin IS NOT NULL GROUP BY name
        SELECT DISTINCT ON (name) id FROM people ORDER BY name, id
        SELECT count(p) FROM people p JOIN visits USING (name)
        SELECT name FROM people INTERSECT SELECT name FROM visits
        SELECT json_agg(p ORDER BY id) FROM (TABLE people) p WHERE city = 'x'
        SELECT 1 FROM visits WHERE EXISTS (SELECT * FROM people WHERE id = person)
        SELECT id FROM people UNION SELECT id FROM visits ORDER BY id
        UPDATE people SET email = 'new', born = '2001-01-01', ref = 5, city = NULL WHERE id = 0 RETURNING *
    """),
)
def test_what_stays_true_under_the_masks_runs(gate, sql):
    assert gate.connect("a").execute(sql).description


def test_a_new_table_may_take_the_columns_but_not_their_masks(gate):
    agent = gate.connect("a")
    agent.execute("CREATE TEMP TABLE alike AS TABLE people WITH NO DATA")
    agent.execute("PREPARE everyone AS TABLE people")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="store masks"):
        agent.execute("CREATE TEMP TABLE copied AS EXECUTE everyone")


def test_a_masked_column_is_updatable_only_if_listed(judge):
    assert rule_against(judge, "UPDATE visits SET name = 'new'") == "column"


@pytest.mark.parametrize("placeholder", ["%t", "%b"])
@pytest.mark.parametrize("column", ["name", "email", "pin", "born", "ref", "token"])
def test_a_value_that_was_read_cannot_be_saved(gate, column, placeholder):
    agent = gate.connect("a")
    row = agent.execute(f"SELECT {column} FROM people WHERE id = 1").fetchone()
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match=rf"people\.{column}"):
        agent.execute(f"UPDATE people SET {column} = {placeholder} WHERE id = 1", row)


@pytest.mark.parametrize("placeholder", ["%t", "%b"])
@pytest.mark.parametrize("column", ["name", "ref", "token"])
def test_a_hash_that_was_read_finds_its_row_and_clear_text_is_refused(gate, module_shop, column, placeholder):
    agent, read = gate.connect("a"), f"SELECT {column} FROM people WHERE id = 2"
    (hashed,) = agent.execute(read).fetchone()
    for test, value in ((f"= {placeholder}", hashed), (f"= ANY ({placeholder})", [hashed])):
        assert agent.execute(f"SELECT id FROM people WHERE {column} {test}", [value]).fetchall() == [(2,)]
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="clear text"):
        agent.execute(f"SELECT id FROM people WHERE {column} = {placeholder}", [module_shop.value(read)])


def test_redacted_text_overwrites_no_column(gate):
    agent = gate.connect("b")
    assert agent.execute("UPDATE visits SET note = 'x' WHERE id = 1").rowcount == 1
    for value, parameters in (("'**** **** **** ****'", None), (r"E'\x5bREDACTED]'", None), ("%s", ["a [REDACTED]"])):
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match=r"visits\.note"):
            agent.execute(f"UPDATE visits SET note = {value} WHERE id = 1", parameters)


@pytest.mark.parametrize(("agent", "codes"), [("c", ["42501"]), ("d", [])])
@pytest.mark.parametrize("extended", [False, True])
def test_nor_does_it_come_back_as_a_new_row(gate, agent, codes, extended):
    client, copy = gate.raw(agent), "COPY visits (id, note) FROM STDIN"
    request = [raw.parse(copy), raw.bind(), raw.execute(), raw.SYNC] if extended else [raw.query(copy)]
    data = [raw.message("d", piece) for piece in (b"7\tmy [REDA", b"CTED]\n", b"8\tx\n")]
    client.query("BEGIN")
    client.send(*request, *data, raw.message("c"), *[raw.SYNC] * extended)
    assert raw.sqlstates(client.read_until()) == codes
    assert raw.sqlstates(client.query("ROLLBACK; BEGIN; INSERT INTO visits (id, note) VALUES (9, 'x')")) == []
    assert raw.sqlstates(client.query("INSERT INTO visits (id, note) VALUES (7, 'my [REDACTED]')")) == codes
    assert raw.sqlstates(client.query("ROLLBACK")) == []


def test_ordinary_writes_under_redaction_share_a_verdict(module_shop, judge):
    scanned = judge_of(module_shop, 'tables = { visits = ["select", "update"] }\nscan.redact = "card"')
    sent(scanned, "UPDATE visits SET note = 'a' WHERE id = 1")
    assert scanned.known(b"UPDATE visits SET note = 'b' WHERE id = 2").routine
    assert scanned.admit(b"UPDATE visits SET person = $1 WHERE note = $2").routine


def test_a_generated_column_hides_its_masked_source(gate):
    assert gate.connect("a").execute("SELECT * FROM people").fetchone()[-1] == "[REDACTED]"


@pytest.mark.parametrize("name", ["a", "filtered"])
@pytest.mark.parametrize(
    "sql",
    lines("""
        SELECT id FROM people
        SELECT id FROM people WHERE city = 'x'
        SELECT id FROM people WHERE city = 'x' AND id > 0
        SELECT id FROM people ORDER BY city
        SELECT p.id FROM people p, visits v WHERE city = v.note
        SELECT p.id FROM people p JOIN visits v ON city = v.note ORDER BY v.id
        SELECT id FROM people WHERE city = 'x' FOR UPDATE
        SELECT unnest(array_agg(id)) FROM people WHERE city = 'x' GROUP BY ROLLUP (id) ORDER BY id OFFSET 3
        SELECT id FROM locals
        SELECT id FROM locals l ORDER BY city
        UPDATE staff SET note = 'x' RETURNING id
        UPDATE staff SET note = 'x' WHERE team = 1 RETURNING id
        UPDATE staff s SET note = 'x' WHERE team = 1 OR team = 1 RETURNING id
        MERGE INTO temps USING (SELECT 1 t) s ON team = t WHEN MATCHED THEN UPDATE SET note = ''; SELECT id FROM temps ORDER BY ctid
        DELETE FROM locals RETURNING id
        UPDATE temps SET note = 'x' WHERE team = 1; SELECT id FROM temps ORDER BY ctid
        DELETE FROM temps USING (VALUES (1)) v (t) WHERE team = t RETURNING id
    """),
)
def test_an_index_does_not_order_rows_by_a_masked_column(gate, name, sql):
    client = gate.raw(name)
    client.query("SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; BEGIN")
    client.query("SET enable_hashjoin = off")  # a hash table gives equal keys back in reverse
    assert [reply.values for reply in client.query(sql) if reply.kind == "D"] == [[b"1"], [b"2"], [b"3"]]
    client.query("ROLLBACK")


@pytest.mark.parametrize("name", ["a", "costed"])
def test_the_planner_is_steered_for_one_statement_only(gate, name):
    client = gate.raw(name)
    client.query(
        "SET enable_sort = off; SET seq_page_cost = 1e12; SET enable_bitmapscan = off; SET enable_seqscan = off"
    )
    shown = (
        "SELECT current_setting('enable_indexscan'), current_setting('enable_sort'), current_setting('seq_page_cost')"
    )
    for begin in ("", "BEGIN"):
        client.query(begin)
        for request in (
            [raw.query("TABLE first_locals")],
            [raw.extended("TABLE first_locals"), raw.SYNC],
            [raw.query("PREPARE p AS TABLE first_locals; EXECUTE p; DEALLOCATE p")],
            [raw.query("DECLARE c CURSOR WITH HOLD FOR TABLE first_locals; FETCH ALL c; CLOSE c")],
        ):
            assert [reply.values for reply in client.exchange(*request) if reply.kind == "D"] == [[b"1"], [b"2"]]
            assert client.query(shown)[1].values == [b"on", b"off", b"1e+12"]
    assert raw.sqlstates(client.query("SELECT 1 / (id - id) FROM locals")) == ["22012"]
    assert raw.sqlstates(client.query("TABLE locals")) == ["25P02"]
    client.query("ROLLBACK")
    assert client.query(shown)[1].values == [b"on", b"off", b"1e+12"]


@pytest.mark.parametrize(
    "sql",
    lines("""
        UPDATE staff SET note = 'x' WHERE team = 1 AND id = $1
        SELECT id FROM staff WHERE team = 1 ORDER BY note, id LIMIT 5
        SELECT s.id, lower(v.note) FROM staff s JOIN visits v ON v.id = s.team ORDER BY s.id LIMIT 5
        TABLE ranks
    """),
)
def test_what_no_index_can_order_is_planned_as_usual(judge, sql):
    assert judge.admit(sql.encode()).routine
    assert "ctid" not in sent(judge, sql)


@pytest.mark.parametrize(
    "sql",
    lines("""
        UPDATE people p SET name = r.name FROM json_to_recordset(%(json)s::json) r (id int, name text) WHERE p.id = r.id
        UPDATE people p SET born = r.born FROM json_to_recordset(%(json)s::json) r (id int, born date) WHERE p.id = r.id
        UPDATE people p SET (ref, city) = (r.ref, 'x') FROM json_to_recordset(%(json)s::json) r (ref int) WHERE p.id = 1
        UPDATE people SET email = lower(%(json)s::json -> 0 ->> 'email') WHERE id = 1 RETURNING id
        UPDATE people SET pin = %(json)s::json -> 0 ->> 'pin' WHERE id = 1
        WITH w AS (UPDATE people SET token = (%(json)s::json -> 0 ->> 'token')::uuid WHERE id = 1) SELECT 1
        UPDATE people SET name = 'deleted+' || upper(%(name)s) WHERE id = 1
        INSERT INTO people (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET born = excluded.born
    """),
)
def test_nor_can_a_mask_be_saved_by_way_of_a_computation(gate, sql):
    agent = gate.connect("a")
    json, name = agent.execute("SELECT json_agg(p)::text, max(name) FROM people p WHERE id = 1 GROUP BY id").fetchone()
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match=r"value for people\.\w+ is a mask"):
        agent.execute(sql, {"json": json, "name": name})


def test_two_workers_take_different_rows_of_a_queue(gate):
    take = "BEGIN; SELECT id FROM staff WHERE team = 1 ORDER BY note LIMIT 1 FOR UPDATE SKIP LOCKED"
    with gate.raw("a") as first, gate.raw("a") as second:
        taken = [reply.values for client in (first, second) for reply in client.query(take) if reply.kind == "D"]
    assert len(taken) == 2 and taken[0] != taken[1]


def test_a_computed_value_that_is_no_mask_is_stored(gate):
    sql = "UPDATE people SET born = CASE id WHEN 1 THEN %s::date ELSE NULL END, name = lower('N') || id WHERE id = 1"
    updated = gate.connect("a").execute(sql, ["2000-01-01"])
    assert (updated.rowcount, updated.description) == (1, None)


@pytest.mark.parametrize(
    "sql",
    lines("""
        SELECT p::text FROM pg_proc p WHERE pronamespace = 'public'::regnamespace
        SELECT routine_definition FROM information_schema.routines WHERE routine_schema = 'public'
        SELECT pg_get_functiondef(oid), pg_get_function_sqlbody(oid) FROM pg_proc WHERE proname IN ('keyed', 'parsed', 'listed')
        SELECT pg_get_functiondef('keyed'::regproc), pg_catalog.pg_get_functiondef('listed'::regproc)
    """),
)
def test_only_a_function_that_may_be_called_shows_its_body(gate, sql):
    shown = str(gate.connect("a").execute(sql).fetchall())
    assert "open" in shown
    assert "CANARY" not in shown


def test_a_body_cannot_be_had_by_field_notation(judge):
    assert rule_against(judge, "SELECT ('keyed'::regproc::oid).pg_get_functiondef") == "function"


@pytest.mark.parametrize("command", ["\\df+", "\\sf keyed\n\\sf parsed\n\\sf listed"])
def test_psql_describes_functions_without_their_keys(gate, pg_bin, command):
    shown = subprocess.run(
        [pg_bin / "psql", "-X", gate.url("a")], input=command, capture_output=True, text=True, check=True
    )
    assert "listed" in shown.stdout, shown.stderr
    assert "CANARY" not in shown.stdout


@pytest.mark.parametrize("by_protocol", [False, True])
def test_execute_cannot_carry_a_mask_past_the_check(gate, by_protocol):
    client, sql = gate.raw("a"), "UPDATE people SET born = $1 WHERE id = 1"
    prepared = client.exchange(raw.parse(sql, "p"), raw.SYNC) if by_protocol else client.query(f"PREPARE p AS {sql}")
    assert (raw.sqlstates(prepared), raw.sqlstates(client.query("EXECUTE p (NULL)"))) == ([], ["42501"])


def test_a_rule_that_stops_fitting_refuses_and_ends_no_session(start_gate, shop):
    gate = start_gate("""[agents.a]
tables = { customers = ["select"], scratch = ["insert"], "pg_temp.*" = ["create"] }
masks = { "customers.ssn" = "redact" }
row_filters = { customers = "id > 0" }""")
    client = gate.raw("a")
    client.query("BEGIN; INSERT INTO scratch (id) VALUES (1)")
    shop.run("ALTER TABLE customers RENAME ssn TO renamed")
    eventually(lambda: raw.sqlstates(gate.raw("a").query("SELECT id FROM customers")))
    for sql in ("CREATE TEMP TABLE t (id int)", "ROLLBACK", "CREATE TEMP TABLE t (id int)"):
        assert set(raw.sqlstates(client.query(sql))) <= {"42501"}
    assert raw.kinds(client.query("SELECT 1")) == "TDCZ"


@pytest.mark.parametrize(("column", "codes"), [("ssn date", ["54000"]), ("ssn text", [])])
def test_no_agent_can_make_anothers_rule_stop_fitting(start_gate, column, codes):
    gate = start_gate("""agents.maker.tables.made = ["create"]
agents.reader = { tables.customers = ["select"], masks = { "*.ssn" = "hash" } }""")
    assert raw.sqlstates(gate.raw("maker").query(f"CREATE TABLE made ({column})")) == codes
    assert raw.sqlstates(gate.raw("reader").query("SELECT count(*) FROM customers")) == []


GUESSES = "INSERT INTO scratch SELECT g, g FROM generate_series(1001, 1090) g RETURNING label"


@pytest.mark.parametrize("limit", ["thresholds.insert", "thresholds.tables.scratch.insert"])
def test_an_error_lets_out_no_more_hashes_than_a_commit_would(start_gate, limit):
    client = start_gate(f"""[agents.a]
tables.scratch = ["select", "insert"]
masks.scratch.label = "hash"
{limit} = 5""").raw("a")
    copied = client.query(f"COPY ({GUESSES}, 1 / (1090 - id)) TO STDOUT")
    piped = client.exchange(raw.extended(GUESSES), raw.extended("INSERT INTO scratch (id) VALUES (1 / 0)"), raw.SYNC)
    assert (raw.kinds(copied), raw.kinds(piped)) == ("EZ", "12EZ")
