"""Tells the owner, once, of each rule that the schema has changed under."""

import logging
from collections.abc import Iterator
from typing import Final

from sqlgate.admission.privacy.rules import rules_for
from sqlgate.catalog.model import Catalog
from sqlgate.ledger.records import Event
from sqlgate.policy.model import Agent, Policy

log: Final = logging.getLogger(__name__)
_MAX_LISTED: Final = 20


class MisfitReports:
    def __init__(self) -> None:
        self._reported: set[tuple[Agent, str]] = set()
        """By the loaded policy's own agents, so that a reload starts afresh."""

    def new(self, policy: Policy, catalog: Catalog) -> Iterator[Event]:
        """Logs each, and yields its event for the ledger. One that was put right and comes back is new again."""
        found = set()
        for name, agent in policy.agents.items():
            rules = rules_for(agent, catalog)
            for misfit in rules.misfits:
                found.add((agent, misfit.problem))
                if (agent, misfit.problem) not in self._reported:
                    tables = sorted(
                        catalog.relations[oid].full_name for oid, why in rules.blocked.items() if why == misfit
                    )
                    facts = {"problem": misfit.problem, "blocked": tables[:_MAX_LISTED]}
                    log.error("agents.%s: %r; blocked until the policy is put right: %r", name, *facts.values())
                    yield Event(event="rule_misfit", agent=name, facts=facts)
        self._reported = found
