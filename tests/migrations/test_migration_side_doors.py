"""Changes that only add, and still need a person because the agent could do more with them."""

import psycopg
import pytest


def test_a_default_or_a_cascade_does_not_write_a_closed_column(site):
    agent, keys = site.connect("masked"), f"{site.scratch}.keys"
    agent.execute(f"CREATE TABLE {keys} (id int PRIMARY KEY); INSERT INTO {keys} VALUES (5)")
    key = f"ALTER TABLE guarded.accounts ADD FOREIGN KEY (balance) REFERENCES {keys}"
    for sql in (
        "ALTER TABLE guarded.accounts ALTER balance SET DEFAULT 1000",
        "ALTER TABLE guarded.blocked ALTER id SET DEFAULT 1",
        f"{key} ON UPDATE CASCADE",
        f"{key} ON DELETE SET NULL",
    ):
        site.held(sql, agent if "accounts" in sql else site.agent)
    agent.execute(f"BEGIN; {key}; ALTER TABLE guarded.accounts ALTER label SET DEFAULT 'x'; TABLE plans; ROLLBACK")


def test_a_copied_default_or_constraint_runs_no_unlisted_function(site):
    site.owner.execute("""CREATE FUNCTION token() RETURNS text LANGUAGE sql AS 'TABLE vault.secrets';
        CREATE DOMAIN tokens AS text DEFAULT token(); CREATE TABLE typed (a tokens);
        CREATE TABLE filled (a text DEFAULT token()); CREATE TABLE checked (a text CHECK (a <> token()))""")
    for sql in (
        "CREATE TABLE door (LIKE filled INCLUDING DEFAULTS)",
        "CREATE TABLE door (LIKE checked INCLUDING ALL)",
        "CREATE TABLE door (LIKE typed)",
        "CREATE TABLE door AS TABLE typed",
        "CREATE TABLE door (a tokens)",
        "CREATE DOMAIN door AS tokens",
        "ALTER TABLE plans ADD door tokens",
    ):
        assert "token()" in str(site.refused(sql)), sql
    site.agent.execute("CREATE TABLE plain (LIKE filled); CREATE TABLE whole (LIKE plans INCLUDING ALL)")


def test_a_stored_expression_does_not_reach_into_the_applications_session(site):
    site.held("ALTER TABLE plans ADD jwt text DEFAULT current_setting('request.jwt', true)")
    site.held("CREATE DOMAIN jwt AS text DEFAULT current_setting('request.jwt', true)")
    site.held("ALTER TABLE plans ADD CHECK (pg_advisory_lock(1) IS NOT NULL) NOT VALID")
    site.agent.execute("CREATE TABLE docs (tenant text DEFAULT current_setting('app.tenant', true))")


def test_a_function_of_the_whole_row_counts_as_using_its_masked_columns(site):
    agent = site.connect("masked")
    for sql in (
        "ALTER TABLE guarded.people ADD CHECK (people.to_json::text::int > 0)",
        "ALTER TABLE guarded.people ALTER name TYPE text USING people.to_json::text",
        "CREATE VIEW v AS SELECT p.to_json FROM guarded.people p",
    ):
        assert site.refused(sql, agent).sqlstate == "42501", sql


def test_a_new_column_does_not_capture_a_name_in_a_row_filter(site):
    agent = site.connect("member")
    assert agent.execute("SELECT body FROM guarded.notes").fetchall() == [("mine",)]
    site.held("ALTER TABLE guarded.blocked ADD tenant int DEFAULT 0; TABLE guarded.notes", agent)


def test_a_new_table_does_not_stand_in_front_of_the_applications(site):
    user = site.value("SELECT current_user")
    site.owner.execute(f"CREATE SCHEMA {site.schema}_b; CREATE SCHEMA {site.schema}_c")
    path = f"{site.scratch}_b, {site.schema}_b, {site.schema}, {site.schema}_c"
    site.owner.execute(f"ALTER ROLE {user} IN DATABASE {site.owner.info.dbname} SET search_path = {path}")
    site.callback(site.owner.execute, f"ALTER ROLE {user} IN DATABASE {site.owner.info.dbname} RESET search_path")
    site.held(f"CREATE TABLE {site.schema}_b.plans (price text)")
    site.held(f"CREATE SCHEMA {site.scratch}_b")
    site.agent.execute(f"CREATE TABLE {site.schema}_c.plans (); CREATE TABLE {site.scratch}.plans ()")
    site.owner.execute(f"DROP SCHEMA {site.schema}_b, {site.schema}_c CASCADE")


def test_a_schema_change_does_not_read_past_forced_row_security(site):
    site.owner.execute("""CREATE TABLE docs (body text, day int) PARTITION BY LIST (day);
        CREATE TABLE first PARTITION OF docs FOR VALUES IN (1); INSERT INTO docs VALUES ('CANARY', 1);
        ALTER TABLE docs ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY""")
    site.held("ALTER TABLE docs ADD CHECK (body::int > 0)")
    site.held("CREATE INDEX ON docs ((body::int))")
    site.held("CREATE TABLE rest PARTITION OF docs DEFAULT")
    site.agent.execute("ALTER TABLE docs ADD title text; CREATE INDEX ON docs (day)")


@pytest.mark.parametrize(
    "read",
    [
        "TABLE guarded.shown",
        "SELECT guarded.first_shown()",
        "ALTER TABLE plans ADD a int DEFAULT guarded.first_shown()::int",
        "CREATE TABLE copy AS SELECT max(body)::int FROM guarded.notes",
    ],
)
def test_an_unapproved_change_shows_no_more_through_a_view_a_function_or_a_copy(site, read):
    agent = site.connect("member")
    agent.execute("BEGIN")
    agent.execute("TRUNCATE guarded.blocked")
    try:
        status = agent.execute(read).statusmessage
    except psycopg.errors.ObjectNotInPrerequisiteState:
        status = None
    assert status is None or (status, "not run" in site.notices[-1]) == ("ALTER TABLE", True)


def test_approved_code_cannot_be_pointed_at_another_table(site):
    work = site.scratch
    site.agent.execute(f"SET search_path = {work}, {site.schema}; CREATE TABLE junk ()")
    copy, empty = "DO $$BEGIN INSERT INTO applied TABLE vault.secrets; END$$", "DO $$BEGIN DELETE FROM junk; END$$"
    request = site.held(copy)
    assert f"search path: {work}, {site.schema}" in site.lines(request)
    site.approve(request)
    site.approve(site.held(empty))
    site.agent.execute("CREATE TABLE applied (name text); DROP TABLE junk; CREATE VIEW junk AS TABLE plans")
    site.held(copy)
    site.held(empty)
    assert site.value("SELECT count(*) FROM plans") == 300
