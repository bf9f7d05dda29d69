"""Who gets in, and which requests are turned away."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest
from support.console import POLICY, Console, csrf, hold
from support.waiting import eventually

from sqlgate.console.sessions import MAX_FAILURES, THROTTLE_SECONDS, Sessions, Throttle
from sqlgate.store.operators import Operator


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate(POLICY)


@pytest.fixture(scope="module")
def console(gate):
    with Console(gate, 'hosts = ["gate.example"]') as running:
        yield running


def test_every_page_and_action_needs_the_cookie(console, gate):
    _, page = console.log_in("ann", console.key("ann"))
    stranger = console.client()
    for name in ("live", "reviews", "agents", "ledger", "undo", "transaction", "done"):
        assert stranger.get(page.url.join(name)).url.path == "/login"
    form = {"csrf": csrf(page), "agent": "bot", "action": "freeze"}
    answer = stranger.post(page.url.join("agents"), data=form)
    assert (answer.url.path, "nothing was done" in answer.text) == ("/login", True)
    assert console.metric("sqlgate_agent_frozen", agent="bot") == 0


def test_no_other_credential_opens_it(console, gate):
    password, key = urlsplit(gate.url("bot")).password, console.key("ann")
    console.key("bea")
    for name, offered in (("bot", password), ("ann", password), ("bea", key), ("ann", "")):
        assert console.log_in(name, offered)[1].status_code == 403
    assert console.log_in("ann", key)[1].url.path.endswith("/live")
    assert key not in console.log
    assert not any(key.encode() in path.read_bytes() for path in gate.state_dir.rglob("*") if path.is_file())


def test_an_expired_key_opens_nothing(console, gate):
    key = gate.output("console", "login", "brief", "--ttl", "1ms").strip()
    assert console.log_in("brief", key)[1].status_code == 403


@pytest.mark.parametrize("command", ["revoke", "login"])
def test_revoking_or_replacing_a_key_ends_its_sessions(console, gate, command):
    client, page = console.log_in("cy", console.key("cy"))
    assert client.get(page.url).url == page.url
    gate.output("console", command, "cy")
    assert client.get(page.url).url.path == "/login"
    assert ('"cy"' in gate.output("console", "list", "--json")) == (command == "login")


def test_a_copied_cookie_dies_with_the_logout(console):
    client, page = console.log_in("ann", console.key("ann"))
    copied = {"Cookie": f"sqlgate_session={client.cookies['sqlgate_session']}"}
    assert console.client().get(page.url, headers=copied).url == page.url
    client.post(page.url.join("logout"), data={"csrf": csrf(page)})
    assert console.client().get(page.url, headers=copied).url.path == "/login"


def test_an_action_needs_this_sessions_token_and_this_origin(console, gate):
    request = hold(gate.connect("bot"), "DELETE FROM tickets WHERE id <= 10")
    key = console.key("ann")
    (client, page), (_, other) = console.log_in("ann", key), console.log_in("ann", key)
    reviews, form = page.url.join("reviews"), {"request": request, "action": "approve"}
    for token in ("", "é", csrf(other)):
        assert client.post(reviews, data=form | {"csrf": token}).status_code == 403
    form["csrf"] = csrf(page)
    for origin in ("null", "http://127.0.0.1", "https://other.example"):
        assert client.post(reviews, data=form, headers={"Origin": origin}).status_code == 403
    client.get(reviews, params=form)
    assert console.metric("sqlgate_holds", decision="pending") == 1
    for _ in range(2):  # as a double click sends it
        assert "is approved" in client.post(reviews, data=form | {"shown": "once"}).text
    assert "is not pending" in client.post(reviews, data=form).text


def test_a_login_needs_its_token_too(console):
    form = {"name": "ann", "key": console.key("ann")}
    assert console.client().post("/login", data=form).status_code == 403


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("GATE.example", 200),
        ("other.example", 421),
        ("127.0.0.1.other.example", 421),
        ("[", 421),
    ],
)
def test_the_host_header(console, host, status):
    assert console.client().get("/login", headers={"Host": host}).status_code == status


@pytest.mark.parametrize("path", ["/metrics", "/healthz"])
def test_a_scraper_may_use_any_name_and_a_browser_may_not(console, path):
    named = {"Host": "sqlgate.monitoring.svc:6544"}
    assert console.client().get(path, headers=named).status_code == 200
    assert console.client().get(path, headers=named | {"Accept-Language": "en"}).status_code == 421


def test_a_login_leads_only_to_the_consoles_own_pages(console):
    client, key = console.client(), console.key("ann")
    for asked, page in (("//127.0.0.1:1/", "live"), ("../login", "live"), ("ledger?text=a\r\nb", "ledger")):
        form = {"name": "ann", "key": key, "csrf": csrf(client.get("/login")), "next": asked}
        landed = client.post("/login", data=form).url
        assert (landed.port, landed.path.rpartition("/")[2]) == (console.port, page)


def test_headers_and_cookies(console):
    _, page = console.log_in("ann", console.key("ann"))
    cookie = page.history[0].headers["set-cookie"]
    assert {"HttpOnly", "SameSite=strict", f"Path={page.url.join('.').path}"} <= set(cookie.split("; "))
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]


def test_bad_input_gets_a_message(console):
    client, page = console.log_in("ann", console.key("ann"))
    form = {"csrf": csrf(page), "action": "freeze"}
    assert client.post("/login", content=b"x" * 100_000).status_code == 413
    assert client.post("/login", content=b"\xff=%ff&\0").status_code == 403
    assert client.get(page.url.join("nothing")).status_code == 404
    assert "expected a time" in client.get(page.url.join("ledger"), params={"since": "noon"}).text
    for page_name, query, message in (
        ("ledger", {"cursor": "9" * 30}, "search again"),
        ("ledger", {"operation": "delte"}, "did you mean"),
        ("ledger", {"agent": "bott"}, "did you mean"),
        ("transaction", {"record": "gate-0:999999", "from": "²"}, "has no record"),
        ("transaction", {"request": "../x"}, "there is no request"),
    ):
        assert message in client.get(page.url.join(page_name), params=query).text
    assert "did you mean" in client.post(page.url.join("agents"), data=form | {"agent": "bott"}).text
    assert "approve or reject" in client.post(page.url.join("reviews"), data=form).text


def test_a_broken_policy_file_blocks_no_freeze(console):
    client, page = console.log_in("ann", console.key("ann"))
    good, form = console.config.read_text(), {"csrf": csrf(page), "agent": "bot"}
    console.config.write_text("[agents")
    assert "bot is frozen" in client.post(page.url.join("agents"), data=form | {"action": "freeze"}).text
    console.config.write_text(good + "\n[agents.newcomer]")
    client.post(page.url.join("agents"), data=form | {"action": "unfreeze"})
    assert "newcomer" in client.get(page.url.join("agents")).text


def test_a_freeze_is_announced(gate):
    heard = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with (
        HTTPServer(("127.0.0.1", 0), Hook) as hook,
        Console(gate, f'[webhook]\nurl = "http://127.0.0.1:{hook.server_port}/"') as console,
    ):
        threading.Thread(target=hook.handle_request, daemon=True).start()
        client, page = console.log_in("ann", console.key("ann"))
        for action in ("freeze", "unfreeze"):
            client.post(page.url.join("agents"), data={"csrf": csrf(page), "agent": "bot", "action": action})
        assert eventually(lambda: heard)[0]["text"] == f"sqlgate: bot: frozen by ann\n{console.url}/login"


def test_https_and_throttling(gate, authority):
    settings = f'cert = "{authority.server.cert}"\nkey = "{authority.server.key}"'
    with Console(gate, settings, verify=ssl.create_default_context(cafile=authority.root)) as console:
        key = console.key("ann")
        client, page = console.log_in("ann", key)
        assert "Secure" in page.history[0].headers["set-cookie"]
        statuses = [console.log_in("ann", "wrong")[1].status_code for _ in range(MAX_FAILURES + 1)]
        assert statuses == [403] * MAX_FAILURES + [429]
        assert console.log_in("ann", key)[1].status_code == 429
        assert client.get(page.url).url == page.url


def test_the_throttle_is_by_address_and_passes():
    throttle = Throttle()
    assert [throttle.attempt("a", 0) for _ in range(MAX_FAILURES + 1)].count(True) == MAX_FAILURES
    assert throttle.attempt("b", 0)
    assert throttle.attempt("a", THROTTLE_SECONDS)


def test_a_session_expires():
    sessions = Sessions()
    session = sessions.begin(Operator("ann", "", 0, 1000), expires=10)
    assert sessions.find(session.place, session.cookie, 9) is session
    assert sessions.find(session.place, session.cookie, 10) is None


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("", "the console is off"),
        ('[console]\nlisten = "0.0.0.0:{port}"', "reaches beyond this machine"),
        ('[console]\nlisten = "127.0.0.1:{port}"', "cannot listen on"),
        ('[console]\nlisten = "127.0.0.1:{port}"\ncert = "c.pem"', "both cert and key"),
        ('[console]\nlisten = "127.0.0.1:{port}"\ncert = "c.pem"\nkey = "k.pem"', "cannot load"),
    ],
)
def test_it_refuses_to_start(console, gate, tmp_path, section, message):
    (config := tmp_path / "sqlgate.toml").write_text(section.format(port=console.port))
    result = gate.cli("console", "serve", "--config", config)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
