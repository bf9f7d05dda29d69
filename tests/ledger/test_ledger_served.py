"""The ledger of a real gate, driver and database."""

import psycopg
import pytest

POLICY = """
[agents.bot]
tables = { order_items = ["select", "delete"] }
thresholds = { delete = 2 }
"""
DELETE = "DELETE FROM order_items WHERE ctid IN (SELECT ctid FROM order_items LIMIT %s)"


def test_every_outcome_survives_a_kill(start_gate):
    gate = start_gate(POLICY)
    client = gate.connect("bot")
    client.execute("SELECT %s", ["confidential"])
    with pytest.raises(psycopg.errors.InsufficientPrivilege) as denied:
        client.execute("SELECT * FROM secrets")
    with pytest.raises(psycopg.errors.ProgramLimitExceeded):
        client.execute(DELETE, [3])
    client.execute(DELETE, [2])
    client.execute("BEGIN")
    client.execute(DELETE, [1])
    gate.kill()
    gate.output("ledger", "verify")
    gate.start()
    gate.output("ledger", "verify")

    (refusal,) = gate.ledger("--outcome", "denied")
    assert refusal["id"] in denied.value.diag.message_detail
    deletes = gate.ledger("--text", "DELETE FROM")
    assert [(row["parameters"], row["outcome"]) for row in deletes] == [
        (["3"], "rolled_back"),
        (["2"], "committed"),
        (["1"], "rolled_back"),
    ]
    assert [row["delta"]["public.order_items"]["delete"] for row in deletes[:2]] == [3, 2]
    assert [row["outcome"] for row in gate.ledger("--text", "confidential")] == ["read"]
    assert not any(b"confidential" in path.read_bytes() for path in (gate.state_dir / "ledger").iterdir())
