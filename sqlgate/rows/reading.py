"""Asks the two connections for row versions, within a transaction's limits on memory."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Final, NamedTuple, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from sqlgate.catalog.document import decode_json
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.rows.layout import DESCRIBE, OTHER_SERIALIZABLE, PAGES, Layout, Queries
from sqlgate.rows.trail import ROW_OVERHEAD
from sqlgate.rows.versions import Tuples, Versions
from sqlgate.sql.grammar import quote_name

Rows = Sequence[Sequence[bytes | None]]
Ask = Callable[[str, Sequence[str]], Awaitable[Rows | None]]
"""Runs a query under `layout.SETTINGS`. Gives None if it fails."""
Found = list[tuple[bytes, int, bytes | None]]
"""Each version's ctid, xmax and text."""

TOO_LARGE: Final = "the rows are larger than undo.max_size"
UNREADABLE: Final = "the gate's role may not read the table, or row security applies to that role"
_MAX_ROWS_AT_ONCE: Final = 2000  # a few milliseconds of work
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_UNKNOWN: Final = Layout(False, False, (), (), (), (), (), ())
Described = tuple[Relation, Layout, Queries]
"""With the topmost table, for a partition."""
_layouts: Final = WeakKeyDictionary[Catalog, dict[int, Described]]()


class Connections(NamedTuple):
    writer: Ask
    """In the transaction itself, which sees the new versions."""
    witness: Ask
    """Outside it, and at READ COMMITTED. It still sees the old ones."""
    in_thread: Callable[[Callable[[], Any]], Awaitable[Any]]


class Reader:
    def __init__(
        self, connections: Connections, catalog: Catalog, xid: int, room: int, *, avoids_conflicts: bool = False
    ) -> None:
        self.writer, self.witness, self._in_thread = connections
        self.catalog, self.xid, self.room = catalog, xid, room
        self._may_conflict = None if avoids_conflicts else False
        self._known = _layouts.get(catalog) or _layouts.setdefault(catalog, {})

    async def compute(
        self, rows: int, work: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        """Work on that many rows. On many it runs in a thread, or every other session would wait for it."""
        call = partial(work, *args, **kwargs)
        result: _Result = await self._in_thread(call) if rows > _MAX_ROWS_AT_ONCE else call()
        return result

    def described(self, oid: int) -> Described | None:
        """If the server has been asked already."""
        return self._known.get(oid)

    async def versions(self, relation: Relation, tuples: Tuples, *, afresh: bool = False) -> Versions:
        """With none found yet."""
        catalog = self.catalog
        if afresh or not (described := self.described(relation.oid)):
            *_, top = relation, *catalog.governors(relation)
            encoding = "SQL_ASCII" if catalog.built_in.encoding == "SQL_ASCII" else "UTF8"
            answer = await self.writer(DESCRIBE, (str(relation.oid), str(top.oid), encoding))
            layout = decode_json(answer[0][0] or b"", Layout) if answer else _UNKNOWN
            names = (quote_name(each.schema, each.name) for each in (relation, top))
            described = top, layout, Queries(layout, relation.oid, next(names), next(names), encoding)
            if answer:
                self._known[relation.oid] = described
        inserted, updated, deleted = tuples
        is_exact = not catalog.defined.catches_errors
        return Versions(relation, *described, inserted + updated, updated + deleted, updated, is_exact)

    async def pages(self, table: Versions) -> int | None:
        answer = await self.writer(PAGES, (str(table.relation.oid),))
        return int(answer[0][0] or 0) if answer else None

    async def may_conflict(self) -> bool:
        """Whether the writer, by looking at the rows of others, could fail its serializable transaction or theirs."""
        if self._may_conflict is None:
            self._may_conflict = bool(await self.writer(OTHER_SERIALIZABLE, ()))
        return self._may_conflict

    async def ask(self, side: Ask, sql: str, wanted: str, most: int = 0, xid: int = 0) -> Rows | None:
        return await side(sql, (str(xid or self.xid), str(max(self.room, 0)), wanted, str(most)))

    async def rows(self, side: Ask, table: Versions, sql: str, wanted: str, most: int | None = None) -> Found | None:
        """Unless `most` is given, a limit on memory that cuts the answer short is a gap."""
        fitting = max(self.room, 0) // ROW_OVERHEAD + 1
        if (rows := await self.ask(side, sql, wanted, min(fitting, most or fitting))) is None:
            return None
        if most is None and (len(rows) >= fitting or (rows and rows[-1][2] is None)):
            table.note_gap(TOO_LARGE)
        return await self.compute(len(rows), _found, rows)

    def keep(self, text: bytes | None) -> bytes | None:
        self.room -= len(text or b"") + ROW_OVERHEAD
        return text


def _found(rows: Rows) -> Found:
    return [(ctid or b"", int(xmax or 0), text) for ctid, xmax, text in rows]


def tid_array(ctids: Iterable[bytes]) -> str:
    return '{"' + b'","'.join(ctids).decode() + '"}'
