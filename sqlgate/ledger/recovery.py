"""Finds where a chain ends, reading only from its signed head on."""

from dataclasses import dataclass, field
from hashlib import sha256
from io import BufferedIOBase

from msgspec import json

from sqlgate.ledger.checkpoints import GENESIS, Checkpoint, Head, Position, decode_record, head_of
from sqlgate.ledger.files import Damage
from sqlgate.ledger.layout import Layout, reading
from sqlgate.ledger.records import End, Record, Verdict

Unsettled = dict[tuple[str, int], tuple[Position, Verdict]]  # by connection and transaction


def track(unsettled: Unsettled, record: Record, position: Position) -> None:
    if isinstance(record, Verdict) and record.allowed:
        unsettled[record.connection, record.transaction] = position, record
    elif isinstance(record, End) and not record.after:
        unsettled.pop((record.connection, record.transaction), None)


@dataclass
class Tail:
    """The last whole record of a chain, and what a crash left after it."""

    segment: int
    seq: int = 0
    hash: str = GENESIS
    size: int = 0
    details_size: int = 0
    torn: bytes = b""
    torn_details: bytes = b""
    unsettled: Unsettled = field(default_factory=dict)


def signed_line(layout: Layout, head: Head) -> bytes:
    """The checkpoint that a head repeats."""
    path = layout.records(head.chain, head.segment)
    with reading(path) as file:
        file.seek(max(head.offset, 0))
        line = file.readline()
    if not line.endswith(b"\n") or head_of(head.chain, line[:-1], (head.segment, head.offset)) != head:
        problem = "the chain is shorter than its signed head, or differs from it"
        raise Damage(path, problem, f"{head.chain}:{head.seq}")
    return line[:-1]


def find_tail(layout: Layout, head: Head) -> Tail:
    chain = head.chain
    tail = _at_head(layout, head) if head.seq else Tail(segment=1)
    for segment in layout.segments().get(chain, []):
        if segment < head.segment:
            continue
        path = layout.records(chain, segment)
        if segment > head.segment:
            if tail.torn or tail.torn_details or segment != tail.seq + 1:
                raise Damage(path, "the segment before this one is incomplete", f"{chain}:{tail.seq + 1}")
            tail.segment, tail.size, tail.details_size = segment, 0, 0
        with reading(path) as records, reading(layout.details(chain, segment)) as details:
            _advance(layout, chain, tail, records, details)
    return tail


def _at_head(layout: Layout, head: Head) -> Tail:
    line = signed_line(layout, head)
    checkpoint = json.decode(line, type=Checkpoint)
    size = head.offset + len(line) + 1
    tail = Tail(head.segment, head.seq, sha256(line).hexdigest(), size, checkpoint.details_size)
    details = layout.details(head.chain, head.segment)
    if not details.exists() or details.stat().st_size < tail.details_size:
        raise Damage(details, "signed details are missing")
    for segment, offset in checkpoint.unsettled:
        path = layout.records(head.chain, segment)
        with reading(path) as file:
            file.seek(offset)
            try:
                track(tail.unsettled, decode_record(file.readline()), (segment, offset))
            except ValueError:
                raise Damage(path, f"the verdict at byte {offset} is damaged") from None
    return tail


def _advance(layout: Layout, chain: str, tail: Tail, records: BufferedIOBase, details: BufferedIOBase) -> None:
    records.seek(tail.size)
    details.seek(tail.details_size)
    for line in records:
        if not line.endswith(b"\n"):
            break
        name = f"{chain}:{tail.seq + 1}"
        try:
            record = decode_record(line)
        except ValueError:
            record = None
        if record is None or record.seq != tail.seq + 1 or record.prev != tail.hash:
            raise Damage(layout.records(chain, tail.segment), "it does not follow the record before", name)
        if record.details:
            entry = details.readline()
            if not entry.endswith(b"\n"):
                break  # a power cut kept the record but not its details
            if sha256(entry[:-1]).hexdigest() != record.details:
                raise Damage(layout.details(chain, tail.segment), "its details were changed", name)
            tail.details_size += len(entry)
        track(tail.unsettled, record, (tail.segment, tail.size))
        tail.seq, tail.hash = record.seq, sha256(line[:-1]).hexdigest()
        tail.size += len(line)
    records.seek(tail.size)
    details.seek(tail.details_size)
    tail.torn, tail.torn_details = records.read(), details.read()
