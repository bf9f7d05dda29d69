"""Reading a ledger that was tampered with: what is given out as proven must be what was written."""

import json
import random
import shutil
from hashlib import sha256

import pytest
from click.testing import CliRunner
from support.ledger_samples import FIRST, failure, opened, statement, verdict

from sqlgate.cli.main import main
from sqlgate.console.verifier import Verifier
from sqlgate.ledger import proof as proofs
from sqlgate.ledger.history import Filter, history, tail
from sqlgate.ledger.proof import Proof
from sqlgate.ledger.records import Details, End


@pytest.fixture(autouse=True)
def _no_signature_is_awaited(monkeypatch):
    monkeypatch.setattr(proofs, "SIGNING_SECONDS", 0)


def fill(state, runs=5):
    for run in range(runs):
        with opened(state) as ledger:
            for number in range(3):
                ledger.append(statement(rows=2), Details(f"SELECT {run}, {number}"))
            if run == 2:
                ledger.begin_segment()
            ledger.append(statement("pending", transaction=run + 1), Details(f"DELETE FROM orders -- {run}"))
            ledger.append(verdict(transaction=run + 1))
            ledger.append(End("c1", run + 1, "committed"))


def read(state):
    """The proven rows and the others."""
    proof = Proof()
    rows = list(history(state, Filter(), proof=proof))
    assert sorted(row.id for row in tail(state, Filter(), 1000, False, Proof())) == sorted(row.id for row in rows)
    return [[row for row in rows if proof.is_unproven(row.id) == wanted] for wanted in (False, True)]


def forge(path, **fields):
    """Appends a record that links to the last one."""
    last = path.read_bytes().splitlines()[-1]
    own = {"kind": "statement", "v": 1, "seq": json.loads(last)["seq"] + 1, "prev": sha256(last).hexdigest(), "at": 1}
    with path.open("a") as file:
        print(json.dumps(own | fields, separators=(",", ":")), file=file)


def report(state, *options):
    arguments = ["replay", "--state-dir", state, "--html", state / "report.html", *options]
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).exit_code


def test_whatever_happens_to_one_line_nothing_false_is_proven_and_little_is_lost(tmp_path):
    fill(tmp_path)
    written = {row.id: row for row in history(tmp_path, Filter())}
    assert read(tmp_path) == [list(written.values()), []]
    chance, files = random.Random(18), sorted(tmp_path.glob("[ld]e*/*.jsonl"))
    edits = (
        lambda line, _: [],
        lambda line, _: [b"\xff{\n"],
        lambda line, _: [b"{}\n", line],
        lambda line, _: [line[: len(line) // 2]],
        lambda line, other: [other, line],
        lambda line, _: [line.replace(b'"bot"', b'"eve"').replace(b"committed", b"failed").replace(b"SELECT", b"X")],
        lambda line, _: [line, line.replace(b'"bot"', b'"eve"').replace(b'"seq":', b'"seq":9')],
        lambda line, _: [line.replace(b'"at":', b'"at":99')],
    )
    for _ in range(150):
        whole = (path := chance.choice(files)).read_bytes()
        lines = whole.splitlines(keepends=True)
        at = chance.randrange(len(lines))
        lines[at : at + 1] = chance.choice(edits)(lines[at], chance.choice(lines))
        path.write_bytes(b"".join(lines))
        proven, _ = read(tmp_path)
        assert all(row == written[row.id] or row.outcome == "unknown" for row in proven), lines
        assert len(proven) >= len(written) - 8, lines
        path.write_bytes(whole)


def test_an_appended_record_stays_unproven_after_a_start_has_signed_it(tmp_path):
    fill(tmp_path, runs=1)
    fields = {"agent": "eve", "connection": "c", "policy": "p", "sql": "DROP", "rule": "allowed", "outcome": "read"}
    forge(tmp_path / "ledger" / FIRST, **fields)
    for _ in range(2):
        proven, unproven = read(tmp_path)
        assert (len(proven), [row.agent for row in unproven]) == (4, ["eve"])
        assert report(tmp_path) == 0
        page = (tmp_path / "report.html").read_text()
        assert ("The ledger verifies" in page, page.count("eve<"), ">unproven<" in page) == (False, 1, True)
        with opened(tmp_path):
            pass


def test_an_appended_record_that_is_malformed_is_a_finding(tmp_path):
    fill(tmp_path, runs=1)
    forge(tmp_path / "ledger" / FIRST, agent=5)
    assert "not a valid record" in failure(tmp_path)
    assert (report(tmp_path), report(tmp_path, "--allow-tampered")) == (1, 1)
    assert "DELETE FROM orders" in (tmp_path / "report.html").read_text()


def test_the_consoles_verifier_notices_an_older_copy(tmp_path):
    verifier = Verifier(state := tmp_path / "state")
    verifier.check()
    assert verifier.latest is None
    fill(state, runs=1)
    shutil.copytree(state, tmp_path / "copy")
    fill(state, runs=1)
    verifier.check()
    assert verifier.latest.problem == ""
    shutil.copytree(tmp_path / "copy", state, dirs_exist_ok=True)
    verifier.check()
    assert "has gone back" in verifier.problem
