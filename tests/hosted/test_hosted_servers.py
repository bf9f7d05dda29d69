"""Poolers that cannot be used, hardened servers, and a server that wants to sleep."""

import asyncio
import contextlib
import sys
from functools import partial

import psycopg
import pytest
from msgspec.structs import replace
from support import gate as gates
from support import raw
from support.gate import Gate
from support.proxies import Filter, at_port, pgbouncer, set_pool_mode
from support.waiting import eventually

from sqlgate.catalog.model import Catalog
from sqlgate.catalog.reader import read_catalog
from sqlgate.errors import SqlgateError
from sqlgate.setup.versions import newer_server
from sqlgate.wire import liveness, own_connection, poolers
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.link import UpstreamError
from sqlgate.wire.own_connection import OwnConnection

POLICY = '[agents.clerk]\ntables = { "public.*" = ["select", "insert"] }\n'
INSERT = "INSERT INTO orders (customer_id) VALUES (1)"
OWN_BACKEND = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'sqlgate'"


@pytest.fixture
def relay(postgres):
    with contextlib.closing(Filter(postgres.port)) as running:
        yield running


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"pool_mode": "transaction"}, "transaction or statement mode"),
        ({"pool_mode": "transaction", "default_pool_size": 1}, "transaction or statement mode"),
        ({"pool_mode": "transaction", "server_round_robin": 1, "min_pool_size": 4}, "transaction or statement mode"),
        ({"pool_mode": "statement"}, "transaction or statement mode"),
        ({"server_reset_query": ""}, "DISCARD ALL"),
    ],
)
def test_a_pooler_that_shares_sessions_is_refused_and_left_as_it_was(shop, settings, complaint):
    with pgbouncer(shop.server, **settings) as port:
        with pytest.raises(SqlgateError, match=complaint):
            read_catalog(Upstream.parse(at_port(shop.url, port)))
        if "pool_mode" in settings:
            with psycopg.connect(at_port(shop.url, port), autocommit=True) as neighbour:
                assert neighbour.execute("SHOW default_transaction_read_only").fetchone() == ("off",)


def test_init_and_serve_both_refuse_transaction_mode(shop, tmp_path):
    with pgbouncer(shop.server, pool_mode="transaction") as port:
        gate = Gate(tmp_path, POLICY, at_port(shop.url, port))
        for command in (["serve"], ["init", "--force"]):
            done = gate.cli(*command)
            assert (done.returncode, "pool_mode = session" in done.stderr) == (2, True), done.stderr


def test_a_change_of_pool_mode_ends_sessions_and_refuses_logins_until_it_is_undone(shop, start_gate):
    with pgbouncer(shop.server) as port:
        gate = start_gate(POLICY, upstream=at_port(shop.url, port))
        connection = gate.connect("clerk")
        connection.execute("SELECT 1")
        set_pool_mode(shop.server, port, "transaction")
        with psycopg.connect(at_port(shop.url, port), autocommit=True) as neighbour:
            # It holds the backend that was given back last, which is soon the gate's.
            eventually(lambda: neighbour.execute("COMMIT; BEGIN") and "transaction or statement mode" in gate.log)
        with pytest.raises(psycopg.OperationalError, match="no longer keeps sessions apart"):
            connection.execute("SELECT 1")
        with pytest.raises(psycopg.OperationalError, match="sqlgate cannot connect"):
            gate.connect("clerk")
        set_pool_mode(shop.server, port, "session")

        def is_served():
            with contextlib.suppress(psycopg.OperationalError):
                return gate.connect("clerk").execute("SELECT 1").fetchone()

        eventually(is_served)


def test_a_change_of_pool_mode_is_found_though_the_backend_stays_the_same(shop, monkeypatch):
    monkeypatch.setattr(own_connection, "PROBE_SECONDS", 0)

    async def run(port):
        with contextlib.closing(OwnConnection(Upstream.parse(at_port(shop.url, port)), {})) as connection:
            await connection.fetch("SELECT ''")
            await connection.probe_pooler()
            set_pool_mode(shop.server, port, "transaction")
            await connection.fetch("SELECT ''")
            with pytest.raises(poolers.UnfitPooler):
                await connection.probe_pooler()
            with pytest.raises(UpstreamError, match="transaction or statement mode"):
                await connection.logins.session({})

    with pgbouncer(shop.server) as port:
        asyncio.run(run(port))


def test_a_pooler_that_drops_the_owners_options_is_refused(shop):
    with pgbouncer(shop.server, ignore_startup_parameters="options") as port, pytest.raises(SqlgateError) as raised:
        read_catalog(Upstream.parse(at_port(shop.url, port) + "?options=-c%20role%3Dshop"))
    assert "role" in str(raised.value)


@pytest.mark.parametrize(
    ("host", "advice"),
    [
        ("ep-a-1-pooler.eu-central-1.aws.neon.tech", "the host ep-a-1.eu-central-1.aws.neon.tech"),
        ("aws-0-eu-west-1.pooler.supabase.com", "Supabase's session pooler"),
    ],
)
def test_the_providers_way_round_is_named(host, advice):
    assert advice in poolers.way_round(Upstream.parse(f"postgresql://u@{host}:6543/d"))


def test_a_login_trigger_may_write_and_is_not_counted(shop, start_gate, pg_version):
    if pg_version < 17:
        pytest.skip("login triggers came with 17")
    gate = start_gate(POLICY)
    shop.run(
        """CREATE TABLE logins (who text);
        CREATE FUNCTION on_login() RETURNS event_trigger SECURITY DEFINER LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO public.logins VALUES (session_user); END';
        CREATE EVENT TRIGGER noted ON login EXECUTE FUNCTION on_login();
        CREATE VIEW mode AS SELECT current_setting('transaction_read_only'); GRANT SELECT ON mode TO shop""",
        admin=True,
    )
    for _ in range(2):  # learnt from a failed login, and then from the catalog
        connection = gate.connect("clerk")
        for reset in ("RESET ALL", "DISCARD ALL"):
            connection.execute(reset)
            assert connection.execute("TABLE mode").fetchone() == ("on",)
        connection.execute(INSERT)
        assert gate.ledger()[-1]["delta"] == {"public.orders": {"insert": 1}}
        gate.restart()


def test_pg_settings_is_not_needed_and_a_catalog_that_is_gets_its_grant(shop):
    upstream = Upstream.parse(shop.url)
    shop.run("REVOKE SELECT ON pg_settings FROM PUBLIC", admin=True)
    read_catalog(upstream)
    shop.run("REVOKE SELECT ON pg_trigger, pg_rewrite FROM PUBLIC", admin=True)
    with pytest.raises(UpstreamError) as raised:
        read_catalog(upstream)
    shop.run(str(raised.value).partition("run: ")[2], admin=True)
    read_catalog(upstream)


def test_a_newer_server_is_warned_of(shop):
    catalog = read_catalog(Upstream.parse(shop.url))
    assert newer_server(catalog) is None
    assert "PostgreSQL 31" in newer_server(Catalog(replace(catalog.built_in, version=310_002), catalog.defined))


def test_a_failed_login_to_the_database_is_logged(shop, start_gate):
    gate = start_gate(POLICY)
    gate.url("clerk")
    with psycopg.connect(shop.server.url(), autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {shop.name} ALLOW_CONNECTIONS false")
        with pytest.raises(psycopg.OperationalError, match="sqlgate cannot connect"):
            gate.connect("clerk")
        admin.execute(f"ALTER DATABASE {shop.name} ALLOW_CONNECTIONS true")
    assert "not currently accepting connections" in gate.log


def test_a_login_that_a_full_pool_gives_up_on_is_logged(shop, start_gate):
    with pgbouncer(shop.server, default_pool_size=2, query_wait_timeout=0.3) as port:
        gate = start_gate(POLICY, upstream=at_port(shop.url, port))
        gate.connect("clerk")
        with pytest.raises(psycopg.OperationalError):
            gate.connect("clerk")
        assert "a login to the database failed" in gate.log


def test_an_idle_gate_hangs_up_and_wakes_with_the_current_catalog(shop, start_gate, relay, monkeypatch):
    hasty = "from sqlgate.server import idling; idling.IDLE_SECONDS = 0.3; from sqlgate.cli.main import main; main()"
    monkeypatch.setattr(gates, "COMMAND", (sys.executable, "-c", hasty))
    shop.run("CREATE TABLE open (a int); INSERT INTO open VALUES (1)")
    policy = POLICY + 'masks = { "*.ssn" = "null" }\n'
    gate = start_gate(policy, upstream=at_port(shop.url, relay.port))
    with gate.connect("clerk") as connection:
        assert connection.execute("TABLE open").fetchall() == [(1,)]
    eventually(lambda: not relay.links)
    shop.run("ALTER TABLE open ADD ssn text DEFAULT 'CANARY'")
    with gate.connect("clerk") as connection:
        assert connection.execute("TABLE open").fetchall() == [(1, None)]
    eventually(lambda: not relay.links)
    shop.run("CREATE TABLE newer (secret text)")
    gate.rewrite_policy(POLICY + 'masks = { "newer.secret" = "null" }\n')
    eventually(lambda: "loaded policy" in gate.log or "old policy" in gate.log)
    assert "old policy" not in gate.log


def test_a_slow_statement_is_waited_for_and_a_dead_link_is_replaced(shop, relay, monkeypatch, caplog):
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 0.2)

    async def run():
        with contextlib.closing(OwnConnection(Upstream.parse(at_port(shop.url, relay.port)), {})) as connection:
            backend = await connection.fetch("SELECT pg_backend_pid()::text")
            assert await connection.fetch("SELECT pg_backend_pid()::text FROM pg_sleep(1.5)") == backend
            relay.frozen.update(relay.links)
            assert await connection.fetch("SELECT pg_backend_pid()::text") != backend
            assert connection.generation == 1  # it is the same server

    asyncio.run(run())
    assert "has stopped answering" in caplog.text


def test_sessions_go_on_while_the_gate_cannot_get_its_own_connection_back(shop, start_gate):
    gate = start_gate(POLICY + 'masks = { "*.ssn" = "null" }\n')
    connection = gate.connect("clerk")
    with psycopg.connect(shop.admin_url, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {shop.name} CONNECTION LIMIT 1")
        admin.execute(f"SELECT pg_terminate_backend(pid) FROM ({OWN_BACKEND}) AS own")
        eventually(lambda: "too many connections" in gate.log)
        admin.execute("ALTER TABLE orders ADD ssn text DEFAULT 'CANARY'")
    assert connection.execute("SELECT * FROM orders LIMIT 1").fetchone()[-1] is None
    connection.execute(INSERT)
    with pytest.raises(psycopg.errors.UndefinedTable):
        connection.execute("TABLE missing")
    connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    with pytest.raises(psycopg.errors.SerializationFailure):
        connection.execute("SELECT count(*) FROM customers")
    connection.execute("ROLLBACK")
    assert connection.execute("SELECT count(*) FROM customers").fetchone() == (50,)


def test_old_verdicts_run_out_while_the_gate_cannot_get_its_own_connection_back(shop, start_gate):
    shop.run("CREATE TABLE open (a int); INSERT INTO open VALUES (1)")
    rights = 'tables = { "public.*" = ["select"], "pg_temp.*" = ["create"] }'
    gate = start_gate(f'[agents.clerk]\n{rights}\nmasks = {{ "*.ssn" = "null" }}\n')
    requests = {
        gate.raw("clerk"): (before, sql)
        for before, sql in (
            ("", "SELECT * FROM open"),
            ("", "BEGIN; TABLE open; COMMIT"),
            ("CREATE TEMP TABLE own (a int)", "SELECT * FROM open"),
        )
    }
    for client, (before, sql) in requests.items():
        assert not raw.sqlstates(client.query(before) + client.query(sql))

    def shows_the_mask(client, sql):
        answer = client.query(sql)
        return not raw.sqlstates(answer) and "ssn" in repr(answer) and "CANARY" not in repr(answer)

    with psycopg.connect(shop.admin_url, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {shop.name} CONNECTION LIMIT 1")
        admin.execute(f"SELECT pg_terminate_backend(pid) FROM ({OWN_BACKEND}) AS own")
        eventually(lambda: "too many connections" in gate.log)
        admin.execute("ALTER TABLE open ADD ssn text DEFAULT 'CANARY'")
        for client, (_, sql) in requests.items():
            eventually(partial(shows_the_mask, client, sql))
        admin.execute(f"ALTER DATABASE {shop.name} CONNECTION LIMIT -1")
        eventually(lambda: admin.execute(OWN_BACKEND).fetchone())
    assert all(shows_the_mask(client, sql) for client, (_, sql) in requests.items())
