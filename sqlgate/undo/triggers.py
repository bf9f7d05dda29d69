"""What the owner's triggers and rules write, told from the words of their code and of the functions that it calls."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Final

from sqlgate.catalog.model import FIRST_USER_OID
from sqlgate.catalog.trigger_code import Words, Write, statements, writes
from sqlgate.undo.database import Parameters, decode, encode
from sqlgate.undo.tables import Table, Tables, Trigger

EVENTS: Final = ("insert", "update", "delete")
_CLOCKS: Final = frozenset(
    {"now", "current_timestamp", "localtimestamp", "current_date"}
    | {"clock_timestamp", "statement_timestamp", "transaction_timestamp"}
)


@dataclass
class Effect:
    """On one table."""

    columns: set[int] = field(default_factory=set)
    """Those that may be updated, other than with the time."""
    inserts: bool = False


class Triggers:
    def __init__(self, tables: Tables, candidates: Collection[Table]) -> None:
        """Code that builds a table's name as it runs is taken to update any of the `candidates`."""
        self._tables, self._candidates = tables, candidates
        self._writes: dict[str, list[Write]] = {}
        self._named: dict[str, list[tuple[int, str]]] = {}

    def effects(self, table: Table, events: Collection[str]) -> dict[Table, Effect]:
        """Of these events on the table, and of the triggers that those set off."""
        found: dict[Table, Effect] = {}
        todo = [(table, trigger) for trigger in table.triggers if set(events).intersection(trigger.events)]
        while todo:
            owner, trigger = todo.pop()
            for write in self._writes_of(trigger):
                for target in self._targets(write, owner):
                    if target not in found:
                        found[target] = Effect()
                        todo += [(target, its) for its in target.triggers]
                    if write.is_insert:
                        found[target].inserts = True
                    elif not _is_time(write):
                        found[target].columns |= _positions(target, write)
        for target, effect in found.items():
            sources = {target.names[at] for at in effect.columns}
            for _, write in self.assignments(target, "update") if sources else ():
                effect.columns |= _positions(target, write) if sources.intersection(write.value) else set()
        return {target: effect for target, effect in found.items() if effect.inserts or effect.columns}

    def assignments(self, table: Table, event: str) -> Iterator[tuple[Trigger, Write]]:
        """What triggers set in the row that is being stored, other than the time."""
        for trigger in table.triggers:
            for write in self._writes_of(trigger) if event in trigger.events else ():
                if not write.table and write.column in table.names and not _is_time(write):
                    yield trigger, write

    def overwritten(self, table: Table) -> set[str]:
        """The columns that an update's triggers set whatever they held, or only count up."""
        code = [words for each in table.triggers if "update" in each.events for words in statements(each.code)]
        set_ = {write.column for words in code for write in writes(words) if not write.table}
        read = {
            words[at + 2]
            for words in code
            for at in range(1, len(words) - 2)
            if words[at : at + 2] == ["new", "."] and words[at + 3 :] != ["+", "1"]
        }
        return {name for name in table.names if name in set_ - read}

    def _writes_of(self, trigger: Trigger) -> list[Write]:
        if trigger.code not in self._writes:
            code, called = statements(trigger.code), set[str]()
            while new := {name for words in code for name, mark in pairwise(words) if mark == "("} - called:
                called |= new
                code += [words for body in self._bodies(new) for words in statements(body)]
            found = [write for words in code for write in _writes_in(words)]
            # To delete a row and insert it again is to update it.
            deleted = {words[2] for words in code if words[:2] == ["delete", "from"] and words[2:]}
            deleted |= {words[4] for words in code if words[:2] == ["delete", "from"] and words[3:4] == ["."]}
            again = [Write(one.table, None, ()) for one in found if one.is_insert and deleted.intersection(one.table)]
            self._writes[trigger.code] = found + again
        return self._writes[trigger.code]

    def _bodies(self, names: Collection[str]) -> list[str]:
        parameters = Parameters()
        sql = f"""SELECT coalesce(pg_get_function_sqlbody(oid), prosrc) FROM pg_proc
            WHERE oid >= {FIRST_USER_OID} AND proname = ANY ({parameters.array(names, "name")})"""
        return [decode(body) for (body,) in self._tables.database.ask(sql, parameters)]

    def _targets(self, write: Write, owner: Table) -> list[Table]:
        if not write.table:
            return []
        if (name := write.table[-1]) not in self._named:
            sql = """SELECT DISTINCT coalesce(pg_partition_root(c.oid), c.oid)::oid, nspname
                FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                WHERE relname = $1 AND relkind IN ('r', 'p') ORDER BY 1"""
            found = self._tables.database.ask(sql, [encode(name)])
            self._named[name] = [(int(decode(oid)), decode(schema)) for oid, schema in found]
        if named := self._named[name]:
            # With a schema for each tenant, a bare name has many namesakes.
            changed = (table.relation.schema for table in self._candidates)
            schemas = write.table[-2:-1] or {owner.relation.schema, *changed}
            oids = [oid for oid, schema in named if schema in schemas] or [oid for oid, _ in named]
            return [self._tables[oid] for oid in oids]
        return [] if write.is_insert else [table for table in self._candidates if table is not owner]


def _writes_in(words: Words) -> list[Write]:
    """SQL that is put together from pieces may update anything, if one of them says so."""
    found = list(writes(words))
    pieces = (word[1:].lower().split() for word in words if word.startswith("'"))
    is_built = "|" in words and any(piece[:1] == ["update"] for piece in pieces) and words[0] != "insert"
    return found or [Write(["?"], None, ())] * is_built


def _positions(table: Table, write: Write) -> set[int]:
    return {at for at, name in enumerate(table.names) if write.column in (None, name) and at not in table.key}


def _is_time(write: Write) -> bool:
    return write.column is not None and not _CLOCKS.isdisjoint(write.value[:3]) and "new" not in write.value[:3]
