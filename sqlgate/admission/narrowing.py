"""Whether a statement that is already with the server has lost its rights to a newer policy or catalog.

Its text cannot be judged again: that may be very long, and may name what only its own session can see. So the
rights on its tables are compared.
"""

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.verdict import Effects
from sqlgate.catalog.model import Catalog, Relation


def has_narrowed(effects: Effects, then: Permissions, now: Permissions) -> bool:
    if effects.calls_listed and not set(then.agent.functions) <= set(now.agent.functions):
        return True
    if effects.exposes_data and now.agent.scan.is_on and now.agent.scan != then.agent.scan:
        return True
    return any(_has_narrowed_on(name, effects.operations, then, now) for name in effects.tables)


def _has_narrowed_on(full_name: str, operations: frozenset[str], then: Permissions, now: Permissions) -> bool:
    """By name, since the server looks that up only when the statement's turn comes."""
    old, new = _relation(then.catalog, full_name), _relation(now.catalog, full_name)
    if not (old and new):  # it is gone, or is the session's own
        return False
    if now.blocked(new) or not then.on(old) & operations <= now.on(new):
        return True
    guard = now.guards.get(new.oid)
    return bool(guard and guard.hides_more_than(then.guards.get(old.oid)))


def _relation(catalog: Catalog, full_name: str) -> Relation | None:
    names = (full_name[at + 1 :] for at, character in enumerate(full_name) if character == ".")
    return next((each for name in names for each in catalog.named(name) if each.full_name == full_name), None)
