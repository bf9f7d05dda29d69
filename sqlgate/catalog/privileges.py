"""What Postgres lets a role do with a table, as far as the catalog can be sure of it."""

import re

from sqlgate.catalog.model import Catalog, Relation
from sqlgate.sql.grammar import quote_name


class Privileges:
    def __init__(self, catalog: Catalog, role: str) -> None:
        roles = catalog.defined.roles
        self._is_superuser, self._bypasses_row_security, _ = roles.get(role, (False, False, []))
        self._acts_as, todo = {role}, [role]
        while todo:
            inherited = set(roles.get(todo.pop(), (False, False, []))[2]) - self._acts_as
            self._acts_as |= inherited
            todo += inherited

    def _owns(self, table: Relation) -> bool:
        return any(table.grants.startswith((f"{name} ", f"{quote_name(name)} ")) for name in self._acts_as)

    def may_select(self, table: Relation) -> bool:
        """Every column of it, and its system columns."""
        if self._is_superuser or "pg_read_all_data" in self._acts_as:
            return True
        if "{" not in table.grants:
            return self._owns(table)
        readers = re.findall(r"[{,](\w*)=[a-zA-Z*]*r", table.grants)  # PUBLIC has no name
        return "" in readers or not self._acts_as.isdisjoint(readers)

    def meets_row_security(self, table: Relation) -> bool:
        *_, is_enabled, is_forced = table.grants.split(" ")
        is_exempt = self._is_superuser or self._bypasses_row_security or (is_forced == "f" and self._owns(table))
        return is_enabled == "t" and not is_exempt
