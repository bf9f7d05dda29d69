"""What stands between an agent and one relation."""

from dataclasses import dataclass, field

from sqlgate.catalog.model import Relation
from sqlgate.errors import Refusal
from sqlgate.sql.grammar import quote_name


@dataclass(frozen=True, slots=True)
class Condition:
    """A predicate on a relation's rows, split at each place where the relation's name belongs."""

    pieces: tuple[str, ...]

    def on(self, alias: str) -> str:
        return f"({quote_name(alias).join(self.pieces)}\n)"


@dataclass(slots=True)
class Guard:
    relation: Relation
    masks: dict[str, str] = field(default_factory=dict)
    """Column to the SQL that stands in for it."""
    denied: set[str] = field(default_factory=set)
    conditions: list[Condition] = field(default_factory=list)
    fenced: bool = False
    """The rows that fail the conditions are secret, not merely left out."""

    def condition(self, alias: str) -> str:
        return " AND ".join(condition.on(alias) for condition in self.conditions)


def unsafe(what: str, hint: str) -> Refusal:
    return Refusal("privacy", f"{what} cannot be made safe under this agent's masks and row filters", hint)
