"""Puts a credential's claims into the text for the server, so that the verdict on it can be shared by all credentials.

A verdict's text has a *slot*, a claim's name between two NULs, wherever the gate spliced in that claim's marker. No
client can send a NUL, so nothing of the agent's is ever taken for a slot. A slot is filled with one string constant.
"""

import re
from typing import Final

from sqlgate.admission.pins import in_ascii
from sqlgate.catalog.model import Catalog
from sqlgate.errors import Refusal
from sqlgate.policy.claims import MARK, NAME, Claims
from sqlgate.sql.grammar import quote_text
from sqlgate.sql.rewrite import Edit

_MARKER: Final = re.compile(rf"(?<!')'{MARK}({NAME.pattern})'(?!')")
_EDGE: Final = b"\0"


def with_slots(sql: bytes, edits: list[Edit]) -> list[Edit]:
    """The edits to an agent's text, with a slot for each marker."""
    if MARK.encode() in sql:  # an edit may repeat a piece of it
        raise Refusal("name", "the statement holds text that is reserved for sqlgate", "Leave it out.", "42939")
    return [
        edit._replace(pieces=[_slotted(piece) if isinstance(piece, str) else piece for piece in edit.pieces])
        for edit in edits
    ]


def filled(text: bytes, claims: Claims, catalog: Catalog) -> bytes:
    """For text with slots."""
    return b"".join(_parts(text, claims, catalog))


def filled_query(query: str, claims: Claims, catalog: Catalog) -> str:
    """For one of the gate's own, with markers and none of the agent's text."""
    return filled(_slotted(query).encode(), claims, catalog).decode()


def position_with_slots(text: bytes, claims: Claims, catalog: Catalog, position: int) -> int:
    """Where a byte offset in `filled(text)` lies in `text`."""
    start = 0
    for index, (own, part) in enumerate(zip(text.split(_EDGE), _parts(text, claims, catalog), strict=True)):
        if position < len(part):
            return start + (0 if index % 2 else position)
        position, start = position - len(part), start + len(own) + len(_EDGE)
    return len(text)


def _slotted(text: str) -> str:
    return _MARKER.sub(lambda marker: f"\0{marker[1]}\0", text) if MARK in text else text


def _parts(text: bytes, claims: Claims, catalog: Catalog) -> list[bytes]:
    parts = text.split(_EDGE)
    for index in range(1, len(parts), 2):
        value = claims.required(parts[index].decode())
        parts[index] = b" " + in_ascii(quote_text(value), catalog).encode()
    return parts
