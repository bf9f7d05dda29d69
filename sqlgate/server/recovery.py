"""Asks the server what became of commits whose answer was lost to a crash, a cut link or a failover."""

from contextlib import closing
from typing import Final

from sqlgate.ledger.layout import Layout
from sqlgate.ledger.records import End, Outcome, Verdict
from sqlgate.ledger.writer import Ledger
from sqlgate.server.gate import Gate
from sqlgate.wire.link import UpstreamError
from sqlgate.wire.own_connection import OwnConnection

_IN_THE_FUTURE: Final = "22023"
_NOT_ON_THIS_HOST: Final = ("0A000", "42501")
_NOT_YET_GIVEN: Final = b"not yet given"
_AS_OF_ONE_RUN: Final[dict[bytes | None, Outcome | None]] = {
    b"committed": "committed",
    b"aborted": "rolled_back",
    b"in progress": None,
}
# Recovery from a crash replays commits too, but receives no WAL.
_PROMOTION: Final = """SELECT CASE WHEN pg_last_wal_receive_lsn() IS NOT NULL
    THEN coalesce(extract(epoch FROM pg_last_xact_replay_timestamp()), 0)::text END"""


async def settle(gate: Gate, ledger: Ledger, unsettled: list[Verdict]) -> None:
    """Records the outcome of each that has one by now, and takes it off the list."""
    for verdict in list(unsettled):
        # At shutdown a second caller can be asking about the same one.
        if (outcome := await _outcome(gate.reader.connection, verdict)) and verdict in unsettled:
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


async def _outcome(connection: OwnConnection, verdict: Verdict) -> Outcome | None:
    """None while the server may yet come to know."""
    if not verdict.xid:
        return "unknown"  # it changed nothing either way
    generation = connection.generation
    status, promotion = await _status(connection, verdict.xid), await _promotion(connection)
    if connection.generation != generation:  # the answers may be of two servers
        return await _outcome(connection, verdict)
    if connection.is_standby:
        return None  # it may be behind, and may follow a primary that has crashed and reused the id
    run, _, history = verdict.server_started.partition(" on ")
    # Releases that recorded no history leave it to be assumed that the server was never promoted.
    system, _, timeline = (history or f"{connection.identity['system']}/1").partition("/")
    promotions = connection.timeline - int(timeline) if system == connection.identity["system"] else None
    if run == connection.run and (promotions == 0 or not history):
        return _AS_OF_ONE_RUN.get(status, "unknown")
    if promotions == 0 and promotion is None:
        # It has crashed or restarted, and may since have given the same id to another transaction.
        return "rolled_back" if status in (b"aborted", _NOT_YET_GIVEN) else "unknown"
    # A standby that was behind says "aborted" of what the old primary committed, and gives out unseen ids again.
    # If it replayed a commit from after the transaction's last write, it had seen the id.
    has_seen_it = promotions == 1 and promotion is not None and promotion > verdict.measured_at > 0
    return "committed" if has_seen_it and status == b"committed" else "unknown"


async def _status(connection: OwnConnection, xid: int) -> bytes | None:
    try:
        return (await connection.fetch(f"SELECT pg_xact_status('{xid:d}')"))[0][0]
    except UpstreamError as error:
        if error.sqlstate != _IN_THE_FUTURE:
            raise
        return _NOT_YET_GIVEN


async def _promotion(connection: OwnConnection) -> float | None:
    """If this run of the server began as a standby: when, by the old primary's clock, its last replayed commit was."""
    try:
        ((replayed,),) = await connection.fetch(_PROMOTION)
    except UpstreamError as error:
        if error.sqlstate not in _NOT_ON_THIS_HOST:
            raise
        return None
    return None if replayed is None else float(replayed)
