"""The policy for keeping changed rows."""

from typing import Annotated, Self

from pydantic import Field, PlainValidator, StrictBool, model_validator

from sqlgate.policy import fields, units
from sqlgate.policy.fields import Section


def _duration_or_off(given: object) -> float | None:
    is_off = given is False or (isinstance(given, str) and given.strip().lower() == "off")
    return None if is_off else units.parse_duration(given)


class Undo(Section):
    """The changed rows that are kept, for `ledger rows` and `undo`."""

    keep: Annotated[float | None, PlainValidator(_duration_or_off)] = Field(
        default=7 * 86400.0, description='How long changed rows are kept, or `"off"`.'
    )
    required: StrictBool = Field(default=False, description="Whether a change rolls back if not all its rows are kept.")
    max_size: fields.Size = Field(default=64 << 20, gt=0, description="The most text kept for one transaction's rows.")
    search: Annotated[float | None, PlainValidator(_duration_or_off)] = Field(
        default=1.0, description='How long a commit may scan tables for rows that no key leads to, or `"off"`.'
    )

    @model_validator(mode="after")
    def _keeps_what_it_requires(self) -> Self:
        if self.required and self.keep is None:
            raise ValueError('required = true cannot go with keep = "off"')
        return self
