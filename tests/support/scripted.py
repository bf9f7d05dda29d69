"""A session with no socket: a host in memory, and a stand-in server that answers from a script."""

import re
from pathlib import Path
from types import SimpleNamespace

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.integrity.budgets import Accounts
from sqlgate.ledger.records import Durable
from sqlgate.policy import file
from sqlgate.policy.scope import Principal
from sqlgate.session import commands
from sqlgate.session.session import Session
from sqlgate.trust.agent_grants import AgentGrants
from sqlgate.trust.history import AgentHistory
from sqlgate.wire import messages
from support import raw

SETTINGS = {
    "client_encoding": "UTF8",
    "search_path": "public",
    "role": "none",
    "statement_timeout": "30s",
    "lock_timeout": "10s",
    "idle_in_transaction_session_timeout": "1min",
    "default_transaction_read_only": "on",
    "standard_conforming_strings": "on",
    "track_counts": "on",
    "sqlgate.dry_run": "off",
}
CANCELLED = raw.message("E", b"SERROR\0VERROR\0C57014\0Mcanceled\0\0")


def split(stream):
    while stream:
        size = messages.HEADER.unpack_from(stream)[1] + 1
        yield raw.Reply(chr(stream[0]), stream[5:size])
        stream = stream[size:]


class MemoryHost:
    shadow, chain, server_started = None, "test", ""

    def __init__(self, policy, catalog, store):
        self.catalog, self.ledger, self.records, self.epoch, self._store = catalog, self, [], 0, store
        self.catalog_doubt = 0.0
        self.load(policy)

    def load(self, text):
        self.policy = SimpleNamespace(policy=file.rules(text.encode(), Path("sqlgate.toml")), digest="policy")
        self.epoch, self._judges = self.epoch + 1, {}

    def append(self, record, details=None, at=0):
        self.records.append(record)
        record.seq = len(self.records)
        return record.seq

    def keep_rows(self, content, now, keep, gaps):
        return None

    def agent(self, principal):
        return self.policy.policy.agents[principal.agent]

    def judge(self, principal, path):
        return self._judges.setdefault(path, Judge(Permissions(self.agent(principal), self.catalog), path))

    def accounts(self, name, share=""):
        return Accounts(self._store, name, self.agent(Principal(name)))

    def history(self, name):
        return AgentHistory(self._store, name)

    def grants(self, name):
        return AgentGrants(self._store, name, print)

    def exposure(self, connection):
        return SimpleNamespace(is_exposed=False)

    def _nothing(self, *_):
        return 0

    catalog_check_is_due = measures_by_scan = refused = refusal_delay = shorten_refusal = _nothing


class Script:
    """`ran` lists, in order, each statement that the server ran and each command that the session gave."""

    def __init__(self, host):
        self.host, self.ran, self.settings, self.counters = host, [], dict(SETTINGS), ""
        self.on_command = lambda command: None
        self.cancels = []
        """The starts of statements on which a cancel will land, in turn."""
        self._statements, self._portals, self._status, self._is_skipping = {}, {}, b"I", False
        self.session = Session(host, Principal("a"), "c", {}, lambda: 0.0)
        self._play(self.session.advance())
        self.ran.clear()

    def send(self, *parts):
        return self._play(self.session.agent_sent(b"".join(parts)))

    def _play(self, outcome):
        while True:
            if isinstance(outcome, commands.Command):
                self.ran.append(type(outcome).__name__)
                results = {"SyncLedger": Durable(len(self.host.records)), "RefreshCatalog": self.host.catalog}
                outcome = self.session.command_done(self.on_command(outcome) or results.get(self.ran[-1]))
            elif requests := self.session.take_for_server():
                outcome = self.session.server_sent(b"".join(map(self._answer, split(requests))))
            else:
                return list(split(self.session.take_for_agent()))

    def _answer(self, request):
        kind, (first, second, *_) = request.kind, (request.body + b"\0").split(b"\0")
        self._is_skipping &= kind != "S"
        if self._is_skipping:
            return b""
        if kind == "E" and self.cancels and self._portals[first].decode().startswith(self.cancels[0]):
            del self.cancels[0]
            self._status, self._is_skipping = b"I" if self._status == b"I" else b"E", True
            return CANCELLED
        if kind == "P":
            self._statements[first] = second
        elif kind == "B":
            self._portals[first] = self._statements[second]
        elif kind in "EQ":
            return self._run((self._portals[first] if kind == "E" else first).decode()) + self._ready() * (kind == "Q")
        elif kind in "SH":
            return self._ready() * (kind == "S")
        return raw.message({"P": "1", "B": "2", "C": "3", "D": "n"}[kind])

    def _ready(self):
        return messages.ready(self._status)

    def _run(self, sql):
        verb, value = sql.split()[0], None
        if verb == "SHOW":
            value = self.settings.get(sql.split()[1], "")
        elif "pg_stat_get_xact" in sql:
            value = f"{{{self.counters}}};7;1.5;read committed;{self.settings['search_path']}"
        elif change := re.fullmatch(r"SET (search_path|sqlgate.dry_run) = (.*)", sql):
            self.settings[change[1]] = change[2]
        self._status = {"BEGIN": b"T", "COMMIT": b"I", "ROLLBACK": b"I"}.get(verb, self._status)
        self._status = b"T" if sql.endswith("AND CHAIN") else self._status
        if verb != "SHOW":
            self.ran.append("measure" if value else sql)
        row = b"" if value is None else messages.data_row([value.encode()])
        return row + raw.message("C", f"{verb} 1\0".encode())
