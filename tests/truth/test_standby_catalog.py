"""The catalog of a real standby, whose snapshot can stand still while the schema changes."""

import contextlib
import shutil
import subprocess

import pytest
from support import database
from support.storage import own_server
from support.waiting import eventually

from sqlgate.demo.postgres import as_server, throwaway_postgres

POLICY = """
[agents.a]
tables = { customers = ["select"], people = ["select"] }
masks = { "customers.ssn" = "redact" }
"""


@contextlib.contextmanager
def standby_of(primary):
    with throwaway_postgres(primary.bin_dir) as standby:
        standby.stop()
        data = standby.folder / "data"
        shutil.rmtree(data)
        backup = [primary.bin_dir / "pg_basebackup", "-d", primary.url(), "-D", data, "-R", "-c", "fast", "--no-sync"]
        subprocess.run(backup, check=True, capture_output=True, **as_server())
        with (data / "postgresql.conf").open("a") as conf:
            conf.write(f"port = {standby.port}\n")
        standby.start()
        yield standby


@pytest.fixture
def shop(pg_bin):
    with own_server(pg_bin) as primary:
        primary.write("data/pg_hba.conf", b"host all all 127.0.0.1/32 trust\nhost replication all 127.0.0.1/32 trust\n")
        shop = database.Shop(primary, database.TEMPLATE)
        shop.run("SELECT pg_reload_conf()", admin=True)
        yield shop


def test_a_view_that_is_redefined_under_a_standing_snapshot_is_judged_anew(shop, start_gate):
    shop.run("CREATE VIEW people AS SELECT name AS shown FROM customers")
    with standby_of(shop.server) as standby, shop.connect() as oldest, shop.connect() as change:
        replica = database.Shop(standby, shop.name)
        agent = start_gate(POLICY, upstream=replica.url).connect("a")

        def catch_up():
            shop.run("CHECKPOINT", admin=True)
            lsn = shop.value("SELECT pg_current_wal_flush_lsn()::text")
            eventually(lambda: replica.value("SELECT pg_last_wal_replay_lsn() >= %s", [lsn]))
            agent.execute("SELECT FROM pg_class LIMIT 0")  # makes the gate check the catalog
            return replica.value("SELECT pg_current_snapshot()::text")

        # The oldest transaction holds the snapshot's lower end, and a newer one has set its upper end.
        oldest.execute("BEGIN; DELETE FROM orders WHERE id = 1")
        change.execute("BEGIN; DELETE FROM orders WHERE id = 2")
        shop.run("DELETE FROM orders WHERE id = 3")
        before = catch_up()
        assert "CANARY" not in str(agent.execute("TABLE people").fetchall())
        change.execute("CREATE OR REPLACE VIEW people AS SELECT ssn AS shown FROM customers; COMMIT")
        assert catch_up() == before
        assert set(agent.execute("TABLE people")) == {("[REDACTED]",)}
