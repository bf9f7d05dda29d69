"""The values that an agent's session must keep: its pinned settings, and its database role."""

from sqlgate.policy.claims import Claims, named_by_setting
from sqlgate.policy.model import Agent
from sqlgate.sql.grammar import quote_name


def pinned_values(agent: Agent, claims: Claims) -> dict[str, str]:
    """By setting, with the role last: it may lack the right to set the others."""
    values = {}
    for setting, value in agent.pinned_settings.items():
        if name := named_by_setting(value):
            given = claims.required(name)
            value = quote_name(given) if setting == "search_path" else given  # one schema, whatever commas it has
        values[setting] = value
    return values | ({"role": agent.database_role} if agent.database_role else {})
