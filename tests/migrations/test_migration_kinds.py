"""Additive changes pass, and destructive ones, blocking ones and code wait for a person."""

import pytest
from support.migration_site import LARGE


def test_additive_changes_pass(site):
    for sql in (
        "CREATE SCHEMA IF NOT EXISTS {app}_more",
        "CREATE EXTENSION IF NOT EXISTS citext SCHEMA public",
        "CREATE TYPE kind AS ENUM ('a'); CREATE DOMAIN cents AS int CHECK (VALUE >= 0); CREATE TYPE pair AS (a int)",
        "ALTER TYPE status ADD VALUE 'paid'",
        "CREATE TABLE things (id serial PRIMARY KEY, k kind, email citext, plan int REFERENCES plans)",
        "INSERT INTO things (k) VALUES ('a')",
        "ALTER TABLE things ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY own ON things USING (k = 'a')",
        "CREATE VIEW prices AS SELECT price FROM plans",
        "CREATE MATERIALIZED VIEW totals AS SELECT id / 10, count(*) FROM plans GROUP BY 1",
        "REFRESH MATERIALIZED VIEW totals",
        "ALTER TABLE plans ADD note text DEFAULT 'x' NOT NULL; ALTER TABLE plans ALTER note DROP DEFAULT",
        "ALTER TABLE plans ALTER seats TYPE bigint, ADD UNIQUE (price), ALTER price SET NOT NULL",
        "CREATE TABLE draft (a int); ALTER TABLE draft RENAME TO sketch; DROP TABLE sketch",
        "DROP TABLE IF EXISTS nothing; ALTER TABLE plans DROP COLUMN IF EXISTS nothing",
        "COMMENT ON TYPE kind IS 'what it is'",
        "SELECT setval('plans_id_seq', 1000)",
        "SELECT pg_advisory_lock(7)",
        "SELECT pg_advisory_unlock(7)",
    ):
        site.agent.execute(sql.format(app=site.schema))
    assert site.value("SELECT relrowsecurity FROM pg_class WHERE oid = 'things'::regclass")
    assert site.value("SELECT enum_range(NULL::status)::text") == "{new,paid}"
    assert site.value("SELECT (count(*), pg_typeof(min(seats)))::text FROM plans WHERE note = 'x'") == "(300,bigint)"


def test_destructive_changes_and_code_wait(site):
    site.owner.execute("CREATE INDEX by_seats ON plans (seats); CREATE TABLE parts (id int) PARTITION BY LIST (id)")
    site.owner.execute("CREATE TABLE part PARTITION OF parts DEFAULT")
    for sql, words in {
        "DROP TABLE applied": "drop table",
        "DROP VIEW cheap": "drop view",
        "DROP INDEX by_seats": "drop index",
        "DROP INDEX CONCURRENTLY by_seats": "drop index",
        "DROP TYPE status": "drop type",
        "DROP SCHEMA {app} CASCADE": "drop schema",
        "TRUNCATE plans": "empty table",
        "ALTER TABLE plans DROP seats": "drop column",
        "ALTER TABLE plans DROP CONSTRAINT plans_pkey": "drop constraint",
        "ALTER TABLE plans RENAME TO offers": "rename table",
        "ALTER TABLE plans RENAME seats TO chairs": "rename column",
        "ALTER TABLE plans ALTER seats TYPE int USING 1": "may lose values",
        "ALTER TABLE parts DETACH PARTITION part": "detach",
        "ALTER TABLE plans ENABLE ROW LEVEL SECURITY": "row security",
        "ALTER TABLE plans DISABLE TRIGGER USER": "switch a trigger",
        "ALTER TYPE status RENAME VALUE 'new' TO 'old'": "rename the value",
        "ALTER SEQUENCE plans_id_seq RESTART": "restart",
        "SELECT setval('plans_id_seq', 1)": "set the sequence",
        "CREATE OR REPLACE VIEW cheap AS SELECT id, price FROM plans WHERE false": "replace view",
        "CREATE FUNCTION one() RETURNS int LANGUAGE sql AS 'SELECT 1'": "define function",
        "DO $$BEGIN -- create user rows\nRAISE 'cannot drop user'; END$$": "DO block",
        "CREATE RULE quiet AS ON DELETE TO plans DO INSTEAD NOTHING": "define a rule",
        "GRANT SELECT ON plans TO PUBLIC": "change privileges",
        "DO $$BEGIN RAISE NOTICE '%', (SELECT token FROM vault.secrets); END$$": "DO block",
    }.items():
        error = site.refused(sql.format(app=site.schema))
        assert (error.sqlstate, words in str(error)) == ("55000", True), f"{sql}: {error}"
    assert site.value("SELECT (count(*), min(seats), nextval('plans_id_seq'))::text FROM plans") == "(300,1,301)"


def test_roles_files_and_other_schemas_stay_denied(site):
    for sql in (
        "CREATE ROLE intruder",
        "GRANT pg_read_server_files TO shop",
        "ALTER TABLE plans OWNER TO postgres",
        "CREATE EXTENSION dblink",
        "CREATE SCHEMA other",
        "CREATE TABLE public.mine (a int)",
        "CREATE TYPE vault.kind AS ENUM ()",
        "DROP TABLE facts.rates",
        "GRANT SELECT ON vault.secrets TO PUBLIC",
        "ALTER TABLE plans SET SCHEMA public",
        "CREATE FUNCTION f() RETURNS int LANGUAGE c AS 'libc', 'getpid'",
        "DO $$BEGIN COPY plans TO PROGRAM 'true'; END$$",
        "DO $$BEGIN -- a note\nEXECUTE 'ALTER ROLE shop SUPERUSER'; END$$",
        "CREATE FUNCTION f() RETURNS text LANGUAGE sql RETURN pg_read_file('x')",
        "CREATE CAST (status AS int) WITH INOUT",
        "VACUUM FULL plans",
    ):
        assert site.refused(sql).sqlstate == "42501", sql


def test_a_no_op_needs_no_right(site):
    reader = site.connect("reader")
    for sql, tag in {
        "CREATE EXTENSION IF NOT EXISTS plpgsql": "CREATE EXTENSION",
        "CREATE SCHEMA IF NOT EXISTS public": "CREATE SCHEMA",
        "CREATE TABLE IF NOT EXISTS plans (a int)": "CREATE TABLE",
    }.items():
        assert [reader.execute(sql, prepare=prepare).statusmessage for prepare in (False, True)] == [tag, tag]
    assert 'relation "plans" already exists, skipping' in site.notices
    for sql in ("CREATE TABLE IF NOT EXISTS vault.secrets ()", "CREATE TABLE IF NOT EXISTS fresh ()"):
        assert site.refused(sql, reader).sqlstate == "42501"


def test_scratch_has_no_limits_and_other_schemas_keep_theirs(site):
    work = site.scratch
    site.agent.execute(f"CREATE TABLE {work}.t AS SELECT generate_series(1, 5000) AS id")
    site.agent.execute(f"INSERT INTO {work}.t SELECT * FROM {work}.t; CREATE INDEX ON {work}.t (id)")
    assert site.agent.execute(f"DELETE FROM {work}.t").rowcount == 10_000
    site.agent.execute(f"CREATE VIEW {work}.v AS TABLE {work}.t; ALTER TABLE {work}.t RENAME TO old")
    site.agent.execute(f"DROP TABLE {work}.old CASCADE")
    assert site.refused("DELETE FROM plans").sqlstate == "54000"
    assert site.refused("INSERT INTO applied SELECT g::text FROM generate_series(1, 1500) g").sqlstate == "54000"
    site.held("CREATE TABLE copy AS SELECT generate_series(1, 1500) AS id")


def test_a_large_table_is_not_blocked(site):
    site.owner.execute(LARGE)
    filenode, size = (site.value(f"SELECT pg_relation_{what}('events')") for what in ("filenode", "size"))
    for sql, advice in {
        "CREATE INDEX ON events (v)": "CREATE INDEX CONCURRENTLY ON events (v);",
        "ALTER TABLE events ADD u uuid DEFAULT gen_random_uuid()": "with no default",
        "ALTER TABLE events ALTER v TYPE bigint": "swap the two",
        "ALTER TABLE events ADD CONSTRAINT positive CHECK (v > 0)": "CHECK (v > 0) NOT VALID;",
        "ALTER TABLE events ALTER v SET NOT NULL": 'CHECK ("v" IS NOT NULL) NOT VALID',
        "ALTER TABLE events ADD PRIMARY KEY (id)": "USING INDEX",
        "UPDATE events SET v = v + 1": "a range of keys at a time",
    }.items():
        site.owner.execute("ANALYZE events" * sql.startswith("UPDATE"))
        error = site.refused(sql)
        assert (error.sqlstate, advice in str(error)) == ("55000", True), f"{sql}: {error}"
    assert site.value("SELECT pg_relation_size('events')") == size
    for sql in (
        "ALTER TABLE events ADD w int DEFAULT 0, ALTER tag TYPE text",
        "ALTER TABLE events ADD CONSTRAINT v_not_null CHECK (v IS NOT NULL) NOT VALID",
        "ALTER TABLE events VALIDATE CONSTRAINT v_not_null",
        "ALTER TABLE events ALTER v SET NOT NULL",
        "CREATE UNIQUE INDEX CONCURRENTLY by_id ON events (id)",
        "ALTER TABLE events ADD CONSTRAINT events_id_key UNIQUE USING INDEX by_id",
        "UPDATE events SET w = 1 WHERE id <= 100",
    ):
        site.agent.execute(sql)
    assert site.value("SELECT pg_relation_filenode('events')") == filenode


@pytest.mark.parametrize("prepare", [False, True])
def test_index_work_runs_outside_a_transaction_and_leaves_the_session_read_only(site, prepare):
    agent = site.agent
    assert agent.execute("CREATE INDEX CONCURRENTLY by_price ON plans (price)", prepare=prepare).statusmessage
    assert site.value("SELECT indisvalid FROM pg_index WHERE indexrelid = 'by_price'::regclass")
    assert agent.execute("REINDEX INDEX CONCURRENTLY by_price", prepare=prepare).statusmessage == "REINDEX"
    assert agent.execute("VACUUM ANALYZE plans", prepare=prepare).statusmessage == "VACUUM"
    failing = "CREATE UNIQUE INDEX CONCURRENTLY by_seats ON plans (seats)"
    assert site.refused(lambda agent: agent.execute(failing, prepare=prepare)).sqlstate == "23505"
    agent.execute("DROP INDEX CONCURRENTLY by_seats")  # it is invalid
    assert site.refused("BEGIN; CREATE INDEX CONCURRENTLY ON plans (id)").sqlstate == "25001"
    site.owner.execute("""CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM plans RETURNING 1';
        CREATE VIEW wiping AS SELECT wipe()""")
    assert site.refused("TABLE wiping").sqlstate == "25006"
    agent.execute("SET sqlgate.dry_run = on")
    agent.execute("CREATE INDEX CONCURRENTLY dry ON plans (id)", prepare=prepare)
    assert site.value("SELECT to_regclass('dry')") is None
    outcomes = [row["outcome"] for row in site.gate.ledger() if row["sql"] == "REINDEX INDEX CONCURRENTLY by_price"]
    assert set(outcomes) == {"committed"}
