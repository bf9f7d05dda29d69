"""A filter lets through what it does on a direct connection with the server's own settings."""

import psycopg
import pytest

from sqlgate.admission.privacy.filters import row_filter
from sqlgate.catalog.reader import read_catalog
from sqlgate.sql.facts import Name
from sqlgate.wire.conninfo import Upstream

SCHEMA = """
CREATE EXTENSION pg_trgm;
CREATE TABLE every AS SELECT g AS id, at, at::date AS day, at::timestamp AS local, (g - 200) * interval '1 hour' AS span,
    (g / 7.0)::float8 AS ratio, int4send(g) AS bytes, (ARRAY['NULL', 'cats', 'carpet', '2024-01-02'])[g % 4 + 1] AS word
FROM generate_series(1, 400) g, LATERAL (SELECT CASE WHEN g <= 200 THEN timestamptz '2023-12-30' + g * interval '1 hour'
    ELSE date_trunc('hour', now()) + (g - 300) * interval '1 hour' + interval '30 minutes' END AS at) moment;
CREATE FUNCTION is_today(int) RETURNS bool STABLE LANGUAGE plpgsql
    AS 'BEGIN RETURN (SELECT at::date = current_date FROM every WHERE id = $1); END';
CREATE FUNCTION hour_now() RETURNS int STABLE LANGUAGE sql AS 'SELECT extract(hour FROM timestamptz ''epoch'')::int';
CREATE FUNCTION recent(timestamptz) RETURNS bool STABLE LANGUAGE sql AS $$SELECT $1 > '2024-01-02'$$;
CREATE FUNCTION outer_recent(timestamptz) RETURNS bool STABLE LANGUAGE sql AS 'SELECT recent($1)';
CREATE FUNCTION fenced(timestamptz) RETURNS bool STABLE LANGUAGE sql SET search_path = public AS 'SELECT recent($1)';
CREATE VIEW by_day AS SELECT id, at::date AS local_day FROM every;
CREATE TABLE big AS SELECT g AS id, timestamptz '2024-01-03' - g * interval '1 hour' AS at FROM generate_series(1, 9000) g;
CREATE INDEX ON big (at); ANALYZE big
"""
FILTERS = [
    "at >= '2024-01-02'",
    "'2024-01-02 10:00' > at",
    "at >= timestamptz '2024-01-02 00:00 UTC'",
    "at BETWEEN '2024-01-02' AND (date '2024-01-03' + 1) OR id = 1",
    "at::date = current_date",
    "date(at) IN ('2024-01-02', '01/03/2024')",
    "day = '01/02/2024' -- January",
    "day = ANY ('{01/02/2024}')",
    "day = ANY (ARRAY['01/02/2024']::date[])",
    "day = 'today'",
    "day < now()",
    "local > localtimestamp AND NOT (day > current_date)",
    "at >= date_trunc('day', now()) - interval '1 day'",
    "date_trunc('day', at) = '2024-01-02'",
    "extract(hour FROM at) < 6",
    "at > day",
    "at <@ tstzrange('2024-01-02', '2024-01-03', '[]')",
    "tstzrange(at, NULL) && '[2024-01-01,2024-01-02)'",
    "at > now() - '1 day'::interval AND at::time < '12:00'",
    "at AT TIME ZONE 'UTC' < '2024-01-02'",
    "at < timestamp '2024-01-02' AT TIME ZONE 'EST'",
    "coalesce(at, '2024-01-01') < CAST('2024-01-02' AS timestamptz(0))",
    "to_char(at, 'YYYY-MM-DD') = '2024-01-02'",
    "day::text LIKE '2024-%'",
    "span > '-1 12:00:00'",
    "length(ratio::text) > 10",
    "bytes::text LIKE '%1'",
    "word = ANY ('{cats,NULL}')",
    "to_tsvector(word) @@ 'cat'",
    "word % 'cat'",
    "is_today(id)",
    "fenced(at)",
    "id > hour_now()",
    "id IN (SELECT id FROM every WHERE at < '2024-01-02' AND day IS NOT NULL)",
    "id IN (SELECT id FROM by_day WHERE local_day = '2024-01-02')",
    "at > (SELECT min(day) + 2 FROM every)",
]
UNCHANGED = [
    "id = 7 AND word = '2024-01-02'",
    "at >= '2024-01-02 00:00+01' AND day = '2024-01-02' AND local < timestamp '2024-01-02 10:00'",
    "at IS NULL OR at < now() OR span > interval '30 days' OR ratio > 0.5",
    "id IN (SELECT id FROM every WHERE at > current_timestamp)",
    "EXISTS (SELECT * FROM big WHERE big.id = every.id)",
]
BENT = {
    "DateStyle": "SQL, DMY",
    "IntervalStyle": "sql_standard",
    "timezone_abbreviations": "Australia",
    "extra_float_digits": "-10",
    "bytea_output": "escape",
    "array_nulls": "off",
    "default_text_search_config": "simple",
    "pg_trgm.similarity_threshold": "0.01",
}


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(f"ALTER DATABASE {module_shop.name} SET timezone = 'Europe/Oslo'")
    module_shop.run(f"ALTER DATABASE {module_shop.name} SET default_text_search_config = 'english'")
    module_shop.run(SCHEMA + "".join(f"; CREATE TABLE t{n} AS TABLE every" for n in range(len(FILTERS))))
    filters = "".join(f"row_filters.t{n} = '''{text} '''\n" for n, text in enumerate(FILTERS))
    return start_module_gate(
        f'[agents.a]\ntables."*" = ["select", "update"]\n{filters}row_filters.big = "at >= \'2024-01-02\'"'
    )


@pytest.fixture(scope="module")
def catalog(gate, module_shop):
    return read_catalog(Upstream.parse(module_shop.url, None))


@pytest.mark.parametrize("number", range(len(FILTERS)), ids=FILTERS)
def test_it_means_the_same_under_any_setting(gate, module_shop, number):
    direct, query = (
        f"SELECT id FROM t{number} WHERE {FILTERS[number]}\nORDER BY 1",
        f"SELECT id FROM t{number} ORDER BY 1",
    )
    meant, unguarded = module_shop.rows(direct), []
    assert gate.connect("a").execute(query).fetchall() == meant
    for zone in ("UTC-23", "UTC+23"):
        with gate.connect("a") as agent, module_shop.connect() as owner:
            for name, value in (BENT | {"TimeZone": zone}).items():
                for connection in (agent, owner):
                    connection.execute(f"SET {name} = '{value}'")
            assert agent.execute(query).fetchall() == meant
            unguarded.append(owner.execute(direct).fetchall())
    assert unguarded != [meant, meant] or "UTC" in FILTERS[number]  # which only Postgres 18 reads by the session's zone


@pytest.mark.parametrize("table", ["t0", "t4"])
def test_the_agent_keeps_its_own_settings(gate, table):
    agent = gate.connect("a", options="-c TimeZone=Asia/Tokyo", autocommit=False)
    query = f"SELECT DISTINCT right(at::text, 3), current_setting('TimeZone') FROM {table}"
    assert agent.execute(query).fetchall() == [("+09", "Asia/Tokyo")]
    agent.commit()
    assert agent.execute("SHOW TimeZone").fetchall() == [("Asia/Tokyo",)]


@pytest.mark.parametrize("number", [0, 4, 6])
def test_nor_does_it_matter_when_the_setting_changes(gate, module_shop, number):
    meant = module_shop.rows(f"SELECT id FROM t{number} WHERE {FILTERS[number]}\n")
    agent, query = gate.connect("a"), f"SELECT id FROM t{number}"
    bend = "SET timezone = 'UTC-23'; SET datestyle = 'DMY'"
    agent.execute(f"{bend}; PREPARE p AS {query}; EXECUTE p; RESET ALL")
    assert agent.execute("EXECUTE p").fetchall() == meant
    agent.execute(f"BEGIN; DECLARE c CURSOR WITH HOLD FOR {query}; MOVE 1 c; {bend}; COMMIT")
    assert agent.execute("FETCH ALL c").fetchall() == meant[1:]


def test_a_write_is_held_to_the_same_rows(gate):
    agent = gate.connect("a", options="-c TimeZone=Asia/Tokyo")
    assert agent.execute("UPDATE t0 SET id = id WHERE at < '2024-01-02 00:00+01'").rowcount == 0
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        agent.execute("UPDATE t0 SET at = '2024-01-02 00:00' WHERE id = 400")


def test_an_index_still_serves(gate):
    gate_side = gate.connect("a")
    gate_side.execute("SET enable_seqscan = off")
    assert "Index Cond" in str(gate_side.execute("EXPLAIN TABLE big").fetchall())


@pytest.mark.parametrize("text", UNCHANGED)
def test_a_filter_that_no_setting_bends_costs_nothing(catalog, text):
    condition, _ = row_filter(catalog, catalog.relation(Name("public", "every")), text)
    assert "current_setting" not in condition.on("t")


@pytest.mark.parametrize(
    "text",
    [
        "CASE WHEN id > 0 THEN at END > '2024-01-02'",
        "at <@ ANY ('{\"[2024-01-01,)\"}')",
        "outer_recent(at)",
    ],
)
def test_one_that_cannot_be_held_to_a_meaning_is_marked(catalog, text):
    assert row_filter(catalog, catalog.relation(Name("public", "every")), text)[0].needs_server_settings


def test_it_loads_and_serves_under_the_servers_settings_only(start_gate):
    gate = start_gate("""[agents.a]
tables.orders = ["select"]
row_filters.orders = "CASE WHEN id > 0 THEN now() END > '2024-01-02'"
""")
    agent, count = gate.connect("a"), "SELECT count(*) FROM orders"
    assert agent.execute(count, prepare=True).fetchone()[0]
    agent.execute("SET TimeZone = 'Asia/Tokyo'")
    for prepare in (True, False):
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="TimeZone"):
            agent.execute(count, prepare=prepare)
    agent.execute("RESET TimeZone")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        agent.execute("SELECT set_config('TimeZone', 'Asia/Tokyo', true) FROM orders")
    assert agent.execute(count).fetchone()[0]


def test_one_that_reads_a_setting_of_the_agents_fails_the_check(start_gate):
    filtered = """row_filters.orders = "note = current_setting('application_name')" """
    checked = start_gate(f'[agents.a]\ntables.orders = ["select"]\n{filtered}').cli("policy", "check")
    assert checked.returncode == 1
    assert "any agent can set" in checked.stdout + checked.stderr
