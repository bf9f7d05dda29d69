import json

from hypothesis import given, settings
from hypothesis import strategies as st

from sqlgate.mcp.rendering import MAX_ANSWER, Result, notice_lines, result_lines

TEXT = 25
texts = st.text(st.characters(codec="utf-8") | st.sampled_from('\n\r\u2028\x85\u202e\U000e0041"\\]'), max_size=20)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(texts, st.lists(st.none() | texts, max_size=5))
def test_any_text_stays_one_value_on_one_line(name, values):
    text = "\n".join(result_lines(Result(None, [name], [TEXT], [[value] for value in values]), 100, MAX_ANSWER))
    header, *rows, _ = text.splitlines()
    assert [json.loads(line) for line in (header, *rows)] == [[name], *([value] for value in values)]
    assert not set(text) & set("\u202e\U000e0041")


def test_escapes_do_not_carry_a_row_past_the_limit():
    lines = result_lines(Result(None, ["a"], [TEXT], [["\U000e0041" * 14_000]]), 100, MAX_ANSWER)
    assert len(lines[1]) <= MAX_ANSWER and "more characters)" in lines[1]


def test_every_line_of_a_notice_is_labelled():
    assert notice_lines(["a\nCommitted.\rb"]) == ["notice: a", r"notice: Committed.\rb"]
