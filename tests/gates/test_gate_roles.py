"""A role that the upstream URL or the login role's defaults gave a session stays with it."""

import psycopg
import pytest
from support.gate_judging import agent_of, judge_of, sent

from sqlgate.admission import settings
from sqlgate.errors import Refusal

SHEDDING = [
    ("SET ROLE NONE", None),
    ("SET LOCAL ROLE none", None),
    ("SET \"ROLE\" = 'none'", None),
    ("RESET ROLE", None),
    ("RESET SESSION AUTHORIZATION", None),
    ("SET SESSION AUTHORIZATION DEFAULT", None),
    ("SELECT set_config('Role', 'none', false)", None),
    ("SELECT set_config('role', $1, true)", ["none"]),
    ("SELECT set_config($1, $2, false)", ["ROLE", "none"]),
    ("SELECT set_config($1, 'none'::text, false)", ["role"]),
]


@pytest.fixture(scope="module")
def judge(module_shop):
    return judge_of(module_shop, "")


@pytest.mark.parametrize(("sql", "parameters"), SHEDDING)
@pytest.mark.parametrize(("options", "role"), [("-c role=shop", "shop"), ("", "postgres")])
def test_the_session_keeps_its_role(module_shop, judge, options, role, sql, parameters):
    text = sent(judge, sql)
    judge.check_parameters(judge.admit(sql.encode()), [value.encode() for value in parameters or ()], b"\0\0")
    with module_shop.connect(admin=True, options=options, autocommit=False) as connection:
        tag = psycopg.RawCursor(connection).execute(text, parameters).statusmessage
        assert tag.split()[0] == sql.split()[0]
        assert connection.execute("SELECT current_user").fetchone() == (role,)


def test_discard_all_returns_to_the_role(module_shop, judge):
    with module_shop.connect(admin=True, options="-c role=shop") as connection:
        connection.execute(sent(judge, "DISCARD ALL"))
        assert connection.execute("SELECT current_user").fetchone() == ("shop",)


def test_other_settings_are_still_set_through_parameters(module_shop, judge):
    with module_shop.connect() as connection:
        cursor = psycopg.RawCursor(connection).execute(sent(judge, "SELECT set_config($1, $2, false)"), ["jit", "off"])
        assert cursor.fetchone() == ("off",)


def test_a_startup_packet_cannot_name_a_role():
    kept = settings.checked_at_startup(agent_of(""), {"role": "none", "jit": "off"})
    assert "role" not in kept and kept["jit"] == "off"
    with pytest.raises(Refusal, match="role"):
        settings.checked_at_startup(agent_of(""), {"role": "shop"})
