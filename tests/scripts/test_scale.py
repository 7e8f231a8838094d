"""The benchmarks of large inputs run, on small ones. Speed is not tested."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

SCRIPT = Path(__file__).parents[2] / "scripts" / "scale.py"


@pytest.mark.exhaustive
def test_each_benchmark_gives_a_row_of_the_table():
    tiny.tokenizer().save_pretrained("tiny")
    Path("rows.json").write_text(json.dumps([{"instruction": "Ready?", "output": "Yes."}]))
    arguments = ["--model", "tiny", "--data", "rows.json", "--share", "0.001", "--folder", "inputs"]

    finished = subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)

    assert finished.returncode == 0, finished.stderr
    assert [line.split("|")[1].strip() for line in finished.stdout.splitlines()[4:] if line] == [
        "a start from the cache with 5,000 rows",
        "preparing 800 rows",
        "one `.txt` file of 0.032 MB",
        "splitting a step of 16 examples",
        "refusing a gzipped line of 0.04 GB",
    ]
