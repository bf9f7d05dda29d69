"""Small reads and writes cannot add up to a breach, across connections, restarts and crashes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import raw
from support.gate_talk import OVER_LIMIT, errors, play, rows
from support.waiting import eventually

BUDGETS = {
    "deleter": "delete = 25",
    "undoer": "delete = 10",
    "racer": "delete = 25",
    "pager": "select = 100",
    "scraper": 'bytes = "10kB"',
    "tabled": "tables.events.select = 10",
    "patient": 'window = "1s", select = 5',
}
POLICY = "".join(
    f'[agents.{name}]\ntables = {{ tickets = ["select", "delete"], events = ["select"] }}\nbudgets = {{ {budget} }}\n'
    for name, budget in BUDGETS.items()
)


def delete(count):
    return f"DELETE FROM tickets WHERE id IN (SELECT id FROM tickets LIMIT {count})"


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate(POLICY)


def outcome(gate, agent, case):
    with gate.raw(agent) as client:
        return raw.sqlstates(play(client, case))


def test_writes_add_up_across_connections_and_restarts(gate):
    assert outcome(gate, "deleter", delete(10)) == []
    gate.restart()
    assert outcome(gate, "deleter", delete(10)) == []
    gate.kill()
    gate.start()
    assert outcome(gate, "deleter", delete(6)) == [OVER_LIMIT]
    assert outcome(gate, "deleter", delete(5)) == []
    assert outcome(gate, "deleter", delete(1)) == [OVER_LIMIT]
    assert outcome(gate, "deleter", "SELECT id FROM tickets") == []


def test_what_was_rolled_back_costs_nothing(gate):
    for case in (
        "BEGIN | {} | ROLLBACK",
        "BEGIN | SAVEPOINT s | {} | ROLLBACK TO s | COMMIT",
        "BEGIN | {}",
        "{}",
    ):
        assert outcome(gate, "undoer", case.format(delete(10))) == []
    assert outcome(gate, "undoer", delete(1)) == [OVER_LIMIT]


def test_transactions_that_commit_together_cannot_overspend(gate, module_shop):
    clients = [gate.raw("racer") for _ in range(6)]
    for index, client in enumerate(clients):
        assert errors(play(client, f"BEGIN | DELETE FROM tickets WHERE (id - 201) / 10 = {index + 1}")) == []
    with ThreadPoolExecutor(len(clients)) as pool:
        found = sorted(pool.map(lambda client: raw.sqlstates(client.query("COMMIT")), clients))
    assert found == [[]] * 2 + [[OVER_LIMIT]] * 4
    assert module_shop.value("SELECT count(*) FROM tickets WHERE id > 210") == 70


def test_reads_add_up_and_survive_a_crash(gate):
    assert outcome(gate, "pager", "SELECT id FROM tickets LIMIT 30 | COPY (TABLE events LIMIT 30) TO STDOUT") == []
    gate.kill()
    gate.start()
    with gate.raw("pager") as client:
        seen = len(rows(play(client, " | ".join(["SELECT id FROM tickets LIMIT 1"] * 50))))
        assert 39 <= seen <= 40  # a crash may waste a hundredth of the budget
        assert errors(play(client, "SELECT 1 | SELECT relname FROM pg_class")) == []


def test_bytes_add_up(gate):
    found = [outcome(gate, "scraper", "SELECT repeat('x', 3000) FROM tickets LIMIT 1") for _ in range(4)]
    assert found == [[], [], [], [OVER_LIMIT]]


def test_a_tables_budget_covers_its_partitions_and_nothing_else(gate):
    assert outcome(gate, "tabled", "TABLE events LIMIT 5 | TABLE events_2025 LIMIT 5 | TABLE tickets") == []
    assert outcome(gate, "tabled", "TABLE events_2026 LIMIT 1") == [OVER_LIMIT]


def test_spending_expires_with_the_window(gate):
    with gate.raw("patient") as client:
        eventually(lambda: errors(client.query("TABLE events LIMIT 5")))
        eventually(lambda: not errors(client.query("TABLE events LIMIT 5")))
