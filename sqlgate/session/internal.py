"""The gate's own statements, as bytes.

They are named extended-protocol messages, because a simple Query would destroy the agent's unnamed
statement. Their results are binary.
"""

from collections.abc import Sequence
from hashlib import sha256
from typing import Final

from sqlgate.admission.verdict import RESERVED_PREFIX
from sqlgate.wire import messages

ONCE: Final = RESERVED_PREFIX.encode() + b"once"
"""The name of any that is not kept."""


def run(name: bytes, parameters: bytes = b"") -> bytes:
    """A portal for each statement: one that failed stays until its transaction ends."""
    return _bind_and_execute(name, parameters) + messages.close(messages.PORTAL, name)


def _bind_and_execute(name: bytes, parameters: bytes = b"") -> bytes:
    return messages.bind(name, name, (parameters or bytes(4)) + b"\0\1\0\1") + messages.execute(name)


def parameters_of(values: Sequence[bytes]) -> bytes:
    """No formats, how many there are, and each."""
    return len(values).to_bytes(4) + b"".join(messages.INT32.pack(len(value)) + value for value in values)


class InternalStatement:
    """One that is prepared on first use."""

    def __init__(self, sql: str, values: Sequence[bytes] = ()) -> None:
        self.name = (RESERVED_PREFIX + sha256(sql.encode()).hexdigest()[:16]).encode()
        self.parse = messages.parse(self.name, sql.encode())
        self.run = run(self.name, parameters_of(values))
        self.run_as_ending = _bind_and_execute(self.name)
        """The end of the transaction closes the portal."""
