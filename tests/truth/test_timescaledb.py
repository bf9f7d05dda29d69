"""The real TimescaleDB, where the server has it."""

import psycopg
import pytest
from support.gate import gate_starter
from support.storage import (
    EVERYTHING,
    create_objects,
    empty_database,
    last_delta,
    need_extension,
    own_server,
    refusal,
    starter_policy,
)

OBJECTS = """
CREATE TABLE devices (id int PRIMARY KEY);
INSERT INTO devices VALUES (1), (2);
CREATE TABLE packed (t timestamptz NOT NULL, device int REFERENCES devices ON DELETE CASCADE, secret text, v int);
CREATE TABLE plain (LIKE packed, FOREIGN KEY (device) REFERENCES devices);
CREATE TABLE spare (LIKE packed);
SELECT create_hypertable(name, 't') FROM unnest('{packed,plain,spare}'::regclass[]) AS name;
INSERT INTO packed SELECT '2024-01-05'::timestamptz + n * interval '1 s', 1, 'CANARY', n
    FROM generate_series(1, 5000) n;
INSERT INTO plain SELECT t, 2, secret, v FROM packed WHERE v <= 500;
ALTER TABLE packed SET (timescaledb.compress, timescaledb.compress_segmentby = 'device');
SELECT compress_chunk(chunk) FROM show_chunks('packed') AS chunk;
INSERT INTO packed VALUES ('2025-01-01', 2, 'CANARY', 0);
CREATE MATERIALIZED VIEW daily WITH (timescaledb.continuous) AS
    SELECT time_bucket('1 day', t) AS day, max(secret) AS secret FROM packed GROUP BY 1;
CREATE MATERIALIZED VIEW weekly WITH (timescaledb.continuous) AS
    SELECT time_bucket('7 days', day) AS week, max(secret) AS secret FROM daily GROUP BY 1;
CREATE MATERIALIZED VIEW totals WITH (timescaledb.continuous) AS
    SELECT time_bucket('1 day', t) AS day, sum(v) AS total FROM packed GROUP BY 1;
CREATE VIEW packed_view AS SELECT * FROM packed;
CREATE FUNCTION wipe() RETURNS void LANGUAGE sql AS 'DELETE FROM packed';
CREATE TABLE inbox (t timestamptz);
CREATE FUNCTION relay() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO plain VALUES (NEW.t); RETURN NEW; END';
CREATE TRIGGER relay AFTER INSERT ON inbox FOR EACH ROW EXECUTE FUNCTION relay();
"""
POLICY = f"""
[agents.all]
tables = {{ {EVERYTHING} }}
functions = ["wipe"]
settings = ["timescaledb.*"]
thresholds = {{ delete = 100, update = 100 }}
[agents.narrow]
tables.inbox = ["insert"]
tables.plain = ["select"]
tables.packed = ["select", "insert", "update"]
tables.spare = ["insert", "truncate"]
[agents.masked]
tables = {{ "*.*" = ["select"] }}
masks = {{ "packed.secret" = "redact", "plain.secret" = "redact" }}
[agents.filtered]
tables = {{ "*.*" = ["select"] }}
row_filters = {{ packed = "v < 0", plain = "v < 0" }}
[agents.limited]
tables = {{ "*.*" = ["select"] }}
thresholds = {{ tables = {{ packed = {{ select = 1 }} }} }}
"""


@pytest.fixture(scope="module")
def db(postgres, pg_bin):
    need_extension(postgres, "timescaledb")
    settings = {"timescaledb.max_background_workers": "0"}
    with own_server(pg_bin, shared_preload_libraries="timescaledb", **settings) as server:
        db = empty_database(server)
        db.run("CREATE EXTENSION timescaledb", admin=True)
        create_objects(db, OBJECTS)
        yield db


def first_chunk(db, table):
    return db.value("SELECT chunk::text FROM show_chunks(%s) AS chunk ORDER BY chunk::oid LIMIT 1", [table])


@pytest.mark.parametrize(
    "sql",
    [
        "WITH d AS (DELETE FROM packed) SELECT 1",
        "WITH d AS (DELETE FROM packed WHERE device = 1) SELECT 1",
        "WITH d AS (DELETE FROM {chunk}) SELECT 1",
        "WITH d AS (DELETE FROM packed_view) SELECT 1",
        "WITH u AS (UPDATE packed SET v = 0 WHERE device = 1) SELECT 1",
        "DELETE FROM devices WHERE id = 1",
        "SELECT wipe()",
        "TRUNCATE packed",
        "TRUNCATE {chunk}",
        "DROP TABLE {chunk}",
        "TRUNCATE devices CASCADE",
    ],
)
def test_compressed_rows_are_never_changed(db, gate, sql):
    assert "cannot be measured" in refusal(gate.connect("all"), sql.format(chunk=first_chunk(db, "packed")))
    assert db.value("SELECT sum(v) FROM packed WHERE device = 1") == 5000 * 5001 // 2


def test_uncompressed_rows_are_counted_under_their_hypertable(db, gate):
    agent = gate.connect("all")
    for table in ("plain", first_chunk(db, "plain")):
        assert "delete 500 rows (public.plain: 500)" in refusal(agent, f"WITH d AS (DELETE FROM {table}) SELECT 1")
    gate.connect("narrow").execute("UPDATE packed SET v = 0 WHERE t = '2025-01-01'")
    assert last_delta(gate) == {"public.packed": {"update": 1}}


@pytest.mark.parametrize("day", ["2024-01-05", "2025-01-01", "2020-01-01"], ids=["compressed", "existing", "new"])
def test_an_insert_goes_into_any_chunk(db, gate, day):
    gate.connect("narrow").execute("INSERT INTO packed VALUES (%s, 2, 'added', 0)", [day])
    assert last_delta(gate) == {"public.packed": {"insert": 1}}
    assert db.value("SELECT count(*) FROM packed WHERE secret = 'added' AND t = %s", [day]) == 1


def test_rows_that_are_compressed_as_they_are_inserted_are_refused(db, gate):
    db.run("CREATE TABLE eager (LIKE packed); SELECT create_hypertable('eager', 't')")
    db.run("ALTER TABLE eager SET (timescaledb.compress)")
    agent = gate.connect("all")
    agent.execute("SET timescaledb.enable_direct_compress_insert = on")
    rows = "SELECT '2024-01-05'::timestamptz + n * interval '1 s' FROM generate_series(1, 5000) n"
    for _ in ("a new chunk", "a compressed one"):
        assert "compressed" in refusal(agent, f"WITH i AS (INSERT INTO eager {rows}) SELECT 1")
        db.run("INSERT INTO eager VALUES ('2024-01-05'); SELECT compress_chunk(show_chunks('eager'))")
    assert db.value("SELECT count(*) FROM eager") == 2


def test_a_new_chunk_does_not_excuse_a_side_effect(gate):
    assert "would insert 1 row in public.plain" in refusal(
        gate.connect("narrow"), "INSERT INTO inbox VALUES ('1999-01-01')"
    )


def test_a_transaction_makes_chunks_and_truncate_counts_them(db, gate):
    agent = gate.connect("narrow")
    with agent.transaction():
        agent.execute("INSERT INTO spare VALUES ('2020-01-01'), ('2021-01-01')")
        with agent.cursor().copy("COPY spare (t) FROM STDIN") as copy:
            copy.write("2022-01-01\n")
    assert last_delta(gate) == {"public.spare": {"insert": 3}}
    agent.execute("TRUNCATE spare")
    assert last_delta(gate) == {"public.spare": {"delete": 3}}


def test_a_column_can_be_added_to_a_compressed_hypertable(db, gate):
    gate.connect("all").execute("ALTER TABLE packed ADD COLUMN note text")
    assert db.value("SELECT count(note) FROM packed") == 0


@pytest.mark.parametrize("agent", ["masked", "filtered"])
def test_no_relation_shows_a_private_value(db, gate, agent):
    connection, shown, closed = gate.connect(agent), "", set()
    for (name,) in db.rows("SELECT oid::regclass::text FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'v')"):
        try:
            shown += str(connection.execute(f"SELECT * FROM {name} LIMIT 5").fetchall())
        except psycopg.Error:
            closed.add(name)
    compressed = db.value("SELECT max(compress_relid::text) FROM _timescaledb_catalog.compression_settings")
    assert "CANARY" not in shown
    assert {"daily", "weekly", compressed} <= closed
    assert closed.isdisjoint({"packed", first_chunk(db, "packed")})
    assert ("totals" in closed) == (agent == "filtered")


def test_a_hypertables_limit_covers_its_chunks_and_aggregates(db, gate):
    for table in (first_chunk(db, "packed"), "totals"):
        assert "public.packed" in refusal(gate.connect("limited"), f"SELECT 1 FROM {table}, generate_series(1, 2)")


def test_time_buckets_need_no_listing(db, gate):
    sql = """SELECT time_bucket_gapfill('1 day', t), locf(first(v, t)), last(v, t) FROM plain
        WHERE t BETWEEN '2024-01-04' AND '2024-01-07' AND time_bucket('1 hour', t) > to_timestamp(0)
        GROUP BY 1 ORDER BY 1"""
    assert gate.connect("narrow").execute(sql).fetchall() == db.rows(sql)


def test_an_insert_opens_a_chunk_under_the_starter_policy(db, tmp_path_factory):
    db.run(
        "CREATE TABLE readings (t timestamptz NOT NULL, id serial, v int); SELECT create_hypertable('readings', 't')"
    )
    policy = starter_policy(db, tmp_path_factory).replace('readings = ["select"]', 'readings = ["select", "insert"]')
    with gate_starter(tmp_path_factory, db) as start:
        agent = start(policy).connect("assistant")
        agent.execute("INSERT INTO readings (t) VALUES ('2020-01-01')")
        agent.execute("INSERT INTO readings (t) SELECT generate_series('2021-01-01'::date, '2021-03-01', '1 day')")
        with agent.cursor().copy("COPY readings (t) FROM STDIN") as copy:
            copy.write("2022-01-01\n")
        assert len(agent.execute("SELECT time_bucket('1 day', t), count(*) FROM readings GROUP BY 1").fetchall()) == 62
