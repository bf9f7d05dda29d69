"""Writers that remember what they were told, and the audit of that against the database and the ledger."""

import contextlib
import itertools
import random
import re
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass

import psycopg

from support.faults_rig import SEED

THRESHOLD = 5
STYLES = ("simple", "extended", "block", "script")
TABLE = "DROP TABLE IF EXISTS entries; CREATE TABLE entries (key bigint, agent text)"
_POLICY = """
[roles.writer]
tables = {{ entries = ["select", "insert"] }}
thresholds = {{ insert = {threshold} }}

[agents.free]
roles = ["writer"]
budgets = {{ insert = 100_000_000 }}

[agents.capped]
roles = ["writer"]
budgets = {{ insert = {budget}, window = "24h" }}
"""
_KEY = re.compile(r"INSERT INTO entries SELECT (\d+),")


def policy(budget=1_000_000):
    return _POLICY.format(threshold=THRESHOLD, budget=budget)


@dataclass
class Attempt:
    rows: int
    token: str
    answer: str = ""  # "done", "refused", or nothing if the connection was lost
    error: psycopg.Error | None = None


class Books:
    """Each transaction inserts rows under a key of its own, so its fate can be read from the table."""

    def __init__(self, gate, shop):
        self.gate, self.shop = gate, shop
        self.attempts, self.tokens = {}, []
        self.progress = threading.Event()
        self._keys = itertools.count(1)
        self._seeds = random.Random(SEED)

    def mint(self):
        arguments = ("--operation", "insert", "--table", "entries", "--rows", 2 * THRESHOLD, "--ttl", "1h")
        self.tokens.append(self.gate.output("token", "mint", "free", *arguments).strip())
        return self.tokens[-1]

    def write(self, connection, rows=2, style="simple", token=""):
        key, agent = next(self._keys), connection.info.user
        attempt = self.attempts[key] = Attempt(rows, token)

        def insert(count):
            return f"INSERT INTO entries SELECT {key}, '{agent}' FROM generate_series(1, {count})"

        try:
            if token:
                connection.execute(f"SET sqlgate.token = '{token}'")
            if style == "block":
                for sql in ("BEGIN", insert(1), insert(rows - 1), "COMMIT"):
                    connection.execute(sql)
            elif style == "script":
                connection.execute(f"{insert(1)}; {insert(rows - 1)}")
            else:
                connection.execute(insert(rows), binary=style == "extended")
            attempt.answer = "done"
            self.progress.set()
        except psycopg.Error as error:
            attempt.answer, attempt.error = "refused" if error.sqlstate in ("54000", "42501") else "", error
        with contextlib.suppress(psycopg.Error):
            connection.rollback()
            if token:
                connection.execute("RESET sqlgate.token")
        return attempt

    @contextlib.contextmanager
    def under_load(self):
        """Five writers, of whom one has had a commit by the start of the block."""
        stop = threading.Event()
        writers = [
            threading.Thread(target=self._keep_writing, args=(agent, self.gate.url(agent), self._seeds.random(), stop))
            for agent in ("free", "free", "free", "capped", "capped")
        ]
        self.progress.clear()
        for writer in writers:
            writer.start()
        try:
            assert self.progress.wait(60), self.gate.log
            yield
        finally:
            stop.set()
            for writer in writers:
                writer.join()

    def _keep_writing(self, agent, url, seed, stop):
        chance = random.Random(seed)
        while not stop.is_set():
            with contextlib.suppress(psycopg.Error), psycopg.connect(url, autocommit=True) as connection:
                while not (stop.is_set() or connection.closed):
                    over = chance.random() < 0.2
                    offers = over and agent == "free" and self.tokens and chance.random() < 0.7
                    self.write(
                        connection,
                        chance.randint(2, THRESHOLD) + over * THRESHOLD,
                        chance.choice(STYLES),
                        chance.choice(self.tokens[-2:]) if offers else "",
                    )
            stop.wait(0.02)

    def spent(self):
        return self.shop.value("SELECT count(*) FROM entries WHERE agent = 'capped'")

    def unsettled(self):
        return self.gate.ledger("--outcome", "unknown")

    def audit(self, *, server_crashed=False):
        """Call it once the gate has settled what it can. Returns counts for a report."""
        stored = {
            key: (rows, xid)
            for key, rows, xid in self.shop.rows(
                "SELECT key, count(*), min(xmin::text::bigint) FROM entries GROUP BY key"
            )
        }
        recorded = defaultdict(list)
        for row in self.gate.ledger():
            if found := _KEY.match(row["sql"]):
                recorded[int(found[1])].append(row)
        counts = Counter(transactions=len(self.attempts), committed=len(stored))
        for key, attempt in self.attempts.items():
            outcomes, case = {row["outcome"] for row in recorded[key]}, (key, attempt, recorded[key])
            counts[attempt.answer or "unanswered"] += 1
            counts["unanswered but committed"] += key in stored and not attempt.answer
            counts["over budget"] += "budget" in str(attempt.error)
            if attempt.answer:
                assert (key in stored) == (attempt.answer == "done"), case
                assert outcomes or "rule token.spent" in str(attempt.error), case
            if "unknown" in outcomes:
                assert server_crashed, case
                assert not attempt.answer, case
                counts["unknown"] += 1
            else:
                assert outcomes == {"committed"} if key in stored else "committed" not in outcomes, case
            if key in stored:
                rows, xid = stored[key]
                assert rows == attempt.rows, case
                assert rows <= THRESHOLD or attempt.token, case
                for row in recorded[key]:
                    assert (list(row["delta"].values()), row["xid"]) == ([{"insert": rows}], xid), case
        uses = Counter(self.attempts[key].token for key, (rows, _) in stored.items() if rows > THRESHOLD)
        assert set(uses.values()) <= {1}, uses
        self.gate.output("ledger", "verify")
        offers = sum(bool(attempt.token) for attempt in self.attempts.values())
        return counts + Counter({"tokens spent": len(uses), "tokens offered": offers})
