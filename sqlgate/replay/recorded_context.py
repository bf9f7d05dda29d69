"""What the gate knew when it judged a statement: the policy, the catalog, and the session's settings."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.admission.permit import Stamp
from sqlgate.catalog.model import Catalog
from sqlgate.ledger.records import Event, Statement, Verdict
from sqlgate.policy import file
from sqlgate.policy.claims import NO_CLAIMS, Claims
from sqlgate.policy.model import Agent, Policy
from sqlgate.policy.scope import Principal
from sqlgate.replay.recorded_catalog import catalog_in
from sqlgate.replay.stream import EventEntry, StatementEntry
from sqlgate.wire.encodings import codec_of

WHOLE_CLAIMS: Final = "sqlgate.claims"
"""Among the startup settings in a login's details: all of the credential's claims, as JSON."""
_MAX_JUDGES: Final = 64
_MAX_POLICIES: Final = 64


@dataclass
class Login:
    principal: Principal
    startup: dict[str, str]
    claims: Claims = NO_CLAIMS
    settings: dict[str, str] = field(default_factory=dict)
    """`search_path` and `client_encoding`, as the server last reported them."""
    own_catalog: Catalog | None = None
    is_whole: bool = True
    """Nothing since the login was pruned, so each SET of the session is known."""


class RecordedContext(NamedTuple):
    login: Login
    catalog: Catalog
    agent: Agent
    """Under the policy of that time."""

    @property
    def search_path(self) -> str:
        return self.login.settings["search_path"]

    @property
    def codec(self) -> str:
        return codec_of(self.login.settings["client_encoding"]) or "utf-8"


class RecordedContexts:
    """Follows the ledger's events."""

    def __init__(self) -> None:
        self._policies: dict[str, Policy] = {}
        self._catalogs: dict[str, Catalog] = {}
        self._catalog_records: dict[str, int] = {}
        self._logins: dict[str, dict[str, Login]] = {}
        self._agents: dict[tuple[int, Principal], Agent | None] = {}
        self._judges: dict[tuple[int, Catalog, str], Judge] = {}

    def note(self, entry: EventEntry) -> list[str]:
        """Returns the connections that this ended."""
        event, chain = entry.record, entry.chain
        if not isinstance(event, Event):
            return []
        facts, content = event.facts or {}, entry.details.content if entry.details else None
        logins = self._logins.setdefault(chain, {})
        if event.event == "start":
            return list(self._logins.pop(chain))
        if event.event == "logout":
            logins.pop(event.connection, None)
            return [event.connection]
        if event.event in ("login", "session"):
            known = logins.get(event.connection)
            principal = Principal(event.agent, facts["read_only"], tuple(facts["tables"]))
            whole = (content or {}).get(WHOLE_CLAIMS)
            claims = Claims(json.loads(whole) if whole else facts.get("claims", {}))
            logins[event.connection] = Login(principal, content or {}, claims)
            # A new segment repeats the login as `session`, and then its settings.
            is_continued = bool(known and known.is_whole and known.settings)
            logins[event.connection].is_whole = event.event == "login" or is_continued
        elif event.event == "policy" and content is not None:
            self._add_policy(facts["policy"], content, f"the policy in record {chain}:{event.seq}")
        elif event.event == "schema" and content:
            self._follow_catalog(chain, event.seq, content)
        elif event.event == "settings" and event.connection in logins:
            logins[event.connection].settings = content or {}
        elif event.event == "own_schema" and event.connection in logins:
            logins[event.connection].own_catalog = catalog_in(content, self._catalogs.get(chain)) if content else None
        return []

    def of(self, chain: str, record: Statement | Verdict) -> RecordedContext | None:
        """None where the events that would tell were pruned."""
        login, policy = self._logins.get(chain, {}).get(record.connection), self._policies.get(record.policy)
        if not (login and login.settings and policy and chain in self._catalogs):
            return None
        agent = self.agent(policy, login.principal) or Agent()
        return RecordedContext(login, login.own_catalog or self._catalogs[chain], agent)

    def agent(self, policy: Policy, principal: Principal) -> Agent | None:
        if (key := (id(policy), principal)) not in self._agents:
            agent = policy.agents.get(principal.agent)
            self._agents[key] = agent and principal.narrow(agent)
        return self._agents[key]

    def judge(self, agent: Agent, catalog: Catalog, search_path: str) -> Judge:
        if (key := (id(agent), catalog, search_path)) not in self._judges:
            if len(self._judges) >= _MAX_JUDGES:
                del self._judges[next(iter(self._judges))]
            self._judges[key] = Judge(Permissions(agent, catalog), search_path)
        return self._judges[key]

    def stamp(self, agent: Agent, context: RecordedContext, entry: StatementEntry) -> Stamp:
        """A portal is judged under the path that it was opened under."""
        search_path = entry.hints.get("search_path", context.search_path)
        return Stamp(self.judge(agent, context.catalog, search_path), context.codec, claims=context.login.claims)

    def _add_policy(self, digest: str, text: str, place: str) -> None:
        if digest not in self._policies:
            self._policies[digest] = file.rules(text.encode(), Path(place))
        self._policies[digest] = self._policies.pop(digest)  # now the newest
        if len(self._policies) > _MAX_POLICIES:
            del self._policies[next(iter(self._policies))]
            self._agents.clear()

    def _follow_catalog(self, chain: str, record: int, content: dict[str, Any]) -> None:
        earlier = self._catalogs.pop(chain, None)
        follows_on = "after" not in content or content["after"] == self._catalog_records.get(chain)
        if catalog := catalog_in(content, earlier if follows_on else None):
            self._catalogs[chain], self._catalog_records[chain] = catalog, record
