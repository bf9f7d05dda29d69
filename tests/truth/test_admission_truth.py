"""Gate 1 against Postgres's own privileges. SQLGATE_TEST_LONG=1 runs many more; -s shows the counts."""

import json
import os
import random
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from support import raw
from support.sql_mutations import STATEMENTS, TABLES, mutated

from sqlgate.admission.judge import Judge
from sqlgate.admission.permissions import Permissions
from sqlgate.catalog.reader import read_catalog
from sqlgate.policy import file
from sqlgate.sql.facts import Kind
from sqlgate.wire.conninfo import Upstream

POLICIES, MUTATIONS = (60 if os.environ.get("SQLGATE_TEST_LONG") == "1" else 6), 600
OPERATIONS = ("select", "insert", "update", "delete", "truncate")
# Postgres checks a PREPARE only when it runs. The others would end the test's transaction.
SEEDS = [sql for sql in STATEMENTS if not sql.startswith(("PREPARE", "COMMIT"))]
# What triggers and named functions do is gate 2's to judge, so they run as their owner.
SETUP = """
REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA public FROM PUBLIC;
ALTER FUNCTION order_total SECURITY DEFINER;
ALTER FUNCTION log_refund SECURITY DEFINER;
"""
SEQUENCES = {"customers": "customers_id_seq", "orders": "orders_id_seq"}


def policy_and_grants(chance, role):
    tables = {
        table: [op for op in OPERATIONS if chance.random() < (0.7 if op == "select" else 0.5)]
        for table in TABLES
        if table not in ("secrets", "events_2026")
    }
    functions = ["order_total"] * chance.randrange(2)
    lines = [
        'upstream = "postgresql://shop@localhost/shop"',
        "[agents.a]",
        f'database_role = "{role}"',
        f"functions = {json.dumps(functions)}",
    ]
    grants = [
        f"CREATE ROLE {role} LOGIN",
        *(f"GRANT EXECUTE ON FUNCTION {name} TO {role}" for name in functions),
    ]
    for table, operations in tables.items():
        if operations:
            lines.append(f"tables.{table} = {json.dumps(operations)}")
            family = "events, events_2025, events_2026" if table == "events" else table
            grants.append(f"GRANT {', '.join(operations)} ON {family} TO {role}")
        if "insert" in operations and table in SEQUENCES:
            grants.append(f"GRANT USAGE ON {SEQUENCES[table]} TO {role}")
    return file.parse("\n".join(lines).encode(), Path("sqlgate.toml")).policy.agents["a"], ";".join(grants)


def wider_by_design(admission, sql, denial):
    if admission.kind is Kind.ANALYZE:
        return "ANALYZE, which Postgres keeps for the owner"
    if admission.kind is Kind.COPY_IN and "WHERE" in sql:
        return "a test of COPY's own input"
    if "for sequence" in denial and "nextval" not in sql:
        return "a column's default that draws from a sequence"
    return None


def postgres_says(client, sql):
    client.query("BEGIN; SET LOCAL statement_timeout = '2s'")
    client.send(raw.query(sql))
    replies = client.read_until("ZG")
    if replies[-1].kind == "G":
        replies = client.exchange(raw.message("c"))
    client.query("ROLLBACK")
    reports = [reply.fields for reply in replies if reply.kind in "EN"]
    for fields in reports:
        if fields["C"] == "42501" or (fields["V"] == "WARNING" and "skipping" in fields["M"]):
            return "denied", fields["M"]
    return "invalid" if raw.sqlstates(replies) else "allowed", ""


@pytest.mark.timeout(100 + 20 * POLICIES)
def test_postgres_allows_whatever_is_admitted(shop):
    shop.run(SETUP)
    wrongly_admitted, counts, by_design, needless = [], Counter(), Counter(), defaultdict(list)
    for seed in range(POLICIES):
        chance, role = random.Random(seed), f"granted_{seed}"
        agent, grants = policy_and_grants(chance, role)
        shop.run(grants, admin=True)
        catalog = read_catalog(Upstream.parse(shop.url))
        judge, statements = Judge(Permissions(agent, catalog), "public"), dict.fromkeys(SEEDS)
        for _ in range(MUTATIONS):
            sql = chance.choice(SEEDS)
            for _ in range(chance.randint(1, 3)):
                sql = mutated(sql, chance)
            statements[sql] = None
        with raw.RawClient.connect(shop.server.url(role, shop.name)) as client:
            for sql in statements:
                text = sql.encode()
                admission = judge.known(text) or judge.admit(text)
                refusal = admission.refusal
                if admission.kind is Kind.SCRIPT or (refusal and refusal.rule == "syntax"):
                    continue
                answer, denial = postgres_says(
                    client, admission.rewrite.apply(text).decode() if admission.rewrite else sql
                )
                counts["refused" if refusal else "admitted", answer] += 1
                if not refusal and answer == "denied" and (why := wider_by_design(admission, sql, denial)):
                    by_design[why] += 1
                elif not refusal and answer == "denied":
                    wrongly_admitted.append((seed, sql))
                elif refusal and answer == "allowed":
                    needless[refusal.rule].append(sql)
    print(dict(counts), dict(by_design))
    for rule, found in needless.items():
        print(f"{len(found)} needless refusals by rule {rule}:", *sorted(set(found)), sep="\n  ")
    assert not wrongly_admitted, "\n".join(map(str, wrongly_admitted))
    assert min(counts["admitted", "allowed"], counts["refused", "denied"]) > counts.total() / 10
