"""Where the upstream password comes from: a command, the connection string, or the password file."""

import asyncio
import contextlib
import os
import re
import signal
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Final

from sqlgate.errors import SqlgateError
from sqlgate.wire import startup
from sqlgate.wire.conninfo import DEFAULT_SOCKET_FOLDERS, Address, Upstream

COMMAND_SECONDS = 30.0
_FIELD: Final = r"((?:\\.|[^:\\])*)"
_ENTRY: Final = re.compile(":".join([_FIELD] * 5))


async def find_password(upstream: Upstream, address: Address) -> str:
    if upstream.password_command:
        return await _from_command(upstream.password_command)
    password = upstream.password or _from_file(upstream, address)
    if not password:
        raise SqlgateError(
            "the server asks for a password, and none is in the connection string, "
            f"PGPASSWORD, {upstream.passfile} or password_command"
        )
    return password


async def _from_command(command: str) -> str:
    # What it prints on stderr may hold secrets, so that goes nowhere.
    process = await asyncio.create_subprocess_shell(
        command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, start_new_session=True
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), COMMAND_SECONDS)
    except BaseException as error:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        if isinstance(error, TimeoutError):
            raise SqlgateError(f"password_command did not finish in {COMMAND_SECONDS:g} seconds") from None
        raise
    if process.returncode:
        raise SqlgateError(f"password_command exited with status {process.returncode}; run it to see why")
    password = startup.decode(output).rstrip("\r\n")
    if not password:
        raise SqlgateError("password_command printed no password")
    return password


def _from_file(upstream: Upstream, address: Address) -> str:
    try:
        path = Path(upstream.passfile).expanduser()
        if path.stat().st_mode & 0o077:
            raise SqlgateError(f"the password file {path} is open to others: its mode must be 0600")
        lines = startup.decode(path.read_bytes()).split("\n")
    except (OSError, RuntimeError):  # RuntimeError: the user has no home
        return ""
    host = "localhost" if address.host in DEFAULT_SOCKET_FOLDERS else address.host
    wanted = (host, str(address.port), upstream.dbname, upstream.user)
    for line in lines:
        if entry := _ENTRY.match(line.rstrip("\r")):
            *fields, password = entry.groups()
            if all(field == "*" or _unescape(field) == want for field, want in zip(fields, wanted, strict=True)):
                return _unescape(password)
    return ""


def _unescape(field: str) -> str:
    return re.sub(r"\\(.)", r"\1", field)
