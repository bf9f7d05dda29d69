"""What any release has stored must open in this one."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from sqlgate.cli.main import main
from sqlgate.policy.file import load
from sqlgate.store.store import Store

SAMPLES = sorted(path for path in (Path(__file__).parents[1] / "fixtures/formats").iterdir() if path.is_dir())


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
        assert store.grants.rows("none") is None  # from a table that the samples lack
