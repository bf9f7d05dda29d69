"""The gate's settings and the agent's hold behind every kind of proxy, whatever resets them."""

import contextlib

import psycopg
import pytest
from support import database
from support.gate import Gate
from support.proxies import Filter, at_port, pgbouncer
from support.raw import SYNC, RawClient, extended, sqlstates

from sqlgate.admission.privacy.rules import MASK_KEY
from sqlgate.policy.file import load
from sqlgate.store.store import Store

POLICY = """
[agents.clerk]
tables = { customers = ["select"], mode = ["select"], wiping_quietly = ["select"], notes = ["select", "insert"] }
functions = ["wipe", "wipe_zone"]
masks = { "customers.email" = "hash" }
settings = ["app.*"]
timeouts = { statement = "7s" }

[agents.reader]
tables = { customers = ["select"], mode = ["select"], wiping_quietly = ["select"] }
masks = { "customers.email" = "hash" }
timeouts = { statement = "7s" }
"""
SCHEMA = """
CREATE TABLE notes (n int);
CREATE FUNCTION wipe() RETURNS int LANGUAGE plpgsql AS 'BEGIN RESET ALL; RETURN 1; END';
CREATE FUNCTION wipe_zone() RETURNS int LANGUAGE plpgsql AS 'BEGIN RESET TimeZone; RETURN 1; END';
CREATE FUNCTION wipe_quietly() RETURNS int STABLE LANGUAGE sql AS 'SELECT public.wipe()';
CREATE VIEW wiping_quietly AS SELECT wipe_quietly();
CREATE VIEW mode AS SELECT current_setting('transaction_read_only');
"""
STARTUP = {
    "TimeZone": "Asia/Tokyo",
    "search_path": '"odd, ""name""", public',
    "app.tenant": "it's \\ café",
    "application_name": "my app",
    "lock_timeout": "1234",
}
SHOWN = [*STARTUP, "standard_conforming_strings"]
HASH = "SELECT email FROM public.customers WHERE id = 1"
MODE = "TABLE public.mode"  # the gate answers for itself when it is asked directly
RESETS = [
    "RESET ALL",
    "DISCARD ALL",
    "RESET TimeZone",
    "RESET search_path",
    "RESET app.tenant",
    "RESET standard_conforming_strings",
    "RESET default_transaction_read_only",
    "SET TIME ZONE DEFAULT",
    "SET LOCAL TimeZone TO DEFAULT",
    "SET TimeZone = 'UTC'",  # the server's default, which is no reset
    "SET app.tenant = ''",
    "SELECT set_config('TimeZone', 'UTC', false)",
    "SELECT set_config('TimeZone', NULL, false) IS NULL",
    "SELECT set_config('TimeZone', NULL, true) IS NULL",
    "SELECT set_config('app.tenant', NULL, false) IS NULL",
    "SELECT wipe()",
    "SELECT wipe_zone()",
    "TABLE public.wiping_quietly",
]
# Requests are separated by bars. A plus marks Parse, Bind and Execute with no Sync; a question mark looks.
FRAMES = [
    "{} | ?",
    "{}; SELECT 1 | ?",
    "+{} | +SELECT 1 | ?",
    "+{} | +SELECT 1 / 0 | ?",
    "+{} | +COMMIT | ?",
    "BEGIN | {} | ? | COMMIT | ?",
    "BEGIN | {} | ROLLBACK | ?",
    "BEGIN | {} | COMMIT AND CHAIN | ? | ROLLBACK | ?",
    "BEGIN | SAVEPOINT s | {} | ROLLBACK TO s | ? | COMMIT | ?",
    "BEGIN | {} | SAVEPOINT s | SELECT 1 / 0 | ROLLBACK TO s | ? | COMMIT | ?",
]


@pytest.fixture(scope="module", params=["neon", "supavisor", "pgbouncer"])
def hosted(request, postgres, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        shop = stack.enter_context(database.copy_of_shop(postgres))
        shop.run(SCHEMA + f"ALTER DATABASE {shop.name} SET standard_conforming_strings = off")
        if request.param == "pgbouncer":
            relay = Filter(stack.enter_context(pgbouncer(postgres)))
        else:
            relay = Filter(postgres.port, request.param)
        stack.callback(relay.close)
        gate = Gate(tmp_path_factory.mktemp("gate"), POLICY, at_port(shop.url, relay.port))
        gate.start()
        stack.callback(gate.finish)
        yield gate, shop, relay


def seen(replies):
    return [reply.values if reply.kind == "D" else reply.fields["C"] for reply in replies if reply.kind in "DE"]


def play(client, conversation, look):
    results, unsynced = [], b""
    for step in conversation.split(" | "):
        if step.startswith("+"):
            unsynced += extended(step[1:])
        elif step == "?":
            results += seen(client.exchange(unsynced, *map(extended, look), SYNC))
            if unsynced:
                results += seen(client.exchange(*map(extended, look), SYNC))
            unsynced = b""
        else:
            results += seen(client.query(step))
    return results


@pytest.mark.parametrize("reset", RESETS)
def test_a_reset_does_what_it_does_on_a_direct_connection(hosted, reset):
    gate, shop, _ = hosted
    clients = RawClient.connect(shop.url, standard_conforming_strings="on", **STARTUP), gate.raw("clerk", **STARTUP)
    look = [f"SHOW {name}" for name in SHOWN]
    with clients[0], clients[1]:
        for frame in FRAMES:
            if "quietly" in reset and frame.startswith("+{} | +SELECT 1 |"):
                continue  # nothing shows until the Sync that a function is not as stable as it says
            conversation = "SET TimeZone = 'Europe/Paris' | SET app.tenant = 'other' | " + frame.format(reset)
            direct, gated = (play(client, conversation, look) for client in clients)
            assert gated == direct, conversation


@pytest.mark.parametrize("reset", [r for r in RESETS if any(word in r for word in ("ALL", "wip", "read_only"))])
def test_no_reset_lets_a_read_write_or_takes_the_key_from_a_mask(hosted, reset):
    agent = "clerk" if "wipe" in reset else "reader"
    with hosted[0].raw(agent) as client:
        (keyed,) = seen(client.query(HASH))
        for frame in FRAMES:
            modes = play(client, frame.format(reset), [MODE]) + seen(client.query(MODE))
            assert [b"off"] not in modes or agent == "clerk"  # whose blocks and pipelines are measured
            assert modes[-1] == [b"on"]
            hashes = [row for row in play(client, frame.format(reset), [HASH]) if len(row[0]) > 30]
            assert hashes
            assert all(row == keyed for row in hashes)
            assert seen(client.query("SHOW statement_timeout")) == [[b"7s"]]


def test_a_write_and_a_transaction_mode_may_follow_a_reset(hosted):
    client = hosted[0].raw("clerk", **STARTUP)
    assert not sqlstates(client.exchange(extended("RESET ALL"), extended("INSERT INTO notes VALUES (1)"), SYNC))
    for sql in ("BEGIN", "RESET search_path", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "COMMIT"):
        assert not sqlstates(client.query(sql))


def test_a_dry_run_asked_for_at_startup_survives_a_reset(hosted):
    gate, shop, _ = hosted
    client = gate.raw("clerk", **{"sqlgate.dry_run": "on"})
    for reset in ("RESET ALL", "RESET sqlgate.dry_run", "DISCARD ALL"):
        for sql in ("SET sqlgate.dry_run = off", reset, "INSERT INTO notes VALUES (2)"):
            assert not sqlstates(client.query(sql))
    assert shop.rows("SELECT n FROM notes WHERE n = 2") == []


def test_the_agent_is_not_told_of_the_real_read_only_default(hosted):
    client = hosted[0].raw("clerk")
    reports = [reply.body for reply in (*client.welcome, *client.query("RESET ALL")) if reply.kind == "S"]
    assert [body for body in reports if b"read_only" in body] == [b"default_transaction_read_only\0off\0"]


def test_a_bad_startup_value_fails_the_login(hosted):
    with pytest.raises(psycopg.OperationalError, match="invalid value for parameter"):
        hosted[0].connect("clerk", options="-c TimeZone=Mars/Olympus")


def test_a_settings_name_cannot_carry_a_value(hosted):
    with pytest.raises(AssertionError, match="42602"):
        hosted[0].raw("clerk", **{"app.a=b": "c"})


def test_the_mask_key_is_in_no_statement_and_stays_with_no_backend(hosted, monkeypatch):
    gate, shop, relay = hosted

    for name, value in gate.env.items():
        monkeypatch.setenv(name, value)
    with Store(load(gate.config).policy) as store:
        key = store.secret("mask").hex().encode()
    relay.sent.clear()
    with gate.raw("clerk") as client:
        client.query("RESET ALL")
        assert not sqlstates(client.query(HASH))
    # It appears only as a whole parameter, behind its length.
    assert relay.sent.count(key) == relay.sent.count(len(key).to_bytes(4) + key)
    with psycopg.connect(at_port(shop.url, relay.port)) as following:
        assert not following.execute("SELECT current_setting(%s, true)", [MASK_KEY]).fetchone()[0]
