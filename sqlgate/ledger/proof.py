"""Reads a ledger that may be damaged or forged, and proves each record against a signature as it is read.

`verify` stops at the first fault. This goes on, for pages that must show the rest and mark what is unproven.
A record is proven if the hashes lead back to it from a later checkpoint whose signature is valid.
"""

import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path
from typing import Final

from sqlgate.ledger import manifest
from sqlgate.ledger.checkpoints import head_of
from sqlgate.ledger.files import Damage, LedgerError
from sqlgate.ledger.layout import Layout, stored
from sqlgate.ledger.reader import ChainReader, Line, Place
from sqlgate.ledger.records import Details, Event, Record
from sqlgate.ledger.verify import decode_link

SIGNING_SECONDS = 5.0
"""A gate signs four times a second. A record that is still unsigned after this long is given out as unproven."""
_POLL_SECONDS: Final = 0.05
_BATCH_LINES: Final = 500  # one signature is checked for at least this many
_MAX_BATCH_LINES: Final = 200_000
_MAX_REREADS: Final = 20
_LATEST_TIME: Final = 2**57  # microseconds; a later one has no date
_CHECKPOINT: Final = b'{"kind":"checkpoint"'
_REPAIR: Final = b'{"kind":"event","event":"repair"'


class Proof:
    """What the readers that share it could not prove, or could not read at all."""

    def __init__(self, public_key: Path | None = None) -> None:
        self.public_key = public_key
        self.damage: Damage | None = None
        """The first place where something was left out."""
        self._unproven = defaultdict[tuple[str, int], int](int)  # a bit for each record, in blocks of 1,024

    def doubt(self, chain: str, seq: int) -> None:
        self._unproven[chain, seq >> 10] |= 1 << (seq & 1023)

    def is_unproven(self, record_id: str) -> bool:
        """Of a record that has been read."""
        chain, _, number = record_id.rpartition(":")
        seq = int(number.partition(".")[0])
        return bool(self._unproven.get((chain, seq >> 10), 0) >> (seq & 1023) & 1)

    def left_out(self, damage: Damage) -> None:
        self.damage = self.damage or damage


class ProvingReader(ChainReader):
    """Gives only lines that decode, each under its own number, since counting fails after an inserted line."""

    def __init__(self, layout: Layout, chain: str, proof: Proof) -> None:
        super().__init__(layout, chain)
        self._proof, self._rereads = proof, 0
        self._manifest: manifest.Manifest | None = None

    def lines(self, start: int | Place) -> Generator[Line | None, None, None]:
        """The first time that it reaches the end, it waits for the signature on what has been written by then."""
        floor = (start.seq if isinstance(start, Place) else start) - 1
        batch: list[Line] = []
        awaited: Line | None = None
        has_waited = False
        with closing(self._past_gaps(start)) as lines:
            for line in lines:
                if line:
                    batch.append(line)
                    is_full = len(batch) >= (_BATCH_LINES if line[2].startswith(_CHECKPOINT) else _MAX_BATCH_LINES)
                    if not is_full:
                        continue
                ready = len(batch) if line else self._ready(batch)
                floor = yield from self._judged(batch[:ready], floor)
                del batch[:ready]
                if line:
                    continue
                if batch and not has_waited and (awaited := awaited or batch[-1]) in batch:
                    time.sleep(_POLL_SECONDS)
                else:
                    has_waited = True
                    yield None

    def began(self, segment: int, default: int) -> int:
        with suppress(Damage):
            return super().began(segment, default)
        return default

    def details(self, segment: int, record: Record) -> Details | None:
        try:
            details = super().details(segment, record)
            if details is None and record.details and stored(self.layout.details(self.chain, segment)).exists():
                if self._rereads < _MAX_REREADS:  # the search has used up the file
                    self._entries, self._rereads = None, self._rereads + 1
                raise self.damage(segment, record.seq, "its details are missing")
        except (Damage, ValueError) as error:
            self._proof.left_out(error if isinstance(error, Damage) else self.damage(segment, record.seq, str(error)))
            self._proof.doubt(self.chain, record.seq)
            return None
        if details and not isinstance(record, Event) and not isinstance(details.content, dict):
            details.content = None
        return details

    def rests_on(self, record: Record, others: Iterable[Record | None]) -> None:
        if any(other and self._proof.is_unproven(f"{self.chain}:{other.seq}") for other in others):
            self._proof.doubt(self.chain, record.seq)

    def _past_gaps(self, start: int | Place) -> Generator[Line | None, None, None]:
        segment = start.segment if isinstance(start, Place) else start
        while True:
            try:
                with closing(super().lines(start)) as lines:
                    for line in lines:
                        segment = line[0] if line else segment
                        yield line
            except Damage as damage:
                self._proof.left_out(damage)
            while not (later := [other for other in self.segments() if other > segment]):
                yield None
            start = segment = later[0]

    def _ready(self, batch: Sequence[Line]) -> int:
        """How many of the chain's last lines are signed, or will not be."""
        ready = next((at for at in range(len(batch), 0, -1) if batch[at - 1][2].startswith(_CHECKPOINT)), 0)
        for line in batch[ready:]:
            if (record := self._parsed(line)) and abs(time.time() - record.at / 1e6) < SIGNING_SECONDS:
                break
            ready += 1
        return ready

    def _judged(self, batch: Sequence[Line], floor: int) -> Generator[Line, None, int]:
        """Returns the number of the latest proven record. Nothing may take the place of that one or an earlier one."""
        numbers = list(self._proven_backwards(batch))[::-1]
        proven = set(numbers)
        ceiling = max([floor, *proven]) + _MAX_BATCH_LINES
        for line, seq in zip(batch, numbers, strict=True):
            if seq > floor:
                floor = seq
                yield line[0], seq, line[2]
            elif (record := self._parsed(line)) and floor < record.seq <= ceiling and record.seq not in proven:
                self._proof.doubt(self.chain, record.seq)
                yield line[0], record.seq, line[2]
            else:
                self._proof.left_out(self.damage(*line[:2], "a line here is not a record, or is out of place"))
        return floor

    def _proven_backwards(self, batch: Sequence[Line]) -> Iterator[int]:
        """Each line's number, or 0 if it is unproven."""
        wanted = ""
        for line in reversed(batch):
            text = line[2][:-1]
            if sha256(text).hexdigest() != wanted and not self._is_signed(text):
                yield 0
                continue
            link = decode_link(text)
            # A start signs whatever it finds after the last checkpoint, whoever wrote it.
            wanted = "" if text.startswith(_REPAIR) else link.prev
            yield link.seq

    def _is_signed(self, text: bytes) -> bool:
        if not (text.startswith(_CHECKPOINT) and (head := head_of(self.chain, text, (0, 0)))):
            return False
        if self._manifest is None or head.key > len(self._manifest.keys):
            try:
                self._manifest = manifest.load(self.layout, self._proof.public_key)
            except LedgerError:
                return False
        return self._manifest.signed(head)

    def _parsed(self, line: Line) -> Record | None:
        with suppress(ValueError, RecursionError, Damage):
            record = self.decode((line[0], decode_link(line[2]).seq, line[2]))
            return record if 0 <= record.at < _LATEST_TIME else None
        return None
