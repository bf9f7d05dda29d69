"""Checks on every request, and headers on every response."""

import ipaddress
from collections.abc import Collection
from urllib.parse import parse_qsl, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LONGEST_FORM = 8192
_FOR_MACHINES = ("/metrics", "/healthz")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    def __init__(self, app: ASGIApp, hosts: Collection[str]) -> None:
        self._app, self._hosts = app, {host.lower() for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        headers, app = Headers(scope=scope), self._app
        host, origin = headers.get("host", ""), headers.get("origin")
        # The check is against DNS rebinding, which takes a browser, and a page cannot make one drop this header.
        is_scrape = scope["path"] in _FOR_MACHINES and "accept-language" not in headers
        if not (is_scrape or self._answers_to(host)):
            app = PlainTextResponse("Unknown host name: add it to `hosts` under [console].\n", 421)
        elif origin not in (None, f"http://{host}", f"https://{host}"):
            app = PlainTextResponse("The console takes no requests from other sites.\n", 403)
        await app(scope, receive, with_headers)

    def _answers_to(self, host: str) -> bool:
        """Another site can point its own name at the console, but cannot own an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or ipaddress.ip_address(name) is not None
        except ValueError:
            return False


async def read_form(request: Request) -> dict[str, str]:
    body = b""
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > _LONGEST_FORM:
                raise HTTPException(413, "The form is too large.")
    except ClientDisconnect:
        raise HTTPException(400, "The form was cut short.") from None
    return dict(parse_qsl(body.decode(errors="replace")))
