"""lit-llm's side of the race: its defaults, in a stock Trainer."""

import time
from typing import Any

import lightning as L
import torch
from transformers import AutoTokenizer

import lit_llm
from benchmarks.jobs import ALPHA, MAX_LENGTH, RANK, SEED, Figures, Job, now, peak_memory_gb, serve
from lit_llm import SFTData
from lit_llm.batch import Batch, Step
from lit_llm.model.flops import training_flops


class Stopwatch(L.Callback):
    def __init__(self, device: str) -> None:
        self.device, self.batches = device, list[Batch]()

    def on_train_start(self, *_: Any) -> None:  # before the module's own hook, where DPO makes its reference pass
        self.start = now(self.device)

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, loss: Any, step: Step, index: int) -> None:
        self.seconds = now(self.device) - self.start
        self.batches += step.batches


def needed_flops(job: Job, model: Any, batches: list[Batch]) -> float:
    training = training_flops(model, batches)
    reference = training_flops(model.requires_grad_(False), batches) / job.epochs if job.task == "dpo" else 0
    return training + reference


def product_rate(device: str) -> float:
    """Operations a second, in the best of some products of large square matrices."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (2048, torch.float32)
    left, right, product = torch.randn(3, size, size, dtype=dtype, device=device)
    seconds = []
    for _ in range(20):
        start = now(device)
        torch.mm(left, right, out=product)
        seconds.append(now(device) - start)
    return 2 * size**3 / min(seconds)


def train(job: Job) -> Figures:
    L.seed_everything(SEED)
    module_class = lit_llm.DPOModule if job.task == "dpo" else lit_llm.SFTModule
    data_class = lit_llm.PreferenceData if job.task == "dpo" else SFTData
    tuning = lit_llm.LoRA(r=RANK, alpha=ALPHA) if job.lora else lit_llm.Full()
    module = module_class(
        job.model, tuning=tuning, optimizer={"lr": job.lr}, schedule={"name": "constant", "warmup_steps": 0}
    )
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
        "seconds": stopwatch.seconds,
        "memory_gb": peak_memory_gb(job.device),
        "steps": trainer.global_step,
        "tokens": job.epochs * sum(int(mask.nonzero()[0][-1]) + 1 for mask in masks),
        "scored": job.epochs * sum(int(mask.sum()) for mask in masks),
        "last_loss": float(trainer.callback_metrics["train/loss"]),
        "flops": needed_flops(job, module.model, stopwatch.batches),
        "product_rate": product_rate(job.device),
    }


def prepare(job: Job) -> Figures:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    start = time.perf_counter()
    prepared = SFTData(job.rows, max_length=MAX_LENGTH).prepare(tokenizer)
    return {"seconds": time.perf_counter() - start, "rows": len(prepared.splits["train"])}


if __name__ == "__main__":
    serve(lambda job: {} if job.task == "import" else prepare(job) if job.task == "prepare" else train(job))
