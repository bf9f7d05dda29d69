"""Judges a constant or a parameter by whether it is what a mask or the scanner shows in place of a value."""

import re
from collections.abc import Iterator
from typing import Final

from sqlgate.admission.privacy.guard import Guard
from sqlgate.admission.privacy.stored_masks import WITH_TEXT_HASH
from sqlgate.admission.verdict import ValueCheck
from sqlgate.catalog.model import Catalog
from sqlgate.errors import Refusal
from sqlgate.policy.scan import Scan
from sqlgate.scanning.markers import MARKERS, WITHHELD
from sqlgate.sql.constants import Constants
from sqlgate.sql.origins import Given

_HEX: Final = rb"[0-9a-f]{32}"
_NEGATIVE: Final = rb"-\d+|[\x80-\xff](?:.|.{3}|.{7})"
# In text and in binary format. Hashes of integers are negative, and those of UUIDs have the unused version f.
_HASHES: Final = {
    "text hash": re.compile(_HEX),
    "bytea hash": re.compile(_HEX + rb"|\\x(?:3\d|6[1-6]){32}"),
    "uuid hash": re.compile(rb"(?is)[0-9a-f]{8}-?[0-9a-f]{4}-?f[0-9a-f-]{19,21}|.{6}[\xf0-\xff].{9}"),
    "int4 hash": re.compile(_NEGATIVE, re.DOTALL),
    "int8 hash": re.compile(_NEGATIVE, re.DOTALL),
}
_WITH_TEXT_HASH: Final = re.compile(WITH_TEXT_HASH.encode(), re.IGNORECASE).search
_ONE_DIMENSION: Final = b"\0\0\0\1"
_ARRAY_HEADER: Final = 20


def scan_markers(scan: Scan) -> tuple[bytes, ...]:
    return MARKERS if scan.redact else (WITHHELD,) if scan.injection == "withhold" else ()


def has_marker(text: bytes, markers: tuple[bytes, ...] = MARKERS) -> bool:
    return any(marker in text for marker in markers)


def shown_as(guard: Guard, column: str, catalog: Catalog) -> str:
    """`null`, `redact`, `partial`, or a kind of hash. Only hashes of one kind can be compared."""
    if (mask := guard.kinds[column]) != "hash":
        return "null" if guard.masks[column].startswith("NULL") else "redact" if mask == "searchable" else mask
    kind = next(catalog.base_type(each.type) for each in guard.relation.columns if each.name == column)
    return f"{'text' if kind.category == 'S' else kind.name} hash"


def judge_value(check: ValueCheck, value: bytes | None) -> None:
    if check.action == "compare":
        if not all(each is None or _HASHES[check.shown].fullmatch(each) for each in _elements(value)):
            hint = "If you have only the clear value, ask the user for the row's id, or the owner to lift the mask."
            message = f"{check.column} is hashed, so it never equals a value in clear text"
            raise Refusal("mask", f"{message}: compare it with a hash that you have read, or use another column", hint)
    elif (value and has_marker(value)) or _is_mask(check, value):
        raise written_back(check.column)


def _is_mask(check: ValueCheck, value: bytes | None) -> bool:
    if check.shown == "null":
        return check.action == "update" and (value is None or (value[:1] in b"{\0" and None in _elements(value)))
    if check.shown == "partial":
        return value is not None and b"****" in value
    if check.shown == "text hash":
        return value is not None and _WITH_TEXT_HASH(value) is not None
    if check.shown in _HASHES:
        return any(each and _HASHES[check.shown].fullmatch(each) for each in _elements(value))
    return False


def written_back(column: str) -> Refusal:
    message = f"the value for {column} is a mask or redacted text, which would be stored in place of the real one"
    hint = "Write only what you changed. To add to redacted text, do it in SQL: SET body = body || '...'."
    return Refusal("mask", f"{message}: leave that column out", hint)


def _elements(value: bytes | None) -> Iterator[bytes | None]:
    """Of an array in text or binary format; or else the value itself."""
    if value and value.startswith(b"{") and value.endswith(b"}") and value.isascii():
        for each in filter(None, (part.strip() for part in value[1:-1].split(b","))):
            yield None if each.upper() == b"NULL" else each.strip(b'"').replace(b"\\\\", b"\\")
    elif value and value.startswith(_ONE_DIMENSION) and len(value) >= _ARRAY_HEADER:
        at = _ARRAY_HEADER
        while at < len(value):
            size, at = int.from_bytes(value[at : at + 4], signed=True), at + 4
            yield None if size < 0 else value[at : at + size]
            at += max(size, 0)
    elif not (value and len(value) == _ARRAY_HEADER - 8 and value.startswith(bytes(8))):  # an empty array
        yield value


class ValueChecks:
    """Judges constants at once, and keeps parameters for Bind."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self.parameters: set[tuple[int, ValueCheck]] = set()

    def add(self, given: Given, check: ValueCheck) -> None:
        if "ParamRef" in given.node:
            self.parameters.add((given.node["ParamRef"].get("number", 0), check))
        else:
            text = self._constants.text(given.node)
            judge_value(check, None if text is None else text.encode())
