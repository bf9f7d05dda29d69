"""The undo page and its button."""

import re

import pytest
from support.console import HOSTILE, POLICY, Console, operator_actions
from support.undo import BILLS
from support.waiting import eventually

MASKED = """
[agents.masked]
tables = { "public.*" = ["select", "update", "delete"] }
masks = { "customers.ssn" = "redact" }
undo = { search = "1m" }
"""


@pytest.fixture(scope="module")
def gate(start_module_gate):
    return start_module_gate(POLICY + MASKED)


@pytest.fixture(scope="module")
def browser(gate):
    with Console(gate) as console:
        yield console.log_in("ann", console.key("ann"))


def preview(browser, **search):
    """Follows the link of the ledger's latest match."""
    client, home = browser
    ledger = home.url.join("ledger")
    link = eventually(lambda: re.search(r'href="(undo\?[^"]+)"', client.get(ledger, params=search).text))
    return client.get(home.url.join(link[1]))


def press(browser, page, **changed):
    form = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text))
    return browser[0].post(page.url.join("undo"), data=form | changed)


def test_the_button_undoes_what_the_preview_showed_and_is_undone_in_turn(gate, browser, module_shop):
    module_shop.run("UPDATE customers SET name = %s WHERE id = 1", [HOSTILE])
    gate.connect("masked").execute("DELETE FROM customers WHERE id = 1")
    page, count = preview(browser, agent="masked"), "SELECT count(*) FROM orders WHERE customer_id = 1"
    assert "&lt;script&gt;" in page.text and "<script>" not in page.text and "CANARY" not in page.text
    assert press(browser, page, csrf="other").status_code == 403
    assert "since the preview" in press(browser, page, previewed="").text
    assert module_shop.value(count) == 0
    assert "Put back 17 rows" in press(browser, page).text
    assert module_shop.value(count) == 4
    assert operator_actions(gate, "undo")[0]["operator"] == "ann"
    assert "Put back 17 rows" in press(browser, page).text  # a double click
    assert "undone already" in press(browser, page, shown="in another tab").text
    press(browser, preview(browser, agent="masked", events="1"))
    assert module_shop.value(count) == 0


def test_a_change_after_the_preview_needs_a_new_one(gate, browser, module_shop):
    bodies = "SELECT array_agg(left(body, 5) ORDER BY id) FROM tickets WHERE id <= 2"
    gate.connect("bot").execute("UPDATE tickets SET body = 'wrong' WHERE id <= 2")
    page = preview(browser, agent="bot")
    module_shop.run("UPDATE tickets SET body = 'later' WHERE id = 1")
    assert "since the preview" in press(browser, page).text
    assert module_shop.value(bodies) == ["later", "wrong"]
    page = preview(browser, agent="bot")
    assert "skipping 1 in conflict" in page.text
    press(browser, page)
    assert module_shop.value(bodies) == ["later", "Quest"]


def test_a_row_in_doubt_is_shown_and_there_is_no_button(gate, browser, module_shop):
    module_shop.run(BILLS)
    gate.connect("masked").execute("DELETE FROM bill WHERE id = 1")
    module_shop.run("DELETE FROM item WHERE id = 2")
    page = preview(browser, table="bill").text
    assert "total may be wrong" in page and "--allow-inexact" in page and 'name="previewed"' not in page


def test_an_unknown_record_is_explained_as_text(browser):
    client, home = browser
    page = client.get(home.url.join("undo"), params={"record": HOSTILE}).text
    assert "there is no record" in page and "<script>" not in page and 'name="previewed"' not in page
