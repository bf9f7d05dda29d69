"""Notices when the policy file changes."""

import logging
import time
from collections.abc import Callable
from typing import Final

from sqlgate.catalog.model import Catalog
from sqlgate.errors import SqlgateError
from sqlgate.policy import file
from sqlgate.policy.file import LoadedPolicy
from sqlgate.policy.model import Policy

log: Final = logging.getLogger(__name__)
READ_AT_START: Final = (
    "listen",
    "upstream",
    "password_command",
    "state_dir",
    "store",
    "store_timeout",
    "tls",
    "allow_plaintext",
)
_QUIET_NANOSECONDS: Final = 50_000_000


class PolicyWatcher:
    def __init__(self, policy: LoadedPolicy, check_rules: Callable[[Policy, Catalog], None]) -> None:
        """`check_rules` raises SqlgateError for a policy that does not fit the schema."""
        self._first = self._current = policy
        self._check_rules = check_rules
        self._seen: tuple[int, ...] | None = None
        self._unfit: tuple[LoadedPolicy, Catalog] | None = None
        """What the file holds, and the latest catalog that it does not fit."""

    def changed(self, catalog: Catalog) -> LoadedPolicy | None:
        """The new policy, if there is one. A broken file raises SqlgateError, once.

        One that does not fit is tried on each new catalog: it may have come just after its migration, or just before.
        """
        if is_new := self._file_has_changed():
            self._unfit = None
            loaded = file.load_if_changed(self._current)
        else:
            loaded = self._unfit[0] if self._unfit and self._unfit[1] is not catalog else None
        if loaded is None:
            return None
        try:
            self._check_rules(loaded.policy, catalog)
        except SqlgateError as error:
            self._unfit = loaded, catalog
            if is_new:
                raise SqlgateError(f"{error}. The file is taken up as soon as the schema fits it") from None
            return None
        for key in READ_AT_START:
            if getattr(loaded.policy, key) != getattr(self._first.policy, key):
                log.warning("`%s` has changed, which takes effect when the gate is restarted", key)
        self._current, self._unfit = loaded, None
        return loaded

    def _file_has_changed(self) -> bool:
        try:
            status = self._current.path.stat()
            seen: tuple[int, ...] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except OSError:
            seen = ()
        # An editor may be halfway through writing it, and half a policy can lack its limits.
        if seen == self._seen or (seen and 0 <= time.time_ns() - seen[3] < _QUIET_NANOSECONDS):
            return False
        self._seen = seen
        return True
