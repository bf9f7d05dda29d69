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
from sqlgate.admission.verdict import Admission, Effects
from sqlgate.catalog.model import Catalog
from sqlgate.integrity.budgets import share_of
from sqlgate.policy.claims import Claims
from sqlgate.policy.model import Agent
from sqlgate.policy.scope import Principal
from sqlgate.scanning.scanner import Scanner, scanner_for
from sqlgate.session.exceptions import Fatal
from sqlgate.session.host import Host
from sqlgate.session.lost_rights import LostRights
from sqlgate.session.own_catalog import OwnCatalog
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
        self._is_in_transaction = is_in_transaction
        self.own, self.lost = OwnCatalog(host), LostRights(self.agent)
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
        self._settings_are_provisional = False
        self._is_writable: bool | None = None
        self._own_permissions: Permissions | None = None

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
        return self.lost.in_transaction or takes_away(self.agent, self.newest_judge.agent)

    @property
    def may_be_notified(self) -> bool:
        return self.lost.may_be_notified(self.newest_judge.permissions)

    @property
    def has_plain_names(self) -> bool:
        """Whether the server stores a name's bytes as they are sent."""
        return self.codec == "utf-8" and self._server_encoding == "UTF8"

    @property
    def confuses_names(self) -> bool:
        """Whether the server keeps a name's bytes unconverted, though they are not the gate's."""
        return self.codec != "utf-8" and self._server_encoding == "SQL_ASCII"

    @property
    def must_close_cursors(self) -> bool:
        """Looking for them inside a transaction would take its snapshot."""
        return self.lost.may_hold_cursors and not self._is_in_transaction()

    @property
    def _is_stale(self) -> bool:
        return self.settings_are_stale or self.own.is_stale or self.own.awaits_comparison or self.must_close_cursors

    def settings_may_have_changed(self, by: Admission | None = None) -> None:
        self.changed_by = by
        self.settings_are_stale = self._settings_are_provisional = True
        self._outdate()

    def own_catalog_may_have_changed(self) -> None:
        self.own.may_have_changed()
        self._outdate()

    def transaction_ended(self, *, whole: bool, undone: bool) -> None:
        """Or it went back to a savepoint. Either may have restored anything that it had changed."""
        self.changed_by = None if undone else self.changed_by
        self.own.transaction_ended(whole=whole)
        if whole:
            self.lost.transaction_ended()
        if self._settings_are_provisional:
            self.settings_are_stale, self._settings_are_provisional = True, not whole
        if self._is_stale:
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

    def compare_own_catalog(self, shared: Catalog | None) -> None:
        self.own.compare(shared)
        if self.own.is_behind:  # whatever was judged earlier must be judged again
            self.latest_stamp = replace(self.latest_stamp)

    def follow_policy(self) -> None:
        if self._host.policy is not self.policy:
            agent = self._host.agent(self.principal)
            self.settings_are_stale |= (agent.timeouts, agent.masks) != (self.agent.timeouts, self.agent.masks)
            self.settings_are_stale |= watches_meaning(agent) != watches_meaning(self.agent)
            self.lost.follow(self.agent, agent, in_transaction=self._is_in_transaction())
            self.policy, self.agent = self._host.policy, agent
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
        needs_a_look = agent.max_cost or self.own.is_behind
        self.largest_routine = 0 if needs_a_look else min(LARGE, self.policy.policy.max_statement_size)
        latest, interpreting = self.latest_stamp, self.settings.interpreting
        shared = self.newest_judge.permissions if self.own.catalog else None
        if (latest.judge, latest.codec, latest.settings, latest.shared) != (
            self.judge,
            self.codec,
            interpreting,
            shared,
        ):
            self.latest_stamp = Stamp(self.judge, self.codec, interpreting, self.claims, shared)
        is_stale = self._is_stale
        self.stamp = None if is_stale and not in_failed_block else self.latest_stamp
        self.epoch = -1 if is_stale else self._host.epoch

    def renew_for_inert(self) -> None:
        """Issues a stamp though the session's own catalog is stale. No earlier statement has it."""
        self.stamp = self.latest_stamp = replace(self.latest_stamp)

    def judge_for(self, search_path: str) -> Judge:
        catalog, own = self.own.catalog, self._own_permissions
        if catalog is None:
            self._own_permissions = None
            return self._host.judge(self.principal, search_path)
        if own is None or own.agent is not self.agent or own.catalog is not catalog:
            own = self._own_permissions = Permissions(self.agent, catalog)
        if self.judge.permissions is own and self.judge.search_path == search_path:
            return self.judge
        return Judge(own, search_path)

    def _outdate(self) -> None:
        self.stamp, self.epoch = None, -1
