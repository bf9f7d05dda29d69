"""Mints credentials, and writes their connection URLs."""

import ipaddress
import os
import secrets
import threading
import time
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Final, NamedTuple
from urllib.parse import quote
from uuid import UUID

from sqlgate.errors import SqlgateError
from sqlgate.policy import file, overrides, units
from sqlgate.policy.claims import Claims
from sqlgate.policy.fields import unknown
from sqlgate.policy.file import LoadedPolicy
from sqlgate.policy.model import Policy
from sqlgate.store.local import FILE_NAME
from sqlgate.store.model import Credential, login_name, new_credential_id
from sqlgate.store.store import Store
from sqlgate.trust.minting import narrowed_tables, seconds_of
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.scram import derive_keys

_of_thread: Final = threading.local()


class Minted(NamedTuple):
    credential: Credential
    user: str
    password: str

    def url(self, policy: Policy, address: str) -> str:
        database = quote(Upstream.parse(policy.upstream).dbname, safe="")
        query = "?sslmode=require" if policy.tls else ""
        return f"postgresql://{quote(self.user, safe='')}:{self.password}@{address}/{database}{query}"


def mint(
    store: Store,
    agent: str,
    claims: Mapping[str, Any],
    lasts: float | None,
    *,
    read_only: bool = False,
    tables: Sequence[str] = (),
    one_of_many: bool = False,
) -> Minted:
    """One with claims, or `one_of_many`, has its id in its user name, so that a login finds it at once."""
    credential_id = new_credential_id(is_addressed=one_of_many or bool(claims))
    user, password, now = login_name(agent, credential_id), secrets.token_urlsafe(24), time.time()
    keys, expires = derive_keys(password, store.salt(user)), None if lasts is None else now + lasts
    credential = Credential(credential_id, agent, *keys, now, expires, False, read_only, tuple(tables), claims=claims)
    store.put_credential(credential, durably=not one_of_many)
    return Minted(credential, user, password)


def checked_claims(policy: Policy, agent: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Exactly those that the policy lists: any other would be a typo, or a limit that nothing enforces."""
    listed = policy.agent(agent).claims
    for name in given:
        if name not in listed:
            raise SqlgateError(f"agents.{agent}.claims: {unknown('claim', str(name), listed)}")
    try:
        claims = Claims.checked({name: str(each) if isinstance(each, UUID) else each for name, each in given.items()})
    except ValueError as error:
        raise SqlgateError(str(error)) from None
    if missing := claims.missing(listed):
        raise SqlgateError(f"{agent}'s credentials must carry the claim {missing[0]}: give {missing[0]}=VALUE")
    return claims.given


def mint_url(
    config: str | PathLike[str],
    agent: str,
    claims: Mapping[str, Any],
    ttl: str | float | None,
    read_only: bool,
    tables: Sequence[str],
    host: str | None,
) -> str:
    """For an application that mints on every request: the policy and the store stay open, and nothing is synced."""
    try:
        lasts = None if ttl is None else seconds_of(ttl)
    except ValueError as error:
        raise SqlgateError(f"cannot mint a credential: {error}") from None
    policy, store = _opened(Path(config).absolute())
    claims, address = checked_claims(policy, agent, claims), gate_address(policy, host)
    names = narrowed_tables(policy, agent, [tables] if isinstance(tables, str) else tables)
    return mint(store, agent, claims, lasts, read_only=read_only, tables=names, one_of_many=True).url(policy, address)


class _Opened(NamedTuple):
    loaded: LoadedPolicy
    store: Store
    site: object


def _opened(config: Path) -> tuple[Policy, Store]:
    # A store serves one thread. A forked child leaves its parent's untouched, since closing it would end it for both.
    opened: dict[tuple[int, Path], _Opened] = vars(_of_thread).setdefault("opened", {})
    if known := opened.get(key := (os.getpid(), config)):
        if known.site == _site(known.loaded.policy) and not file.load_if_changed(known.loaded):
            return known.loaded.policy, known.store
        opened.pop(key).store.close()
    loaded = file.load(config)
    store = Store(loaded.policy)
    opened[key] = _Opened(loaded, store, _site(loaded.policy))
    return loaded.policy, store


def _site(policy: Policy) -> object:
    """What, beyond the policy's file, decides which store it has."""
    local = policy.state_dir / FILE_NAME
    variables = {name: os.environ[name] for name in os.environ if name.startswith(overrides.PREFIX)}
    return variables, local.exists() and local.stat().st_ino


def gate_address(policy: Policy, given: str | None) -> str:
    host, port = policy.address
    if given is None:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    else:
        try:
            host, port = _with_port(given, port)
        except ValueError:
            raise SqlgateError(f"--host expects a host name or address, not {given!r}") from None
    return f"[{quote(host, safe=':')}]:{port}" if ":" in host else f"{host}:{port}"


def _with_port(given: str, port: int) -> tuple[str, int]:
    if given.count(":") > 1 and not given.startswith("["):
        return str(ipaddress.IPv6Address(given)), port
    return units.parse_address(given if ":" in given and not given.endswith("]") else f"{given}:{port}")
