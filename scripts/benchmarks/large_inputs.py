"""The inputs of scripts/scale.py, and the processes that are measured on them."""

import gzip
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice, repeat
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash

from benchmarks import baseline
from benchmarks.jobs import BASELINE, OURS, Figures, Job, environment_for, run
from benchmarks.workloads import Row, numbered
from lit_llm.storage import atomically

_SHORT_TEXT = 60  # characters. A start does not read the rows, so longer ones would only take longer to prepare.
_BLOCK_BYTES = 1_000_000

TableRows = list[list[str]]


@dataclass(frozen=True)
class Setup:
    model: str
    rows: list[Row]
    folder: Path
    share: float
    baseline: baseline.Baseline | None

    def scaled(self, count: int) -> int:
        return max(round(count * self.share), 1)

    def answers(self) -> Iterator[str]:
        """Without end, and all different."""
        return (f"{number}. {row['completion'][0]['content']}" for number, row in enumerate(cycle(self.rows)))

    def file(self, name: str, content: Iterable[bytes]) -> str:
        """Written unless an earlier call has made it from the same rows."""
        path = self.folder / xxhash.xxh32_hexdigest(json.dumps(self.rows).encode()) / name
        if not path.exists():
            with atomically(path) as partial, partial.open("wb") as file:
                file.writelines(content)
        return str(path)

    def numbered_rows(self, count: int) -> str:
        return self.file(f"rows-{count}.jsonl", _json_lines(numbered(self.rows, count)))

    def measure(self, work: str, path: str, cache: Path | None = None) -> Figures:
        print(f"{work} ...", file=sys.stderr, flush=True)
        command = [sys.executable, "-m", "benchmarks.with_large_input", work, self.model, path]
        with TemporaryDirectory(dir=self.folder) as empty:
            environment = environment_for("cpu", cache or Path(empty))
            finished = subprocess.run(command, env=environment, capture_output=True, text=True)
        if finished.returncode:
            sys.exit(f"{finished.stderr[-4000:]}\n{work} failed with status {finished.returncode}")
        return json.loads(finished.stdout.splitlines()[-1])


def cached_start(setup: Setup) -> TableRows:
    """From the cache to the first step's batches, with 5 million short texts of which 1% are held out."""
    count = setup.scaled(5_000_000)
    texts = ({"text": answer[:_SHORT_TEXT]} for answer in islice(setup.answers(), count))
    path = setup.file(f"texts-{count}.jsonl", _json_lines(texts))
    setup.measure("prepare", path, cache=setup.folder)
    return [_row(f"a start from the cache with {count:,} rows", setup.measure("start", path, cache=setup.folder))]


def preparation(setup: Setup) -> TableRows:
    """Reading and tokenising 800,000 rows, which are those of --data with a number added to each prompt."""
    count = setup.scaled(800_000)
    job = Job("prepare", setup.model, setup.numbered_rows(count), "cpu")
    title = f"preparing {count:,} rows"
    with TemporaryDirectory(dir=setup.folder) as folder:
        if not setup.baseline:
            return [_row(title, run(job, Path(folder)))]
        runs = baseline.race(job, setup.baseline, 1, Path(folder))
    [ours], [theirs] = runs[OURS], runs[BASELINE]
    if ours["rows"] != theirs["rows"]:
        sys.exit(f"the race is not fair: {ours['rows']:,} rows were kept, and {theirs['rows']:,} by the baseline")
    slower = f"the same at {setup.baseline.commit}, which takes {theirs['seconds'] / ours['seconds']:.2f}x as long"
    return [_row(title, ours), _row(slower, theirs)]


def text_file(setup: Setup) -> TableRows:
    """Preparing a .txt file of 32 MB, which is one document."""
    size = setup.scaled(32_000_000)

    def paragraphs() -> Iterator[bytes]:
        left = size
        for answer in setup.answers():
            paragraph = answer.encode() + b"\n\n"
            left -= len(paragraph)
            if left < 0:
                return
            yield paragraph

    figures = setup.measure("prepare", setup.file(f"text-{size}.txt", paragraphs()))
    if figures["rows"] != 1:
        sys.exit(f"the text was read as {figures['rows']:,} documents; give --data with shorter paragraphs")
    return [_row(f"one `.txt` file of {size / 1e6:g} MB", figures)]


def large_step(setup: Setup) -> TableRows:
    """What one of 512 ranks does for a step of 16,384 examples: it reads and splits them, and packs its own."""
    count = setup.scaled(16_384)
    return [_row(f"splitting a step of {count:,} examples", setup.measure("step", setup.numbered_rows(count)))]


def long_line(setup: Setup) -> TableRows:
    """Refusing a line of 2 GB in a gzipped JSON Lines file, with the process's data limited to 2 GB."""
    blocks = max(setup.scaled(2000), 40)  # fewer would be within the limit on a row
    members = [
        gzip.compress(b'{"text": "'),
        *repeat(gzip.compress(b"x" * _BLOCK_BYTES), blocks),
        gzip.compress(b'"}\n'),
    ]
    figures = setup.measure("refuse", setup.file(f"line-{blocks}.jsonl.gz", members))
    return [_row(f"refusing a gzipped line of {blocks * _BLOCK_BYTES / 1e9:g} GB", figures)]


def _json_lines(rows: Iterable[object]) -> Iterator[bytes]:
    return (json.dumps(row).encode() + b"\n" for row in rows)


def _row(title: str, figures: Figures) -> list[str]:
    return [title, *(f"{figures[name]:.2f}" for name in ("seconds", "cpu_seconds", "memory_gb"))]
