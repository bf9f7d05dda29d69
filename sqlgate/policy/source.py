"""The policy file as text: where a key is written, and a copy that is safe to record."""

import bisect
import contextlib
import functools
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tomlkit

from sqlgate.policy.identity import SHORTEST_SECRET

KeyPath = tuple[str, ...]

_HIDDEN = "***"
HIDDEN_SECRET = "*" * SHORTEST_SECRET
"""Long enough for the recorded policy to load."""
_PASSWORDS = [
    re.compile(pattern, re.DOTALL | re.IGNORECASE)
    for pattern in (
        r"://[^:/]*:(.*)@",  # up to the last @, since people leave an @ or a / unescaped
        r"[?&](?:\w*password|\w*%[\w%]*)=(.*?)(?=&\w+=|$)",  # libpq percent-decodes the keyword too
        r"(?<![?&])\b\w*password\s*=\s*('(?:\\.|[^'\\])*'|.*?(?=(?<!\\)\s+\w+\s*=|$))",
        r"(?:password_command|\bsecret)\s*=\s*(.*)",
    )
]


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

    @functools.cache
    def defines(count: int) -> bool | None:
        try:
            return path in key_paths(tomllib.loads("\n".join(lines[:count]) + "\n"))
        except tomllib.TOMLDecodeError:  # the cut fell inside a value
            return None

    def is_defined_by(count: int) -> bool:
        return next((found for found in map(defines, range(count, len(lines) + 1)) if found is not None), True)

    return bisect.bisect_left(range(len(lines) + 1), True, key=is_defined_by)


def without_passwords(document: dict[str, Any], text: str) -> str:
    """Hides connection strings' passwords, also in comments, the password command and the webhook."""
    hidden: dict[str, Any] = {
        key: _hide(str(value)) for key, value in document.items() if key.lower() in ("upstream", "store")
    }
    hidden |= {key: _HIDDEN for key in document if key.lower() == "password_command"}
    hidden |= {key: {"url": f"https://{_HIDDEN}"} for key in document if key.lower() == "webhook"}
    if hidden := {key: value for key, value in hidden.items() if document[key] != value}:
        head, rest = _split_after(hidden, document, text)
        editable = tomlkit.parse(head)
        editable.update(hidden)
        text = editable.as_string() + rest
    return re.sub(r"#[^\r\n]*", lambda comment: _hide(comment[0]), text)


def without_jwt_secrets(text: str) -> str:
    if "secret" not in text.lower():
        return text
    paths = [path for path in key_paths(tomllib.loads(text)) if _dotted(path[2:]) == "jwt.secret."]
    if not paths:
        return text
    editable = tomlkit.parse(text)
    for *parents, key in paths:
        table: Any = editable
        for parent in parents:
            table = table[parent]
        table[key] = HIDDEN_SECRET
    return editable.as_string()


def _split_after(keys: Iterable[str], document: dict[str, Any], text: str) -> tuple[str, str]:
    """A beginning that has these top-level keys whole, and the rest. tomlkit takes seconds on a long file."""
    if rules := re.search(r"(?m)^\[(agents|roles)\b", text):
        with contextlib.suppress(tomllib.TOMLDecodeError):  # the cut fell inside a value
            head = tomllib.loads(text[: rules.start()])
            if all(head.get(key) == document[key] for key in keys):
                return text[: rules.start()], text[rules.start() :]
    return text, ""


def replacing(text: str, key: str, value: object) -> str:
    """With another value for a top-level key."""
    editable = tomlkit.parse(text)
    for written in [written for written in editable if written.lower() == key]:
        del editable[written]
    editable[key] = value
    return editable.as_string()


def _hide(text: str) -> str:
    """The forms can overlap in a malformed string, so each is looked for in the original."""
    if "=" not in text and "@" not in text:  # as in most comments
        return text
    spans = sorted(found.span(1) for pattern in _PASSWORDS for found in pattern.finditer(text))
    kept, position = [], 0
    for start, end in spans:
        if start > position:
            kept.append(text[position:start])
        position = max(position, end)
    return _HIDDEN.join([*kept, text[position:]])


def _dotted(path: KeyPath) -> str:
    return "".join(f"{key}." for key in path).lower()
