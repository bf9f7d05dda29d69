"""Whether a statement that is already with the server may have lost its rights to a newer policy or catalog.

Its text cannot be judged again: that may be very long, and may name what only its own session can see. So the
policy's sections are compared, and what they come to on the statement's tables.
"""

from collections.abc import Iterable
from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.verdict import Effects
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.errors import Refusal
from sqlgate.policy.model import Agent
from sqlgate.policy.names import NamePattern

_LIMITS: Final = {"thresholds", "budgets", "timeouts", "max_cost", "rate", "max_connections", "breaker", "hours"}
_FOR_THE_COMMIT: Final = {"side_effects", "checks", "undo", "review", "risk", "time_zone"}
_MUST_STAY: Final = Agent.model_fields.keys() - _LIMITS - _FOR_THE_COMMIT - {"roles", "settings", "tables", "functions"}
"""By exclusion, so that a change to a new section stops statements until someone says that it need not."""


def overtaken() -> Refusal:
    message = "the policy or the schema has changed since this statement was judged"
    return Refusal("stale", message, "Run it again.", "40001")


def has_narrowed(effects: Effects, then: Permissions, now: Permissions, shared: Permissions | None = None) -> bool:
    """`shared` is given if `then` has a session's own catalog. That differs by the session's own changes too, which
    take nothing away. So a table must also have narrowed since the shared catalog of the time, if that had it."""
    if then is now or not (effects.tables or effects.calls_listed):
        return False
    if effects.calls_listed and lacks_function(then.agent.functions, now.agent):
        return True
    if _hides_otherwise(then.agent, now.agent):
        return True
    operations = effects.operations | {"select"}  # a write reads too, in WHERE and RETURNING
    narrowed = [name for name in effects.tables if _has_narrowed_on(name, operations, then, now)]
    return any(
        not (shared and _relation(shared.catalog, name)) or _has_narrowed_on(name, operations, shared, now)
        for name in narrowed
    )


def takes_away(then: Agent, now: Agent) -> bool:
    """Whether any statement at all may have lost a right."""
    if then is now:
        return False
    rights = now.rights
    has_lost_one = any(not operations <= rights.get(name, frozenset()) for name, operations in then.rights.items())
    return has_lost_one or lacks_function(then.functions, now) or _hides_otherwise(then, now)


def lacks_function(listed: Iterable[NamePattern], now: Agent) -> bool:
    return not set(listed) <= set(now.functions)


def _hides_otherwise(then: Agent, now: Agent) -> bool:
    return then is not now and any(getattr(then, key) != getattr(now, key) for key in _MUST_STAY)


def _has_narrowed_on(full_name: str, operations: frozenset[str], then: Permissions, now: Permissions) -> bool:
    """By name, since the server looks that up only when the statement's turn comes."""
    old, new = _relation(then.catalog, full_name), _relation(now.catalog, full_name)
    if old is None:
        return False
    if new is None:  # it is gone, or only its own session can see it
        return not then.on(old) & operations <= Permissions(now.agent, then.catalog).on(old)
    if now.blocked(new) or not then.on(old) & operations <= now.on(new):
        return True
    for before, after in ((then.insertable, now.insertable), (then.updatable, now.updatable)):
        if new.oid in after and not (old.oid in before and before[old.oid] <= after[new.oid]):
            return True
    guard = now.guards.get(new.oid)
    return bool(guard and guard.hides_more_than(then.guards.get(old.oid)))


def _relation(catalog: Catalog, full_name: str) -> Relation | None:
    names = (full_name[at + 1 :] for at, character in enumerate(full_name) if character == ".")
    return next((each for name in names for each in catalog.named(name) if each.full_name == full_name), None)
