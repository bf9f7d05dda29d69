"""A lock between processes."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from sqlgate.errors import SqlgateError


def lock(descriptor: int, path: Path, wait: bool = True) -> None:
    """Without `wait`, raises BlockingIOError if it is taken."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except OSError as error:
        raise _cannot_lock(path, error.strerror) from None


def require_locks(folder: Path) -> None:
    """Some shares and virtual machines' mounts grant every lock, so two writers could fork the ledger."""
    with locked_folder(folder), contextlib.suppress(BlockingIOError), locked_folder(folder, wait=False):
        raise _cannot_lock(folder, "its file system grants one lock twice")


def _cannot_lock(path: Path, cause: str | None) -> SqlgateError:
    return SqlgateError(f"cannot lock {path}: {cause}. Keep it on a local disk or volume, not on a share")


@contextlib.contextmanager
def locked_folder(folder: Path, wait: bool = True) -> Iterator[int]:
    """Takes an exclusive lock on the folder, and yields its descriptor."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        lock(descriptor, folder, wait)
        yield descriptor
    finally:
        os.close(descriptor)
