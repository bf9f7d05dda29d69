"""CancelRequests. One comes on a connection of its own, and so may reach any worker of any gate."""

import asyncio
import hashlib
import hmac
import secrets
import time
from typing import Final

from sqlgate.server.connection import Connection
from sqlgate.store.store import Store

_TOPIC: Final = "cancel"
_PATIENCE_SECONDS: Final = 2.0


class CancelRouter:
    def __init__(self, store: Store) -> None:
        self._store, self._secret = store, store.secret("cancel")
        self.connections: dict[str, Connection] = {}
        """By the digest of the key that cancels their statements."""

    def new_key(self, process_id: bytes) -> bytes:
        """The backend's process id, then a secret whose second half shows any gate that it is no guess."""
        while _name(key := self._signed(process_id + secrets.token_bytes(2))) in self.connections:
            pass
        return key

    def add(self, key: bytes, connection: Connection) -> None:
        self.connections[_name(key)] = connection

    def remove(self, key: bytes) -> None:
        self.connections.pop(_name(key), None)

    def _signed(self, start: bytes) -> bytes:
        return start + hmac.digest(self._secret, start, "sha256")[:2]

    async def cancel(self, key: bytes) -> None:
        """Returns once the request has been passed on, so that it cannot hit the agent's next statement."""
        keys, note = self._store.expiring_keys, _name(key)
        if connection := self.connections.get(note):
            await asyncio.shield(connection.interrupt())
        elif hmac.compare_digest(key, self._signed(key[:6])):
            keys.post(_TOPIC, note, time.time(), _PATIENCE_SECONDS)
            while note in keys.notes(_TOPIC, time.time()):
                await asyncio.sleep(0.05)

    async def answer(self) -> None:
        """Carries out the requests that other workers received for this one's connections."""
        if not self.connections:
            return
        for note in self._store.expiring_keys.notes(_TOPIC, time.time()):
            if connection := self.connections.get(note):
                await asyncio.shield(connection.interrupt())
                self._store.expiring_keys.remove(_TOPIC, note)


def _name(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
