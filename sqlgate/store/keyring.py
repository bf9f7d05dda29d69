"""Finds the credential that a login proves.

SCRAM does not say which of an agent's credentials it uses, so the plain ones are tried in turn.
Nearly every login is by one that was just minted or just used, so those come first, and the rest are read only if
none of them fits. An addressed credential is named by its user name, so a million cost no more than one.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Final

from sqlgate.store.model import Credential, addressed_by
from sqlgate.store.store import Store

_NEWEST: Final = 32
_REMEMBERED: Final = 128

Prover = Callable[[bytes, Iterable[tuple[bytes, bytes]]], Awaitable[int]]
"""Takes the salt and the pairs of keys, and returns the index of the pair that fits."""


class Keyring:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._used: dict[str, list[str]] = {}
        """By agent, the ids of the credentials that logged in last."""

    async def confirm(self, user: str, now: float, prove: Prover) -> Credential:
        """For the user name of an addressed credential."""
        agent, credential_id = addressed_by(user)
        found = [one for one in self._store.credentials_by_id([credential_id]) if one.agent == agent]
        keys = [(one.stored_key, one.server_key) for one in found if one.valid_at(now)]
        return found[await prove(self._store.salt(user), keys)]

    async def identify(self, agent: str, now: float, prove: Prover) -> Credential:
        store = self._store
        likely = [*store.credentials_by_id(self._used.get(agent, ())), *store.newest_credentials(agent, _NEWEST)]
        keys = [(one.id, one.stored_key, one.server_key) for one in likely if one.valid_at(now)]

        def verifiers() -> Iterator[tuple[bytes, bytes]]:
            yield from (pair[1:] for pair in keys)
            if len(likely) >= _NEWEST:
                keys.extend(rest := store.valid_keys(agent, now))
                yield from (pair[1:] for pair in rest)

        found = keys[await prove(store.salt(agent), verifiers())][0]
        self._used[agent] = list(dict.fromkeys([found, *self._used.get(agent, ())]))[:_REMEMBERED]
        # Only one that expired a day ago is deleted, so it is still there.
        return store.credentials_by_id([found])[0]
