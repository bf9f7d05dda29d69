"""Counts the values that a statement tests against `searchable` columns. Each is a guess, whether or not it matches."""

from collections.abc import Mapping
from math import prod
from typing import Final

from sqlgate.admission.verdict import UNLIMITED, Guesses, Limit
from sqlgate.errors import OVER_LIMIT, Refusal
from sqlgate.policy.model import GUESSES, Agent
from sqlgate.wire import messages

_BINARY: Final = b"\0\0\0"  # the start of its number of dimensions; no text holds a zero byte
_MAX_DIMENSIONS: Final = 6


def values_in_array(array: bytes) -> int:
    """At the most, in text or binary format and whatever type it was declared to have."""
    if array.startswith(_BINARY) and len(array) > len(_BINARY):
        starts = range(12, 12 + 8 * min(array[3], _MAX_DIMENSIONS), 8)
        return prod(int.from_bytes(array[start : start + 4]) for start in starts)
    # The elements of an int2vector or an oidvector have only spaces between them.
    return array.count(b",") + (1 if array.lstrip().startswith(b"{") else len(array.split()))


def guess_usage(guesses: Guesses, bound: bytes, agent: Agent) -> Mapping[Limit, int]:
    """What one run takes of the budget. Raises if it is over the threshold."""
    parameters = messages.parameters(bound)[0] if bound and guesses.arrays else []
    arrays = (array for number in guesses.arrays for array in parameters[number - 1 : number] if array)
    count = guesses.values + sum(map(values_in_array, arrays))
    if (most := agent.thresholds.guesses) is not None and count > most:
        message = f"the statement tests {count} values against {guesses}, over the threshold of {most}"
        raise Refusal(f"threshold.{GUESSES}", message, "Look up only the values that you were given.", OVER_LIMIT)
    return {Limit(GUESSES, UNLIMITED if agent.budgets.guesses is None else agent.budgets.guesses): count}
