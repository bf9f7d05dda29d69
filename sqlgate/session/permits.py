"""Asks `authorize` with the facts of this moment, and books what a permit takes."""

from sqlgate.admission.authorize import Denial, authorize, too_risky
from sqlgate.admission.permit import Permit, Statement
from sqlgate.errors import Refusal
from sqlgate.session.deciding import Decider
from sqlgate.session.endings import Endings
from sqlgate.session.exceptions import Outdated
from sqlgate.session.parts import Parts, Stage
from sqlgate.session.reviewing import Reviews
from sqlgate.session.states import IDLE
from sqlgate.trust.proposal import Proposal
from sqlgate.trust.requests import Held


class Permits(Stage):
    def __init__(self, parts: Parts, endings: Endings, decider: Decider, reviews: Reviews) -> None:
        super().__init__(parts)
        self._endings, self._decider, self._reviews = endings, decider, reviews
        self._history, self._accounts = (self._host.history(self._journal.agent), self._context.accounts)
        self._approved = ""
        """The fingerprint of a read whose approval is spent, until it has been sent."""

    def ask(self, statement: Statement, named: Statement | None = None, approved: bool = False) -> Permit | Refusal:
        history = self._history
        permit = authorize(statement, self._clock(), history, self._accounts, self._filter.exposure(), named, approved)
        if type(permit) is Permit:
            if permit.effects.calls_listed and self._upstream.has_bound_write(named or statement):
                message = "a listed function cannot run while a write is bound to a portal and has not been executed"
                return Refusal("stale", message, "Execute or close that portal first.", "0A000")
            if permit.effects not in history.familiar and (hold := self._look_twice(permit, approved)):
                return Denial(hold, permit.issued, permit.risk)
            if permit.charges:
                self._accounts.spend(permit.charges, permit.issued)
        return permit

    def _look_twice(self, permit: Permit, approved: bool) -> Refusal | None:
        """At a statement that is new, or on the tables of a read that a person has been asked about."""
        history, statement = self._history, permit.statement
        is_watched = not approved and (permit.named or statement).admission.effects.tables in history.held_reads.tables
        if is_watched and (hold := history.held_reads.hold_on(permit)):
            return hold
        if not too_risky(permit.risk, statement.stamp.judge.agent):
            history.learn(statement.admission, permit.effects)
        return None

    async def obtain(self, statement: Statement, named: Statement | None) -> Permit:
        """Raises the refusal. A read that is held for its risk runs if a person has approved it."""
        verdict = self.ask(statement, named)
        if isinstance(verdict, Denial) and verdict.rule == "risk":
            await self._endings.catch_up()
            try:
                await self._spend_approval(statement, named, verdict)
            except Refusal as refusal:
                raise Denial(refusal, verdict.at, verdict.risk) from None
            verdict = self.ask(statement, named, approved=True)
        if isinstance(verdict, Refusal):
            raise verdict
        if verdict.effects.changes_settings:
            for each in filter(None, (statement, named)):
                self._decider.listed_settings.note(each)
        return verdict

    def used(self) -> None:
        self._approved = ""

    async def _spend_approval(self, statement: Statement, named: Statement | None, why: Denial) -> None:
        proposal = Proposal.of_read(statement, named, why.risk)
        if proposal.fingerprint == self._approved:
            return
        try:
            grant = self._decider.spend_approval(proposal, {}, why)
        except Held as held:
            self._history.follow_holds()
            if self._transaction.state is not IDLE:  # it may hold locks
                raise
            await self._reviews.wait_for(held)
            if not self._context.is_current:
                raise Outdated from None
            grant = self._decider.spend_approval(proposal, {}, why)
        self._approved = proposal.fingerprint
        self._journal.event("grant_spent", grant=grant)
