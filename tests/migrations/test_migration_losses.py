"""What a change destroys is counted and kept, though its text names no table or column."""

import pytest
from support.migration_site import LARGE

MOODS = "CREATE TYPE mood AS ENUM ('ok');"
DOUBLED = "CREATE FUNCTION doubled(int) RETURNS int IMMUTABLE RETURN $1 * 2;"


def data_lines(site, sql):
    request = site.held(sql, site.connect("reviewed"))  # these stay open, and an agent may have only 100
    return [line.removeprefix("data: ") for line in site.lines(request) if line.startswith("data: ")]


def undo(site, sql):
    *_, record = (row["id"] for row in site.gate.ledger() if row["sql"] == sql and row["outcome"] == "committed")
    site.gate.output("undo", record, "--commit")


def test_a_cascade_counts_the_values_of_the_columns_that_it_reaches(site):
    work = site.scratch
    site.owner.execute(f"""{MOODS} {DOUBLED} CREATE DOMAIN moods AS mood[]; CREATE DOMAIN cents AS int;
        CREATE TYPE {work}.kind AS ENUM ('a');
        CREATE FUNCTION doubled(text) RETURNS text RETURN $1 || $1;
        CREATE TABLE t (id int, m mood, many moods, prices cents[], k {work}.kind, row applied,
            twice int GENERATED ALWAYS AS (doubled(id)) STORED);
        INSERT INTO t (m) VALUES ('ok'); INSERT INTO t (many) VALUES ('{{ok}}'), ('{{}}');
        INSERT INTO t (prices) SELECT '{{}}' FROM generate_series(1, 4);
        INSERT INTO t (k) SELECT 'a' FROM generate_series(1, 5);
        INSERT INTO t (row) SELECT ('a', NULL)::applied FROM generate_series(1, 6);
        INSERT INTO t (id) SELECT generate_series(1, 7)""")
    for dropped, rows in {
        "TYPE mood": 3,
        "DOMAIN moods": 2,
        "DOMAIN cents": 4,
        f"SCHEMA {work}": 5,
        "TABLE applied": 6,
        "FUNCTION doubled(int)": 7,
        "FUNCTION doubled(text)": 0,
    }.items():
        assert data_lines(site, f"DROP {dropped} CASCADE") == [f"{rows} rows of t lose a value"] * bool(rows), dropped


def test_a_cascade_counts_whole_tables_and_fields(site):
    site.owner.execute(f"""{MOODS} CREATE TABLE by_mood (m mood, id int) PARTITION BY LIST (m);
        CREATE TABLE part PARTITION OF by_mood DEFAULT; INSERT INTO by_mood VALUES ('ok', 1), (NULL, 2);
        CREATE TYPE pair AS (m mood, n int); CREATE TABLE pairs AS SELECT ('ok', 1)::pair AS p""")
    assert sorted(data_lines(site, "DROP TYPE mood CASCADE")) == [
        "1 rows of pairs lose a value",
        "2 rows of by_mood are lost",
    ]


def test_dropping_an_extension_counts_its_columns(site):
    site.owner.execute("CREATE EXTENSION IF NOT EXISTS citext SCHEMA public")
    site.owner.execute("CREATE TABLE t AS SELECT '{a}'::citext[] AS names FROM generate_series(1, 2)")
    assert data_lines(site, "DROP EXTENSION citext CASCADE") == ["2 rows of t lose a value"]


def test_undo_puts_back_what_a_cascade_took(site):
    site.owner.execute(f"{MOODS} ALTER TABLE plans ADD m mood; UPDATE plans SET m = 'ok' WHERE id <= 3")
    site.approve(site.held(sql := "DROP TYPE mood CASCADE"))
    site.agent.execute(sql)
    site.owner.execute(f"{MOODS} ALTER TABLE plans ADD m mood")
    undo(site, sql)
    assert site.value("SELECT array_agg(id ORDER BY id) FROM plans WHERE m = 'ok'") == [1, 2, 3]


def test_a_cascade_late_in_a_script_needs_one_approval(site):
    site.owner.execute("""CREATE TABLE t (id int, s status) PARTITION BY LIST (id);
        CREATE TABLE part PARTITION OF t DEFAULT; INSERT INTO t VALUES (1, 'new')""")
    script = "BEGIN; CREATE TABLE first (id int); COMMIT; BEGIN; DROP TYPE status CASCADE; COMMIT"
    site.approve(site.held(script))
    site.agent.execute(script)
    assert site.columns("t") == ["id"]


def test_a_cascade_takes_no_column_that_could_not_be_dropped_by_name(site):
    site.owner.execute(f"{MOODS} CREATE TABLE vault.moods (m mood)")
    site.callback(site.owner.execute, "DROP TABLE vault.moods")
    error = site.refused("DROP TYPE mood CASCADE")
    assert (error.sqlstate, "vault" in str(error)) == ("42501", False)
    masked = site.connect("masked")
    site.owner.execute("CREATE DOMAIN address AS text; ALTER TABLE guarded.people ALTER email TYPE address")
    site.callback(site.owner.execute, "ALTER TABLE guarded.people ALTER email TYPE text")
    direct, cascade = (
        site.refused(sql, masked) for sql in ("ALTER TABLE guarded.people DROP email", "DROP DOMAIN address CASCADE")
    )
    assert direct.diag.message_primary == cascade.diag.message_primary
    assert "would not fit" in str(cascade)


def test_a_cascade_within_scratch_or_new_objects_passes(site):
    work = site.scratch
    site.agent.execute(f"CREATE TYPE {work}.k AS ENUM ('a'); CREATE TABLE {work}.t AS SELECT 1 AS id, 'a'::{work}.k")
    site.agent.execute(f"DROP TYPE {work}.k CASCADE")
    site.agent.execute(f"{MOODS} CREATE TABLE t AS SELECT 1 AS id, 'ok'::mood; DROP TYPE mood CASCADE")
    assert site.columns(f"{work}.t") == site.columns("t") == ["id"]


def test_the_indexes_and_sequences_of_a_masked_table_can_be_renamed(site):
    site.owner.execute("""CREATE TABLE guarded.leads (id serial PRIMARY KEY, email text) PARTITION BY LIST (id);
        CREATE TABLE guarded.part PARTITION OF guarded.leads DEFAULT;
        CREATE INDEX whole ON ONLY guarded.leads (id); CREATE INDEX piece ON guarded.part (id)""")
    site.callback(site.owner.execute, "DROP TABLE guarded.leads")
    masked = site.connect("masked")
    masked.execute("ALTER INDEX guarded.whole ATTACH PARTITION guarded.piece")
    renames = """ALTER INDEX guarded.leads_pkey RENAME TO a; ALTER TABLE guarded.whole RENAME TO b;
        ALTER SEQUENCE guarded.leads_id_seq RENAME TO c"""
    site.approve(site.held(renames, masked))
    masked.execute(renames)
    for kind in ("INDEX", "TABLE"):  # Postgres renames a table under either word
        assert site.refused(f"ALTER {kind} guarded.leads RENAME TO d", masked).sqlstate == "42501"


@pytest.mark.parametrize(
    ("old", "new", "kept", "changed"),
    [
        ("json", "jsonb", r'{"b": "\\\":",   "a": [{"a": 1.0}, {"a": 2}]}', '{"x": {"a": 1, "a": 2}}'),
        ("text", "jsonb USING v::jsonb", '{"b": 1, "a": 2}', '{"a": 1, "a": 2}'),
        ("json[]", "jsonb[]", '{1, "{}"}', r'{"{\"a\": 1, \"a\": 2}"}'),
        ("text", "varchar(3)", "ab ", "abc "),
        ("varchar(9)[]", "varchar(3)[]", '{"ab "}', '{"abc "}'),
        ("text", "char(3)", "ab", "ab "),
    ],
)
def test_a_new_type_is_held_only_if_a_value_would_change(site, old, new, kept, changed):
    site.owner.execute(f"CREATE TABLE same (v {old}); CREATE TABLE other (v {old})")
    site.owner.execute("INSERT INTO same VALUES (%s), (NULL)", [kept])
    site.owner.execute("INSERT INTO other VALUES (%s), (NULL), (%s), (%s)", [kept, changed, changed])
    site.agent.execute(f"ALTER TABLE same ALTER v TYPE {new}")
    assert data_lines(site, f"ALTER TABLE other ALTER v TYPE {new}") == ["2 rows of other lose a value"]


def test_undo_puts_back_the_spaces_that_a_limit_cut(site):
    site.owner.execute("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'abc  '), (2, 'a')")
    site.approve(site.held(sql := "ALTER TABLE t ALTER v TYPE varchar(3)"))
    site.agent.execute(sql)
    site.owner.execute("ALTER TABLE t ALTER v TYPE text")
    undo(site, sql)
    assert site.value("SELECT array_agg(v ORDER BY id) FROM t") == ["abc  ", "a"]


def test_a_higher_limit_needs_no_look_at_a_large_table(site):
    site.owner.execute(LARGE)
    site.agent.execute("ALTER TABLE events ALTER tag TYPE varchar(9)")


def test_a_hidden_value_is_not_tested_before_a_person_is_asked(site):
    masked = site.connect("masked")
    site.held("ALTER TABLE guarded.notes ALTER body TYPE jsonb USING body::jsonb", masked)
    site.held("ALTER TABLE guarded.people ALTER email TYPE varchar(3)", masked)
