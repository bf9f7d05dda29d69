"""Which recorded refusals replay can work out again, and what the others depend on."""

from operator import attrgetter
from typing import Final

from sqlgate.policy.model import Agent
from sqlgate.replay.rulings import Ruling

PRUNED: Final = Ruling("unknown", reason="the details that judging it takes were pruned")
NOT_REPLAYED: Final = [
    (key, attrgetter(key)) for key in ("max_cost", "timeouts", "scan.injection", "breaker", "max_connections")
]
"""These act on plans, durations, result values and logins, which the ledger does not let replay redo."""

_RECOMPUTED: Final = ("table", "column", "function", "pattern", "hours", "rate", "budget")
_DEPENDS_ON: Final = {
    "threshold": ("thresholds", "review"),  # refused unrun, as sure to be far over
    "risk": ("review.risk", "risk.sensitive", "masks", "row_filters"),  # a hold outlasts its score
    "review": ("review", "risk.sensitive", "thresholds"),
    "max_cost": ("max_cost",),
    "timeout": ("timeouts", "risk"),
    "injection": ("scan",),
    "row_filter": ("row_filters",),
    "side_effect": ("row_filters", "side_effects"),
    "schema_change": ("tables",),
}


def is_recomputed(rule: str, *, ran: bool, reason: str = "") -> bool:
    """Whether replay has all that the gate had, so that not refusing again means the refusal is lifted."""
    family = rule.partition(".")[0]
    if family == "side_effect":
        return "row filter" not in reason
    return family in _RECOMPUTED or (family == "threshold" and ran)


def unless_changed(rule: str, then: Agent, now: Agent, lifted: Ruling) -> Ruling | None:
    """None if a refusal that replay cannot work out again stands, since what caused it is as it was."""
    family = rule.partition(".")[0]
    changed = [key for key in _DEPENDS_ON.get(family, ()) if attrgetter(key)(then) != attrgetter(key)(now)]
    if not changed:
        return None
    if family in ("risk", "review", "threshold"):
        return lifted
    return Ruling("unknown", reason=f"rule {rule} cannot be judged from the ledger, and `{changed[0]}` differs")
