"""The one walk through the owner's code. It goes by words, so it finds all that a body may use, and often more."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

_Step = TypeVar("_Step")


def walk(
    starts: Iterable[_Step],
    leads_to: Callable[[_Step], Iterable[_Step]],
    key: Callable[[_Step], Hashable] | None = None,
) -> Iterator[_Step]:
    """Each step once, before it is followed, so that a caller can stop early. Calls may go round, or very deep."""
    todo, seen = list(starts), set[Hashable]()
    while todo:
        step = todo.pop()
        if (identity := key(step) if key else step) not in seen:
            seen.add(identity)
            yield step
            todo += leads_to(step)
