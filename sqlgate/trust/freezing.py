"""Access is taken away before it is recorded, and given only after: a broken ledger blocks no freeze."""

from pathlib import Path
from typing import Any

from sqlgate.errors import SqlgateError
from sqlgate.ledger.operator import record_action
from sqlgate.store.store import Store


def freeze(store: Store, state_dir: Path, agent: str, **facts: Any) -> None:
    store.set_frozen(agent, True)
    record_done(state_dir, "agent freeze", agent, **facts)


def unfreeze(store: Store, state_dir: Path, agent: str, **facts: Any) -> None:
    record_action(state_dir, "agent unfreeze", agent, **facts)
    store.set_frozen(agent, False)


def record_done(state_dir: Path, action: str, agent: str, **facts: Any) -> None:
    try:
        record_action(state_dir, action, agent, **facts)
    except (SqlgateError, OSError) as error:
        raise SqlgateError(f"`{action}` took effect, but the ledger did not record it: {error}") from None
