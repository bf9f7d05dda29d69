"""Folds each plain expression into one token that lists its column references.

sqlglot is asked which query and clause a reference belongs to, and in `CASE WHEN a > b THEN lower(c) END` the answer is
the same for all three. So an expression that holds no query is given to it as one operand, which saves most of the
tree's nodes. A label that nothing reads goes with it, and so does the output after such a label.

Each token is written as one letter, its kind, and a pattern finds the expressions among the letters. The pattern can be
loose, since Postgres's grammar has accepted the statement. Whatever it does not know is left for sqlglot.
"""

import re
from collections.abc import Collection
from typing import Final

from sqlglot.tokenizer_core import Token

from sqlgate.sql.sqlglot_tokens import CONSTANT, NAME, OPERAND, VAR, Reference, joined, reference_in

_REFERENCE, _RELATION, _UNREAD, _OTHER = "rtf?"
"""A name is a column reference, a relation's or an alias, or else one that nothing reads: a function, type or label."""
_WORDS_BY_KIND: Final = {
    "1": ("1", "null", "true", "false"),
    "-": ("-",),  # any operator
    "=": ("=", "*", "like", "ilike", "is", "in", "between"),
    "&": ("and", "or"),
    "!": ("not",),
    "(": ("(",),
    "{": ("case",),
    ")": (")", "end"),
    ",": (",",),
    "k": ("when", "then", "else", "distinct", "partition by", "order by"),
    "s": ("select", "where", "on", "having", "group by"),
    "d": ("asc", "desc"),
    ":": ("::", "text"),
    "o": ("over",),
    "a": ("as",),
    "m": ("from",),
    "f": ("cast", "any", "all", "left", "right", "substring", NAME),  # the last is a type of several words
    "n": ("natural",),
    ".": (".", "[", "=>", "filter", "within", "overlaps"),  # these go on with what stands before them
    "p": ("position",),  # its IN is no operator
    "w": ("set", "conflict"),  # they are followed by names that are written, and not read
}
_KINDS: Final = {word: kind for kind, words in _WORDS_BY_KIND.items() for word in words}
_MAX_NESTING: Final = 4

_OVER: Final = r"o(?=\([k)])"  # but not with a window's name
_TYPE: Final = r"af(?:\(1\))?(?=\))"  # the end of a CAST
_LABEL: Final = r"af(?=[,m])"


def _group(nesting: int) -> str:
    """Brackets, or CASE and END, with nothing unusual between them."""
    inner = f"|{_group(nesting - 1)}" if nesting > 1 else ""
    return rf"[({{](?:[-1=&!,kd:]++|r(?!\()|f(?=\()|{_OVER}|{_TYPE}{inner})*+\)"


_GROUP: Final = _group(_MAX_NESTING)
_TERM: Final = rf"[-!]*+(?:[r1]|(?:f(?=\())?{_GROUP}(?:{_OVER}{_GROUP})?):*+(?![(.o])"
# Opening brackets may be a row's or a clause's own, and a lone name may be a table's or an output column's.
_NOT_ALONE: Final = r"(?!\(|[r1][^-=&!:a])"
_EXPRESSION: Final = re.compile(
    rf"(?<=[(,ks&])(?<!p\(){_NOT_ALONE}{_TERM}(?:(?:!?[-=&]|{_LABEL},{_NOT_ALONE}){_TERM})*+(?:{_LABEL})?"
)
_NEEDS_LABELS: Final = re.compile(r"n|[rt]\(")
"""A label that no reference names still counts for a NATURAL join, and beside a list of column aliases."""


def folded(tokens: list[Token], names: Collection[str | None], references: Collection[Reference]) -> list[Token]:
    """`names` and `references` are those that Postgres's grammar saw. No FROM item may be a function."""
    kind_of = {token: _KINDS.get(token.text) or _kind_of_name(token.text, names, references) for token in set(tokens)}
    kinds = "".join(map(kind_of.__getitem__, tokens))
    if "w" in kinds:
        return tokens
    if _NEEDS_LABELS.search(kinds):
        kinds = kinds.replace("a", _OTHER)
    read = [token.text for token in tokens if kind_of[token] == _REFERENCE]
    result: list[Token] = []
    at = after = 0
    for start, end in map(re.Match.span, _EXPRESSION.finditer(kinds)):
        if end - start > 1:
            first = after + kinds.count(_REFERENCE, at, start)
            after = first + kinds.count(_REFERENCE, start, end)
            result += tokens[at:start]
            result.append(Token(VAR, joined(read[first:after])) if after > first else CONSTANT)
            at = end
    return result + tokens[at:]


def _kind_of_name(text: str, names: Collection[str | None], references: Collection[Reference]) -> str:
    if text[0] not in (NAME, OPERAND):
        return _OTHER
    reference = reference_in(text)
    if reference in references:
        return _OTHER if reference[1] == "*" else _REFERENCE
    if text[0] == OPERAND:
        return _OTHER
    return _RELATION if reference[1] in names else _UNREAD
