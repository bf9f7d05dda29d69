"""The kept rows against a table diff. SQLGATE_TEST_LONG=1 runs many more; -s shows the counts."""

import os
import random
import re
from collections import Counter

import pytest
from support.random_worlds import OTHERS, POLICY, World, other_writer, send

from sqlgate.rows import store

WORLDS, TRANSACTIONS = (60 if os.environ.get("SQLGATE_TEST_LONG") == "1" else 5), 25


def contents(owner, world):
    sources = {table: "ONLY " * (kind == "parent") + table for table, kind in world.kinds.items()}
    sources |= {f"{table}_child": f"{table}_child" for table, kind in world.kinds.items() if kind == "parent"}
    selects = (f"SELECT '{name}', t::text FROM {source} t WHERE id < {OTHERS}" for name, source in sources.items())
    return Counter(owner.execute(" UNION ALL ".join(selects)).fetchall())


def kept_by_number(gate):
    """Each run's transactions, by the number in its statements' comment."""
    found = {}
    for row in gate.ledger("--outcome", "committed"):
        if row.get("delta") and (number := re.search(r"/\* (\d+) \*/", row["sql"])):
            found.setdefault(int(number[1]), set()).add(row["verdict"])
    return {
        number: [store.read(gate.state_dir, each).rows for each in store.find(gate.state_dir, ids)]
        for number, ids in found.items()
    }


def net_change(transactions):
    change = Counter()
    for table in (table for rows in transactions for table in rows.tables):
        for pair in table.pairs:
            for row, sign in zip(pair, (-1, 1), strict=True):
                change[table.full_name, (row or b"").decode()] += sign * bool(row)
    return {key: count for key, count in change.items() if count}


def mismatched_pairs(transactions):
    """A row's last field is its uid, which never changes."""
    pairs = (pair for rows in transactions for table in rows.tables for pair in table.pairs if all(pair))
    # A row that takes the key of one that was deleted passes for its update.
    return [(old, new) for old, new in pairs if all(old.split(b",")[n] != new.split(b",")[n] for n in (0, -1))]


@pytest.mark.timeout(100 + 20 * WORLDS)
def test_rows_that_claim_to_be_complete_equal_a_table_diff(start_gate, shop):
    gate, counts, runs = start_gate(POLICY + 'undo.search = "1m"'), Counter(), []
    with shop.connect() as owner:
        for seed in range(WORLDS):
            world = World(f"w{seed}", random.Random(seed))
            owner.execute(";".join(world.definition))
            with gate.raw("a") as client, other_writer(shop, world, counts):
                after = contents(owner, world)
                for _ in range(TRANSACTIONS):
                    statements = [f"{sql} /* {len(runs)} */" for sql in world.transaction()]
                    send(client, statements, style := world.pick(["script", "pipeline", "one by one"]))
                    before, after = after, contents(owner, world)
                    truth = {key: after[key] - before[key] for key in before | after if after[key] != before[key]}
                    runs.append((truth, style, statements))
            owner.execute(f"DROP SCHEMA {world.schema} CASCADE")
    gate.stop()
    kept = kept_by_number(gate)
    for number, (truth, *how) in enumerate(runs):
        transactions = kept.get(number, [])
        if gaps := [gap for rows in transactions for gap in rows.gaps.values()]:
            counts.update(["incomplete", *set(gaps)])
            print(gaps, how)
        else:
            assert net_change(transactions) == truth, how
            assert mismatched_pairs(transactions) == [], how
            counts["complete" if truth else "no change"] += 1
    print(dict(counts))
    assert counts["complete"] > max(len(runs) / 3, 20 * counts["incomplete"])
