"""Durable, private files: every byte that the ledger stores goes through here."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sqlgate.errors import SqlgateError
from sqlgate.ledger import reserve
from sqlgate.locks import lock


class LedgerError(SqlgateError):
    """The ledger cannot be opened, read or written."""


class Busy(LedgerError):
    """Another process holds a lock."""


class Damage(LedgerError):
    """The files are not what the ledger wrote."""

    def __init__(self, path: Path, problem: str, record: str = "") -> None:
        super().__init__(f"{path}: record {record}: {problem}" if record else f"{path}: {problem}")
        self.path = path
        self.problem = problem
        self.record = record


@contextmanager
def failing_as(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LedgerError(f"cannot {action}: {error}") from error


def open_private(path: Path, flags: int = 0) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o600)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def sync_file(descriptor: int) -> None:
    if not _flush_drive(descriptor):
        os.fsync(descriptor)


def sync_data(descriptor: int) -> None:
    if not _flush_drive(descriptor):
        getattr(os, "fdatasync", os.fsync)(descriptor)  # macOS has no fdatasync


def _flush_drive(descriptor: int) -> bool:
    """On macOS, fsync leaves the data in the drive's cache. False elsewhere, and on a share that lacks the call."""
    if (command := getattr(fcntl, "F_FULLFSYNC", None)) is None:
        return False
    try:
        fcntl.fcntl(descriptor, command)
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
            raise
        return False
    return True


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all. The caller holds a lock that covers the path."""
    draft = path.with_name(f".{path.name}.new")
    try:
        with os.fdopen(open_private(draft, os.O_TRUNC), "wb") as file:
            yield file
            file.flush()
            sync_file(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def replace(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    descriptor = open_private(path)
    try:
        try:
            lock(descriptor, path, wait)
        except BlockingIOError:
            raise Busy(f"another process holds {path}: is sqlgate already serving from this state folder?") from None
        yield
    finally:
        os.close(descriptor)


class Appender:
    """A file that grows from a buffer. After a failed write, the next goes on from the same byte."""

    __slots__ = ("buffer", "copied", "descriptor", "has_failed", "path", "synced", "written")

    def __init__(self, path: Path, size: int = 0) -> None:
        self.path = path
        self.buffer = bytearray()
        self.written = size
        self.synced = -1
        self.has_failed = False
        self.copied = size
        """Bytes that the commit log has, or has no need of."""
        self.descriptor = open_private(path, os.O_APPEND)

    @property
    def size(self) -> int:
        return self.written + len(self.buffer)

    def flush(self) -> None:
        buffer = self.buffer
        try:
            if self.has_failed:
                if reserve.is_borrowed(self.path.parents[1]):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                self.has_failed = False
            while buffer:
                count = os.write(self.descriptor, buffer)
                self.written += count
                del buffer[:count]
        except OSError as error:
            self.has_failed = True
            raise LedgerError(f"cannot write {self.path}: {error}") from error

    def append_whole(self, data: bytes) -> None:
        """Writes all of it now, or none of it."""
        self.buffer += data
        before = self.written
        try:
            self.flush()
        except LedgerError:
            self.buffer.clear()
            with suppress(OSError):  # or the piece stays, and nothing points at it
                os.ftruncate(self.descriptor, before)
                self.written = before
            raise

    def sync(self) -> None:
        """Safe to call while another thread appends."""
        written = self.written
        if written != self.synced:
            sync_data(self.descriptor)
            self.synced = self.copied = written

    def close(self) -> None:
        os.close(self.descriptor)
