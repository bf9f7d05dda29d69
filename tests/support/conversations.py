"""Generates protocol conversations, and plays one to a server or a gate.

A conversation is a list of steps, and a step is a list of messages written as (builder, *arguments).
The client sends ahead without reading until it meets a WAIT. An ("outside", event) is not sent: it marks
the place at which something happens elsewhere.
"""

import os
import random
import re
from collections import deque

from support import raw

SCHEMA = """
CREATE TABLE notes (id integer PRIMARY KEY, body text);
CREATE TABLE links (note_id integer REFERENCES notes DEFERRABLE INITIALLY DEFERRED);
"""
RESET = "TRUNCATE notes, links; INSERT INTO notes SELECT n, 'note ' || n FROM generate_series(1, 5) AS n"
CONTENTS = "SELECT ARRAY(SELECT n::text FROM notes n ORDER BY 1), ARRAY(SELECT note_id FROM links ORDER BY 1)"

READS = [
    "SELECT 1",
    "SELECT * FROM notes ORDER BY id",
    "SELECT count(*), 'é' FROM links",
    "SELECT id FROM notes WHERE id = {n} FOR UPDATE",
    "SELECT chatty(id) FROM notes ORDER BY id",
    "SELECT relname FROM pg_class WHERE relname = 'notes'",
    "COPY notes TO STDOUT",
    "COPY (SELECT {n}) TO STDOUT (FORMAT binary)",
    "EXPLAIN (COSTS OFF) SELECT {n}",
    "",
    ";",
]
WRITES = [
    "INSERT INTO notes VALUES ({n}{n}, 'new')",
    "INSERT INTO notes VALUES ({n}, 'again') ON CONFLICT DO NOTHING",
    "UPDATE notes SET body = body || '!' WHERE id <= {n} RETURNING *",
    "DELETE FROM notes WHERE id = {n}",
    "INSERT INTO links VALUES ({n})",
    "WITH gone AS (DELETE FROM links RETURNING *) SELECT count(*) FROM gone",
    "SELECT purge_tickets(0)",
]
FAILURES = [
    "SELECT 1 / 0",
    "SELECT 10 / (3 - id) FROM notes",
    "SELECT 'é', nothing FROM notes",
    "SELECT 'é' FROM WHERE",
    "INSERT INTO notes VALUES (1, 'taken')",
    "INSERT INTO links VALUES (99)",
]
TRANSACTIONS = [
    *["BEGIN", "COMMIT"] * 4,
    *["ROLLBACK", "SAVEPOINT {s}", "ROLLBACK TO {s}"] * 2,
    "RELEASE {s}",
    "BEGIN READ ONLY",
    "BEGIN ISOLATION LEVEL REPEATABLE READ",
    "START TRANSACTION READ WRITE",
    "COMMIT AND CHAIN",
    "ROLLBACK AND CHAIN",
    "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
    "SET TRANSACTION READ ONLY",
    "SET CONSTRAINTS ALL IMMEDIATE",
    "SET CONSTRAINTS ALL DEFERRED",
    "LOCK notes IN SHARE MODE",
]
NAMES = [
    "DECLARE {p} CURSOR FOR SELECT id FROM notes ORDER BY id",
    "DECLARE {p} CURSOR WITH HOLD FOR SELECT id FROM notes ORDER BY id",
    *["FETCH 2 FROM {p}", "EXECUTE {s}"] * 2,
    "MOVE 1 IN {p}",
    "CLOSE {p}",
    "CLOSE ALL",
    "PREPARE {s} AS SELECT count(*) FROM notes",
    "PREPARE {s} AS UPDATE notes SET body = body || '?' WHERE id = {n} RETURNING id",
    "DEALLOCATE {s}",
    "DEALLOCATE ALL",
    "DISCARD ALL",
]
SETTINGS = [
    "SET application_name = 'app {n}'",
    "SET LOCAL TimeZone = 'Asia/Tokyo'",
    "SELECT set_config('DateStyle', 'German', false)",
    "SET search_path = public, pg_catalog",
    "SET default_transaction_read_only = on",
    "SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE",
    "SHOW application_name",
    "SHOW transaction_isolation",
    "RESET ALL",
]
WITH_PARAMETER = ["SELECT body FROM notes WHERE id >= $1 ORDER BY id", "INSERT INTO links VALUES ($1)"]

SYNC, FLUSH, WAIT = ("message", "S"), ("message", "H"), ("wait",)
IGNORED_SYNC = ("message", "S", b"")  # inside a COPY
_LAST_REPLIES = {"P": "1", "B": "2", "C": "3", "D": "Tn", "E": "CIs", "Q": "Z", "S": "Z"}


class Author(random.Random):
    def conversation(self, writes=True):
        self._writes = writes
        weights = {
            self.query: 8,
            self.script: 3,
            self.extended: 8,
            self.lone_message: 3,
            self.portal_in_parts: 1,
            self.copy_in: writes,
            self.savepoint: 1,
        }
        writers = self.choices(list(weights), list(weights.values()), k=self.randint(3, 14))
        return [step for write in writers for step in write()]

    def in_turns(self):
        """As drivers talk: each request is whole, and waits for its answer. The fast paths take these."""
        self._writes, steps = True, []
        for _ in range(self.randint(8, 30)):
            sql = self.sql(*[READS, WRITES, ["BEGIN", "begin;", "COMMIT", "END"]] * 3, TRANSACTIONS, NAMES, SETTINGS)
            name, describe = self.choice(["", "", "a"]), self.choice([[], [("describe", "P")]])
            run = [*describe, ("execute", "", self.choice([0, 0, 1]))]
            values = [(self.choice([b"1", b"2", b"3"] * 4 + [b"99", b"x"]),) for _ in range(self.choice([1, 1, 6]))]
            requests = [
                *[[("query", sql)]] * 4,
                *[[("parse", sql, name), ("bind", name), *run, SYNC]] * 2,
                [("bind", name), *run, SYNC],
                [("parse", self.choice(WITH_PARAMETER)), *(m for v in values for m in (("bind", "", v), *run)), SYNC],
            ]
            steps.append([*self.choice(requests), WAIT])
        return steps

    def sql(self, *groups):
        groups = groups or (READS, READS, WRITES, WRITES, TRANSACTIONS, TRANSACTIONS, NAMES, SETTINGS)
        template = self.choice(FAILURES if self.random() < 0.06 else self.choice(groups))
        if not self._writes and re.search("INSERT|UPDATE|DELETE|LOCK|purge|READ WRITE", template):
            template = READS[1]
        return template.format(n=self.randint(1, 6), s=self.choice("aab"), p=self.choice("ppq"))

    def statement_name(self):
        return self.choice(["", "", "", "a", "b"])

    def portal_name(self):
        return self.choice(["", "", "", "p", "q"])

    def ending(self):
        return self.choice([[], [], [[SYNC]], [[SYNC, WAIT]], [[SYNC, WAIT]], [[FLUSH, WAIT]]])

    def simple(self, sql):
        return [[("query", sql), *self.choice([[], [WAIT]])]]

    def query(self):
        return self.simple(self.sql())

    def script(self):
        return self.simple("; ".join(self.sql() for _ in range(self.randint(2, 4))))

    def savepoint(self):
        work = ["BEGIN", self.sql(WRITES), "SAVEPOINT a", self.sql(), "ROLLBACK TO a", self.sql(), "COMMIT"]
        return [step for sql in work for step in self.choice([self.simple, self.extended])(sql)]

    def extended(self, sql=None):
        name, portal, parameters = self.statement_name(), self.portal_name(), ()
        if sql is None and self.random() < 0.1:
            sql, parameters = (
                WITH_PARAMETER[self.randint(0, self._writes)],
                (self.choice([b"2", b"4", b"x", None]),),
            )
        return [
            [("parse", self.sql() if sql is None else sql, name)],
            *self.choice([[], [], [[("describe", "S", name)], *self.ending()]]),
            [("bind", name, parameters, portal, self.random() < 0.3)],
            *self.choice([[], [[("describe", "P", portal)]]]),
            [("execute", portal, self.choice([0, 0, 0, 2]))],
            *self.ending(),
        ]

    def portal_in_parts(self):
        portal = self.portal_name()
        steps = [[("parse", self.sql(READS, WRITES)), ("bind", "", (), portal)]]
        for _ in range(3):
            steps += [[("execute", portal, 2)], *self.choice([[], [[FLUSH, WAIT]], self.query()])]
        return steps + self.ending()

    def lone_message(self):
        name, portal = self.statement_name(), self.portal_name()
        step = self.choice(
            [
                [("parse", self.sql(), name)],
                [("bind", name, (), portal)],
                [("bind", name, (), portal), ("execute", portal)],
                [("execute", portal, self.choice([0, 1]))],
                [("describe", "S", name)],
                [("describe", "P", portal)],
                [("close", "S", name)],
                [("close", "P", portal)],
            ]
        )
        return [step, *self.ending()]

    def copy_in(self):
        sql = "COPY links FROM STDIN"
        rows = [("message", "d", self.choice([b"1\n", b"2\n3", b"\n", b"x\n"])) for _ in range(self.randrange(3))]
        data = [*rows, self.choice([("message", "c")] * 4 + [("message", "f", b"changed my mind\0")])]
        if self.random() < 0.5:
            script = self.choice([sql, f"{self.sql(WRITES)}; {sql}; {self.sql(READS)}"])
            return [[("query", script), *data]]
        # Under a name of its own, so that no other step starts a COPY and sends no data.
        start = [("close", "S", "copy"), ("parse", sql, "copy"), ("bind", "copy"), ("execute",)]
        return [[*start, *self.choice([[], [IGNORED_SYNC]]), *data], *self.ending()]


def _without_quirks(messages, pg_version, in_turns):
    """Steers round the server's accidents, which the gate does not copy."""
    executed = queried = False
    for message in messages:
        builder = message[0]
        if builder == "query":
            # A bare Parse takes a snapshot, which would forbid an isolation level. And from 18 on, a Query
            # behind an Execute with no Sync leaves the server in a half-open block.
            if "ISOLATION" in message[1] or (executed and pg_version >= 18):
                executed = False
                yield SYNC
            queried = True
        elif queried and builder not in ("message", "wait", "outside"):
            # A failed Query leaves its portal behind, and executing that can crash the server.
            queried = False
            yield from [("close", "P"), *[SYNC, WAIT] * in_turns]
        executed = builder == "execute" or (executed and message != SYNC)
        yield message


class Player:
    """Knows which replies each message is owed, so it never has to guess by waiting."""

    def __init__(self, client, seed, pg_version):
        """With no seed, requests are sent whole."""
        self._in_turns = seed is None
        self._client, self._random, self._pg_version = client, random.Random(seed), pg_version
        self._skipping = False
        self.replies = []

    def play(self, conversation):
        """Plays it to the end, and logs out."""
        for event in self.talk(conversation):
            raise ValueError(f"nothing here can bring about {event!r}")
        self._client.send(raw.message("X"))
        self.replies += self._client.read_to_end()

    def talk(self, conversation):
        """Plays it, and pauses to yield each outside event. The connection stays open."""
        batch = []
        messages = [*(message for step in conversation for message in step), SYNC, WAIT]
        for builder, *arguments in _without_quirks(messages, self._pg_version, self._in_turns):
            if builder == "wait":
                self._send_in_pieces(b"".join(batch))
                self._collect(deque(chr(whole[0]) for whole in batch))
                batch = []
            elif builder == "outside":
                yield arguments[0]
            else:
                batch.append(getattr(raw, builder)(*arguments))

    def _send_in_pieces(self, data):
        count = 0 if self._in_turns else self._random.choice([0, 0, 2, 9])
        cuts = sorted(self._random.randint(0, len(data)) for _ in range(count))
        for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
            self._client.send(data[start:end])
            if cuts:
                os.sched_yield()  # so that the peer is likely to read the piece on its own

    def _collect(self, sent):
        while sent:
            kind = sent.popleft()
            self._skipping &= kind != "S"
            if self._skipping or kind not in _LAST_REPLIES:
                continue
            while True:
                self.replies.append(reply := self._client.read())
                if reply.kind == "G":
                    while sent.popleft() not in "cf":
                        pass
                self._skipping = reply.kind == "E" and kind not in "QS"
                if self._skipping or reply.kind in _LAST_REPLIES[kind]:
                    break
