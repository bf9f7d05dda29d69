"""The parts of a session that hold its state. Each is changed only through its own methods."""

from collections.abc import Callable, Mapping
from typing import Final

from sqlgate.policy.claims import Claims
from sqlgate.policy.scope import Principal
from sqlgate.session.batch import Batch
from sqlgate.session.cancellation import Cancellation
from sqlgate.session.content_filter import ContentFilter
from sqlgate.session.context import Context
from sqlgate.session.downstream import Downstream
from sqlgate.session.host import Host
from sqlgate.session.journal import Journal
from sqlgate.session.late_settings import LateSettings
from sqlgate.session.transaction import Transaction
from sqlgate.session.upstream import Upstream
from sqlgate.wire.framing import Inbox

_PROTOCOL_OVERHEAD: Final = 1024


class Parts:
    def __init__(
        self,
        host: Host,
        principal: Principal,
        claims: Claims,
        name: str,
        parameters: dict[bytes, bytes],
        clock: Callable[[], float],
        late: Mapping[str, str],
    ) -> None:
        self.host, self.clock, self.cancellation = host, clock, Cancellation()
        self.inbox, self.batch = Inbox(host.policy.policy.max_statement_size + _PROTOCOL_OVERHEAD), Batch()
        self.transaction = Transaction()
        self.context = Context(host, principal, claims, parameters, late, self.transaction.has_begun)
        self.journal = Journal(host, self.context, name, clock)
        self.content_filter = ContentFilter(self.context, host.exposure(name), name)
        self.downstream = Downstream(
            host, self.context, self.transaction, self.batch, self.journal, self.content_filter, clock
        )
        self.upstream = Upstream(host, self.context, self.transaction, self.downstream, self.journal, clock)
        self.late_settings = LateSettings(late, self.context, self.transaction, self.upstream)


class Stage:
    """A step on a statement's way, which works through the parts."""

    def __init__(self, parts: Parts) -> None:
        self._host, self._clock, self._inbox, self._batch = parts.host, parts.clock, parts.inbox, parts.batch
        self._context, self._transaction, self._journal = parts.context, parts.transaction, parts.journal
        self._upstream, self._downstream, self._filter = parts.upstream, parts.downstream, parts.content_filter
        self._cancellation = parts.cancellation
