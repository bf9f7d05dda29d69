"""The fields of a line of COPY. The protocol does not say whether it is text or CSV: the line shows it."""

import re
from collections.abc import Callable
from typing import Final

# A comma before a space is taken for prose, in a text line of one column.
_CSV_FIELD: Final = re.compile(rb',("(?:[^"]|"")*+"|(?:[^",\t ][^",\t]*+)?)')
_UNESCAPED: Final = dict(zip(b"bfnrtv\\", b"\b\f\n\r\t\v\\", strict=True))
_ESCAPES: Final = {plain: b"\\%c" % letter for letter, plain in _UNESCAPED.items()}


def split(line: bytes) -> tuple[list[bytes], bytes]:
    """A line's fields, with their quotes and escapes, and the delimiter."""
    fields = _CSV_FIELD.findall(b"," + line)
    return (fields, b",") if b",".join(fields) == line else (line.split(b"\t"), b"\t")


def changed(field: bytes, delimiter: bytes, change: Callable[[bytes], bytes]) -> bytes:
    """The field after a change to the value that it spells."""
    if delimiter == b"\t":
        value = change(re.sub(rb"\\(.)", lambda found: b"%c" % _UNESCAPED.get(found[1][0], found[1][0]), field))
        return re.sub(rb"[\b-\r\\]", lambda found: _ESCAPES[found[0][0]], value)
    value = change(field[1:-1].replace(b'""', b'"') if field.startswith(b'"') else field)
    return b'"%b"' % value.replace(b'"', b'""') if re.search(rb'[",\r\n]', value) else value
