"""Schema changes run where the policy lists them, and the rows that they destroy count."""

import pytest
from support import raw
from support.gate_talk import (
    DENIED,
    NO_BUDGETS,
    OVER_LIMIT,
    both_protocols,
    errors,
    lines,
    play,
    rows,
    see_catalog,
    send,
    steps,
)

OBJECTS = """
SET client_min_messages = error;
DROP SCHEMA IF EXISTS work, other CASCADE;
CREATE SCHEMA work;
CREATE SCHEMA other;
SET search_path = work;
CREATE TABLE small (id serial PRIMARY KEY, note varchar(10));
CREATE TABLE big (id int PRIMARY KEY, note varchar(10), sparse int);
CREATE TABLE capped (id int);
CREATE TABLE viewed (id int, note text);
CREATE TABLE referred (id int PRIMARY KEY);
CREATE TABLE inherited (id int, note text);
CREATE TABLE other.kept (id int);
CREATE TABLE other.unread (id int);
CREATE VIEW other.window AS TABLE viewed;
CREATE TABLE other.referrer (id int REFERENCES referred);
CREATE TABLE other.heir () INHERITS (inherited);
CREATE TABLE parts (id int) PARTITION BY RANGE (id);
CREATE TABLE parts_low PARTITION OF parts FOR VALUES FROM (1) TO (11);
CREATE TABLE parts_high PARTITION OF parts FOR VALUES FROM (11) TO (99);
INSERT INTO small (note) SELECT 'a' FROM generate_series(1, 10);
INSERT INTO big SELECT n, 'a', CASE WHEN n <= 10 THEN n END FROM generate_series(1, 11) n;
INSERT INTO capped SELECT generate_series(1, 3);
INSERT INTO parts SELECT generate_series(1, 21);
INSERT INTO other.heir VALUES (1, 'a');
"""
EVERYTHING = '["select", "insert", "update", "delete", "truncate", "create", "alter", "drop"]'
POLICY = f"""
[agents.migrator]
budgets = {NO_BUDGETS}
thresholds = {{ insert = 10, update = 10, delete = 10, tables."work.capped".delete = 2 }}
[agents.migrator.tables]
"work.*" = {EVERYTHING}
"pg_temp.*" = {EVERYTHING}
"other.kept" = ["select", "alter"]
"other.unread" = ["alter"]
tickets = ["select"]
"""
STATE = """
SELECT ARRAY(SELECT concat_ws(' ', c.oid::regclass, relfilenode, c.xmin,
        (SELECT string_agg(a.xmin::text, ' ' ORDER BY attnum) FROM pg_attribute a WHERE attrelid = c.oid),
        (SELECT string_agg(k.oid::text, ' ' ORDER BY k.oid) FROM pg_constraint k WHERE conrelid = c.oid),
        obj_description(c.oid, 'pg_class'))
    FROM pg_class c WHERE c.oid >= 16384 AND relpersistence <> 't' ORDER BY 1)
"""

ALLOWED = """
CREATE TABLE made (id serial PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY, up int REFERENCES made, t text UNIQUE DEFAULT upper('a') CHECK (length(t) > 0)) | INSERT INTO made DEFAULT VALUES
CREATE TABLE made (id int REFERENCES small ON DELETE CASCADE, twice int GENERATED ALWAYS AS (id * 2) STORED, EXCLUDE (id WITH =)) | DROP TABLE made | DROP TABLE small
CREATE UNLOGGED TABLE made (LIKE small INCLUDING ALL) WITH (fillfactor = 50)
CREATE TABLE made AS SELECT * FROM public.tickets LIMIT 10
SELECT * INTO made FROM public.tickets LIMIT 10
CREATE TABLE made AS TABLE public.tickets WITH NO DATA
CREATE TABLE made PARTITION OF parts DEFAULT | INSERT INTO parts VALUES (100)
CREATE TABLE made () INHERITS (small)
CREATE SEQUENCE made | SELECT nextval('made'), setval('made', 5) | ALTER SEQUENCE made OWNED BY small.id
CREATE UNIQUE INDEX made ON big (lower(note), id) WHERE id > 0 | ALTER INDEX made RENAME TO remade
CREATE INDEX made ON big (note) | DROP INDEX made | DROP INDEX IF EXISTS made | CREATE INDEX ON big (id)
CREATE INDEX ON parts (id)
ALTER TABLE big ADD COLUMN added int NOT NULL DEFAULT 1, ADD CHECK (id > 0), ALTER note SET DEFAULT 'b'
ALTER TABLE big ADD COLUMN added serial
ALTER TABLE big ALTER note TYPE varchar(20)
ALTER TABLE big DROP COLUMN sparse
ALTER TABLE big DROP CONSTRAINT big_pkey | ALTER TABLE big ADD PRIMARY KEY (id, note)
ALTER TABLE big RENAME note TO remark | ALTER TABLE big RENAME CONSTRAINT big_pkey TO k | ALTER TABLE big RENAME TO bigger | TABLE bigger
ALTER TABLE small ALTER id TYPE bigint, ALTER note TYPE text USING note || 'b'
ALTER TABLE small ADD FOREIGN KEY (id) REFERENCES big NOT VALID | ALTER TABLE small VALIDATE CONSTRAINT small_id_fkey
ALTER TABLE small DROP COLUMN id
ALTER TABLE parts ADD COLUMN added int
ALTER TABLE parts DETACH PARTITION parts_low | ALTER TABLE parts ATTACH PARTITION parts_low FOR VALUES FROM (0) TO (11)
COMMENT ON TABLE big IS 'a' | COMMENT ON COLUMN big.id IS 'b' | COMMENT ON CONSTRAINT big_pkey ON big IS 'c'
TRUNCATE small RESTART IDENTITY
TRUNCATE parts_low
DROP TABLE small | DROP TABLE IF EXISTS small
BEGIN | CREATE TABLE made (id int) | INSERT INTO made SELECT generate_series(1, 10) | TRUNCATE made | COMMIT
BEGIN | TRUNCATE small | INSERT INTO small (note) SELECT 'b' FROM generate_series(1, 10) | COMMIT
BEGIN | SAVEPOINT s | DROP TABLE small | ROLLBACK TO s | DELETE FROM big WHERE id <= 10 | ALTER TABLE small ADD added int | COMMIT
BEGIN | DROP TABLE small | CREATE TABLE small (id int) | INSERT INTO small VALUES (1) | COMMIT
BEGIN ISOLATION LEVEL SERIALIZABLE | CREATE TABLE made (id int) | INSERT INTO made VALUES (1) | COMMIT
"""
OVER = """
TRUNCATE big
TRUNCATE capped
TRUNCATE parts
TRUNCATE small, parts_low
DROP TABLE big
DROP TABLE parts
DROP TABLE parts_high
ALTER TABLE big DROP COLUMN note
ALTER TABLE big ALTER id TYPE bigint
ALTER TABLE big ALTER note TYPE varchar(10) USING NULL
ALTER TABLE parts DETACH PARTITION parts_high
CREATE TABLE made AS SELECT generate_series(1, 11)
CREATE TEMP TABLE made AS SELECT generate_series(1, 11)
EXPLAIN ANALYZE CREATE TABLE made AS SELECT generate_series(1, 11)
CREATE TABLE made AS WITH d AS (DELETE FROM big RETURNING id) SELECT count(*) FROM d
BEGIN | DELETE FROM big WHERE id = 1 | TRUNCATE big
BEGIN | TRUNCATE small | DELETE FROM big WHERE id = 1
BEGIN | DELETE FROM big WHERE id <= 6 | ALTER TABLE big RENAME TO bigger | DELETE FROM bigger
BEGIN | INSERT INTO small (id) SELECT generate_series(21, 26) | ALTER TABLE small ADD added int | INSERT INTO small (id) SELECT generate_series(31, 35)
BEGIN | CREATE TABLE made AS SELECT generate_series(1, 6) | TRUNCATE made | INSERT INTO made SELECT generate_series(1, 5)
BEGIN ISOLATION LEVEL REPEATABLE READ | TRUNCATE big
DROP TABLE viewed CASCADE
ALTER TABLE viewed DROP COLUMN note CASCADE
DROP TABLE referred CASCADE
ALTER TABLE referred DROP CONSTRAINT referred_pkey CASCADE
DROP TABLE inherited CASCADE
"""
REFUSED = """
CREATE TABLE public.made ()
CREATE TABLE made (id int REFERENCES public.secrets)
CREATE TABLE secrets (id int REFERENCES public.secrets)
CREATE TABLE made (LIKE public.secrets)
CREATE TABLE made PARTITION OF public.events DEFAULT
CREATE TABLE made () INHERITS (public.tickets)
CREATE TABLE made AS TABLE public.secrets
CREATE TABLE made (t text DEFAULT public.upper(1))
CREATE TABLE made (id int CHECK (public.purge_tickets(id) > 0))
CREATE TABLE made (id int DEFAULT nextval('public.orders_id_seq'))
CREATE TABLE made (t text DEFAULT set_config('search_path', 'public', false))
CREATE TABLE made (id int) PARTITION BY LIST (public.upper(id))
CREATE TABLE made PARTITION OF parts FOR VALUES FROM (100) TO (public.purge_tickets(1))
CREATE INDEX ON big (public.upper(id))
CREATE INDEX ON big (id) WHERE (0.0::float8).pg_sleep IS NULL
CREATE INDEX ON public.tickets (id)
CREATE UNIQUE INDEX ON other.unread (id)
CREATE INDEX CONCURRENTLY ON big (note)
DROP INDEX CONCURRENTLY big_pkey
DROP INDEX public.orders_customer_id_idx
DROP TABLE small, public.secrets
DROP TABLE other.kept
DROP SCHEMA work CASCADE
TRUNCATE other.kept
TRUNCATE referred CASCADE
ALTER TABLE big ALTER note TYPE text USING public.upper(id)
ALTER TABLE big ADD added text DEFAULT pg_read_file('PG_VERSION')
ALTER TABLE other.unread ADD CHECK (id > 0)
ALTER TABLE big OWNER TO shop
ALTER TABLE big DISABLE TRIGGER ALL
ALTER TABLE big DISABLE ROW LEVEL SECURITY
ALTER TABLE big INHERIT small
ALTER TABLE big SET SCHEMA public
ALTER TABLE capped RENAME TO free
ALTER INDEX capped RENAME TO free
ALTER TABLE other.kept SET SCHEMA work
ALTER TABLE other.kept RENAME TO free
ALTER TABLE parts ATTACH PARTITION other.kept DEFAULT
ALTER TABLE parts DETACH PARTITION parts_low CONCURRENTLY
ALTER SEQUENCE small_id_seq OWNED BY public.tickets.id
ALTER SEQUENCE public.orders_id_seq OWNED BY NONE
COMMENT ON COLUMN public.tickets.id IS 'a'
VACUUM big
"""
TEMPORARY = """
CREATE TEMP TABLE t (id serial PRIMARY KEY, note text) | INSERT INTO t (note) VALUES ('a') | CREATE INDEX ON t (note) | TABLE pg_temp.t | TRUNCATE t | DROP TABLE t
SELECT id INTO TEMP t FROM public.tickets LIMIT 5 | UPDATE t SET id = 0 | ALTER TABLE t RENAME TO u | TABLE u
CREATE TABLE pg_temp.t AS SELECT 1 AS id | ANALYZE t | DELETE FROM t
CREATE TEMP TABLE t (id int) ON COMMIT DELETE ROWS | INSERT INTO t SELECT generate_series(1, 10) | INSERT INTO t SELECT generate_series(1, 10) | TABLE t
BEGIN | CREATE TEMP TABLE t ON COMMIT DROP AS SELECT 1 | TABLE t | COMMIT | CREATE TEMP TABLE t () | DISCARD ALL | CREATE TEMP TABLE t ()
CREATE TEMP TABLE t (note text) | INSERT INTO t SELECT string_agg(md5(n::text), '') FROM generate_series(1, 999) n
"""


@pytest.fixture(scope="module")
def owner(module_shop):
    with module_shop.connect() as connection:
        connection.execute(OBJECTS)
        yield connection


@pytest.fixture(scope="module")
def gate(owner, start_module_gate):
    return start_module_gate(POLICY)


def state(owner):
    return owner.execute(STATE).fetchone()


@pytest.fixture
def client(gate, owner):
    before = state(owner)
    with gate.raw("migrator", search_path="work") as connected:
        see_catalog(connected)
        yield connected
    if state(owner) != before:
        owner.execute(OBJECTS)


def alternating(text):
    """Schema changes are slow, so each case takes one protocol."""
    return [(case, ("simple", "extended")[index % 2]) for index, case in enumerate(lines(text))]


@pytest.mark.parametrize(("case", "protocol"), alternating(ALLOWED))
def test_a_listed_change_commits(client, owner, case, protocol):
    before = state(owner)
    assert errors(play(client, case, protocol)) == []
    assert state(owner) != before


@pytest.mark.parametrize(
    ("case", "protocol", "sqlstate"),
    [(*case, OVER_LIMIT) for case in alternating(OVER)] + [(*case, DENIED) for case in alternating(REFUSED)],
)
def test_a_change_beyond_the_policy_leaves_nothing(client, owner, case, protocol, sqlstate):
    before = state(owner)
    *earlier, last = steps(case)
    assert errors([reply for sql in earlier for reply in send(client, sql, protocol)]) == []
    replies = send(client, last, protocol)
    client.query("COMMIT")
    assert raw.sqlstates(replies) == [sqlstate], errors(replies)
    assert state(owner) == before


@pytest.mark.parametrize("sql", ["TRUNCATE inherited", "ALTER TABLE inherited DROP COLUMN note"])
def test_an_unlisted_heir_follows_its_parent_and_is_counted(gate, client, sql):
    assert errors(client.query(sql)) == []
    assert list(gate.ledger()[-1]["delta"]) == ["other.heir"]


@both_protocols
@pytest.mark.parametrize("case", lines(TEMPORARY))
def test_temporary_tables(client, case, protocol):
    assert errors(play(client, case, protocol)) == []


def test_another_session_does_not_see_an_uncommitted_or_temporary_table(gate, client):
    assert errors(play(client, "CREATE TEMP TABLE secrets () | BEGIN | CREATE TABLE orders ()")) == []
    with gate.raw("migrator", search_path="work, public") as other:
        assert raw.sqlstates(play(other, "TABLE secrets | TABLE orders")) == [DENIED, DENIED]


def test_what_cannot_run_in_a_transaction_is_refused_with_the_reason(client):
    ((_, message),) = errors(client.query("CREATE INDEX CONCURRENTLY ON big (note)"))
    assert "listing this schema under `migrations`" in message


def test_the_ledger_says_what_changed(gate, client):
    client.query("ALTER TABLE small DROP COLUMN note, ADD COLUMN added int")
    row = gate.ledger()[-1]
    assert (row["outcome"], row["delta"]) == ("committed", {"work.small": {"update": 10}})
    assert row["changes"] == ["work.small altered: column added added, column note dropped"]
    assert rows(client.query("SELECT count(added) FROM small")) == [[b"0"]]
