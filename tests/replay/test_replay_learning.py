"""`threshold suggest`, `budget suggest`, `policy suggest` and `policy check`."""

import subprocess
import tomllib

from support.replay_traffic import attempt, lines, run

POLICY = """
[agents.clerk]
functions = ["order_total", "purge_*"]
thresholds = { delete = 50 }  # stays
[agents.clerk.tables]
"public.*" = ["select", "insert", "update", "delete", "create"]
refunds = ["select", "insert"]  # so does this

[agents.idle]
tables = { tickets = ["select"] }
"""


def test_limits_follow_the_traffic(start_gate):
    gate = start_gate(POLICY)
    clerk = gate.connect("clerk")
    for n in range(1, 11):
        clerk.execute("DELETE FROM tickets WHERE id IN (SELECT id FROM tickets LIMIT %s)", [n])
    attempt(clerk, "DELETE FROM tickets")
    clerk.execute("BEGIN; DECLARE c CURSOR FOR SELECT id FROM orders; FETCH 40 c; FETCH 40 c; END")

    def suggested(*command):
        return {row["operation"]: row for row in lines(run(gate, *command, "--json"))}

    found = suggested("threshold", "suggest")
    assert found.keys() == {"delete", "select", "bytes"}
    assert [found["delete"][key] for key in ("samples", "median", "most", "limit", "suggested")] == [
        10,
        5,
        10,
        50,
        15,
    ]
    assert found["select"]["most"] == 80
    median = suggested("threshold", "suggest", "clerk", "--percentile", 50)["delete"]
    assert (median["suggested"], median["over"]) == (8, 2)
    assert suggested("budget", "suggest")["delete"]["most"] == 55
    assert "SUGGESTED" in gate.output("budget", "suggest")
    assert gate.config.read_text() == POLICY


def test_the_suggested_policy_is_the_smallest_and_changes_no_outcome(start_gate):
    gate = start_gate(POLICY)
    clerk = gate.connect("clerk")
    for sql in (
        "SELECT name, order_total(1) FROM customers",
        "DELETE FROM orders WHERE id = 1",
        "INSERT INTO refunds VALUES (2, 1)",
        "CREATE TABLE notes (id int)",
        "TRUNCATE tickets",
    ):
        attempt(clerk, sql)
    gate.stop()
    diff = gate.output("policy", "suggest")
    assert "1 x clerk, rule table: TRUNCATE tickets" in diff
    subprocess.run(["git", "apply"], input=diff, text=True, cwd=gate.folder, check=True)
    text = gate.config.read_text()
    assert "# stays" in text and "# so does this" in text
    assert tomllib.loads(text)["agents"] == {
        "clerk": {
            "functions": ["order_total"],
            "thresholds": {"delete": 50},
            "side_effects": {"audit_log": ["insert"], "order_items": ["delete"]},
            "tables": {
                "customers": ["select"],
                "orders": ["select", "delete"],
                "refunds": ["insert"],
                "notes": ["create"],
            },
        },
        "idle": {"tables": {"tickets": ["select"]}},
    }
    assert gate.output("replay", "--policy", gate.config) == ""
    assert "+++" not in gate.output("policy", "suggest")


def test_check_compares_a_file_with_the_schema(start_gate):
    gate = start_gate(POLICY.replace("refunds =", "# refunds ="))
    assert "fits the schema" in gate.output("policy", "check")
    draft = gate.folder / "draft.toml"
    for text, word in (
        ('tables = { tikets = ["select"] }', "tikets"),
        ('tables = { customers = ["select"] }\nmasks = { "customers.sn" = "null" }', "sn"),
        ("treshold = 1", "thresholds"),
    ):
        draft.write_text(f"[agents.a]\n{text}")
        result = run(gate, "policy", "check", draft, "--json")
        assert result.exit_code == 1 and word in lines(result)[0]["problem"]
    assert run(gate, "policy", "check", "missing.toml").exit_code == 2
