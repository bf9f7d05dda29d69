"""Finds the settings of a policy that do nothing, though their owner must expect something of them.

A setting that only repeats a restriction is left alone, such as a low threshold for an agent that cannot write.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Final, NamedTuple

from sqlgate.admission import settings
from sqlgate.admission.permissions import ROW_CHANGES, Permissions, side_effects
from sqlgate.catalog.model import Catalog, Relation
from sqlgate.errors import Refusal
from sqlgate.policy import units
from sqlgate.policy.model import QUANTITIES, Agent, Limit, Policy, Thresholds
from sqlgate.policy.names import NamePattern, PatternIndex
from sqlgate.sql.facts import Setting

_SETTING_READ: Final = re.compile(r"current_setting\s*\(\s*'([^']+)'")
_DEFAULT: Final = Agent()
_COUNTS_AS: Final[dict[str, set[str]]] = {
    "select": {"bytes"},
    "truncate": {"delete"},
    "create": {"insert"},
    "alter": set(ROW_CHANGES),
    "drop": {"update", "delete"},
}


class Finding(NamedTuple):
    key: str
    problem: str = ""
    """Empty for a setting that has its effect."""
    is_mistake: bool = True
    """False where it may be the first of two steps, such as a limit for a right that is yet to be given."""


def limit_key(section: str, table: NamePattern | None, quantity: str) -> str:
    return f"{section}.{quantity}" if table is None else f"{section}.tables.{table}.{quantity}"


def ineffective_settings(policy: Policy, catalog: Catalog | None) -> dict[str, list[Finding]]:
    """By agent. Without a catalog, only what the file alone shows.

    A key that a role sets is not reported if it has its effect in the role itself, or for another of its agents.
    """
    found = {name: list(_Inspection(agent, catalog).findings()) for name, agent in policy.agents.items()}
    roles = {name: set(_inherited(policy, agent)) for name, agent in policy.agents.items()}
    useful = defaultdict[str, set[str]](set)
    for name, agent in policy.agents.items():
        for role in roles[name]:
            keys = {finding.key for finding in _Inspection(policy.roles[role], None).findings()}
            # A role may hold only limits, and leave the rights to its agents.
            alone = policy.roles[role].model_copy(update={"tables": agent.tables, "side_effects": agent.side_effects})
            findings = (*found[name], *_Inspection(alone, catalog).findings())
            useful[role] |= keys & {finding.key for finding in findings if not finding.problem}
    return {
        name: [one for one in findings if one.problem and not any(one.key in useful[role] for role in roles[name])]
        for name, findings in found.items()
    }


def _inherited(policy: Policy, agent: Agent) -> Iterator[str]:
    for role in agent.roles:
        yield role
        yield from _inherited(policy, policy.roles[role])


def _counted(operations: Iterable[str]) -> set[str]:
    return {each for operation in operations for each in (operation, *_COUNTS_AS.get(operation, ()))}


def _exceeds(one: float | None, other: float | None) -> bool:
    """None is unlimited."""
    return other is not None and (one is None or one > other)


def _shown(quantity: str, limit: Limit) -> str:
    return units.format_size(limit) if quantity == "bytes" else units.format_count(limit)


class _Inspection:
    def __init__(self, agent: Agent, catalog: Catalog | None) -> None:
        self._agent, self._permissions = agent, catalog and Permissions(agent, catalog)
        caused = {operation for operations in agent.side_effects.values() for operation in operations}
        asked = (operation for operations in agent.rights.values() for operation in operations)
        self._can = _counted(asked) | (caused & set(ROW_CHANGES))

    def findings(self) -> Iterator[Finding]:
        yield from self._tables()
        yield from self._settings()
        yield from self._conditions()
        for section in ("thresholds", "budgets"):
            yield from self._overall_limits(section)
            yield from self._table_limits(section)
        yield from self._review()
        yield from self._hours()
        yield from self._timeouts()

    def _conditions(self) -> Iterator[Finding]:
        for key, conditions in (("row_filters", self._agent.row_filters), ("checks", self._agent.checks)):
            for pattern, predicate in conditions.items():
                free = [name for name in _SETTING_READ.findall(predicate.lower()) if settings.anyone_may_set(name)]
                yield Finding(f"{key}.{pattern}", f"it reads {free[0]}, which any agent can set" if free else "")

    def _tables(self) -> Iterator[Finding]:
        tables, index = self._agent.tables, PatternIndex(self._agent.tables)
        for pattern, operations in tables.items():
            problem, matched = "", self._matching(pattern)
            for other in index.matching(pattern.schema, pattern.name):
                wider = tables[other]
                # No glob reaches a sequence or pg_stat_statements, so an entry for one is never redundant.
                if operations < wider and all(r.kind != "S" and r.name != "pg_stat_statements" for r in matched):
                    problem = (
                        f"entries add up, so this does not take {', '.join(sorted(wider - operations))} from {other}"
                    )
            if matched and (permissions := self._permissions) and not pattern.is_glob:
                if matched[0].is_system and not operations <= permissions.on(matched[0]):
                    problem = "no policy can widen access to the system catalogs"
                elif matched[0].kind == "f" and operations & set(ROW_CHANGES):
                    problem = "changes to a foreign table cannot be measured, and are always refused"
            yield Finding(f"tables.{pattern}", problem)

    def _settings(self) -> Iterator[Finding]:
        for name in self._agent.settings:
            try:
                value = "UTF8" if name == "client_encoding" else "off"
                settings.check_change(self._agent, Setting(name.replace("*", "_"), value))
            except Refusal:
                yield Finding(f"settings.{name}", "no policy can allow it, as it would switch a gate off")

    def _overall_limits(self, section: str) -> Iterator[Finding]:
        limits: Thresholds = getattr(self._agent, section)
        for quantity in (each for each in QUANTITIES if each in limits.model_fields_set):
            limit, budget, problem = limits.limit(quantity), self._agent.budgets.limit(quantity), ""
            # "unlimited" asks for no amount in particular.
            if limit is not None and _exceeds(limit, getattr(_DEFAULT, section).limit(quantity)):
                if quantity in ROW_CHANGES and quantity not in self._can:
                    problem = f"it is raised, but the agent may not {quantity} in any table"
                elif _exceeds(limit, budget):
                    problem = (
                        f"{_shown(quantity, limit)} cannot be reached under the budget of {_shown(quantity, budget)}"
                    )
            yield Finding(limit_key(section, None, quantity), problem, is_mistake=False)

    def _table_limits(self, section: str) -> Iterator[Finding]:
        limits: Thresholds = getattr(self._agent, section)
        for pattern, own in limits.tables.items():
            # Entries that spell one pattern in two ways are merged into one that has every key.
            is_merged = own.model_fields_set.issuperset(QUANTITIES)
            for quantity in QUANTITIES:
                limit, overall, key = own.limit(quantity), limits.limit(quantity), limit_key(section, pattern, quantity)
                if limit is None and (is_merged or quantity not in own.model_fields_set):
                    continue
                if _exceeds(limit, overall):
                    above = f"{_shown(quantity, limit)} is above the overall {_shown(quantity, overall)}"
                    yield Finding(key, f"{above}, which still applies: a table's limit can only be tighter")
                else:
                    yield self._reach(key, pattern, quantity, is_ban=limit == 0)

    def _reach(self, key: str, pattern: NamePattern, quantity: str, *, is_ban: bool) -> Finding:
        """Whether the agent can do anything that a table's limit counts."""
        matched, permissions = self._matching(pattern), self._permissions
        if not (permissions and matched) or may_be_created(self._agent, pattern):
            return Finding(key)
        only_views = all(r.kind == "v" and not permissions.catalog.triggers_may_write(r) for r in matched)
        if only_views and quantity in ROW_CHANGES:
            return Finding(key, "a change through a view counts for the table under it: name that table")
        can = {operation for r in matched for operation in self._can_by_table.get((r.schema, r.name), ())}
        if quantity in can or is_ban:
            return Finding(key)
        if not can:
            return Finding(key, f"the agent has no access to {pattern}")
        verb = "select" if quantity == "bytes" else quantity
        return Finding(key, f"the agent may not {verb} in {pattern}", is_mistake=False)

    @cached_property
    def _can_by_table(self) -> dict[tuple[str, str], set[str]]:
        """Through views, partitions and inheritance too."""
        found = defaultdict[tuple[str, str], set[str]](set)
        if permissions := self._permissions:
            for relation in permissions.catalog.defined.relations:
                caused = side_effects(self._agent, permissions.lineage(relation)) & set(ROW_CHANGES)
                if can := _counted(permissions.on(relation)) | caused:
                    for other in permissions.catalog.reachable(relation, "child", "source"):
                        for name in permissions.lineage(other):
                            found[name] |= can
        return found

    def _matching(self, pattern: NamePattern) -> list[Relation]:
        relations = self._permissions.catalog.relations_in(*pattern.exact_parts) if self._permissions else ()
        return [relation for relation in relations if pattern.matches(relation.schema, relation.name)]

    def _review(self) -> Iterator[Finding]:
        review, thresholds = self._agent.review, self._agent.thresholds
        for operation in (each for each in ROW_CHANGES if review.limit(each) != 0):
            given = (limits.limit(operation) for limits in (thresholds, *thresholds.tables.values()))
            lowest, problem = min((limit for limit in given if limit is not None), default=None), ""
            if operation not in self._can:
                problem = f"the agent may not {operation} in any table"
            elif not _exceeds(review.limit(operation), lowest):
                problem = f"only what is over the threshold is held, and that is {units.format_count(lowest)}"
            yield Finding(f"review.{operation}", problem)
        if review.risk is not None:
            yield Finding("review.risk", "no score is above 1" if review.risk == 1 else "")
        for key in ("wait", "expires", "totp"):
            if getattr(review, key) != getattr(_DEFAULT.review, key):
                holds = review.is_on or self._agent.migrations
                yield Finding(f"review.{key}", "" if holds else "nothing is held: set `risk` or a number of rows")

    def _hours(self) -> Iterator[Finding]:
        agent = self._agent
        for operation, periods in agent.hours.items():
            is_moot = periods and operation not in self._can
            yield Finding(f"hours.{operation}", f"the agent may not {operation} in any table" if is_moot else "")
        if agent.time_zone != _DEFAULT.time_zone:
            yield Finding("time_zone", "" if agent.hours else "it applies only to `hours`, not to the agent's session")

    def _timeouts(self) -> Iterator[Finding]:
        timeouts, risk = self._agent.timeouts, self._agent.risk
        is_unreached = {"elevated": risk.elevated >= risk.high, "high": risk.high == 1}
        for key in ("elevated", "high", "lock"):
            limit, problem = getattr(timeouts, key), ""
            if limit in (None, getattr(_DEFAULT.timeouts, key)):
                continue
            if _exceeds(limit, timeouts.statement):
                problem = (
                    f"`timeouts.statement` ends a statement sooner, at {units.format_duration(timeouts.statement or 0)}"
                )
            elif is_unreached.get(key):
                problem = "no score falls in that tier: see `risk.elevated` and `risk.high`"
            yield Finding(f"timeouts.{key}", problem)
        if "elevated" in risk.model_fields_set:
            is_moot = risk.high < risk.elevated < 1
            yield Finding("risk.elevated", f"above {risk.high:g}, `risk.high` applies instead" if is_moot else "")


def may_be_created(agent: Agent, pattern: NamePattern) -> bool:
    """Whether the agent may create a table that the pattern would match."""
    return any(
        new.matches(pattern.schema, pattern.name) or pattern.matches(new.schema, new.name)
        for new, operations in agent.rights.items()
        if "create" in operations
    )
