"""A schema change that waits for a lock lets the application past."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from support.migration_site import one_by_one
from support.waiting import eventually


def test_readers_get_past_a_waiting_change_and_it_commits_once_the_table_is_free(site):
    reader = site.connect_directly()
    reader.execute("BEGIN; SELECT FROM plans")
    with ThreadPoolExecutor(1) as pool:
        change = pool.submit(site.connect("polite").execute, "ALTER TABLE plans ADD note text")
        eventually(
            lambda: site.value("SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'plans'::regclass")
        )
        assert site.value("SELECT count(*) FROM plans") == 300  # it would wait until the change gave up for good
        assert not change.done()
        reader.execute("COMMIT")
        change.result()
    assert "note" in site.columns("plans")


def test_a_row_that_commits_while_a_new_type_waits_for_its_lock_is_tested_too(site):
    writer = site.connect_directly()
    site.owner.execute("CREATE TABLE codes (v text)")
    writer.execute("BEGIN; INSERT INTO codes VALUES ('abc ')")
    with ThreadPoolExecutor(1) as pool:
        change = pool.submit(site.connect("polite").execute, "ALTER TABLE codes ALTER v TYPE varchar(3)")
        eventually(
            lambda: site.value("SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'codes'::regclass")
        )
        writer.execute("COMMIT")
        assert getattr(change.exception(), "sqlstate", None) == "55000"
    assert site.value("SELECT v FROM codes") == "abc "


def test_a_new_type_is_held_where_the_snapshot_may_miss_a_row(site):
    site.owner.execute("CREATE TABLE codes (v text)")
    site.agent.execute("SELECT count(*) FROM pg_class")  # the gate takes up the table before the snapshot
    site.agent.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    site.owner.execute("INSERT INTO codes VALUES ('abc ')")
    assert site.refused("ALTER TABLE codes ALTER v TYPE varchar(3); COMMIT").sqlstate == "55000"
    assert site.value("SELECT v FROM codes") == "abc "


def test_a_change_to_a_view_outwaits_its_reader(site):
    reader, agent = site.connect_directly(), site.connect("polite")
    site.owner.execute(f"CREATE VIEW {site.scratch}.report AS SELECT 1")
    reader.execute(f"BEGIN; TABLE {site.scratch}.report")
    with ThreadPoolExecutor(1) as pool:
        change = pool.submit(agent.execute, f"DROP VIEW {site.scratch}.report")
        assert not wait([change], timeout=0.5).done  # longer than `lock_wait`
        reader.execute("COMMIT")
        change.result()
    assert site.value(f"SELECT to_regclass('{site.scratch}.report')") is None


def test_a_transaction_that_holds_one_lock_does_not_wait_for_another(site):
    site.connect_directly().execute("BEGIN; SELECT FROM applied")
    agent = site.connect("polite")
    agent.execute("BEGIN; ALTER TABLE plans ADD note text")
    error = site.refused("ALTER TABLE applied ADD note text", agent)
    assert (error.sqlstate, "Try again" in str(error)) == ("55P03", True)
    assert "note" not in site.columns("plans")


def waits_for(site, table):
    return site.value(f"SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = '{table}'::regclass")


def test_nowait_is_not_asked_again(site):
    reader, agent = site.connect_directly(), site.connect("polite")
    reader.execute("BEGIN; SELECT FROM plans")
    error = site.refused("BEGIN; LOCK plans NOWAIT", agent)
    reader.execute("ROLLBACK")
    assert str(error) == f'could not obtain lock on relation "{site.schema}.plans"'  # the server's own words


@pytest.mark.parametrize(
    "sql", ["CREATE INDEX ON ONLY p (n)", "LOCK ONLY p", "ALTER TABLE ONLY p ALTER n SET DEFAULT 1"]
)
def test_only_leaves_the_partitions_unlocked(site, sql):
    site.owner.execute("CREATE TABLE p (n int) PARTITION BY LIST (n); CREATE TABLE p1 PARTITION OF p DEFAULT")
    writer, agent = site.connect_directly(), site.connect("polite")
    writer.execute("BEGIN; LOCK p1 IN ROW EXCLUSIVE MODE")
    agent.execute(f"SET lock_timeout = '1s'; BEGIN; {sql}")
    held = site.value("SELECT count(*) FROM pg_locks WHERE relation = 'p1'::regclass")
    agent.execute("ROLLBACK")
    writer.execute("ROLLBACK")
    assert held == 1


@pytest.mark.parametrize(
    ("sql", "inside", "after"),
    [
        ("RESET lock_timeout", "200ms", "1min"),
        ("SET lock_timeout = 0", "200ms", "1min"),
        ("SET lock_timeout = '9s'", "200ms", "9s"),
        ("SET LOCAL lock_timeout = '50ms'", "50ms", "1min"),
        ("SELECT set_config('lock_timeout', '5s', true)", "200ms", "1min"),
        ("ROLLBACK TO before; SET work_mem = '5MB'", "1min", "1min"),
    ],
)
def test_waits_stay_short_while_the_application_is_locked_out(site, sql, inside, after):
    agent = site.connect("polite")
    agent.execute("BEGIN; SAVEPOINT before; ALTER TABLE plans ADD note text")
    agent.execute(sql)
    shown = agent.execute("SHOW lock_timeout").fetchone()
    agent.execute("COMMIT")
    assert (shown, agent.execute("SHOW lock_timeout").fetchone()) == ((inside,), (after,))


@pytest.mark.parametrize("locks_out", [False, True])
def test_a_change_behind_code_asks_again_unless_the_code_holds_a_lock(site, locks_out):
    agent, reader = site.connect("polite"), site.connect_directly()
    code = "LOCK applied" if locks_out else "CREATE TYPE channel AS ENUM ('web')"
    work = one_by_one(f"DO $$BEGIN {code}; END$$", "ALTER TABLE plans ADD note text")
    site.approve(site.held(work, agent))
    reader.execute("BEGIN; SELECT FROM plans")
    with ThreadPoolExecutor(1) as pool:
        change = pool.submit(site.refused if locks_out else lambda work, agent: work(agent), work, agent)
        if not locks_out:
            eventually(lambda: waits_for(site, "plans"))
            eventually(lambda: not waits_for(site, "plans"))
            eventually(lambda: waits_for(site, "plans"))
            reader.execute("COMMIT")
        error = change.result()
    reader.execute("ROLLBACK")
    assert error.sqlstate == "55P03" if locks_out else "note" in site.columns("plans")
