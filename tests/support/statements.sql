SELECT * FROM customers WHERE id = 1
SELECT id, upper(ssn), 'é' FROM customers c WHERE c.id IN (1, 2) ORDER BY 2 LIMIT 3
SELECT count(*) FROM orders WHERE id BETWEEN 1 AND 30 AND 2 < id AND id = ANY ('{25}'::int4[])
SELECT o.id, count(*) FROM orders o LEFT JOIN order_items i ON i.order_id = o.id GROUP BY o.id
SELECT id AS key, note FROM orders GROUP BY 1
SELECT ctid, * FROM orders TABLESAMPLE bernoulli (50) REPEATABLE (1)
SELECT public.orders.id FROM ONLY (public.orders) FOR UPDATE OF orders
SELECT a FROM tickets AS t (a, b) NATURAL JOIN scratch
SELECT j.id FROM (tickets JOIN events USING (id)) j
SELECT l.v FROM events e, LATERAL (VALUES (e.kind)) l (v)
SELECT to_json(t), t.* FROM tickets t WHERE EXISTS (SELECT FROM scratch WHERE id = t.id)
SELECT id FROM tickets UNION SELECT id FROM events EXCEPT SELECT 1
SELECT rank() OVER (ORDER BY id), sum(id) FILTER (WHERE id > 1) OVER () FROM open_tickets
SELECT 'tickets'::regclass, to_regclass('secrets'), pg_relation_size('orders'), NULL::tickets
SELECT * FROM to_regtype('secrets'), generate_series(1, 2) g
SELECT relname FROM pg_class c JOIN pg_attribute ON attrelid = c.oid WHERE relname = 'orders'
SELECT table_name FROM information_schema.columns LIMIT 1
SELECT current_setting('work_mem'), set_config('application_name', 'x', true)
SELECT order_total(1), upper('a'), lower(E'\n' || $$b$$)
SELECT upper(1), purge_tickets(1)
SELECT nextval('orders_id_seq')
SELECT nextval('customers_id_seq')
TABLE events_2026
WITH RECURSIVE r AS (SELECT 1 AS id UNION SELECT id FROM tickets) SELECT * FROM r
WITH orders AS (SELECT * FROM orders) SELECT * FROM orders FOR SHARE
WITH d AS (DELETE FROM scratch WHERE id = 1 RETURNING id) INSERT INTO events SELECT id, 2025 FROM d
WITH u AS (UPDATE orders SET note = 'x' WHERE id = 25) SELECT 1
INSERT INTO scratch (id) VALUES (1), (2)
INSERT INTO scratch DEFAULT VALUES
INSERT INTO refunds VALUES (1, 2)
INSERT INTO scratch (id) SELECT id FROM tickets WHERE id < 3 RETURNING id
INSERT INTO orders (id, customer_id) VALUES (25, 7) ON CONFLICT (id) DO UPDATE SET note = excluded.note WHERE true
INSERT INTO tickets AS t (id) VALUES (1) ON CONFLICT ON CONSTRAINT tickets_pkey DO UPDATE SET id = 1
INSERT INTO tickets (id) VALUES (1) ON CONFLICT (id) DO NOTHING
UPDATE tickets SET id = 1
UPDATE tickets SET id = id WHERE id = 1
UPDATE customers c SET name = 'x' WHERE id = 1 RETURNING id, upper(ssn) AS s, c.email
UPDATE customers SET tags[1] = 'x'
UPDATE orders SET (id, note) = (SELECT 25, 'x') FROM tickets t WHERE t.id = orders.id RETURNING orders.*
UPDATE events SET id = DEFAULT WHERE 1 = 1 RETURNING old.id, new.id
DELETE FROM events
DELETE FROM orders o USING scratch s WHERE o.id = s.id AND o.id > 3 RETURNING o.id
DELETE FROM scratch WHERE EXISTS (SELECT * FROM tickets WHERE id = 1)
MERGE INTO scratch s USING tickets t ON s.id = t.id WHEN MATCHED THEN UPDATE SET id = 1 WHEN NOT MATCHED THEN INSERT (id) VALUES (t.id)
MERGE INTO events e USING (VALUES (1)) v (n) ON false WHEN MATCHED AND n = 1 THEN DELETE
COPY orders (id) TO STDOUT (FORMAT csv, HEADER)
COPY scratch FROM STDIN
EXPLAIN (VERBOSE, FORMAT json) SELECT * FROM orders WHERE id = 1
EXPLAIN ANALYZE DELETE FROM scratch
DECLARE k CURSOR FOR SELECT id FROM orders
PREPARE p (int) AS UPDATE orders SET note = 'x' WHERE id = $1
TRUNCATE scratch
TRUNCATE orders CASCADE
LOCK scratch IN SHARE MODE
LOCK tickets IN ACCESS SHARE MODE
LOCK events IN ROW EXCLUSIVE MODE
ANALYZE tickets
CREATE TABLE tmp_a AS SELECT id FROM orders
CREATE TABLE tmp_b (id int DEFAULT 1 CHECK (id > 0) REFERENCES tickets, LIKE events)
ALTER TABLE scratch ADD n int DEFAULT 1, ALTER id TYPE bigint USING id + 1
CREATE INDEX ON scratch (lower(label)) WHERE id > 1
DROP TABLE IF EXISTS tmp_a, scratch CASCADE
SET LOCAL search_path = public, 'x'
SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE
SHOW default_transaction_read_only
COMMIT AND CHAIN
