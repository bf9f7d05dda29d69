"""Live, the search, a transaction's page and the report, on the traffic of a real gate."""

import html
import re

import pytest
from support.console import POLICY, Console, refusal
from support.waiting import eventually

MASKED = """
[agents.clerk]
tables = { "public.*" = ["select", "insert", "update", "delete"] }
masks = { "customers.ssn" = "redact" }
functions = ["purge"]
thresholds = { delete = 5 }
undo = { search = "1m" }
"""


@pytest.fixture(scope="module")
def gate(start_module_gate, module_shop):
    module_shop.run("CREATE FUNCTION purge() RETURNS void LANGUAGE sql AS 'DELETE FROM tickets WHERE id <= 3'")
    return start_module_gate(POLICY + MASKED)


@pytest.fixture(scope="module")
def console(gate):
    with Console(gate) as running:
        yield running


@pytest.fixture(scope="module")
def visit(console):
    client, home = console.log_in("ann", console.key("ann"))
    return lambda address: client.get(home.url.join(html.unescape(address))).text


def section(page, name):
    return html.unescape(page.partition(f'<section id="{name}">')[2].partition("</section>")[0])


def test_no_amount_of_reading_pushes_a_refusal_out_of_live(gate, visit):
    bot = gate.connect("bot")
    refusal(bot, f"/* {'x' * 5000} */ DROP TABLE tickets")
    for number in range(250):
        bot.execute(f"SELECT {number} AS flood")
    eventually(lambda: "SELECT 249 AS flood" in visit("live"))
    page = visit("live")
    assert "DROP TABLE tickets" in section(page, "refused")
    denied = visit(re.search(r'href="(live\?outcome=denied)"', page)[1])
    assert ("DROP TABLE tickets" in denied, "flood" in denied) == (True, False)


@pytest.mark.parametrize("order", ["", "&since=2020-01-01T00:00"])
def test_paging_lists_each_match_once_although_times_are_equal_and_the_ledger_grows(gate, visit, order):
    bot, word = gate.connect("bot"), f"paged{len(order)}x"
    with bot.transaction():
        bot.cursor().executemany("INSERT INTO scratch VALUES (%s, %s)", [(n, f"{word}{n}") for n in range(230)])
        bot.execute(f"SELECT '{word}'")
    eventually(lambda: len(gate.ledger("--text", word, "--outcome", "committed")) == 230)
    pages = [visit(f"ledger?text={word}&agent=bot&operation=insert{order}")]
    while link := re.search(r'rel="next" href="([^"]+)"', pages[-1]):
        bot.execute("SELECT 1")
        pages.append(visit(link[1]))
    found = [int(number) for page in pages for number in re.findall(rf"{word}(\d+)", page)]
    assert (len(pages), found) == (3, sorted(range(230), reverse=not order))


def test_a_transactions_page_has_its_statements_masked_rows_and_earlier_reads(gate, visit):
    clerk = gate.connect("clerk")
    clerk.execute("SELECT body AS seen_before FROM tickets WHERE id = 9")
    with clerk.transaction():
        clerk.execute("UPDATE customers SET name = %s WHERE id = 1", ["two\r\nlines"])
        clerk.execute("DELETE FROM customers WHERE id = 2 AND false")
        clerk.execute("INSERT INTO scratch VALUES (999, 'on the page')")
    clerk.execute("SELECT body AS seen_after FROM tickets WHERE id = 9")
    [row] = eventually(lambda: gate.ledger("--text", "on the page", "--outcome", "committed"))
    page = visit(f"transaction?record={row['id']}")
    assert re.findall(r"<pre>(\w+)", section(page, "statements")) == ["BEGIN", "UPDATE", "DELETE", "INSERT", "COMMIT"]
    assert '-> "two\nlines"' in section(page, "rows") and "id=999" in section(page, "rows")
    assert ("seen_before" in section(page, "reads"), "seen_after" in page) == (True, False)

    clerk.execute("INSERT INTO customers (id, name, email, ssn) VALUES (9999, 'n', 'e', 'CANARY-' || 'SSN')")
    [row] = eventually(lambda: gate.ledger("--text", "9999", "--agent", "clerk", "--outcome", "committed"))
    rows = section(visit(f"transaction?record={row['id']}&whole=1"), "rows")
    assert ("ssn=[REDACTED]" in rows, "CANARY" in rows) == (True, False)


def test_the_report_has_a_functions_deletes_each_refusal_once_and_the_changes_round_them(gate, visit, tmp_path):
    clerk = gate.connect("clerk")
    clerk.execute("SELECT purge()")
    for sql in ("BEGIN", "DELETE FROM tickets WHERE id IN (11, 12, 13)", "SELECT 1"):
        clerk.execute(sql)
    refusal(clerk, "DELETE FROM tickets WHERE id IN (14, 15, 16)")
    clerk.execute("ROLLBACK")
    eventually(lambda: gate.ledger("--agent", "clerk", "--text", "ROLLBACK"))
    gate.output("replay", "--html", output := tmp_path / "report.html", "--agent", "clerk")
    page = output.read_text()
    assert "SELECT purge()" in section(page, "changes")
    assert 'Refusals <span class="badge">1<' in page
    assert re.findall(r'data-label="[^"]+">(\d+)', section(page, "rules")) == ["1"]
    assert {"policy", "schema"} <= set(re.findall(r'class="badge">(\w+)', section(page, "events")))
    deletes = visit("ledger?agent=clerk&operation=delete&table=tickets&outcome=committed")
    assert re.findall(r"<pre>(.*?)</pre>", deletes) == ["SELECT purge()"]


def test_a_forged_record_is_marked_and_a_damaged_line_hides_no_other(start_gate):
    gate = start_gate(POLICY)
    bot = gate.connect("bot")
    refusal(bot, "DROP TABLE tickets")
    [segment] = (gate.state_dir / "ledger").glob("gate-0.*")
    eventually(lambda: b'"checkpoint"' in segment.read_bytes().partition(b"DROP TABLE")[2])
    with Console(gate) as console:
        client, home = console.log_in("ann", console.key("ann"))
        eventually(lambda: console.metric("sqlgate_ledger_verified") == 1)
        with segment.open("r+b") as file:
            file.seek(segment.read_bytes().index(b'"outcome":"denied"'))
            file.write(b'"outcome":"failed"')
        assert ">unproven<" in client.get(home.url.join("ledger?outcome=failed")).text
        eventually(lambda: "does not verify" in client.get("/healthz").text)
        with segment.open("ab") as file:
            file.write(b"damaged\n")
        bot.execute("SELECT 'after the damage'")
        eventually(lambda: "after the damage" in client.get(home.url).text)
        assert all(words in client.get(home.url).text for words in ("DROP TABLE", "The ledger does not verify"))
        assert (client.get("/healthz").status_code, console.metric("sqlgate_ledger_verified")) == (503, 0)
