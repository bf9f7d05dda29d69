"""The disk fails or fills, the gate is told to stop, or a second one is started on its state."""

import contextlib
import itertools
import os
import resource
import shutil
import signal
import tempfile
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import psutil
import psycopg
import pytest
from support.faults_books import THRESHOLD
from support.faults_rig import LONG, Network
from support.waiting import eventually

from sqlgate.demo.postgres import free_port

pytestmark = pytest.mark.timeout(3600 if LONG else 120)
SMALL_DISK = os.environ.get("SQLGATE_TEST_SMALL_DISK")
FAULTY = {"FAULTY_DISK": "1"}


def visit(books, token=""):
    """A login, a write, a write on a token, a refusal and a read.

    If that breaks off, returns all that the gate said: libpq drops an error that closely follows an answer.
    """
    with contextlib.closing(Network(books.gate.url("free"))) as network:
        with contextlib.suppress(psycopg.Error), psycopg.connect(network.url, autocommit=True) as connection:
            for rows, offer in ((2, ""), (THRESHOLD + 1, token), (THRESHOLD + 1, "")):
                answer = books.write(connection, rows, token=offer).answer
                assert connection.closed or answer == "done" or (answer and rows > THRESHOLD)
            name = f"visit_{len(books.attempts)}"
            connection.execute(f"SELECT count(*) AS {name} FROM entries")
            assert f"{name} ".encode() in books.gate.chain()
            return None
        return b"it said: " + b"".join(link.answers for link in network.links)


def says_why(said):
    return b"cannot reach its ledger" in said


@pytest.mark.parametrize("kind", ["before", "partly", "before stays", "tear"] if LONG else ["before stays"])
def test_each_write_and_sync_fails_in_turn(module_shop, open_books, kind):
    books, failed, refusals, restarts = open_books(module_shop, env=FAULTY), Counter(), 0, 0
    gate = books.gate
    for nth in itertools.count(1, 1 if LONG else 7):
        token, printed = books.mint(), len(gate.log)
        gate.break_disk(f"{nth} {kind}")
        error = visit(books, token)
        if not (hits := gate.mend_disk()):
            assert error is None
            break
        failed[hits[0]] += 1
        refusals += error is not None
        died = kind == "tear" and hits[0] == "write"
        if error and not died:
            assert says_why(error), (nth, hits, error)
            assert "Errno" in gate.log[printed:] or "disk I/O error" in gate.log[printed:]
        if died or {"fsync", "fdatasync", "pwrite"} & set(hits):
            # What a failed sync dropped is gone, so the gate must go on refusing until it starts afresh.
            eventually(lambda: visit(books))
            gate.restart()
            restarts += 1
        assert visit(books, token) is None, (nth, hits)
    gate.stop()
    print(f"{kind}: {dict(failed)} {refusals=} {restarts=} {dict(books.audit())}")
    assert refusals
    assert "write" in failed


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.parametrize("room", range(0, 100_000, 5001) if LONG else [9000])
def test_no_file_can_grow(module_shop, open_books, room):
    books = open_books(module_shop)
    gate, token = books.gate, books.mint()
    limit = max(file.stat().st_size for file in gate.state_dir.rglob("*.*")) + room  # not the reserve
    resource.prlimit(gate.process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    assert says_why(eventually(lambda: visit(books, token), timeout=60))
    resource.prlimit(gate.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert visit(books, token) is None
    gate.stop()
    books.audit()


@pytest.mark.skipif(not SMALL_DISK, reason="set SQLGATE_TEST_SMALL_DISK to a file system of a few megabytes")
def test_the_disk_is_really_full(module_shop, open_books, tmp_path):
    assert shutil.disk_usage(SMALL_DISK).total <= 64 << 20, "this test would fill it"
    with tempfile.TemporaryDirectory(dir=SMALL_DISK) as folder:
        (tmp_path / "state").symlink_to(folder)
        books, filler = open_books(module_shop), Path(folder) / "filler"
        for pages in range(20):
            token = books.mint()
            with books.under_load():
                with pytest.raises(OSError, match="No space"):
                    filler.write_bytes(bytes(shutil.disk_usage(folder).total))
                os.truncate(filler, filler.stat().st_size - pages * 4096)
                assert says_why(eventually(partial(visit, books, token)))
            filler.unlink()
            assert visit(books, token) is None
        books.gate.stop()
        assert "No space left on device" in books.gate.log
        print(dict(books.audit()))


def test_a_torn_record_is_cut_and_the_repair_is_recorded(module_shop, open_books):
    books = open_books(module_shop)
    gate = books.gate
    assert visit(books) is None
    gate.kill()
    [records] = gate.state_dir.glob("ledger/gate-0.*.jsonl")
    with records.open("ab") as file:
        file.write(torn := b'{"kind":"verdict","v":1,"se')
    gate.start()
    gate.stop()
    assert gate.events("repair")[-1]["facts"]["torn_bytes"] == len(torn)
    books.audit()


@pytest.mark.parametrize("into_the_record", [0, 20])
def test_a_cut_cannot_pass_for_a_tear(module_shop, open_books, into_the_record):
    books = open_books(module_shop)
    gate = books.gate
    assert books.write(gate.connect("free")).answer == "done"
    gate.kill()
    [records] = gate.state_dir.glob("ledger/gate-0.*.jsonl")
    (gate.state_dir / "commits/gate-0.log").unlink()
    os.truncate(records, size := records.read_bytes().index(b'{"kind":"verdict"') + into_the_record)
    gate.begin_starting()
    assert gate.process.wait(60) == 2
    assert "shorter than its signed head" in gate.log
    assert records.stat().st_size == size
    with pytest.raises(AssertionError, match="signed head"):
        gate.output("ledger", "verify")


def test_a_commit_outlives_a_power_cut(module_shop, open_books):
    books = open_books(module_shop)
    gate = books.gate
    [records] = gate.state_dir.glob("ledger/gate-0.*.jsonl")
    log, agent = gate.state_dir / "commits/gate-0.log", gate.connect("free")

    def stopped_with_a_logged_commit():
        gate.process.send_signal(signal.SIGCONT)
        assert books.write(agent).answer == "done"
        gate.process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(gate.process.pid).status() == psutil.STATUS_STOPPED)
        return b'"kind":"verdict"' in log.read_bytes()

    eventually(stopped_with_a_logged_commit)
    gate.kill()
    os.truncate(records, records.read_bytes().rindex(b'{"kind":"verdict"'))
    assert "After a power cut" in gate.cli("ledger", "verify").stdout
    gate.start()
    gate.stop()
    assert gate.events("repair")[-1]["facts"]["restored_bytes"]
    books.audit()


def test_a_second_gate_on_the_same_state_is_turned_away(module_shop, open_books):
    books = open_books(module_shop)
    gate = books.gate
    with books.under_load():
        gate.env["SQLGATE_LISTEN"], own = f"127.0.0.1:{free_port()}", gate.env["SQLGATE_LISTEN"]
        seconds = [gate.cli("serve", *more) for more in ([], ["--workers", 2]) if LONG or not more]
        gate.env["SQLGATE_LISTEN"] = own
    for second in seconds:
        assert second.returncode == 2
        assert "is sqlgate already serving from this state folder?" in second.stderr
    gate.stop()
    assert not books.audit()["unanswered"]


def test_sigterm_lets_a_statement_end_and_rolls_back_the_rest(module_shop, open_books):
    books = open_books(module_shop)
    gate = books.gate
    idle, waiting = gate.connect("free"), gate.connect("free")
    with module_shop.connect() as owner:
        owner.execute("CREATE UNIQUE INDEX ON entries (key) WHERE key < 0")
        idle.execute("BEGIN; INSERT INTO entries VALUES (-1, 'open')")
        second = threading.Thread(target=waiting.execute, args=["INSERT INTO entries VALUES (-1, 'drained')"])
        second.start()
        eventually(lambda: owner.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        gate.process.terminate()
        second.join()
    assert gate.process.wait(20) == 0
    assert module_shop.rows("SELECT agent FROM entries") == [("drained",)]
    with pytest.raises(psycopg.errors.AdminShutdown):
        idle.execute("COMMIT")
    assert [row["outcome"] for row in gate.ledger("--text", "-1")] == ["rolled_back", "committed"]
    assert gate.events("stop")


def test_sigterm_under_load_leaves_nothing_to_repair(module_shop, open_books):
    books = open_books(module_shop)
    for _ in range(50 if LONG else 2):
        books.mint()
        with books.under_load():
            books.gate.stop()
        assert books.gate.process.returncode == 0
        assert not books.unsettled()
        books.gate.start()
    print(dict(books.audit()))
    assert not books.gate.events("repair")
