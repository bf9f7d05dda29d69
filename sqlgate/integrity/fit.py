"""A schema change must leave the policy fitting: a rule that no longer fits blocks its table."""

from sqlgate.admission.permissions import Permissions
from sqlgate.admission.privacy.rules import check_rules
from sqlgate.catalog.model import Catalog
from sqlgate.errors import Refusal, SqlgateError
from sqlgate.integrity.checks import misfits
from sqlgate.integrity.verdicts import rolled_back
from sqlgate.policy.model import Policy


def check_fit(policy: Policy, catalog: Catalog) -> None:
    """Raises SqlgateError for the first rule that does not fit."""
    check_rules(policy, catalog)
    for name, agent in policy.agents.items():
        for misfit in misfits(agent, catalog):
            raise SqlgateError(f"agents.{name}.{misfit}")


def judge_fit(policy: Policy, before: Catalog, after: Catalog) -> Refusal | None:
    for agent in policy.agents.values():
        if Permissions(agent, after).misfit - Permissions(agent, before).misfit:
            # The rule may be another agent's, so it is not quoted.
            message = "a mask, a row filter or a column list in the policy would not fit the changed schema"
            return rolled_back("schema_change", message, "Ask the owner to change the policy first.")
        if (unfit := set(misfits(agent, after))) and not unfit.issubset(misfits(agent, before)):
            message = "a check or a sum in the policy would not fit the changed schema"
            return rolled_back("schema_change", message, "Ask the owner to change the policy first.")
    return None
