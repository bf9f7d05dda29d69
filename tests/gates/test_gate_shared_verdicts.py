"""Statements that differ only in their constants share a verdict, unless judging looked at one."""

import dataclasses
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.gate_judging import judge_of
from support.gate_talk import lines

import sqlgate
from sqlgate.admission.judge import Judge

RULES = """
tables = { customers = ["select", "update"], orders = ["select", "insert", "update", "delete"], tickets = ["delete"] }
masks = { "customers.ssn" = "redact" }
row_filters = { orders = "customer_id = 7" }
"""
ORDINARY = lines("""
    SELECT name FROM customers WHERE id = ?
    SELECT ?, ssn /* c */ FROM customers WHERE id IN (?, ?) LIMIT ?
    SELECT status, count(*) FROM orders WHERE id BETWEEN ? AND ? GROUP BY status ORDER BY 1
    SELECT ? FROM customers c JOIN orders o ON o.customer_id = c.id AND o.id > ? WHERE c.id = ?
    INSERT INTO orders (customer_id, status) VALUES (?, ?) RETURNING id
    UPDATE customers SET name = ? WHERE id = ?
    UPDATE orders SET status = ? WHERE id = ?
    EXPLAIN (ANALYZE, FORMAT JSON) SELECT ? FROM customers
""")
PARTICULAR = lines("""
    EXPLAIN (ANALYZE ?) DELETE FROM tickets
    EXPLAIN (ANALYZE ?, ANALYZE ?) SELECT FROM orders
    DELETE FROM tickets WHERE ? = ?
    DELETE FROM tickets WHERE ?::text = ?::text
    SELECT id, status FROM orders GROUP BY ?
    SELECT id, status FROM orders GROUP BY (?, ?)
    SELECT nextval(?)
    SELECT currval(pg_get_serial_sequence(?, ?))
    SELECT ?::regclass, pg_relation_size(?)
    SELECT ?::regtype
    SELECT current_setting(?)
    SELECT set_config(?, ?, false)
    SELECT set_config(name, ?, false) FROM pg_settings WHERE name = ?
""")
CONSTANTS = [
    "0",
    "1",
    "2",
    "1.0",
    *map("'{}'".format, ["1", "on", "off", "none", "role", "jit", "app.key", "orders", "secrets", "id"]),
]
CONSTANTS += ["'orders_id_seq'", "'customers_id_seq'", "'100%'"]


@pytest.fixture(scope="module")
def permissions(module_shop):
    return judge_of(module_shop, RULES).permissions


def summary(admission, sql):
    fields = {field.name: getattr(admission, field.name) for field in dataclasses.fields(admission)}
    return fields | {
        "effects": dataclasses.astuple(admission.effects),
        "rewrite": admission.rewrite and admission.rewrite.apply(sql),
        "refusal": admission.refusal and admission.refusal.args,
    }


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(ORDINARY + PARTICULAR * 2), st.data())
def test_a_remembered_verdict_is_the_one_that_judging_afresh_gives(permissions, template, data):
    judge = Judge(permissions, "public")
    for _ in range(4):
        sql = re.sub(r"\?", lambda _: data.draw(st.sampled_from(CONSTANTS)), template).encode()
        remembered = judge.known(sql) or judge.admit(sql)
        assert summary(remembered, sql) == summary(Judge(permissions, "public").admit(sql), sql)


@pytest.mark.parametrize("template", ORDINARY)
def test_ordinary_statements_share_a_verdict(permissions, template):
    judge = Judge(permissions, "public")
    first = judge.admit(template.replace("?", "1").encode())
    assert judge.known(template.replace("?", "'22'").encode()) is first


@pytest.mark.parametrize("negated", ["-?", "- (( ? ))", "- /* c */ ?", "- -- c\n?"])
def test_a_negative_number_shares_no_verdict_with_an_operator_on_a_string(permissions, negated):
    def statement(*constants):
        template = f"SELECT FROM orders WHERE status = ? AND id = {negated}"
        return template.replace("?", "{}").format(*constants).encode()

    for first, other in (("1", "'1'"), ("'1'", "1")):
        judge = Judge(permissions, "public")
        admission = judge.admit(statement("'new'", first))
        assert judge.known(statement("'paid'", first.replace("1", "22"))) is admission
        assert judge.known(statement("'new'", other)) is None


def test_only_the_accessor_takes_a_value_from_the_tree():
    root = Path(sqlgate.__file__).parent
    files = [path for package in ("sql", "admission") for path in (root / package).rglob("*.py")]
    takes_a_value = re.compile(r'"(ival|fval|bsval|Integer|Float)"|"A_Const".*"sval"')
    assert {path.name for path in files if takes_a_value.search(path.read_text())} - {"grammar.py"} == {"constants.py"}
