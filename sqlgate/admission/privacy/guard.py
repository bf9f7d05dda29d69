"""What stands between an agent and one relation."""

from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple

from sqlgate.admission.pins import in_ascii
from sqlgate.catalog.model import Catalog, Relation, SearchPath
from sqlgate.errors import Refusal
from sqlgate.policy.fields import Mask
from sqlgate.sql.grammar import quote_name, quote_text

LATER_COLUMN: Final = "\0"
"""Stands for any column that was added after the catalog was read. No statement can name it."""


@dataclass(frozen=True, slots=True)
class Condition:
    """A predicate on a relation's rows, split at each place where the relation's name belongs."""

    pieces: tuple[str, ...]
    needs_server_settings: bool = False
    """Another TimeZone or DateStyle could change its meaning."""

    def on(self, alias: str) -> str:
        return f"({quote_name(alias).join(self.pieces)}\n)"


def fails_with(message: str) -> str:
    """A condition that raises an error. It is no constant, or the planner would fail on it before any row is seen."""
    return f"pg_catalog.concat('{message}')::pg_catalog.int4 IS NULL"


class PathRule(NamedTuple):
    """Where a schema must be on the search path, for the names in a row filter that cannot be qualified."""

    schema: str
    place: Literal["anywhere", "after pg_catalog", "nowhere"]

    def holds(self, path: SearchPath) -> bool:
        searched = path[path.index("pg_catalog") :] if self.place == "after pg_catalog" else path
        return (self.schema in searched) != (self.place == "nowhere")

    def checked_by_the_server(self, catalog: Catalog) -> Condition:
        own, built_in = (
            f"pg_catalog.array_position(pg_catalog.current_schemas(true), {in_ascii(quote_text(name), catalog)})"
            for name in (self.schema, "pg_catalog")
        )
        test = {"anywhere": f"{own} IS NOT NULL", "nowhere": f"{own} IS NULL"}.get(
            self.place, f"pg_catalog.int4gt({own}, {built_in})"
        )
        failure = fails_with("sqlgate: a row filter cannot be applied under this search path")
        return Condition((f"CASE WHEN {test} THEN true ELSE {failure} END",))


class Obstacle(NamedTuple):
    """Why a table's rules cannot be applied through a view. The reason completes "the view ..."."""

    reason: str
    way_forward: str
    is_of_filter: bool = False


@dataclass(slots=True)
class Guard:
    relation: Relation
    masks: dict[str, str] = field(default_factory=dict)
    """Column to the SQL that stands in for it."""
    kinds: dict[str, Mask] = field(default_factory=dict)
    """Column to the policy's mask."""
    denied: set[str] = field(default_factory=set)
    has_select_list: bool = False
    unlisted: set[str] = field(default_factory=set)
    """The columns that the select list leaves out. They are among the `masks` too."""
    conditions: list[Condition] = field(default_factory=list)
    path_rules: list[PathRule] = field(default_factory=list)
    fenced: bool = False
    """The rows that fail the conditions are secret, not merely left out."""
    passed_on: set[str] = field(default_factory=set)
    """Of a view: the columns that are known to be a table's own."""
    guarded_source: str = ""
    """Of a view that takes rules from the tables under it: the name of one."""
    query: str = ""
    """What is read in the view's place, if those tables have row filters."""
    obstacle: Obstacle | None = None

    @property
    def shown(self) -> list[str]:
        """The columns of a star."""
        return [name for name in self.relation.column_names if name not in self.unlisted]

    @property
    def stored(self) -> set[str]:
        """The columns that are only read, so that no expression is worked out for them."""
        return self.stored_under_masks - self.masks.keys()

    @property
    def stored_under_masks(self) -> set[str]:
        """The same, whether or not they are masked."""
        if self.relation.kind == "v":
            return self.passed_on
        # A generated column may be a virtual one.
        return {column.name for column in self.relation.columns if not column.generated}

    @property
    def can_be_unfenced(self) -> bool:
        """Whether its conditions are sure to be tested as its rows are read."""
        return self.relation.kind in "rpm" or bool(self.query)

    @property
    def private(self) -> set[str]:
        """The columns whose stored values the agent must not see."""
        return {*self.masks, LATER_COLUMN} if self.has_select_list else set(self.masks)

    @property
    def searchable(self) -> set[str]:
        return {name for name, kind in self.kinds.items() if kind == "searchable"}

    @property
    def possible_columns(self) -> list[str]:
        """In the order that column aliases follow."""
        return [*self.shown, *sorted(self.unlisted), *[LATER_COLUMN] * self.has_select_list]

    def hides_more_than(self, earlier: "Guard | None") -> bool:
        return earlier is None or not (
            self.masks.items() <= earlier.masks.items()
            and self.kinds.items() <= earlier.kinds.items()
            and self.fenced <= earlier.fenced
            and self.denied <= earlier.denied
            and set(self.conditions) <= set(earlier.conditions)
            and self.query in ("", earlier.query)
            and self.obstacle in (None, earlier.obstacle)
        )

    def condition(self, alias: str) -> str:
        return " AND ".join(condition.on(alias) for condition in self.conditions)


def unsafe(what: str, hint: str) -> Refusal:
    return Refusal("privacy", f"{what} cannot be made safe under this agent's masks and row filters", hint)
