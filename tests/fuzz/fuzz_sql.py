"""Gate 1: text is refused or admitted, a rewrite is still one statement, and the cache changes no verdict."""

import dataclasses
import itertools
from pathlib import Path

from support.sql_mutations import STATEMENTS, mutated

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.policy import file
from sqlgate.sql import grammar
from sqlgate.sql.shape import VARYING

POLICY = b"""
upstream = "postgresql://shop@localhost/shop"
[agents.a]
functions = ["order_total"]
masks = { customers = { ssn = "partial", email = "hash", prefs = "deny" }, events = { kind = "null" } }
row_filters = { orders = "customer_id = 7", events_2026 = "id IN (SELECT id FROM tickets)" }
[agents.a.tables]
"*er*" = ["select", "insert", "update", "delete"]
"event*" = ["select", "insert", "update", "delete"]
"*tickets" = ["select", "update"]
scratch = ["select", "insert", "update", "delete", "truncate", "alter"]
"tmp_*" = ["create", "drop", "select"]
"""
CONSTANTS = [b"'secrets'", b"2", b"'%b''); --'", b"0", b"'search_path'", b"1.5", "'é'".encode(), b"1"]


class Target:
    """An input is SQL, for the shop's catalog."""

    def __init__(self, catalog):
        self._permissions = Permissions(file.parse(POLICY, Path("sqlgate.toml")).policy.agents["a"], catalog)
        self.seeds = [sql.encode() for sql in STATEMENTS]

    @staticmethod
    def mutate(data, random):
        return mutated(data.decode(errors="ignore"), random).encode()

    def check(self, data):
        sql = data.partition(b"\0")[0]  # a message's text ends there
        judge = Judge(self._permissions, "public")
        admission = judge.admit(sql)
        if admission.rewrite:
            assert len(grammar.parse(admission.rewrite.apply(sql))) == 1
        for start in (len(sql) % len(CONSTANTS), 1):
            other = with_other_constants(sql, start)
            if other != sql and (cached := judge.known(other)):
                fresh = Judge(self._permissions, "public").admit(other)
                # Text that does not parse is the server's to refuse.
                if not isinstance(fresh.refusal, grammar.Unparsable):
                    assert not fresh.refusal, f"{fresh.refusal.message}\n{other}"
                    assert verdict(cached, other) == verdict(fresh, other), f"differs\n{other}"


def with_other_constants(sql, start):
    constants = itertools.islice(itertools.cycle(CONSTANTS), start, None)
    comments = {b"/*": b"/* ' % */", b"--": b"-- ' /*"}
    return VARYING.sub(lambda cut: comments.get(cut[0][:2]) or next(constants), sql)


def verdict(admission, sql):
    sent = admission.rewrite.apply(sql) if admission.rewrite else sql
    return dataclasses.astuple(dataclasses.replace(admission, rewrite=None)), sent
