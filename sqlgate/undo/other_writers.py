"""Tells whether somebody else's change may count in a summary without having moved it.

A row's transaction id cannot say that it came before the undone transaction, since an older transaction can commit
later, and a deleted row has none to read. So the old value is trusted only on evidence that needs no order:

- Its triggers write the summary's row for every change that could count, and nobody has written that row since.
- Or no row of any age can count in it, and its triggers take no notice of a row that goes.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Final, NamedTuple

from sqlgate.rows.model import fields_of
from sqlgate.undo.database import Parameters, Refused
from sqlgate.undo.plan import Plan, Reversal
from sqlgate.undo.tables import NUMBER, UNKNOWN, Place, Row, Table, Tables, all_hold, picker
from sqlgate.undo.upkeep import Upkeep

_OTHER_ROW: Final = "where a row that is not put back may count in it"
_REMOVED_ROW: Final = "where a row that has since been deleted or changed may count in it"
_XID_MASK: Final = 2**32 - 1
"""A row has only the low 32 bits of its transaction's id."""


class _Tie(NamedTuple):
    """A row of the source may count in a summary if each operator holds between these columns of the two."""

    columns: list[str]
    operators: list[str]
    fields: list[str]


class OtherWriters:
    """For one statement's part in the summaries of one table. In its SQL, `u` is a summary and `t` a counted row."""

    def __init__(self, tables: Tables, plan: Plan, table: Table, upkeep: Upkeep) -> None:
        self._tables, self._plan, self._table, self._upkeep = tables, plan, table, upkeep
        self._source = source = upkeep.source
        self._ties = _ties(table, upkeep)
        self._turns = {xid & _XID_MASK: turn for turn, xid in enumerate(reversed(plan.xids))}
        reversals = plan.reversals.get(source, [])
        self._put_back = [one for one in reversals if not one.conflict and source not in plan.left]
        self._skipped = [one for one in reversals if one.conflict or source in plan.left]

    def suspects(self, summaries: Sequence[Reversal]) -> dict[Reversal, str]:
        """Those whose old value may be wrong, and why."""
        try:
            with self._tables.database.savepoint():
                found = self._suspects(self._without_replaced(summaries))
        except Refused as error:
            found = dict.fromkeys(summaries, f"which cannot be read or locked: {error}")
        return {one: f"a trigger keeps it from {self._source.name}, {found[one]}" for one in summaries if one in found}

    def summaries_of(self, counted: Sequence[Reversal]) -> list[tuple[Place, Row]]:
        """The present rows in which these rows of the source may count."""
        parameters, fields = Parameters(), self._fields(uses_bound=False)
        rows = [row for row in _versions(counted) if all(row[at] is not UNKNOWN for at in fields)]
        sql = f"""SELECT u.tableoid, u.ctid, ROW(u.*)::text FROM {self._table.relation.only} AS u WHERE EXISTS
            (SELECT FROM {self._source.rows_sql(parameters, fields, rows)} AS t WHERE {self._is_tied()})"""
        found = self._tables.database.ask(sql, parameters)
        return [(Place(oid, ctid), tuple(fields_of(text or b""))) for oid, ctid, text in found]

    def _suspects(self, summaries: list[Reversal]) -> dict[Reversal, str]:
        if not summaries:
            return {}
        if not self._upkeep.always_writes:
            # A transaction that is still open holds no lock on a summary that it did not move.
            self._tables.keep_writers_out(self._source)
        writers = self._last_writers(summaries)
        untouched = self._untouched(writers) | self._deleted_with_parent(summaries)
        exposed = [one for one in summaries if one not in untouched]
        counting = self._counting(summaries, _versions(self._skipped))
        if self._upkeep.counts_removals and not self._is_one_to_one():
            return dict.fromkeys(exposed, _REMOVED_ROW) | dict.fromkeys(counting, _OTHER_ROW)
        # Somebody else may have written a row shortly before an undone transaction changed it.
        restored = [] if self._is_one_to_one() else [one.wanted for one in self._put_back if one.wanted]
        counting |= self._counting(exposed, restored) | self._counting_present_rows(exposed)
        return dict.fromkeys(self._with_vanished_rows(writers), _REMOVED_ROW) | dict.fromkeys(counting, _OTHER_ROW)

    def _without_replaced(self, summaries: Sequence[Reversal]) -> list[Reversal]:
        """Without a primary key, an update is a delete and an insert, and the summary's row is not lost."""
        if self._upkeep.column is not None or not self._upkeep.link:
            return list(summaries)
        subject = picker(self._table.positions(name for name, _ in self._upkeep.link))
        its = self._plan.reversals.get(self._table, ())
        staying = {subject(one.wanted) for one in its if one.wanted and not one.conflict and not self._table.key}
        return [one for one in summaries if subject(one.row) not in staying]

    def _is_one_to_one(self) -> bool:
        """Whether only triggers changed the summaries, each for the one row that it is about."""
        key, fields = self._source.key, self._source.positions(field for _, field in self._upkeep.link)
        return bool(key) and set(key) <= set(fields) and self._table.name not in self._plan.named

    def _last_writers(self, summaries: Sequence[Reversal]) -> dict[Reversal, int]:
        """Each one's `xmin`, where that is of use."""
        present = {one.place: one for one in summaries if one.place}
        if not (present and self._upkeep.always_writes):
            return {}
        parameters = Parameters()
        given = self._table.rows_sql(parameters, [], [], list(present))
        sql = f"""SELECT t.tableoid, t.ctid, t.xmin FROM {self._table.relation.only} AS t
            JOIN {given} AS u ON t.ctid = u.ctid AND t.tableoid = u.tableoid"""
        found = self._tables.database.ask(sql, parameters)
        return {present[Place(oid, ctid)]: int(xid or 0) for oid, ctid, xid in found}

    def _untouched(self, writers: dict[Reversal, int]) -> set[Reversal]:
        """Those last written by the first undone transaction that bore on them. A second may hide another's write."""
        if self._source in self._plan.incomplete:
            return set()
        own = [one for one, xid in writers.items() if xid in self._turns and one.since & _XID_MASK in (0, xid)]
        if len(self._turns) == 1 or not self._upkeep.reads_source:
            return set(own)
        # A row that did not move a summary when it was written may have come to count in its old value since.
        parameters = Parameters()
        rows = [(row, self._turns[one.since & _XID_MASK]) for one in self._put_back for row in _versions([one])]
        row_turn = _by_number(parameters, "t", [turn for _, turn in rows])
        is_earlier = f"{row_turn} < {_by_number(parameters, 'u', [self._turns[writers[one]] for one in own])}"
        return set(own) - self._matching(own, [row for row, _ in rows], parameters, is_earlier, uses_bound=False)

    def _deleted_with_parent(self, summaries: Sequence[Reversal]) -> set[Reversal]:
        """No row can have counted in these since: a foreign key would have refused it."""
        if len(self._ties) != 1 or self._source in self._plan.incomplete:
            return set()
        tie, found = self._ties[0], set()
        deleted = [one for one in summaries if one.operation == "insert"]
        for key in (key for key in self._source.outgoing if deleted and key.child_columns == tie.fields):
            parent = self._tables[key.parent.root]
            of_parent = picker(parent.positions(key.parent_columns))
            of_summary = picker(self._table.positions(tie.columns))
            its = self._plan.reversals.get(parent, ())
            gone = {(of_parent(one.row), one.until) for one in its if one.operation == "insert" and not one.conflict}
            found |= {one for one in deleted if (of_summary(one.row), one.since) in gone}
        return found

    def _with_vanished_rows(self, writers: dict[Reversal, int]) -> set[Reversal]:
        """Those last written by somebody else, for a row that is no longer there to be checked."""
        if self._put_back and all(one.operation == "insert" for one in self._put_back):
            return set()  # the undo takes nothing out of them
        others, parameters = [one for one, xid in writers.items() if xid not in self._turns], Parameters()
        is_theirs = f"t.xmin::text::int8 = {_by_number(parameters, 'u', [writers[one] for one in others])}"
        return set(others) - self._matching(others, None, parameters, is_theirs, uses_bound=False)

    def _counting(self, summaries: Sequence[Reversal], rows: Sequence[Row]) -> set[Reversal]:
        return self._matching(summaries, rows, Parameters(), "true", uses_bound=True)

    def _counting_present_rows(self, summaries: Sequence[Reversal]) -> set[Reversal]:
        parameters, stays = Parameters(), "true"
        if places := [one.place for one in self._put_back if one.place]:
            put_back = self._source.rows_sql(parameters, [], [], places)
            stays = f"NOT EXISTS (SELECT FROM {put_back} AS p WHERE (p.tableoid, p.ctid) = (t.tableoid, t.ctid))"
        return self._matching(summaries, None, parameters, stays, uses_bound=True)

    def _matching(
        self,
        summaries: Sequence[Reversal],
        rows: Sequence[Row] | None,
        parameters: Parameters,
        test: str,
        *,
        uses_bound: bool,
    ) -> set[Reversal]:
        """The summaries that are tied to one of the rows which passes the test. None stands for the present rows."""
        if not summaries or (rows is not None and not rows):
            return set()
        table, source, upkeep = self._table, self._source, self._upkeep
        columns = {at for tie in self._ties for at in table.positions(tie.columns)}
        fields = self._fields(uses_bound=uses_bound)
        if uses_bound and upkeep.bound and upkeep.column is not None:
            (field,), (old,) = (
                source.compared("t", [upkeep.bound.field]),
                table.compared("u", [table.names[upkeep.column]]),
            )
            test += f" AND coalesce({field} {upkeep.bound.operator} {old}, {field} IS NOT NULL)"
            columns.add(upkeep.column)
        olds = [one.wanted or one.row for one in summaries]
        if _has_unknown(olds, columns) or _has_unknown(rows or (), fields):
            return set(summaries)
        counted = source.relation.only if rows is None else source.rows_sql(parameters, fields, rows)
        sql = f"""SELECT u.{NUMBER} FROM {table.rows_sql(parameters, sorted(columns), olds)} AS u
            WHERE EXISTS (SELECT FROM {counted} AS t WHERE {self._is_tied()} AND {test})"""
        return {summaries[int(number or 0) - 1] for (number,) in self._tables.database.ask(sql, parameters)}

    def _fields(self, *, uses_bound: bool) -> list[int]:
        names = {field for tie in self._ties for field in tie.fields}
        if uses_bound and self._upkeep.bound:
            names.add(self._upkeep.bound.field)
        return sorted(self._source.positions(names))

    def _is_tied(self) -> str:
        tests = (
            all_hold(self._table.compared("u", tie.columns), tie.operators, self._source.compared("t", tie.fields))
            for tie in self._ties
        )
        return f"({' OR '.join(tests) or 'true'})"


def _ties(table: Table, upkeep: Upkeep) -> list[_Tie]:
    """By the trigger's code, or else by foreign keys. With none, any row may count."""
    if link := upkeep.link:
        return [_Tie([name for name, _ in link], ["="] * len(link), [field for _, field in link])]
    if any(key.parent.root == table.relation.oid for key in table.outgoing):  # a tree may pass values up
        return []
    keys = (key for key in upkeep.source.outgoing if key.parent.root == table.relation.oid)
    return [_Tie(key.parent_columns, key.operators, key.child_columns) for key in keys]


def _versions(reversals: Sequence[Reversal]) -> list[Row]:
    return [row for one in reversals for row in (one.expected, one.wanted) if row]


def _has_unknown(rows: Iterable[Row], positions: Collection[int]) -> bool:
    return any(row[at] is UNKNOWN for row in rows for at in positions)


def _by_number(parameters: Parameters, alias: str, values: Sequence[int]) -> str:
    """SQL for the value that belongs to a row of `Table.rows_sql`."""
    return f"({parameters.array(values, 'int8')})[{alias}.{NUMBER}]"
