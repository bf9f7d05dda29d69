"""The names in the owner's code, which Postgres looks up only when that code runs, in the agent's session.

Bodies are scanned for words and not parsed, so a column that is called like a table counts as that table.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sqlgate.catalog.defaults import may_be_local_time

_TOKEN: Final = re.compile(
    r"""\s+|--[^\n\r]*|/\*(?:(?!/\*).)*?\*/
    |(?P<string>[eE]'(?:[^'\\]|\\.|'')*+'|'(?:[^']|'')*+'|(?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?P=tag))
    |(?P<word>"(?:[^"]|"")++"|[A-Za-z_\x80-\U0010ffff][A-Za-z0-9_$\x80-\U0010ffff]*)
    |(?P<mark>::|/\*|.)""",
    re.VERBOSE | re.DOTALL,
)
_QUOTES: Final = re.compile(r"^(?:[eE]?'|\$\w*\$)\s*|\s*(?:'|\$\w*\$)$")
_LOOK_UP_TEXT: Final = re.compile(r"nextval|setval|currval|to_regclass|to_regtype|pg_get_serial_sequence")
_RUN_TEXT: Final = re.compile(r"execute|(query|table)_to_xml\w*|ts_stat|ts_rewrite|crosstab\d?|connectby")


class Routine(Struct, order=True):
    """A function of the owner's, or the stored expressions of a relation that look a name up from text."""

    oid: int
    name: str
    path: str | None
    """The search path that it sets for itself."""
    user: str
    """What `$user` means there."""
    is_attached: bool
    """It runs without being named, other than as a table's trigger: for a default, a view, a policy or an operator."""
    is_dynamic: bool
    """It builds SQL or names as it runs, and so may use any."""
    source: str = ""
    """Emptied once it has been scanned, since the ledger keeps the catalog."""
    bare: list[str] = []
    qualified: list[str] = []
    """The names that follow a dot."""
    temporary: list[str] = []
    """The temporary tables that it creates."""
    has_local_time: bool = False
    """One of its strings may be a time that the session's settings interpret."""

    @property
    def names(self) -> list[str]:
        return [*self.bare, *self.qualified]

    def words(self) -> "Words":
        return _scan(self.source)

    def scanned(self, words: "Words", is_relation: Callable[[str], bool]) -> "Routine":
        """Only strings that name a relation are kept: another could be a secret."""
        return replace(
            self,
            source="",
            bare=sorted(words.bare.union(filter(is_relation, words.bare_in_strings))),
            qualified=sorted(words.qualified),
            temporary=sorted(words.temporary),
            is_dynamic=self.is_dynamic or words.is_dynamic,
            has_local_time=any(map(may_be_local_time, words.bare_in_strings)),
        )


class Words(NamedTuple):
    bare: set[str]
    bare_in_strings: set[str]
    qualified: set[str]
    temporary: set[str]
    is_dynamic: bool


def _name(word: str) -> str:
    name = word[1:-1].replace('""', '"').encode() if word.startswith('"') else word.encode().lower()
    return name[:63].decode(errors="ignore")


def tokens_of(source: str) -> list[tuple[str, str]]:
    """Each `string`, `word` and `mark`, with its kind. A word is spelt as the name that it stands for."""
    found = ((match.lastgroup, match[0]) for match in _TOKEN.finditer(source))
    return [(kind, _name(text) if kind == "word" else text) for kind, text in found if kind]


@lru_cache(maxsize=4096)
def _scan(source: str) -> Words:
    found = tokens_of(source)
    kinds = [kind for kind, _ in found] + [""] * 3
    texts = [text for _, text in found] + [""] * 3
    names = Words(set(), set(), set(), set(), False)
    is_dynamic = "/*" in texts  # a nested comment, after which a quote may not be what it seems
    for index, (kind, _) in enumerate(found):
        before, text, after = texts[index - 1], texts[index], texts[index + 1]
        if kind == "string":
            names.bare_in_strings.add(_name(_QUOTES.sub("", text)))
        if kind != "word":
            continue
        if before == ".":
            if texts[index - 2] not in ("new", "old"):
                names.qualified.add(text)
        elif after != "." or texts[index + 3] == "%":  # t.c%TYPE
            names.bare.add(text)
        is_dynamic |= _builds_a_name(kinds, texts, index)
        if text in ("temp", "temporary") and after == "table":
            names.temporary.update(texts[index + (5 if texts[index + 2] == "if" else 2) :][:1])
    return names._replace(is_dynamic=is_dynamic)


def _builds_a_name(kinds: list[str], texts: list[str], index: int) -> bool:
    text = texts[index]
    if text == "regclass" and texts[index - 1] in ("::", "as"):
        return kinds[index - 2] != "string" and texts[index - 2] != "tg_relid"
    if _LOOK_UP_TEXT.fullmatch(text):
        return kinds[index + 2] != "string" or texts[index + 3] not in (")", ",", "::")
    return bool(_RUN_TEXT.fullmatch(text))
