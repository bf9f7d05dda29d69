"""Many tools drop DETAIL and HINT, so the message itself names what is at fault and the way forward."""

import re

import psycopg
import pytest

POLICY = """[agents.a]
tables = { docs = ["select", "insert", "update"] }
masks = { "docs.email" = "redact" }
row_filters = { docs = "tenant = 7" }
thresholds = { select = 1 }
"""


@pytest.fixture(scope="module")
def agent(module_shop, start_module_gate):
    module_shop.run("CREATE TABLE docs (id int, tenant int, email text); INSERT INTO docs VALUES (1, 7), (2, 7)")
    return start_module_gate(POLICY).connect("a")


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("DELETE FROM docs", r"^permission denied: delete on docs\. On this table you may: insert, select, update"),
        ("INSERT INTO docs VALUES (3, 8)", r"^permission denied: the new row .*public\.docs.*Write only rows"),
        ("EXPLAIN ANALYZE TABLE docs", r"public\.docs.*without ANALYZE"),
        ("TABLE docs", r"^the result has more rows .*public\.docs.*LIMIT"),
        ("SELECT pg_sleep(0)", r"^permission denied for function pg_catalog\.pg_sleep\..*`functions`"),
        ("SELECT d.emal FROM docs d", r"^column d\.emal does not exist$"),
    ],
)
def test_the_message_stands_alone(agent, sql, message):
    with pytest.raises(psycopg.Error) as raised:
        agent.execute(sql)
    assert re.search(message, raised.value.diag.message_primary)
