"""Where the ledger's files are in the state folder, and how a segment is opened."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedIOBase, BufferedReader, FileIO, RawIOBase
from pathlib import Path
from typing import Any

from isal import igzip, isal_zlib

from sqlgate.ledger.files import Damage, replacing, sync_folder
from sqlgate.locks import require_locks

_READ_BYTES = 1 << 17
CHAIN_NAME = re.compile(r"[a-z][a-z0-9-]{0,39}")
SEGMENT_NAME = re.compile(rf"({CHAIN_NAME.pattern})\.([0-9]{{12}})\.jsonl(\.gz)?")
_ROWS_NAME = re.compile(rf"({CHAIN_NAME.pattern})\.([0-9]+)\.rows")


@dataclass(frozen=True)
class Layout:
    """A segment is known by its chain and the sequence number of its first record."""

    root: Path

    @property
    def manifest(self) -> Path:
        return self.root / "heads" / "manifest.json"

    @property
    def public_key(self) -> Path:
        return self.root / "keys" / "ledger.pub"

    @property
    def rows_key(self) -> Path:
        return self.root / "keys" / "rows.key"

    @property
    def has_rows(self) -> bool:
        """An auditor's copy has neither the kept rows nor their key."""
        return self.rows_key.exists() or (self.root / "rows").exists()

    def private_key(self, number: int) -> Path:
        return self.root / "keys" / f"ledger-{number}.key"

    def head(self, chain: str) -> Path:
        return self.root / "heads" / f"{chain}.head"

    def commit_log(self, chain: str) -> Path:
        return self.root / "commits" / f"{chain}.log"

    def clock_steps(self, chain: str) -> Path:
        return self.root / "clock" / f"{chain}.steps"

    def lock(self, name: str) -> Path:
        return self.root / "locks" / f"{name}.lock"

    def records(self, chain: str, segment: int) -> Path:
        return self.root / "ledger" / f"{chain}.{segment:012d}.jsonl"

    def details(self, chain: str, segment: int) -> Path:
        return self.root / "details" / f"{chain}.{segment:012d}.jsonl"

    def rows(self, chain: str, deleted_at: int) -> Path:
        return self.root / "rows" / f"{chain}.{deleted_at}.rows"

    def row_files(self) -> list[tuple[str, int, Path]]:
        """Each with its chain and the second at which it is deleted."""
        with suppress(FileNotFoundError):
            names = filter(None, (_ROWS_NAME.fullmatch(path.name) for path in (self.root / "rows").iterdir()))
            return sorted((name[1], int(name[2]), self.root / "rows" / name[0]) for name in names)
        return []

    def segments(self, folder: str = "ledger") -> dict[str, list[int]]:
        """Each chain's segments, oldest first."""
        found: dict[str, set[int]] = {}
        with suppress(FileNotFoundError):  # not `glob`, which takes an unreadable folder for an empty one
            for path in (self.root / folder).iterdir():
                if name := SEGMENT_NAME.fullmatch(path.name):
                    found.setdefault(name[1], set()).add(int(name[2]))
        return {chain: sorted(found[chain]) for chain in sorted(found)}

    def create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        require_locks(self.root)
        for folder in ("ledger", "details", "commits", "heads", "keys", "locks"):
            (self.root / folder).mkdir(mode=0o700, exist_ok=True)
        sync_folder(self.root)


def compressed(path: Path) -> Path:
    return path.with_name(path.name + ".gz")


def stored(path: Path) -> Path:
    """The file that holds a segment now."""
    return compressed(path) if not path.exists() and compressed(path).exists() else path


class _Decompressed(RawIOBase):
    """Names its file in errors, since a reader has two open at once."""

    def __init__(self, path: Path, file: igzip.IGzipFile) -> None:
        self._path, self._file = path, file

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (igzip.BadGzipFile, isal_zlib.error, EOFError) as error:  # type: ignore[misc]
            raise Damage(self._path, f"the compressed file is damaged: {error}") from error

    def readinto(self, buffer: Any) -> int:
        with self._naming_damage():
            return self._file.readinto1(buffer)

    def seek(self, offset: int, whence: int = 0) -> int:
        with self._naming_damage():
            return int(self._file.seek(offset, whence))  # type: ignore[no-untyped-call]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()


def reading(path: Path) -> BufferedIOBase:
    """Open a segment, also one that is being compressed at this moment."""
    with suppress(FileNotFoundError):
        return BufferedReader(FileIO(path), _READ_BYTES)
    with suppress(FileNotFoundError):
        file = igzip.IGzipFile(compressed(path))  # type: ignore[no-untyped-call]
        return BufferedReader(_Decompressed(compressed(path), file), _READ_BYTES)
    raise Damage(path, "the file is missing")


def compress(path: Path) -> None:
    """Replace a finished segment with its gzip, unless that was done already."""
    if not path.exists():
        return
    with (
        path.open("rb") as source,
        replacing(compressed(path)) as file,
        igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as target,  # type: ignore[no-untyped-call]
    ):
        shutil.copyfileobj(source, target, 1 << 20)
    path.unlink()
