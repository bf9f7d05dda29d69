"""Changed rows as the bytes that are encrypted and kept."""

from typing import Final

from msgspec import Struct, msgpack

from sqlgate.ledger.cipher import Cipher
from sqlgate.rows.masking import Masks
from sqlgate.rows.model import ChangedRows


class KeptRows(Struct, gc=False):
    rows: ChangedRows
    masks: Masks


pack: Final = msgpack.Encoder().encode
unpack: Final = msgpack.Decoder(KeptRows).decode


def seal(key: bytes, rows: KeptRows) -> bytes:
    """For rows that wait outside the ledger, as in a review request."""
    return Cipher(key, "review").seal(pack(rows))


def unseal(key: bytes, sealed: bytes) -> KeptRows:
    """Raises WrongKey."""
    return unpack(Cipher(key, "review").unseal(sealed))
