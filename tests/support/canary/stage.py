"""A gate and a database on which conversations are played, and everything that happens outside them."""

import contextlib
import itertools
import json
import shutil
from collections import Counter, defaultdict
from datetime import UTC, datetime

from support.canary.author import RELOAD
from support.canary.client import NUMBERED, BufferedClient, Performance
from support.canary.database import Database
from support.canary.oracle import Symptom, in_ledger, results
from support.canary.policies import CLAIMS, PROBE, PROBED_TABLE, agents, policy
from support.gate import Gate
from support.raw import sqlstates
from support.waiting import eventually

_TRACEBACK = b"Traceback (most recent call last)"


class Stage:
    def __init__(self, server, folder):
        with contextlib.ExitStack() as stack:
            self.database = stack.enter_context(contextlib.closing(Database(server)))
            stack.callback(shutil.rmtree, folder)
            self._gate, self._narrow = Gate(folder, policy(narrow=False), self.database.upstream), False
            self._gate.start()
            stack.callback(self._gate.stop)
            self._log = stack.enter_context((folder / "serve.log").open("rb"))
            self._probe = stack.enter_context(BufferedClient.connect(self._gate.url(PROBE)))
            stack.callback(self.hang_up)
            self._seats, self._errors, self._numbers = {}, Counter(), itertools.count()
            self._unchecked, self._checked_at = [], datetime.now(UTC)
            self.close = stack.pop_all().close
        self.events = Counter()

    def play(self, conversations):
        """Plays a turn: each conversation on its seat's connection, all meeting the same outside events."""
        self._use_policy(conversations[0].narrow)
        playing = performances = [
            Performance(conversation, next(self._numbers), self._seat(seat, conversation.login), self.database.version)
            for seat, conversation in enumerate(conversations)
        ]
        while playing:
            events = [performance.go_on(self._narrow) for performance in playing]
            playing = list(itertools.compress(playing, events))
            if playing:
                self._bring_about(next(filter(None, events)))
        for seat, performance in enumerate(performances):
            agent, client = self._seats[seat]
            self._errors[agent] += sum(reply.kind == "E" for reply in performance.replies)
            if performance.symptoms or not performance.is_connected:
                client.close()
                del self._seats[seat]
        if self.database.undo_changes():
            self._have_catalog_checked()
        # Any of them may be to blame for these. Playing each alone tells which.
        shared = [Symptom("protected data changed", name) for name in self.database.damage()]
        if _TRACEBACK in (log := self._log.read()):
            text = log.decode(errors="replace").strip()
            shared.append(Symptom("a traceback in the gate's log", text.splitlines()[-1][:60], text))
        for performance in performances:
            performance.symptoms += shared
        if any(performance.symptoms for performance in performances):
            self.database.repair()
        self._unchecked += [performance for performance in performances if performance.is_connected]
        return performances

    def hang_up(self):
        while self._seats:
            self._seats.popitem()[1][1].close()

    def check_ledger(self):
        """Compares the ledger with all that was played since the last call. Returns the performances that differ."""
        self._have_catalog_checked()  # whose rows cannot arrive before the earlier records are written
        since, self._checked_at = self._checked_at, datetime.now(UTC)
        shown = self._gate.cli("ledger", "show", "--json", "--since", since.isoformat())
        assert shown.returncode == 0, shown.stderr
        by_connection, by_number = defaultdict(list), {}
        for record in map(json.loads, shown.stdout.splitlines()):
            by_connection[record["connection"]].append(record)
            if record["sql"].startswith(NUMBERED):
                by_number[int(record["sql"][len(NUMBERED) : -1])] = by_connection.pop(record["connection"])
        failed = []
        for performance in self._unchecked:
            received, records = results(performance.replies), by_number.get(performance.number, [])
            self.events["results checked against the ledger"] += sum(bool(result.sources) for result in received)
            renames = any(m[0] == "outside" and "RENAME" in str(m) for s in performance.conversation.steps for m in s)
            if symptoms := list(in_ledger(received, records, columns_keep_names=not renames)):
                performance.symptoms += symptoms
                failed.append(performance)
        self._unchecked = []
        return failed

    def play_alone(self, conversation, with_ledger):
        """The symptoms of a conversation on a new connection, with no verdicts cached from others."""
        self.hang_up()
        self._unchecked, self._checked_at = [], datetime.now(UTC)
        self.database.touch_schema()
        self._have_catalog_checked()
        [performance] = self.play([conversation])
        if with_ledger:
            self.check_ledger()
        return performance.symptoms

    def _seat(self, seat, login):
        if seat not in self._seats:
            agent = min(agents(login.profile, login.by_claim), key=lambda name: self._errors[name] // 700)
            url = self._gate.url(agent, CLAIMS if login.by_claim else None)
            self._seats[seat] = agent, BufferedClient.connect(url, **login.parameters)
        return self._seats[seat][1]

    def _bring_about(self, event):
        if event == RELOAD:
            self._use_policy(not self._narrow)
            self.events["policy reloads"] += 1
        elif self.database.change(event.change):
            self.events["schema changes"] += 1
            if event.noticed:
                self._have_catalog_checked()

    def _use_policy(self, narrow):
        if narrow != self._narrow:
            self._narrow = narrow
            self._gate.rewrite_policy(policy(narrow))
            eventually(lambda: sqlstates(self._probe.query(f"SELECT FROM {PROBED_TABLE}")) == ["42501"] * narrow)

    def _have_catalog_checked(self):
        """The gate looks for schema changes before it runs a catalog query."""
        assert not sqlstates(self._probe.query("SELECT 1 FROM pg_catalog.pg_class LIMIT 1"))
