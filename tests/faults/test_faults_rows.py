"""The gate is killed around COMMIT, and no change that committed lacks its rows."""

import contextlib
import itertools
import json

import psycopg
import pytest
from support.faults_rig import LONG, Network
from support.waiting import eventually

POLICY = '[agents.bot]\ntables = { counter = ["select", "update"] }'
WRITE = "UPDATE counter SET n = n + 1 WHERE id = 1"


def test_the_gate_is_killed_around_the_commit(shop, faulty_gate):
    shop.run("CREATE TABLE counter (id int PRIMARY KEY, n int); INSERT INTO counter VALUES (1, 0)")
    with contextlib.closing(Network(shop.url)) as network, shop.connect() as owner:
        gate = faulty_gate(POLICY, network.url)

        def write_and_die(packet=None, commit_arrives=True):
            """At that packet, or else at the COMMIT. Returns the counter, once the server has ended the session."""
            connection, packets, allowed = gate.connect("bot"), itertools.count(1), gate.chain().count(b'"kept"')
            (pid,) = connection.execute("SELECT pg_backend_pid()").fetchone()
            link = next(link for link in network.links if b"K\0\0\0\x0c" + pid.to_bytes(4) in link.answers)

            def before_packet():
                if next(packets) == packet or gate.chain().count(b'"kept"') > allowed:
                    gate.kill()
                    link.cut_at(1, "unanswered" if commit_arrives else "lost")

            link.before_packet = before_packet
            with pytest.raises(psycopg.OperationalError):
                connection.execute(WRITE)
            link.join()
            eventually(lambda: not owner.execute(f"SELECT FROM pg_stat_get_activity({pid})").rowcount)
            gate.start()
            return shop.value("SELECT n FROM counter")

        assert write_and_die(commit_arrives=False) == 0
        assert write_and_die() == 1
        for packet in range(1, 8 if LONG else 2):
            write_and_die(packet)
        gate.connect("bot").execute(WRITE)
        gate.stop()
    changes = [
        json.loads(gate.output("ledger", "rows", statement["id"], "--json"))
        for statement in gate.ledger("--outcome", "committed")
    ]
    total = shop.value("SELECT n FROM counter")
    assert [(int(row["before"]["n"]), int(row["after"]["n"])) for row in changes] == [(n, n + 1) for n in range(total)]
    assert "The ledger verifies" in gate.output("ledger", "verify")
