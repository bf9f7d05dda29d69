"""Who may be connected: credentials, their expiry and revocation, and freezes."""

import time
from collections.abc import Callable, Container
from typing import NamedTuple

from sqlgate.store.model import Credential
from sqlgate.store.sqlite import Store


class Holder(NamedTuple):
    credential: Credential
    end: Callable[[str, str], None]  # takes a reason and a SQLSTATE


class Access:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._holders: dict[str, Holder] = {}
        self._agents: Container[str] = ()
        self._next_expiry = 0.0

    def admit(self, connection: str, holder: Holder) -> None:
        self._holders[connection] = holder
        self.look_again()  # it may have been revoked while it logged in

    def look_again(self) -> None:
        self._next_expiry = 0.0

    def count(self, agent: str) -> int:
        return sum(holder.credential.agent == agent for holder in self._holders.values())

    def leave(self, connection: str) -> None:
        self._holders.pop(connection, None)

    def enforce(self, agents: Container[str]) -> None:
        """Ends the connections that may no longer be open. Cheap while nothing has changed."""
        now = time.time()
        if not self._store.changed() and agents is self._agents and now < self._next_expiry:
            return
        self._next_expiry = 0.0  # so that a failure below is tried again
        frozen = self._store.frozen()
        valid = {
            credential.id: credential for credential in self._store.credentials() if credential.valid_at(now)
        }
        self._agents = agents
        self._next_expiry = min((c.expires for c in valid.values() if c.expires), default=float("inf"))
        for credential, end in list(self._holders.values()):
            if credential.agent not in agents:
                end(f'agent "{credential.agent}" is no longer in the policy', "28000")
            elif credential.agent in frozen:
                end(f'agent "{credential.agent}" is frozen', "28000")
            elif credential.id not in valid:
                end("the credential has expired or was revoked", "28000")
