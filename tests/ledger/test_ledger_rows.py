"""Kept rows: durable with their verdict, encrypted, checked by `verify`, found by key, and deleted on time."""

import asyncio
import hmac
import os
import random
import shutil
import time
import zlib
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import msgpack
from support.ledger_samples import (
    FIRST,
    assert_verifies,
    crash,
    failure,
    listed,
    opened,
    run,
    statement,
    verdict,
    write,
)

from sqlgate.ledger import commit_log, files, row_files
from sqlgate.ledger.cipher import Cipher, WrongKey
from sqlgate.ledger.layout import Layout
from sqlgate.ledger.records import Details, End
from sqlgate.ledger.writer import Ledger, LedgerError
from sqlgate.rows import store
from sqlgate.rows.masking import Masks, TableMasks
from sqlgate.rows.model import ChangedRows, TableRows
from sqlgate.rows.packing import KeptRows, pack

WEEK = 7 * 86400
MASKS = Masks({1: TableMasks(("id", "note", "ssn"), {"ssn": "redact"}, is_readable=True)}, hides_columns=True)


def orders(*pairs, key=("id",), types=("integer", "text", "text"), gap=""):
    table = TableRows(1, "public", "orders", ("id", "note", "ssn"), types, key, list(pairs), gap)
    return KeptRows(ChangedRows([table]), MASKS)


def deletion(number, note="plain"):
    return orders((f"({number},{note},CANARY)".encode(), None))


def allow(ledger, rows, number=1, *, keep=WEEK, now=None, outcome="committed"):
    """Returns the statement's id."""
    seq = ledger.append(statement("pending", transaction=number), Details(f"DELETE /* {number} */"))
    kept = rows and ledger.keep_rows(pack(rows), now or time.time(), keep, rows.rows.gaps)
    ledger.append(verdict(transaction=number, kept=kept))
    if outcome:
        ledger.append(End("c1", number, outcome))
    return f"{ledger.chain}:{seq}"


def commit_all(state, *each, **options):
    with opened(state) as ledger:
        return [allow(ledger, rows, number, **options) for number, rows in enumerate(each, 1)]


def row_paths(state):
    return [path for _, _, path in Layout(state).row_files()]


def test_rows_are_shown_masked_and_unmasking_is_recorded(tmp_path):
    (record,) = commit_all(tmp_path, orders((b"(5,old,CANARY)", b'(5,"new\n\x1b[2J",)'), (None, b"(6,,CANARY)")))
    update, insert = listed(tmp_path, "rows", record)
    assert update == {
        "table": "public.orders",
        "operation": "update",
        "key": {"id": "5"},
        "before": {"id": "5", "note": "old", "ssn": "[REDACTED]"},
        "after": {"id": "5", "note": "new\n\x1b[2J", "ssn": "[REDACTED]"},
        "changed": ["note", "ssn"],
        "complete": True,
    }
    assert (insert["operation"], insert["before"], insert["after"]["note"]) == ("insert", None, None)
    assert run(tmp_path, "rows", record).stdout.splitlines() == [
        r'update public.orders id=5: note "old" -> "new\n\u001b[2J", ssn [REDACTED] -> [REDACTED]',
        "insert public.orders id=6: note=NULL, ssn=[REDACTED]",
    ]
    assert "ledger rows" not in run(tmp_path, "show", "--events").stdout
    assert listed(tmp_path, "rows", record, "--unmasked")[0]["before"]["ssn"] == "CANARY"
    (event,) = listed(tmp_path, "show", "--events", "--text", "ledger rows")
    assert (event["agent"], event["facts"]["record"], event["facts"]["unmasked"]) == ("bot", "gate-0:2", True)


def test_no_file_and_no_export_holds_a_value(tmp_path):
    commit_all(tmp_path, deletion(1), deletion(2, "x" * 9000))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"CANARY" in path.read_bytes()]
    assert {path.stat().st_mode & 0o077 for path in (*row_paths(tmp_path), tmp_path / "keys/rows.key")} == {0}
    for form in ("jsonl", "csv"):
        exported = run(tmp_path, "export", "--format", form).stdout
        assert "complete" in exported and "plain" not in exported


def test_an_auditors_copy_verifies_and_has_no_rows(tmp_path):
    (record,) = commit_all(state := tmp_path / "state", deletion(1))
    for folder in ("ledger", "heads", "details"):
        shutil.copytree(state / folder, tmp_path / "copy" / folder)
    assert "kept rows of 1 intact" in assert_verifies(state)
    assert "of 1 not in this copy" in assert_verifies(tmp_path / "copy", "--public-key", state / "keys/ledger.pub")
    result = run(tmp_path / "copy", "rows", record)
    assert result.exit_code == 2 and "on the gate that kept them" in result.stderr


@pytest.mark.parametrize("harm", ["change", "cut", "remove"])
def test_verify_names_the_record_whose_rows_were_harmed(tmp_path, harm):
    records = commit_all(tmp_path, deletion(1), deletion(2), now=time.time())
    (path,) = row_paths(tmp_path)
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]) * (harm == "change"))
    if harm == "remove":
        shutil.rmtree(path.parent)
    report = failure(tmp_path)
    assert path.name in report and ("gate-0:2" if harm == "remove" else "gate-0:5") in report
    assert run(tmp_path, "rows", records[1]).exit_code == 1


def test_rows_that_a_power_cut_lost_before_the_commit_are_no_damage(tmp_path):
    ledger = Ledger(tmp_path, "gate-0", commits=True)
    allow(ledger, deletion(1), outcome=None)
    crash(ledger)
    os.truncate(row_paths(tmp_path)[0], 7)
    write(tmp_path, End("c1", 1, "rolled_back", recovered=True))
    with opened(tmp_path) as ledger:
        record = allow(ledger, deletion(2), 2)
    assert "kept rows of 1 intact" in assert_verifies(tmp_path)
    assert listed(tmp_path, "rows", record)[0]["key"] == {"id": "2"}


@pytest.fixture
def synced(monkeypatch):
    """Each sync's inode, and what the file then held."""
    found = []
    for module in (files, commit_log):
        monkeypatch.setattr(
            module, "sync_data", lambda fd: found.append((os.fstat(fd).st_ino, os.pread(fd, 1 << 21, 0)))
        )
    return found


@pytest.mark.parametrize("seed", range(12))
def test_the_rows_of_every_commit_survive_a_power_cut(tmp_path, monkeypatch, synced, seed):
    monkeypatch.setattr(commit_log, "LOG_BYTES", 8000)
    chance, ledger, kept = random.Random(seed), Ledger(tmp_path, "gate-0", commits=True), {}

    async def work():
        for number in range(1, chance.randint(2, 20)):
            rows = deletion(number, chance.randbytes(chance.choice([5, 5, 5, 900, 9000])).hex())
            kept[allow(ledger, rows, number, keep=chance.choice([WEEK, 3600]))] = rows
            await (ledger.sync() if chance.random() < 0.2 else ledger.commit())

    asyncio.run(work())
    crash(ledger)
    for path in (*row_paths(tmp_path), *(tmp_path / folder / FIRST for folder in ("ledger", "details"))):
        durable = dict(synced).get(path.stat().st_ino, b"")
        path.write_bytes(durable + bytes(chance.randint(0, path.stat().st_size - len(durable))))
    if (log := tmp_path / "commits/gate-0.log").exists():
        log.write_bytes(dict(synced)[log.stat().st_ino])
    write(tmp_path)
    assert f"kept rows of {len(kept)} intact" in assert_verifies(tmp_path)
    assert [store.read(tmp_path, each) for each in store.find(tmp_path, kept)] == list(kept.values())


def test_a_commit_with_rows_still_syncs_one_file(tmp_path, synced):
    ledger = Ledger(tmp_path, "gate-0", commits=True)

    async def commit():
        synced.clear()
        allow(ledger, deletion(1))
        await ledger.commit()

    asyncio.run(commit())
    ((inode, content),) = synced
    assert inode == (tmp_path / "commits/gate-0.log").stat().st_ino
    assert row_paths(tmp_path)[0].read_bytes() in content
    ledger.close()


def test_rows_that_do_not_fit_on_the_disk_refuse_only_their_own_commit(tmp_path, monkeypatch):
    real = os.write

    def write_some(descriptor, data):
        if os.fstat(descriptor).st_size > 2000:
            raise OSError(28, "No space left on device")
        return real(descriptor, data[:1000])

    with opened(tmp_path) as ledger:
        with monkeypatch.context() as patch, pytest.raises(LedgerError, match="No space"):
            patch.setattr(os, "write", write_some)
            ledger.keep_rows(os.urandom(9000), time.time(), WEEK, {})
        record = allow(ledger, deletion(1))
    assert sum(path.stat().st_size for path in row_paths(tmp_path)) < 1000
    assert listed(tmp_path, "rows", record)[0]["key"] == {"id": "1"}


def test_expired_rows_are_refused_and_deleted_and_the_rest_stay(tmp_path):
    with opened(tmp_path) as ledger:
        old, new = allow(ledger, deletion(1), now=time.time() - WEEK - 3601), allow(ledger, deletion(2), 2)
    result = run(tmp_path, "rows", old)
    assert (result.exit_code, result.stdout) == (2, "") and "expired at" in result.stderr
    row_files.expire(tmp_path, time.time())
    assert len(row_paths(tmp_path)) == 1 and listed(tmp_path, "rows", new)
    assert "kept rows of 1 intact" in assert_verifies(tmp_path)


def test_a_prune_deletes_rows_early_but_no_file_that_is_being_written(tmp_path):
    now = time.time()
    with opened(tmp_path) as ledger:
        old = allow(ledger, deletion(1), now=now)
        os.utime(path := row_paths(tmp_path)[0], (0, 0))
        assert "Deleted 0 bytes" in run(tmp_path, "prune", "--rows", "1h").stderr
    assert run(tmp_path, "prune", "--rows", "1h").exit_code == 0 and not path.exists()
    with opened(tmp_path) as ledger:
        new = allow(ledger, deletion(2), 2, now=now)
    assert "Deleted 0 bytes" in run(tmp_path, "prune", "--rows", "1h").stderr
    assert "were pruned" in run(tmp_path, "rows", old).stderr and listed(tmp_path, "rows", new)
    assert "kept rows of 1 intact" in assert_verifies(tmp_path)
    path.unlink()
    assert "rows are missing" in failure(tmp_path)


def test_what_cannot_be_shown_says_why(tmp_path):
    with opened(tmp_path) as ledger:
        partial = allow(ledger, orders((b"(1,,)", None), gap="too many"))
        problems = {allow(ledger, None, 2): "were not kept", "gate-0:999": "no record", "nonsense": "no record"}
        problems[allow(ledger, deletion(3), 3, outcome="rolled_back")] = "committed no change"
    for record, problem in problems.items():
        result = run(tmp_path, "rows", record)
        assert (result.exit_code, result.stdout) == (2, "") and problem in result.stderr
    assert listed(tmp_path, "rows", partial)[0]["complete"] is False
    assert "public.orders are incomplete: too many" in run(tmp_path, "rows", partial).stderr
    kept = listed(tmp_path, "show", "--record", partial)[0]["kept"]
    assert (kept["complete"], kept["gaps"]) == (False, {"public.orders": "too many"})


UUID = "0a0eebc9-9c0b-4ef8-bb6d-6bb9bd380a11"


@pytest.mark.parametrize(
    ("rows", "found", "missed"),
    [
        (orders((b"(5,a,)", b"(7,a,)")), ["orders:5", "public.orders:7", " ORDERS: 05", "orders:id=5"], "orders:57"),
        (orders((None, b'(5,"a, b",)'), key=("id", "note")), ['orders:5,"a, b"', "orders:id=5"], "orders:5,a"),
        (orders((None, b'(5,"a,b=c:d",)'), key=("note",)), ["orders:a,b=c:d"], "orders:a"),
        (orders((b"(5,a,)", None), key=()), ["orders:id=5, note=a"], "orders:id=5,note=b"),
        (orders((None, f"({UUID},,)".encode()), types=("uuid",) * 3), [f"orders:{UUID.upper()}"], "orders:x"),
        (
            orders((None, b'("2026-03-01 13:00:00+00",,)'), types=("timestamp with time zone",) * 3),
            ["orders:2026-03-01T14:00+01:00"],
            "orders:2026-03-01",
        ),
    ],
)
def test_a_row_is_found_by_its_key_as_people_type_it(tmp_path, rows, found, missed):
    record, _ = commit_all(tmp_path, rows, deletion(9))
    for spelling in found:
        assert [row["id"] for row in listed(tmp_path, "show", "--row", spelling)] == [record]
    assert not listed(tmp_path, "show", "--row", missed)


def test_a_search_for_a_row_says_what_it_cannot_know(tmp_path):
    with opened(tmp_path) as ledger:
        allow(ledger, None)
        allow(ledger, orders(gap="too many"), 2)
        allow(ledger, deletion(5), 3, outcome="rolled_back")
        allow(ledger, orders((b"(4,a,)", None), key=()), 4)
    result = run(tmp_path, "show", "--row", "orders:id=5")
    assert not result.stdout and "2 more transactions changed public.orders" in result.stderr
    assert "Check its spelling" in run(tmp_path, "show", "--row", "order:5").stderr
    for text, problem in (("orders", "expected TABLE:KEY"), ("orders:5", "no primary key"), ("a b:5", "not a name")):
        result = run(tmp_path, "show", "--row", text)
        assert result.exit_code == 2 and problem in result.stderr


def test_several_chains_and_an_operators_own_transaction(tmp_path):
    for chain in ("gate-1", "gate-0"):
        with opened(tmp_path, chain) as ledger:
            allow(ledger, deletion(5, chain))
    own = store.keep_own(tmp_path, orders((None, b"(5,back,)")), keep=WEEK, measured_at=0, action="undo")
    store.end_own(tmp_path, own, "committed")
    changers = [row["id"] for row in listed(tmp_path, "show", "--row", "orders:5")]
    rows = [listed(tmp_path, "rows", record)[0] for record in changers]
    assert [(row["before"] or row["after"])["note"] for row in rows] == ["gate-1", "gate-0", "back"]
    assert [each.id for each in store.find_since(tmp_path, "bot", 0)] == ["gate-1:2", "gate-0:2"]
    assert assert_verifies(tmp_path).count("kept rows of 1 intact") == 3


def test_the_documented_format_is_enough_to_read_rows(tmp_path):
    commit_all(tmp_path, deletion(1), deletion(2, "x" * 5000))
    for form, row in enumerate(listed(tmp_path, "show")):
        kept = row["kept"]
        name = f"gate-0.{kept['file']}.rows"
        entry = (tmp_path / "rows" / name).read_bytes()[kept["offset"] :][: kept["size"]]
        key = hmac.digest((tmp_path / "keys/rows.key").read_bytes(), name.encode(), "sha256")
        plain = AESGCM(key).decrypt(entry[:12], entry[12:], None)
        assert (sha256(entry).hexdigest(), plain[0]) == (kept["digest"], form)
        (table,) = msgpack.decode(zlib.decompress(plain[1:]) if form else plain[1:])["rows"]["tables"]
        assert table["columns"] == ["id", "note", "ssn"] and table["pairs"][0][0].endswith(b",CANARY)")


def test_sealed_rows_open_only_with_their_key():
    cipher, packed = Cipher(b"k" * 32, "a file"), pack(deletion(1))
    sealed = cipher.seal(packed)
    assert b"CANARY" in packed and b"CANARY" not in sealed and cipher.unseal(sealed) == packed
    for other in (Cipher(b"x" * 32, "a file"), Cipher(b"k" * 32, "another file")):
        with pytest.raises(WrongKey):
            other.unseal(sealed)
