"""A second policy that is judged beside the live one. Where it would differ is recorded, and nothing more."""

from typing import Final

from sqlgate.admission.authorize import check_input
from sqlgate.admission.judge import LARGE, Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.permit import Stamp, Statement, unknown_cursor
from sqlgate.catalog.model import Catalog
from sqlgate.errors import HELD, Refusal
from sqlgate.integrity.commit import Circumstances
from sqlgate.integrity.delta import Delta
from sqlgate.integrity.fit import check_fit
from sqlgate.policy.claims import Claims
from sqlgate.policy.file import LoadedPolicy
from sqlgate.policy.model import Agent
from sqlgate.policy.reloading import PolicyWatcher
from sqlgate.policy.scope import Principal
from sqlgate.replay.causes import (
    is_by_rows,
    is_put_off,
    is_recomputed,
    is_same_hold,
    needs_unrecorded_rows,
    new_concern,
)
from sqlgate.replay.other_policy import OtherPolicy, Run
from sqlgate.sql.facts import Kind

_MAX_JUDGES: Final = 64
_SAME: Final = ""


class Shadow:
    """Each method gives the rule that would decide, or "allowed", where that is not the live policy's."""

    def __init__(self, policy: LoadedPolicy) -> None:
        self.policy, self.watcher = policy, PolicyWatcher(policy, check_fit)
        self._other = OtherPolicy()
        self._agents: dict[Principal, Agent] = {}
        self._judges: dict[tuple[Principal, Catalog, str], Judge] = {}

    def on_statement(
        self, principal: Principal, live: Statement, named: Statement | None, search_path: str, run: Run, repeats: int
    ) -> str:
        if max(len(live.sql), len(named.sql) if named else 0) > LARGE:
            return _SAME  # too large to judge twice
        stamp = Stamp(
            self._judge(principal, live.stamp.judge.catalog, search_path), live.stamp.codec, claims=live.stamp.claims
        )
        statement, other_named = _under(stamp, live), named and _under(stamp, named)
        refusal = _refusal_of_input(statement)
        if missing := stamp.claims.missing(stamp.judge.agent.claims):
            refusal = Refusal("login", f'the credential lacks the claim "{missing[0]}"')
        for _ in range(repeats + 1 if run.ran and not refusal else 0):
            verdict = self._other.permit(principal.agent, statement, other_named, run, live.stamp.judge.agent)
            refusal = verdict if isinstance(verdict, Refusal) else self._other.result(principal.agent, verdict, run)
        # The server words a syntax error itself, so the run names no rule for it.
        at_gate_1 = _refusal_of_input(live) or (named and _refusal_of_input(named))
        rule = at_gate_1.rule if isinstance(at_gate_1, Refusal) else run.rule
        then, now = live.stamp.judge.agent, stamp.judge.agent
        if is_put_off(rule, refusal, then, now) or is_put_off(run.rule, refusal, then, now):
            return _SAME
        if not refusal and rule == "allowed" and then.migrations != now.migrations:
            concern = new_concern(live.admission, statement.admission, then, now)
            refusal = Refusal(f"migration.{concern.kind}", concern.words, sqlstate=HELD) if concern else None
        # A COMMIT is refused for its transaction, which `on_transaction` has judged.
        is_own = live.admission.kind is not Kind.COMMIT and is_recomputed(rule, run.facts)
        return self._compare(principal, run.ended, refusal, rule, bool(at_gate_1) or is_own)

    def on_transaction(
        self,
        principal: Principal,
        claims: Claims,
        then: Agent,
        delta: Delta,
        now: float,
        known: Circumstances,
        live: Refusal | None,
    ) -> str:
        rule, facts = (live.rule, live.facts) if live else ("allowed", None)
        refusal = self._other.transaction(
            principal.agent, self.agent(principal), claims, delta, now, known, facts, commits=live is None
        )
        is_lifted = live is not None and (is_recomputed(rule, facts) or is_by_rows(rule, delta, then, known.rows))
        if refusal is None and known.is_final and needs_unrecorded_rows(delta, then, self.agent(principal), known.rows):
            return _SAME  # there is no telling
        if live and not is_lifted:
            return _SAME  # it ends for another cause, which both policies share
        return self._compare(principal, now, refusal, rule, is_lifted)

    def reset_budget(self, agent: str, quantity: str) -> None:
        self._other.reset_budget(agent, quantity)

    def _compare(self, principal: Principal, now: float, refusal: Refusal | None, live: str, is_lifted: bool) -> str:
        if refusal is None:
            return "allowed" if is_lifted else _SAME
        if live == "allowed":
            self._other.differed(principal.agent, self.agent(principal), now)
        return _SAME if refusal.rule == live or is_same_hold(refusal, live) else refusal.rule

    def agent(self, principal: Principal) -> Agent:
        if principal not in self._agents:
            self._agents[principal] = principal.narrow(self.policy.policy.agents.get(principal.agent) or Agent())
        return self._agents[principal]

    def _judge(self, principal: Principal, catalog: Catalog, search_path: str) -> Judge:
        if (key := (principal, catalog, search_path)) not in self._judges:
            if len(self._judges) >= _MAX_JUDGES:
                self._judges.clear()
            self._judges[key] = Judge(Permissions(self.agent(principal), catalog), search_path)
        return self._judges[key]


def _under(stamp: Stamp, live: Statement) -> Statement:
    if not live.sql and live.admission.kind is Kind.QUERY:
        return unknown_cursor(stamp)
    admission = stamp.judge.known(live.sql) or stamp.judge.admit(live.sql)
    return live.with_verdict_of(Statement(live.sql, admission, stamp))


def _refusal_of_input(statement: Statement) -> Refusal | None:
    try:
        check_input(statement)
    except Refusal as refusal:
        return refusal
    return None
