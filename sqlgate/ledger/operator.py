"""Records what people do through the command line, in a chain that `serve` does not hold."""

import os
import pwd
from contextlib import closing
from pathlib import Path
from typing import Any

from sqlgate.ledger.records import Event
from sqlgate.ledger.writer import Ledger

CHAIN = "operator"


def record_action(state_dir: Path, action: str, agent: str = "", **facts: Any) -> None:
    """On disk when this returns. Facts go in the chain itself, so they must hold no secret."""
    with closing(Ledger(state_dir, CHAIN, wait=True)) as ledger:
        ledger.append(action_event(action, agent, **facts))


def action_event(action: str, agent: str = "", **facts: Any) -> Event:
    return Event("operator", agent, facts={"action": action, **facts, "os_user": os_user()})


def os_user() -> str:
    """From the process's user id, since the environment can claim any name."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"
