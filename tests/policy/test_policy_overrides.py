"""Keys from the environment and from a secrets folder."""

import json
import os

import pytest

from sqlgate.errors import SqlgateError
from sqlgate.policy import edit, file
from sqlgate.policy.model import Policy

POLICY = 'upstream = "dbname=file"\nWebhook = { URL = "https://file" }\n[agents.bot]\ntables.tickets = "select"\n'
AGENTS = json.dumps({"Bot": {"tables": {"tickets": ["select"]}, "thresholds": {"select": 2}, "review": {"totp": True}}})


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "sqlgate.toml").write_text(POLICY)
    return path


@pytest.fixture
def secrets(tmp_path, monkeypatch):
    (folder := tmp_path / "secrets").mkdir()
    monkeypatch.setenv("SQLGATE_SECRETS_DIR", str(folder))
    return folder


@pytest.mark.parametrize("in_files", [False, True])
def test_every_key_can_be_given_and_no_secret_is_recorded(path, secrets, monkeypatch, in_files):
    given = {
        "listen": "[::1]:1",
        "upstream": "postgresql://u:hunter2@h/db",
        "password_command": "echo hunter2",
        "state_dir": "elsewhere",
        "store": "postgresql://u:hunter2@h/store",
        "store_timeout": "2s",
        "retention__records": "90d",
        "tls": '{"cert": "c.pem"}',
        "tls__key": "k.pem",
        "allow_plaintext": "True",
        "max_statement_size": "1MB",
        "shadow_policy": "next.toml",
        "webhook__secret": '["hunter2"]',
        "console__allow_plaintext": "1",
        "console__hosts": '["a", "b"]',
        "roles": '{"reader": {}}',
        "agents": AGENTS,
    }
    assert {name.partition("__")[0] for name in given} == Policy.model_fields.keys() - {"version"}
    plain = file.load(path)
    with monkeypatch.context() as patch:
        for name, value in given.items():
            (secrets / name).write_text(value) if in_files else patch.setenv(f"SQLGATE_{name.upper()}", value)
        loaded = file.load(path)
        assert file.state_dir(path) == path.with_name("elsewhere")
        assert list(file.load(path, own_rules=True).policy.agents) == ["bot"]
        with pytest.raises(SqlgateError, match="agents are given by"):
            edit.add_masks(path, {})
    policy = loaded.policy
    assert all(getattr(policy, key) != getattr(plain.policy, key) for key in Policy.model_fields if key != "version")
    assert (policy.webhook.url, policy.webhook.secret) == ("https://file", '["hunter2"]')
    assert (policy.tls.cert.name, policy.tls.key.name, policy.console.hosts) == ("c.pem", "k.pem", ("a", "b"))
    assert "hunter2" not in loaded.text + repr(loaded)
    assert loaded.digest != plain.digest
    recorded = file.rules(loaded.text.encode(), path)
    assert (recorded.agents, recorded.max_statement_size) == (policy.agents, 1 << 20)


@pytest.mark.parametrize("name", ["upstream", "sqlgate_upstream", "SQLGATE_UPSTREAM", "sqlgate-upstream.txt"])
@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n"])
def test_a_variable_comes_before_a_secret_and_that_before_the_file(path, secrets, monkeypatch, name, form):
    (secrets / name).write_bytes(form.format("dbname=secret").encode())
    (secrets / "another_programs").write_bytes(b"\xff")
    monkeypatch.setenv("SQLGATE_UPSTREAM", "")
    assert file.load(path).policy.upstream == "dbname=secret"
    monkeypatch.setenv("SQLGATE_UPSTREAM", "dbname=variable")
    assert file.load(path).policy.upstream == "dbname=variable"


def test_other_variables_are_not_keys(path, monkeypatch):
    plain = file.load(path)
    for name in [
        "URL",
        "TEST_SEED",
        "TEST_PG_BIN",
        "VERSION",
        "AGENT",
        "PORT",
        "STORE_PORT",
        "CONSOLE_PORT",
        "UPSTREAM_URL",
        "TOKEN",
    ]:
        monkeypatch.setenv(f"SQLGATE_{name}", "tcp://x")
    assert file.load(path) == plain


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("UPSTRAEM", "hunter2", "did you mean 'upstream'"),
        ("SECRET_DIR", "x", "did you mean 'secrets_dir'"),
        ("SECRETS_DIR", "/no/such/folder", "cannot read"),
        ("WEBHOOK__SECERT", "hunter2", "did you mean 'secret'"),
        ("WEBHOOK__URL", "hunter2", "must begin with"),
        ("WEBHOOK", "hunter2", "expected a table"),
        ("LISTEN__PORT", "1", "has no key 'port'"),
        ("TLS__CERT", "x", "tls.key: is required"),
        ("ALLOW_PLAINTEXT", "maybe", "true or false"),
        ("UPSTREAM", "postgresql://u:hunter2@h/db?nope=1", "invalid URI"),
        ("AGENTS", "{", "expected JSON"),
        ("AGENTS", '{"bot": {"tabels": {}}}', "did you mean 'tables'"),
        ("AGENTS", '{"bot": {"max_cost": null}}', "null"),
        ("AGENTS__BOT__ROLES", "x", "give agents whole"),
    ],
)
def test_a_mistake_names_its_variable(path, monkeypatch, name, value, message):
    monkeypatch.setenv(f"SQLGATE_{name}", value)
    with pytest.raises(SqlgateError, match=f"^SQLGATE_{name}: .*{message}") as raised:
        file.load(path)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("sqlgate_stor", b"x", "did you mean"), ("store", b"\n", "empty"), ("store", "x".encode("utf-16"), "UTF-8")],
)
def test_a_mistake_names_its_secret(path, secrets, name, content, message):
    (secrets / name).write_bytes(content)
    with pytest.raises(SqlgateError, match=f"{name}: .*{message}"):
        file.load(path)


def test_a_mistake_beside_an_override_names_its_line(path, monkeypatch):
    monkeypatch.setenv("SQLGATE_WEBHOOK__SECRET", "x")
    path.write_text(POLICY.replace("https", "ftp"))
    with pytest.raises(SqlgateError, match=r"line 2: webhook\.url"):
        file.load(path)


def test_broken_agents_block_no_freeze(path, monkeypatch):
    monkeypatch.setenv("SQLGATE_AGENTS", "{")
    assert file.without_agents(path).state_dir.name == ".sqlgate"


def test_a_replay_takes_the_gates_environment_and_not_its_own(start_gate, tmp_path):
    secret = os.urandom(8).hex()
    environment = {"SQLGATE_AGENTS": AGENTS, "SQLGATE_WEBHOOK__SECRET": secret}
    gate = start_gate('webhook.url = "http://127.0.0.1:1"\n[agents.Bot]', env=environment)
    gate.connect("Bot").execute("SELECT id FROM tickets LIMIT 2")
    gate.stop()
    assert not any(secret.encode() in stored.read_bytes() for stored in gate.state_dir.glob("*/*"))
    gate.env |= {"SQLGATE_AGENTS": "{}", "SQLGATE_LISTEN": "nonsense"}
    (same := tmp_path / "same.toml").write_text('[agents.Bot]\ntables.tickets = "select"')
    assert "1 statements judged: 0 would differ, 0 cannot" in gate.cli("replay", "--policy", same).stderr


def test_an_unchanged_file_is_parsed_again_only_for_other_rules(tmp_path, monkeypatch):
    (path := tmp_path / "sqlgate.toml").write_text('upstream = "postgresql://u@host/db"\n[agents.bot]\n')
    loaded = file.load(path)
    with monkeypatch.context() as patch:
        patch.delattr(file, "parse")
        assert file.load_if_changed(loaded) is None
    monkeypatch.setenv("SQLGATE_AGENTS", '{"other": {}}')
    assert list(file.load_if_changed(loaded).policy.agents) == ["other"]
