"""The console and the report in headless Chromium, with hostile text wherever an agent can put it."""

import json
import os
import shutil
from urllib.parse import parse_qs, urlsplit

import psycopg
import pyotp
import pytest
from playwright.sync_api import expect, sync_playwright
from support.console import HOSTILE, HOSTILE_AGENT, POLICY, Console, hold, operator_actions, refusal
from support.waiting import eventually

from sqlgate.policy.file import without_agents
from sqlgate.store.model import Scratch
from sqlgate.store.store import Store
from sqlgate.trust import approvals, webhook

OPERATOR = "<i>ann</i>"
CAREFUL = """
[agents.careful]
tables = { scratch = ["select", "drop"] }
review = { risk = 0.1, totp = true }
"""
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        required = os.environ.get("SQLGATE_TEST_REQUIRE_CLIENTS") == "1"
        (pytest.fail if required else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def gate(browser, start_module_gate):
    return start_module_gate(POLICY + CAREFUL)


@pytest.fixture(scope="module")
def console(gate):
    with Console(gate) as running:
        yield running


@pytest.fixture
def blank_page(browser):
    with browser.new_context() as context:
        page, complaints = context.new_page(), []
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: complaints.append(message.text))
        yield page
    assert complaints == []


@pytest.fixture
def page(blank_page, console):
    blank_page.goto(console.url)
    log_in(blank_page, console)
    return blank_page


def log_in(page, console):
    page.get_by_label("Operator").fill(OPERATOR)
    page.get_by_label("Key").fill(console.key(OPERATOR))
    page.get_by_role("button", name="Log in").click()
    expect(page.locator("header")).to_contain_text(OPERATOR)


def visit(page, name):
    page.locator("nav").get_by_role("link", name=name).click()
    expect(page).to_have_title(f"{name} · sqlgate")


def click_twice(page, button, result):
    """The second click comes after the answer has loaded, which is when it does harm."""
    button.scroll_into_view_if_needed()
    box, style = button.bounding_box(), button.evaluate("one => ({...getComputedStyle(one)})")
    assert style["color"] != style["backgroundColor"]
    button.click()
    expect(page.get_by_role("status")).to_contain_text(result)
    assert page.locator("main button").count() == 0
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def assert_fits(page):
    """No part of the page needs scrolling sideways."""
    wide = "all => all.filter(one => one.scrollWidth > one.clientWidth).map(one => one.innerText)"
    assert page.locator("html, section").evaluate_all(wide) == []


def assert_inert(page):
    assert page.locator("img, script, iframe").count() == 0
    assert "\u202e" not in page.content()


def test_live_decisions_appear_by_themselves_as_text(page, gate):
    gate.connect(HOSTILE_AGENT).execute(f"SELECT '{HOSTILE}\u202e', %s::text FROM tickets LIMIT 1", [HOSTILE])
    row = page.locator("tr", has_text=HOSTILE_AGENT).first
    expect(row).to_contain_text(f"SELECT '{HOSTILE}\\u202e'")
    page.get_by_role("link", name="Pause").click()
    expect(page.get_by_role("link", name="Resume")).to_be_visible()
    expect(row).to_contain_text(f"$1 = '{HOSTILE}'")
    assert_inert(page)


def test_approving_and_rejecting(page, gate):
    bot = gate.connect("bot")
    bot.execute(f"SET sqlgate.reason = '{HOSTILE}'")
    wanted, unwanted = (f"DELETE FROM tickets WHERE id <= {n} AND body <> '{HOSTILE}'" for n in (10, 30))
    first, second = hold(bot, wanted), hold(bot, unwanted)
    visit(page, "Reviews")
    card = page.locator(f"[id='{first}']")
    expect(card.locator("pre").first).to_have_text(wanted)
    expect(card.locator("dl")).to_contain_text("delete 10 public.tickets")
    expect(card.locator("dl")).to_contain_text(HOSTILE)
    assert_inert(page)
    click_twice(page, card.get_by_role("button", name=f"Approve {first}"), f"{first} of bot is approved")
    visit(page, "Reviews")
    page.locator(f"[id='{second}']").get_by_role("button", name="Reject").click()
    expect(page.get_by_role("status")).to_contain_text("is rejected")
    assert_inert(page)

    assert "rejected" in str(refusal(bot, unwanted))
    assert bot.execute(wanted).rowcount == 10
    for action, request in (("review approve", first), ("review reject", second)):
        approvers = {facts["request"]: facts["approver"] for facts in operator_actions(gate, action)}
        assert approvers[request] == OPERATOR


def test_a_webhooks_link_on_a_phone_in_the_dark(blank_page, console, gate):
    page, bot, words = blank_page, gate.connect("bot"), "日本語\u3000می\u200cبینم 👩\u200d💻"
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    bot.execute("SELECT body AS read_first FROM tickets WHERE id = 41")
    sql = f"/* {'x' * 30_000} */ DELETE FROM tickets\r\nWHERE id BETWEEN 41 AND 50 AND body <> E'{words}'"
    request = hold(bot, sql)
    eventually(lambda: gate.ledger("--text", request))
    message = webhook.payload(without_agents(console.config).console, "hold", "bot", "held", request=request)
    page.goto(json.loads(message)["url"])
    log_in(page, console)
    for part in (f"[id='{request}']", "#statements"):
        shown = page.locator(f"{part} pre").first.text_content()
        assert shown.endswith(f"tickets\nWHERE id BETWEEN 41 AND 50 AND body <> E'{words}'") and len(shown) < 200
    assert page.locator("details pre").text_content() == sql.replace("\r", "")
    expect(page.locator("#reads")).to_contain_text("read_first")
    assert page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor") == "rgb(16, 21, 29)"
    assert_fits(page)

    page.context.clear_cookies()
    page.get_by_role("button", name=f"Approve {request}").click()
    expect(page.get_by_role("alert")).to_contain_text("nothing was done")
    log_in(page, console)
    for action, result in (("Approve", "is approved"), ("Withdraw the approval of", "is withdrawn")):
        visit(page, "Reviews")
        click_twice(page, page.get_by_role("button", name=f"{action} {request}"), result)
    assert hold(bot, sql) != request
    for name in ("Reviews", "Agents", "Ledger"):
        visit(page, name)
        assert_fits(page)


def test_a_critical_change_takes_a_totp_code(page, gate):
    with Store(Scratch(gate.state_dir)) as store:
        [secret] = parse_qs(urlsplit(approvals.enroll(store, gate.state_dir, OPERATOR)).query)["secret"]
    card = page.locator(f"[id='{hold(gate.connect('careful'), 'DROP TABLE scratch')}']")
    for code, answer in ((lambda: "wrong", "current TOTP code"), (pyotp.TOTP(secret).now, "is approved")):
        visit(page, "Reviews")
        card.get_by_label("TOTP code").fill(code())
        card.get_by_role("button", name="Approve").click()
        expect(page.get_by_role("status")).to_contain_text(answer)


def test_freezing_and_unfreezing(page, gate):
    def gets_in():
        try:
            return bool(gate.connect(HOSTILE_AGENT))
        except psycopg.OperationalError:
            return False

    visit(page, "Agents")
    card = page.locator("section", has_text=HOSTILE_AGENT)
    click_twice(page, card.get_by_role("button", name=f"Freeze {HOSTILE_AGENT}"), f"{HOSTILE_AGENT} is frozen.")
    eventually(lambda: not gets_in())
    assert_inert(page)
    visit(page, "Agents")
    card.get_by_role("button", name="Unfreeze").click()
    eventually(gets_in)
    for action in ("agent freeze", "agent unfreeze"):
        [facts] = operator_actions(gate, action)
        assert (facts["agent"], facts["operator"]) == (HOSTILE_AGENT, OPERATOR)


def test_undoing_from_a_transactions_page_on_a_phone(page, gate, module_shop):
    bodies = "SELECT array_agg(body ORDER BY id) FROM tickets WHERE id BETWEEN 61 AND 63"
    before = module_shop.value(bodies)
    gate.connect("bot").execute("UPDATE tickets SET body = 'oops' || %s WHERE id BETWEEN 61 AND 63", [HOSTILE])
    module_shop.run("UPDATE tickets SET body = 'later' WHERE id = 63")
    [record] = eventually(lambda: gate.ledger("--text", "oops", "--outcome", "committed"))
    page.set_viewport_size({"width": 360, "height": 740})
    visit(page, "Ledger")
    page.get_by_role("link", name=record["id"], exact=True).click()
    page.get_by_role("link", name="Undo…").click()
    expect(page.locator("section", has_text="In conflict").locator("pre")).to_contain_text(["id=63"])
    expect(page.locator("section", has_text="To put back").locator("pre")).to_contain_text(["id=61", "id=62"])
    assert_fits(page)
    assert_inert(page)

    button = page.get_by_role("button", name=f"Undo {record['id']}, skipping 1 in conflict")
    click_twice(page, button, "Put back 2 rows")
    assert module_shop.value(bodies) == [*before[:2], "later"]
    assert [facts["operator"] for facts in operator_actions(gate, "undo")] == [OPERATOR]


def test_searching(page, gate):
    bot = gate.connect("bot")
    bot.execute(f"SELECT 'needle{HOSTILE}'")
    refusal(bot, f"DROP TABLE tickets -- needle{HOSTILE}")
    eventually(lambda: len(gate.ledger("--text", "needle")) == 2)
    visit(page, "Ledger")
    page.get_by_label("Text in SQL").fill(f"needle{HOSTILE}")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("pre")).to_have_count(2)
    page.get_by_label("Outcome").select_option("denied")
    page.get_by_label("From (UTC)").fill("2020-01-01T00:00")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("pre")).to_have_text([f"DROP TABLE tickets -- needle{HOSTILE}"])
    expect(page.get_by_label("Text in SQL")).to_have_value(f"needle{HOSTILE}")
    assert_inert(page)


def test_the_report_stands_alone(blank_page, start_gate, tmp_path):
    gate, page = start_gate(POLICY), blank_page
    bot = gate.connect("bot")
    bot.execute(f"SET sqlgate.reason = '{HOSTILE}'")
    bot.execute("SELECT * FROM tickets WHERE id <= 7")
    with bot.transaction():
        bot.execute("DELETE FROM tickets WHERE id <= 2")
        bot.execute("DELETE FROM tickets WHERE id <= 4 AND body <> %s", [HOSTILE])
    hold(bot, "DELETE FROM tickets WHERE id <= 24")
    refusal(gate.connect(HOSTILE_AGENT), f"SELECT '{HOSTILE}\u202e' FROM secrets")
    gate.stop()
    gate.output("replay", "--html", output := tmp_path / "report.html", "--since", "1h")

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(output.as_uri())
    assert requests == [output.as_uri()]
    assert_inert(page)
    expect(page.locator(".notice")).to_contain_text("The ledger verifies")
    cells = page.locator("#tables tr", has_text="public.tickets").locator("td").all_inner_texts()
    assert (cells[1], cells[4], cells[5]) == ("7", "4", "20")
    expect(page.locator("#budgets tr", has_text="delete").locator(".number")).to_have_text(["4", "100 / 1h"])
    expect(page.locator("#agents")).to_contain_text(HOSTILE_AGENT)
    expect(page.locator(".chart rect.denied")).to_be_visible()
    expect(page.locator("pre", has_text="secrets")).to_contain_text(HOSTILE)
