"""COPY FROM STDIN: the agent's data goes on to the server, and into the ledger, as it comes."""

from typing import Final

from sqlgate.admission.privacy.value_checks import has_marker
from sqlgate.scanning.markers import MARKERS
from sqlgate.session.commands import MORE_INPUT
from sqlgate.session.exceptions import Failed
from sqlgate.session.execution import Execution
from sqlgate.session.parts import Parts
from sqlgate.session.reports import REDACTED_IN_COPY
from sqlgate.wire.messages import COPY_DATA, COPY_DONE, COPY_FAIL, FLUSH, SYNC, ProtocolViolation, message

_LONGEST_MARKER: Final = max(map(len, MARKERS))  # one can span two messages


async def copy_in(parts: Parts, execution: Execution) -> None:
    """While it copies, the server ignores Sync and Flush and takes nothing else, so nothing is injected."""
    inbox, upstream, block = parts.inbox, parts.upstream, parts.transaction.block
    markers, tail = execution.statement.admission.not_in_copy, b""
    if upstream.is_unsynced:
        upstream.flush()
    while not parts.downstream.failed:
        if not (inbox and upstream.is_copying):
            await MORE_INPUT
            continue
        whole = inbox.popleft()
        if whole[0] == COPY_DATA:
            parts.journal.copied(execution, whole[5:])
            if markers and has_marker(tail := tail[-_LONGEST_MARKER:] + whole[5:], markers):
                upstream.copy_data(message(COPY_FAIL, REDACTED_IN_COPY + b"\0"))
                return
            if block and block.proposal:
                block.proposal.add_copy_data(whole[5:])
            upstream.copy_data(whole)
        elif whole[0] in (COPY_DONE, COPY_FAIL):
            upstream.copy_data(whole)
            return
        elif whole[0] not in (SYNC, FLUSH):
            raise ProtocolViolation("unexpected message during COPY FROM STDIN")
    raise Failed
