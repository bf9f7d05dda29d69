"""Finds out which credential a login holds: a minted one by SCRAM, or the application's JWT as the password."""

import asyncio
import hashlib
import time
from collections.abc import Iterable
from functools import partial
from typing import Final, NamedTuple

from sqlgate.policy.claims import Claims
from sqlgate.policy.identity import Jwt
from sqlgate.policy.model import Agent, Policy
from sqlgate.server import floods
from sqlgate.store.keyring import Keyring
from sqlgate.store.model import Credential, addressed_by
from sqlgate.store.store import Store
from sqlgate.trust import jwts
from sqlgate.wire import scram, startup
from sqlgate.wire.greeting import Hello, LoginFailed

_TOKEN_ID_DIGITS: Final = 20


class Proven(NamedTuple):
    credential: Credential
    claims: Claims


def agent_of(user: str, policy: Policy) -> str:
    """The agent that a user name stands for, if it stands for any."""
    return user if user in policy.agents else addressed_by(user)[0]


class Authenticator:
    def __init__(self, store: Store) -> None:
        self._store, self._keyring, self._tokens = store, Keyring(store), jwts.Verifier()
        self._wrong_passwords = floods.Bucket(floods.FAILURES_AT_ONCE, 1 / floods.SUMMARY_SECONDS)

    async def authenticate(self, hello: Hello, policy: Policy) -> Proven:
        user = startup.encode(hello.user).decode(errors="replace")
        agent, prove = policy.agents.get(user), partial(hello.authenticate, penalty=self._penalty)
        if agent and agent.jwt and hello.is_private:
            # The method is chosen before the password is seen, so a minted one comes in the clear as well.
            password = await hello.password()
            if jwts.is_token(password):
                return await self._by_token(user, agent, agent.jwt, password)
            credential = await self._keyring.identify(user, time.time(), partial(self._compare, hello, password))
        elif agent is None and addressed_by(user)[1]:
            credential = await self._keyring.confirm(user, time.time(), prove)
        else:
            credential = await self._keyring.identify(user, time.time(), prove)
        return Proven(credential, Claims(credential.claims))

    async def _compare(self, hello: Hello, password: str, salt: bytes, verifiers: Iterable[scram.Verifier]) -> int:
        if (index := scram.index_of(password, salt, verifiers)) is None:
            await asyncio.sleep(self._penalty())
            raise hello.wrong_password()
        return index

    async def _by_token(self, name: str, agent: Agent, rules: Jwt, text: str) -> Proven:
        """The store gets a credential with no keys for the token, so that it can be listed and revoked."""
        try:
            token = await self._tokens.verify(rules, text)
        except jwts.BadToken as problem:
            await asyncio.sleep(self._penalty())
            raise LoginFailed(
                "28P01", f'password authentication failed for user "{name}": the token {problem}'
            ) from None
        require_claims(agent, token.claims)
        known_as = hashlib.sha256(f"{name} {token.id}".encode()).hexdigest()[:_TOKEN_ID_DIGITS]
        if not self._store.credentials_by_id([known_as]):
            identity = token.claims.identity(agent.claims)
            seen = Credential(known_as, name, b"", b"", time.time(), token.expires, False, claims=identity)
            self._store.put_credential(seen, durably=False, may_exist=True)
        [credential] = self._store.credentials_by_id([known_as])
        if credential.revoked:
            raise LoginFailed("28P01", f'password authentication failed for user "{name}": the token was revoked')
        return Proven(credential, token.claims)

    def _penalty(self) -> float:
        """The same for every name, so that it does not show which are agents."""
        return 0.0 if self._wrong_passwords.take() else floods.FAILURE_DELAY_SECONDS


def require_claims(agent: Agent, claims: Claims) -> None:
    if missing := claims.missing(agent.claims):
        raise LoginFailed("28000", f'the credential lacks the claim "{missing[0]}", which the policy requires')
