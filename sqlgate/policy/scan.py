"""An agent's `scan` section: the patterns that are looked for in what it reads and sends."""

from typing import Annotated, Any, Literal, Self, get_args

import re2
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sqlgate.policy.fields import Section, one_or_many, unknown

Secret = Literal["card", "ssn", "email", "api_key", "private_key"]
Reaction = Literal["off", "record", "withhold", "read_only"]


def owner_regex(pattern: str) -> Any:
    """An owner's pattern, for searching UTF-8 bytes. Neither case nor a line break gets round it."""
    options = re2.Options()
    options.log_errors = options.case_sensitive = False
    options.dot_nl = options.never_capture = True
    return re2.compile(pattern.encode(), options)


def _usable(pattern: str) -> str:
    try:
        regex = owner_regex(pattern)
    except re2.error as error:
        raise ValueError(
            f"not an RE2 pattern (RE2 has no lookaround or backreferences): {error.args[0].decode()}"
        ) from None
    if regex.search(b""):
        raise ValueError("the pattern must not match empty text")
    return pattern


def _one_of(kind: str, choices: tuple[str, ...]) -> BeforeValidator:
    def validate(value: object) -> str:
        if (name := str(value).strip().lower()) not in choices:
            raise ValueError(unknown(kind, str(value), choices))
        return name

    return BeforeValidator(validate)


Secrets = Annotated[frozenset[Annotated[Secret, _one_of("kind of secret", get_args(Secret))]], one_or_many]
Patterns = Annotated[tuple[Annotated[str, AfterValidator(_usable)], ...], one_or_many]


class Scan(Section):
    """Patterns in results, statements and parameters. They are best effort: masks are the guarantee."""

    redact: Secrets = Field(
        default=frozenset(),
        description="What to blank out in results, errors and notices: `card`, `ssn`, `email`, `api_key`, "
        "`private_key`.",
    )
    injection: Annotated[Reaction, _one_of("reaction", get_args(Reaction))] = Field(
        default="off",
        description="What to do when returned text looks like instructions to the agent: `off`, `record` it, "
        "also `withhold` the value, or also make the credential `read_only`.",
    )
    injection_patterns: Patterns = Field(
        default=(), description="RE2 patterns that count as injected instructions, beyond the built-in ones."
    )
    deny_patterns: Patterns = Field(
        default=(), description="RE2 patterns that refuse a statement when found in its text or a parameter."
    )

    @model_validator(mode="after")
    def _patterns_have_an_effect(self) -> Self:
        if self.injection_patterns and self.injection == "off":
            raise ValueError('injection_patterns needs injection = "record", "withhold" or "read_only"')
        return self

    @property
    def is_on(self) -> bool:
        return bool(self.redact or self.deny_patterns) or self.injection != "off"
