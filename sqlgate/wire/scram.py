"""The server's side of SCRAM-SHA-256 (RFC 5802, RFC 7677), over several verifiers that share a salt."""

import base64
import hashlib
import hmac
import re
import secrets
from collections.abc import Iterable
from typing import Final

from sqlgate.wire.messages import ProtocolViolation

Verifier = tuple[bytes, bytes]  # StoredKey, ServerKey

ITERATIONS: Final = 4096
UNBOUND: Final = b"SCRAM-SHA-256"
BOUND: Final = b"SCRAM-SHA-256-PLUS"

# The name in n= is ignored, as Postgres ignores it: the startup packet says who is logging in.
_CLIENT_FIRST: Final = re.compile(
    rb"(?P<header>(?P<flag>n|y|p=tls-server-end-point),,)"
    rb"(?P<bare>n=[^,]*,r=(?P<nonce>[!-+\--~]+)(?:,[^,]+)*)"
)
_CLIENT_FINAL: Final = re.compile(
    rb"(?P<signed>c=(?P<binding>[^,]+),r=(?P<nonce>[^,]+)(?:,[^,]+)*),p=(?P<proof>[A-Za-z0-9+/]{43}=)"
)


def derive_keys(password: str, salt: bytes) -> Verifier:
    """What is stored in place of a password. The gate's passwords are ASCII, which SASLprep leaves alone."""
    client_key, server_key = stretch(password.encode(), salt, ITERATIONS)
    return hashlib.sha256(client_key).digest(), server_key


def stretch(password: bytes, salt: bytes, iterations: int) -> tuple[bytes, bytes]:
    """ClientKey and ServerKey."""
    salted = hashlib.pbkdf2_hmac("sha256", password, salt, iterations)
    return sign(salted, b"Client Key"), sign(salted, b"Server Key")


def index_of(password: str, salt: bytes, verifiers: Iterable[Verifier]) -> int | None:
    """Of the verifier that fits a password which was sent in the clear."""
    stored_key, _ = derive_keys(password, salt)
    return next((index for index, (own, _) in enumerate(verifiers) if hmac.compare_digest(own, stored_key)), None)


def sign(key: bytes, text: bytes) -> bytes:
    return hmac.digest(key, text, "sha256")


def masked(value: bytes, stored_key: bytes, transcript: bytes) -> bytes:
    """Turns a ClientKey into its proof, and back."""
    return (int.from_bytes(value) ^ int.from_bytes(sign(stored_key, transcript))).to_bytes(32)


def mechanisms(binding: bytes | None) -> tuple[bytes, ...]:
    return (BOUND, UNBOUND) if binding else (UNBOUND,)


class Exchange:
    """One login, from the client's first message on. `binding` is the certificate's hash, over TLS."""

    def __init__(self, mechanism: bytes, client_first: bytes, salt: bytes, binding: bytes | None) -> None:
        if mechanism not in mechanisms(binding):
            raise ProtocolViolation("the client chose a SASL mechanism that was not offered")
        first = _CLIENT_FIRST.fullmatch(client_first)
        if not first:
            raise ProtocolViolation("malformed SCRAM message")
        if first["flag"] == b"y" and binding:
            raise ProtocolViolation("SCRAM channel binding was offered, but the offer did not arrive")
        bound = first["flag"].startswith(b"p")
        if bound != (mechanism == BOUND):
            raise ProtocolViolation("the SCRAM mechanism and its channel binding flag disagree")
        self._binding = base64.b64encode(first["header"] + (binding if bound and binding else b""))
        self._nonce = first["nonce"] + base64.b64encode(secrets.token_bytes(18))
        self._client_first = first["bare"]
        self.challenge = b"r=%b,s=%b,i=%d" % (self._nonce, base64.b64encode(salt), ITERATIONS)

    def verify(self, client_final: bytes, verifiers: Iterable[Verifier]) -> tuple[int, bytes] | None:
        """The index of the verifier that the proof fits, and the server's last message."""
        final = _CLIENT_FINAL.fullmatch(client_final)
        if not final or final["nonce"] != self._nonce:
            raise ProtocolViolation("malformed SCRAM message")
        if final["binding"] != self._binding:
            raise ProtocolViolation("SCRAM channel binding check failed")
        transcript = b",".join((self._client_first, self.challenge, final["signed"]))
        proof = base64.b64decode(final["proof"])
        for index, (stored_key, server_key) in enumerate(verifiers):
            client_key = masked(proof, stored_key, transcript)
            if hmac.compare_digest(hashlib.sha256(client_key).digest(), stored_key):
                return index, b"v=" + base64.b64encode(sign(server_key, transcript))
        return None
