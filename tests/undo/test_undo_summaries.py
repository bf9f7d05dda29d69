"""Maximums, flags and the like, in which a later row can count without moving them. SQLGATE_TEST_LONG=1 runs more."""

import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support.undo import doubts
from support.waiting import eventually

STORIES = 150 if os.environ.get("SQLGATE_TEST_LONG") == "1" else 4
ALWAYS = "INSERT OR UPDATE OR DELETE"
TABLES = """CREATE TABLE customer (id int PRIMARY KEY, kept {}, memo text); INSERT INTO customer VALUES (1), (2), (3);
    CREATE TABLE sale (id int PRIMARY KEY, customer int REFERENCES customer, amt int, note text);
    CREATE FUNCTION largest(int) RETURNS int LANGUAGE sql AS 'SELECT max(amt) FROM sale WHERE customer = $1';"""
TRIGGER = """CREATE FUNCTION {0}() RETURNS trigger LANGUAGE plpgsql AS $$ DECLARE v int; BEGIN {2}; RETURN NULL; END $$;
    CREATE TRIGGER {0} AFTER {1} FOR EACH ROW EXECUTE FUNCTION {0}();"""
SET, OF_NEW = "UPDATE customer SET kept =", "WHERE id = new.customer"
OF_BOTH, ITS_SALES = "WHERE id IN (old.customer, new.customer)", "FROM sale WHERE sale.customer = customer.id"
MAX, ANY_LARGE = f"(SELECT max(amt) {ITS_SALES})", f"(SELECT true {ITS_SALES} AND amt > 200 LIMIT 1)"
GREATEST = f"{SET} greatest(kept, new.amt) {OF_NEW}"
DAY = "date '2020-01-01' + "
# The column's type, the trigger's events and code, and the right value.
RECOMPUTED = {
    "max": ("int", ALWAYS, f"{SET} {MAX} {OF_BOTH}", MAX),
    "min": ("int", ALWAYS, f"{SET} (SELECT min(-amt) {ITS_SALES}) {OF_BOTH}", f"-{MAX}"),
    "latest": ("date", ALWAYS, f"{SET} (SELECT {DAY} amt {ITS_SALES} ORDER BY 1 DESC LIMIT 1) {OF_BOTH}", DAY + MAX),
    "exists": ("bool", ALWAYS, f"{SET} nullif(EXISTS (SELECT {ITS_SALES} AND amt > 200), false) {OF_BOTH}", ANY_LARGE),
    "function": ("int", ALWAYS, f"{SET} largest(id) {OF_BOTH}", MAX),
    "if different": ("int", ALWAYS, f"{SET} {MAX} {OF_BOTH} AND kept IS DISTINCT FROM {MAX}", MAX),
    "variable": (
        "int",
        ALWAYS,
        "; ".join(
            f"SELECT max(amt) INTO v FROM sale WHERE customer = {row}.customer; {SET} v WHERE id = {row}.customer"
            for row in ("old", "new")
        ),
        MAX,
    ),
    "joined": (
        "int",
        ALWAYS,
        f"""{SET} s.kept FROM (SELECT c.id, max(amt) AS kept FROM customer c LEFT JOIN sale ON customer = c.id
            GROUP BY 1) s WHERE s.id = customer.id""",
        MAX,
    ),
}
MIXED = {
    "afresh on removal": (
        "int",
        ALWAYS,
        f"IF tg_op = 'INSERT' THEN {GREATEST}; ELSE {SET} {MAX} {OF_BOTH}; END IF",
        MAX,
    ),
    "afresh if it was the largest": (
        "int",
        ALWAYS,
        f"""{SET} {MAX} WHERE id = old.customer AND kept = old.amt;
            {SET} new.amt {OF_NEW} AND (kept IS NULL OR kept < new.amt)""",
        MAX,
    ),
    "tested flag": (
        "bool",
        ALWAYS,
        f"""IF NOT EXISTS (SELECT FROM sale WHERE customer = old.customer AND amt > 200) THEN
            {SET} NULL WHERE id = old.customer; END IF; {SET} true {OF_NEW} AND new.amt > 200""",
        ANY_LARGE,
    ),
}
ONE_WAY = {
    "greatest": ("int", "INSERT OR UPDATE", GREATEST, MAX),
    "least": ("int", "INSERT", f"{SET} least(kept, -new.amt) {OF_NEW}", f"-{MAX}"),
    "where": ("int", "INSERT", f"{SET} new.amt {OF_NEW} AND (kept IS NULL OR kept < new.amt)", MAX),
    "if": (
        "int",
        "INSERT",
        f"SELECT kept INTO v FROM customer {OF_NEW}; IF new.amt > coalesce(v, 0) THEN {SET} new.amt {OF_NEW}; END IF",
        MAX,
    ),
    "flag": ("bool", "INSERT", f"{SET} true {OF_NEW} AND new.amt > 200", ANY_LARGE),
    "flag set once": ("bool", "INSERT", f"{SET} true {OF_NEW} AND new.amt > 200 AND kept IS NULL", ANY_LARGE),
    "built": (
        "int",
        "INSERT",
        """EXECUTE format('UPDATE %I SET kept = greatest(kept, $1) WHERE id = $2', 'customer')
            USING new.amt, new.customer""",
        MAX,
    ),
    "afresh on insert": ("int", "INSERT", f"{SET} {MAX} {OF_NEW}", MAX),
}
KINDS = RECOMPUTED | MIXED | ONE_WAY
UNTRACEABLE = ["if", "flag set once"]
"""Nothing tells whether a customer's other sale came before the accident, or whether it counts."""
ACCIDENT, LATER = "INSERT INTO sale VALUES (2, 1, 500)", "INSERT INTO sale VALUES (3, 1, 300)"


def set_up(site, kind):
    """Gives a function that lists the customers whose summary is wrong."""
    type_, events, code, right = KINDS[kind] if isinstance(kind, str) else kind
    site.run(TABLES.format(type_) + TRIGGER.format("keep", f"{events} ON sale", code))
    site.run("INSERT INTO sale VALUES (1, 1, 100)")
    return lambda: [key for (key,) in site.rows(f"SELECT id::text FROM customer WHERE kept IS DISTINCT FROM {right}")]


def stops(site, row, **choices):
    before = site.contents()
    plan, restored = site.undo(**choices)
    assert (restored, site.contents(), list(doubts(plan))) == (None, before, [row])
    return doubts(plan)[row]


def is_right_or_stops(site, wrong, **choices):
    """Whether it went ahead."""
    before = site.contents()
    plan, restored = site.undo(**choices)
    if restored:
        assert wrong() == []
    else:
        assert (site.contents(), list(doubts(plan))) == (before, [("customer", "1")])
    return bool(restored)


@contextmanager
def older_transaction(site):
    """It has its id before the block's own transactions, and commits after them."""
    with site.shop.connect() as other, other.transaction():
        other.execute(f"SET LOCAL search_path = {site.schema}; SELECT pg_current_xact_id()")
        yield other


@pytest.mark.parametrize("kind", KINDS)
def test_a_later_row_is_counted_or_stops_it_and_another_customers_does_not(site, kind):
    wrong = set_up(site, kind)
    if kind in UNTRACEABLE:
        site.run(f"DELETE FROM sale; {SET} NULL")
    site.did(ACCIDENT)
    site.run("INSERT INTO sale VALUES (9, 2, 300)")
    assert site.undo()[1].recomputed == []
    assert wrong() == []
    site.sources.clear()
    site.did(ACCIDENT)
    site.run(LATER)
    if kind in RECOMPUTED:
        assert any("afresh" in note for note in site.preview().notes)
        assert len(site.undo()[1].recomputed) == 1
        assert wrong() == []
    else:
        assert list(doubts(site.preview())) == [("customer", "1")] * (kind in ONE_WAY)
        assert stops(site, ("customer", "1")).startswith("kept may be wrong: a trigger keeps it from")


def test_a_trigger_that_rewrites_the_row_without_changing_it(site):
    wrong = set_up(site, "greatest")
    site.did("UPDATE sale SET amt = 500")
    assert site.undo()[1] and wrong() == []


def test_allow_inexact_puts_back_the_old_value(site):
    set_up(site, "greatest")
    site.did(ACCIDENT)
    site.run(LATER)
    plan, restored = site.undo(allow_inexact=True)
    assert restored and list(doubts(plan)) == [("customer", "1")]
    assert site.rows("SELECT kept FROM customer WHERE id = 1") == [(100,)]


@pytest.mark.parametrize("kind", ["greatest", "where", "afresh on removal"])
def test_a_later_row_within_the_old_maximum_is_harmless(site, kind):
    wrong = set_up(site, kind)
    site.did(ACCIDENT)
    site.run("INSERT INTO sale VALUES (3, 1, 100)")
    assert site.undo()[1] and wrong() == []


@pytest.mark.parametrize(
    ("type_", "value"),
    [
        ("int", "coalesce(kept, 0) + coalesce(new.amt, 0) - coalesce(old.amt, 0)"),
        ("int", "CASE tg_op WHEN 'INSERT' THEN coalesce(kept, 0) + 1 WHEN 'DELETE' THEN kept - 1 ELSE kept END"),
        ("int", f"(SELECT coalesce(sum(amt), 0) {ITS_SALES})"),
        ("timestamptz", "now()"),
    ],
)
def test_totals_and_stamps_are_no_summaries(site, type_, value):
    set_up(site, (type_, "INSERT OR DELETE", f"{SET} {value} {OF_BOTH}", ""))
    before = site.contents()["customer"]
    site.did(ACCIDENT)
    site.run("UPDATE sale SET note = 'n' WHERE id = 1")
    assert not site.preview(without_triggers=True).doubts
    assert site.undo()[1] and site.contents()["customer"] == before


@pytest.mark.parametrize("setting", [f"current_date {OF_NEW}", f"now() {OF_NEW} AND kept IS NULL"])
def test_a_time_that_a_later_row_does_not_move(site, setting):
    set_up(site, ("timestamptz", "INSERT", f"{SET} {setting}", ""))
    site.did("INSERT INTO sale VALUES (2, 2, 5)")
    site.run("ALTER TABLE sale DISABLE TRIGGER keep; INSERT INTO sale VALUES (3, 2, 5)")  # midnight must not matter
    site.run(f"ALTER TABLE sale ENABLE TRIGGER keep; {SET} kept")
    stops(site, ("customer", "2"))


@pytest.mark.parametrize("accident", [ACCIDENT, "INSERT INTO sale VALUES (2, 1, 50)"])
def test_a_later_delete(site, accident):
    wrong = set_up(site, "max")
    site.did(accident)
    site.run("DELETE FROM sale WHERE id = 1")
    stops(site, ("customer", "1"), without_triggers=True)
    assert site.undo()[1] and wrong() == []


def test_a_flag_that_rests_on_the_accident_alone_since_a_later_update(site):
    set_up(site, "tested flag")
    site.run(LATER)
    site.did(ACCIDENT)
    site.run("UPDATE sale SET amt = 5 WHERE id = 3")
    stops(site, ("customer", "1"))
    stops(site, ("customer", "1"), without_triggers=True)


def test_a_row_that_came_between_two_undone_transactions(site):
    set_up(site, "greatest")
    site.did(ACCIDENT)
    site.did("UPDATE sale SET note = 'n' WHERE id = 1")
    assert not site.preview().doubts
    site.run(LATER)
    site.did("UPDATE sale SET note = 'n' WHERE id = 3")
    stops(site, ("customer", "1"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_of_a_transaction_that_began_earlier(site, kind):
    wrong = set_up(site, kind)
    with older_transaction(site) as other:
        site.did(ACCIDENT)
        other.execute(LATER)
    stops(site, ("customer", "1"), without_triggers=True)
    assert is_right_or_stops(site, wrong) == (kind in RECOMPUTED)


def test_an_earlier_transactions_write_that_a_second_undone_one_hides(site):
    set_up(site, "greatest")
    with older_transaction(site) as other:
        site.did(ACCIDENT)
        other.execute(LATER)
    site.did("INSERT INTO sale VALUES (4, 1, 600)")
    stops(site, ("customer", "1"))


def test_a_row_that_the_undone_transaction_changed_after_another_wrote_it(site):
    set_up(site, "where")
    site.did(ACCIDENT)
    site.run(LATER)
    site.did("UPDATE sale SET note = 'n' WHERE id = 3")
    site.sources[0] = site.sources[0]._replace(xid=site.sources[1].xid)  # as if both were steps of one
    stops(site, ("customer", "1"))


def test_a_table_that_skips_idle_updates_keeps_no_trace(site):
    set_up(site, "greatest")
    site.run(
        "CREATE TRIGGER z BEFORE UPDATE ON customer FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()"
    )
    with older_transaction(site) as other:
        site.did(ACCIDENT)
        other.execute(LATER)
    stops(site, ("customer", "1"))


def test_a_transaction_that_is_still_open_is_waited_for(site):
    set_up(site, "where")
    site.run("ALTER TABLE sale DROP CONSTRAINT sale_customer_fkey")  # whose check would lock the customer
    site.did(ACCIDENT)
    waiting = "SELECT FROM pg_locks WHERE relation = 'sale'::regclass AND NOT granted"
    with ThreadPoolExecutor() as pool:
        with older_transaction(site) as other:
            other.execute(LATER)
            undoing = pool.submit(site.undo)
            eventually(lambda: undoing.done() or site.rows(waiting))
        plan, restored = undoing.result()
    assert (restored, list(doubts(plan))) == (None, [("customer", "1")])


@pytest.mark.parametrize("kind", ["if different", "afresh if it was the largest"])
def test_a_later_delete_that_leaves_no_trace(site, kind):
    wrong = set_up(site, kind)
    site.did(ACCIDENT)
    site.run("DELETE FROM sale WHERE id = 1")
    stops(site, ("customer", "1"), without_triggers=True)
    assert is_right_or_stops(site, wrong) == (kind in RECOMPUTED)


def test_a_later_delete_behind_a_summary_that_the_agent_set(site):
    set_up(site, "afresh if it was the largest")
    site.did(f"{SET} 999 WHERE id = 1")
    site.run("DELETE FROM sale WHERE id = 1")
    stops(site, ("customer", "1"))


@pytest.mark.parametrize("removal", ["DELETE FROM sale", "UPDATE sale SET customer = 2", "UPDATE sale SET amt = 1"])
def test_a_flag_whose_other_reason_has_gone_without_a_trace(site, removal):
    set_up(site, "tested flag")
    site.run(LATER)
    site.did(ACCIDENT)
    site.run(f"{removal} WHERE id = 3")
    stops(site, ("customer", "1"), without_triggers=True)


@pytest.mark.parametrize("condition", ["", "AND kept IS NULL"])
def test_a_flag_that_deletes_set(site, condition):
    set_up(site, ("bool", "DELETE", f"{SET} true WHERE id = old.customer {condition}", ""))
    site.run(LATER)
    site.did("DELETE FROM sale WHERE id = 1")
    assert bool(site.preview().doubts) == bool(condition)
    site.run("DELETE FROM sale WHERE id = 3")
    stops(site, ("customer", "1"))


def test_a_row_that_came_and_went(site):
    set_up(site, "greatest")
    site.did(ACCIDENT)
    site.run(LATER)
    site.run("DELETE FROM sale WHERE id = 3")
    assert "has since been deleted" in stops(site, ("customer", "1"))


def test_a_delete_that_the_trigger_ignores_is_ignored(site):
    set_up(site, "greatest")
    site.did(ACCIDENT)
    site.run("DELETE FROM sale WHERE id = 1")
    assert site.undo()[1] and site.rows("SELECT kept FROM customer WHERE id = 1") == [(100,)]


@pytest.mark.parametrize("kind", ["afresh if it was the largest", "tested flag"])
def test_triggers_that_come_to_the_old_value_clear_the_doubt(site, kind):
    wrong = set_up(site, kind)
    site.did(ACCIDENT)
    site.run("INSERT INTO sale VALUES (3, 1, 50)")
    assert is_right_or_stops(site, wrong)


@pytest.mark.parametrize("kind", KINDS)
def test_a_summary_that_was_deleted_with_its_rows_is_not_in_doubt(site, kind):
    set_up(site, kind)
    site.run(LATER)
    before = site.contents()
    site.did("DELETE FROM sale; DELETE FROM customer WHERE id = 1")
    assert site.undo()[1] and site.contents() == before


def test_a_row_under_a_new_key_is_no_summary(site):
    site.run("CREATE TABLE ticket (id serial PRIMARY KEY)")
    code = "DELETE FROM ticket WHERE id = -new.id; INSERT INTO ticket (id) VALUES (nextval('ticket_id_seq'))"
    set_up(site, ("int", "INSERT", code, ""))
    site.did(ACCIDENT)
    site.run(LATER)
    assert site.undo()[1] and site.rows("SELECT id FROM ticket ORDER BY 1") == [(1,), (3,)]


def test_a_summary_that_the_agent_set_and_another_tables_trigger_keeps(site):
    set_up(site, "greatest")
    site.did("UPDATE customer SET kept = 999 WHERE id = 1")
    assert not site.preview().doubts
    site.run(LATER)
    stops(site, ("customer", "1"))


def test_a_skipped_row_does_not_leave_a_maximum_to_a_trigger_that_cannot_lower_it(site):
    set_up(site, "greatest")
    site.run(LATER)
    site.did("UPDATE sale SET amt = amt + 400")
    site.run("UPDATE sale SET note = 'n' WHERE id = 1")
    stops(site, ("customer", "1"), skip_conflicts=True)


def test_a_summary_that_feeds_a_total(site):
    set_up(site, "max")
    code = "UPDATE region SET total = total + new.kept - old.kept"
    site.run(f"""CREATE TABLE region (id int PRIMARY KEY, total int); INSERT INTO region VALUES (1, 100);
        {TRIGGER.format("pass_on", "UPDATE ON customer", code)}""")
    site.did(ACCIDENT)
    site.run(LATER)
    stops(site, ("customer", "1"))


UPSERT = "INSERT INTO top VALUES (new.customer, new.amt) ON CONFLICT (customer) DO"
AGAIN = """DELETE FROM top WHERE customer IN (old.customer, new.customer); INSERT INTO top
    SELECT customer, max(amt) FROM sale WHERE customer IN (old.customer, new.customer) GROUP BY 1"""


@pytest.mark.parametrize("key", ["PRIMARY KEY", "UNIQUE"])
@pytest.mark.parametrize(
    ("events", "code"),
    [
        ("INSERT", f"{UPSERT} NOTHING"),
        ("INSERT", f"{UPSERT} UPDATE SET amt = greatest(top.amt, excluded.amt)"),
        (ALWAYS, AGAIN),
    ],
    ids=["once", "upsert", "made again"],
)
def test_a_rollups_row_that_a_later_row_needs(site, key, events, code):
    site.run(f"CREATE TABLE top (customer int {key}, amt int)")
    set_up(site, ("int", events, code, ""))
    before = site.contents()
    site.did(f"{ACCIDENT}, (4, 2, 500)")
    assert site.undo()[1] and site.contents() == before
    site.sources.clear()
    site.did("INSERT INTO sale VALUES (2, 2, 500)")
    site.run("INSERT INTO sale VALUES (3, 2, 300)")
    stops(site, ("top", "2"))


def test_a_history_that_closes_its_rows_is_not_in_doubt_for_other_rows(site):
    code = "UPDATE past SET until = now() WHERE id = old.id AND until IS NULL; INSERT INTO past (id) VALUES (new.id)"
    site.run("CREATE TABLE past (n serial PRIMARY KEY, id int, until timestamptz)")
    set_up(site, ("int", "INSERT OR UPDATE", code, ""))
    site.did("UPDATE sale SET amt = 5")
    site.run(LATER)
    assert site.undo()[1] and site.rows("SELECT id, until FROM past ORDER BY 1") == [(1, None), (3, None)]


def test_a_role_that_cannot_read_the_counted_rows_cannot_tell(site):
    set_up(site, "greatest")
    site.did("UPDATE customer SET kept = 999 WHERE id = 1")
    site.run(f"{SET} kept; REVOKE SELECT ON sale FROM current_user")
    assert "cannot be read" in doubts(site.preview())["customer", "1"]


def a_write(rng, kind):
    row, customer, amount = rng.randint(1, 5), rng.randint(1, 2), rng.randint(1, 5) * 100
    choices = [
        f"INSERT INTO sale VALUES ({row + 3}, {customer}, {amount}) ON CONFLICT DO NOTHING",
        f"UPDATE sale SET note = '{amount}' WHERE id = {row}",
    ]
    if kind not in ONE_WAY:
        choices += [
            f"UPDATE sale SET amt = {amount} WHERE id = {row}",
            f"UPDATE sale SET customer = {customer} WHERE id = {row}",
            f"DELETE FROM sale WHERE id = {row}",
        ]
    return rng.choice(choices)


@pytest.mark.timeout(60 + STORIES)
@pytest.mark.parametrize("kind", ["max", "exists", "if different", *MIXED, "greatest", "flag", "where", "if"])
def test_after_any_story_a_summary_is_right_or_its_row_was_named(site, kind):
    wrong, counts = set_up(site, kind), Counter()
    for seed in range(STORIES):
        rng, story = random.Random(f"{kind} {seed}"), []
        site.sources.clear()
        site.run(f"DELETE FROM sale; {SET} NULL; INSERT INTO sale VALUES (1, 1, 100), (2, 1, 200), (3, 2, 300)")
        with older_transaction(site) as other:
            for is_agent in (True, rng.random() < 0.5, rng.random() < 0.5, False):
                sql = "; ".join(a_write(rng, kind) for _ in range(rng.randint(1, 2)))
                story.append(("agent" if is_agent else "owner", sql))
                # The last step alone may be the older transaction's, since no step must wait for its locks.
                site.did(sql) if is_agent else other.execute(sql) if seed % 2 and len(story) == 4 else site.run(sql)
        plan, _ = site.undo(skip_conflicts=True, allow_inexact=True, without_triggers=seed % 4 == 3)
        named = {one.row[0] for one in (*plan.doubts, *plan.conflicts()) if one.table.relation.name == "customer"}
        assert set(wrong()) <= named, (seed, story)
        counts["in doubt" if plan.doubts else "done"] += 1
    print(dict(counts))
