"""A bare card number is known by the column that it comes from, and an identifier beside it is left alone."""

import pytest

CARD, ORDER, ID = "4111111111111111", "4012888888881881", "5555555555554444"  # all pass the Luhn check


@pytest.fixture(scope="module")
def agent(module_shop, start_module_gate):
    module_shop.run(f"""CREATE TABLE pay (id bigint, note text, cardno text, order_no text);
        INSERT INTO pay VALUES ({ID}, 'a, b', '{CARD}', '{ORDER}'); CREATE VIEW paid AS SELECT cardno AS c FROM pay""")
    gate = start_module_gate('[agents.a]\ntables = { pay = "select", paid = "select" }\nscan.redact = ["card"]')
    return gate.connect("a")


@pytest.mark.parametrize(
    ("sql", "kept"),
    [
        ("SELECT cardno AS c, order_no AS o, id::text FROM pay", [ORDER, ID]),
        ("SELECT max(cardno) FROM pay WHERE id > 0", []),
        ("SELECT order_no, max(cardno) FROM pay GROUP BY 1", [ORDER]),
        ("SELECT max(order_no) FROM pay WHERE cardno IS NOT NULL", [ORDER]),
        ("SELECT cardno AS c FROM pay UNION SELECT 'x'", []),
        ("SELECT c FROM paid", []),
        ("BEGIN; DECLARE k CURSOR FOR SELECT trim(cardno) FROM pay; FETCH k; COMMIT", []),
        ("COPY pay TO STDOUT", [ORDER, ID]),
        ("COPY pay (order_no, cardno) TO STDOUT (FORMAT csv, FORCE_QUOTE *)", [ORDER]),
        ("COPY pay TO STDOUT (FORMAT binary)", [ORDER]),
        ("COPY (SELECT * FROM pay) TO STDOUT (FORMAT csv, HEADER)", [ORDER, ID]),
        ("COPY (SELECT id, max(cardno) AS c FROM pay GROUP BY 1) TO STDOUT", [ID]),
        ("COPY (SELECT id FROM pay WHERE cardno <> '') TO STDOUT", [ID]),
        ("COPY (SELECT c FROM paid) TO STDOUT", []),
    ],
)
def test_only_the_card_is_redacted(agent, sql, kept):
    if sql.startswith("COPY"):
        with agent.cursor().copy(sql) as copy:
            shown = str(b"".join(copy))
    else:
        shown = str([result.fetchall() for result in agent.execute(sql).results() if result.description])
    assert [number for number in (CARD, ORDER, ID) if number in shown] == kept
    assert ("[REDACTED]" in shown) == ("WHERE cardno" not in sql)
