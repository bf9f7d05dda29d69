"""What one statement of a trigger's or a rule's code reads and writes, told from its words.

The code is not parsed, since it may be PL/pgSQL, SQL that is put together in strings, or another language.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Final, NamedTuple

from sqlgate.catalog.routines import tokens_of
from sqlgate.catalog.walk import walk

Words = Sequence[str]
"""Names, marks and strings. A string keeps only its opening quote."""

_DEEPEST_STRING: Final = 20  # of SQL in a string in SQL
_HOLDS_SQL: Final = re.compile(r"(?is)\b(insert\s+into|update\s.*\bset|merge\s+into|select\s.*\bfrom)\b")
_BEGINS_A_BLOCK: Final = ("begin", "atomic", "declare", "else", "loop", "exception", "(")
_BEGINS_A_TEST: Final = ("if", "elsif", "elseif", "when", "while", "case")
_ENDS_A_SET_LIST: Final = ("from", "where", "returning", "when")
_GIVES_A_RESULT: Final = ("return", "select", "with")
_DEPTH: Final = {"(": 1, "[": 1, ")": -1, "]": -1}


class Write(NamedTuple):
    table: Words
    """The parts of its name. Empty for the row that the trigger is about to store."""
    column: str | None
    """None for any."""
    value: Words
    is_insert: bool = False
    expression: Words = ()
    """Of an update: the value as the SET list has it, or the whole item if that is not one plain column's."""
    sources: Words = ()
    """Of an update: its WITH and its FROM list."""
    condition: Words = ()
    """Of an update: its WHERE."""


class Code:
    """A trigger's or a rule's code, with that of the functions which it calls."""

    def __init__(self, source: str, bodies_of: Callable[[str], Iterable[str]]) -> None:
        """`bodies_of` gives those of the owner's functions with a name."""
        self.functions: dict[str, list[str]] = {}

        def called(body: str) -> list[str]:
            found = {name: its for name in calls_in(list(_words(body))) if (its := list(bodies_of(name)))}
            self.functions |= found
            return [each for its in found.values() for each in its]

        bodies = list(walk([source], called))
        self.words: Words = [word for body in bodies for word in _words(body)]
        """All of them, with the conditions."""
        self.statements = [words for body in bodies for words in statements(body)]

    @cached_property
    def deleted(self) -> set[str]:
        """The names of the tables that it deletes from."""
        deletes = (words for words in self.statements if words[:2] == ["delete", "from"])
        return {part for words in deletes for part in _name_at(words, 2)[0]}

    def expanded(self, value: Words) -> list[Words]:
        """The value, then what its variables are set from and what its functions return, and so on."""

        def defined(words: Words) -> list[Words]:
            names = (word for before, word in pairwise(["", *outside_queries(words, self.functions)]) if before != ".")
            return [part for name in names for part in self._definitions.get(name, ())]

        return list(walk([value], defined, key=tuple))

    def is_result(self, name: str) -> bool:
        """Whether it is a variable, or the name of a subquery."""
        text = f" {' '.join(self.words)} "
        return name in self._definitions or any(
            f" {form} " in text for form in (f") {name}", f") as {name}", f"{name} as (")
        )

    @cached_property
    def _definitions(self) -> dict[str, list[Words]]:
        found = defaultdict[str, list[Words]](list)
        for words in self.statements:
            for name, value in assigned(words):
                if len(name) == 1:
                    found[name[0]].append(value)
        for function, bodies in self.functions.items():
            results = (words for body in bodies for words in statements(body) if words[0] in _GIVES_A_RESULT)
            found[function] += results
        return found


def _words(source: str, depth: int = 0) -> Iterator[str]:
    for kind, text in tokens_of(source):
        if kind != "string":
            yield text
            continue
        inner = re.sub(r"\A(?:[eE]?'|\$\w*\$)|(?:'|\$\w*\$)\Z", "", text)
        if depth < _DEEPEST_STRING and _HOLDS_SQL.search(inner):
            yield from (word for word in _words(inner.replace("''", "'"), depth + 1) if word != ";")
        else:
            yield f"'{inner}"


def statements(source: str) -> list[Words]:
    """Without the conditions that decide whether they run: a trigger that only tests a value copies none."""
    found: list[Words] = []
    for words in _split(list(_words(source)), ";", at_any_depth=True):
        while words and words[0] in (*_BEGINS_A_BLOCK, *_BEGINS_A_TEST, "for", "foreach"):
            end = 0 if words[0] in _BEGINS_A_BLOCK else _find(words, 0, ("then", "loop"))
            if words[0].startswith("for"):
                found.append([*words[1:2], ":", "=", *words[2:end]])
            words = words[end + 1 :]
        found.append(words)
    return [words for words in found if words]


def _find(words: Words, start: int, wanted: Sequence[str]) -> int:
    """The first of these outside brackets, or else the end of the enclosing group."""
    depth = 0
    for at in range(start, len(words)):
        if depth == 0 and words[at] in wanted and words[at - 1 : at] != ["distinct"]:
            return at
        if (depth := depth + _DEPTH.get(words[at], 0)) < 0:
            return at
    return len(words)


def _split(words: Words, mark: str, *, at_any_depth: bool = False) -> list[Words]:
    parts, start = [], 0
    while start <= len(words):
        end = [*words, mark].index(mark, start) if at_any_depth else _find(words, start, (mark,))
        parts.append(words[start:end])
        start = end + 1
    return parts


def calls_in(words: Words) -> list[str]:
    """The names of the functions that they may call, each once."""
    return list(dict.fromkeys(name for name, mark in pairwise(words) if mark == "("))


def variables_in(words: Words) -> set[str]:
    """The words that are neither called nor a field of something."""
    around = zip(["", *words], words, [*words[1:], ""], strict=False)
    return {word for before, word, after in around if before != "." and after != "("}


def new_fields_in(words: Words) -> set[str]:
    return {field for *row, field in zip(words, words[1:], words[2:], strict=False) if row == ["new", "."]}


def conjuncts(condition: Words) -> list[Words]:
    """Tests that must each hold."""
    return _split(condition, "and") if len(_split(condition, "or")) == 1 else [condition]


def outside_queries(words: Words, functions: Container[str] = ()) -> Words:
    """Without its queries, and without the arguments of these functions."""
    kept, at = list[str](), 0
    while at < len(words):
        if words[at] in ("select", "with") or (words[at - 1 : at] == ["("] and at > 1 and words[at - 2] in functions):
            at = max(_find(words, at, ()), at + 1)
        else:
            kept.append(words[at])
            at += 1
    return kept


def _name_at(words: Words, at: int) -> tuple[Words, int]:
    at += words[at : at + 1] == ["only"]
    end = at + 1
    while words[end : end + 1] == ["."]:
        end += 2
    return words[at:end:2], end


def assigned(words: Words) -> Iterator[tuple[Words, Words]]:
    """Each variable or field that the statement sets, with what it is set from."""
    name, end = _name_at(words, 0)
    declares = words[0] not in ("insert", "update", "delete", "merge", "select", "with", "execute", "perform", "return")
    if declares and (at := _find(words, end, ("=", "default", "for"))) < len(words):
        yield name, words[at + 1 :]
    for at, word in enumerate(words):
        if word == "into" and words[at - 1] not in ("insert", "merge"):
            end = _find(words, at, ("from", "using", "where"))
            for target in _split(words[at + 1 + (words[at + 1 : at + 2] == ["strict"]) : end], ","):
                yield (
                    _name_at(target, 0)[0],
                    [*words[:at], *target[len(_name_at(target, 0)[0]) * 2 - 1 :], *words[end:]],
                )


def writes(words: Words) -> Iterator[Write]:
    for name, value in assigned(words):
        if len(name) == 2 and name[0] == "new":
            yield Write((), name[1], value)
    inserted: Words = ()
    for at, word in enumerate(words):
        if word == "into" and words[at - 1] in ("insert", "merge"):
            inserted, end = _name_at(words, at + 1)
            yield from _inserts(words, inserted, end) if words[at - 1] == "insert" else [Write(inserted, None, words)]
        elif word == "update" and (listed := _find(words, at, ("set",))) < len(words):
            table = inserted if listed == at + 1 else _name_at(words, at + 1)[0]
            yield from _updates(words, at, table, listed + 1)


def _inserts(words: Words, table: Words, at: int) -> Iterator[Write]:
    end = _find(words, at + 1, ())
    if words[at : at + 1] == ["("] and words[end + 1 : end + 3] == ["values", "("] and words[0] == "insert":
        last = _find(words, end + 3, ())
        columns, values = _split(words[at + 1 : end], ","), _split(words[end + 3 : last], ",")
        if len(columns) == len(values) and all(columns) and words[last + 1 : last + 2] != [","]:
            yield from (Write(table, column[0], value, True) for column, value in zip(columns, values, strict=True))
            return
    yield Write(table, None, words, True)


def _end_of_set_list(words: Words, at: int) -> int:
    """WHEN ends it in a MERGE, but not inside a CASE."""
    end = _find(words, at, _ENDS_A_SET_LIST)
    while words[end : end + 1] == ["when"] and words[at:end].count("case") > words[at:end].count("end"):
        end = _find(words, end + 1, _ENDS_A_SET_LIST)
    return end


def _updates(words: Words, start: int, table: Words, at: int) -> Iterator[Write]:
    end = _end_of_set_list(words, at)
    # A value can come from the FROM list, from a WITH, or from the USING of an EXECUTE.
    rest = words[end:] if words[0] == "execute" else words[end : _find(words, end, ("where", "returning"))]
    sources = [*(words[:start] if words[0] == "with" else ()), *rest]
    context, where = [*sources, "from", *table], _find(words, end, ("where",)) + 1
    condition = words[where : _find(words, where, ("returning", "using"))]
    for item in _split(words[at:end], ","):
        if item[1:2] == ["="]:
            yield Write(table or ["?"], item[0], [*item[2:], *context], False, item[2:], sources, condition)
        else:
            yield Write(table or ["?"], None, [*item, *context], False, item, sources, condition)
