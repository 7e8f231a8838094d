"""lit-llm's side of the race: its defaults, in a stock Trainer."""

import statistics
import time
from typing import Any

import lightning as L
import torch
from transformers import AutoTokenizer

import lit_llm
from benchmarks.jobs import (
    ALPHA,
    BASELINE,
    COMPILED,
    LIGER,
    MAX_LENGTH,
    RANK,
    SEED,
    Figures,
    Job,
    later_half,
    now,
    peak_memory_gb,
    serve,
)
from lit_llm import SFTData


class Stopwatch(L.Callback):
    """Times training. It also times the machine on large products, between steps and outside the training time."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.size = 8192 if device == "cuda" else 2048
        self.product_flops = 2 * self.size**3
        self.product_seconds: list[float] = []
        self.ends = [0.0]

    def on_train_start(self, *_: Any) -> None:  # before DPO's reference pass
        self._time_products()
        self.step_start = now(self.device)

    def on_train_batch_end(self, *_: Any) -> None:
        self.ends.append(self.ends[-1] + now(self.device) - self.step_start)
        if self.device == "cpu":  # a shared CPU's speed drifts, and a GPU's is steady
            self._time_products()
        self.step_start = now(self.device)

    def _time_products(self) -> None:
        dtype = torch.bfloat16 if self.device == "cuda" else torch.float32
        generator = torch.Generator(self.device).manual_seed(SEED)
        matrices = torch.randn(3, self.size, self.size, dtype=dtype, device=self.device, generator=generator)
        left, right, product = matrices
        torch.mm(left, right, out=product)  # warms up
        for _ in range(4):
            start = now(self.device)
            torch.mm(left, right, out=product)
            self.product_seconds.append(now(self.device) - start)


def needed_flops(job: Job, model: Any, data: Any) -> Figures:
    """With each step as one tree, so that what its passes compute twice counts once."""
    # Imported here, since a baseline commit may not have these internal names.
    from lit_llm.data.packing import Packer
    from lit_llm.model.flops import training_flops

    examples, plan = data.prepared.splits["train"], data.plan
    trees = [Packer().pack([examples[i] for i in plan.step(number)]) for number in range(plan.steps_per_epoch)]
    steps = [training_flops(model, [tree]) for tree in trees] * job.epochs
    reference = training_flops(model.requires_grad_(False), trees) if job.task == "dpo" else 0
    return {"flops": sum(steps) + reference, "later_flops": sum(steps[len(steps) // 2 :])}


def train(job: Job) -> Figures:
    L.seed_everything(SEED)
    module_class = lit_llm.DPOModule if job.task == "dpo" else lit_llm.SFTModule
    data_class = lit_llm.PreferenceData if job.task == "dpo" else SFTData
    tuning = lit_llm.LoRA(r=RANK, alpha=ALPHA) if job.lora else lit_llm.Full()
    variant = {COMPILED: {"compile": True}, LIGER: {"kernels": "liger"}}.get(job.contestant, {})
    module = module_class(job.model, tuning=tuning, optimizer={"lr": job.lr}, schedule={"name": "constant"}, **variant)
    data = data_class(job.rows, global_batch_size=job.step_size, shuffle=False, max_length=MAX_LENGTH)
    stopwatch = Stopwatch(job.device)
    trainer = L.Trainer(
        accelerator=job.device,
        devices=1,
        precision="bf16-mixed" if job.device == "cuda" else "32-true",
        max_epochs=job.epochs,
        gradient_clip_val=1.0,
        callbacks=[stopwatch],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, datamodule=data)

    examples = data.prepared.splits["train"]
    masks = [sequence.scored for index in range(len(examples)) for sequence in examples[index].sequences]
    return {
        "seconds": stopwatch.ends[-1],
        "later_seconds": later_half(stopwatch.ends),
        "memory_gb": peak_memory_gb(job.device),
        "steps": trainer.global_step,
        "tokens": job.epochs * sum(int(mask.nonzero()[0][-1]) + 1 for mask in masks),
        "scored": job.epochs * sum(int(mask.sum()) for mask in masks),
        "last_loss": float(trainer.callback_metrics["train/loss"]),
        **({} if job.contestant == BASELINE else needed_flops(job, module.model, data)),
        "product_rate": stopwatch.product_flops / min(stopwatch.product_seconds),
        "mean_product_rate": stopwatch.product_flops / statistics.mean(stopwatch.product_seconds),
    }


def prepare(job: Job) -> Figures:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    start = time.perf_counter()
    prepared = SFTData(job.rows, max_length=MAX_LENGTH).prepare(tokenizer)
    return {"seconds": time.perf_counter() - start, "rows": len(prepared.splits["train"])}


if __name__ == "__main__":
    serve(lambda job: {} if job.task == "import" else prepare(job) if job.task == "prepare" else train(job))
