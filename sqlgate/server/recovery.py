"""Asks the server what became of commits whose answer was lost to a crash or a cut link."""

from contextlib import closing

from sqlgate.ledger.layout import Layout
from sqlgate.ledger.records import End, Outcome, Verdict
from sqlgate.ledger.writer import Ledger
from sqlgate.server.gate import Gate
from sqlgate.wire.link import UpstreamError

_IN_THE_FUTURE = "22023"


async def settle(gate: Gate, ledger: Ledger, unsettled: list[Verdict]) -> None:
    """Records the outcome of each that has one by now, and takes it off the list."""
    for verdict in list(unsettled):
        # At shutdown a second caller can be asking about the same one.
        if (outcome := await _outcome(gate, verdict)) and verdict in unsettled:
            end = End(connection=verdict.connection, transaction=verdict.transaction, outcome=outcome, recovered=True)
            ledger.append(end)
            unsettled.remove(verdict)


async def settle_retired_workers(gate: Gate, workers: int) -> None:
    """An earlier run may have had more workers, whose chains nobody continues."""
    state_dir = gate.policy.policy.state_dir
    for chain in Layout(state_dir).segments():
        if chain.startswith("gate-") and int(chain.removeprefix("gate-")) >= workers:
            with closing(Ledger(state_dir, chain)) as ledger:
                await settle(gate, ledger, ledger.unsettled())


async def _outcome(gate: Gate, verdict: Verdict) -> Outcome | None:
    if not verdict.xid:
        return "unknown"  # it changed nothing either way
    try:
        ((status,),) = await gate.reader.connection.fetch(f"SELECT pg_xact_status('{verdict.xid:d}')")
    except UpstreamError as error:
        if error.sqlstate != _IN_THE_FUTURE:
            raise
        return "rolled_back"  # the server crashed before the id reached its log
    if status == b"aborted":
        return "rolled_back"
    # After a crash of its own, the server may have given the same id to another transaction.
    if status is None or verdict.server_started != gate.server_started:
        return "unknown"
    return "committed" if status == b"committed" else None
