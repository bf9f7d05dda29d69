"""`sqlgate doctor`, with and without a running gate."""

import json

import pytest
from support.gate import Gate

POLICY = """
[agents.reader]
tables = { orders = ["select"] }

[agents.inserter]
tables = { audited = ["insert"], orders = ["insert"] }

[agents.updater]
tables = { orders = ["select", "update"] }

[agents.deleter]
tables = { orders = ["select", "delete"] }
"""
# A sequence does not roll back, so it shows whether the trigger ever ran.
AUDITED = """
CREATE TABLE audited (n int); CREATE SEQUENCE runs;
CREATE FUNCTION count_run() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM nextval(''runs''); RETURN NULL; END';
CREATE TRIGGER counted AFTER INSERT ON audited EXECUTE FUNCTION count_run()
"""
CONTENTS = (
    "SELECT (SELECT md5(string_agg(o::text, '' ORDER BY id)) FROM orders o), array_agg(last_value) FROM pg_sequences"
)


def examined(gate, *arguments):
    done = gate.cli("doctor", "--json", *arguments)
    assert "Traceback" not in done.stderr, done.stderr
    findings = [json.loads(line) for line in done.stdout.splitlines()]
    return done.returncode, {(found["check"], found["agent"]): found for found in reversed(findings)}


@pytest.mark.parametrize("is_running", [True, False])
def test_a_healthy_path_passes_and_nothing_changes(shop, tmp_path, start_gate, is_running):
    shop.run(AUDITED)
    before = shop.rows(CONTENTS)
    gate = start_gate(POLICY) if is_running else Gate(tmp_path, POLICY, shop.url)
    code, found = examined(gate)
    assert code == 0, found
    assert found["gate", ""]["status"] == ("ok" if is_running else "warning")
    writes = {agent: found["write", agent]["status"] for agent in ("reader", "inserter", "updater", "deleter")}
    assert writes == {"reader": "skipped", "inserter": "ok", "updater": "ok", "deleter": "ok"}
    assert found["read", "reader"]["status"] == "ok"
    assert shop.rows(CONTENTS) == before
    if is_running:
        assert {row["outcome"] for row in gate.ledger()} == {"read", "rolled_back"}
        assert '"active"' not in gate.output("agent", "list", "--json")
    else:
        assert not gate.state_dir.exists()


def test_a_missing_privilege_is_named(shop, tmp_path):
    shop.run("REVOKE UPDATE ON orders FROM shop")
    code, found = examined(Gate(tmp_path, POLICY, shop.url), "--agent", "updater")
    assert code == 1
    assert "UPDATE on public.orders" in found["role", ""]["detail"]
    assert found["write", "updater"]["status"] == "failed"
    assert "sqlgate grants" in found["write", "updater"]["fix"]


@pytest.mark.parametrize(("undo", "status"), [("{}", "warning"), ("{ required = true }", "failed")])
def test_a_login_role_that_cannot_read_changed_rows_is_given_the_grant(shop, tmp_path, undo, status):
    login, role = f"login_{shop.name}", f"agent_{shop.name}"
    shop.run(
        f"""CREATE SCHEMA side; CREATE TABLE side.copies (n int); CREATE TABLE jots (n int, body text);
        CREATE TABLE parts (n int) PARTITION BY LIST (n); CREATE TABLE part PARTITION OF parts DEFAULT;
        CREATE TABLE unkept (n int); CREATE ROLE {role};
        CREATE ROLE {login} LOGIN NOINHERIT PASSWORD '{shop.server.password}' IN ROLE {role};
        GRANT USAGE ON SCHEMA side TO {role}; GRANT ALL ON jots, parts, part, unkept, side.copies, orders TO {role};
        GRANT SELECT (n) ON jots TO {login}""",
        admin=True,
    )
    policy = f"""[agents.a]
        database_role = "{role}"
        tables = {{ jots = ["insert"], parts = ["insert"], orders = ["select"] }}
        side_effects = {{ "side.copies" = ["insert"] }}
        undo = {undo}
        [agents.b]
        database_role = "{role}"
        tables.unkept = ["insert"]
        undo.keep = "off"
        """
    gate = Gate(tmp_path, policy, shop.server.url(login, shop.name))
    finding = examined(gate, "--agent", "b")[1]["rows", ""]
    assert finding["status"] == status
    assert "may not read public.jots, public.parts, side.copies, so" in finding["detail"]
    shop.run(finding["fix"].partition(": ")[2], admin=True)
    code, found = examined(gate, "--agent", "b")
    assert (code, ("rows", "") in found) == (0, False), found


def test_a_wrong_password_fails_and_a_broken_policy_cannot_run(shop, tmp_path):
    gate = Gate(tmp_path, POLICY, shop.url.replace(shop.server.password, "wrong-secret"))
    done = gate.cli("doctor")
    assert (done.returncode, done.stdout.split()[:2]) == (1, ["failed", "upstream:"])
    assert "Correct the password" in done.stdout
    assert "wrong-secret" not in done.stdout
    gate.rewrite_policy("[agents")
    assert gate.cli("doctor").returncode == 2
