"""The policy file as text: where a key is written, and a copy that is safe to record."""

import bisect
import contextlib
import re
import tomllib
from collections.abc import Iterator, Sequence
from typing import Any

import tomlkit

KeyPath = tuple[str, ...]

_HIDDEN = "***"
# Up to the last @, since people leave an @ or a / in a password unescaped.
_URL_PASSWORD = re.compile(r"(://[^:/]*:).*(?=@)", re.DOTALL)
_QUERY_PASSWORD = re.compile(r"([?&]\w*password=).*?(?=&\w+=|$)", re.DOTALL | re.IGNORECASE)
_KEYWORD_PASSWORD = re.compile(
    r"((?<![?&\w])\w*password(?:_command)?\s*=\s*)(?:'(?:\\.|[^'\\])*'|.*?(?=(?<!\\)\s+\w+\s*=|$))",
    re.DOTALL | re.IGNORECASE,
)


def key_paths(table: dict[str, Any], parent: KeyPath = ()) -> Iterator[KeyPath]:
    for key, value in table.items():
        yield (*parent, key)
        if isinstance(value, dict):
            yield from key_paths(value, (*parent, key))


def written_path(document: dict[str, Any], location: Sequence[object]) -> KeyPath:
    """The deepest key of the document on the way to a validation error's location."""
    wanted = "".join(f"{part}." for part in location)

    def closeness(path: KeyPath) -> tuple[int, bool]:
        return len(".".join(path)), wanted.startswith(".".join(path))

    on_the_way = (path for path in key_paths(document) if wanted.lower().startswith(_dotted(path)))
    return max(on_the_way, key=closeness, default=())


def line_of(text: str, path: KeyPath) -> int:
    """The line that defines a key. TOML parsers keep no positions, so bisect on the text's beginnings."""
    lines = text.split("\n")

    def is_defined_by(count: int) -> bool:
        for end in range(count, len(lines) + 1):
            with contextlib.suppress(tomllib.TOMLDecodeError):  # the cut fell inside a value
                return path in key_paths(tomllib.loads("\n".join(lines[:end]) + "\n"))
        return True

    return bisect.bisect_left(range(len(lines) + 1), True, key=is_defined_by)


def without_passwords(text: str) -> str:
    """Hides the upstream's password, the command that prints it, and passwords left in comments."""
    document = tomlkit.parse(text)
    for key in list(document):
        if key.lower() == "password_command":
            document[key] = _HIDDEN
        elif key.lower() == "upstream" and (hidden := _hide(str(document[key]))) != document[key]:
            document[key] = hidden
    return re.sub(r"#[^\r\n]*", lambda comment: _hide(comment[0]), document.as_string())


def _hide(text: str) -> str:
    for password in (_QUERY_PASSWORD, _KEYWORD_PASSWORD, _URL_PASSWORD):
        text = password.sub(rf"\1{_HIDDEN}", text)
    return text


def _dotted(path: KeyPath) -> str:
    return "".join(f"{key}." for key in path).lower()
