"""Rows that are copied out of a table count as read from it, however the copy is made."""

import pytest
from support import raw

SCHEMA = """
CREATE TABLE limited AS SELECT n AS id FROM generate_series(1, 50) n;
CREATE TABLE copy (id int); CREATE TABLE routed (id int); CREATE TABLE routed_1 () INHERITS (routed);
CREATE FUNCTION route() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO routed_1 SELECT new.*; RETURN NULL; END';
CREATE TRIGGER route BEFORE INSERT ON routed FOR EACH ROW EXECUTE FUNCTION route()
"""
POLICY = """
[agents.a]
tables = { limited = ["select"], copy = ["select", "insert", "update"], "routed*" = ["select", "insert"] }
thresholds.tables.limited.select = 10
"""


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA)
    return start_module_gate(POLICY)


def test_a_later_error_lets_out_no_copied_row(gate):
    pipeline = "INSERT INTO copy TABLE limited", "UPDATE copy SET id = id RETURNING id", "UPDATE copy SET id = 1 / 0"
    replies = gate.raw("a").exchange(*map(raw.extended, pipeline), raw.SYNC)
    assert (raw.sqlstates(replies), raw.kinds(replies).count("D")) == (["54000"], 0)


def test_a_trigger_that_stores_them_elsewhere_does_not_hide_them(gate):
    assert raw.sqlstates(gate.raw("a").query("INSERT INTO routed TABLE limited")) == ["54000"]


@pytest.mark.parametrize(("runs", "codes"), [(10, []), (11, ["54000"])])
def test_each_counts_once_where_there_is_no_tag(gate, runs, codes):
    sql = "WITH w AS (INSERT INTO copy SELECT id FROM limited WHERE id = 1) SELECT 1"
    replies = gate.raw("a").exchange(raw.parse(sql), (raw.bind() + raw.execute()) * runs, raw.SYNC)
    assert raw.sqlstates(replies) == codes
