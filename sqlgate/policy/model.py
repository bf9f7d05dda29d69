"""The policy file's model. The reference in the docs is generated from the descriptions."""

import functools
import operator
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar, get_args

from pydantic import Field, StrictBool, ValidationInfo, field_validator, model_validator

from sqlgate.errors import SqlgateError
from sqlgate.policy import fields, identity, units
from sqlgate.policy.conditions import Breaker, Periods, Rate, Review, Risk, TimeZone, Webhook
from sqlgate.policy.console import Console
from sqlgate.policy.fields import CountLimit, Section, SizeLimit, Timeout
from sqlgate.policy.fields import Operation as Operation
from sqlgate.policy.fields import Quantity as Quantity
from sqlgate.policy.migrations import Migrations
from sqlgate.policy.names import NamePattern
from sqlgate.policy.roles import inherit
from sqlgate.policy.scan import Scan
from sqlgate.policy.undo import Undo

QUANTITIES: tuple[Quantity, ...] = get_args(Quantity)
GUESSES = "guesses"
"""A limit that no table has one of its own for."""
ColumnOperation = Literal["select", "insert", "update"]
Limit = int | None  # inclusive; None is "unlimited"
SUM = "sum"
SUM_DIGITS = 6
"""A budget counts sums in millionths, as 64-bit integers."""
_LARGEST_SUM_BUDGET = 10**12
_Amount = TypeVar("_Amount", int, Decimal)


class _Quantities(Section):
    insert: CountLimit = Field(default=None, description="Rows inserted.")
    update: CountLimit = Field(default=None, description="Rows updated.")
    delete: CountLimit = Field(default=None, description="Rows deleted.")
    select: CountLimit = Field(default=None, description="Rows returned by statements that read the table.")
    bytes: SizeLimit = Field(default=None, description="Bytes returned by statements that read the table.")

    def limit(self, quantity: str) -> Limit:
        found: Limit = getattr(self, quantity)
        return found


class TableLimits(_Quantities):
    """Limits for the tables that one pattern matches, on top of the agent's overall limits."""

    sum: dict[fields.ColumnName, fields.SumLimit] = Field(
        default={}, description="Column to the most that its values may change in total, as absolute amounts."
    )


def _tighter(one: TableLimits, other: TableLimits) -> TableLimits:
    def lowest(*limits: _Amount | None) -> _Amount | None:
        return min((limit for limit in limits if limit is not None), default=None)

    counts = TableLimits.model_validate({each: lowest(one.limit(each), other.limit(each)) for each in QUANTITIES})
    sums = {column: lowest(one.sum.get(column), other.sum.get(column)) for column in one.sum | other.sum}
    return counts.model_copy(update={SUM: sums})


LimitsByTable = Annotated[dict[fields.Pattern, TableLimits], fields.by_name(_tighter)]
OperationsByTable = Annotated[dict[fields.Pattern, fields.Operations], fields.by_name(operator.or_)]


class ColumnLists(Section):
    """The columns allowed in the tables that one pattern matches. With no list, an operation has them all."""

    select: fields.ColumnNames | None = Field(
        default=None, description="The columns that may be read. `*` and the catalogs leave out the others."
    )
    insert: fields.ColumnNames | None = Field(default=None, description="The columns that an insert may give a value.")
    update: fields.ColumnNames | None = Field(
        default=None, description="The columns that may be updated. A masked column must be listed here."
    )

    def of(self, operation: ColumnOperation) -> frozenset[str] | None:
        found: frozenset[str] | None = getattr(self, operation)
        return found


class Thresholds(_Quantities):
    """Limits on one transaction or result. Cascades, triggers and functions count too."""

    insert: CountLimit = Field(default=1_000, description="Rows inserted per transaction, over all tables.")
    update: CountLimit = Field(default=100, description="Rows updated per transaction, over all tables.")
    delete: CountLimit = Field(default=100, description="Rows deleted per transaction, over all tables.")
    select: CountLimit = Field(default=10_000, description="Rows per result. A cursor's fetches add up.")
    bytes: SizeLimit = Field(default=16 << 20, description="Bytes per result. A cursor's fetches add up.")
    guesses: CountLimit = Field(default=100, description="Values tested against `searchable` columns per statement.")
    tables: LimitsByTable = Field(default={}, description="Further thresholds, by table or glob.")


class Budgets(Thresholds):
    """Limits per rolling window, over all of an agent's connections. They survive restarts."""

    window: fields.Duration = Field(default=3600.0, description="How long spending counts against a budget.")
    per: identity.ClaimName | None = Field(
        default=None, description="A claim. Each of its values then has these budgets to itself."
    )
    insert: CountLimit = Field(default=10_000, description="Rows inserted per window.")
    update: CountLimit = Field(default=1_000, description="Rows updated per window.")
    delete: CountLimit = Field(default=1_000, description="Rows deleted per window.")
    select: CountLimit = Field(default=100_000, description="Rows returned per window.")
    bytes: SizeLimit = Field(default=160 << 20, description="Bytes returned per window.")
    guesses: CountLimit = Field(default=1_000, description="Values tested against `searchable` columns per window.")
    tables: LimitsByTable = Field(default={}, description="Further budgets, by table or glob.")

    @model_validator(mode="after")
    def _sums_can_be_counted(self) -> Self:
        for amount in filter(None, (amount for table in self.tables.values() for amount in table.sum.values())):
            if amount > _LARGEST_SUM_BUDGET or amount != round(amount, SUM_DIGITS):
                raise ValueError(f"a budget for a sum is at most {_LARGEST_SUM_BUDGET:,}, with {SUM_DIGITS} decimals")
        return self


class Timeouts(Section):
    """Postgres's timeouts for an agent's connections. The agent may shorten them."""

    statement: Timeout = Field(default=30.0, description="How long a statement may run.")
    elevated: Timeout = Field(default=None, description="The same above `risk.elevated`. By default, half of it.")
    high: Timeout = Field(default=None, description="The same above `risk.high`. By default, a sixth of it.")
    transaction: Timeout = Field(
        default=600.0, description="How long the agent's own transaction may stay open once it has written or locked."
    )
    lock: Timeout = Field(default=10.0, description="How long a statement may wait for a lock.")
    idle_in_transaction: Timeout = Field(
        default=60.0, description="How long an open transaction may sit idle before its connection is closed."
    )

    def tightened(self, tier: Literal["elevated", "high"]) -> float | None:
        if tier in self.model_fields_set:
            return self.elevated if tier == "elevated" else self.high
        return self.statement and self.statement / (2 if tier == "elevated" else 6)


class Agent(Section):
    """What one agent may do. Everything else is denied."""

    roles: Annotated[tuple[str, ...], fields.one_or_many] = Field(
        default=(), description="The `[roles.NAME]` to inherit from, in order."
    )
    tables: OperationsByTable = Field(
        default={},
        description="The operations allowed, by table or glob: `select`, `insert`, `update`, `delete`, "
        "`truncate`, `create`, `alter`, `drop`. No schema means `public`. Entries add up.",
    )
    functions: Annotated[tuple[fields.Pattern, ...], fields.one_or_many] = Field(
        default=(), description="Functions and procedures allowed beyond the harmless built-ins."
    )
    side_effects: OperationsByTable = Field(
        default={},
        description="Operations, by table or glob, that cascades, triggers and functions may cause "
        "though the agent may not ask for them.",
    )
    settings: Annotated[tuple[fields.Setting, ...], fields.one_or_many] = Field(
        default=(), description="Settings that the agent may SET beyond the harmless ones, as names or globs."
    )
    columns: Annotated[dict[fields.Pattern, ColumnLists], fields.by_table(inherit)] = Field(
        default={}, description="The columns allowed, by table or glob. Lists add up."
    )
    masks: fields.Masks = Field(
        default={}, description="`table.column` to `redact`, `null`, `hash`, `partial`, `searchable` or `deny`."
    )
    row_filters: fields.Conditions = Field(
        default={}, description="Table to a SQL condition. Other rows can be neither seen, changed nor created."
    )
    claims: Annotated[tuple[identity.ClaimName, ...], fields.one_or_many] = Field(
        default=(), description="The [claims](claims.md) that each credential must carry. `:name` stands for one."
    )
    pinned_settings: identity.PinnedSettings = Field(
        default={}, description="Setting to a value or a claim. The agent can neither change nor reset it."
    )
    database_role: identity.RoleName | None = Field(
        default=None, description="The Postgres role that this agent's statements run as."
    )
    jwt: identity.Jwt | None = Field(default=None, description="Accepts the application's JWT as the password.")
    checks: fields.Conditions = Field(
        default={}, description="Table to a SQL condition on `old` and `new`, which no changed row may make false."
    )
    scan: Scan = Field(default=Scan(), description="Patterns to redact, notice or deny.")
    thresholds: Thresholds = Field(default=Thresholds(), description="Limits per transaction or result.")
    budgets: Budgets = Field(default=Budgets(), description="Limits per rolling window.")
    timeouts: Timeouts = Field(default=Timeouts(), description="Statement, lock and idle timeouts.")
    undo: Undo = Field(default=Undo(), description="How changed rows are kept.")
    migrations: Migrations | None = Field(default=None, description="The schemas that it may migrate.")
    review: Review = Field(default=Review(), description="What is held for a person instead of refused.")
    risk: Risk = Field(default=Risk(), description="What the risk score weighs.")
    max_cost: float | None = Field(
        default=None, gt=0, strict=True, description="The highest planner's estimate that a statement may have."
    )
    hours: dict[fields.AnyOperation, Periods] = Field(
        default={}, description='When each operation is allowed, as in `delete = "mon-fri 09:00-17:00"`.'
    )
    time_zone: TimeZone = Field(default="UTC", description="The time zone of `hours`.")
    rate: Rate | None = Field(default=None, description="The most statements per window.")
    max_connections: CountLimit = Field(default=None, description="The most connections open at once.")
    breaker: Breaker | None = Field(default=None, description="Freezes the agent after too many refusals.")

    # By identity, so that what is worked out from one loaded policy can be cached.
    __hash__ = object.__hash__

    @property
    def rights(self) -> dict[NamePattern, frozenset[Operation]]:
        """`tables`, with what `migrations` adds."""
        added = self.migrations.rights if self.migrations else {}
        return self.tables | {name: self.tables.get(name, more) | more for name, more in added.items()}

    @property
    def hides_values(self) -> bool:
        """Whether a table that the agent may read can hold values that it may not."""
        return bool(self.masks or self.row_filters) or any(each.select is not None for each in self.columns.values())

    @property
    def judges_values(self) -> bool:
        """Whether it has a check or a limit on a sum."""
        tables = (*self.thresholds.tables.values(), *self.budgets.tables.values())
        return bool(self.checks) or any(table.sum for table in tables)

    @property
    def quantities(self) -> tuple[str, ...]:
        """Those of its overall limits that can matter."""
        return (*QUANTITIES, GUESSES) if "searchable" in self.masks.values() else QUANTITIES

    @property
    def needs_rows(self) -> bool:
        """Whether the rows that its transactions change must be found."""
        return self.undo.keep is not None or self.review.is_on or self.judges_values

    @property
    def terms_of_login(self) -> tuple[object, ...]:
        """What a session takes on when it starts. If a reload changes any of it, the session ends."""
        return set(self.claims), self.pinned_settings, self.database_role, self.jwt, self.budgets.per

    def check_claims(self) -> None:
        """Once its roles are merged in."""
        if self.budgets.per not in (None, *self.claims):
            raise ValueError(f'budgets.per is not a listed claim: add claims = ["{self.budgets.per}"]')
        conditions = {f"row_filters.{table}": condition for table, condition in self.row_filters.items()}
        conditions |= {f"checks.{table}": condition for table, condition in self.checks.items()}
        identity.check_uses(self.claims, conditions, self.pinned_settings)

    def timeout_at(self, score: float) -> float | None:
        """The statement timeout that a risk score imposes, if it imposes one."""
        if score > self.risk.high:
            return self.timeouts.tightened("high")
        return self.timeouts.tightened("elevated") if score > self.risk.elevated else None


class Tls(Section):
    """TLS between agents and the gate."""

    cert: fields.FilePath = Field(description="The gate's certificate chain, in PEM.")
    key: fields.FilePath = Field(description="The certificate's private key, in PEM.")


class Retention(Section):
    """What `serve` deletes from the ledger, as `ledger prune` would. What is not named is kept."""

    details: fields.Duration | None = Field(default=None, description="How long exact text and parameters are kept.")
    records: fields.Duration | None = Field(default=None, description="How long records are kept. Daily totals remain.")

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if self.details is None and self.records is None:
            raise ValueError('give details, records or both, as in records = "90d"')
        return self


class Policy(Section):
    """Relative paths start at the file's folder. [Variables and secrets](policy.md#environment-and-secrets) win."""

    version: Literal[1] = Field(default=1, description="The version of the file's format.")
    listen: fields.Listen = Field(default="127.0.0.1:6543", description="The host and port for agents.")
    upstream: fields.Text = Field(repr=False, description="The guarded database's connection URL.")
    password_command: fields.Text | None = Field(
        default=None, repr=False, description="A command that prints the upstream password."
    )
    state_dir: fields.FilePath = Field(
        default=Path(".sqlgate"),
        validate_default=True,
        description="The folder for the ledger, keys, credentials and budgets.",
    )
    store: fields.Text | None = Field(
        default=None,
        repr=False,
        description="The connection URL of a Postgres database that several gates share, for credentials, "
        "budgets, reviews and copies of their ledgers.",
    )
    store_timeout: fields.Duration = Field(
        default=0.5, description="How long a session waits for an answer from `store` before it is refused."
    )
    retention: Retention | None = Field(default=None, description="When the ledger is pruned. Never, if absent.")
    tls: Tls | None = Field(default=None, description="The certificate and key for agents' connections.")
    allow_plaintext: StrictBool = Field(
        default=False, description="Whether the gate may listen beyond loopback without `tls`."
    )
    max_statement_size: fields.Size = Field(
        default=64 << 20, gt=0, description="The largest statement that an agent may send."
    )
    shadow_policy: fields.FilePath | None = Field(
        default=None, description="A second policy file, which is judged beside this one and only recorded."
    )
    webhook: Webhook | None = Field(default=None, description="Where holds, freezes and anomalies are announced.")
    console: Console | None = Field(default=None, description="The web console and metrics. Off if absent.")
    roles: dict[str, Agent] = Field(default={}, description="Rules that agents share, with an agent's keys.")
    agents: dict[fields.AgentName, Agent] = Field(
        default={}, description="The agents, by the user name that each logs in with."
    )

    @field_validator("agents")
    @classmethod
    def _inherit(cls, agents: dict[str, Agent], info: ValidationInfo) -> dict[str, Agent]:
        def resolved(agent: Agent, seen: tuple[str, ...]) -> Agent:
            for name in agent.roles:
                if name not in info.data["roles"]:
                    raise ValueError(fields.unknown("role", name, info.data["roles"]))
                if name in seen:
                    raise ValueError(f"role {name!r} inherits from itself")
            bases = [resolved(info.data["roles"][name], (*seen, name)) for name in agent.roles]
            return functools.reduce(inherit, [*bases, agent])

        if "roles" not in info.data:
            return agents
        merged = {name: resolved(agent, ()) for name, agent in agents.items()}
        for name, agent in merged.items():
            try:
                agent.check_claims()
            except ValueError as error:
                raise ValueError(f"{name}.{error}") from None
        return merged

    @property
    def address(self) -> tuple[str, int]:
        return units.parse_address(self.listen)

    def agent(self, name: str) -> Agent:
        """The agent that an operator named."""
        if name not in self.agents:
            raise SqlgateError(fields.unknown("agent", name, self.agents))
        return self.agents[name]

    def exposure_problem(self) -> str | None:
        """Why the gate must not listen where it is told to, if there is a reason."""
        if self.tls or self.allow_plaintext or units.is_loopback(self.address[0]):
            return None
        return (
            f"listen = {self.listen!r} reaches beyond this machine, and traffic would not be encrypted: "
            "add a [tls] section with cert and key, or set allow_plaintext = true on a network that you trust"
        )
