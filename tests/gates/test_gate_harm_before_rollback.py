"""A rollback gives back neither ids nor space, so the insert limits hold while the statement runs."""

import pytest
from support import raw
from support.transcripts import seen

from sqlgate.admission.builtins import is_harmless
from sqlgate.admission.counter_placement import RETURNS_SETS
from sqlgate.catalog.reader import read_catalog
from sqlgate.wire.conninfo import Upstream

SCHEMA = """
CREATE TYPE mood AS ENUM ('ok', 'sad'); CREATE DOMAIN short AS varchar(5);
CREATE TABLE sink (id serial, n int, tag int UNIQUE); CREATE VIEW sink_view AS TABLE sink;
CREATE TABLE typed (id int, day date, doc jsonb, feel mood, code short, tags int[], label text);
CREATE TYPE pair AS (a int, b text); CREATE SEQUENCE other;
CREATE TABLE odd (id int, name text, price numeric, qty int, hours interval hour, xs int[], p pair, ok bool);
CREATE TABLE mine (id int, owner text DEFAULT 'me'); CREATE TABLE people (id int PRIMARY KEY, name text, ssn text);
INSERT INTO people SELECT g, 'p' || g, 'CANARY' FROM generate_series(1, 20) g;
CREATE TABLE copied AS SELECT id, '' AS name FROM people; CREATE TABLE narrow (label text)
"""
POLICY = """
[agents.a]
tables = { "*" = ["select", "insert", "update", "create"], "pg_temp.*" = ["create", "select", "insert", "update"] }
row_filters.mine = "owner = 'me'"
masks = { "people.ssn" = "hash" }
[agents.limited]
tables = { "*" = ["select", "insert", "update"], "pg_temp.*" = ["create", "select", "insert", "update"] }
thresholds.tables = { people.select = 5, "pg_temp.small".select = 5, narrow.bytes = 100 }
[agents.budgeted]
tables = { people = ["select"], copied = ["select", "update"] }
budgets.tables.people.select = 12
"""
MANY, DRAW = "generate_series(1, 300000)", "nextval('sink_id_seq')"
FLOODS = [
    f"SELECT max({DRAW}) FROM {MANY}",
    f"SELECT count(*) FROM {MANY} WHERE pg_catalog.nextval(pg_get_serial_sequence('sink', 'id')) > 0",
    f"WITH RECURSIVE r(n) AS (SELECT 1::int8 UNION ALL SELECT {DRAW} FROM r) SELECT max(n) FROM (TABLE r LIMIT 300000) s",
    f"CREATE TEMP TABLE burnt AS SELECT {DRAW} FROM {MANY}",
    f"BEGIN; DECLARE c CURSOR FOR SELECT {DRAW} FROM {MANY}; MOVE ALL c",
    f"PREPARE p AS SELECT max({DRAW}) FROM {MANY}; EXECUTE p",
    f"INSERT INTO sink (n) SELECT {MANY}",
    f"INSERT INTO sink_view (n) (SELECT g FROM {MANY} g ORDER BY 1 LIMIT 200000) RETURNING id",
    f"INSERT INTO sink (n) VALUES ({MANY})",
    f"INSERT INTO sink (n, tag) SELECT {MANY}, NULL",
    f"INSERT INTO sink (n, tag) SELECT g.*, NULL FROM {MANY} g",
    f"INSERT INTO sink (n) SELECT {MANY} UNION ALL SELECT 1",
    f"INSERT INTO sink AS s (tag) SELECT 1 FROM {MANY} ON CONFLICT DO NOTHING",
    f"WITH w AS (INSERT INTO sink (n) SELECT {MANY}) SELECT 1",
    f"EXPLAIN ANALYZE INSERT INTO sink (n) SELECT {MANY}",
    f"MERGE INTO sink USING {MANY} g ON false WHEN NOT MATCHED THEN INSERT (n) VALUES (g)",
    f"MERGE INTO sink USING {MANY} g ON false WHEN NOT MATCHED AND CASE WHEN g > 0 THEN true END THEN INSERT (n) VALUES (g)",
    f"INSERT INTO sink (n, tag) SELECT *, NULL FROM {MANY} g ORDER BY 1",
    f"INSERT INTO sink (n, tag) (SELECT *, NULL FROM {MANY} g ORDER BY 1 DESC LIMIT 200000)",
    f"INSERT INTO sink (n, tag) (SELECT *, NULL FROM {MANY} g ORDER BY 1 LIMIT ALL OFFSET 1)",
    f"INSERT INTO sink (n, tag) SELECT g, NULL FROM {MANY} g GROUP BY ROLLUP (g) OFFSET 1",
    "INSERT INTO sink (n) VALUES ((array_fill(1, '{300000}')).unnest)",
    "INSERT INTO sink (n) VALUES ((ts_parse('default', repeat('a ', 150000))).tokid)",
    f"SET sqlgate.dry_run = on; INSERT INTO sink (n) SELECT {MANY}",
]
ORDINARY = [
    "INSERT INTO typed SELECT 1, '2026-01-02', '{\"a\": 1}', 'sad', 'abc', '{1}', NULL RETURNING *",
    "INSERT INTO typed (label, id, day) SELECT 5, -2, E'2026-01-02' AS d FROM people LIMIT 2 RETURNING *",
    "INSERT INTO typed (id, label, day) SELECT p.*, '2026-01-02' FROM (SELECT id, name FROM people) p RETURNING *",
    "INSERT INTO typed (code) SELECT name || ' is too long' FROM people",
    "INSERT INTO typed (id) SELECT 'one'",
    "INSERT INTO typed (id, label) SELECT id, id FROM people ORDER BY id DESC LIMIT 3 RETURNING id;",
    "INSERT INTO typed (id) SELECT 1 UNION SELECT 2 -- two rows",
    "INSERT INTO typed (id) WITH w AS (SELECT 3) TABLE w RETURNING id",
    "INSERT INTO typed (id, day) VALUES (unnest(ARRAY[1, 2]), '2026-01-02') RETURNING *",
    "INSERT INTO typed (id) OVERRIDING USER VALUE SELECT 1",
    "INSERT INTO mine (id) SELECT length(name) FROM people GROUP BY id",
    "INSERT INTO typed (id) SELECT count(*) FROM generate_series(1, 50000) RETURNING id",
    "MERGE INTO typed t USING people p ON false WHEN NOT MATCHED AND p.id > 18 THEN INSERT (id) VALUES (p.id)"
    " WHEN NOT MATCHED THEN DO NOTHING",
    f"SELECT {DRAW} > 0 AS drawn, count(*) OVER () FROM generate_series(1, 3)",
    f"SELECT {DRAW} LIMIT 0",
    f"SELECT count(*) FROM unnest(ARRAY[{DRAW}, {DRAW}]), people WHERE id < {DRAW} + 100",
    f"SELECT count({DRAW} + nextval('other')) FROM generate_series(1, 600)",
    "INSERT INTO odd SELECT p.*, 9.99 FROM (SELECT id, name FROM people) p RETURNING *",
    "INSERT INTO odd SELECT *, '9.99' FROM (SELECT id, name FROM people ORDER BY id DESC) p RETURNING *",
    "INSERT INTO odd SELECT *, '9.99' FROM (SELECT id, name FROM people) p ORDER BY 1 DESC LIMIT 2 RETURNING *",
    "INSERT INTO odd (id, name, qty, price) SELECT (p).*, '3', '9.99' FROM (SELECT (1, 'a')::pair p) x RETURNING *",
    "INSERT INTO odd (hours, xs[1], p.a, p.b) SELECT '2', 5, '6' six, U&'!0061' UESCAPE '!' RETURNING *",
    "INSERT INTO odd (id, name) (SELECT DISTINCT -1, ('a'\n'b') FROM people ORDER BY 2) RETURNING *",
    "INSERT INTO odd (ok) SELECT 5",
    "INSERT INTO odd (name, qty, price) SELECT 'eu', id, count(*) FROM people WHERE id = 1 GROUP BY ROLLUP (1, 2)"
    " RETURNING *",
    "INSERT INTO odd (id, name) SELECT 1, 'a'; INSERT INTO odd (id, name) SELECT '1', 'a'",
    "INSERT INTO odd (id, xs, p) VALUES (DEFAULT, ARRAY(SELECT unnest('{1}'::int[])), ROW(1, 'a')) RETURNING *",
    "INSERT INTO odd SELECT *, '9.99' FROM (SELECT id, name FROM people) p ORDER BY 2 DESC, 1 OFFSET 3 RETURNING *",
]
UNCOUNTABLE = [
    f"INSERT INTO sink (id, n) VALUES (DEFAULT, {MANY})",
    f"INSERT INTO sink (n) (VALUES ({MANY}))",
    f"INSERT INTO sink (id, n, tag) SELECT *, {MANY}, NULL FROM (SELECT 1) one",
    f"INSERT INTO sink (n, tag) SELECT DISTINCT ON (g) *, NULL FROM {MANY} g",
    f"INSERT INTO sink (n, tag) SELECT *, NULL FROM {MANY} g ORDER BY g * 0 FETCH FIRST 1 ROW WITH TIES",
]
GUESSES = "INSERT INTO people SELECT g, '', g FROM generate_series(100, 2000) g RETURNING ssn"
COPY_FIVE = "UPDATE copied SET name = p.name FROM people p WHERE p.id = copied.id AND p.id <= 5"
SIZES = "SELECT last_value, pg_relation_size('sink') FROM sink_id_seq"


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA)
    return start_module_gate(POLICY)


@pytest.mark.parametrize("sql", FLOODS)
def test_a_flood_is_stopped_early(gate, module_shop, sql):
    gate.output("budget", "reset", "a")
    [(ids, size)] = module_shop.rows(SIZES)
    assert raw.sqlstates(gate.raw("a").query(sql)) == ["54000"]
    [(ids_after, size_after)] = module_shop.rows(SIZES)
    assert ids_after - ids <= 10_001 and size_after - size < 1 << 20
    assert {key: gate.ledger()[-1][key] for key in ("outcome", "rule")} == {
        "outcome": "rolled_back",
        "rule": "threshold.insert",
    }


@pytest.mark.parametrize("sql", UNCOUNTABLE)
def test_one_with_no_place_for_a_counter_does_not_start(gate, module_shop, sql):
    before = module_shop.rows(SIZES)
    assert raw.sqlstates(gate.raw("a").query(sql)) == ["42501"]
    assert module_shop.rows(SIZES) == before


def test_every_unlisted_function_that_returns_a_set_is_known_to(module_shop):
    sets = {oid for (oid,) in module_shop.rows("SELECT oid FROM pg_proc WHERE proretset")}
    functions = read_catalog(Upstream.parse(module_shop.url, None)).built_in.functions
    assert {
        f.name for f in functions if f.oid in sets and is_harmless(f) and not RETURNS_SETS.fullmatch(f.name)
    } == set()


@pytest.mark.parametrize("where", ["", "WHERE n > 0"])
def test_so_is_a_copy(gate, module_shop, where):
    client, [(ids, _)] = gate.raw("a"), module_shop.rows(SIZES)
    client.send(raw.query(f"COPY sink (n) FROM STDIN {where}"), raw.message("d", b"1\n" * 100_000), raw.message("c"))
    assert raw.sqlstates(client.read_until()) == ["54000"]
    assert module_shop.rows(SIZES)[0][0] - ids <= 10_001


@pytest.mark.parametrize("sql", ORDINARY)
@pytest.mark.parametrize("extended", [False, True])
def test_ordinary_inserts_are_as_on_a_direct_connection(gate, module_shop, sql, extended):
    with raw.RawClient.connect(module_shop.url) as direct:
        assert seen(gate.raw("a"), sql, extended=extended) == seen(direct, sql, extended=extended)


def test_parameters_keep_their_columns_types(gate):
    replies = gate.raw("a").exchange(
        raw.parse("INSERT INTO typed (day, id) SELECT $1, $2"), raw.describe("S"), raw.SYNC
    )
    assert replies[1].body == b"\0\2" + (1082).to_bytes(4) + (23).to_bytes(4)


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO typed (label) SELECT $1 FROM typed WHERE day = $1",
        "INSERT INTO typed (label, id) SELECT DISTINCT $1, id FROM people ORDER BY $1, id",
    ],
)
def test_so_does_one_that_is_used_twice(gate, module_shop, sql):
    def outcome(client):
        replies = client.exchange(raw.parse(sql), raw.describe("S"), raw.SYNC)
        return raw.sqlstates(replies), [reply.body for reply in replies if reply.kind == "t"]

    with raw.RawClient.connect(module_shop.url) as direct:
        assert outcome(gate.raw("a")) == outcome(direct)


def test_a_dropped_tables_rows_are_charged_to_no_other(gate):
    client = gate.raw("a")
    fill = "INSERT INTO gone SELECT generate_series(1, 12)"
    for sql in ("CREATE TEMP TABLE gone (n int)", "BEGIN", fill, "DISCARD TEMP", "INSERT INTO mine VALUES (1)", "END"):
        assert raw.sqlstates(client.query(sql)) == []
    assert gate.ledger()[-1]["delta"]["public.mine"] == {"insert": 1}


def test_a_token_raises_the_bound(start_gate, shop):
    gate = start_gate('agents.a = { tables.scratch = ["insert"], budgets.insert = 50_000 }')
    token = gate.output("token", "mint", "a", "--operation", "insert", "--table", "scratch", "--rows", 20_000).strip()
    agent = gate.connect("a")
    agent.execute(f"SET sqlgate.token = '{token}'")
    assert agent.execute("INSERT INTO scratch SELECT generate_series(1, 20000)").rowcount == 20_000


@pytest.mark.parametrize("script", ["{}", "BEGIN; {}", "{}; ROLLBACK"])
def test_a_dry_run_tests_no_more_guesses_than_a_real_one(gate, script):
    replies = gate.raw("a", options="-c sqlgate.dry_run=on").query(script.format(GUESSES))
    assert (raw.sqlstates(replies), raw.kinds(replies).count("D")) == (["54000"], 0)


@pytest.mark.parametrize("failing", ["INSERT INTO people VALUES (1)", "INSERT INTO people VALUES ('one')"])
def test_nor_does_a_write_that_a_later_error_keeps_from_being_measured(gate, failing):
    requests = [each for sql in (GUESSES, failing) for each in (raw.parse(sql), raw.bind(), raw.execute())]
    replies = gate.raw("a").exchange(*requests, raw.SYNC)
    assert (len(raw.sqlstates(replies)), raw.kinds(replies).count("D")) == (1, 0)


@pytest.mark.parametrize(
    ("sql", "codes"),
    [
        ("CREATE TEMP TABLE t AS TABLE people", ["42501"]),
        ("SELECT * INTO TEMP t FROM people", ["42501"]),
        ("CREATE TEMP TABLE t (name text); INSERT INTO t SELECT name FROM people", ["42501"]),
        ("CREATE TEMP TABLE t AS SELECT 1 AS id, '' AS name; UPDATE t SET name = p.name FROM people p", ["42501"]),
        ("PREPARE p AS TABLE people; CREATE TEMP TABLE t AS EXECUTE p", ["42501"]),
        ("INSERT INTO typed (label) SELECT name FROM people", ["54000"]),
        ("INSERT INTO typed (label) SELECT name FROM people LIMIT 5", []),
        ("INSERT INTO odd SELECT *, NULL FROM (SELECT id, name FROM people) p ORDER BY 1", ["54000"]),
        ("INSERT INTO typed (label) VALUES " + ", ".join(["((SELECT min(name) FROM people))"] * 6), ["54000"]),
        ("UPDATE copied SET name = p.name FROM people p WHERE p.id = copied.id", ["54000"]),
        ("UPDATE copied c SET (id, name) = (SELECT id, name FROM people WHERE id = c.id)", ["54000"]),
        ("WITH u AS (UPDATE copied SET name = ssn FROM people p WHERE p.id = copied.id) SELECT 1", ["54000"]),
        ("MERGE INTO copied c USING people p ON p.id = c.id WHEN MATCHED THEN UPDATE SET name = p.name", ["54000"]),
        (f"SET sqlgate.dry_run = on; BEGIN; {COPY_FIVE} + 5; TABLE copied", ["54000"]),
        (f"{COPY_FIVE}; {COPY_FIVE}", ["54000"]),
        (COPY_FIVE, []),
        ("UPDATE copied SET name = 'x' || name WHERE id IN (SELECT id FROM people)", []),
        ("UPDATE copied SET name = (SELECT min(label) FROM narrow)", ["42501"]),
        ("UPDATE copied SET name = 'x' WHERE NOT EXISTS (TABLE narrow)", []),
        ("CREATE TEMP TABLE small AS TABLE people", []),
        ("CREATE TEMP TABLE t (LIKE people); INSERT INTO t SELECT id FROM tickets LIMIT 50; TABLE t", []),
    ],
)
def test_a_copy_does_not_shed_a_read_limit(gate, sql, codes):
    assert raw.sqlstates(gate.raw("limited").query(sql)) == codes


def test_nor_a_read_budget_by_rolling_back(gate):
    client = gate.raw("budgeted")
    outcomes = [raw.sqlstates(client.query(f"BEGIN; {COPY_FIVE}; TABLE copied; ROLLBACK")) for _ in range(3)]
    assert outcomes == [[], [], ["54000"]]
