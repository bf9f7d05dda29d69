"""Writes into a statement the schema in which each name was found.

The gate's copy of a session's search path and temporary tables can be wrong. Since the server is told what was
judged, a wrong copy can only pick another object that is allowed too.
"""

from functools import cached_property

from sqlgate.catalog.model import Catalog, Relation
from sqlgate.sql.facts import Name
from sqlgate.sql.grammar import Node, quote_name, quote_text
from sqlgate.sql.rewrite import Edit
from sqlgate.sql.source import Source


def in_ascii(quoted: str, catalog: Catalog) -> str:
    """A quoted name or string, spelt so that every client encoding can carry it."""
    if quoted.isascii() or catalog.built_in.encoding == "SQL_ASCII":  # which converts nothing, and has no escapes
        return quoted
    return "U&" + "".join(c if c.isascii() and c != "\\" else f"\\+{ord(c):06X}" for c in quoted)


def full_name(relation: Relation, catalog: Catalog) -> str:
    return ".".join(in_ascii(quote_name(part), catalog) for part in (relation.schema, relation.name))


class Pins:
    def __init__(self, catalog: Catalog, sql: bytes) -> None:
        self._catalog, self.sql = catalog, sql
        self._edits: dict[int, Edit] = {}
        self._prefixes: dict[str, str] = {}

    @cached_property
    def source(self) -> Source:
        return Source(self.sql)

    @property
    def edits(self) -> list[Edit]:
        return list(self._edits.values())

    def full_name(self, relation: Relation) -> str:
        return full_name(relation, self._catalog)

    def name(self, name: Name, position: int, schema: str) -> None:
        if name.schema is None:
            if schema not in self._prefixes:
                self._prefixes[schema] = in_ascii(quote_name(schema), self._catalog) + "."
            self._put(position, position, self._prefixes[schema])

    def type(self, name: Name, position: int, schema: str) -> None:
        if not self.is_only_type(name, schema):
            self.name(name, position, schema)

    def is_only_type(self, name: Name, schema: str) -> bool:
        """Every path has pg_catalog on it."""
        return schema == "pg_catalog" and len(self._catalog.types_named[name.name]) == 1

    def string(self, constant: Node, schema: str, name: str) -> None:
        """Replaces a string, however it is spelt, with the full name of what it was taken to mean."""
        first = self.source.at(constant["location"])
        text = in_ascii(quote_text(quote_name(schema, name)), self._catalog)
        self._put(*self.source.span(first, self.source.after_word(first)), text)

    def _put(self, start: int, end: int, text: str) -> None:
        # Without a space, `u&f(x)` would become the name U&"public".
        space = "" if self.sql[start - 1 : start] in b" \n(" else " "
        self._edits[start] = Edit(start, end, [space + text])
