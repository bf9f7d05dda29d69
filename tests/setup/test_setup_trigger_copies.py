"""What triggers and rules copy from a hidden column is hidden too, and nothing else is. Running them shows which do."""

import re

import pytest
from click.testing import CliRunner

from sqlgate.cli.main import main

SALARY = "98765"
BODIES = {
    "joined": "INSERT INTO joined (note) VALUES (old.salary || ' -> ' || new.salary)",
    "whole": "IF tg_op = 'UPDATE' THEN INSERT INTO public.whole VALUES (to_jsonb(NEW)); END IF",
    "starred": "INSERT INTO starred SELECT x::text FROM (SELECT new.*) x",
    "carried": "v := new.salary; INSERT INTO carried VALUES (v)",
    "looked_up": "SELECT e.salary INTO v FROM pay e WHERE e.id = new.id; INSERT INTO looked_up VALUES (v)",
    "looped": "FOR r IN SELECT * FROM pay LOOP INSERT INTO looped VALUES (r::text); END LOOP",
    "passed": "PERFORM keep(new.salary::text)",
    "returned": "INSERT INTO returned VALUES (highest())",
    "pay_built": "EXECUTE format('INSERT INTO %I VALUES ($1)', tg_table_name || '_built') USING new::text",
    "argued": "EXECUTE 'INSERT INTO ' || tg_argv[0] || ' VALUES ($1)' USING new.salary",
    "updated": "UPDATE updated SET note = new.salary, n = n + 1",
    "counted": "UPDATE counted SET n = n * 2 + 1, note = (SELECT count(*) FROM pay) WHERE n <> new.salary",
    "tested": "IF new.salary > 0 AND new IS DISTINCT FROM old THEN INSERT INTO tested VALUES ('new salary'); END IF",
    "keyed": "INSERT INTO keyed (note, n) VALUES (new.team, new.id)",
}
OTHERS = ("ruled", "transition", "onward")
SCHEMA = (
    "CREATE TABLE pay (id int, salary int, team text, label text, updated_at timestamptz);"
    + "".join(f"CREATE TABLE {name} (note text, n int);" for name in (*BODIES, *OTHERS))
    + f"""INSERT INTO pay VALUES (1, {SALARY}, 'a');
    INSERT INTO updated VALUES ('', 0); INSERT INTO counted VALUES ('', 0);
    CREATE VIEW notes AS SELECT note FROM joined;
    CREATE FUNCTION keep(x text) RETURNS void LANGUAGE sql BEGIN ATOMIC INSERT INTO passed VALUES (x); END;
    CREATE FUNCTION highest() RETURNS int LANGUAGE sql AS 'SELECT max(salary) FROM pay';
    CREATE RULE copying AS ON UPDATE TO pay DO ALSO INSERT INTO ruled VALUES (old.salary);"""
    + "".join(
        f"""CREATE FUNCTION f_{name}() RETURNS trigger LANGUAGE plpgsql AS $$
        DECLARE v text; r record; BEGIN {body}; RETURN coalesce(new, old); END $$;
        CREATE TRIGGER {name} {event} EXECUTE FUNCTION f_{name}('{name}');"""
        for name, body, event in (
            *((name, body, "AFTER UPDATE ON pay FOR EACH ROW") for name, body in BODIES.items()),
            ("own", "new.updated_at = now(); new.label := new.salary", "BEFORE UPDATE ON pay FOR EACH ROW"),
            ("onward", "INSERT INTO onward VALUES (new.note)", "AFTER INSERT ON joined FOR EACH ROW"),
            (
                "rows",
                "INSERT INTO transition SELECT t::text FROM was t",
                "AFTER UPDATE ON pay REFERENCING OLD TABLE was",
            ),
        )
    )
)


def run(config, *args):
    return CliRunner().invoke(main, [*args, "--config", config], catch_exceptions=False)


@pytest.fixture(scope="module")
def filled(module_shop):
    module_shop.run(SCHEMA)
    with module_shop.connect() as owner, owner.transaction(force_rollback=True):
        owner.execute("UPDATE pay SET team = 'b'")
        return {name for name in (*BODIES, *OTHERS) if SALARY in str(owner.execute(f"TABLE {name}").fetchall())}


def test_init_hides_them(module_shop, filled, tmp_path):
    config = tmp_path / "sqlgate.toml"
    printed = run(config, "init", "--upstream", module_shop.url).output
    left_out = set(re.findall(r"Left out public\.(\w+): .* may be filled", printed))
    assert left_out == filled - {"updated"} | {"notes"}
    assert set(re.findall(r"Masked \S+ (\S+): may be filled", printed)) == {"updated.note", "pay.label"}
    assert run(config, "policy", "check").exit_code == 0


@pytest.mark.parametrize("rule", ['masks."pay.salary" = "null"', 'columns.pay.select = ["id", "team", "label"]'])
def test_policy_check_reports_them(module_shop, filled, tmp_path, rule):
    config = tmp_path / "sqlgate.toml"
    config.write_text(f'upstream = "{module_shop.url}"\n[agents.a]\ntables."*" = "select"\n{rule}')
    result = run(config, "policy", "check")
    # What `onward` gets is reported where it is first copied.
    assert set(re.findall(r"may read public\.(\w+)", result.output)) == filled - {"onward"} | {"pay"}
    assert result.exit_code == 1
