"""What a starter policy leaves out and what it masks, each with its reason."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Final, NamedTuple

from sqlgate.admission.builtins import is_harmless
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.privacy.guard import Guard
from sqlgate.admission.privacy.hiding import lists_tables
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.policy.fields import Mask
from sqlgate.policy.model import Agent
from sqlgate.scanning import names
from sqlgate.setup.inspection import Inspection, own_tables
from sqlgate.setup.spelling import column_name
from sqlgate.setup.survey import Survey
from sqlgate.setup.trigger_copies import Code, copies

_KEY_OR_TIME: Final = re.compile(r"(^|_)id$|Id$|_at$|At$")


class Hidden(NamedTuple):
    mask: Mask
    """The column stays on its table's list, since an ORM names every column."""
    reason: str


def runs_unknown_code(catalog: Catalog, view: Relation) -> bool:
    """Whether reading it calls a function of the database's that may read any table."""
    views = (other for other in catalog.reachable(view, "source") if other.kind in "vm")
    called = (catalog.functions.get(oid) for other in views for oid in catalog.bound_to(other.oid))
    return any(function and function.volatility != "i" and not is_harmless(function) for function in called)


def spatial_metadata(catalog: Catalog, survey: Survey) -> list[Relation]:
    """What GIS tools read to find a layer's geometry column and coordinate system. It holds no row of the owner's."""
    members = (catalog.relations[oid] for oid in sorted(survey.in_extensions) if oid in catalog.relations)
    return [each for each in members if each.name == "spatial_ref_sys" or lists_tables(each)]


class Exposure:
    def __init__(self, catalog: Catalog, survey: Survey, inspection: Inspection, code: Code) -> None:
        self._catalog, self._survey, self._inspection = catalog, survey, inspection
        self.tables, self.metadata = own_tables(catalog, survey), spatial_metadata(catalog, survey)
        self._hidden: dict[int, dict[str, Hidden]] = {table.oid: {} for table in self.tables}
        suspects = [suspect for found in inspection.suspects.values() for suspect in found]
        self.mentioned = [suspect for suspect in suspects if suspect.is_incidental]
        """Columns that are left to redaction."""
        for suspect in suspects:
            if not suspect.is_incidental:
                self._hide(suspect.table, suspect.column, suspect.mask, suspect.reason)
        has_sessions = any(map(names.holds_sessions, self.tables))
        for table in self.tables:
            self._hide_copies(table, has_sessions)
        self._filled: dict[int, str] = {}
        """The tables into which a trigger or a rule inserts hidden values, with the cause."""
        while self._hide_what_triggers_copy(code):
            pass
        self._leave_views_to_their_tables()
        self._guards = self._guards_under(self.tables)
        self.left_out = {table.oid: doubt for table in self.tables if (doubt := next(self._doubts(table), None))}

    def hidden(self, table: Relation) -> dict[str, Hidden]:
        return self._hidden.get(table.oid, {})

    @staticmethod
    def all_but_keys(table: Relation) -> list[str]:
        """Nor its times."""
        return [name for name in table.column_names if not _KEY_OR_TIME.search(name)]

    def _hide(self, table: Relation, name: str, mask: Mask, reason: str) -> None:
        """In its parents and children too, which show the same rows."""
        for other in self._catalog.reachable(table, "parent", "child"):
            for column in other.columns:
                if column.name == name and other.oid in self._hidden:
                    kind = self._catalog.base_type(column.type)
                    shows_marker = kind.category == "S" or kind.name in ("json", "jsonb")
                    self._hidden[other.oid].setdefault(name, Hidden(mask if shows_marker else "null", reason))

    def _hide_copies(self, table: Relation, has_sessions: bool) -> None:
        hidden = self.hidden(table)
        for column in table.columns:
            kind = self._catalog.base_type(column.type)
            if column.name in self._inspection.unreadable.get(table.oid, ()) and table.oid in self._survey.privileges:
                if "SELECT" in self._survey.privileges[table.oid]:
                    self._hide(table, column.name, "null", "the upstream role cannot read it")
            elif has_sessions and column.name in ("session_id", "sessionId", "sid") and kind.category == "S":
                self._hide(table, column.name, "hash", "a session's id may be its cookie")
        for column in table.columns:
            if column.generated and hidden.keys() & self._catalog.generated_from(table, column):
                self._hide(table, column.name, "redact", "generated from a hidden column")
            elif hidden and self._catalog.base_type(column.type).name == "tsvector":
                self._hide(table, column.name, "null", "may index a hidden column")

    def _private(self, table: Relation) -> Collection[str]:
        """Of a table that is left out for its contents, that is all but its keys and times."""
        family = self._catalog.reachable(table, "parent")
        hidden = {name for member in family for name in self.hidden(member)}
        if any(member.oid in self._filled or _closed(member) for member in family):
            hidden.update(self.all_but_keys(table))
        return hidden

    def _hide_what_triggers_copy(self, code: Code) -> bool:
        """True if it found more, which another trigger may copy further."""
        found = False
        for copy in list(copies(self._catalog, code, self._private)):
            target = copy.target
            if target.oid in self._filled:
                continue
            can_be_masked = any(member.oid in self._hidden for member in self._catalog.reachable(target, "parent"))
            if copy.column and not copy.is_insert and can_be_masked:
                self._hide(target, copy.column, "redact", f"may be filled {copy.cause}")
                self._hide_copies(target, has_sessions=False)
            else:
                self._filled[target.oid] = copy.cause
            found = True
        return found

    def _guards_under(self, masked: Iterable[Relation]) -> dict[int, Guard]:
        """Those that the gate would apply if the policy had these tables' masks."""
        masks = {column_name(table, name): each.mask for table in masked for name, each in self.hidden(table).items()}
        return Permissions(Agent.model_validate({"masks": masks}), self._catalog).guards

    def _leave_views_to_their_tables(self) -> None:
        """A column that takes a mask from its table needs none of its own."""
        guards = self._guards_under(table for table in self.tables if table.kind not in "vm")
        for view in (each for each in self.tables if each.kind in "vm" and each.oid in guards):
            for name in guards[view.oid].kinds:
                self.hidden(view).pop(name, None)

    def _doubts(self, table: Relation) -> Iterator[str]:
        catalog, survey, unsampled = self._catalog, self._survey, self._inspection.unsampled
        if what := _closed(table):
            yield f"its name suggests {what}"
        if "SELECT" not in survey.privileges.get(table.oid, ()) or not catalog.defined.schemas.get(table.schema):
            yield "the upstream role cannot read it"
        sources = catalog.reachable(table, "source")
        for other in (*catalog.reachable(table, "source", "child"), *catalog.reachable(table, "parent")):
            if what := _closed(other):
                yield f"it shares rows with {other.full_name}, which may hold {what}"
            if cause := self._filled.get(other.oid):
                yield f"{'it' if other is table else other.full_name} may be filled {cause}"
        for view in sources:
            for source in catalog.linked("source", view):
                if source.oid in survey.in_extensions and source.name != "spatial_ref_sys":
                    yield f"it reads {source.full_name}, which belongs to an extension"
        if (guard := self._guards.get(table.oid)) and guard.obstacle:
            yield f"it {guard.obstacle.reason}"
        if runs_unknown_code(catalog, table):
            yield "it calls a function that may read any table"
        # A view that is only slow shows nothing that its tables' samples did not.
        is_known = len(sources) > 1 and not any(other.oid in unsampled for other in sources[1:])
        if table.oid in unsampled and not (table.kind == "v" and is_known and "57014" in unsampled[table.oid]):
            yield f"it could not be sampled ({unsampled[table.oid]})"
        if table.columns and sum(each.mask == "null" for each in self.hidden(table).values()) == len(table.columns):
            yield "all of its columns look private"


def _closed(table: Relation) -> str | None:
    if names.is_credential(table.name) or names.is_credential(table.schema) or table.schema == "vault":
        return "credentials"
    return "login sessions" if names.holds_sessions(table) else None
