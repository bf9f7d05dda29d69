"""How a session waits without doing any I/O itself.

A session is one coroutine that `Connection` resumes whenever bytes arrive from either side, or a
future that it named is done. No task and no trip round the event loop stand in between.
"""

import types
from asyncio import Future
from collections.abc import Generator
from typing import Any, Final, TypeVar

T = TypeVar("T")


@types.coroutine
def pause(future: "Future[Any] | None" = None) -> Generator["Future[Any] | None", None, None]:
    yield future


GIVE_WAY: Final[Any] = object()


async def give_way() -> None:
    """Resumes at once, after what is ready has been sent and other sessions have had their turn."""
    await pause(GIVE_WAY)


async def result_of(future: "Future[T]") -> T:
    while not future.done():
        await pause(future)
    return future.result()


class Failed(Exception):
    """The agent has been sent an error. What remains of its request is dropped."""


class Fatal(Exception):
    """The session cannot go on."""

    def __init__(self, sqlstate: str, message: str) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate
