"""Withholds the elements of an array or a record in text format, so that the rest of it still loads."""

import re
from collections.abc import Callable
from typing import Final

from sqlgate.scanning.markers import WITHHELD

WITHHELD_JSON: Final = b'"%b"' % WITHHELD

# Postgres quotes every element that has a space or punctuation in it, so prose in brackets does not match.
_ELEMENT: Final = rb'"(?:[^"\\]|\\.|"")*+"|[^\s",\\(){}]++'
_ELEMENTS: Final = re.compile(_ELEMENT, re.DOTALL)
_LITERAL: Final = re.compile(rb"[{(]++(?:%b)?+(?:[,{})]++(?:%b)?+)++(?<=[})])" % (_ELEMENT, _ELEMENT), re.DOTALL)
_ESCAPED: Final = re.compile(rb'\\(.)|"(")', re.DOTALL)


def withheld(value: bytes, is_injected: Callable[[bytes], bool]) -> bytes:
    """What stands for an injected value of unknown type, going by how it is written."""

    def element(found: re.Match[bytes]) -> bytes:
        text = _ESCAPED.sub(rb"\1\2", found[0][1:-1]) if found[0].startswith(b'"') else found[0]
        if not is_injected(text):
            return found[0]
        return b'"%b"' % withheld(text, is_injected).replace(b"\\", b"\\\\").replace(b'"', b'\\"')

    if _LITERAL.fullmatch(value) and (changed := _ELEMENTS.sub(element, value)) != value:
        return changed
    return WITHHELD_JSON if value.startswith((b"{", b"[", b'"')) else WITHHELD
