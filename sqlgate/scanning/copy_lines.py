"""The fields of a line of COPY. The protocol does not say whether it is text or CSV: the line shows it."""

import re
from typing import Final

# A comma before a space is taken for prose, in a text line of one column.
_CSV_FIELD: Final = re.compile(rb',("(?:[^"]|"")*+"|(?:[^",\t ][^",\t]*+)?)')


def split(line: bytes) -> tuple[list[bytes], bytes]:
    """A line's fields, with their quotes and escapes, and the delimiter."""
    fields = _CSV_FIELD.findall(b"," + line)
    return (fields, b",") if b",".join(fields) == line else (line.split(b"\t"), b"\t")


def stand_in(field: bytes, delimiter: bytes, marker: bytes) -> bytes:
    """What loads in place of a field, going by how the field starts."""
    is_csv = delimiter == b","
    first = field.removeprefix(b'"')[:1] if is_csv else field[:1]
    if first == b"(":  # a record, whose fields are unknown
        return b"" if is_csv else rb"\N"
    if first in (b"{", b"["):
        return b"{}"  # valid as JSON, as an array and as text
    if first == b'"':  # a JSON string
        return b'"""%b"""' % marker if is_csv else b'"%b"' % marker
    return marker
