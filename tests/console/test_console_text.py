"""What a person is shown of a text: all that is language, nothing that hides, and the statement itself."""

import pytest

from sqlgate.console.rendering import templates
from sqlgate.sql.abridging import abridged
from sqlgate.text import visible

SQL = "DELETE FROM t WHERE id = 5"
SCOTLAND = "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"


@pytest.mark.parametrize(
    "text",
    ["日本\u3000語", "می\u200cبینم", "👩\u200d❤\ufe0f\u200d👨", "\U0001fae8", SCOTLAND, "क्\u200dष", "1\u00a0kg"],
)
def test_language_stays_as_it_is(text):
    assert visible(text) == text


@pytest.mark.parametrize(
    "text", ["a\u202eb", "DEL\u200dETE", "a\u200bb", "\x1b[2J", "a\u200fb", "👩\U000e0067", "语\u200d\u200d", "a\u2028"]
)
def test_what_hides_or_reorders_is_spelt_out(text):
    assert "\\" in visible(text)


def test_line_ends_and_the_order_of_right_to_left_values():
    render = templates.from_string("{{ text|in_order }}").render
    assert render(text="a\r\nb -- c\rd<") == "a\nb -- c\\rd&lt;"
    assert render(text="(سلام دنیا, دو)") == "(<bdi>سلام دنیا</bdi>, <bdi>دو</bdi>)"


@pytest.mark.parametrize(
    "padding",
    [
        "/*" + "é" * 9000 + "*/",
        "/* /*" + "x" * 9000 + "*/ */",
        "-- x\n" * 3000,
        " " * 9000,
        "\r\n" * 900,
        "SELECT '" + "x" * 9000 + "';",
        "SELECT $$" + "x" * 9000 + "$$;",
    ],
    ids=range(7),
)
def test_padding_cannot_push_a_statement_out_of_sight(padding):
    shown = abridged(f"{padding}{SQL};{padding}", 2000)
    assert SQL in shown and len(shown) < 500 and shown.count("\n") < 5


def test_a_long_statement_keeps_its_ends_and_a_short_one_everything():
    shown = abridged(f"UPDATE t SET a = 1 WHERE b IN ({'1, ' * 9000}1) OR true", 2000)
    assert shown.startswith("UPDATE t") and shown.endswith("OR true") and "more characters" in shown
    assert abridged(whole := f"/* why */ {SQL} AND a = '{'x' * 900}'", 2000) == whole
    assert abridged("'" + "x" * 9000, 2000).startswith("'xxx")
