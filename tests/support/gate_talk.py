"""Running statements in either protocol, and telling whether the database changed."""

import contextlib

import pytest

from support import raw

DENIED, OVER_LIMIT = "42501", "54000"
both_protocols = pytest.mark.parametrize("protocol", ["simple", "extended"])
NO_BUDGETS = """{ insert = "unlimited", update = "unlimited", delete = "unlimited", \
select = "unlimited", bytes = "unlimited" }"""


def lines(text):
    """A table of cases, one a line."""
    return [line.strip() for line in text.strip().splitlines() if line.strip()]


def steps(case):
    """A case's statements. Each is sent on its own; a plain semicolon stays inside one message."""
    return case.split(" | ")


def send(client, sql, protocol="simple"):
    if protocol == "simple":
        return client.query(sql)
    return client.exchange(raw.parse(sql), raw.bind(), raw.describe("P"), raw.execute(), raw.SYNC)


def play(client, case, protocol="simple"):
    return [reply for sql in steps(case) for reply in send(client, sql, protocol)]


def errors(replies):
    return [(reply.fields["C"], reply.fields["M"]) for reply in replies if reply.kind == "E"]


def rows(replies):
    return [reply.values for reply in replies if reply.kind == "D"]


def leaks(replies):
    return [reply for reply in replies if b"CANARY" in reply.body]


def comparable(replies):
    """Errors by code alone: the gate words those about unknown names itself."""
    return [reply.fields["C"] if reply.kind in "EN" else reply for reply in replies]


def see_catalog(client):
    """A catalog query makes the gate catch up with what the owner has just changed."""
    assert not errors(client.query("SELECT FROM pg_class LIMIT 0"))


@contextlib.contextmanager
def borrowed(client):
    """A connection that many cases share, since logging in takes longer than most of them."""
    try:
        yield client
    finally:
        assert errors(play(client, "ROLLBACK | DISCARD ALL")) == []


class Tables:
    """Remembers every table's rows, to compare and restore them without touching the schema."""

    def __init__(self, admin):
        self._admin = admin
        admin.execute("SET session_replication_role = replica")
        self.names = [
            name
            for (name,) in admin.execute(
                "SELECT oid::regclass::text FROM pg_class"
                " WHERE relkind = 'r' AND relpersistence <> 't' AND oid >= 16384 ORDER BY 1"
            )
        ]
        self._original = self._contents()

    def _contents(self):
        columns = (f"ARRAY(SELECT t::text FROM ONLY {name} t ORDER BY 1)::text" for name in self.names)
        return dict(zip(self.names, self._admin.execute(f"SELECT {', '.join(columns)}").fetchone(), strict=True))

    def changed(self):
        return [name for name, now in self._contents().items() if now != self._original[name]]

    def restore(self):
        for name in self.changed():
            self._admin.execute(f"DELETE FROM ONLY {name}")
            self._admin.execute(f"INSERT INTO {name} SELECT * FROM unnest(%s::{name}[])", [self._original[name]])
