"""From a file to what is learned: marks, labels, media, and the report of all that is not used."""

import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lit_llm import PreferenceData, UserError
from lit_llm.data.source import tag_of
from lit_llm.data.tokenize import Encoded
from tests import tiny
from tests.data.chat.reading import assistant, shown, user
from tests.data.preparing import numbered, numbers, prepare, written
from tests.plain import TOKENIZER

IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}


def of(rows, legacy_rows=False, **source):
    return prepare({"path": tiny.write("rows.jsonl", rows), **source}, legacy_rows=legacy_rows)


def masks(prepared):
    examples = prepared.splits["train"]
    return shown(TOKENIZER, Encoded(tuple(examples[index] for index in range(len(examples)))))


def learned(prepared):
    pieces = [piece.partition("»")[0] for text in masks(prepared) for piece in text.split("«")[1:]]
    return [piece.removesuffix("<|end|>") for piece in pieces]


def corrected(**first_answer):
    return {"messages": [user("Q"), assistant("Wrong", **first_answer), user("No"), assistant("Right")]}


@pytest.mark.parametrize("key", ["weight", "loss", "loss_scale", "loss_weight", "train", "trainable", "Loss Mask"])
def test_each_spelling_of_a_loss_mark_is_obeyed(key):
    rows = [corrected(**{key: value}) for value in (False, 0, 0.0, "false", True, 1.0, None)]

    assert learned(of(rows)) == ["Right"] * 4 + ["Wrong", "Right"] * 3


def test_masked_means_the_opposite():
    assert learned(of([corrected(masked=True), corrected(masked=False)])) == ["Right", "Wrong", "Right"]


def test_an_exchange_may_be_marked():
    exchanges = [{"input": "Q", "output": "Wrong", "output_with_loss": False}, {"input": "No", "output": "Right"}]

    assert learned(of([{"conversation": exchanges}])) == ["Right"]


@pytest.mark.parametrize("seed", range(5))
def test_marked_ranges_and_marked_parts_leave_just_their_text_out(seed):
    draw = random.Random(seed)
    pieces = [("".join(draw.choices("abc", k=draw.randint(1, 4))), number % 2 == seed % 2) for number in range(5)]
    text = "".join(piece for piece, _ in pieces)
    starts = [sum(len(piece) for piece, _ in pieces[:number]) for number in range(5)]
    ranges = [
        {"begin_offset": start, "end_offset": start + len(piece) - 1, "train": trains}
        for start, (piece, trains) in zip(starts, pieces, strict=True)
    ]
    parts = [{"type": "text", "text": piece, "train": trains} for piece, trains in pieces]

    for answer in (assistant(text, train_detail=ranges), assistant(parts)):
        found = learned(of([{"messages": [user("Q"), answer]}]))

        assert list(filter(None, found)) == [piece for piece, trains in pieces if trains]


@pytest.mark.parametrize(
    ("marks", "problem"),
    [
        ({"loss_scale": 2.0}, "a loss_scale of 2.0 is not supported"),
        ({"loss": False, "weight": 1}, "disagree"),
        ({"train_detail": [{"begin_offset": 3, "end_offset": 1, "train": True}]}, "in order and without overlap"),
    ],
)
def test_an_unclear_mark_is_refused_by_its_line(marks, problem):
    with pytest.raises(UserError, match=rf"rows.jsonl, line 2: .*{problem}"):
        of([corrected(), corrected(**marks)])


def test_a_mark_that_asks_to_learn_a_question_is_reported(capsys):
    of([{"messages": [{**user("Q"), "train": True}, assistant("A")]}])

    assert "which only score: all does" in capsys.readouterr().err


@pytest.mark.parametrize("column", ["label", "kto_tag"])
@pytest.mark.parametrize("spelling", [bool, lambda value: str(value).upper()])
def test_rows_labelled_false_are_dropped_and_counted(column, spelling, capsys):
    rows = numbered(range(4), **{column: lambda number: spelling(number % 2 == 1)})

    prepared = of(rows)

    said = capsys.readouterr().err
    assert (numbers(prepared), prepared.row_counts.dropped) == ([1, 3], {"labelled false": 2})
    assert "KTO" in said and "keep_undesirable: true" in said
    assert numbers(of(rows, keep_undesirable=True)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("rows", "source"),
    [
        ([{"text": "q1", "label": False}], {}),
        ([{"text": "q1", "label": False}], {"columns": {"prompt": "text", "completion": "label"}}),
        (numbered([1], label=lambda _: False), {"columns": {"completion": "label"}}),
        (numbered([1], label=lambda _: False), {"exclude_if": "label"}),
        (numbered([1], label=lambda _: 0), {}),
        (numbered([1, 2], label={1: "false", 2: "half true"}.get), {}),
    ],
    ids=["a document", "the answer", "named", "exclude_if", "a class", "one class of several"],
)
def test_a_label_that_means_something_else_marks_nothing(rows, source):
    assert of(rows, **source).row_counts.kept == len(rows)


def test_a_label_of_zero_is_not_guessed_to_be_a_mark(capsys):
    assert numbers(of(numbered(range(3), label=lambda number: number % 2))) == [0, 1, 2]
    assert '2 rows: "label" is 0 or no, and the answer is learned' in capsys.readouterr().err


def test_an_exchange_without_its_question_has_an_empty_prompt():
    exchanges = [{"human": "Q", "assistant": "A"}, {"human": None, "assistant": "B"}]

    assert of([{"conversation": exchanges}]).row_counts.dropped == {"empty prompt": 1}


def test_a_label_that_first_occurs_late_is_a_mark_too():
    assert of([*numbered(range(101)), *numbered([101], label=lambda _: False)]).row_counts.dropped == {
        "labelled false": 1
    }


@pytest.mark.parametrize("header", ["prompt,completion", "instruction,output", "source,target"])
def test_rows_with_an_empty_prompt_are_dropped_unless_a_setting_keeps_them(header, capsys):
    Path("rows.csv").write_text(f"{header}\n,a1\n ,a2\nq3,a3\nq4,\n")

    assert prepare("rows.csv").row_counts.dropped == {"empty prompt": 2, "no answer": 1}
    assert "keep_empty_prompts: true" in capsys.readouterr().err
    assert prepare({"path": "rows.csv", "keep_empty_prompts": True}).row_counts.kept == 3


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": [user("<image>Q"), assistant("A")], "images": ["a.png"]}, '"images"'),
        ({"messages": [user("Q"), assistant("A")], "audio": "a.wav"}, '"audio"'),
        ({"messages": [user("<image>Q"), assistant("A")], "image_path": "a.png"}, '"image_path"'),
        ({"messages": [{**user("Q"), "images": ["a.png"]}, assistant("A")]}, '"images"'),
        ({"messages": [user([IMAGE, "Q"]), assistant("A")]}, '"image_url"'),
        ({"messages": [user([{"fileData": {"fileUri": "a"}}, {"text": "Q"}]), assistant("A")]}, '"filedata"'),
        ({"messages": [user("See <image 1>"), assistant("A")], "image_1": "a.png"}, '"image_1"'),
        ({"messages": [user("Q"), assistant("A")], "question_audio": {"bytes": "", "path": "a"}}, '"question_audio"'),
        ({"messages": [user("Picture 1: <img>a/b.jpg</img>\nQ"), assistant("A")]}, "<img> tags"),
    ],
)
def test_a_row_that_needs_media_is_refused_by_name_unless_its_text_will_do(row, name, capsys):
    rows = [{"messages": [user("Q"), assistant("A")], "images": []}] * 101 + [row]

    with pytest.raises(UserError, match=rf"rows.jsonl, line 102: .*{name}.*text_only: true"):
        of(rows)

    assert learned(of(rows, text_only=True)) == ["A"] * 102
    assert "1 row: only the text is trained on" in capsys.readouterr().err


def test_a_question_about_html_needs_no_media():
    question = 'Is <img src="a.png"> or <video>Not supported.</video> valid?'

    assert learned(of([{"prompt": question, "completion": "A"}])) == ["A"]


def test_a_link_to_a_picture_that_the_text_does_not_need_is_just_unused(capsys):
    assert numbers(of(numbered([1], image_url=lambda _: "a.png"))) == [1]
    assert 'not using "image_url"' in capsys.readouterr().err


def test_every_key_that_is_not_used_is_reported_with_its_rows_also_from_the_cache(capsys):
    plain = {"messages": [user("Q"), assistant("A")]}
    call = {"name": "f", "arguments": {}, "latency": 3}
    question = {**user([{"type": "text", "text": "Q", "cache_control": "x"}]), "lang": "en", "text": "other"}
    late = {"messages": [question, assistant("A", tool_calls=[call], empty=[])], "context": "C"}

    for _ in range(2):
        of([plain] * 100 + [late] * 2)

        said = capsys.readouterr().err
        for key in ("context", "lang", "text", "cache_control", "latency"):
            assert any("2 rows: not using" in line and f'"{key}"' in line for line in said.splitlines()), key
        assert '"empty"' not in said


def test_keys_without_end_make_a_report_of_bounded_length(capsys):
    of([{"messages": [{**user("Q"), f"key{number}": 1}, assistant("A")]} for number in range(90)])

    said = capsys.readouterr().err
    assert said.count("not using") == 41 and "50 more keys" in said


@pytest.mark.parametrize("row", [{"prompt": "Q", "completion": 1e999}, {"messages": [user("Q"), assistant(-1e999)]}])
def test_an_infinite_answer_is_refused(row):
    assert "Infinity" in json.dumps(row)
    with pytest.raises(UserError, match=r"rows.jsonl, line 1: .*infinite number.*save it as a string"):
        of([row])


def test_a_time_beyond_pythons_range_matters_only_in_a_column_that_is_used():
    times = pa.array([0, 2**60], pa.timestamp("ms"))
    nested = pa.StructArray.from_arrays([times], ["at"])
    pq.write_table(
        pa.table({"prompt": ["q1", "q2"], "completion": ["a", "b"], "at": times, "log": nested}), "a.parquet"
    )

    assert numbers(prepare("a.parquet")) == [1, 2]
    with pytest.raises(UserError, match=r'a.parquet, row 2: "at" holds OutOfRange'):
        prepare({"path": "a.parquet", "columns": {"completion": "at"}})


def test_sources_whose_names_spell_the_same_tag_get_two():
    sources = [
        {"path": written(f"{number}.jsonl", [number]), "name": name} for number, name in enumerate(["a b", "a/b"])
    ]

    parts = prepare(None, val_sources=sources).splits["validation"].parts

    assert [tag_of(part.name) for part in parts] == ["a_b", "a_b_2"]


def message(id_, parent, text, **fields):
    role = "prompter" if text.endswith("?") else "assistant"
    return {"message_id": id_, "parent_id": parent, "role": role, "text": text, **fields}


def test_open_assistant_messages_become_chats_and_pairs_in_any_order():
    rows = [
        message("e", "d", "E"),
        *(message(f"x{number}", None, "Unanswered?") for number in range(100)),
        message("a", None, "Q?"),
        message("b", "a", "B", rank=1),
        message("c", "a", "C", rank=0),
        message("d", "b", "R?"),
        message("f", "a", "Spam", review_result=False, rank=2),
    ]

    chats = of(rows)
    pairs = PreferenceData("rows.jsonl").prepare(TOKENIZER)

    assert learned(chats) == ["E", "B", "C"]
    assert masks(chats)[0] == "<|user|>Q?<|end|>\n<|assistant|>B<|end|>\n<|user|>R?<|end|>\n<|assistant|>«E<|end|>»\n"
    assert chats.row_counts.dropped == {"prompt of other rows": 102, "deleted or spam": 1}
    assert learned(pairs) == ["C", "B"]


def test_a_row_of_several_examples_is_counted_once_and_held_out_whole(capsys):
    instances = [{"input": "i", "output": "long" * 9}, {"input": "i", "output": "long" * 9}, {"output": ""}]
    tiny.write("rows.jsonl", [{"instruction": f"q{number}", "instances": instances} for number in range(3)])

    prepared = prepare("rows.jsonl", holdout=1, max_length=20)

    assert (prepared.row_counts.kept, prepared.row_counts.truncated) == (3, 3)
    assert len(numbers(prepared, "validation")) == 2 and len(set(numbers(prepared, "validation"))) == 1
    assert "3 rows: some of the row's examples are dropped (no answer)" in capsys.readouterr().err


def test_rows_that_bring_their_own_mask_get_nothing_added():
    segments = [{"label": False, "text": "Q "}, {"label": True, "text": "A"}, {"label": False, "text": "."}]
    ids = TOKENIZER.encode("Q A.")

    assert masks(of([{"segments": segments}])) == ["Q «A»."]
    assert masks(of([{"input_ids": ids, "labels": [-100, -100, ids[2], -100]}])) == ["Q «A»."]
    with pytest.raises(UserError, match="line 1: the token id 9999 is not among the tokenizer's"):
        of([{"input_ids": [1, 9999]}])


@pytest.mark.parametrize(
    "row",
    [
        {"contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
        {"instruction": "Q", "instances": [{"input": "", "output": "A"}]},
    ],
)
def test_a_file_of_one_row_is_not_taken_for_a_wrapped_list(row):
    assert masks(of([row])) == ["<|user|>Q<|end|>\n<|assistant|>«A<|end|>»\n"]


def test_the_keys_beside_a_wrapped_list_are_reported(capsys):
    of([{"version": 2, "data": numbered([1])}])

    assert 'under "data"; not using "version"' in capsys.readouterr().err


def test_two_plain_texts_are_a_pair_with_no_template():
    tiny.write("rows.jsonl", [{"chosen": "It is wet", "rejected": "It is dry"}])

    assert masks(PreferenceData("rows.jsonl").prepare(TOKENIZER)) == ["It is« wet<|end|>»", "It is« dry<|end|>»"]


@pytest.mark.parametrize(
    ("row", "as_released", "correction"),
    [
        (corrected(loss=False), ["Wrong", "Right"], "loss marks"),
        ({"prompt": "Q", "completion": "A", "label": False}, ["A"], "labelled false"),
        ({"prompt": "", "completion": "A"}, ["A"], "empty prompt"),
        ({"prompt": "Q", "completion": 1e999}, ["inf"], "infinite number"),
        ({"prompt": "Q", "completion": "A", "images": ["a.png"]}, ["A"], "media"),
        ({"prompt": "Q", "completion": "A", "reasoning": "T"}, ["A"], "keys are used"),
        ({"messages": [user("Q"), assistant("A", thinking="T")]}, ["A"], "reasoning is kept"),
        ({"messages": [user("Q"), assistant("A")], "tools": [{"name": "f"}]}, ["A"], "loses a part"),
    ],
)
def test_legacy_rows_undoes_each_correction_and_without_it_the_correction_is_recorded(row, as_released, correction):
    sound = {"messages": corrected()["messages"][2:]} if "messages" in row else {"prompt": "Q", "completion": "Right"}

    legacy = of([row, sound], legacy_rows=True)
    now = of([row, sound], skip_bad_rows=True)

    assert learned(legacy) == [*as_released, "Right"] != learned(now)
    assert not legacy.corrections()
    assert any(correction in name and rows == 1 for name, rows in now.corrections().items())
