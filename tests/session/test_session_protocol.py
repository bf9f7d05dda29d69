"""What real clients send, and the corners of the protocol, under a policy that also refuses."""

import psycopg
import pytest
from support import raw
from support.raw import FLUSH, SYNC, RawClient
from support.session_policies import CHATTY, wide
from support.session_talk import brief, is_running, rows, value
from support.waiting import eventually

from sqlgate.wire import startup

POLICY = f"""{wide()}
[agents.clerk]
tables = {{ scratch = ["select", "insert"], tickets = ["select"], customers = ["select"] }}
masks = {{ "customers.ssn" = "redact" }}
thresholds = {{ insert = 5, select = 20, tables = {{ tickets = {{ select = 10 }} }} }}
"""
DENIED = "SELECT token FROM secrets"
INSERT = "INSERT INTO scratch VALUES (1)"
TOO_MANY = "INSERT INTO scratch SELECT generate_series(1, 6)"


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(f"{CHATTY}; CREATE SCHEMA other; CREATE TABLE other.scratch (id integer)")
    return start_module_gate(POLICY)


@pytest.fixture
def clerk(gate, module_shop):
    with gate.raw("clerk") as client:
        yield client
    module_shop.run("DELETE FROM scratch")


@pytest.fixture
def kept(module_shop):
    yield lambda: module_shop.value("SELECT count(*) FROM scratch")
    module_shop.run("DELETE FROM scratch")


@pytest.fixture
def both(gate, module_shop):
    """The replies to the same bytes, directly and through the gate."""

    def exchange(*parts, agent="writer", **parameters):
        with (
            RawClient.connect(module_shop.url, **parameters) as direct,
            gate.raw(agent, **parameters) as gated,
        ):
            return direct.exchange(*parts), gated.exchange(*parts)

    return exchange


@pytest.mark.parametrize("sql", ["SELECT 1", INSERT])
def test_parse_describe_flush_is_answered_without_sync(clerk, sql):
    clerk.send(raw.parse(sql), raw.describe("S"), FLUSH)
    assert raw.kinds(clerk.read_until("Tn"))[:2] == "1t"
    assert not raw.sqlstates(clerk.exchange(raw.bind(), raw.execute(), SYNC))


def test_five_sync_groups_split_at_any_byte(clerk):
    data = b"".join(raw.extended(f"SELECT {n}") + SYNC for n in range(5))
    for cut in range(len(data)):
        clerk.send(data[:cut])
        clerk.send(data[cut:])
        groups = [clerk.read_until() for _ in range(5)]
        assert [(brief(group), rows(group)) for group in groups] == [("12DCZ I", [[b"%d" % n]]) for n in range(5)]


def test_two_portals_keep_their_own_limits_and_masks(clerk):
    clerk.query("BEGIN")
    for name, sql in (("people", "SELECT ssn FROM customers"), ("tickets", "SELECT body FROM tickets")):
        clerk.exchange(raw.parse(sql), raw.bind(portal=name), SYNC)
    for _ in range(2):
        people = clerk.exchange(raw.execute("people", 8), SYNC)
        assert brief(people) == "D" * 8 + "sZ T"
        assert b"CANARY" not in b"".join(reply.body for reply in people)
        assert rows(clerk.exchange(raw.execute("tickets", 5), SYNC))[0][0].startswith(b"Question")
    assert brief(clerk.exchange(raw.execute("people", 4), SYNC)) == "DDDDsZ T"
    assert brief(clerk.exchange(raw.execute("tickets", 1), SYNC)) == "EZ 54000 E"


@pytest.mark.parametrize(("sql", "sqlstate"), [("SELECT FROM WHERE", "42601"), (DENIED, "42501")])
def test_a_query_behind_a_failed_parse_is_skipped(clerk, kept, sql, sqlstate):
    assert brief(clerk.exchange(raw.parse(sql), raw.query(INSERT), SYNC)) == f"EZ {sqlstate} I"
    assert value(clerk, "SELECT 'next'") == "next"
    assert kept() == 0


def test_extended_copy_with_a_sync_before_its_data(clerk, kept):
    clerk.send(raw.extended("COPY scratch (id) FROM STDIN"), SYNC)
    assert raw.kinds(clerk.read_until("G")) == "12G"
    data = raw.message("d", b"1\n"), FLUSH, raw.message("d", b"2\n"), raw.message("c")
    assert brief(clerk.exchange(*data, SYNC)) == "CZ I"
    assert value(clerk, "SELECT 'next'") == "next"
    assert kept() == 2


@pytest.mark.parametrize("before", ["", f"{INSERT}; "])
def test_cancel_needs_the_right_key(gate, module_shop, kept, before):
    client, sleep = gate.raw("writer"), "SELECT pg_sleep(25)"
    client.send(raw.query(before.strip() + sleep))
    eventually(lambda: is_running(module_shop, sleep))
    client.cancel(bytes(8))
    assert is_running(module_shop, sleep)
    client.cancel()
    assert brief(client.read_until()).endswith("EZ 57014 I")
    assert value(client, "SELECT 'next'") == "next"
    assert kept() == 0


def test_protocol_3_2_with_an_unknown_option_is_negotiated_down(gate):
    given = psycopg.conninfo.conninfo_to_dict(gate.url("clerk"))
    with RawClient(gate.port) as client:
        body = f"user\0clerk\0database\0{given['dbname']}\0_pq_.novel\0on\0\0".encode()
        client.send(startup.packet(3 << 16 | 2, body))
        offer = client.read()
        assert (offer.kind, offer.body[2:]) == ("v", b"\0\0\0\0\0\1_pq_.novel\0")
        client.log_in(given["password"])
        assert value(client, "SELECT 1") == "1"


def test_more_than_32767_parameters(both):
    count = 40_000
    sql = f"SELECT cardinality(ARRAY[{','.join(f'${n + 1}' for n in range(count))}])"
    direct, gated = both(raw.parse(sql, types=[23] * count), raw.bind("", [b"1"] * count), raw.execute(), SYNC)
    assert gated == direct
    assert rows(gated) == [[b"40000"]]


def test_function_call_is_refused(clerk):
    version = raw.message("F", (89).to_bytes(4) + bytes(6))
    assert brief(clerk.exchange(version)) == "EZ 42501 I"
    clerk.query("BEGIN")
    assert brief(clerk.exchange(version)) == "EZ 42501 E"


def test_two_phase_commit_and_replication_are_refused(gate, clerk, kept):
    assert brief(clerk.query(f"BEGIN; {INSERT}; PREPARE TRANSACTION 'later'")) == "CCEZ 42501 E"
    with pytest.raises(psycopg.OperationalError, match="replication"):
        gate.connect("clerk", replication="database")
    assert kept() == 0


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 'é' AS \"ü\", length('Ã©'), left(ssn, 0) FROM customers WHERE id = 1",
        "SELECT 'é'; SELECT 'é'::integer",
        "SELECT 'ééé' FROM WHERE",
    ],
)
def test_latin1(both, sql):
    direct, gated = both(raw.message("Q", sql.encode("latin1") + b"\0"), agent="clerk", client_encoding="LATIN1")
    assert gated == direct
    assert b"\xe9" in b"".join(reply.body for reply in gated) or raw.sqlstates(gated) == ["42601"]


def test_text_is_read_in_the_encoding_that_it_arrived_in(both):
    """Postgres converts the whole message first, so a SET inside it does not change how the rest is read."""
    direct, gated = both(raw.query("SET client_encoding = LATIN1; SELECT length('é'), 'é'"))
    assert rows(gated) == rows(direct) == [[b"1", b"\xe9"]]


def test_an_encoding_that_can_hide_a_quote_is_refused(gate, clerk):
    assert brief(clerk.query("SET client_encoding = SJIS")) == "EZ 0A000 I"
    assert brief(clerk.query("SET standard_conforming_strings = off")) == "EZ 42501 I"
    with pytest.raises(psycopg.OperationalError, match="encoding is not supported"):
        gate.connect("clerk", client_encoding="SJIS")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 'é', nothing FROM tickets",
        "SELECT 'é'; /* ü */ SELECT 'é', nothing FROM tickets",
        "SELECT 'é', ssn FROM customers WHERE id = 'x'",
        "SELECT 1; SELECT upper('é'), ssn FROM customers WHERE id = 'x'",
        "SELECT 'é'; SELECT FROM WHERE",
        "SELECT 'unfinished",
    ],
)
def test_error_positions_point_into_the_agents_text(both, sql):
    direct, gated = (replies[-2].fields for replies in both(raw.query(sql), agent="clerk"))
    assert (gated["C"], gated["P"]) == (direct["C"], direct["P"])


def test_notices_and_parameter_status_arrive(both):
    direct, gated = both(raw.query("SELECT chatty(id) FROM tickets WHERE id < 3"))
    assert gated == direct
    assert raw.kinds(gated).count("N") == 2
    direct, gated = both(raw.query("SET application_name = 'report'"))
    assert gated == direct
    assert ("S", b"application_name\0report\0") in gated


def test_a_notification_reaches_an_idle_connection(gate, module_shop):
    client = gate.raw("writer")
    client.query("LISTEN news")
    module_shop.run("NOTIFY news, 'hello'")
    assert client.read().body.endswith(b"news\0hello\0")


def test_a_write_may_follow_a_read_that_was_already_answered(clerk, kept):
    clerk.send(raw.extended("SELECT 1"), FLUSH)
    clerk.read_until("C")
    assert brief(clerk.exchange(raw.extended(INSERT), SYNC)) == "12CZ I"
    assert kept() == 1


def test_flush_releases_replies_and_does_not_commit(clerk, kept):
    clerk.send(raw.extended(f"{INSERT} RETURNING id"), FLUSH)
    assert raw.kinds(clerk.read_until("C")) == "12DC"
    assert kept() == 0
    assert brief(clerk.exchange(SYNC)) == "Z I"
    assert kept() == 1


def test_flush_shows_nothing_of_a_refused_write(clerk, kept):
    clerk.send(raw.extended(f"{TOO_MANY} RETURNING id"), FLUSH)
    assert brief(clerk.read_until("E")) == "12E 54000"
    assert brief(clerk.exchange(raw.extended(INSERT), SYNC)) == "Z I"
    assert kept() == 0


@pytest.mark.parametrize("use", [raw.bind("s") + raw.execute() + SYNC, raw.query("EXECUTE s")], ids=["Bind", "EXECUTE"])
def test_a_prepared_statement_is_judged_again_under_a_new_search_path(clerk, use):
    clerk.exchange(raw.parse("SELECT id FROM scratch", "s"), SYNC)
    clerk.query("SET search_path = other, public")
    assert brief(clerk.exchange(use)) == "EZ 42501 I"


@pytest.mark.parametrize(
    ("script", "expected", "count"),
    [
        (f"{INSERT}; SELECT FROM WHERE", "EZ 42601 I", 0),
        (f"{INSERT}; {DENIED}; {INSERT}", "CEZ 42501 I", 0),
        (f"{INSERT}; COMMIT; {INSERT}; {DENIED}", "CNCCEZ 42501 I", 1),
        (f"BEGIN; {INSERT}; COMMIT; {TOO_MANY}; {INSERT}", "CCCEZ 54000 I", 1),
        (f"{INSERT}; BEGIN; {INSERT}", "CCCZ T", 0),
    ],
)
def test_several_statements_in_one_query(clerk, kept, script, expected, count):
    assert brief(clerk.query(script)) == expected
    assert kept() == count


def test_a_refusal_fails_the_transaction_as_any_error_does(clerk, kept):
    clerk.query(f"BEGIN; {INSERT}; SAVEPOINT s")
    assert brief(clerk.query(DENIED)) == "EZ 42501 E"
    assert brief(clerk.query("SELECT 1")) == "EZ 25P02 E"
    assert brief(clerk.query("ROLLBACK TO s; COMMIT")) == "CCZ I"
    assert kept() == 1


def test_a_refused_parse_does_not_leave_the_old_unnamed_statement(clerk, kept):
    clerk.exchange(raw.parse(INSERT), SYNC)
    clerk.exchange(raw.parse(DENIED), SYNC)
    assert brief(clerk.exchange(raw.bind(), raw.execute(), SYNC)) == "EZ 26000 I"
    assert kept() == 0


@pytest.mark.parametrize("failing", ["SELECT 1 / (id - 1) FROM tickets", DENIED, TOO_MANY, "TABLE tickets"])
def test_nothing_behind_a_failure_takes_effect(clerk, kept, failing):
    clerk.exchange(raw.parse("SELECT 'old'", "s"), SYNC)
    behind = raw.close("S", "s"), raw.parse("SELECT 'new'", "s"), raw.extended("COMMIT")
    replies = clerk.exchange(raw.extended(INSERT), raw.extended(failing), *behind, SYNC)
    assert raw.kinds(replies).endswith("EZ")
    assert rows(clerk.exchange(raw.bind("s"), raw.execute(), SYNC)) == [[b"old"]]
    assert kept() == 0


def test_a_read_over_its_limit_takes_the_writes_of_its_batch_with_it(clerk, kept):
    replies = clerk.exchange(raw.extended("TABLE tickets"), raw.extended(INSERT), SYNC)
    assert raw.sqlstates(replies) == ["54000"]
    assert len(rows(replies)) <= 10
    assert kept() == 0


def test_an_endless_result_is_cancelled_and_the_next_query_is_not(clerk):
    clerk.send(raw.query("SELECT generate_series(1, 1e12::bigint) FROM tickets"), raw.query("SELECT 'next'"))
    assert raw.sqlstates(clerk.read_until()) == ["54000"]
    assert rows(clerk.read_until()) == [[b"next"]]


def test_held_replies_are_capped(gate, kept):
    client = gate.raw("writer")
    replies = client.query("INSERT INTO scratch SELECT generate_series(1, 40) RETURNING repeat('x', 1 << 20)")
    assert raw.sqlstates(replies) == ["54000"]
    assert len(rows(replies)) == 0
    assert kept() == 0


@pytest.mark.parametrize("reset", ["DEALLOCATE ALL", "DISCARD ALL"])
def test_the_gates_own_statements_outlive_a_reset(clerk, kept, reset):
    for sql in (INSERT, reset, INSERT):
        assert brief(clerk.query(sql)) == "CZ I"
    assert kept() == 2


def test_the_gates_own_statements_spare_the_unnamed_one(clerk, kept):
    clerk.exchange(raw.parse(INSERT), SYNC)
    for _ in range(2):
        assert brief(clerk.exchange(raw.bind(), raw.execute(), SYNC)) == "2CZ I"
    assert kept() == 2


@pytest.mark.parametrize(
    "message", [raw.parse("SELECT 1", "sqlgate.once"), raw.bind("sqlgate.once"), raw.close("P", "sqlgate.x")]
)
def test_the_gates_names_are_reserved(clerk, message):
    assert brief(clerk.exchange(message, SYNC)) == "EZ 42939 I"


def test_a_write_whose_commit_fails_gets_no_tag_whatever_notices_come_between(shop, start_gate):
    shop.run("""CREATE TABLE late (id int);
        CREATE FUNCTION veto() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE NOTICE 'first'; RAISE 'no'; END$$;
        CREATE CONSTRAINT TRIGGER veto AFTER INSERT ON late INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION veto()""")
    client = start_gate(wide()).raw("writer")
    assert raw.kinds(client.query("INSERT INTO late VALUES (1)")) == "NEZ"
    assert raw.kinds(client.query("INSERT INTO late VALUES (1); INSERT INTO late VALUES (2)")) == "CNEZ"
