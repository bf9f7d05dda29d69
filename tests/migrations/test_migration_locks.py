"""A schema change that waits for a lock lets the application past."""

from concurrent.futures import ThreadPoolExecutor, wait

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
