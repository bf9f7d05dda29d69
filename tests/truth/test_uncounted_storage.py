"""Storage that the counters do not describe, on any server: a second access method, and look-alike catalogs."""

import pytest
from support.storage import EVERYTHING, last_delta, refusal

OBJECTS = """
CREATE ACCESS METHOD other TYPE TABLE HANDLER heap_tableam_handler;
INSERT INTO pg_extension (oid, extname, extowner, extnamespace, extrelocatable, extversion)
    VALUES (4000000001, 'citus', 10, 11, false, '1'), (4000000002, 'timescaledb', 10, 11, false, '1');
SET allow_system_table_mods = on;
CREATE TABLE pg_catalog.pg_dist_partition (logicalrelid regclass);
CREATE TABLE pg_catalog.pg_dist_shard (logicalrelid regclass, shardid bigint);
GRANT SELECT ON pg_dist_partition, pg_dist_shard TO PUBLIC;
SET ROLE shop;

CREATE TABLE owners (id int PRIMARY KEY);
INSERT INTO owners VALUES (1), (2);
CREATE TABLE odd (owner int REFERENCES owners ON DELETE CASCADE, secret text) USING other;
CREATE TABLE spread (LIKE odd);
CREATE TABLE spread_102008 (LIKE odd);
CREATE TABLE unrelated_102008 (LIKE odd);
CREATE TABLE hyper (LIKE odd);
CREATE TABLE fresh () INHERITS (hyper);
CREATE TABLE old () INHERITS (hyper);
CREATE TABLE squeezed (LIKE odd);
INSERT INTO odd VALUES (1, 'CANARY');
INSERT INTO spread TABLE odd; INSERT INTO spread_102008 TABLE odd; INSERT INTO squeezed TABLE odd;
INSERT INTO fresh TABLE odd;
CREATE VIEW direct AS SELECT max(secret) AS top FROM hyper;
CREATE VIEW partial AS TABLE direct;
CREATE TABLE filled AS TABLE direct;
CREATE VIEW aggregated AS TABLE filled;
CREATE VIEW over_a_shard AS TABLE spread_102008;
CREATE VIEW over_odd AS TABLE odd;
CREATE FUNCTION wipe(name text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'DELETE FROM ' || name; END $$;

CREATE SCHEMA _timescaledb_catalog
    CREATE VIEW hypertable (id, schema_name, table_name) AS VALUES (1, 'public', 'hyper'), (2, 'public', 'filled')
    CREATE VIEW chunk (id, schema_name, table_name, compressed_chunk_id) AS
        VALUES (1, 'public', 'old', 2), (2, 'public', 'squeezed', NULL)
    CREATE VIEW continuous_agg AS SELECT 2 AS mat_hypertable_id, 'public' AS direct_view_schema,
        'direct' AS direct_view_name, 'public' AS partial_view_schema, 'partial' AS partial_view_name;
RESET ROLE;
INSERT INTO pg_dist_partition VALUES ('spread');
INSERT INTO pg_dist_shard VALUES ('spread', 102008);
"""
POLICY = f"""
[agents.all]
tables = {{ {EVERYTHING} }}
functions = ["wipe"]
[agents.masked]
tables = {{ "*.*" = ["select"] }}
masks = {{ "hyper.secret" = "redact", "spread.secret" = "redact" }}
"""


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(OBJECTS, admin=True)
    return start_module_gate(POLICY)


@pytest.mark.parametrize(
    "sql",
    [
        "WITH d AS (DELETE FROM odd) SELECT 1",
        "WITH d AS (DELETE FROM over_odd) SELECT 1",
        "DELETE FROM owners WHERE id = 1",
        "SELECT wipe('odd')",
        "TRUNCATE odd",
        "DROP TABLE odd CASCADE",
        "CREATE TABLE another USING other AS SELECT 1",
        "WITH d AS (DELETE FROM spread WHERE false) SELECT 1",
        "SELECT wipe('spread')",
        "SELECT wipe('spread_102008')",
        "DROP TABLE spread",
        "SELECT wipe('squeezed')",
        "TRUNCATE hyper",
        "DROP TABLE old",
    ],
)
def test_what_the_counters_may_miss_is_refused(gate, module_shop, sql):
    assert "cannot be measured" in refusal(gate.connect("all"), sql)
    for table in ("odd", "spread", "spread_102008", "squeezed", "hyper"):
        assert module_shop.value(f"SELECT count(*) FROM {table}") == 1


@pytest.mark.parametrize("table", ["odd", "spread"])
def test_a_direct_write_is_refused_before_it_runs(gate, table):
    assert refusal(gate.connect("all"), f"INSERT INTO {table} VALUES (1 / 0)").startswith("changes to the")


def test_other_work_beside_it_goes_on(gate):
    agent = gate.connect("all")
    with agent.transaction():
        agent.execute("SELECT FROM odd, spread, unrelated_102008")
        agent.execute("ALTER TABLE odd ADD COLUMN note text")
        agent.execute("UPDATE hyper SET owner = 1")
    assert last_delta(gate) == {"public.hyper": {"update": 1}}


@pytest.mark.parametrize("name", ["spread_102008", "squeezed", "filled", "direct", "partial"])
def test_no_policy_covers_internal_storage(gate, name):
    assert "permission denied" in refusal(gate.connect("all"), f"TABLE {name}")


def test_masks_cover_chunks_aggregates_and_views_of_shards(gate):
    agent = gate.connect("masked")
    assert agent.execute("SELECT secret FROM fresh").fetchall() == [("[REDACTED]",)]
    for view in ("aggregated", "over_a_shard"):
        assert "reads a stored copy of" in refusal(agent, f"TABLE {view}")
        assert "CANARY" in str(gate.connect("all").execute(f"TABLE {view}").fetchall())
