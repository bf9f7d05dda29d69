"""Migration tools, unchanged, under the policy that `init --preset migrations` writes."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from support import installed
from support.gate import Gate
from support.twins import engine_at, run

HERE = Path(__file__).parent
DJANGO_SETTINGS = """
import os
from psycopg.conninfo import conninfo_to_dict
url = conninfo_to_dict(os.environ["URL"])
keys = {"NAME": "dbname", "USER": "user", "PASSWORD": "password", "HOST": "host", "PORT": "port"}
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql"} | {key: url[name] for key, name in keys.items()}}
INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "library"]
"""
DJANGO_MIGRATION = """
from django.contrib.postgres.operations import AddIndexConcurrently
from django.db import migrations, models
class Migration(migrations.Migration):
    atomic, dependencies, operations = {}, {}, [{}]
"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory, module_shop):
    module_shop.run("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    gate = Gate(tmp_path_factory.mktemp("gate"), "", module_shop.url)
    gate.output("init", "--preset", "migrations", "--agent", "coder", "--force")
    # On a busy machine, the gate's own look at a view can outlast the default.
    gate.rewrite_policy(gate.config.read_text().replace("\nscratch =", '\nlock_wait = "10s"\nscratch ='))
    gate.start()
    yield gate
    gate.finish()


def approvals_for(gate, attempt):
    """Approves what is held until the tool succeeds. `attempt` gives its error, or nothing. Returns the reasons."""
    reasons = []
    while error := attempt():
        held = re.search(r"request (\w+): it would ([^\n]*?)\. Nothing", error)
        assert held and len(reasons) < 5, error
        gate.output("review", "approve", held[1], "--approver", "ann")
        reasons.append(held[2])
    return reasons


def error_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, **options)
    return done.stderr if done.returncode else ""


def columns(shop, table):
    with shop.connect() as connection:
        return [column.name for column in connection.execute(f"TABLE {table}").description]


def test_django(gate, module_shop, tmp_path):
    installed.module("django")
    (folder := tmp_path / "library" / "migrations").mkdir(parents=True)
    (folder / "__init__.py").touch()
    (tmp_path / "settings.py").write_text(DJANGO_SETTINGS)
    steps = (
        """migrations.CreateModel("Book", [("id", models.BigAutoField(primary_key=True)),
            ("title", models.CharField(max_length=50)), ("shelf", models.TextField())]),
            migrations.RunSQL("INSERT INTO library_book (title, shelf) SELECT generate_series(1, 500), 'a'")""",
        """migrations.AddField("Book", "pages", models.IntegerField(default=0)),
            migrations.AlterField("Book", "title", models.CharField(max_length=200))""",
        """AddIndexConcurrently("Book", models.Index(fields=["title"], name="by_title"))""",
        """migrations.RunSQL("UPDATE library_book SET pages = 1"), migrations.RemoveField("Book", "shelf"),
            migrations.RenameField("Book", "title", "name")""",
    )
    for number, operations in enumerate(steps):
        earlier = [("library", f"m{number - 1}")] * bool(number)
        text = DJANGO_MIGRATION.format("Concurrently" not in operations, earlier, operations)
        (folder / f"m{number}.py").write_text(text)
    env = os.environ | {"URL": gate.url("coder"), "DJANGO_SETTINGS_MODULE": "settings"}
    reasons = approvals_for(gate, lambda: error_of(sys.executable, "-m", "django", "migrate", cwd=tmp_path, env=env))
    assert len(reasons) == 3, reasons  # two of the contrib apps' migrations drop something too
    assert "drop column public.library_book.shelf" in reasons[-1]
    assert columns(module_shop, "library_book") == ["id", "name", "pages"]
    assert module_shop.value("SELECT sum(pages) FROM library_book") == 500


def test_alembic_with_enums(gate, module_shop, tmp_path):
    command, config = (installed.module(f"alembic.{name}") for name in ("command", "config"))
    errors = installed.module("sqlalchemy.exc")
    (tmp_path / "versions").mkdir()
    (tmp_path / "env.py").write_text("""
from alembic import context
context.configure(connection=context.config.attributes["connection"])
with context.begin_transaction():
    context.run_migrations()
""")
    upgrades = (
        """op.create_table("issues", sa.Column("id", sa.Integer, primary_key=True), sa.Column("old", sa.Text),
            sa.Column("state", sa.Enum("open", "closed", name="state")))""",
        """op.execute("ALTER TYPE state ADD VALUE 'parked'")""",
        """op.drop_column("issues", "old"); op.alter_column("issues", "state", new_column_name="status")""",
    )
    for number, upgrade in enumerate(upgrades):
        (tmp_path / "versions" / f"r{number}.py").write_text(f"""
import sqlalchemy as sa
from alembic import op
revision, down_revision = "r{number}", {f"r{number - 1}" if number else None!r}
def upgrade():
    {upgrade}
""")

    def upgrade_to(revision):
        try:
            with engine_at(gate.url("coder")) as engine, engine.connect() as connection:
                settings = config.Config(attributes={"connection": connection})
                settings.set_main_option("script_location", str(tmp_path))
                command.upgrade(settings, revision)
        except errors.DBAPIError as error:
            return str(error)

    assert [len(approvals_for(gate, lambda r=revision: upgrade_to(r))) for revision in ("r0", "r1", "r2")] == [0, 0, 1]
    assert columns(module_shop, "issues") == ["id", "status"]
    assert module_shop.value("SELECT enum_range(NULL::state)::text") == "{open,closed,parked}"


def test_drizzle(gate, module_shop, tmp_path):
    installed.require(shutil.which("node") and (HERE / "node_modules" / "drizzle-orm").exists(), "drizzle-orm")
    guarded = "DO $$ BEGIN {}; EXCEPTION WHEN duplicate_object THEN null; END $$;"
    statements = (
        guarded.format("""CREATE TYPE "role" AS ENUM('admin', 'member')"""),
        'CREATE TABLE IF NOT EXISTS "teams" ("id" uuid PRIMARY KEY DEFAULT gen_random_uuid() NOT NULL);',
        'CREATE TABLE IF NOT EXISTS "members" ("team_id" uuid, "role" "role" NOT NULL);',
        guarded.format('ALTER TABLE "members" ADD CONSTRAINT "fk" FOREIGN KEY ("team_id") REFERENCES "teams"("id")'),
        'CREATE INDEX IF NOT EXISTS "by_team" ON "members" ("team_id");',
    )
    (tmp_path / "0000_teams.sql").write_text("\n--> statement-breakpoint\n".join(statements))
    (tmp_path / "meta").mkdir()
    entry = {"idx": 0, "when": 1, "tag": "0000_teams", "breakpoints": True}
    (tmp_path / "meta" / "_journal.json").write_text(json.dumps({"entries": [entry]}))
    command = "node", HERE / "drizzle_migrate.js", gate.url("coder"), tmp_path
    assert approvals_for(gate, lambda: error_of(*command)) == ["run a DO block"]
    assert module_shop.value("SELECT count(*) FROM pg_constraint WHERE conname = 'fk'") == 1
    assert module_shop.value("SELECT count(*) FROM drizzle.__drizzle_migrations") == 1


def test_langgraphs_checkpointer_and_store(gate):
    saver_type = installed.module("langgraph.checkpoint.postgres").PostgresSaver
    store_type = installed.module("langgraph.store.postgres").PostgresStore
    checkpoint = installed.module("langgraph.checkpoint.base").empty_checkpoint()
    with saver_type.from_conn_string(url := gate.url("coder")) as saver, store_type.from_conn_string(url) as store:
        for _ in range(2):
            saver.setup()
            store.setup()
        saved = saver.put({"configurable": {"thread_id": "1", "checkpoint_ns": ""}}, checkpoint, {}, {})
        assert saver.get(saved)["id"] == checkpoint["id"]
        store.put(("users",), "ann", {"likes": "tea"})
        assert store.get(("users",), "ann").value == {"likes": "tea"}


def test_a_supabase_migration_a_statement_at_a_time(start_gate, shop):
    shop.run("""CREATE SCHEMA auth; CREATE TABLE auth.users (id uuid PRIMARY KEY, phone text);
        CREATE FUNCTION auth.uid() RETURNS uuid STABLE LANGUAGE sql AS 'SELECT NULL::uuid'""")
    gate = start_gate("[agents.coder]")
    gate.output("init", "--preset", "migrations", "--agent", "coder", "--force")
    gate.restart()
    agent = gate.connect("coder")
    for sql in (
        "CREATE TABLE profiles (id uuid PRIMARY KEY, name text)",
        "ALTER TABLE profiles ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY own ON profiles USING (auth.uid() = id)",
    ):
        agent.execute(sql)
    assert shop.value("SELECT relrowsecurity FROM pg_class JOIN pg_policy ON polrelid = pg_class.oid")
    assert [column.name for column in agent.execute("TABLE auth.users").description] == ["id"]
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="add a foreign key"):
        agent.execute("ALTER TABLE profiles ADD FOREIGN KEY (id) REFERENCES auth.users")


def test_pg_restore(gate, module_shop, new_shop, pg_program, tmp_path):
    source, dump = new_shop(), tmp_path / "dump"
    source.run("""DROP SCHEMA public CASCADE; CREATE SCHEMA public; CREATE TYPE size AS ENUM ('s');
        CREATE TABLE makers (id serial PRIMARY KEY); INSERT INTO makers SELECT FROM generate_series(1, 5000);
        CREATE TABLE parts (id int GENERATED ALWAYS AS IDENTITY, maker int REFERENCES makers, size size);
        CREATE INDEX ON parts (maker); CREATE VIEW small AS SELECT * FROM parts WHERE size = 's'""")
    run(pg_program("pg_dump"), "--format=custom", "--file", dump, source.url)
    run(pg_program("pg_restore"), "--exit-on-error", "--no-acl", "--dbname", gate.url("coder"), dump)
    assert module_shop.value("SELECT (count(*), nextval('makers_id_seq'))::text FROM makers") == "(5000,5001)"
    assert columns(module_shop, "small") == ["id", "maker", "size"]
