"""Axolotl's side of the benchmark: a config, through the three calls that `axolotl train` makes."""

import json
from typing import Any

from axolotl.cli.config import load_cfg
from axolotl.common.datasets import load_datasets, load_preference_datasets
from axolotl.integrations.base import BasePlugin
from axolotl.train import train as run_training
from axolotl.utils.dict import DictDefault
from transformers import AutoTokenizer

from benchmarks.jobs import ALPHA, MAX_LENGTH, RANK, SEED, Figures, Job, serve
from benchmarks.rivals import UNSCORED, Stopwatch, Tokens, model_folder, own_folder, read

SIDES = ("chosen", "rejected")
LORA = {
    "adapter": "lora",
    "lora_r": RANK,
    "lora_alpha": ALPHA,
    "lora_dropout": 0.0,
    "lora_target_linear": True,
    **{f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")},  # Triton, so only for a GPU
}


class InOrder(BasePlugin):
    """No setting keeps Axolotl's DPO from shuffling."""

    def post_trainer_create(self, cfg: DictDefault, trainer: Any) -> None:
        trainer.args.train_sampling_strategy = "sequential"


def dataset(job: Job) -> dict[str, Any]:
    """Axolotl takes tokens for SFT, but only text for DPO."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder(job))

    def as_tokens(row: dict[str, Tokens]) -> Tokens:
        return {**row["completion"], "attention_mask": [1] * len(row["completion"]["labels"])}

    def as_text(row: dict[str, Tokens]) -> dict[str, str]:
        start = row["chosen"]["labels"].count(UNSCORED)
        answers = {side: tokenizer.decode(row[side]["input_ids"][start:]) for side in SIDES}
        return {"prompt": tokenizer.decode(row["chosen"]["input_ids"][:start]), **answers}

    convert, kind = (as_text, "passthrough.default") if job.task == "dpo" else (as_tokens, None)
    path = own_folder(job) / "rows.jsonl"
    path.write_text("".join(json.dumps(convert(row)) + "\n" for row in read(job.rows)))
    return {"path": str(path), "ds_type": "json", "split": "train", "type": kind}


def settings(job: Job) -> dict[str, Any]:
    return {
        "base_model": str(model_folder(job)),
        "datasets": [dataset(job)],
        "dataset_prepared_path": str(own_folder(job) / "prepared"),
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
        "dataloader_pin_memory": False,
        "shuffle_merged_datasets": False,
        "curriculum_sampling": True,
        "plugins": [f"{__name__}.InOrder"],
        "sequence_len": MAX_LENGTH,
        "sample_packing": False,
        "pad_to_sequence_len": False,  # left unset, it pads to multiples of 64
        "micro_batch_size": 1,
        "gradient_accumulation_steps": job.step_size,
        "num_epochs": job.epochs,
        "optimizer": "adamw_torch_fused",
        "learning_rate": job.lr,
        "lr_scheduler": "constant",
        "warmup_steps": 0,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "bf16": False,
        "fp16": False,
        "attn_implementation": "sdpa",
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "output_dir": str(own_folder(job) / "output"),
        "seed": SEED,
        **({"rl": "dpo", "rl_beta": 0.1} if job.task == "dpo" else {}),
        **(LORA if job.lora else {}),
    }


def train(job: Job) -> Figures:
    config = load_cfg(DictDefault(settings(job)))
    data = (load_preference_datasets if job.task == "dpo" else load_datasets)(cfg=config)
    stopwatch = Stopwatch()
    *_, trainer = run_training(config, data)

    rows = trainer.train_dataset
    if job.task == "dpo":
        labels = [[UNSCORED] * len(row["prompt_ids"]) + row[f"{side}_ids"] for row in rows for side in SIDES]
    else:
        labels = [row["labels"] for row in rows]
    return stopwatch.figures(labels, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1])


if __name__ == "__main__":
    serve(train)
