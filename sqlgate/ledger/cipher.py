"""Encrypts changed rows, which are the database's own data."""

import hmac
import os
from pathlib import Path
from typing import Final

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from isal import isal_zlib

from sqlgate.ledger.files import Damage, LedgerError, failing_as, locked, replace
from sqlgate.ledger.layout import Layout

_KEY_BYTES: Final = 32
_NONCE_BYTES: Final = 12
_PLAIN: Final = b"\0"
_DEFLATED: Final = b"\1"
_WORTH_DEFLATING: Final = 4096


class WrongKey(LedgerError):
    """What was sealed has been changed, or was sealed with another key."""


def rows_key(state_dir: Path, *, create: bool = False) -> bytes:
    """Each state folder has its own."""
    layout = Layout(state_dir)
    with failing_as("load the key to the kept rows"):
        if create and not layout.rows_key.exists():
            layout.create()
            with locked(layout.lock("rows.key")):
                if not layout.rows_key.exists():
                    replace(layout.rows_key, os.urandom(_KEY_BYTES))
        key = layout.rows_key.read_bytes()
    if len(key) != _KEY_BYTES:
        raise Damage(layout.rows_key, f"a key has {_KEY_BYTES} bytes")
    return key


class Cipher:
    """AES-256-GCM. Random nonces wear a key out after 2**32 uses, so each purpose, such as a file, derives its own."""

    def __init__(self, key: bytes, purpose: str) -> None:
        self._aead = AESGCM(hmac.digest(key, purpose.encode(), "sha256"))

    def seal(self, content: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        packed = _PLAIN + content if len(content) < _WORTH_DEFLATING else _DEFLATED + isal_zlib.compress(content, 1)
        return nonce + self._aead.encrypt(nonce, packed, None)

    def unseal(self, sealed: bytes) -> bytes:
        try:
            packed = self._aead.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
        except (InvalidTag, ValueError):
            raise WrongKey("the rows were changed, or sealed with another key") from None
        return isal_zlib.decompress(packed[1:]) if packed.startswith(_DEFLATED) else packed[1:]
