"""What differs between two catalogs."""

from collections.abc import Container, Iterator
from typing import Literal, NamedTuple

from sqlgate.catalog.document import Entry, Object
from sqlgate.catalog.model import Catalog

Action = Literal["created", "dropped", "altered", "rewritten", "permissions changed"]


class Difference(NamedTuple):
    subject: int | str  # a relation's OID, or the name of any other object
    action: Action
    text: str


def differences(before: Catalog, after: Catalog, among: Container[int] | None = None) -> list[Difference]:
    """`among` leaves out all other relations."""
    owners = before.differs_at(after)
    wanted = owners if among is None else [oid for oid in owners if oid in among]
    relations = (each for oid in wanted for each in _relation(oid, before.entry(oid), after.entry(oid)))
    return [*relations, *_other_objects(objects_of(before, owners), objects_of(after, owners))]


def objects_of(catalog: Catalog, owners: list[int]) -> dict[str, Object]:
    return {each[0]: each for oid in owners for each in catalog.entry(oid).objects}


def _relation(oid: int, before: Entry, after: Entry) -> Iterator[Difference]:
    old, new = before.lasting, after.lasting
    if not (old and new):
        action: Action = "created" if new else "dropped"
        yield from (Difference(oid, action, f"{each.full_name} {action}") for each in (old, new) if each)
        return
    # The digests leave OIDs out, so a default that now calls another function shows only in its xmin.
    was, now = before.definitions(old), after.definitions(new)
    if was != now or before.parts != after.parts:
        yield Difference(oid, "altered", f"{old.full_name} altered: {_describe(was, now)}")
    if old.filenode != new.filenode:
        yield Difference(oid, "rewritten", f"{old.full_name} emptied or rewritten")
    if before.grants(old) != after.grants(new):
        yield Difference(oid, "permissions changed", f"permissions of {old.full_name} changed")


def _describe(old: dict[str, str], new: dict[str, str]) -> str:
    said = [f"renamed to {new['name']}"] if old["name"] != new["name"] else []
    for part in sorted((old.keys() | new.keys()) - {"name"}):
        if old.get(part) != new.get(part):
            said.append(f"{part} {'added' if part not in old else 'dropped' if part not in new else 'changed'}")
    return ", ".join(said) or "redefined"


def _other_objects(old: dict[str, Object], new: dict[str, Object]) -> Iterator[Difference]:
    for name in sorted(old.keys() | new.keys()):
        action: Action
        if name not in old or name not in new:
            action = "created" if name in new else "dropped"
        elif old[name][:3] != new[name][:3]:
            action = "altered" if old[name][1] != new[name][1] else "permissions changed"
        else:
            continue
        yield Difference(name, action, f"{name} {action}")
