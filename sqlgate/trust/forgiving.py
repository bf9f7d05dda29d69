"""A person's leave to insert also clears what the agent has wasted, so that no budget stands in its way."""

from sqlgate.admission.row_limits import WASTED
from sqlgate.store.grants import Allowance
from sqlgate.store.model import budget_key
from sqlgate.store.store import Store


def forgive_waste(store: Store, agent: str, allowance: Allowance) -> None:
    if any("insert" in operations for operations in allowance.values()):
        store.reset_budgets(agent, [budget_key("insert", WASTED)])
