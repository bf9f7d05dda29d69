"""Appends to one chain. Use a `Ledger` from one thread: it keeps its own for waiting on the disk."""

import asyncio
import os
from contextlib import ExitStack, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from time import time_ns

from msgspec import json

from sqlgate.ledger import manifest
from sqlgate.ledger.checkpoints import VERSION, Checkpoint, Head, seal
from sqlgate.ledger.commit_log import CommitLog, restore
from sqlgate.ledger.files import Appender, Damage, LedgerError, failing_as, locked, sync_folder
from sqlgate.ledger.layout import CHAIN_NAME, Layout
from sqlgate.ledger.records import Details, End, Event, Record, Verdict
from sqlgate.ledger.recovery import Tail, find_tail, track
from sqlgate.ledger.syncer import Syncer, Worker, compress_before

__all__ = ["Ledger", "LedgerError"]

SEGMENT_BYTES = 64 << 20  # records and details together
BUFFER_BYTES = 16 << 20
DAY = 86_400_000_000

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
        self._waiting: list[asyncio.Future[None]] = []  # for the next sync
        self._running: list[asyncio.Future[None]] | None = None  # for the sync under way
        self._wants_in_place = False
        self._disk, self._archiver = Worker("ledger-sync"), Worker("ledger-compress")
        self._closed = False
        with failing_as(f"open the ledger in {state_dir}"), ExitStack() as resources:
            layout.create()
            resources.enter_context(locked(layout.lock(chain), wait))
            try:
                self._head, self._signer = manifest.register(layout, chain)
                restored = restore(layout, chain)
                tail = find_tail(layout, self._head)
            except Damage as damage:
                raise LedgerError(
                    f"the ledger is damaged, so nothing more is added to it: {damage}. Restore it, or move"
                    f" ledger/, details/, heads/ and keys/ledger* out of {state_dir} to begin a new one"
                ) from damage
            self._durable = self._head
            self._seq, self._hash, self._unsettled = tail.seq, tail.hash, tail.unsettled
            self._inherited = [verdict for _, verdict in tail.unsettled.values()]
            self._syncer = Syncer(layout, chain)
            resources.callback(self._syncer.close)
            self._open_segment(tail.segment, tail.size, tail.details_size)
            resources.callback(self._close_segment)
            self._day = self._head.at // DAY
            if commits or layout.commit_log(chain).exists():
                # After a mere crash, what the old log holds may still be on its way to the disk.
                self._syncer.wait(self._details, self._records, staged=False)
                self._syncer.log = CommitLog(layout.commit_log(chain))
            self._repair(tail, restored)
            self._resources = resources.pop_all()

    def append(self, record: Record, details: Details | None = None) -> int:
        """Buffer a record and return its sequence number. If this raises, the chain is as it was."""
        lines, entries = self._lines, self._entries
        if len(lines) + len(entries) > BUFFER_BYTES:
            self.flush()
        record.v = VERSION
        record.seq = seq = self._seq + 1
        record.prev = self._hash
        record.at = time_ns() // 1000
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

    def flush(self) -> None:
        """Hand the buffers to the OS. After a failed write, call it again to resume."""
        if self._syncer.failure:
            raise LedgerError(self._syncer.failure)
        if self._lines:
            self._details.flush()
            self._records.flush()

    def sync(self) -> asyncio.Future[None]:
        """Done once everything appended so far is signed and on disk. Empties the commit log."""
        self._wants_in_place = True
        return self.commit()

    def commit_now(self) -> bool:
        """Like `commit`, but blocks the loop instead of waking a thread. False if a sync is under way."""
        if self._running is not None:
            return False
        if (staged := self._seal(in_place=False)) is not None:
            self._syncer.wait(self._details, self._records, staged=staged)
            self._running = []
            asyncio.get_running_loop().call_soon(self._end_sync)  # the head can move while the server commits
        return True

    def commit(self) -> asyncio.Future[None]:
        """Done once everything appended so far is signed and on disk, if only in the commit log."""
        future = asyncio.get_running_loop().create_future()
        if self._running is None:
            self._begin_sync([future])
        elif self._seq == self._head.seq:
            self._running.append(future)
        else:
            self._waiting.append(future)
        return future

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
            self._commit()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._disk.finish()
        with self._resources:
            try:
                self._commit()
            finally:
                self._archiver.finish()
                self._syncer.failure = self._syncer.failure or "the ledger is closed"

    def _commit(self) -> None:
        if self._seal(in_place=True) is not None:
            self._syncer.wait(self._details, self._records, staged=False)
            self._committed(self._head)
        self._syncer.sync_head()

    def _begin_sync(self, futures: list[asyncio.Future[None]]) -> None:
        in_place, self._wants_in_place = self._wants_in_place, False
        try:
            staged = self._seal(in_place)
        except LedgerError as error:
            _settle(futures, error)
            return
        if staged is None:
            _settle(futures, None)
        else:
            self._running = futures
            self._disk.submit(partial(self._sync_off_loop, staged, asyncio.get_running_loop()))

    def _sync_off_loop(self, staged: bool, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(LedgerError):  # the syncer remembers it
            self._syncer.wait(self._details, self._records, staged=staged)
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            loop.call_soon_threadsafe(self._end_sync)

    def _end_sync(self) -> None:
        running, waiting, self._waiting, self._running = self._running or [], self._waiting, [], None
        if self._closed:
            unsynced = self._durable.seq != self._seq
            _settle(running + waiting, LedgerError(self._syncer.failure) if unsynced else None)
            return
        if not self._syncer.failure:
            with suppress(LedgerError):
                self._committed(self._head)
        _settle(running, LedgerError(self._syncer.failure) if self._syncer.failure else None)
        if waiting:
            self._begin_sync(waiting)

    def _committed(self, head: Head) -> None:
        self._syncer.move_head(head)
        if head.segment != self._durable.segment:
            self._archiver.submit(partial(compress_before, self._layout, self.chain, head.segment))
        self._durable = head

    def _seal(self, in_place: bool) -> bool | None:
        """Signs and writes what is new. Says whether the commit log took it, or None if no sync is needed."""
        if self._seq != self._head.seq:
            if _now() // DAY != self._day or self._records.size + self._details.size > SEGMENT_BYTES:
                self._rotate()
            self._checkpoint()
        self.flush()
        if self._head is self._durable and not (in_place and self._syncer.log and self._syncer.log.used):
            return None
        return not in_place and self._syncer.stage(self._segment, self._details, self._records)

    def _checkpoint(self) -> None:
        if not os.access(self._signer.path, os.F_OK):  # the key was rotated
            with failing_as("load the ledger's key"):
                self._signer = manifest.current_signer(self._layout, manifest.load(self._layout))
        unsettled = tuple(position for position, _ in self._unsettled.values())
        seq = self._seq + 1
        checkpoint = Checkpoint(
            self._signer.number, self._details.size, unsettled, v=VERSION, seq=seq, prev=self._hash, at=_now()
        )
        line, self._head = seal(self.chain, checkpoint, (self._segment, self._records.size), self._signer)
        self._lines += line + b"\n"
        self._seq, self._hash = seq, sha256(line).hexdigest()

    def _rotate(self) -> None:
        """Blocks, because a segment must be whole on disk before the next one exists."""
        self.flush()
        finished = self._details, self._records
        self._syncer.wait(*finished, staged=False)
        try:
            self._open_segment(self._seq + 1)
        except OSError as error:
            # An empty segment left here would be taken for the chain's end.
            self._layout.records(self.chain, self._seq + 1).unlink(missing_ok=True)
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
        self._commit()


def _now() -> int:
    return time_ns() // 1000


def _settle(futures: list[asyncio.Future[None]], failure: LedgerError | None) -> None:
    for future in futures:
        if future.cancelled():
            continue
        if failure:
            future.set_exception(failure)
        else:
            future.set_result(None)
