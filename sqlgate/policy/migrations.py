"""The policy for an agent that runs migrations."""

from collections.abc import Iterable
from typing import Annotated, Final, Self, get_args

from pydantic import Field, PlainValidator, model_validator

from sqlgate.policy import fields
from sqlgate.policy.conditions import Count
from sqlgate.policy.fields import Operation, Section
from sqlgate.policy.names import NamePattern

_SCHEMA_CHANGES: Final[frozenset[Operation]] = frozenset({"create", "alter", "drop", "truncate"})
_EVERYTHING: Final[frozenset[Operation]] = frozenset(get_args(Operation))
_TEMPORARY: Final = NamePattern.parse("pg_temp.*")


def _tables_in(value: object) -> NamePattern:
    try:
        pattern = NamePattern.parse(f"{value}.*") if isinstance(value, str) else None
    except ValueError:
        pattern = None
    if pattern is None:
        raise ValueError(f'expected the name of a schema, such as "public", not {value!r}')
    if _is_built_in(pattern.schema):
        raise ValueError(f"{value!r} is one of Postgres's own schemas")
    return pattern


def _is_built_in(schema: str) -> bool:
    return schema.startswith("pg_") or schema == "information_schema"


def _among(patterns: Iterable[NamePattern], schema: str) -> bool:
    return not _is_built_in(schema) and any(pattern.matches(schema, "") for pattern in patterns)


Schemas = Annotated[tuple[Annotated[NamePattern, PlainValidator(_tables_in)], ...], fields.one_or_many]


class Migrations(Section):
    """Schema changes that go by their [kind](migrations.md), with no need for `create`, `alter`, `drop` or `review`."""

    schemas: Schemas = Field(default=(), description="The schemas that the agent may migrate, as names or globs.")
    scratch: Schemas = Field(
        default=(), description="Schemas in which it may do anything to tables, views and types, with no write limits."
    )
    extensions: Annotated[tuple[fields.Text, ...], fields.one_or_many] = Field(
        default=(), description="The extensions that it may create."
    )
    large_table: Count = Field(
        default=100_000, description="From this many rows, a rewrite, a blocking scan or a backfill is held."
    )
    lock_wait: fields.Duration = Field(
        default=0.2, le=3600, description="How long a schema change waits for a lock before it lets readers past."
    )

    @model_validator(mode="after")
    def _gives_each_schema_one_role(self) -> Self:
        for pattern in set(self.schemas) & set(self.scratch):
            raise ValueError(f"{pattern.schema!r} is in both `schemas` and `scratch`: keep one")
        return self

    def covers(self, schema: str) -> bool:
        return schema == _TEMPORARY.schema or _among((*self.schemas, *self.scratch), schema)

    def is_scratch(self, schema: str) -> bool:
        return _among(self.scratch, schema)

    def are_scratch(self, names: Iterable[tuple[str, str]]) -> bool:
        """For a table and its ancestors. Where there is any scratch schema, temporary tables count too."""
        schemas = {schema for schema, _ in names}
        return bool(schemas and self.scratch) and all(map(self.is_scratch, schemas - {_TEMPORARY.schema}))

    @property
    def rights(self) -> dict[NamePattern, frozenset[Operation]]:
        """What it adds to `tables`. Reading and writing rows in `schemas` still needs entries there."""
        return dict.fromkeys(self.schemas, _SCHEMA_CHANGES) | dict.fromkeys((*self.scratch, _TEMPORARY), _EVERYTHING)
