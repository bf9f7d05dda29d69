"""What an owner should hear about a policy and the role behind it."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Final

from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.model import Catalog
from sqlgate.policy.model import Agent, Policy
from sqlgate.policy.names import NamePattern
from sqlgate.setup.ineffective import ineffective_settings, may_be_created
from sqlgate.setup.needs import Needs
from sqlgate.setup.survey import Survey, tables_of

_SHOWN: Final = 3
_SERVER_ROLES: Final = ("pg_read_server_files", "pg_write_server_files", "pg_execute_server_program")


def excess_power(needs: Needs, survey: Survey) -> str | None:
    """One sentence, if the role can do more than the policy needs."""
    if not (findings := list(_powers(needs, survey))):
        return None
    return f'the role "{survey.role}" is more powerful than the policy needs: it {"; it ".join(findings)}'


def upstream_advice(policy: Policy, catalog: Catalog, survey: Survey) -> str | None:
    excess = excess_power(Needs(policy, catalog), survey)
    return excess and f"{excess}. `sqlgate grants` prints SQL for a role that matches the policy."


def _powers(needs: Needs, survey: Survey) -> Iterator[str]:
    if "SUPERUSER" in survey.attributes:
        yield "is a superuser"
        return
    needed = ["BYPASSRLS"] * needs.must_bypass_row_security(survey)
    if attributes := [attribute for attribute in survey.attributes if attribute not in needed]:
        yield f"has {', '.join(attributes)}"
    if reaching := [role for role in survey.built_in_roles if role in _SERVER_ROLES]:
        yield f"reaches the server's files or programs through {', '.join(reaching)}"
    if "pg_database_owner" in survey.built_in_roles and not needs.creates_schemas:
        yield "owns the database"
    catalog, needless = needs.catalog, survey.owned - needs.ownership
    if owned := [table.full_name for table in tables_of(catalog) if table.oid in needless]:
        yield f"owns {_some(owned)}"
    surplus = [
        f"{'/'.join(sorted(privileges))} on {catalog.relations[oid].full_name}"
        for oid, privileges in needs.surplus(survey).items()
    ]
    if surplus:
        yield f"holds {_some(surplus)}"


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:_SHOWN]) + (f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else "")


def settings_without_effect(policy: Policy, catalog: Catalog) -> Iterator[str]:
    yield from unmatched_names(policy, catalog)
    for name, findings in ineffective_settings(policy, catalog).items():
        for finding in findings:
            yield f"agents.{name}.{finding.key} has no effect: {finding.problem}"


def unmatched_names(policy: Policy, catalog: Catalog) -> Iterator[str]:
    """A misspelt table under `tables` only denies, but under `thresholds` it drops a limit."""

    @cache
    def names_a_function(pattern: NamePattern) -> bool:
        alone = Permissions(Agent(functions=(pattern,)), catalog)
        return any(map(alone.names_function, catalog.functions.values()))

    for name, agent in policy.agents.items():
        for key, patterns in (
            ("tables", agent.tables),
            ("side_effects", agent.side_effects),
            ("thresholds.tables", agent.thresholds.tables),
            ("budgets.tables", agent.budgets.tables),
            ("risk.sensitive", agent.risk.sensitive),
        ):
            for pattern in patterns:
                if not names_a_table(agent, pattern, catalog):
                    yield f"agents.{name}.{key}: {pattern} matches no table"
        for pattern in agent.functions:
            if not names_a_function(pattern):
                yield f"agents.{name}.functions: {pattern} matches no function that a policy can allow"


def names_a_table(agent: Agent, pattern: NamePattern, catalog: Catalog) -> bool:
    relations = catalog.relations_in(*pattern.exact_parts)
    exists = any(pattern.matches(relation.schema, relation.name) for relation in relations)
    return exists or may_be_created(agent, pattern)
