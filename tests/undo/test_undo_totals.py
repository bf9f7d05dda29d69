"""Totals that triggers keep, when only some rows are put back. SQLGATE_TEST_LONG=1 runs many more."""

import os
import random
from collections import Counter
from contextlib import suppress

import psycopg
import pytest
from support.undo import BILLS, conflicts, doubts

from sqlgate.policy.names import NamePattern

STORIES = 400 if os.environ.get("SQLGATE_TEST_LONG") == "1" else 25
TRIGGER = """CREATE FUNCTION {0}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {2}; RETURN NULL; END $$;
    CREATE TRIGGER {0} AFTER {1} FOR EACH ROW EXECUTE FUNCTION {0}();"""
ALWAYS = "INSERT OR UPDATE OR DELETE"
UPSERT = """UPDATE daily SET total = total - old.amt WHERE day = old.day;
    IF new.id > 0 THEN INSERT INTO daily VALUES (new.day, new.amt)
        ON CONFLICT (day) DO UPDATE SET total = daily.total + excluded.total; END IF"""
ROLLUPS = {
    "upsert": ("PRIMARY KEY", UPSERT),
    "no key": ("UNIQUE", UPSERT),
    "no empty days": ("PRIMARY KEY", f"{UPSERT}; DELETE FROM daily WHERE total = 0"),
    "made again": (
        "PRIMARY KEY",
        """DELETE FROM daily WHERE day IN (old.day, new.day);
        INSERT INTO daily SELECT day, sum(amt) FROM sale WHERE day IN (old.day, new.day) GROUP BY day""",
    ),
    "movements": ("", "INSERT INTO daily VALUES (old.day, -old.amt), (new.day, new.amt)"),
}
WRONG_BILLS = "SELECT id::text FROM bill WHERE total <> (SELECT coalesce(sum(amt), 0) FROM line WHERE bill = bill.id)"
WRONG_DAYS = """SELECT day::text FROM (SELECT day, amt FROM sale UNION ALL SELECT day, -total FROM daily) AS every
    GROUP BY day HAVING sum(amt) <> 0"""


def sales(kind):
    key, code = ROLLUPS[kind]
    return f"""CREATE TABLE sale (id int PRIMARY KEY, day int, amt int, note text);
        CREATE TABLE daily (day int {key}, total int); {TRIGGER.format("roll", f"{ALWAYS} ON sale", code)}
        INSERT INTO sale VALUES (1, 1, 18);"""


@pytest.mark.parametrize(
    "accident",
    [
        ["UPDATE line SET amt = 0", "UPDATE bill SET memo = 'x' WHERE id = 2"],
        ["UPDATE line SET amt = 0; UPDATE bill SET memo = 'x'"],
        ["UPDATE line SET amt = 50"],
        ["UPDATE line SET amt = 0 WHERE id = 1", "UPDATE line SET bill = 2 WHERE id = 2"],
        ["UPDATE line SET amt = 0", "INSERT INTO bill VALUES (3); INSERT INTO line VALUES (3, 3, 1, 7)"],
    ],
)
def test_a_total_is_left_to_its_trigger_and_the_other_columns_come_back(site, accident):
    site.run(BILLS)
    for sql in accident:
        site.did(sql, written={"bill": ["memo"] * ("memo" in sql)})
    site.run("UPDATE line SET note = 'n' WHERE id = 2")
    assert site.undo(skip_conflicts=True)[1].inexact == []
    assert site.rows(WRONG_BILLS) == []
    assert site.rows("SELECT id, memo FROM bill ORDER BY id") == [(1, None), (2, None)]
    assert site.rows("SELECT amt FROM line WHERE id = 1") == [(10,)]


@pytest.mark.parametrize(
    "code",
    [
        "PERFORM add(old.bill, -old.amt), add(new.bill, new.amt)",
        "EXECUTE format('UPDATE %I SET total = total + $1 WHERE id = $2', 'bill') USING new.amt - old.amt, new.bill",
        "EXECUTE 'UPDATE ' || 'bill' || ' SET total = total + $1 WHERE id = $2' USING new.amt - old.amt, new.bill",
    ],
)
def test_a_trigger_may_write_through_a_function_or_built_sql(site, code):
    site.run(f"""{BILLS}; DROP FUNCTION keep CASCADE; {TRIGGER.format("keep", "UPDATE ON line", code)}
        CREATE FUNCTION add(int, int) RETURNS void LANGUAGE sql
            AS 'UPDATE bill SET total = total + $2 WHERE id = $1'""")
    site.did("UPDATE line SET amt = 0")
    site.run("UPDATE line SET note = 'n' WHERE id = 2")
    site.undo(skip_conflicts=True)
    assert site.rows("SELECT total FROM bill WHERE id = 1") == [(10,)]


@pytest.mark.parametrize(
    ("accident", "later", "choices"),
    [
        ("DELETE FROM bill", "DELETE FROM item WHERE id = 2", {}),
        ("UPDATE line SET amt = 0; UPDATE bill SET total = 7 WHERE id = 1", "UPDATE line SET id = 9 WHERE id = 2", {}),
        ("UPDATE line SET amt = 0", "UPDATE line SET id = 9 WHERE id = 2", {"without_triggers": True}),
        ("DELETE FROM bill", "SELECT", {"leave": [NamePattern.parse("*.line")]}),
    ],
)
def test_a_total_that_nobody_knows_stops_it_until_that_is_allowed(site, accident, later, choices):
    site.run(BILLS)
    site.did(accident)
    site.run(later)
    before = site.contents()
    assert list(doubts(site.preview(**choices))) == [("bill", "1")]
    plan, restored = site.undo(skip_conflicts=True, **choices)
    assert (restored, site.contents()) == (None, before)
    assert doubts(plan)["bill", "1"].startswith("total may be wrong")
    assert site.undo(skip_conflicts=True, allow_inexact=True, **choices)[1]
    assert site.rows("SELECT id, total FROM bill ORDER BY id") == [(1, 100), (2, 0)]


def test_a_trigger_that_counts_only_inserts(site):
    code = "UPDATE bill SET total = total + new.amt WHERE id = new.bill"
    site.run(f"{BILLS}; DROP FUNCTION keep CASCADE; {TRIGGER.format('keep', 'INSERT ON line', code)}")
    site.did("DELETE FROM line")
    site.run("DELETE FROM item WHERE id = 2")
    assert site.undo(skip_conflicts=True)[1]
    assert site.rows("SELECT total FROM bill WHERE id = 1") == [(100,)]
    site.sources.clear()
    site.did("INSERT INTO line VALUES (3, 2, 1, 5), (4, 2, 1, 6)")
    site.run("UPDATE line SET note = 'n' WHERE id = 3")
    assert list(doubts(site.preview())) == [("bill", "2")]


@pytest.mark.parametrize("kind", ROLLUPS)
def test_a_rollup_is_left_to_its_trigger(site, kind):
    site.run(sales(kind))
    site.did("INSERT INTO sale VALUES (2, 1, 1000), (3, 2, 5)")
    site.run("UPDATE sale SET id = 9 WHERE id = 2")
    assert site.undo(skip_conflicts=True)[1]
    assert (site.rows("SELECT sum(amt) FROM sale"), site.rows(WRONG_DAYS)) == ([(1018,)], [])


def a_write(rng, table):
    """With the columns of `bill` that it sets."""
    row, other, amount = rng.randint(1, 6), rng.randint(1, 3), rng.randint(1, 99)
    group = "bill" if table == "line" else "day"
    choices = [
        (f"INSERT INTO {table} (id, {group}, amt) VALUES ({row + 3}, {other}, {amount})", []),
        (f"UPDATE {table} SET amt = amt + {amount} WHERE id % 2 = {row % 2}", []),
        (f"UPDATE {table} SET amt = amt + 5 * (id % 2 * 2 - 1) WHERE id <= {row}", []),
        (f"UPDATE {table} SET {group} = {other} WHERE id = {row}", []),
        (f"UPDATE {table} SET note = '{amount}' WHERE id = {row}", []),
        (f"UPDATE {table} SET id = id + 10 WHERE id = {row}", []),
        (f"DELETE FROM {table} WHERE id = {row}", []),
    ]
    if table == "line":
        choices += [
            (f"UPDATE bill SET memo = '{amount}' WHERE id = {other}", ["memo"]),
            (f"DELETE FROM bill WHERE id = {other}", []),
            (f"INSERT INTO bill (id) VALUES ({other})", ["id"]),
        ]
    return rng.choice(choices)


@pytest.mark.timeout(60 + STORIES)
@pytest.mark.parametrize("kind", ["bills", *ROLLUPS])
def test_after_any_story_a_total_is_right_or_its_row_was_named(site, kind):
    table, totals, wrong = ("line", "bill", WRONG_BILLS) if kind == "bills" else ("sale", "daily", WRONG_DAYS)
    site.run(BILLS if kind == "bills" else sales(kind))
    counts = Counter()
    for seed in range(STORIES if kind == "bills" else STORIES // 5):
        rng = random.Random(f"{kind} {seed}")
        site.sources.clear()
        site.run(f"TRUNCATE {table}, {totals}" + "; INSERT INTO bill VALUES (1), (2)" * (kind == "bills"))
        group = "bill" if kind == "bills" else "day"
        site.run(f"INSERT INTO {table} (id, {group}, amt) SELECT n, n % 2 + 1, n * 100 FROM generate_series(1, 5) n")
        story = []
        for is_agent in (True, True, *(rng.random() < 0.5 for _ in range(3)), False):
            steps = [a_write(rng, table) for _ in range(rng.randint(1, 2))]
            sql = "; ".join(text for text, _ in steps)
            with suppress(psycopg.IntegrityError):
                written = {"bill": [column for _, columns in steps for column in columns]}
                site.did(sql, written=written) if is_agent else site.run(sql)
                story.append(("agent" if is_agent else "owner", sql))
        plan, restored = site.undo(skip_conflicts=True)
        if restored is None:
            assert plan.doubts and site.rows(wrong) == [], story
            plan, restored = site.undo(skip_conflicts=True, allow_inexact=True)
        assert {(totals, key) for (key,) in site.rows(wrong)} <= doubts(plan).keys(), (seed, story)
        counts["in doubt" if plan.doubts else "partial" if conflicts(plan) else "whole"] += 1
    print(dict(counts))
    assert counts["partial"] > counts["in doubt"]
