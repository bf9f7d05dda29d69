"""What all sessions share: the current policy and catalog, the ledger, the store and the budgets."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any, Final, TypeVar
from weakref import WeakValueDictionary

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.diff import differences
from sqlgate.catalog.model import Catalog
from sqlgate.catalog.reader import CatalogReader
from sqlgate.errors import SqlgateError
from sqlgate.integrity.budgets import Accounts
from sqlgate.integrity.fit import check_fit
from sqlgate.ledger.records import Details, Event, Statement, Verdict
from sqlgate.ledger.writer import Ledger
from sqlgate.policy import file
from sqlgate.policy.file import LoadedPolicy
from sqlgate.policy.model import Agent
from sqlgate.policy.reloading import PolicyWatcher
from sqlgate.policy.scope import Principal
from sqlgate.replay.recorded_catalog import SharedContents, is_large
from sqlgate.replay.shadow import Shadow
from sqlgate.server.access import Access
from sqlgate.server.admission_pool import AdmissionPool
from sqlgate.server.drift import ExpectedChanges, digests
from sqlgate.server.floods import Refusals
from sqlgate.server.measurement_strategy import MeasurementStrategy
from sqlgate.server.misfits import MisfitReports
from sqlgate.server.outbox import Outbox
from sqlgate.server.witness import Witness
from sqlgate.session.exceptions import Fatal
from sqlgate.store.model import Credential, StoreError
from sqlgate.store.store import Store
from sqlgate.store.waiting import Mutex, bridged, start
from sqlgate.trust import webhook
from sqlgate.trust.agent_grants import AgentGrants
from sqlgate.trust.history import AgentHistory
from sqlgate.trust.injection import CredentialExposure

T = TypeVar("T")
log: Final = logging.getLogger(__name__)
_POLL_SECONDS: Final = 0.005
_CATALOG_SHARE: Final = 20  # checking the catalog unasked takes at most one part in this many of the time
_BLIND_SECONDS: Final = 1.0  # for which a catalog is trusted while the gate cannot check it
_ANOMALY_SECONDS: Final = 60.0
_MAX_JUDGES: Final = 64


class Gate:
    def __init__(self, policy: LoadedPolicy, ledger: Ledger, store: Store, reader: CatalogReader) -> None:
        self.policy, self.ledger, self.store, self.reader = policy, ledger, store, reader
        self.catalog = reader.catalog
        self.access = Access(store, self._record_exposure)
        self.admission_pool, self.outbox = AdmissionPool(), Outbox()
        self.witness = Witness(reader.connection.logins)
        self.measurement_strategy = MeasurementStrategy(self.catalog)
        self._refusals = defaultdict[str, Refusals](Refusals)
        self.epoch = 0
        """Moves whenever the policy or the catalog does."""
        self.catalog_doubt = 0.0
        """When sessions were last told not to rely on the shared catalog. 0 while the gate keeps it current."""
        self._catalog_checked, self._has_check_failed = time.monotonic(), False
        self._checks_since: list[float] = []
        """When each check that is under way was asked for."""
        self.next_poll = 0.0
        self.unsettled: list[Verdict] = ledger.unsettled()
        """Commits whose outcome the gate did not hear."""
        self._watcher = PolicyWatcher(policy, check_fit)
        self._judges: dict[tuple[Principal, str], Judge] = {}
        self._agents: dict[Principal, Agent] = {}
        self._histories: dict[str, AgentHistory] = {}
        self._quiet_until: dict[str, float] = {}
        self._announcer = webhook.Announcer()
        self.shadow: Shadow | None = None
        self._accounts: dict[tuple[str, str], Accounts] = {}
        """By agent and share."""
        self._budget_resets, self._may_have_resets = store.budget_resets(), False
        self.expected_changes = ExpectedChanges(store.expiring_keys)
        self._adopting_catalog = Mutex()
        self._sessions: dict[str, Callable[[], None]] = {}
        self._on_reload: list[Callable[[], None]] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._next_catalog_check = 0.0
        self._segment = ledger.segment
        self._contents, self._misfits = SharedContents(), MisfitReports()
        self._recorded, self._recorded_in = self.catalog, 0
        """The catalog that the ledger has, and its record."""
        reader.connection.on_unfit_pooler = self._end_sessions_behind_pooler
        self._record_policy()
        self._follow_shadow()
        self._record_whole_catalog()

    @property
    def server_started(self) -> str:
        return self.reader.connection.server_started

    def agent(self, principal: Principal) -> Agent:
        if principal not in self._agents:
            if (agent := self.policy.policy.agents.get(principal.agent)) is None:
                raise Fatal("28000", f'agent "{principal.agent}" is no longer in the policy')
            self._agents[principal] = principal.narrow(agent)
        return self._agents[principal]

    def judge(self, principal: Principal, search_path: str) -> Judge:
        if (key := (principal, search_path)) not in self._judges:
            if len(self._judges) >= _MAX_JUDGES + len(self.policy.policy.agents):
                del self._judges[next(iter(self._judges))]
            self._judges[key] = Judge(Permissions(self.agent(principal), self.catalog), search_path)
        return self._judges[key]

    def _rules(self, agent: str) -> Agent:
        return self.policy.policy.agents.get(agent) or Agent()

    def accounts(self, agent: str, share: str) -> Accounts:
        if (agent, share) not in self._accounts:
            self._accounts[agent, share] = Accounts(self.store, agent, self._rules(agent), share)
        return self._accounts[agent, share]

    def _settle_accounts(self) -> None:
        """Only those that a session still holds are kept, so memory does not grow with the values of a claim."""
        for key in list(self._accounts):
            if key in self._accounts:  # settling can wait for the store, while others run
                self._accounts[key].settle()
        held = WeakValueDictionary[tuple[str, str], Accounts]()
        held.update(self._accounts)
        self._accounts.clear()
        self._accounts.update(held)

    def grants(self, agent: str) -> AgentGrants:
        return AgentGrants(self.store, agent, self.announce)

    def exposure(self, connection: str) -> CredentialExposure:
        return self.access.exposure(connection)

    def _record_exposure(self, credential: Credential, connection: str) -> None:
        agent, facts = credential.agent, {"credential": credential.id}
        text = f"credential {credential.id} has read text that looks like an injected instruction, and is now read-only"
        log.warning("%s: %s; `sqlgate agent allow-writes` lifts that", agent, text)
        self._record_and_announce(Event("read_only", agent, connection, facts), text, **facts)

    def history(self, agent: str) -> AgentHistory:
        if agent not in self._histories:
            self._histories.setdefault(agent, AgentHistory(self.store, agent))  # another login may have been quicker
        return self._histories[agent]

    def save(self) -> None:
        """Brings the store up to date with what is counted in memory."""
        if self.ledger.segment != self._segment:
            # Old segments can be pruned, so each holds what it takes to judge its statements again.
            self._record_policy()
            self._record_whole_catalog()
            for record_session in self._sessions.values():
                record_session()
            self._segment = self.ledger.segment
        self._record_catalog_change()  # if the ledger could not take it at the time
        self._follow_budget_resets()
        self.access.keep_seats()
        self.expected_changes.renew()
        self._settle_accounts()
        for agent, history in list(self._histories.items()):
            if history.tick():
                self.anomaly(agent, "it is reading or changing far more rows than it ever has")

    def refused(self, agent: str) -> None:
        breaker = self._rules(agent).breaker
        if self.history(agent).refused(breaker) and agent not in self.store.frozen():
            self.store.set_frozen(agent, True)
            event = Event(event="freeze", agent=agent, facts={"by": "breaker"})
            self._record_and_announce(event, "frozen by the breaker, after too many refusals")
            self.access.look_again()

    def refusal_delay(self, agent: str) -> float:
        return self._refusals[agent].delay()

    def shorten_refusal(self, record: Statement, details: Details) -> None:
        self._refusals[record.agent].shorten(record, details)

    def measures_by_scan(self) -> bool:
        return self.measurement_strategy.favours_scan()

    def settle_later(self, verdict: Verdict) -> None:
        self.unsettled.append(verdict)

    def anomaly(self, agent: str, text: str) -> None:
        """Announced and recorded, at most once in a while for each agent."""
        if time.monotonic() > self._quiet_until.get(agent, 0):
            self._quiet_until[agent] = time.monotonic() + _ANOMALY_SECONDS
            self._record_and_announce(Event(event="anomaly", agent=agent, facts={"what": text}), text)

    def announce(self, event: str, agent: str, text: str, **facts: Any) -> None:
        if hook := self.policy.policy.webhook:
            body = webhook.payload(self.policy.policy.console, event, agent, text, **facts)
            self._announcer.announce(hook.url, webhook.secret(hook, self.store), body)

    def _record_and_announce(self, event: Event, text: str, **facts: Any) -> None:
        record = f"{self.ledger.chain}:{self.ledger.append(event)}"
        self.announce(event.event, event.agent, text, record=record, **facts)

    def bridge(self, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """For a task that may ask the store, so that the worker goes on while it waits."""
        return bridged(work) if self.store.is_shared else work

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.ensure_future(work)
        self._tasks.add(task)  # the loop holds tasks only weakly
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # whoever still waits for it is told; the others are gone

    async def finish_tasks(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=2)

    def poll(self) -> None:
        """Takes up a changed policy file, revoked, expired or exposed credentials, freezes and budget resets."""
        is_stalled = self._checks_since and time.monotonic() > self._checks_since[0] + _BLIND_SECONDS
        if is_stalled or self._has_check_failed or self.catalog_doubt or not self.reader.connection.is_open:
            self._doubt_catalog()
        self._follow_policy_file()
        store_changed = self.store.changed()
        if store_changed:
            self.access.look_again()
            self._may_have_resets = True
            start(self._follow_budget_resets)  # no session needs to wait for that
        self.access.enforce(self.policy.policy.agents)
        self.next_poll = time.monotonic() + _POLL_SECONDS  # not before: if the store has failed, all must hear

    def _follow_policy_file(self) -> None:
        try:
            if changed := self._watcher.changed(self.catalog):
                self._adopt(changed)
            if changed or self.shadow:
                self._follow_shadow()
        except SqlgateError as error:
            log.error("the old policy stays in force: %s", error)
            self.ledger.append(Event(event="policy_rejected"), Details(content=str(error)))

    def _doubt_catalog(self) -> None:
        if (now := time.monotonic()) > max(self._catalog_checked, self.catalog_doubt) + _BLIND_SECONDS:
            self.catalog_doubt = now
            self.epoch += 1

    def _end_sessions_behind_pooler(self) -> None:
        self.access.end_all("terminating connection because the pooler no longer keeps sessions apart", "08006")

    def _follow_budget_resets(self) -> None:
        if not self._may_have_resets:
            return
        self._may_have_resets = False
        try:
            resets = self.store.budget_resets() - self._budget_resets
        except StoreError:
            self._may_have_resets = True
            return
        self._budget_resets |= resets
        for agent, quantity, _ in sorted(resets):
            for accounts in [each for (name, _), each in self._accounts.items() if name == agent]:
                accounts.end_leases()  # a slice in hand is no longer booked
            if self.shadow:
                self.shadow.reset_budget(agent, quantity)
            # The command's own record may be on another host, and does not say when this worker followed.
            self.ledger.append(Event(event="budget_reset", agent=agent, facts={"operation": quantity}))

    def on_each_segment(self, connection: str, record_session: Callable[[], None]) -> None:
        self._sessions[connection] = record_session

    def forget(self, connection: str) -> None:
        self._sessions.pop(connection, None)
        self.access.leave(connection)

    def on_reload(self, callback: Callable[[], None]) -> None:
        self._on_reload.append(callback)

    def _adopt(self, policy: LoadedPolicy) -> None:
        self.policy = policy
        self._outdate()
        self._agents.clear()
        for (agent, _), accounts in self._accounts.items():
            accounts.follow(self._rules(agent))
        self._record_policy()
        log.info("loaded policy %s", policy.digest[:12])
        for callback in self._on_reload:
            callback()

    def _follow_shadow(self) -> None:
        path = self.policy.policy.shadow_policy
        if self.shadow and path and self.shadow.policy.path == path.absolute():
            loaded = self.shadow.watcher.changed(self.catalog)
        else:
            self.shadow = None
            loaded = file.load(path, own_rules=True) if path else None
        if loaded:
            self.shadow = Shadow(loaded)
            self.ledger.append(
                Event(event="shadow_policy", facts={"policy": loaded.digest}), Details(content=loaded.text)
            )

    def _outdate(self) -> None:
        self.epoch += 1
        self._judges.clear()

    def _record_policy(self) -> None:
        event = Event(event="policy", facts={"policy": self.policy.digest})
        self.ledger.append_preamble(event, Details(content=self.policy.text))

    @property
    def cannot_check_catalog(self) -> bool:
        """Sessions then do not wait for the gate's next login, which a full pool holds up for seconds."""
        connection = self.reader.connection
        return connection.is_unreachable or (bool(self.catalog_doubt) and not connection.is_open)

    def catalog_check_is_due(self) -> bool:
        return time.monotonic() > self._next_catalog_check or not self.reader.connection.is_open

    def refresh_catalog(self) -> "asyncio.Task[Catalog]":
        return self.spawn(self.bridge(self._refresh_catalog()))

    async def _refresh_catalog(self) -> Catalog:
        started = time.monotonic()
        self._next_catalog_check = max(self._next_catalog_check, started + _POLL_SECONDS)
        self._checks_since.append(started)
        try:
            catalog = await self.reader.refresh()
        except Exception:
            self._has_check_failed = True
            raise
        finally:
            self._checks_since.remove(started)
        now = time.monotonic()
        self.epoch += bool(self.catalog_doubt)
        self._catalog_checked, self._has_check_failed, self.catalog_doubt = now, False, 0.0
        self._next_catalog_check = now + min(max((now - started) * _CATALOG_SHARE, 0.02), 0.5)
        if catalog is not self.catalog:
            with self._adopting_catalog:
                self._adopt_catalog(self.reader.catalog)
        return self.catalog

    def _adopt_catalog(self, catalog: Catalog) -> None:
        if catalog is self.catalog:
            return
        # The store is asked first, so that no statement is recorded between the change and its record.
        if digests(catalog) != digests(self.catalog):
            self.expected_changes.load()
        self.catalog = catalog
        self._outdate()
        self.measurement_strategy.follow(catalog)
        self._record_catalog_change()
        self._follow_policy_file()  # it may have been waiting for this catalog
        for event in self._misfits.new(self.policy.policy, catalog):
            self.ledger.append(event)

    def _catalog_facts(self) -> dict[str, Any]:
        catalog, database = self.catalog, self.reader.connection.identity
        return {"schema": catalog.schema_digest, "permissions": catalog.permission_digest, "database": database}

    def _record_whole_catalog(self) -> None:
        content, version = self._contents.whole(self.catalog)
        event = Event(event="schema", facts=self._catalog_facts(), v=version)
        self._recorded, self._recorded_in = self.catalog, self.ledger.append_preamble(event, Details(content=content))

    def _record_catalog_change(self) -> None:
        earlier, catalog = self._recorded, self.catalog
        if earlier is catalog:
            return
        if earlier.built_in is not catalog.built_in:
            content, version = self._contents.whole(catalog)
        elif digests(earlier) != digests(catalog) or is_large(catalog):  # later differences build on this one
            content, version = self._contents.after(earlier, self._recorded_in, catalog)
        else:
            return
        changes = differences(earlier, catalog)
        facts = self._catalog_facts() | {
            "drift": self.expected_changes.is_drift(earlier, catalog, changes),
            "changes": [difference.text for difference in changes[:200]],
        }
        self._recorded_in = self.ledger.append(Event(event="schema", facts=facts, v=version), Details(content=content))
        self._recorded = catalog
