"""The smallest allowlists that cover recorded traffic.

Gate 1 itself decides what a statement needs: a right stays only if the statement is denied without it.
"""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, NamedTuple

import tomlkit

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import ROW_CHANGES, Permissions, may_cause
from sqlgate.admission.permit import Stamp
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.policy.file import LoadedPolicy
from sqlgate.policy.model import Agent
from sqlgate.policy.names import NamePattern
from sqlgate.replay.recorded_context import RecordedContext, RecordedContexts
from sqlgate.replay.recorded_statement import admit
from sqlgate.replay.selection import OnSegment
from sqlgate.replay.stream import EventEntry, StatementEntry, VerdictEntry, entries, moment
from sqlgate.sql.grammar import quote_name

_CALL: Final = "call"
_ORDER: Final = ("select", "insert", "update", "delete", "truncate", "create", "alter", "drop")
_MAX_REFUSALS: Final = 200
_MAX_SHAPES: Final = 100_000
Lineage = tuple[tuple[str, str], ...]


class Right(NamedTuple):
    pattern: NamePattern
    operation: str  # or `_CALL`, of a function


def _named(schema: str, name: str) -> NamePattern:
    return NamePattern.parse(quote_name(name) if schema == "public" else quote_name(schema, name))


def _by_table(rights: Iterable[Right]) -> dict[NamePattern, frozenset[str]]:
    tables: dict[NamePattern, frozenset[str]] = defaultdict(frozenset)
    for pattern, operation in rights:
        if operation != _CALL:
            tables[pattern] |= {operation}
    return dict(tables)


def _holding(agent: Agent, rights: Iterable[Right]) -> Agent:
    functions = tuple(pattern for pattern, operation in rights if operation == _CALL)
    return agent.model_copy(update={"tables": _by_table(rights), "functions": functions, "side_effects": {}})


@dataclass
class Needs:
    rights: set[Right] = field(default_factory=set)
    caused: set[tuple[Lineage, str, str]] = field(default_factory=set)
    """Committed changes that no statement asked for: the table's lineage, its name, the operation."""

    def side_effects(self) -> set[Right]:
        agent = _holding(Agent(), self.rights)
        return {
            Right(_named(*next((n for n in lineage if ".".join(n) == shown_as), lineage[0])), operation)
            for lineage, shown_as, operation in self.caused
            if operation not in may_cause(agent, lineage)
        }


class Learner:
    def __init__(self) -> None:
        self.needs: dict[str, Needs] = defaultdict(Needs)
        self.refused: Counter[tuple[str, str, str]] = Counter()
        """By agent, rule and normalized text."""
        self.unreadable = 0
        """Statements whose details were pruned."""
        self._contexts = RecordedContexts()
        self._covered: set[int] = set()

    def read(self, state_dir: Path, agents: Iterable[str], since: int, on_segment: OnSegment) -> None:
        names = set(agents)
        for entry in entries(state_dir, on_segment):
            if isinstance(entry, EventEntry):
                self._contexts.note(entry)
            elif entry.record.agent in names and moment(entry) >= since:
                if isinstance(entry, StatementEntry):
                    self._statement(entry)
                elif entry.outcome == "committed":
                    self._measured(entry)

    def _statement(self, entry: StatementEntry) -> None:
        record, row = entry.record, entry.row
        if row.outcome == "failed":
            return
        if row.rule not in ("allowed", "dry_run"):
            key = record.agent, row.rule, record.sql
            self.refused[key if key in self.refused or len(self.refused) < _MAX_REFUSALS else ("", "", "")] += 1
        elif entry.details is None or (context := self._contexts.of(entry.chain, record)) is None:
            self.unreadable += 1
        else:
            # A sequence is named by a constant, which normalizing erases.
            text = entry.details.sql if "val" in record.sql.lower().replace("values", "") else record.sql
            shape = hash((record.agent, text, entry.runs, record.tables, context.search_path))
            if shape not in self._covered:
                if len(self._covered) >= _MAX_SHAPES:
                    self._covered.clear()
                self._covered.add(shape)
                self._cover(entry, context, self.needs[record.agent].rights)

    def _cover(self, entry: StatementEntry, context: RecordedContext, rights: set[Right]) -> None:
        def suffices(more: Iterable[Right]) -> bool:
            judge = Judge(Permissions(_holding(context.agent, [*rights, *more]), context.catalog), context.search_path)
            try:
                admit(Stamp(judge, context.codec), entry)
            except (Refusal, SqlgateError):
                return False
            return True

        if suffices(()):
            return
        exact = list(_exact_rights(entry, context))
        kept = exact if suffices(exact) else [*_written_rights(context.agent), *exact]
        if suffices(kept):
            for right in list(kept):
                fewer = kept.copy()
                fewer.remove(right)
                kept = fewer if suffices(fewer) else kept
            rights.update(kept)

    def _measured(self, measured: VerdictEntry) -> None:
        if delta := measured.delta:
            self.needs[measured.record.agent].caused.update(
                (table.lineage, table.shown_as, operation)
                for table, counts in delta.rows.items()
                for operation, rows in zip(ROW_CHANGES, counts, strict=True)
                if rows
                and table.lineage[0][0] != "pg_temp"
                and not any((name, operation) in delta.asked for name in table.lineage)
            )


def _written_rights(agent: Agent) -> Iterator[Right]:
    yield from (Right(pattern, op) for pattern, operations in agent.tables.items() for op in sorted(operations))
    yield from (Right(pattern, _CALL) for pattern in agent.functions)


def _exact_rights(entry: StatementEntry, context: RecordedContext) -> Iterator[Right]:
    """What the agent held, by name, on the tables and functions that the statement may concern."""
    permissions, text = Permissions(context.agent, context.catalog), f"{entry.row.sql} {entry.runs}".lower()
    relations = {relation.full_name: relation for relation in context.catalog.defined.relations}
    for table in entry.record.tables:
        schema, _, name = table.partition(".")
        held = permissions.on(relations[table]) if table in relations else permissions.on_name(schema, name)
        yield from (Right(_named(schema, name), operation) for operation in reversed(_ORDER) if operation in held)
    for function in context.catalog.functions.values():
        if function.name.lower() in text and permissions.names_function(function):
            yield Right(_named(function.schema, function.name), _CALL)


def _spelt(pattern: NamePattern) -> str:
    return str(pattern) if pattern.has_schema else str(pattern).removeprefix("public.")


def as_diff(loaded: LoadedPolicy, needs: dict[str, Needs]) -> str:
    """Against the file's text without its passwords. Entries that stay are left as they were written."""
    document = tomlkit.parse(loaded.text)
    agents = next(document[key] for key in document if key.lower() == "agents")
    for name, own in needs.items():
        agent, section = loaded.policy.agents[name], agents[name]
        keys = {key.lower(): key for key in section}
        for key, wanted in (
            ("tables", _by_table(own.rights)),
            ("side_effects", _by_table(own.side_effects())),
        ):
            if wanted == getattr(agent, key):
                continue
            written = section.setdefault(keys.get(key, key), tomlkit.inline_table())
            for entry in list(written):
                is_plain = not isinstance(written[entry], dict)
                pattern = NamePattern.parse(entry) if is_plain else None
                if pattern is None or pattern not in wanted:
                    del written[entry]
                elif (operations := wanted.pop(pattern)) != set(written[entry]):
                    written[entry] = sorted(operations, key=_ORDER.index)
            for pattern in sorted(wanted, key=str):
                written[_spelt(pattern)] = sorted(wanted[pattern], key=_ORDER.index)
        functions = {pattern for pattern, operation in own.rights if operation == _CALL}
        if functions != set(agent.functions):
            section[keys.get("functions", "functions")] = sorted(map(_spelt, functions))
    before, after = (text.splitlines() for text in (loaded.text, document.as_string()))
    name = loaded.path.name
    return "\n".join(difflib.unified_diff(before, after, f"a/{name}", f"b/{name}", lineterm="", n=2))
