"""The disk under the ledger: its reserve, its locks, its cache, and what `serve` deletes from it."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
import time
from pathlib import Path

import psycopg
import pytest
from support.ledger_samples import assert_verifies, listed, opened, statement, write
from support.stores import Site
from support.waiting import eventually

from sqlgate.errors import SqlgateError
from sqlgate.ledger import reserve
from sqlgate.ledger.files import LedgerError
from sqlgate.store.store import Store

SMALL_DISK = os.environ.get("SQLGATE_TEST_SMALL_DISK")
POLICY = '[agents.bot]\ntables.tickets = "select"\n[agents.other]\n'


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_writer_that_ran_out_of_space_leaves_the_reserve_to_its_borrower(tmp_path, monkeypatch):
    with opened(tmp_path) as ledger:
        reserve.keep(tmp_path)
        size = (tmp_path / "reserve").stat().st_size
        ledger.append(statement())
        with monkeypatch.context() as patch, pytest.raises(LedgerError):
            patch.setattr(os, "write", failing(errno.ENOSPC))
            ledger.flush()
        with reserve.borrowed(tmp_path), pytest.raises(LedgerError, match="No space"):
            reserve.keep(tmp_path)
            assert 0 < (tmp_path / "reserve").stat().st_size < size
            ledger.flush()
        assert (tmp_path / "reserve").stat().st_size == size
    assert len(listed(tmp_path, "show")) == 1


@pytest.mark.parametrize("flock", [failing(errno.ENOLCK), lambda *_: None])
def test_a_folder_without_working_locks_is_refused(tmp_path, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(SqlgateError, match=r"cannot lock .* local disk"):
        write(tmp_path, statement())


def test_where_fsync_stops_at_the_drives_cache_the_drive_is_flushed(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: flushed.append(os.fstat(descriptor).st_ino))
    for plain in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, plain, failing(errno.EIO), raising=False)
    write(tmp_path, statement())
    assert {path.stat().st_ino for path in (*tmp_path.glob("ledger/*"), *tmp_path.glob("heads/*"))} <= set(flushed)
    with Store(Site(tmp_path)) as store:
        assert store._database.run("PRAGMA fullfsync") == [(1,)]


def test_serve_deletes_expired_credentials_and_of_the_ledger_only_what_it_is_told_to(start_gate):
    gate = start_gate(POLICY)
    gate.connect("bot").execute("SELECT 'private' FROM tickets LIMIT 1")
    gate.stop()
    with Store(Site(gate.state_dir)) as store:
        old, recent = (store.add_credential("other", b"", b"", 0, time.time() - age) for age in (90_000, 80_000))
        gate.start()
        eventually(lambda: not store.credentials_by_id([old]))
        assert store.credentials_by_id([recent])
    assert "private" in gate.ledger()[0]["sql"]
    gate.rewrite_policy(f'retention.details = "1s"\n{gate.config.read_text()}')
    eventually(lambda: "pruned the ledger" in gate.log, timeout=60)
    gate.stop()
    [row] = gate.ledger()
    assert "private" not in row["sql"]
    assert_verifies(gate.state_dir)


@pytest.mark.skipif(not SMALL_DISK, reason="set SQLGATE_TEST_SMALL_DISK to a file system of a few megabytes")
@pytest.mark.parametrize("is_serving", [True, False])
def test_freeze_and_prune_work_on_a_full_disk(start_gate, is_serving):
    assert shutil.disk_usage(SMALL_DISK).total <= 64 << 20, "this test would fill it"

    def fill():
        with contextlib.suppress(OSError), (Path(folder) / "filler").open("ab", buffering=0) as filler:
            while filler.write(bytes(1024)):
                pass

    def is_served():
        with contextlib.suppress(psycopg.Error), gate.connect("bot") as connection:
            for _ in range(10):
                connection.execute("SELECT %s::text IS NULL", [os.urandom(50_000).hex()])
            return True

    with tempfile.TemporaryDirectory(dir=SMALL_DISK) as folder:
        gate = start_gate(POLICY, env={"SQLGATE_STATE_DIR": folder})
        while is_served():
            pass
        assert "No space left" in gate.log
        fill()
        eventually(lambda: "MB left" in gate.log)
        if not is_serving:
            gate.kill()
        fill()
        assert "other is frozen" in gate.output("agent", "freeze", "other")
        fill()
        gate.output("ledger", "prune", "--records", "1ms")
        if not is_serving:
            gate.start()
        eventually(is_served)
        gate.stop()
        assert_verifies(folder)
        assert listed(folder, "show", "--events", "--text", "agent freeze")
