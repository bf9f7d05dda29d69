"""The session as a state machine, with no socket: what it sends in which order, and what the door will not send."""

import ast
from pathlib import Path

import pytest
from support import raw
from support.scripted import CANCELLED, MemoryHost, Script

import sqlgate
from sqlgate.admission.authorize import Exposure, authorize
from sqlgate.admission.permit import Statement
from sqlgate.catalog.reader import read_catalog
from sqlgate.ledger.records import Durable
from sqlgate.session import commands
from sqlgate.session.exceptions import BrokenInvariant, Fatal, Outdated
from sqlgate.session.portal import Portal
from sqlgate.session.states import IDLE, STATUS_AT_REST, TRANSITIONS, Ending, Event, State
from sqlgate.session.upstream import WholeEnding
from sqlgate.sql.facts import Name
from sqlgate.store.model import Scratch
from sqlgate.store.store import Store
from sqlgate.wire.conninfo import Upstream

POLICY = 'agents.a = { tables.tickets = ["select", "delete"], thresholds.delete = 5, undo.keep = "off" }'
READ, WRITE = "SELECT id FROM public.tickets", "DELETE FROM public.tickets WHERE id = 1"
MEASURED = ["BEGIN READ WRITE", WRITE, "SET CONSTRAINTS ALL IMMEDIATE", "measure", "SET TRANSACTION READ ONLY"]
SOURCE = Path(sqlgate.__file__).parent


@pytest.fixture(scope="module")
def catalog(module_shop):
    module_shop.run("DROP TABLE scheduled_resets")  # its deferred trigger would add a round of measuring
    return read_catalog(Upstream.parse(module_shop.url))


@pytest.fixture
def script(catalog, tmp_path):
    with Store(Scratch(tmp_path)) as store:
        script = Script(MemoryHost(POLICY, catalog, store))
        script.send(raw.query("SELECT 1"))
        script.ran.clear()
        yield script


def deleting(script, rows):
    script.counters = f'"{script.host.catalog.relation(Name("public", "tickets")).oid} 0 0 {rows}"'


def permit_for(script, sql=None, statement=None):
    context = script.session._context
    statement = statement or Statement(sql.encode(), context.judge.admit(sql.encode()), context.stamp)
    return authorize(statement, 0.0, script.host.history("a"), script.host.accounts("a"), Exposure.NONE)


def test_a_write_is_measured_sealed_and_on_disk_before_its_commit(script):
    deleting(script, 1)
    assert raw.kinds(script.send(raw.query(WRITE))) == "CZ"
    assert script.ran == [*MEASURED, "CheckAccess", "SyncLedger", "COMMIT"]


def test_a_refused_write_is_rolled_back_and_its_success_is_never_seen(script):
    deleting(script, 6)
    replies = script.send(raw.query(WRITE))
    assert (raw.kinds(replies), raw.sqlstates(replies)) == ("EZ", ["54000"])
    assert script.ran == [*MEASURED, "CheckAccess", "ROLLBACK"]


@pytest.mark.parametrize(
    "request_of", [raw.query, lambda sql: raw.extended(sql) + raw.SYNC], ids=["simple", "extended"]
)
def test_a_cancel_while_a_statement_is_judged_stops_it_and_no_other(script, request_of):
    def cancel(command):
        if isinstance(command, commands.AdmitElsewhere):
            script.session.agent_cancelled()
            return command.judge.admit(command.sql)
        return None

    script.on_command = cancel
    replies = script.send(request_of(WRITE + " " * 70_000), request_of(READ))
    assert (raw.sqlstates(replies), raw.kinds(replies)[-2:]) == (["57014"], "CZ")
    # The next request waits until the server has dropped the cancel.
    assert [step.split()[0] for step in script.ran if step.startswith(("Await", "DELETE", "SELECT"))] == [
        "AwaitCancel",
        "SELECT",
    ]
    failed = [record for record in script.host.records if getattr(record, "outcome", "") == "failed"]
    assert [(record.rule, record.tables) for record in failed] == [("cancelled", ("public.tickets",))]


@pytest.mark.parametrize("cancelled", ["SHOW", "SET TRANSACTION READ WRITE"])
def test_a_cancel_behind_a_chained_commit_is_no_error_and_leaves_a_usable_block(script, cancelled):
    deleting(script, 1)
    script.send(raw.query(f"BEGIN; SET search_path = public; {WRITE}"))
    script.cancels = [cancelled]
    replies = script.send(raw.query("COMMIT AND CHAIN"))
    assert (raw.kinds(replies), replies[-1].body, script.cancels) == ("CZ", b"T", [])
    assert script.ran[-2:] == ["ROLLBACK AND CHAIN", "SET TRANSACTION READ WRITE"]
    assert raw.kinds(script.send(raw.query(READ))) == "CZ"


def test_a_cancel_behind_a_setting_does_not_take_it_back(script):
    script.send(raw.query("SET sqlgate.dry_run = on"))
    script.cancels = ["SHOW"]
    assert (raw.kinds(script.send(raw.query("SET sqlgate.dry_run = off"))), script.cancels) == ("CZ", [])
    script.send(raw.query(WRITE))
    assert script.ran[-1] == "COMMIT"


def test_a_commit_that_outlasts_a_freeze_is_cancelled_and_then_cut_off(script):
    def freeze(command):
        if isinstance(command, commands.SyncLedger):
            assert not script.session.evicted(Fatal("28000", "frozen"))
            raise InterruptedError

    deleting(script, 1)
    script.on_command = freeze
    with pytest.raises(InterruptedError):
        script.send(raw.query(WRITE))
    script.session.command_done(Durable(len(script.host.records)))
    assert [script.session.must_cancel(2, agent_is_stuck=True) for _ in range(2)] == [True, False]
    with pytest.raises(Fatal, match="frozen"):
        script.session.must_cancel(2, agent_is_stuck=True)


def test_a_cancel_between_requests_stops_nothing(script):
    script.session.agent_cancelled()
    assert raw.sqlstates(script.send(raw.query(READ))) == []


def test_the_time_that_the_gate_takes_is_not_the_agents_idling(script):
    def ticks():
        return [script.session.must_cancel(61, agent_is_stuck=False) for _ in range(2)]

    script.send(raw.query("BEGIN"))
    command = script.session.agent_sent(raw.query(READ + " " * 70_000))
    assert (type(command), ticks()) == (commands.AdmitElsewhere, [False, False])
    assert script.session.take_for_server() == raw.FLUSH * 2
    assert raw.kinds(script._play(script.session.command_done(command.judge.admit(command.sql)))) == "CZ"
    with pytest.raises(Fatal, match="idle-in-transaction"):
        ticks()


@pytest.mark.parametrize("sql", ["SAVEPOINT s", "ROLLBACK", "DEALLOCATE ALL", "CLOSE ALL"])
def test_a_cancel_that_follows_a_statements_tag_ends_the_session(script, monkeypatch, sql):
    script.send(raw.query("BEGIN"))
    run = script._run
    monkeypatch.setattr(script, "_run", lambda text: run(text) + CANCELLED * (text == sql))
    with pytest.raises(Fatal, match="cannot tell"):
        script.send(raw.query(sql))


def test_nothing_runs_while_the_server_is_in_a_block_that_the_gate_has_ended(script, monkeypatch):
    script.send(raw.query("BEGIN"))
    monkeypatch.setattr(script, "_ready", lambda: raw.message("Z", b"T"))
    with pytest.raises(BrokenInvariant, match="has ended"):
        script.send(raw.extended("ROLLBACK"), raw.extended("COMMIT"), raw.SYNC)
    assert "COMMIT" not in script.ran


def test_a_sync_that_stops_short_of_the_verdict_commits_nothing(script):
    deleting(script, 1)
    script.on_command = lambda command: isinstance(command, commands.SyncLedger) and Durable(1)
    with pytest.raises(BrokenInvariant, match="on disk"):
        script.send(raw.query(WRITE))
    assert "COMMIT" not in script.ran


def test_a_policy_that_changes_while_a_statement_waits_judges_it_again(script):
    def withdraw(command):
        if script.ran == ["AdmitElsewhere"]:
            script.host.load("[agents.a]")
        return isinstance(command, commands.AdmitElsewhere) and command.judge.admit(command.sql)

    script.on_command = withdraw
    assert raw.sqlstates(script.send(raw.query(READ + " " * 70_000))) == ["42501"]
    assert [step for step in script.ran if "tickets" in step] == []


def test_a_cancel_while_a_prepared_statement_is_judged_again_stops_it(script):
    def cancel(command):
        if not isinstance(command, commands.AdmitElsewhere):
            return None
        if is_prepared:
            script.session.agent_cancelled()
        return command.judge.admit(command.sql)

    script.on_command, is_prepared = cancel, False
    script.send(raw.parse(READ + " " * 70_000, "p"), raw.SYNC)
    script.host.load(POLICY)
    is_prepared = True
    assert raw.sqlstates(script.send(raw.query("EXECUTE p"))) == ["57014"]
    assert "EXECUTE p" not in script.ran


@pytest.mark.parametrize(
    "change",
    [
        lambda script: script.send(raw.query("SET search_path = other")),
        lambda script: script.host.load(POLICY),
        lambda script: script.session.server_sent(raw.message("S", b"client_encoding\0LATIN1\0")),
    ],
    ids=["path", "policy", "encoding"],
)
def test_a_permit_is_good_only_while_its_stamp_is_current(script, change):
    upstream, permit = script.session._upstream, permit_for(script, READ)
    change(script)
    for send in (upstream.run_whole_query, lambda permit: upstream.run(permit, Portal(permit.statement))):
        with pytest.raises(Outdated):
            send(permit)
    assert upstream.take() == b""


def test_a_permit_is_good_only_for_its_own_statement_and_portal(script):
    upstream, harmless = script.session._upstream, permit_for(script, "SELECT 1")
    script.send(raw.parse(READ, "s"), raw.bind("s", portal="p"), raw.parse("SELECT 1", "t"))
    for attempt in (
        lambda: upstream.run(harmless, upstream.portal(b"p")),
        lambda: upstream.run(harmless, Portal(harmless.statement, b"p")),
        lambda: upstream.bind(b"", b"s", harmless.statement),
        lambda: upstream.run_whole_bind(harmless, b"s", None, WholeEnding(False, bytes(4))),
        lambda: upstream.prepared(b"s").renew(harmless.statement),
        lambda: upstream.portal(b"p").renew(harmless.statement),
    ):
        with pytest.raises(BrokenInvariant):
            attempt()
    assert upstream.take() == b""


def test_a_write_needs_a_block_and_a_commit_needs_its_measurement(script):
    upstream, write = script.session._upstream, permit_for(script, WRITE)
    for attempt in (lambda: upstream.run(write, Portal(write.statement)), lambda: upstream.run_whole_query(write)):
        with pytest.raises(BrokenInvariant):
            attempt()
    upstream.wrap()
    upstream.run(write, Portal(write.statement))
    upstream.advance(Event.SETTLE)
    with pytest.raises(BrokenInvariant, match="unmeasured"):
        upstream.commit(Durable(1 << 60), None, chain=False).send(None)
    with pytest.raises(BrokenInvariant):
        upstream.run(write, Portal(write.statement))
    assert b"COMMIT" not in upstream.take()


def test_every_way_out_of_a_transaction_says_how_it_ends():
    assert TRANSITIONS.keys() == set(State) >= STATUS_AT_REST.keys()
    assert {event for rows in TRANSITIONS.values() for event in rows} == set(Event)
    for state, rows in TRANSITIONS.items():
        leaving = [ending for after, ending in rows.values() if after is IDLE]
        assert state is IDLE or (leaving and set(leaving) <= {Ending.KEPT, Ending.UNDONE}), state


def nodes_in(folder, kind):
    for path in sorted((SOURCE / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kind):
                yield path.relative_to(SOURCE).as_posix(), node


@pytest.mark.parametrize(
    ("name", "maker"),
    [("Permit", "admission/authorize.py"), ("Clearance", "integrity/commit.py"), ("Durable", "ledger/writer.py")],
)
def test_one_module_makes_each_proof(name, maker):
    assert {path for path, call in nodes_in("", ast.Call) if ast.unparse(call.func) == name} == {maker}


def test_no_part_of_the_session_writes_the_fields_of_another():
    changing = {"append", "appendleft", "extend", "add", "update", "pop", "popleft", "clear", "discard", "remove"}
    targets = [
        *((path, node) for path, node in nodes_in("session", ast.Attribute) if not isinstance(node.ctx, ast.Load)),
        *(
            (path, node.value)
            for path, node in nodes_in("session", ast.Subscript)
            if not isinstance(node.ctx, ast.Load)
        ),
        *((path, node.value) for path, node in nodes_in("session", ast.Attribute) if node.attr in changing),
    ]
    fields = [(path, node) for path, node in targets if isinstance(node, ast.Attribute)]
    assert len(fields) > 100
    assert [f"{path}: {ast.unparse(node)}" for path, node in fields if ast.unparse(node.value) != "self"] == []


@pytest.mark.parametrize("request_", [[raw.query(READ)], [raw.extended(READ), raw.SYNC]])
def test_a_policy_that_changes_while_the_store_is_asked_judges_the_statement(script, monkeypatch, request_):
    script.send(*request_)
    script.ran.clear()
    permits = script.session._conversation.decoders._permits
    ask = permits.ask

    def ask_slowly(*arguments):
        permit = ask(*arguments)
        script.host.load("agents.a = {}")
        return permit

    monkeypatch.setattr(permits, "ask", ask_slowly)
    assert raw.sqlstates(script.send(*request_)) == ["42501"]
    assert READ not in script.ran
