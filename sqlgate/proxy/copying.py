"""COPY FROM STDIN: the agent's data goes on to the server, and into the ledger, as it comes."""

from sqlgate.proxy.backend import Backend
from sqlgate.proxy.journal import Journal
from sqlgate.proxy.statement import Execution
from sqlgate.proxy.waiting import Failed, pause
from sqlgate.trust.requests import Proposal
from sqlgate.wire import messages
from sqlgate.wire.framing import Inbox
from sqlgate.wire.messages import COPY_DATA, COPY_DONE, COPY_FAIL, FLUSH, SYNC, ProtocolViolation


async def copy_in(
    execution: Execution, inbox: Inbox, backend: Backend, journal: Journal, proposal: Proposal | None
) -> None:
    """While it copies, the server ignores Sync and Flush and takes nothing else, so nothing is injected."""
    replies = backend.replies
    if backend.unsynced:
        backend.out.append(messages.FLUSH_MESSAGE)
    while not (replies.copying or replies.failed):
        await pause()
    while not replies.failed:
        if not inbox:
            await pause()
            continue
        whole = inbox.popleft()
        if whole[0] == COPY_DATA:
            journal.copied(execution, whole[5:])
            if proposal:
                proposal.digest.update(whole[5:])
            backend.out.append(whole)
        elif whole[0] in (COPY_DONE, COPY_FAIL):
            backend.out.append(whole)
            replies.copying = False
            return
        elif whole[0] not in (SYNC, FLUSH):
            raise ProtocolViolation("unexpected message during COPY FROM STDIN")
    raise Failed
