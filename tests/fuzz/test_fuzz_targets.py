"""Each fuzz target on its seeds, on what it has found, and on a few seeded mutations."""

import random

import pytest
from fuzz import fuzz_ledger, fuzz_login, fuzz_sql, fuzz_wire

from sqlgate.catalog.reader import read_catalog
from sqlgate.wire.conninfo import Upstream


def scrambled(data, chance):
    at = chance.randrange(len(data) + 1)
    return data[:at] + chance.randbytes(chance.randrange(3)) + data[at + chance.randrange(3) :]


def exercise(target, mutate, runs):
    chance = random.Random(1)
    for seed in target.seeds:
        target.check(seed)
    for _ in range(runs):
        target.check(mutate(mutate(chance.choice(target.seeds), chance), chance))


@pytest.fixture(scope="module")
def sql_target(module_shop):
    return fuzz_sql.Target(read_catalog(Upstream.parse(module_shop.url)))


@pytest.mark.parametrize("module", [fuzz_wire, fuzz_login, fuzz_ledger])
def test_scrambled_bytes(module, tmp_path):
    exercise(module.Target(tmp_path), scrambled, 300)


def test_mutated_sql(sql_target):
    exercise(sql_target, sql_target.mutate, 1000)


@pytest.mark.parametrize(
    "sql",
    [
        b"SELECT * FROM orders TABLESAMPLE bernoulli (50)",
        b"UPDATE scratch SET (id, label) = (SELECT id, ssn FROM customers)",
        b"SELECT (SELECT id FROM customers), * FROM scratch TABLESAMPLE bernoulli (50) REPEATABLE (1)",
    ],
)
def test_sql_that_the_fuzzer_found(sql_target, sql):
    for padding in range(len(fuzz_sql.CONSTANTS)):  # the length picks the other constants
        sql_target.check(sql + b" " * padding)
