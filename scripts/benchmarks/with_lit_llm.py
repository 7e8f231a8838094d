"""lit-llm's side of the benchmark: its defaults, in a stock Trainer."""

import statistics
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
    PLAIN,
    RANK,
    SEED,
    Figures,
    Job,
    now,
    peak_memory_gb,
    serve,
    timed,
    timings,
)
from lit_llm import SFTData

VARIANT_SETTINGS = {COMPILED: {"compile": True}, LIGER: {"kernels": "liger"}, PLAIN: {"kernels": "plain"}}
# By name, since a baseline commit may lack some.
CLASSES = {
    "sft": ("SFTModule", "SFTData"),
    "dpo": ("DPOModule", "PreferenceData"),
    "orpo": ("DPOModule", "PreferenceData"),
    "kto": ("KTOModule", "FeedbackData"),
    "distill": ("DistillModule", "SFTData"),
}
OBJECTIVE_SETTINGS = {"orpo": {"loss": "orpo"}}
PRODUCT_SIZES = {"cpu": 2048, "cuda": 8192}


class Stopwatch(L.Callback):
    """Times training. It also times the machine on large matmuls, between steps and outside the training time."""

    def __init__(self, job: Job) -> None:
        self.device = job.device
        self.has_reference = job.task in ("dpo", "kto")
        self.size = 256 if job.rehearsal else PRODUCT_SIZES[job.device]
        self.reference_seconds = 0.0
        self.product_flops = 2 * self.size**3
        self.product_seconds: list[float] = []
        self.ends = [0.0]

    def on_train_start(self, *_: Any) -> None:  # before the reference pass
        self._time_products()
        self.step_start = now(self.device)

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        if self.has_reference and trainer.global_step == 0:
            self.reference_seconds = now(self.device) - self.step_start
            self.step_start += self.reference_seconds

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


class StepRecord(L.Callback):
    """Each step's loss, and the last step."""

    def __init__(self) -> None:
        self.losses: list[float] = []

    def on_train_batch_start(self, trainer: L.Trainer, module: Any, step: Any, index: int) -> None:
        self.last_step = step
        if trainer.global_step:  # a step's loss is logged after the callbacks have seen its end
            self._keep_loss(trainer)

    def on_train_end(self, trainer: L.Trainer, module: Any) -> None:
        self._keep_loss(trainer)

    def _keep_loss(self, trainer: L.Trainer) -> None:
        self.losses.append(float(trainer.callback_metrics["train/loss"]))


def needed_flops(job: Job, module: Any, data: Any) -> Figures:
    """With each step as one tree, so that what its micro-batches compute twice counts once. And the device's peak."""
    # Imported here, since a baseline commit may not have these internal names.
    from lit_llm.callbacks.throughput import peak_flops
    from lit_llm.data.packing import Packer
    from lit_llm.data.partners import Mismatched
    from lit_llm.model.flops import training_flops

    def trees(examples: Any) -> list[Any]:
        steps = map(data.plan.step, range(data.plan.steps_per_epoch))
        return [Packer().pack([examples[i] for i in step]) for step in steps]

    training = job.epochs * training_flops(module.model, trees(data.prepared.splits["train"]))
    frozen = module.model.requires_grad_(False)
    reference = 0
    if module.settings.has_reference:
        reference = training_flops(frozen, trees(module.reference.examples["train"]))
    if job.task == "kto":
        training += job.epochs * training_flops(frozen, trees(Mismatched(module.reference.examples["train"])))
    if job.teacher:
        teacher = module.teacher.settings.source.meta_model().requires_grad_(False)
        training += job.epochs * training_flops(teacher, trees(data.prepared.splits["train"]))
    return {"flops": training + reference, "peak_flops": peak_flops(torch.device(job.device), "bf16-mixed")}


def path_taken(module: Any, record: StepRecord) -> str:
    """What lit-llm chose for itself. A slower path than expected shows here."""
    sizes = [len(batch.input_ids) for batch in record.last_step.micro_batches]
    parts = [
        f"micro-batches of up to {max(sizes):,} tokens, {len(sizes)} a step",
        f"{module.policy_forward.kernel or 'plain'} attention",
        f"{module.policy_forward.fusing or 'plain'} kernels",
    ]
    return ", ".join(parts)


def train(job: Job) -> Figures:
    L.seed_everything(SEED)
    module_class, data_class = (getattr(lit_llm, name) for name in CLASSES[job.task])
    tuning = lit_llm.LoRA(r=RANK, alpha=ALPHA) if job.lora else lit_llm.Full()
    variant = VARIANT_SETTINGS.get(job.contestant, {}) | OBJECTIVE_SETTINGS.get(job.task, {})
    if job.teacher:
        variant["teacher"] = job.teacher
    module = module_class(job.model, tuning=tuning, optimizer={"lr": job.lr}, schedule={"name": "constant"}, **variant)
    data = data_class(job.rows, global_batch_size=job.step_size, shuffle=False, max_length=job.max_length)
    stopwatch = Stopwatch(job)
    record = StepRecord()
    trainer = L.Trainer(
        accelerator=job.device,
        devices=1,
        precision="bf16-mixed" if job.has_gpu_settings else "32-true",
        max_epochs=job.epochs,
        gradient_clip_val=1.0,
        callbacks=[stopwatch, record],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, datamodule=data)

    examples = data.prepared.splits["train"]
    # `scored` and `batches` are the released names, which a baseline commit has too.
    masks = [sequence.scored for index in range(len(examples)) for sequence in examples[index].sequences]
    figures = {
        **timings(stopwatch.ends, stopwatch.reference_seconds),
        "memory_gb": peak_memory_gb(job.device),
        "steps": trainer.global_step,
        "tokens": job.epochs * sum(int(mask.nonzero()[0][-1]) + 1 for mask in masks),
        "scored": job.epochs * sum(int(mask.sum()) for mask in masks),
        "last_loss": record.losses[-1],
        "losses": record.losses,
        "micro_batch_tokens": max(len(batch.input_ids) for batch in record.last_step.batches),
        "product_rate": stopwatch.product_flops / min(stopwatch.product_seconds),
        "mean_product_rate": stopwatch.product_flops / statistics.mean(stopwatch.product_seconds),
    }
    if job.contestant == BASELINE:  # its commit may not have the internal names that the other figures need
        return figures
    return {**figures, "settings": path_taken(module, record), **needed_flops(job, module, data)}


def prepare(job: Job) -> Figures:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    with timed() as figures:
        prepared = SFTData(job.rows, max_length=job.max_length).prepare(tokenizer)
    return {**figures, "rows": len(prepared.splits["train"])}


if __name__ == "__main__":
    serve(lambda job: {} if job.task == "import" else prepare(job) if job.task == "prepare" else train(job))
