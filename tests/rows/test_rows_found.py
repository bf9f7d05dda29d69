"""Each way to write gives its rows, before and after, and the agent sees nothing of how they were found."""

import asyncio
from collections import Counter
from itertools import count
from threading import get_ident

import asyncpg
import psycopg
import pytest
from support import raw
from support.gate_talk import lines

from sqlgate.catalog.reader import read_catalog
from sqlgate.integrity.snapshot import counters_of
from sqlgate.rows import store
from sqlgate.rows.model import TEXT_SETTINGS
from sqlgate.rows.reading import Connections, Reader
from sqlgate.wire.conninfo import Upstream

EVERYTHING = '["select", "insert", "update", "delete", "truncate", "create", "alter", "drop"]'
COMMON = f"""
tables = {{ "*.*" = {EVERYTHING} }}
functions = ["*.wipe"]
thresholds = {{ insert = "unlimited", update = "unlimited", delete = "unlimited" }}
budgets = {{ insert = "unlimited", update = "unlimited", delete = "unlimited" }}
"""
POLICY = f"""
[agents.a]{COMMON}undo.search = "1m"
[agents.by_keys]{COMMON}undo.search = "off"
[agents.small]{COMMON}undo = {{ max_size = "4kB", search = "1m" }}
"""
SCHEMA = """
CREATE TABLE parent (id int PRIMARY KEY, name text, at timestamptz DEFAULT '2020-01-02 03:04:05.678+00',
    ratio float8 DEFAULT 0.1::float8 + 0.2::float8, data bytea DEFAULT '\\x00ff', span interval DEFAULT '1 day 2h');
CREATE TABLE child (id int PRIMARY KEY, parent int REFERENCES parent ON DELETE CASCADE ON UPDATE CASCADE, note text);
CREATE INDEX ON child (parent);
CREATE TABLE keyless (a int, b text);
CREATE TABLE parted (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
CREATE TABLE parted_low PARTITION OF parted FOR VALUES FROM (0) TO (10);
CREATE TABLE parted_high (v text, id int NOT NULL);
ALTER TABLE parted ATTACH PARTITION parted_high DEFAULT;
INSERT INTO parent (id, name) SELECT n, 'näme "' || n || '", \\ (x)' FROM generate_series(1, 30) n;
INSERT INTO child SELECT n, n / 2, 'note ' || n FROM generate_series(2, 40) n;
INSERT INTO keyless SELECT n / 2, 'same' FROM generate_series(0, 9) n;
INSERT INTO parted SELECT n, 'v' || n FROM generate_series(1, 20) n;
CREATE VIEW named AS SELECT id, name FROM parent;
CREATE FUNCTION wipe(int) RETURNS void LANGUAGE sql AS 'DELETE FROM parent WHERE id = $1';
"""
TABLES = ("parent", "child", "keyless", "parted", "fresh")
_schemas = count()


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate(POLICY)


class Site:
    """A schema of the test's own."""

    def __init__(self, gate, owner):
        self.gate, self.owner, self.name = gate, owner, f"s{next(_schemas)}"
        owner.execute(f"CREATE SCHEMA {self.name}; SET search_path = {self.name}; {SCHEMA}")
        for name, value in TEXT_SETTINGS.items():
            owner.execute("SELECT set_config(%s, %s, false)", (name, value))
        self.before = self.contents()

    def connect(self, agent="a", **options):
        return self.gate.connect(agent, options=f"-c search_path={self.name}", **options)

    def contents(self):
        found = Counter()
        for table in (f"{self.name}.{table}" for table in TABLES):
            if self.owner.execute("SELECT to_regclass(%s)", (table,)).fetchone()[0]:
                found.update((table, row) for (row,) in self.owner.execute(f"SELECT t::text FROM {table} t"))
        return found

    def kept(self):
        """The tables of this schema in the transactions since the test began."""
        found = (
            each for agent in ("a", "by_keys", "small") for each in store.find_since(self.gate.state_dir, agent, 0)
        )
        ours = (each for each in found if any(name.startswith(f"{self.name}.") for name in each.record.delta))
        return [table for each in ours for table in store.read(self.gate.state_dir, each).rows.tables]

    def check(self):
        """Applying the kept rows to the tables as they were gives the tables as they are."""
        rows, tables = self.before.copy(), self.kept()
        assert [table.gap for table in tables if table.gap] == []
        for table in tables:
            for before, after in table.pairs:
                rows.subtract([(table.full_name, before.decode())] if before else [])
                rows.update([(table.full_name, after.decode())] if after else [])
        assert {row: n for row, n in rows.items() if n} == self.contents() != self.before
        return tables


@pytest.fixture
def site(gate, module_shop):
    with module_shop.connect() as owner:
        yield Site(gate, owner)


BY_KEYS = [
    "UPDATE parent SET name = NULL WHERE id <= 3",
    "UPDATE parent p SET name = c.note FROM child c WHERE c.id = 2 * p.id AND p.id < 4 RETURNING * -- a comment",
    "INSERT INTO parent (id) VALUES (1), (99) ON CONFLICT (id) DO UPDATE SET name = 'again';",
    "INSERT INTO parted VALUES (0, 'low'), (99, 'high')",
    "DELETE FROM keyless WHERE a = 1",
    "DELETE FROM parent WHERE id <= 3",
    "UPDATE parent SET name = repeat('long', 40000) WHERE id = 1",
    "BEGIN; UPDATE parent SET name = 'a' WHERE id = 1; UPDATE parent SET name = 'b' WHERE id < 3; COMMIT",
    "BEGIN; SAVEPOINT s; DELETE FROM child WHERE id < 9; ROLLBACK TO s; DELETE FROM child WHERE id = 9; COMMIT",
    "SET TimeZone = 'Asia/Tokyo'; SET DateStyle = German; UPDATE parent SET name = 'x' WHERE id = 1",
    "SET extra_float_digits = -5; SET bytea_output = escape; DELETE FROM parent WHERE id = 30",
    "SET client_encoding = 'LATIN1'; SET IntervalStyle = iso_8601; UPDATE parent SET ratio = 1 WHERE id = 1",
    "PREPARE p AS UPDATE parent SET name = $1 WHERE id = 1 RETURNING id; EXECUTE p('x')",
    "BEGIN; UPDATE keyless SET b = 'x' WHERE a = 9; TRUNCATE keyless; INSERT INTO keyless VALUES (0, 'same'); COMMIT",
    "BEGIN; DELETE FROM child WHERE id = 2; UPDATE child SET note = '' WHERE id = 3; TRUNCATE parent CASCADE; COMMIT",
    "TRUNCATE parted",
    "DROP TABLE keyless",
    "DROP TABLE parted_high",
    "CREATE TABLE fresh AS SELECT * FROM keyless",
    "ALTER TABLE keyless ALTER a TYPE bigint USING a + 1",
]
BY_SEARCH = [
    "UPDATE parent SET id = id + 100 WHERE id <= 3",
    "UPDATE keyless SET b = 'other' WHERE a = 1",
    "UPDATE parted SET id = id + 50 WHERE id IN (9, 10)",
    "UPDATE named SET name = 'through a view' WHERE id = 1",
    "SELECT wipe(4)",
    "WITH old AS (DELETE FROM child WHERE id < 5 RETURNING *) UPDATE keyless SET b = note FROM old WHERE a = id",
    "MERGE INTO child c USING generate_series(1, 4) n ON id = n WHEN MATCHED AND n = 2 THEN DELETE"
    " WHEN MATCHED THEN UPDATE SET note = 'merged' WHEN NOT MATCHED THEN INSERT VALUES (n, 1)",
    "EXPLAIN ANALYZE DELETE FROM parent WHERE id = 1",
    "PREPARE p AS DELETE FROM parent WHERE id = 1; EXPLAIN ANALYZE EXECUTE p",
    "BEGIN ISOLATION LEVEL SERIALIZABLE; SAVEPOINT s; DELETE FROM parent WHERE id = 2; COMMIT",
]


@pytest.mark.parametrize(("agent", "sql"), [*(("by_keys", sql) for sql in BY_KEYS), *(("a", sql) for sql in BY_SEARCH)])
def test_the_kept_rows_are_the_tables_difference(site, agent, sql):
    site.connect(agent).execute(sql)
    site.check()


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO parent (id) SELECT generate_series(5000, 8000)",
        "UPDATE parent SET id = -id WHERE id > 0",
        "DELETE FROM parent WHERE id > 0",
        "ALTER TABLE child ALTER note TYPE varchar(20) USING upper(note)",
    ],
)
def test_thousands_of_rows_are_the_tables_difference_too(site, sql):
    site.owner.execute(f"INSERT INTO {site.name}.parent (id) SELECT generate_series(100, 3000)")
    site.owner.execute(f"INSERT INTO {site.name}.child SELECT n, n, 'note' FROM generate_series(100, 3000) n")
    site.before = site.contents()
    site.connect().execute(sql)
    site.check()


@pytest.mark.parametrize(("rows", "is_on_the_loop"), [(1, True), (100_000, False)])
def test_work_on_many_rows_leaves_the_loop_to_other_sessions(module_shop, rows, is_on_the_loop):
    catalog = read_catalog(Upstream.parse(module_shop.url))
    reader = Reader(Connections(None, None, asyncio.to_thread), catalog, 0, 0)
    assert (asyncio.run(reader.compute(rows, get_ident)) == get_ident()) is is_on_the_loop


def test_tables_come_in_one_order_however_the_server_lists_them():
    assert list(counters_of(b'{"16392 0 0 4","16385 0 0 1","16400 0 0 12"}')) == [16385, 16392, 16400]


def test_a_changed_key_is_one_row_before_and_after(site):
    site.connect().execute("UPDATE parent SET id = 100 WHERE id = 1")
    changes = {(t.name, c.before["id"], c.after["id"]) for t in site.check() for c in t.changes()}
    assert changes == {("parent", "1", "100"), ("child", "2", "2"), ("child", "3", "3")}


def test_a_row_that_takes_a_freed_key_is_paired_with_its_own_past(site):
    site.connect().execute("UPDATE child SET id = id - 1, parent = 9 WHERE id < 5")
    assert {(c.before["note"], c.after["note"]) for c in site.check()[0].changes()} == {
        (f"note {n}", f"note {n}") for n in (2, 3, 4)
    }


def test_any_statement_of_a_transaction_leads_to_its_rows(site):
    connection = site.connect(autocommit=False)
    for sql in ("SELECT 'any statement'", "DELETE FROM keyless", "SELECT 1"):
        connection.execute(sql)
    connection.commit()
    ids = [row["id"] for row in site.gate.ledger()[-5:]]
    assert len(store.find(site.gate.state_dir, ids)) == 1


def test_copy(site):
    with site.connect().cursor().copy("COPY child FROM STDIN") as copy:
        copy.write("98\t1\ta\n99\t2\tb\n")
    site.check()


@pytest.mark.parametrize("then", ["", "UPDATE child SET parent = 1 WHERE id = 40"])
def test_dropped_columns_keep_their_values(site, then):
    site.connect().execute(
        f"BEGIN; UPDATE child SET note = 'x' WHERE id = 2; ALTER TABLE child DROP note; {then}; COMMIT"
    )
    (table,) = site.kept()
    assert (table.gap, table.dropped_columns) == ("", ("note",))
    assert {(c.before["note"], c.after["note"]) for c in table.changes()} == {(f"note {n}", None) for n in range(2, 41)}


def test_a_large_table_gives_only_the_rows_that_lose_a_value(site):
    site.owner.execute(f"UPDATE {site.name}.child SET note = NULL WHERE id > 3")
    site.connect("small").execute("ALTER TABLE child DROP note")
    (table,) = site.kept()
    assert (table.gap, sorted(table.pairs)) == ("", [(b'(2,1,"note 2")', b"(2,1,)"), (b'(3,1,"note 3")', b"(3,1,)")])


@pytest.mark.parametrize(
    "sql", ["UPDATE child SET note = '' WHERE id > 0", "TRUNCATE child", "SELECT wipe(id) FROM parent"]
)
def test_rows_past_the_limit_are_said_to_be_incomplete(site, sql):
    site.connect("small").execute(sql)
    assert "max_size" in next(table.gap for table in site.kept() if table.name == "child")


@pytest.mark.parametrize(
    "sql",
    lines("""
        INSERT INTO keyless VALUES (1, repeat('x', 5000))
        UPDATE child SET note = repeat('x', 5000) WHERE id = 2
        INSERT INTO keyless SELECT n, repeat('x', 3000) FROM generate_series(1, 2) n
    """),
)
def test_the_last_row_cannot_pass_the_limit(site, sql):
    site.connect("small").execute(sql)
    (table,) = site.kept()
    assert "max_size" in table.gap
    assert sum(len(row or b"") for pair in table.pairs for row in pair) <= 4096


def test_a_search_that_has_no_time_says_so(site):
    site.connect("by_keys").execute("SELECT wipe(4)")
    assert {"undo.search" in table.gap for table in site.kept()} == {True}


def test_a_role_that_may_not_read_can_still_write(site):
    site.owner.execute(f"REVOKE SELECT ON {site.name}.keyless FROM CURRENT_USER")
    site.connect().execute("INSERT INTO keyless VALUES (1)")
    assert ["may not read" in table.gap for table in site.kept()] == [True]


def test_row_security_does_not_judge_an_insert_as_a_read(site):
    site.owner.execute(f"""SET search_path = {site.name}; ALTER TABLE keyless ENABLE ROW LEVEL SECURITY,
        FORCE ROW LEVEL SECURITY; CREATE POLICY writes ON keyless FOR INSERT WITH CHECK (true)""")
    assert site.connect().execute("INSERT INTO keyless VALUES (1)").rowcount == 1
    assert ["row security" in table.gap for table in site.kept()] == [True]


def test_a_row_that_another_transaction_replaced_first_is_kept_as_that_one_left_it(site, module_shop):
    agent = site.connect("by_keys")
    with module_shop.connect(autocommit=False) as other:
        other.execute(f"UPDATE {site.name}.child SET note = 'theirs' WHERE id = 2")
        agent.pgconn.send_query(b"UPDATE child SET note = note || '!' WHERE id = 2")
        while not site.owner.execute("SELECT FROM pg_locks WHERE NOT granted AND locktype = 'transactionid'").rowcount:
            pass
    while agent.pgconn.get_result():
        pass
    assert [table.pairs for table in site.kept()] == [[(b"(2,1,theirs)", b"(2,1,theirs!)")]]


def test_rows_fetched_after_a_rollback_cannot_stand_in_for_others(site):
    client = site.gate.raw("a", options=f"-c search_path={site.name}")
    client.query("BEGIN")
    insert = "INSERT INTO child VALUES (97, 1, 'a'), (98, 1, 'b') RETURNING id"
    client.exchange(raw.parse(insert), raw.bind(portal="p"), raw.SYNC)
    client.query("SAVEPOINT s")
    client.exchange(raw.execute("p", 1), raw.SYNC)
    client.query("ROLLBACK TO s")
    client.exchange(raw.execute("p"), raw.SYNC)
    client.query("WITH w AS (INSERT INTO child VALUES (99, 1, 'real')) SELECT")
    client.query("COMMIT")
    assert [table.pairs for table in site.kept()] in ([], [[(None, b"(99,1,real)")]])


@pytest.mark.parametrize("returning", ["", " RETURNING id, note"])
def test_drivers_see_only_their_own_columns(site, returning):
    sql = f"INSERT INTO child VALUES ($1, 1, $2){returning}"

    async def with_asyncpg():
        connection = await asyncpg.connect(site.gate.url("by_keys"), server_settings={"search_path": site.name})
        await connection.executemany(sql, [(n, "many") for n in range(100, 400)])
        statement = await connection.prepare(sql)
        seen = [column.name for column in statement.get_attributes()], await statement.fetch(400, "one")
        await connection.close()
        return seen[0], [tuple(row) for row in seen[1]]

    assert asyncio.run(with_asyncpg()) == ((["id", "note"], [(400, "one")]) if returning else ([], []))
    cursor = psycopg.RawCursor(site.connect("by_keys"))
    cursor.executemany(sql, [(n, "many") for n in range(500, 800)], returning=bool(returning))
    assert cursor.fetchall() == [(500, "many")] if returning else (cursor.description, cursor.rowcount) == (None, 300)
    site.check()


def test_a_format_for_each_column_and_a_fetch_show_nothing_more(site):
    client = site.gate.raw("a", options=f"-c search_path={site.name}")
    bind = raw.message("B", b"p\0\0" + bytes(4) + b"\0\2\0\1\0\0")
    client.query("BEGIN")
    sql = "DELETE FROM child WHERE id < 4 RETURNING id, parent"
    replies = client.exchange(raw.parse(sql), bind, raw.describe("P", "p"), raw.execute("p", 1), raw.SYNC)
    replies += client.exchange(
        raw.parse("FETCH p"), raw.describe("S"), raw.bind(), raw.describe("P"), raw.execute(), raw.SYNC
    )
    client.query("COMMIT")
    assert [reply.values for reply in replies if reply.kind == "D"] == [[b"\0\0\0\2", b"1"], [b"3", b"1"]]
    assert [reply.body[:2] for reply in replies if reply.kind == "T"] == [b"\0\2"] * 3
    site.check()


def test_a_returned_row_that_is_too_long_to_hold_is_refused(site):
    connection = site.connect()
    with pytest.raises(psycopg.errors.ProgramLimitExceeded):
        connection.execute("DELETE FROM child WHERE id = 2 RETURNING repeat('x', 40000000)")
    assert connection.execute("SELECT count(*) FROM child").fetchone() == (39,)
