"""What differs between two catalogs."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from sqlgate.catalog.model import Catalog

Action = Literal["created", "dropped", "altered", "rewritten", "permissions changed"]


class Difference(NamedTuple):
    subject: int | str  # a relation's OID, or the name of any other object
    action: Action
    text: str


def differences(before: Catalog, after: Catalog) -> list[Difference]:
    return [*_relations(before, after), *_other_objects(before, after)]


def _relations(before: Catalog, after: Catalog) -> Iterator[Difference]:
    # The digests leave OIDs out, so a default that now calls another function shows only in its xmin.
    stamps: Counter[int] = Counter()
    for catalog, sign in ((before, 1), (after, -1)):
        for oid, _, _, stamp in catalog.defined.parts:
            stamps[oid] += sign * stamp
    for oid in sorted(before.parts.keys() | after.parts.keys()):
        old, new = before.parts.get(oid), after.parts.get(oid)
        if old is None or new is None:
            action: Action = "created" if old is None else "dropped"
            yield Difference(oid, action, f"{(old or new or {})['name']} {action}")
            continue
        if old != new or stamps[oid]:
            yield Difference(oid, "altered", f"{old['name']} altered: {_describe(old, new)}")
        if before.relations[oid].filenode != after.relations[oid].filenode:
            yield Difference(oid, "rewritten", f"{old['name']} emptied or rewritten")
        if before.grants(before.relations[oid]) != after.grants(after.relations[oid]):
            yield Difference(oid, "permissions changed", f"permissions of {old['name']} changed")


def _describe(old: dict[str, str], new: dict[str, str]) -> str:
    said = [f"renamed to {new['name']}"] if old["name"] != new["name"] else []
    for part in sorted((old.keys() | new.keys()) - {"name"}):
        if old.get(part) != new.get(part):
            said.append(f"{part} {'added' if part not in old else 'dropped' if part not in new else 'changed'}")
    return ", ".join(said) or "redefined"


def _other_objects(before: Catalog, after: Catalog) -> Iterator[Difference]:
    old, new = ({name: rest for name, *rest in catalog.defined.objects} for catalog in (before, after))
    for name in sorted(old.keys() | new.keys()):
        action: Action
        if name not in old or name not in new:
            action = "created" if name in new else "dropped"
        elif old[name] != new[name]:
            action = "altered" if old[name][0] != new[name][0] else "permissions changed"
        else:
            continue
        yield Difference(name, action, f"{name} {action}")
