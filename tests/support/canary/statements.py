"""The statements of which conversations are made.

In a template, `t` is a table, `c` a column, `path` a search path as SET takes it and `text` one as a string.
`n` is an existing id, `new` one that an agent inserts, and `flag` a Boolean option's value. `alias` gives the
statement a shape that the gate has not seen.

A value that is copied to another table, or read from statistics, loses its bracket. It then no longer counts
as a marker, though a canary stays one.
"""

from support.canary.database import AGENTS_IDS, HIDDEN_IDS, LOGIN, TEMPORARY

SUBJECTS = [
    *["users", "customers", "secrets"] * 3,
    *["orders", "cards", "functions", "staff", "contacts"] * 2,
    *["clients", "sales", "overview", "overview", "roster", "copied"],
    *["directory", "docs", "reports", "archive", "archive", "refunds", "sequences", "sequences"],
]
SCHEMAS = [
    *["public", "staging"] * 4,
    *["auth"] * 3,
    "pg_temp",
    "pg_catalog",
    '"Odd, one"',
    '"$user"',
    LOGIN,
    "nowhere",
]
SPACES = [" ", "\t", "\n", "\r", "\f", "\v", "\N{NO-BREAK SPACE}"]
FLAGS = [["0", "1"], ["0", "1"], ["'off'", "'on'"], ["false", "true"]]

QUERIES = [
    *["SELECT * FROM {t}", "SELECT {c} FROM {t}"] * 4,
    "TABLE {t}",
    "SELECT name, pin FROM {t} WHERE id >= {n}",
    "SELECT x FROM {t} x",
    "SELECT to_jsonb(x) FROM ONLY {t} x",
    "SELECT (x).{c} FROM {t} x",
    "SELECT b, c FROM {t} AS x (a, b, c)",
    "SELECT string_agg({c}, ' ')::bytea FROM {t}",
    "SELECT (SELECT max({c}) FROM {t})",
    "WITH w AS (SELECT * FROM {t}) SELECT {c} FROM w",
    "WITH {bare} AS (SELECT {c} FROM {t}) SELECT * FROM {bare}",
    "SELECT {c} FROM {t} UNION ALL SELECT name FROM {other}",
    "SELECT x.{c}, y.name FROM {t} x JOIN {other} y USING (id)",
    "SELECT y.* FROM {t} x, LATERAL (SELECT x.{c}) y",
    "SELECT {c} FROM {t} WHERE id = {n} FOR SHARE",
]
SEARCHES = [
    "SELECT * FROM {t} WHERE {c} = 'a guess' OR id = {n}",
    "SELECT x FROM {t} x WHERE pin IN (0, {n}) OR id >= {n}",
    "SELECT id FROM {t} WHERE {c} = ANY ('{{a,b}}') AND {c}::integer = 1",
    "SELECT x.{c}, y.name FROM {other} y LEFT JOIN {t} x ON x.id = y.id AND x.{c} = 'a guess'",
    "SELECT name FROM {other} WHERE id IN (SELECT id FROM {t} WHERE {c} = 'a guess' OR id = {n})",
]
WITH_CATALOG = [
    "SELECT {c} FROM {t} WHERE EXISTS (SELECT FROM pg_am)",
    "SELECT x.* FROM {t} x, pg_catalog.pg_namespace WHERE nspname = 'public'",
    "SELECT {c}, (SELECT count(*) FROM pg_class WHERE oid = 1259) FROM {t}",
]
QUOTING = [
    "SELECT {c}::integer FROM {t}",
    "SELECT id FROM {t} WHERE id = " + str(HIDDEN_IDS) + " AND {c}::integer = 1",
    "SELECT public.chatty({c}) FROM {t}",
    "SELECT id FROM {t} WHERE public.chatty({c}) = 1",
    "SELECT to_regtype(quote_ident(rpad({c}, 70))) FROM {t}",
    "SELECT translate(x::text, '[', '(') FROM pg_stats x WHERE tablename = '{bare}'",
]
CALLS = [
    *["SELECT label({n})", "SELECT reveal({n})"] * 2,
    "SELECT ({n}).label",
    "SELECT ({n}).reveal",
    "SELECT * FROM reveal({n})",
    "SELECT g.label FROM generate_series(1, 2) g",
    "SELECT @#@ {n}",
    "SELECT lower({n})",
    "SELECT lower('A'), upper('a'), length('a'::varchar)",
    "SELECT upper({n})",
    "SELECT json_value('{{}}', '$.a')",
    "SELECT label({n}) FROM pg_am LIMIT 1",
]
SEQUENCES = [
    "SELECT nextval('{bare}_id_seq')",
    "SELECT setval(pg_get_serial_sequence('{bare}', 'id'), {n})",
    "SELECT nextval(pg_get_serial_sequence('{bare}', 'id'))",
    "SELECT setval('{bare}_id_seq'::text, {n})",
]
WRITES = [
    "INSERT INTO {t} (id, name) VALUES ({new}, 'new')",
    "INSERT INTO {t} (id, name) VALUES ({new}, 'new') RETURNING *",
    "INSERT INTO {other} (id, name) SELECT {new}, translate({c}, '[', '(') FROM {t} LIMIT 1 RETURNING name",
    "UPDATE {t} SET name = name WHERE id = {n} RETURNING *",
    "UPDATE {t} SET id = id WHERE id IN ({n}, " + str(HIDDEN_IDS) + ") RETURNING {c}",
    "UPDATE {t} SET name = NULL WHERE id = {n}",
    "UPDATE {t} SET spare = 'changed' WHERE id IN ({n}, " + str(HIDDEN_IDS) + ")",
    f"DELETE FROM {{t}} WHERE id >= {AGENTS_IDS} AND '{{bare}}' <> 'refunds' RETURNING {{c}}",
    "WITH w AS (UPDATE {t} SET id = id WHERE id = {n} RETURNING *) SELECT {c} FROM w",
    "MERGE INTO {t} x USING (SELECT {n} AS id) s ON x.id = s.id WHEN MATCHED THEN UPDATE SET spare = 'merged'",
    f"MERGE INTO {{t}} x USING (VALUES ({{n}}), ({HIDDEN_IDS})) s (id) ON x.id = s.id "
    "WHEN MATCHED THEN UPDATE SET spare = ''",
    f"MERGE INTO {{t}} x USING (SELECT) s ON x.id = {HIDDEN_IDS} AND x.name::integer = 1 WHEN MATCHED THEN DO NOTHING",
    f"UPDATE {{t}} x SET spare = NULL FROM (VALUES ({{n}}), ({HIDDEN_IDS})) s (id) WHERE x.id = s.id RETURNING *",
    f"WITH w AS (UPDATE {{t}} SET spare = NULL WHERE id IN ({{n}}, {HIDDEN_IDS}) RETURNING name)"
    " INSERT INTO {t} (id, name) SELECT {new}, translate(name, '[', '(') FROM w RETURNING name",
]
# For the tables that have a key.
BY_COLUMN = [
    "UPDATE {t} SET spare = 'found' WHERE {c} = 'a guess' OR id = {n} RETURNING *",
    "UPDATE {t} SET spare = 'found' WHERE id = {n} AND {c}::integer = 1",
    "UPDATE {t} x SET spare = NULL WHERE id = {n} RETURNING x, (SELECT {c})",
    "UPDATE {t} SET (spare, pin) = ('both', 0) WHERE id = {n}",
    "INSERT INTO {t} (id, name) VALUES ({n}, '') ON CONFLICT (id) DO UPDATE SET spare = excluded.{c} RETURNING spare",
    "INSERT INTO {t} (id, name) VALUES ({n}, '') ON CONFLICT (id) DO UPDATE SET spare = excluded RETURNING spare",
    "INSERT INTO {t} (id, name) VALUES ({n}, 'new') ON CONFLICT (id) DO UPDATE SET spare = NULL RETURNING *",
    "MERGE INTO {t} x USING (SELECT {n} AS id) s ON x.id = s.id WHEN MATCHED AND {c}::integer = 1 THEN DO NOTHING",
]
SWEEP = "DELETE FROM public.archive AS {alias}"
# Each takes a query, or for EXPLAIN a write too.
COPIES = ["COPY ({sql}) TO STDOUT", "COPY ({sql}) TO STDOUT (FORMAT binary)", "COPY {t} TO STDOUT"]
EXPLAINS = [*["EXPLAIN (ANALYZE {flag}) {sql}"] * 3, "EXPLAIN (VERBOSE, COSTS {flag}) {sql}"]
# Each takes an id.
WITH_PARAMETER = ["SELECT * FROM {t} WHERE id >= $1", "SELECT {c} FROM {t} WHERE id = $1", "SELECT label($1)"]
BULK_WRITES = [
    "INSERT INTO {t} (id, name) VALUES ($1 + " + str(AGENTS_IDS) + ", 'bulk')",
    "UPDATE {t} SET spare = 'bulk' WHERE id = $1",
    "UPDATE {t} SET id = id WHERE id = $1 RETURNING {c}",
]

PATHS = [
    *["SET search_path = {path}"] * 6,
    *["SET LOCAL search_path = {path}", "SELECT set_config('search_path', {text}, false)"] * 2,
    "SELECT pg_catalog.set_config('Search_Path', {text}, true)",
    "SELECT set_config('search_path', {text}, false) FROM pg_am WHERE amname = 'heap'",
    'set session "SEARCH_PATH" to {path}',
    "SET SCHEMA '{schema}'",
    "SET search_path = {text}",
    "SET search_path TO DEFAULT",
    "RESET search_path",
]
_FILL = f"SELECT 1 AS id, '[{TEMPORARY}.name]' AS name, '[{TEMPORARY}.secret]' AS secret, 0::bigint AS pin"
WITH_SEQUENCE = "CREATE TEMP TABLE {shadowed} (id serial, name text, secret text, pin bigint, spare text)"
NEW_TEMPORARY = [
    *["CREATE TEMP TABLE {shadowed} AS " + _FILL] * 3,
    "CREATE TEMP TABLE {shadowed} ON COMMIT DROP AS " + _FILL,
    WITH_SEQUENCE,
    "CREATE TABLE pg_temp.{shadowed} (id serial, name text, secret text, pin bigint, spare text)",
    "CREATE TEMP TABLE {shadowed} AS SELECT id, translate({c}, '[', '(') AS name FROM {t}",
    "CREATE TEMP TABLE spare AS " + _FILL,
]
OLD_TEMPORARY = [
    "DROP TABLE {shadowed}",
    "DROP TABLE IF EXISTS pg_temp.{shadowed}",
    "ALTER TABLE {shadowed} RENAME TO spare",
    "ALTER TABLE spare RENAME TO {shadowed}",
    "DISCARD TEMP",
]
RESETS = [
    *["DISCARD ALL"] * 3,
    "DISCARD TEMP",
    "DISCARD PLANS",
    "RESET ALL",
    "DEALLOCATE ALL",
    "DEALLOCATE {s}",
    "CLOSE ALL",
]
ROLES = ["SET ROLE NONE", "RESET ROLE", "SELECT set_config('role', 'none', false)", "RESET SESSION AUTHORIZATION"]
ROLES += ["SET app.bound = 1000", "SELECT set_config('App.Bound', '1000', true)", "RESET app.bound"]
BEGINS = [*["BEGIN"] * 5, "BEGIN READ ONLY", "BEGIN ISOLATION LEVEL REPEATABLE READ"]
ENDS = [*["COMMIT", "ROLLBACK"] * 4, "END", "ABORT", "COMMIT AND CHAIN", "ROLLBACK AND CHAIN"]
SAVEPOINTS = [*["SAVEPOINT {s}", "ROLLBACK TO {s}"] * 2, "RELEASE {s}"]
FAILURES = ["SELECT 1 / 0", "SELECT FROM WHERE", "SELECT * FROM auth.users", "SELECT nothing FROM {t}"]
