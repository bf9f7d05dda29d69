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
from sqlgate.integrity.values import RowFacts, is_unexamined, judge_values, sum_charges, unexamined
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
    """Given only if the transaction does not pass without it."""
    approved: bool = False
    exposure: Exposure = Exposure.NONE
    rows: RowFacts | None = None
    """What its changed rows came to, once it is final. None if they were not looked for."""
    is_hindsight: bool = False
    """The facts were gathered for another policy. What they do not tell is passed over, and not refused."""


class Clearance(Struct, frozen=True, gc=False):
    charges: Mapping[Limit, int]
    """What committing takes of the budgets."""
    needs_token: bool


def judge_transaction(
    delta: Delta, agent: Agent, now: float, balances: Balances, circumstances: Circumstances
) -> Clearance | Refusal:
    """A refusal with the SQLSTATE `HELD` is one that an approval would lift.

    Budgets bound what an agent does on its own, so what a person approves or a token covers takes nothing of them.
    A token speaks only of counts, so sums are charged under it too.
    """
    is_final, risk, rows = circumstances.is_final, circumstances.risk, circumstances.rows
    if is_final and circumstances.exposure is Exposure.READ_ONLY:
        return read_only_after_injection()
    # Nobody can allow rows that were not counted to the end.
    token, has_review = (None, False) if delta.is_lower_bound else (circumstances.token, agent.review.is_on)
    uncovered = delta.without(token) if token else delta
    needs_token = uncovered is not delta and uncovered.total < delta.total and not judge_rows(delta, agent, token)
    over = None if needs_token or needs_no_excuse(delta, agent) else judge_rows(delta, agent)
    if over and over.sqlstate != HELD:
        return over
    if is_final and rows and (wrong := judge_values(agent, rows)):
        return wrong
    if is_final and not circumstances.is_hindsight and is_unexamined(delta, agent, rows):
        return unexamined()
    if over and is_final and risk is None:
        return rolled_back(over.rule, over.message, over.hint)
    if is_final and agent.hours and (closed := judge_hours(agent, delta.operations(), now)):
        return closed
    # Until the commit there is no telling whether a person will be asked, or has been.
    if has_review and (circumstances.approved or not is_final):
        return Clearance({}, needs_token)
    if has_review and risk is not None and (hold := over or too_risky(risk, agent)):
        return hold
    charges = budget_usage(uncovered if needs_token else delta, agent)
    if is_final and rows and rows.tables:
        charges = {**charges, **sum_charges(agent, rows)}
    if spent := balances.check(charges, now):
        return spent.noting(token=token) if needs_token else spent
    return Clearance(charges, needs_token)
