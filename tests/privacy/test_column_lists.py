"""Under `columns`, a table reads as if it had only the listed columns, and takes writes only to the listed ones."""

import subprocess

import psycopg
import pytest
from support.gate_judging import judge_of, rule_against, sent
from support.gate_talk import lines

OBJECTS = """
CREATE TABLE docs (
    id int PRIMARY KEY, secret text DEFAULT 'CANARY' UNIQUE CHECK (secret <> ''), tenant int CHECK (tenant > 0),
    "Title" text);
INSERT INTO docs VALUES (1, 'CANARY', 7, 'one');
CREATE TABLE old_docs (extra text DEFAULT 'CANARY') INHERITS (docs);
CREATE VIEW all_docs AS TABLE docs;
CREATE VIEW doc_titles AS SELECT "Title" FROM docs;
CREATE VIEW swapped AS SELECT id, tenant AS "Title", "Title" AS tenant FROM docs;
CREATE VIEW swapped_again (a, b, c) AS TABLE swapped;
CREATE TABLE logs (day int, line text) PARTITION BY LIST (day);
CREATE TABLE logs_1 PARTITION OF logs FOR VALUES IN (1);
INSERT INTO logs VALUES (1, 'CANARY');
CREATE TABLE notes (id int, secret text); INSERT INTO notes VALUES (1, 'open');
CREATE TABLE tags (id int, tag text); INSERT INTO tags VALUES (1, 'a');
"""
RULES = """
tables = { "*" = ["select", "insert", "update", "delete", "alter"] }
columns.docs = { select = ["id", "TENANT", '"Title"'], update = ['"Title"'], insert = ["id", "tenant", '"Title"'] }
columns.public.logs_1 = { select = "day", insert = ["day"] }
columns.tags = { select = ["id", "tag"], insert = ["id", "tag"] }
"""
UPSERT = "INSERT INTO docs (id) VALUES (1) ON CONFLICT"


@pytest.fixture(scope="module")
def judge(module_shop):
    module_shop.run(OBJECTS)
    return judge_of(module_shop, RULES)


@pytest.fixture
def owner(module_shop, judge):
    with module_shop.connect() as connection, connection.transaction(force_rollback=True):
        yield connection


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT * FROM docs", [(1, 7, "one")]),
        ("TABLE docs", [(1, 7, "one")]),
        ("SELECT to_json(d) FROM docs d", [({"id": 1, "tenant": 7, "Title": "one"},)]),
        ("SELECT b FROM docs d (a, b)", [(7,)]),
        ("SELECT d.*, count(*) FROM docs d GROUP BY id", [(1, 7, "one", 1)]),
        ("SELECT secret FROM notes WHERE id IN (SELECT id FROM docs)", [("open",)]),
        ("SELECT id FROM docs WHERE id IN (SELECT id FROM notes WHERE secret = 'open')", [(1,)]),
        ("DELETE FROM docs WHERE id IN (SELECT id FROM notes WHERE secret = 'open') RETURNING id", [(1,)]),
        (f'{UPSERT} ON CONSTRAINT docs_pkey DO UPDATE SET "Title" = excluded.id RETURNING *', [(1, 7, "1")]),
        ("UPDATE swapped_again SET c = 'x' RETURNING *", [(1, 7, "x")]),
        ("SELECT * FROM logs", [(1,)]),
        ("SELECT * FROM doc_titles", [("one",)]),
        ("INSERT INTO old_docs (id) VALUES (2) RETURNING *", [(2, None, None)]),
        ("""UPDATE docs d SET "Title" = 'x' RETURNING *, d::text""", [(1, 7, "x", "(1,7,x)")]),
        ("INSERT INTO tags VALUES (2, 'b') RETURNING *", [(2, "b")]),
    ],
)
def test_stars_and_whole_rows_leave_out_the_unlisted_columns(judge, owner, sql, expected):
    assert owner.execute(sent(judge, sql)).fetchall() == expected


def test_copy_leaves_out_the_unlisted_columns(judge, owner):
    with owner.cursor().copy(sent(judge, "COPY docs TO STDOUT")) as copy:
        assert list(copy.rows()) == [("1", "7", "one")]


@pytest.mark.parametrize(
    "sql",
    lines("""
        SELECT secret FROM docs
        SELECT id FROM docs d WHERE d.secret = 'x'
        SELECT (SELECT secret FROM docs) FROM notes
        SELECT 1 FROM docs JOIN notes USING (secret)
        SELECT extra FROM old_docs
        SELECT line FROM logs
        COPY docs (secret) TO STDOUT
        DELETE FROM docs WHERE secret = 'x'
        DELETE FROM docs RETURNING secret
        DELETE FROM docs d RETURNING d::text || secret
        UPDATE docs SET "Title" = secret
        UPDATE docs SET "Title" = (SELECT secret FROM tags)
        UPDATE docs SET "Title" = (SELECT secret FROM docs d)
        INSERT INTO docs (id) VALUES (1) ON CONFLICT (secret) DO NOTHING
        INSERT INTO docs (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET "Title" = excluded.secret
        INSERT INTO docs (id, secret) VALUES (1, DEFAULT) ON CONFLICT (id) DO UPDATE SET "Title" = excluded.secret
        INSERT INTO docs (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET "Title" = '' WHERE excluded.secret < 'D'
        MERGE INTO docs d USING tags ON d.secret = tag WHEN MATCHED THEN DELETE
        MERGE INTO tags USING docs d ON true WHEN MATCHED THEN UPDATE SET tag = d.secret
        COPY docs (id) FROM STDIN WHERE secret < 'D'
        COPY docs (id) FROM STDIN WHERE docs::text < 'D'
    """),
)
def test_naming_an_unlisted_column_is_denied(judge, sql):
    assert rule_against(judge, sql) == "column"


@pytest.mark.parametrize("sql", ['UPDATE docs d SET "Title" = d::text', "UPDATE tags t SET tag = t"])
def test_what_cannot_leave_them_out_is_refused(judge, sql):
    assert rule_against(judge, sql) == "privacy"


@pytest.mark.parametrize(
    "sql", ["TABLE tags", "SELECT t::text FROM tags t", "DELETE FROM tags t RETURNING *, t::text", "SELECT * FROM tags"]
)
def test_a_column_added_after_the_verdict_is_left_out(judge, owner, sql):
    text = sent(judge, sql)
    owner.execute("ALTER TABLE tags ADD later text DEFAULT 'CANARY'")
    (row,) = owner.execute(text).fetchall()
    assert "CANARY" not in str(row)


@pytest.mark.parametrize("sql", ["SELECT later FROM tags", "UPDATE tags SET tag = later FROM notes RETURNING tag"])
def test_a_column_added_after_the_verdict_cannot_be_named(judge, owner, sql):
    text = sent(judge, sql)
    owner.execute("ALTER TABLE tags ADD later text DEFAULT 'CANARY'")
    with pytest.raises((psycopg.errors.UndefinedColumn, psycopg.errors.AmbiguousColumn)):
        owner.execute(text)


@pytest.mark.parametrize(
    "sql",
    lines("""
        UPDATE docs SET tenant = 9
        UPDATE old_docs SET ("Title", tenant) = ('x', 9)
        INSERT INTO docs (id, secret) VALUES (2, 'x')
        INSERT INTO docs VALUES (2, 7)
        INSERT INTO docs (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET tenant = 9
        INSERT INTO logs (day, line) VALUES (1, 'x')
        INSERT INTO tags SELECT * FROM tags
        MERGE INTO docs USING tags ON true WHEN MATCHED THEN UPDATE SET tenant = 9
        MERGE INTO docs USING tags ON false WHEN NOT MATCHED THEN INSERT (secret) VALUES ('x')
        WITH w AS (UPDATE all_docs SET tenant = 9) SELECT
        UPDATE swapped SET "Title" = 9
        UPDATE swapped_again SET b = 9
        COPY docs FROM STDIN
        COPY docs (id, secret) FROM STDIN
    """),
)
def test_writing_an_unlisted_column_is_denied(judge, sql):
    assert rule_against(judge, sql) == "column"


@pytest.mark.parametrize(
    "sql", ["INSERT INTO docs (id, secret) VALUES (2, DEFAULT)", """UPDATE doc_titles SET "Title" = 'x'"""]
)
def test_a_write_that_gives_only_listed_columns_a_value_passes(judge, sql):
    assert rule_against(judge, sql) is None


def test_an_upsert_reaches_no_unlisted_column_by_another_name(judge):
    assert rule_against(judge, f'{UPSERT} (id) DO UPDATE SET "Title" = excluded::text') == "privacy"
    for name in ("docs_secret_key", "nosuch"):
        assert rule_against(judge, f'{UPSERT} ON CONSTRAINT {name} DO UPDATE SET "Title" = 1') == "constraint.unknown"


def test_a_subquerys_column_never_falls_to_the_target(judge, owner):
    text = sent(judge, 'UPDATE docs SET "Title" = (SELECT secret FROM notes) RETURNING "Title"')
    owner.execute("ALTER TABLE notes DROP secret")
    with pytest.raises(psycopg.errors.UndefinedColumn):
        owner.execute(text)


def test_a_list_that_names_a_missing_column_fails_closed(module_shop, judge):
    stale = judge_of(module_shop, 'tables = { docs = "select" }\ncolumns.docs.update = ["nosuch"]')
    assert rule_against(stale, "SELECT id FROM docs") == "privacy"


def test_the_catalogs_and_pg_dump_leave_out_unlisted_columns(judge, start_module_gate, pg_bin):
    gate = start_module_gate(f"[agents.a]\n{RULES}")
    listed = "SELECT column_name FROM information_schema.columns WHERE table_name = 'docs' ORDER BY ordinal_position"
    assert gate.connect("a").execute(listed).fetchall() == [("id",), ("tenant",), ("Title",)]
    dump = subprocess.run(
        [pg_bin / "pg_dump", "-t", "docs", gate.url("a")], capture_output=True, text=True, check=False
    )
    assert "1\t7\tone" in dump.stdout, dump.stderr
    assert "docs_tenant_check" in dump.stdout
    assert "secret" not in dump.stdout
