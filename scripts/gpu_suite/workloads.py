"""The rows of each workload: random words, of one token each.

Every step has rows of the same lengths. Kernels are thus warm after the first step, and memory peaks in the second.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.jobs import Job

WORDS = [f"w{number}" for number in range(1000)]
STEPS = 4
MAX_LENGTH = 16_384

Message = dict[str, str]
Row = dict[str, list[Message]]


class MessageWriter:
    """Writes one step's messages. A rehearsal's are a fiftieth as long."""

    def __init__(self, step: int, rehearsal: bool) -> None:
        self.words = random.Random(f"words of step {step}")
        self.lengths = random.Random(4)  # a seed under which the rows of sft average 900 tokens
        self.shrinkage = 50 if rehearsal else 1

    def turn(self, role: str, fewest: int, most: int) -> Message:
        count = max(1, self.lengths.randint(fewest, most) // self.shrinkage)
        return {"role": role, "content": " ".join(self.words.choices(WORDS, k=count))}


def separate_rows(writer: MessageWriter, count: int) -> list[Row]:
    return [
        {"prompt": [writer.turn("user", 50, 400)], "completion": [writer.turn("assistant", 150, 1200)]}
        for _ in range(count)
    ]


def rows_behind_one_prompt(writer: MessageWriter, count: int) -> list[Row]:
    system = writer.turn("system", 1800, 1800)
    return [
        {"prompt": [system, writer.turn("user", 10, 40)], "completion": [writer.turn("assistant", 10, 60)]}
        for _ in range(count)
    ]


def long_chats(writer: MessageWriter, count: int) -> list[Row]:
    def exchange() -> list[Message]:
        return [writer.turn("user", 10, 40), writer.turn("assistant", 20, 100)]

    return [{"messages": [message for _ in range(100) for message in exchange()]} for _ in range(count)]


def pairs(writer: MessageWriter, count: int) -> list[Row]:
    return [
        {
            "prompt": [writer.turn("user", 200, 800)],
            "chosen": [writer.turn("assistant", 100, 700)],
            "rejected": [writer.turn("assistant", 100, 700)],
        }
        for _ in range(count)
    ]


@dataclass(frozen=True)
class RandomWorkload:
    title: str
    step_rows: Callable[[MessageWriter, int], list[Row]]
    step_size: int
    lora: bool = False

    def job(self, model: Path, folder: Path, rehearsal: bool) -> Job:
        """Writes the rows into `folder`."""
        step_size = min(self.step_size, 2) if rehearsal else self.step_size
        rows = [row for step in range(STEPS) for row in self.step_rows(MessageWriter(step, rehearsal), step_size)]
        path = folder / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return Job(
            task="dpo" if "chosen" in rows[0] else "sft",
            model=str(model),
            rows=str(path),
            device="cpu" if rehearsal else "cuda",
            step_size=step_size,
            lora=self.lora,
            max_length=MAX_LENGTH,
            rehearsal=rehearsal,
        )


WORKLOADS = {
    "sft": RandomWorkload("all weights, 64 rows of about 900 tokens a step", separate_rows, step_size=64),
    "lora": RandomWorkload("LoRA, 64 rows of about 900 tokens a step", separate_rows, step_size=64, lora=True),
    "shared-prompt": RandomWorkload(
        "LoRA, 64 short rows a step behind 1,800 tokens", rows_behind_one_prompt, step_size=64, lora=True
    ),
    "shared-prompt-256": RandomWorkload(
        "all weights, 256 short rows a step behind 1,800 tokens", rows_behind_one_prompt, step_size=256
    ),
    "chat": RandomWorkload(
        "LoRA, two 100-turn chats a step, with a branch at each answer", long_chats, step_size=2, lora=True
    ),
    "dpo": RandomWorkload("LoRA DPO, 32 pairs of about 900 tokens a side in a step", pairs, step_size=32, lora=True),
}

# Each recipe for one GPU, and its model's name in shapes.py.
RECIPES = {
    "smollm3-h100": "smollm3",
    "qwen3.5-9b-h100": "qwen3.5-9b",
    "gemma4-e4b-h100": "gemma4-e4b",
    "gpt-oss-20b-h100": "gpt-oss-20b",
    "rotation-pythia-12b": "pythia-12b",
}
