"""The masks and keys of the columns that one statement's values come from."""

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.privacy.value_checks import shown_as
from sqlgate.catalog.model import Relation
from sqlgate.sql.facts import RelationUse
from sqlgate.sql.origins import Stored


class MaskedColumns:
    def __init__(self, permissions: Permissions, relations: list[tuple[RelationUse, Relation]]) -> None:
        self._guards, self._catalog = permissions.guards, permissions.catalog
        self.relations = {id(use.node): relation for use, relation in relations if use.statement is not None}
        """By the id of the RangeVar."""

    @property
    def visible(self) -> dict[int, list[str]]:
        return {
            use: self._guards[relation.oid].shown if relation.oid in self._guards else relation.column_names
            for use, relation in self.relations.items()
        }

    def mask(self, column: Stored) -> str | None:
        """What is shown in its place."""
        guard = self._guards.get(self.relations[column.use].oid)
        return shown_as(guard, column.column, self._catalog) if guard and column.column in guard.kinds else None

    def is_searchable(self, column: Stored) -> bool:
        return column.column in self._guards[self.relations[column.use].oid].searchable

    def is_hash(self, column: Stored) -> bool:
        return column.is_exact and (self.mask(column) or "").endswith("hash")

    def name(self, column: Stored) -> str:
        return f"{self.relations[column.use].name}.{column.column}"

    def key(self, column: Stored) -> set[Stored]:
        """The primary key of its row."""
        relation = self.relations[column.use]
        return {
            Stored(column.use, name, column.via) for name in self._catalog.linked_columns("key", relation, relation)
        }
