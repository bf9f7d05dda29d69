"""A write whose Execute has a row limit, as with asyncpg's fetchrow, runs to its end but gets no command tag."""

import pytest
from support import raw

SCHEMA = """
CREATE TABLE mine (id int PRIMARY KEY, owner text DEFAULT 'me', v int);
CREATE TABLE tree (id int PRIMARY KEY, owner text, parent int REFERENCES tree ON DELETE CASCADE);
CREATE TABLE parts (id int, side int) PARTITION BY LIST (side);
CREATE TABLE parts_1 PARTITION OF parts FOR VALUES IN (1); CREATE TABLE parts_2 PARTITION OF parts FOR VALUES IN (2);
CREATE TABLE now_or_later (id int PRIMARY KEY); INSERT INTO now_or_later VALUES (1), (2);
ALTER TABLE mine ADD parent int REFERENCES now_or_later ON DELETE CASCADE;
INSERT INTO mine VALUES (100, 'other', 0, 1), (101, 'other', 0, NULL);
CREATE FUNCTION later() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN DELETE FROM mine WHERE id = 101; RETURN NULL; END';
CREATE CONSTRAINT TRIGGER later AFTER DELETE ON now_or_later INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION later();
CREATE FUNCTION spoil() RETURNS int LANGUAGE sql AS 'UPDATE mine SET v = 9 WHERE id = 100 RETURNING 1';
CREATE FUNCTION one() RETURNS int LANGUAGE sql AS 'SELECT 1'; CREATE VIEW spoiling AS SELECT spoil();
CREATE FUNCTION zap() RETURNS int LANGUAGE sql AS 'DELETE FROM mine WHERE id = 100 RETURNING 1';
CREATE DOMAIN spoils AS int CHECK (spoil() = 1);
CREATE FUNCTION swap() RETURNS void LANGUAGE sql AS 'DELETE FROM parts WHERE id = 5; INSERT INTO parts VALUES (5, 1)';
CREATE VIEW swapping AS SELECT swap()::text;
INSERT INTO mine SELECT generate_series(1, 5); INSERT INTO parts SELECT generate_series(1, 5), 1;
INSERT INTO tree VALUES (1, 'me', NULL), (2, 'other', 1), (3, 'me', NULL), (4, 'me', NULL)
"""
POLICY = """
[agents.a]
tables.mine = ["select", "insert", "update", "delete"]
tables.tree = ["select", "update", "delete"]
tables.now_or_later = ["select", "delete"]
tables.spoiling = ["select"]
tables.swapping = ["select"]
functions = ["spoil", "one"]
tables.parts = ["select", "update"]
row_filters = { mine = "owner = 'me'", tree = "owner = 'me'" }
[agents.listed]
tables.mine = ["select", "update"]
functions = ["spoil", "zap"]
row_filters.mine = "owner = 'me'"
side_effects.mine = ["update"]
"""


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(SCHEMA)
    return start_module_gate(POLICY)


@pytest.mark.parametrize(
    ("sql", "codes"),
    [
        ("UPDATE mine SET v = 1 WHERE id = 1", []),
        ("UPDATE mine SET v = 2 WHERE id > 1", []),
        ("UPDATE mine SET v = one() WHERE id > 1", []),
        ("UPDATE mine SET v = (SELECT spoil()) WHERE id < 3", ["54000"]),
        ("UPDATE mine SET v = (TABLE spoiling) WHERE id < 3", ["54000"]),
        ("INSERT INTO mine VALUES (6) ON CONFLICT (id) DO UPDATE SET v = 3", []),
        ("DELETE FROM tree WHERE id = 3", []),
        ("DELETE FROM tree WHERE id = 1", ["54000"]),
        ("UPDATE tree SET owner = owner", []),
        ("UPDATE parts SET side = 2 WHERE id = 1", []),
        ("UPDATE parts SET side = 2 WHERE id > 1", []),
    ],
)
def test_it_is_judged_as_with_no_limit(gate, sql, codes):
    replies = gate.raw("a").exchange(raw.parse(f"{sql} RETURNING id"), raw.bind(), raw.execute("", 1), raw.SYNC)
    assert (raw.sqlstates(replies), raw.kinds(replies).count("D")) == (codes, 0 if codes else 1)


@pytest.mark.parametrize("parent", [1, 2])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("form", ["{}", "WITH w AS ({}) TABLE w"])
def test_its_missing_count_excuses_no_other_statements_cascade(gate, module_shop, form, order, parent):
    own = raw.parse(form.format("UPDATE mine SET v = 1 WHERE id = 1 RETURNING id")) + raw.bind() + raw.execute("", 1)
    other = raw.extended(f"DELETE FROM now_or_later WHERE id = {parent}")
    assert raw.sqlstates(gate.raw("a").exchange(*[own, other][::order], raw.SYNC)) == ["54000"]
    assert module_shop.value("SELECT count(*) FROM mine WHERE owner = 'other'") == 2


IN_WITH = "WITH w AS (UPDATE mine SET v = {} WHERE id < 3) SELECT 1"


@pytest.mark.parametrize(
    ("script", "codes"),
    [
        (IN_WITH.format("one()"), []),
        (f"{IN_WITH.format(1)}; SAVEPOINT s; {IN_WITH.format(2)}; ROLLBACK TO s; {IN_WITH.format(3)}", []),
        ("WITH w AS (DELETE FROM tree WHERE id = 4) SELECT 1", []),
        ("WITH w AS (DELETE FROM tree WHERE id = 1) SELECT 1", ["54000"]),
        (IN_WITH.format("spoil()"), ["54000"]),
        (IN_WITH.format("(TABLE spoiling)"), ["54000"]),
        (IN_WITH.format("1::spoils"), ["54000"]),
        (f"UPDATE mine SET v = 1 RETURNING id; {IN_WITH.format('spoil()')}", ["54000"]),
        (f"PREPARE p (int) AS {IN_WITH.format('$1')}; EXECUTE p (spoil())", ["54000"]),
        (f"TABLE spoiling; {IN_WITH.format(1)}", ["54000"]),
        ("TABLE swapping; WITH w AS (UPDATE parts SET id = id WHERE id = 1) SELECT 1", ["54000"]),
    ],
)
def test_a_write_in_with_answers_only_for_its_own_rows(gate, script, codes):
    with gate.raw("a") as client:
        assert raw.sqlstates(client.query(f"BEGIN; {script}; ROLLBACK")) == codes


@pytest.mark.parametrize(("value", "codes"), [("spoil()", []), ("zap()", ["54000"])])
def test_a_listed_side_effect_excuses_no_other(gate, value, codes):
    assert raw.sqlstates(gate.raw("listed").query(f"UPDATE mine SET v = {value} WHERE id = 1")) == codes


def test_fetching_the_rest_is_no_second_write(gate):
    sql = "INSERT INTO mine SELECT generate_series(10, 14) RETURNING id"
    replies = gate.raw("a").exchange(raw.parse(sql), raw.bind(), raw.execute("", 2), raw.execute(), raw.SYNC)
    assert raw.kinds(replies).count("D") == 5
    assert [row["outcome"] for row in gate.ledger() if row["sql"] == sql] == ["committed", "read"]


@pytest.mark.parametrize("rest", [raw.execute("q") + raw.SYNC, raw.query("FETCH ALL q")])
def test_the_rest_of_a_refused_write_cannot_be_fetched_after_a_rollback(gate, rest):
    with gate.raw("a") as client:
        client.query("BEGIN")
        client.exchange(raw.parse("UPDATE mine SET v = spoil() RETURNING id"), raw.bind(portal="q"), raw.SYNC)
        client.query("SAVEPOINT s")
        assert raw.sqlstates(client.exchange(raw.execute("q", 1), raw.SYNC)) == ["54000"]
        client.query("ROLLBACK TO s")
        assert raw.kinds(client.exchange(rest)) == "EZ"


@pytest.mark.parametrize(
    "sql", ["DELETE FROM mine RETURNING row_number() OVER (), id", "WITH w AS (DELETE FROM mine) TABLE w"]
)
def test_counting_its_rows_makes_no_mistake_valid(gate, sql):
    assert raw.kinds(gate.raw("a").query(sql)) == "EZ"


def test_a_portal_of_a_failed_block_answers_as_on_a_direct_connection(gate, module_shop):
    def codes(client):
        with client:
            client.query("BEGIN")
            client.exchange(raw.parse("SELECT 1"), raw.bind(portal="q"), raw.SYNC)
            client.query("INSERT INTO mine SELECT 1 / (3 - n) + 50 FROM generate_series(1, 3) n")
            return [raw.sqlstates(client.exchange(m, raw.SYNC)) for m in (raw.execute("q"), raw.describe("P", "q"))]

    assert codes(gate.raw("a")) == codes(raw.RawClient.connect(module_shop.url))
