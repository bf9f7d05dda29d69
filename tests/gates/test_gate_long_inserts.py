"""A long INSERT is judged a batch of rows at a time, and gets the verdict that it would get as a whole."""

import dataclasses
import re

import pytest
from support.gate_judging import judge_of

from sqlgate.admission import judge as judging
from sqlgate.sql import grammar, long_values
from sqlgate.sql.long_values import Batch, LongValues, NotBatched

RULES = """
tables = { customers = ["select", "insert", "update"], orders = ["select", "insert", "update"], tickets = ["select"] }
masks = { "customers.ssn" = "redact" }
row_filters = { orders = "customer_id = 7" }
scan.redact = ["card"]
undo.keep = "1h"
"""
ORDERS, CUSTOMERS = "INSERT INTO orders (id, status) VALUES ", "insert into customers (id, ssn) values/**/"
UPSERT = " ON CONFLICT (id) DO UPDATE SET status = excluded.status RETURNING id -- done"
PLAIN = ["(1, 'a')"] * 12
SPELLINGS = [
    r"(-2, E'it\'s ),(')",
    "(3, 'it''s ),(')",
    "(4, $é$),($à$$é$::text)",
    "(5 /* ),( ' */, lower('É' || (1 / 2)::text)) -- ),(\n",
    '(6, "upper"($$"$$))',
    "(DEFAULT, NULL)",
]


def insert(*odd, head=ORDERS, tail=""):
    return (head + ", ".join([*PLAIN, *(row for each in odd for row in (each, *PLAIN))]) + tail).encode()


IN_BATCHES = {
    "plain": (insert(), None),
    "spellings": (insert(*SPELLINGS, tail=UPSERT), None),
    "edits in rows": (insert("(nextval('orders_id_seq'), 'a')", "(1, (SELECT max(status) FROM orders))"), None),
    "another table": (insert("(1, (SELECT name FROM customers))", "((SELECT min(id) FROM tickets), '')"), None),
    "computed mask": (insert("(1, lower('A'))", head=CUSTOMERS), None),
    "script": (b"BEGIN; " + insert(tail="; COMMIT"), None),
    "denied function": (insert("(1, pg_read_file('/etc/passwd'))"), "function"),
    "denied table": (insert("(1, (SELECT max(1) FROM secrets))"), "table"),
    "copied mask": (insert("(1, (SELECT ssn FROM customers))"), "mask"),
}
WHOLE = {
    "parameters": insert("(1, $1)"),
    "syntax error": insert("(1, pg_read_file('x'))", "(1 2)"),
    "nested comment": insert("(1 /* /* */ ),( */, 'a')"),
    "union": insert(tail=" UNION SELECT 1, 'a'"),
    "with": insert(head=f"WITH t AS (SELECT) {ORDERS}"),
    "subquery": insert(head="SELECT * FROM (VALUES ", tail=") AS t"),
    "inside a string": insert(head="SELECT $x$ VALUES ", tail="$x$"),
}


@pytest.fixture(scope="module")
def judge(module_shop):
    return judge_of(module_shop, RULES)


@pytest.fixture
def small_batches(monkeypatch):
    def switch_on():
        monkeypatch.setattr(judging, "LARGE", 50)
        monkeypatch.setattr(long_values, "BATCH_BYTES", 30)

    return switch_on


def verdict(admission, sql):
    refusal, rewrite = admission.refusal, admission.rewrite
    effects = dataclasses.asdict(admission.effects) | {"tables": set(admission.effects.tables)}
    sent = rewrite.apply(sql) if rewrite else sql
    positions = [rewrite.original_position(sql, row.start()) for row in re.finditer(rb"\(1, ", sent)] if rewrite else []
    sent = re.sub(rb'"sqlgate\.\d+"', b"", sent)  # an alias in a subquery is named after its position
    return (
        admission.kind,
        admission.normalized,
        admission.statements,
        refusal and refusal.args,
        effects,
        sent,
        positions,
    )


@pytest.mark.parametrize("name", IN_BATCHES)
def test_batches_give_the_verdict_of_the_whole(judge, small_batches, name):
    sql, rule = IN_BATCHES[name]
    whole = judge.admit(sql)
    assert (whole.refusal and whole.refusal.rule.partition(".")[0]) == rule
    small_batches()
    assert verdict(judge._admit_in_batches(sql), sql) == verdict(whole, sql)


@pytest.mark.parametrize("name", WHOLE)
def test_rows_that_cannot_be_told_apart_are_judged_together(judge, small_batches, name):
    small_batches()
    assert judge._admit_in_batches(WHOLE[name]) is None


@pytest.mark.parametrize(
    ("rows", "rest"),
    [
        ("(1), (2), ('", "'), (4)"),
        ("(1), (2), (", "(3), (4))"),
        ("(1), (2), --", "\n(3), (4)"),
        ("(1), (2); INSERT INTO t VALUES (1), ", "(3), (4)"),
    ],
)
@pytest.mark.parametrize("tail", ["", ")", "')", "\n(1)"])
def test_a_wrong_cut_is_noticed(rows, rest, tail):
    head = "INSERT INTO t VALUES "
    cut, sql = len(head + rows), (head + rows + rest + tail).encode()
    for count in range(5):
        values = LongValues(sql, [Batch(len(head), cut, count), Batch(cut, cut + len(rest), 2)])
        with pytest.raises(NotBatched):
            values.excerpt(values.batches[:1], 180_000)


@pytest.mark.parametrize("quoted", ["'é'", "$é$ $à$ $é$", "$__$ $é$ $__$", r"E'\é'", "currentédate", '"ü"'])
def test_tokens_outside_ascii_have_their_place_in_bytes(quoted):
    sql = f"SELECT /* 漢 */ {quoted}, 1".encode()
    tokens = grammar.tokens(sql)
    assert [sql[start:end].decode() for start, end, _ in tokens] == ["SELECT", "/* 漢 */", quoted, ",", "1"]
    assert tokens[2].name in ("SCONST", "IDENT")
