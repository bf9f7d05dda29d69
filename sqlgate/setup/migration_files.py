"""Migration files, as `check` reads them and as a person approves them ahead of time."""

import asyncio
import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from sqlgate.admission.migrations.foresight import Foresight
from sqlgate.admission.migrations.model import Concern
from sqlgate.admission.migrations.weighing import Scales
from sqlgate.admission.permit import Statement
from sqlgate.catalog import queries
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.policy import units
from sqlgate.rows.reading import Rows
from sqlgate.sql.plannable import plannable
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.link import UpstreamError
from sqlgate.wire.own_connection import OwnConnection

_SETTINGS = queries.SETTINGS | {"default_transaction_read_only": "on", "lock_timeout": "1s"}
# pg_dump puts this command for psql at the top of a script, and lifts it at the end.
_RESTRICT = re.compile(rb"(?:--[^\n]*\n|\s)*+\\restrict (\w+)")


def checked_script(script: bytes, most: int, name: str = "the SQL") -> bytes:
    script = script.removeprefix(b"\xef\xbb\xbf")
    if guard := _RESTRICT.match(script):
        script = re.sub(rb"(?m)^\\(?:un)?restrict %b\r?$" % guard[1], b"", script)
    if not script.strip():
        raise SqlgateError("there is no SQL to check" if name == "the SQL" else f"{name} is empty")
    if b"\0" in script:
        raise SqlgateError(f"{name} holds a NUL byte, which no client can send")
    if len(script) > most:
        raise SqlgateError(f"{name} is over max_statement_size, {units.format_size(most)}")
    return script


def read_scripts(paths: Sequence[Path], most: int) -> list[bytes]:
    try:
        with contextlib.ExitStack() as opened:
            return [checked_script(opened.enter_context(p.open("rb")).read(most + 4), most, str(p)) for p in paths]
    except OSError as error:
        raise SqlgateError(f"cannot read {error.filename}: {error.strerror}") from None


class LiveScales:
    """Asks the database how large its tables are. It plans statements, and runs none."""

    def __init__(self, runner: asyncio.Runner, connection: OwnConnection) -> None:
        self._runner, self._connection = runner, connection

    def standing(self, statement: Statement, foresight: Foresight) -> list[Concern]:
        judge, migration = statement.stamp.judge, statement.admission.effects.migration
        if not (migration and migration.concerns and (policy := judge.agent.migrations)):
            return []
        scales = Scales(judge.permissions, policy, self._ask, foresight.made, foresight.new_tables, assumes_worst=True)
        return self._runner.run(scales.standing(migration.concerns, lambda: self._plan(statement)))

    async def _ask(self, sql: str) -> Rows | None:
        try:
            return await self._connection.fetch(sql)
        except UpstreamError:
            return None

    async def _plan(self, statement: Statement) -> Any:
        with contextlib.suppress(Refusal):  # it has a claim to be filled in
            if query := plannable(statement.query()):
                rows = await self._ask(f"EXPLAIN (FORMAT JSON) {query.decode()}")
                return rows and msgspec.json.decode(rows[0][0] or b"")
        return None


@contextlib.contextmanager
def live_scales(upstream: Upstream) -> Iterator[LiveScales]:
    """It connects only if it is asked."""
    with asyncio.Runner() as runner, contextlib.closing(OwnConnection(upstream, _SETTINGS)) as connection:
        yield LiveScales(runner, connection)
