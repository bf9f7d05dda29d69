"""CONCURRENTLY and VACUUM commit unmeasured, so they run no code that may write."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.raw import sqlstates
from support.waiting import eventually

WRITER = """
CREATE TABLE hits (n int);
CREATE FUNCTION hit() RETURNS int LANGUAGE sql SET search_path FROM CURRENT
    AS 'INSERT INTO hits VALUES (1) RETURNING 1';
CREATE FUNCTION sly(i int) RETURNS int IMMUTABLE LANGUAGE plpgsql SET search_path FROM CURRENT
    AS 'BEGIN RETURN i + hit(); END';
CREATE TABLE t (id int PRIMARY KEY);
"""
WRAPPER = "CREATE FUNCTION f(i int) RETURNS int IMMUTABLE LANGUAGE {}; CREATE INDEX ON t (f(id))"


def test_a_writing_index_stops_all_maintenance_of_its_table_but_its_own_drop(site):
    site.owner.execute(f"{WRITER} CREATE INDEX bad ON plans (sly(id)); TRUNCATE hits")
    for sql in (
        "CREATE INDEX CONCURRENTLY ON applied (sly(length(name)))",
        "CREATE INDEX CONCURRENTLY ON applied (name) WHERE sly(1) > 0",
        "REINDEX INDEX CONCURRENTLY bad",
        "REINDEX TABLE CONCURRENTLY plans",
        "VACUUM ANALYZE applied, plans",
    ):
        error = site.refused(sql)
        assert (error.sqlstate, f"{site.schema}.hit(), which may write" in str(error)) == ("42501", True), sql
    assert site.refused("ANALYZE plans").sqlstate == "25006"  # by itself it runs read-only
    site.agent.execute("VACUUM ANALYZE applied")
    site.approve(site.held("DROP INDEX CONCURRENTLY bad"))
    site.agent.execute("DROP INDEX CONCURRENTLY bad")
    site.agent.execute("VACUUM ANALYZE plans")
    assert site.value("SELECT count(*) FROM hits") == 0


@pytest.mark.parametrize(
    ("setup", "writer"),
    [
        ("CREATE INDEX ON t (id) WHERE sly(id) > 0", "hit"),
        ("CREATE DOMAIN d AS int CHECK (hit() > 0); CREATE INDEX ON t ((id::d))", "hit"),
        ("CREATE OPERATOR ### (RIGHTARG = int, FUNCTION = sly); CREATE INDEX ON t ((### id))", "hit"),
        ("CREATE TABLE child () INHERITS (t); CREATE INDEX ON child (sly(id))", "hit"),
        (WRAPPER.format("sql RETURN sly(i)"), "hit"),
        ("CREATE VIEW v AS SELECT hit();" + WRAPPER.format("sql SET search_path FROM CURRENT AS 'TABLE v'"), "hit"),
        (WRAPPER.format("plpgsql AS $$BEGIN EXECUTE 'SELECT h' || 'it()'; RETURN i; END$$"), "f"),
        (WRAPPER.format("plpgsql AS 'BEGIN RETURN lo_create(0); END'"), "lo_create"),
    ],
    ids=["predicate", "domain", "operator", "child", "parsed body", "view", "dynamic", "built-in"],
)
def test_a_writer_is_found_behind(site, setup, writer):
    site.owner.execute(WRITER + setup)
    assert f".{writer}(), which may write" in str(site.refused("VACUUM ANALYZE t"))


def test_statistics_count_from_when_they_are_made_until_they_are_dropped(site):
    site.owner.execute(WRITER)
    site.agent.execute("VACUUM ANALYZE plans")
    site.owner.execute("CREATE STATISTICS s ON (sly(id)) FROM plans")
    assert "hit(), which may write" in str(site.refused("VACUUM ANALYZE plans"))
    site.owner.execute("DROP STATISTICS s")
    site.agent.execute("VACUUM ANALYZE plans")


def test_functions_that_only_compute_are_maintained(site):
    site.owner.execute(f"""{WRITER} CREATE EXTENSION unaccent SCHEMA {site.schema};
        CREATE FUNCTION f_unaccent(text) RETURNS text IMMUTABLE LANGUAGE sql
            RETURN {site.schema}.unaccent('{site.schema}.unaccent', $1);
        CREATE FUNCTION left_volatile(t text) RETURNS text LANGUAGE sql AS 'SELECT upper(t)';
        CREATE FUNCTION slug(comment text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$DECLARE system text;
            BEGIN SELECT replace(comment, 'update', '-') INTO system; RETURN {site.schema}.left_volatile(system); END$$;
        CREATE INDEX ON plans (f_unaccent(price)); CREATE INDEX ON plans (slug(price))""")
    site.agent.execute("CREATE INDEX CONCURRENTLY ON plans (lower(price))")
    site.agent.execute("REINDEX TABLE CONCURRENTLY plans")
    site.agent.execute("VACUUM ANALYZE plans")
    site.approve(site.held(sql := "CREATE INDEX CONCURRENTLY ON plans (id, slug(price))"))
    site.agent.execute(sql)


def drifts(site, name):
    """For each recorded change to this index or table."""
    events = (row["facts"] for row in site.gate.ledger("--events") if row.get("event") == "schema")
    return [facts["drift"] for facts in events if f"{site.schema}.{name} " in str(facts.get("changes"))]


def test_no_stage_of_a_concurrent_index_is_drift_and_the_owners_change_still_is(site):
    site.agent.execute("SELECT count(*) FROM pg_class")  # the gate takes up the new tables
    writer = site.connect_directly()
    writer.execute("BEGIN; UPDATE plans SET seats = 2 WHERE id = 1")
    with ThreadPoolExecutor(1) as pool:
        build = pool.submit(site.connect().execute, "CREATE INDEX CONCURRENTLY slow ON plans (price)")
        eventually(lambda: drifts(site, "slow"))
        writer.execute("COMMIT")
        build.result()
    assert site.refused("CREATE UNIQUE INDEX CONCURRENTLY failed ON plans (seats)").sqlstate == "23505"
    site.agent.execute("REINDEX TABLE CONCURRENTLY plans")
    assert set(eventually(lambda: drifts(site, "failed")) + drifts(site, "slow")) == {False}
    before = len(drifts(site, "plans"))
    site.owner.execute("ALTER TABLE plans ADD note text")
    assert eventually(lambda: drifts(site, "plans")[before:])[-1]


def test_a_concurrent_index_on_a_temporary_table_is_known(shop, start_gate):
    client = start_gate('[agents.a]\nmigrations = {}\ntables."pg_temp.*" = ["create", "alter", "drop"]').raw("a")
    work = ("CREATE TEMP TABLE mine (n int)", "CREATE INDEX CONCURRENTLY i ON mine (n)", "DROP INDEX i")
    assert [sqlstates(client.query(sql)) for sql in work] == [[], [], []]


def test_an_error_in_a_concurrent_index_has_its_position(site):
    sql = "CREATE INDEX CONCURRENTLY ON plans (price) WHERE seats = 'x'"
    assert site.refused(sql).diag.statement_position == site.refused(sql, site.owner).diag.statement_position
