"""The timeline, the report, and the refusal of a tampered ledger."""

from support.replay_traffic import lines, run
from support.waiting import eventually

POLICY = """
[agents.clerk]
tables = { tickets = ["select"], orders = ["select", "delete"] }
side_effects = { order_items = ["delete"] }
[agents.other]
tables = { customers = ["select"] }
"""


def test_who_changed_a_table_and_what_it_had_read(start_gate, shop):
    gate = start_gate(POLICY)
    clerk = gate.connect("clerk")
    clerk.execute("SELECT body FROM tickets WHERE id = %b", [7])
    gate.connect("other").execute("SELECT name FROM customers")
    clerk.execute("SET sqlgate.reason = 'asked \x1b[2J to'")
    clerk.execute("DELETE FROM orders WHERE id = 1")
    gate.rewrite_policy(POLICY + "max_connections = 9\n")
    shop.run("ALTER TABLE scratch ADD note text")
    eventually(lambda: all(word in gate.output("replay") for word in ("+max_connections = 9", "scratch")))

    story = gate.output("replay", "--table", "order_items")
    assert "committed  DELETE FROM orders WHERE id = 1" in story
    assert "public.order_items delete 3" in story
    assert "had read 1 rows" in story and "SELECT body FROM tickets WHERE id = $1  [$1 = '7']" in story
    assert "SELECT name" not in story and "\x1b" not in story and "asked \\x1b[2J to" in story

    (change,) = (row for row in lines(run(gate, "replay", "--table", '"orders"', "--json")) if "sql" in row)
    assert [read["tables"] for read in change["read_before"]] == [["public.tickets"]]
    only = run(gate, "replay", "--json", "--connection", change["connection"], "--transaction", change["transaction"])
    assert [row["id"] for row in lines(only) if "sql" in row] == [change["id"]]

    gate.output("replay", "--html", gate.folder / "report.html")
    assert "DELETE FROM orders" in (gate.folder / "report.html").read_text()


def test_a_tampered_ledger_is_refused_unless_told(start_gate):
    gate = start_gate(POLICY)
    gate.connect("clerk").execute("DELETE FROM orders WHERE id = 1")
    gate.stop()
    (segment,) = (gate.state_dir / "ledger").glob("gate-0.*.jsonl")
    segment.write_text(segment.read_text().replace('"delete":3', '"delete":2'))
    for command in (
        ["replay"],
        ["replay", "--policy", gate.config],
        ["threshold", "suggest"],
        ["policy", "suggest"],
    ):
        result = run(gate, *command)
        assert (result.exit_code, result.stdout) == (1, "") and "does not verify" in result.stderr
    result = run(gate, "replay", "--allow-tampered")
    assert result.exit_code == 1 and "order_items delete 2" in result.stdout
