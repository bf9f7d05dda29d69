"""What a session may still hold from rights that a newer policy has taken away."""

from sqlgate.admission.narrowing import lacks_function, takes_away
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.utility import may_listen
from sqlgate.policy.model import Agent


class LostRights:
    def __init__(self, agent: Agent) -> None:
        self._functions_ever = set(agent.functions)
        self.in_transaction = False
        """The open transaction began before the loss, so it may have cursors, deferred triggers and changed rows."""
        self.may_hold_cursors = False
        """A function may have declared one WITH HOLD, which outlasts its transaction."""

    def follow(self, then: Agent, now: Agent, *, in_transaction: bool) -> None:
        self._functions_ever.update(now.functions)
        if takes_away(then, now):
            self.in_transaction, self.may_hold_cursors = in_transaction, True

    def transaction_ended(self) -> None:
        self.in_transaction = False

    def cursors_closed(self) -> None:
        self.may_hold_cursors = self.in_transaction  # its deferred work may yet declare one

    def may_be_notified(self, now: Permissions) -> bool:
        """A LISTEN outlasts the policy that allowed it, or that listed the function which ran it."""
        return not lacks_function(self._functions_ever, now.agent) or may_listen(now)
