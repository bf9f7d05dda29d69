"""What each page shows. Each function returns its template's values."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from sqlgate.console import health, undoing
from sqlgate.console.actions import known_agents
from sqlgate.console.budget_use import current_use
from sqlgate.console.feed import Feed
from sqlgate.console.search import MAX_FOUND, search
from sqlgate.console.site import Site
from sqlgate.errors import SqlgateError
from sqlgate.store.grants import Grant
from sqlgate.store.store import Store
from sqlgate.trust.approvals import LONGEST_REASON, needs_code, status_of
from sqlgate.trust.request_rows import caveats, shown_rows

_MAX_DECIDED = 20
_FIRST_ROWS = 20


@dataclass(frozen=True)
class Visit:
    site: Site
    feed: Feed
    store: Store
    query: Mapping[str, str]


def live(visit: Visit) -> dict[str, Any]:
    site, feed = visit.site, visit.feed
    return {
        "rows": sorted(feed.recent.copy(), key=attrgetter("time"), reverse=True),
        "counts": feed.outcomes,
        "started": feed.started,
        "paused": "paused" in visit.query,
        "problems": [*health.problems(site.state_dir, site.gate_address), *set(feed.problems.values())],
    }


def reviews(visit: Visit) -> dict[str, Any]:
    now = time.time()
    requests = [(one, status_of(one, now)) for one in visit.store.grants.requests(now, decided_too=True)]
    return {
        "closed": [pair for pair in reversed(requests) if pair[1] != "pending"][:_MAX_DECIDED],
        "needs_code": partial(needs_code, policy=visit.site.policy()),
        "longest_reason": LONGEST_REASON,
        "cards": {one.id: _card(visit, one) for one, status in requests if status == "pending"},
    }


def _card(visit: Visit, request: Grant) -> dict[str, Any]:
    shown = shown_rows(visit.store, request)
    listed = shown if shown is None or visit.query.get("all") == request.id else shown.first(_FIRST_ROWS)
    return {"shown": listed, "is_whole": listed is shown, "caveats": list(caveats(request, shown))}


def agents(visit: Visit) -> dict[str, Any]:
    site, store = visit.site, visit.store
    return {
        "agents": known_agents(site, store),
        "frozen": store.frozen(),
        "exposed": [one for one in store.exposed_credentials() if one.valid_at(time.time())],
        "uses": list(current_use(site.policy(), store)),
    }


def ledger(visit: Visit) -> dict[str, Any]:
    values = {"query": visit.query, "most": MAX_FOUND, "rows": [], "problem": ""}
    try:
        return values | {"rows": search(visit.site.state_dir, visit.query)}
    except SqlgateError as error:
        return values | {"problem": str(error)}


def undo(visit: Visit) -> dict[str, Any]:
    return undoing.preview(visit.site, visit.query.get("record", "").strip())


PAGES = {"live": live, "reviews": reviews, "agents": agents, "ledger": ledger, "undo": undo}
