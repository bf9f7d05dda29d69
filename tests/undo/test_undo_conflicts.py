"""What an undo leaves alone, refuses or reports."""

import psycopg
import pytest
from support.undo import conflicts, doubts

from sqlgate.errors import SqlgateError
from sqlgate.policy.names import NamePattern
from sqlgate.undo.engine import Undo

FAMILY = """
    CREATE TABLE p (id int PRIMARY KEY, name text); CREATE UNIQUE INDEX named ON p (lower(name)) WHERE id > 0;
    CREATE TABLE c (id int PRIMARY KEY, p int REFERENCES p ON UPDATE CASCADE ON DELETE {});
    INSERT INTO p VALUES (1, 'a'), (2, 'b'), (3, 'c'); INSERT INTO c VALUES (1, 1), (2, 2)"""
CASCADING = FAMILY.format("CASCADE")
FUNCTION = """CREATE FUNCTION {0}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {2}; END $$;
    CREATE TRIGGER {0} {1} FOR EACH ROW EXECUTE FUNCTION {0}();"""
STAMPED = (
    "CREATE TABLE t (id int PRIMARY KEY, v int, version int); INSERT INTO t VALUES (1, 1, 0), (2, 2, 0);"
    + FUNCTION.format("stamp", "BEFORE UPDATE ON t", "new.version := old.version + 1; RETURN new")
)
AUDITED = "CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1); CREATE TABLE {0} (entry text);" + (
    FUNCTION.format("note", "AFTER UPDATE ON t", "INSERT INTO {0} VALUES (new.v); RETURN NULL")
)
CASES = {
    "changed": (
        "UPDATE p SET name = name || '!'",
        "UPDATE p SET name = 'z' WHERE id = 1",
        {("p", "1"): "changed since, in name"},
    ),
    "gone": ("UPDATE p SET name = name || '!'", "DELETE FROM p WHERE id = 3", {("p", "3"): "gone"}),
    "key taken": (
        "DELETE FROM p WHERE id < 3",
        "INSERT INTO p VALUES (1, 'z')",
        {("p", "1"): "taken its key", ("c", "1"): "depends"},
    ),
    "value taken": (
        "DELETE FROM p WHERE id < 3",
        "INSERT INTO p VALUES (9, 'A')",
        {("p", "1"): "in named", ("c", "1"): "depends"},
    ),
    "parent gone": ("DELETE FROM c", "DELETE FROM p WHERE id = 1", {("c", "1"): "refers to is gone"}),
    "later child": ("INSERT INTO p VALUES (8), (9)", "INSERT INTO c VALUES (9, 9)", {("p", "9"): "a later row"}),
    "later child of a new key": (
        "UPDATE p SET id = 9 WHERE id = 3; DELETE FROM c WHERE id = 1",
        "INSERT INTO c VALUES (9, 9)",
        {("p", "9"): "a later row", ("p", "3"): "depends"},
    ),
    "changed child": (
        "INSERT INTO p VALUES (8), (9); INSERT INTO c VALUES (9, 9)",
        "UPDATE c SET id = 7 WHERE id = 9",
        {("p", "9"): "a later row", ("c", "9"): "gone"},
    ),
    "put back by hand": ("DELETE FROM p WHERE id = 1", "INSERT INTO p VALUES (1, 'a')", {("p", "1"): "already"}),
}


@pytest.mark.parametrize("action", ["CASCADE", "SET NULL"])
@pytest.mark.parametrize("case", CASES)
def test_a_conflict_is_listed_and_only_the_rest_can_be_undone(site, case, action):
    accident, later, expected = CASES[case]
    site.run(FAMILY.format(action))
    site.did(accident)
    before = site.contents()
    site.run(later)
    after = site.contents()
    found = conflicts(site.preview())
    assert found.keys() == expected.keys()
    assert all(expected[row] in reason for row, reason in found.items())
    plan, restored = site.undo()
    assert (conflicts(plan), restored, site.contents()) == (found, None, after)
    plan, restored = site.undo(skip_conflicts=True)
    assert conflicts(plan) == found
    assert sum(len(table.pairs) for table in restored.changed.tables) == len(plan.to_apply()) > 0
    for name, rows in site.contents().items():
        assert not (after[name] - before[name]) - rows, "a later row was overwritten"


def test_a_change_between_two_transactions_stops_only_the_earlier(site):
    site.run(CASCADING)
    site.did("UPDATE p SET name = 'first' WHERE id = 1")
    site.run("UPDATE p SET name = 'owner' WHERE id = 1")
    site.did("UPDATE p SET name = 'second' WHERE id = 1")
    plan, _ = site.undo(skip_conflicts=True)
    assert list(conflicts(plan)) == [("p", "1")]
    assert site.rows("SELECT name FROM p WHERE id = 1") == [("owner",)]


def test_of_two_deleted_rows_with_one_key_the_newer_comes_back(site):
    site.run(CASCADING)
    site.did("DELETE FROM p WHERE id = 3")
    site.run("INSERT INTO p VALUES (3, 'owner')")
    site.did("DELETE FROM p WHERE id = 3")
    assert list(conflicts(site.preview())) == [("p", "3")]
    site.undo(skip_conflicts=True)
    assert site.rows("SELECT name FROM p WHERE id = 3") == [("owner",)]


@pytest.mark.parametrize(
    "obstacle",
    [
        "ALTER TABLE p ADD CHECK (id <> 1)",
        FUNCTION.format("no", "BEFORE INSERT ON p", "IF new.id = 1 THEN RAISE 'no'; END IF; RETURN new"),
        FUNCTION.format("no", "BEFORE INSERT ON p", "RETURN CASE WHEN new.id <> 1 THEN new END"),
    ],
)
def test_a_row_that_the_database_will_not_take_is_a_conflict(site, obstacle):
    site.run(CASCADING)
    site.did("DELETE FROM p")
    site.run(obstacle)
    assert site.undo()[1] is None
    assert site.rows("TABLE p") == []
    plan, _ = site.undo(skip_conflicts=True)
    assert set(conflicts(plan)) == {("p", "1"), ("c", "1")}
    assert site.rows("SELECT p.id, c.id FROM p LEFT JOIN c ON p = p.id ORDER BY 1") == [(2, 2), (3, None)]


def test_an_update_that_a_trigger_swallows_is_a_conflict(site):
    site.run(CASCADING)
    site.did("UPDATE p SET name = 'x' WHERE id = 1")
    site.run(FUNCTION.format("no", "BEFORE UPDATE ON p", "RETURN old"))
    plan, restored = site.undo()
    assert (restored, conflicts(plan)) == (None, {("p", "1"): "a trigger or rule keeps it as it is"})


@pytest.mark.parametrize("later", ["INSERT INTO c VALUES (1, 3)", "INSERT INTO c VALUES (9, 1)"])
def test_a_counter_stays_true_when_rows_are_skipped(site, later):
    recount = "UPDATE p SET n = n + 1 WHERE id = new.p; UPDATE p SET n = n - 1 WHERE id = old.p; RETURN NULL"
    site.run(f"""CREATE TABLE p (id int PRIMARY KEY, n int); CREATE TABLE c (id int PRIMARY KEY, p int REFERENCES p);
        {FUNCTION.format("n", "AFTER INSERT OR DELETE ON c", recount)}
        INSERT INTO p VALUES (1, 0), (2, 0), (3, 0); INSERT INTO c VALUES (1, 1), (2, 1), (3, 2)""")
    site.did("DELETE FROM c")
    site.run(later)
    plan, _ = site.undo(skip_conflicts=True)
    assert len(plan.conflicts()) == 1
    assert site.rows("SELECT count(*) > 2 FROM c") == [(True,)]
    assert site.rows("SELECT id FROM p WHERE n <> (SELECT count(*) FROM c WHERE p = p.id)") == []


def test_a_column_that_a_trigger_sets_is_reported(site):
    site.run(STAMPED)
    site.did("UPDATE t SET v = 5")
    site.did("UPDATE t SET v = 6")
    _, restored = site.undo()
    assert [(one.table.names[at]) for one in restored.inexact for at in one.changed] == ["version"] * 2
    assert site.rows("SELECT id, v FROM t ORDER BY id") == [(1, 1), (2, 2)]
    assert site.rows("SELECT max(version) FROM t") == [(3,)]


@pytest.mark.parametrize("accident", ["DELETE FROM t", "UPDATE t SET v = 2"])
@pytest.mark.parametrize(
    ("type_", "value", "is_stamp"),
    [
        ("text", "md5(new.x)", False),
        ("int", "new.x * 10", False),
        ("int", "new.x + 1", True),
        ("timestamptz", "new.x + interval '1 day'", False),
        ("timestamptz", "now()", True),
        ("timestamp(0)", "clock_timestamp()", True),
        ("timestamp", "now() AT TIME ZONE 'UTC'", True),
    ],
)
def test_a_trigger_that_changes_more_than_a_stamp_stops_it(site, accident, type_, value, is_stamp):
    site.run(f"CREATE TABLE t (id int PRIMARY KEY, v int, x {type_}); INSERT INTO t VALUES (1, 1, '20200101');")
    site.run(FUNCTION.format("f", "BEFORE INSERT OR UPDATE ON t", f"new.x = {value}; RETURN new"))
    before = site.contents()
    site.did(accident)
    after = site.contents()
    assert any("--without-triggers" in note for note in site.preview().notes) != is_stamp
    plan, restored = site.undo(f"{site.url}%20-cTimeZone%3DAsia/Tokyo")
    if is_stamp:
        assert len(restored.inexact) == 1
    else:
        assert (doubts(plan), site.contents()) == ({("t", "1"): "a trigger or rule changes x"}, after)
        site.undo(without_triggers=True)
        assert site.contents() == before


def test_without_triggers_it_comes_back_too_and_they_fire_afterwards(site):
    site.run(STAMPED + "ALTER TABLE t ENABLE ALWAYS TRIGGER stamp")
    before = site.contents()
    site.did("UPDATE t SET v = 5")
    assert site.undo(without_triggers=True)[1].inexact == []
    assert site.contents() == before
    assert site.rows("SELECT tgenabled FROM pg_trigger WHERE tgrelid = 't'::regclass") == [("A",)]


def test_without_triggers_covers_a_table_that_only_a_foreign_key_reaches(site):
    site.run(CASCADING + "; CREATE RULE no AS ON DELETE TO c DO INSTEAD NOTHING")
    before = site.contents()
    site.did("INSERT INTO p VALUES (9)")
    assert site.undo()[1] is None
    site.undo(without_triggers=True)
    assert site.contents() == before


@pytest.mark.parametrize(
    ("name", "guard", "choices"),
    [
        ("audit_log", "", {}),
        ("notes", FUNCTION.format("no", "BEFORE DELETE OR UPDATE ON notes", "RAISE 'append only'"), {}),
        ("notes", "CREATE RULE no AS ON DELETE TO notes DO INSTEAD NOTHING", {}),
        ("notes", "REVOKE DELETE ON notes FROM shop", {}),
        ("notes", "", {"leave": [NamePattern.parse("*.notes")]}),
    ],
)
def test_an_audit_trail_keeps_the_accident_and_gains_the_undo(site, name, guard, choices):
    site.run(AUDITED.format(name) + guard)
    site.did("UPDATE t SET v = 2", named=["t"])
    plan, restored = site.undo(**choices)
    assert [table.relation.name for table in plan.left] == [name]
    assert {table.name for table in restored.changed.tables} == {"t", name}
    assert site.rows(f"SELECT v, entry FROM t, {name} ORDER BY entry") == [(1, "1"), (1, "2")]


@pytest.mark.parametrize(
    ("effect", "said"), [("TRUNCATE other", "would truncate"), ("DELETE FROM other", "cannot be put back")]
)
def test_a_trigger_that_would_lose_other_rows_stops_it(site, effect, said):
    site.run(
        "CREATE TABLE t (id int); CREATE TABLE other (id int); INSERT INTO t VALUES (1); INSERT INTO other VALUES (1)"
    )
    site.did("DELETE FROM t")
    site.run(FUNCTION.format("f", "AFTER INSERT ON t", f"{effect}; RETURN NULL"))
    site.run(FUNCTION.format("no", "BEFORE INSERT ON other", "RETURN NULL"))
    with pytest.raises(SqlgateError, match=said):
        site.undo()
    assert site.rows("TABLE other") == [(1,)]


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
@pytest.mark.parametrize(
    ("change", "rows"),
    [
        ("ADD w int NOT NULL DEFAULT 7", [(1, 1, "a", 7), (2, 2, "b", 7)]),
        ("ADD w int GENERATED ALWAYS AS (v * 2) STORED", [(1, 1, "a", 2), (2, 2, "b", 4)]),
        ("DROP x", [(1, 1), (2, 2)]),
        ("RENAME v TO w", [(1, 1, "a"), (2, 2, "b")]),
        ("ALTER v TYPE bigint", [(1, 1, "a"), (2, 2, "b")]),
    ],
)
def test_columns_may_have_changed_since(site, key, change, rows):
    site.run(f"CREATE TABLE t (id int {key}, v int, x text); INSERT INTO t VALUES (1, 1, 'a'), (2, 2, 'b')")
    site.did("DELETE FROM t WHERE id = 1; UPDATE t SET v = 5; INSERT INTO t VALUES (3, 3, 'c')")
    site.run(f"ALTER TABLE t {change}")
    site.did("UPDATE t SET id = id + 10")
    site.run("ALTER TABLE t RENAME TO renamed")
    assert site.undo()[1].inexact == []
    assert site.rows("TABLE renamed ORDER BY 1") == rows


def test_a_preview_moves_no_sequence_and_takes_no_transaction_id(site):
    site.run("CREATE SEQUENCE s; CREATE TABLE t (id int); INSERT INTO t VALUES (1);")
    site.run(FUNCTION.format("f", "BEFORE INSERT OR UPDATE ON t", "PERFORM nextval('s'); RETURN new"))
    site.did("UPDATE t SET id = 2")
    state = "SELECT last_value, t.xmax::text, pg_relation_size('t') FROM s, t"
    before = site.rows(state)
    assert len(site.preview().to_apply()) == 2
    assert site.rows(state) == before


def test_rows_are_locked_before_they_are_compared(site, monkeypatch):
    site.run(CASCADING)
    site.did("INSERT INTO p VALUES (9)")
    carry_out = Undo.carry_out

    def after_an_intruder(undo, witness):
        with pytest.raises(psycopg.errors.LockNotAvailable):
            site.run("SELECT FROM p WHERE id = 9 FOR KEY SHARE NOWAIT")
        return carry_out(undo, witness)

    monkeypatch.setattr(Undo, "carry_out", after_an_intruder)
    assert site.undo()[1]


@pytest.mark.parametrize(
    ("obstacle", "said"),
    [
        ("REVOKE INSERT ON c FROM shop", r'GRANT INSERT ON "s\d+"."c" TO shop'),
        ("REVOKE SELECT ON p FROM shop", r'GRANT SELECT ON "s\d+"."p" TO shop'),
        ("ALTER TABLE c ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY", "row security applies"),
    ],
)
def test_a_missing_right_is_named(site, obstacle, said):
    site.run(CASCADING)
    site.did("DELETE FROM p WHERE id = 1")
    site.run(obstacle)
    for attempt in (site.preview, site.undo):
        with pytest.raises(SqlgateError, match=said):
            attempt()
