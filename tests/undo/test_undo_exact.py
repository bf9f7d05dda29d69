"""Changes that an undo must take back exactly."""

import pytest

FAMILY = """
    CREATE TABLE p (id int PRIMARY KEY, name text UNIQUE);
    CREATE TABLE c (id int PRIMARY KEY, p int REFERENCES p {});
    INSERT INTO p SELECT n, 'p' || n FROM generate_series(1, 4) n;
    INSERT INTO c SELECT n, (n + 1) / 2 FROM generate_series(1, 8) n"""
CASCADING = FAMILY.format("ON DELETE CASCADE ON UPDATE CASCADE")
COUNTED = """
    CREATE TABLE p (id int PRIMARY KEY, n int NOT NULL DEFAULT 0 CHECK (n >= 0));
    CREATE TABLE c (id int PRIMARY KEY, p int REFERENCES p ON DELETE CASCADE);
    CREATE FUNCTION recount() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        UPDATE p SET n = n + 1 WHERE id = new.p; UPDATE p SET n = n - 1 WHERE id = old.p;
        RETURN coalesce(new, old); END $$;
    CREATE TRIGGER recount {} ON c FOR EACH ROW EXECUTE FUNCTION recount();
    INSERT INTO p VALUES (1), (2), (3); INSERT INTO c VALUES (1, 1), (2, 1), (3, 2)"""
ALWAYS = "INSERT OR UPDATE OR DELETE"
SWAP = "UPDATE t SET u = {0} WHERE id = 1; UPDATE t SET u = {1} WHERE id = 2; UPDATE t SET u = {2} WHERE id = 1"
SWAPPED = """
    CREATE TABLE t (id int PRIMARY KEY, u {0} UNIQUE); INSERT INTO t VALUES (1, {1}), (2, {2});
    CREATE TABLE c (t int REFERENCES t ON DELETE {3}); INSERT INTO c VALUES (1), (2)"""
ODD = """
    CREATE TYPE mood AS ENUM ('a', 'b c'); CREATE DOMAIN feeling AS mood NOT NULL; CREATE TYPE pair AS (a int, b text);
    CREATE TABLE "we""ird %s $1 t" (t feeling {}, "u ""x"" %" json, number point, c0 char(3), given bit(3), b bytea,
        f float8, at timestamptz, span interval, m money, a text[], r pair, ok bool, net inet, x text);
    INSERT INTO "we""ird %s $1 t" VALUES
        ('a', '{{"a":  1}}', '(1.1,2)', 'a', '101', '\\x00ff', 0.1::float8 + 0.2, '2020-01-02 03:04+05',
        '-1 day +2 hours',
            1.5, '{{"a,b",NULL,"\\\\"}}', (NULL, NULL), true, '10.0.0.1', E'NULL "q" \\\\ (é),\\n'),
        ('b c', NULL, NULL, NULL, NULL, '', 'NaN', NULL, NULL, NULL, '{{}}', NULL, NULL, NULL, '')"""
ODD_CHANGES = ["""UPDATE "we""ird %s $1 t" SET x = NULL, f = 1, r = (1, 'x')""", 'DELETE FROM "we""ird %s $1 t"']
CASES = {
    "a cascade": (CASCADING, "DELETE FROM p WHERE id < 3"),
    "set null": (FAMILY.format("ON DELETE SET NULL"), "DELETE FROM p WHERE id = 1"),
    "inserts": (FAMILY.format(""), "INSERT INTO p VALUES (9); INSERT INTO c VALUES (9, 9); UPDATE c SET p = 9"),
    "a changed key": (CASCADING, "UPDATE p SET id = 9 WHERE id = 1"),
    "a changed key, no action": (
        FAMILY.format(""),
        "WITH c AS (UPDATE c SET p = 9 WHERE p = 1) UPDATE p SET id = 9 WHERE id = 1",
    ),
    "shifted keys": (CASCADING, "UPDATE p SET id = id + 10; UPDATE p SET id = id - 9"),
    "a unique value reused": (CASCADING, "DELETE FROM p WHERE id = 1; INSERT INTO p VALUES (7, 'p1')"),
    "a key reused": (CASCADING, "DELETE FROM p WHERE id = 1", "INSERT INTO p VALUES (1, 'new')", "UPDATE c SET p = 1"),
    "one row many times": (
        CASCADING,
        "INSERT INTO p VALUES (9)",
        "UPDATE p SET name = name || id",
        "UPDATE p SET id = id + 20",
        "DELETE FROM p",
    ),
    "swapped, nullable": (
        SWAPPED.format("date", "'2020-1-1'", "'2020-1-2'", "RESTRICT"),
        SWAP.format("NULL", "'2020-1-1'", "'2020-1-2'"),
    ),
    "swapped numbers": (SWAPPED.format("int NOT NULL", 1, 2, "RESTRICT"), SWAP.format(0, 1, 2)),
    "swapped text": (SWAPPED.format("text NOT NULL", "'a'", "'b'", "RESTRICT"), SWAP.format("''", "'a'", "'b'")),
    "swapped, no spare": (SWAPPED.format("int NOT NULL CHECK (u < 3)", 1, 2, "CASCADE"), SWAP.format(0, 1, 2)),
    "a cycle": (
        """CREATE TABLE a (id int PRIMARY KEY, b int NOT NULL);
        CREATE TABLE b (id int PRIMARY KEY, a int NOT NULL REFERENCES a ON DELETE CASCADE);
        INSERT INTO a VALUES (1, 1); INSERT INTO b VALUES (1, 1);
        ALTER TABLE a ADD FOREIGN KEY (b) REFERENCES b ON DELETE CASCADE""",
        "DELETE FROM a",
        "WITH a AS (INSERT INTO a VALUES (2, 2)) INSERT INTO b VALUES (2, 2)",
    ),
    "a tree": (
        """CREATE TABLE t (id int PRIMARY KEY, up int REFERENCES t ON DELETE CASCADE);
        INSERT INTO t VALUES (1, 3), (2, 1), (3, 2), (4, 4)""",
        "DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (5, 4), (6, 5); UPDATE t SET up = 6 WHERE id = 4",
    ),
    "identity and generated": (
        """CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY,
        v int, g int GENERATED ALWAYS AS (v * 2) STORED);
        CREATE TABLE c (t int REFERENCES t ON DELETE CASCADE ON UPDATE CASCADE);
        INSERT INTO t (v) VALUES (1), (2), (3), (4); INSERT INTO c SELECT id FROM t""",
        """DELETE FROM t WHERE v = 1; UPDATE t SET id = DEFAULT WHERE v = 2;
        UPDATE t SET n = DEFAULT WHERE v = 3; UPDATE t SET v = 9 WHERE v = 4""",
    ),
    "equal rows without a key": (
        "CREATE TABLE t (a int, b json); INSERT INTO t VALUES (1, '{}'), (1, '{}'), (1, '{}'), (NULL, NULL), (2, '1')",
        "DELETE FROM t WHERE ctid = '(0,1)'; INSERT INTO t VALUES (NULL, NULL), (2, '1'), (2, '1')",
        "UPDATE t SET a = 1, b = '{}' WHERE a = 2",
    ),
    "partitions": (
        """CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
        CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (0) TO (10);
        CREATE TABLE t2 (v text, id int NOT NULL); ALTER TABLE t ATTACH PARTITION t2 DEFAULT;
        INSERT INTO t VALUES (1, 'a'), (2, 'b'), (11, 'c'), (12, 'd');
        CREATE TABLE c (t int REFERENCES t ON UPDATE CASCADE ON DELETE CASCADE); INSERT INTO c SELECT id FROM t""",
        "UPDATE t SET id = 21 WHERE id = 1; DELETE FROM t WHERE id = 12; UPDATE t SET v = 'x' WHERE id = 2",
    ),
    "inheritance": (
        """CREATE TABLE t (id int PRIMARY KEY, v int); CREATE TABLE sub (w int) INHERITS (t);
        INSERT INTO t VALUES (1, 1); INSERT INTO sub VALUES (1, 2, 3), (2, 2, 3)""",
        "UPDATE ONLY t SET v = 2; INSERT INTO t VALUES (2, 2)",
    ),
    "odd types and names, with a key": (ODD.format("PRIMARY KEY"), ODD_CHANGES[0]),
    "odd types and names, without": (ODD.format(""), ODD_CHANGES[0]),
    "odd types and names, deleted": (ODD.format("PRIMARY KEY"), *ODD_CHANGES),
    "a counter": (
        COUNTED.format(f"AFTER {ALWAYS}"),
        "DELETE FROM c WHERE id = 1; INSERT INTO c VALUES (4, 3); UPDATE c SET p = 1 WHERE id = 3",
    ),
    "a counter kept before": (
        COUNTED.format(f"BEFORE {ALWAYS}"),
        "DELETE FROM c WHERE id = 1; INSERT INTO c VALUES (4, 3)",
    ),
    "a counter under a cascade": (COUNTED.format(f"AFTER {ALWAYS}"), "DELETE FROM p WHERE id = 1"),
    "a counter that only goes up": (COUNTED.format("AFTER INSERT"), "DELETE FROM c"),
    "a trigger that adds a row which is restored too": (
        """CREATE TABLE users (id int PRIMARY KEY);
        CREATE TABLE profiles (id serial PRIMARY KEY, u int UNIQUE REFERENCES users ON DELETE CASCADE, bio text);
        CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO profiles (u) VALUES (new.id);
        RETURN NULL; END $$;
        CREATE TRIGGER f AFTER INSERT ON users FOR EACH ROW EXECUTE FUNCTION f(); INSERT INTO users VALUES (1);
        UPDATE profiles SET bio = 'me'""",
        "DELETE FROM users",
    ),
    "a trigger that deletes other rows": (
        """CREATE TABLE t (id int); CREATE TABLE other (id int); INSERT INTO t VALUES (1);
        INSERT INTO other VALUES (1), (2);
        CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN DELETE FROM other; RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER f AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION f()""",
        "DELETE FROM t",
    ),
    "a trigger that stamps inserts": (
        """CREATE TABLE t (id int, at timestamptz); INSERT INTO t VALUES (1, '2020-1-1'), (2, '2020-1-2');
        CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN new.at := now(); RETURN new; END $$;
        CREATE TRIGGER f BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION f()""",
        "DELETE FROM t",
    ),
    "a rule": (
        """CREATE TABLE t (id int); CREATE TABLE n (n int); INSERT INTO n VALUES (0);
        CREATE RULE r AS ON DELETE TO t DO ALSO UPDATE n SET n = n + 1""",
        "INSERT INTO t VALUES (1)",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tables_come_back_exactly(site, case):
    schema, *transactions = CASES[case]
    site.run(schema)
    before = site.contents()
    for sql in transactions:
        site.did(sql)
    assert site.contents() != before
    assert site.preview().conflicts() == []
    plan, restored = site.undo()
    assert (plan.conflicts(), plan.left, restored.inexact) == ([], {}, [])
    assert site.contents() == before
