"""A catalog that is kept by difference must equal one that is read afresh, whatever was done and in whatever order."""

import asyncio
import contextlib
import os
import random
import re

import msgspec
import psycopg
import pytest
from support.random_ddl import SET_UP, random_statement

from sqlgate.admission.permissions import Permissions
from sqlgate.catalog import overlay, queries, views
from sqlgate.catalog.digests import digest_of
from sqlgate.catalog.document import Document
from sqlgate.catalog.model import Catalog
from sqlgate.catalog.reader import CatalogReader
from sqlgate.catalog.refresh import Refresh
from sqlgate.policy.model import Agent
from sqlgate.replay import recorded_catalog
from sqlgate.replay.recorded_catalog import SharedContents, catalog_in, own_content
from sqlgate.wire.conninfo import Upstream

SEEDS = range(int(os.environ.get("SQLGATE_TEST_CATALOG_SEEDS", "3")))
RULES = {
    "tables": {"t0": ["select", "insert"], "t2": ["select", "update"], "s1.*": ["select"], "v*": ["select"]},
    "masks": {"*.t*.c1": "redact", "customers.ssn": "deny"},
    "columns": {"*.t*": {"update": ["id"]}},
}
FILTERS = [
    {},
    {"*.t*": "1 > 0", "orders": "id IN (SELECT id FROM customers)"},
    {"orders": "note = latest()"},
]


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    monkeypatch.setattr(overlay, "_ALWAYS_COPIED", 2)
    monkeypatch.setattr(overlay, "_MAX_CHANGES", 40)
    monkeypatch.setattr(recorded_catalog, "MAX_WHOLE", 0)


@contextlib.contextmanager
def following(shop):
    """A function that gives the gate's catalog."""
    with asyncio.Runner() as runner, contextlib.closing(CatalogReader(Upstream.parse(shop.admin_url))) as reader:
        yield lambda: runner.run(reader.refresh())


def ask(connection, sql, parameters=()):
    with connection.transaction(force_rollback=True), psycopg.RawCursor(connection) as cursor:
        for name, value in queries.SETTINGS.items():
            cursor.execute("SELECT set_config($1, $2, true)", (name, value))
        return cursor.execute(sql, parameters, prepare=True).fetchone()[0]


def afresh(connection, kept):
    """Locks decide which views' queries are known, so those are taken from the kept catalog."""
    defined = Document.decode(ask(connection, queries.DEFINED))
    return Catalog(kept.built_in, msgspec.structs.replace(defined, views=kept.defined.views))


def assert_views_are_current(connection, kept):
    wanted = ",".join(map(str, [*kept.defined.views, *views.missing(kept)]))
    as_one = f"SELECT json_object_agg(oid, convert_from(query, 'UTF8')) FROM ({views.QUERIES}) AS found (oid, query)"
    unlocked = ask(connection, as_one, [f"{{{wanted}}}"]) or {}
    assert {oid: kept.defined.views.get(int(oid)) for oid in unlocked} == unlocked


def as_session_sees(connection, shared):
    refresh = Refresh(shared)
    while not refresh.take(ask(connection, refresh.sql, refresh.parameters)):
        pass
    return None if refresh.is_torn else refresh.catalog


def described(catalog):
    """All that judging can see. The temporary schema is read only along with a change."""
    indexes = {name: dict(index) for name, index in catalog._indexes.items() if index}
    document = msgspec.structs.replace(catalog.defined.for_judging(), temp_schema=None)
    return document, indexes, dict(catalog.relations), dict(catalog.functions), dict(catalog.types)


def documented_digests(catalog):
    objects = catalog.defined.objects
    lasting = [(entry, entry.lasting) for _, entry in sorted(catalog.entries.items()) if entry.lasting]
    definitions = {relation.full_name: entry.definitions(relation) for entry, relation in lasting}
    grants = {relation.full_name: entry.grants(relation) for entry, relation in lasting}
    return (
        digest_of([{name: digest for name, digest, *_ in objects if digest is not None}, definitions]),
        digest_of([{name: granted for name, _, granted, _ in objects}, grants]),
    )


def worked_out(agent, catalog):
    found = Permissions(agent, catalog)
    rules = found.misfit or (found.guards, found.insertable, found.updatable)
    return rules, found.hidden, found.writes, found.routines


def assert_same(kept, fresh):
    assert dict(kept.entries) == dict(fresh.entries)
    assert described(kept) == described(fresh)
    assert set(kept.toast) == set(fresh.toast)
    assert (kept.schema_digest, kept.permission_digest) == documented_digests(fresh)


def through_json(content):
    return msgspec.json.decode(msgspec.json.encode(content.fields))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_changes(shop, seed):
    shop.run(SET_UP, admin=True)
    chance, role_prefix = random.Random(seed), f"{shop.name}_r"
    agent = Agent.model_validate(RULES | {"row_filters": FILTERS[seed % len(FILTERS)]})
    with contextlib.ExitStack() as stack:
        current, watcher = stack.enter_context(following(shop)), stack.enter_context(shop.connect(admin=True))
        sessions = [stack.enter_context(shop.connect(admin=True, options="-c lock_timeout=1")) for _ in range(3)]
        shared, contents = current(), SharedContents()
        replayed = catalog_in(through_json(contents.whole(shared)), None)
        fits = 0
        for _ in range(24):
            # Transactions stay open across readings, and so end out of order.
            session = chance.choice(sessions)
            is_open = session.info.transaction_status != psycopg.pq.TransactionStatus.IDLE
            if not is_open and chance.random() < 0.4:
                session.execute(f"BEGIN ISOLATION LEVEL {chance.choice(['READ COMMITTED', 'REPEATABLE READ'])}")
            for _ in range(chance.choice([2, 6, 14])):
                with contextlib.suppress(psycopg.Error), session.transaction():
                    session.execute(random_statement(chance, role_prefix))
            if is_open and chance.random() < 0.6:
                session.execute(chance.choice(["COMMIT", "COMMIT", "ROLLBACK"]))

            own = as_session_sees(session, shared)
            if own is None:
                session.execute("ROLLBACK")
                continue
            assert_same(own, afresh(session, own))
            assert described(catalog_in(through_json(own_content(shared, own)), replayed)) == described(own)

            earlier, shared = shared, current()
            assert_same(shared, fresh := afresh(watcher, shared))
            assert_views_are_current(watcher, shared)
            replayed = catalog_in(through_json(contents.after(earlier, 0, shared)), replayed)
            assert described(replayed) == described(shared)
            assert worked_out(agent, own) == worked_out(agent.model_copy(), own)
            fits += not Permissions(agent, own).misfit
            assert worked_out(agent, shared) == worked_out(agent.model_copy(), fresh)
        assert fits > 8
        assert described(catalog_in(through_json(contents.whole(shared)), None)) == described(shared)


@pytest.mark.parametrize("seed", SEEDS[: max(len(SEEDS) - 2, 1)])
def test_a_transaction_goes_on_from_its_own_last_reading(shop, seed):
    shop.run(SET_UP, admin=True)
    chance = random.Random(seed)
    twice = ["CREATE TABLE own (a int)", "ALTER TABLE own RENAME a TO b", "ALTER TABLE own RENAME b TO c"]
    with following(shop) as current, shop.connect(admin=True) as session:
        refresh = Refresh(current())
        session.execute("BEGIN")
        for sql in (*twice, "DROP TABLE own", *(random_statement(chance, f"{shop.name}_r") for _ in range(30))):
            if re.search(r"\b(TEMP|pg_temp)", sql) or not succeeds(session, sql):
                continue
            session.execute(sql)  # outside a savepoint, so under the same xmin as the one before it
            refresh = Refresh(refresh.catalog, refresh.bookmark)
            while not refresh.take(ask(session, refresh.sql, refresh.parameters)):
                pass
            assert_same(refresh.catalog, afresh(session, refresh.catalog))
        session.execute("ROLLBACK")


def succeeds(session, sql):
    with contextlib.suppress(psycopg.Error), session.transaction(force_rollback=True):
        return bool(session.execute(sql))
    return False


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE t0 RENAME c1 TO renamed",
        "DROP TRIGGER x0 ON t0",
        "DROP TABLE t3",
        "CREATE TABLE part PARTITION OF t2 FOR VALUES IN (1)",
        "ALTER TABLE t0 RENAME TO renamed",
        "CREATE FUNCTION f0(text) RETURNS int RETURN 1",
    ],
)
def test_a_small_change_reads_little(shop, change):
    shop.run(SET_UP)
    with following(shop) as current, shop.connect(admin=True) as connection:
        before = current()
        shop.run(change)
        refresh, read = Refresh(before), b""
        while not refresh.take(read := ask(connection, refresh.sql, refresh.parameters)):
            pass
        assert refresh.catalog is not before
        assert b"customers" not in read


def test_a_neighbours_temporary_table_changes_nothing(shop):
    with following(shop) as current, shop.connect() as neighbour:
        before = current()
        for sql in ("CREATE TEMP TABLE t (id serial PRIMARY KEY, note text DEFAULT '')", "DROP TABLE t"):
            neighbour.execute(sql)
            assert current() is before


@pytest.mark.parametrize("columns", ["a int", "id serial PRIMARY KEY"])
def test_a_dropped_table_that_an_old_snapshot_still_shows_is_a_torn_reading(shop, columns):
    shop.run(f"CREATE TABLE gone ({columns})")
    with following(shop) as current, shop.connect() as session:
        shared = current()
        session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        shop.run("TRUNCATE gone")
        session.execute("DROP TABLE gone")
        assert as_session_sees(session, shared) is None
