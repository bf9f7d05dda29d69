"""Makes a commit durable with one write and one sync.

Syncing the two growing files of a segment makes the file system journal both of their sizes. The commit log
never grows. It holds a copy of their latest bytes until they are synced, and gives it back after a power cut.
"""

import os
import struct
from collections.abc import Iterator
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


class CommitLog:
    def __init__(self, path: Path) -> None:
        """Begins an empty one, so `restore` comes first."""
        replace(path, bytes(LOG_BYTES))  # a hole would have to be allocated, and journalled, by each commit
        self._path, self._descriptor = path, open_private(path)
        self.used = 0

    def add(self, segment: int, details: Appender, records: Appender) -> bool:
        """Copies what was written to the files since the last time. False if there is no room for it."""
        details_length, records_length = details.written - details.copied, records.written - records.copied
        if self.used + _CHECKSUM.size + _FRAME.size + details_length + records_length > LOG_BYTES:
            return False
        frame = (
            _FRAME.pack(_VERSION, segment, details.copied, details_length, records.copied, records_length)
            + os.pread(details.descriptor, details_length, details.copied)
            + os.pread(records.descriptor, records_length, records.copied)
        )
        self.used += _write(self._descriptor, _CHECKSUM.pack(crc32(frame)) + frame, self.used)
        details.copied, records.copied = details.written, records.written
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


def _write(descriptor: int, data: bytes, offset: int) -> int:
    if os.pwrite(descriptor, data, offset) < len(data):
        raise OSError("a write was cut short")
    return len(data)


def restore(layout: Layout, chain: str) -> int:
    """Puts back what the log kept, and returns how many bytes of that the segments had lost."""
    lost = 0
    for path, offset, data in _pieces(layout, chain):
        lost += _lacks(path, offset, data) * len(data)
        # Even if it reads the same: after a failed sync, the cache can hold what the disk does not.
        with suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
            if offset <= file.seek(0, os.SEEK_END):
                _write(file.fileno(), data, offset)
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
        yield layout.details(chain, segment), details_at, log[start:middle]
        yield layout.records(chain, segment), records_at, log[middle:end]
        at = end + _CHECKSUM.size
