"""Makes a gate's disk fail as the file `fault` in its folder says.

"N KIND" fails the Nth write or sync from then on, and "N KIND stays" all that follow it too.
Each call that was failed is appended to `fault.hits`.
"""

import errno
import fcntl
import os
import signal
import sqlite3
import stat
from pathlib import Path

PLAN, HITS = Path("fault"), Path("fault.hits")
_WRITING_SQL = ("INSERT", "UPDATE", "DELETE", "COMMIT")


class Disk:
    def __init__(self):
        self._plan, self._calls = "", 0

    def fault(self, call):
        """The kind of fault that is due, if one is."""
        with HITS.open("a") as hits:
            fcntl.flock(hits, fcntl.LOCK_EX)  # so that no fault comes after the test has read the hits
            if kind := self._next():
                print(call, file=hits)
            return kind

    def _next(self):
        try:
            plan = PLAN.read_text()
        except FileNotFoundError:
            plan = ""
        self._calls = self._calls + 1 if plan == self._plan else 1
        self._plan = plan
        if not plan:
            return None
        nth, kind, *flags = plan.split()
        if self._calls < int(nth) or (self._calls > int(nth) and "stays" not in flags):
            return None
        return kind

    def patch(self, name):
        """ "before" does nothing, "partly" does half of a write, and "tear" does half and then dies."""
        real = getattr(os, name)

        def call(descriptor, *arguments):
            if not stat.S_ISREG(os.fstat(descriptor).st_mode) or not (kind := self.fault(name)):
                return real(descriptor, *arguments)
            if kind != "before" and name == "write" and len(arguments[0]) > 1:
                count = real(descriptor, arguments[0][: len(arguments[0]) // 2])
                if kind == "tear":
                    os.kill(os.getpid(), signal.SIGKILL)
                return count
            code = errno.EIO if "sync" in name else errno.ENOSPC
            raise OSError(code, os.strerror(code))

        setattr(os, name, call)

    def patch_sqlite(self):
        """SQLite writes from C, so its statements are failed instead: "partly" takes effect, then fails."""
        disk, connect = self, sqlite3.connect

        class Connection(sqlite3.Connection):
            def execute(self, sql, *parameters):
                if sql.startswith(_WRITING_SQL) and (kind := disk.fault(f"store {sql.split()[0]}")):
                    if kind != "before":
                        super().execute(sql, *parameters).fetchall()
                    raise sqlite3.OperationalError("disk I/O error")
                return super().execute(sql, *parameters)

        sqlite3.connect = lambda *arguments, **options: connect(*arguments, **options, factory=Connection)


def install():
    disk = Disk()
    disk.patch_sqlite()
    for name in {"write", "pwrite", "fsync", "fdatasync"} & set(dir(os)):
        disk.patch(name)
