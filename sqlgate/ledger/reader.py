"""Streams a chain's records and details, also while it grows. Proving them is `verify`'s job."""

from bisect import bisect_left
from collections.abc import Generator
from hashlib import sha256

from msgspec import Struct, json

from sqlgate.ledger.checkpoints import VERSION, AnyRecord, decode_record
from sqlgate.ledger.files import Damage
from sqlgate.ledger.layout import Layout, reading, stored
from sqlgate.ledger.records import Details, Record

Line = tuple[int, int, bytes]  # segment, sequence number, text


class _Entry(Struct):
    seq: int
    details: Details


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

    def lines(self, segment: int) -> Generator[Line | None, None, None]:
        """Every whole line from a segment on, and None each time that there is no more for now."""
        while True:
            seq = segment
            with reading(self.layout.records(self.chain, segment)) as file:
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
            segment = seq

    def decode(self, line: Line) -> AnyRecord:
        segment, seq, text = line
        try:
            record: AnyRecord = decode_record(text)
        except (ValueError, RecursionError) as error:
            raise self.damage(segment, seq, f"it is not a valid record: {error}") from None
        if record.seq != seq or record.v != VERSION:
            raise self.damage(segment, seq, f"record {record.seq} of version {record.v} is in its place")
        return record

    def segment_at(self, at: int) -> int:
        """The earliest segment that can hold records of this time or later."""
        segments = self.segments()
        return segments[max(bisect_left(segments, at, key=lambda s: self.began(s, default=at)) - 1, 0)]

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

    def _read_entries(self, segment: int) -> Generator[bytes, None, None]:
        path = self.layout.details(self.chain, segment)
        if stored(path).exists():
            with reading(path) as file:
                yield from file
