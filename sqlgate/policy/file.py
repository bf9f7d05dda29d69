"""Loads a policy file. Every problem becomes a SqlgateError that names the line and the cause."""

import hashlib
import json
import os
import re
import tomllib
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from tomlkit.exceptions import TOMLKitError

from sqlgate.errors import SqlgateError
from sqlgate.policy import overrides, source
from sqlgate.policy.model import Policy
from sqlgate.policy.overrides import RULES, Override
from sqlgate.wire.conninfo import Upstream

_SITE = tuple(key for key in Policy.model_fields if key not in (*RULES, "version"))
_NO_UPSTREAM = {"upstream": "postgresql://"}
_MAX_PROBLEMS = 5
_CAUSES = {
    "missing": "is required",
    "model_type": "expected a table of keys, such as { key = value }",
    "dict_type": "expected a table of keys, such as { key = value }",
    "tuple_type": 'expected a list, such as ["a", "b"]',
    "frozen_set_type": 'expected a list of operations, such as ["select", "insert"]',
    "string_type": "expected text in quotes",
    "bool_type": "expected true or false, without quotes",
}


@dataclass(frozen=True)
class LoadedPolicy:
    policy: Policy
    digest: str  # SHA-256 of the file's bytes and of any rules that override them, in hex
    text: str  # with those rules and without passwords, for the ledger
    path: Path
    own_rules: bool = False


def load(path: Path | str, own_rules: bool = False) -> LoadedPolicy:
    """With `own_rules`, the environment does not replace the file's, as it must not for a shadow policy."""
    return parse(read(Path(path)), Path(path), own_rules)


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise SqlgateError(
            f"there is no policy file at {path}: name one with --config, or write one with `sqlgate init`"
        ) from None
    except OSError as error:
        raise SqlgateError(f"cannot read the policy file {path}: {error.strerror}") from None


def parse(content: bytes, path: Path, own_rules: bool = False) -> LoadedPolicy:
    """The policy that a file at `path` with this content would give."""
    text, document = _decode(content, path)
    given = overrides.find(_SITE) if own_rules else overrides.find()
    policy = _validate(document, given, text, path)
    try:
        Upstream.parse(policy.upstream)
    except SqlgateError as error:
        raise SqlgateError(f"{_place(['upstream'], document, given, text, path)}: {error}") from None
    _refuse_ambiguous_quotes(document, text, path)
    try:
        recordable = source.without_passwords(document, text)
    except TOMLKitError as error:
        raise SqlgateError(f"{path} is not valid TOML: {error}") from None
    for key, one in _other_rules(given):
        try:
            recordable = source.replacing(recordable, key, one.value)
        except TOMLKitError:
            raise SqlgateError(f"{one.place}: a policy has no null; leave that key out") from None
    recordable = source.without_jwt_secrets(recordable)
    return LoadedPolicy(policy, _digest(content, given), recordable, path.absolute(), own_rules)


def load_if_changed(current: LoadedPolicy) -> LoadedPolicy | None:
    """A long policy takes a while to parse, so its digest comes first."""
    content = read(current.path)
    if _digest(content, [] if current.own_rules else overrides.find()) == current.digest:
        return None
    return parse(content, current.path, current.own_rules)


def _other_rules(given: list[Override]) -> list[tuple[str, Override]]:
    return sorted({one.keys[0]: one for one in given if one.keys[0] in RULES}.items())


def _digest(content: bytes, given: list[Override]) -> str:
    others = "".join(json.dumps({key: one.value}) for key, one in _other_rules(given))
    return hashlib.sha256(content + others.encode()).hexdigest()


def rules(content: bytes, path: Path, own_rules: bool = True) -> Policy:
    """What verdicts depend on, by default whatever the environment. The other keys are not checked."""
    text, document = _decode(content, path)
    _refuse_ambiguous_quotes(document, text, path)
    rest = {key: value for key, value in document.items() if key.lower() not in _SITE}
    return _validate(rest | _NO_UPSTREAM, [] if own_rules else overrides.find(RULES), text, path)


def state_dir(path: Path) -> Path:
    """The state folder alone, so that no mistake in [agents] or `upstream` can block a freeze."""
    override = Path(os.environ.get(f"{overrides.PREFIX}STATE_DIR", ""))
    if override.is_absolute():
        return override
    return without_agents(path).state_dir


def without_agents(path: Path) -> Policy:
    """Enough to find the store. `upstream` is not checked, and may be absent."""
    text, document = _decode(read(path), path)
    rest = {key.lower(): value for key, value in document.items() if key.lower() not in ("agents", "roles")}
    upstream = {"upstream": str(rest["upstream"])} if rest.get("upstream") else _NO_UPSTREAM
    return _validate(rest | upstream, overrides.find(_SITE), text, path)


def _decode(content: bytes, path: Path) -> tuple[str, dict[str, Any]]:
    try:
        text = content.decode("utf-8-sig")
        return text, tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SqlgateError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    except ValueError as error:
        raise SqlgateError(f"{path} is not valid TOML: {error}{_lookalike_hint(text, error)}") from None
    except RecursionError:
        raise SqlgateError(f"{path} is nested too deeply") from None


def _lookalike_hint(text: str, error: ValueError) -> str:
    """Pasted text brings spaces and quotes that look right in an editor."""
    place = re.search(r"at line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if found.isascii() or unicodedata.category(found) not in ("Zs", "Cf", "Pi", "Pf"):
        return ""
    return f": that character is a {unicodedata.name(found)}; retype it"


def _validate(document: dict[str, Any], given: list[Override], text: str, path: Path) -> Policy:
    def explain(error: ErrorDetails) -> str:
        context = error.get("ctx", {})
        cause = _CAUSES.get(error["type"]) or str(context.get("error", error["msg"]))
        location = [part for part in error["loc"] if isinstance(part, str) and part != "[key]"]
        if location == ["upstream"] and error["type"] == "missing":
            cause += ': add upstream = "postgresql://USER@HOST/DATABASE" at the top, or set SQLGATE_UPSTREAM'
        place = _place([*location, context.get("key", "")], document, given, text, path)
        is_named = any((one.place, one.keys) == (place, tuple(location)) for one in given)
        return ": ".join(filter(None, (place, "" if is_named else ".".join(location), cause)))

    try:
        return Policy.model_validate(overrides.applied(document, given), context={"folder": path.absolute().parent})
    except ValidationError as invalid:
        raise SqlgateError("\n".join(map(explain, invalid.errors()[:_MAX_PROBLEMS]))) from None


def _place(location: list[str], document: dict[str, Any], given: list[Override], text: str, path: Path) -> str:
    """The variable, the secret or the line that a key came from."""
    written = source.written_path(document, location)
    if covering := [one.place for one in given if one.keys == tuple(location[: len(one.keys)])]:
        return covering[-1]
    if written:
        return f"{path}, line {source.line_of(text, written)}"
    return next((one.place for one in given if one.keys[0] == location[0]), str(path))


def _refuse_ambiguous_quotes(document: dict[str, Any], text: str, path: Path) -> None:
    """TOML drops the quotes of `"Orders" = ...`, so the name would fold to another table's, unnoticed."""
    for keys in source.key_paths(document):
        name = keys[-1]
        if not (
            {"tables", "side_effects", "row_filters"} & {key.lower() for key in keys[2:-1]}
            and re.fullmatch(r"\w*[A-Z]\w*", name)
        ):
            continue
        if not re.search(quoted_key := rf'"{name}"\s*[=.\]]', text):
            continue
        line = source.line_of(text, keys)
        if re.search(quoted_key, text.split("\n")[line - 1]):
            raise SqlgateError(
                f'{path}, line {line}: "{name}" is ambiguous, because TOML removes these quotes: '
                f"write '\"{name}\"' to keep the capitals, or the name in lower case"
            )
