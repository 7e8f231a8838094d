import random
from pathlib import Path

import numpy as np
import pytest

from lit_llm import FeedbackData, PreferenceData, UserError
from lit_llm.batch import CHOSEN, REJECTED
from lit_llm.data.partners import Mismatched, WithPartners, partners
from tests import tiny
from tests.plain import TOKENIZER

ROW = {"prompt": "Why?", "completion": "So."}
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]


def train_split(source, **settings):
    return FeedbackData(source, **settings).prepare(TOKENIZER).splits["train"]


def labels(source):
    split = train_split(source)
    return [split[index].side == CHOSEN for index in range(len(split))]


def targets(sequence):
    return TOKENIZER.decode(sequence.ids[sequence.loss_mask])


def test_labels_are_read_as_people_write_them():
    good = [True, 1, 1.0, "true", "TRUE", " Yes ", "1", "y", "Good", "desirable"]
    bad = [False, 0, 0.0, "false", "False", "NO", "0", "n", "bad", "undesirable"]

    found = labels(tiny.write("rows.jsonl", [ROW | {"label": label} for label in good + bad]))

    assert found == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize(("header", "columns"), [("Label", {}), ("kto_tag", {}), ("Liked", {"label": "liked"})])
def test_the_label_s_column_is_found_or_named_and_is_not_reported_as_unused(header, columns, capsys):
    Path("rows.csv").write_text(f"question;answer;{header}\nWhy?;So.;yes\nHow?;No.;no\n")

    assert labels({"path": "rows.csv", "columns": columns}) == [True, False]
    assert "not using" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": CHAT}, ["d<|end|>"]),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, ["d<|end|>"]),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, ["b<|end|>"]),
        ({"instruction": "a", "input": "b", "output": "c"}, ["c<|end|>"]),
        ({"source": "a", "target": "b"}, ["b<|end|>"]),
        ({"text": "abc"}, ["bc<|end|>"]),
        ({"input_ids": [64, 65, 66], "labels": [-100, -100, 66]}, ["c"]),
        ({"instruction": "a", "instances": [{"output": "b"}, {"output": "c"}]}, ["b<|end|>", "c<|end|>"]),
    ],
)
def test_any_layout_of_sft_takes_a_label_which_is_about_its_last_answer(row, expected):
    split = train_split(tiny.write("rows.jsonl", [row | {"label": False}]))

    sequences = [one for index in range(len(split)) for one in split[index].sequences]
    assert [(targets(one), one.side) for one in sequences] == [(text, REJECTED) for text in expected]


def test_with_score_assistant_it_is_about_every_answer():
    split = train_split(tiny.write("rows.jsonl", [{"messages": CHAT, "label": True}]), score="assistant")

    assert targets(split[0].sequences[0]) == "b<|end|>d<|end|>"


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({}, 'line 2: the row has no label in "label"'),
        ({"label": None}, "line 2: the row has no label"),
        ({"label": " "}, "line 2: the row has no label"),
        ({"label": "maybe"}, "line 2: \"label\" holds 'maybe', which is not a label; write true"),
        ({"label": 2}, "holds 2, which is not a label"),
        ({"label": -1}, "holds -1, which is not a label"),
        ({"label": 0.5}, "holds 0.5, which is not a label"),
        ({"label": [True]}, "which is not a label"),
    ],
)
def test_a_missing_or_unknown_label_is_refused_with_its_line_or_counted(second, message):
    path = tiny.write("rows.jsonl", [ROW | {"label": True}, ROW | second])

    with pytest.raises(UserError, match=message):
        train_split(path)
    assert labels({"path": path, "skip_bad_rows": True}) == [True]


@pytest.mark.parametrize(
    ("row", "source", "settings", "message"),
    [
        (ROW, {}, {}, 'no "label".*columns: {label: COLUMN}'),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {}, {}, 'no "label".*DPOModule'),
        (ROW | {"label": 1}, {"columns": {"label": "liked"}}, {}, 'no column "liked"'),
        (ROW | {"label": 1}, {"keep_undesirable": True}, {}, "remove keep_undesirable"),
        (ROW | {"label": 1}, {}, {"score": "all"}, "score: all would make the prompt"),
        (ROW | {"label": 1}, {}, {"score_source": True}, "score_source would make the prompt"),
    ],
)
def test_rows_and_settings_that_cannot_work_are_refused(row, source, settings, message):
    with pytest.raises(UserError, match=message):
        train_split({"path": tiny.write("rows.jsonl", [row]), **source}, **settings)


def test_preference_data_names_the_class_that_takes_labelled_rows(feedback):
    with pytest.raises(UserError, match="KTOModule and FeedbackData"):
        PreferenceData("feedback.jsonl").prepare(TOKENIZER)


def test_a_held_out_prompt_may_have_other_answers_in_training(capsys):
    good = tiny.write("good.jsonl", [ROW | {"label": True}])
    bad = tiny.write("bad.jsonl", [ROW | {"completion": "No.", "label": False}])

    FeedbackData(good, val_sources=bad).prepare(TOKENIZER)

    assert "Warning" not in capsys.readouterr().err


def test_no_row_is_its_own_partner_and_each_answer_is_used_once():
    draw = random.Random(0)
    for size in [2, 3, *(draw.randint(4, 500) for _ in range(30))]:
        found = partners(size, seed=draw.randrange(1000))

        assert sorted(found) == list(range(size))
        assert (found != np.arange(size)).all()
    assert partners(50, seed=1).tolist() == partners(50, seed=1).tolist() != partners(50, seed=2).tolist()


def test_a_mismatched_sequence_is_the_row_s_prompt_and_its_partner_s_answer_within_max_length():
    rows = [
        {"prompt": "long question", "completion": "a", "label": 1},
        {"prompt": "q", "completion": "long", "label": 0},
    ]
    prepared = FeedbackData(tiny.write("rows.jsonl", rows), max_length=20).prepare(TOKENIZER)

    mismatched = Mismatched(WithPartners(prepared.splits["train"], seed=0, max_length=20))

    (first,), (second,) = mismatched[0].sequences, mismatched[1].sequences
    assert TOKENIZER.decode(first.ids) == "<|user|>long question<|end|>\n<|assistant|>lon"
    assert TOKENIZER.decode(second.ids).startswith("<|user|>q<|end|>\n<|assistant|>a<|end|>")
    assert [targets(first), targets(second)] == ["lon", "a<|end|>"]
    assert prepared.largest("longest") == 20
