"""What the console knows of the gate that it watches."""

import logging
from pathlib import Path

from sqlgate.console.verifier import Verifier
from sqlgate.errors import SqlgateError
from sqlgate.policy import file
from sqlgate.policy.model import Policy
from sqlgate.store.store import Store
from sqlgate.trust.webhook import Announcer

log = logging.getLogger(__name__)


class Site:
    def __init__(self, config: Path) -> None:
        self._config, self._content = config, file.read(config)
        self._first = self._policy = policy = file.parse(self._content, config).policy
        if policy.console is None:
            raise SqlgateError(f"the console is off: add a [console] section to {config}")
        # As in the gate, these are read only at start.
        self.settings, self.state_dir, self.gate_address = policy.console, policy.state_dir, policy.address
        self.announcer, self.verifier = Announcer(), Verifier(self.state_dir)

    def policy(self) -> Policy:
        """The last one that loaded, so that a broken file blocks no freeze."""
        try:
            if (content := file.read(self._config)) != self._content:
                self._content = content
                self._policy = file.parse(content, self._config).policy
        except SqlgateError as error:
            log.warning("the console keeps the old policy: %s", error)
        return self._policy

    def served_policy(self) -> Policy:
        """The current rules, with the database and the state folder that the gate started with."""
        fixed = {name: getattr(self._first, name) for name in ("upstream", "password_command", "state_dir")}
        return self.policy().model_copy(update=fixed)

    def open_store(self) -> Store:
        """For one request, since a store belongs to one thread."""
        return Store(self._first)
