"""The real Citus, where the server has it: a coordinator that keeps shards too, and a worker."""

import pytest
from support.storage import EVERYTHING, create_objects, empty_database, last_delta, need_extension, own_server, refusal

from sqlgate.catalog.reader import read_catalog
from sqlgate.integrity import snapshot
from sqlgate.wire.conninfo import Upstream

OBJECTS = """
SET citus.shard_count = 4;
CREATE TABLE p (id int PRIMARY KEY, secret text);
CREATE TABLE ref (LIKE p);
CREATE TABLE cols (LIKE p) USING columnar;
CREATE TABLE local (id int);
CREATE TABLE inbox (id int);
SELECT create_distributed_table('p', 'id');
SELECT create_reference_table('ref');
INSERT INTO p SELECT n, 'CANARY' FROM generate_series(1, 99) n;
INSERT INTO ref SELECT * FROM p;
INSERT INTO cols SELECT * FROM p;
CREATE FUNCTION wipe() RETURNS void LANGUAGE sql AS 'DELETE FROM p';
CREATE FUNCTION relay() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN DELETE FROM p; RETURN NEW; END';
CREATE TRIGGER relay AFTER INSERT ON inbox FOR EACH ROW EXECUTE FUNCTION relay();
CREATE FUNCTION forget(key int) RETURNS void LANGUAGE plpgsql AS 'BEGIN DELETE FROM p WHERE id = key; END';
SELECT create_distributed_function('forget(int)', '$1', colocate_with => 'p', force_delegation => true);
"""
POLICY = f"""
[agents.all]
tables = {{ {EVERYTHING} }}
functions = ["wipe"]
thresholds = {{ delete = 500 }}
[agents.delegating]
tables = {{ p = ["select", "delete"] }}
functions = ["forget"]
[agents.masked]
tables = {{ {EVERYTHING} }}
masks = {{ "p.secret" = "redact", "ref.secret" = "redact", "cols.secret" = "redact" }}
"""


@pytest.fixture(scope="module")
def db(postgres, pg_bin):
    need_extension(postgres, "citus")
    settings = {"shared_preload_libraries": "citus", "max_prepared_transactions": "50"}
    settings["citus.node_conninfo"] = "sslmode=disable"
    with own_server(pg_bin, **settings) as coordinator, own_server(pg_bin, **settings) as worker:
        for server in (worker, coordinator):
            server.write("data/pg_hba.conf", b"host all all 127.0.0.1/32 trust\n")
            db = empty_database(server)
            db.run(
                "SELECT pg_reload_conf(); CREATE EXTENSION citus; CREATE EXTENSION IF NOT EXISTS citus_columnar",
                admin=True,
            )
        db.run("SELECT citus_set_coordinator_host('127.0.0.1', %s)", [coordinator.port], admin=True)
        db.run("SELECT citus_add_node('127.0.0.1', %s)", [worker.port], admin=True)
        db.run(
            "SELECT citus_set_node_property('127.0.0.1', %s, 'shouldhaveshards', true)", [coordinator.port], admin=True
        )
        create_objects(db, OBJECTS)
        yield db


def sizes(db):
    return [db.value(f"SELECT count(secret) FROM {table}") for table in ("p", "ref", "cols")]


@pytest.mark.parametrize(
    "sql",
    [
        "WITH d AS (DELETE FROM p WHERE id > 0) SELECT 1",
        "WITH d AS (DELETE FROM ref) SELECT 1",
        "WITH i AS (INSERT INTO p VALUES (100, 'x')) SELECT 1",
        "WITH i AS (INSERT INTO cols SELECT * FROM cols) SELECT 1",
        "UPDATE p SET secret = NULL WHERE id = 1",
        "INSERT INTO inbox VALUES (1)",
        "SELECT wipe()",
        "WITH d AS (DELETE FROM p) SELECT 1",
        "TRUNCATE p",
        "DROP TABLE p",
        "TRUNCATE ref",
        "TRUNCATE cols",
        "DROP TABLE ref",
        "ALTER TABLE ref DROP COLUMN secret",
        "CREATE TABLE more USING columnar AS SELECT * FROM p",
    ],
)
def test_a_write_that_is_not_counted_here_is_refused(db, gate, sql):
    assert "cannot be measured" in refusal(gate.connect("all"), sql)
    assert sizes(db) == [99, 99, 99]


def test_a_function_that_is_sent_to_a_worker_is_refused(db, gate):
    agent = gate.connect("delegating")
    messages = {refusal(agent, f"SELECT forget({key})") for key in range(1, 9)}
    assert any("forget may have run on a Citus worker" in message for message in messages)
    assert sizes(db) == [99, 99, 99]


def test_reads_and_local_writes_go_on(gate):
    agent = gate.connect("all")
    with agent.transaction():
        assert agent.execute("SELECT count(*) FROM p JOIN ref USING (id)").fetchall() == [(99,)]
        agent.execute("INSERT INTO local SELECT id FROM p WHERE id < 4")
        assert agent.execute("SELECT count(*) FROM cols").fetchall() == [(99,)]
    assert last_delta(gate) == {"public.local": {"insert": 3}}


def test_a_column_and_an_index_can_be_added(db, gate):
    agent = gate.connect("all")
    agent.execute("ALTER TABLE p ADD COLUMN note text")
    agent.execute("CREATE INDEX by_note ON p (note)")
    agent.execute("DROP INDEX by_note")
    assert db.value("SELECT count(note) FROM p") == 0


def test_shards_and_column_statistics_are_closed(db, gate):
    agent = gate.connect("masked")
    shards = db.rows("SELECT shard_name FROM citus_shards WHERE nodeport = inet_server_port()")
    assert len(shards) == 3
    for (name,) in [*shards, ("columnar.chunk",), ("citus_stat_activity",)]:
        assert "permission denied" in refusal(agent, f"SELECT * FROM {name}")
        assert "permission denied" in refusal(agent, f"ALTER TABLE {name} RENAME TO opened")
    assert agent.execute("SELECT secret FROM p WHERE id = 1").fetchall() == [("[REDACTED]",)]


def test_a_table_that_was_distributed_after_the_catalog_was_read_is_seen(db):
    db.run("CREATE TABLE late (id int)")
    query = snapshot.post_query(read_catalog(Upstream.parse(db.url)))
    db.run("SELECT create_distributed_table('late', 'id', colocate_with => 'p')")
    with db.connect() as owner, owner.transaction(force_rollback=True):
        owner.execute("DELETE FROM late")
        reading = snapshot.reading_of([[owner.execute(query).fetchone()[0].encode()]])
    assert db.value("SELECT 'late'::regclass::oid") in snapshot.uncounted_of(reading.counters)
