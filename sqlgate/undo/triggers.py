"""What the owner's triggers and rules write, told from the words of their code and of the functions that it calls."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Final

from sqlgate.catalog.model import FIRST_USER_OID
from sqlgate.catalog.trigger_code import Code, Words, Write, statements, writes
from sqlgate.catalog.walk import BODY
from sqlgate.undo.database import decode, encode
from sqlgate.undo.tables import Table, Tables, Trigger
from sqlgate.undo.upkeep import Upkeep, is_time, upkeep_of

EVENTS: Final = ("insert", "update", "delete")
_ATTACHED: Final = """SELECT code, json_agg(DISTINCT jsonb_build_array(root.oid, nspname)) FROM (
        SELECT tgrelid, prosrc FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
        WHERE NOT tgisinternal AND tgenabled IN ('O', 'A')
        UNION SELECT ev_class, coalesce(substring(pg_get_ruledef(oid) FROM ' DO +(?:INSTEAD)?(.*)'), '') FROM pg_rewrite
        WHERE ev_type <> '1' AND ev_enabled IN ('O', 'A')
    ) AS attached (relation, code)
        JOIN pg_class root ON root.oid = coalesce(pg_partition_root(relation), relation) AND relkind IN ('r', 'p')
        JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relpersistence <> 't' GROUP BY code ORDER BY code"""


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
        self._code: dict[str, Code] = {}
        self._writes: dict[str, list[Write]] = {}
        self._functions: dict[str, list[str]] = {}
        self._overwritten: dict[Table, set[str]] = {}
        self._upkeep: dict[Table, list[Upkeep]] = {}
        self._named: dict[str, list[tuple[int, str]]] = {}

    def effects(self, table: Table, events: Collection[str]) -> dict[Table, Effect]:
        """Of these events on the table, and of the triggers that those set off."""
        found: dict[Table, Effect] = {}
        todo = [(table, trigger) for trigger in table.triggers if set(events).intersection(trigger.events)]
        while todo:
            owner, trigger = todo.pop()
            for write in self._changes_of(trigger):
                for target in self._targets(write, owner):
                    if target not in found:
                        found[target] = Effect()
                        todo += [(target, its) for its in target.triggers]
                    if write.is_insert:
                        found[target].inserts = True
                    elif not is_time(write):
                        found[target].columns |= _positions(target, write)
        for target, effect in found.items():
            effect.columns |= self.set_from(target, effect.columns)
        return {target: effect for target, effect in found.items() if effect.inserts or effect.columns}

    def assignments(self, table: Table, event: str) -> Iterator[tuple[Trigger, Write]]:
        """What triggers set in the row that is being stored, other than the time."""
        for trigger in table.triggers:
            for write in self._changes_of(trigger) if event in trigger.events else ():
                if not write.table and write.column in table.names and not is_time(write):
                    yield trigger, write

    def set_from(self, table: Table, columns: Collection[int]) -> set[int]:
        """The columns that an update's triggers work out from these, in the same row."""
        names, found = {table.names[at] for at in columns}, set[int]()
        for _, write in self.assignments(table, "update") if names else ():
            found |= _positions(table, write) if names.intersection(write.value) else set()
        return found

    def overwritten(self, table: Table) -> set[str]:
        """The columns that an update's triggers set whatever they held, or only count up."""
        if table not in self._overwritten:
            code = [words for each in table.triggers if "update" in each.events for words in statements(each.code)]
            set_ = {write.column for words in code for write in writes(words) if not write.table}
            read = {
                words[at + 2]
                for words in code
                for at in range(1, len(words) - 2)
                if words[at : at + 2] == ["new", "."] and words[at + 3 :] != ["+", "1"]
            }
            self._overwritten[table] = set(table.names) & (set_ - read)
        return self._overwritten[table]

    def upkeep(self, table: Table) -> list[Upkeep]:
        """How the triggers of any table keep summaries in this one."""
        if table not in self._upkeep:
            self._upkeep[table] = [
                upkeep
                for source in dict.fromkeys((*self._candidates, *self._naming(table)))
                for trigger in source.triggers
                if (its := [one for one in self._writes_of(trigger.code) if self._is_to(table, one, source)])
                for upkeep in upkeep_of(source, trigger, self.code_of(trigger), table, its)
            ]
        return self._upkeep[table]

    def accumulated(self, table: Table) -> set[int]:
        """The summaries from which a trigger may never take a row out again, as with `greatest`."""
        return {each.column for each in self.upkeep(table) if each.column is not None and not each.is_recomputed}

    def code_of(self, trigger: Trigger) -> Code:
        return self._read(trigger.code)

    def _read(self, source: str) -> Code:
        if source not in self._code:
            self._code[source] = Code(source, self._bodies)
        return self._code[source]

    def _writes_of(self, source: str) -> list[Write]:
        if source not in self._writes:
            self._writes[source] = [write for words in self._read(source).statements for write in _writes_in(words)]
        return self._writes[source]

    def _changes_of(self, trigger: Trigger) -> list[Write]:
        """To delete a row and insert it again is to update it."""
        found, deleted = self._writes_of(trigger.code), self.code_of(trigger).deleted
        return found + [
            Write(one.table, None, ()) for one in found if one.is_insert and deleted.intersection(one.table)
        ]

    def _bodies(self, name: str) -> list[str]:
        if name not in self._function_names:
            return []
        if name not in self._functions:
            sql = f"SELECT {BODY} FROM pg_proc WHERE oid >= {FIRST_USER_OID} AND proname = $1"
            self._functions[name] = [decode(body) for (body,) in self._tables.database.ask(sql, [encode(name)])]
        return self._functions[name]

    @cached_property
    def _function_names(self) -> set[str]:
        sql = f"SELECT DISTINCT proname FROM pg_proc WHERE oid >= {FIRST_USER_OID}"
        return {decode(name) for (name,) in self._tables.database.ask(sql)}

    @cached_property
    def _attached(self) -> dict[str, list[tuple[int, str, Words]]]:
        """By a written table's name: each table whose trigger or rule writes it, its schema, and the name in full."""
        found = defaultdict[str, list[tuple[int, str, Words]]](list)
        for code, owners in self._tables.database.ask(_ATTACHED):
            for name in {tuple(write.table) for write in self._writes_of(decode(code)) if write.table}:
                found[name[-1]] += [(int(oid), schema, name) for oid, schema in json.loads(decode(owners))]
        return found

    def _naming(self, table: Table) -> list[Table]:
        """The tables whose triggers write to it. Each tenant's schema is taken to keep to its own namesake."""
        own = table.relation.schema
        attached = self._attached.get(table.relation.name, [])
        others = {schema for _, schema in self._namesakes(table.relation.name)} - {own} if attached else set()
        return [self._tables[oid] for oid, schema, name in attached if own in name[-2:-1] or schema not in others]

    def _is_to(self, table: Table, write: Write, source: Table) -> bool:
        name = write.table[-1] if write.table else ""
        if name == table.relation.name:
            return write.table[-2:-1] in ([], [table.relation.schema]) or not write.table[-2].isidentifier()
        is_built = bool(name) and not name.isidentifier()
        return is_built and source in self._candidates and table in self._targets(write, source)

    def _namesakes(self, name: str) -> list[tuple[int, str]]:
        if name not in self._named:
            sql = """SELECT DISTINCT coalesce(pg_partition_root(c.oid), c.oid)::oid, nspname
                FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                WHERE relname = $1 AND relkind IN ('r', 'p') ORDER BY 1"""
            found = self._tables.database.ask(sql, [encode(name)])
            self._named[name] = [(int(decode(oid)), decode(schema)) for oid, schema in found]
        return self._named[name]

    def _targets(self, write: Write, owner: Table) -> list[Table]:
        if not write.table:
            return []
        if named := self._namesakes(write.table[-1]):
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
    return found or (_joined(words) or [Write(["?"], None, ())] if is_built else [])


def _joined(words: Words) -> list[Write]:
    """Its writes, if the pieces make a whole statement. What is not a string is taken to be a name."""
    words = words[: words.index("using")] if "using" in words else words
    runs = groupby(words, key=lambda word: word.startswith("'") or word == "|")
    text = "".join("".join(word[1:] for word in run) if is_text else " %I " for is_text, run in runs)
    found = [write for each in statements(text.replace("''", "'")) for write in writes(each)]
    return found if all(write.condition for write in found) else []


def _positions(table: Table, write: Write) -> set[int]:
    return {at for at, name in enumerate(table.names) if write.column in (None, name) and at not in table.key}
