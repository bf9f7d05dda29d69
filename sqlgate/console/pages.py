"""What each page shows. Each function returns its template's values."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlgate.console import health, search, transactions, undoing
from sqlgate.console.actions import known_agents
from sqlgate.console.budget_use import current_use
from sqlgate.console.chart import OUTCOMES
from sqlgate.console.feed import RECENT, Feed
from sqlgate.console.listing import short_sql
from sqlgate.console.site import Site
from sqlgate.errors import SqlgateError
from sqlgate.ledger.operations import OPERATIONS
from sqlgate.ledger.proof import Proof
from sqlgate.policy.fields import unknown
from sqlgate.store.grants import Grant
from sqlgate.store.store import Store
from sqlgate.trust.approvals import LONGEST_REASON, needs_code, request_named, status_of
from sqlgate.trust.request_rows import caveats, shown_rows

_MAX_DECIDED = 20
_FIRST_ROWS = 20
_LIVE_GROUPS = {"refused": 50, "changed": 20, "other": 20}


@dataclass(frozen=True)
class Visit:
    site: Site
    feed: Feed
    store: Store
    query: Mapping[str, str]


def live(visit: Visit) -> dict[str, Any]:
    feed, outcome = visit.feed, visit.query.get("outcome", "")
    outcome = outcome if outcome in OUTCOMES else ""
    groups = {"": RECENT} if outcome else _LIVE_GROUPS
    return {
        "groups": {group: feed.recent(group, outcome)[:most] for group, most in groups.items()},
        "outcome": outcome,
        "counts": feed.outcomes,
        "started": feed.started,
        "paused": "paused" in visit.query,
        "problems": [*health.problems(visit.site), *set(feed.problems.values())],
        "proof": feed.proof,
    }


def reviews(visit: Visit) -> dict[str, Any]:
    now = time.time()
    requests = [(one, status_of(one, now)) for one in visit.store.grants.requests(now, decided_too=True)]
    return {
        "cards": [_card(visit, one) for one, status in requests if status == "pending"],
        "unused": [_card(visit, one) for one, status in requests if status == "approved"],
        "closed": [pair for pair in reversed(requests) if pair[1] not in ("pending", "approved")][:_MAX_DECIDED],
    }


def _card(visit: Visit, request: Grant) -> dict[str, Any]:
    shown = shown_rows(visit.store, request)
    listed = shown if shown is None or visit.query.get("all") == request.id else shown.first(_FIRST_ROWS)
    return {
        "request": request,
        "status": status_of(request, time.time()),
        "needs_code": needs_code(request, visit.site.policy()),
        "longest_reason": LONGEST_REASON,
        "shown": listed,
        "is_whole": listed is shown,
        "caveats": list(caveats(request, shown)),
    }


def agents(visit: Visit) -> dict[str, Any]:
    site, store = visit.site, visit.store
    return {
        "agents": known_agents(site, store),
        "frozen": store.frozen(),
        "exposed": [one for one in store.exposed_credentials() if one.valid_at(time.time())],
        "uses": list(current_use(site.policy(), store)),
    }


def ledger(visit: Visit) -> dict[str, Any]:
    query, proof = visit.query, Proof()
    values = {"query": query, "operations": OPERATIONS, "proof": proof, "problem": ""}
    try:
        found = search.search(visit.site.state_dir, query, proof)
    except SqlgateError as error:
        return values | {"problem": str(error)}
    agent = query.get("agent", "").strip()
    if agent and not found.entries and agent not in (known := known_agents(visit.site, visit.store)):
        values["problem"] = unknown("agent", agent, known)
    return values | {"found": found, "filters": {name: text for name, text in query.items() if name != "cursor"}}


def transaction(visit: Visit) -> dict[str, Any]:
    """Named by any of its records, or by the request that it was held as."""
    state_dir, query, proof = visit.site.state_dir, visit.query, Proof()
    skip, skip_rows = (_count(query.get(name, "")) for name in ("from", "rows_from"))
    values: dict[str, Any] = {"proof": proof, "card": None, "statements": None, "problem": "", "query": query}
    try:
        with search.turn():
            record = query.get("record", "").strip()
            if "request" in query:
                request = request_named(visit.store, query["request"])
                values["card"] = _card(visit, request)
                if not (record := transactions.record_of(state_dir, request, proof)):
                    raise SqlgateError("this gate's ledger does not have its statements: another gate may have held it")
            found = transactions.statements(state_dir, record, skip, proof)
            values |= {
                "changes": transactions.changes(state_dir, found.decided, skip_rows, visit.site.policy()),
                "reads": transactions.reads_before(state_dir, found.first, proof),
            }
    except SqlgateError as error:
        return values | {"problem": str(error)}
    return values | {"statements": found, "skip": skip, "skip_rows": skip_rows, "short_sql": short_sql}


def _count(text: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0


def undo(visit: Visit) -> dict[str, Any]:
    return undoing.preview(visit.site, visit.query.get("record", "").strip())


def done(_: Visit) -> dict[str, Any]:
    """The session has the result of its latest action."""
    return {}


PAGES = {
    "live": live,
    "reviews": reviews,
    "agents": agents,
    "ledger": ledger,
    "transaction": transaction,
    "undo": undo,
    "done": done,
}
