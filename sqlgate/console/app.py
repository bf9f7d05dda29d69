"""The routes. `/metrics`, `/healthz` and the login are open; all else passes `_signed_in`."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from sqlgate.console import actions, health, undoing
from sqlgate.console.chart import OUTCOMES
from sqlgate.console.feed import Feed
from sqlgate.console.guards import Guard, read_form
from sqlgate.console.metrics import Gauges
from sqlgate.console.pages import PAGES, Visit
from sqlgate.console.rendering import templates
from sqlgate.console.sessions import Result, Session, Sessions, Throttle, new_secret, same
from sqlgate.console.site import Site
from sqlgate.errors import SqlgateError
from sqlgate.policy.units import parse_address
from sqlgate.store.store import Store

log = logging.getLogger(__name__)
Form = Mapping[str, str]

_SESSION_COOKIE, _LOGIN_COOKIE = "sqlgate_session", "sqlgate_login"
_ACTIONS = {"reviews": actions.decide, "agents": actions.change_access, "undo": undoing.commit}
_STALE_FORM = "This form is out of date, so nothing was done. Reload the page and try again."
_ENDED = "Your session had ended, so nothing was done. Log in, and do it again."


class Console:
    def __init__(self, site: Site) -> None:
        self._site, self._sessions, self._throttle = site, Sessions(), Throttle()
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(Gauges(site))
        self.feed = Feed(site.state_dir, self._registry)

    def app(self) -> ASGIApp:
        routes = [
            Route("/", lambda _: RedirectResponse("/login", 303)),
            Route("/metrics", self._metrics),
            Route("/healthz", self._healthz),
            Route("/style.css", _style),
            Route("/login", lambda request: self._login_page(request, request.query_params)),
            Route("/login", _with_form(self._log_in), methods=["POST"]),
            Route("/record/{record}", _to_transaction),
            Route("/request/{request}", _to_transaction),
            Route("/{place}/{page}", _with_form(self._signed_in), methods=["GET", "POST"]),
        ]
        settings = self._site.settings
        app = Starlette(routes=routes, exception_handlers={SqlgateError: _unavailable, OSError: _unavailable})
        linked = urlsplit(settings.link("")).hostname or "localhost"
        return Guard(app, ("localhost", linked, parse_address(settings.listen)[0], *settings.hosts))

    def _metrics(self, _: Request) -> Response:
        content = prometheus.generate_latest(self._registry)
        return Response(content, media_type="text/plain; version=0.0.4")

    def _healthz(self, _: Request) -> Response:
        problems = health.problems(self._site)
        return PlainTextResponse("\n".join(problems or ["ok"]) + "\n", 503 if problems else 200)

    def _login_page(self, request: Request, given: Form, problem: str = "", status: int = 200) -> Response:
        csrf = request.cookies.get(_LOGIN_COOKIE, "")
        csrf = csrf if csrf.isascii() and csrf.isprintable() and csrf else new_secret()
        problem = problem or (_ENDED if "ended" in given else "")
        response = _render("login", status, csrf=csrf, problem=problem, next=_own_page(given.get("next", "")))
        return _with_cookie(request, response, _LOGIN_COOKIE, csrf, "/login")

    def _log_in(self, request: Request, form: Form) -> Response:
        peer, now = request.client.host if request.client else "", time.time()
        if not same(form.get("csrf"), request.cookies.get(_LOGIN_COOKIE)):
            return self._login_page(request, form, _STALE_FORM, 403)
        if not self._throttle.attempt(peer, now):
            return self._login_page(request, form, "Too many failed logins. Wait a minute.", 429)
        with self._site.open_store() as store:
            operator = store.operators.current(form.get("name", "").strip(), now)
        if not (operator and operator.has_key(form.get("key", "").strip())):
            log.warning("a console login from %s failed", peer)  # the name may be a mistyped key
            return self._login_page(request, form, "The name or key is wrong, or the key has expired.", 403)
        self._throttle.succeeded(peer)
        log.info("%s logged in to the console from %s", operator.name, peer)
        session = self._sessions.begin(operator, now + self._site.settings.session)
        response = RedirectResponse(f"/{session.place}/{_own_page(form.get('next', ''))}", 303)
        return _with_cookie(request, response, _SESSION_COOKIE, session.cookie, f"/{session.place}/")

    def _signed_in(self, request: Request, form: Form) -> Response:
        now, page = time.time(), request.path_params["page"]
        session = self._sessions.find(request.path_params["place"], request.cookies.get(_SESSION_COOKIE), now)
        if session is None:
            return _to_login(request)
        with self._site.open_store() as store:
            if store.operators.current(session.operator.name, now) != session.operator:
                self._sessions.end(session)
                return _to_login(request)
            if request.method == "POST":
                return self._act(session, store, page, form)
            if page not in PAGES:
                raise HTTPException(404)
            values = PAGES[page](Visit(self._site, self.feed, store, request.query_params))
            pending = store.grants.requests(now)
        shared = {"session": session, "page": page, "pending": pending, "outcomes": OUTCOMES, "shown": new_secret()}
        return _render(page, 200, **shared, verified=self._site.verifier.latest, **values)

    def _act(self, session: Session, store: Store, page: str, form: Form) -> Response:
        if not same(form.get("csrf"), session.csrf):
            raise HTTPException(403, _STALE_FORM)
        if page == "logout":
            return self._log_out(session)
        if page not in _ACTIONS:
            raise HTTPException(404)

        def act() -> Result:
            try:
                return Result(_ACTIONS[page](self._site, store, session.operator.name, form), False, page)
            except SqlgateError as error:
                return Result(str(error), True, page)

        session.once(frozenset(form.items()) if "shown" in form else object(), act)
        # A page with no button, or the second half of a double click would land on whatever took this one's place.
        return RedirectResponse(f"/{session.place}/done", 303)

    def _log_out(self, session: Session) -> Response:
        self._sessions.end(session)
        response = RedirectResponse("/login", 303)
        response.delete_cookie(_SESSION_COOKIE, f"/{session.place}/")
        return response


def _own_page(address: str) -> str:
    """Where to go after the login. Anything but one of the console's pages means Live."""
    page, _, query = address.partition("?")
    return f"{page}?{urlencode(parse_qsl(query))}".removesuffix("?") if page in PAGES and page != "done" else "live"


def _to_transaction(request: Request) -> Response:
    """A link from outside cannot know a session's path, so it leads through the login."""
    return RedirectResponse("/login?" + urlencode({"next": f"transaction?{urlencode(request.path_params)}"}), 303)


def _to_login(request: Request) -> Response:
    page = request.path_params["page"]
    query = {"next": _own_page(f"{page}?{request.url.query}")}
    is_action = request.method == "POST" and page in _ACTIONS
    return RedirectResponse("/login?" + urlencode(query | {"ended": "1"} if is_action else query), 303)


def _with_form(handle: Callable[[Request, Form], Response]) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return await run_in_threadpool(handle, request, await read_form(request))

    return endpoint


def _with_cookie(request: Request, response: Response, name: str, value: str, path: str) -> Response:
    # Behind a proxy that ends TLS, only the origin shows that the browser uses it.
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(name, value, path=path, secure=secure, httponly=True, samesite="strict")
    return response


def _render(template: str, status: int, **values: Any) -> Response:
    return HTMLResponse(templates.get_template(f"{template}.html").render(values), status)


def _style(_: Request) -> Response:
    return Response(templates.get_template("style.css").render(), media_type="text/css")


def _unavailable(_: Request, error: Exception) -> Response:
    log.error("the console cannot answer: %r", str(error))
    return PlainTextResponse("The console cannot read the ledger or the store. Its log says why.\n", 503)
