"""How the ledger holds a catalog: a small one whole, and a large one as a packed copy and then by difference."""

from functools import lru_cache
from typing import Any, Final, NamedTuple

import msgspec
from isal import isal_zlib

from sqlgate.catalog.document import NO_ENTRY, Document, rows_of
from sqlgate.catalog.model import Catalog
from sqlgate.catalog.refresh import typed_fields
from sqlgate.ledger.records import BY_DIFFERENCE

MAX_WHOLE: Final = 400
"""Relations, types and functions. A small database's ledger stays one that every release can read."""
_REPACK_AFTER: Final = 2000  # changed objects


class Content(NamedTuple):
    fields: dict[str, Any]
    version: int = 0
    """Of its record, if that is not the first."""


def is_large(catalog: Catalog) -> bool:
    return len(catalog.entries) > MAX_WHOLE


def own_content(shared: Catalog, own: Catalog) -> Content:
    if is_large(shared):
        return Content({"difference": _difference(shared, own)}, BY_DIFFERENCE)
    return Content({"defined": own.defined.for_judging()})


class SharedContents:
    """For one chain's `schema` events, or for another process that needs one catalog after another."""

    def __init__(self) -> None:
        self._packed: tuple[Catalog, bytes] | None = None

    def whole(self, catalog: Catalog) -> Content:
        if not is_large(catalog):
            return Content({"defined": catalog.defined.for_judging(), "built_in": catalog.built_in})
        # Each segment needs a copy, and a busy gate begins one every few seconds.
        if self._packed is None or _is_far(self._packed[0], catalog):
            documents = {"defined": catalog.defined.for_judging(), "built_in": catalog.built_in}
            self._packed = catalog, isal_zlib.compress(msgspec.json.encode(documents))
        old, packed = self._packed
        return Content({"packed": packed, "difference": _difference(old, catalog)}, BY_DIFFERENCE)

    def after(self, recorded: Catalog, record: int, catalog: Catalog) -> Content:
        if is_large(catalog):
            return Content({"after": record, "difference": _difference(recorded, catalog)}, BY_DIFFERENCE)
        return Content({"defined": catalog.defined.for_judging()})


def _is_far(old: Catalog, new: Catalog) -> bool:
    return old.built_in is not new.built_in or len(old.differs_at(new)) > _REPACK_AFTER


def _difference(before: Catalog, after: Catalog) -> dict[str, Any]:
    owners = before.differs_at(after)
    rows = Document(**rows_of({oid: after.entry(oid) for oid in owners})).for_judging()
    rest = {field: value for field, value in after.defined.rest.items() if value != getattr(before.defined, field)}
    # A field of its own, since an older reader fails on a name in `rest` that it does not know.
    old, new = before.defined.views, rest.pop("views", before.defined.views)
    views = {oid: new.get(oid, "") for oid in sorted({*old, *new}) if old.get(oid) != new.get(oid)}
    return {"owners": owners, "rows": rows, "rest": rest} | ({"views": views} if views else {})


def catalog_in(content: dict[str, Any], shared: Catalog | None) -> Catalog | None:
    """`shared` is the catalog of the latest `schema` event. None if that is needed, and was pruned."""
    if "packed" in content:
        shared = _unpacked(msgspec.convert(content["packed"], bytes))
    elif "built_in" in content:
        shared = Catalog(*(_document(content[key]) for key in ("built_in", "defined")))
    elif shared and "defined" in content:
        shared = Catalog(shared.built_in, _document(content["defined"]))
    if not (shared and (difference := content.get("difference"))):
        return shared
    entries = dict.fromkeys(difference["owners"], NO_ENTRY) | _document(difference["rows"]).entries()
    views = shared.defined.views | {int(oid): text for oid, text in difference.get("views", {}).items()}
    rest = typed_fields(difference["rest"]) | {"views": {oid: text for oid, text in views.items() if text}}
    return shared.changed(entries, rest)


def _document(fields: object) -> Document:
    return msgspec.convert(fields, Document, str_keys=True)


@lru_cache(maxsize=2)
def _unpacked(packed: bytes) -> Catalog:
    return Catalog(**msgspec.json.decode(isal_zlib.decompress(packed), type=dict[str, Document]))
