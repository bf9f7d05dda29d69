"""`replay --policy`."""

import pytest
from support.database import copy_of_shop
from support.gate import gate_starter
from support.replay_traffic import attempt, lines, run

POLICY = """
[agents.clerk]
tables = { tickets = ["select", "update", "delete"], orders = ["select", "delete"], scratch = ["insert"] }
thresholds = { select = 100, delete = 10 }
review = { delete = 20 }
"""


@pytest.fixture(scope="module")
def gate(postgres, tmp_path_factory):
    with copy_of_shop(postgres) as shop, gate_starter(tmp_path_factory, shop) as start:
        gate = start(POLICY)
        clerk = gate.connect("clerk")
        for sql in (
            "SELECT id FROM tickets LIMIT 60",
            "SELECT id FROM tickets LIMIT 61",
            "SELECT id FROM tickets",
            "DELETE FROM tickets WHERE id <= 5",
            "DELETE FROM tickets WHERE id BETWEEN 11 AND 14",
            "DELETE FROM tickets WHERE id > 250",
            "DELETE FROM orders WHERE id = 1",
            "DELETE FROM events",
            *("BEGIN", "INSERT INTO scratch VALUES (1)", "UPDATE tickets SET open = true WHERE id = 20"),
            *("SELECT 2", "COMMIT"),
            "DELETE FROM tickets WHERE id BETWEEN 101 AND 115",
        ):
            attempt(clerk, sql)
        (request,) = lines(run(gate, "review", "list", "--json"))
        gate.output("review", "approve", request["id"])
        clerk.execute("DELETE FROM tickets WHERE id BETWEEN 101 AND 115")
        for operation, rows, sql in (
            ("delete", 30, "DELETE FROM tickets WHERE id BETWEEN 201 AND 230"),
            ("select", 150, "SELECT id FROM tickets LIMIT 150"),
        ):
            mint = f"token mint clerk --operation {operation} --table tickets --rows {rows}"
            clerk.execute(f"SET sqlgate.token = '{gate.output(*mint.split()).strip()}'")
            clerk.execute(sql)
        gate.stop()
    gate.env["SQLGATE_UPSTREAM"] = ""  # the database is gone
    return gate


def changes(gate, text, *options):
    (other := gate.folder / "other.toml").write_text(text)
    result = run(gate, "replay", "--policy", other, "--json", *options)
    assert result.exit_code == bool(result.stdout), result.output
    return [(row["sql"], row["outcome"], row["would"]) for row in lines(result)]


def test_approvals_and_tokens_count_again(gate):
    assert changes(gate, POLICY) == []


def test_a_tighter_threshold(gate):
    assert changes(gate, POLICY.replace("select = 100, delete = 10", "select = 60, delete = 4")) == [
        ("SELECT id FROM tickets LIMIT 61", "read", "rolled_back"),
        ("DELETE FROM tickets WHERE id <= 5", "committed", "held"),
    ]


def test_a_looser_threshold_knows_writes_but_not_reads(gate):
    assert changes(gate, POLICY.replace("select = 100, delete = 10", "select = 200, delete = 50")) == [
        ("SELECT id FROM tickets", "rolled_back", "unknown"),
        ("DELETE FROM tickets WHERE id > 250", "rolled_back", "committed"),
        ("DELETE FROM tickets WHERE id BETWEEN 101 AND 115", "held", "committed"),
    ]


def test_a_denied_write_was_never_measured_and_a_cascade_was(gate):
    wider = POLICY.replace("scratch", 'events = ["delete"], scratch') + 'side_effects = { order_items = ["delete"] }'
    assert changes(gate, wider) == [
        ("DELETE FROM orders WHERE id = 1", "rolled_back", "committed"),
        ("DELETE FROM events", "denied", "unknown"),
    ]


def test_a_denial_takes_its_transaction_along(gate):
    assert sorted(changes(gate, POLICY.replace('"update", ', ""))) == [
        ("COMMIT", "committed", "rolled_back"),
        ("INSERT INTO scratch VALUES (1)", "committed", "rolled_back"),
        ("SELECT 2", "read", "failed"),
        ("UPDATE tickets SET open = true WHERE id = 20", "committed", "denied"),
    ]


def test_budgets_remember_what_came_before_the_window_shown(gate):
    second = next(row for row in gate.ledger() if "11 AND 14" in row["sql"])
    found = changes(gate, POLICY + "budgets = { delete = 8 }", "--since", second["time"], "--text", "11 AND")
    assert found == [(second["sql"], "committed", "rolled_back")]


def test_a_missing_agent_and_the_text_form(gate):
    (other := gate.folder / "other.toml").write_text("[agents.other]")
    result = run(gate, "replay", "--policy", other)
    assert len(result.stdout.splitlines()) == sum(row["outcome"] != "denied" for row in gate.ledger())
    assert 'read -> denied  SELECT 2  [login: agent "clerk" is not in the policy]' in result.stdout


def test_it_names_the_keys_that_it_cannot_replay(gate):
    (other := gate.folder / "other.toml").write_text(POLICY + "max_cost = 1.0")
    assert "agents.clerk.max_cost" in run(gate, "replay", "--policy", other).stderr


def test_a_broken_policy_is_explained(gate):
    (other := gate.folder / "other.toml").write_text("[agents.clerk]\ntabels = {}")
    result = run(gate, "replay", "--policy", other)
    assert result.exit_code == 2 and "line 2" in result.stderr


def test_pruned_details_are_unknown_and_later_traffic_is_still_judged(start_gate, new_shop):
    gate, copy = start_gate(POLICY), new_shop()
    gate.connect("clerk").execute("DELETE FROM tickets WHERE id = 1")
    gate.stop()
    gate.output("ledger", "prune", "--details", "1ms")
    gate.start()
    gate.connect("clerk").execute("DELETE FROM tickets WHERE id = 2")
    assert changes(gate, POLICY) == [("DELETE FROM tickets WHERE id = ?", "committed", "unknown")]
    result = run(gate, "replay", "--against", copy.url, "--commit")
    assert result.exit_code == 1 and "pruned" in result.stdout
    assert copy.rows("SELECT id FROM tickets WHERE id <= 2") == [(1,)]
