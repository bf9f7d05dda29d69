"""A decision covers what the statements meant, and a held read stays held."""

import pytest
from support.trust_desk import DENIED, HELD, both_protocols, sqlstate

BY_DATE = "DELETE FROM tickets WHERE id BETWEEN 20 * extract(month FROM date '01/02/2024') AND 19 + 20 * extract(month FROM date '01/02/2024')"  # noqa: E501
BY_TENANT = "DELETE FROM tickets WHERE id / 20 = current_setting('app.tenant')::int"
READ = "SELECT id FROM tickets WHERE id = 1"


@pytest.mark.parametrize(
    "script",
    [
        "SET datestyle = DMY; {}",
        "BEGIN; SET LOCAL datestyle = DMY; {}; SET LOCAL datestyle = MDY; COMMIT",
        "SELECT set_config('DateStyle', 'DMY', false); {}",
    ],
)
def test_an_approval_does_not_cover_other_settings(new_agent, count, script):
    desk, agent = new_agent("review.delete = 100")
    assert sqlstate(agent, BY_DATE) == HELD
    desk.approve()
    assert sqlstate(desk.connect(), script.format(BY_DATE)) == HELD
    assert sqlstate(desk.connect(options="-c datestyle=DMY"), BY_DATE) == HELD
    assert "DateStyle = ISO, DMY" in desk.run("review", "show", desk.request()["id"])
    assert sqlstate(desk.connect(options="-c extra_float_digits=3", application_name="other"), BY_DATE) is None
    assert (count("tickets"), count("tickets WHERE id = 20")) == (280, 0)


def test_nor_a_statement_that_was_prepared_under_them(new_agent):
    desk, agent = new_agent("review.delete = 100")
    agent.execute(f"PREPARE p AS {BY_DATE}")
    assert sqlstate(agent, "EXECUTE p") == HELD
    desk.approve()
    other = desk.connect()
    other.execute(f"SET datestyle = DMY; PREPARE p AS {BY_DATE}; RESET datestyle")
    assert (sqlstate(other, "EXECUTE p"), sqlstate(agent, "EXECUTE p")) == (HELD, None)


@pytest.mark.parametrize("way", ["set", "function", "parameter", "startup"])
def test_nor_another_value_of_a_setting_that_the_policy_lists(new_agent, way):
    desk, _ = new_agent('review.delete = 100\nsettings = ["app.*"]')

    def as_tenant(number):
        agent = desk.connect(options=f"-c app.tenant={number}" * (way == "startup"))
        if way == "parameter":
            agent.execute("SELECT set_config(%s, %s, false)", ["App.Tenant", str(number)])
        elif way != "startup":
            agent.execute(
                f"SET app.tenant = {number}" if way == "set" else f"SELECT set_config('app.tenant', '{number}', false)"
            )
        return sqlstate(agent, BY_TENANT)

    assert as_tenant(1) == HELD
    desk.approve()
    assert (as_tenant(2), as_tenant(1)) == (HELD, None)


@both_protocols
@pytest.mark.parametrize(("decision", "outcome"), [(None, HELD), ("reject", DENIED), ("approve", None)])
def test_a_held_read_needs_its_answer_after_its_score_has_fallen(new_agent, gate, clock, binary, decision, outcome):
    desk, agent = new_agent("review.risk = 0.01")
    assert sqlstate(agent, READ, binary=binary) is None
    assert sqlstate(agent, "TABLE no_such_table") == DENIED
    assert sqlstate(agent, READ, binary=binary) == HELD
    if decision:
        desk.run("review", decision, desk.request()["id"])
    clock.set(clock.now() + 700)
    gate.restart()
    agent = desk.connect()
    assert sqlstate(agent, READ.replace("1", "2"), binary=binary) is None
    assert sqlstate(agent, READ.lower().replace("tickets", "public.tickets"), binary=binary) == outcome
    assert bool(desk.events("grant_spent")) == (decision == "approve")
