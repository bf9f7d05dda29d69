"""A conversation gets the same replies, and leaves the same data, directly and through the gate.

For a long run: SQLGATE_TEST_CONVERSATIONS=5000 pytest --timeout 0 tests/session/test_session_transparency.py
"""

import os
import pprint

import pytest
from support.conversations import CONTENTS, RESET, SCHEMA, Author, Player
from support.raw import RawClient
from support.session_policies import CHATTY, wide

COUNT = int(os.environ.get("SQLGATE_TEST_CONVERSATIONS", "90"))
# SQL can name a protocol statement or portal that holds no query, such as a COMMIT. The gate refuses that.
# Nor will it guess under which path a statement other than a query finds its names.
DELIBERATE = (
    "EXECUTE can run only a prepared query",
    "FETCH and MOVE can name only a query's portal",
    "the search path has changed since this portal was bound",
)
READER = '[agents.reader]\ntables = { "public.*" = ["select"] }\nfunctions = ["chatty"]\n'
# Too rare for the default count to meet. A plus marks Parse, Bind and Execute with no Sync.
RARE = [
    "INSERT INTO links VALUES (99); SHOW transaction_isolation",
    "LOCK notes IN SHARE MODE",
    "+DELETE FROM links | DECLARE p CURSOR FOR SELECT 1",
    "+DELETE FROM links | +SET LOCAL TimeZone = 'Asia/Tokyo'",
    "+SET default_transaction_read_only = on | +DELETE FROM notes",
    "+SET TRANSACTION READ ONLY | +DELETE FROM notes",
    "BEGIN; SELECT 1 / 0 | EXECUTE missing",
    "SELECT 1; BEGIN ISOLATION LEVEL REPEATABLE READ",
    "BEGIN; SET default_transaction_read_only = on; COMMIT AND CHAIN | DELETE FROM notes",
    "BEGIN READ ONLY | COMMIT AND CHAIN | SELECT 1 / 0 | ROLLBACK AND CHAIN | DELETE FROM notes",
]


def comparable(client, replies):
    parameters = dict(reply.body.split(b"\0")[:2] for reply in client.welcome if reply.kind == "S")
    seen = []
    for reply in replies:
        if reply.kind == "S":
            # The protocol lets these come at any time, so what counts is their value at ReadyForQuery.
            parameters.update([reply.body.split(b"\0")[:2]])
        elif reply.kind == "Z":
            seen.append((reply, snapshot := dict(parameters)))
            if reply.body == b"E":
                # The gate has to ask for this one, and a failed transaction answers nothing.
                del snapshot[b"default_transaction_read_only"]
        elif reply.kind in "EN":
            # Where the gate words an error itself, it has no place in Postgres's source to name,
            # and its DETAIL points at the ledger.
            fields = {code: text for code, text in reply.fields.items() if code not in "FLR"}
            if fields.get("D", "").startswith("sqlgate rule"):
                del fields["D"]
            # The server sees the gate's transaction block where it would have seen a pipeline.
            fields["M"] = fields["M"].replace("be executed within a pipeline", "run inside a transaction block")
            seen.append((reply.kind, fields))
        else:
            seen.append(reply)
    return seen


class Comparison:
    def __init__(self, owner, direct_url, gate_url):
        self._owner, self._urls = owner, (direct_url, gate_url)

    def outcome(self, url, conversation, seed):
        self._owner.execute(RESET)
        with RawClient.connect(url) as client:
            player = Player(client, seed, self._owner.info.server_version // 10_000)
            try:
                player.play(conversation)
                ending = []
            except (OSError, IndexError) as error:
                ending = [("gave up", repr(error))]
        return [*comparable(client, player.replies), *ending, self._owner.execute(CONTENTS).fetchone()]

    def outcomes(self, conversation, seed=0):
        direct, gated = (self.outcome(url, conversation, seed) for url in self._urls)
        for index, seen in enumerate(gated):
            if seen[0] == "E" and seen[1]["M"].startswith(DELIBERATE):
                return direct[:index], gated[:index]
        return direct, gated

    def differs(self, conversation, seed):
        direct, gated = self.outcomes(conversation, seed)
        return direct != gated

    def shrunk(self, conversation, seed):
        for index in reversed(range(len(conversation))):
            shorter = conversation[:index] + conversation[index + 1 :]
            if self.differs(shorter, seed):
                conversation = shorter
        return conversation


@pytest.fixture(scope="module")
def comparisons(module_shop, start_module_gate):
    module_shop.run(SCHEMA + CHATTY)
    gate = start_module_gate(wide() + READER + wide("costed") + "max_cost = 1e9")
    with module_shop.connect() as owner:
        yield {agent: Comparison(owner, module_shop.url, gate.url(agent)) for agent in ("writer", "reader", "costed")}


@pytest.mark.parametrize(("agent", "count"), [("writer", COUNT), ("reader", COUNT // 3)])
def test_generated_conversations(comparisons, agent, count):
    comparison = comparisons[agent]
    for seed in range(count):
        conversation = Author(seed).conversation(writes=agent == "writer")
        direct, gated = comparison.outcomes(conversation, seed)
        assert gated == direct, f"seed {seed}:\n{pprint.pformat(comparison.shrunk(conversation, seed))}"


@pytest.mark.parametrize("then", ["SELECT 2", "BEGIN", "DELETE FROM links", "SET TimeZone = 'UTC'; SELECT 1 / 0"])
@pytest.mark.parametrize("first", ["TABLE notes", "SET TimeZone = 'Asia/Tokyo'; TABLE notes; SELECT 1 / 0"])
def test_asking_for_the_cost_leaves_no_transaction_open(comparisons, first, then):
    conversation = [[("query", sql), ("wait",)] for sql in (first, then, "SHOW TimeZone")]
    direct, gated = comparisons["costed"].outcomes(conversation, None)
    assert gated == direct


def test_conversations_in_turns(comparisons):
    comparison = comparisons["writer"]
    for seed in range(COUNT // 2):
        conversation = Author(seed).in_turns()
        direct, gated = comparison.outcomes(conversation, None)
        assert gated == direct, f"seed {seed}:\n{pprint.pformat(comparison.shrunk(conversation, None))}"


@pytest.mark.parametrize("case", RARE)
def test_rare_conversations(comparisons, case):
    conversation = [
        [("parse", sql[1:]), ("bind",), ("execute",)] if sql.startswith("+") else [("query", sql)]
        for sql in case.split(" | ")
    ]
    direct, gated = comparisons["writer"].outcomes(conversation)
    assert gated == direct
