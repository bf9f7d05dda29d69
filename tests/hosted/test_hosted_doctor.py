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


def test_row_security_on_the_login_role_is_named_and_the_fix_makes_undo_work(shop, start_gate):
    login, role = f"login_{shop.name}", f"agent_{shop.name}"
    shop.run(
        f"""CREATE TABLE jots (n int PRIMARY KEY, body text); INSERT INTO jots VALUES (1, 'a'), (2, 'a');
        ALTER TABLE jots ENABLE ROW LEVEL SECURITY; CREATE POLICY everything ON jots USING (true); CREATE ROLE {role};
        CREATE ROLE {login} LOGIN PASSWORD '{shop.server.password}' IN ROLE {role};
        GRANT ALL ON jots TO {role}, shop""",
        admin=True,
    )
    policy = f'[agents.a]\ndatabase_role = "{role}"\ntables.jots = ["select", "update"]'
    gate = start_gate(policy, upstream=shop.server.url(login, shop.name))

    def change_and_undo(n):
        with gate.connect("a") as agent:
            agent.execute(f"UPDATE jots SET body = 'b' WHERE n = {n}")
        gate.restart()
        return gate.result("undo", gate.ledger("--outcome", "committed")[-1]["id"], "--commit")

    assert "row security applies" in change_and_undo(1).output
    code, found = examined(gate)
    assert (code, found["rows", ""]["status"]) == (0, "warning")
    assert f'row security applies to "{login}" on public.jots, so' in found["rows", ""]["detail"]
    assert found["rows", ""]["fix"].startswith("As a superuser")
    shop.run(found["rows", ""]["fix"].partition(": ")[2], admin=True)
    assert ("rows", "") not in examined(gate)[1]
    assert change_and_undo(2).exit_code == 0
    assert shop.rows("SELECT body FROM jots ORDER BY n") == [("b",), ("a",)]


def test_row_security_binds_an_owner_only_if_forced(shop, tmp_path):
    gate = Gate(tmp_path, '[agents.a]\ntables.orders = ["select", "update"]\nundo.required = true', shop.url)
    shop.run("ALTER TABLE orders ENABLE ROW LEVEL SECURITY")
    assert ("rows", "") not in examined(gate)[1]
    shop.run("ALTER TABLE orders FORCE ROW LEVEL SECURITY")
    code, found = examined(gate)
    assert (code, found["rows", ""]["status"]) == (1, "failed")
    assert found["rows", ""]["fix"].startswith("First give every agent a `database_role`")


def test_a_wrong_password_fails_and_a_broken_policy_cannot_run(shop, tmp_path):
    gate = Gate(tmp_path, POLICY, shop.url.replace(shop.server.password, "wrong-secret"))
    done = gate.cli("doctor")
    assert (done.returncode, done.stdout.split()[:2]) == (1, ["failed", "upstream:"])
    assert "Correct the password" in done.stdout
    assert "wrong-secret" not in done.stdout
    gate.rewrite_policy("[agents")
    assert gate.cli("doctor").returncode == 2
