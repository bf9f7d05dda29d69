"""The agent's prepared statements and portals. SQL and the protocol share both namespaces.

Believing in one that the server lacks is harmless: the server says so. Two names for the same one
would let a statement run under another's verdict, so names are kept exactly as the server keeps them.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

from sqlgate.errors import Refusal
from sqlgate.policy.admission import RESERVED_PREFIX
from sqlgate.policy.judge import reserved_name
from sqlgate.proxy.context import Context
from sqlgate.proxy.statement import Statement

MOST_NAMES: Final = 10_000
_SIGNIFICANT_BYTES: Final = 63
_RESERVED: Final = RESERVED_PREFIX.encode()

Namespace = dict[bytes, Statement]


class Names:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.statements: Namespace = {}
        self.portals: Namespace = {}

    def key(self, name: bytes) -> bytes:
        """For a name in a protocol message."""
        if name.startswith(_RESERVED):
            raise reserved_name(name.decode(errors="replace"))
        if not (name.isascii() or self._context.has_plain_names):
            raise Refusal(
                "name", "a statement's or portal's name must be ASCII in this encoding", sqlstate="0A000"
            )
        return name[:_SIGNIFICANT_BYTES]

    def statement(self, key: bytes) -> Statement:
        if found := self.statements.get(key):
            return found
        name = f'prepared statement "{key.decode(errors="replace")}"' if key else "unnamed prepared statement"
        raise Refusal("name.unknown", f"{name} does not exist", sqlstate="26000")

    def forget_unnamed(self) -> None:
        """A Query takes the place of both."""
        self.statements.pop(b"", None)
        self.portals.pop(b"", None)

    def end_transaction(self) -> None:
        if self.portals:
            self.portals = {key: p for key, p in self.portals.items() if "hold" in p.admission.options}


def check_room(namespace: Namespace) -> None:
    if len(namespace) >= MOST_NAMES:
        message = f"a connection may hold {MOST_NAMES} prepared statements and as many portals"
        raise Refusal("limit.names", message, "Close some.", "54000")


def assign(namespace: Namespace, key: bytes, statement: Statement | None) -> Callable[[], object]:
    """Sets or removes a name, and returns what undoes that."""
    previous = namespace.pop(key, None)
    if statement:
        namespace[key] = statement
    return partial(namespace.__setitem__, key, previous) if previous else partial(namespace.pop, key, None)
