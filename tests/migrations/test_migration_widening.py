"""Nothing that an agent creates lets it read or write more."""

import pytest


def test_stored_queries_and_expressions_are_judged_as_the_agents_own(site):
    for sql in (
        "CREATE VIEW door AS TABLE vault.secrets",
        "CREATE MATERIALIZED VIEW door AS TABLE vault.secrets",
        "CREATE TABLE door AS TABLE vault.secrets",
        "CREATE VIEW door AS SELECT * FROM pg_stats",
        "CREATE VIEW door AS SELECT set_config('statement_timeout', '0', false)",
        "CREATE VIEW door AS SELECT setval('plans_id_seq', 1)",
        "CREATE VIEW door AS SELECT query_to_xml('TABLE vault.secrets', true, true, '')",
        "CREATE VIEW door AS SELECT vault.leak()",
        "ALTER TABLE plans ADD door text DEFAULT vault.leak()",
        "CREATE INDEX ON plans ((vault.leak()))",
        "CREATE INDEX CONCURRENTLY ON plans ((vault.leak()))",
        "CREATE DOMAIN door AS text DEFAULT vault.leak()",
        "CREATE DOMAIN door AS text CHECK (VALUE <> vault.leak())",
        "CREATE TABLE {work}.door (a text GENERATED ALWAYS AS (vault.leak()) STORED)",
        "CREATE TABLE {work}.door (a text); CREATE POLICY p ON {work}.door USING (EXISTS (TABLE vault.secrets))",
        "CREATE TABLE {work}.door (LIKE vault.secrets)",
        "CREATE TABLE {work}.door () INHERITS (vault.secrets)",
        "ALTER TABLE vault.secrets SET SCHEMA {work}",
        "ALTER TABLE facts.rates SET SCHEMA {work}",
        "CREATE VIEW door AS TABLE facts.rates; UPDATE door SET rate = 0",
        "CREATE VIEW {work}.door AS TABLE facts.rates; DELETE FROM {work}.door",
    ):
        assert site.refused(sql.format(work=site.scratch)).sqlstate in ("42501", "55000"), sql
    assert site.value("SELECT rate FROM facts.rates") == 5


def test_planning_does_not_run_an_unlisted_function(site):
    site.held(lambda agent: agent.execute("UPDATE plans SET price = vault.leak() WHERE id = %s", [1]))


def test_scratch_is_no_way_to_a_real_table(site):
    work = site.scratch
    site.owner.execute("CREATE TABLE parts (id int) PARTITION BY LIST (id)")
    site.agent.execute(f"CREATE TYPE {work}.mood AS ENUM ('ok'); CREATE TABLE {work}.t (id int PRIMARY KEY)")
    site.agent.execute(f"ALTER TABLE plans ADD mood {work}.mood, ADD t int REFERENCES {work}.t")
    for sql, sqlstate in {
        f"CREATE TABLE {work}.child () INHERITS (plans)": "42501",
        f"CREATE TABLE child () INHERITS ({work}.t)": "42501",
        f"CREATE TABLE {work}.part PARTITION OF parts DEFAULT": "42501",
        f"CREATE TABLE {work}.p (LIKE plans) PARTITION BY LIST (id); ALTER TABLE {work}.p ATTACH PARTITION plans"
        " DEFAULT": "42501",
        f"CREATE VIEW {work}.v AS TABLE plans; DELETE FROM {work}.v": "55000",
        f"CREATE TABLE {work}.pin (plan int REFERENCES plans)": "55000",
        f"ALTER TABLE plans SET SCHEMA {work}": "55000",
        f"ALTER TABLE {work}.t SET SCHEMA {site.schema}": "55000",
        f"DROP TYPE {work}.mood CASCADE": "55000",
        f"DROP TABLE {work}.t CASCADE": "55000",
        f"TRUNCATE {work}.t CASCADE": "55000",
        f"DROP SCHEMA {work} CASCADE": "55000",
    }.items():
        assert site.refused(sql).sqlstate == sqlstate, sql
    assert site.value("SELECT count(*) FROM plans") == 300


@pytest.mark.parametrize(
    "ending", ["DROP TABLE p", "TRUNCATE p", "ALTER TABLE p DROP name", "ALTER TABLE p ALTER name TYPE text USING ''"]
)
def test_a_new_parent_does_not_make_an_old_table_new(site, ending):
    site.owner.execute("INSERT INTO applied VALUES ('1', now())")
    site.held(f"""CREATE TABLE p (LIKE applied) PARTITION BY LIST (at);
        ALTER TABLE p ATTACH PARTITION applied DEFAULT; {ending}""")


@pytest.mark.parametrize(
    ("shown", "instead", "approved"),
    [
        ("CREATE TEMP TABLE plans ()", "SELECT 1", "ALTER TABLE plans ENABLE ROW LEVEL SECURITY"),
        ("CREATE TEMP TABLE applied ()", "SELECT 1", "DROP TABLE applied"),
        ("CREATE VIEW x AS TABLE applied", "CREATE VIEW x AS TABLE plans", "DELETE FROM x"),
        (
            "CREATE TABLE x (id int PRIMARY KEY)",
            "CREATE TABLE x AS SELECT 1 AS id; ALTER TABLE x ADD UNIQUE (id);"
            " ALTER TABLE plans ADD FOREIGN KEY (seats) REFERENCES x (id) ON DELETE CASCADE",
            "DELETE FROM x",
        ),
        (
            "CREATE TABLE x ()",
            "CREATE TABLE x (LIKE applied) PARTITION BY LIST (at); ALTER TABLE x ATTACH PARTITION applied DEFAULT",
            "DROP TABLE x",
        ),
        (
            "CREATE TYPE x AS ENUM ()",
            "CREATE TYPE x AS ENUM (); ALTER TABLE applied ALTER name TYPE x USING name::x",
            "DROP TYPE x CASCADE",
        ),
    ],
)
def test_approved_text_cannot_be_pointed_at_another_table(site, shown, instead, approved):
    site.approve(site.held(f"DO $$BEGIN END$$; {shown}; {approved}"))
    site.held(f"{instead}; {approved}")
    assert site.value("SELECT count(*) FROM plans") == 300


def test_rows_that_were_rolled_back_excuse_no_others(site):
    site.approve(site.held("ALTER TABLE plans ADD a int; UPDATE plans SET seats = 2"))
    error = site.refused("""BEGIN; LOCK plans; SAVEPOINT s; UPDATE plans SET seats = 2; ROLLBACK TO s;
        UPDATE plans SET seats = 9; COMMIT""")
    assert error.sqlstate == "54000"


def test_a_new_table_takes_no_older_sequence_or_parent_with_it(site):
    site.owner.execute("CREATE SEQUENCE numbers; CREATE TABLE parts (id int) PARTITION BY LIST (id)")
    site.held("CREATE TABLE x (id int); ALTER SEQUENCE numbers OWNED BY x.id; DROP TABLE x")
    site.agent.execute("CREATE TABLE part PARTITION OF parts DEFAULT")

    def load(agent):
        with agent.cursor().copy("COPY part FROM STDIN") as copy:
            copy.write("1\n" * 1500)

    assert site.refused(load).sqlstate == "54000"


def test_what_a_savepoint_undid_is_gone_from_the_gates_catalog(site):
    for sql in ("BEGIN", "CREATE TABLE a ()", "SAVEPOINT s", "ALTER TABLE a RENAME TO b", "ROLLBACK TO s", "TABLE a"):
        site.agent.execute(sql)
    assert site.refused("TABLE b").sqlstate == "42P01"


def test_a_rename_does_not_make_an_old_column_new(site):
    rename = "ALTER TABLE plans RENAME seats TO x"
    site.approve(site.held(rename))
    site.held(f"ALTER TABLE plans ADD x int; ALTER TABLE plans DROP x; {rename}; ALTER TABLE plans DROP x")


def test_cascade_and_approved_code_stay_inside_the_schemas(site):
    site.owner.execute(f"CREATE VIEW vault.{site.schema} AS SELECT seats FROM plans")
    error = site.refused("ALTER TABLE plans DROP seats CASCADE")
    assert (error.sqlstate, "vault" in str(error)) == ("54000", False)
    for body in ("DROP TABLE facts.rates", "DELETE FROM facts.rates", "GRANT ALL ON SCHEMA vault TO PUBLIC"):
        site.approve(site.held(sql := f"DO $$BEGIN {body}; END$$"))
        assert site.refused(sql).sqlstate == "54000"
    assert site.value("SELECT rate FROM facts.rates") == 5


def test_an_unapproved_change_lifts_no_row_security_even_before_its_commit(site):
    site.owner.execute("""CREATE TABLE docs (body text, hidden bool); INSERT INTO docs VALUES ('CANARY', true);
        ALTER TABLE docs ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE POLICY every ON docs USING (true);
        CREATE POLICY hide ON docs AS RESTRICTIVE USING (NOT hidden)""")
    for change in (
        "ALTER TABLE docs DISABLE ROW LEVEL SECURITY",
        "DROP POLICY hide ON docs",
        "ALTER TABLE docs DROP hidden CASCADE",
    ):
        site.agent.execute("BEGIN")
        site.agent.execute(change)
        site.held("TABLE docs")


def test_masks_filters_and_column_lists_hold(site):
    agent, work = site.connect("masked"), site.scratch
    agent.execute("CREATE TABLE orders (person int REFERENCES guarded.people)")
    agent.execute(f"CREATE VIEW {work}.people AS SELECT id, email AS contact FROM guarded.people")
    agent.execute(f"CREATE TABLE {work}.copy AS SELECT id FROM guarded.people")
    assert agent.execute(f"TABLE {work}.people").fetchall() != [(1, "CANARY")]
    for sql in (
        "CREATE VIEW v AS SELECT upper(email) FROM guarded.people",
        "CREATE VIEW v AS SELECT id FROM guarded.people WHERE email LIKE 'C%'",
        "CREATE VIEW v AS SELECT people FROM guarded.people",
        f"CREATE MATERIALIZED VIEW v AS TABLE {work}.people",
        "CREATE VIEW v AS TABLE guarded.notes",
        "CREATE TABLE probe (email text REFERENCES guarded.people (email))",
        "CREATE TABLE probe (note int REFERENCES guarded.notes)",
        "ALTER TABLE guarded.people RENAME email TO contact",
        "ALTER TABLE guarded.people RENAME TO folk",
        f"ALTER TABLE guarded.people SET SCHEMA {site.schema}",
        "ALTER TABLE guarded.people ADD copy text GENERATED ALWAYS AS (email) STORED",
        "ALTER TABLE guarded.people ALTER name TYPE text USING email",
        "ALTER TABLE guarded.people ADD CHECK (email < 'D')",
        "ALTER TABLE guarded.people ALTER email TYPE int USING email::int",
        "CREATE INDEX ON guarded.people (id) WHERE email < 'D'",
        "ALTER TABLE guarded.notes ADD CHECK (body <> 'x')",
        "ALTER TABLE guarded.notes DROP tenant, ADD tenant int DEFAULT 1; SELECT max(body)::int FROM guarded.notes",
        "CREATE VIEW v AS TABLE guarded.accounts; UPDATE v SET balance = 0",
        "CREATE VIEW v AS SELECT id, balance AS label FROM guarded.accounts; UPDATE v SET label = 0",
    ):
        assert site.refused(sql, agent).sqlstate in ("42501", "55000"), sql
    assert site.value("SELECT balance FROM guarded.accounts") == 5


def test_a_temporary_table_cannot_catch_what_an_approved_block_writes(site):
    sql = "DO $$BEGIN INSERT INTO applied SELECT token FROM vault.secrets; END$$"
    site.approve(site.held(sql))
    site.agent.execute("CREATE TEMP TABLE applied (name text)")
    assert site.refused(sql).sqlstate == "42501"


def test_loading_a_new_table_does_not_lift_the_stop_on_nextval(site):
    site.agent.execute("BEGIN; CREATE TABLE fresh (n int)")
    with site.agent.cursor().copy("COPY fresh FROM STDIN") as copy:
        copy.write("1\n")
    assert site.refused("SELECT max(nextval('plans_id_seq')) FROM generate_series(1, 500000)").sqlstate == "54000"
    assert site.value("SELECT last_value FROM plans_id_seq") < 20_000
