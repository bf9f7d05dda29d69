"""A judged statement, the stamp of what its verdict depends on, and the permit to run it."""

import dataclasses
from collections.abc import Mapping
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from sqlgate.admission.claim_slots import filled, position_with_slots
from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.risk import Risk
from sqlgate.admission.verdict import Admission, Effects, Limit
from sqlgate.errors import Refusal
from sqlgate.policy.claims import NO_CLAIMS, Claims
from sqlgate.sql.plannable import prepared_query


class Stamp(Struct, frozen=True, eq=False, gc=False):
    """All that gives text its meaning. A session makes a new one whenever any of it changes."""

    judge: Judge
    """The policy as the credential narrows it, the catalog and the search path."""
    codec: str = "utf-8"
    """The client encoding."""
    settings: tuple[tuple[str, str], ...] = ()
    """Under review or row filters: those that change what text means, where they are not the server's own."""
    claims: Claims = NO_CLAIMS
    """The credential's. No verdict depends on them: they fill its slots."""
    shared: Permissions | None = None
    """If the catalog is the session's own: those under the shared one at the time."""

    def to_utf8(self, text: bytes, errors: str = "strict") -> bytes:
        if self.codec == "utf-8" or text.isascii():
            return text
        try:
            return text.decode(self.codec, errors).encode()
        except UnicodeDecodeError:
            raise Refusal("syntax", "invalid byte sequence for the client encoding", sqlstate="22021") from None

    def encode(self, sql: bytes) -> bytes:
        if self.codec == "utf-8" or sql.isascii():
            return sql
        try:
            return sql.decode().encode(self.codec)
        except UnicodeError:
            message = "the statement needs a character that the client encoding lacks"
            raise Refusal("syntax", message, "Use UTF8.", "22P05") from None


class Statement(Struct, frozen=True, eq=False, gc=False):
    """Judged text: a Query's, a prepared statement's or, with `bound`, a portal's."""

    sql: bytes  # UTF-8
    admission: Admission
    stamp: Stamp
    admitted: float = 0.0
    """Seconds that the verdict took."""
    types: bytes = b""
    """The parameter types that Parse declared."""
    bound: bytes = b""
    """A Bind message after its two names."""
    described_types: bytes = b""
    """The parameter types as the server took them, if the agent asked."""
    is_stored: bool = False
    """It stands for the query that a PREPARE or a DECLARE stored, not for that command."""
    offset: int = 0
    """Characters before it in the agent's text, for error positions."""
    earlier_settings: int = 0
    """A digest of the other settings that it has been under. The server reads constants and parameters only once."""

    @property
    def weight(self) -> int:
        """The bytes of the agent's that it keeps in memory."""
        return len(self.sql) + len(self.types) + len(self.bound)

    def sent(self) -> bytes:
        """The text for the server, with its names pinned and its guards in place."""
        rewrite, stamp = self.admission.rewrite, self.stamp
        if rewrite is None:
            return self.sql
        text = rewrite.apply(self.sql)
        return filled(text, stamp.claims, stamp.judge.catalog) if rewrite.has_slots else text

    def original_position(self, position: int) -> int:
        """Where a byte offset in the text for the server lies in the agent's."""
        rewrite, stamp = self.admission.rewrite, self.stamp
        if rewrite and rewrite.has_slots:
            position = position_with_slots(rewrite.apply(self.sql), stamp.claims, stamp.judge.catalog, position)
        return rewrite.original_position(self.sql, position) if rewrite else position

    def encoded(self) -> bytes:
        """The same, in the client's encoding."""
        rewrite, stamp = self.admission.rewrite, self.stamp
        sent = self.sql if rewrite is None else self.sent() if rewrite.has_slots else rewrite.apply(self.sql)
        return sent if stamp.codec == "utf-8" else stamp.encode(sent)

    def query(self) -> bytes:
        """The text for the server, without the PREPARE that stored it."""
        return prepared_query(self.sent()) if self.is_stored else self.sent()

    def stored(self) -> "Statement":
        return Statement(self.sql, self.admission.stored_query(), self.stamp, is_stored=True)

    def as_maintenance(self) -> "Statement":
        """With the real text for the server, where it otherwise gets a stand-in."""
        migration = self.admission.effects.migration
        return replace(
            self, admission=dataclasses.replace(self.admission, rewrite=migration and migration.outside_transaction)
        )

    def with_verdict_of(self, fresh: "Statement") -> "Statement":
        """`fresh` is the same text, judged again."""
        admission = fresh.admission.stored_query() if self.is_stored else fresh.admission
        earlier = self.earlier_settings
        if fresh.stamp.settings != self.stamp.settings:
            earlier = int.from_bytes(sha256(repr((earlier, self.stamp.settings)).encode()).digest())
        return replace(self, admission=admission, stamp=fresh.stamp, earlier_settings=earlier)


def unknown_cursor(stamp: Stamp) -> Statement:
    """What stands for a cursor that a function opened, whose text the gate never saw."""
    return Statement(b"", stamp.judge.unknown_cursor(), stamp)


class Permit(Struct, frozen=True, eq=False, gc=False):
    """Leave to run a statement now, while its stamp is current. Only `authorize` makes one."""

    statement: Statement
    effects: Effects
    """With those of what it names."""
    risk: Risk
    issued: float
    named: Statement | None
    """The prepared statement of an EXECUTE, or the cursor of a FETCH."""
    charges: Mapping[Limit, int] | None
    """What running it takes of the agent's rate and its guesses."""
