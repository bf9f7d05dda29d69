"""Streams a chain's records and details, also while it grows. Proving them is `verify`'s job."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator, Iterable
from hashlib import sha256
from typing import NamedTuple

from msgspec import Struct, json

from sqlgate.ledger import clock_steps
from sqlgate.ledger.checkpoints import VERSION, AnyRecord, Checkpoint, decode_record
from sqlgate.ledger.files import Damage
from sqlgate.ledger.layout import Layout, reading, stored
from sqlgate.ledger.records import VERSIONS, Details, Record

Line = tuple[int, int, bytes]  # segment, sequence number, text
_BLOCK_BYTES = 1 << 20
_CHECKPOINT = b'\n{"kind":"checkpoint"'


class Place(NamedTuple):
    """Where a record's line begins."""

    segment: int
    seq: int
    offset: int = 0
    details_offset: int = 0
    """No further on than its details, and at the start of a line."""


class _Entry(Struct, gc=False):
    seq: int
    details: Details


_decode_checkpoint = json.Decoder(Checkpoint).decode
_decode_entry = json.Decoder(_Entry).decode


class ChainReader:
    def __init__(self, layout: Layout, chain: str) -> None:
        self.layout, self.chain = layout, chain
        self._entries_of = 0
        self._entries: Generator[bytes, None, None] | None = None

    def damage(self, segment: int, seq: int, problem: str) -> Damage:
        return Damage(stored(self.layout.records(self.chain, segment)), problem, f"{self.chain}:{seq}")

    def segments(self) -> list[int]:
        return self.layout.segments().get(self.chain, [])

    def lines(self, start: int | Place) -> Generator[Line | None, None, None]:
        """Every whole line from a segment or a place on, and None each time that there is no more for now."""
        segment, seq, offset, _ = start if isinstance(start, Place) else Place(start, start)
        while True:
            with reading(self.layout.records(self.chain, segment)) as file:
                file.seek(offset)
                while True:
                    # Listed first: once a later segment exists, this one is complete.
                    later = [other for other in self.segments() if other > segment]
                    for line in file:
                        if line[-1] != 10:
                            file.seek(-len(line), 1)
                            break
                        yield segment, seq, line
                        seq += 1
                    if later:
                        break
                    yield None
            if later[0] != seq:
                raise self.damage(segment, seq, "it is missing or cut short")
            segment, offset = seq, 0

    def decode(self, line: Line) -> AnyRecord:
        segment, seq, text = line
        try:
            record: AnyRecord = decode_record(text)
        except (ValueError, RecursionError) as error:
            raise self.damage(segment, seq, f"it is not a valid record: {error}") from None
        if record.seq != seq or record.v not in VERSIONS:
            raise self.damage(segment, seq, f"record {record.seq} of version {record.v} is in its place")
        return record

    def segment_at(self, at: int) -> int:
        """The earliest segment that can hold records of this time or later."""
        segments = self.segments()
        ordered = bisect_right(segments, self._ordered_up_to(at))
        return segments[max(bisect_left(segments, at, hi=ordered, key=lambda s: self.began(s, default=at)) - 1, 0)]

    def place_at(self, at: int) -> Place:
        """Shortly before the first record of this time or later."""
        last = self._ordered_up_to(at)
        return self._last_checkpoint(self.segment_at(at), lambda each: each.at < at and each.seq <= last)

    def _ordered_up_to(self, at: int) -> float:
        """The record after which the clock first went back from that time or a later one."""
        steps = clock_steps.read(self.layout, self.chain)
        return min((step.seq for step in steps if step.latest_before >= at), default=math.inf)

    def returns_before(self, at: int, seq: int) -> bool:
        """Whether the clock went back to before that time, after that record."""
        return any(step.seq >= seq and step.earliest_after < at for step in clock_steps.read(self.layout, self.chain))

    def place_of(self, seq: int) -> Place:
        """Shortly before that record."""
        segments = self.segments()
        segment = segments[max(bisect_right(segments, seq) - 1, 0)]
        return self._last_checkpoint(segment, lambda checkpoint: checkpoint.seq <= seq)

    def _last_checkpoint(self, segment: int, is_early: Callable[[Checkpoint], bool]) -> Place:
        """Checkpoints serve as a segment's index: they are found without splitting it into lines."""
        place, offset = Place(segment, segment), 0
        with reading(self.layout.records(self.chain, segment)) as file:
            while block := file.read(_BLOCK_BYTES) + file.readline():
                end = 0
                while (start := block.find(_CHECKPOINT, end) + 1) and (end := block.find(b"\n", start)) > 0:
                    try:
                        checkpoint = _decode_checkpoint(block[start:end])
                    except ValueError:
                        return place  # whoever reads on finds the damage, and names it
                    if not is_early(checkpoint) or checkpoint.details_size < 0:
                        return place
                    place = Place(segment, checkpoint.seq, offset + start, checkpoint.details_size)
                offset += len(block)
        return place

    def skip_details_before(self, place: Place) -> None:
        self._entries_of, self._entries = place.segment, self._read_entries(place.segment, place.details_offset)

    def began(self, segment: int, default: int) -> int:
        with reading(self.layout.records(self.chain, segment)) as file:
            line = file.readline()
        return self.decode((segment, segment, line)).at if line.endswith(b"\n") else default

    def details(self, segment: int, record: Record) -> Details | None:
        """None where they were pruned or left behind. Ask in the order of the chain."""
        if not record.details:
            return None
        if self._entries is None or self._entries_of != segment:
            self._entries_of, self._entries = segment, self._read_entries(segment)
        start = b'{"v":%d,"seq":%d,' % (VERSION, record.seq)
        for entry in self._entries:
            if entry.startswith(start) and entry[-1] == 10:
                if sha256(entry[:-1]).hexdigest() != record.details:
                    path = stored(self.layout.details(self.chain, segment))
                    raise Damage(path, "its details were changed", f"{self.chain}:{record.seq}")
                return _decode_entry(entry).details
        return None

    def rests_on(self, record: Record, others: Iterable[Record | None]) -> None:
        """Says that a record's outcome was taken from these others. Only a reader that proves records cares."""

    def _read_entries(self, segment: int, offset: int = 0) -> Generator[bytes, None, None]:
        path = self.layout.details(self.chain, segment)
        if stored(path).exists():
            with reading(path) as file:
                file.seek(offset)
                yield from file
