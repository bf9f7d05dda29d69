import re
import time

import psycopg
import pyotp
import pytest
from support.trust_desk import DENIED, FILL, HELD, OVER_LIMIT, all_at_once, both_protocols, refusal, sqlstate
from support.waiting import eventually

REVIEWED = "review = { insert = 100, update = 100, delete = 100 }"
WITH_TOTP = "review = { insert = 100, delete = 100, totp = true }"
PURGE = "DELETE FROM tickets WHERE id <= 20"


@both_protocols
def test_held_then_approved_then_spent(new_agent, count, binary):
    desk, agent = new_agent(REVIEWED)
    held = refusal(agent, FILL, binary=binary)
    assert (held.sqlstate, count("scratch")) == (HELD, 0)
    assert desk.request()["id"] in str(held)
    request = desk.approve()
    assert agent.execute(FILL, binary=binary).rowcount == 20
    assert (sqlstate(agent, FILL, binary=binary), count("scratch")) == (HELD, 20)
    assert [(row["outcome"], row["grant"]) for row in desk.statements()] == [
        ("held", ""),
        ("committed", request),
        ("held", ""),
    ]
    [approval] = desk.action("review approve")
    assert (approval["request"], approval["approver"]) == (request, approval["os_user"])
    assert [row["status"] for row in desk.requests("--all")] == ["spent", "pending"]


def test_review_has_bounds(new_agent):
    desk, agent = new_agent(REVIEWED)
    sql = "INSERT INTO scratch SELECT generate_series(1, %s::int)"
    assert [sqlstate(agent, sql, [n]) for n in (10, 11, 100, 101)] == [None, HELD, HELD, OVER_LIMIT]
    assert sqlstate(agent, "DELETE FROM secrets") == DENIED
    assert len(desk.requests()) == 2


def test_the_reviewer_sees_cascades_parameters_and_the_reason(new_agent):
    desk, agent = new_agent(REVIEWED)
    agent.execute("SET sqlgate.reason = 'asked to \x1b[2J forget'")
    assert sqlstate(agent, f"/* {'x' * 30_000} */ DELETE FROM customers WHERE id <= %s", [2]) == HELD
    request = desk.request()
    assert request["delta"] == {
        "public.customers": {"delete": 2},
        "public.orders": {"delete": 8},
        "public.order_items": {"delete": 24},
    }
    shown = desk.run("review", "show", request["id"])
    for part in (
        "DELETE FROM customers WHERE id <= $1",
        "'2'",
        "delete 24 in public.order_items",
        "\\x1b[2J forget",
    ):
        assert part in shown
    assert request["id"] in desk.run("review", "list")


def test_an_approval_is_bound_to_agent_text_and_parameters(new_agent, count):
    (desk, agent), (_, other) = new_agent(REVIEWED), new_agent(REVIEWED)
    sql = "UPDATE tickets SET body = %s WHERE id <= 20"
    assert sqlstate(agent, sql + " /* trace='1' */", ["asked"]) == HELD
    desk.approve()
    assert sqlstate(other, sql, ["asked"]) == HELD
    assert sqlstate(agent, sql, ["sneaked"]) == HELD
    assert sqlstate(agent, sql.replace("<= 20", "> 280"), ["asked"]) == HELD
    assert sqlstate(agent, sql + " /* trace='2' */", ["asked"]) is None
    assert count("tickets WHERE body <> 'text'") == 20


def test_an_approval_is_bound_to_the_tables_that_the_text_named(new_agent, owner):
    owner.execute("CREATE TABLE twin (id int); CREATE SCHEMA other; CREATE TABLE other.twin (id int)")
    desk, agent = new_agent('review.risk = 0.5\ntables."*.twin" = ["drop", "select"]')
    assert sqlstate(agent, "DROP TABLE twin") == HELD
    desk.approve()
    agent.execute("SET search_path = other")
    assert sqlstate(agent, "DROP TABLE twin") == HELD
    agent.execute("RESET search_path")
    assert sqlstate(agent, "DROP TABLE twin") is None


def test_an_approval_is_bound_to_what_a_copy_sent(new_agent, count):
    desk, agent = new_agent(REVIEWED)

    def copy(label):
        with agent.cursor().copy("COPY scratch FROM STDIN") as rows:
            rows.write(f"1\t{label}\n" * 20)

    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        copy("asked")
    desk.approve()
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        copy("sneaked")
    copy("asked")
    assert count("scratch WHERE label = 'asked'") == count("scratch") == 20


def test_a_retry_may_shrink_but_not_grow(new_agent, owner, count):
    desk, agent = new_agent(REVIEWED)
    assert sqlstate(agent, PURGE) == HELD
    first = desk.approve()
    owner.execute("INSERT INTO tickets VALUES (0)")
    grown = refusal(agent, PURGE)
    assert (grown.sqlstate, count("tickets")) == (HELD, 301)
    assert "grown" in str(grown)
    assert desk.approve() != first
    owner.execute("DELETE FROM tickets WHERE id < 3")
    assert agent.execute(PURGE).rowcount == 18


def test_concurrent_retries_spend_an_approval_once(new_agent, count):
    desk, agent = new_agent(REVIEWED)
    connections = [agent, *(desk.connect() for _ in range(5))]
    assert all_at_once(connections, FILL) == [HELD] * 6
    desk.approve()  # the repeats made one request
    assert all_at_once(connections, FILL).count(None) == 1
    assert count("scratch") == 20


def test_requests_and_approvals_expire(new_agent, clock):
    desk, agent = new_agent('review = { insert = 100, expires = "10m" }')
    assert sqlstate(agent, FILL) == HELD
    stale = desk.request()["id"]
    clock.advance(601)
    assert desk.requests() == []
    assert "it is expired" in desk.fails("review", "approve", stale)
    assert sqlstate(agent, FILL) == HELD
    desk.approve()
    clock.advance(601)
    assert sqlstate(agent, FILL) == HELD


def test_a_rejection_stands(new_agent):
    desk, agent = new_agent(REVIEWED)
    assert sqlstate(agent, FILL) == HELD
    request = desk.request()["id"]
    desk.run("review", "reject", request, "--approver", "kim")
    assert (sqlstate(agent, FILL), desk.requests()) == (DENIED, [])
    assert "rejected (decided by kim)" in desk.fails("review", "approve", request)
    assert desk.action("review reject")[0]["approver"] == "kim"
    for unknown in ("nothing", "", "\udcff"):
        assert "there is no request" in desk.fails("review", "show", unknown)


def test_a_rejections_reason_reaches_the_agent_as_one_line(new_agent):
    desk, agent = new_agent(REVIEWED)
    assert sqlstate(agent, FILL) == HELD
    request = desk.request()["id"]
    assert "at most 500" in desk.fails("review", "reject", request, "--reason", "x" * 501)
    desk.run("review", "reject", request, "--reason", "use\x1b[2J the\n<b>café</b>\0\udcff table")
    reason = "use [2J the <b>café</b> table"
    assert f"rejected request {request}: {reason}" in refusal(agent, FILL.lower() + ";").diag.message_primary
    assert reason in desk.run("review", "show", request)
    assert desk.action("review reject")[0]["reason"] == reason


def test_the_queue_is_bounded(new_agent):
    desk, agent = new_agent(REVIEWED)
    found = [sqlstate(agent, f"INSERT INTO scratch SELECT {n} FROM generate_series(1, 11)") for n in range(101)]
    assert found == [HELD] * 100 + [OVER_LIMIT]
    assert len(desk.requests()) == 100


@both_protocols
def test_a_transaction_is_held_whole_at_commit(new_agent, owner, count, binary):
    desk, agent = new_agent('review = { insert = 100, delete = 100, wait = "1m" }')

    def work():
        for sql in (
            "BEGIN",
            FILL,
            "SAVEPOINT s",
            "DELETE FROM tickets WHERE id = 99",
            "ROLLBACK TO s",
            PURGE,
        ):
            agent.execute(sql, binary=binary)
        return sqlstate(agent, "COMMIT", binary=binary)

    assert work() == HELD
    assert agent.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
    with owner.transaction():
        owner.execute("LOCK tickets, scratch NOWAIT")
    assert [statement["sql"] for statement in desk.request()["statements"]] == [FILL, PURGE]
    desk.approve()
    assert work() is None
    assert (count("scratch"), count("tickets")) == (20, 280)


def enrolled(desk, name):
    return pyotp.parse_uri(desk.run("review", "enroll", name))


def test_a_critical_change_needs_a_fresh_code(new_agent, clock, count):
    desk, agent = new_agent(WITH_TOTP)
    assert sqlstate(agent, FILL) == HELD
    desk.approve()  # an insert is not critical
    assert sqlstate(agent, PURGE) == HELD
    approve = ("review", "approve", desk.request()["id"], "--approver", "ana")
    assert "ana is not enrolled" in desk.fails(*approve)
    ana, bo = enrolled(desk, "ana"), enrolled(desk, "bo")
    assert "needs ana's TOTP code" in desk.fails(*approve)
    for wrong in (bo.at(time.time()), ana.at(time.time() - 120), "né"):
        assert "not ana's current" in desk.fails(*approve, "--code", wrong)
    desk.run(*approve, "--code", code := ana.at(time.time()))
    assert sqlstate(agent, PURGE) is None
    assert [facts["totp"] for facts in desk.action("review approve")] == [False, True]
    assert len(desk.action("review code refused")) == 5

    assert sqlstate(agent, "SELECT purge_tickets(40)") == HELD  # it deletes, though it does not say so
    approve = ("review", "approve", desk.request()["id"], "--approver", "ana", "--code")
    assert "has been used" in desk.fails(*approve, code)
    clock.advance(30)
    desk.run(*approve, ana.at(time.time()))
    assert (sqlstate(agent, "SELECT purge_tickets(40)"), count("tickets")) == (None, 260)
    assert ana.secret not in desk.run("ledger", "show", "--events", "--json")


def set_totp(desk, value):
    """Returns once the gate has the new policy."""
    gate, old = desk.gate, f'[agents.{desk.name}]\nroles = ["writer"]\nreview.totp = '
    loads = gate.log.count("loaded policy")
    gate.rewrite_policy(re.sub(re.escape(old) + r"\w+", old + value, gate.config.read_text()))
    eventually(lambda: gate.log.count("loaded policy") > loads)


def test_the_current_policy_says_whether_a_code_is_needed(new_agent):
    desk, agent = new_agent("review.totp = false\nreview.delete = 100")
    assert sqlstate(agent, PURGE) == HELD
    set_totp(desk, "true")
    assert desk.request()["needs_totp"]
    assert "needs a TOTP code" in desk.fails("review", "approve", desk.request()["id"])
    set_totp(desk, "false")
    desk.approve()
    set_totp(desk, "true")
    assert "approved without the code" in str(refusal(agent, PURGE))
    set_totp(desk, "false")
    desk.approve()
    assert sqlstate(agent, PURGE) is None


def test_guessing_locks_an_approver_out(new_agent, clock):
    desk, agent = new_agent(WITH_TOTP)
    assert sqlstate(agent, PURGE) == HELD
    cy, approve = (
        enrolled(desk, "cy"),
        ("review", "approve", desk.request()["id"], "--approver", "cy", "--code"),
    )
    for _ in range(5):
        desk.fails(*approve, "0")
    assert "too many wrong codes" in desk.fails(*approve, cy.at(time.time()))
    clock.advance(301)
    desk.run(*approve, cy.at(time.time()))
    desk.run("review", "unenroll", "cy")
    assert "not enrolled" in desk.fails("review", "unenroll", "cy")
