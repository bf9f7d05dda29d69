"""The gate's grammar is newer than some servers, to which its keywords are the names of functions."""

import pytest
from support.gate_judging import judge_of, rule_against, sent

from sqlgate.sql import versions

CALLS = [
    (17, "json_value", "'{}', '$.a'"),
    (17, "json_value", "'1', '2', '3'"),
    (17, "json_query", "'{}', '$.a'"),
    (17, "json_exists", "'{}', '$.a'"),
    (17, "json_scalar", "'1'"),
    (17, "json_serialize", "'1'"),
    (17, "json", "'1'::text"),
    (17, "merge_action", ""),
    (16, "json_array", "'1', '2', '3', '4'"),
    (16, "json_arrayagg", "'1'"),
    (16, "json_object", ""),
    (16, "json_object", "'1'::text"),
]


@pytest.mark.parametrize(("since", "name", "arguments"), CALLS)
def test_a_keyword_that_the_server_lacks_is_a_call(shop, pg_version, since, name, arguments):
    if pg_version >= since:
        pytest.skip("the server has this keyword")
    types = ", ".join("text" for argument in arguments.split(",") if argument)
    shop.run(f"CREATE FUNCTION {name}({types}) RETURNS text LANGUAGE sql RETURN 'mine'")
    sql = f"SELECT {name.upper()} /* c */ ({arguments})"
    allowed = judge_of(shop, f'functions = ["{name}"]')
    assert shop.value(sent(allowed, sql)) == "mine"
    judge = judge_of(shop, "")
    # A name that a built-in shares is sent to the built-in.
    assert rule_against(judge, sql) == "function" or '"pg_catalog".' in sent(judge, sql)


def test_newer_syntax_works_where_the_server_has_it(shop, pg_version):
    judge, sql = judge_of(shop, ""), """SELECT json_value('{"a": 1}', '$.a')"""
    assert shop.rows(sent(judge, "SELECT json_object('{a,b}'), json('1')")) == [({"a": "b"}, 1)]
    if pg_version >= 17:
        assert shop.value(sent(judge, sql)) == "1"
    else:
        assert rule_against(judge, sql) == "function.unknown"


@pytest.mark.parametrize(("version", "node", "letter"), [(150_000, "ColumnRef", "v"), (170_000, "FuncCall", "\v")])
def test_words_and_escapes_are_read_by_version(version, node, letter):
    (statement,) = versions.parse(rb"SELECT E'\v\\v', system_user", version)
    string, word = (item["ResTarget"]["val"] for item in statement["stmt"]["SelectStmt"]["targetList"])
    assert string["A_Const"]["sval"]["sval"] == letter + r"\v"
    assert "system_user" in str(word[node])
    assert word[node]["location"] == 17
