"""The ledger's delta against a table diff. SQLGATE_TEST_LONG=1 runs many more; -s shows the counts."""

import os
import random
import re
from collections import Counter, defaultdict

import pytest
from support.random_worlds import POLICY, World, other_writer, send

WORLDS, TRANSACTIONS = (100 if os.environ.get("SQLGATE_TEST_LONG") == "1" else 6), 25


def snapshot(owner, world):
    return {row[:2]: row[2:] for row in owner.execute(world.rows_query())}


def difference(before, after):
    """Rows by table and operation. A `move` to another partition is an update too."""
    found = Counter()
    for key in before.keys() | after.keys():
        old, new = before.get(key), after.get(key)
        if old != new:
            found[key[0], "update" if old and new else "delete" if old else "insert"] += 1
            found[key[0], "move"] += bool(old and new and old[1] != new[1])
    return +found


def recorded(gate):
    """The committed deltas, by the number in each statement's comment."""
    verdicts = {row["verdict"]: row for row in gate.ledger("--outcome", "committed") if row.get("delta")}
    found = defaultdict(Counter)
    for row in verdicts.values():
        number = int(re.search(r"/\* (\d+) \*/", row["sql"])[1])
        found[number].update({(t, op): n for t, ops in row["delta"].items() for op, n in ops.items()})
    return found


def compared(truth, delta):
    truth, delta, verdict = truth.copy(), delta.copy(), "exact"
    for table in {table for table, _ in truth}:
        # Where the gate cannot tell a move from a delete and an insert, it records both.
        if split := max(min(truth.pop((table, "move"), 0), truth[table, "update"] - delta[table, "update"]), 0):
            truth.update({(table, "update"): -split, (table, "insert"): split, (table, "delete"): split})
            verdict = "a move as a delete and an insert"
    return "under" if truth - delta else "over" if delta - truth else verdict if truth else "no change"


@pytest.mark.timeout(100 + 20 * WORLDS)
def test_the_delta_is_never_under_the_truth(start_gate, shop):
    gate, counts, runs = start_gate(POLICY), Counter(), []
    with shop.connect() as owner:
        for seed in range(WORLDS):
            world = World(f"w{seed}", random.Random(seed))
            owner.execute(";".join(world.definition))
            with gate.raw("a") as client, other_writer(shop, world, counts):
                after = snapshot(owner, world)
                for _ in range(TRANSACTIONS):
                    statements = [f"{sql} /* {len(runs)} */" for sql in world.transaction()]
                    send(client, statements, style := world.pick(["script", "pipeline", "one by one"]))
                    before, after = after, snapshot(owner, world)
                    runs.append((difference(before, after), style, statements))
            owner.execute(f"DROP SCHEMA {world.schema} CASCADE")
    gate.stop()
    deltas = recorded(gate)
    verdicts = [compared(truth, deltas[number]) for number, (truth, *_) in enumerate(runs)]
    counts.update(verdicts)
    print(dict(counts))
    assert [(deltas[n], *runs[n]) for n, verdict in enumerate(verdicts) if verdict == "under"] == []
    assert counts["exact"] > len(runs) / 3
    assert counts["others' commits"] > WORLDS


@pytest.mark.parametrize("form", ["{}", "WITH u AS ({}) SELECT 1"])
def test_rows_that_a_trigger_replaces_through_a_function_are_not_taken_for_moves(start_gate, shop, form):
    shop.run("""
        CREATE FUNCTION replace_rows() RETURNS text LANGUAGE sql AS $$
            DELETE FROM events WHERE id > 110;
            INSERT INTO events SELECT n, 2025 FROM generate_series(11, 20) n;
            SELECT 'replaced' $$;
        CREATE FUNCTION relay() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN NEW.kind := replace_rows(); RETURN NEW; END $$;
        CREATE TRIGGER relay BEFORE UPDATE ON events FOR EACH ROW EXECUTE FUNCTION relay()""")
    gate = start_gate(POLICY)
    gate.connect("a").execute(form.format("UPDATE events SET kind = 'x' WHERE id = 1"))
    assert gate.ledger()[-1]["delta"] == {"public.events": {"insert": 10, "update": 1, "delete": 10}}
