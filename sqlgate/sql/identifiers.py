"""Names inside strings, as in `search_path` and `nextval('s')`, which Postgres splits without its grammar."""

import re
from functools import cache
from typing import Final

_LONGEST_NAME: Final = 63
_VERTICAL_TAB_IS_SPACE: Final = 170_000


@cache
def _entry(separator: str, version: int) -> re.Pattern[str]:
    space = r" \t\n\r\f" + r"\v" * (version >= _VERTICAL_TAB_IS_SPACE)
    return re.compile(rf'[{space}]*+(?:"((?:[^"]|"")*+)"|(?!")([^{separator}{space}]++))[{space}]*+([{separator}]|\Z)')


def split_identifiers(text: str, separator: str, version: int) -> list[str]:
    """As SplitIdentifierString does in a server of this version. Empty for text that it would reject."""
    names, at = [], 0
    while found := _entry(separator, version).match(text, at):
        quoted, bare, more = found.groups()
        name = bare.encode().lower() if bare else quoted.replace('""', '"').encode()
        names.append(name[:_LONGEST_NAME].decode(errors="ignore"))
        if not more:
            return names
        at = found.end()
    return []
