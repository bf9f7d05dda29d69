"""Who may be connected: credentials, their expiry and revocation, and freezes. And which credentials may not write."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from sqlgate.policy.model import Agent
from sqlgate.store.model import Credential, StoreError
from sqlgate.store.store import Store
from sqlgate.store.waiting import Mutex, start
from sqlgate.trust.injection import CredentialExposure
from sqlgate.wire.greeting import LoginFailed

_SEAT_SECONDS = 9.0
_SPARE_SLOTS = 10
_INVALID = "the credential has expired or was revoked"


class Holder(NamedTuple):
    credential: Credential
    terms: object  # the agent's `terms_of_login` at the time
    end: Callable[[str, str], None]  # takes a reason and a SQLSTATE


class Access:
    def __init__(self, store: Store, on_exposed: Callable[[Credential, str], None]) -> None:
        self._store, self._on_exposed = store, on_exposed
        self._exposures = WeakValueDictionary[str, CredentialExposure]()
        """By credential, for as long as a session has it."""
        self._holders: dict[str, Holder] = {}
        self._seats: dict[str, str] = {}
        self._seats_renewed = 0.0
        self._agents: Mapping[str, Agent] = {}
        self._next_expiry = 0.0
        self._unchecked: set[str] = set()
        """The connections whose standing in the store may have changed."""
        self._checking = Mutex()

    def admit(self, connection: str, holder: Holder) -> None:
        self._holders[connection] = holder
        self._next_expiry = 0.0

    def confirm(self, connection: str) -> None:
        self._check({connection}, time.time())

    def exposure(self, connection: str) -> CredentialExposure:
        credential = self._holders[connection].credential
        return self._exposures.setdefault(credential.id, CredentialExposure(self._store, credential, self._on_exposed))

    def look_again(self) -> None:
        self._unchecked = set(self._holders)

    def end_all(self, reason: str, sqlstate: str) -> None:
        for holder in list(self._holders.values()):
            holder.end(reason, sqlstate)

    def keep_room_for_others(self, agent: str, slots: int) -> None:
        """For an agent with no limit of its own: it may take most of the server's slots, but not all."""
        seats = slots - min(_SPARE_SLOTS, slots // 4)
        if len(self._holders) >= seats and len(self._held_by(agent)) >= seats:
            raise _too_many(agent, seats)

    def _held_by(self, agent: str) -> set[str]:
        return {name for name, holder in self._holders.items() if holder.credential.agent == agent}

    def take_seat(self, connection: str, agent: str, seats: int) -> None:
        """Connections are counted in the store, so that the limit holds over all workers and gates."""
        topic, now = f"connections {agent}", time.time()
        with self._store.exclusively(topic):
            if len(self._store.expiring_keys.notes(topic, now) | self._held_by(agent)) >= seats:
                raise _too_many(agent, seats)
            self._store.expiring_keys.post(topic, connection, now, _SEAT_SECONDS)
        self._seats[connection] = topic

    def keep_seats(self) -> None:
        now = time.time()
        if self._seats and abs(now - self._seats_renewed) > _SEAT_SECONDS / 3:
            for topic in set(self._seats.values()):
                with self._store.exclusively(topic):
                    if seated := [c for c, its_topic in self._seats.items() if its_topic == topic]:
                        self._store.expiring_keys.post_all(topic, seated, now, _SEAT_SECONDS)
            self._seats_renewed = now

    def leave(self, connection: str) -> None:
        self._holders.pop(connection, None)
        self._unchecked.discard(connection)
        if topic := self._seats.pop(connection, None):
            start(partial(self._free_seat, connection, topic))

    def _free_seat(self, connection: str, topic: str) -> None:
        with contextlib.suppress(StoreError), self._store.exclusively(topic):  # or else it will expire
            self._store.expiring_keys.remove(topic, connection)

    def enforce(self, agents: Mapping[str, Agent]) -> None:
        """Ends the connections that may no longer be open. Cheap while nothing has changed."""
        now = time.time()
        if self._unchecked:  # and stays so if the store fails, so that all are tried again and fail too
            with self._checking:
                if unchecked := self._unchecked:
                    self._check(unchecked, now)
                    unchecked.clear()  # not a newer set, for a change that came during the check
        if agents is self._agents and now < self._next_expiry:
            return
        for credential, terms, end in list(self._holders.values()):
            if credential.agent not in agents:
                end(f'agent "{credential.agent}" is no longer in the policy', "28000")
            elif not credential.valid_at(now):
                end(_INVALID, "28000")
            elif terms != agents[credential.agent].terms_of_login:
                end("the policy has changed how this agent's sessions start: connect again", "57P01")
        self._agents = agents
        self._next_expiry = min((c.expires for c, *_ in self._holders.values() if c.expires), default=math.inf)

    def _check(self, connections: set[str], now: float) -> None:
        holders = [self._holders[name] for name in connections]
        frozen, current = self._store.frozen(), self._store.credentials_by_id({held.id for held, *_ in holders})
        valid = {credential.id: credential for credential in current if credential.valid_at(now)}
        for credential, _, end in holders:
            if credential.agent in frozen:
                end(f'agent "{credential.agent}" is frozen', "28000")
            elif credential.id not in valid:
                end(_INVALID, "28000")
            elif exposure := self._exposures.get(credential.id):
                exposure.follow(valid[credential.id])


def _too_many(agent: str, seats: int) -> LoginFailed:
    return LoginFailed("53300", f'too many connections for agent "{agent}": the limit is {seats}')
