import multiprocessing
import sqlite3
import stat
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sqlgate.store import database
from sqlgate.store.sqlite import BUCKETS_PER_WINDOW, Store, StoreError

NOW = 1_800_000_000.0


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def store(folder):
    with Store(folder) as store:
        yield store


def reserve(store, need, want, now=NOW, limit=10, window=60, key="delete"):
    return store.reserve("bot", key, need=need, want=want, limit=limit, window=window, now=now)


def connect(folder):
    return closing(sqlite3.connect(folder / database.FILE_NAME, isolation_level=None))


def test_files_are_private(store, folder):
    store.set_frozen("bot", True)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()] == [0o600] * 3


def test_derived_keys_are_stable_distinct_and_write_nothing(store, folder, tmp_path):
    with Store(folder) as same, Store(tmp_path / "other") as other:
        assert (same.salt("a"), same.secret("a")) == (store.salt("a"), store.secret("a"))
        assert len({store.salt("a"), store.salt("b"), other.salt("a"), store.secret("a")[:16]}) == 4
        assert not same.changed()


def test_credentials_expire_and_are_revoked(store):
    brief = store.add_credential("bot", b"s1", b"k1", NOW, NOW + 5)
    lasting = store.add_credential("bot", b"s2", b"k2", NOW, None)
    others = store.add_credential("other", b"s3", b"k3", NOW, None)

    def valid(now):
        return [credential.id for credential in store.credentials() if credential.valid_at(now)]

    assert [(c.stored_key, c.server_key) for c in store.credentials("bot")] == [
        (b"s1", b"k1"),
        (b"s2", b"k2"),
    ]
    assert valid(NOW) == [brief, lasting, others]
    assert valid(NOW + 5) == [lasting, others]
    assert store.revoke("bot", others) == []
    assert store.revoke("bot", lasting) == [lasting]
    assert store.revoke("bot") == [brief]
    assert valid(NOW) == [others]


def test_another_stores_write_is_noticed_once(store, folder):
    store.set_frozen("a", True)
    assert not store.changed()
    with Store(folder) as other:
        other.set_frozen("b", True)
        other.set_frozen("a", False)
    assert (store.changed(), store.changed()) == (True, False)
    assert store.frozen() == {"b"}


def test_leases_and_refunds(store):
    first = reserve(store, 1, 7)
    assert (first.amount, first.spent) == (7, 0)
    refused = reserve(store, 4, 4)
    assert (refused.amount, refused.spent) == (0, 7)
    assert reserve(store, 3, 9).amount == 3
    assert reserve(store, 0, 1, limit=5).amount == 0
    assert reserve(store, 1, 1, key="delete:public.orders").amount == 1
    store.refund("bot", "delete", first.bucket, 4)
    assert store.spent("bot", "delete", 60, NOW) == 6


def test_a_late_refund_frees_nothing(store):
    old = reserve(store, 10, 10)
    assert reserve(store, 10, 10, NOW + 61).amount == 10
    store.refund("bot", "delete", old.bucket, 10)
    assert store.spent("bot", "delete", 60, NOW + 61) == 10


def test_spending_survives_a_restart_a_new_window_and_a_clock_set_back(store, folder):
    reserve(store, 10, 10)
    store.close()
    with Store(folder) as again:
        assert reserve(again, 1, 1, NOW + 600, window=3600).amount == 0
        assert reserve(again, 1, 1, NOW - 600).amount == 0


def test_old_buckets_are_removed(store, folder):
    for step in range(2000):
        reserve(store, 1, 1, NOW + step / 10, limit=10**6)
    with connect(folder) as connection:
        assert connection.execute("SELECT count(*) FROM spending").fetchone()[0] <= BUCKETS_PER_WINDOW + 2


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.sampled_from([0.1, 7, 3600]), st.lists(st.tuples(st.floats(0, 0.6), st.integers(1, 6)), max_size=30)
)
def test_spending_expires_never_early_and_at_most_a_bucket_late(tmp_path_factory, window, steps):
    slack = window / BUCKETS_PER_WINDOW + 0.003
    now, granted = NOW, []
    with Store(tmp_path_factory.mktemp("state")) as store:
        for pause, want in steps:
            now += pause * window
            lease = reserve(store, 1, want, now, window=window)
            assert lease.spent >= sum(amount for at, amount in granted if at > now - window)
            assert lease.spent <= sum(amount for at, amount in granted if at > now - window - slack)
            assert lease.amount == min(want, 10 - lease.spent)
            granted.append((now, lease.amount))


def spend(folder):
    with Store(folder) as store:
        return store.salt("bot"), sum(reserve(store, 1, 3, limit=1000).amount for _ in range(200))


def test_processes_share_one_new_store_and_one_budget(folder):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        salts, amounts = zip(*pool.map(spend, [folder] * 4), strict=True)
    assert len(set(salts)) == 1
    assert sum(amounts) == 1000


def test_a_locked_store_fails_and_recovers(folder, monkeypatch):
    monkeypatch.setattr(database, "_LOCK_WAIT_SECONDS", 0.01)
    with Store(folder) as store:
        with connect(folder) as connection:
            connection.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="locked"):
                reserve(store, 1, 1)
        assert reserve(store, 1, 1).amount == 1


def test_a_newer_format_is_refused(store, folder):
    with connect(folder) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreError, match="upgrade sqlgate"):
        Store(folder)


def test_a_damaged_store_is_refused(folder):
    folder.mkdir()
    (folder / database.FILE_NAME).write_text("no database" * 100)
    with pytest.raises(StoreError, match="not a database"):
        Store(folder)
