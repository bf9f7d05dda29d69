"""With the fast paths on and off, a conversation gets the same replies and leaves the same ledger and data."""

import os
import pprint
import random
import re

import pytest
from support import altered
from support import gate as gates
from support.conversations import CONTENTS, RESET, SCHEMA, Author, Player
from support.gate_talk import send
from support.raw import RawClient
from support.session_policies import CHATTY, wide

COUNT = int(os.environ.get("SQLGATE_TEST_CONVERSATIONS", "90")) // 2
TIGHT = """
[agents.tight]
tables = { notes = ["select", "insert", "update", "delete"], links = ["select", "insert"] }
functions = ["chatty"]
thresholds = { select = 3, update = 3, insert = 4 }
budgets = { select = 150, insert = 60 }
hours = { delete = [] }
masks = { "notes.body" = "partial" }
scan = { deny_patterns = ["^99$"], redact = ["email"] }

[agents.paced]
tables = { "public.*" = ["select", "insert", "update", "delete"] }
rate = { statements = 300, window = "1h" }

[agents.repeater]
tables = { "public.*" = ["select", "insert", "update", "delete"] }
thresholds = { update = 6, insert = 2, delete = 2 }
"""
STEPS = [
    *["UPDATE notes SET body = body || '!' WHERE id <= {n}", "INSERT INTO notes VALUES (1{n}, 'new')"] * 3,
    "UPDATE notes SET body = 'seen' WHERE id = {n} RETURNING *",
    "DELETE FROM notes WHERE id = {n}",
    "INSERT INTO notes VALUES ({n}, 'again') ON CONFLICT DO NOTHING",
    "SELECT count(*) FROM notes WHERE id > {n}",
    "SAVEPOINT s",
    "ROLLBACK TO s",
]
# Identifiers, times, and the history of refusals, which the gate counts on a timer.
VARYING = {"id", "time", "connection", "micros", "verdict", "xid", "risk", "risk_factors"}


def timeless(value):
    if isinstance(value, dict) and "digest" in value:  # kept rows, which are encrypted under a new nonce each time
        return value["size"], value["complete"]
    return re.split("; try again in|, and it is ", value)[0] if isinstance(value, str) else value


def comparable(reply):
    if reply.kind in "EN":
        return reply.kind, {code: timeless(text) for code, text in reply.fields.items() if "ledger record" not in text}
    return reply


@pytest.fixture(scope="module")
def on_and_off(module_shop, start_module_gate):
    module_shop.run(SCHEMA + CHATTY)
    started = []
    for alteration in ("counting_decoders", "without_decoders"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gates, "COMMAND", altered.command(alteration))
            started.append(start_module_gate(wide() + TIGHT))
    return started


def transactions(gate, owner, seed):
    """The same few writes again and again, which is when their tags stand in for measurements."""
    chance, replies = random.Random(seed), []
    with RawClient.connect(gate.url("repeater")) as client:
        for _ in range(12):
            owner.execute(RESET)
            middle = [step.format(n=chance.randint(0, 5)) for step in chance.choices(STEPS, k=chance.randint(1, 6))]
            for sql in ("BEGIN", *middle, chance.choice(["COMMIT"] * 4 + ["ROLLBACK"])):
                replies += map(comparable, send(client, sql, ("simple", "extended")[seed % 2]))
            replies.append(owner.execute(CONTENTS).fetchone())
    return replies


def test_the_fast_paths_change_nothing(on_and_off, module_shop, pg_version):
    with module_shop.connect() as owner:

        def outcome(gate, agent, conversation):
            owner.execute(RESET)
            with RawClient.connect(gate.url(agent)) as client:
                player = Player(client, None, pg_version)
                player.play(conversation)
            return [*map(comparable, player.replies), owner.execute(CONTENTS).fetchone()]

        for seed in range(COUNT):
            conversation = Author(seed).in_turns()
            for agent in ("writer", "tight", "paced"):
                on, off = (outcome(gate, agent, conversation) for gate in on_and_off)
                assert on == off, f"{agent}, seed {seed}:\n{pprint.pformat(conversation)}"
        for seed in range(4):
            on, off = (transactions(gate, owner, seed) for gate in on_and_off)
            assert on == off, seed
    for gate in on_and_off:
        gate.stop()
    on, off = (
        [{k: timeless(v) for k, v in row.items() if k not in VARYING} for row in gate.ledger()] for gate in on_and_off
    )
    for number, (one, other) in enumerate(zip(on, off, strict=True)):
        assert one == other, number
    assert {row["rule"] for row in on} >= {"allowed", "rate", "hours", "pattern", "threshold.select", "budget.select"}
    assert "decoded: run_rows run_whole_begin run_whole_bind run_whole_query tags" in on_and_off[0].log
