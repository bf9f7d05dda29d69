"""Announces holds, freezes and anomalies, from a thread of its own so that traffic never waits."""

import hmac
import json
import logging
import queue
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from typing import Any, Final

from sqlgate.policy.conditions import Webhook
from sqlgate.policy.console import Console
from sqlgate.store.store import Store

log: Final = logging.getLogger(__name__)
RETRY_SECONDS: Final = (0.5, 2, 8, 30, 120)
_MAX_QUEUED: Final = 1000
_SLACK_ESCAPES: Final = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def secret(hook: Webhook | None, store: Store) -> bytes:
    return ((hook and hook.secret) or store.secret("webhook").hex()).encode()


def payload(console: Console | None, event: str, agent: str, text: str, **facts: Any) -> bytes:
    """The text can quote an agent, so it must not become a mention, a link or formatting."""
    shown = ": ".join(filter(None, ("sqlgate", agent, text))).translate(_SLACK_ESCAPES)
    if console:
        page = next((f"{kind}/{facts[kind]}" for kind in ("request", "record") if kind in facts), "login")
        facts["url"] = console.link(page)
        shown += f"\n{facts['url']}"
    return json.dumps({"text": shown, "mrkdwn": False, "event": event, "agent": agent, **facts}).encode()


def _post(url: str, secret: bytes, body: bytes) -> None:
    moment = str(int(time.time()))
    signature = hmac.new(secret, b"v0:%b:%b" % (moment.encode(), body), "sha256").hexdigest()
    headers = {
        "Content-Type": "application/json",
        "X-Sqlgate-Timestamp": moment,
        "X-Sqlgate-Signature": f"v0={signature}",
    }
    urllib.request.build_opener(_NoRedirects).open(urllib.request.Request(url, body, headers), timeout=5).close()


def deliver(url: str, secret: bytes, body: bytes, delays: Sequence[float] = RETRY_SECONDS) -> bool:
    for delay in (0, *delays):
        time.sleep(delay)
        try:
            _post(url, secret, body)
        except urllib.error.HTTPError as error:
            log.warning("the webhook answered %d", error.code)
            if error.code < 500 and error.code not in (408, 429):
                break
        except (OSError, HTTPException, ValueError) as error:
            log.warning("cannot reach the webhook: %s", type(error).__name__)  # its URL is a secret
        else:
            return True
    return False


class Announcer:
    def __init__(self) -> None:
        self._queue: queue.Queue[tuple[str, bytes, bytes]] = queue.Queue(_MAX_QUEUED)
        self._thread = threading.Thread(target=self._deliver, name="webhook", daemon=True)

    def announce(self, url: str, secret: bytes, body: bytes) -> None:
        if self._thread.ident is None:
            self._thread.start()
        try:
            self._queue.put_nowait((url, secret, body))
        except queue.Full:
            log.warning("the webhook is too far behind, so an announcement is dropped; the ledger has it")

    def _deliver(self) -> None:
        while True:
            deliver(*self._queue.get())
