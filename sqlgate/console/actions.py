"""What an operator can do. Each returns what to tell them, or raises SqlgateError."""

from collections.abc import Mapping

from sqlgate.console.site import Site
from sqlgate.errors import SqlgateError
from sqlgate.ledger import reserve
from sqlgate.policy.fields import unknown
from sqlgate.store.store import Store
from sqlgate.trust import approvals, freezing, injection, webhook


def known_agents(site: Site, store: Store) -> list[str]:
    others = store.frozen() | store.agents_with_credentials()
    return list(dict.fromkeys((*site.policy().agents, *sorted(others))))


def decide(site: Site, store: Store, operator: str, form: Mapping[str, str]) -> str:
    if form.get("action") == "withdraw":
        request = approvals.withdraw(store, site.state_dir, form.get("request", ""), operator)
        return f"The approval of {request.agent}'s request {request.id} is withdrawn."
    approve = _choice(form, "approve", "reject")
    request_id, code, reason = form.get("request", ""), form.get("code"), form.get("reason", "")
    request = approvals.decide(
        store, site.state_dir, request_id, approve, operator, policy=site.policy(), code=code, reason=reason
    )
    return f"Request {request.id} of {request.agent} is {'approved' if approve else 'rejected'}."


def change_access(site: Site, store: Store, operator: str, form: Mapping[str, str]) -> str:
    if (agent := form.get("agent", "")) not in (known := known_agents(site, store)):
        raise SqlgateError(unknown("agent", agent, known))
    if form.get("action") == "allow-writes":
        [credential] = injection.allow_writes(store, site.state_dir, agent, form.get("id", ""), operator=operator)
        return f"Credential {credential} may write again."
    if not _choice(form, "freeze", "unfreeze"):
        freezing.unfreeze(store, site.state_dir, agent, operator=operator)
        return f"{agent} is not frozen."
    try:
        with reserve.borrowed(site.state_dir):
            freezing.freeze(store, site.state_dir, agent, operator=operator)
    finally:
        if agent in store.frozen() and (hook := site.policy().webhook):
            body = webhook.payload(site.settings, "freeze", agent, f"frozen by {operator}")
            site.announcer.announce(hook.url, webhook.secret(hook, store), body)
    return f"{agent} is frozen."


def _choice(form: Mapping[str, str], yes: str, no: str) -> bool:
    if form.get("action") not in (yes, no):
        raise SqlgateError(f"the action must be {yes} or {no}")
    return form["action"] == yes
