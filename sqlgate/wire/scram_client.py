"""The client's side of SCRAM-SHA-256 (RFC 5802, RFC 7677), for the gate's logins to the database.

Key stretching would be a quarter of the gate's work for each connection. The RFC lets a client keep the keys while
the salt stays the same, which no library for Python does.
"""

import asyncio
import base64
import hashlib
import hmac
import re
import secrets
from typing import Final

from scramp import ScramException
from scramp.core import saslprep

from sqlgate.wire import scram
from sqlgate.wire.link import UpstreamError

_MAX_ITERATIONS: Final = 10_000_000
_MAX_KEPT: Final = 16
_SERVER_FIRST: Final = re.compile(
    rb"r=(?P<nonce>[!-+\--~]+),s=(?P<salt>(?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}(?:[A-Za-z0-9+/]{2}|[A-Za-z0-9+/]=|==))"
    rb",i=(?P<iterations>[0-9]{1,9})(?:,[^,]+)*"
)
_kept: Final[dict[tuple[str, bytes, int], tuple[bytes, bytes]]] = {}


def _failed(why: str) -> UpstreamError:
    return UpstreamError(f"the SCRAM exchange failed: {why}")


class ClientExchange:
    """One login. `binding` is the certificate's hash, over TLS."""

    def __init__(self, offered: list[bytes], binding: bytes | None) -> None:
        usable = [name for name in scram.mechanisms(binding) if name in offered]
        if not usable:
            raise UpstreamError("the server offers no SASL mechanism that sqlgate supports")
        self.mechanism = usable[0]
        is_bound = self.mechanism == scram.BOUND
        # With y, a server whose offer of binding was removed on the way finds that out.
        header = b"p=tls-server-end-point,," if is_bound else b"y,," if binding else b"n,,"
        self._binding = base64.b64encode(header + (binding if is_bound and binding else b""))
        self._nonce = base64.b64encode(secrets.token_bytes(18))
        self._bare = b"n=-,r=" + self._nonce  # Postgres goes by the name in the startup packet
        self.first = header + self._bare
        self._server_final = b""

    async def final(self, server_first: bytes, password: str) -> bytes:
        given = _SERVER_FIRST.fullmatch(server_first)
        if not given:
            raise _failed("the server's challenge is malformed")
        if not given["nonce"].startswith(self._nonce) or given["nonce"] == self._nonce:
            raise _failed("the server's nonce does not continue the gate's")
        if not scram.ITERATIONS <= (iterations := int(given["iterations"])) <= _MAX_ITERATIONS:
            raise _failed(f"the iteration count must be from {scram.ITERATIONS} to {_MAX_ITERATIONS}")
        client_key, server_key = await _keys(password, base64.b64decode(given["salt"]), iterations)
        signed = b"c=%b,r=%b" % (self._binding, given["nonce"])
        transcript = b",".join((self._bare, server_first, signed))
        self._server_final = b"v=" + base64.b64encode(scram.sign(server_key, transcript))
        proof = scram.masked(client_key, hashlib.sha256(client_key).digest(), transcript)
        return b"%b,p=%b" % (signed, base64.b64encode(proof))

    def verify(self, server_final: bytes) -> None:
        if not (self._server_final and hmac.compare_digest(server_final.partition(b",")[0], self._server_final)):
            raise _failed("the server's signature does not match")


async def _keys(password: str, salt: bytes, iterations: int) -> tuple[bytes, bytes]:
    if (keys := _kept.get((password, salt, iterations))) is None:
        try:
            prepared = saslprep(password).encode()
        except (ScramException, UnicodeError):  # its message would quote the password
            raise UpstreamError("the password holds a character that SASLprep forbids") from None
        # It takes milliseconds, or as long as the server's iteration count says.
        keys = await asyncio.to_thread(scram.stretch, prepared, salt, iterations)
        if len(_kept) >= _MAX_KEPT:
            _kept.clear()
        _kept[password, salt, iterations] = keys
    return keys
