"""A sync waits for more commits only while they keep meeting, for a bounded time, and leaves nobody waiting."""

import asyncio
from types import SimpleNamespace

import pytest
from support.ledger_samples import assert_verifies, opened, statement

from sqlgate.ledger import files, group_commit
from sqlgate.ledger.writer import LedgerError

TURNS = 20


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still unless a test moves it."""
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(group_commit, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def play(tmp_path):
    def play(scene):
        with opened(tmp_path) as ledger:
            asyncio.run(asyncio.wait_for(scene(ledger), 60))

    return play


def commit(ledger):
    ledger.append(statement())
    return ledger.commit()


def signatures(ledger):
    """A sync signs as it begins, so this counts syncs without a wait for the disk."""
    return sum(b'"signature"' in line for line in ledger._records.path.read_bytes().splitlines())


async def crowd(ledger):
    """Commits that meet. Returns the signatures so far."""
    await asyncio.gather(*(commit(ledger) for _ in range(3)))
    return signatures(ledger)


async def keep_busy(ledger):
    for _ in range(TURNS):
        ledger.append(statement())
        await asyncio.sleep(0)


def test_a_lone_commit_does_not_wait(play):
    async def scene(ledger):
        await crowd(ledger)
        await commit(ledger)
        before, lone = signatures(ledger), commit(ledger)
        assert signatures(ledger) == before + 1
        await lone

    play(scene)


def test_commits_share_a_sync_until_the_worker_has_no_more_to_write(play, tmp_path):
    async def scene(ledger):
        before, waiting = await crowd(ledger), []
        for _ in range(3):
            waiting.append(commit(ledger))
            await keep_busy(ledger)
        assert signatures(ledger) == before
        assert ledger.commit_now() is None
        waiting.pop(0).cancel()
        first, second = await asyncio.gather(*waiting)
        assert (signatures(ledger), second.seq) == (before + 1, first.seq + TURNS + 1)

    play(scene)
    assert "0 not yet signed" in assert_verifies(tmp_path)


def test_a_worker_that_stays_busy_syncs_at_the_limit(play, clock):
    async def scene(ledger):
        before, waiting = await crowd(ledger), commit(ledger)
        for syncs in (0, 1):
            clock.now += 0.002
            await keep_busy(ledger)
            assert signatures(ledger) == before + syncs
        await waiting

    play(scene)


def test_closing_settles_the_commits_that_are_being_gathered(play, tmp_path):
    async def scene(ledger):
        before, waiting = await crowd(ledger), [commit(ledger), commit(ledger)]
        assert signatures(ledger) == before
        ledger.close()
        await asyncio.gather(*waiting)

    play(scene)
    assert "0 not yet signed" in assert_verifies(tmp_path)


def test_a_failed_sync_fails_all_that_were_gathered_and_all_that_follow(play, monkeypatch):
    def broken(_):
        raise OSError("the disk has gone")

    async def scene(ledger):
        await crowd(ledger)
        monkeypatch.setattr(files, "sync_data", broken)
        for _ in range(2):
            results = await asyncio.gather(commit(ledger), commit(ledger), return_exceptions=True)
            assert [type(result) for result in results] == [LedgerError] * 2
        failed.append(True)

    failed = []
    with pytest.raises(LedgerError, match="the disk has gone"):  # closing fails too
        play(scene)
    assert failed
