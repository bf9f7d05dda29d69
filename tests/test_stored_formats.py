"""What any release has stored must open in this one."""

import json
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from sqlgate.cli.main import main
from sqlgate.policy.file import load
from sqlgate.store.store import Store

SAMPLES = sorted(path for path in (Path(__file__).parents[1] / "fixtures/formats").iterdir() if path.is_dir())
WRITTEN = 1_798_949_780  # sample 3, in seconds since the epoch


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "sample")


def run(sample, *arguments):
    result = CliRunner().invoke(main, ["--config", str(sample / "sqlgate.toml"), *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_policy_means_the_same(sample):
    agent = load(sample / "sqlgate.toml").policy.agents["support"]
    assert {str(name): sorted(operations) for name, operations in agent.tables.items()} == {
        "public.customers": ["select"],
        "public.orders": ["select"],
        "public.tickets": ["delete", "select", "update"],
        "public.scratch": ["insert"],
        "public.tmp_*": ["create"],
    }
    assert list(agent.masks.values()) == ["redact"]
    assert (agent.thresholds.delete, agent.thresholds.bytes, agent.review.delete) == (5, 1 << 20, 50)


def test_the_ledger_verifies_and_says_the_same(sample):
    run(sample, "ledger", "verify")
    then, now = rows((sample / "statements.jsonl").read_text()), rows(run(sample, "ledger", "show", "--json"))
    assert {row["outcome"] for row in then} == {"read", "denied", "committed", "rolled_back", "held", "failed"}
    assert [{key: new[key] for key in old} for old, new in zip(then, now, strict=True)] == then


def test_the_ledger_can_be_judged_again(sample):
    assert run(sample, "replay", "--policy", sample / "sqlgate.toml", "--json") == ""


def test_a_catalog_that_was_recorded_by_difference_still_decides_verdicts(tmp_path):
    sample = shutil.copytree(SAMPLES[1], tmp_path / "sample")
    records = rows((sample / "state/ledger/gate-0.000000000001.jsonl").read_text())
    assert {record["event"] for record in records if record["v"] == 2} == {"schema", "own_schema"}
    # A neighbour made the table a partition of one that the agent may write to, and later detached it.
    outcomes = [row["outcome"] for row in rows(run(sample, "ledger", "show", "--json")) if "scratch_low" in row["sql"]]
    assert outcomes == ["committed", "denied"]
    policy = sample / "sqlgate.toml"
    result = CliRunner().invoke(main, ["--config", str(policy), "replay", "--policy", str(policy)])
    assert "12 statements judged: 0 would differ, 0 cannot be known" in result.output


def test_the_store_keeps_credentials_freezes_grants_and_spending(sample):
    with Store(load(sample / "sqlgate.toml").policy) as store:
        (credential,) = store.credentials("support")
        assert store.frozen() == {"retired"}
        assert [request.status for request in store.grants.requests(0, decided_too=True)] == ["spent"]
        assert store.spent("support", "delete", 3600, credential.created) == 10
        assert store.grants.rows("none") is None  # from a table that the older samples lack


@pytest.fixture
def with_rows(tmp_path, monkeypatch):
    """The sample that has kept rows, with the clock set to a number of days after it was written."""

    def at(days):
        monkeypatch.setattr(time, "time", lambda: WRITTEN + days * 86_400)
        return shutil.copytree(SAMPLES[2], tmp_path / "sample")

    return at


def test_kept_rows_verify_and_say_the_same(with_rows):
    sample = with_rows(days=0)
    assert "the kept rows of 5 intact" in run(sample, "ledger", "verify")
    committed = rows(run(sample, "ledger", "show", "--json", "--outcome", "committed"))
    update, *deletes, insert = (rows(run(sample, "ledger", "rows", each["id"], "--json")) for each in committed)
    assert [(row["before"], row["after"]) for row in update + insert] == [
        ({"id": "1", "body": "question 1"}, {"id": "1", "body": 'seen, "twice"'}),
        (None, {"id": "1", "label": None}),
    ]
    assert sorted(int(row["before"]["id"]) for delete in deletes for row in delete) == list(range(1, 21))


def test_the_ledger_still_verifies_once_its_rows_have_expired(with_rows):
    sample = with_rows(days=8)
    shutil.rmtree(sample / "state/rows")
    assert "The ledger verifies" in run(sample, "ledger", "verify")


def test_the_store_keeps_the_rows_of_a_request(with_rows):
    (request,) = rows(run(with_rows(days=0), "review", "show", "0bc84ebbce8b", "--json"))
    assert [row["before"]["body"] for row in request["rows"]] == [
        'seen, "twice"',
        *(f"question {number}" for number in range(2, 11)),
    ]
