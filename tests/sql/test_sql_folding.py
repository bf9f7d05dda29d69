"""Folding expressions into operands saves sqlglot work, and changes no statement's columns."""

import random

import pytest
from support.column_statements import TABLES, random_statement

from sqlgate.errors import Refusal
from sqlgate.sql import grammar, sqlglot_tree
from sqlgate.sql.columns import ColumnReads
from sqlgate.sql.statements import facts_of


def reads_of(sql):
    """None where sqlglot does not serve."""
    facts = facts_of(grammar.parse(sql.encode())[0]["stmt"])
    reads = ColumnReads(sql.encode(), facts)
    return reads.scopes and reads.of_each({use.name: TABLES.get(use.name.name, []) for use in facts.relations})


def unfolded_reads_of(sql):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlglot_tree, "folded", lambda tokens, *_: tokens)
        return reads_of(sql)


@pytest.mark.parametrize(
    ("sql", "left"),
    [
        ("SELECT CASE WHEN x > y THEN lower(a.x) END FROM ta a WHERE x IN (1, y) OR NOT y", "select from where"),
        ("SELECT x AS one, sum(y) OVER (ORDER BY id) AS two, CAST(x AS numeric(9, 2)) FROM ta", "select from"),
        ("SELECT x + y + (SELECT max(day) FROM tb) FROM ta", "select - ( select from ) from"),
        ("SELECT x AS one, y AS two FROM ta ORDER BY two", "select as from order by"),
    ],
)
def test_only_structure_is_left(monkeypatch, sql, left):
    seen, folded = [], sqlglot_tree.folded
    monkeypatch.setattr(sqlglot_tree, "folded", lambda *arguments: seen.extend(folded(*arguments)) or seen)
    assert reads_of(sql) == unfolded_reads_of(sql)
    assert " ".join(token.text for token in seen if token.text[0] not in "_~") == left


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT (SELECT y FROM (SELECT y AS other FROM ta) s) FROM outer_p",
        "SELECT (SELECT y FROM (SELECT 1 AS one, 2 AS two, 3 AS y) s (p, q)) FROM ta",
        "SELECT (SELECT y FROM (SELECT 1 AS one, 2 AS two, 3 AS y) s (p, q, r)) FROM ta",
        "SELECT FROM ta NATURAL JOIN (SELECT day AS y FROM tb) s",
        "SELECT a.x AS one FROM ta a, tb ORDER BY x",
        "SELECT a.* AS one, x + 1 AS two FROM ta a",
        "WITH c (p) AS (SELECT 1), d (x, y) AS (SELECT 1, 2) SELECT x + y FROM d",
        "SELECT g FROM ta, generate_series(x, y + id) g",
        "SELECT sum(y) OVER (x ORDER BY id) + x FROM ta WINDOW x AS ()",
        "SELECT sum(y) FILTER (WHERE x > y) + id, x + (a).y, x + y[id] FROM ta a",
        "SELECT position(x IN (y)), left(x + y, id + x), CAST(x AS y) + y FROM ta",
        "SELECT DISTINCT ON (x + y) id FROM ta WHERE x BETWEEN (SELECT day FROM tb) AND y AND id = x",
        "UPDATE ta SET id = 1, x = y + id",
        "INSERT INTO ta VALUES (1) ON CONFLICT (abs(x)) DO NOTHING",
    ],
)
def test_what_only_looks_like_a_plain_expression_keeps_its_meaning(sql):
    assert reads_of(sql) == unfolded_reads_of(sql) is not None


def test_random_statements_read_the_same_columns():
    chance = random.Random(0)
    for sql in (random_statement(chance) for _ in range(600)):
        try:
            expected = unfolded_reads_of(sql)
        except Refusal:
            continue
        assert expected is None or reads_of(sql) == expected, sql
