"""Changes a limit or adds masks in a policy file, and leaves the rest as its owner wrote it."""

import codecs
import contextlib
import os
import stat
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable, Table

from sqlgate.errors import SqlgateError
from sqlgate.locks import locked_folder
from sqlgate.policy import fields, file, overrides, source
from sqlgate.policy.model import QUANTITIES, TableLimits, Thresholds
from sqlgate.policy.names import NamePattern, is_plain, parse_column
from sqlgate.policy.source import KeyPath


@contextlib.contextmanager
def changing_limit(
    path: Path, agent: str, section: str, key: str, table: NamePattern | None, value: int | str | None, column: str = ""
) -> Iterator[tuple[file.LoadedPolicy, file.LoadedPolicy]]:
    """Sets `key` under the agent's `thresholds` or `budgets`, or with no value removes it. A sum has a column.

    Yields the policy before and after. The file is replaced only if the block ends without an exception.
    """
    target = _editable(path)
    file.read(path)  # reports a missing file by the name that its owner used
    # Editors take turns. The lock is on the folder, since the file itself gets replaced.
    with locked_folder(target.parent) as folder:
        content = file.read(path)
        before = file.parse(content, path)
        before.policy.agent(agent)
        text = content.decode("utf-8-sig")
        places = _places(tomllib.loads(text), agent, section, key, table, column)
        edited = _edit(text, dict.fromkeys(places, value))
        if edited is None:
            raise SqlgateError(f"cannot edit {path} without disturbing it: change {key} there by hand")
        if edited == text:
            if value is None and _is_set(getattr(before.policy.agent(agent), section), key, table, column):
                raise SqlgateError(
                    f"{agent} does not set {key} itself, but inherits it: override it with `set`, or edit the role"
                )
            yield before, before
            return
        content = _encoded_like(content, edited)
        after = file.parse(content, path)
        with _replacing(target, content):
            yield before, after
        os.fsync(folder)


def add_masks(path: Path, masks: Mapping[str, Mapping[str, fields.Mask]]) -> None:
    """By agent and column. A column that the agent's section names already keeps the stronger mask."""
    target = _editable(path)
    with locked_folder(target.parent) as folder:
        content = file.read(path)
        policy = file.parse(content, path).policy
        text = content.decode("utf-8-sig")
        document = tomllib.loads(text)
        changes: dict[KeyPath, int | str | None] = {}
        for agent, wanted in masks.items():
            section, present = _masks_section(document, agent), policy.agent(agent).masks
            places = {parse_column(".".join(keys)): keys for keys in _leaves(_at(document, section) or {})}
            for name, mask in wanted.items():
                column = parse_column(name)
                if column not in present or fields.stronger(present[column], mask) != present[column]:
                    changes[(*section, *places.get(column, (name,)))] = mask
        if (edited := _edit(text, changes)) is None:
            raise SqlgateError(f"cannot edit {path} without disturbing it: run without --write, and paste the masks")
        if edited != text:
            content = _encoded_like(content, edited)
            with _replacing(target, content):
                file.parse(content, path)
            os.fsync(folder)


def _editable(path: Path) -> Path:
    if given := overrides.find(("agents",)):
        raise SqlgateError(f"the agents are given by {given[-1].place}, so a change to {path} would do nothing")
    return path.resolve()


def written_masks(path: Path, agent: str) -> tuple[dict[str, str], bool]:
    """The masks in the agent's own section, and whether they stand under a header of their own."""
    document = tomlkit.parse(file.read(path).decode("utf-8-sig"))
    masks = _at(document, _masks_section(document, agent))
    written = {".".join(keys): str(mask) for keys, mask in _leaves(masks or {}).items()}
    return written, isinstance(masks, Table) and not masks.is_super_table()


def _masks_section(document: dict[str, Any], agent: str) -> KeyPath:
    return _spelt(document, (*_spelt(document, (), "agents"), agent), "masks")


def _encoded_like(content: bytes, text: str) -> bytes:
    return (codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b"") + text.encode()


def _is_set(limits: Thresholds, key: str, table: NamePattern | None, column: str) -> bool:
    if table is None:
        return key in limits.model_fields_set
    own = limits.tables.get(table, TableLimits())
    return (own.sum.get(column) if column else own.limit(key)) is not None


def _places(
    document: dict[str, Any], agent: str, section: str, key: str, table: NamePattern | None, column: str
) -> list[KeyPath]:
    """Where the limit is written, under each spelling of the table, or else where it belongs."""
    owners = [_spelt(document, (*_spelt(document, (), "agents"), agent), section)]
    if table is not None:
        tables = _spelt(document, owners[0], "tables")
        entries = fields.entries(_at(document, tables) or {})
        owners = [(*tables, *keys) for keys, _ in entries if NamePattern.parse(".".join(keys)) == table]
        owners = owners or [(*tables, str(table).removeprefix("public."))]
    places = [_spelt(document, owner, key) for owner in owners]
    if column:
        written = [(*place, name) for place in places for name in _at(document, place) or ()]
        # In quotes, a column that is called like an operation cannot be taken for one.
        new = column if is_plain(column) and column not in QUANTITIES else '"' + column.replace('"', '""') + '"'
        return [place for place in written if fields.column_name(place[-1]) == column] or [(*places[0], new)]
    return [place for place in places if _at(document, place) is not None] or places[:1]


def _spelt(document: dict[str, Any], parent: KeyPath, key: str) -> KeyPath:
    return (*parent, next((written for written in _at(document, parent) or () if written.lower() == key), key))


def _at(document: Any, path: KeyPath) -> Any:
    for key in path:
        if key not in document:
            return None
        document = document[key]
    return document


def _edit(text: str, changes: Mapping[KeyPath, int | str | None]) -> str | None:
    """The new text, or None if it would differ in more than these places."""
    expected = _values(text) | dict(changes)
    if (expected := {path: item for path, item in expected.items() if item is not None}) == _values(text):
        return text
    try:
        document = tomlkit.parse(text.replace("\r\n", "\n"))
        for place, value in changes.items():
            if value is None:
                _remove(document, place)
            else:
                _put(document, place, value)
            if not isinstance(_at(document, place[:-1]), Table):  # tomlkit spaces other tables well only once
                document = tomlkit.parse(document.as_string())
        edited = document.as_string()
        if _values(edited) != expected:
            return None
    except (TOMLKitError, ValueError):
        return None
    return edited.replace("\n", "\r\n") if "\r\n" in text else edited


def _values(text: str) -> dict[KeyPath, Any]:
    return _leaves(tomllib.loads(text))


def _leaves(document: dict[str, Any]) -> dict[KeyPath, Any]:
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
