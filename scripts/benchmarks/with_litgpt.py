"""LitGPT's side of the benchmark: the functions behind `litgpt finetune_full` and `litgpt finetune_lora`."""

import csv
from pathlib import Path
from typing import Any

import torch
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule, get_sft_collate_fn
from litgpt.finetune import full, lora
from litgpt.prompts import Default
from litgpt.scripts.convert_hf_checkpoint import convert_hf_checkpoint
from torch.optim.lr_scheduler import ConstantLR
from torch.utils.data import DataLoader

from benchmarks.jobs import ALPHA, MAX_LENGTH, RANK, SEED, Figures, Job, serve
from benchmarks.rivals import Stopwatch, Tokens, model_folder, own_folder, read

LORA = {
    "lora_r": RANK,
    "lora_alpha": ALPHA,
    "lora_dropout": 0.0,
    **{f"lora_{target}": True for target in ("query", "key", "value", "projection", "mlp")},
}


class Rows(DataModule):
    prompt_style = Default()

    def __init__(self, rows: list[Tokens]) -> None:
        super().__init__()
        self.samples = [
            {key: torch.tensor(ids) for key, ids in row.items()}
            | {"token_counts": dict.fromkeys(["raw", "raw_plus_prompt_template"], len(row["labels"]))}
            for row in rows
        ]

    def connect(self, **_: Any) -> None:
        pass

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.samples, collate_fn=get_sft_collate_fn())

    def val_dataloader(self) -> DataLoader:
        """LitGPT insists on validating before it trains, which goes untimed."""
        return DataLoader(self.samples[:1], collate_fn=get_sft_collate_fn())


def converted_model(job: Job) -> Path:
    """LitGPT knows a model by its name, and writes its own format beside the original."""
    folder = own_folder(job) / Path(job.model).name
    folder.mkdir()
    for file in model_folder(job).iterdir():
        (folder / file.name).symlink_to(file)
    convert_hf_checkpoint(folder)
    return folder


def train(job: Job) -> Figures:
    recipe = lora if job.lora else full
    # No setting gives a constant rate: its warm-up spends the first step at a rate of 0.
    recipe.get_lr_scheduler = lambda optimizer, **_: ConstantLR(optimizer, factor=1.0)
    # These come before or after training, and need its own data classes and command line.
    recipe.generate_example = recipe.save_hyperparameters = recipe.merge_lora = lambda *_, **__: None
    data, output = Rows([row["completion"] for row in read(job.rows)]), own_folder(job) / "output"
    stopwatch = Stopwatch()
    recipe.setup(
        converted_model(job),
        out_dir=output,
        precision="32-true",
        data=data,
        train=TrainArgs(
            global_batch_size=job.step_size, micro_batch_size=1, epochs=job.epochs, max_seq_length=MAX_LENGTH
        ),
        eval=EvalArgs(max_new_tokens=1, final_validation=False),
        optimizer={"class_path": "torch.optim.AdamW", "init_args": {"lr": job.lr, "weight_decay": 0.0, "fused": True}},
        logger_name="csv",
        seed=SEED,
        **(LORA if job.lora else {}),
    )

    *_, last = csv.DictReader(next(output.rglob("metrics.csv")).read_text().splitlines())
    return stopwatch.figures([sample["labels"].tolist() for sample in data.samples], float(last["loss"]))


if __name__ == "__main__":
    serve(train)
