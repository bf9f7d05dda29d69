"""One approval lets a migration commit, once, however a tool sends it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.migration_site import LARGE, one_by_one
from support.waiting import eventually

FUNCTION = "CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RETURN NEW; END$$"
MIXED = (
    "ALTER TABLE plans DROP price CASCADE",
    "DO $$BEGIN CREATE TYPE tier AS ENUM ('free'); END$$",
    "CREATE TABLE offers (id int PRIMARY KEY, tier tier)",
    FUNCTION,
    "CREATE TRIGGER touch BEFORE UPDATE ON offers FOR EACH ROW EXECUTE FUNCTION touch()",
    "CREATE INDEX ON events (v)",
    "ALTER TABLE plans RENAME seats TO chairs",
)


def as_script(*statements):
    stamps = iter(range(60))
    return lambda agent: agent.execute(
        f"{'; '.join(statements)}; INSERT INTO applied VALUES ('1', '2027-01-01 10:{next(stamps)}')"
    )


def as_prepared(*statements):
    def run(agent):
        agent.prepare_threshold = 0
        one_by_one(*statements)(agent)

    return run


@pytest.mark.parametrize("sent", [as_script, one_by_one, as_prepared])
def test_one_approval_covers_drops_code_and_blocking_changes(site, sent):
    site.owner.execute(LARGE)
    migrate = sent(*MIXED)
    request = site.held(migrate)
    assert site.held(migrate) == request
    assert site.columns("plans") == ["id", "price", "seats"]
    assert [each["sql"] for each in site.request(request)["statements"]] == list(MIXED)
    site.approve(request)
    migrate(site.agent)
    assert site.columns("plans") == ["id", "chairs"]
    assert site.value("SELECT count(*) FROM pg_trigger WHERE tgrelid = 'offers'::regclass") == 1
    assert site.value("SELECT count(*) FROM applied") == 1
    assert site.request(request)["status"] == "spent"


def test_a_statement_that_is_put_off_says_so_and_cannot_commit(site):
    agent = site.agent
    agent.execute("BEGIN")
    agent.execute("INSERT INTO applied VALUES ('1', now())")
    agent.execute(FUNCTION)
    assert "not run: this transaction will be held" in site.notices[-1]
    site.held("COMMIT")
    assert site.value("SELECT count(*) FROM applied") == 0
    for sql in ("BEGIN", "SAVEPOINT a", FUNCTION, "ROLLBACK TO a", "CREATE TABLE kept ()", "COMMIT"):
        agent.execute(sql)
    assert site.value("SELECT (to_regclass('kept'), to_regproc('touch'))::text") == "(kept,)"
    agent.execute("SELECT count(*) FROM plans")
    agent.execute("BEGIN")
    agent.execute(FUNCTION)
    site.held("SELECT count(*) FROM plans")


@pytest.mark.parametrize(
    "ending",
    [
        ("COMMIT AND CHAIN",),
        ("SET TRANSACTION READ ONLY", "END"),
        ("SAVEPOINT a", "CREATE TABLE b ()", "ROLLBACK TO a", "RELEASE a", "COMMIT"),
        ("SHOW TimeZone; COMMIT; CREATE TABLE b ()",),
        ("FETCH early",),
        ("EXECUTE counted",),
    ],
)
def test_nothing_commits_or_is_read_behind_a_statement_that_was_put_off(site, ending):
    agent = site.agent
    agent.execute("PREPARE counted AS SELECT count(*) FROM plans")
    agent.execute("BEGIN; CREATE TABLE a (); DECLARE early CURSOR FOR TABLE plans")
    for sql in (FUNCTION, *ending[:-1]):
        agent.execute(sql)
    site.held(ending[-1])
    assert site.value("SELECT to_regclass('a')") is None


def test_an_approval_that_comes_meanwhile_commits_nothing_without_its_statement(site):
    request = site.held(FUNCTION)
    for sql in ("BEGIN", "CREATE TABLE a ()", FUNCTION):
        site.agent.execute(sql, prepare=True)
    site.approve(request)
    assert site.refused(lambda agent: agent.execute("COMMIT", prepare=True)).sqlstate == "55000"
    assert site.value("SELECT to_regclass('a')") is None
    site.agent.execute(FUNCTION)


def test_the_write_at_which_a_transaction_is_stopped_is_in_its_request(site):
    site.owner.execute("CREATE FUNCTION two() RETURNS int RETURN 2")
    script = "DROP VIEW cheap; UPDATE plans SET seats = two()"
    site.approve(site.held(script))
    site.agent.execute(script)
    assert site.value("SELECT min(seats) FROM plans") == 2


def test_a_script_with_several_transactions_is_held_before_the_first_commits(site):
    script = "BEGIN; CREATE TABLE a (); COMMIT; BEGIN; DROP VIEW cheap; COMMIT; DROP TABLE a"
    request = site.held(script)
    assert site.value("SELECT to_regclass('a')") is None
    site.approve(request)
    site.agent.execute(script)
    assert site.value("SELECT to_regclass('cheap')") is None


def test_an_approval_covers_no_other_statement_and_no_second_run(site):
    site.approve(site.held("TRUNCATE applied"))
    site.held("TRUNCATE applied; DROP VIEW cheap")
    site.held("TRUNCATE applied; TRUNCATE applied")
    site.owner.execute(f"CREATE SCHEMA {site.schema}_b; CREATE TABLE {site.schema}_b.applied ()")
    site.held(f"SET LOCAL search_path = {site.schema}_b; TRUNCATE applied")
    site.agent.execute("truncate   APPLIED -- again")
    site.held("TRUNCATE applied")


def test_an_approval_covers_what_was_shown_though_the_table_grows(site):
    sql = "ALTER TABLE plans DROP price CASCADE"
    request = site.held(sql)
    assert site.lines(request)[:4] == [
        "destructive: drop column plans.price (text)",
        "destructive: drop the default of plans.price",
        "destructive: drop view cheap",
        "data: 300 rows of plans lose a value",
    ]
    assert any(line.startswith("lock: ACCESS EXCLUSIVE on plans (300 rows, ") for line in site.lines(request))
    site.approve(request)
    site.owner.execute("CREATE VIEW dear AS SELECT price FROM plans")
    assert "destructive: drop view dear" in site.lines(site.held(sql))
    site.owner.execute("DROP VIEW dear; INSERT INTO plans (price) SELECT price FROM plans LIMIT 30")
    site.agent.execute(sql)
    assert site.columns("plans") == ["id", "seats"]


@pytest.mark.parametrize(("agent", "change"), [("coder", ["ALTER TABLE plans ADD note text"]), ("reviewed", [])])
def test_a_backfill_over_the_thresholds_is_approved_with_its_count(site, agent, change):
    agent, migrate = site.connect(agent), one_by_one(*change, "UPDATE plans SET seats = 2")
    request = site.held(migrate, agent)
    assert site.request(request)["delta"] == {f"{site.schema}.plans": {"update": 300}}
    site.approve(request)
    site.owner.execute("INSERT INTO plans (price) SELECT 'late' FROM plans")
    grown = site.held(migrate, agent)
    assert grown != request
    site.approve(grown)
    site.owner.execute("INSERT INTO plans (price) SELECT 'later' FROM plans LIMIT 10")
    migrate(agent)
    assert site.value("SELECT count(*) FROM plans WHERE seats = 2") == 610


def test_an_approved_estimate_lifts_the_limits_of_that_statement_alone(site):
    fill = "INSERT INTO applied SELECT g::text FROM generate_series(1, 5000) g"
    site.approve(site.held(fill))
    assert site.refused(f"{fill}; DELETE FROM plans WHERE id > 1").sqlstate == "54000"
    site.agent.execute(fill)
    assert site.value("SELECT count(*) FROM applied") == 5000


@pytest.mark.parametrize(
    "sql", ["DROP VIEW cheap", f"DROP VIEW cheap; {FUNCTION}", "DO $$BEGIN DROP VIEW cheap; END$$"]
)
def test_with_review_wait_a_migration_blocks_until_it_is_approved(site, sql):
    def pending():
        requests = map(json.loads, site.gate.output("review", "list", "--json").splitlines())
        return [each["id"] for each in requests if each["agent"] == "patient"]

    with ThreadPoolExecutor(1) as pool:
        migration = pool.submit(site.connect("patient").execute, sql)
        eventually(pending)
        assert site.value("SELECT count(*) FROM cheap") == 300
        site.approve(*pending())
        migration.result()
    assert site.value("SELECT to_regclass('cheap')") is None


def test_a_rejection_is_passed_on(site):
    site.gate.output("review", "reject", site.held("DROP VIEW cheap"), "--approver", "ann", "--reason", "in use")
    error = site.refused("DROP VIEW cheap")
    assert (error.sqlstate, "in use" in str(error)) == ("42501", True)


def test_a_dry_run_asks_nobody_and_runs_no_code(site):
    site.agent.execute("SET sqlgate.dry_run = on")
    site.agent.execute("DROP VIEW cheap")
    assert "held for review by rule migration.destructive" in site.notices[-1]
    assert "request" not in str(site.refused("DO $$BEGIN PERFORM vault.leak(); END$$"))
    assert site.value("SELECT count(*) FROM cheap") == 300
