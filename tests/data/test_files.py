"""From a file to its tokens, with nothing left out in between."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import tiny
from tests.data.preparing import prepare, texts

PAIRS = [("Café, s’il vous plaît?", "007"), ("Two\nlines", "NA"), ("Six times seven", "42")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = "".join(f'"{prompt}";{completion}\n' for prompt, completion in PAIRS)
SPEAKERS = [[{"From": " Human", "Value": one}, {"From": "GPT ", "Value": other}] for one, other in PAIRS]

SAVED = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "wide.jsonl": LINES.encode("utf-16"),
    "blank_lines.jsonl": LINES.replace("\n", "\r\n\r\n").encode(),
    "lines.json": LINES.encode(),
    "list.jsonl": json.dumps(ROWS, indent=2).encode(),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "mixed_types.jsonl": LINES.replace('"42"', '42, "system": null').encode(),
    "excel.csv": ("Our questions\n\n Prompt ;COMPLETION\n" + TABLE).replace("\n", "\r\n").encode("cp1252"),
    "speakers.json": json.dumps([{"Conversations": turns} for turns in SPEAKERS]).encode(),
}

WITH_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def tool_row(name, arguments, written_as=dict):
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    call = {"type": "function", "function": {"name": name, "arguments": written_as(arguments)}}
    return {
        "messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}}],
    }


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_tokens_of_a_clean_one(name):
    Path(name).write_bytes(SAVED[name])

    assert texts(prepare(name)) == [f"<|user|>{one}<|end|>\n<|assistant|>{other}<|end|>\n" for one, other in PAIRS]


def test_a_guessed_code_page_is_a_warning_from_the_cache_too(capsys):
    Path("excel.csv").write_bytes(SAVED["excel.csv"])

    for _ in range(2):
        prepare("excel.csv")
        assert "Warning: excel.csv: read as Windows-1252, which is a guess" in capsys.readouterr().err


@pytest.mark.parametrize("arguments_as", [dict, json.dumps], ids=["objects", "strings"])
@pytest.mark.parametrize("name", ["calls.jsonl", "calls.parquet"])
def test_tool_schemas_and_arguments_render_as_they_were_written(name, arguments_as):
    tools = {"weather": {"city": "Oslo"}, "clock": {"zone": "UTC"}}
    rows = [tool_row(*tool, arguments_as) for tool in tools.items()]
    tiny.write("calls.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), "calls.parquet")
    tokenizer = tiny.tokenizer(WITH_TOOLS)
    clean = [tool_row(*tool) for tool in tools.items()]

    assert texts(prepare(name, tokenizer)) == [
        tokenizer.apply_chat_template(row["messages"], tools=row["tools"], tokenize=False) for row in clean
    ]
