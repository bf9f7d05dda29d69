"""Budgets bound what an agent does on its own, and say when it may go on."""

import re

import pytest
from support.trust_desk import FILL, HELD, OVER_LIMIT, refusal, sqlstate


def insert(rows):
    return f"INSERT INTO scratch SELECT generate_series(1, {rows})"


def spent(desk, operation):
    return [row["spent"] for row in desk.listed("budget", "list") if row["operation"] == operation]


def wait_of(error):
    return int(re.search(r"try again in (\d+)s", error.diag.message_primary)[1])


def test_an_approved_change_is_neither_refused_nor_charged(new_agent, count):
    desk, agent = new_agent("review.insert = 100\nbudgets = { insert = 15, tables.scratch.insert = 12 }")
    assert sqlstate(agent, FILL) == HELD
    desk.approve()
    assert [sqlstate(agent, sql) for sql in (FILL, insert(10), insert(3), FILL)] == [None, None, OVER_LIMIT, HELD]
    assert (count("scratch"), spent(desk, "insert")) == (30, [10, 10])


def test_a_spent_budget_does_not_stop_a_transaction_on_its_way_to_review(new_agent, count):
    desk, agent = new_agent("review.insert = 100\nbudgets.insert = 5")

    def work(batches):
        for sql in ("BEGIN", *[insert(8)] * batches):
            agent.execute(sql)
        return sqlstate(agent, "COMMIT")

    assert [work(1), work(3), count("scratch")] == [OVER_LIMIT, HELD, 0]
    desk.approve()
    assert [work(3), work(1), count("scratch")] == [None, OVER_LIMIT, 24]


def test_without_review_a_budget_stops_a_transaction_at_once(new_agent):
    _, agent = new_agent("budgets.insert = 5")
    agent.execute("BEGIN")
    assert sqlstate(agent, insert(8)) == OVER_LIMIT


def test_an_approved_change_that_shrank_below_its_threshold(new_agent, owner):
    desk, agent = new_agent("review.delete = 100\nbudgets.delete = 5")
    assert sqlstate(agent, purge := "DELETE FROM tickets WHERE id <= 12") == HELD
    owner.execute("DELETE FROM tickets WHERE id <= 4")
    assert sqlstate(agent, purge) == OVER_LIMIT
    desk.approve()
    assert agent.execute(purge).rowcount == 8


def test_a_change_that_was_approved_for_its_risk(new_agent):
    desk, agent = new_agent("review.risk = 0.3\nbudgets.delete = 2")
    assert sqlstate(agent, purge := "DELETE FROM tickets WHERE id <= 5") == HELD
    desk.approve()
    assert agent.execute(purge).rowcount == 5


@pytest.mark.parametrize("rows", [8, 20], ids=["under the threshold", "over it"])
def test_a_token_covers_the_budget_once(new_agent, rows):
    desk, agent = new_agent("budgets.insert = 5")
    agent.execute(f"SET sqlgate.token = '{desk.mint('insert', 'scratch', 20)}'")
    found = [sqlstate(agent, insert(n)) for n in (2, 21, rows, rows, 3)]
    assert (found, spent(desk, "insert")) == ([None, OVER_LIMIT, None, OVER_LIMIT, None], [5])


def test_what_a_token_does_not_cover_is_charged(new_agent):
    desk, agent = new_agent("budgets.update = 5")
    agent.execute(f"SET sqlgate.token = '{desk.mint('insert', 'scratch', 20)}'")
    both = FILL + "; UPDATE tickets SET body = 'x' WHERE id <= {}"
    assert [sqlstate(agent, both.format(n)) for n in (6, 4)] == [OVER_LIMIT, None]
    assert (spent(desk, "insert"), spent(desk, "update")) == ([0], [4])


def test_the_time_to_retry_is_when_every_budget_has_room(new_agent, clock):
    _, agent = new_agent("budgets = { insert = 10, update = 10 }")
    update = "UPDATE tickets SET body = 'x' WHERE id <= 6"
    for sql in (insert(6), update, insert(1)):
        agent.execute(sql)
        clock.advance(600)
    both = f"WITH made AS ({insert(6)}) {update}"
    wait = wait_of(refusal(agent, both))
    clock.advance(wait - 60)
    assert wait_of(refusal(agent, both)) <= 60
    clock.advance(60)
    assert sqlstate(agent, both) is None


@pytest.mark.parametrize("rules", ["budgets.select = 30", 'rate = { statements = 1, window = "1h" }'])
def test_a_read_passes_at_the_time_given(new_agent, clock, rules):
    _, agent = new_agent(rules)
    agent.execute(read := "SELECT id FROM tickets LIMIT 20")
    clock.advance(wait_of(refusal(agent, read)))
    assert sqlstate(agent, read) is None


@pytest.mark.parametrize("sql", [insert(6), "SELECT id FROM tickets LIMIT 6"])
def test_no_wait_helps_what_is_over_the_whole_budget(new_agent, sql):
    _, agent = new_agent("budgets = { insert = 5, select = 5 }")
    message = refusal(agent, sql).diag.message_primary
    assert "no wait will help" in message and "try again" not in message


def test_a_reset_gives_exactly_one_new_budget(new_agent):
    desk, agent = new_agent('budgets = { select = 1000, insert = 5 }\nrate = { statements = 10_000, window = "1h" }')
    read = "SELECT id FROM tickets LIMIT 2"
    for sql in (insert(5), *[read] * 10):
        agent.execute(sql)
    desk.run("budget", "reset", desk.name, "select")
    assert [sqlstate(agent, read) for _ in range(510)].count(None) == 500
    assert sqlstate(agent, insert(1)) == OVER_LIMIT
    desk.run("budget", "reset", desk.name)
    assert [sqlstate(agent, sql) for sql in (insert(5), read)] == [None, None]
    assert [len(facts["operations"]) for facts in desk.action("budget reset")] == [1, 5]


@pytest.mark.parametrize("by", ["approval", "token"])
def test_a_truncate_is_counted_past_the_budget(new_agent, owner, count, by):
    desk, agent = new_agent("budgets.delete = 5\n" + "review.delete = 100" * (by == "approval"))
    owner.execute(insert(60))
    if by == "approval":
        assert sqlstate(agent, "TRUNCATE scratch") == HELD
        assert desk.request()["delta"] == {"public.scratch": {"delete": 60}}
        desk.approve()
    else:
        agent.execute(f"SET sqlgate.token = '{desk.mint('delete', 'scratch', 59)}'")
        assert sqlstate(agent, "TRUNCATE scratch") == OVER_LIMIT
        agent.execute(f"SET sqlgate.token = '{desk.mint('delete', 'scratch', 60)}'")
    assert (sqlstate(agent, "TRUNCATE scratch"), count("scratch")) == (None, 0)


@pytest.mark.parametrize("rows", [40, 300], ids=["under the threshold", "over it"])
def test_a_token_for_a_read_covers_the_budget(new_agent, rows):
    desk, agent = new_agent("budgets.select = 30")
    agent.execute(f"SET sqlgate.token = '{desk.mint('select', 'tickets', 300)}'")
    read = "SELECT repeat('x', 20000) FROM tickets LIMIT {}".format
    assert [sqlstate(agent, read(n)) for n in (rows, 30, 1)] == [None, None, OVER_LIMIT]


def test_a_read_that_was_approved_for_its_risk(new_agent):
    desk, agent = new_agent('review.risk = 0.1\nrisk.sensitive = "tickets"\nbudgets.select = 5')
    assert sqlstate(agent, read := "SELECT id FROM tickets LIMIT 20") == HELD
    desk.approve()
    assert [agent.execute(sql).rowcount for sql in (read, "SELECT FROM events LIMIT 5")] == [20, 5]


def test_a_clock_that_jumped_forward_leaves_a_budget_spent_for_one_window(new_agent, gate, clock):
    desk, agent = new_agent("budgets.insert = 5")
    true_time = clock.now()
    clock.advance(10 * 86_400)
    assert sqlstate(agent, insert(5)) is None
    clock.set(true_time)
    assert 3590 < wait_of(refusal(agent, insert(1))) <= 3601
    clock.advance(3602)
    assert [sqlstate(agent, insert(5)), sqlstate(agent, insert(1))] == [None, OVER_LIMIT]
    replayed = gate.cli("replay", "--policy", gate.config, "--agent", desk.name)
    assert "4 statements judged: 0 would differ, 0 cannot" in replayed.stderr
