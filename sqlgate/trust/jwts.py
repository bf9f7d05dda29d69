"""Verifies an application's own JWT, which an agent gives as its password."""

import asyncio
import hashlib
import http.client
import math
import time
from typing import Any, Final, NamedTuple

import jwt

from sqlgate.errors import SqlgateError
from sqlgate.policy.claims import Claims
from sqlgate.policy.identity import SHORTEST_SECRET, Jwt
from sqlgate.policy.source import HIDDEN_SECRET
from sqlgate.store.model import CLOCK_SKEW

KEYS_SECONDS: Final = 60.0
"""How long an issuer's keys are trusted without asking again."""
_PAUSE_SECONDS: Final = 1.0  # between two requests for them, whatever tokens arrive
_FETCH_SECONDS: Final = 5
_LATEST_EXPIRY: Final = 253_402_214_400  # the end of what a datetime can hold
_BY_SECRET: Final = ["HS256", "HS384", "HS512"]
_BY_KEY_TYPE: Final = {"RSA": ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"]}
_CAUSES: Final[dict[type[Exception], str]] = {
    jwt.ExpiredSignatureError: "has expired",
    jwt.ImmatureSignatureError: "is not valid yet",
    jwt.InvalidAudienceError: "is for another audience",
    jwt.InvalidIssuerError: "is from another issuer",
}


class BadToken(Exception):
    """The message follows the words `the token`, and quotes nothing from it."""


class KeysUnavailable(SqlgateError):
    pass


class Token(NamedTuple):
    id: str
    claims: Claims
    expires: float


class _Key(NamedTuple):
    id: str | None
    value: Any
    algorithms: list[str]


def is_token(password: str) -> bool:
    """A minted password has no dot."""
    return password.count(".") == 2


class Verifier:
    def __init__(self) -> None:
        self._issuers: dict[str, _PublishedKeys] = {}

    async def verify(self, rules: Jwt, text: str) -> Token:
        try:
            key_id = jwt.get_unverified_header(text).get("kid")
        except (jwt.PyJWTError, ValueError, RecursionError):
            raise BadToken("is not a JWT") from None
        if rules.jwks_url is None:
            payload = _payload(rules, text, [_Key(key_id, _secret(rules), _BY_SECRET)], key_id)
        else:
            published, asked = (
                self._issuers.setdefault(rules.jwks_url, _PublishedKeys(rules.jwks_url)),
                time.monotonic(),
            )
            payload = _payload(rules, text, await published.since(asked - KEYS_SECONDS), key_id)
            payload = payload or _payload(rules, text, await published.since(asked), key_id)  # they may have rotated
        if payload is None:
            raise BadToken("is not signed by a key of this agent's issuer")
        try:
            claims, expires = Claims.checked(payload), min(float(payload["exp"]), _LATEST_EXPIRY)
        except (ValueError, OverflowError) as error:
            raise BadToken(f"cannot be used: {error}") from None
        if expires <= time.time():
            raise BadToken(_CAUSES[jwt.ExpiredSignatureError])
        # Without the signature, of which there can be several spellings: a revoked token must stay revoked.
        return Token(hashlib.sha256(text.rpartition(".")[0].encode()).hexdigest(), claims, expires)


def _payload(rules: Jwt, text: str, keys: list[_Key], key_id: str | None) -> dict[str, Any] | None:
    """None if none of the keys signed it."""
    for key in (key for key in keys if None in (key_id, key.id) or key.id == key_id):
        try:
            return jwt.decode(
                text,
                key.value,
                key.algorithms,
                {"require": ["exp"], "verify_sub": False, "verify_jti": False},
                audience=rules.audience,
                issuer=rules.issuer,
                leeway=CLOCK_SKEW,
            )
        except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError, jwt.InvalidKeyError):
            continue
        except jwt.MissingRequiredClaimError as error:
            raise BadToken(f'lacks the claim "{error.claim}"') from None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise BadToken(_CAUSES.get(type(error), "is not a JWT")) from None
    return None


def _secret(rules: Jwt) -> str:
    try:
        secret = rules.secret_file.read_text("utf-8-sig").strip() if rules.secret_file else rules.secret or ""
    except (OSError, UnicodeError) as error:
        raise KeysUnavailable(f"cannot read jwt.secret_file: {error}") from None
    if len(secret.encode()) < SHORTEST_SECRET or secret == HIDDEN_SECRET:
        raise KeysUnavailable(f"the JWT secret is under {SHORTEST_SECRET} bytes long, or is the ledger's stand-in")
    return secret


class _PublishedKeys:
    """One JWKS. Logins that wait for it together share one request, and its failure."""

    def __init__(self, url: str) -> None:
        self._client = jwt.PyJWKClient(
            url, cache_jwk_set=False, headers={"User-Agent": "sqlgate"}, timeout=_FETCH_SECONDS
        )
        self._keys: list[_Key] = []
        self._fetched = self._tried = -math.inf
        self._problem = ""
        self._turn = asyncio.Lock()

    async def since(self, moment: float) -> list[_Key]:
        """The keys as the issuer gave them after that moment."""
        if self._fetched < moment:
            arrived = time.monotonic()
            async with self._turn:
                if self._fetched < moment and self._tried < arrived:
                    await asyncio.sleep(self._tried + _PAUSE_SECONDS - time.monotonic())
                    await self._fetch()
            if self._fetched < moment:
                raise KeysUnavailable(f"cannot get the keys at jwt.jwks_url: {self._problem}")
        return self._keys

    async def _fetch(self) -> None:
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                document = await asyncio.to_thread(self._client.fetch_data)
            self._keys = [key for entry in document["keys"] if (key := _signing_key(entry))]
            self._fetched = time.monotonic()
        except (jwt.PyJWTError, OSError, http.client.HTTPException) as error:
            self._problem = str(error) or "it took too long"
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self._problem = "the answer is not a JWKS"
        finally:
            self._tried = time.monotonic()


def _signing_key(entry: dict[str, Any]) -> _Key | None:
    """Never a shared secret, which anyone could have fetched."""
    if entry.get("use", "sig") != "sig" or entry.get("kty") == "oct":
        return None
    try:
        key = jwt.PyJWK(entry)
    except (jwt.PyJWTError, ValueError, NotImplementedError):
        return None
    named = [key.algorithm_name]
    return _Key(key.key_id, key.key, named if "alg" in entry else _BY_KEY_TYPE.get(entry["kty"], named))
