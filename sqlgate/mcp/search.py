"""Ranks tables for a search: by their names first, then by their columns and comments."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

_CLOSE: Final = 0.85
_WORD: Final = re.compile(r"[^\W_]+")
_CAMEL_HUMP: Final = re.compile(r"(?<=[a-z])(?=[A-Z])")
_PLURAL: Final = re.compile(r"(?<=...)(ies|y|es|e|s)$")


class Table(NamedTuple):
    oid: int
    full_name: str
    """As the policy's summary has it."""
    name: str
    """As a statement must spell it."""
    comment: str
    columns: Sequence[str]


def _stems(text: str) -> list[str]:
    """`OrderEntries` and `order_entry` have the same ones."""
    words = _WORD.findall(_CAMEL_HUMP.sub(" ", text).casefold())
    return [_PLURAL.sub("", _PLURAL.sub("", word)) for word in words]


def named(tables: Sequence[Table], search: str) -> list[Table]:
    """The tables that the search lists by their exact names. None, if it has any other word."""
    by_spelling: dict[str, list[Table]] = {}
    for table in tables:
        for spelling in {_plain(table.full_name), _plain(table.full_name.partition(".")[2])}:
            by_spelling.setdefault(spelling, []).append(table)
    for terms in (search.split(","), search.replace(",", " ").split()):
        if all(_plain(term) in by_spelling for term in terms):
            return list({table.oid: table for term in terms for table in by_spelling[_plain(term)]}.values())
    return []


def in_schema(tables: Sequence[Table], search: str) -> list[Table]:
    """If the search is a schema's name, as `sales` or `sales.*`."""
    return [table for table in tables if _plain(table.full_name.partition(".")[0]) == _plain(search).rstrip(".*%")]


def _plain(name: str) -> str:
    return name.strip().replace('"', "").casefold()


def ranked(tables: Sequence[Table], search: str) -> tuple[list[Table], list[Table]]:
    """Those about as good as the best match, and all matches. Both have the best first."""
    wanted = set(_stems(search))
    scored = sorted(
        ((_score(table, wanted), table) for table in tables), key=lambda pair: (-pair[0], len(pair[1].name))
    )
    matches = [(score, table) for score, table in scored if score]
    return [table for score, table in matches if score >= _CLOSE * matches[0][0]], [table for _, table in matches]


def _score(table: Table, wanted: set[str]) -> float:
    schema, _, name = table.full_name.partition(".")
    own, columns = _stems(name), [set(_stems(column)) for column in table.columns]
    places = ((8, own), (3, _stems(schema)), (2, set().union(*columns)), (2, _stems(table.comment)))
    score = 0.0
    for word in wanted:
        score += max(weight * _match(word, stems) for weight, stems in places)
    if len(wanted) > 1 and wanted in columns:  # the search is a column's name
        score += 12
    # Of two names with the word, the one with fewer other words is the likelier.
    return score + 4 * sum(stem in wanted for stem in own) / max(1, len(own))


def _match(word: str, stems: Sequence[str] | set[str]) -> float:
    if word in stems:
        return 1
    # Scripts without spaces have short words inside long ones.
    return 0.5 if (len(word) > 2 or not word.isascii()) and any(word in stem for stem in stems) else 0
