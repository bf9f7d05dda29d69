"""What even a dry run may not do."""

from sqlgate.admission.verdict import UNLIMITED
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.verdicts import judge_rows
from sqlgate.policy.model import Agent


def too_many_guesses(delta: Delta, agent: Agent) -> Refusal | None:
    """Each value that the agent writes can test a guess at a masked or a unique one, though it is rolled back."""
    waived = dict.fromkeys(("delete",) if agent.masks else ("delete", "update"), UNLIMITED)
    refusal = judge_rows(delta, agent, dict.fromkeys(delta.by_name, waived))
    return refusal if refusal and refusal.sqlstate != HELD else None
