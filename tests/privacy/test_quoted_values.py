"""An error must not quote a table that the agent reached indirectly and may not read."""

import pytest
from support import raw
from support.gate_talk import leaks

OBJECTS = """
CREATE TABLE logins (id int, name text NOT NULL, hash text); INSERT INTO logins VALUES (1, 'ann', 'CANARY');
CREATE VIEW names AS SELECT id, name FROM logins;
CREATE VIEW numbers AS SELECT hash::int FROM logins;
CREATE FUNCTION number() RETURNS int LANGUAGE sql AS 'SELECT hash::int FROM logins';
CREATE VIEW computed AS SELECT number();
CREATE TABLE teams (id int PRIMARY KEY); INSERT INTO teams VALUES (1);
CREATE TABLE keys (team int NOT NULL REFERENCES teams ON DELETE SET NULL, key text);
INSERT INTO keys VALUES (1, 'CANARY');
CREATE TABLE pets (name text NOT NULL); CREATE TABLE chipped (chip text, CHECK (name = 'rex' OR chip::int > 0)) INHERITS (pets);
INSERT INTO chipped VALUES ('rex', 'CANARY');
CREATE TABLE visits (id int); CREATE TABLE bookings (id int); CREATE TABLE ruled (id int);
CREATE FUNCTION forget() RETURNS void LANGUAGE sql BEGIN ATOMIC UPDATE logins SET name = NULL; END;
CREATE FUNCTION on_visit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM public.forget(); RETURN NEW; END';
CREATE TRIGGER t BEFORE INSERT ON visits FOR EACH ROW EXECUTE FUNCTION on_visit();
CREATE CONSTRAINT TRIGGER t AFTER UPDATE ON teams INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION on_visit();
CREATE RULE r AS ON INSERT TO ruled DO ALSO UPDATE logins SET name = NULL;
CREATE FUNCTION on_booking() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN RAISE 'only % bookings are allowed', (SELECT count(*) FROM bookings); END $$;
CREATE TRIGGER t BEFORE INSERT ON bookings FOR EACH ROW EXECUTE FUNCTION on_booking();
CREATE TABLE rooms (id int PRIMARY KEY); INSERT INTO rooms VALUES (1), (2);
CREATE TABLE doors (room int REFERENCES rooms);
CREATE TABLE stays (id int PRIMARY KEY); INSERT INTO stays VALUES (1);
CREATE TABLE trail (id int CHECK (id < 50), who text DEFAULT 'CANARY');
CREATE FUNCTION on_stay() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN IF NEW.id < 0 THEN RAISE 'no stay %', NEW.id; END IF; INSERT INTO trail VALUES (NEW.id); RETURN NEW; END $$;
CREATE TRIGGER t BEFORE INSERT ON stays FOR EACH ROW EXECUTE FUNCTION on_stay();
CREATE TABLE pins (id int, pin text); INSERT INTO pins VALUES (1, 'CANARY'); CREATE VIEW pin_ids AS SELECT id FROM pins;
CREATE FUNCTION on_pin() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'fixed: %', OLD; END $$;
CREATE TRIGGER t BEFORE UPDATE ON pins FOR EACH ROW EXECUTE FUNCTION on_pin();
CREATE TABLE births (month int, year int, born date GENERATED ALWAYS AS (make_date(year, month, 1)) STORED);
INSERT INTO births VALUES (1, 1987); CREATE VIEW months AS SELECT month FROM births;
CREATE TABLE long (note text, pin text, CHECK (note = '' OR (pin || note)::int > 0));
INSERT INTO long VALUES ('', 'CANARY'); CREATE VIEW notes AS SELECT note FROM long;
"""
TABLES = ("names", "computed", "numbers", "teams", "pets", "visits", "bookings", "ruled", "rooms", "stays", "pin_ids")
POLICY = "[agents.a.tables]\n" + "".join(
    f'{name} = ["select", "insert", "update", "delete"]\n' for name in (*TABLES, "months", "notes")
)


@pytest.fixture(scope="module")
def gate(module_shop, start_module_gate):
    module_shop.run(OBJECTS)
    return start_module_gate(POLICY)


@pytest.mark.parametrize(
    ("sql", "code"),
    [
        ("UPDATE names SET name = NULL WHERE id = 1", "23502"),
        ("TABLE numbers", "22P02"),
        ("UPDATE notes SET note = repeat('x', 1100000) WHERE note = ''", "22P02"),
        ("TABLE computed", "22P02"),
        ("DELETE FROM teams WHERE id = 1", "23502"),
        ("UPDATE pets SET name = 'max' WHERE name = 'rex'", "22P02"),
        ("INSERT INTO visits VALUES (1)", "23502"),
        ("INSERT INTO ruled VALUES (1)", "23502"),
        ("INSERT INTO stays VALUES (60)", "23514"),
        ("UPDATE pin_ids SET id = 2 WHERE id = 1", "P0001"),
        ("UPDATE teams SET id = 1 WHERE id = 1", "23502"),
        ("BEGIN; UPDATE teams SET id = 1 WHERE id = 1; COMMIT", "23502"),
        ("BEGIN; UPDATE teams SET id = 1 WHERE id = 1; SET CONSTRAINTS ALL IMMEDIATE", "23502"),
    ],
)
def test_the_error_keeps_its_code_and_loses_the_value(gate, module_shop, sql, code):
    with raw.RawClient.connect(module_shop.url) as direct, gate.raw("a") as client:
        assert leaks(direct.query(sql))
        replies = client.query(sql)
    assert (raw.sqlstates(replies), leaks(replies)) == ([code], [])


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("INSERT INTO bookings VALUES (1)", b"only 0 bookings"),
        ("UPDATE rooms SET id = 2 WHERE id = 1", b"(id)=(2)"),
        ("INSERT INTO stays VALUES (1)", b"(id)=(1)"),
        ("INSERT INTO stays VALUES (-3)", b"no stay -3"),
        ("UPDATE names SET id = 'eleven' WHERE id = 1", b"eleven"),
    ],
)
def test_an_error_about_readable_tables_is_whole(gate, sql, said):
    with gate.raw("a") as client:
        assert any(said in reply.body for reply in client.query(sql))


def test_an_error_about_the_agents_own_parameter_is_whole(gate):
    replies = gate.raw("a").exchange(raw.extended("UPDATE names SET id = $1 WHERE id = 1", b"eleven"), raw.SYNC)
    assert any(b"eleven" in reply.body for reply in replies)


def test_nor_does_a_value_that_stands_without_quotes(gate):
    (error, _) = gate.raw("a").query("UPDATE months SET month = 13 WHERE month = 1")
    assert error.fields["C"] == "22008"
    assert b"1987" not in error.body


@pytest.mark.parametrize("marker", ["'sqlgate: stored a mask in ' || '6162'", "'sqlgate: over ' || 42 || ' rows'"])
def test_data_cannot_pass_for_one_of_the_gates_own_refusals(gate, marker):
    assert raw.sqlstates(gate.raw("a").query(f"INSERT INTO rooms SELECT ({marker})::int FROM rooms")) == ["22P02"]
