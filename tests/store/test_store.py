import asyncio
import itertools
import multiprocessing
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.stores import Site, store_database
from support.waiting import eventually

from sqlgate.store import database, link, local
from sqlgate.store.keyring import Keyring
from sqlgate.store.model import BUCKETS_PER_WINDOW, Credential, budget_key, budget_share, new_credential_id
from sqlgate.store.store import Store, StoreError
from sqlgate.store.waiting import bridged

NOW = 1_800_000_000.0
IDLE_TIMEOUT = link._SETTINGS["idle_in_transaction_session_timeout"]


@pytest.fixture(autouse=True)
def no_deadlines(monkeypatch):
    """A busy machine must not pass for a silent store. A test that wants a deadline sets its own."""
    monkeypatch.setattr(local, "_LOCK_WAIT_SECONDS", 600)
    monkeypatch.setattr(link, "_SILENCE_SECONDS", 600)
    monkeypatch.setattr(link, "_HEARTBEAT_SECONDS", 600)
    monkeypatch.setitem(link._SETTINGS, "statement_timeout", "0")
    monkeypatch.setitem(link._SETTINGS, "idle_in_transaction_session_timeout", "0")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def local_site(folder):
    return Site(folder)


@pytest.fixture
def shared_site(folder, postgres):
    with store_database(postgres) as url:
        yield Site(folder, url, postgres.url())


@pytest.fixture(params=["local", "shared"])
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


@pytest.fixture
def store(site):
    with Store(site) as store:
        yield store


def reserve(store, need, want, now=NOW, limit=10, window=60, key="delete"):
    return store.reserve("bot", key, need=need, want=want, limit=limit, window=window, now=now)


def connect(folder):
    return closing(sqlite3.connect(folder / local.FILE_NAME, isolation_level=None))


def test_files_are_private(local_site, folder):
    with Store(local_site) as store:
        store.set_frozen("bot", True)
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert [stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()] == [0o600] * 3


def test_derived_keys_are_stable_distinct_and_write_nothing(store, site, tmp_path):
    with Store(site) as same, Store(Site(tmp_path / "other")) as other:
        assert (same.salt("a"), same.secret("a")) == (store.salt("a"), store.secret("a"))
        assert len({store.salt("a"), store.salt("b"), other.salt("a"), store.secret("a")[:16]}) == 4
        assert not same.changed()


def test_credentials_expire_and_are_revoked(store):
    brief = store.add_credential("bot", b"s1", b"k1", NOW, NOW + 5)
    lasting = store.add_credential("bot", b"s2", b"k2", NOW + 1, None)
    others = store.add_credential("other", b"s3", b"k3", NOW + 2, None)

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


def test_freezes_and_revocations_are_noticed_once_and_spending_is_not(store, site):
    with Store(site) as other:
        other.add_credential("a", b"s", b"k", NOW, None)
        reserve(other, 1, 1)
        assert not store.changed()
        for change in (lambda: other.set_frozen("b", True), lambda: other.revoke("a")):
            change()
            eventually(store.changed)
            assert not store.changed()
    assert store.frozen() == {"b"}


def test_a_grant_is_decided_once_and_spent_once(store, site):
    request = store.grants.add("bot", "pending", "f", {"t": {"delete": 5}}, {"why": "%s ? \0"}, NOW, 60)
    assert store.grants.requests(NOW) == [request] == [store.grants.standing("bot", ["f"], NOW)]
    assert not store.grants.spend(request.id, NOW)
    assert store.grants.decide(request.id, "approved", "ann", NOW + 30)
    assert not store.grants.decide(request.id, "rejected", "bob", NOW + 30)

    def spend(_):
        with Store(site) as other:
            return other.grants.spend(request.id, NOW + 80)

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(spend, range(8))) == 1


def test_a_requests_rows_go_when_it_expires_or_is_superseded(store):
    ids = [store.grants.add("bot", "pending", "f", {}, {}, NOW, lasts).id for lasts in (10, 60, 60)]
    for each in ids:
        store.grants.add_rows(each, b"\0\xff")
    store.grants.supersede(ids[1])
    store.grants.delete_expired_rows(NOW + 30)
    assert [store.grants.rows(each) for each in ids] == [None, None, b"\0\xff"]


def test_notes_history_and_approvers(store):
    store.expiring_keys.post_all("topic", ["a", "b"], NOW, 1.5)
    store.expiring_keys.post("topic", "b", NOW, 5)
    assert [store.expiring_keys.notes("topic", NOW + later) for later in (1, 2, 6)] == [{"a", "b"}, {"b"}, set()]
    store.add_history("bot", ["x", "y", "x"])
    assert store.history("bot") == {"x", "y"}
    approvers = store.approvers
    approvers.enroll("ann", "secret")
    assert [approvers.attempt("ann", NOW) for _ in range(6)] == [True] * 5 + [False]
    assert [approvers.use("ann", 7), approvers.use("ann", 7)] == [True, False]


def test_a_transaction_that_raises_keeps_nothing(store):
    with pytest.raises(StoreError), store.exclusively("scope"):
        store.expiring_keys.post("topic", "a", NOW, 5)
        store.history("\ud800")
    assert store.expiring_keys.notes("topic", NOW) == set()


def test_leases_and_refunds(store):
    first = reserve(store, 1, 7)
    assert (first.amount, first.spent) == (7, 0)
    refused = reserve(store, 4, 4)
    assert (refused.amount, refused.spent) == (0, 7)
    assert reserve(store, 3, 9).amount == 3
    assert reserve(store, 0, 1, limit=5).amount == 0
    assert reserve(store, 1, 1, key="delete:public.orders").amount == 1
    store.refund("bot", "delete", first, 4)
    assert store.spent("bot", "delete", 60, NOW) == 6


def test_a_late_refund_frees_nothing(store):
    old = reserve(store, 10, 10)
    assert reserve(store, 10, 10, NOW + 61).amount == 10
    store.refund("bot", "delete", old, 10)
    assert store.spent("bot", "delete", 60, NOW + 61) == 10


def test_a_reset_forgets_one_quantity_and_voids_its_leases(store):
    stale, _ = reserve(store, 6, 6), reserve(store, 2, 2, key="delete:public.orders")
    other = reserve(store, 3, 3, key="update")
    store.reset_budgets("bot", ["delete"])
    assert store.changed()
    fresh = reserve(store, 10, 10)
    for key, lease, amount in (("delete", stale, 6), ("delete", fresh, 1), ("update", other, 1)):
        store.refund("bot", key, lease, amount)
    assert [store.spent("bot", key, 60, NOW) for key in ("delete", "delete:public.orders", "update")] == [9, 0, 2]
    assert [reset[:2] for reset in store.budget_resets()] == [("bot", "delete")]


def test_the_time_to_retry_is_the_first_at_which_it_fits(store):
    for second in (0, 10, 20):
        reserve(store, 3, 3, NOW + second)
    at = store.falls_to("bot", "delete", 10 - 5, 60, NOW + 30)
    assert [reserve(store, 5, 5, moment).amount for moment in (at - 0.002, at)] == [0, 5]


@pytest.mark.parametrize("minted_read_only", [False, True])
def test_exposure_is_kept_apart_from_a_credentials_own_narrowing(store, minted_read_only):
    credential = store.add_credential("bot", b"s", b"k", NOW, None, minted_read_only)
    for exposed in (True, False):
        assert [store.set_exposed(credential, exposed) for _ in range(2)] == [True, False]
        [found] = store.credentials()
        assert (found.read_only, found.exposed, store.is_exposed(credential)) == (minted_read_only, exposed, exposed)


def test_spending_survives_a_restart_a_new_window_and_a_clock_set_back(store, site):
    reserve(store, 10, 10)
    store.close()
    with Store(site) as again:
        assert reserve(again, 1, 1, NOW + 600, window=3600).amount == 0
        assert reserve(again, 1, 1, NOW - 600).amount == 0


DAYS = 10 * 86_400


@pytest.mark.parametrize("noticed_by", ["the gate", "the next statement"])
def test_what_was_spent_in_a_forward_jump_counts_for_one_window_after_it(store, noticed_by):
    assert reserve(store, 10, 10, NOW + DAYS).amount == 10
    if noticed_by == "the gate":
        store.notice_clock(NOW)
        store.notice_clock(NOW + 30)  # a restart
    else:
        assert reserve(store, 1, 1).amount == 0
    assert reserve(store, 1, 1, NOW + 59).amount == 0
    assert store.falls_to("bot", "delete", 9, 60, NOW + 59) == pytest.approx(NOW + 60, abs=0.01)
    assert store.spent("bot", "delete", 60, NOW + 61) == 0
    assert reserve(store, 10, 10, NOW + 61).amount == 10
    assert reserve(store, 10, 10, NOW + DAYS).amount == 10
    assert reserve(store, 1, 1, NOW + 200).amount == 0


def test_a_backward_jump_frees_nothing_and_nor_does_its_correction(store):
    reserve(store, 10, 10)
    store.notice_clock(NOW - DAYS)
    assert [reserve(store, 1, 1, at).amount for at in (NOW - DAYS, NOW - DAYS + 30, NOW + 40, NOW + 61)] == [0, 0, 0, 1]


def test_a_note_from_a_forward_jump_is_void(store):
    store.expiring_keys.post("connections bot", "seat", NOW + DAYS, 9)
    assert store.expiring_keys.notes("connections bot", NOW) == set()


def test_a_new_or_recently_used_credential_is_found_without_trying_the_others(store):
    store.add_indexes()
    ids = [store.add_credential("bot", b"%d" % n, b"", NOW + n, NOW + 500 if n % 2 else None) for n in range(200)]
    keyring = Keyring(store)

    def tries(number, now=NOW):
        tried = []

        async def prove(salt, verifiers):
            tried.append([*itertools.takewhile(lambda keys: keys[0] != b"%d" % number, verifiers)])
            return len(tried[0])

        assert asyncio.run(keyring.identify("bot", now, prove)).id == ids[number]
        return len(tried[0])

    assert tries(199) == 0
    assert tries(0) > 190
    assert tries(0) <= 1
    store.revoke("bot", ids[0])
    for invalid, now in ((0, NOW), (199, NOW + 500), (1, NOW + 500)):
        with pytest.raises(IndexError):
            tries(invalid, now)
    assert [store.delete_credentials(at, 70) for at in (NOW + 499, NOW + 500, NOW + 500)] == [0, 70, 30]
    assert [one.id for one in store.credentials()] == ids[::2]


def test_an_old_sqlite_is_refused(local_site, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(StoreError, match=r"needs 3\.35"):
        Store(local_site)


def test_old_buckets_are_removed(store):
    for step in range(600):
        reserve(store, 1, 1, NOW + step / 5, limit=10**12)
    assert store._database.run("SELECT count(*) FROM spending")[0][0] <= BUCKETS_PER_WINDOW * 1.05


def test_a_worker_that_read_the_clock_earlier_still_sees_what_was_spent_by_then(store):
    reserve(store, 10, 10)
    assert reserve(store, 1, 1, NOW + 60.5).amount == 1
    assert reserve(store, 1, 1, NOW + 59.5).amount == 0


@settings(
    derandomize=True,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from([0.1, 7, 3600]), st.lists(st.tuples(st.floats(0, 0.6), st.integers(1, 6)), max_size=30))
def test_spending_expires_never_early_and_at_most_a_bucket_late(store, window, steps):
    slack = window / BUCKETS_PER_WINDOW + 0.003
    now, granted = NOW, []
    store._database.run("DELETE FROM spending")
    for pause, want in steps:
        now += pause * window
        lease = reserve(store, 1, want, now, window=window)
        assert lease.spent >= sum(amount for at, amount in granted if at > now - window)
        assert lease.spent <= sum(amount for at, amount in granted if at > now - window - slack)
        assert lease.amount == min(want, 10 - lease.spent)
        granted.append((now, lease.amount))


def spend(site):
    with Store(site) as store:
        return store.salt("bot"), sum(reserve(store, 1, 3, limit=1000).amount for _ in range(200))


def test_processes_share_one_new_store_and_one_budget(site):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        salts, amounts = zip(*pool.map(spend, [site] * 4), strict=True)
    assert len(set(salts)) == 1
    assert sum(amounts) == 1000


def test_a_locked_store_fails_and_recovers(folder, monkeypatch):
    monkeypatch.setattr(local, "_LOCK_WAIT_SECONDS", 0.01)
    with Store(Site(folder)) as store:
        with connect(folder) as connection:
            connection.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="locked"):
                reserve(store, 1, 1)
        assert reserve(store, 1, 1).amount == 1


@pytest.mark.parametrize("kind", ["local_site", "shared_site"])
def test_a_store_of_format_1_keeps_its_contents_and_gains_request_rows(request, kind, monkeypatch):
    site = request.getfixturevalue(kind)
    with monkeypatch.context() as released:
        released.setattr(database, "_MIGRATIONS", database._MIGRATIONS[:1])
        with Store(site) as store:
            store.set_frozen("bot", True)
            secret = store.secret("purpose")
    with Store(site) as store:
        store.grants.add_rows("request", b"sealed")
        assert (store.frozen(), store.secret("purpose"), store.grants.rows("request")) == ({"bot"}, secret, b"sealed")


def test_a_newer_format_is_refused(folder):
    Store(Site(folder)).close()
    with connect(folder) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreError, match="upgrade sqlgate"):
        Store(Site(folder))


def test_a_damaged_store_is_refused(folder):
    folder.mkdir()
    (folder / local.FILE_NAME).write_text("no database" * 100)
    with pytest.raises(StoreError, match="not a database"):
        Store(Site(folder))


def test_one_budgets_lock_leaves_the_others_free(shared_site):
    with Store(shared_site) as one, Store(shared_site) as other, one.exclusively("budget bot delete"):
        assert reserve(other, 1, 1, key="update").amount == 1


def test_a_gate_that_vanishes_with_a_lock_loses_it_and_its_work(shared_site, monkeypatch):
    with Store(shared_site) as other:
        monkeypatch.setitem(link._SETTINGS, "idle_in_transaction_session_timeout", IDLE_TIMEOUT)
        with Store(shared_site) as one:
            with pytest.raises(StoreError), one.exclusively("budget bot delete"):
                one.expiring_keys.post("topic", "a", NOW, 5)
                assert reserve(other, 1, 1).amount == 1
            assert eventually(lambda: works(one))
            assert one.expiring_keys.notes("topic", NOW) == set()


def test_a_locked_table_fails_only_the_calls_that_need_it(shared_site):
    with Store(shared_site) as store, psycopg.connect(shared_site.store) as blocker:
        store.hurry(0.2)
        blocker.execute("LOCK sqlgate.operators")
        with pytest.raises(StoreError, match=r"no answer in 0\.2 seconds"):
            store.operators.by_name()
        store.hurry(60)
        assert not store.changed()
        assert works(store)
        with Store(shared_site) as other:
            other.set_frozen("bot", False)
        eventually(store.changed)


def test_a_call_that_waits_leaves_the_loop_free_and_outlasts_a_cancellation(shared_site):
    heard = []

    async def ask(store):
        heard.append(store.frozen())
        await asyncio.Event().wait()

    async def main(store, blocker):
        asking = asyncio.create_task(bridged(ask(store)))
        await asyncio.sleep(0)
        asking.cancel()
        await asyncio.sleep(0)
        assert (heard, asking.done()) == ([], False)
        blocker.rollback()
        await asyncio.wait([asking])
        assert (heard, asking.cancelled()) == ([set()], True)

    with Store(shared_site) as store, psycopg.connect(shared_site.store) as blocker:
        blocker.execute("LOCK sqlgate.frozen")
        asyncio.run(main(store, blocker))


def test_a_dropped_idle_connection_is_replaced_and_misses_no_freeze(shared_site):
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with Store(shared_site) as store, psycopg.connect(shared_site.store) as admin:
        assert not store.changed()
        admin.execute(f"SELECT pg_terminate_backend(pid, 60000) {others} AND usename = current_user")
        with Store(shared_site) as other:
            other.revoke("bot")
        eventually(lambda: works(store))
        eventually(store.changed)


def works(store):
    try:
        return store.frozen() == set()
    except StoreError:
        return False


def test_a_freeze_is_heard_without_asking(shared_site):
    with Store(shared_site) as one, Store(shared_site) as other:
        assert not one.changed()
        with psycopg.connect(shared_site.store) as blocker:
            blocker.execute("LOCK sqlgate.revision")
            assert not any(one.changed() for _ in range(1000))
        other.set_frozen("bot", True)
        eventually(one.changed)


def test_a_folder_that_has_used_a_shared_store_refuses_the_local_one(shared_site, folder):
    Store(shared_site).close()
    with pytest.raises(StoreError, match="SQLGATE_STORE"):
        Store(Site(folder))
    assert not (folder / local.FILE_NAME).exists()


def test_nothing_is_installed_in_the_guarded_database(shared_site):
    with pytest.raises(StoreError, match="is the guarded database"):
        Store(replace(shared_site, upstream=shared_site.store.replace("127.0.0.1", "localhost")))
    with psycopg.connect(shared_site.store) as connection:
        assert connection.execute("SELECT to_regnamespace('sqlgate')").fetchone() == (None,)


def test_a_newer_shared_format_is_refused(shared_site):
    with Store(shared_site) as store:
        store._database.run("UPDATE version SET value = 99")
    with pytest.raises(StoreError, match="upgrade sqlgate"):
        Store(shared_site)


@pytest.mark.parametrize("url", ["postgresql://u:hunter2%zz@h/d", "password=x hunter2", "mysql://u:hunter2@h/d"])
def test_a_bad_url_is_named_without_its_password(folder, url):
    with pytest.raises(StoreError, match=r"^store: ") as refused:
        Store(Site(folder, url))
    assert "hunter2" not in str(refused.value)


def test_a_credential_with_claims_is_kept_whole_and_never_searched_for(store):
    store.add_indexes()
    own = Credential(new_credential_id(is_addressed=True), "bot", b"k", b"s", NOW, None, False, True, ("orders",))
    own = replace(own, claims={"tenant": 7, "name": "\u00e9'"})
    for _ in range(2):
        store.put_credential(own, durably=False, may_exist=True)
    plain = store.add_credential("other", b"k", b"s", NOW, None)
    assert store.credentials_by_id([own.id]) == [own]
    assert store.newest_credentials("bot", 5) == store.valid_keys("bot", NOW) == []
    assert [key[0] for key in store.valid_keys("other", NOW)] == [plain]
    assert store.agents_with_credentials() == {"bot", "other"}


def test_shares_of_a_budget_are_apart_and_are_deleted_once_expired(store):
    keys = [budget_key("delete", table, budget_share("tenant", value)) for table in (None, "t") for value in "78"]
    for amount, key in enumerate([*keys, "delete"], 1):
        reserve(store, amount, amount, key=key)
    assert [store.most_used("bot", key, 60, NOW) for key in ("delete", "delete:t", "update")] == [2, 4, 0]
    store.delete_expired_shares("bot", 60, NOW + 30)
    assert store.spent("bot", keys[0], 60, NOW) == 1
    store.delete_expired_shares("bot", 60, NOW + 120)
    assert [store.spent("bot", key, 60, NOW) for key in (*keys, "delete")] == [0, 0, 0, 0, 5]


def test_a_slice_that_was_leased_ahead_is_not_shown_as_used(store):
    first, second = reserve(store, 57, 1057, limit=5000), reserve(store, 3, 103, limit=5000)
    assert (store.spent("bot", "delete", 60, NOW), store.used("bot", "delete", 60, NOW)) == (1160, 60)
    store.refund("bot", "delete", first, 990)
    assert store.used("bot", "delete", 60, NOW) == 70
    store.refund("bot", "delete", second, 0)
    assert store.spent("bot", "delete", 60, NOW) == store.used("bot", "delete", 60, NOW) == 170
