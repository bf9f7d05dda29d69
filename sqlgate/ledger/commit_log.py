"""Makes a commit durable with one write and one sync.

Syncing the two growing files of a segment makes the file system journal both of their sizes. The commit log
never grows. It holds a copy of their latest bytes until they are synced, and gives it back after a power cut.
It does the same for the files of changed rows, so keeping rows costs no second sync.
"""

import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final
from zlib import crc32

from sqlgate.ledger.files import Appender, open_private, replace, sync_data
from sqlgate.ledger.layout import Layout

LOG_BYTES: Final = 1 << 20
_VERSION: Final = 1
_CHECKSUM: Final = struct.Struct(">I")
_FRAME: Final = struct.Struct(">IQQIQI")  # version, segment; offset and length of the details, then of the records
_OPENING: Final = _CHECKSUM.size + _FRAME.size
_ROWS: Final = 1 << 63
"""Added to a row file's number in a segment's place. Release 0.1.0 finds no such segment, and reads on."""


class CommitLog:
    def __init__(self, path: Path) -> None:
        """Begins an empty one, so `restore` comes first."""
        replace(path, bytes(LOG_BYTES))  # a hole would have to be allocated, and journalled, by each commit
        self._path, self._descriptor = path, open_private(path)
        self.used = 0

    def add(self, segment: int, details: Appender, records: Appender, rows: Mapping[int, Appender]) -> bool:
        """Copies what was written to the files since the last time. False if there is no room for it."""
        frames, room = b"", LOG_BYTES - self.used
        for number, file in rows.items():  # first, so that no record is restored without its rows
            if length := file.written - file.copied:
                if (room := room - _OPENING - length) < 0:
                    return False
                frames += _frame(_ROWS + number, 0, b"", file.copied, os.pread(file.descriptor, length, file.copied))
        details_length, records_length = details.written - details.copied, records.written - records.copied
        if _OPENING + details_length + records_length > room:
            return False
        frames += _frame(
            segment,
            details.copied,
            os.pread(details.descriptor, details_length, details.copied),
            records.copied,
            os.pread(records.descriptor, records_length, records.copied),
        )
        self.used += _write(self._descriptor, frames, self.used)
        for file in (details, records, *rows.values()):
            file.copied = file.written
        return True

    def sync(self) -> None:
        sync_data(self._descriptor)

    def clear(self) -> None:
        """Once the segment is synced. Left here, details could outlast their pruning."""
        if self.used:
            _write(self._descriptor, bytes(self.used), 0)
            self.sync()
            self.used = 0

    def close(self) -> None:
        os.close(self._descriptor)
        if not self.used:
            self._path.unlink(missing_ok=True)


def _frame(segment: int, details_at: int, details: bytes, records_at: int, records: bytes) -> bytes:
    frame = _FRAME.pack(_VERSION, segment, details_at, len(details), records_at, len(records)) + details + records
    return _CHECKSUM.pack(crc32(frame)) + frame


def _write(descriptor: int, data: bytes, offset: int) -> int:
    if os.pwrite(descriptor, data, offset) < len(data):
        raise OSError("a write was cut short")
    return len(data)


def restore(layout: Layout, chain: str) -> int:
    """Puts back what the log kept, and returns how many bytes of that the segments had lost."""
    lost, row_files = 0, set[Path]()
    for path, offset, data in _pieces(layout, chain):
        lost += _lacks(path, offset, data) * len(data)
        # Even if it reads the same: after a failed sync, the cache can hold what the disk does not.
        with suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
            if path.suffix == ".rows":  # a gap before it is what an earlier crash tore
                row_files.add(path)
            if path in row_files or offset <= file.seek(0, os.SEEK_END):
                _write(file.fileno(), data, offset)
    for path in row_files:
        with suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
            sync_data(file.fileno())
    return lost


def unrestored(layout: Layout, chain: str) -> Path | None:
    """A file that lacks what the log kept for it."""
    return next((path for path, offset, data in _pieces(layout, chain) if _lacks(path, offset, data)), None)


def _lacks(path: Path, offset: int, data: bytes) -> bool:
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        return offset <= file.seek(0, os.SEEK_END) and os.pread(file.fileno(), len(data), offset) != data
    return False  # a finished segment was synced, and may be compressed or pruned by now


def _pieces(layout: Layout, chain: str) -> Iterator[tuple[Path, int, bytes]]:
    """Up to the first frame that is not whole: its commit was never sent."""
    log, at = b"", _CHECKSUM.size
    with suppress(FileNotFoundError):
        log = layout.commit_log(chain).read_bytes()
    while at + _FRAME.size <= len(log):
        version, segment, details_at, details_length, records_at, records_length = _FRAME.unpack_from(log, at)
        start = at + _FRAME.size
        middle, end = start + details_length, start + details_length + records_length
        if version != _VERSION or _CHECKSUM.unpack_from(log, at - _CHECKSUM.size) != (crc32(log[at:end]),):
            return
        if segment >= _ROWS:
            yield layout.rows(chain, segment - _ROWS), records_at, log[middle:end]
        else:
            yield layout.details(chain, segment), details_at, log[start:middle]
            yield layout.records(chain, segment), records_at, log[middle:end]
        at = end + _CHECKSUM.size
