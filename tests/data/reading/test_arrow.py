import gzip
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, Features, Json, List

from lit_llm.data.reading import Row, arrow, open_source
from lit_llm.errors import UserError

TOOLS = [
    {"id": "007", "tools": [{"parameters": {"city": {"type": "string"}}}]},
    {"id": None, "tools": [{"parameters": {"days": {"type": "integer", "minimum": 0}}}]},
]


def write_ipc(new):
    def write(table, name):
        with new(name, table.schema) as writer:
            writer.write(table)

    return write


@pytest.mark.parametrize(
    ("name", "save"),
    [("a.parquet", pq.write_table), ("a.arrow", write_ipc(pa.ipc.new_file)), ("a.arrow", write_ipc(pa.ipc.new_stream))],
)
def test_tool_schemas_lose_the_nulls_that_arrow_filled_in(read, name, save):
    save(pa.Table.from_pylist(TOOLS), name)
    assert read(name).rows == [Row(name, 1, "row", TOOLS[0]), Row(name, 2, "row", TOOLS[1])]
    assert read(f"{name}.gz", gzip.compress(Path(name).read_bytes())).fields == TOOLS


def test_json_features_are_decoded_and_keep_their_own_nulls(read):
    rows = [{"tools": [{"default": None}, {"step": 0.1}]}]
    dataset = Dataset.from_list(rows, features=Features({"tools": List(Json())}))
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    assert [read(path).fields for path in (dataset, "a.parquet", "saved")] == [rows] * 3


def test_a_map_is_an_object(read):
    pq.write_table(pa.table({"m": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))}), "a.parquet")
    assert read("a.parquet").fields == [{"m": {"a": 1}}]


def test_a_dataset_is_read_in_its_selected_order_whatever_its_format(read):
    dataset = Dataset.from_dict({"n": [0, 1, 2]}).select([2, 0]).with_format("numpy")
    assert read(dataset).rows == [Row("dataset", 1, "row", {"n": 2}), Row("dataset", 2, "row", {"n": 0})]


def test_a_datasets_fingerprint_follows_its_rows():
    def fingerprint(dataset):
        return open_source({"path": dataset})["train"].fingerprint()

    dataset = Dataset.from_dict({"text": ["a", "b"]})
    assert fingerprint(dataset) == fingerprint(Dataset.from_dict({"text": ["a", "b"]}))
    others = [dataset.select([0]), dataset.select([1]), dataset.select([1, 0]), dataset.rename_column("text", "t")]
    assert len({fingerprint(one) for one in [dataset, *others]}) == 5


def test_a_lazy_transform_is_not_ignored(read):
    with pytest.raises(UserError, match="apply it with `map`"):
        read(Dataset.from_dict({"n": [0]}).with_transform(dict))


def test_a_row_over_the_limit_is_one_broken_row(read, monkeypatch):
    monkeypatch.setattr("lit_llm.data.reading.arrow.MAX_ROW_CHARS", 5)
    assert read(Dataset.from_dict({"t": [["abc", "def"], ["abc"]]})).fields == [{}, {"t": ["abc"]}]


@pytest.mark.parametrize(("name", "kind"), [("a.parquet", "Parquet"), ("a.arrow", "Arrow")])
def test_a_damaged_file_is_named(read, name, kind):
    with pytest.raises(UserError, match=f"{name}: not a readable {kind} file"):
        read(name, "not what it says")


@pytest.mark.parametrize("kind", ["parquet", "arrow", "dataset"])
def test_long_rows_become_python_objects_a_few_at_a_time(read, kind, monkeypatch):
    rows = [{"messages": [{"role": "user", "content": f"{number} " * 500}]} for number in range(100, 140)]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, "a.parquet")
    with pa.ipc.new_file("a.arrow", table.schema) as writer:
        writer.write(table)
    sizes = []
    convert = arrow.python_rows
    monkeypatch.setattr(arrow, "BATCH_BYTES", 10_000)
    monkeypatch.setattr(arrow, "python_rows", lambda batch: (sizes.append(len(batch)), convert(batch))[1])

    assert read(Dataset(table) if kind == "dataset" else f"a.{kind}").fields == rows
    assert max(sizes) == 5
