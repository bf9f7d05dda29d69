"""Keys of the policy that are given by `SQLGATE_*` variables, or by the files of a secrets folder."""

import difflib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple

from sqlgate.errors import SqlgateError
from sqlgate.policy.model import Policy

log: Final = logging.getLogger(__name__)
PREFIX: Final = "SQLGATE_"
RULES: Final = ("agents", "roles", "max_statement_size")
"""The keys that verdicts depend on."""
_FOLDER: Final = "secrets_dir"
_NESTED: Final = "__"
_WHOLE: Final = ("agents", "roles")
_KEYS: Final = tuple(key for key in Policy.model_fields if key != "version")
_NOT_OURS: Final = ("agent", "role", "version")  # names that people's own scripts are likely to use
_LIKELY_TYPO: Final = 0.85
_LARGEST_FILE: Final = 1 << 20
_BOOLEANS: Final = {"true": True, "1": True, "false": False, "0": False}


class Override(NamedTuple):
    place: str
    """The variable or the file, for messages."""
    keys: tuple[str, ...]
    value: Any


def find(only: tuple[str, ...] = _KEYS) -> list[Override]:
    """Weakest first: files before variables, and a whole section before one of its keys."""
    found = []
    for given in (_files(), _variables()):
        for name, place, text in sorted(given):
            if (keys := tuple(name.split(_NESTED)))[0] in only:
                found.append(Override(place, keys, _parse(name, place, text)))
    return found


def applied(document: dict[str, Any], overrides: list[Override]) -> dict[str, Any]:
    for _, keys, value in overrides:
        document = _with(document, keys, value)
    return document


def _with(table: object, keys: tuple[str, ...], value: Any) -> Any:
    if not keys:
        return value
    rest = dict(table) if isinstance(table, dict) else {}
    earlier = [rest.pop(key) for key in list(rest) if key.lower() == keys[0]]
    return rest | {keys[0]: _with(earlier[0] if earlier else None, keys[1:], value)}


def _variables() -> Iterator[tuple[str, str, str]]:
    for variable, text in os.environ.items():
        if variable.startswith(PREFIX) and text and _is_key(name := variable.removeprefix(PREFIX).lower(), variable):
            yield name, variable, text


def _files() -> Iterator[tuple[str, str, str]]:
    if not (folder := os.environ.get(variable := PREFIX + _FOLDER.upper())):
        return
    try:
        for path in Path(folder).iterdir():
            name = path.name.lower().replace("-", "_").removesuffix(".txt")
            bare = name.removeprefix(PREFIX.lower())
            # The folder may hold other programs' secrets too, so only a name with our prefix can be a typo.
            if _is_key(bare, str(path)) if bare != name else name.partition(_NESTED)[0] in _KEYS:
                yield bare, str(path), _read(path)
    except OSError as error:
        raise SqlgateError(f"{variable}: cannot read {error.filename}: {error.strerror}") from None


def _read(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_LARGEST_FILE + 1)
    try:
        text = content.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SqlgateError(f"{path}: this is not UTF-8; save the file as UTF-8")
    if not text or len(content) > _LARGEST_FILE:
        raise SqlgateError(f"{path}: a secret must not be empty, or over 1MB")
    return text


def _is_key(name: str, place: str) -> bool:
    """Other names are left alone: an agent has SQLGATE_URL, and Kubernetes adds SQLGATE_PORT and its like."""
    key = name.partition(_NESTED)[0]
    if key in _KEYS or key in (_FOLDER, *_NOT_OURS):
        return key in _KEYS
    if nearest := difflib.get_close_matches(key, [*_KEYS, _FOLDER], n=1, cutoff=_LIKELY_TYPO):
        raise SqlgateError(f"{place}: unknown key {key!r}; did you mean {nearest[0]!r}?")
    if name in _with_one_underscore():
        log.warning("%s is ignored: a section's key follows two underscores", place)
    return False


def _with_one_underscore() -> set[str]:
    return {
        f"{key}_{inner}"
        for key in set(_KEYS) - set(_WHOLE)
        for section in getattr(Policy.model_fields[key].annotation, "__args__", ())
        for inner in getattr(section, "model_fields", ())
    }


def _parse(name: str, place: str, text: str) -> Any:
    from pydantic_settings import EnvSettingsSource, SettingsError  # slow to import, and often not needed

    keys = name.split(_NESTED)
    if keys[0] in _WHOLE and keys[1:]:
        raise SqlgateError(f"{place}: give {keys[0]} whole, as JSON, since the names in it keep their case")
    source = EnvSettingsSource(Policy, env_prefix="", env_nested_delimiter=_NESTED)  # type: ignore[arg-type]
    source.env_vars = {name: text}
    try:
        value: Any = source()
        for key in keys:
            value = value[key]
    except (SettingsError, RecursionError):
        raise SqlgateError(f'{place}: expected JSON, such as {{"key": "value"}} or ["a", "b"]') from None
    except (KeyError, TypeError):
        raise SqlgateError(f"{place}: {keys[0]} has no key {'.'.join(keys[1:])!r}") from None
    # The model takes no text for a boolean, which in the file would be a mistake.
    return _BOOLEANS.get(text.strip().lower(), value) if keys[-1] == "allow_plaintext" else value
