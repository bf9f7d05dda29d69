"""A COMMIT whose answer is lost with the primary, and a real standby that takes over."""

import contextlib
import dataclasses
import subprocess

import psycopg
import pytest
from support.proxies import Filter, at_port
from support.waiting import eventually

from sqlgate.demo.postgres import as_server, free_port, throwaway_postgres
from sqlgate.session.internal import InternalStatement

POLICY = '[agents.clerk]\ntables = { notes = ["select", "insert"] }\n'


def run(server, sql):
    with psycopg.connect(server.url(), autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


def is_settled(gate):
    return any(b'"recovered"' in file.read_bytes() for file in gate.state_dir.glob("ledger/gate-0.*"))


@pytest.fixture(scope="module")
def primary(pg_bin):
    hba = "host all all 127.0.0.1/32 trust\nhost replication all 127.0.0.1/32 trust"
    with throwaway_postgres(pg_bin, settings={"fsync": "off", "autovacuum": "off"}, hba=hba) as server:
        run(server, "CREATE TABLE notes (n int)")
        yield server


@pytest.fixture
def standby(primary):
    """The server, and the relay through which it streams."""
    server = dataclasses.replace(primary, port=(port := free_port()), folder=primary.folder / f"standby-{port}")
    with contextlib.closing(Filter(primary.port, records=False)) as stream:
        copy = ["-D", server.folder / "data", "-d", at_port(primary.url(), stream.port), "-R", "-N", "-c", "fast"]
        subprocess.run([primary.bin_dir / "pg_basebackup", *copy], check=True, **as_server())
        with (server.folder / "data/postgresql.conf").open("a") as conf:
            conf.write(f"port = {port}\n")
        server.start()
        try:
            yield server, stream
        finally:
            server.stop("immediate")


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        ("caught up", "committed"),
        ("behind", "unknown"),
        ("saw half", "unknown"),
        ("reused the id", "unknown"),
        ("reused the id and crashed", "unknown"),
    ],
)
def test_only_a_standby_that_saw_the_commit_is_believed(primary, standby, start_gate, case, outcome):
    standby, stream = standby

    def catch_up():
        written = run(primary, "SELECT pg_current_wal_flush_lsn()")
        eventually(lambda: run(standby, f"SELECT pg_last_wal_replay_lsn() >= '{written}'"))

    with contextlib.closing(Filter(primary.port)) as relay:
        gate = start_gate(POLICY, upstream=at_port(primary.url(), relay.port))
        connection, rows = gate.connect("clerk"), run(primary, "SELECT count(*) FROM notes")
        catch_up()
        if case == "behind" or "reused" in case:
            stream.frozen.update(stream.links)
        connection.execute("BEGIN")
        connection.execute("INSERT INTO notes VALUES (1)")
        if case == "saw half":
            run(primary, "SELECT pg_current_xact_id() FROM pg_logical_emit_message(true, 'flush', '')")
            catch_up()
            stream.frozen.update(stream.links)
        relay.target, relay.deaf_after = free_port(), InternalStatement("COMMIT").run_as_ending
        connection.pgconn.send_query(b"COMMIT")
        eventually(lambda: run(primary, "SELECT count(*) FROM notes") > rows)
        if case == "caught up":
            catch_up()
        xid = gate.ledger()[-1]["xid"]
        relay.target = standby.port
        relay.cut()
        eventually(lambda: b"pg_last_wal_receive_lsn" in relay.sent)
        assert not is_settled(gate)
        stream.target = free_port()
        stream.cut()
        if "reused" in case:
            gate.kill()
        run(standby, "SELECT pg_promote()")
        if "reused" in case:
            while int(run(standby, "SELECT pg_current_xact_id() FROM pg_logical_emit_message(true, '', '')")) < xid:
                pass
            if "crashed" in case:
                standby.stop("immediate")
                standby.start()
            assert run(standby, f"SELECT pg_xact_status('{xid}')") == "committed"
            gate.start()
        eventually(lambda: is_settled(gate))
        assert [row["outcome"] for row in gate.ledger() if row["sql"].startswith("INSERT")] == [outcome]
        gate.stop()
