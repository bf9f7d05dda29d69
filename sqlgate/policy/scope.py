"""A credential narrowed to a task. It can only take away from the agent's policy."""

from typing import NamedTuple

from sqlgate.policy.model import Agent
from sqlgate.policy.names import NamePattern


class Principal(NamedTuple):
    """Who a session is: an agent, under its credential's narrowing."""

    agent: str
    read_only: bool = False
    tables: tuple[str, ...] = ()  # exact names; none means all of the agent's

    def narrow(self, agent: Agent) -> Agent:
        if not (self.tables or self.read_only):
            return agent
        tables, side_effects = agent.tables, agent.side_effects
        if self.tables:
            names = map(NamePattern.parse, self.tables)
            tables = {
                name: frozenset(
                    op for pattern, ops in tables.items() if pattern.matches(name.schema, name.name) for op in ops
                )
                for name in names
            }
        if self.read_only:
            tables = {pattern: operations & {"select"} for pattern, operations in tables.items()}
            side_effects = {}
        return agent.model_copy(update={"tables": tables, "side_effects": side_effects, "migrations": None})
