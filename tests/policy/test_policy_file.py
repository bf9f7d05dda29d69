import hashlib
import tomllib

import pytest

from sqlgate.errors import SqlgateError
from sqlgate.policy import model
from sqlgate.policy.fields import Section
from sqlgate.policy.file import load, state_dir
from sqlgate.policy.names import NamePattern

UPSTREAM = 'upstream = "postgresql://shop@localhost/shop"\n'
BOT = UPSTREAM + "[agents.bot]\n"
ORDERS = NamePattern.parse("orders")


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "sqlgate.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def bot(write):
    return lambda text: load(write(BOT + text)).policy.agents["bot"]


@pytest.mark.parametrize(
    ("section", "key", "written", "value"),
    [
        ("thresholds", "delete", "0", 0),
        ("thresholds", "delete", '"10,000"', 10_000),
        ("thresholds", "DELETE", '"1 000 000"', 1_000_000),
        ("thresholds", "delete", '"Unlimited"', None),
        ("thresholds", "bytes", '"16MB"', 16 << 20),
        ("thresholds", "bytes", '"1,024 kB"', 1 << 20),
        ("thresholds", "bytes", "300", 300),
        ("budgets", "window", '"1h30m"', 5400),
        ("budgets", "window", '"2 days"', 172_800),
        ("timeouts", "lock", '"500ms"', 0.5),
        ("timeouts", "statement", '"unlimited"', None),
    ],
)
def test_values_as_people_write_them(bot, section, key, written, value):
    assert getattr(getattr(bot(f"{section}.{key} = {written}"), section), key.lower()) == value


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("thresholds.delete = -1", "negative"),
        ("thresholds.delete = true", "not true"),
        ("thresholds.delete = 10.000", "decimal"),
        ('thresholds.delete = "10.000"', "whole number"),
        ('thresholds.delete = "1,5"', "whole number"),
        ('thresholds.delete = "5MB"', "whole number"),
        ("thresholds.delete = 9_000_000_000_000_000_000", "too large"),
        ('thresholds.bytes = "1.5GB"', "a size"),
        ("thresholds.tables.public.orders = { delete = -1 }", "negative"),
        ("thresholds.tables.orders = 5", "a table of keys"),
        ("thresholds.tables.orders = { delet = 5 }", "unknown key 'delet'; did you mean 'delete'?"),
        ("thresholds = { delete = 1, DELETE = 2 }", "twice"),
        ("timeouts.lock = 30", "a duration"),
        ('timeouts.lock = "0s"', "over zero"),
        ('timeouts.lock = "30d"', "at most 24d"),
        ('budgets.window = "unlimited"', "a duration"),
        ("treshold = {}", "unknown key 'treshold'; did you mean 'thresholds'?"),
        ("zzz = 1", "the choices are: roles, tables,"),
        ('tables.orders = [\n"select",\n"selct",\n]', "did you mean 'select'?"),
        ('tables.orders = "select, insert"', "its own quotes"),
        ('tables.public.orders = "selct"', "operation"),
        ('tables = ["orders"]', "a table of keys"),
        ('tables."a b" = "select"', "is not a name"),
        ('tables.a.b.c = ["select"]', "operations"),
        ('tables."Orders" = "select"', "ambiguous"),
        ('budgets.tables.sales."Orders" = { delete = 1 }', "ambiguous"),
        ("functions = [1]", "a name in quotes"),
        ('settings = ["a b"]', "name of a setting"),
        ('[agents." x"]', "agent's name"),
        ("tables = {", "not valid TOML"),
        ("functions =\u00a0[]", "NO-BREAK SPACE"),
        ("functions = \u201cf\u201d", "LEFT DOUBLE QUOTATION MARK"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_mistakes_name_the_line_and_the_cause(write, line, cause, newline):
    text = f'{BOT}side_effects.log = [\n  "insert",\n]\n{line}\n[agents.other]\nfunctions = []\n'
    with pytest.raises(SqlgateError) as raised:
        load(write(text.replace("\n", newline)))
    assert "line 6" in str(raised.value)
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "upstream: is required"),
        (UPSTREAM + "listen = '6543'", "line 2: listen: expected host:port"),
        (UPSTREAM + "listen = 'a:70000'", "line 2: listen: expected host:port"),
        (UPSTREAM + "allow_plaintext = 'no'", "line 2: allow_plaintext: expected true or false"),
        (UPSTREAM + "max_statement_size = 0", "line 2: max_statement_size"),
        (UPSTREAM + "version = 2", "line 2: version"),
        (UPSTREAM + "[tls]\ncert = 'a'", "line 2: tls.key: is required"),
        ("\nupstream = 'postgresql://u:a@b@host/db'", "line 2: upstream: .*write @ as %40"),
        (UPSTREAM.encode() + b"# caf\xe9", "line 2: this is not UTF-8"),
        ("a = " + "[" * 50_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_mistakes_outside_agents(write, content, message):
    with pytest.raises(SqlgateError, match=message):
        load(write(content))


def test_spellings_of_one_table_are_merged(bot):
    agent = bot("""
        tables = { orders = "SELECT", "public.orders" = ["Insert"], public.ORDERS = "delete" }
        thresholds.tables.orders = { delete = 5, insert = 1, update = "unlimited" }
        thresholds.tables.public.orders = { delete = 3, update = 9 }
    """)
    assert agent.tables == {ORDERS: {"select", "insert", "delete"}}
    assert agent.thresholds.tables == {ORDERS: model.TableLimits(delete=3, insert=1, update=9)}


def test_quoted_names_and_lone_strings(bot):
    agent = bot("""
        tables = { '"Orders"' = "select", "\\"Zoë\\"" = "select", "größe" = "select" }
        functions = "pg_sleep"
        settings = "App.*"
    """)
    assert [pattern.name for pattern in agent.tables] == ["Orders", "Zoë", "größe"]
    assert [(pattern.name, pattern.has_schema) for pattern in agent.functions] == [("pg_sleep", False)]
    assert agent.settings == ("app.*",)


def test_a_file_saved_on_windows(write):
    text = BOT + 'tables.orders = "select"\n'
    content = text.replace("\n", "\r\n").encode("utf-8-sig")
    loaded = load(write(content))
    assert loaded.digest == hashlib.sha256(content).hexdigest()
    assert loaded.text == text.replace("\n", "\r\n")
    assert loaded.policy == load(write(text)).policy


def test_paths_start_at_the_file(write, tmp_path):
    policy = load(write(UPSTREAM + "tls = { cert = 'a.pem', key = '/b.pem' }")).policy
    assert policy.state_dir == tmp_path / ".sqlgate"
    assert (policy.tls.cert, str(policy.tls.key)) == (tmp_path / "a.pem", "/b.pem")


def test_the_environment_overrides(write, tmp_path, monkeypatch):
    path = write("listen = '127.0.0.1:1'\nstate_dir = 'a'")
    monkeypatch.setenv("SQLGATE_UPSTREAM", "dbname=x")
    monkeypatch.setenv("SQLGATE_LISTEN", "[::1]:2")
    monkeypatch.setenv("SQLGATE_STATE_DIR", "b")
    policy = load(path).policy
    assert (policy.upstream, policy.address, policy.state_dir) == ("dbname=x", ("::1", 2), tmp_path / "b")
    assert state_dir(path) == policy.state_dir
    monkeypatch.setenv("SQLGATE_LISTEN", "nonsense")
    with pytest.raises(SqlgateError, match=r"^SQLGATE_LISTEN: expected host:port"):
        load(path)


def test_a_misspelt_state_dir_is_not_taken_for_the_default(write):
    with pytest.raises(SqlgateError, match="did you mean 'state_dir'"):
        state_dir(write("statedir = 'a'"))


@pytest.mark.parametrize(
    ("lines", "exposed"),
    [
        ("", False),
        ("listen = 'localhost:1'", False),
        ("listen = '[::1]:1'", False),
        ("listen = '[::]:1'", True),
        ("listen = '127.example:1'", True),
        ("listen = '0.0.0.0:1'", True),
        ("listen = '0.0.0.0:1'\nallow_plaintext = true", False),
        ("listen = '0.0.0.0:1'\ntls = { cert = 'a', key = 'b' }", False),
    ],
)
def test_exposure(write, lines, exposed):
    assert bool(load(write(UPSTREAM + lines)).policy.exposure_problem()) == exposed


@pytest.mark.parametrize(
    "lines",
    [
        'upstream = "postgresql://u:hunter2@host/db"',
        'upstream = "postgresql://u:hunter2@/#:hunter2@host/db"',
        'upstream = "postgresql://u:hunter2%zz@host/db"',
        'upstream = "postgresql://u:hunter2?password=x@host/db"',
        'upstream = "postgresql://u:hunter2 password=x@host/db"',
        'upstream = "postgresql://host:5432/db?password=a@hunter2&sslpassword=hunter2"',
        'upstream = "postgresql://host/db?pass%77ord=hunter2"',
        'upstream = "postgresql\\u003a//u:hunter2@host/db"',
        "UPSTREAM = '''host=host\npassword = 'a\\' b=hunter2' dbname=db'''",
        "upstream = 'host=host password=a\\ b=hunter2'",
        UPSTREAM + '# upstream = "postgresql://u:hunter2@host/db"',
        UPSTREAM + 'password_command = "echo hunter2"',
        UPSTREAM + "password_command = '''cat\n[agents]\nhunter2'''",
        UPSTREAM + '[roles.early]\n[webhook]\nurl = "https://host/hunter2"',
        UPSTREAM + '# password_command = "X=1 Y=hunter2 fetch"',
    ],
)
def test_passwords_reach_neither_text_nor_errors(write, monkeypatch, lines):
    path = write(lines + '\n[agents.bot.tables]\nreset_password = "select"\n')
    try:
        shown = repr(load(path))
    except SqlgateError as error:
        shown = str(error)
    assert "hunter2" not in shown
    monkeypatch.setenv("SQLGATE_UPSTREAM", "dbname=x")
    text = load(path).text
    assert "hunter2" not in text
    assert tomllib.loads(text)["agents"] == {"bot": {"tables": {"reset_password": "select"}}}


def test_every_key_is_described():
    sections = [item for item in vars(model).values() if isinstance(item, type) and issubclass(item, Section)]
    assert model.Policy in sections
    assert all(field.description for section in sections for field in section.model_fields.values())
