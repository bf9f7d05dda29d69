"""Undo against the tables' earlier contents. SQLGATE_TEST_LONG=1 runs many more; -s shows the counts."""

import os
import random
import re
from collections import Counter

import pytest
from support.random_worlds import OTHERS, World, other_writer, send
from support.waiting import eventually

WORLDS, TRANSACTIONS, STEPS_BACK = (40 if os.environ.get("SQLGATE_TEST_LONG") == "1" else 3), 15, 2
AGENT = """
[agents.w{}]
tables = {{ "*.*" = ["select", "insert", "update", "delete"] }}
functions = ["*.work"]
thresholds = {{ insert = "unlimited", update = "unlimited", delete = "unlimited" }}
undo = {{ search = "1m" }}
"""


def contents(owner, world, rows=f"id < {OTHERS}"):
    parts = (f"SELECT tableoid::regclass::text, t::text FROM {table} t WHERE {rows}" for table in world.tables)
    return Counter(owner.execute(" UNION ALL ".join(parts)).fetchall())


def breaks_a_foreign_key(owner, world, state):
    """As when a trigger has swallowed a cascade. No undo can go back to that."""

    def values(table, column):
        rows = (row for name, row in state if name in (table, f"{table}_a", f"{table}_b"))
        return {row[1:].split(",")[column] for row in rows} - {""}

    keys = f"""SELECT conrelid::regclass::text, confrelid::regclass::text FROM pg_constraint
        WHERE contype = 'f' AND conparentid = 0 AND connamespace = '{world.schema}'::regnamespace"""
    return any(values(child, 1) - values(parent, 0) for child, parent in owner.execute(keys))


def play(gate, owner, world):
    """The contents before each transaction and after the last."""
    states = [contents(owner, world)]
    with gate.raw(world.schema) as client:
        for number in range(TRANSACTIONS):
            statements = [f"{sql} /* {number} */" for sql in world.transaction()]
            if "BEGIN" not in statements[0] and len(statements) > 1:
                statements = ["BEGIN", *statements, "COMMIT"]
            send(client, statements, world.pick(["script", "pipeline", "one by one"]))
            states.append(contents(owner, world))
    return states


def undo(gate, owner, world, target, wanted, counts):
    """Its id, if it was exact. Where triggers swallow rows, it must refuse unless it goes without them."""
    before, way = contents(owner, world), "with triggers"
    done = gate.result("undo", *target, "--commit")
    if done.exit_code:
        assert contents(owner, world) == before, done.output
        way, refusal = "without triggers", done.output
        done = gate.result("undo", *target, "--without-triggers", "--commit")
        if done.exit_code == 1 and breaks_a_foreign_key(owner, world, wanted):
            assert contents(owner, world) == before, done.output
            counts["refused, for a broken foreign key"] += 1
            return None
        assert re.search("trigger or rule|database refuses", refusal), refusal
    assert done.exit_code == 0, done.output
    after = contents(owner, world)
    if way == "with triggers" and (reported := re.search(r"Triggers left (\d+) row", done.stdout)):
        surplus, lacking = (after - wanted).total(), (wanted - after).total()
        assert lacking <= int(reported[1]) == surplus, done.output
        counts["inexact, as reported"] += 1
        return None
    assert after == wanted, done.output
    counts[way] += 1
    return done.stdout.split()[-1]


def go_back(gate, owner, world, states, records, counts):
    """The last transactions one by one, then the rest at once, then that undo."""
    changing = [number for number in range(TRANSACTIONS) if states[number] != states[number + 1]]
    for number in changing[::-1][:STEPS_BACK]:
        if not undo(gate, owner, world, [records[world.schema, number]], states[number], counts):
            return
    before, everything = contents(owner, world), ["--agent", world.schema, "--since", "1d"]
    if before != states[0] and (undone := undo(gate, owner, world, everything, states[0], counts)):
        undo(gate, owner, world, [undone], before, counts)


@pytest.mark.timeout(100 + 30 * WORLDS)
def test_undo_restores_the_tables_exactly_and_can_be_undone(start_gate, shop):
    gate, counts = start_gate("".join(map(AGENT.format, range(WORLDS)))), Counter()
    worlds, states = [World(f"w{seed}", random.Random(seed)) for seed in range(WORLDS)], {}
    with shop.connect() as owner:
        for world in worlds:
            owner.execute(";".join(world.definition))
            with other_writer(shop, world, counts):
                states[world] = play(gate, owner, world)
        gate.stop()
        committed = [row for row in gate.ledger("--outcome", "committed") if row.get("delta") and "/*" in row["sql"]]
        records = {(row["agent"], int(re.search(r"/\* (\d+)", row["sql"])[1])): row["id"] for row in committed}
        for world, its in states.items():
            with other_writer(shop, world, Counter()):
                go_back(gate, owner, world, its, records, counts)
                eventually(lambda w=world: contents(owner, w, f"id = {OTHERS} AND v = 1").total() == len(w.tables))
    print(dict(counts))
    assert counts["with triggers"] > WORLDS
    assert gate.result("ledger", "verify").exit_code == 0
