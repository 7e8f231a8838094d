"""torchtune's side of the benchmark: its single-device recipes."""

import json
import runpy
from pathlib import Path
from typing import Any

import torchtune
from omegaconf import OmegaConf
from torchtune.training.metric_logging import StdoutLogger

from benchmarks.jobs import ALPHA, MAX_LENGTH, RANK, SEED, Figures, Job, serve
from benchmarks.rivals import Stopwatch, Tokens, model_folder, own_folder, read

RECIPES = {  # by task, and whether with LoRA
    ("sft", False): ("full_finetune_single_device.py", "FullFinetuneRecipeSingleDevice"),
    ("sft", True): ("lora_finetune_single_device.py", "LoRAFinetuneRecipeSingleDevice"),
    ("dpo", True): ("lora_dpo_single_device.py", "LoRADPORecipeSingleDevice"),
}


class LastLoss(StdoutLogger):
    def log_dict(self, payload: dict[str, Any], step: int) -> None:
        self.loss = payload["loss"]


def dataset(tokenizer: Any, rows: str) -> list[Tokens]:
    return [
        {"tokens": row["completion"]["input_ids"], "labels": row["completion"]["labels"]}
        if "completion" in row
        else {f"{side}_{key}": ids for side in row for key, ids in row[side].items()}
        for row in read(rows)
    ]


def component(name: str, **arguments: Any) -> dict[str, Any]:
    return {"_component_": name, **arguments}


def model(job: Job) -> dict[str, Any]:
    """Llama 3.2's builder is the one that ties embeddings. A scale factor of 1 makes its RoPE the plain one."""
    config = json.loads((model_folder(job) / "config.json").read_text())
    shape = {
        "vocab_size": config["vocab_size"],
        "num_layers": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config["num_key_value_heads"],
        "embed_dim": config["hidden_size"],
        "intermediate_dim": config["intermediate_size"],
        "norm_eps": config["rms_norm_eps"],
        "rope_base": config.get("rope_parameters", config)["rope_theta"],
        "tie_word_embeddings": config["tie_word_embeddings"],
        "scale_factor": 1,
        "max_seq_len": MAX_LENGTH,
    }
    if not job.lora:
        return component("torchtune.models.llama3_2.llama3_2", **shape)
    targets = {"lora_attn_modules": ["q_proj", "k_proj", "v_proj", "output_proj"], "apply_lora_to_mlp": True}
    return component("torchtune.models.llama3_2.lora_llama3_2", lora_rank=RANK, lora_alpha=ALPHA, **targets, **shape)


def settings(job: Job) -> dict[str, Any]:
    return {
        "model": model(job),
        "checkpointer": component(
            "torchtune.training.FullModelHFCheckpointer",
            checkpoint_dir=str(model_folder(job)),
            checkpoint_files=["model.safetensors"],
            model_type="LLAMA3_2",
            output_dir=str(own_folder(job)),
        ),
        "tokenizer": component("types.SimpleNamespace", pad_id=0),
        "dataset": component(f"{__name__}.dataset", rows=job.rows),
        "shuffle": False,
        "batch_size": 1,
        "gradient_accumulation_steps": job.step_size,
        "epochs": job.epochs,
        "max_steps_per_epoch": None,
        "loss": component("torchtune.rlhf.loss.DPOLoss" if job.task == "dpo" else "torch.nn.CrossEntropyLoss"),
        "optimizer": component("torch.optim.AdamW", lr=job.lr, weight_decay=0.0, fused=True),
        "optimizer_in_bwd": False,
        "lr_scheduler": component(  # a cosine of no cycles is constant
            "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup", num_warmup_steps=0, num_cycles=0
        ),
        "clip_grad_norm": 1.0,
        "device": "cpu",
        "dtype": "fp32",
        "compile": False,
        "enable_activation_checkpointing": False,
        "metric_logger": component(f"{__name__}.LastLoss"),
        "output_dir": str(own_folder(job)),
        "resume_from_checkpoint": False,
        "seed": SEED,
    }


def train(job: Job) -> Figures:
    file, name = RECIPES[job.task, job.lora]
    recipe_class = runpy.run_path(str(Path(torchtune.__file__).parents[1] / "recipes" / file))[name]  # not importable
    config = OmegaConf.create(settings(job))
    recipe = recipe_class(config)
    recipe.setup(config)
    recipe.save_checkpoint = lambda epoch: None
    stopwatch = Stopwatch()
    recipe.train()

    labels = [row[key] for row in recipe._dataloader.dataset for key in row if key.endswith("labels")]
    return stopwatch.figures(labels, recipe._metric_logger.loss)


if __name__ == "__main__":
    serve(train)
