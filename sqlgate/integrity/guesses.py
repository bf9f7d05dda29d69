"""Each value that the agent writes can test a guess at a masked or a unique one, even if it is rolled back."""

from collections.abc import Sequence

from sqlgate.admission.verdict import UNLIMITED
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.delta import Delta, Ran
from sqlgate.integrity.verdicts import judge_rows
from sqlgate.policy.model import Agent


def too_many_guesses(delta: Delta, agent: Agent) -> Refusal | None:
    """What even a dry run may not do."""
    waived = dict.fromkeys(("delete",) if agent.masks else ("delete", "update"), UNLIMITED)
    refusal = judge_rows(delta, agent, dict.fromkeys(delta.by_name, waived))
    return refusal if refusal and refusal.sqlstate != HELD else None


def may_be_too_many(ran: Sequence[Ran], agent: Agent) -> bool:
    """For writes that failed before they were measured, of which only the command tags are known."""
    writes = [each for each in ran if each.effects.writes]
    if not any(each.effects.quoting for each in writes):
        return False
    if not all(each.is_exact and each.effects.command in ("INSERT", "UPDATE", "DELETE") for each in writes):
        return True
    return any(
        most is not None and sum(each.rows for each in writes if each.command == command) > most
        for limits in (agent.thresholds, *agent.thresholds.tables.values())
        for command, most in (("insert", limits.insert), ("update", limits.update))
    )
