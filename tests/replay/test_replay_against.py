"""`replay --against`."""

import asyncio
import subprocess

import asyncpg
from support.replay_traffic import attempt, lines, run

POLICY = """
[agents.clerk]
tables = { "public.*" = ["select", "insert", "update", "delete", "create", "alter", "drop"] }
"""


def test_a_dump_with_other_oids_ends_up_the_same(start_gate, shop, new_shop, pg_bin):
    shop.run("""
        CREATE TABLE parents (id int PRIMARY KEY);
        CREATE TABLE children (parent int REFERENCES parents INITIALLY DEFERRED)""")
    copy = new_shop()
    dump = subprocess.run([pg_bin / "pg_dump", "--clean", "--if-exists", shop.url], capture_output=True, check=True)
    subprocess.run([pg_bin / "psql", "-q", copy.url], input=dump.stdout, capture_output=True, check=True)
    assert copy.value("SELECT 'tickets'::regclass::oid") != shop.value("SELECT 'tickets'::regclass::oid")
    gate = start_gate(POLICY)
    stamp = "INSERT INTO scratch VALUES (%s, timestamptz '2025-01-01 00:00+00'::text)"
    one, other = gate.connect("clerk", options="-c TimeZone=Europe/Oslo"), gate.connect("clerk")
    other.execute("SELECT set_config('TimeZone', 'Asia/Tokyo', false)")
    for number, change in enumerate(
        (
            "SELECT 1",
            "SET TIME ZONE 'America/Lima'",
            "BEGIN; SET TIME ZONE 'Asia/Dubai'; ROLLBACK",
            "BEGIN; SET LOCAL TimeZone = 'Africa/Cairo'; "
            "INSERT INTO scratch VALUES (9, current_setting('TimeZone')); END",
            "BEGIN; SELECT set_config('TimeZone', 'Asia/Baku', true); END",
            "RESET TimeZone",
            "SET TIME ZONE 'UTC'; RESET ALL",
        )
    ):
        one.execute(change)
        one.execute(stamp, [number])
        other.execute(stamp, [-number])
    for number in (1, 2):
        one.execute(f"BEGIN; INSERT INTO children VALUES ({number}); INSERT INTO parents VALUES ({number}); END")
    one.execute("ALTER TABLE scratch ADD extra int DEFAULT 4")
    one.execute("DROP TABLE events_2025")
    gate.connect("clerk", client_encoding="LATIN1").execute("INSERT INTO scratch VALUES (20, 'é' || %s)", ["ü"])

    async def binary():
        connection = await asyncpg.connect(gate.url("clerk"))
        await connection.execute("UPDATE orders SET status = $1 WHERE id = ANY($2)", "paid", [1, 3])
        await connection.copy_records_to_table("scratch", records=[(30, "binary", 1)])
        await connection.close()

    asyncio.run(binary())
    for options in ((), ("--commit",)):
        result = run(gate, "replay", "--against", copy.url, *options)
        assert (result.stdout, result.exit_code) == ("", 0), result.stderr
    for table in ("scratch", "orders", "children", "events"):
        query = f"SELECT t::text FROM {table} t ORDER BY 1"
        assert copy.rows(query) == shop.rows(query)
    # The enum is a type that the owner defined, so it stays in hex.
    assert ["\\x" + b"paid".hex(), "{1,3}"] in [row["parameters"] for row in gate.ledger()]


def test_commit_order_is_not_statement_order(start_gate, shop, new_shop):
    gate, copy = start_gate(POLICY), new_shop()
    slow, quick = gate.connect("clerk", autocommit=False), gate.connect("clerk")
    slow.execute("INSERT INTO scratch VALUES (1)")
    quick.execute("INSERT INTO scratch VALUES (2)")
    quick.execute("UPDATE scratch SET label = 'alone'")
    slow.commit()
    assert run(gate, "replay", "--against", copy.url, "--commit").exit_code == 0
    assert copy.rows("SELECT * FROM scratch ORDER BY id") == [(1, None), (2, "alone")]


def test_divergences_are_named_and_later_transactions_still_run(start_gate, new_shop):
    gate, copy = start_gate(POLICY), new_shop()
    clerk = gate.connect("clerk")
    for sql in (
        "DELETE FROM tickets WHERE id <= 5",
        "INSERT INTO tickets VALUES (999)",
        "DELETE FROM orders WHERE id = 1",
    ):
        attempt(clerk, sql)
    copy.run("DELETE FROM tickets WHERE id = 1; INSERT INTO tickets VALUES (999); ALTER TABLE scratch ADD x int")
    result = run(gate, "replay", "--against", copy.url, "--json")
    first, second = (row["divergences"] for row in lines(result))
    assert first[0] == "public.tickets delete 4, recorded 5" and first[1].startswith("schema hash")
    assert "duplicate key" in second[0]
    assert result.exit_code == 1 and "3 transactions replayed: 2 diverged" in result.stderr


def test_contents_are_compared_but_not_clock_times_or_generated_ids(start_gate, shop, new_shop):
    copy = new_shop()
    for each in (shop, copy):
        each.run("""
            CREATE TABLE accounts (id serial PRIMARY KEY, balance int, pin text, seen timestamptz,
                token uuid DEFAULT gen_random_uuid());
            CREATE TABLE moves (account int REFERENCES accounts, amount int, note jsonb);
            INSERT INTO accounts (balance, pin) SELECT 100, 'CANARY' FROM generate_series(1, 4)""")
    gate = start_gate(POLICY + 'masks = { "accounts.pin" = "redact" }')
    clerk = gate.connect("clerk")
    for sql in (
        "UPDATE accounts SET balance = balance + 1, seen = now() WHERE id = 1",
        "INSERT INTO moves SELECT id, balance, jsonb_build_object('at', now()) FROM accounts WHERE id = 2",
        "DELETE FROM accounts WHERE id = 3",
        "DELETE FROM accounts WHERE id = (SELECT max(id) FROM accounts)",
        "WITH a AS (INSERT INTO accounts (balance) VALUES (7) RETURNING id) INSERT INTO moves SELECT id, 7 FROM a",
        "UPDATE accounts SET balance = 8 WHERE balance = 7",
    ):
        clerk.execute(sql)
    for _ in range(2):  # the second time, the sequence gives other ids
        result = run(gate, "replay", "--against", copy.url)
        assert (result.stdout, result.exit_code) == ("", 0), result.stderr
        assert "compared in 6 of them" in result.stderr
    copy.run("""
        UPDATE accounts SET balance = 50 WHERE id <= 2;
        UPDATE accounts SET pin = 'CANARY 2' WHERE id = 3;
        INSERT INTO accounts (id) VALUES (99)""")
    result = run(gate, "replay", "--against", copy.url, "--json")
    update, insert, delete, other_delete = (one for row in lines(result) for one in row["divergences"])
    assert update == "public.accounts id=1: balance 51, recorded 101"
    assert insert.startswith("public.moves account=2, amount=100,") and insert.endswith(": no such row")
    assert delete == "public.accounts id=3 beforehand: pin [REDACTED], recorded [REDACTED]"
    assert other_delete == "public.accounts id=4: not deleted"
    assert result.exit_code == 1


def test_the_guarded_database_is_refused_under_any_name(start_gate, shop):
    gate = start_gate(POLICY)
    gate.connect("clerk").execute("INSERT INTO scratch VALUES (1)")
    as_keywords = f"host=127.0.0.1 port={shop.server.port} user=postgres dbname={shop.name}"
    for upstream in (shop.url, ""):
        gate.env["SQLGATE_UPSTREAM"] = upstream
        for url in (shop.url, shop.admin_url, as_keywords):
            result = run(gate, "replay", "--against", url, "--commit", "--is-copy")
            assert result.exit_code == 2 and "guarded database itself" in result.stderr
    assert shop.value("SELECT count(*) FROM scratch") == 1


def test_a_restart_does_not_pass_for_a_copy(start_gate, shop, monkeypatch):
    gate = start_gate(POLICY)
    gate.connect("clerk").execute("INSERT INTO scratch VALUES (1)")
    (identity,) = (row["facts"]["database"] for row in gate.ledger("--events") if row.get("event") == "start")
    monkeypatch.setattr("sqlgate.replay.rerun._recorded_identities", lambda _: [identity | {"server_started": "1"}])
    assert "guarded database itself" in run(gate, "replay", "--against", shop.url).stderr
    gate.env["SQLGATE_UPSTREAM"] = ""
    assert "add --is-copy" in run(gate, "replay", "--against", shop.url).stderr
    assert run(gate, "replay", "--against", shop.url, "--is-copy").exit_code == 0


def test_a_bad_url_keeps_its_password(start_gate, shop):
    gate = start_gate(POLICY)
    for url in ("hunter2", shop.url.replace(shop.server.password, "hunter2")):
        result = run(gate, "replay", "--against", url)
        assert result.exit_code == 2 and "hunter2" not in result.output
