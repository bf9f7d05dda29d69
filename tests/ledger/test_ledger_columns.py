"""`--column`: who read or wrote a column."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from support.ledger_samples import listed, run, statement, write

RECORDS = [
    statement(tables=("public.customers",), columns_read={"public.customers": ("email", "id")}),
    statement(tables=("public.customers",), columns_read={}, columns_written={"public.customers": ("email",)}),
    statement(tables=("public.customers",), columns_read={}),
    statement(tables=("crm.customers",), columns_read={"crm.customers": ("email",)}),
    statement(tables=("public.Odd.Name",), columns_read={"public.Odd.Name": ("E Mail",)}),
    statement(tables=("public.logs",), columns_read={"public.logs": ("line",), "public.logs_*": ("line",)}),
    statement(),
]


@pytest.mark.parametrize(
    ("column", "numbers"),
    [
        ("customers.email", [1, 2, 4]),
        ("PUBLIC.Customers.EMAIL", [1, 2]),
        ("cust*.id", [1]),
        ('"Odd.Name"."E Mail"', [5]),
        ("logs_17.line", [6]),
        ("public.logs_17.line", [6]),
        ("crm.logs_17.line", []),
        ("customers.line", []),
    ],
)
def test_statements_are_found_by_column(tmp_path, column, numbers):
    write(tmp_path, *RECORDS)
    for command in ("show", "tail"):
        assert [row["id"] for row in listed(tmp_path, command, "--column", column)] == [f"gate-0:{n}" for n in numbers]
    assert bool(run(tmp_path, "show", "--column", column, "--events").stderr) == (not numbers)


@pytest.mark.parametrize("column", ["email", "customers.*", "a.b.c.d", 'customers."email', ""])
def test_a_malformed_column_is_an_error(tmp_path, column):
    write(tmp_path, *RECORDS)
    result = run(tmp_path, "show", "--column", column)
    assert result.exit_code == 2
    assert "write table.column or schema.table.column" in result.stderr


@pytest.mark.parametrize("column", ["customers.emial", "custmers.email"])
def test_a_misspelt_column_is_pointed_out(tmp_path, column):
    write(tmp_path, *RECORDS[:2])
    result = run(tmp_path, "show", "--column", column)
    assert (result.exit_code, result.stdout) == (0, "")
    assert "Check its spelling. The nearest that were: public.customers.email" in result.stderr
    assert run(tmp_path, "show", "--column", "customers.id").stderr == ""


def test_exports_carry_the_columns(tmp_path):
    write(tmp_path, *RECORDS[:2])
    rows = [json.loads(line) for line in run(tmp_path, "export").stdout.splitlines()]
    cells = list(csv.DictReader(run(tmp_path, "export", "--format", "csv").stdout.splitlines()))
    for name, expected in (
        ("columns_read", [{"public.customers": ["email", "id"]}, {}]),
        ("columns_written", [{}, {"public.customers": ["email"]}]),
    ):
        assert [row[name] for row in rows] == [json.loads(row[name]) for row in cells] == expected


def test_a_gate_records_who_read_a_column(start_gate):
    gate = start_gate('[agents.bot]\ntables = { customers = ["select", "update"], tax_forms = ["select"] }')
    client = gate.connect("bot")
    touching = [
        "SELECT * FROM customers WHERE id = 1",
        "SELECT * FROM customers WHERE id = 2",
        "SELECT tax_number FROM tax_forms",
        "UPDATE customers SET ssn = NULL WHERE id = 1",
    ]
    for sql in (*touching, "SELECT count(*) FROM customers", "SELECT ssn FROM (SELECT id AS ssn FROM customers) c"):
        client.execute(sql)
    client.execute("PREPARE p AS SELECT ssn FROM customers")
    client.execute("EXECUTE p")
    for sql in ("BEGIN", "DECLARE k CURSOR FOR SELECT ssn FROM customers", "FETCH k", "COMMIT"):
        client.execute(sql)
    client.close()
    gate.stop()
    found = [row["sql"] for row in gate.ledger("--column", "customers.ssn") if not row["sql"].startswith("PREPARE")]
    assert found == [*touching, "EXECUTE p", "DECLARE k CURSOR FOR SELECT ssn FROM customers", "FETCH k"]
    timeline = gate.output("replay", "--column", "customers.ssn")
    assert "tax_forms" in timeline
    assert timeline.count("count(*)") == 0


def test_records_without_columns_match_by_table_with_a_warning(tmp_path):
    sample = shutil.copytree(Path(__file__).parents[2] / "fixtures/formats/1", tmp_path / "sample")
    state = next(sample.rglob("ledger")).parent
    rows = listed(state, "show", "--column", "customers.email")
    assert rows == listed(state, "show", "--table", "customers") != []
    assert {(row["columns_read"], row["columns_written"]) for row in rows} == {(None, None)}
    assert run(state, "show", "--column", "unheard_of.x").stderr.count("recorded without their columns") == 1
