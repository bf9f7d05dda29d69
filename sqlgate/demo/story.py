"""The demo's scenes. Each is played for real, and checked against the database and the ledger."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from importlib import resources
from typing import Any, Final

import psycopg

from sqlgate.demo.gate import LocalGate, local_gate
from sqlgate.demo.postgres import Postgres, throwaway_postgres
from sqlgate.demo.screen import Screen
from sqlgate.errors import SqlgateError

AGENT: Final = "support"
POLICY: Final = f"""\
[agents.{AGENT}]
tables.customers = ["select", "delete"]
tables.orders = ["select", "update"]
tables.tickets = ["select", "delete"]
side_effects = {{ orders = ["delete"], order_items = ["delete"] }}
thresholds = {{ update = 10, delete = 25 }}   # rows per transaction
review = {{ update = 100 }}                   # up to here, a person decides
budgets = {{ window = "1h", delete = 50 }}    # rows per rolling hour
"""
_REFUSALS: Final = {"42501": "denied", "54000": "rolled_back", "55000": "held"}

Connection = psycopg.Connection[tuple[Any, ...]]


class Differs(Exception):
    """Something happened that the story does not tell."""


def _expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Differs(f"{what}: expected {wanted!r}, found {found!r}")


def play(keep: bool) -> None:
    screen = Screen()
    with contextlib.ExitStack() as running:
        server = running.enter_context(throwaway_postgres())
        shop = _open_shop(server)
        gate = running.enter_context(local_gate(shop, POLICY))
        screen.heading("sqlgate")
        screen.say("A throwaway Postgres holds a small shop.")
        screen.say("An agent reaches it with psycopg, through `sqlgate serve` and this policy:\n")
        screen.policy(POLICY)
        with gate.serving(), _connected(url := gate.url(AGENT)) as agent, _connected(shop) as owner:
            story = _Story(screen, agent, owner)
            for scene in (story.allowed, story.denied, story.cascade, story.budget):
                scene()
            story.review(gate)
            story.undo(gate)
        _show_ledger(screen, gate, story.told)
        _tamper(screen, gate)
        screen.heading("Every outcome was as described")
        if keep:
            _keep(screen, gate, url)
        screen.say("To guard a database of your own:")
        screen.to_copy("sqlgate init --upstream postgresql://USER@HOST/DATABASE")


@contextlib.contextmanager
def _connected(url: str) -> Iterator[Connection]:
    try:
        with psycopg.connect(url, autocommit=True) as connection:
            yield connection
    except psycopg.Error as error:
        raise Differs(str(error)) from None


def _open_shop(server: Postgres) -> str:
    with _connected(server.url()) as admin:
        admin.execute(f"CREATE ROLE shop LOGIN PASSWORD '{server.password}'")
        admin.execute("CREATE DATABASE shop OWNER shop")
    url = server.url("shop", "shop")
    with _connected(url) as owner:
        owner.execute(resources.files("sqlgate.demo").joinpath("shop.sql").read_bytes())
    return url


class _Story:
    def __init__(self, screen: Screen, agent: Connection, owner: Connection) -> None:
        self._screen, self._agent, self._owner = screen, agent, owner
        self.told: list[tuple[str, str]] = []

    def allowed(self) -> None:
        self._screen.heading("1. Ordinary work goes through")
        self._send("SELECT name, country FROM customers WHERE id = 7", "read")
        self._send("UPDATE orders SET note = 'gift wrap' WHERE id = 25", "committed")
        _expect("orders with the note", self._count("orders WHERE note = 'gift wrap'"), 1)

    def denied(self) -> None:
        self._screen.heading("2. What the policy does not list never reaches the database")
        self._send("SELECT name FROM customers UNION SELECT token FROM secrets", "denied")
        self._send("DROP TABLE tickets", "denied")
        _expect("tickets", self._count("tickets"), 300)

    def cascade(self) -> None:
        self._screen.heading("3. A statement is judged by what it did")
        sql = "DELETE FROM customers WHERE id <= 3"
        before = self._customer_rows()
        with self._owner.transaction(force_rollback=True):
            tag, lost = self._owner.execute(sql).statusmessage, before - self._customer_rows()
        _expect("the cascade without the gate", (tag, lost), ("DELETE 3", 51))
        self._screen.say(f'Without the gate, Postgres answers "{tag}" to this while {lost} rows go.')
        self._send(sql, "rolled_back", f"delete {lost} rows")
        _expect("customers, orders and items", self._customer_rows(), before)
        self._screen.say(f"\nAll {before} customers, orders and items are still there.")

    def budget(self) -> None:
        self._screen.heading("4. Small steps do not add up to a breach")
        self._screen.say("Each of these is under the threshold.")
        self._send("DELETE FROM tickets WHERE id <= 20", "committed")
        self._send("DELETE FROM tickets WHERE id <= 40", "committed")
        self._send("DELETE FROM tickets WHERE id <= 60", "rolled_back", "budget")
        _expect("tickets", self._count("tickets"), 260)

    def review(self, gate: LocalGate) -> None:
        self._screen.heading("5. Between yes and no, a person decides")
        sql, marked = (
            "UPDATE orders SET note = 'recall' WHERE status = 'paid'",
            "orders WHERE note = 'recall'",
        )
        self._send(sql, "held", "update 50 rows")
        _expect("orders changed before the approval", self._count(marked), 0)
        request = json.loads(gate.run("review", "list", "--json").stdout)["id"]
        self._run(gate, "review", "show", request)
        self._run(gate, "review", "approve", request, "--approver", "dana")
        self._send(sql, "committed")
        _expect("orders changed after it", self._count(marked), 50)
        self._screen.say("\nThe approval is spent.")
        self._send(sql, "held")

    def undo(self, gate: LocalGate) -> None:
        self._screen.heading("6. An accident within the limits can be undone")
        self._screen.say("The agent means to cancel order 7, and names the wrong column.")
        before = self._orders()
        self._send("UPDATE orders SET status = 'cancelled' WHERE customer_id = 7", "committed")
        damaged = self._orders()
        _expect("orders that the accident changed", len(damaged - before), 3)
        record = json.loads(gate.run("ledger", "show", "--json").stdout.splitlines()[-1])["id"]
        self._run(gate, "undo", record)
        _expect("the orders after the preview", self._orders(), damaged)
        self._run(gate, "undo", record, "--commit", "--operator", "dana", last_line=True)
        _expect("the orders after the undo", self._orders(), before)
        self._screen.say(f"\nAll {len(before)} orders are exactly as they were.")

    def _run(self, gate: LocalGate, *command: str, last_line: bool = False) -> None:
        self._screen.typed("$", " ".join(["sqlgate", *command]))
        output = gate.run(*command).stdout.strip()
        self._screen.say(output.rpartition("\n")[2] if last_line else output)

    def _orders(self) -> set[tuple[Any, ...]]:
        return set(self._owner.execute("TABLE orders"))

    def _send(self, sql: str, wanted: str, mentioning: str = "") -> None:
        self._screen.typed("agent>", sql)
        try:
            cursor = self._agent.execute(sql)
        except psycopg.Error as error:
            outcome = _REFUSALS.get(error.sqlstate or "", "failed")
            answer = (error.diag.message_primary or str(error)).removeprefix("rolled back: ")
            answer = answer.removesuffix(f". {error.diag.message_hint}")  # the advice is for the agent
        else:
            outcome, answer = "committed", cursor.statusmessage or ""
            if cursor.description:
                outcome, answer = "read", "; ".join(", ".join(row) for row in cursor)
        self._screen.result(outcome, answer)
        _expect(sql, outcome, wanted)
        _expect(f"whether the answer mentions {mentioning!r}", mentioning in answer, True)
        self.told.append((sql, outcome))

    def _count(self, source: str) -> int:
        ((count,),) = self._owner.execute(f"SELECT count(*) FROM {source}")
        return int(count)

    def _customer_rows(self) -> int:
        return sum(map(self._count, ("customers", "orders", "order_items")))


def _show_ledger(screen: Screen, gate: LocalGate, told: list[tuple[str, str]]) -> None:
    screen.heading("7. Every decision is in a signed ledger")
    screen.typed("$", "sqlgate ledger show")
    rows = [json.loads(line) for line in gate.run("ledger", "show", "--json").stdout.splitlines()]
    screen.ledger(rows)
    _expect("the ledger", [(row["sql"], row["outcome"]) for row in rows], told)
    _verify(screen, gate, "verified")


def _tamper(screen: Screen, gate: LocalGate) -> None:
    screen.heading("8. Tampering shows")
    screen.say('In a copy of the ledger, "FROM secrets" is changed to "FROM tickets".')
    copy = shutil.copytree(gate.state_dir, gate.folder / "copy")
    for segment in (copy / "ledger").rglob("*.jsonl"):
        segment.write_bytes(segment.read_bytes().replace(b"FROM secrets", b"FROM tickets"))
    _verify(screen, gate, "caught", "--state-dir", copy.name)


def _verify(screen: Screen, gate: LocalGate, wanted: str, *options: str) -> None:
    screen.typed("$", " ".join(["sqlgate ledger verify", *options]))
    done = gate.run("ledger", "verify", *options)
    outcome = "verified" if done.returncode == 0 else "caught" if "FAILED" in done.stdout else "failed"
    screen.result(outcome, (done.stdout + done.stderr).strip())
    _expect("verifying the ledger", outcome, wanted)


def _keep(screen: Screen, gate: LocalGate, url: str) -> None:
    with gate.serving() as process, contextlib.suppress(KeyboardInterrupt):
        screen.say("The gate stays up until Ctrl-C, which deletes everything. Connect as the agent:")
        screen.to_copy(f"psql {url}")
        screen.say("Follow the ledger, or edit this policy file while the gate runs:")
        screen.to_copy(f"sqlgate ledger tail -f --config {gate.config}")
        raise SqlgateError(f"the gate stopped, with exit code {process.wait()}")
