"""Parts of a data set, in a clone and on a local hub. The oracle is `datasets`, which loads all of it."""

import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from lit_llm import UserError
from tests.data.preparing import numbered, numbers, prepare
from tests.data.reading import local_hub

SHARDS = {"train-0": range(40), "train-1": range(40, 100), "test-0": range(100, 110), "extra-0": range(110, 120)}
CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: train-*}
  - {split: test, path: test-*}
  - {split: extra, path: extra-*}
---
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def clone(kind, **columns):
    Path("clone").mkdir()
    Path("clone/README.md").write_text(CARD)
    for name, shard in SHARDS.items():
        rows = numbered(shard, **columns)
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), f"clone/{name}.parquet", row_group_size=10)
        elif kind == "csv":
            pyarrow.csv.write_csv(pa.Table.from_pylist(rows), f"clone/{name}.csv")
        else:
            Path(f"clone/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "clone"


def rows_on_disk():
    return sum(len(datasets.Dataset.from_file(str(file))) for file in Path("downloads").rglob("*.arrow"))


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
def test_a_part_has_the_rows_that_datasets_gives(read, kind):
    # The types of a CSV or JSON column follow the first split, so the test split's whole numbers become floats.
    path = clone(kind, score=lambda number: number + 0.5 if number < 40 else float(number))
    expressions = ["test", "train[:1]", "train[35:45]", "train[95:]", "train[:999]", "train[-3:]", "train[10%:15%]"]

    for expression in [*expressions, "test[:2]+train[39:41]", "test+extra"]:
        expected = datasets.load_dataset(path, split=expression, cache_dir="oracle").to_list()
        assert repr(read(path, split=expression).fields) == repr(expected), expression


@pytest.mark.parametrize(
    ("kind", "split", "stored"),
    [("parquet", "train[:1]", 1), ("parquet", "train[-5:]", 5), ("parquet", "test", 10), ("jsonl", "train[:3]", 3)],
)
def test_only_the_rows_that_are_asked_for_are_stored(read, kind, split, stored):
    assert len(read(clone(kind), split=split).rows) == stored == rows_on_disk()


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_files_beyond_a_slice_are_not_read(read, kind):
    path = clone(kind)
    for name in ("train-1", "test-0", "extra-0"):
        Path(f"clone/{name}.{kind}").write_text("{damaged")

    assert read(path, split="train[:2]").fields == numbered(range(2))
    with pytest.raises(UserError, match="clone: the data set cannot be loaded"):
        read(path, split="train[:50]")


def test_a_split_that_is_left_out_is_not_prepared():
    prepared = prepare(clone("jsonl"), cache_dir="downloads")

    assert (numbers(prepared), numbers(prepared, "test")) == (list(range(100)), list(range(100, 110)))
    assert rows_on_disk() <= 111  # with the one row that gave the columns' types


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_slice_of_no_rows_is_refused(kind):
    path = clone(kind)

    for split in ("train[5:5]", "train[:0]", "train[500:600]"):
        with pytest.raises(UserError, match="clone has no rows"):
            prepare({"path": path, "split": split}, cache_dir="downloads")


@pytest.mark.parametrize("split", ["nothing[:1]", "train[:x]"])
def test_a_wrong_expression_is_refused(read, split):
    with pytest.raises(UserError, match=r"Unknown split \"nothing\"|Unrecognized instruction"):
        read(clone("parquet"), split=split)


def test_a_sample_of_parquet_files_fetches_its_rows_alone_and_splits_as_one_of_the_whole(capsys):
    path = clone("parquet")
    whole = datasets.load_dataset(path, split="train", cache_dir="oracle")
    expected = prepare({"path": whole, "sample": 12}, holdout=3)

    found = prepare({"path": path, "split": "train", "sample": 12}, holdout=3, cache_dir="downloads")

    assert rows_on_disk() == 12
    assert [numbers(found, split) for split in found.splits] == [numbers(expected, split) for split in found.splits]
    assert str(found.row_counts) == "100 rows read, 12 kept, 88 dropped (not sampled: 88)"
    [corpus] = found.corpora
    assert [corpus.status(entry).line - 1 for entry in corpus.kept] == sorted(
        numbers(found) + numbers(found, "validation")
    )
    assert "clone: fetched only the 12 sampled rows of 100" in capsys.readouterr().err


@pytest.mark.parametrize("selection", [{"sample": 500}, {"sample": 50, "exclude_if": "odd"}])
def test_a_sample_that_needs_every_row_gets_the_whole_split(selection):
    source = {"path": clone("parquet", odd=lambda number: number % 2), "split": "train"} | selection

    assert numbers(prepare(source, cache_dir="downloads")) == list(range(0, 100, 1 + ("exclude_if" in selection)))


@pytest.mark.parametrize(
    ("kind", "selection", "fetched"),
    [
        ("parquet", {"split": "train[:2]"}, {"train-0"}),
        ("parquet", {"split": "train", "sample": 3}, {"train-0", "train-1"}),
        ("parquet", {"split": "test"}, {"test-0"}),
        ("jsonl", {"split": "train[:2]"}, {"train-0"}),
    ],
    ids=["slice", "sample", "other split", "json lines"],
)
def test_the_hub_is_asked_for_the_part_s_files_once_and_not_at_all_offline(
    kind, selection, fetched, monkeypatch, capsys
):
    expected = numbers(prepare({"path": clone(kind)} | selection, cache_dir="oracle"))
    source = {"path": local_hub.NAME, "token": local_hub.TOKEN} | selection

    with local_hub.serving(Path("clone"), monkeypatch) as downloads:
        assert numbers(prepare(source, cache_dir="downloads")) == expected
        assert {Path(name).stem for name in downloads} - {"README"} == fetched
        downloads.clear()
        assert numbers(prepare(source, cache_dir="downloads", max_length=99)) == expected
        assert set(downloads) <= {"README.md"}

    assert numbers(prepare(source, cache_dir="downloads", max_length=98)) == expected
    assert "what was fetched earlier is used" in capsys.readouterr().err
    with pytest.raises(UserError, match="did not load from the hub"):
        prepare(source | {"split": "extra[:3]"}, cache_dir="downloads")


def test_a_part_is_fetched_again_when_its_files_change(read):
    path = clone("jsonl")
    read(path, split="train[:1]")

    Path("clone/train-0.jsonl").write_text(json.dumps(numbered([7])[0]))

    assert read(path, split="train[:1]").fields == numbered([7])
