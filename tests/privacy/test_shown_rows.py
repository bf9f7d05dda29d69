"""Changed rows are shown under the agent's masks, to an operator and to the agent."""

import json

import pytest
from support.waiting import eventually

from sqlgate.rows import store
from sqlgate.rows.showing import ShownRow, line, shown

SCHEMA = """
CREATE TABLE people (id int PRIMARY KEY, name text, ssn text, pay int, phone char(14), note text,
    twice int GENERATED ALWAYS AS (pay * 2) STORED);
CREATE TABLE homes (person int REFERENCES people ON DELETE CASCADE, street text);
CREATE TABLE pets (person int REFERENCES people ON DELETE CASCADE, owner text, kind text, chip text);
CREATE TABLE audit (id serial PRIMARY KEY, was jsonb);
CREATE TABLE staff (id int PRIMARY KEY, desk text, secret text);
CREATE VIEW desks AS SELECT id, desk, secret AS pin FROM staff;
INSERT INTO staff VALUES (1, 'north', 'CANARY');
CREATE TABLE doomed (id int, label text);
INSERT INTO people SELECT g, 'Name ' || g, 'CANARY' || g, 770001, '555-010-123' || g, 'card 4111 1111 1111 1111'
    FROM generate_series(1, 9) g;
INSERT INTO homes VALUES (1, 'Elm Street');
INSERT INTO pets VALUES (1, 'other', 'cat', 'CANARY');
INSERT INTO doomed VALUES (1, 'last words');
CREATE FUNCTION log_it() RETURNS trigger LANGUAGE plpgsql AS
    $$BEGIN INSERT INTO audit (was) VALUES (to_jsonb(old)); RETURN NULL; END$$;
CREATE TRIGGER log_it AFTER DELETE ON people FOR EACH ROW EXECUTE FUNCTION log_it()"""
POLICY = """
[agents.bot]
tables = { people = ["select", "update", "delete"], pets = "select", doomed = ["select", "drop"] }
side_effects = { homes = "delete", pets = "delete", audit = "insert" }
masks = { "people.ssn" = "hash", "people.pay" = "null", "people.phone" = "partial"%s }
columns = { pets = { select = ["person", "owner", "kind"] }, people = { update = ["name", "ssn"] } }
row_filters = { pets = "owner = 'me'" }
scan = { redact = "card" }

[agents.viewer]
tables = { desks = ["select", "update"] }
side_effects = { staff = "update" }
masks = { "desks.pin" = "redact" }

[agents.narrow]
database_role = "shown_rows_narrow"
tables = { people = ["select", "update"] }

[agents.brief]
tables = { people = ["select", "update"] }
undo = { keep = "1s" }

[agents.off]
tables = { people = ["select", "update"] }
undo = { keep = "off" }
"""
REDACTED = "[REDACTED]"


@pytest.fixture(scope="module")
def gate(start_module_gate, module_shop):
    module_shop.run(SCHEMA)
    module_shop.run("CREATE ROLE shown_rows_narrow ROLE shop", admin=True)
    module_shop.run("GRANT SELECT (id), UPDATE (name) ON people TO shown_rows_narrow")
    return start_module_gate(POLICY % "")


def committed(gate, sql, agent="bot"):
    gate.connect(agent).execute(sql)
    (row,) = eventually(lambda: gate.ledger("--text", sql, "--outcome", "committed"))
    return row


def for_operator(gate, record, *options):
    return list(map(json.loads, gate.output("ledger", "rows", record, "--json", *options).splitlines()))


def for_agent(gate, record):
    return list(shown(store.read(gate.state_dir, *store.find(gate.state_dir, [record])), "agent"))


def test_a_cascade_and_an_audit_trigger_show_no_masked_value(gate):
    statement = committed(gate, "DELETE FROM people WHERE id = 1")
    assert statement["kept"]["complete"]
    person = {"id": "1", "name": "Name 1", "ssn": REDACTED, "pay": REDACTED, "phone": "****1231", "twice": REDACTED}
    person["note"] = "card **** **** **** ****"
    assert {row["table"]: row["before"] or row["after"] for row in for_operator(gate, statement["id"])} == {
        "public.people": person,
        "public.homes": {"person": "1", "street": "Elm Street"},
        "public.pets": {"person": "1", "owner": "other", "kind": "cat", "chip": REDACTED},
        "public.audit": {"id": "1", "was": REDACTED},
    }
    assert [row.before for row in for_agent(gate, statement["id"])] == [person]
    assert json.dumps(for_operator(gate, statement["id"], "--unmasked")).count("CANARY") == 3
    stored = (path.read_bytes() for path in gate.folder.rglob("*") if path.is_file() and path.suffix != ".new")
    assert not any(b"CANARY" in content or b"Elm Street" in content for content in stored)


def test_only_an_operator_is_told_that_a_masked_value_changed(gate):
    record = committed(gate, "UPDATE people SET ssn = 'a guess' WHERE id = 2")["id"]
    assert [row["changed"] for row in for_operator(gate, record)] == [["ssn"]]
    assert not for_agent(gate, record)


def test_masks_that_are_added_later_apply_and_those_that_are_removed_still_do(gate, monkeypatch):
    record = committed(gate, "UPDATE people SET name = 'Renamed' WHERE id = 3")["id"]
    later = gate.folder / "later.toml"
    later.write_text((POLICY % ', "people.name" = "redact"').replace('"people.ssn" = "hash", ', ""))
    monkeypatch.setattr(gate, "config", later)
    (row,) = for_operator(gate, record)
    assert [row["after"][name] for name in ("id", "name", "ssn")] == ["3", REDACTED, REDACTED]


def test_a_mask_on_a_view_covers_the_rows_that_are_written_through_it(gate):
    (row,) = for_operator(gate, committed(gate, "UPDATE desks SET desk = 'south' WHERE id = 1", "viewer")["id"])
    assert (row["table"], row["changed"], row["before"]["secret"]) == ("public.staff", ["desk"], REDACTED)


def test_an_agent_is_not_shown_what_its_database_role_may_not_read(gate):
    record = committed(gate, "UPDATE people SET name = 'Narrow' WHERE id = 7", "narrow")["id"]
    assert for_operator(gate, record) and not for_agent(gate, record)


def test_the_rows_of_a_dropped_table_are_shown(gate):
    record = committed(gate, "DROP TABLE doomed")["id"]
    assert [row["before"] for row in for_operator(gate, record)] == [{"id": "1", "label": "last words"}]


def test_each_agent_has_its_own_period_and_the_gate_deletes_on_time(gate):
    assert committed(gate, "UPDATE people SET name = 'Off' WHERE id = 4", "off")["kept"] is None
    lasting = committed(gate, "UPDATE people SET name = 'Lasting' WHERE id = 5")["id"]
    kept = committed(gate, "UPDATE people SET name = 'Brief' WHERE id = 6", "brief")["kept"]
    eventually(lambda: not (gate.state_dir / "rows" / f"gate-0.{kept['file']}.rows").exists())
    assert for_operator(gate, lasting)
    assert "The ledger verifies" in gate.output("ledger", "verify")


def test_a_line_shows_where_long_values_differ_and_which_keyless_row_it_is():
    before, after = ({"n": "1", "body": "x" * 200 + end} for end in ("old", "new"))
    tail = "x" * 20
    assert line(ShownRow("t", "update", {}, before, after, ["body"])) == (
        f'update t n=1: body ..."{tail}old" -> ..."{tail}new"'
    )
    assert line(ShownRow("t", "delete", {}, {"a": "NULL", "b": None}, None, [])) == 'delete t: a="NULL", b=NULL'
