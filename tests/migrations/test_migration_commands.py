"""`check` on a whole file, approving one ahead of time, and the preset."""

import json

import pytest
from support.migration_site import LARGE, one_by_one
from support.waiting import eventually

FILE = """-- Offers replace plans.
SET search_path = {app};
CREATE TYPE tier AS ENUM ('free', 'paid');
CREATE TABLE offers (id serial PRIMARY KEY, tier tier, draft text);
ALTER TABLE offers RENAME draft TO label;
INSERT INTO offers (label) SELECT price FROM plans;
CREATE VIEW labels AS SELECT label FROM offers;
CREATE TABLE sales (offer int REFERENCES offers);
CREATE INDEX ON offers (label);
CREATE INDEX ON events (v);
ALTER TABLE plans DROP price CASCADE;
DO $$
BEGIN
    CREATE TYPE mood AS ENUM ('ok');
END $$;
ALTER TABLE offers ADD mood mood;
"""


@pytest.fixture
def migration(site, tmp_path):
    site.owner.execute(LARGE)
    path = tmp_path / "0002.sql"
    path.write_bytes(b"\xef\xbb\xbf" + FILE.format(app=site.schema).replace("\n", "\r\n").encode())
    return path


def test_check_judges_a_file_without_running_it(site, migration):
    result = site.gate.result("check", "coder", "--file", migration, "--json")
    found = [json.loads(line) for line in result.stdout.splitlines()]
    assert [each["verdict"] for each in found] == ["allowed"] * 8 + ["held"] * 3 + ["unknown"]
    assert "CREATE INDEX CONCURRENTLY ON events (v);" in found[8]["hint"]
    assert f"by CASCADE view {site.schema}.cheap" in found[9]["reason"]
    assert result.exit_code == 1
    assert site.value("SELECT to_regclass('offers')") is None


def test_check_estimates_a_backfill(site):
    site.owner.execute(f"{LARGE}; ANALYZE events")
    script = f"""SET search_path = {site.schema}; UPDATE events SET v = 0 WHERE id = 1; UPDATE events SET v = 0;
        ALTER TABLE events ADD w int; UPDATE events SET w = v"""
    lines = site.gate.result("check", "coder", script, "--json").stdout.splitlines()
    assert [json.loads(line)["verdict"] for line in lines] == ["allowed", "allowed", "held", "allowed", "held"]


def test_an_approved_file_runs_once_with_nobody_asked_even_a_statement_at_a_time(site, migration):
    said = site.gate.output("review", "approve-file", "coder", migration, "--approver", "ann")
    assert f"drop column {site.schema}.plans.price" in said
    statements = FILE.format(app=site.schema).replace("'ok');", "'ok');;").replace(";;\n", ";\0").split(";\n")
    for sql in statements[:-1]:
        site.agent.execute(sql.replace("\0", "\n"))
    assert site.columns("offers") == ["id", "tier", "label", "mood"]
    site.held("CREATE INDEX ON events (v)")


def test_the_script_of_a_dump_can_be_approved(site, tmp_path):
    empty, function = "SELECT pg_catalog.set_config('search_path', '', false)", f"{site.schema}.one()"
    create = f"CREATE FUNCTION {function} RETURNS int LANGUAGE sql AS $$\nSELECT 1\n$$"
    script = f"--\n-- A dump\n--\n\n\\restrict k3y\n\n{empty};\n{create};\n\n\\unrestrict k3y\n"
    (path := tmp_path / "dump.sql").write_bytes(script.replace("\n", "\r\n").encode())
    site.gate.output("review", "approve-file", "coder", path, "--approver", "ann")
    site.agent.execute(empty)
    site.agent.execute(create)
    assert site.value(f"SELECT {function}") == 1


def test_a_file_with_a_denied_statement_is_not_approved(site, tmp_path):
    (path := tmp_path / "bad.sql").write_text(f"DROP VIEW {site.schema}.cheap; CREATE ROLE intruder")
    result = site.gate.result("review", "approve-file", "coder", path, "--approver", "ann")
    assert (result.exit_code, "CREATE ROLE" in result.stderr) == (2, True)
    site.held(f"DROP VIEW {site.schema}.cheap")


def test_replay_agrees_with_an_approved_migration(site):
    migrate = one_by_one(
        "UPDATE plans SET seats = 2 WHERE id < 5",
        "ALTER TABLE plans DROP price CASCADE",
        "DO $$BEGIN CREATE TYPE tier AS ENUM ('free'); UPDATE plans SET seats = 3; END$$",
        "CREATE TABLE offers (tier tier)",
    )
    agent = site.connect("replayed")
    site.approve(site.held(migrate, agent))
    migrate(agent)
    agent.execute("CREATE INDEX CONCURRENTLY ON offers (tier)")
    eventually(lambda: any("CONCURRENTLY" in row["sql"] for row in site.gate.ledger("--agent", "replayed")))
    result = site.gate.result("replay", "--policy", site.gate.config, "--agent", "replayed")
    assert "0 would differ, 0 cannot be known" in result.output
    outcomes = [row["outcome"] for row in site.gate.ledger("--agent", "replayed") if row["sql"].startswith("DO")]
    assert outcomes == ["held", "committed"]
