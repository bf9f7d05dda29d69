"""Whatever is changed, `verify` says so, and where."""

import hashlib
import json
import shutil
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ledger_samples import FIRST, assert_verifies, failure, listed, opened, run, some_traffic, two_runs

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    state = tmp_path_factory.mktemp("ledger")
    two_runs(state)
    assert_verifies(state)
    return state


@pytest.fixture
def state(sample, tmp_path):
    return shutil.copytree(sample, tmp_path / "state")


@contextmanager
def holding(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(original)


def finding(state):
    (found,) = [report for report in listed(state, "verify") if not report["ok"]]
    return found["file"], found["record"]


def flipped(content, data):
    at, mask = data.draw(st.integers(0, len(content) - 1)), data.draw(st.sampled_from([1, 2, 4, 32, 42, 128]))
    return at, content[:at] + bytes([content[at] ^ mask]) + content[at + 1 :]


@seeded
@given(st.data())
def test_a_changed_byte_is_traced_to_its_record(sample, data):
    path = sample / data.draw(st.sampled_from(["ledger", "details"])) / FIRST
    content = path.read_bytes()
    at, changed = flipped(content, data)
    seq = json.loads(content.splitlines()[content.count(b"\n", 0, at)])["seq"]
    with holding(path, changed):
        assert finding(sample) == (str(path), f"gate-0:{seq}")


def test_every_byte_of_the_last_record_counts(sample):
    path = sample / "ledger" / FIRST
    content = path.read_bytes()
    for at in range(content.rindex(b"\n", 0, -1) + 1, len(content)):
        with holding(path, content[:at] + bytes([content[at] ^ 32]) + content[at + 1 :]):
            assert finding(sample) == (str(path), "gate-0:16")


@seeded
@given(st.data())
def test_a_changed_head_or_manifest_fails(sample, data):
    path = data.draw(st.sampled_from(sorted((sample / "heads").iterdir())))
    with holding(path, flipped(path.read_bytes(), data)[1]):
        failure(sample)


@seeded
@given(st.data())
def test_removals_swaps_and_cuts_are_traced(sample, data):
    path = sample / data.draw(st.sampled_from(["ledger", "details"])) / FIRST
    original = path.read_bytes().splitlines(keepends=True)
    lines = list(original)
    one, other = sorted(data.draw(st.sets(st.integers(0, len(lines) - 1), min_size=2, max_size=2)))
    match data.draw(st.sampled_from(["remove", "swap", "cut"])):
        case "remove":
            del lines[one:other]
        case "swap":
            lines[one], lines[other] = lines[other], lines[one]
        case "cut":
            one = other
            lines[one:] = [lines[one][: data.draw(st.integers(0, len(lines[one]) - 1))]]
    with holding(path, b"".join(lines)):
        assert finding(sample) == (str(path), f"gate-0:{json.loads(original[one])['seq']}")


def test_hashes_recomputed_without_the_key_fail_at_the_next_checkpoint(state):
    path = state / "ledger" / FIRST
    lines, previous = [], "0" * 64
    for record in map(json.loads, path.read_text().replace('"rows":2', '"rows":1', 1).splitlines()):
        lines.append(json.dumps(record | {"prev": previous}, separators=(",", ":")))
        previous = hashlib.sha256(lines[-1].encode()).hexdigest()
    path.write_text("\n".join(lines) + "\n")
    assert finding(state) == (str(path), "gate-0:8")


@pytest.mark.parametrize(
    "pattern",
    [
        "*/gate-0.*",
        "*/operator.*",
        "heads/gate-0.head",
        "heads/*",
        "ledger/*",
        "details/*",
        "ledger/*01.jsonl.gz",
    ],
)
def test_missing_files_fail(state, pattern):
    with opened(state) as ledger:
        ledger.begin_segment()
    assert_verifies(state)
    for path in list(state.glob(pattern)):
        path.unlink()
    assert "missing" in failure(state)


@pytest.mark.parametrize(
    "name",
    ["gate-9.000000000001.jsonl", "notes.jsonl", "gate-0.000000000099.jsonl", "gate-0.000000000000.jsonl"],
)
def test_added_files_fail(state, name):
    shutil.copy(state / "ledger" / FIRST, state / "ledger" / name)
    failure(state)


def test_a_damaged_compressed_segment_is_named(state):
    with opened(state) as ledger:
        ledger.begin_segment()
    path = state / "ledger" / f"{FIRST}.gz"
    path.write_bytes(path.read_bytes()[:-200])
    assert str(path) in failure(state)
    result = run(state, "show")
    assert result.exit_code == 2
    assert str(path) in result.stderr


def test_an_auditor_needs_only_the_chain_heads_and_public_key(state, tmp_path):
    key = shutil.copy(state / "keys/ledger.pub", tmp_path)
    for folder in ("keys", "details", "locks"):
        shutil.rmtree(state / folder)
    failure(state, "--public-key", key)
    assert "not checked" in assert_verifies(state, "--public-key", key, "--without-details")
    assert listed(state, "show")[0]["sql"] == "SELECT $1"


def test_a_ledger_under_another_key_fails(sample, tmp_path):
    two_runs(tmp_path)
    assert "not signed with this public key" in failure(tmp_path, "--public-key", sample / "keys/ledger.pub")


def test_what_cannot_be_checked_exits_2(sample, tmp_path):
    assert run(tmp_path, "verify").exit_code == 2
    (junk := tmp_path / "junk").write_text("junk")
    (empty := tmp_path / "empty").touch()
    for options in (("--public-key", junk), ("--head", junk), ("--head", empty)):
        assert run(sample, "verify", *options).exit_code == 2


def test_a_head_kept_elsewhere_catches_a_rewrite_with_the_key(state, tmp_path):
    rewritten = shutil.copytree(state, tmp_path / "rewritten")
    with opened(state) as ledger:
        some_traffic(ledger)
    (kept := tmp_path / "kept.jsonl").write_text(run(state, "head").stdout)
    assert "missing" in failure(rewritten, "--head", kept)
    for folder in (state, rewritten):
        with opened(folder) as ledger:
            some_traffic(ledger)
    assert_verifies(state, "--head", kept)
    assert_verifies(rewritten)
    assert "gate-0:24: it differs from a signed head" in failure(rewritten, "--head", kept)
