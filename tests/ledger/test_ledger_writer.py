"""Writing: durability, failures of the disk, and opening after a crash."""

import asyncio
import errno
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.ledger_samples import FIRST, assert_verifies, crash, failure, listed, opened, statement, verdict, write
from support.waiting import eventually

from sqlgate.errors import SqlgateError
from sqlgate.ledger import files, writer
from sqlgate.ledger.checkpoints import read_head
from sqlgate.ledger.operator import record_action
from sqlgate.ledger.records import Details, End, Event
from sqlgate.ledger.writer import Ledger, LedgerError


def sync(ledger):
    async def wait():
        await ledger.sync()

    asyncio.run(wait())


def head_seq(state):
    return read_head(state / "heads/gate-0.head").seq


def test_files_are_private_and_values_stay_out_of_the_chain(tmp_path):
    state = tmp_path / "state"
    write(state, *[(statement(), Details("SELECT 'secret'")) for _ in range(2)])
    for path in (state, *state.rglob("*")):
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)
    assert b"secret" not in (state / "ledger" / FIRST).read_bytes()
    salts = {json.loads(line)["salt"] for line in (state / "details" / FIRST).read_text().splitlines()}
    assert [len(salt) for salt in salts] == [32, 32]


def test_a_chain_has_one_writer(tmp_path):
    with opened(tmp_path), pytest.raises(SqlgateError, match="another process"):
        Ledger(tmp_path, "gate-0")


def test_simultaneous_first_uses_share_one_key(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(record_action, tmp_path, "agent url", "bot", ttl=n) for n in range(5)]
        jobs += [pool.submit(write, tmp_path, statement(), chain=f"gate-{n}") for n in range(3)]
    for job in jobs:
        job.result()
    assert_verifies(tmp_path)
    facts = [row["facts"] for row in listed(tmp_path, "show", "--events") if row["kind"] == "event"]
    assert sorted(fact["ttl"] for fact in facts) == list(range(5))
    assert all(fact["os_user"] for fact in facts)


def test_syncs_are_grouped_and_the_head_waits_for_the_disk(tmp_path, monkeypatch):
    disk = threading.Event()
    monkeypatch.setattr(files, "sync_data", lambda _: disk.wait())

    async def commit_many(ledger):
        futures = []
        for _ in range(10):
            ledger.append(statement())
            futures.append(ledger.sync())
        futures.pop(3).cancel()
        await asyncio.sleep(0)
        early = head_seq(tmp_path), any(future.done() for future in futures)
        disk.set()
        await asyncio.gather(*futures)
        assert early == (0, False)
        assert head_seq(tmp_path) == 12  # ten records and two checkpoints
        await ledger.commit()  # with nothing new, it adds no checkpoint

    with opened(tmp_path) as ledger:
        asyncio.run(commit_many(ledger))
    assert head_seq(tmp_path) == 12


def test_closing_settles_the_syncs_under_way(tmp_path):
    async def close_early(ledger):
        futures = [(ledger.append(statement()), ledger.sync())[1] for _ in range(3)]
        ledger.close()
        await asyncio.gather(*futures)

    with opened(tmp_path) as ledger:
        asyncio.run(close_early(ledger))
    assert "0 not yet signed" in assert_verifies(tmp_path)
    with pytest.raises(LedgerError, match="closed"):
        ledger.flush()


@pytest.mark.parametrize("room", range(0, 1100, 100))
def test_writing_resumes_after_a_full_disk(tmp_path, monkeypatch, room):
    real_write = os.write

    def scarce_write(descriptor, data):
        nonlocal room
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        count = real_write(descriptor, data[: min(room, 70)])
        room -= count
        return count

    with opened(tmp_path) as ledger:
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", scarce_write)
            for number in range(3):
                ledger.append(statement(), Details(f"SELECT {number}"))
            with pytest.raises(LedgerError, match="No space"):
                sync(ledger)
        assert head_seq(tmp_path) == 0
        assert_verifies(tmp_path)
        sync(ledger)
        assert "0 not yet signed" in assert_verifies(tmp_path)
    assert [row["sql"] for row in listed(tmp_path, "show")] == ["SELECT 0", "SELECT 1", "SELECT 2"]


def refuse(*_):
    raise OSError(errno.EIO, "Input/output error")


def test_the_buffer_is_bounded_while_the_disk_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BUFFER_BYTES", 1000)
    with opened(tmp_path) as ledger, monkeypatch.context() as patch:
        patch.setattr(os, "write", refuse)
        with pytest.raises(LedgerError):
            for _ in range(10):
                ledger.append(statement())
    assert_verifies(tmp_path)


def test_a_failed_sync_is_not_retried(tmp_path, monkeypatch):
    ledger = Ledger(tmp_path, "gate-0")
    ledger.append(statement())
    with monkeypatch.context() as patch, pytest.raises(LedgerError, match="Input/output"):
        patch.setattr(files, "sync_data", refuse)
        sync(ledger)
    for attempt in (lambda: sync(ledger), ledger.flush, ledger.close):
        with pytest.raises(LedgerError, match="restart"):
            attempt()
    assert head_seq(tmp_path) == 0
    write(tmp_path, statement())
    assert_verifies(tmp_path)


def test_a_segment_that_cannot_begin_fails_the_sync_and_no_more(tmp_path, monkeypatch):
    with opened(tmp_path) as ledger:
        with monkeypatch.context() as patch:
            patch.setattr(writer, "SEGMENT_BYTES", 1)
            (blocker := tmp_path / "ledger/gate-0.000000000002.jsonl").mkdir()
            ledger.append(statement())
            with pytest.raises(LedgerError, match="new ledger segment"):
                sync(ledger)
        blocker.rmdir()
        sync(ledger)
    assert "0 not yet signed" in assert_verifies(tmp_path)


def test_a_record_that_cannot_be_encoded_leaves_no_trace(tmp_path):
    with opened(tmp_path) as ledger:
        with pytest.raises(LedgerError):
            ledger.append(Event("login", agent="\ud800"), Details("x"))
        assert ledger.append(statement(), Details("y")) == 1
    assert_verifies(tmp_path)


@pytest.mark.parametrize("folder", ["ledger", "details"])
def test_a_torn_end_is_cut_and_the_repair_recorded(tmp_path, folder):
    write(tmp_path, statement())
    ledger = Ledger(tmp_path, "gate-0")
    for _ in range(2):
        ledger.append(statement(), Details("SELECT 1"))
    crash(ledger)
    path = tmp_path / folder / FIRST
    os.truncate(path, path.stat().st_size - 9)
    assert "1 not yet signed" in assert_verifies(tmp_path)
    write(tmp_path)
    assert "0 not yet signed" in assert_verifies(tmp_path)
    repair = listed(tmp_path, "show", "--events")[-1]
    assert (repair["event"], repair["facts"]["unsigned_records"]) == ("repair", 1)
    assert repair["facts"]["torn_bytes"] > 0


@pytest.mark.parametrize(
    "tamper",
    [
        lambda state: os.truncate(state / "ledger" / FIRST, (state / "ledger" / FIRST).stat().st_size - 1),
        lambda state: os.truncate(state / "ledger" / FIRST, 0),
        lambda state: os.truncate(state / "details" / FIRST, 0),
        lambda state: (state / "ledger" / FIRST).unlink(),
        lambda state: (state / "heads/gate-0.head").unlink(),
        lambda state: (state / "heads/manifest.json").unlink(),
        lambda state: [path.unlink() for path in state.glob("*/gate-0.*")],
    ],
)
def test_a_restart_cannot_hide_a_cut(tmp_path, tamper):
    write(tmp_path, (statement(), Details("SELECT 1")))
    tamper(tmp_path)
    with pytest.raises(LedgerError, match="damaged"):
        Ledger(tmp_path, "gate-0")
    failure(tmp_path)


def test_unsettled_verdicts_outlive_restarts_and_rotation(tmp_path):
    with opened(tmp_path) as ledger:
        ledger.append(verdict(connection="old", xid=7))
        ledger.append(End("old", 1, "rolled_back", after=1))
        ledger.append(verdict(allowed=False, connection="refused"))
        ledger.append(verdict(connection="done"))
        ledger.begin_segment()
        assert ledger.unsettled() == []
    ledger = Ledger(tmp_path, "gate-0")
    ledger.append(End("done", 1, "committed"))
    ledger.append(verdict(connection="new", xid=8))
    crash(ledger)
    with opened(tmp_path) as ledger:
        assert [found.xid for found in ledger.unsettled()] == [7, 8]
        ledger.append(End("old", 1, "committed", recovered=True))
    with opened(tmp_path) as ledger:
        assert [found.xid for found in ledger.unsettled()] == [8]


BUSY_WRITER = """
import asyncio, pathlib, sys
from sqlgate.ledger import writer
from sqlgate.ledger.records import Details, Event

async def main():
    writer.SEGMENT_BYTES = 50_000
    ledger = writer.Ledger(pathlib.Path(sys.argv[1]), "gate-0")
    while True:
        for _ in range(5):
            ledger.append(Event("login"), Details("x" * 200))
            ledger.flush()
            await asyncio.sleep(0.001)
        await ledger.sync()

asyncio.run(main())
"""


def test_a_live_ledger_verifies_and_so_does_a_killed_one(tmp_path):
    write(tmp_path, statement())
    for _ in range(3):
        goal = head_seq(tmp_path) + 300
        process = subprocess.Popen([sys.executable, "-c", BUSY_WRITER, tmp_path])
        try:
            eventually(lambda goal=goal: assert_verifies(tmp_path) and head_seq(tmp_path) > goal)
        finally:
            process.kill()
            process.wait()
        assert_verifies(tmp_path)
    assert list((tmp_path / "ledger").glob("*.gz"))
