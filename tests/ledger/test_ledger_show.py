"""Reading: final outcomes, filters, tail and export."""

import csv
import json
import struct
import time
from datetime import UTC, datetime

import pytest
from support.ledger_samples import FIRST, listed, opened, run, statement, verdict, write

from sqlgate.console.search import search
from sqlgate.ledger import history, writer
from sqlgate.ledger.proof import Proof
from sqlgate.ledger.records import Details, End, Event, Result


def pending(**fields):
    return statement("pending", transaction=1, **fields)


def logout(connection="c1"):
    return Event("logout", connection=connection)


STORIES = {
    "commit": ([pending(), pending(), verdict(), End("c1", 1, "committed")], ["committed"] * 2),
    "savepoint": (
        [pending(), pending(), End("c1", 1, "rolled_back", after=1), pending(), End("c1", 1, "committed")],
        ["committed", "rolled_back", "committed"],
    ),
    "still open": ([pending(), logout("c2"), End("c2", 1, "committed"), End("c1", 2, "held")], ["unknown"]),
    "logout": ([pending(), logout()], ["rolled_back"]),
    "restart": ([pending(), Event("start")], ["rolled_back"]),
    "refused, then restart": ([pending(), verdict(allowed=False), Event("start")], ["rolled_back"]),
    "lost in COMMIT": ([pending(), verdict(), logout(), Event("start")], ["unknown"]),
    "recovered": (
        [pending(), verdict(), Event("start"), End("c1", 1, "committed", recovered=True)],
        ["committed"],
    ),
    "name used again": (
        [pending(), Event("start"), pending(), verdict(), End("c1", 1, "committed")],
        ["rolled_back", "committed"],
    ),
    "result": ([statement(None), statement("denied", "c2"), Result(1, "read")], ["read", "denied"]),
    "pending result": (
        [statement(None, transaction=1), Result(1, "pending"), End("c1", 1, "committed")],
        ["committed"],
    ),
    "running": ([statement(None)], ["unknown"]),
    "read cut off": ([statement(None), Event("start")], ["unknown"]),
    "write cut off": ([statement(None, transaction=1), Event("start")], ["rolled_back"]),
    "long": (
        [pending(), *(statement(connection="c2") for _ in range(1200)), End("c1", 1, "committed")],
        ["committed"] + ["read"] * 1200,
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_final_outcomes(tmp_path, story):
    records, outcomes = STORIES[story]
    write(tmp_path, *records)
    assert [row["outcome"] for row in listed(tmp_path, "show")] == outcomes


def test_a_row_merges_its_records_across_segments(tmp_path):
    cells = [b"ann", struct.pack("!i", -7), b"\x01", b"\xff"]
    bound = struct.pack("!7H", 5, 0, 1, 1, 1, 0, 5)
    bound += b"".join(struct.pack("!i", len(cell)) + cell for cell in cells) + struct.pack("!iH", -1, 0)
    details = Details("DELETE /* why */", bound, struct.pack("!H3I", 3, 25, 23, 23))
    with opened(tmp_path) as ledger:
        ledger.append(statement(None, transaction=1, tables=("public.customers",)), details)
        ledger.append(Result(1, "pending", rows=2, tag="DELETE 2", micros=90))
        ledger.append(verdict(deleted=1))
        ledger.begin_segment()
        ledger.append(verdict(allowed=False, deleted=500, rule="thresholds.delete", reason="too many", xid=9))
        ledger.append(End("c1", 1, "rolled_back"))
    (row,) = listed(tmp_path, "show")
    expected = {
        "id": "gate-0:1",
        "outcome": "rolled_back",
        "rule": "thresholds.delete",
        "reason": "too many",
        "sql": "DELETE /* why */",
        "normalized": "SELECT $1",
        "parameters": ["ann", "-7", "\\x01", "\\xff", None],
        "delta": {"public.orders": {"delete": 500}},
        "rows": 2,
        "micros": 90,
        "xid": 9,
        "pre": "pre",
    }
    assert {name: row[name] for name in expected} == expected
    for options in (("--table", "orders"), ("--table", "public.cust*"), ("--record", "gate-0:5")):
        assert listed(tmp_path, "show", *options) == [row]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Billing"."Invoice"', ["Billing.Invoice"]),
        ("Billing.Invoice", ["Billing.Invoice"]),
        ('"Invoice"', ["Billing.Invoice"]),
        ('"Billing".*', ["Billing.Invoice", "Billing.a [b].c"]),
        ('"a [b].c"', ["Billing.a [b].c"]),
        ("ORDERS", ["public.orders"]),
        ("order?", ["public.orders"]),
        ('"Orders"', []),
        ('"', []),
    ],
)
def test_a_table_is_spelt_as_in_the_policy_or_as_it_is_printed(tmp_path, text, expected):
    write(tmp_path, *(statement(tables=(name,)) for name in ("Billing.Invoice", "Billing.a [b].c", "public.orders")))
    assert [row["tables"][0] for row in listed(tmp_path, "show", "--table", text)] == expected
    assert len(search(tmp_path, {"table": text}, Proof()).entries) == len(expected)


def test_a_refused_commit_shows_the_delta_that_refused_it(tmp_path):
    refused = [statement("rolled_back", transaction=1) for _ in range(2)]
    write(tmp_path, verdict(allowed=False), refused[0], End("c1", 1, "rolled_back", after=1), refused[1])
    assert [row["delta"] for row in listed(tmp_path, "show")] == [{"public.orders": {"delete": 3}}, {}]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["gate-0:1", "gate-1:1", "gate-0:3"]),
        (["--events"], ["gate-0:1", "gate-1:1", "gate-0:2", "gate-0:3"]),
        (["--agent", "ann"], ["gate-1:1"]),
        (["--connection", "c1", "--outcome", "denied", "--outcome", "failed"], ["gate-0:3"]),
        (["--text", "NEEDLE", "--events"], ["gate-0:1"]),
        (["--rule", "budget*"], []),
        (["--table", "orders"], []),
        (["--since", "1h", "--record", "gate-0:3"], ["gate-0:3"]),
        (["--until", "1h"], []),
    ],
)
def test_filters_over_chains_in_time_order(tmp_path, options, expected):
    with opened(tmp_path) as one, opened(tmp_path, "gate-1") as other:
        for ledger, *record in [
            (one, statement(), Details("SELECT 'needle'")),
            (other, statement("denied", "c2", "ann")),
            (one, Event("login")),
            (one, statement("denied")),
        ]:
            ledger.append(*record)
            time.sleep(0.001)  # for distinct times
    assert [row["id"] for row in listed(tmp_path, "show", *options)] == expected


def test_a_window_reads_only_its_segments(tmp_path, monkeypatch):
    for day in range(1, 8):
        now = int(datetime(2026, 3, day, 12, tzinfo=UTC).timestamp()) * 10**9
        for module in (writer, time):  # a new chain's head is dated too
            monkeypatch.setattr(module, "time_ns", lambda now=now: now)
        with opened(tmp_path) as ledger:
            ledger.begin_segment()
            ledger.append(statement(), Details(f"day {day}"))
    for path in sorted((tmp_path / "details").iterdir())[:2]:
        path.write_bytes(b"unreadable")
    sorted((tmp_path / "ledger").iterdir())[0].write_bytes(b"unreadable")
    rows = listed(tmp_path, "show", "--since", "2026-03-05T13:00+01:00", "--until", "2026-03-06T12:00")
    assert [(row["time"], row["sql"]) for row in rows] == [("2026-03-05T12:00:00.000000Z", "day 5")]
    assert run(tmp_path, "show").exit_code == 2
    assert "expected a time" in run(tmp_path, "show", "--since", "soon").stderr


@pytest.mark.parametrize(("folder", "old"), [("ledger", b'"agent"'), ("details", b"SELECT")])
def test_damage_is_named(tmp_path, folder, old):
    write(tmp_path, (statement(), Details("SELECT 1")))
    path = tmp_path / folder / FIRST
    path.write_bytes(path.read_bytes().replace(old, b"DELETE"))
    result = run(tmp_path, "show")
    assert result.exit_code == 2
    assert f"{path}: record gate-0:1" in result.stderr


def test_tail_reaches_into_earlier_segments(tmp_path):
    with opened(tmp_path) as ledger:
        for number in range(9):
            ledger.append(statement(rows=number))
            if number % 3 == 2:
                ledger.begin_segment()
    assert [row["rows"] for row in listed(tmp_path, "tail", "-n", 5)] == [4, 5, 6, 7, 8]
    assert len(listed(tmp_path, "tail")) == 9


def test_following_prints_a_statement_once_it_has_ended(tmp_path):
    with opened(tmp_path) as ledger:
        ledger.append(pending(), Details("DELETE"))
        ledger.append(statement(connection="c2"))
        ledger.flush()
        rows = history.tail(tmp_path, history.Filter(), 10, follow=True)
        assert next(rows).outcome == "read"
        ledger.begin_segment()
        ledger.append(End("c1", 1, "committed"))
        ledger.append(statement("denied"), Details("DROP"))
        ledger.flush()
        assert [(row.sql, row.outcome) for row in (next(rows), next(rows))] == [
            ("DELETE", "committed"),
            ("DROP", "denied"),
        ]
        write(tmp_path, statement(), chain="gate-1")
        assert next(rows).id == "gate-1:1"
        rows.close()


def test_an_agents_text_stays_text(tmp_path):
    hostile = '=cmd|"a",\n\x1b[2J\u202e'
    write(tmp_path, (statement("failed"), Details(hostile)))
    for command in ("show", "export"):
        (line,) = run(tmp_path, command).stdout.splitlines()
        assert line.isprintable()
    assert json.loads(line)["sql"] == hostile
    output = tmp_path / "out.csv"
    assert run(tmp_path, "export", "--format", "csv", "-o", output).exit_code == 0
    with output.open(newline="", encoding="utf-8") as file:
        assert [row["sql"] for row in csv.DictReader(file)] == ["'" + hostile]
    assert output.stat().st_mode & 0o777 == 0o600
    assert run(tmp_path, "export", "-o", output).exit_code == 2
