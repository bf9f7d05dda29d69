"""A script with several transactions is held before the first commits, or else is told where to resume."""

import pytest
from support.migration_site import LARGE, one_by_one

FIRST = "BEGIN; CREATE TABLE first (id int); COMMIT; "


@pytest.mark.parametrize(
    ("ending", "resume"),
    [("COMMIT; BEGIN", "4 (BEGIN). "), ("COMMIT AND CHAIN", "4 (UPDATE plans SET seats = 2), behind a new BEGIN. ")],
)
def test_a_hold_says_what_its_query_has_committed(site, ending, resume):
    agent, rest = site.connect("reviewed"), "UPDATE plans SET seats = 2; COMMIT"
    error = site.refused(f"BEGIN; INSERT INTO applied VALUES ('1'); {ending}; {rest}", agent)
    told = error.diag.message_primary
    assert f"including its statement 3. Do not send that part again: resume at statement {resume}" in told
    assert "Nothing was changed" not in told and "the same again" not in told
    site.approve(told.split()[5].rstrip(":"))
    agent.execute(f"BEGIN; {rest}")
    assert site.value("SELECT (count(*), (SELECT min(seats) FROM plans))::text FROM applied") == "(1,2)"


def test_a_hold_says_that_its_pipeline_has_committed(site):
    def send(agent):
        with agent.pipeline():
            for sql in ("BEGIN", "INSERT INTO applied VALUES ('1')", "COMMIT", "DROP VIEW cheap"):
                agent.execute(sql)

    assert "has committed up to its last COMMIT" in str(site.refused(send))


def test_a_transaction_that_changed_nothing_is_not_counted_as_committed(site):
    script = "BEGIN; SELECT 1; COMMIT; BEGIN; INSERT INTO applied VALUES ('1'); ROLLBACK; DROP VIEW cheap"
    assert "Nothing was changed" in str(site.refused(script))


@pytest.mark.parametrize(
    "script",
    [
        "BEGIN; ALTER TABLE plans ADD q int; CREATE TABLE first (); COMMIT; UPDATE plans SET q = 1",
        "CREATE TABLE first (s status); ALTER TYPE status ADD VALUE 'old'; COMMIT; DELETE FROM plans WHERE id > 1",
        FIRST + "BEGIN; UPDATE events SET v = 1; COMMIT",
        FIRST + "INSERT INTO first SELECT id FROM events",
        FIRST + "CREATE TABLE n (id int PRIMARY KEY); COMMIT; ALTER TABLE n DROP CONSTRAINT n_pkey",
        FIRST + "CREATE TABLE n (id int DEFAULT 1); COMMIT; ALTER TABLE n ALTER id DROP DEFAULT",
        FIRST + "CREATE INDEX ON first (id); COMMIT; DROP INDEX first_id_idx",
        FIRST + "CREATE POLICY p ON first USING (true); COMMIT; DROP POLICY p ON first",
        FIRST + "DROP TYPE status CASCADE; COMMIT",
        "BEGIN; SET LOCAL search_path = {0}; CREATE TABLE first (); COMMIT; DROP TABLE applied",
        FIRST + "BEGIN; SELECT set_config('search_path', '{0}', true); COMMIT; DROP TABLE applied",
        "BEGIN; SET LOCAL search_path = ''; SET search_path = {0}; CREATE TABLE first (); COMMIT; DROP TABLE applied",
    ],
)
def test_one_approval_before_the_first_commit_covers_the_script(site, script):
    site.owner.execute(f"{LARGE}; CREATE TABLE orders AS SELECT 'new'::status, 1 AS id")
    request = site.held(script := script.format(site.schema))
    assert site.value("SELECT to_regclass('first')") is None
    site.approve(request)
    site.agent.execute(script)


def test_later_writes_that_cannot_exceed_a_threshold_need_no_approval(site):
    site.agent.execute(f"""{FIRST}
        UPDATE plans SET seats = 2 WHERE id IN (1, 2); INSERT INTO first SELECT seats FROM plans WHERE id = 1;
        INSERT INTO plans (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET seats = 3; DELETE FROM applied;
        CREATE TABLE n (id int PRIMARY KEY); ALTER TABLE n DROP CONSTRAINT n_pkey; COMMIT;
        ALTER TABLE plans DROP CONSTRAINT IF EXISTS absent; DROP INDEX IF EXISTS absent""")


@pytest.mark.parametrize("as_script", [True, False])
def test_a_write_behind_a_statement_that_was_put_off_is_in_the_request(site, as_script):
    statements = [
        "CREATE FUNCTION same(t text) RETURNS text LANGUAGE sql AS 'SELECT t'",
        "UPDATE plans SET price = same(price) WHERE id = 1",
        "DELETE FROM plans WHERE id > 100",
        "DROP VIEW cheap",
    ]
    migrate = one_by_one("; ".join(statements)) if as_script else one_by_one(*statements[:2])
    request = site.held(migrate)
    assert [each["sql"] for each in site.request(request)["statements"]] == statements[: 4 if as_script else 2]
    site.approve(request)
    migrate(site.agent)
    assert site.request(request)["status"] == "spent"


@pytest.mark.parametrize(
    "queries",
    [
        ["SET sqlgate.dry_run = on; DROP TABLE applied"],
        ["SELECT set_config('sqlgate.dry_run', 'on', false); DROP TABLE applied"],
        ["SET sqlgate.dry_run = on", "DROP VIEW cheap; DROP TABLE applied"],
        [f"{FIRST} SET sqlgate.dry_run = on; DROP TABLE applied"],
    ],
)
def test_a_dry_run_in_a_script_waits_for_nobody(site, queries):
    agent = site.connect("patient")
    for sql in queries:
        agent.execute(sql)
    assert "held for review by rule migration.destructive" in site.notices[-1]
    assert site.value("SELECT to_regclass('applied')") == "applied"
