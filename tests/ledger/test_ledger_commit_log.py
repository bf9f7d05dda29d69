"""A commit is durable once it is in the commit log, whatever a power cut leaves of the segment."""

import asyncio
import json
import os
import random
import shutil

import pytest
from support.ledger_samples import FIRST, assert_verifies, crash, failure, listed, statement, write

from sqlgate.ledger import commit_log, files, syncer, writer
from sqlgate.ledger.records import Details
from sqlgate.ledger.writer import Ledger, LedgerError

LOG = "commits/gate-0.log"


@pytest.fixture
def synced(monkeypatch):
    """Each file's content at its last sync, by inode."""
    found = {}

    def sync_data(descriptor):
        found[os.fstat(descriptor).st_ino] = os.pread(descriptor, 1 << 30, 0)

    for module in (files, syncer, commit_log):
        monkeypatch.setattr(module, "sync_data", sync_data)
    return found


def cut_power(state, synced, chance):
    """What was not synced may have reached the disk in part, as zeros, or not at all."""
    for path in (state / "ledger" / FIRST, state / "details" / FIRST):
        kept, now = synced.get(path.stat().st_ino, b""), path.read_bytes()
        rest = now[len(kept) : chance.randint(len(kept), len(now))]
        path.write_bytes(kept + chance.choice([rest, bytes(len(rest)), b""]))
    if (log := state / LOG).exists():
        log.write_bytes(synced.get(log.stat().st_ino, b""))


async def commit(ledger, sql, how="commit"):
    ledger.append(statement(), Details(sql))
    if how != "commit_now" or not ledger.commit_now():
        await (ledger.sync() if how == "sync" else ledger.commit())


def commit_and_crash(state, sql):
    ledger = Ledger(state, "gate-0", commits=True)
    asyncio.run(commit(ledger, sql))
    crash(ledger)


def recorded(state):
    return [row["sql"] for row in listed(state, "show")]


@pytest.mark.parametrize("seed", range(25))
def test_every_commit_survives(tmp_path, monkeypatch, synced, seed):
    monkeypatch.setattr(commit_log, "LOG_BYTES", 8000)
    chance, ledger = random.Random(seed), Ledger(tmp_path, "gate-0", commits=True)
    texts = [f"SELECT {n} {'x' * chance.choice([0, 0, 0, 900, 9000])}" for n in range(chance.randint(1, 20))]

    async def work():
        for sql in texts:
            await commit(ledger, sql, chance.choice(["commit", "commit_now"] * 4 + ["sync"]))
            await asyncio.sleep(0)

    asyncio.run(work())
    crash(ledger)
    cut_power(tmp_path, synced, chance)
    write(tmp_path)
    assert "0 not yet signed" in assert_verifies(tmp_path)
    assert recorded(tmp_path) == texts
    assert not (tmp_path / LOG).exists()


def test_a_commit_syncs_one_file_and_a_sync_leaves_no_copy(tmp_path, synced):
    ledger = Ledger(tmp_path, "gate-0", commits=True)
    synced.clear()
    asyncio.run(commit(ledger, "SELECT 'secret'"))
    assert list(synced) == [(tmp_path / LOG).stat().st_ino]
    assert b"secret" in (tmp_path / LOG).read_bytes()

    async def sync():
        await ledger.sync()

    asyncio.run(sync())
    assert not any((tmp_path / LOG).read_bytes())
    assert b"secret" in synced[(tmp_path / "details" / FIRST).stat().st_ino]
    ledger.close()


def test_verify_finds_a_lost_commit_that_no_head_names(tmp_path):
    ledger = Ledger(tmp_path, "gate-0", commits=True)
    head = (tmp_path / "heads/gate-0.head").read_bytes()
    asyncio.run(commit(ledger, "SELECT 1"))
    crash(ledger)
    (tmp_path / "heads/gate-0.head").write_bytes(head)
    os.truncate(tmp_path / "ledger" / FIRST, 0)
    assert "After a power cut" in failure(tmp_path)
    write(tmp_path)
    assert recorded(tmp_path) == ["SELECT 1"]


def test_a_restart_writes_again_what_a_failed_sync_may_have_dropped(tmp_path):
    commit_and_crash(tmp_path, "SELECT 1")
    os.utime(path := tmp_path / "ledger" / FIRST, (0, 0))
    write(tmp_path)
    assert path.stat().st_mtime


def test_the_head_on_disk_leaves_a_segment_before_that_is_compressed(tmp_path, monkeypatch, synced):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 100)
    ledger = Ledger(tmp_path, "gate-0", commits=True)
    asyncio.run(commit(ledger, "SELECT 1"))
    assert json.loads(synced[(tmp_path / "heads/gate-0.head").stat().st_ino])["segment"] == ledger.segment > 1
    ledger.close()


def test_a_torn_frame_is_not_believed(tmp_path):
    commit_and_crash(tmp_path, "SELECT 'true'")
    (tmp_path / LOG).write_bytes((tmp_path / LOG).read_bytes().replace(b"'true'", b"'torn'"))
    write(tmp_path)
    assert recorded(tmp_path) == ["SELECT 'true'"]


def test_a_new_ledger_takes_nothing_from_an_old_log(tmp_path):
    commit_and_crash(tmp_path, "SELECT 'old'")
    for folder in ("ledger", "details", "heads", "keys"):
        shutil.rmtree(tmp_path / folder)
    for sql in ("SELECT 1", "SELECT 2"):
        write(tmp_path, (statement(), Details(sql)))
    assert_verifies(tmp_path)
    assert recorded(tmp_path) == ["SELECT 1", "SELECT 2"]


@pytest.mark.parametrize("how", ["commit", "commit_now"])
def test_a_log_that_cannot_be_synced_stops_commits(tmp_path, monkeypatch, how):
    def refuse(_):
        raise OSError("no disk")

    ledger = Ledger(tmp_path, "gate-0", commits=True)
    with monkeypatch.context() as patch, pytest.raises(LedgerError, match="no disk"):
        patch.setattr(commit_log, "sync_data", refuse)
        asyncio.run(commit(ledger, "SELECT 1", how))
    with pytest.raises(LedgerError, match="restart"):
        asyncio.run(commit(ledger, "SELECT 2", how))
    with pytest.raises(LedgerError, match="restart"):
        ledger.close()
