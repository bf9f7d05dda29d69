"""`injection = "read_only"` binds the credential, since a pool would hand the agent another connection."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sqlgate.errors import SqlgateError
from sqlgate.ledger.operator import record_action
from sqlgate.store.model import Credential
from sqlgate.store.store import Store


class CredentialExposure:
    """Whether a credential has read an injected instruction. One worker's sessions with that credential share it."""

    def __init__(self, store: Store, credential: Credential, on_exposed: Callable[[Credential, str], None]) -> None:
        self._store, self._credential, self._on_exposed = store, credential, on_exposed
        self.is_exposed = credential.exposed
        """As last heard from the store."""

    def follow(self, credential: Credential) -> None:
        self.is_exposed = credential.exposed

    def confirm(self) -> None:
        """Asks the store, whose news of another gate's reading may still be on its way."""
        self.is_exposed = self._store.is_exposed(self._credential.id)

    def expose(self, connection: str) -> None:
        """On disk when this returns. If it raises, the text must not be delivered."""
        self.confirm()  # the owner may have lifted it just now
        if not self.is_exposed and self._store.set_exposed(self._credential.id, True):
            self._on_exposed(self._credential, connection)
        self.is_exposed = True


def allow_writes(store: Store, state_dir: Path, agent: str, credential_id: str | None, **facts: Any) -> list[str]:
    """For one of the agent's credentials, or all. Returns the ids of those that had lost writing."""
    exposed = [one.id for one in store.exposed_credentials() if one.agent == agent and credential_id in (None, one.id)]
    if not exposed:
        which = f"credential {credential_id!r}" if credential_id else "credential"
        raise SqlgateError(f"{agent} has no {which} that an injection made read-only; see `sqlgate agent list`")
    record_action(state_dir, "agent allow-writes", agent, credentials=exposed, **facts)
    for one in exposed:
        store.set_exposed(one, False)
    return exposed
