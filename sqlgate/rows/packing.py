"""Changed rows as the bytes that are encrypted and kept."""

from typing import Final

from msgspec import Struct, msgpack

from sqlgate.rows.masking import Masks
from sqlgate.rows.model import ChangedRows


class KeptRows(Struct, gc=False):
    rows: ChangedRows
    masks: Masks


pack: Final = msgpack.Encoder().encode
unpack: Final = msgpack.Decoder(KeptRows).decode
