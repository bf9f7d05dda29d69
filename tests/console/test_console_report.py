"""The incident report's numbers, on synthetic ledgers."""

import time
import tracemalloc
from contextlib import closing

import pytest

from sqlgate.console.chart import MAX_BARS, Activity
from sqlgate.console.report import write_report
from sqlgate.console.summary import MAX_LISTED, Summary
from sqlgate.errors import SqlgateError
from sqlgate.ledger import writer
from sqlgate.ledger.history import Filter, history
from sqlgate.ledger.records import Details, End, Event, Statement, Verdict
from sqlgate.ledger.verify import verify
from sqlgate.policy.names import TableSearch

ORDERS = ("public.orders",)


def opened(state):
    return closing(writer.Ledger(state, "gate-0"))


def statement(outcome, **fields):
    return Statement("bot", "c1", "digest", "SELECT $1", "allowed", ORDERS, outcome=outcome, **fields)


def delete(ledger, transaction, rows, outcome="committed"):
    for _ in range(3):
        ledger.append(statement("pending", transaction=transaction))
    delta = {"public.orders": {"delete": rows}}
    ledger.append(Verdict("bot", "c1", transaction, "digest", True, "allowed", delta, "", "", "", ""))
    ledger.append(End("c1", transaction, outcome))


def report(state, **wanted):
    write_report(output := state / "report.html", state, Filter(**wanted), verify(state))
    assert output.stat().st_mode & 0o777 == 0o600
    return output.read_text()


def test_a_delta_counts_once_and_the_peak_is_per_window(tmp_path, monkeypatch):
    now = time.time_ns()
    monkeypatch.setattr(writer, "time_ns", lambda: now)
    with opened(tmp_path) as ledger:
        policy = '[agents.bot.budgets]\ndelete = 50\nwindow = "10m"'
        ledger.append(Event("policy", facts={"policy": "digest"}), Details(content=policy))
        for transaction, (minutes, rows) in enumerate([(1, 10), (11, 20), (5, 15), (11, 30)], 1):
            now += minutes * 60 * 10**9
            delete(ledger, transaction, rows)
        delete(ledger, 5, 1000, "rolled_back")
    summary = Summary(tmp_path)
    for row in history(tmp_path, Filter()):
        summary.add(row)
    assert summary.tables == {"public.orders": {"delete": 75}}
    peak = summary.budgets.peaks["bot", "delete"]
    assert (peak.spent, peak.limit, peak.window) == (35, 50, 600)
    assert "50 / 10m" in report(tmp_path, since=now // 1000)  # the policy was loaded before that


def test_a_changed_ledger_is_reported_under_a_warning(tmp_path):
    with opened(tmp_path) as ledger:
        for word in ("first", "second"):
            ledger.append(statement("denied"), Details(f"SELECT '{word}'"))
    assert "The ledger verifies" in report(tmp_path)
    [details] = (tmp_path / "details").iterdir()
    details.write_text(details.read_text().replace("second", "faked!"))
    text = report(tmp_path)
    assert ("does not verify" in text, "The ledger verifies" in text) == (True, False)
    assert ("&#39;first&#39;" in text, "faked!" in text) == (True, False)


def test_an_empty_period_and_a_bad_path(tmp_path):
    with opened(tmp_path) as ledger:
        ledger.append(statement("read"))
    empty = report(tmp_path, table=TableSearch("order"))
    assert ("No statement matches" in empty, "notice good" in empty) == (True, False)
    with pytest.raises(SqlgateError, match="did you mean 'bot'"):
        report(tmp_path, agent="bott")
    with pytest.raises(SqlgateError, match="a folder that exists"):
        write_report(tmp_path / "missing" / "report.html", tmp_path, Filter(), [])


def test_memory_does_not_grow_with_the_ledger(tmp_path):
    with opened(tmp_path) as ledger:
        for number in range(2000):
            ledger.append(statement("denied"), Details(f"SELECT {number} -- " + "x" * 10_000))
    report(tmp_path, until=1)  # compiles the templates
    verification = verify(tmp_path)
    tracemalloc.start()
    write_report(output := tmp_path / "report.html", tmp_path, Filter(), verification)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 << 20
    text = output.read_text()
    assert text.count("<pre>") == MAX_LISTED
    assert all(words in text for words in ("SELECT 0 ", "SELECT 1999 ", "Only the first and last 100"))


@pytest.mark.parametrize("step", [0.1, 7, 1000, 400_000])
def test_the_chart_keeps_every_statement_in_few_bars(step):
    activity = Activity()
    for number in range(1000):
        activity.add(1.7e9 + number * step, "read")
    bars = activity.bars()
    assert len(bars) <= MAX_BARS
    assert sum(bar.counts.get("read", 0) for bar in bars) == 1000
    assert bars[0].start <= 1.7e9 < bars[1].start
