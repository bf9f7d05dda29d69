"""Deferred triggers that set each other off store what they do on a direct connection, or the transaction is refused."""

import pytest
from support import raw

ITEMS = "FOR n IN 1..new.n LOOP INSERT INTO items VALUES (n); END LOOP"
TOTAL = "INSERT INTO log SELECT count(*) FROM items"
AUDIT = "INSERT INTO log VALUES (new.n)"
ON_BASKETS, ON_ITEMS = (
    "INSERT ON baskets INITIALLY DEFERRED FOR EACH ROW",
    "INSERT ON items INITIALLY DEFERRED FOR EACH ROW",
)
SPLIT = "IF new.n > 1 THEN INSERT INTO baskets VALUES (1); INSERT INTO items VALUES (1); ELSE {}; END IF".format
CASES = {
    "one row": (1, {ON_BASKETS: ITEMS, ON_ITEMS: TOTAL}, True),
    "several rows": (2, {ON_BASKETS: ITEMS, ON_ITEMS: TOTAL}, False),
    "a later change elsewhere": (
        1,
        {ON_BASKETS: f"{ITEMS}; INSERT INTO fees VALUES (1)", ON_ITEMS: "INSERT INTO log SELECT count(*) FROM fees"},
        False,
    ),
    "a later look at its work": (
        1,
        {ON_BASKETS: f"{ITEMS}; INSERT INTO fees SELECT count(*) FROM log", ON_ITEMS: AUDIT},
        False,
    ),
    "itself": (2, {ON_BASKETS: SPLIT(TOTAL)}, False),
    "an audit": (3, {ON_BASKETS: ITEMS, ON_ITEMS: AUDIT}, True),
    "a check": (3, {ON_BASKETS: ITEMS, ON_ITEMS: "ASSERT (SELECT count(*) FROM items, baskets) < 9"}, True),
    "another operation": (3, {ON_BASKETS: ITEMS, ON_ITEMS.replace("INSERT", "DELETE"): TOTAL}, True),
    "its own row, by another column": (
        2,
        {ON_BASKETS.replace("INSERT", "INSERT OR UPDATE OF n"): f"UPDATE baskets SET size = n; {AUDIT}"},
        True,
    ),
}
TABLES = ("baskets", "items", "fees", "log")


def schema_of(triggers):
    tables = [f"CREATE TABLE {table} (n int, size int)" for table in TABLES]
    return tables + [
        f"CREATE FUNCTION f{number}() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {body}; RETURN NULL; END';"
        f"CREATE CONSTRAINT TRIGGER t{number} AFTER {when} EXECUTE FUNCTION f{number}()"
        for number, (when, body) in enumerate(triggers.items())
    ]


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate('agents.a.tables."trial.*" = ["insert", "update"]')


@pytest.mark.parametrize(("size", "triggers", "is_allowed"), CASES.values(), ids=CASES)
def test_the_rows_are_those_of_a_direct_connection(gate, module_shop, size, triggers, is_allowed):
    insert = f"SET search_path = trial; INSERT INTO baskets VALUES ({size})"
    module_shop.run("DROP SCHEMA IF EXISTS trial CASCADE; CREATE SCHEMA trial")
    module_shop.run(";".join(["SET search_path = trial", *schema_of(triggers)]))

    def stored_by(run):
        outcome, rows = run(), [sorted(module_shop.rows(f"TABLE trial.{table}")) for table in TABLES]
        module_shop.run(";".join(f"TRUNCATE trial.{table}" for table in TABLES))
        return outcome, rows

    _, direct = stored_by(lambda: module_shop.run(insert))
    _, hurried = stored_by(lambda: module_shop.run(f"{insert}; SET CONSTRAINTS ALL IMMEDIATE"))
    assert (hurried == direct) == is_allowed
    expected = ([], direct) if is_allowed else (["54000"], [[]] * len(TABLES))
    assert stored_by(lambda: raw.sqlstates(gate.raw("a").query(insert))) == expected
