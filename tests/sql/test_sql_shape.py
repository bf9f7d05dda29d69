"""Statements of one sound shape share a verdict, so they must differ only in constants and comments."""

import contextlib
from collections import defaultdict
from itertools import product

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pglast.parser import ParseError

from sqlgate.sql import grammar
from sqlgate.sql.rewrite import Edit, Rewrite, Span
from sqlgate.sql.shape import COMMENT_TOKENS, VARYING, is_sound, normalized, shape_of

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
PIECES = ["'", '"', "\\", "$", "/*", "*/", "--", "\n", " ", "e", "U&", "1", ".", "é", "x", "*", "-"]
noise = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
constants = st.one_of(noise.map(lambda text: "'" + text.replace("'", "''") + "'"), st.sampled_from(["0", "42", "1.5"]))
FIXED = ["a", "e", "é", " ", "\n", ",", "+", "-", "/", "*", ".", "&", "(", '"b"', "$1", "U&", "$$", "'", '"']
# Each slot gives two texts that should leave the same mark in a shape.
slots = st.one_of(
    st.sampled_from(FIXED).map(lambda text: (text, text)),
    st.tuples(constants, constants),
    st.tuples(*[noise.map(lambda text: f"/*{text}*/")] * 2),
    st.tuples(*[noise.map(lambda text: f"--{text}\n")] * 2),
)


def structure(sql):
    """The tokens that are neither comments nor constants. Adjacent strings may scan as one."""
    return [
        sql[start:end]
        for start, end, name in grammar.tokens(sql)
        if name not in {*COMMENT_TOKENS, "SCONST", "ICONST", "FCONST"}
    ]


@seeded
@given(st.lists(slots, min_size=1, max_size=6))
def test_one_sound_shape_has_one_structure(pairs):
    one, other = ("".join(side).encode() for side in zip(*pairs, strict=True))
    if shape_of(one) == shape_of(other) and is_sound(shape_of(one)):
        with contextlib.suppress(ParseError):  # the server refuses what does not scan
            assert structure(one) == structure(other)


def test_one_sound_shape_has_one_structure_for_every_short_text():
    found = defaultdict(set)
    for pieces in product(PIECES, repeat=4):
        sql = "".join(pieces).encode()
        if is_sound(shape := shape_of(sql)):
            with contextlib.suppress(ParseError):
                found[shape].add(tuple(structure(sql)))
    assert len(found) > 1000
    assert {shape: structures for shape, structures in found.items() if len(structures) > 1} == {}


@pytest.mark.parametrize(
    "sql",
    [
        r"SELECT E'\', 1 --'",
        "SELECT $a$ ' $a$, ''",
        "SELECT 1 /* /* */ */",
        'SELECT "it\'s", "it\'s"',
        'TABLE "table 1"',
        "TABLE U&\"s!0065crets\" UESCAPE '?'",
        "TABLE u&\"s!0065crets\" /* */ uescape '?'",
    ],
)
def test_a_shape_that_could_hide_structure_is_not_sound(sql):
    assert not is_sound(shape_of(sql.encode()))


def test_everyday_statements_share_a_sound_shape():
    one = shape_of(b"""SELECT "a", t1.b FROM t1 WHERE c = 'it''s' AND d > 1.5 AND e = $1 /* trace 1 */""")
    assert one == shape_of(b"""SELECT "a", t1.b FROM t1 WHERE c = '--' AND d > 20 AND e = $1 /* 'x */""")
    assert is_sound(one)


@seeded
@given(
    st.lists(
        st.sampled_from(
            [
                "'7x7'",
                "E'\\'7x7'",
                "$q$7x7$q$",
                "U&'7x7'",
                "777",
                "7.7e7",
                "0x77",
                "1 /* 7x7 */",
                "1 -- 7x7\n",
                '"it\'s"',
                "é",
            ]
        ),
        min_size=1,
        max_size=5,
    )
)
def test_normalized_text_holds_no_values(items):
    text = normalized(f"SELECT {', '.join(items)} FROM t".encode())
    assert "7" not in text
    assert text.startswith("SELECT ")
    assert text.endswith(" FROM t")


def statement(values):
    """Its text, and edits that qualify each call and repeat its argument."""
    sql, edits = b"SELECT 100 % 7", []
    for value in values:
        start = len(sql) + 2
        sql += f", f({value})".encode()
        edits += [
            Edit(start, start, ['"%s é".']),
            Edit(len(sql) - 1, len(sql), [", ", Span(start + 2, len(sql))]),
        ]
    return sql, edits


@seeded
@given(st.lists(st.tuples(constants, constants), min_size=1, max_size=4), st.booleans())
def test_a_rewrite_repeats_on_any_statement_of_the_shape(pairs, for_shape):
    first, second = zip(*pairs, strict=True)
    values = second if for_shape else first
    sql = statement(values)[0]
    assume(shape_of(sql) == shape_of(statement(first)[0]))
    rewrite = Rewrite(*statement(first), for_shape=for_shape)
    sent = rewrite.apply(sql)
    assert sent.decode() == "SELECT 100 % 7" + "".join(f', "%s é".f({value}, {value})' for value in values)
    for cut in VARYING.finditer(sent):
        at = rewrite.original_position(sql, cut.start())
        assert sql[at : at + len(cut[0])] == cut[0]
    assert rewrite.original_position(sql, len(sent)) == len(sql)


def test_edits_that_overlap_are_an_error():
    with pytest.raises(ValueError, match="overlap"):
        Rewrite(b"SELECT a", [Edit(0, 4, []), Edit(3, 5, [])], for_shape=False)
