"""TRL's side of the benchmark, with its defaults or its best settings."""

import gc
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    TrainerCallback,
    set_seed,
)
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from benchmarks import rivals, varlen
from benchmarks.jobs import (
    ALPHA,
    BEST,
    CORES,
    DEFAULTS,
    PURE_BF16,
    RANK,
    SEED,
    Figures,
    Job,
    now,
    peak_memory_gb,
    serve_in_stages,
    timings,
)
from benchmarks.trl_sweep import TrlSettings, sweep

UNSCORED = -100


class Stopwatch(TrainerCallback):
    def __init__(self, device: str) -> None:
        self.device = device

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start, self.ends = now(self.device), [0.0]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(now(self.device) - self.start)


def up_to_end(ids: list[int], end: int) -> list[int]:
    """Without what the template puts after the last end token, which lit-llm does not score."""
    return ids[: len(ids) - ids[::-1].index(end)] if end in ids else ids


class SFT(SFTTrainer):
    reference_seconds = 0.0

    def _prepare_dataset(self, dataset: Dataset, tokenizer: Any, *args: Any) -> Dataset:
        def cut(row: dict[str, Any]) -> dict[str, Any]:
            labels = up_to_end(row["labels"], tokenizer.eos_token_id)
            return {"input_ids": row["input_ids"][: len(labels)], "labels": labels}

        return super()._prepare_dataset(dataset, tokenizer, *args).map(cut)

    def lengths(self) -> list[tuple[int, int]]:
        """Each sequence's tokens and target tokens."""
        return [(len(labels), len(labels) - labels.count(UNSCORED)) for labels in self.train_dataset["labels"]]


class DPO(DPOTrainer):
    reference_seconds = 0.0
    sides = ("chosen_ids", "rejected_ids")

    def _prepare_dataset(self, dataset: Dataset, tokenizer: Any, *args: Any) -> Dataset:
        sides, end = self.sides, tokenizer.eos_token_id
        prepared = super()._prepare_dataset(dataset, tokenizer, *args)
        return prepared.map(lambda row: {side: up_to_end(row[side], end) for side in sides})

    def _precompute_ref_logps(self, *args: Any) -> Dataset:
        """TRL calls this from its constructor, before the stopwatch starts."""
        start = now(self.args.device.type)
        dataset = super()._precompute_ref_logps(*args)
        self.reference_seconds += now(self.args.device.type) - start
        return dataset

    def lengths(self) -> list[tuple[int, int]]:
        return [
            (len(row["prompt_ids"]) + len(row[side]), len(row[side]))
            for row in self.train_dataset
            for side in self.sides
        ]


class ORPO(ORPOTrainer):
    reference_seconds = 0.0
    sides = ("chosen", "rejected")

    def __init__(self, model: str, **arguments: Any) -> None:
        tokenizer = AutoTokenizer.from_pretrained(model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        super().__init__(model, processing_class=tokenizer, **arguments)

    def tokenize_row(self, *args: Any) -> dict[str, Any]:
        """TRL puts a second end token after the template's newline, and lit-llm scores neither."""
        row = super().tokenize_row(*args)
        for side in self.sides:
            length = row[f"{side}_labels"].index(self.processing_class.eos_token_id) + 1
            row |= {key: value[:length] for key, value in row.items() if key.startswith(side)}
        return row

    def lengths(self) -> list[tuple[int, int]]:
        labels = [row[f"{side}_labels"] for row in self.train_dataset for side in self.sides]
        return [(len(one), len(one) - one.count(UNSCORED)) for one in labels]


class KTO(KTOTrainer):
    reference_seconds = 0.0

    def _prepare_dataset(self, dataset: Dataset, tokenizer: Any, config: KTOConfig, name: str) -> Dataset:
        """Under another name than "train", TRL leaves the rows in their order."""
        end = tokenizer.eos_token_id
        prepared = super()._prepare_dataset(dataset, tokenizer, config, "ordered")
        return prepared.map(
            lambda row: {key: up_to_end(row[key], end) for key in ("completion_ids", "KL_completion_ids")}
        )

    def lengths(self) -> list[tuple[int, int]]:
        return [
            (len(row["prompt_ids"] + row["completion_ids"]), len(row["completion_ids"])) for row in self.train_dataset
        ]


class GKD(GKDTrainer):
    """Its own collator would tokenise within the timed steps, and score the newline after the end token."""

    reference_seconds = 0.0
    lengths = SFT.lengths

    def __init__(self, model: str, args: GKDConfig, train_dataset: Dataset, **arguments: Any) -> None:
        tokenizer = AutoTokenizer.from_pretrained(model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        rows = Dataset.from_list([rivals.tokens(tokenizer, row["prompt"], row["completion"]) for row in train_dataset])
        collator = DataCollatorForSeq2Seq(tokenizer)
        teacher = args.teacher_model_name_or_path
        super().__init__(model, teacher, args, collator, rows, processing_class=tokenizer, **arguments)


TRAINERS = {
    "sft": (SFT, SFTConfig),
    "dpo": (DPO, DPOConfig),
    "orpo": (ORPO, ORPOConfig),
    "kto": (KTO, KTOConfig),
    "distill": (GKD, GKDConfig),
}


def least_batch(job: Job) -> int:
    """TRL's KTO refuses one row a batch, since it takes the partners from the batch."""
    return 2 if job.task == "kto" else 1


def common_settings(job: Job) -> dict[str, Any]:
    return {
        "output_dir": str(Path(job.rows).parent / job.contestant),
        "use_cpu": job.device == "cpu",
        "bf16": job.has_gpu_settings,
        "max_length": job.max_length,
        "report_to": "none",
        "save_strategy": "no",
        "seed": SEED,
    }


def train(job: Job) -> Iterable[Figures]:
    if job.contestant == DEFAULTS:
        return [train_with(job, TrlSettings(batch=min(8, job.step_size), checkpointing=True))]
    if not job.has_gpu_settings:
        return [train_with(job, TrlSettings(batch=least_batch(job), checkpointing=False))]
    if job.rehearsal:
        from benchmarks import interpreter  # needs Triton, which a run on a CPU does not

        interpreter.complete()
    return sweep(job.step_size, partial(gpu_trial, job))


def gpu_trial(job: Job, batch: int, checkpointing: bool) -> Figures | None:
    if batch < least_batch(job):
        return None
    padding_free = job.task == "sft"  # TRL's DPO ignores the setting
    chosen = TrlSettings(
        batch=batch,
        checkpointing=checkpointing,
        # Frozen weights lose nothing in bf16. Weights that train lose their small updates.
        dtype="bfloat16" if job.lora or job.contestant == PURE_BF16 else "float32",
        attention=varlen.fastest_implementation() if padding_free else "sdpa",
        padding_free=padding_free,
        liger=True,
    )
    gc.collect()  # the last trial's model
    if job.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        figures = train_with(job, chosen)
    except torch.OutOfMemoryError:
        print(f"{chosen}: out of memory")
        return None
    print(f"{chosen}: {figures['seconds_per_step']:.3f} s a step, {figures['memory_gb']:.1f} GB")
    return figures


def train_with(job: Job, chosen: TrlSettings) -> Figures:
    set_seed(SEED)
    settings = {
        **common_settings(job),
        "model_init_kwargs": {"dtype": chosen.dtype, "attn_implementation": chosen.attention},
        "per_device_train_batch_size": chosen.batch,
        "gradient_accumulation_steps": job.step_size // chosen.batch,
        "activation_checkpointing": chosen.checkpointing,
        **({"padding_free": True} if chosen.padding_free else {}),
        "use_liger_kernel": chosen.liger,
        "optim": "adamw_torch_fused",
        "disable_tqdm": True,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": job.epochs,
        "learning_rate": job.lr,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
    }
    if job.contestant != DEFAULTS and job.task == "dpo" and job.epochs > 1:
        settings["precompute_ref_log_probs"] = True
    if job.teacher:
        settings |= {"lmbda": 0.0, "beta": 0.0, "teacher_model_name_or_path": job.teacher}
        settings["teacher_model_init_kwargs"] = dict(settings["model_init_kwargs"])
    lora = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    stopwatch = Stopwatch(job.device)
    trainer_class, config_class = TRAINERS[job.task]
    trainer = trainer_class(
        job.model,
        args=config_class(**settings),
        train_dataset=Dataset.from_json(job.rows),
        peft_config=lora if job.lora else None,
        callbacks=[stopwatch],
    )
    assert bool(trainer.reference_seconds) == ("precompute_ref_log_probs" in settings), "the reference went untimed"
    trainer.train()

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    tokens, scored = map(sum, zip(*trainer.lengths(), strict=True))
    return {
        **timings(stopwatch.ends, trainer.reference_seconds),
        "settings": str(chosen),
        "memory_gb": peak_memory_gb(job.device),
        "steps": trainer.state.global_step,
        "tokens": job.epochs * tokens,
        "scored": job.epochs * scored,
        "last_loss": losses[-1],
        "losses": losses,
    }


def prepare(job: Job) -> Figures:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    # TRL prepares rows in its trainer's constructor, which needs a model. One with no layers costs the least.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model, num_hidden_layers=0))
    config = SFTConfig(**common_settings(job), dataset_num_proc=CORES if job.contestant == BEST else None)
    start = time.perf_counter()
    trainer = SFTTrainer(model, args=config, train_dataset=Dataset.from_json(job.rows), processing_class=tokenizer)
    return {"seconds": time.perf_counter() - start, "rows": len(trainer.train_dataset)}


if __name__ == "__main__":
    serve_in_stages(lambda job: [prepare(job)] if job.task == "prepare" else train(job))
