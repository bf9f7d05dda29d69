"""A filter costs a statement no index, key or lock, and still no condition of the agent's meets a hidden row."""

import psycopg
import pytest
from support.gate_judging import judge_of, sent
from support.gate_talk import lines

# The filter costs so much that Postgres tests every other condition first. Each hidden `note` fails as a number
# and as a pattern, and is common enough to be in the statistics.
OBJECTS = """
CREATE FUNCTION mine(int) RETURNS bool IMMUTABLE COST 100000 LANGUAGE plpgsql AS 'BEGIN RETURN $1 = 7; END';
CREATE TYPE phase AS ENUM ('new', 'done');
CREATE TABLE docs (id int PRIMARY KEY, tenant int, note text, pin text, meta json, phase phase, spot point,
    big int8);
INSERT INTO docs SELECT n, 7 + n % 2, CASE n % 2 WHEN 0 THEN (n % 5)::text ELSE '(CANARY' END, 'CANARY', '{"a": 1}',
    'new', point(n, 1), -(n % 2) FROM generate_series(1, 40) n;
CREATE INDEX ON docs USING gist (spot);
CREATE TABLE tags (id int PRIMARY KEY, doc int, label text, zero int);
INSERT INTO tags SELECT n, n, (n % 3)::text, 0 FROM generate_series(1, 30) n;
CREATE FUNCTION numbers(text) RETURNS SETOF int STABLE LANGUAGE sql AS 'SELECT 1 WHERE $1::int > 0';
ANALYZE docs, tags;
"""
RULES = """
tables = { "*" = ["select", "insert", "update", "delete"] }
functions = ["numbers"]
row_filters = { docs = "mine(tenant)" }
"""
MASKS = 'masks = { "docs.pin" = "redact" }'
PLANS = ["", "SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off"]
QUERIES = lines("""
    SELECT id FROM docs WHERE note::int > 2
    SELECT id FROM docs WHERE(note::int > 2)AND(id < 9 AND (((note)::int + 1) * 2 BETWEEN 1 AND 9))AND id > 1
    SELECT id FROM docs WHERE id = 1 AND 1 / (id - 1) > 0
    SELECT id FROM docs WHERE id = 1 AND tenant = (SELECT 1 / min(zero) FROM tags WHERE tags.id = docs.id)
    SELECT id FROM docs WHERE '1' ~ note
    SELECT id FROM docs WHERE CASE WHEN id > 0 AND true THEN note::int > 2 END AND now() > '2001-01-01'::timestamp with time zone
    SELECT id FROM docs d WHERE (d).note::int > 2 OR id = 2
    SELECT id FROM docs d WHERE tableoid > 0 AND d.note::int > 2
    SELECT id FROM docs WHERE public.docs.note::int > 2
    SELECT a FROM docs d (a, b, c) WHERE c::int > 2
    SELECT id FROM docs TABLESAMPLE system (100) WHERE note::int > 2
    SELECT id, ctid IS NULL FROM docs WHERE note::int > 2
    SELECT note FROM docs GROUP BY note HAVING note::int > 2
    SELECT note FROM docs GROUP BY note HAVING CASE WHEN false THEN count(*) ELSE note::int END > 2
    SELECT note FROM docs GROUP BY note HAVING sum(note::int) > 2
    SELECT min(note::int) FROM docs
    SELECT n FROM (SELECT note::int AS n FROM docs) s WHERE n = 2
    SELECT 1 FROM (SELECT note::int FROM docs) s WHERE note = 2
    SELECT 1 FROM (SELECT note::int FROM docs) s JOIN (SELECT id AS note FROM tags) t USING (note) WHERE t.note = 2
    SELECT 1 FROM (SELECT id AS "?column?" FROM tags) t WHERE EXISTS (SELECT FROM (SELECT note::int + 1 FROM docs) s WHERE "?column?" = 2)
    SELECT 1 FROM (SELECT note::int AS id FROM docs) s NATURAL JOIN tags WHERE tags.id = 2
    SELECT id FROM (SELECT * FROM docs) s WHERE note::int = 2
    SELECT id FROM (SELECT id, note FROM docs LIMIT 100) s WHERE '1' ~ note
    SELECT id FROM (SELECT id, CASE WHEN true THEN note END AS n FROM docs LIMIT 100) s WHERE '1' ~ n
    SELECT n FROM (SELECT note AS n FROM docs UNION ALL SELECT label FROM tags) s WHERE n::int = 2
    SELECT id FROM (SELECT id, note, rank() OVER (PARTITION BY note) FROM docs) s WHERE note::int = 2
    WITH w AS (SELECT id, note FROM docs) SELECT id FROM w WHERE note::int = 2
    WITH w AS MATERIALIZED (SELECT id, note FROM docs) SELECT id FROM w WHERE '1' ~ note
    WITH w AS (SELECT id, note FROM docs) SELECT (SELECT count(*) FROM w WHERE note::int = 2)
    WITH w AS (SELECT id, note FROM docs) SELECT id FROM w WHERE EXISTS (SELECT WHERE w.note::int = 2)
    WITH RECURSIVE r AS (SELECT 2 AS n UNION SELECT id + 2 FROM r JOIN docs ON id = n AND note::int >= 0) TABLE r
    SELECT id FROM tags WHERE id = 2 AND doc IN (SELECT note::int FROM docs)
    SELECT 2 IN (SELECT note::int FROM docs)
    SELECT id FROM tags t WHERE EXISTS (SELECT FROM docs d WHERE d.id = t.doc AND d.note::int > 1)
    SELECT id FROM docs d WHERE EXISTS (SELECT FROM tags t WHERE d.id = t.doc AND d.note::int > 1)
    SELECT id FROM docs d WHERE id = 1 AND EXISTS (SELECT FROM tags t WHERE d.id = t.doc AND 1 / zero > 0 OFFSET 0)
    SELECT id FROM docs d WHERE id = 1 AND id IN (SELECT 1 / zero FROM tags t WHERE d.id = t.doc)
    SELECT id FROM docs d WHERE NOT EXISTS (SELECT FROM tags t WHERE t.doc = d.id)
    SELECT d.id FROM docs d, LATERAL (SELECT WHERE d.note::int > 2) l
    SELECT d.id FROM docs d, LATERAL (SELECT d.note::int AS n) l WHERE n = 2
    SELECT d.id FROM docs d, LATERAL (VALUES (d.note::int)) l (n) WHERE l.n = 2
    SELECT d.id FROM docs d, numbers(d.note)
    SELECT d.id FROM docs d JOIN tags t ON t.id = d.note::int WHERE t.id = 2
    SELECT d.id FROM docs d JOIN tags t ON t.doc = d.id AND d.note::int > 1 LEFT JOIN tags u ON left(d.note, 9)::int < 1
    SELECT t.id, d.id FROM tags t LEFT JOIN docs d ON d.id = t.doc AND d.note::int > 1
    SELECT t.id, d.id FROM tags t LEFT JOIN docs d ON d.id = t.doc WHERE coalesce(d.note::int, 9) > 2
    SELECT t.id, d.id FROM docs d FULL JOIN tags t ON d.id = t.doc WHERE coalesce(d.note::int, 9) > 2
    SELECT d.id, n FROM unnest(ARRAY[1, 2, 4]) WITH ORDINALITY u (id, n) LEFT JOIN docs d ON d.id = u.id
    SELECT note FROM docs, generate_series(1, 4) AS wanted WHERE wanted = id AND note::int >= 0
    SELECT v.x, d.id FROM docs d FULL JOIN (VALUES (0.0), (1.5)) v (x) ON d.big = v.x
    SELECT d.id FROM docs d, unnest(ARRAY[d.note::int]) u (n) WHERE d.id = u.n
    SELECT j.doc FROM (docs JOIN tags USING (id)) j WHERE j.note::int > 2
    SELECT a.id FROM docs a JOIN docs b ON a.id = b.id + 2 WHERE a.note::int < b.note::int
    SELECT 1 FROM docs d LEFT JOIN (tags t JOIN docs e ON e.id = t.doc) ON t.id = d.id WHERE d.note::int > 1
    SELECT id FROM docs WHERE note::int > 2 ORDER BY id LIMIT 2 FOR UPDATE
    SELECT d.id FROM docs d JOIN tags t ON t.id = d.note::int FOR UPDATE OF d
    SELECT d.id, d.meta, meta ->> 'a', d.spot, count(*) FROM docs d WHERE note::int > 2 GROUP BY d.id
    SELECT d.*, count(d.meta) FROM docs d JOIN tags t ON t.id = d.note::int GROUP BY d.id ORDER BY d.meta ->> 'a'
    INSERT INTO tags SELECT id + 100, id, 'x' FROM docs WHERE note::int > 2 RETURNING id
    UPDATE tags t SET label = 'x' FROM docs d WHERE d.id = t.doc AND d.note::int > 2 RETURNING t.id
    DELETE FROM tags t USING docs d WHERE d.id = t.doc RETURNING t.id
""")


@pytest.fixture(scope="module")
def judges(module_shop):
    module_shop.run(OBJECTS)
    return judge_of(module_shop, RULES), judge_of(module_shop, RULES + MASKS)


@pytest.fixture
def owner(module_shop, judges):
    with module_shop.connect() as connection, connection.transaction(force_rollback=True):
        yield connection


def answer(connection, sql, before=""):
    with connection.transaction(force_rollback=True):
        connection.execute(before)
        try:
            cursor = connection.execute(sql)
        except psycopg.DataError as error:
            return str(error)
        return [(column.name, column.type_code) for column in cursor.description], sorted(map(repr, cursor))


@pytest.mark.parametrize("sql", QUERIES)
def test_the_answer_is_that_of_a_table_without_the_hidden_rows(judges, owner, sql):
    for judge, pin in zip(judges, ("CANARY", "[REDACTED]"), strict=True):
        as_seen = f"DELETE FROM docs WHERE tenant <> 7; UPDATE docs SET pin = '{pin}'; ANALYZE docs"
        answers = [answer(owner, sent(judge, sql), plan) for plan in PLANS]
        assert answers == [answer(owner, sql, as_seen)] * 2
        owner.execute("ANALYZE docs")


@pytest.mark.parametrize(
    "sql",
    lines("""
        SELECT FROM docs d JOIN tags t ON t.doc = d.tenant WHERE d.id = {} AND t.doc = {failing}
        SELECT FROM docs d JOIN unnest(ARRAY[7, 8]) u (n) ON u.n = d.tenant WHERE d.id = {} AND u.n = {failing}
        SELECT FROM docs d JOIN (VALUES ({failing})) v (n) ON v.n = d.tenant WHERE d.id = {}
        SELECT FROM (SELECT {failing} AS u) s, LATERAL (SELECT FROM docs d, unnest(ARRAY(SELECT t FROM tags t)) u WHERE u = d.tenant AND d.id = {}) l
        SELECT FROM docs d JOIN unnest(ARRAY['x']) u ON u.int4 = d.tenant WHERE d.id = {}
        SELECT FROM docs d, (SELECT {failing} AS u) s, unnest(ARRAY(SELECT t FROM tags t)) u WHERE u = d.tenant AND d.id = {}
    """),
)
def test_an_equality_carries_no_failing_value_to_a_hidden_row(judges, owner, sql):
    failing = "(SELECT 1 / min(zero) FROM tags)"
    there, absent = (answer(owner, sent(judges[0], sql.format(guess, failing=failing))) for guess in (1, 41))
    assert there == absent


@pytest.mark.parametrize("masked", [0, 1])
@pytest.mark.parametrize(
    ("sql", "step"),
    [
        ("SELECT d.* FROM tags t JOIN docs d ON d.id = t.doc WHERE t.id = 2", "Index Cond: (id = t.doc)"),
        ("SELECT d.* FROM tags t JOIN docs d ON d.id = doc WHERE lower(label) = 'x' AND note ~ 'a'", "(id = t.doc)"),
        ("SELECT d.* FROM tags t LEFT JOIN docs d ON d.id = t.doc AND d.note::int > 0", "Index Cond: (id = t.doc)"),
        ("SELECT d.* FROM unnest('{2,4}'::int[]) u (id) JOIN docs d ON d.id = u.id", "Index Cond: (id = COALESCE"),
        ("SELECT d.* FROM unnest('{2,4}'::int[]) wanted JOIN docs d ON id = wanted", "Index Cond: (id = COALESCE"),
        ("SELECT d.* FROM (VALUES (2), (4)) v (n), docs d WHERE v.n = d.id", "Index Cond: (id = COALESCE"),
        ("SELECT * FROM (SELECT * FROM docs) s WHERE s.id = 2", "Index Cond: (id = 2)"),
        ("SELECT * FROM docs WHERE id IN (SELECT doc FROM tags WHERE id = 2)", "Index Cond: (id = tags.doc)"),
        ("SELECT * FROM docs WHERE meta ->> 'a' = '1' ORDER BY spot <-> point(1, 1) LIMIT 3", "Order By: (spot <->"),
        ("SELECT * FROM (SELECT spot <-> '(1,1)' AS far FROM docs ORDER BY 1 LIMIT 3) s WHERE far < 9", "Order By"),
    ],
)
def test_indexes_serve(judges, owner, masked, sql, step):
    owner.execute(f"{PLANS[1]}; SET LOCAL enable_material = off; SET LOCAL enable_sort = off")
    assert step in "\n".join(line for (line,) in owner.execute(sent(judges[masked], f"EXPLAIN {sql}")))


@pytest.mark.parametrize("masked", [0, 1])
@pytest.mark.parametrize(
    "sql",
    lines("""
        SELECT id, pin FROM docs WHERE phase = 'new' AND note::int >= 0 ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED
        SELECT id FROM docs d WHERE EXISTS (SELECT FROM tags WHERE doc = d.id + 0) ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED
        UPDATE docs SET phase = 'done' WHERE id = (SELECT id FROM docs ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING id
        DELETE FROM docs WHERE ctid IN (SELECT ctid FROM docs ORDER BY id FOR UPDATE SKIP LOCKED LIMIT 1) RETURNING id
        WITH next AS (SELECT id FROM docs ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) UPDATE docs d SET note = '' FROM next WHERE d.id = next.id RETURNING d.id
    """),
)
def test_each_worker_of_a_queue_gets_a_row(judges, owner, module_shop, masked, sql):
    with module_shop.connect() as second, second.transaction(force_rollback=True):
        assert [worker.execute(sent(judges[masked], sql)).fetchone()[0] for worker in (owner, second)] == [2, 4]


@pytest.mark.parametrize("masked", [0, 1])
@pytest.mark.parametrize("sql", ["SELECT id, note, pin FROM docs WHERE note LIKE '1%' FOR UPDATE", "TABLE docs"])
def test_result_columns_keep_their_table(judges, owner, masked, sql):
    """pgjdbc's updatable result sets find the table and its key by this."""

    def origins(text):
        result = owner.execute(text).pgresult
        return {result.fname(n): (result.ftable(n), result.ftablecol(n)) for n in range(result.nfields)}

    assert origins(sent(judges[masked], sql)) == origins(sql) | ({b"pin": (0, 0)} if masked else {})


@pytest.mark.parametrize(
    ("types", "values", "failing"),
    [
        ("text", "'x'", "d.tenant = $1::int"),
        ("text", "'x'", "d.tenant = ANY (ARRAY[$1]::int[])"),
        ("text", "'{x}'", "d.tenant = ANY ($1::int[])"),
        ("numeric, float8", "1e999, 1", "d.tenant IN ($1, $2)"),
        ("text", "'x'", "$1::bool OR d.id = 0"),
        ("oid", "1", "d.big = $1"),
        ("oid[]", "'{1}'", "d.big = ANY ($1)"),
        ("json[]", "ARRAY['1'::json]", "(d.id = 0 OR $1 = $1)"),
    ],
)
def test_a_parameter_fails_whether_or_not_a_hidden_row_matches_a_guess(judges, owner, types, values, failing):
    """A generic plan converts a parameter only when a row gets as far as that comparison."""
    owner.execute("SET LOCAL plan_cache_mode = force_generic_plan")
    for template in lines("""
        SELECT FROM docs d WHERE {}
        SELECT FROM docs d WHERE {} AND d.id + 0 IN (SELECT 1)
        SELECT FROM tags t LEFT JOIN docs d ON {}
        SELECT FROM tags t WHERE NOT EXISTS (SELECT FROM docs d WHERE d.id = t.doc AND {})
        UPDATE docs d SET note = '' WHERE {}
        MERGE INTO docs d USING (SELECT) s ON {} WHEN MATCHED THEN DELETE WHEN NOT MATCHED AND false THEN INSERT (id) VALUES (0)
    """):
        outcomes = set()
        for guess in ("(CANARY", "wrong"):
            sql = template.format(f"d.note = '{guess}' AND {failing}")
            try:
                with owner.transaction(force_rollback=True):
                    owner.execute(sent(judges[0], f"PREPARE probe ({types}) AS {sql}"))
                    outcomes.add(owner.execute(f"EXECUTE probe ({values})").statusmessage)
            except psycopg.Error as error:
                outcomes.add(error.sqlstate)
            owner.execute("DEALLOCATE ALL")
        assert len(outcomes) == 1, template


@pytest.mark.parametrize(
    ("condition", "values"),
    [
        ("big = $1", "0"),
        ("(big = ANY ($1))", "'{0}'"),
        ("$1::int < id AND (id IN ($2, 4, $1) OR big BETWEEN $2 AND '9'::int2)", "2, 6"),
        ("id = ANY (ARRAY[$1, $2]::int[]) AND note = $3::varchar", "2, 4, '2'"),
        ("EXISTS (SELECT FROM tags t WHERE t.doc = d.id AND t.id = $1::int AND d.note::int > 0)", "2"),
    ],
)
def test_parameters_keep_their_types_and_their_rows(judges, owner, condition, values):
    def prepared(text):
        owner.execute(f"DEALLOCATE ALL; SET LOCAL plan_cache_mode = force_generic_plan; {text}")
        types = owner.execute("SELECT parameter_types::text FROM pg_prepared_statements WHERE name = 'p'").fetchall()
        return types, answer(owner, f"EXECUTE p ({values})")

    owner.prepare_threshold = None
    statements = [f"SELECT id FROM docs d WHERE {condition}", f"DELETE FROM docs d WHERE {condition} RETURNING id"]
    through = [prepared(sent(judges[1], f"PREPARE p AS {sql}")) for sql in statements]
    owner.execute("DELETE FROM docs WHERE tenant <> 7")
    assert through == [prepared(f"PREPARE p AS {sql}") for sql in statements]
    assert all(rows for _, (_, rows) in through)
