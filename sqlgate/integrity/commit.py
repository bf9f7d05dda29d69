"""The one decision on whether a measured transaction may go on, or commit.

It changes nothing. The session, replay and the shadow policy all call it.
"""

from collections.abc import Mapping

from msgspec import Struct

from sqlgate.admission.authorize import Balances, Exposure, read_only_after_injection, too_risky
from sqlgate.admission.risk import Risk
from sqlgate.admission.schedule import judge_hours
from sqlgate.admission.verdict import Limit
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.verdicts import budget_usage, judge_rows, needs_no_excuse, rolled_back
from sqlgate.policy.model import Agent
from sqlgate.store.grants import Allowance


class Circumstances(Struct, frozen=True, gc=False):
    """What is known of a transaction beyond its delta."""

    is_final: bool
    """It asks to commit. Until then, what a person could approve goes on, so that they are shown all of it."""
    risk: Risk | None = None
    """That of its riskiest write; None if it has no statement that a person could approve."""
    token: Allowance | None = None
    approved: bool = False
    exposure: Exposure = Exposure.NONE


class Clearance(Struct, frozen=True, gc=False):
    charges: Mapping[Limit, int]
    """What committing takes of the budgets."""
    needs_token: bool


def judge_transaction(
    delta: Delta, agent: Agent, now: float, balances: Balances, circumstances: Circumstances
) -> Clearance | Refusal:
    """A refusal with the SQLSTATE `HELD` is one that an approval would lift."""
    is_final, risk = circumstances.is_final, circumstances.risk
    if is_final and circumstances.exposure is Exposure.READ_ONLY:
        return read_only_after_injection()
    over = None if needs_no_excuse(delta, agent) else judge_rows(delta, agent)
    needs_token = bool(over and circumstances.token and judge_rows(delta, agent, circumstances.token) is None)
    if needs_token:
        over = None
    if over and over.sqlstate != HELD:
        return over
    if over and is_final and risk is None:
        return rolled_back(over.rule, over.message, over.hint)
    if is_final and agent.hours and (closed := judge_hours(agent, delta.operations(), now)):
        return closed
    charges = budget_usage(delta, agent)
    if spent := balances.check(charges, now):
        return spent
    if is_final and risk is not None and not circumstances.approved and (hold := over or too_risky(risk, agent)):
        return hold
    return Clearance(charges, needs_token)
