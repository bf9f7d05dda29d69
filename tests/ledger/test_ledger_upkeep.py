"""Pruning and key rotation, and a second verifier written from docs/ledger-format.md."""

import gzip
import json
import shutil
import time

import pytest
from support.independent_verifier import verify_independently
from support.ledger_samples import (
    assert_verifies,
    failure,
    listed,
    opened,
    run,
    some_traffic,
    statement,
    two_runs,
    verdict,
    write,
)

from sqlgate.ledger import writer


@pytest.fixture
def aged(tmp_path, monkeypatch):
    """Traffic from 100 days ago, from 10 days ago and from today."""
    for days in (100, 10, 0):
        monkeypatch.setattr(writer, "time_ns", lambda days=days: time.time_ns() - days * 86_400 * 10**9)
        with opened(tmp_path) as ledger:
            ledger.begin_segment()
            some_traffic(ledger)
    return tmp_path


def test_a_new_day_begins_a_segment(aged, monkeypatch):
    monkeypatch.setattr(writer, "time_ns", lambda: time.time_ns() + 86_400 * 10**9)
    (today,) = aged.glob("ledger/*.jsonl")
    write(aged, statement())
    assert today.with_suffix(".jsonl.gz").exists()
    assert not today.exists()
    assert_verifies(aged)


def test_pruning_in_tiers(aged):
    assert run(aged, "prune").exit_code == 2
    assert listed(aged, "prune", "--details", "7d", "--records", "90d") == [
        {"chain": "gate-0", "records": 8, "details": 17}
    ]
    assert "8 earlier ones pruned" in assert_verifies(aged)
    assert [row["sql"] for row in listed(aged, "show")[::4]] == ["SELECT $1", "SELECT 'secret 0'"]
    assert [len(list(aged.glob(f"{folder}/gate-0*"))) for folder in ("ledger", "details")] == [2, 1]
    (action,) = listed(aged, "show", "--events", "--text", "ledger prune")
    (total,) = action["facts"]["totals"]
    assert (total["agent"], total["statements"], total["rows"]) == ("bot", {"read": 3, "committed": 1}, 6)
    assert total["committed"] == {"public.orders": {"delete": 3}}
    assert listed(aged, "prune", "--records", "90d") == [{"chain": "gate-0", "records": 0, "details": 0}]
    write(aged, statement())
    assert_verifies(aged)
    min(aged.glob("ledger/gate-0*")).unlink()
    assert "gate-0:9" in failure(aged)


def test_an_interrupted_prune_verifies_and_a_planted_past_does_not(aged):
    oldest = min(aged.glob("ledger/gate-0*"))
    saved = {path: path.read_bytes() for path in aged.glob("ledger/*.gz")}
    content = saved[oldest]
    listed(aged, "prune", "--records", "90d")
    for path, undeleted in saved.items():
        path.write_bytes(undeleted)
    oldest.write_bytes(gzip.compress(gzip.decompress(content).replace(b"committed", b"denied")))
    assert "gate-0:6" in failure(aged)
    oldest.write_bytes(content)
    assert_verifies(aged)
    listed(aged, "prune", "--records", "90d")
    assert not oldest.exists()


def test_an_idle_chain_is_pruned_to_its_end_and_a_served_one_is_not(aged):
    time.sleep(0.002)
    with opened(aged):
        listed(aged, "prune", "--records", "1ms")
    assert len(listed(aged, "show")) == 4
    listed(aged, "prune", "--records", "1ms")
    assert listed(aged, "show") == []
    write(aged, statement())
    assert_verifies(aged)


def test_an_unsettled_verdict_is_kept(tmp_path):
    write(tmp_path, verdict(xid=5))
    time.sleep(0.002)
    assert listed(tmp_path, "prune", "--records", "1ms")[0]["records"] == 0
    with opened(tmp_path) as ledger:
        assert [found.xid for found in ledger.unsettled()] == [5]


def test_damage_is_not_pruned_away(aged):
    min(aged.glob("details/gate-0*")).write_bytes(b"")
    before = sorted(aged.glob("ledger/*"))
    assert run(aged, "prune", "--records", "1d").exit_code == 1
    assert sorted(aged.glob("ledger/*")) == before


def test_a_kept_head_cannot_be_dodged_by_pruning(aged):
    (kept := aged / "kept.jsonl").write_text(run(aged, "head").stdout)
    time.sleep(0.002)
    listed(aged, "prune", "--records", "1ms")
    assert "pruned" in failure(aged, "--head", kept)


def test_a_running_writer_follows_a_key_rotation(tmp_path):
    two_runs(tmp_path)
    with opened(tmp_path) as ledger:
        for _ in range(2):
            assert run(tmp_path, "rotate-key").exit_code == 0
        some_traffic(ledger)
    assert [path.name for path in tmp_path.glob("keys/*.key")] == ["ledger-3.key"]
    assert [head["key"] for head in map(json.loads, run(tmp_path, "head").stdout.splitlines())] == [3, 3]
    assert "retired" not in assert_verifies(tmp_path)


def test_a_retired_key_cannot_rewrite_history_or_add_to_it_unnoticed(tmp_path):
    state = tmp_path / "state"
    two_runs(state)
    early = shutil.copytree(state, tmp_path / "early")
    write(state, statement("denied"))
    late = shutil.copytree(state, tmp_path / "late")
    run(state, "rotate-key")

    def plant(stolen):
        write(stolen, statement())
        for path in stolen.glob("*/gate-0.*"):
            shutil.copy(path, state / path.relative_to(stolen))

    plant(late)
    assert "2 signed only by a retired key" in assert_verifies(state)
    plant(early)
    assert "differs from a signed head" in failure(state)


def test_the_format_can_be_verified_without_sqlgate(aged):
    run(aged, "rotate-key")
    listed(aged, "prune", "--details", "30d", "--records", "90d")
    write(aged, statement())
    assert verify_independently(aged) == {row["chain"]: row["last"] for row in listed(aged, "verify")}
    for folder in ("ledger", "details"):
        path = max(aged.glob(f"{folder}/gate-0*"))
        original = path.read_bytes()
        path.write_bytes(original.replace(b"SELECT", b"DELETE", 1))
        with pytest.raises(AssertionError):
            verify_independently(aged)
        path.write_bytes(original)
