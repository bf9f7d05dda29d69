"""A right gives what it names: `alter` destroys nothing, rows give no lock against readers, timeouts only tighten."""

import pytest
from support import raw
from support.waiting import eventually

SCHEMA = """
CREATE DOMAIN initial AS varchar(1); CREATE DOMAIN whole AS numeric(8, 0);
CREATE TABLE plans (id int, price numeric(8, 2), name text, seen timestamp, a text, b text, ratio float8,
    CONSTRAINT pk PRIMARY KEY (id) DEFERRABLE, CONSTRAINT once UNIQUE (name));
INSERT INTO plans SELECT g, g + 0.25, g, '2026-01-02 03:04', CASE WHEN g <= 10 THEN 'a' END, CASE WHEN g > 20 THEN 'b' END
    FROM generate_series(1, 30) g
"""
POLICY = """
agents.alters.tables.plans = ["select", "insert", "alter"]
agents.drops = { tables.plans = ["select", "alter", "drop"], thresholds.update = 15 }
agents.updates.tables.plans = ["select", "insert", "update", "delete"]
"""
DESTROYS = [
    "DROP price",
    "DROP COLUMN IF EXISTS a, ADD c int",
    "DROP CONSTRAINT pk",
    "ALTER name TYPE text USING NULL",
    "ALTER name TYPE text USING a",
    "ALTER name TYPE varchar(1) USING name::varchar(1)",
    "ALTER price TYPE int",
    "ALTER name TYPE int USING name::integer",
    "ALTER price TYPE numeric(8, 1)",
    "ALTER price TYPE text USING price::int",
    "ALTER seen TYPE date",
    "ALTER seen TYPE timestamp(0)",
    "ALTER price TYPE numeric(8, 0) USING price::numeric(8, 2)",
    "ALTER price TYPE numeric(8, 0) USING price::text::numeric",
    "ALTER name TYPE initial USING name::initial",
    "ALTER name TYPE whole USING name::whole",
    "ALTER name TYPE timestamp USING name::timestamp",
    "ALTER name TYPE text USING name::char",
    "ALTER ratio TYPE text",
]
KEEPS = [
    "DROP CONSTRAINT once",
    "ALTER id TYPE bigint",
    "ALTER id TYPE numeric(12, 2) USING id::numeric(12, 2)",
    "ALTER price TYPE numeric(12, 4)",
    "ALTER price TYPE text",
    "ALTER name TYPE varchar(200)",
    "ALTER seen TYPE timestamp with time zone",
]


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA)
    return start_module_gate(POLICY)


def tried(gate, agent, sql):
    client = gate.raw(agent)
    replies = client.query(f"BEGIN; {sql}")
    client.query("ROLLBACK")
    return raw.sqlstates(replies)


@pytest.mark.parametrize("change", DESTROYS + KEEPS)
def test_alter_alone_loses_nothing(gate, change):
    assert tried(gate, "alters", f"ALTER TABLE plans {change}") == ["42501"] * (change in DESTROYS)


@pytest.mark.parametrize(
    ("change", "codes"), [("DROP a", []), ("DROP CONSTRAINT pk", []), ("DROP a, DROP b", ["54000"])]
)
def test_dropped_columns_count_as_their_union(gate, change, codes):
    assert tried(gate, "drops", f"ALTER TABLE plans {change}") == codes


@pytest.mark.parametrize(
    ("agent", "mode", "codes"),
    [
        ("updates", "", ["42501"]),
        ("updates", "IN ACCESS EXCLUSIVE MODE NOWAIT", ["42501"]),
        ("updates", "IN EXCLUSIVE MODE", []),
        ("alters", "", []),
    ],
)
def test_only_a_right_that_stops_readers_anyway_may_lock_them_out(gate, agent, mode, codes):
    assert tried(gate, agent, f"LOCK plans {mode}") == codes


@pytest.mark.parametrize("name", ["idle_session_timeout", "transaction_timeout"])
def test_the_owners_timeouts_only_tighten(start_gate, shop, pg_version, name):
    if name == "transaction_timeout" and pg_version < 17:
        pytest.skip("the setting is new in 17")
    shop.run(f"ALTER DATABASE {shop.name} SET {name} = '5min'")
    gate = start_gate("[agents.a]")

    def after(client, sql=""):
        client.query(sql)
        return client.query(f"SHOW {name}")[1].values[0].decode()

    client = gate.raw("a")
    for sql in (f"SET {name} = 0", f"SET {name} = '1h'", f"SELECT set_config('{name}', '0', false)", "RESET ALL"):
        assert after(client, sql) == "5min"
    assert after(client, f"SET {name} = '1min'") == "1min"
    assert [after(gate.raw("a", options=f"-c {name}={asked}")) for asked in ("0", "1h", "2min")] == [
        "5min",
        "5min",
        "2min",
    ]


def test_a_transaction_cannot_restart_its_timer(start_gate, shop, pg_version):
    if pg_version < 17:
        pytest.skip("the setting is new in 17")
    gate = start_gate("[agents.a]")
    shop.run(f"ALTER DATABASE {shop.name} SET transaction_timeout = '500ms'")
    client = gate.raw("a")
    client.query("BEGIN")

    def is_ended():
        client.send(raw.query("SET transaction_timeout = 0"))
        return raw.sqlstates(client.read_until("ZE")) == ["25P04"]

    eventually(is_ended)
