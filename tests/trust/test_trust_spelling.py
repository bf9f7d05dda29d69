"""A decision follows what a statement means, not how it is written."""

import asyncio
import hashlib
import re
import time
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import asyncpg
import pytest
from support.trust_desk import DENIED, FILL, HELD, refusal, sqlstate

from sqlgate.store.model import Scratch
from sqlgate.store.store import Store

REVIEWED = "review = { insert = 100_000, update = 100 }"
ASKED = "UPDATE tickets SET body = 'a b' WHERE id <= 20 AND id IN (1, 2) IS NOT NULL AND id <> -1"


def request_for(agent, sql, parameters=None, **options):
    error = refusal(agent, sql, parameters, **options)
    assert error.sqlstate == HELD, error
    return re.search(r"request (\w+)", str(error))[1]


def test_other_spellings_are_the_same_request(new_agent):
    desk, agent = new_agent(REVIEWED)
    spellings = [
        ASKED,
        f" ;{ASKED} ;; -- it's done",
        ASKED.lower().replace("id", "ID"),
        ASKED.replace(" = ", "=").replace(" WHERE ", "\n\t/* a /* nested */ 'comment */WHERE\r\n"),
        ASKED.replace("tickets", '"public" . "tickets"').replace("body", 'U&"b\\006fdy"'),
        ASKED.replace("'a b'", "$x$a b$x$").replace("<>", "!="),
        ASKED.replace("'a b'", "E'a\\x20b'").replace("id <= 20", "((id) <= 020)"),
    ]
    assert len({request_for(agent, sql, binary=binary) for sql in spellings for binary in (False, True)}) == 1
    desk.approve()
    assert agent.execute(spellings[-1]).rowcount == 20


def test_another_meaning_is_another_request(new_agent):
    _, agent = new_agent(REVIEWED)
    changes = [
        *(("'a b'", other) for other in ("'a b'", "'A b'", "'a  b'", "'a b;'", "'a /**/b'", "NULL", "'NULL'", "body")),
        *(("'a b'", f"""'"location":{n}'""") for n in (1, 2)),
        *(("'a b'", number) for number in ("1.0", "1.00", "1 + 2 * 3", "(1 + 2) * 3")),
        *(("-1", other) for other in ("-2", "0", "1")),
        ("tickets", "ONLY tickets"),
    ]
    assert len({request_for(agent, ASKED.replace(*change)) for change in changes}) == len(changes)


def test_another_search_path_can_mean_another_function(new_agent, owner):
    for schema in ("east", "west"):
        owner.execute(f"CREATE SCHEMA {schema}; CREATE FUNCTION {schema}.side() RETURNS text RETURN '{schema}'")
    desk, agent = new_agent(f'{REVIEWED}\nfunctions = ["*.side"]')
    sql = "UPDATE tickets SET body = side() WHERE id <= 20"
    agent.execute("SET search_path = east, public")
    desk.run("review", "approve", request_for(agent, sql))
    agent.execute("SET search_path = west, public")
    assert sqlstate(agent, sql) == HELD
    agent.execute("SET search_path = nosuch, EAST, public")
    assert sqlstate(agent, sql) is None


def test_a_rejection_holds_for_a_transaction_sent_in_another_way(new_agent):
    desk, agent = new_agent(REVIEWED)
    statements = [f"INSERT INTO scratch VALUES ({n})" for n in range(60)]
    desk.run("review", "reject", request_for(agent, ";".join(statements)))
    for sql in ("begin", *statements):
        agent.execute(sql.lower())
    assert sqlstate(agent, "commit") == DENIED


@pytest.mark.parametrize(
    ("value", "other"),
    [
        (7, 8),
        (True, False),
        (1.5, -1.5),
        (Decimal("10.250"), Decimal("10.25")),
        (b"ab", b"\\x6162"),
        (date(2020, 1, 2), date(2020, 2, 1)),
        (datetime(2020, 1, 2, 3, tzinfo=UTC), datetime(2020, 1, 2, 3)),
        (UUID(int=1), UUID(int=2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_parameter_is_the_same_in_text_and_in_binary(new_agent, value, other):
    _, agent = new_agent(REVIEWED)
    sql = "UPDATE tickets SET body = %{}::text WHERE id <= 20"
    text, binary = (request_for(agent, sql.format(form), [value]) for form in "tb")
    assert text == binary != request_for(agent, sql.format("b"), [other])


def test_a_parameter_is_the_same_from_another_driver(new_agent):
    desk, agent = new_agent(REVIEWED)
    request_for(agent, "UPDATE tickets SET body = %s WHERE id <= %s", ["é", "20"])
    assert len({request_for(agent, "UPDATE tickets SET body = %s WHERE id <= 20", [v]) for v in ("", None)}) == 2
    desk.run("review", "approve", desk.requests()[0]["id"])

    async def retry():
        connection = await asyncpg.connect(desk.gate.url(desk.name))
        try:
            return await connection.execute("update tickets set body = $1 where id <= $2", "é", 20)
        finally:
            await connection.close()

    assert asyncio.run(retry()) == "UPDATE 20"


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO scratch VALUES " + ", ".join(f"({n}, 'x')" for n in range(8000)),
        f"INSERT INTO scratch SELECT n, '{'x' * (1 << 20)}' FROM generate_series(1, 11) n",
        f"INSERT INTO scratch SELECT n{' + 0' * 500} FROM generate_series(1, 11) n",
    ],
    ids=["long", "huge", "deep"],
)
def test_a_large_statement(new_agent, sql):
    _, agent = new_agent(REVIEWED)
    assert request_for(agent, sql) == request_for(agent, f"/* again */ {sql};")


def test_an_approval_stored_under_the_exact_text_is_honoured(new_agent):
    desk, agent = new_agent(REVIEWED)
    parts = FILL.encode(), b"", b"", b"public.scratch"
    fingerprint = hashlib.sha256(b"".join(b"%d:%b" % (len(part), part) for part in parts)).hexdigest()
    about = {"critical": False, "needs_totp": False, "rule": "threshold.insert", "why": "", "statements": []}
    with Store(Scratch(desk.gate.state_dir)) as store:
        store.grants.add(
            desk.name, "approved", fingerprint, {"public.scratch": {"insert": 20}}, about, time.time(), 600
        )
    assert [sqlstate(agent, FILL) for _ in range(2)] == [None, HELD]
