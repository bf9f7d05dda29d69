"""The files that hold changed rows, encrypted, until they expire.

A chain has one file for each moment of expiry, so expiring rows is deleting a file. A file is a run of entries, one for
each transaction, and the record that an entry belongs to holds its place and its hash.
"""

import fcntl
import math
import os
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path
from typing import Final

from sqlgate.ledger.cipher import Cipher, rows_key
from sqlgate.ledger.files import Appender, Damage, LedgerError, failing_as, sync_folder
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.records import Kept

_FILES_PER_PERIOD: Final = 16
_LONGEST_SPAN: Final = 3600


class RowFiles:
    """One chain's writer."""

    def __init__(self, layout: Layout, chain: str) -> None:
        self._layout, self._chain = layout, chain
        self._ciphers: dict[int, Cipher] = {}
        self.unsynced: dict[int, Appender] = {}
        """The open files, by the second at which each is deleted."""

    def add(self, content: bytes, now: float, keep: float, gaps: dict[str, str]) -> Kept:
        """Hands an entry to the OS. One that the disk has no room for is taken back, so smaller ones can follow."""
        span = min(int(keep) // _FILES_PER_PERIOD or 1, _LONGEST_SPAN)
        number = math.ceil((now + keep) / span) * span
        file = self.unsynced.get(number) or self._open(number)
        entry, offset = self._ciphers[number].seal(content), file.written
        file.append_whole(entry)
        expires = int((now + keep) * 1e6)
        return Kept(sha256(entry).hexdigest(), number, offset, len(entry), expires, not gaps, gaps or None)

    def close_synced(self) -> None:
        """Not while a sync is under way."""
        for number, file in list(self.unsynced.items()):
            if file.synced == file.written:
                del self.unsynced[number], self._ciphers[number]
                file.close()

    def close(self) -> None:
        while self.unsynced:
            self.unsynced.popitem()[1].close()

    def _open(self, number: int) -> Appender:
        path = self._layout.rows(self._chain, number)
        cipher = Cipher(rows_key(self._layout.root, create=True), path.name)
        with failing_as(f"keep rows in {path}"):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            while not (file := _unless_pruned(path)):
                pass
        self.unsynced[number], self._ciphers[number] = file, cipher
        return file


def _unless_pruned(path: Path) -> Appender | None:
    """A prune leaves a file alone while it is open, but may delete it just before that."""
    with ExitStack() as undo:
        file = Appender(path)
        undo.callback(file.close)
        fcntl.flock(file.descriptor, fcntl.LOCK_SH)
        if not (status := os.fstat(file.descriptor)).st_nlink:
            return None
        file.written = file.copied = status.st_size
        if not status.st_size:
            sync_folder(path.parent)
            sync_folder(path.parent.parent)
        undo.pop_all()
    return file


def stored_entry(layout: Layout, chain: str, seq: int, kept: Kept) -> bytes:
    """Checked against the record's hash, which takes no key."""
    path = layout.rows(chain, kept.file)
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # a damaged record can give any numbers
            file.seek(min(max(kept.offset, 0), size))
            entry = file.read(min(max(kept.size, 0), size))
    except FileNotFoundError:
        raise Damage(path, "its rows are missing, and have not expired", f"{chain}:{seq}") from None
    except OSError as error:
        raise LedgerError(f"cannot read {path}: {error}") from error
    if sha256(entry).hexdigest() != kept.digest:
        raise Damage(path, "its rows were changed or cut short", f"{chain}:{seq}")
    return entry


def content_of(layout: Layout, chain: str, seq: int, kept: Kept) -> bytes:
    entry = stored_entry(layout, chain, seq, kept)
    return Cipher(rows_key(layout.root), layout.rows(chain, kept.file).name).unseal(entry)


def expire(state_dir: Path, now: float) -> None:
    for _, number, path in Layout(state_dir).row_files():
        if number <= now:
            path.unlink(missing_ok=True)
