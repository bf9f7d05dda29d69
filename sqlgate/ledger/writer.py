"""Appends to one chain. Use a `Ledger` from one thread: it keeps its own for waiting on the disk."""

import asyncio
import os
import shutil
from contextlib import ExitStack, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from time import time_ns

from msgspec import json

from sqlgate.ledger import clock_steps, manifest
from sqlgate.ledger.checkpoints import VERSION, Checkpoint, seal
from sqlgate.ledger.commit_log import CommitLog, restore
from sqlgate.ledger.files import Appender, Damage, LedgerError, failing_as, locked, sync_folder
from sqlgate.ledger.group_commit import DiskWait, GroupCommit
from sqlgate.ledger.layout import CHAIN_NAME, Layout
from sqlgate.ledger.records import Details, Durable, End, Event, Kept, Record, Verdict
from sqlgate.ledger.recovery import Tail, find_tail, track
from sqlgate.ledger.row_files import RowFiles
from sqlgate.ledger.syncer import Syncer, Worker, compress_before

__all__ = ["Ledger", "LedgerError"]

SEGMENT_BYTES = 64 << 20  # records and details together
_SMALLEST_SEGMENT_BYTES = 4 << 20
BUFFER_BYTES = 16 << 20
DAY = 86_400_000_000

_CLOSED = "the ledger is closed"
_encode = json.Encoder().encode
_ENTRY = b'{"v":%d,"seq":%%d,"salt":"%%b","details":%%b}' % VERSION


class Ledger:
    def __init__(self, state_dir: Path, chain: str, *, wait: bool = False, commits: bool = False) -> None:
        """Open a chain or begin it.

        With `wait`, queue behind another writer instead of failing. With `commits`, keep a commit log.
        """
        if not CHAIN_NAME.fullmatch(chain):
            raise LedgerError(f"{chain!r} cannot name a chain: use lower-case letters, digits and hyphens")
        self.chain = chain
        self._layout = layout = Layout(state_dir)
        self._salts: list[bytes] = []
        self._group = GroupCommit(self._prepare, self._finish, lambda: self._seq)
        self._archiver = Worker("ledger-compress")
        self._rows = RowFiles(layout, chain)
        self._closed = False
        with failing_as(f"open the ledger in {state_dir}"), ExitStack() as resources:
            layout.create()
            # On a small disk, there must be finished segments to prune before it is full.
            self._segment_bytes = max(shutil.disk_usage(state_dir).total // 8, _SMALLEST_SEGMENT_BYTES)
            resources.enter_context(locked(layout.lock(chain), wait))
            try:
                self._head, self._signer = manifest.register(layout, chain)
                restored = restore(layout, chain)
                tail = find_tail(layout, self._head)
            except Damage as damage:
                raise LedgerError(
                    f"the ledger is damaged, so nothing more is added to it: {damage}. Restore it, or move ledger/,"
                    f" details/, rows/, commits/, heads/ and keys/ledger* out of {state_dir} to begin a new one"
                ) from damage
            self._durable = self._head
            self._seq, self._hash, self._unsettled = tail.seq, tail.hash, tail.unsettled
            self._inherited = [verdict for _, verdict in tail.unsettled.values()]
            self._syncer = Syncer(layout, chain)
            resources.callback(self._syncer.close)
            self._open_segment(tail.segment, tail.size, tail.details_size)
            resources.callback(self._close_segment)
            resources.callback(self._rows.close)
            self._day = self._head.at // DAY
            self._replace_commit_log(wanted=commits)
            self._repair(tail, restored)
            self._resources = resources.pop_all()

    def append(self, record: Record, details: Details | None = None, at: int = 0) -> int:
        """Buffer a record and return its sequence number. If this raises, the chain is as it was.

        `at` is for a caller whose verdict depended on its own reading of the clock.
        """
        lines, entries = self._lines, self._entries
        if len(lines) + len(entries) > BUFFER_BYTES:
            self.flush()
        record.v = record.v or VERSION
        record.seq = seq = self._seq + 1
        record.prev = self._hash
        record.at = at or time_ns() // 1000
        try:
            if details is None:
                record.details = ""
                line = _encode(record)
            else:
                if not self._salts:
                    self._salts = os.urandom(16 * 1024).hex(" ", 16).encode().split()
                entry = _ENTRY % (seq, self._salts.pop(), _encode(details))
                record.details = sha256(entry).hexdigest()
                line = _encode(record)
                entries += entry
                entries.append(10)
        except (TypeError, ValueError) as error:
            raise LedgerError(f"cannot encode a ledger record: {type(error).__name__}") from error
        if type(record) is Verdict or type(record) is End:
            track(self._unsettled, record, (self._segment, self._records.size))
        lines += line
        lines.append(10)
        self._seq = seq
        self._hash = sha256(line).hexdigest()
        return seq

    def keep_rows(self, content: bytes, now: float, keep: float, gaps: dict[str, str]) -> Kept:
        """For a record that is appended next. They are on disk when it is, and are kept for `keep` seconds."""
        kept = self._rows.add(content, now, keep, gaps)
        if not self._syncer.log:
            self._syncer.sync_in_place(*self._rows.unsynced.values())
        return kept

    def append_preamble(self, record: Record, details: Details | None) -> int:
        """For what every segment must hold. It takes none of a segment's room, or a large one would fill them all."""
        before = self._records.size + self._details.size
        seq = self.append(record, details)
        self._preamble += self._records.size + self._details.size - before
        return seq

    def flush(self) -> None:
        """Hand the buffers to the OS. After a failed write, call it again to resume."""
        if self._syncer.failure:
            raise LedgerError(self._syncer.failure)
        if self._lines:
            self._details.flush()
            self._records.flush()

    def sync(self) -> asyncio.Future[Durable]:
        """Done once everything appended so far is signed and on disk. Empties the commit log."""
        return self._group.request(Durable(self._seq), in_place=True)

    def commit(self) -> asyncio.Future[Durable]:
        """Done once everything appended so far is signed and on disk, if only in the commit log."""
        return self._group.request(Durable(self._seq), in_place=False)

    def commit_now(self) -> Durable | None:
        """Like `commit`, but blocking, for a caller that keeps nobody waiting. None if a sync is under way."""
        durable = Durable(self._seq)
        return durable if self._group.run_now() else None

    @property
    def segment(self) -> int:
        return self._segment

    def unsettled(self) -> list[Verdict]:
        """The allowed verdicts of earlier runs that still have no End."""
        still_open = {verdict.seq for _, verdict in self._unsettled.values()}
        return [verdict for verdict in self._inherited if verdict.seq in still_open]

    def begin_segment(self) -> None:
        """Finish the current segment now, blocking. Not for a ledger that an event loop is syncing."""
        if self._records.size:
            self._rotate()
            self._checkpoint()
            self._sync_now()

    def end_segment_soon(self) -> None:
        """At the next checkpoint, as if the day had changed."""
        self._day = -1

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._group.close()
        with self._resources:
            try:
                self._sync_now()
            finally:
                self._archiver.finish()
                self._syncer.failure = self._syncer.failure or _CLOSED

    def _sync_now(self) -> None:
        if wait := self._prepare(True):
            wait()
            self._finish()
        self._syncer.sync_head()

    def _prepare(self, in_place: bool) -> DiskWait | None:
        """Signs and writes what is new, and returns what then waits for the disk, if anything must."""
        if self._syncer.failure == _CLOSED and self._seq == self._durable.seq:
            return None
        if in_place:
            self._rows.close_synced()
        if self._seq != self._head.seq:
            size = self._records.size + self._details.size - self._preamble
            if _now() // DAY != self._day or size > SEGMENT_BYTES or size > self._segment_bytes:
                self._rotate()
            self._checkpoint()
        self.flush()
        if self._head is self._durable and not (in_place and self._syncer.is_behind):
            return None
        if not in_place and self._syncer.stage(self._segment, self._details, self._records, self._rows.unsynced):
            return self._syncer.sync_log
        return partial(self._syncer.sync_in_place, *self._rows.unsynced.values(), self._details, self._records)

    def _finish(self) -> None:
        if (head := self._head) is self._durable:
            return
        self._syncer.move_head(head)
        if head.segment != self._durable.segment:
            self._syncer.sync_head()  # a start reads on from the head, and cannot do so in a compressed segment
            self._archiver.submit(partial(compress_before, self._layout, self.chain, head.segment))
        self._durable = head

    def _replace_commit_log(self, *, wanted: bool) -> None:
        path = self._layout.commit_log(self.chain)
        if wanted or path.exists():
            # What the old log holds may not have reached the disk in the segment yet.
            self._syncer.sync_in_place(self._details, self._records)
            path.unlink(missing_ok=True)
            sync_folder(path.parent)
        if wanted:
            self._syncer.log = CommitLog(path)

    def _checkpoint(self) -> None:
        if not os.access(self._signer.path, os.F_OK):  # the key was rotated
            with failing_as("load the ledger's key"):
                self._signer = manifest.current_signer(self._layout, manifest.load(self._layout))
        unsettled = tuple(position for position, _ in self._unsettled.values())
        seq = self._seq + 1
        checkpoint = Checkpoint(
            self._signer.number, self._details.size, unsettled, v=VERSION, seq=seq, prev=self._hash, at=_now()
        )
        if checkpoint.at < self._head.at:
            clock_steps.note(self._layout, self.chain, self._head.seq, self._head.at, checkpoint.at)
        line, self._head = seal(self.chain, checkpoint, (self._segment, self._records.size), self._signer)
        self._lines += line + b"\n"
        self._seq, self._hash = seq, sha256(line).hexdigest()

    def _rotate(self) -> None:
        """Blocks, because a segment must be whole on disk before the next one exists."""
        self.flush()
        finished = self._details, self._records
        self._syncer.sync_in_place(*self._rows.unsynced.values(), *finished)
        try:
            self._open_segment(self._seq + 1)
        except OSError as error:
            # An empty segment left here would be taken for the chain's end.
            with suppress(OSError):
                self._layout.records(self.chain, self._seq + 1).unlink()
            raise LedgerError(f"cannot begin a new ledger segment: {error}") from error
        self._day = _now() // DAY
        for file in finished:
            file.close()

    def _open_segment(self, segment: int, size: int = 0, details_size: int = 0) -> None:
        with ExitStack() as undo:
            details = Appender(self._layout.details(self.chain, segment), details_size)
            undo.callback(details.close)
            sync_folder(details.path.parent)
            records = Appender(self._layout.records(self.chain, segment), size)
            undo.callback(records.close)
            sync_folder(records.path.parent)
            undo.pop_all()
        self._segment, self._records, self._details = segment, records, details
        self._lines, self._entries = records.buffer, details.buffer
        self._preamble = 0

    def _close_segment(self) -> None:
        self._details.close()
        self._records.close()

    def _repair(self, tail: Tail, restored: int) -> None:
        """Cut what a crash tore, and say so, and which records are signed only now."""
        unsigned = tail.seq - self._head.seq
        if not (unsigned or restored or tail.torn or tail.torn_details):
            return
        for file in (self._records, self._details):
            os.ftruncate(file.descriptor, file.written)
        facts = {
            "signed_through": self._head.seq,
            "unsigned_records": unsigned,
            "torn_bytes": len(tail.torn),
            "torn_details_bytes": len(tail.torn_details),
            "restored_bytes": restored,
        }
        self.append(Event("repair", facts=facts), Details(data=tail.torn) if tail.torn else None)
        self._sync_now()


def _now() -> int:
    return time_ns() // 1000
