"""What a session's text means: its policy, catalog, search path and encoding, and the stamp that stands for them."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Final

from msgspec.structs import replace

from sqlgate.admission import settings
from sqlgate.admission.judge import LARGE, Judge
from sqlgate.admission.narrowing import has_narrowed, takes_away
from sqlgate.admission.permissions import Permissions, may_write
from sqlgate.admission.permit import Stamp
from sqlgate.admission.utility import may_listen
from sqlgate.admission.verdict import Admission, Effects
from sqlgate.catalog.bookmark import Bookmark
from sqlgate.catalog.model import Catalog
from sqlgate.integrity.budgets import share_of
from sqlgate.policy.claims import Claims
from sqlgate.policy.model import Agent
from sqlgate.policy.scope import Principal
from sqlgate.scanning.scanner import Scanner, scanner_for
from sqlgate.session.exceptions import Fatal
from sqlgate.session.host import Host
from sqlgate.wire.encodings import codec_of

PINNED: Final = {settings.READ_ONLY_DEFAULT: "on", "standard_conforming_strings": "on"}
REQUIRED: Final = {**PINNED, "track_counts": "on"}


@dataclass(frozen=True, slots=True)
class Settings:
    """The session's settings that matter to the gate, as last read from the server."""

    search_path: str = ""
    token: str = ""
    dry_run: bool = False
    wishes_read_only: bool = False
    notes: dict[str, str] = field(default_factory=dict)
    """What the agent says that it is doing. Recorded, and never trusted."""
    timeouts: dict[str, float] = field(default_factory=lambda: dict.fromkeys(settings.TIMEOUTS.values(), 0.0))
    """In seconds; 0 is none."""
    interpreting: tuple[tuple[str, str], ...] = ()
    """For the stamp."""


def watches_meaning(agent: Agent) -> bool:
    """Whether a verdict can depend on settings such as TimeZone."""
    return agent.review.is_on or bool(agent.row_filters)


def result_scanner(agent: Agent) -> Scanner | None:
    scanner = scanner_for(agent.scan) if agent.scan.is_on else None
    return scanner if scanner and scanner.reads_results else None


class Context:
    def __init__(
        self,
        host: Host,
        principal: Principal,
        claims: Claims,
        parameters: dict[bytes, bytes],
        late: Container[str],
        is_in_transaction: Callable[[], bool],
    ) -> None:
        self._host, self.principal, self._late = host, principal, late
        self._server_encoding = parameters.get(b"server_encoding", b"UTF8").decode()
        self._is_standby = parameters.get(b"in_hot_standby") == b"on"
        self.server_version = int(parameters.get(b"server_version", b"15")[:2])
        self.policy, self.agent = host.policy, host.agent(principal)
        self._functions_ever = set(self.agent.functions)
        self._is_in_transaction, self._has_lost_rights = is_in_transaction, False
        self.claims, self.identity = claims, claims.identity(self.agent.claims) or None
        self.accounts = host.accounts(principal.agent, share_of(self.agent, claims))
        self.judge = host.judge(principal, "")
        self.settings, self.codec = Settings(), "utf-8"
        self.may_write = False
        self.scanner: Scanner | None = None
        """Set if the policy has results scanned."""
        self.largest_routine = 0
        """The bytes that a request may have for a decoder to take it."""
        self.stamp: Stamp | None = None
        """None from anything that may have changed the meaning of text, until that has been read again."""
        self.latest_stamp = Stamp(self.judge, claims=claims)
        self.epoch = -1
        """The host's when this was last current."""
        self.settings_are_stale = True
        self.changed_by: Admission | None = None
        """The statement that made them stale, unless that has been undone."""
        self.is_behind = False
        """Until the transaction ends, its catalog lacks what others have changed."""
        self._settings_are_provisional = False
        self._is_writable: bool | None = None
        # Uncommitted schema changes and temporary tables are visible to this session alone.
        self._own: Permissions | None = None
        self._own_read_beside: Catalog | None = None
        self._own_read_in_doubt = 0.0
        self._own_bookmark: tuple[Catalog, Bookmark] | None = None
        """With the shared catalog that the session's own was made from."""
        self._has_temporary = self._has_uncommitted = self._own_is_provisional = False

    @property
    def catalog(self) -> Catalog:
        return self.judge.catalog

    @property
    def is_current(self) -> bool:
        return self.epoch == self._host.epoch

    @property
    def newest_judge(self) -> Judge:
        """Under the shared catalog and the policy in force, whether or not the session has taken them up."""
        try:
            return self._host.judge(self.principal, self.settings.search_path)
        except Fatal:  # the agent has been removed, and may still be owed the answer to its COMMIT
            return Judge(Permissions(Agent(), self._host.catalog), "")

    def overtakes(self, effects: Effects, stamp: Stamp) -> bool:
        """Whether the policy or the catalog has since taken away what the verdict on these effects rested on."""
        return has_narrowed(effects, stamp.judge.permissions, self.newest_judge.permissions, stamp.shared)

    @property
    def has_lost_rights(self) -> bool:
        """Since its transaction began. That may have left cursors, deferred triggers and changed rows behind."""
        return self._has_lost_rights or takes_away(self.agent, self.newest_judge.agent)

    @property
    def may_be_notified(self) -> bool:
        """A LISTEN outlasts the policy that allowed it, or that listed the function which ran it."""
        now = self.newest_judge.permissions
        return self._functions_ever <= set(now.agent.functions) or may_listen(now)

    @property
    def has_plain_names(self) -> bool:
        """Whether the server stores a name's bytes as they are sent."""
        return self.codec == "utf-8" and self._server_encoding == "UTF8"

    @property
    def confuses_names(self) -> bool:
        """Whether the server keeps a name's bytes unconverted, though they are not the gate's."""
        return self.codec != "utf-8" and self._server_encoding == "SQL_ASCII"

    @property
    def own_catalog(self) -> Catalog | None:
        return self._own.catalog if self._own else None

    @property
    def own_catalog_is_stale(self) -> bool:
        if self._own is None and not self._host.catalog_doubt:
            return False
        return self._own_read_beside is not self._host.catalog or self._own_read_in_doubt != self._host.catalog_doubt

    @property
    def needs_own_catalog(self) -> bool:
        return self._has_temporary or self._has_uncommitted or bool(self._host.catalog_doubt)

    def settings_may_have_changed(self, by: Admission | None = None) -> None:
        self.changed_by = by
        self.settings_are_stale = self._settings_are_provisional = True
        self._outdate()

    def own_catalog_may_have_changed(self) -> None:
        self._own_read_beside, self._has_uncommitted = None, True
        self._outdate()

    def transaction_ended(self, *, whole: bool, undone: bool) -> None:
        """Or it went back to a savepoint. Either may have restored anything that it had changed."""
        self.changed_by, self.is_behind = None if undone else self.changed_by, self.is_behind and not whole
        self._own_bookmark, self._has_lost_rights = None, self._has_lost_rights and not whole
        if self._settings_are_provisional:
            self.settings_are_stale, self._settings_are_provisional = True, not whole
        if self._has_uncommitted:
            self._own_read_beside, self._has_uncommitted = None, not whole
        if self.settings_are_stale or self.own_catalog_is_stale:
            self._outdate()

    def decode(self, value: bytes | None) -> str:
        return (value or b"").decode(self.codec, "replace")

    def saw_setting(self, name: str, value: str, *, is_restored: bool = False) -> None:
        if name == settings.READ_ONLY_DEFAULT and self._is_writable is not None:
            self._is_writable = value != "on"
        elif REQUIRED.get(name, value) != value:
            if is_restored or name not in self._late:
                raise Fatal("42501", f"{name} must be {REQUIRED[name]} for sqlgate to guard this session")
            self.settings_may_have_changed(self.changed_by)
        elif name == "in_hot_standby":
            self._is_standby = value == "on"
            self._outdate()
        elif name == "search_path" and value != self.settings.search_path and not self.settings_are_stale:
            self.settings_may_have_changed()
        elif name == "client_encoding":
            codec = codec_of(self._server_encoding if value == "SQL_ASCII" else value)
            if codec is None:
                raise Fatal("0A000", f'client encoding "{value}" is not supported by sqlgate: use UTF8')
            if codec != self.codec:
                self.codec = codec
                self._outdate()

    @contextmanager
    def writable_by_default(self) -> Iterator[None]:
        """For the gate's own lifting of the read-only default. The session ends unless that is back afterwards."""
        self._is_writable = False
        try:
            yield
        finally:
            is_writable, self._is_writable = self._is_writable, None
            self.settings_may_have_changed()
        if is_writable:
            raise Fatal("57014", "the statement was interrupted, and the session could not be made read-only again")

    def adopt_settings(self, read: Settings, *, provisional: bool) -> None:
        """`provisional`: the gate has just set some, and the end of the transaction may undo that."""
        self.settings, self.settings_are_stale, self.changed_by = read, False, None
        self._settings_are_provisional |= provisional

    def own_bookmark(self, shared: Catalog) -> Bookmark | None:
        """Set if the next reading can go on from the session's own catalog, and need not start from this one."""
        return self._own_bookmark[1] if self._own and self._own_bookmark and self._own_bookmark[0] is shared else None

    def adopt_own_catalog(
        self, catalog: Catalog, beside: Catalog, bookmark: Bookmark | None, *, provisional: bool
    ) -> None:
        """`provisional`: it holds only for this transaction."""
        # A temporary object leaves no trace when it goes.
        is_resumable = not (provisional or catalog.defined.temp_schema)
        self._own_bookmark = (beside, bookmark) if bookmark and is_resumable else None
        if catalog is not self.own_catalog:
            self._own = Permissions(self.agent, catalog)
        self._own_read_beside, self._own_read_in_doubt = beside, self._host.catalog_doubt
        self._own_is_provisional = provisional
        if provisional:  # whatever was judged earlier must pass the comparison with the shared catalog too
            self.latest_stamp = replace(self.latest_stamp)
        self._has_uncommitted |= provisional
        self._has_temporary = catalog.has_temporary or (self._has_temporary and self._has_uncommitted)

    def fall_behind(self) -> None:
        self.is_behind, self.largest_routine = True, 0

    def drop_own_catalog(self) -> None:
        self._own = None

    def follow_policy(self) -> None:
        if self._host.policy is not self.policy:
            agent = self._host.agent(self.principal)
            self.settings_are_stale |= (agent.timeouts, agent.masks) != (self.agent.timeouts, self.agent.masks)
            self.settings_are_stale |= watches_meaning(agent) != watches_meaning(self.agent)
            self._has_lost_rights |= self._is_in_transaction() and takes_away(self.agent, agent)
            self.policy, self.agent = self._host.policy, agent
            self._functions_ever.update(agent.functions)
            self._outdate()

    def renew(self, *, in_failed_block: bool = False) -> None:
        """Issues the stamp, unless something is still to be read.

        A failed block answers nothing, but neither does it run anything but its own end.
        """
        self.follow_policy()
        agent = self.agent
        self.judge, self.may_write = (
            self.judge_for(self.settings.search_path),
            may_write(agent) and not self._is_standby,
        )
        self.scanner = result_scanner(agent)
        # A catalog as old as the snapshot must be compared with the shared one first, which no decoder does.
        needs_a_look = agent.max_cost or self.is_behind or (self._own and self._own_is_provisional)
        self.largest_routine = 0 if needs_a_look else min(LARGE, self.policy.policy.max_statement_size)
        latest, interpreting = self.latest_stamp, self.settings.interpreting
        shared = self.newest_judge.permissions if self._own else None
        if (latest.judge, latest.codec, latest.settings, latest.shared) != (
            self.judge,
            self.codec,
            interpreting,
            shared,
        ):
            self.latest_stamp = Stamp(self.judge, self.codec, interpreting, self.claims, shared)
        is_stale = self.settings_are_stale or self.own_catalog_is_stale
        self.stamp = None if is_stale and not in_failed_block else self.latest_stamp
        self.epoch = -1 if is_stale else self._host.epoch

    def renew_for_inert(self) -> None:
        """Issues a stamp though the session's own catalog is stale. No earlier statement has it."""
        self.stamp = self.latest_stamp = replace(self.latest_stamp)

    def judge_for(self, search_path: str) -> Judge:
        if self._own is None:
            return self._host.judge(self.principal, search_path)
        if self._own.agent is not self.agent:
            self._own = Permissions(self.agent, self._own.catalog)
        if self.judge.permissions is self._own and self.judge.search_path == search_path:
            return self.judge
        return Judge(self._own, search_path)

    def _outdate(self) -> None:
        self.stamp, self.epoch = None, -1
