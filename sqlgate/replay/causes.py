"""Which recorded refusals replay can work out again, and what the others depend on."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Final, NamedTuple

from sqlgate.admission.migrations.model import Concern
from sqlgate.admission.verdict import Admission
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.values import RowFacts, all_rules, is_unexamined, judge_values
from sqlgate.integrity.verdicts import judge_rows
from sqlgate.ledger.records import Outcome
from sqlgate.policy.model import Agent


class Ruling(NamedTuple):
    outcome: Outcome
    rule: str = ""
    reason: str = ""

    @classmethod
    def of(cls, refusal: Refusal, outcome: Outcome) -> "Ruling":
        if refusal.is_mistake:
            outcome = "failed"
        return cls("held" if refusal.sqlstate == HELD else outcome, refusal.rule, refusal.message)


PRUNED: Final = Ruling("unknown", reason="the details that judging it takes were pruned")
NOT_REPLAYED: Final = [
    (key, attrgetter(key))
    for key in (
        "max_cost",
        "timeouts",
        "scan.injection",
        "breaker",
        "max_connections",
        "pinned_settings",
        "database_role",
    )
]
"""These act on plans, durations, result values and logins, which the ledger does not let replay redo."""

_RECOMPUTED: Final = ("table", "column", "function", "pattern", "hours", "copy")
_DEPENDS_ON: Final = {
    "threshold": ("thresholds", "review"),  # refused unrun, as sure to be far over
    "risk": ("review.risk", "risk.sensitive", "masks", "row_filters"),  # a hold outlasts its score
    "review": ("review", "risk.sensitive", "thresholds"),
    "budget": ("budgets",),
    "rate": ("rate",),
    "max_cost": ("max_cost",),
    "timeout": ("timeouts", "risk"),
    "injection": ("scan",),
    "row_filter": ("row_filters",),
    "side_effect": ("row_filters", "side_effects"),
    "schema_change": ("tables", "migrations"),
    "migration": ("migrations",),
    "check": ("checks", "thresholds", "budgets"),
}


def is_recomputed(rule: str, facts: Mapping[str, Any] | None) -> bool:
    """Whether the record has all that the gate had, so that not refusing again means the refusal is lifted."""
    return bool(facts) or rule.partition(".")[0] in _RECOMPUTED


def is_by_rows(rule: str, delta: Delta, then: Agent, rows: RowFacts | None) -> bool:
    """The same for a transaction: whether its row counts, or the facts about its rows, explain its refusal."""
    refusals = judge_rows(delta, then), judge_values(then, rows) if rows else None
    return any(refusal and refusal.rule == rule for refusal in refusals)


def needs_unrecorded_rows(delta: Delta, then: Agent, now: Agent, rows: RowFacts | None) -> bool:
    """Whether a policy has a new rule that only the rows themselves could answer."""
    is_same = all_rules(then) == all_rules(now) and then.undo.required == now.undo.required
    return not is_same and is_unexamined(delta, now, rows)


def is_same_hold(refusal: Refusal, rule: str) -> bool:
    """A hold that ended in a rejection, or could not be made, is recorded under a rule of the review's."""
    return refusal.sqlstate == HELD and rule.startswith("review.")


def is_put_off(rule: str, refusal: Refusal | Ruling | None, then: Agent, now: Agent) -> bool:
    """Whether a migration waited for a person, and so left nothing else to say of this statement. It may name what
    one that was put off would have made."""
    is_judged = refusal is not None and not refusal.rule.endswith(".unknown")
    return rule.startswith("migration.") and bool(then.migrations and now.migrations) and not is_judged


def new_concern(then: Admission, now: Admission, old: Agent, new: Agent) -> Concern | None:
    """A reason to ask a person that only the other policy gives. No record tells a table's size, or if it was new."""
    were, are = (each.effects.migration.concerns if each.effects.migration else () for each in (then, now))
    is_stricter = old.migrations and new.migrations and new.migrations.large_table < old.migrations.large_table
    return next((each for each in are if each not in were or (is_stricter and each.kind == "blocking")), None)


def unless_changed(rule: str, then: Agent, now: Agent, lifted: Ruling) -> Ruling | None:
    """None if a refusal that replay cannot work out again stands, since what caused it is as it was."""
    family = rule.partition(".")[0]
    changed = [key for key in _DEPENDS_ON.get(family, ()) if attrgetter(key)(then) != attrgetter(key)(now)]
    if not changed:
        return None
    if family in ("risk", "review", "threshold", "budget", "rate"):
        return lifted
    return Ruling("unknown", reason=f"rule {rule} cannot be judged from the ledger, and `{changed[0]}` differs")
