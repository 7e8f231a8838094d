import pytest

from lit_llm.data.formats import choose_format, has_column, is_true
from lit_llm.errors import RowError


def answer(value):
    row = {"prompt": "Q", "completion": value}
    return choose_format([row], {}, pairs=False).parse(row).messages[-1]["content"]


@pytest.mark.parametrize("text", ["007", "NA", "None", "null", "  padded \n", "été 😀", "[1, 2]", "[]", "{broken"])
def test_text_is_never_altered(text):
    assert answer(text) == text


@pytest.mark.parametrize("text", ['{"city": "Oslo"}', '[{"role": "cook", "pay": 3}]', '{"role": "cook", "text": "x"}'])
def test_an_answer_that_is_json_stays_text(text):
    assert answer(text) == text


@pytest.mark.parametrize(
    ("value", "text"), [(7, "7"), (0, "0"), (2.5, "2.5"), (False, "false"), (None, ""), (float("nan"), ""), ([], "")]
)
def test_other_values_become_text(value, text):
    assert answer(value) == text


def test_a_lone_surrogate_is_refused():
    with pytest.raises(RowError, match=r'"completion" holds a lone surrogate, \\ud83d, at character 4'):
        answer("Hi \ud83d")


@pytest.mark.parametrize("value", [True, 1, 1.0, "1", "TRUE", " Yes "])
def test_true_values_exclude_a_row(value):
    assert is_true({" Is Spam": value}, "is_spam", "exclude_if")


@pytest.mark.parametrize("row", [{}, *({"spam": value} for value in [False, 0, "0", "False", "NO", "", " ", None])])
def test_false_and_missing_values_keep_a_row(row):
    assert not is_true(row, "spam", "exclude_if")


@pytest.mark.parametrize("value", ["maybe", 2, -1, ["yes"]])
def test_other_values_of_exclude_if_are_refused(value):
    with pytest.raises(RowError, match="exclude_if needs true"):
        is_true({"spam": value}, "spam", "exclude_if")


def test_a_column_is_found_in_any_case_even_when_null():
    assert has_column({" Is Spam": None}, "is_spam")
    assert not has_column({"spam": 1}, "is_spam")
