"""Gate 1's verdict on a statement, and what the session must know to run one that was admitted."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from itertools import chain
from typing import Literal, NamedTuple

from sqlgate.admission.migrations.model import Migration, NoOp
from sqlgate.admission.risk import NO_RISK, Risk
from sqlgate.errors import Refusal
from sqlgate.rows.trail import Returning
from sqlgate.sql.facts import Kind, Setting
from sqlgate.sql.rewrite import Rewrite, Span

UNLIMITED = sys.maxsize
RESERVED_PREFIX = "sqlgate."
"""Of the gate's own prepared statements and portals."""
ColumnsByTable = dict[str, tuple[str, ...]]


class Quoting(IntEnum):
    """Which of a statement's errors and notices can quote stored values that the agent may not read."""

    NONE = 0
    BY_POSTGRES = 1  # a constraint's or a data error, but not what the owner's code raises
    ANY = 2


class Routine(IntEnum):
    READ = auto()
    WRITE = auto()
    BEGIN = auto()
    COMMIT = auto()


class Limit(NamedTuple):
    quantity: str
    amount: int
    table: str | None = None

    def __str__(self) -> str:
        return f"{self.amount} for {self.table}" if self.table else str(self.amount)


_ANY_ROWS, _ANY_SIZE = Limit("select", UNLIMITED), Limit("bytes", UNLIMITED)


class BoundSetting(NamedTuple):
    """A `set_config` or `current_setting` call that can be judged only at Bind. Numbers are parameters."""

    name: str | int
    value: str | int | None
    changes: bool


class ValueCheck(NamedTuple):
    """What a value must be, or not be, where it meets a column that is masked or scanned."""

    action: str
    """`compare`, `insert` or `update`."""
    shown: str
    """The column's mask, or `scanned` if it has none."""
    column: str


class Destruction(NamedTuple):
    """Rows to count before a schema change, in one table that stores rows itself."""

    oid: int
    operation: Literal["insert", "update", "delete"]
    columns: tuple[str, ...]
    """If there are any, only the rows with a value in one of them."""
    if_rewritten: bool
    condition: str = ""
    """If there is one, only the rows for which this SQL holds."""


class Attempts(NamedTuple):
    """The budgets that pay for what a statement wastes. See `row_limits`."""

    rows: tuple[Limit, ...]
    """For the rows that it inserts, if they do not commit."""
    sequences: dict[int, tuple[Limit, ...]]
    """For the ids that it may draw from each, if no row gets them."""
    at_worst: int
    """What it is charged if it can never be measured."""
    room: dict[Limit, int]
    """What must be left of them for it to start."""

    @classmethod
    def of(cls, rows: Iterable[Limit], sequences: dict[int, tuple[Limit, ...]], at_worst: int) -> "Attempts":
        rows = tuple(dict.fromkeys(rows))
        return cls(rows, sequences, at_worst, dict.fromkeys(chain(rows, *sequences.values()), 1))

    def plus(self, other: "Attempts | None") -> "Attempts":
        if other is None:
            return self
        return self.of(self.rows + other.rows, self.sequences | other.sequences, self.at_worst + other.at_worst)


class Guesses(NamedTuple):
    """The values that a statement tests against `searchable` columns."""

    columns: frozenset[str]
    values: int
    arrays: tuple[int, ...] = ()
    """The parameters that hold more, which are counted once they are bound."""

    def plus(self, other: "Guesses | None") -> "Guesses":
        if other is None:
            return self
        return Guesses(self.columns | other.columns, self.values + other.values, self.arrays + other.arrays)

    def __str__(self) -> str:
        return ", ".join(sorted(self.columns))


class Copying(NamedTuple):
    """The limits on reading a table that apply to the rows which a statement fills from it."""

    thresholds: tuple[Limit, ...]
    budgets: tuple[Limit, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Effects:
    tables: tuple[str, ...] = ()
    columns_read: ColumnsByTable | None = None
    columns_written: ColumnsByTable | None = None
    writes: frozenset[tuple[int, str]] = frozenset()
    """The changes that it asks for, by relation OID, the table under a simple view included."""
    operations: frozenset[str] = frozenset()
    risk: Risk = NO_RISK
    """Of the statement itself, whatever the agent's history."""
    sweeps: tuple[int, str] | None = None
    """A table of which it is sure to update or delete every row."""
    leaves_traces: bool = False
    """It moves a sequence or sends a notification, which no counter shows."""
    needs_write: bool = False
    """Postgres may refuse it in a read-only transaction."""
    needs_measurement: bool = False
    """It is measured and judged before the agent sees any reply to it."""
    may_write_unmeasured: bool = False
    """It is not measured by itself, but the owner's code behind it could write in a read-write block."""
    exposes_data: bool = False
    """It can return values from tables, or copy them."""
    calls_volatile: bool = False
    """It is an EXECUTE whose arguments call a function such as `random`."""
    calls_listed: bool = False
    """It calls a function that is not known to be harmless. Even a stable one can call another that writes."""
    changes_settings: bool = False
    sets_locally: bool = False
    """All that it sets ends with the transaction."""
    reads_catalog: bool = False
    overcounts: int | None = None
    """The table whose counters can exceed the truth: rows that move between partitions, or an upsert's."""
    checked: dict[int, frozenset[str]] | None = None
    """The filtered tables whose written rows it checks itself, each with the changes that those rows account for."""
    recheck: str = ""
    """To be run right after it, if it cannot check them all: finds a written row that fails its filter."""
    counts_rows: bool = False
    """It counts those rows too, as it may get no command tag."""
    command: str = ""
    """The first word of its command tag, if it is a query or a lone write."""
    hides_rows: bool = False
    """All of its RETURNING is the gate's, so the agent expects no rows."""
    returning: Returning | None = None
    fenced: bool = False
    avoids_index_scans: bool = False
    """One could give its rows in the order of a hidden column."""
    quoting: Quoting = Quoting.NONE
    rows: Limit = _ANY_ROWS
    size: Limit = _ANY_SIZE
    budgets: tuple[Limit, ...] = ()
    alters: frozenset[int] = frozenset()
    """The existing relations that a schema change names."""
    destroys: tuple[Destruction, ...] = ()
    attempts: Attempts | None = None
    copying: Copying | None = None
    guesses: Guesses | None = None
    migration: Migration | None = None
    """Set for each write of an agent with `migrations`."""

    @property
    def if_adding_columns(self) -> "Effects | None":
        """Itself, if the result has columns that the agent must not see."""
        return self if self.returning or self.hides_rows else None

    def running(self, stored: "Effects") -> "Effects":
        """The effects of an EXECUTE, whose arguments have these, of a statement that has those."""
        return replace(
            stored,
            tables=tuple(dict.fromkeys((*self.tables, *stored.tables))),
            operations=self.operations | stored.operations,
            risk=max(self.risk, stored.risk, key=lambda risk: risk.score),
            needs_write=self.needs_write or stored.needs_write,
            needs_measurement=self.needs_measurement or stored.needs_measurement,
            avoids_index_scans=self.avoids_index_scans or stored.avoids_index_scans,
            may_write_unmeasured=self.may_write_unmeasured or stored.may_write_unmeasured,
            leaves_traces=self.leaves_traces or stored.leaves_traces,
            calls_listed=self.calls_listed or stored.calls_listed,
            changes_settings=self.changes_settings or stored.changes_settings,
            quoting=max(self.quoting, stored.quoting),
            overcounts=None if self.needs_measurement else stored.overcounts,
            budgets=tuple({*self.budgets, *stored.budgets}),
            attempts=self.attempts.plus(stored.attempts) if self.attempts else stored.attempts,
            migration=self.migration or stored.migration,
        )

    def also_limited_by(self, other: "Effects") -> "Effects":
        """For an error or a notice that could carry the data of either statement."""
        return Effects(
            operations=self.operations | other.operations,
            quoting=max(self.quoting, other.quoting),
            rows=min(self.rows, other.rows, key=lambda limit: limit.amount),
            size=min(self.size, other.size, key=lambda limit: limit.amount),
            budgets=tuple(dict.fromkeys((*self.budgets, *other.budgets))),
        )

    def with_rows(self, most: int) -> "Effects":
        """With the row threshold that a token has raised."""
        return replace(self, rows=self.rows._replace(amount=most)) if most > self.rows.amount else self


@dataclass(slots=True)
class Admission:
    kind: Kind
    normalized: str = ""
    refusal: Refusal | None = None
    effects: Effects = Effects()
    stored: "Admission | None" = None
    """For the query that a PREPARE stores."""
    plain: bool = False
    """A query that leaves nothing behind in the session, so more can be sent behind it unanswered."""
    rewrite: Rewrite | None = None
    statements: tuple[Span, ...] = ()
    """Where the text holds several, each of which is judged in its turn."""
    target: str | None = None
    executes: str | None = None
    explains: bool = False
    fills_hidden_defaults: bool = False
    only_plans: bool = False
    read_only: bool | None = None
    options: frozenset[str] = frozenset()
    settings: tuple[Setting, ...] = ()
    setting_names: frozenset[str] = frozenset()
    """Those that SET or a function names with a constant."""
    bound_settings: tuple[BoundSetting, ...] = ()
    bound_relations: tuple[int, ...] = ()
    """Parameters that name a relation."""
    bound_values: tuple[tuple[int, ValueCheck], ...] = ()
    """Parameters that meet a masked or scanned column."""
    meets_masks: bool = False
    """It may read or write a masked column."""
    needs_server_settings: bool = False
    """It has a row filter whose meaning another TimeZone or DateStyle could change."""
    not_in_copy: tuple[bytes, ...] = ()
    """Text that the data of a COPY FROM must not hold."""
    shadowed: dict[str, str] = field(default_factory=dict)
    """Calls that were qualified to keep them from a denied overload: as qualified, to the denied one."""
    checks_parameters: bool = field(init=False)
    runs_another: bool = field(init=False)
    """It is an EXECUTE or a FETCH."""
    shows_policy: bool = False
    no_op: NoOp | None = None
    routine: Routine | None = field(init=False)
    """Set if running it needs no question to the server first, so that a decoder may take it."""

    @property
    def named_key(self) -> bytes:
        """The name that an EXECUTE or a FETCH gives."""
        return (self.executes or self.target or "").encode()

    def __post_init__(self) -> None:
        effects, self.routine = self.effects, None
        self.checks_parameters = self.needs_server_settings or bool(
            self.bound_settings or self.bound_relations or self.bound_values
        )
        self.runs_another = self.executes is not None or self.kind is Kind.FETCH
        needs_a_look = effects.reads_catalog or effects.avoids_index_scans or effects.migration
        if self.plain and not (self.checks_parameters or needs_a_look):
            if not effects.needs_write:
                self.routine = Routine.READ
            elif effects.needs_measurement and not effects.sweeps:
                self.routine = Routine.WRITE
        elif "bare" in self.options:
            self.routine = Routine.BEGIN if self.kind is Kind.BEGIN else Routine.COMMIT

    def stored_query(self) -> "Admission":
        """The verdict on the query that this PREPARE or DECLARE stores."""
        if self.refusal:
            return self
        query = self.stored or self
        return replace(query, kind=Kind.QUERY, target=None, plain=not query.effects.changes_settings)
