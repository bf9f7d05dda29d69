"""The ways in which handling a message stops early, other than by a refusal."""

from sqlgate.errors import Refusal


class Failed(Exception):
    """The agent has been sent an error. What remains of its request is dropped."""


class Outdated(Exception):
    """A verdict's stamp is no longer current. Nothing was sent under it, and the message is judged again."""


class Goodbye(Exception):
    """The agent has sent Terminate."""


class Fatal(Exception):
    """The session cannot go on."""

    def __init__(self, sqlstate: str, message: str) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


class BrokenInvariant(Exception):
    """The gate's own code asked for something that it must never do. The session ends."""


def in_failed_block(rule: str) -> Refusal:
    message = "current transaction is aborted, commands ignored until end of transaction block"
    return Refusal(rule, message, sqlstate="25P02")
