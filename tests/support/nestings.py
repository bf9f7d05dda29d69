"""Ways to nest or chain SQL. Run as a program, it resolves each at many depths, on a small stack."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

from sqlgate.errors import Refusal
from sqlgate.sql import grammar
from sqlgate.sql.columns import ColumnReads
from sqlgate.sql.statements import facts_of

# The text before and after the repeated parts, which stand on either side of the name `x`.
VALUES = [
    *[("(", ")"), ("- ", ""), ("~ ", ""), ("NOT ", ""), ("NOT t.and = ", ""), ("", "::int"), ("", "[x]"), ("x[", "]")],
    *[("", " + x"), ("", " AND x"), ("", " OR x"), ("", " IS NULL"), ("(", ").x"), ("", ' COLLATE "C"')],
    *[("", " AT TIME ZONE x"), ("x BETWEEN 1 AND (", ")"), ("x IN (", ")"), ("x = ANY (", ")"), ("x LIKE (", ")")],
    *[("CASE WHEN ", " THEN 1 END"), ("CASE ", " WHEN 1 THEN 1 END"), ("CASE WHEN t.end THEN ", " END")],
    *[("CASE WHEN x THEN 1 ELSE ", " END"), ("ARRAY[", "]"), ("ROW(", ")"), ("(1, ", ")"), ("CAST(", " AS int)")],
    *[
        ("f(", ")"),
        ("date(", ")"),
        ("struct(", ")"),
        ("x IS UNKNOWN OR f(", ")"),
        ("a.f(y => ", ")"),
        ("left(", ", 1)"),
        ("trim(", ")"),
    ],
    *[("range(", ")"), ("extract(day FROM ", ")"), ("substring(", " FROM 1)"), ("position(x IN (", "))")],
    *[("interval '1' day + ", ""), ("interval + ", ""), ("f() OVER (ORDER BY ", ")"), ("f() FILTER (WHERE ", ")")],
    *[
        ("(SELECT ", ")"),
        ("(SELECT 1 end, ", ")"),
        ("EXISTS (SELECT ", ")"),
        ("ARRAY(SELECT ", ")"),
        ("(VALUES (", "))"),
    ],
    *[("(SELECT FROM t LIMIT ", ")"), ("(SELECT 1 OFFSET ", ")"), ("(SELECT FROM t, f(", "))")],
    *[("(SELECT FROM t NATURAL JOIN t JOIN t ON ", ")"), ("(SELECT FROM t WINDOW w AS (ORDER BY ", "))")],
]
SOURCES = [
    *[("", ", t"), ("", " JOIN t ON x"), ("", " NATURAL JOIN t"), ("", " CROSS JOIN t"), ("t JOIN ", " ON x AND x")],
    *[("(", " JOIN t USING (x))"), ("(SELECT * FROM ", ") s"), ("t, LATERAL (SELECT *, * FROM ", ") s")],
]
QUERIES = [
    *[("(", ")"), ("", " UNION SELECT x, x"), ("SELECT x EXCEPT (", ")"), ("WITH c AS (", ") TABLE c")],
    *[("(", " INTERSECT TABLE t)")],
]
KINDS = [
    *(("SELECT ", before, "x", after, " FROM t") for before, after in VALUES),
    *(("SELECT x FROM ", before, "t", after, "") for before, after in SOURCES),
    *(("", before, "SELECT x FROM t", after, "") for before, after in QUERIES),
]
DEPTHS = (1, 18, 42, 390, 5000)
STACK_BYTES = 1 << 20  # an eighth of the usual


def nested(kind, depth):
    start, before, core, after, end = kind
    return (start + before * depth + core + after * depth + end).encode()


def reads_of(sql):
    """None if Postgres's grammar refuses it."""
    try:
        (statement,) = grammar.parse(sql)
        facts = facts_of(statement["stmt"])
    except Refusal:
        return None
    reads = ColumnReads(sql, facts)
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(reads.of_each, {use.name: ["x", "y"] for use in facts.relations}).result()
    return set().union(*found), reads.scopes is not None


def resolve_all():
    for kind in KINDS:
        found = (reads_of(sql) for depth in DEPTHS if len(sql := nested(kind, depth)) <= 64 << 10)
        print(json.dumps([kind, [("x" in read, served) for read, served in filter(None, found)]]), flush=True)


if __name__ == "__main__":
    resolve_all()
