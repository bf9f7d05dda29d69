"""A record or a recent window is found without reading the rest, and is what reading it all would give."""

import asyncio
import itertools
import random

import pytest
from click.testing import CliRunner
from support.ledger_samples import opened, statement, verdict

from sqlgate.cli.main import main
from sqlgate.ledger import writer
from sqlgate.ledger.history import Filter, history, tail
from sqlgate.ledger.layout import Layout, compressed
from sqlgate.ledger.records import Details, End, Event
from sqlgate.ledger.rows import timestamp

START = 1_800_000_000_000_000


def conversation(name, dice):
    yield Event("login", "bot", name, {"read_only": False, "tables": []})
    for transaction in itertools.count(1):
        yield statement(connection=name)
        for _ in range(dice.randrange(1, 4)):
            yield statement("pending", name, transaction=transaction)
            if dice.random() < 0.3:
                yield Event("settings", "bot", name)
        allowed = dice.random() < 0.6
        yield verdict(allowed, name, transaction)
        if not allowed:
            yield statement("rolled_back", name, transaction=transaction)
        yield End(name, transaction, "committed" if allowed else "rolled_back")


@pytest.fixture
def state(tmp_path, monkeypatch):
    """Three connections whose transactions cross checkpoints and segments."""
    monkeypatch.setattr(writer, "time_ns", itertools.count(START * 1000, 500).__next__)
    dice = random.Random(1)
    talks = [conversation(name, dice) for name in ("a", "b", "c")]

    async def write():
        with opened(tmp_path) as ledger:
            for number in range(1, 200):
                ledger.append(next(dice.choice(talks)), Details(f"SELECT {number}"))
                if number % 41 == 0:
                    ledger.begin_segment()
                elif number % 7 == 0:
                    await ledger.sync()

    asyncio.run(write())
    return tmp_path


def test_each_id_gives_the_rows_that_a_full_reading_would(state):
    everything, by_verdict = list(history(state, Filter(events=True))), 0
    for name in (*(f"gate-0:{seq}" for seq in range(240)), "gate-1:5", "gate-0:x", "5", "gate-0:" + "9" * 5000):
        wanted = Filter(record=name, events=True)
        expected = list(filter(wanted.matches, everything))
        found = list(history(state, wanted))
        assert [row.id for row in found] == [row.id for row in expected]
        assert found == expected == list(tail(state, wanted, 20, follow=False))
        by_verdict += any(row.id != name for row in found)
    assert by_verdict > 20


def test_each_window_gives_the_statements_that_a_full_reading_would(state):
    everything = [(row.time, row.sql, row.outcome) for row in history(state, Filter())]
    for since in range(START, START + 150):
        found = [(row.time, row.sql, row.outcome) for row in history(state, Filter(since))]
        assert found == [row for row in everything if row[0] >= timestamp(since)]


def test_earlier_segments_are_left_unread_and_the_window_is_verified(state, monkeypatch):
    layout, last = Layout(state), list(history(state, Filter()))[-1]
    compressed(layout.details("gate-0", 1)).write_bytes(b"unreadable")
    compressed(layout.records("gate-0", 1)).write_bytes(b"unreadable")
    assert list(history(state, Filter(record=last.id))) == [last]

    def replay(*options):
        return CliRunner().invoke(main, ["replay", "--state-dir", str(state), *options])

    assert replay("--since", last.time).exit_code == 1
    monkeypatch.setattr("sqlgate.ledger.verify.ALWAYS_CHECKED", 0)
    assert replay().exit_code == 1
    shown = replay("--since", last.time)
    assert (shown.exit_code, last.sql in shown.stdout, "nor verified" in shown.stderr) == (0, True, True)
    segment = layout.segments()["gate-0"][-1]
    for path, text in (
        (layout.details("gate-0", segment), last.sql),
        (layout.records("gate-0", segment), f'"seq":{last.id.partition(":")[2]},"prev"'),
    ):
        intact = path.read_bytes()
        path.write_bytes(intact.replace(text.encode(), b" " + text.encode()))
        refused = replay("--since", last.time)
        assert (refused.exit_code, refused.stdout, "does not verify" in refused.stderr) == (1, "", True)
        path.write_bytes(intact)


@pytest.mark.parametrize("seed", range(4))
def test_a_window_is_whole_though_the_clock_went_back(tmp_path, monkeypatch, seed):
    dice, now, times = random.Random(seed), START, []
    monkeypatch.setattr(writer, "time_ns", lambda: now * 1000)

    async def write():
        nonlocal now
        with opened(tmp_path) as ledger:
            for _ in range(30):
                now += dice.choice([60, 60, 60, 600, -500]) * 1_000_000
                times.append(now)
                ledger.append(statement())
                if dice.random() < 0.5:
                    ledger.begin_segment()
                else:
                    await ledger.sync()

    def wrong_windows():
        windows = [window for edge in times for window in (Filter(since=edge), Filter(until=edge))]
        expected = {window: [timestamp(at) for at in times if window.since <= at < window.until] for window in windows}
        return [window for window in windows if [row.time for row in history(tmp_path, window)] != expected[window]]

    asyncio.run(write())
    assert not wrong_windows()
    Layout(tmp_path).clock_steps("gate-0").unlink()
    assert wrong_windows()
