"""Which rows train, validate and test, and what is said of the others."""

import json
from pathlib import Path

import pytest
import xxhash

from lit_llm import SFTData, UserError
from tests import tiny
from tests.data.preparing import numbered, numbers, prepare, texts, written
from tests.plain import TOKENIZER

SPLITS = ("train", "validation", "test")


def by_split(prepared):
    return [numbers(prepared, split) for split in SPLITS]


@pytest.mark.parametrize(
    ("holdout", "test_holdout", "sizes"),
    [(0, 0, [40, 0, 0]), (0.1, 0.25, [26, 4, 10]), (3, 1, [36, 3, 1]), (0.001, 0, [39, 1, 0])],
)
def test_holdouts_part_the_rows_by_share_or_count(holdout, test_holdout, sizes):
    parts = by_split(prepare(written("rows.jsonl", range(40)), holdout=holdout, test_holdout=test_holdout))

    assert [len(part) for part in parts] == sizes
    assert sorted(number for part in parts for number in part) == list(range(40))
    assert all(part == sorted(part) for part in parts)


def test_the_holdout_follows_the_seed_and_not_the_other_settings(monkeypatch):
    path = written("rows.jsonl", range(40))
    held = numbers(prepare(path, holdout=8), "validation")

    assert numbers(prepare(path, holdout=8, test_holdout=5, max_length=99, shuffle=False), "validation") == held
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    assert numbers(prepare(path, holdout=8), "validation") != held


def test_the_splits_and_the_order_are_those_of_the_first_release():
    path = written("rows.jsonl", range(30), completion=lambda number: "a" if number % 7 else "")
    data = SFTData({"path": path, "sample": 20}, holdout=3, test_holdout=2, global_batch_size=5)

    assert by_split(data.prepare(TOKENIZER)) == [[1, 3, 4, 5, 8, 9, 12, 18, 23, 24, 26, 27], [16, 17, 19], [2, 29]]
    assert [step.tolist() for step in data.make_plan().epoch(1)] == [[2, 4, 5, 7, 6], [0, 8, 1, 3, 10], [11, 9]]


def test_dropping_a_row_moves_no_other_into_training():
    held = numbers(prepare(written("rows.jsonl", range(40)), holdout=8), "validation")
    path = written("rows.jsonl", range(40), completion=lambda number: "" if number == held[0] else "a")

    after = numbers(prepare(path, holdout=8), "validation")

    assert len(after) == 8 and set(held[1:]) < set(after)


BY_HASH = {"holdout": 0.2, "test_holdout": 0.1, "holdout_by": "hash"}


def test_by_hash_no_row_moves_when_rows_are_added_or_reordered(monkeypatch):
    before = by_split(prepare(written("rows.jsonl", range(200)), **BY_HASH))
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    lines = [f"{number},a{number},q{number}" for number in reversed(range(1000))]
    Path("rows.csv").write_text("\n".join(["id,Answer,Text", *lines]))
    source = {"path": "rows.csv", "columns": {"prompt": "Ticket: {Text}"}}

    after = by_split(prepare(source, system_prompt="Be brief.", **BY_HASH))

    assert [sorted(number for number in part if number < 200) for part in after] == before
    assert [len(part) for part in after] == pytest.approx([700, 200, 100], abs=30)


def test_by_hash_the_split_is_the_same_in_every_release():
    path = written("rows.jsonl", range(60))
    places = [xxhash.xxh3_64_intdigest(f"a{number}\0q{number}".encode()) / 2**64 for number in range(60)]

    _, validation, test = by_split(prepare(path, **BY_HASH))

    assert validation == [number for number in range(60) if places[number] < 0.2]
    assert test == [number for number in range(60) if places[number] > 0.9]


def test_by_hash_equal_rows_and_the_windows_of_a_document_stay_on_one_side():
    path = tiny.write("texts.jsonl", [{"text": letter * 40} for letter in "abcdefghijkl" * 2])

    prepared = prepare(path, holdout=0.5, holdout_by="hash", max_length=16)

    trained, held = ({text[0] for text in texts(prepared, split)} for split in SPLITS[:2])
    assert len(trained) + len(held) == 12 and trained.isdisjoint(held)


def test_each_source_gives_to_the_holdout_by_its_size_and_not_its_weight():
    sources = [written("large.jsonl", range(30)), {"path": written("small.jsonl", range(100, 110)), "weight": 9}]

    held = numbers(prepare(sources, holdout=0.2), "validation")

    assert [number >= 100 for number in held] == [False] * 6 + [True] * 2


def test_the_windows_of_a_document_stay_on_one_side():
    path = tiny.write("texts.jsonl", [{"text": letter * 40} for letter in "abcde"])

    prepared = prepare(path, holdout=2, max_length=16)

    trained, held = ([text[0] for text in texts(prepared, split)] for split in SPLITS[:2])
    assert (len(trained), len(held)) == (9, 6) and set(trained).isdisjoint(held)
    assert str(prepared.row_counts) == "5 rows read, 5 kept"


def test_rows_are_excluded_then_sampled_then_held_out():
    source = {"path": written("rows.jsonl", range(60), odd=lambda number: number % 2), "exclude_if": "odd"}

    prepared = prepare(source | {"sample": 20}, holdout=0.25, test_holdout=2)

    parts = by_split(prepared)
    assert [len(part) for part in parts] == [13, 5, 2]
    assert {number % 2 for part in parts for number in part} == {0}
    assert prepared.row_counts.dropped == {"excluded": 30, "not sampled": 10}


def test_include_if_keeps_the_rows_that_exclude_if_would_leave_out(capsys):
    path = written("rows.jsonl", range(12), odd=lambda number: "yes" if number % 2 else "", big=lambda one: one > 8)

    assert numbers(prepare({"path": path, "include_if": "Odd", "exclude_if": "big"})) == [1, 3, 5, 7]
    assert "format prompt_completion; 12 rows read, 4 kept, 8 dropped (excluded: 8)" in capsys.readouterr().err
    assert {number % 2 for number in numbers(prepare({"path": path, "include_if": "odd", "sample": 5}))} == {1}


def test_include_if_does_not_hide_a_broken_row():
    Path("rows.csv").write_text("prompt,completion,ok\nq,a,yes\nq,a\n")

    with pytest.raises(UserError, match="line 3: the row has only 2 of 3 cells"):
        prepare({"path": "rows.csv", "include_if": "ok"})


CARD = """---
configs: [{config_name: default, data_files: "*.jsonl"}]
dataset_info: {splits: [{name: train, num_examples: 3}]}
---
"""


@pytest.mark.parametrize("card", ["", CARD], ids=["folder", "clone"])
def test_data_files_choose_among_the_files_of_a_folder_or_a_hub_clone(card, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    Path("set").mkdir()
    Path("set/README.md").write_text(card)
    for number, name in enumerate(["a1", "a2", "test"]):
        written(f"set/{name}.jsonl", [number])

    def read(data_files, **source):
        return by_split(prepare({"path": "set", "data_files": data_files, **source}, cache_dir="downloads"))

    assert read("a*.jsonl") == [[0, 1], [], []]
    assert read(["test.jsonl", "a1.jsonl"]) == [[2, 0], [], []]
    assert read({"train": "a2.jsonl", "validation": ["test.jsonl"]}) == [[1], [2], []]
    assert read({"train": "a2.jsonl", "extra": "a1.jsonl"}, split="extra") == [[0], [], []]
    with pytest.raises(UserError, match=r"(?s)set: .*b\.jsonl"):
        read("b.jsonl")


def test_a_sample_follows_its_own_seed_or_else_the_runs(monkeypatch):
    source = {"path": written("rows.jsonl", range(60)), "sample": 10}
    first = numbers(prepare(source))
    pinned = numbers(prepare(source | {"seed": 7}))

    monkeypatch.setenv("PL_GLOBAL_SEED", "1")

    assert numbers(prepare(source | {"seed": 7})) == pinned
    assert numbers(prepare(source)) not in (first, pinned, list(range(10)))


def test_a_sample_of_more_rows_than_there_are_takes_all_and_says_so(capsys):
    assert numbers(prepare({"path": written("rows.jsonl", range(5)), "sample": 9})) == list(range(5))
    assert "rows.jsonl: sample is 9, but there are only 5 rows to draw from" in capsys.readouterr().err


def test_a_folder_gives_its_splits_and_only_training_is_sampled():
    Path("set").mkdir()
    for name, rows in (("train", range(10)), ("dev", range(10, 15)), ("test", range(15, 19))):
        written(f"set/{name}.jsonl", rows)

    train, validation, test = by_split(prepare({"path": "set", "sample": 2}))

    assert len(train) == 2 and validation == list(range(10, 15)) and test == list(range(15, 19))
    assert by_split(prepare(None, val_sources="set")) == [[], validation, []]


def test_weights_say_how_often_a_sources_rows_occur_in_an_epoch():
    weights = {"a.jsonl": 1, "b.jsonl": 3, "c.jsonl": 0.5}
    data = SFTData([{"path": written(name, range(4)), "weight": weight} for name, weight in weights.items()])
    data.prepare(TOKENIZER)

    epoch = [index for step in data.make_plan().epoch(0) for index in step]

    assert [sum(index // 4 == source for index in epoch) for source in range(3)] == [4, 12, 2]


def test_validation_and_test_rows_that_also_train_are_counted_in_a_warning(capsys):
    train = written("train.jsonl", range(10))
    others = {"val_sources": written("val.jsonl", range(7, 12)), "test_sources": written("test.jsonl", range(9, 13))}

    prepare(train, holdout=2)
    assert "Warning" not in capsys.readouterr().err
    prepare(train, **others)
    said = capsys.readouterr().err
    assert "Warning: 3 of 5 validation rows also occur in training" in said
    assert "Warning: 1 of 4 test rows also occur in training" in said


def test_a_held_out_prompt_with_another_answer_in_training_is_named_in_a_warning(capsys):
    train = written("train.jsonl", range(10))
    other = written("val.jsonl", range(6, 12), completion=lambda number: "a6" if number == 6 else "other")

    prepare(train, val_sources=other)

    said = capsys.readouterr().err
    assert "Warning: 1 of 6 validation rows also occur in training" in said
    assert "Warning: 3 of 6 validation rows have a prompt that occurs in training with another answer" in said
    assert "(such as val.jsonl, line 2 and train.jsonl, line 8)" in said


@pytest.mark.parametrize("score", ["assistant", "all"])
def test_chats_that_merely_begin_alike_and_documents_share_no_prompt(score, capsys):
    def sources(word):
        chats = tiny.write(f"{word}.jsonl", [{"instruction": word, "output": word, "history": [["Hi", "Hello"]]}] * 2)
        return [chats, tiny.write(f"{word}-text.jsonl", [{"text": f"A {word}"}])]

    prepare(sources("one"), val_sources=sources("two"), score=score)

    assert "Warning" not in capsys.readouterr().err


def test_a_duplicate_that_is_held_out_is_an_overlap_too(capsys):
    prepare(written("rows.jsonl", [1] * 6), holdout=2)

    assert "2 of 2 validation rows also occur in training" in capsys.readouterr().err


def test_documents_that_merely_end_alike_are_no_overlap(capsys):
    first, second = ({"text": letter * 15 + "."} for letter in "ab")

    prepare(tiny.write("a.jsonl", [first]), val_sources=tiny.write("b.jsonl", [second, first]), max_length=16)

    assert "1 of 2 validation rows also occur in training" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overflow", "row_counts", "statuses"),
    [
        (
            "truncate",
            "6 rows read, 2 kept (1 truncated), 4 dropped",
            {2: None, 3: "nothing to score within max_length", 5: "no answer", 6: "bad row", 7: "excluded"},
        ),
        (
            "drop",
            "6 rows read, 1 kept, 5 dropped",
            {2: "too long", 3: "too long", 5: "no answer", 6: "bad row", 7: "excluded"},
        ),
    ],
)
def test_every_row_is_kept_or_listed_with_its_line_and_reason(overflow, row_counts, statuses, capsys):
    (row,) = numbered([0])
    changes = [{}, {"completion": "a" * 50}, {"prompt": "q" * 50}, {"completion": None}, {"skip": True}]
    lines = [json.dumps(row | change) for change in changes]
    Path("rows.jsonl").write_text("\n".join([*lines[:3], "", lines[3], "{broken", lines[4]]))
    source = {"path": "rows.jsonl", "exclude_if": "skip", "skip_bad_rows": True}

    prepare(source, max_length=20, overflow=overflow).write_dropped_rows(Path("lost.jsonl"))

    assert f"Warning: rows.jsonl: format prompt_completion; {row_counts}" in capsys.readouterr().err
    lost = [json.loads(line) for line in Path("lost.jsonl").read_text().splitlines()]
    assert {one["line"]: one["dropped"] for one in lost} == statuses
    assert [one["row"] for one in lost] == [1, 2, 3, 4, 5]
    assert all(one["truncated"] == (one["dropped"] is None) for one in lost)


@pytest.mark.parametrize(
    ("source", "settings", "cause"),
    [
        ({}, {"holdout": 5}, "holdout: 5 would leave none of 5 rows"),
        ({}, {"holdout": 0.6, "test_holdout": 0.4}, "test_holdout: 0.4 would leave none"),
        ({}, {"holdout": 1.5}, "a share below 1 or a whole number"),
        ({}, {"val_sources": {"path": "rows.jsonl", "weight": 2}}, "weight cannot apply"),
        ({"exclude_if": "spam"}, {}, 'the column "spam", which no row has'),
        ({"include_if": "good"}, {}, 'include_if names the column "good", which no row has'),
        ({"include_if": "prompt"}, {}, "line 1: .* include_if needs true, 1 or yes"),
        ({"data_files": "a.jsonl"}, {}, "`data_files` does not apply to local .jsonl files"),
        ({"data_files": []}, {}, "data_files must be a file's name or a glob"),
        ({"path": "json", "data_files": "rows.jsonl"}, {}, "give the file as `path`"),
        ({}, {"holdout_by": "hash"}, "holdout_by needs data.holdout"),
        ({}, {"holdout_by": "hash", "holdout": 2}, "give a share such as 0.1"),
        ({}, {"holdout_by": "hash", "holdout": 1e-6}, "takes none of 5 rows"),
        ({}, {"holdout_by": "hash", "holdout": 0.6, "test_holdout": 0.5}, "leaves none of 5 rows"),
        ({"sample": 0}, {}, "at least 1"),
        ({"sample": 0.5}, {}, "sample must be a whole number"),
        ({"sample": True}, {}, "sample must be a whole number"),
        ({"seed": 1}, {}, "seed is for its sample"),
        ({"weight": 0}, {}, "weight must be above 0"),
        ({"columns": {"prompt": ["a", "b"]}}, {}, "columns must be a mapping of names to names"),
        ({"wieght": 2}, {}, 'no key "wieght"; did you mean weight'),
    ],
)
def test_a_selection_that_cannot_be_made_is_refused(source, settings, cause):
    with pytest.raises(UserError, match=cause):
        prepare({"path": written("rows.jsonl", range(5))} | source, **settings)


def test_a_list_may_be_text_of_any_length_and_a_glob_may_look_like_one():
    long = "[" + ", ".join([written("a.jsonl", [1])] * 40) + "]"

    assert numbers(prepare(long)) == [1] * 40
    assert numbers(prepare("[a-c].json[l]")) == [1]
