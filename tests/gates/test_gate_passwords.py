"""A password in a statement that never ran is kept nowhere."""

import gzip

import pytest
from support import raw

from sqlgate.policy import file
from sqlgate.replay.rejudge import Rejudge
from sqlgate.replay.selection import Selection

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
    "ALTER ROLE shop PASWORD 'hunter2'",
    "ALTER ROLE shop WITH 'hunter2'",
    "ALTER /* it */ USER shop PW hunter2",
    "ALTR ROLE shop PASS 'hunter2'",
    "ALTER ROLE shop SET app.login = 'hunter2' -- hunter2",
    "ALTER ROLE shop PASSWORD U&'hunter2' UESCAPE '!'",
    "CREATE SERVER s FOREIGN DATA WRAPPER w OPTIONS (token 'hunter2')",
    "ALTER USER MAPPING FOR shop SERVER s OPTIONS (SET pw 'hunter2')",
    "ALTER SUBSCRIPTION s CONNECTION 'hunter2'",
    "SET password = crypt('hunter2', gen_salt('bf'))",
    "SELEC 'hunter2' AS password",
    "SELECT 1 -- the password\n 'hunter2' 'x",
    "SELECT no_such_function('hunter2') AS password",
    "UPDATE customers SET password = md5(concat('salt', 'hunter2')) WHERE name = 'ann'",
    "UPDATE customers SET (name, password) = ('ann', 'hunter2')",
    "INSERT INTO customers (name, password_hash) VALUES ('ann', md5('hunter2'))",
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
    assert any(sql.endswith("'[password withheld]')) WHERE name = 'ann'") for sql in kept)
    judged = list(Rejudge(gate.state_dir, file.rules(gate.config.read_bytes(), gate.config), Selection()).statements())
    assert len(judged) == len(kept)
    assert [one for one in judged if one.differs or one.would_rule not in (one.rule, "syntax")] == []
    assert kept[-len(EVIDENCE) :] == EVIDENCE
