"""One measurement of scripts/scale.py, in a process of its own."""

import json
import resource
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from benchmarks.baseline import median_run
from benchmarks.jobs import Figures, peak_memory_gb, timed
from lit_llm import SFTData, UserError
from lit_llm.data.loader import Steps
from lit_llm.data.microbatch import Splitter
from lit_llm.data.packing import Packer
from lit_llm.data.reading.table import TOO_LARGE
from lit_llm.run import report

_MICRO_BATCH_TOKENS = 16_384
_RANKS = 512
_STEP_EXAMPLES = 16_384
_STEPS = 5
_MEMORY_CAP = 2 * 10**9


def prepare(path: str, tokenizer: PreTrainedTokenizerBase) -> Figures:
    with timed() as figures:
        prepared = SFTData(path).prepare(tokenizer)
    return {**figures, "rows": prepared.row_counts.kept}


def start(path: str, tokenizer: PreTrainedTokenizerBase) -> Figures:
    """What `fit` does with the data before its first step."""
    with tempfile.TemporaryDirectory() as folder, timed() as figures:
        data = SFTData(path, holdout=0.01)
        prepared = data.prepare(tokenizer)
        data.require_rows("fit")
        plan = data.make_plan()
        train = prepared.splits["train"]
        print(train.fingerprint, report.rows_line(prepared), report.tokens_line(prepared, plan))
        prepared.write_dropped_rows(Path(folder, "dropped_rows.jsonl"))
        Steps(train, Splitter(Packer(), _MICRO_BATCH_TOKENS), rank=0)[plan.step(0)]
    return figures


def step(path: str, tokenizer: PreTrainedTokenizerBase) -> Figures:
    """The median of a few steps, each of all the rows in another order."""
    data = SFTData(path, global_batch_size=_STEP_EXAMPLES)
    train = data.prepare(tokenizer).splits["train"]
    steps = Steps(train, Splitter(Packer(), _MICRO_BATCH_TOKENS, ranks=_RANKS), rank=0)
    runs = []
    for indices in map(data.make_plan().step, range(_STEPS)):
        with timed() as figures:
            steps[indices]
        runs.append(figures)
    return median_run(runs)


def refuse(path: str, tokenizer: PreTrainedTokenizerBase) -> Figures:
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
    with timed() as figures:
        try:
            SFTData(path).prepare(tokenizer)
            sys.exit("the line was not refused")
        except UserError as error:
            if TOO_LARGE not in str(error):
                raise
    return figures


if __name__ == "__main__":
    name, model, path = sys.argv[1:]
    work = {one.__name__: one for one in (prepare, start, step, refuse)}[name]
    figures = work(path, AutoTokenizer.from_pretrained(model))
    print(json.dumps({**figures, "memory_gb": peak_memory_gb("cpu")}))
