import json
import os
import traceback
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict

from lit_llm.data.reading import ReadingLog, Row, open_source
from lit_llm.errors import UserError

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: one.jsonl}
  - {split: dev, path: two.jsonl}
- config_name: de
  data_files: two.jsonl
---
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def folder(write):
    """Writes files under `data`, each with one row whose text is its name."""

    def folder(*names):
        for name in names:
            write(f"data/{name}", json.dumps({"text": name}))

    return folder


@pytest.fixture
def hub(monkeypatch):
    """Puts a data set with these splits in the hub's place, and gives the requests for it."""

    def hub(*splits):
        def load_dataset(path, **options):
            requests.append({"path": path, **options})
            return DatasetDict({split: Dataset.from_dict({"text": [split]}) for split in splits})

        requests = []
        monkeypatch.setattr("lit_llm.data.reading.hub.load_dataset", load_dataset)
        return requests

    return hub


def texts(path, **options):
    tables = open_source({"path": path, **options}, cache_dir="downloads")
    return {split: [row.fields["text"] for row in table.rows(ReadingLog())] for split, table in tables.items()}


@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["a.jsonl", "b/c.json", "contest.jsonl", "my_test_scores.jsonl"]},
        {"train": ["train.jsonl"], "validation": ["Dev.jsonl.gz"], "test": ["test.json"]},
        {"train": ["train-00000-of-00002.json", "train-00001-of-00002.json"], "validation": ["chats_val.json"]},
        {"train": ["train/a.jsonl", "train/unit_test.jsonl"], "validation": ["valid/a.jsonl"]},
    ],
)
def test_names_in_a_folder_give_the_splits(folder, splits):
    folder(*(name for names in splits.values() for name in names))
    assert texts("data") == splits


def test_a_file_that_names_no_split_among_those_that_do_is_refused(folder):
    folder("train.jsonl", "extra.jsonl")
    with pytest.raises(UserError, match=r"name a split \(train.jsonl\) and others do not \(extra.jsonl\)"):
        texts("data")
    assert texts("data/**/*") == {"train": ["extra.jsonl", "train.jsonl"]}
    assert texts("data", split="extra") == {"train": ["extra.jsonl"]}


def test_a_folder_reports_what_it_reads_and_leaves_out(folder, read):
    folder("a.jsonl", "README.md", "make.py", ".DS_Store", ".git/b.jsonl")
    reading = read("data")
    assert reading.rows == [Row("data/a.jsonl", 1, "line", {"text": "a.jsonl"})]
    assert reading.notes == [
        "data: train is a.jsonl",
        "data: left out what does not look like data: README.md, make.py",
    ]


def test_a_guess_that_many_files_share_is_counted(write, read):
    for number in range(5):
        write(f"{number}.csv", "q;a\n1;2\n")
    assert read("*.csv").notes[2:] == [
        "2.csv: read with semicolons between the cells",
        "*.csv, 2 more of its files: read with semicolons between the cells",
    ]


def test_split_chooses_one_under_any_of_its_names(folder):
    folder("train.jsonl", "dev.jsonl")
    assert texts("data", split="val") == {"train": ["dev.jsonl"]}
    with pytest.raises(UserError, match='has no split "test"; set `split` to one of: validation, train'):
        texts("data", split="test")


def test_a_saved_dataset_dict_gives_its_splits():
    DatasetDict({split: Dataset.from_dict({"text": [split]}) for split in ("train", "valid")}).save_to_disk("saved")
    assert texts("saved") == {"train": ["train"], "validation": ["valid"]}
    assert texts("saved", split="valid") == {"train": ["valid"]}


def test_a_cloned_data_set_has_subsets_and_slices(write):
    write("clone/README.md", CARD)
    write("clone/one.jsonl", '{"text": "a"}\n{"text": "b"}\n')
    write("clone/two.jsonl", '{"text": "c"}\n')
    assert texts("clone", subset="en") == {"train": ["a", "b"], "validation": ["c"]}
    assert texts("clone", subset="en", split="train[1:]") == {"train": ["b"]}
    with pytest.raises(UserError, match="'fr' not found"):
        texts("clone", subset="fr")


def test_the_hub_gets_the_sources_options(hub):
    requests = hub("train_sft", "test_sft")
    assert texts("me/Set-2.5", subset="en", revision="v1", token="hf_x", data_files="a.csv") == {
        "train": ["train_sft"],
        "test": ["test_sft"],
    }
    assert requests == [
        {
            "path": "me/Set-2.5",
            "name": "en",
            "split": None,
            "revision": "v1",
            "token": "hf_x",
            "cache_dir": "downloads",
            "data_files": "a.csv",
        }
    ]


def test_hub_splits_that_are_left_out_are_reported_and_rivals_refused(hub, read):
    hub("train", "unsupervised")
    assert read("me/set").notes == ["me/set: left out these splits: unsupervised; set `split` to read one"]
    hub("train_sft", "train_gen")
    with pytest.raises(UserError, match="set `split` to one of: train_sft, train_gen"):
        read("me/set")


def test_the_token_is_in_no_error(monkeypatch):
    def load_dataset(path, token, **options):
        raise ConnectionError(f"401 for {token}")

    monkeypatch.setattr("lit_llm.data.reading.hub.load_dataset", load_dataset)
    source = {"path": "me/set", "token": "hf_secret"}
    with pytest.raises(UserError, match=r"401 for \*\*\*") as raised:
        open_source(source)
    assert "hf_secret" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("data/chat.jsonl", "no such file or folder; did you mean data/chats.jsonl"),
        ("other/rows.csv.gz", "no such file or folder in"),
        ("data/nested", "no such file or folder in"),
        ("imdb", "a hub data set is named as owner/name"),
        ("data/*.csv", "no file matches this pattern"),
        ("sample:nothing", "no such sample"),
        ("data/old.xls", "save it as .xlsx or CSV"),
        (["data"], "but it is a list"),
    ],
)
def test_a_path_that_gives_no_rows_is_explained_without_asking_the_hub(folder, hub, path, message):
    folder("chats.jsonl", "old.xls")
    requests = hub("train")
    with pytest.raises(UserError, match=message):
        texts(path)
    assert requests == []


@pytest.mark.parametrize(
    ("path", "option"),
    [
        *(("data/a.jsonl", option) for option in ("subset", "split", "revision", "token", "delimiter")),
        ("data/a.parquet", "encoding"),
        ("me/set", "delimiter"),
        (Dataset.from_dict({"text": ["a"]}), "revision"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(folder, path, option):
    folder("a.jsonl", "a.parquet")
    with pytest.raises(UserError, match=f"`{option}`"):
        open_source({"path": path, option: "x"})


def test_a_sample_is_a_shipped_file(write, read, monkeypatch):
    write("shipped/tiny.jsonl", '{"text": "a"}\n')
    monkeypatch.setattr("lit_llm.data.reading.sources.SAMPLES", Path("shipped"))
    assert read("sample:tiny").rows == [Row("sample:tiny", 1, "line", {"text": "a"})]


def test_a_fingerprint_follows_content_and_options_but_not_time(write):
    def fingerprint(content, time=0, **options):
        write("a.csv", content)
        os.utime("a.csv", (time, time))
        return open_source({"path": "a.csv", **options})["train"].fingerprint()

    assert fingerprint("a") == fingerprint("a", time=99)
    others = [fingerprint("b"), fingerprint("a", delimiter=";"), fingerprint("a", encoding="cp1252")]
    assert len({fingerprint("a"), *others}) == 4


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("a.jsonl", "", '{"a": "%s"}\n', ""), ("a.json", "[", '{"a": "%s"},', "]"), ("a.csv", "a\n", "%s\n", "")],
)
def test_progress_follows_the_bytes_of_all_files_and_a_table_can_be_read_again(write, name, start, row, end):
    write(f"data/1{name}", start + row % ("x" * 1000) * 100 + end)
    write(f"data/2{name}", start + row % ("x" * 1000) * 300 + end)
    table = open_source({"path": "data"})["train"]
    log = ReadingLog()

    shares = [log.share_read for _ in table.rows(log)]

    assert shares == pytest.approx([number / 400 for number in range(400)], abs=0.15)
    assert list(table.rows(log)) == list(table.rows(log))
