"""A password in a statement that never ran is kept nowhere."""

import gzip

import pytest
from support import raw

CARRIERS = [
    "ALTER ROLE shop PASSWORD 'hunter2'",
    "alter user shop with encrypted password E'hunter2' valid until 'infinity'",
    "CREATE ROLE r LOGIN PASSWORD /* new */ $x$hunter2$x$",
    "SELECT 1; ALTER ROLE shop PASSWORD 'hunter2'",
    "ALTER ROLE shop PASSWORD hunter2",
    "ALTER ROLE shop PASSWORD 'hunter2",
    "CREATE USER r IDENTIFIED BY 'hunter2'",
    "CREATE USER MAPPING FOR shop SERVER s OPTIONS (user 'u', \"password\" 'hunter2')",
    "CREATE SUBSCRIPTION s CONNECTION 'host=h password=hunter2' PUBLICATION p",
    "ALTER SYSTEM SET primary_conninfo = 'postgresql://u:hunter2@h/db'",
    "DO $$ BEGIN ALTER ROLE shop PASSWORD 'hunter2'; END $$",
    "SELECT dblink_connect('host=h password = hunter2')",
    "SET app.jwt_secret TO 'hunter2'",
    "SELECT set_config('app.api_key', 'hunter2', false)",
]
EVIDENCE = ["SELECT pg_read_file('/etc/passwd')", "SELECT current_setting('app.jwt_secret')", "GRANT shop TO secret"]


@pytest.mark.parametrize("send", [raw.query, lambda sql: raw.extended(sql) + raw.SYNC], ids=["simple", "extended"])
def test_the_password_goes_and_the_rest_stays(start_gate, send):
    gate = start_gate("[agents.a]")
    client = gate.raw("a")
    for sql in CARRIERS + EVIDENCE:
        assert raw.sqlstates(client.exchange(send(sql))), sql
    gate.stop()
    for path in filter(lambda path: path.is_file(), gate.folder.rglob("*")):
        assert b"hunter2" not in (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()), path
    kept = [row["sql"] for row in gate.ledger()]
    assert kept[0] == "ALTER ROLE shop PASSWORD '[withheld by sqlgate]'"
    assert kept[-len(EVIDENCE) :] == EVIDENCE
