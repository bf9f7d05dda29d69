"""Whether the gate answers and its ledger moves, seen from outside its process."""

import shutil
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from sqlgate.console.site import Site
from sqlgate.errors import SqlgateError
from sqlgate.ledger.checkpoints import read_head
from sqlgate.ledger.layout import Layout, reading
from sqlgate.ledger.reader import ChainReader
from sqlgate.wire.startup import GSSENC_REQUEST

STUCK_SECONDS = 10
_PROBE_SECONDS = 3
_LEAST_FREE_BYTES = 1 << 20
_PROBE = (8).to_bytes(4) + GSSENC_REQUEST.to_bytes(4)


@dataclass(frozen=True)
class Lag:
    """The records of a chain that follow its signed head on disk."""

    chain: str
    records: int
    seconds: float  # the age of the oldest


def gate_answers(address: tuple[str, int]) -> bool:
    """The kernel accepts connections for a hung process too, so ask something that needs no login."""
    host, port = address
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    try:
        with socket.create_connection((host, port), _PROBE_SECONDS) as probe:
            probe.sendall(_PROBE)
            return probe.recv(1) == b"N"
    except OSError:
        return False


def lags(state_dir: Path) -> list[Lag]:
    layout = Layout(state_dir)
    return [_lag(ChainReader(layout, chain), segments) for chain, segments in layout.segments().items()]


def _lag(reader: ChainReader, segments: list[int]) -> Lag:
    head = read_head(reader.layout.head(reader.chain))
    records, age = 0, 0.0
    for segment in (segment for segment in segments if segment >= head.segment):
        with reading(reader.layout.records(reader.chain, segment)) as file:
            if segment == head.segment and head.seq:
                file.seek(head.offset)
                file.readline()  # the head's own checkpoint
            for line in file:
                if not line.endswith(b"\n"):
                    break
                if not records:
                    age = abs(time.time() - reader.decode((segment, head.seq + 1, line)).at / 1e6)  # it may be forged
                records += 1
    return Lag(reader.chain, records, age)


def problems(site: Site) -> list[str]:
    """Anyone may ask, so these name no path and quote no record."""
    found = [] if gate_answers(site.gate_address) else ["the gate is not accepting connections"]
    if site.verifier.problem:
        return [*found, "the ledger does not verify: run `sqlgate ledger verify`"]
    return found or ledger_problems(site.state_dir)


def ledger_problems(state_dir: Path) -> list[str]:
    try:
        found = [
            f"the ledger is stuck: chain {lag.chain} has had unsigned records for {lag.seconds:.0f} seconds"
            for lag in lags(state_dir)
            if lag.seconds > STUCK_SECONDS
        ]
        if shutil.disk_usage(state_dir).free < _LEAST_FREE_BYTES:
            found.append("the ledger's disk is full")
    except (SqlgateError, OSError):
        return ["the ledger cannot be read: run `sqlgate ledger verify`"]
    return found
