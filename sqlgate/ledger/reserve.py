"""A file that holds back some of the disk, so that a freeze and a prune still work when the rest is full."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

FILE_NAME: Final = "reserve"
_LARGEST: Final = 4 << 20
_BLOCK: Final = 1 << 16


def keep(state_dir: Path) -> None:
    """Makes or refills it, unless that would take most of what is left."""
    path = state_dir / FILE_NAME
    disk = shutil.disk_usage(state_dir)
    size = min(_LARGEST, disk.total // 16)
    with suppress(OSError):
        path.touch(mode=0o600)
        if 0 < size - path.stat().st_size < disk.free // 2:
            _fill(path, size)


@contextmanager
def borrowed(state_dir: Path) -> Iterator[None]:
    """Frees half of it for the block. Another program may take that, and leave the rest for the next try."""
    try:
        file = (state_dir / FILE_NAME).open("r+b")
    except OSError:
        yield
        return
    size = file.seek(0, os.SEEK_END)
    try:
        with file:
            fcntl.flock(file, fcntl.LOCK_SH)
            with suppress(OSError):
                file.truncate(size // 2)
                os.fsync(file.fileno())  # a journalling file system reuses no block before that
            yield
    finally:
        with suppress(OSError):
            _fill(state_dir / FILE_NAME, size)


def is_borrowed(state_dir: Path) -> bool:
    """A writer that ran out of space must not take what was freed for another."""
    try:
        with (state_dir / FILE_NAME).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _fill(path: Path, size: int) -> None:
    with path.open("ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        while (missing := size - file.seek(0, os.SEEK_END)) > 0:
            file.write(os.urandom(min(missing, _BLOCK)))  # zeros take no room where files are compressed
