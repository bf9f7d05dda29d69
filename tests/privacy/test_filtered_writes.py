"""Chained CTEs, MERGE and joined writes on a filtered table do what they would if its hidden rows were not there."""

import psycopg
import pytest
from support.gate_judging import judge_of, sent
from support.gate_talk import lines

# The filter costs so much that Postgres tests every other condition first. Odd ids are another tenant's.
OBJECTS = """
CREATE FUNCTION mine(int) RETURNS bool IMMUTABLE COST 100000 LANGUAGE plpgsql AS 'BEGIN RETURN $1 = 7; END';
CREATE TABLE boxes (id int PRIMARY KEY, label text); INSERT INTO boxes VALUES (1, 'a'), (2, 'b'), (3, 'c');
CREATE TABLE docs (id int PRIMARY KEY, tenant int DEFAULT 8, note text, big int8, pin text, box int
    REFERENCES boxes ON DELETE CASCADE);
INSERT INTO docs SELECT n, 7 + n % 2, CASE n % 2 WHEN 0 THEN (n % 5)::text ELSE '(CANARY' END, n - 99 * (n % 2),
    'CANARY', CASE n WHEN 1 THEN 3 END FROM generate_series(1, 20) n;
CREATE TABLE pages (id int PRIMARY KEY, tenant int, doc int REFERENCES docs ON DELETE CASCADE);
INSERT INTO pages VALUES (1, 7, 2), (2, 7, 2), (3, 8, 20);
CREATE TABLE remarks (doc int REFERENCES docs DEFERRABLE INITIALLY DEFERRED, body text);
CREATE TABLE tags (id int PRIMARY KEY, doc int, zero int); INSERT INTO tags SELECT n, n, 0 FROM generate_series(1, 4) n;
CREATE TABLE tallies (id int, tenant int);
CREATE TABLE logs (day int, tenant int) PARTITION BY LIST (day);
CREATE TABLE open_logs PARTITION OF logs FOR VALUES IN (1); CREATE TABLE own_logs PARTITION OF logs DEFAULT;
CREATE FUNCTION reassign() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.tenant = 8; RETURN NEW; END';
CREATE TRIGGER reassign BEFORE UPDATE ON docs FOR EACH ROW WHEN (NEW.note = 'give away') EXECUTE FUNCTION reassign();
ANALYZE docs, tags;
"""
RULES = """
tables = { "*" = ["select", "insert", "update", "delete"] }
row_filters.docs = "mine(tenant)"
row_filters.pages = "tenant = 7"
row_filters.tallies = "tenant = 7"
row_filters.own_logs = "tenant = 7"
row_filters.remarks = "doc IN (SELECT id FROM docs WHERE tenant = 7)"
side_effects = { tallies = ["insert"] }
masks = { "docs.pin" = "redact" }
budgets = { insert = "unlimited", update = "unlimited", delete = "unlimited" }
"""
AS_SEEN = "DELETE FROM pages WHERE tenant <> 7; DELETE FROM docs WHERE tenant <> 7; UPDATE docs SET pin = '[REDACTED]'"
SAME = lines("""
    WITH d AS (INSERT INTO docs (id, tenant) VALUES (30, 7) RETURNING id) INSERT INTO pages SELECT 30, 7, id FROM d
    WITH d AS (INSERT INTO docs (id, tenant) VALUES (30, 7) RETURNING *), p AS (INSERT INTO pages SELECT n, 7, id FROM d, generate_series(30, 32) n RETURNING *) SELECT count(*) FROM p
    WITH p AS (DELETE FROM pages WHERE doc = 2) DELETE FROM docs WHERE id IN (1, 2)
    WITH gone AS (DELETE FROM docs WHERE id BETWEEN 3 AND 9 RETURNING id) INSERT INTO tags SELECT id + 50 FROM gone RETURNING id
    WITH t AS (DELETE FROM tags RETURNING doc) UPDATE docs d SET note = 'x' FROM t WHERE d.id = t.doc RETURNING *
    WITH a AS (UPDATE docs SET note = 'x' WHERE id < 7), b AS (UPDATE docs SET note = 'y' WHERE id > 15) INSERT INTO tallies VALUES (1, 7)
    UPDATE docs d SET note = 'x' FROM tags t WHERE t.doc = d.id RETURNING *
    UPDATE docs SET note = 'x' FROM tags JOIN boxes b ON b.id = tags.id, pages WHERE docs.id = tags.doc RETURNING 1, *
    UPDATE docs d SET note = v.note FROM (VALUES (1, 'a'), (2, 'b')) v (id, note) WHERE v.id = d.id RETURNING *
    UPDATE docs SET note = 'x' FROM generate_series(1, 4) WHERE id = generate_series AND note::int >= 0 RETURNING *
    UPDATE docs d SET note = 'x' FROM docs e WHERE e.id = d.id + 2 AND e.note::int > 2 RETURNING *
    DELETE FROM docs d USING (tags JOIN tags u USING (id)) j (n) WHERE d.id = j.n AND d.id > 2 RETURNING *
    MERGE INTO docs d USING tags t ON d.id = t.doc WHEN MATCHED THEN UPDATE SET note = 'x'
    MERGE INTO docs d USING (VALUES (2), (30)) s (id) ON (d.id = s.id) WHEN MATCHED THEN UPDATE SET note = 'x' WHEN NOT MATCHED THEN INSERT (id, tenant, note) VALUES (s.id, 7, 'new')
    MERGE INTO docs d USING tags t JOIN boxes b ON b.id = t.id ON(d.note::int = t.doc)AND CASE WHEN d.id < 19 THEN true END WHEN MATCHED AND d.note::int > 2 THEN DELETE
    MERGE INTO docs USING (SELECT 1) s ON true WHEN MATCHED AND note::int = 2 THEN UPDATE SET note = 'x'
    MERGE INTO docs d USING tags t ON d.note::int = t.doc WHEN MATCHED THEN DO NOTHING
    MERGE INTO pages p USING docs d ON p.doc = d.id AND d.note::int = 2 WHEN MATCHED THEN DELETE
    MERGE INTO tags t USING docs d ON t.id = d.id AND d.note::int > 0 WHEN MATCHED THEN DELETE
    UPDATE docs d SET note = 'x' FROM (SELECT (SELECT 1 / min(zero) FROM tags) AS n, 99 AS id) s WHERE d.id = s.id AND d.tenant = s.n
""")
SINCE_17 = lines("""
    MERGE INTO docs d USING tags t ON d.id = t.doc WHEN MATCHED THEN UPDATE SET note = 'x' RETURNING merge_action(), *
    MERGE INTO docs d USING tags t ON d.id = t.doc WHEN NOT MATCHED BY SOURCE AND d.note::int > 2 THEN DELETE RETURNING d.id
    MERGE INTO docs d USING (VALUES (2), (30)) s (id) ON ((d.id = s.id)) WHEN NOT MATCHED THEN INSERT (id, tenant) VALUES (s.id, 7) WHEN NOT MATCHED BY SOURCE THEN UPDATE SET note = 'x'
    WITH m AS (MERGE INTO docs d USING tags t ON d.id = t.doc WHEN MATCHED THEN UPDATE SET note = 'x' RETURNING d.id) INSERT INTO pages SELECT id + 30, 7, id FROM m
""")
AFTERWARDS = "SELECT ARRAY(SELECT (id, note)::text FROM docs ORDER BY id), ARRAY(SELECT id FROM pages ORDER BY id)"
BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off"


@pytest.fixture(scope="module")
def judge(module_shop):
    module_shop.run(OBJECTS)
    return judge_of(module_shop, RULES)


@pytest.fixture(scope="module")
def gate(start_module_gate, judge):
    return start_module_gate(f"[agents.a]\n{RULES}")


@pytest.fixture
def agent(gate):
    with gate.connect("a") as connection:
        yield connection


@pytest.fixture
def owner(module_shop, judge):
    with module_shop.connect() as connection:
        yield connection


def outcome(connection, sql, before=""):
    with connection.transaction(force_rollback=True):
        connection.execute(before)
        try:
            cursor = connection.execute(sql)
        except psycopg.DataError as error:
            return error.sqlstate
        rows = cursor.description and ([column.name for column in cursor.description], sorted(map(repr, cursor)))
        return cursor.statusmessage, rows, connection.execute(AFTERWARDS).fetchone()


def skip_if_too_new(sql, connection):
    if ("BY SOURCE" in sql or sql in SINCE_17) and connection.info.server_version < 170_000:
        pytest.skip("needs PostgreSQL 17")


@pytest.mark.parametrize("sql", SAME + SINCE_17)
def test_the_outcome_is_that_on_a_table_without_the_hidden_rows(agent, owner, sql):
    skip_if_too_new(sql, owner)
    assert outcome(agent, sql) == outcome(agent, sql, BY_INDEX) == outcome(owner, sql, AS_SEEN)


@pytest.mark.parametrize(
    "sql",
    lines("""
        UPDATE docs d SET note = 'x' FROM (SELECT (SELECT 1 / min(zero) FROM tags) AS n) s WHERE d.id = {} AND d.tenant = s.n
        MERGE INTO docs d USING (SELECT (SELECT 1 / min(zero) FROM tags) AS n, {} AS id) s ON d.id = s.id AND d.big = s.n WHEN MATCHED THEN DELETE
        MERGE INTO docs d USING (SELECT * FROM tags WHERE CASE WHEN id = {} THEN 1 / zero = 0 END) s ON d.id = s.id WHEN NOT MATCHED BY SOURCE AND false THEN DELETE
    """),
)
def test_a_failing_source_tells_nothing_of_a_hidden_row(judge, owner, sql):
    skip_if_too_new(sql, owner)
    text = sent(judge, sql.format(1))
    without = "DELETE FROM docs WHERE id = 1"
    there, absent = (outcome(owner, text, f"{BY_INDEX}; {change}") for change in ("", without))
    assert there[:2] == absent[:2]


def test_a_hidden_value_is_not_cast_to_its_partners_type(judge, owner):
    """Each hidden `big` is negative, and so would be out of range as an OID."""
    with pytest.raises(psycopg.errors.UndefinedFunction):
        owner.execute(sent(judge, "DELETE FROM docs d USING (SELECT 5::oid AS n) s WHERE d.big = s.n"))


@pytest.mark.parametrize(
    "sql",
    lines("""
        MERGE INTO docs d USING (VALUES (2), (4)) s (id) ON s.id = d.id AND d.note <> '' WHEN MATCHED THEN DELETE
        MERGE INTO docs d USING tags t ON d.id = t.doc WHEN NOT MATCHED THEN INSERT (id) VALUES (t.doc)
        UPDATE docs SET note = 'x' FROM unnest(ARRAY[2, 4]) AS wanted WHERE id = wanted
        WITH next AS (SELECT id FROM docs LIMIT 1 FOR UPDATE SKIP LOCKED) DELETE FROM docs d USING next WHERE d.id = next.id
    """),
)
def test_a_join_on_the_key_uses_its_index(judge, owner, sql):
    with owner.transaction():
        owner.execute(f"{BY_INDEX}; SET LOCAL enable_material = off")
        assert "Index Cond: (id = " in repr(owner.execute(sent(judge, f"EXPLAIN {sql}")).fetchall())


@pytest.mark.parametrize(
    "sql",
    lines("""
        MERGE INTO docs d USING tags t ON d.id = t.doc WHEN MATCHED THEN UPDATE SET tenant = 8
        MERGE INTO docs d USING tags t ON d.id = t.doc WHEN MATCHED THEN UPDATE SET note = 'give away'
        MERGE INTO docs USING (SELECT 30 AS n) s ON id = n WHEN NOT MATCHED THEN INSERT (id) VALUES (n)
        MERGE INTO logs USING (SELECT) s ON false WHEN NOT MATCHED THEN INSERT VALUES (2, 8)
        WITH d AS (INSERT INTO docs (id, tenant) VALUES (30, 7) RETURNING id) INSERT INTO pages SELECT 30, 8, id FROM d
        WITH d AS (UPDATE docs SET tenant = NULL WHERE id = 2) INSERT INTO tallies VALUES (1, 7)
        WITH t AS (INSERT INTO tallies VALUES (1, 8)) DELETE FROM pages
        WITH d AS (INSERT INTO docs (id, tenant) VALUES (30, 7)) INSERT INTO remarks VALUES (30), (1), (2) RETURNING *
        WITH l AS (INSERT INTO logs VALUES (1, 7), (2, 8)) DELETE FROM pages
        UPDATE docs d SET tenant = t.zero FROM tags t WHERE t.doc = d.id RETURNING *
    """),
)
def test_no_row_is_written_outside_the_filter(agent, sql):
    before = agent.execute(AFTERWARDS).fetchone()
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="does not satisfy the row filter"):
        agent.execute(sql)
    # With the commit in the same request, and under a savepoint, whose rows bear an id of their own.
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="does not satisfy the row filter"):
        agent.execute(f"BEGIN; SAVEPOINT s; {sql}; COMMIT")
    agent.execute("ROLLBACK TO s; COMMIT")
    assert agent.execute(AFTERWARDS).fetchone() == before


@pytest.mark.parametrize(
    "credit",
    lines("""
        UPDATE pages SET doc = doc
        INSERT INTO tallies SELECT 1, 7 FROM generate_series(1, 9)
        INSERT INTO logs SELECT 1, 7 FROM generate_series(1, 9)
        UPDATE tags SET zero = 0
    """),
)
@pytest.mark.parametrize(
    "template",
    [
        "WITH c AS ({}), d AS (DELETE FROM docs WHERE false) DELETE FROM boxes WHERE id = 3",
        "WITH b AS (DELETE FROM boxes WHERE id = 3), d AS (DELETE FROM docs WHERE false) {}",
    ],
)
def test_one_write_does_not_excuse_the_cascade_of_another(agent, template, credit):
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="past its row filter"):
        agent.execute(template.format(credit))


def test_a_merge_does_not_excuse_its_own_cascade(agent):
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="pages past its row filter"):
        agent.execute("MERGE INTO docs d USING (SELECT 20 AS id) s ON d.id = s.id WHEN MATCHED THEN DELETE")


def test_they_commit(agent, owner):
    merge = """MERGE INTO pages p USING (SELECT %s::int AS id) s ON p.id = s.id
        WHEN MATCHED THEN UPDATE SET doc = 4 WHEN NOT MATCHED THEN INSERT VALUES (s.id, 7, 6)"""
    agent.cursor().executemany(merge, [[40], [41], [40]])
    agent.execute(
        "WITH gone AS (DELETE FROM pages WHERE id >= 40 RETURNING doc) INSERT INTO tallies SELECT doc, 7 FROM gone"
    )
    assert owner.execute("SELECT id FROM tallies ORDER BY id").fetchall() == [(4,), (6,)]


def test_a_childs_filter_sees_the_parent_that_the_same_statement_inserts(agent):
    both = """WITH d AS (INSERT INTO docs (id, tenant) VALUES (%s, 7) RETURNING id)
        INSERT INTO remarks SELECT id, n::text FROM d, generate_series(1, 3) n"""
    with agent.transaction(force_rollback=True):
        for key in (30, 32):
            assert agent.execute(both, [key]).rowcount == 3
            assert agent.execute("UPDATE remarks SET body = '' WHERE doc = %s", [key]).rowcount == 3
