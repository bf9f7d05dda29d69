"""The gate, the server or the link between them dies while agents write. Run with -s for the counts."""

import contextlib
import itertools
import os
import random
import signal
import time

import psycopg
import pytest
from support import database
from support.faults_books import STYLES, policy
from support.faults_rig import LONG, SEED, Link, Network
from support.waiting import eventually

from sqlgate.demo.postgres import throwaway_postgres

pytestmark = pytest.mark.timeout(3600 if LONG else 120)
BUDGET_PER_ROUND = 8  # less than its writers want, so that every kill finds them at the limit


def test_the_gate_is_killed_at_random_moments(shop, open_books):
    books, chance = open_books(shop), random.Random(SEED)
    gate, kills, early_kills = books.gate, 500 if LONG else 5, 0
    gate.kill()
    for done in range(1, kills + 1):
        gate.rewrite_policy(policy(budget=done * BUDGET_PER_ROUND))
        books.mint()
        if chance.random() < 0.2:  # and again while it recovers
            gate.begin_starting()
            time.sleep(chance.uniform(0, 0.15))
            gate.kill()
            early_kills += 1
        gate.start()
        with books.under_load():
            time.sleep(chance.uniform(0, 0.3) * chance.random())
            gate.kill()
        assert books.spent() <= done * BUDGET_PER_ROUND
    gate.start()
    with contextlib.suppress(AssertionError):  # the audit says more
        eventually(lambda: not books.unsettled())
    counts = books.audit()
    repairs = len(gate.events("repair"))
    print(f"{kills=} {early_kills=} {repairs=} budget spent={books.spent()} {dict(counts)}")
    assert counts["committed"] >= kills
    assert counts["unanswered"]


@pytest.fixture(scope="module")
def durable_shop(pg_bin):
    with throwaway_postgres(pg_bin, settings={"autovacuum": "off"}, hba=database.HBA) as server:
        with psycopg.connect(server.url(), autocommit=True) as admin:
            admin.execute(f"CREATE ROLE {database.OWNER} LOGIN PASSWORD '{server.password}'")
            admin.execute(f"CREATE DATABASE shop OWNER {database.OWNER}")
        yield database.Shop(server, "shop")


def is_up(shop):
    with contextlib.suppress(psycopg.OperationalError):
        return shop.value("SELECT true")


def crash_server(shop):
    shop.server.stop("immediate")
    shop.server.start()


def crash_backend(shop):
    """The postmaster lives on, and takes every other process through crash recovery."""
    with shop.connect(admin=True) as witness, shop.connect(admin=True) as victim:
        os.kill(victim.info.backend_pid, signal.SIGKILL)
        with pytest.raises(psycopg.OperationalError):
            witness.execute("SELECT pg_sleep(30)")
    eventually(lambda: is_up(shop), timeout=60)


@pytest.mark.parametrize("crash", [crash_server, crash_backend])
def test_the_server_crashes_and_the_gate_carries_on(durable_shop, open_books, crash):
    books, chance, crashes = open_books(durable_shop), random.Random(SEED), 50 if LONG else 1
    for _ in range(crashes):
        books.mint()
        with books.under_load():  # its writers come straight back, and take the lost transaction ids
            time.sleep(chance.uniform(0, 0.2))
            crash(durable_shop)
            books.progress.clear()
            assert books.progress.wait(60)
    books.gate.stop()
    print(f"{crash.__name__} {crashes=} {dict(books.audit(server_crashed=True))}")


def test_a_transaction_id_that_a_crash_gave_to_another_is_not_believed(durable_shop, open_books):
    with contextlib.closing(Network(durable_shop.url)) as network:
        books = open_books(durable_shop, upstream=network.url)

        def crash_before_the_commit():
            if b'"allowed":true' in books.gate.chain():
                books.gate.kill()
                crash_backend(durable_shop)

        connection = books.gate.connect("free")
        network.links[-1].before_packet = crash_before_the_commit
        assert not books.write(connection).answer
        network.links[-1].join()
        for _ in range(3):
            durable_shop.run("SELECT pg_current_xact_id()")
        books.gate.start()
        books.gate.stop()
    assert not books.audit(server_crashed=True)["committed"]


@pytest.mark.parametrize("manner", Link.MANNERS if LONG else ["lost", "unanswered"])
def test_the_link_is_cut_at_each_packet_of_a_write(shop, open_books, manner):
    with contextlib.closing(Network(shop.url)) as network:
        books = open_books(shop, upstream=network.url)
        cuts = 0
        for style in STYLES * 3 if LONG else ["simple"]:
            for packet in itertools.count(1):
                connection = books.gate.connect("free")
                network.links[-1].cut_at(packet, manner)
                link, attempt = network.links[-1], books.write(connection, style=style)
                if not link.was_cut:
                    assert attempt.answer == "done"
                    break
                link.join()
                cuts += 1
        eventually(lambda: not books.unsettled())
        books.gate.stop()
    counts = books.audit()
    print(f"{manner} {cuts=} {dict(counts)}")
    assert counts["unanswered but committed"] or manner in ("lost", "halved")
