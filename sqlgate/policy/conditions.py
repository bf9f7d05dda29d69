"""The parts of the policy's model that depend on when and how an agent works."""

from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictBool

from sqlgate.policy import fields, units
from sqlgate.policy.fields import CountLimit, Section
from sqlgate.policy.hours import Period

Count = Annotated[int, PlainValidator(units.parse_count)]
Score = Annotated[float, Field(ge=0, le=1, strict=True)]
Periods = Annotated[tuple[Annotated[Period, PlainValidator(Period.parse)], ...], fields.one_or_many]


def _time_zone(name: str) -> str:
    try:
        return ZoneInfo(name.strip()).key
    except (KeyError, ValueError, OSError):
        raise ValueError(f'unknown time zone {name!r}: use a name such as "Europe/Oslo" or "UTC"') from None


def _wait(given: object) -> object:
    return ("5m" if given else None) if isinstance(given, bool) else given


TimeZone = Annotated[str, AfterValidator(_time_zone)]


class Review(Section):
    """What is held for a person instead of refused."""

    insert: CountLimit = Field(default=0, description="Inserts over a threshold are held, up to this many rows.")
    update: CountLimit = Field(default=0, description="Updates over a threshold are held, up to this many rows.")
    delete: CountLimit = Field(default=0, description="Deletes over a threshold are held, up to this many rows.")
    risk: Score | None = Field(default=None, description="A statement with a higher risk score is held.")
    wait: Annotated[fields.Duration | None, BeforeValidator(_wait)] = Field(
        default=None, description="How long a held autocommit statement blocks for the decision; `true` is 5m."
    )
    expires: fields.Duration = Field(
        default=3600.0, description="How long a request waits for a decision, and a decision stands."
    )
    totp: StrictBool = Field(default=False, description="Whether a critical change needs an approver's TOTP code.")

    def limit(self, operation: str) -> int | None:
        found: int | None = getattr(self, operation, 0)
        return found

    @property
    def is_on(self) -> bool:
        return (self.insert, self.update, self.delete, self.risk) != (0, 0, 0, None)


class Risk(Section):
    """What the risk score takes as sensitive, and the scores above which timeouts tighten."""

    sensitive: Annotated[tuple[fields.Pattern, ...], fields.one_or_many] = Field(
        default=(), description="Sensitive tables or globs, beyond those with a mask or a row filter."
    )
    elevated: Score = Field(default=0.3, description="Above this score, `timeouts.elevated` applies.")
    high: Score = Field(default=0.6, description="Above this score, `timeouts.high` applies.")


class Rate(Section):
    """How many statements an agent may send, over all of its connections."""

    statements: Count = Field(description="Statements per window.")
    window: fields.Duration = Field(default=60.0, description="The rolling window.")


class Breaker(Section):
    """Freezes an agent that keeps being refused, until `sqlgate agent unfreeze`."""

    refusals: Count = Field(description="The number of refusals that freezes it.")
    window: fields.Duration = Field(default=60.0, description="The rolling window.")


class Webhook(Section):
    """Where holds, freezes and anomalies are announced."""

    url: fields.HttpUrl = Field(repr=False, description="Takes Slack's JSON.")
    secret: fields.Text | None = Field(
        default=None, repr=False, description="The key for signatures. By default, one from the state folder."
    )
