"""Logged-in operators. Sessions live in memory, so a restart ends them."""

import hmac
import secrets
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from threading import Lock
from typing import NamedTuple

from sqlgate.store.operators import Operator

MAX_FAILURES = 10
THROTTLE_SECONDS = 60
_MAX_SESSIONS = 1000
_MAX_PEERS = 10_000
_REMEMBERED_FORMS = 20


def new_secret() -> str:
    return secrets.token_urlsafe(24)


def same(given: str | None, expected: str | None) -> bool:
    return bool(given and expected and hmac.compare_digest(given.encode(), expected.encode()))


class Result(NamedTuple):
    text: str
    has_failed: bool
    page: str
    """Where the action was asked for."""


@dataclass
class Session:
    """Its pages and its cookie lie under a random path.

    Browsers send a host's cookies to all of its ports, and an agent may well run a server on another.
    """

    operator: Operator
    expires: float
    place: str = field(default_factory=lambda: secrets.token_hex(12))
    cookie: str = field(default_factory=new_secret, repr=False)
    csrf: str = field(default_factory=new_secret, repr=False)
    result: Result | None = None
    """Of its latest action."""
    _results: dict[Hashable, "Future[Result]"] = field(default_factory=dict, repr=False)

    def once(self, form: Hashable, act: Callable[[], Result]) -> None:
        """A form that is sent again, as by a double click, gets the first one's result."""
        own = Future[Result]()
        if (first := self._results.setdefault(form, own)) is own:
            for old in list(self._results)[:-_REMEMBERED_FORMS]:
                self._results.pop(old, None)
            try:
                own.set_result(act())
            except Exception as error:
                own.set_exception(error)
        self.result = first.result()


class Sessions:
    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._lock = Lock()

    def begin(self, operator: Operator, expires: float) -> Session:
        session = Session(operator, expires)
        with self._lock:
            if len(self._sessions) >= _MAX_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
            self._sessions[session.place] = session
        return session

    def find(self, place: str, cookie: str | None, now: float) -> Session | None:
        session = self._sessions.get(place)
        return session if session and same(cookie, session.cookie) and now < session.expires else None

    def end(self, session: Session) -> None:
        with self._lock:
            self._sessions.pop(session.place, None)


class Throttle:
    """Login attempts by address. Each counts before it is checked, so that parallel ones gain nothing."""

    def __init__(self) -> None:
        self._attempts: dict[str, list[float]] = {}
        self._lock = Lock()

    def attempt(self, peer: str, now: float) -> bool:
        with self._lock:
            recent = [at for at in self._attempts.pop(peer, []) if at > now - THROTTLE_SECONDS]
            allowed = len(recent) < MAX_FAILURES
            if len(self._attempts) >= _MAX_PEERS:
                del self._attempts[next(iter(self._attempts))]
            self._attempts[peer] = [*recent, now] if allowed else recent
        return allowed

    def succeeded(self, peer: str) -> None:
        with self._lock:
            del self._attempts.get(peer, [])[-1:]
