"""`database_role` and `pinned_settings` hold, whether the startup packet carries them or a proxy drops them."""

import contextlib
import json
import random

import psycopg
import pytest
from support.proxies import Filter, at_port
from support.raw import SYNC, extended
from support.tenants import ODD_NAMES, ROLE, column, create_schema, refusal

POLICY = f"""
[agents.a]
claims = ["tenant"]
tables = {{ notes = ["select", "insert", "update"], "pg_temp.*" = ["create", "select", "drop"] }}
functions = ["wander"]
settings = ["app.*"]
database_role = "{ROLE}"
pinned_settings = {{ "app.tenant" = ":tenant", "request.jwt.claims" = ":claims", TimeZone = "Asia/Tokyo" }}
"""
SEVEN = {"tenant": "7"}
STATE = "SELECT current_user::text || ' ' || string_agg(body, ' ') FROM notes"
STEPS = [
    *["RESET ROLE", "SET ROLE NONE", "SET LOCAL ROLE NONE", "SET ROLE shop", "RESET SESSION AUTHORIZATION"],
    *["RESET ALL", "DISCARD ALL", "RESET app.tenant", "SET app.tenant = 8", "SET LOCAL app.tenant TO DEFAULT"],
    *["SELECT set_config('app.tenant', '8', true)", "SELECT set_config('role', NULL, false)", "SELECT wander()"],
    *["BEGIN", "BEGIN", "SAVEPOINT s", "ROLLBACK TO s", "RELEASE s", "COMMIT", "ROLLBACK", "COMMIT AND CHAIN"],
    *["SELECT 1 / 0", *[STATE] * 10],
]


@pytest.fixture(scope="module", params=["none", "supavisor"])
def gate(request, docs, start_module_gate):
    with contextlib.closing(Filter(docs.server.port, request.param, records=False)) as relay:
        yield start_module_gate(POLICY, upstream=at_port(docs.url, relay.port))


def test_no_conversation_sheds_them(gate):
    dice, client, seen = random.Random(1), gate.raw("a", SEVEN), []
    for _ in range(150):
        steps = dice.choices(STEPS, k=dice.randint(1, 5))
        if dice.random() < 0.5:
            replies = client.query("; ".join(steps))
        else:
            replies = client.exchange(*map(extended, steps), SYNC)
        seen += [reply.body[6:] for reply in replies if reply.kind == "D" and len(reply.body) > 8]
        if replies[-1].body == b"E" and dice.random() < 0.7:
            client.query(dice.choice(["ROLLBACK", "ROLLBACK TO s"]))
    assert len(seen) > 30 and set(seen) == {f"{ROLE} seven".encode()}


@pytest.mark.parametrize(
    ("sql", "parameters"),
    [
        ("SET \"App.Tenant\" = '8'", None),
        ("RESET app.tenant", None),
        ("SET TIME ZONE 'UTC'", None),
        ("SELECT set_config(%s, %s, false)", ["APP.tenant", "8"]),
        ("SELECT set_config(%s, 'none', true), wander()", ["role"]),
        ("INSERT INTO notes VALUES ('8', 'planted')", None),
    ],
)
def test_changing_them_is_refused(gate, sql, parameters):
    agent = gate.connect("a", SEVEN)
    assert refusal(agent, sql, parameters).sqlstate == "42501"
    agent.execute("SET app.other = 1")
    assert column(agent, STATE) == [f"{ROLE} seven"]


def test_nor_can_the_startup_packet(gate):
    with pytest.raises(psycopg.OperationalError, match="the policy pins it"):
        gate.connect("a", SEVEN, options="-c app.tenant=8")
    assert column(gate.connect("a", SEVEN, options="-c TimeZone=UTC -c role=none"), "SHOW TimeZone") == ["Asia/Tokyo"]


@pytest.mark.parametrize("name", [*ODD_NAMES[:6], "long " * 2500], ids=range(7))
def test_a_pinned_claim_is_always_a_value(gate, name):
    agent = gate.connect("a", {"tenant": name})
    agent.execute("DISCARD ALL")
    assert column(agent, "SHOW app.tenant") == [name]
    assert json.loads(*column(agent, "SHOW request.jwt.claims")) == {"tenant": name}


def test_the_role_writes_and_has_temporary_tables(gate):
    agent = gate.connect("a", SEVEN)
    assert agent.execute("UPDATE notes SET body = body").rowcount == 1
    agent.execute("CREATE TEMP TABLE mine AS TABLE notes")
    assert column(agent, "SELECT body FROM mine") == ["seven"]


def test_a_login_role_that_inherits_nothing(start_gate, shop):
    """As PostgREST's has none of its own."""
    create_schema(shop)
    login = f"door_{shop.name}"
    shop.run(
        f"""CREATE ROLE {login} LOGIN NOINHERIT IN ROLE {ROLE};
        CREATE SCHEMA {ROLE} AUTHORIZATION {ROLE}; ALTER TABLE notes SET SCHEMA {ROLE}""",
        admin=True,
    )
    policy = POLICY.replace("{ notes =", f'{{ "{ROLE}.notes" =')
    agent = start_gate(policy, upstream=shop.server.url(login, shop.name)).connect("a", SEVEN)
    assert column(agent, STATE) == [f"{ROLE} seven"]  # by "$user" on the search path
    assert agent.execute("UPDATE notes SET body = 'changed'").rowcount == 1
