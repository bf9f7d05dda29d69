"""Names of tables and functions in a policy: SQL's spelling, plus `*`."""

import re
import string
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Self

MAX_NAME_BYTES = 63

_PART = r'(?:"(?:[^"\x00]|"")++"|[A-Za-z0-9_$*]|[^\x00-\xa0\s])++'
_QUALIFIED = re.compile(rf"\s*(?:({_PART})\s*\.\s*)?({_PART})\s*")
_COLUMN = re.compile(rf"\s*((?:{_PART}\s*\.\s*)?{_PART})\s*\.\s*({_PART})\s*")
_PIECE = re.compile(r'"((?:[^"]|"")++)"|(\*+)|([^"*]+)')
is_plain = re.compile(rf"[a-z0-9_]{{1,{MAX_NAME_BYTES}}}").fullmatch
"""Whether text is one name, just as the catalog has it. Nearly all of a long policy's are."""
_NEEDS_NO_QUOTES = re.compile(r"(?:[a-z0-9_$]|[^\x00-\xa0\s])*")
# In a multibyte encoding Postgres folds ASCII letters only.
_FOLD = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)

_Glob = tuple[str, ...]  # the literal runs between the stars


@dataclass(frozen=True, slots=True, repr=False)
class NamePattern:
    """Patterns that differ only in spelling are equal; `has_schema` says whether a schema was written."""

    _schema: _Glob
    _name: _Glob
    has_schema: bool = field(compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        if is_plain(text):
            return cls(("public",), (text,), False)
        found = _QUALIFIED.fullmatch(text)
        if found is None:
            raise ValueError(
                f"{text!r} is not a name: write name or schema.name, with SQL's double quotes round a part "
                "that has spaces or punctuation, as in '\"Order Items\"'"
            )
        schema, name = found.groups()
        return cls(_parse_part(schema or "public"), _parse_part(name), schema is not None)

    @property
    def schema(self) -> str:
        return "*".join(self._schema)

    @property
    def name(self) -> str:
        return "*".join(self._name)

    @property
    def is_glob(self) -> bool:
        return len(self._schema) > 1 or len(self._name) > 1

    @property
    def exact_parts(self) -> tuple[str | None, str | None]:
        """The schema and the name; None for one that is a glob."""
        schema, name = self._schema, self._name
        return schema[0] if len(schema) == 1 else None, name[0] if len(name) == 1 else None

    def matches(self, schema: str, name: str) -> bool:
        """Whether the pattern covers this object, named as in the catalog."""
        return _matches(self._name, name) and _matches(self._schema, schema)

    def matches_anywhere(self, schema: str, name: str) -> bool:
        """As `matches`, but with no schema written it means any, not `public`."""
        return self.matches(schema if self.has_schema else self.schema, name)

    def __str__(self) -> str:
        return f"{_spell(self._schema)}.{_spell(self._name)}"

    def __repr__(self) -> str:
        return f"NamePattern({str(self)!r})"


class PatternIndex:
    """Finds the patterns that cover a name, without trying each."""

    def __init__(self, patterns: Iterable[NamePattern]) -> None:
        self._by_parts = defaultdict[tuple[str | None, str | None], list[NamePattern]](list)
        for pattern in patterns:
            self._by_parts[pattern.exact_parts].append(pattern)

    def matching(self, schema: str, name: str) -> list[NamePattern]:
        keys = (schema, name), (schema, None), (None, name), (None, None)
        return [pattern for key in keys for pattern in self._by_parts.get(key, ()) if pattern.matches(schema, name)]


class TableSearch:
    """A table to find in the ledger, spelt as in a policy or as the ledger prints it. With no schema it is in any."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern: NamePattern | None = None
        with suppress(ValueError):
            self._pattern = NamePattern.parse(text)

    def __str__(self) -> str:
        return self._text

    def matches(self, full_name: str) -> bool:
        if fnmatchcase(full_name, self._text) or fnmatchcase(full_name, f"*.{self._text}"):
            return True
        # Either part of a recorded name may have a dot of its own.
        splits = ((full_name[:at], full_name[at + 1 :]) for at, letter in enumerate(full_name) if letter == ".")
        return self._pattern is not None and any(self._pattern.matches_anywhere(*name) for name in splits)


def parse_column(text: str) -> tuple[NamePattern, str]:
    """`table.column` or `schema.table.column`. Only the table may be a glob."""
    found = _COLUMN.fullmatch(text)
    if found is None or len(column := _parse_part(found[2])) > 1:
        raise ValueError(f"{text!r} is not a column: write table.column or schema.table.column")
    return NamePattern.parse(found[1]), column[0]


def _parse_part(text: str) -> _Glob:
    if is_plain(text):
        return (text,)
    runs = [""]
    for quoted, stars, bare in _PIECE.findall(text):
        if stars:
            runs.append("")
        else:
            runs[-1] += quoted.replace('""', '"') + bare.translate(_FOLD)
    if len(runs) == 1:  # Postgres cuts a long identifier, at a character boundary
        return (runs[0].encode()[:MAX_NAME_BYTES].decode(errors="ignore"),)
    return tuple(runs)


def _matches(glob: _Glob, text: str) -> bool:
    if len(glob) == 1:
        return text == glob[0]
    first, *middle, last = glob
    if not text.startswith(first):
        return False
    rest = text.removeprefix(first)
    for run in middle:
        _, found, rest = rest.partition(run)
        if not found:
            return False
    return rest.endswith(last)


def _spell(glob: _Glob) -> str:
    return "*".join(run if _NEEDS_NO_QUOTES.fullmatch(run) else _quote(run) for run in glob)


def _quote(run: str) -> str:
    return '"' + run.replace('"', '""') + '"'
