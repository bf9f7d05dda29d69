"""Where a chain's clock went back. A search by time relies on their order, so it must look past those places.

The list only widens a search, and so needs no signature.
"""

import re
from contextlib import suppress
from typing import Final, NamedTuple

from sqlgate.ledger.layout import Layout

_LINE: Final = re.compile(rb"(\d{1,19}) (\d{1,19}) (\d{1,19})\n")
_SLACK: Final = 1_000_000  # microseconds, for the records between the two checkpoints that showed the step


class ClockStep(NamedTuple):
    seq: int
    """Of the last checkpoint before it."""
    latest_before: int
    earliest_after: int


def note(layout: Layout, chain: str, seq: int, was: int, now: int) -> None:
    path = layout.clock_steps(chain)
    with suppress(OSError):  # a commit must not fail for it
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with path.open("ab") as file:
            file.write(b"%d %d %d\n" % (seq, was, now))


def read(layout: Layout, chain: str) -> list[ClockStep]:
    with suppress(FileNotFoundError):
        found = _LINE.findall(layout.clock_steps(chain).read_bytes())
        return [ClockStep(int(seq), int(was) + _SLACK, int(now) - _SLACK) for seq, was, now in found]
    return []
