"""The types of the policy's values, each with the spellings that it accepts."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from sqlgate.policy import units
from sqlgate.policy.names import MAX_NAME_BYTES, NamePattern, is_plain, parse_column

Mask = Literal["partial", "hash", "searchable", "redact", "null", "deny"]  # weakest first
Operation = Literal["select", "insert", "update", "delete", "truncate", "create", "alter", "drop"]
Quantity = Literal["insert", "update", "delete", "select", "bytes"]
T = TypeVar("T")

_MASKS = get_args(Mask)
_LONGEST_TIMEOUT_DAYS = 24  # Postgres keeps timeouts as 32-bit milliseconds


def unknown(kind: str, name: str, known: Collection[str]) -> str:
    """The message for a misspelt name."""
    if nearest := difflib.get_close_matches(name.lower(), known, n=1):
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}; the choices are: {', '.join(known) or 'none'}"


class Section(BaseModel):
    """A TOML table with fixed keys, in either case."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        folded = {}
        for key, value in given.items():
            if key.lower() not in cls.model_fields:
                raise _bad_key(key, unknown("key", key, cls.model_fields))
            if key.lower() in folded:
                raise _bad_key(key, f"{key.lower()!r} is given twice")
            folded[key.lower()] = value
        return folded


def by_name(merge: Callable[[T, T], T]) -> WrapValidator:
    """Validates a TOML table keyed by name patterns, merging entries that spell the same pattern."""

    def validate(given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if not isinstance(given, dict):
            return handler(given)
        merged: dict[NamePattern, T] = {}
        for path, entry in entries(given):
            [(pattern, value)] = handler({".".join(path): entry}).items()
            merged[pattern] = merge(merged[pattern], value) if pattern in merged else value
        return merged

    return WrapValidator(validate)


def entries(table: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Entries by key path: TOML reads an unquoted `public.orders` as a table within a table."""
    for key, entry in table.items():
        if not isinstance(entry, dict):
            yield (str(key),), entry
            continue
        nested = {name: value for name, value in entry.items() if isinstance(value, dict | list)}
        # `public.orders = "select"` is an entry of its own, but `orders.select = "10"` is a limit.
        nested |= {name: value for name, value in entry.items() if _is_operation(value)}
        nested = {name: value for name, value in nested.items() if not _are_sums(key, name, value)}
        yield from (((key, name), value) for name, value in nested.items())
        if len(nested) < len(entry) or not entry:
            yield (key,), {name: value for name, value in entry.items() if name not in nested}


def _are_sums(table: str, key: str, value: object) -> bool:
    """`refunds.sum.amount` limits a column, but `public.sum.delete` limits a table that is called `sum`."""
    if key.lower() != "sum" or not isinstance(value, dict):
        return False
    is_limit = (name.lower() in get_args(Quantity) or isinstance(inner, dict) for name, inner in value.items())
    return "." in table or not all(is_limit)


def by_table(merge: Callable[[T, T], T]) -> WrapValidator:
    """The same where each entry is a table of lists, so that only a table within it can be a dotted name."""

    def validate(given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if not isinstance(given, dict):
            return handler(given)
        merged: dict[NamePattern, T] = {}
        for key, entry in given.items():
            is_schema = isinstance(entry, dict) and entry and all(isinstance(inner, dict) for inner in entry.values())
            named = {f"{key}.{name}": inner for name, inner in entry.items()} if is_schema else {key: entry}
            for name, inner in named.items():
                [(pattern, value)] = handler({name: inner}).items()
                merged[pattern] = merge(merged[pattern], value) if pattern in merged else value
        return merged

    return WrapValidator(validate)


def by_dotted_name(merge: Callable[[T, T], T]) -> WrapValidator:
    """The same for a table whose values are text, however deeply unquoted dots have nested it."""

    def flattened(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, entry in table.items():
            yield from (flattened(entry, f"{prefix}{key}.") if isinstance(entry, dict) else [(prefix + key, entry)])

    def validate(given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if not isinstance(given, dict):
            return handler(given)
        merged: dict[object, T] = {}
        for name, entry in flattened(given, ""):
            [(key, value)] = handler({name: entry}).items()
            merged[key] = merge(merged[key], value) if key in merged else value
        return merged

    return WrapValidator(validate)


def stronger(*masks: Mask) -> Mask:
    """`searchable` answers guesses, which `hash` and `partial` do not, so only `redact` hides what both do."""
    strongest = max(masks, key=_MASKS.index)
    return "redact" if strongest == "searchable" and len(set(masks)) > 1 else strongest


def both(one: str, other: str) -> str:
    return f"({one}\n) AND ({other}\n)"


def _mask(value: object) -> str:
    if (name := str(value).strip().lower()) not in get_args(Mask):
        raise ValueError(unknown("mask", str(value), get_args(Mask)))
    return name


def _bad_key(key: str, problem: str) -> PydanticCustomError:
    return PydanticCustomError("bad_key", "{problem}", {"key": key, "problem": problem})


def _or_unlimited(parse: Callable[[object], T]) -> PlainValidator:
    def validate(value: object) -> T | None:
        try:
            return None if units.is_unlimited(value) else parse(value)
        except ValueError as error:
            raise ValueError(f'{error} (for no limit, write "{units.UNLIMITED}")') from None

    return PlainValidator(validate)


def _timeout(value: object) -> float:
    seconds = units.parse_duration(value)
    if seconds > _LONGEST_TIMEOUT_DAYS * 86_400:
        raise ValueError(f"a timeout is at most {_LONGEST_TIMEOUT_DAYS}d, not {value!r}")
    return seconds


def _is_operation(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() in get_args(Operation)


def _operation(value: object) -> str:
    if not _is_operation(value):
        if isinstance(value, str) and "," in value:
            raise ValueError(f'write each operation in its own quotes, as ["select", "insert"], not {value!r}')
        raise ValueError(unknown("operation", str(value), get_args(Operation)))
    return str(value).strip().lower()


def _pattern(value: object) -> NamePattern:
    if not isinstance(value, str | NamePattern):
        raise ValueError(f"expected a name in quotes, not {value!r}")
    return NamePattern.parse(value) if isinstance(value, str) else value


def column_name(value: object) -> str:
    if isinstance(value, str) and is_plain(value):
        return value
    try:
        table, column = parse_column(f"t.{value}")
    except ValueError:
        table = None
    if table is None or table.has_schema or not isinstance(value, str):
        raise ValueError(
            f"{value!r} is not the name of one column: put SQL's double quotes round a name that has capitals, "
            "spaces or punctuation"
        )
    return column


def _setting(text: str) -> str:
    if not re.fullmatch(r"[\w$.*]+", text.strip()):
        raise ValueError(f'expected the name of a setting, such as "work_mem" or "app.*", not {text!r}')
    return text.strip().lower()


def _agent_name(text: str) -> str:
    if not (text.isprintable() and text == text.strip() and 0 < len(text.encode()) <= MAX_NAME_BYTES):
        raise ValueError(f"an agent's name is 1 to {MAX_NAME_BYTES} printable bytes, with no space at an end")
    return text


def _listen(text: str) -> str:
    units.parse_address(text)
    return text.strip()


def _url(text: str) -> str:
    if not text.startswith(("https://", "http://")):
        raise ValueError("must begin with https:// or http://")
    return text


def _not_blank(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("must not be empty or hold a NUL character")
    return text.strip()


def _path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path):
        raise ValueError("expected a path in quotes")
    try:
        path = Path(_not_blank(str(value))).expanduser()
    except RuntimeError:
        raise ValueError(f"cannot find the home folder in {value!r}") from None
    return Path(info.context["folder"], path) if info.context else path


one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)

CountLimit = Annotated[int | None, _or_unlimited(units.parse_count)]
SizeLimit = Annotated[int | None, _or_unlimited(units.parse_size)]
SumLimit = Annotated[Decimal | None, _or_unlimited(units.parse_sum)]
Timeout = Annotated[float | None, _or_unlimited(_timeout)]
Size = Annotated[int, BeforeValidator(units.parse_size)]
Duration = Annotated[float, PlainValidator(units.parse_duration)]
Pattern = Annotated[NamePattern, PlainValidator(_pattern)]
AnyOperation = Annotated[Operation, PlainValidator(_operation)]
Operations = Annotated[frozenset[AnyOperation], one_or_many]
ColumnName = Annotated[str, PlainValidator(column_name)]
ColumnNames = Annotated[frozenset[ColumnName], one_or_many]
Setting = Annotated[str, AfterValidator(_setting)]
AgentName = Annotated[str, AfterValidator(_agent_name)]
Listen = Annotated[str, AfterValidator(_listen)]
Text = Annotated[str, AfterValidator(_not_blank)]
HttpUrl = Annotated[Text, AfterValidator(_url)]
Masks = Annotated[
    dict[Annotated[tuple[NamePattern, str], PlainValidator(parse_column)], Annotated[Mask, PlainValidator(_mask)]],
    by_dotted_name(stronger),
]
Conditions = Annotated[dict[Pattern, Text], by_dotted_name(both)]
FilePath = Annotated[Path, PlainValidator(_path)]
