"""More ranks, and longer sequences."""

import numpy as np
from transformers import AutoTokenizer

from benchmarks.commands import Bench
from benchmarks.tables import section
from benchmarks.workloads import numbered
from lit_llm import SFTData
from lit_llm.data.microbatch import Splitter
from lit_llm.data.packing import Packer


def memory_per_rank(bench: Bench) -> str:
    """The first rank's peak memory under each strategy, with all weights training."""
    data = f"--data.sources {bench.short_rows(8)} --data.global_batch_size 4"
    rows = []
    for strategy, ranks in (("auto", 1), ("ddp", 2), ("zero2", 2), ("zero3", 2), ("fsdp", 2)):
        run = bench.fit(f"{data} --trainer.strategy {strategy} --trainer.devices {ranks}")
        rows.append([strategy, str(ranks), f"{run.memory_gb:.2f}", f"{run.curves['train/loss'][2]:.6f}"])
    return section("strategies: two steps of 4 short rows", ["strategy", "ranks", "peak GB", "last loss"], rows, [])


def balance(bench: Bench) -> str:
    """How far the busiest rank's tokens are above the mean, from the plan alone."""
    data = SFTData(bench.file("many", list(numbered(bench.rows, 16384))))
    train = data.prepare(AutoTokenizer.from_pretrained(bench.model)).splits["train"]
    rows = []
    for ranks in (8, 64, 512):
        row = [str(ranks)]
        for each in (8, 16):
            data.global_batch_size, splitter = each * ranks, Splitter(Packer(), 16384, ranks=ranks)
            excess = []
            for step in data.make_plan().epoch(0)[:16]:
                parts = splitter.split([train[index] for index in step])
                loads = [sum(len(splitter.packer.pack(run).input_ids) for run in part) for part in parts]
                excess.append(max(loads) / np.mean(loads) - 1)
            row.append(f"{np.mean(excess):.1%} ({max(excess):.1%})")
        rows.append(row)
    columns = ["ranks", "8 examples a rank", "16 examples a rank"]
    return section("balance: the mean over up to 16 steps, and the worst", columns, rows, [])


def long_sequences(bench: Bench) -> str:
    """One sequence through a small model with SmolLM3's vocabulary."""
    sizes = (
        "num_hidden_layers: 2, hidden_size: 64, intermediate_size: 256, num_attention_heads: 2, num_key_value_heads: 1"
    )
    model = (
        f"--model.pretrained HuggingFaceTB/SmolLM3-3B --model.random_init true --model.config_overrides '{{{sizes}}}'"
    )
    text = bench.file("long", [{"text": " ".join(row["completion"][0]["content"] for row in bench.rows * 2)[:400_000]}])
    data = f"--data.sources {text} --data.global_batch_size 1 --data.shuffle false --trainer.max_steps 1"
    rows = []
    for length in (8192, 16384, 32768):
        run = bench.fit(f"{model} {data} --data.max_length {length}")
        rows.append([f"{length:,}", f"{length / run.tokens_per_second:.1f}", f"{run.memory_gb:.2f}"])
    return section("long: two layers of width 64, one step", ["tokens", "seconds", "peak GB"], rows, [])
