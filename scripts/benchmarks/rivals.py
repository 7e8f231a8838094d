"""What the trainers with environments of their own share: tokenised rows, the model's files and a stopwatch."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks.jobs import MAX_LENGTH, Figures, Job, peak_memory_gb

UNSCORED = -100

Tokens = dict[str, list[int]]  # input_ids and labels


def obstacle(job: Job) -> str | None:
    """Why this rival cannot run the job, if it cannot."""
    if job.task == "dpo" and job.contestant == "litgpt":
        return "it has no DPO"
    if job.task in ("orpo", "kto", "distill"):
        return "only TRL is set up for this objective"
    if job.task == "prepare":
        return "it is handed tokenised rows"
    if job.device != "cpu" or job.epochs > 1:
        return "its settings here are chosen for one epoch on a CPU"
    return None


def tokens(tokenizer: Any, prompt: list[Any], answer: list[Any]) -> Tokens:
    start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
    ids = tokenizer.apply_chat_template(prompt + answer)["input_ids"]
    if tokenizer.eos_token_id in ids[start:]:
        ids = ids[: len(ids) - ids[::-1].index(tokenizer.eos_token_id)]
    return {"input_ids": ids[:MAX_LENGTH], "labels": ([UNSCORED] * start + ids[start:])[:MAX_LENGTH]}


def tokenised(job: Job) -> Job:
    """The job with its rows as tokens and its model downloaded. This runs in lit-llm's environment."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job.model)
    model_folder(job)

    path = Path(job.rows).with_name("tokens.jsonl")
    with path.open("w") as file:
        for row in read(job.rows):
            prompt = row.pop("prompt")
            print(json.dumps({side: tokens(tokenizer, prompt, answer) for side, answer in row.items()}), file=file)
    return replace(job, rows=str(path))


def read(rows: str) -> list[dict[str, Any]]:
    with Path(rows).open() as file:
        return [json.loads(line) for line in file]


def model_folder(job: Job) -> Path:
    local = Path(job.model)
    return local.resolve() if local.is_dir() else Path(hf_hub_download(job.model, "model.safetensors")).parent


def own_folder(job: Job) -> Path:
    return Path(job.rows).parent / job.contestant


class Stopwatch:
    """From the first forward pass with gradients to the last optimiser step, timed by torch hooks in any trainer."""

    def __init__(self) -> None:
        from torch.nn.modules.module import register_module_forward_pre_hook
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self.steps = 0
        self.waiting = register_module_forward_pre_hook(self._before_pass)
        register_optimizer_step_post_hook(self._after_step)

    def _before_pass(self, *_: Any) -> None:
        import torch

        if torch.is_grad_enabled():
            self.waiting.remove()
            self.start = time.perf_counter()

    def _after_step(self, *_: Any) -> None:
        self.seconds, self.memory_gb = time.perf_counter() - self.start, peak_memory_gb("cpu")
        self.steps += 1

    def figures(self, labels: list[list[int]], last_loss: float) -> Figures:
        """`labels` has those of each sequence that the trainer held."""
        return {
            "seconds": self.seconds,
            "memory_gb": self.memory_gb,
            "steps": self.steps,
            "tokens": sum(map(len, labels)),
            "scored": sum(len(one) - one.count(UNSCORED) for one in labels),
            "last_loss": float(last_loss),
        }
