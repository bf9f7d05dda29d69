"""Mappings that are never changed, and that share their contents with the ones they were made from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Final, TypeVar

K = TypeVar("K")
V = TypeVar("V")
_ALWAYS_COPIED: Final = 256
_MAX_CHANGES: Final = 1024


class Overlay(Mapping[K, V]):
    """A dict, and a few changes to it. A change to None removes the key."""

    __slots__ = ("_size", "base", "changes")

    def __init__(self, base: Mapping[K, V], changes: Mapping[K, V | None]) -> None:
        self.base, self.changes = base, changes
        self._size = len(base) + sum((value is not None) - (key in base) for key, value in changes.items())

    def get(self, key: K, default: Any = None) -> Any:
        value = self.changes[key] if key in self.changes else self.base.get(key)
        return default if value is None else value

    def __getitem__(self, key: K) -> V:
        if (value := self.changes[key] if key in self.changes else self.base[key]) is None:
            raise KeyError(key)
        return value

    def __contains__(self, key: Any) -> bool:
        return self.changes[key] is not None if key in self.changes else key in self.base

    def __iter__(self) -> Iterator[K]:
        return iter(_merged(self.base, self.changes))

    def items(self) -> Any:
        return _merged(self.base, self.changes).items()

    def values(self) -> Any:
        return _merged(self.base, self.changes).values()

    def __len__(self) -> int:
        return self._size


def _merged(base: Mapping[K, V], changes: Mapping[K, V | None]) -> dict[K, V]:
    merged: dict[K, Any] = {**base, **changes}
    for key, value in changes.items():
        if value is None:
            del merged[key]
    return merged


def _layers(mapping: Mapping[K, V]) -> tuple[Mapping[K, V], Mapping[K, V | None]]:
    return (mapping.base, mapping.changes) if isinstance(mapping, Overlay) else (mapping, {})


def overlaid(mapping: Mapping[K, V], changes: Mapping[K, V | None]) -> Mapping[K, V]:
    if not changes:
        return mapping
    base, earlier = _layers(mapping)
    changes = {**earlier, **changes}
    is_worth_it = len(base) > _ALWAYS_COPIED and len(changes) <= _MAX_CHANGES
    return Overlay(base, changes) if is_worth_it else _merged(base, changes)


def regrouped(
    groups: Mapping[K, tuple[Any, ...]], removed: Iterable[tuple[K, Any]], added: Iterable[tuple[K, Any]]
) -> Mapping[K, tuple[Any, ...]]:
    """For a mapping from keys to sorted values, of which there is always at least one."""
    changed = defaultdict[K, list[Any]](list)
    for key, value in added:
        changed[key].append(value)
    gone = defaultdict[K, list[Any]](list)
    for key, value in removed:
        gone[key].append(value)
    for key in {*changed, *gone} if groups else ():
        kept = list(groups.get(key, ()))
        for value in gone.get(key, ()):
            kept.remove(value)
        changed[key] += kept
    return overlaid(groups, {key: tuple(sorted(values)) or None for key, values in changed.items()})


def differing(one: Mapping[K, V], other: Mapping[K, V]) -> set[K]:
    """The keys whose values differ."""
    (base, changes), (other_base, other_changes) = _layers(one), _layers(other)
    keys = {*changes, *other_changes}
    if base is not other_base:
        keys |= {key for key, value in base.items() if other_base.get(key) is not value} | (other_base.keys() - base)
    return {key for key in keys if one.get(key) != other.get(key)}


class LazyList(Sequence[V]):
    def __init__(self, make: Callable[[], list[V]]) -> None:
        self._make = make

    @cached_property
    def _items(self) -> list[V]:
        return self._make()

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[V]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)
