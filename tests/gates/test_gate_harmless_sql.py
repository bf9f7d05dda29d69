"""Valid, harmless SQL gets the replies that a direct connection gets, however unusual it is."""

import pytest
from support.gate_talk import NO_BUDGETS, borrowed, both_protocols, comparable, errors, lines, play
from support.raw import RawClient

OBJECTS = """
CREATE EXTENSION citext;
CREATE EXTENSION hstore;
CREATE EXTENSION pg_trgm;
CREATE EXTENSION ltree;
CREATE EXTENSION tsm_system_rows;
CREATE SCHEMA "Odd Schema";
CREATE TABLE "Odd Schema"."naïve ""table"" 1" ("select" int, "it's" text, pg_sleep int, nextval citext);
INSERT INTO "Odd Schema"."naïve ""table"" 1" VALUES (1, 'é', 2, 'Mixed');
CREATE TABLE a_name_that_is_exactly_as_long_as_postgres_lets_any_name_be_123 (id int);
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE TYPE pair AS (upper int, lower text);
CREATE TYPE span AS RANGE (subtype = float8);
CREATE FUNCTION label(customers) RETURNS text STABLE LANGUAGE sql AS 'SELECT $1.ssn';
CREATE MATERIALIZED VIEW ticket_ids AS SELECT id FROM tickets;
CREATE TABLE inbox (id int PRIMARY KEY, body text);
"""
POLICY = f"""
[agents.reader]
functions = ["order_total"]
budgets = {NO_BUDGETS}
tables = {{ "*.*" = ["select"] }}

[agents.writer]
functions = ["order_total"]
budgets = {NO_BUDGETS}
tables = {{ "*.*" = ["select", "insert", "update", "delete"] }}

[agents.blind]
tables = {{ inbox = ["insert", "update", "delete"], tickets = ["select"] }}
"""

READS = r"""
SELECT
SELECT FROM tickets WHERE id < 3
;
-- only a comment
/* nested /* DROP TABLE x */ comment */ SELECT 1;;
SELECT 'DROP TABLE x; --', $a$ ' $$ $a$, E'\'; \x41', U&'\00e9', B'01', X'ff', N'n'
SELECT 1 AS "a""b", 2 AS U&"d\0061t", 3 "from", 4 AS select, .5, 1e3, 1., -0
TABLE "Odd Schema"."naïve ""table"" 1"
SELECT t.pg_sleep, t.nextval = 'MIXED', t."select" FROM "Odd Schema"."naïve ""table"" 1" t
TABLE a_name_that_is_exactly_as_long_as_postgres_lets_any_name_be_123456
SET search_path = "Odd Schema", nowhere | TABLE "naïve ""table"" 1"
SET search_path = '' | SELECT count(*) FROM public.tickets
SELECT public.tickets.id, public.tickets.* FROM ONLY (public.tickets) ORDER BY 1 LIMIT 1
SELECT t, t.to_json, (t).id, (t.*).body FROM tickets t ORDER BY id LIMIT 1
SELECT s.label FROM scratch s
SELECT s.label FROM (SELECT * FROM scratch) s
WITH s AS (TABLE scratch) SELECT s.label FROM s
SELECT s.label FROM (SELECT label::text FROM scratch) s
SELECT j.label FROM (scratch JOIN tickets USING (id)) j
SELECT scratch.label FROM scratch, generate_series(1, 2)
SELECT (ROW(1, 'a')::pair).lower
VALUES (1, 'a'), (2, NULL) ORDER BY 1 DESC
(SELECT 1) UNION ALL ((TABLE ticket_ids ORDER BY 1 LIMIT 1)) EXCEPT SELECT 9
WITH secrets AS MATERIALIZED (SELECT 1), b AS (TABLE secrets) TABLE b
WITH RECURSIVE b AS (TABLE a), a AS (SELECT 1) TABLE b
WITH RECURSIVE t (n) AS (SELECT 1 UNION ALL SELECT n % 3 + 1 FROM t) SEARCH DEPTH FIRST BY n SET o CYCLE n SET c USING p TABLE t
SELECT DISTINCT ON (country) country, id FROM customers ORDER BY country, id USING >
SELECT status, GROUPING(status), count(*) FROM orders GROUP BY DISTINCT ROLLUP (status), CUBE (status), () ORDER BY 1, 2
SELECT sum(id) FILTER (WHERE open) OVER (w GROUPS 1 PRECEDING EXCLUDE TIES) FROM tickets WINDOW w AS (ORDER BY id) LIMIT 5
SELECT mode() WITHIN GROUP (ORDER BY id), rank(3, 'a') WITHIN GROUP (ORDER BY id, body), percentile_cont(0.5) WITHIN GROUP (ORDER BY id) FROM tickets
SELECT string_agg(DISTINCT country, ',' ORDER BY country), jsonb_object_agg(id, name) FROM customers
SELECT id FROM tickets ORDER BY id OFFSET 1 ROW FETCH FIRST 2 ROWS WITH TIES
SELECT count(*) FROM tickets TABLESAMPLE bernoulli (50) REPEATABLE (1)
SELECT count(*) FROM tickets TABLESAMPLE system_rows (5)
SELECT * FROM unnest(ARRAY[1, 2], ARRAY['a']) WITH ORDINALITY
SELECT * FROM ROWS FROM (generate_series(1, 2), json_to_recordset('[{"a": 1}]') AS (a int)) r
SELECT * FROM current_schema, coalesce(1, 2), CAST(1 AS text)
SELECT * FROM XMLTABLE(XMLNAMESPACES('u' AS x), '/a' PASSING '<a b="1"/>' COLUMNS n FOR ORDINALITY, b int PATH '@b')
SELECT xmlelement(name a, xmlattributes(1 AS b), xmlforest(2 AS c)), xmlexists('/a' PASSING '<a/>'), xmlserialize(content '<a/>' AS text)
SELECT trim(BOTH 'x' FROM 'xax'), substring('abc' SIMILAR '%#"b#"%' ESCAPE '#'), overlay('abc' PLACING 'x' FROM 2), position('b' IN 'abc')
SELECT normalize('a', NFC), 'a' IS NFD NORMALIZED, COLLATION FOR ('a' COLLATE "C"), 'a' SIMILAR TO 'a%', 'a' ILIKE 'A' ESCAPE '!'
SELECT extract(epoch FROM placed_at), placed_at AT TIME ZONE 'Asia/Tokyo', (placed_at, interval '1' day) OVERLAPS (now(), now()) FROM orders WHERE id = 1
SELECT current_user, session_user, current_catalog, current_date > '2000-01-01', localtime(0) IS NULL, TREAT(1 AS int)
SELECT 2 BETWEEN SYMMETRIC 3 AND 1, (1, 2) < (1, 3), 1 = ANY ('{1}'), nullif(1, 1), greatest(1, 2), 1 IS DISTINCT FROM NULL, 1 OPERATOR(pg_catalog.+) 2
SELECT tags[1:], prefs['newsletter'], prefs ? 'a', prefs @? '$.newsletter', jsonb_path_query_first(prefs, '$.*') FROM customers WHERE id = 1
SELECT make_interval(days => 1), concat(VARIADIC ARRAY['a', 'b']), format('%I', 'a b'), to_char(1, '9')
SELECT int4('1'), text(1), positive(1), order_status('new'), "numeric"(1.5, 0 + 65540), date('2025-01-01'), bpchar 'a'
SELECT span(1, 2), span(1, 2, '[]') @> 2::float8, span_multirange(span(1, 2)), int4range(1, 3)
SELECT upper(name), upper('a'), upper(int4range(1, 3)), pg_catalog.upper('a'), "upper" ('é') FROM customers WHERE id = 1
SELECT 'é', upper(name), 1 / 0 FROM customers
SELECT 'a=>1'::hstore -> 'a', hstore(t), akeys('a=>1'), 'a.b'::ltree <@ 'a', similarity('cat', 'cart'), 'cat' % 'cart' FROM tickets t WHERE id = 1
SELECT * FROM each('a=>1')
SELECT max(nextval), regexp_replace(max(nextval), 'm', 'x') FROM "Odd Schema"."naïve ""table"" 1"
SELECT to_tsvector('The cats') @@ websearch_to_tsquery('cat'), ts_headline('a cat', 'cat'::tsquery)
SELECT order_total(1), o.order_total FROM generate_series(1, 2) o
SELECT tableoid::regclass, count(*) FROM events GROUP BY 1 ORDER BY 1
SELECT last_value FROM orders_id_seq
SELECT 'tickets'::regclass, to_regclass('nowhere'), pg_typeof(1), pg_get_viewdef('open_tickets'), pg_size_pretty(pg_relation_size('tickets'))
SELECT attname, null_frac, n_distinct FROM pg_stats WHERE tablename = 'tickets' ORDER BY 1
SELECT count(*) > 0 FROM pg_stat_activity WHERE EXISTS (SELECT * FROM pg_class)
WITH a AS (SELECT state FROM pg_stat_activity WHERE pid = pg_backend_pid()) SELECT * FROM a
SELECT * FROM (SELECT attname FROM pg_stats WHERE tablename = 'tickets') s ORDER BY 1
SELECT current_setting('server_version'), current_setting('app.unset', true), set_config('TimeZone', 'Asia/Tokyo', false)
SELECT 1 FROM tickets WHERE nowhere
SELECT nowhere(1)
SELECT lower(1, 2, 3)
SELECT * FROM nowhere
SELECT 1 +
SELECT 'unclosed
EXPLAIN (COSTS off, FORMAT json) SELECT * FROM tickets WHERE id = 1
EXPLAIN (ANALYZE, COSTS off, TIMING off, SUMMARY off, BUFFERS off) SELECT 1
COPY tickets (id, body) TO STDOUT (FORMAT csv, HEADER, FORCE_QUOTE *)
COPY BINARY scratch TO STDOUT
SHOW TIME ZONE | SHOW TRANSACTION ISOLATION LEVEL | SHOW SESSION AUTHORIZATION | SHOW default_transaction_read_only
SET TIME ZONE INTERVAL '2:00' HOUR TO MINUTE | SELECT placed_at FROM orders WHERE id = 1 | SET TIME ZONE LOCAL
SET NAMES 'LATIN1' | SELECT chr(233) | SET NAMES DEFAULT
SET XML OPTION document | SET datestyle = iso, dmy | SET work_mem = '8MB' | SET work_mem FROM CURRENT | RESET ALL
SET statement_timeout = '5s' | SHOW statement_timeout | SET enable_seqscan = off | SET ROLE NONE
RESET ROLE | RESET SESSION AUTHORIZATION | DISCARD PLANS | DISCARD SEQUENCES | DISCARD TEMP | UNLISTEN * | CLOSE ALL | DISCARD ALL
PREPARE p (int) AS SELECT body FROM tickets WHERE id = $1 | EXECUTE p (1 + 1) | DEALLOCATE p | EXECUTE p
PREPARE p AS SELECT 1 | PREPARE p AS SELECT 2 | EXECUTE p | DEALLOCATE PREPARE ALL
BEGIN | DECLARE c BINARY INSENSITIVE SCROLL CURSOR FOR SELECT id FROM tickets ORDER BY 1 | FETCH LAST c | MOVE ABSOLUTE 2 IN c | FETCH PRIOR FROM c | CLOSE c | FETCH c | END
DECLARE c CURSOR FOR SELECT 1
BEGIN | SHOW default_transaction_read_only | SET TRANSACTION ISOLATION LEVEL SERIALIZABLE | COMMIT
START TRANSACTION ISOLATION LEVEL SERIALIZABLE, READ ONLY, DEFERRABLE | SHOW transaction_isolation | COMMIT AND CHAIN | SHOW transaction_isolation | SHOW transaction_read_only | ABORT
BEGIN | LOCK tickets IN ACCESS SHARE MODE NOWAIT | SET CONSTRAINTS ALL DEFERRED | SET TRANSACTION ISOLATION LEVEL REPEATABLE READ | COMMIT
BEGIN | BEGIN | SAVEPOINT "a b" | SELECT 1 / 0 | SELECT 1 | ROLLBACK TO "a b" | RELEASE nowhere | COMMIT | COMMIT | ROLLBACK
SAVEPOINT s | COMMIT AND CHAIN | SET LOCAL work_mem = '1MB' | LOCK tickets IN ACCESS SHARE MODE | SET CONSTRAINTS ALL DEFERRED
"""
NEWER_READS = """
SELECT 1_000, 0x1f, 0b11, system_user IS NULL
SELECT JSON_OBJECT('a': 1), JSON_ARRAY(1, 2), JSON_ARRAY(SELECT 1), '1' IS JSON, JSON('1'), JSON_SCALAR(1)
SELECT JSON_ARRAYAGG(id ORDER BY id), JSON_OBJECTAGG(id: open) FROM tickets WHERE id < 3
SELECT JSON_VALUE(prefs, '$.newsletter' RETURNING bool DEFAULT false ON ERROR) FROM customers WHERE id = 1
SELECT * FROM JSON_TABLE('[{"a": [1]}]', '$[*]' COLUMNS (NESTED '$.a[*]' COLUMNS (v int PATH '$')))
SELECT * FROM (SELECT any_value(1))
SELECT placed_at AT LOCAL FROM orders WHERE id = 1
EXPLAIN (GENERIC_PLAN, COSTS off) SELECT 1
"""
WRITES = """
INSERT INTO scratch DEFAULT VALUES RETURNING *
INSERT INTO scratch AS s (label, id) VALUES (DEFAULT, 1), (upper('a'), 2) RETURNING s, s.label
INSERT INTO order_items (id, order_id, product, price) OVERRIDING SYSTEM VALUE VALUES (9999, 1, 'x', 1)
INSERT INTO tickets VALUES (1) ON CONFLICT ON CONSTRAINT tickets_pkey DO UPDATE SET (body) = ROW(excluded.body) WHERE tickets.id = 1
INSERT INTO tickets VALUES (1)
UPDATE customers SET tags[2] = 'x', prefs['a'] = '1', (name, country) = (SELECT 'a', 'b') WHERE id = 1 RETURNING tags, prefs
UPDATE ONLY tickets t SET body = o.status FROM orders o WHERE o.id = t.id AND t.id < 3
UPDATE tickets SET body = repeat(md5(id::text), 9000) WHERE id = 1
DELETE FROM tickets USING orders WHERE false
WITH tickets AS (SELECT 1 AS id) DELETE FROM tickets WHERE id IN (TABLE tickets) RETURNING id
MERGE INTO scratch s USING (VALUES (1)) v (id) ON s.id = v.id WHEN NOT MATCHED THEN INSERT VALUES (v.id) WHEN MATCHED THEN DO NOTHING
SELECT id FROM tickets t ORDER BY id LIMIT 2 FOR UPDATE OF t SKIP LOCKED
DECLARE c CURSOR FOR SELECT id FROM tickets FOR UPDATE | FETCH c | UPDATE tickets SET body = '' WHERE CURRENT OF c | DELETE FROM tickets WHERE CURRENT OF c
LOCK tickets, orders IN SHARE ROW EXCLUSIVE MODE
EXPLAIN (COSTS off) DELETE FROM tickets
ANALYZE scratch (id)
SELECT nextval('orders_id_seq') > 0, currval('orders_id_seq') = lastval(), nextval(pg_get_serial_sequence('orders', 'id')) > 0
SELECT nextval('public."orders_id_seq"'::regclass) > 0
SET TRANSACTION READ ONLY | DELETE FROM tickets WHERE id = 1
"""
BLIND_WRITES = """
INSERT INTO inbox VALUES (1, 'a') RETURNING 1
INSERT INTO inbox SELECT id, body FROM tickets WHERE id < 3
INSERT INTO inbox VALUES (1, 'a') ON CONFLICT DO NOTHING
INSERT INTO inbox VALUES (1, (SELECT body FROM tickets WHERE id = 1))
UPDATE inbox SET body = t.body FROM tickets t WHERE t.id = 1
DELETE FROM inbox
"""


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(OBJECTS)
    return start_module_gate(POLICY)


@pytest.fixture(scope="module")
def clients(gate, module_shop):
    with RawClient.connect(module_shop.url) as direct:
        yield {"direct": direct} | {agent: gate.raw(agent) for agent in ("reader", "writer", "blind")}


def check_same(clients, agent, case, protocol):
    with borrowed(clients["direct"]) as direct, borrowed(clients[agent]) as client:
        expected, replies = play(direct, case, protocol), play(client, case, protocol)
    assert comparable(replies) == comparable(expected), errors(replies)
    return replies


@pytest.mark.parametrize(("agent", "protocol"), [("reader", "simple"), ("writer", "extended")])
@pytest.mark.parametrize("case", lines(READS))
def test_reads(clients, agent, case, protocol):
    check_same(clients, agent, case, protocol)


@pytest.mark.parametrize("case", lines(NEWER_READS))
def test_newer_syntax(clients, pg_version, case):
    if pg_version < 17:
        pytest.skip("this server does not have the syntax")
    assert errors(check_same(clients, "reader", case, "simple")) == []


@both_protocols
@pytest.mark.parametrize("case", lines(WRITES))
def test_writes(clients, case, protocol):
    check_same(clients, "writer", f"BEGIN | {case} | ROLLBACK", protocol)


@pytest.mark.parametrize("case", lines(BLIND_WRITES))
def test_writes_that_read_nothing_need_no_select(clients, case):
    assert errors(check_same(clients, "blind", f"BEGIN | {case} | ROLLBACK", "simple")) == []


def test_every_catalog_that_the_role_may_read_is_readable(gate, module_shop):
    names = module_shop.rows(
        "SELECT oid::regclass::text FROM pg_class WHERE oid < 16384 AND relkind IN ('r', 'v')"
        " AND has_table_privilege(oid, 'SELECT')"
    )
    with gate.raw("reader") as client:
        refused = {name for (name,) in names if errors(client.query(f"SELECT FROM {name} LIMIT 1"))}
    assert len(names) > 150
    assert refused == set()
