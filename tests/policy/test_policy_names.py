import fnmatch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sqlgate.policy.names import NamePattern

parse = NamePattern.parse


@pytest.mark.parametrize(
    ("text", "schema", "name", "canonical"),
    [
        ("orders", "public", "orders", "public.orders"),
        (" Sales . ORDERS ", "sales", "orders", "sales.orders"),
        ('"public"."orders"', "public", "orders", "public.orders"),
        ('"Order Items"', "public", "Order Items", 'public."Order Items"'),
        ('"a.b"."c""*"', "a.b", 'c"*', '"a.b"."c""*"'),
        ("ÜBER", "public", "Über", "public.Über"),
        ("販売.注文", "販売", "注文", "販売.注文"),
        ("é" * 40, "public", "é" * 31, "public." + "é" * 31),
    ],
)
def test_names_follow_sql(text, schema, name, canonical):
    pattern = parse(text)
    assert (pattern.schema, pattern.name, str(pattern), pattern.is_glob) == (schema, name, canonical, False)
    assert pattern.matches(schema, name)
    assert not pattern.matches(schema, name + "x")
    assert not pattern.matches("other", name)


@pytest.mark.parametrize("text", ["", ".", "a.", "a.b.c", "a b", "a-b", '"a', '""', "a, b", "f(int)", "a%", "a\0"])
def test_malformed_names_are_refused(text):
    with pytest.raises(ValueError, match="is not a name"):
        parse(text)


def test_a_written_schema_is_remembered_but_not_compared():
    assert {parse("f"), parse("public.f")} == {parse("F")}
    assert (parse("f").has_schema, parse("public.f").has_schema) == (False, True)


def test_globs():
    assert parse("*").matches("public", "a.b\n")
    assert not parse("*").matches("sales", "a")
    assert parse("*.*").matches("sales", "a")
    assert parse('"Log"*').matches("public", "Log1")
    assert not parse('"a*"').matches("public", "ab")
    assert parse('"a*"') != parse("a*")


@settings(derandomize=True, max_examples=300)
@given(st.text("ab*", min_size=1, max_size=7), st.text("ab", max_size=7))
def test_globs_agree_with_fnmatch(glob, name):
    assert parse(glob).matches("public", name) == fnmatch.fnmatchcase(name, glob)


@settings(derandomize=True)
@given(st.text('aB."* é\n', min_size=1, max_size=9), st.sampled_from(["", "*"]))
def test_the_canonical_spelling_parses_back(name, star):
    pattern = parse('"' + name.replace('"', '""') + '"' + star)
    assert pattern.matches("public", name)
    assert parse(str(pattern)) == pattern
