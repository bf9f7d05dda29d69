"""Finds the rows that were written after an undone transaction, by the transaction id that each row carries."""

from collections.abc import Collection, Sequence
from typing import Final

from sqlgate.rows.model import fields_of
from sqlgate.undo.database import Parameters
from sqlgate.undo.plan import Plan, Reversal
from sqlgate.undo.tables import NUMBER, UNKNOWN, Place, Row, Table, Tables, all_hold
from sqlgate.undo.upkeep import Upkeep

_NEXT_XID: Final = "(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::int8)"
_WRITER: Final = f"({_NEXT_XID} - (({_NEXT_XID} - t.xmin::text::int8) & 4294967295))"
"""A row has only the low 32 bits of its transaction's id."""


class LaterRows:
    def __init__(self, tables: Tables, plan: Plan) -> None:
        self._database, self._plan = tables.database, plan

    def counting_in(self, table: Table, summaries: Sequence[Reversal], upkeep: Upkeep) -> set[Reversal]:
        """The summaries in which a row of the source may count that their old values know nothing of."""
        source, plan = upkeep.source, self._plan
        rows = [one.wanted or one.row for one in summaries]
        test, own, fields = _relation(table, upkeep, "u", "t")
        if upkeep.bound and upkeep.column is not None:
            (field,), (old,) = (
                source.compared("t", [upkeep.bound.field]),
                table.compared("u", [table.names[upkeep.column]]),
            )
            test += f" AND coalesce({field} {upkeep.bound.operator} {old}, {field} IS NOT NULL)"
            own, fields = sorted({*own, upkeep.column}), sorted({*fields, *source.positions([upkeep.bound.field])})
        its = plan.reversals.get(source, [])
        applied = [] if source in plan.left else [one for one in its if not one.conflict]
        # A row that an undone transaction first changed later than the summary may have been written in between.
        turn = {xid: number for number, xid in enumerate(reversed(plan.xids))}
        known = [(one.wanted, turn[one.since]) for one in applied if one.wanted]
        skipped = its if source in plan.left else [one for one in its if one.conflict]
        known += [(row, len(turn)) for one in skipped for row in (one.expected, one.wanted) if row]
        if any(row[at] is UNKNOWN for row in rows for at in own) or any(
            row[at] is UNKNOWN for row, _ in known for at in fields
        ):
            return set(summaries)

        parameters = Parameters()
        given = table.rows_sql(parameters, own, rows)
        # A transaction that got its id earlier can write later. If it touched the summary's row, that row shows it.
        writers = self._writers(table, summaries)
        starts = [min(one.since, writers.get(one.place, one.since)) for one in summaries]
        is_later = f"{_WRITER} >= {min(starts)} AND {_WRITER} >= {_of_summary(parameters, starts)}"
        if source not in plan.incomplete:
            is_later += f" AND {_WRITER} <> {_of_summary(parameters, [one.since for one in summaries])}"
        put_back = source.rows_sql(parameters, [], [], places) if (places := _places(applied)) else ""
        if put_back:
            is_later += (
                f" AND NOT EXISTS (SELECT FROM {put_back} AS p WHERE (p.tableoid, p.ctid) = (t.tableoid, t.ctid))"
            )
        queries = [f"{source.relation.only} AS t WHERE {test} AND {is_later}"]
        turns = [turn[one.since] for one in summaries]
        if known := [(row, its_turn) for row, its_turn in known if its_turn > min(turns)]:
            kept = source.rows_sql(parameters, fields, [row for row, _ in known])
            its_turn = f"({parameters.array((each for _, each in known), 'int8')})[t.{NUMBER}]"
            queries.append(f"{kept} AS t WHERE {test} AND {its_turn} > {_of_summary(parameters, turns)}")
        sql = " UNION ".join(
            f"SELECT u.{NUMBER} FROM {given} AS u WHERE EXISTS (SELECT FROM {each})" for each in queries
        )
        return {summaries[int(number or 0) - 1] for (number,) in self._database.ask(sql, parameters)}

    def rewritten(self, table: Table, summaries: Sequence[Reversal], source: Table) -> set[Reversal]:
        """Those that somebody else has written since, with the same values. Nothing else shows a later delete."""
        writers, own = self._writers(table, summaries), self._own_writers(source)
        return {one for one in summaries if one.place and writers.get(one.place) not in own}

    def summaries_of(self, table: Table, upkeep: Upkeep, counted: Collection[Reversal]) -> dict[Row, bool]:
        """The rows in which these rows of the source count, and whether somebody else has written each since."""
        test, _, fields = _relation(table, upkeep, "t", "u")
        sides = (row for one in counted for row in (one.expected, one.wanted) if row)
        rows = [row for row in sides if all(row[at] is not UNKNOWN for at in fields)]
        parameters = Parameters()
        own = parameters.array(self._own_writers(upkeep.source), "int8")
        sql = f"""SELECT ROW(t.*)::text, {_WRITER} > {min(one.since for one in counted)} AND {_WRITER} <> ALL ({own})
            FROM {table.relation.only} AS t
            WHERE EXISTS (SELECT FROM {upkeep.source.rows_sql(parameters, fields, rows)} AS u WHERE {test})"""
        return {tuple(fields_of(text or b"")): flag == b"t" for text, flag in self._database.ask(sql, parameters)}

    def _own_writers(self, source: Table) -> set[int]:
        """What a savepoint wrote carries an id of its own, which only its rows can tell."""
        return {*self._plan.xids, *self._writers(source, self._plan.reversals.get(source, ())).values()}

    def _writers(self, table: Table, reversals: Sequence[Reversal]) -> dict[Place | None, int]:
        if not (places := _places(reversals)):
            return {}
        parameters = Parameters()
        sql = f"""SELECT t.tableoid, t.ctid, {_WRITER} FROM {table.relation.only} AS t
            JOIN {table.rows_sql(parameters, [], [], places)} AS u ON t.ctid = u.ctid AND t.tableoid = u.tableoid"""
        return {Place(oid, ctid): int(xid or 0) for oid, ctid, xid in self._database.ask(sql, parameters)}


def _places(reversals: Sequence[Reversal]) -> list[Place]:
    return [one.place for one in reversals if one.place]


def _of_summary(parameters: Parameters, numbers: Sequence[int]) -> str:
    return f"({parameters.array(numbers, 'int8')})[u.{NUMBER}]"


def _relation(table: Table, upkeep: Upkeep, summary: str, counted: str) -> tuple[str, list[int], list[int]]:
    """SQL for whether a row may count in a summary, under these aliases, and the columns that it reads of each.

    It goes by the trigger's code, or else by a foreign key. Without either, any row may.
    """
    source = upkeep.source
    ways = [([name for name, _ in upkeep.link], ["="] * len(upkeep.link), [field for _, field in upkeep.link])]
    if not upkeep.link:
        keys = [key for key in source.outgoing if key.parent.root == table.relation.oid]
        is_tree = any(key.parent.root == table.relation.oid for key in table.outgoing)
        ways = [] if is_tree else [(key.parent_columns, key.operators, key.child_columns) for key in keys]
    tests = [all_hold(table.compared(summary, own), how, source.compared(counted, its)) for own, how, its in ways]
    return (
        f"({' OR '.join(tests) or 'true'})",
        sorted({at for own, _, _ in ways for at in table.positions(own)}),
        sorted({at for _, _, its in ways for at in source.positions(its)}),
    )
