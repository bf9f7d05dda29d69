"""The commands that change credentials and limits."""

import json
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from psycopg.conninfo import conninfo_to_dict

from sqlgate.cli.main import main
from sqlgate.errors import SqlgateError
from sqlgate.store.model import Scratch
from sqlgate.store.store import Store
from sqlgate.wire.scram import derive_keys

POLICY = """\
upstream = "postgresql://owner@%2Fnowhere/my%20shop"
[agents.bot]
thresholds = { delete = 5 } # why
[agents."a@b"]
"""
CONFIG = Path("sqlgate.toml")
STATE = Path(".sqlgate")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CONFIG.write_text(POLICY)


def run(command, code=0):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def rows(command):
    return [json.loads(line) for line in run(f"{command} --json").stdout.splitlines()]


def ledger():
    return "".join(path.read_text() for path in STATE.glob("ledger/**/*.jsonl"))


def test_a_url_holds_a_password_that_is_stored_nowhere():
    [url] = run("agent url a@b --ttl 1h").stdout.splitlines()
    parts = conninfo_to_dict(url)
    password = parts.pop("password")
    assert parts == {"user": "a@b", "host": "127.0.0.1", "port": "6543", "dbname": "my shop"}
    with Store(Scratch(STATE)) as store:
        [credential] = store.credentials("a@b")
        assert (credential.stored_key, credential.server_key) == derive_keys(password, store.salt("a@b"))
    assert credential.expires == pytest.approx(credential.created + 3600, abs=0.001)
    assert credential.id in ledger()
    assert not any(password.encode() in path.read_bytes() for path in STATE.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("settings", "options", "ending"),
    [
        ("listen = '[::]:7'", "", "@[::1]:7/my%20shop"),
        ("tls = { cert = 'a', key = 'b' }", "--host gate", "@gate:6543/my%20shop?sslmode=require"),
        ("", "--host gate:9", "@gate:9/my%20shop"),
        ("", "--host ::1", "@[::1]:6543/my%20shop"),
    ],
)
def test_the_urls_address(settings, options, ending):
    CONFIG.write_text(f"{settings}\n{POLICY}")
    assert run(f"agent url bot {options}").stdout.strip().endswith(ending)


def test_revoke_one_then_all():
    run("agent url bot")
    run("agent url bot")
    run(f"agent revoke bot --id {rows('agent list')[0]['id']}")
    assert [(row["state"], row["expires"]) for row in rows("agent list")[:2]] == [
        ("revoked", None),
        ("valid", None),
    ]
    run("agent revoke bot")
    assert [row["state"] for row in rows("agent list")] == ["revoked", "revoked", None]
    assert ledger().count("agent revoke") == 2


def test_freeze_works_despite_a_mistake_in_the_policy():
    run("agent url bot")
    CONFIG.write_text(POLICY + "typo = 1")
    run("agent freeze bot")
    CONFIG.write_text(POLICY)
    assert [row["frozen"] for row in rows("agent list")] == [True, False]
    run("agent unfreeze bot")
    assert [row["frozen"] for row in rows("agent list")] == [False, False]
    assert "agent freeze" in ledger()
    assert "agent unfreeze" in ledger()


def test_without_a_ledger_access_can_be_taken_but_not_given(monkeypatch):
    def fail(*_, **__):
        raise SqlgateError("disk full")

    monkeypatch.setattr("sqlgate.cli.agent.record_action", fail)
    monkeypatch.setattr("sqlgate.trust.freezing.record_action", fail)
    monkeypatch.setattr("sqlgate.cli.limits.record_action", fail)
    assert "took effect" in run("agent freeze bot", 2).stderr
    run("agent unfreeze bot", 2)
    assert rows("agent list")[0]["frozen"]
    assert run("agent url bot", 2).stdout == ""
    run("threshold set bot delete 9", 2)
    with Store(Scratch(STATE)) as store:
        store.reserve("bot", "delete", need=7, want=7, limit=20, window=3600, now=time.time())
    run("budget reset bot", 2)
    assert [row["spent"] for row in rows("budget list bot") if row["operation"] == "delete"] == [7]
    assert CONFIG.read_text() == POLICY


def test_thresholds_are_set_listed_and_unset():
    def written():
        return [(r["operation"], r["table"], r["limit"]) for r in rows("threshold list bot") if not r["default"]]

    assert "is 1,000 (was 5)" in run("threshold set bot DELETE 1,000").stdout
    run("threshold set bot bytes 1mb")
    run("threshold set bot select unlimited")
    assert "is not checked" in run("threshold set bot update 50 --table Orders").stderr
    assert written() == [
        ("delete", None, 1000),
        ("select", None, None),
        ("bytes", None, 1 << 20),
        ("update", "public.orders", 50),
    ]
    for limit in ("bytes", "select", "update --table public.orders", "insert"):
        run(f"threshold unset bot {limit}")
    assert written() == [("delete", None, 1000)]
    assert (ledger().count("threshold set"), ledger().count("threshold unset")) == (4, 3)
    assert "# why" in CONFIG.read_text()


def test_budgets_show_their_use():
    run("budget set bot window 2h")
    run("budget set bot delete 20 --table orders")
    with Store(Scratch(STATE)) as store:
        store.reserve("bot", "delete:public.orders", need=7, want=7, limit=20, window=7200, now=time.time())
    assert rows("budget list bot")[-1]["spent"] == 7
    last_line = run("budget list bot").stdout.splitlines()[-1]
    assert last_line.split() == ["bot", "delete", "public.orders", "20", "no", "2h", "7", "13"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("agent url bto", "did you mean 'bot'"),
        ("agent freeze bto", "did you mean 'bot'"),
        ("agent url bot --ttl 60", "a duration"),
        ("agent url bot --host a/b", "--host"),
        ("agent revoke bot --id nope", "no credential 'nope'"),
        ("threshold list nobody", "unknown agent"),
        ("threshold set nobody delete 1", "unknown agent"),
        ("threshold set bot delete -5", "negative"),
        ("threshold set bot delete 1.5", "whole number"),
        ("threshold set bot window 1h", "is not one of"),
        ("threshold set bot delete 1 --table a.b.c", "is not a name"),
        ("threshold set bot delete 6 --table orders", "above the overall 5"),
        ("budget set bot delete unlimited --table orders", "above the overall 1,000"),
        ("budget reset bto", "did you mean 'bot'"),
        ("budget reset bot window", "is not one of"),
        ("agent allow-writes bot", "no credential that an injection made read-only"),
        ("budget set bot window 1h --table orders", "one window"),
    ],
)
def test_bad_input_changes_nothing(command, cause):
    assert cause in run(command, 2).stderr
    assert CONFIG.read_text() == POLICY
    assert ledger() == ""
