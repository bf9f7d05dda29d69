"""Changes one limit in a policy file, and leaves the rest as its owner wrote it."""

import codecs
import contextlib
import os
import stat
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable

from sqlgate.errors import SqlgateError
from sqlgate.locks import locked_folder
from sqlgate.policy import fields, file, source
from sqlgate.policy.model import Thresholds
from sqlgate.policy.names import NamePattern
from sqlgate.policy.source import KeyPath


@contextlib.contextmanager
def changing_limit(
    path: Path, agent: str, section: str, key: str, table: NamePattern | None, value: int | str | None
) -> Iterator[tuple[file.LoadedPolicy, file.LoadedPolicy]]:
    """Sets `key` under the agent's `thresholds` or `budgets`, or with no value removes it.

    Yields the policy before and after. The file is replaced only if the block ends without an exception.
    """
    target = path.resolve()
    file.read(path)  # reports a missing file by the name that its owner used
    # Editors take turns. The lock is on the folder, since the file itself gets replaced.
    with locked_folder(target.parent) as folder:
        content = file.read(path)
        before = file.parse(content, path)
        before.policy.agent(agent)
        text = content.decode("utf-8-sig")
        places = _places(tomllib.loads(text), agent, section, key, table)
        edited = _edit(text, places, value)
        if edited is None:
            raise SqlgateError(f"cannot edit {path} without disturbing it: change {key} there by hand")
        if edited == text:
            if value is None and _is_set(getattr(before.policy.agent(agent), section), key, table):
                raise SqlgateError(
                    f"{agent} does not set {key} itself, but inherits it: override it with `set`, or edit the role"
                )
            yield before, before
            return
        content = (codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b"") + edited.encode()
        after = file.parse(content, path)
        with _replacing(target, content):
            yield before, after
        os.fsync(folder)


def _is_set(limits: Thresholds, key: str, table: NamePattern | None) -> bool:
    if table is None:
        return key in limits.model_fields_set
    return table in limits.tables and limits.tables[table].limit(key) is not None


def _places(document: dict[str, Any], agent: str, section: str, key: str, table: NamePattern | None) -> list[KeyPath]:
    """Where the limit is written, under each spelling of the table, or else where it belongs."""
    owners = [_spelt(document, (*_spelt(document, (), "agents"), agent), section)]
    if table is not None:
        tables = _spelt(document, owners[0], "tables")
        entries = fields.entries(_at(document, tables) or {})
        owners = [(*tables, *keys) for keys, _ in entries if NamePattern.parse(".".join(keys)) == table]
        owners = owners or [(*tables, str(table).removeprefix("public."))]
    places = [_spelt(document, owner, key) for owner in owners]
    return [place for place in places if _at(document, place) is not None] or places[:1]


def _spelt(document: dict[str, Any], parent: KeyPath, key: str) -> KeyPath:
    return (*parent, next((written for written in _at(document, parent) or () if written.lower() == key), key))


def _at(document: Any, path: KeyPath) -> Any:
    for key in path:
        if key not in document:
            return None
        document = document[key]
    return document


def _edit(text: str, places: list[KeyPath], value: int | str | None) -> str | None:
    """The new text, or None if it would differ in more than these places."""
    expected = _values(text) | dict.fromkeys(places, value)
    if (expected := {path: item for path, item in expected.items() if item is not None}) == _values(text):
        return text
    try:
        edited = text.replace("\r\n", "\n")
        for place in places:
            document = tomlkit.parse(edited)
            if value is None:
                _remove(document, place)
            else:
                _put(document, place, value)
            edited = document.as_string()
        if _values(edited) != expected:
            return None
    except (TOMLKitError, ValueError):
        return None
    return edited.replace("\n", "\r\n") if "\r\n" in text else edited


def _values(text: str) -> dict[KeyPath, Any]:
    document = tomllib.loads(text)
    found = {path: _at(document, path) for path in source.key_paths(document)}
    return {path: value for path, value in found.items() if not isinstance(value, dict)}


def _put(document: tomlkit.TOMLDocument, place: KeyPath, value: Any) -> None:
    while _at(document, place[:-1]) is None:
        entry = f"{tomlkit.key(place[-1]).as_string()} = {tomlkit.item(value).as_string()}"
        place, value = place[:-1], tomlkit.value(f"{{ {entry} }}")
    _at(document, place[:-1])[place[-1]] = value


def _remove(document: tomlkit.TOMLDocument, place: KeyPath) -> None:
    """Also removes the inline tables that this empties, short of the agent's own."""
    while len(place) > 3 and isinstance(parent := _at(document, place[:-1]), InlineTable) and len(parent) == 1:
        place = place[:-1]
    del _at(document, place[:-1])[place[-1]]


@contextlib.contextmanager
def _replacing(target: Path, content: bytes) -> Iterator[None]:
    if not os.access(target, os.W_OK):
        raise SqlgateError(f"cannot change {target}: it is read-only")
    original = target.stat()
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with os.fdopen(descriptor, "wb") as staged:
            staged.write(content)
            staged.flush()
            with contextlib.suppress(PermissionError):  # only root may give a file away
                os.fchown(descriptor, original.st_uid, original.st_gid)
            os.fchmod(descriptor, stat.S_IMODE(original.st_mode))
            os.fsync(descriptor)
        yield
        Path(name).replace(target)
    finally:
        Path(name).unlink(missing_ok=True)
