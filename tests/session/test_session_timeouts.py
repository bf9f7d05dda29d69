"""Timeouts are on. An agent may tighten them, and cannot loosen them."""

import pytest
from support import raw
from support.session_policies import wide
from support.session_talk import brief, value

POLICY = f"""{wide()}
{wide("hasty")}timeouts = {{ statement = "300ms" }}
{wide("impatient")}timeouts = {{ statement = "5s", lock = "100ms", idle_in_transaction = "300ms" }}
"""
DEFAULTS = {"statement_timeout": "30s", "lock_timeout": "10s", "idle_in_transaction_session_timeout": "1min"}
LOOSENINGS = [
    "SET {} = 0",
    "SET {} = '1d'",
    "SET {} = '1e7'",
    "SET {} = '0x7fffffff'",
    "SET {} = '100us'",
    "SET {} TO DEFAULT",
    "RESET ALL",
    "DISCARD ALL",
    "SELECT set_config('{}', '0', false)",
    "SELECT set_config(upper('{}'), '0', false)",
    "BEGIN; SET LOCAL {} = 0",
    "BEGIN; SET {} = 0; SELECT 1; COMMIT",
    "BEGIN; SET {} = 0; COMMIT AND CHAIN",
    "BEGIN; SET {} = 0; SAVEPOINT s; SELECT 1; ROLLBACK TO s",
    "PREPARE p AS SELECT set_config('{}', '0', false); EXECUTE p",
    "BEGIN; DECLARE c CURSOR FOR SELECT set_config('{}', '0', false); FETCH c",
    "DECLARE c CURSOR WITH HOLD FOR SELECT set_config('{}', '0', false)",
    "BEGIN; DECLARE c CURSOR WITH HOLD FOR SELECT set_config('{}', '0', false); SELECT 1; COMMIT",
    "COPY (SELECT set_config('{}', '0', false)) TO STDOUT",
    "UPDATE pg_settings SET setting = '0' WHERE name = '{}'",
]


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate(POLICY)


@pytest.mark.parametrize("name", DEFAULTS)
def test_on_by_default_and_may_be_tightened(gate, name):
    client = gate.raw("writer")
    assert value(client, f"SHOW {name}") == DEFAULTS[name]
    client.query(f"SET {name} = '7s'")
    assert value(client, f"SHOW {name}") == "7s"
    assert value(gate.raw("writer", options=f"-c {name}=8s"), f"SHOW {name}") == "8s"


@pytest.mark.parametrize("loosening", LOOSENINGS)
def test_no_statement_loosens_one(gate, loosening):
    with gate.raw("writer") as client:
        for name, default in DEFAULTS.items():
            client.query(loosening.format(name))
            assert value(client, f"SHOW {name}") == default
            client.query("ROLLBACK; CLOSE ALL; DEALLOCATE ALL")


@pytest.mark.parametrize(
    "asked",
    [{"statement_timeout": "0"}, {"Statement_Timeout": "1h"}, {"options": "--statement-timeout=0"}],
)
def test_no_startup_parameter_loosens_one(gate, asked):
    assert value(gate.raw("writer", **asked), "SHOW statement_timeout") == "30s"


@pytest.mark.parametrize(
    "data",
    [
        raw.query("SET statement_timeout = 0; SELECT pg_sleep(3)"),
        raw.query("SELECT set_config('statement_timeout', '0', false), pg_sleep(3)"),
        raw.extended("SELECT set_config('statement_timeout', $1, false)", b"0")
        + raw.extended("SELECT pg_sleep(3)")
        + raw.SYNC,
        raw.query("DECLARE c CURSOR WITH HOLD FOR SELECT pg_sleep(3)"),
    ],
    ids=["script", "same statement", "pipeline", "cursor filled at commit"],
)
def test_a_slow_statement_is_stopped(gate, data):
    assert raw.sqlstates(gate.raw("hasty").exchange(data)) == ["57014"]


@pytest.mark.parametrize("first", ["1", "set_config('lock_timeout', '0', true)"])
def test_waiting_for_a_lock_is_stopped(gate, module_shop, first):
    with module_shop.connect(autocommit=False) as owner:
        owner.execute("SELECT FROM tickets FOR UPDATE")
        replies = gate.raw("impatient").query(f"SELECT {first} FROM tickets WHERE id = 1 FOR UPDATE")
    assert raw.sqlstates(replies) in (["55P03"], ["42501"])


@pytest.mark.parametrize(
    "data",
    [
        raw.query("BEGIN; DELETE FROM tickets"),
        raw.query("BEGIN; DELETE FROM tickets; SET idle_in_transaction_session_timeout = 0"),
        raw.extended("DELETE FROM tickets"),
        raw.extended("DELETE FROM tickets") + raw.FLUSH,
        raw.query("DELETE FROM tickets; COPY scratch FROM STDIN"),
    ],
    ids=["block", "loosened", "no Sync", "Flush", "COPY"],
)
def test_an_idle_transaction_is_ended(gate, module_shop, data):
    with gate.raw("impatient") as client:
        client.send(data)
        assert brief(client.read_to_end()[-1:]) == "E 25P03"
    assert module_shop.value("SELECT count(*) FROM tickets") == 300


@pytest.mark.parametrize("dry_run", ["off", "on"])
def test_the_gates_work_on_many_rows_is_not_the_agents_idling(shop, start_gate, dry_run):
    shop.run("CREATE TABLE many AS SELECT n FROM generate_series(1, 6000) n")
    # A check is judged in the transaction after its rows are found, so it can see the timeout of that moment.
    check = "current_setting('idle_in_transaction_session_timeout') = '10min'"
    client = start_gate(f'{wide()}checks.many = "{check}"').raw("writer")
    client.query(f"SET sqlgate.dry_run = {dry_run}")
    few, many = (client.query(f"UPDATE many SET n = -n WHERE n < {most}") for most in (2, 7000))
    assert ("rule check" in str(few), "rule check" in str(many), raw.sqlstates(many)) == (True, False, [])
    assert value(client, "SHOW idle_in_transaction_session_timeout") == "1min"
